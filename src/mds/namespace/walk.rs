//! A walk over a tree, a page at a time, while it may change.

use bytes::Bytes;

use super::shelf::SHELF_NAME;
use super::{Cookie, Inode, inode_key};
use crate::layout::FileId;
use crate::mds::error::FsError;
use crate::mds::tables::Tables;

const ENTRIES_PER_PAGE: usize = 256;

/// It finds every file that stays where it is.
pub struct Walk {
    /// Folders, how far each has been listed, and their paths below the top.
    ahead: Vec<(FileId, Cookie, Bytes)>,
    enters_snapshots: bool,
}

impl Walk {
    pub fn below(folder: FileId) -> Self {
        Self { ahead: vec![(folder, Cookie::default(), Bytes::new())], enters_snapshots: false }
    }

    pub fn with_snapshots(self) -> Self {
        Self { enters_snapshots: true, ..self }
    }

    /// Some regular files with their paths, or `None` at the end.
    pub fn next_page(&mut self, tables: &mut Tables) -> Result<Option<Vec<(Bytes, Inode)>>, FsError> {
        let Some((folder, after, path)) = self.ahead.pop() else { return Ok(None) };
        if self.enters_snapshots && after == Cookie::default() {
            let shelf = tables.get::<Inode>(&inode_key(folder))?.and_then(|folder| folder.shelf());
            self.ahead
                .extend(shelf.map(|shelf| (shelf, after, [&path[..], b"/", SHELF_NAME].concat().into())));
        }
        let entries = tables.list(folder, after, ENTRIES_PER_PAGE)?;
        self.ahead.extend(entries.get(ENTRIES_PER_PAGE - 1).map(|last| (folder, last.cookie, path.clone())));
        let mut files = Vec::new();
        for entry in entries {
            let (inode, path) = (tables.inode(entry.file)?, [&path[..], b"/", &entry.name].concat().into());
            if inode.is_folder() {
                self.ahead.push((inode.id, Cookie::default(), path));
            } else if inode.file().is_ok() {
                files.push((path, inode));
            }
        }
        Ok(Some(files))
    }
}
