//! Walks over files, a page at a time, while they may change.

use bytes::Bytes;
use fanfs_layout::FileId;

use super::shelf::SHELF_NAME;
use super::{Cookie, Inode, inode_key};
use crate::error::FsError;
use crate::tables::{Table, Tables};

const ENTRIES_PER_PAGE: usize = 256;
/// A page ends with the file that reaches this, so that its segments too can be read in one transaction.
const SEGMENTS_PER_PAGE: u32 = 1024;

impl Tables {
    /// Some of the files that have a segment that is not sealed, by rising id, and where to go on. A short page is
    /// the last: busy clients would always have added one more file.
    pub fn unsealed_after(&mut self, file: FileId) -> Result<(Vec<FileId>, Option<FileId>), FsError> {
        let from = Table::Unsealed.key().number(file.0 + 1);
        let files: Vec<FileId> = self.scan(&Table::Unsealed.key(), &from, ENTRIES_PER_PAGE)?;
        let next = files.get(ENTRIES_PER_PAGE - 1).copied();
        Ok((files, next))
    }
}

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
        let mut rest = entries.get(ENTRIES_PER_PAGE - 1).map(|last| last.cookie);
        let (position, mut files, mut segments) = (self.ahead.len(), Vec::new(), 0);
        for entry in entries {
            let (inode, path) = (tables.inode(entry.file)?, [&path[..], b"/", &entry.name].concat().into());
            if inode.is_directory() {
                self.ahead.push((inode.id, Cookie::default(), path));
            } else if let Ok(body) = inode.file() {
                segments += body.segment_limit;
                files.push((path, inode));
            }
            if segments >= SEGMENTS_PER_PAGE {
                rest = Some(entry.cookie);
                break;
            }
        }
        // Below its subfolders, so that the stack holds at most a page for each level.
        if let Some(after) = rest {
            self.ahead.insert(position, (folder, after, path));
        }
        Ok(Some(files))
    }
}

#[cfg(test)]
mod tests {
    use fanfs_layout::{Settings, Timestamp};
    use fanfs_store::Store;

    use super::*;
    use crate::namespace::{Body, Caller, Changes, Name, create, make_root};
    use crate::volume::ROOT;

    #[test]
    fn a_page_of_large_files_is_short_and_the_next_goes_on_after_it() {
        let (tables, now) = (&mut Tables::new(Store::in_memory()), Timestamp::default());
        make_root(tables, now).unwrap();
        for name in ["a", "b", "c"] {
            let (root, name) = (tables.inode(ROOT).unwrap(), Name::new(name.into()).unwrap());
            let body = Body::empty_file(Settings::default(), None);
            let (mut inode, _) =
                create(tables, &Caller::default(), root, &name, body, &Changes::default(), now).unwrap();
            inode.file_mut().unwrap().segment_limit = SEGMENTS_PER_PAGE / 2;
            tables.put_inode(&inode);
        }
        let mut walk = Walk::below(ROOT);
        let pages = std::iter::from_fn(|| walk.next_page(tables).unwrap());
        let paths = pages.map(|page| Vec::from_iter(page.into_iter().map(|(path, _)| path)));
        assert_eq!(Vec::from_iter(paths), [vec!["/a", "/b"], vec!["/c"]]);
    }
}
