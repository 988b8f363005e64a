//! The inodes that calls have looked at lately, decoded.
//!
//! The operations of one compound, and the OPEN and CLOSE of one file, read the same inode again and again. Writing an
//! inode's row drops it from here, so the store stays the only place where anything changes.

use std::sync::Arc;

use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;
use fanfs_store::Sequence;

use super::Inode;

/// Enough for the files of a few hundred calls in flight. All leave together then, which costs a hit nothing.
const INODES_MAX: usize = if cfg!(test) { 8 } else { 512 };

#[derive(Default)]
pub struct RecentInodes {
    /// With a commit that holds the row.
    inodes: HashMap<FileId, (Arc<Inode>, Sequence)>,
    /// Read since the last `keep` or `undo`, and so perhaps from changes that will be undone.
    provisional: Vec<FileId>,
}

impl RecentInodes {
    pub fn get(&self, id: FileId) -> Option<&(Arc<Inode>, Sequence)> {
        self.inodes.get(&id)
    }

    pub fn add(&mut self, inode: Arc<Inode>) {
        if self.inodes.len() >= INODES_MAX {
            self.clear();
        }
        self.provisional.push(inode.id);
        self.inodes.insert(inode.id, (inode, Sequence::default()));
    }

    pub fn forget(&mut self, id: FileId) {
        self.inodes.remove(&id);
    }

    pub fn clear(&mut self) {
        self.inodes.clear();
        self.provisional.clear();
    }

    /// `sequence` holds all that was read since the last call.
    pub fn keep(&mut self, sequence: Sequence) {
        for id in self.provisional.drain(..) {
            self.inodes.entry(id).and_modify(|(_, known)| *known = sequence);
        }
    }

    pub fn undo(&mut self) {
        for id in self.provisional.drain(..) {
            self.inodes.remove(&id);
        }
    }
}

#[cfg(test)]
mod tests {
    use fanfs_layout::Timestamp;
    use fanfs_store::MemoryDisk;

    use super::*;
    use crate::error::FsError;
    use crate::namespace::{inode_key, make_root};
    use crate::tables::Tables;
    use crate::volume::ROOT;

    /// Nothing is committed unless the test says so.
    fn tables() -> Tables {
        let mut tables = Tables::new(MemoryDisk::default().open_manual());
        make_root(&mut tables, Timestamp::default()).unwrap();
        tables
    }

    fn set_uid(tables: &mut Tables, uid: u32) {
        let root = tables.inode(ROOT).unwrap();
        tables.put_inode(&Inode { uid, ..root });
    }

    fn uid(tables: &mut Tables) -> Result<u32, FsError> {
        tables.view_inode(ROOT).map(|inode| inode.uid)
    }

    #[test]
    fn a_view_follows_every_change_and_every_undo() {
        let mut tables = tables();
        assert_eq!(uid(&mut tables), Ok(0));
        tables.keep();
        set_uid(&mut tables, 7);
        assert_eq!(uid(&mut tables), Ok(7));
        tables.undo();
        assert_eq!(uid(&mut tables), Ok(0));
        tables.keep();
        tables.store().delete(&inode_key(ROOT));
        assert_eq!(uid(&mut tables), Err(FsError::Stale));
    }

    #[test]
    fn whoever_sees_an_uncommitted_inode_waits_for_its_commit() {
        let mut tables = tables();
        tables.keep();
        let made = tables.end();
        assert_ne!(made, Sequence::default());
        for _ in 0..2 {
            uid(&mut tables).unwrap();
            tables.keep();
            assert_eq!(tables.end(), made);
        }
        tables.inode(ROOT).unwrap();
        assert_eq!(tables.end(), made);
        tables.commit_queued();
        uid(&mut tables).unwrap();
        assert_eq!(tables.end(), Sequence::default());
    }
}
