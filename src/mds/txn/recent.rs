//! The inodes that each thread has used last, decoded.
//!
//! Calls that follow each other read the same few inodes. This spares all but the
//! first the store's cache, whose locks all threads share, and the decoding.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fanfs_layout::FileId;
use fanfs_store::Sequence;

use crate::schema::Inode;
use crate::sharded::Sharded;

const CHANGE_COUNTERS: usize = 4096;

struct Recent {
    inode: Arc<Inode>,
    /// The file's count of changes before the inode was read.
    change_count: u64,
    /// The commit on which a reader of the inode depends.
    sequence: Sequence,
}

pub struct RecentInodes {
    slots: Sharded<Box<[Option<Recent>]>>,
    /// How often the files whose ids hash to each counter have changed.
    change_counts: Box<[AtomicU64]>,
}

impl RecentInodes {
    pub fn new(per_thread: usize) -> Self {
        Self {
            slots: Sharded::new(|| (0..per_thread).map(|_| None).collect()),
            change_counts: (0..CHANGE_COUNTERS).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    fn counter(&self, file: FileId) -> &AtomicU64 {
        &self.change_counts[file.0 as usize % CHANGE_COUNTERS]
    }

    /// Gives the file's count of changes, which must be read before its inode is.
    pub fn change_count(&self, file: FileId) -> u64 {
        self.counter(file).load(Ordering::Acquire)
    }

    pub fn get(&self, file: FileId, change_count: u64) -> Option<(Arc<Inode>, Sequence)> {
        let slots = self.slots.of_this_thread();
        let recent = slots[file.0 as usize % slots.len()].as_ref()?;
        (recent.inode.id == file && recent.change_count == change_count)
            .then(|| (recent.inode.clone(), recent.sequence))
    }

    pub fn keep(&self, inode: Arc<Inode>, change_count: u64, sequence: Sequence) {
        let mut slots = self.slots.of_this_thread();
        let slot = inode.id.0 as usize % slots.len();
        slots[slot] = Some(Recent { inode, change_count, sequence });
    }

    /// Voids what every thread has of the file, and gives its new count of changes. The store must show the change
    /// already, and the file's lock must still be held.
    pub fn note_changed(&self, file: FileId) -> u64 {
        self.counter(file).fetch_add(1, Ordering::AcqRel) + 1
    }
}
