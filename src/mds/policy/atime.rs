//! Access times, kept as Linux's `relatime` keeps them.
//!
//! Reads go to the data servers, which report them a moment later. Moving an access time changes neither the ctime nor
//! the change attribute, so no client drops its cache for it.

use std::time::Duration;

use fanfs_layout::{FileId, Timestamp};
use fanfs_rt::clock;
use hashlink::LruCache;
use parking_lot::Mutex;

use super::idle::time_between;
use crate::error::FsError;
use crate::schema::Inode;
use crate::txn::Txn;

const DAY: Duration = Duration::from_hours(24);

/// How many settings are remembered, which is more than clients can set between a read and its report.
const SETTINGS_MAX: usize = 16_384;

/// When clients last set the access times of some files. The report of an earlier read must not undo that, or `tar
/// --atime-preserve` would preserve nothing.
pub struct AccessTimes(Mutex<LruCache<FileId, Timestamp>>);

fn is_a_day_old(inode: &Inode, now: Timestamp) -> bool {
    time_between(inode.accessed, now) >= DAY
}

impl Default for AccessTimes {
    fn default() -> Self {
        Self(LruCache::new(SETTINGS_MAX).into())
    }
}

impl AccessTimes {
    /// Counts a read at `read_at`.
    pub fn note_read(&self, txn: &mut Txn, inode: &Inode, read_at: Timestamp) -> Result<(), FsError> {
        let is_due = inode.accessed <= inode.modified.max(inode.changed) || is_a_day_old(inode, read_at);
        let is_overtaken = || self.0.lock().peek(&inode.id).is_some_and(|&set_at| set_at > read_at);
        if is_due && !inode.is_read_only && read_at > inode.accessed && !is_overtaken() {
            txn.inode_mut(inode.id)?.accessed = read_at;
        }
        Ok(())
    }

    pub fn note_set<'a>(&'a self, txn: &mut Txn<'a>, file: FileId) {
        txn.on_commit(move || {
            self.0.lock().insert(file, clock::now());
        });
    }
}

/// Counts the use of an empty file or a symbolic link, which no data server sees. The reply waits for this commit, so it
/// is made only once a day.
pub fn note_used_without_data(txn: &mut Txn, inode: &Inode) -> Result<(), FsError> {
    let now = clock::now();
    if !inode.is_read_only && is_a_day_old(inode, now) {
        txn.inode_mut(inode.id)?.accessed = now;
    }
    Ok(())
}
