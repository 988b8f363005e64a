//! A directory's entries.
//!
//! Each entry has two rows: one by name, and one by a cookie that the directory hands out in rising
//! order. A listing resumes after a cookie, so it stays valid while other entries come and go.

use std::fmt::Debug;

use bytes::Bytes;
use fanfs_layout::{FileId, Permission, Timestamp};

use super::links::{add_link, remove_link};
use super::permission::Caller;
use crate::error::FsError;
use crate::schema::{Cookie, Entry, Inode, LISTINGS, NAMES, ParentLink, ROOT, Rows};
use crate::txn::Txn;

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

/// A directory's version around one operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DirectoryChange {
    pub before: u64,
    pub after: u64,
}

impl DirectoryChange {
    pub fn none(directory: &Inode) -> Self {
        Self { before: directory.version, after: directory.version }
    }
}

/// Gives the entry, if `caller` may search the directory.
pub fn look_up(
    txn: &mut Txn,
    caller: &Caller,
    directory: &Inode,
    name: &Name,
) -> Result<Option<Entry>, FsError> {
    directory.directory()?;
    caller.check(directory, Permission::EXECUTE)?;
    txn.entry(directory.id, name.bytes())
}

/// Gives the rows of a directory's listing behind the cookie `after`.
pub fn listing(directory: FileId, after: Cookie) -> Rows<Entry> {
    LISTINGS.under(directory).from(&LISTINGS.at((directory, Cookie(after.0.saturating_add(1)))))
}

/// Follows a path that an admin gave, and so no symbolic link and no permission.
pub fn resolve(txn: &mut Txn, names: &[Bytes]) -> Result<Option<FileId>, FsError> {
    let mut file = ROOT;
    for name in names {
        let Some(entry) = txn.entry(file, name)? else { return Ok(None) };
        file = entry.file;
    }
    Ok(Some(file))
}

/// Gives `child` a name. `cookie` is the place in the listing of an entry that has just been detached, to keep.
pub fn attach(
    txn: &mut Txn,
    directory: FileId,
    name: &Name,
    child: FileId,
    cookie: Option<Cookie>,
) -> Result<(), FsError> {
    let is_directory = txn.inode_for_update(child)?.is_directory();
    let parent = txn.inode_mut(directory)?;
    parent.links = parent.links.checked_add(is_directory.into()).ok_or(FsError::TooManyLinks)?;
    let body = parent.directory_mut()?;
    body.entries += 1;
    body.last_cookie += u64::from(cookie.is_none());
    let entry =
        Entry { cookie: cookie.unwrap_or(Cookie(body.last_cookie)), file: child, name: name.0.clone() };
    txn.put_entry(directory, &entry);
    txn.put(&LISTINGS.at((directory, entry.cookie)), &entry);
    // The inode may outlive the call, and must not hold on to the buffer that the name came in.
    add_link(txn, child, ParentLink { directory, name: Bytes::copy_from_slice(&entry.name) })
}

/// Takes a name away. The file's count of links must still include it.
pub fn detach(txn: &mut Txn, directory: FileId, entry: &Entry) -> Result<(), FsError> {
    let is_directory = txn.inode_for_update(entry.file)?.is_directory();
    let parent = txn.inode_mut(directory)?;
    parent.links -= u32::from(is_directory);
    parent.directory_mut()?.entries -= 1;
    txn.delete(&NAMES.at((directory, &entry.name)));
    txn.delete(&LISTINGS.at((directory, entry.cookie)));
    remove_link(txn, entry.file, &ParentLink { directory, name: entry.name.clone() })
}

/// Sets the times and the version of a directory whose entries have changed.
pub fn note_entries_changed(
    txn: &mut Txn,
    directory: FileId,
    now: Timestamp,
) -> Result<DirectoryChange, FsError> {
    let directory = txn.inode_mut(directory)?;
    let before = directory.version;
    directory.note_modification(now);
    Ok(DirectoryChange { before, after: directory.version })
}
