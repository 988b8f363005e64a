//! A folder's entries.
//!
//! Each entry has two rows: one by name, and one by a cookie that the folder hands out in rising
//! order. A listing resumes after a cookie, so it stays valid while other entries come and go.

use bytes::{Buf, Bytes};
use fanfs_layout::{FileId, Timestamp};
use fanfs_xdr::xdr_struct;

use super::{Body, Caller, FolderBody, Home, Inode, Permission};
use crate::error::FsError;
use crate::tables::{Key, Table, Tables};
use crate::volume::ROOT;

pub const NAME_BYTES_MAX: usize = 255;

/// One path component: any bytes but `/` and NUL, in no particular encoding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(Bytes);

impl Name {
    pub fn new(bytes: Bytes) -> Result<Self, FsError> {
        match &bytes[..] {
            b"" => Err(FsError::Invalid),
            b"." | b".." => Err(FsError::BadName),
            name if name.len() > NAME_BYTES_MAX => Err(FsError::NameTooLong),
            name if name.contains(&b'/') || name.contains(&0) => Err(FsError::BadName),
            _ => Ok(Self(bytes)),
        }
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }
}

xdr_struct! {
    #[derive(Copy, Default)]
    pub struct Cookie(pub u64);

    pub struct Entry {
        pub cookie: Cookie,
        pub file: FileId,
        pub name: Bytes,
    }
}

/// A folder's version around one operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FolderChange {
    pub before: u64,
    pub after: u64,
}

impl FolderChange {
    pub fn none(folder: &Inode) -> Self {
        Self { before: folder.version, after: folder.version }
    }
}

pub(super) fn name_key(folder: FileId, name: &[u8]) -> Key {
    Table::Name.key().number(folder.0).bytes(name)
}

pub fn listing_key(folder: FileId, cookie: Cookie) -> Key {
    Table::Listing.key().number(folder.0).number(cookie.0)
}

impl Tables {
    pub fn entry(&mut self, folder: FileId, name: &[u8]) -> Result<Option<Entry>, FsError> {
        self.get_name(&name_key(folder, name), folder, name)
    }

    /// The entry, if `caller` may search the folder.
    pub fn look_up(
        &mut self,
        caller: &Caller,
        folder: &Inode,
        name: &Name,
    ) -> Result<Option<Entry>, FsError> {
        folder.folder()?;
        caller.check(folder, Permission::EXECUTE)?;
        self.entry(folder.id, name.bytes())
    }

    pub fn list(&mut self, folder: FileId, after: Cookie, limit: usize) -> Result<Vec<Entry>, FsError> {
        let from = listing_key(folder, Cookie(after.0.saturating_add(1)));
        self.scan(&Table::Listing.key().number(folder.0), &from, limit)
    }

    /// As `list`, for work that goes on past a damaged entry. It has `None` for such a one.
    pub fn list_each(
        &mut self,
        folder: FileId,
        after: Cookie,
        limit: usize,
    ) -> Result<Vec<(Cookie, Option<Entry>)>, FsError> {
        let (prefix, from) = (Table::Listing.key().number(folder.0), Cookie(after.0.saturating_add(1)));
        let rows = self.scan_each(&prefix, &listing_key(folder, from), limit)?;
        Ok(rows
            .into_iter()
            .map(|(key, entry)| (Cookie((&key[prefix.len()..]).get_u64()), entry.ok()))
            .collect())
    }

    /// Follows no symbolic link and checks no permission: for paths that an admin gave.
    pub fn resolve(&mut self, names: &[Bytes]) -> Result<Option<FileId>, FsError> {
        let mut file = ROOT;
        for name in names {
            let Some(entry) = self.entry(file, name)? else { return Ok(None) };
            file = entry.file;
        }
        Ok(Some(file))
    }

    /// Whether `folder` is `ancestor` or lies below it.
    pub fn descends_from(&mut self, mut folder: FileId, ancestor: FileId) -> Result<bool, FsError> {
        while folder != ancestor && folder != ROOT && ancestor != ROOT {
            folder = self.inode(folder)?.folder()?.parent;
        }
        Ok(folder == ancestor || ancestor == ROOT)
    }

    /// Gives `child` a name. `cookie` is the place in the listing of an entry just detached, to keep.
    /// The caller stores both inodes.
    pub fn attach(
        &mut self,
        folder: &mut Inode,
        name: &Name,
        child: &mut Inode,
        cookie: Option<Cookie>,
    ) -> Result<(), FsError> {
        let body = folder.folder()?;
        let last_cookie = body.last_cookie + u64::from(cookie.is_none());
        folder.body = Body::Folder(FolderBody { entries: body.entries + 1, last_cookie, ..body });
        folder.links = folder.links.checked_add(child.is_directory().into()).ok_or(FsError::TooManyLinks)?;
        let entry =
            Entry { cookie: cookie.unwrap_or(Cookie(last_cookie)), file: child.id, name: name.0.clone() };
        self.new_names.note_name(folder.id, &entry.name);
        self.put(&name_key(folder.id, &entry.name), &entry);
        self.put(&listing_key(folder.id, entry.cookie), &entry);
        self.add_home(child, Home { folder: folder.id, name: entry.name })?;
        self.count_attached(folder.id, child)
    }

    pub fn detach(&mut self, folder: &mut Inode, entry: &Entry, child: &mut Inode) -> Result<(), FsError> {
        let body = folder.folder()?;
        folder.body = Body::Folder(FolderBody { entries: body.entries - 1, ..body });
        folder.links -= u32::from(child.is_directory());
        self.delete(&name_key(folder.id, &entry.name));
        self.delete(&listing_key(folder.id, entry.cookie));
        self.count_detached(folder.id, child)?;
        self.remove_home(child, &Home { folder: folder.id, name: entry.name.clone() })
    }

    /// Stores a folder whose entries have changed.
    pub fn put_folder(&mut self, folder: &mut Inode, now: Timestamp) -> FolderChange {
        let before = folder.version;
        folder.note_modification(now);
        self.put_inode(folder);
        FolderChange { before, after: folder.version }
    }
}
