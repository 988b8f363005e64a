//! The way from an inode to its names.
//!
//! The inode holds its newest name. Only a file with hard links has rows for the others.

use bytes::Bytes;

use super::Inode;
use crate::layout::FileId;
use crate::mds::error::FsError;
use crate::mds::tables::{Key, Table, Tables};
use crate::xdr::xdr_struct;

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
    pub(super) fn add_home(&mut self, inode: &mut Inode, home: Home) {
        inode.last_folder = None;
        if let Some(earlier) = inode.home.replace(home) {
            self.put(&link_key(inode.id, &earlier), &earlier);
        }
    }

    /// `inode.links` must still count the name.
    pub(super) fn remove_home(&mut self, inode: &mut Inode, home: &Home) -> Result<(), FsError> {
        if inode.home.as_ref() != Some(home) {
            self.delete(&link_key(inode.id, home));
            return Ok(());
        }
        (inode.home, inode.last_folder) = (None, inode.file().is_ok().then_some(home.folder));
        if inode.links > 1 && !inode.is_folder() {
            inode.home = self.scan(&links_key(inode.id), &links_key(inode.id), 1)?.pop();
            inode.home.iter().for_each(|other| self.delete(&link_key(inode.id, other)));
        }
        Ok(())
    }
}
