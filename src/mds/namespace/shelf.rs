//! The hidden folder `.snapshot`, and trees that hang nowhere.
//!
//! A folder's *shelf* holds its snapshots, and exists while there are any. It has a row by name and none in the
//! listing, so it is found only by those who ask for it.

use bytes::Bytes;
use fanfs_layout::{FileId, Timestamp};

use super::create::new_inode;
use super::folder::name_key;
use super::{Body, Caller, Cookie, Entry, FolderBody, Home, Inode};
use crate::error::FsError;
use crate::tables::Tables;

pub const SHELF_NAME: &[u8] = b".snapshot";
/// The parent of a tree that is being built or deleted. No inode has this id.
pub const NOWHERE: FileId = FileId(0);

impl Inode {
    /// Of a folder. The caller stores it.
    pub fn set_parent(&mut self, parent: FileId) -> Result<(), FsError> {
        self.body = Body::Folder(FolderBody { parent, ..self.folder()? });
        Ok(())
    }

    pub fn shelf(&self) -> Option<FileId> {
        self.folder().ok()?.shelf
    }
}

impl Tables {
    /// The new `change` attribute makes clients forget what they knew about the name.
    fn set_shelf(
        &mut self,
        folder: &mut Inode,
        shelf: Option<FileId>,
        now: Timestamp,
    ) -> Result<(), FsError> {
        folder.body = Body::Folder(FolderBody { shelf, ..folder.folder()? });
        folder.note_change(now);
        self.put_inode(folder);
        Ok(())
    }

    /// The caller stores the shelf. Who may enter is decided by `folder`, and by each snapshot's own top.
    pub fn add_shelf(&mut self, folder: &mut Inode, now: Timestamp) -> Result<Inode, FsError> {
        if self.entry(folder.id, SHELF_NAME)?.is_some() {
            return Err(FsError::Exists);
        }
        let (id, name) = (self.new_file_id()?, Bytes::from_static(SHELF_NAME));
        self.new_names.note_name(folder.id, &name);
        self.put(
            &name_key(folder.id, &name),
            &Entry { cookie: Cookie::default(), file: id, name: name.clone() },
        );
        self.set_shelf(folder, Some(id), now)?;
        let owner = Caller { uid: folder.uid, gid: folder.gid, groups: Vec::new() };
        let shelf = new_inode(id, &owner, 0o555, Body::empty_folder(folder.id), now);
        Ok(Inode { is_frozen: true, home: Some(Home { folder: folder.id, name }), ..shelf })
    }

    /// One that is empty.
    pub fn remove_shelf(&mut self, shelf: &Inode, now: Timestamp) -> Result<(), FsError> {
        let mut folder = self.inode(shelf.folder()?.parent)?;
        self.delete(&name_key(folder.id, SHELF_NAME));
        self.set_shelf(&mut folder, None, now)?;
        self.delete_inode(shelf)
    }

    /// Whether `folder` is a snapshot's copy of the folder at `path`.
    pub fn is_copy_of(&mut self, folder: FileId, path: &[Bytes]) -> Result<bool, FsError> {
        let (mut inode, mut rest) = (self.inode(folder)?, path);
        while let Some(home) = inode.home.take().filter(|_| inode.is_frozen) {
            let parent = self.inode(home.folder)?;
            let owner = parent.folder()?.parent;
            if parent.is_frozen && owner != NOWHERE && self.inode(owner)?.shelf() == Some(parent.id) {
                return Ok(self.resolve(rest)? == Some(owner));
            }
            match rest.split_last() {
                Some((last, others)) if *last == home.name => (inode, rest) = (parent, others),
                _ => break,
            }
        }
        Ok(false)
    }
}
