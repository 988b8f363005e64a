//! Access times, kept as Linux's `relatime` keeps them.
//!
//! Reads go to the data servers, which report them a moment later. Moving an access time changes neither the ctime nor
//! the change attribute, so no client drops its cache for it.

use std::time::Duration;

use fanfs_layout::{FileId, Timestamp};
use fanfs_rt::clock;
use hashlink::LruCache;

use super::idle::time_between;
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::Inode;

const DAY: Duration = Duration::from_hours(24);
/// More than clients can set between a read and its report.
const SETTINGS_MAX: usize = 16_384;

/// When clients last set the access times of some files. The report of an earlier read must not undo that, or `tar
/// --atime-preserve` would preserve nothing.
pub(super) struct AccessTimes(LruCache<FileId, Timestamp>);

impl Default for AccessTimes {
    fn default() -> Self {
        Self(LruCache::new(SETTINGS_MAX))
    }
}

fn is_a_day_old(inode: &Inode, now: Timestamp) -> bool {
    time_between(inode.accessed, now) >= DAY
}

impl AccessTimes {
    /// Counts a read at `read_at`, and says whether the inode is to be stored for that.
    pub(super) fn note_read(&self, inode: &mut Inode, read_at: Timestamp) -> bool {
        let is_due = inode.accessed <= inode.modified.max(inode.changed) || is_a_day_old(inode, read_at);
        let is_overtaken = self.0.peek(&inode.id).is_some_and(|&set_at| set_at > read_at);
        let moves = is_due && !is_overtaken && !inode.is_frozen && read_at > inode.accessed;
        if moves {
            inode.accessed = read_at;
        }
        moves
    }
}

impl Core {
    pub fn note_access_time_set(&mut self, file: FileId) {
        self.policy.access_times.0.insert(file, clock::now());
    }

    /// Counts the source of a copy or clone as read.
    pub fn note_copied(&mut self, file: FileId) -> Result<(), FsError> {
        let mut inode = self.tables.inode(file)?;
        if self.policy.access_times.note_read(&mut inode, clock::now()) {
            self.tables.put_inode(&inode);
        }
        Ok(())
    }

    /// Counts the use of an empty file or a symbolic link, which no data server sees. The reply waits for this commit,
    /// so it is made only once a day.
    pub fn note_used_without_data(&mut self, inode: &Inode) {
        let now = clock::now();
        if !inode.is_frozen && is_a_day_old(inode, now) {
            self.tables.put_inode(&Inode { accessed: now, ..inode.clone() });
        }
    }
}
