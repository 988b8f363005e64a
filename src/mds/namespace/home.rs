//! The way from an inode to its names.
//!
//! The inode holds its newest name. Only a file with hard links has rows for the others.

use bytes::Bytes;
use fanfs_layout::FileId;
use fanfs_xdr::xdr_struct;

use super::{Inode, inode_key};
use crate::error::FsError;
use crate::tables::{Key, Table, Tables};
use crate::volume::ROOT;

xdr_struct! {
    pub struct Home {
        pub folder: FileId,
        pub name: Bytes,
    }
}

fn links_key(file: FileId) -> Key {
    Table::Link.key().number(file.0)
}

fn link_key(file: FileId, home: &Home) -> Key {
    links_key(file).number(home.folder.0).bytes(&home.name)
}

impl Tables {
    /// `None` if it has no name.
    pub fn path_of(&mut self, mut file: FileId) -> Result<Option<Vec<u8>>, FsError> {
        let mut names = Vec::new();
        while file != ROOT {
            let Some(home) = self.get::<Inode>(&inode_key(file))?.and_then(|inode| inode.home) else {
                return Ok(None);
            };
            names.push(home.name);
            file = home.folder;
        }
        Ok(Some(names.iter().rev().flat_map(|name| [&b"/"[..], name].concat()).collect()))
    }

    pub(super) fn add_home(&mut self, inode: &mut Inode, home: Home) -> Result<(), FsError> {
        inode.last_folder = None;
        let Some(earlier) = inode.home.replace(home) else { return Ok(()) };
        self.put(&link_key(inode.id, &earlier), &earlier);
        self.count_link(inode, &earlier)
    }

    /// `inode.links` must still count the name.
    pub(super) fn remove_home(&mut self, inode: &mut Inode, home: &Home) -> Result<(), FsError> {
        self.path_heads.note_detached(inode);
        if inode.home.as_ref() != Some(home) {
            return self.delete_link(inode, home);
        }
        (inode.home, inode.last_folder) = (None, inode.file().is_ok().then_some(home.folder));
        if inode.links > 1
            && !inode.is_directory()
            && let Some(other) = self.scan(&links_key(inode.id), &links_key(inode.id), 1)?.pop()
        {
            self.delete_link(inode, &other)?;
            inode.home = Some(other);
        }
        Ok(())
    }

    fn delete_link(&mut self, inode: &Inode, name: &Home) -> Result<(), FsError> {
        self.delete(&link_key(inode.id, name));
        self.uncount_link(inode, name)
    }
}
