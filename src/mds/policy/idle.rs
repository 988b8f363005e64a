//! Idle time: when a file was last used, and an index of when that will next matter.
//!
//! Use does not move a file's row in the index. When the row comes due, the review finds that the file has
//! been used since, and makes a new one. So a busy file costs one review for each idle period.

use std::collections::BTreeSet;
use std::time::Duration;

use fanfs_layout::{FileId, Timestamp};
use fanfs_rt::clock;

use super::Policies;
use crate::error::FsError;
use crate::objects::segments;
use crate::schema::{DUE, Due, FileBody, Inode};
use crate::txn::{Changed, Lock, Mode, Txn};

/// A use is stored only if the last is older than this part of the shortest `idle_for`.
const GRAINS_PER_PERIOD: u32 = 16;

/// A use is stored this often even without such a rule, so that one added later does not take files in use for idle.
const GRAIN_MAX: Duration = Duration::from_hours(1);

pub fn time_between(earlier: Timestamp, later: Timestamp) -> Duration {
    let since_1970 = |time: Timestamp| Duration::new(time.seconds.max(0) as u64, time.nanoseconds);
    since_1970(later).saturating_sub(since_1970(earlier))
}

/// Says whether the file's idle time has begun, which it does once it has contents and is sealed.
fn can_idle(file: &FileBody) -> bool {
    file.size > 0 && file.unsealed_segments == 0
}

pub(super) fn idle_seconds(file: &FileBody, used: Timestamp, now: Timestamp) -> u64 {
    if can_idle(file) { time_between(used, now).as_secs() } else { 0 }
}

/// Gives when a file or one that it shares objects with was last used. Clones and snapshots share objects with the file
/// that those were made for. That file keeps the time for them all, so that an idle one does not send away what another reads.
pub(super) fn shared_last_use(txn: &mut Txn, inode: &Inode) -> Result<Timestamp, FsError> {
    let makers: BTreeSet<_> = segments(txn, inode)?
        .iter()
        .filter(|it| it.object.is_shared())
        .map(|it| it.object.owner.file)
        .collect();
    let mut used = inode.file()?.used;
    for maker in makers {
        if let Some(maker) = txn.find_inode(maker)? {
            used = used.max(maker.file()?.used);
        }
    }
    Ok(used)
}

impl Policies {
    /// Has the file reviewed no later than when it has been idle for this long.
    pub(super) fn schedule(&self, txn: &mut Txn, id: FileId, idle_seconds: u64) -> Result<(), FsError> {
        let file = txn.file_mut(id)?;
        let at = Timestamp {
            seconds: file.used.seconds.max(0).saturating_add_unsigned(idle_seconds),
            ..file.used
        };
        if can_idle(file) && file.due.is_none_or(|due| at < due) {
            file.due = Some(at);
        }
        Ok(())
    }

    /// Brings [`DUE`] in line with the inodes that the transaction has changed. It is called once, before the commit.
    pub fn update_schedule<'a>(&'a self, txn: &mut Txn<'a>) {
        for (file, Changed { old, new }) in txn.changed_inodes() {
            let [old, new] = [old, new].map(|inode| inode?.file().ok()?.due);
            if old == new {
                continue;
            }
            if let Some(at) = old {
                txn.delete(&DUE.at((at, file)));
            }
            if let Some(at) = new {
                txn.put(&DUE.at((at, file)), &Due { at, file });
                txn.on_commit(move || self.note_due(at));
            }
        }
    }

    /// Notes that a file may be due at this time.
    pub fn note_due(&self, at: Timestamp) {
        let mut from = self.due_from.lock();
        *from = Some(from.map_or(at, |from| from.min(at)));
    }

    /// Gives the time from which to scan [`DUE`], if a file may be due now. The first row that the caller leaves there
    /// must go to [`Self::note_due`].
    pub fn take_due(&self, now: Timestamp) -> Option<Timestamp> {
        self.due_from.lock().take_if(|from| *from <= now)
    }

    /// Takes a row off the schedule, and has its file reviewed.
    pub fn review_due(&self, txn: &mut Txn, Due { at, file }: Due) -> Result<(), FsError> {
        txn.lock(Lock::File(file), Mode::Exclusive)?;
        match txn.find_inode(file)? {
            Some(inode) if inode.file()?.due == Some(at) => {
                txn.file_mut(file)?.due = None;
                txn.request_review(file);
            }
            _ => txn.delete(&DUE.at((at, file))),
        }
        Ok(())
    }

    /// Gives the present time, if a use now is worth storing.
    pub(super) fn new_use(&self, file: &FileBody) -> Option<Timestamp> {
        let shortest = self.in_force().shortest_idle_seconds.map(Duration::from_secs);
        let grain = shortest.map_or(GRAIN_MAX, |shortest| GRAIN_MAX.min(shortest / GRAINS_PER_PERIOD));
        Some(clock::paced_now()).filter(|&now| time_between(file.used, now) >= grain)
    }

    /// Counts a read. `read_at` is `None` if a client has read only another file that shares its objects.
    pub fn note_read(&self, txn: &mut Txn, id: FileId, read_at: Option<Timestamp>) -> Result<(), FsError> {
        let Some(inode) = txn.find_inode(id)? else { return Ok(()) };
        if let Some(read_at) = read_at {
            self.access_times.note_read(txn, &inode, read_at)?;
        }
        if let Some(now) = self.new_use(inode.file()?) {
            txn.file_mut(id)?.used = now;
            if self.in_force().shortest_idle_seconds.is_some() {
                txn.request_review(id);
            }
        }
        Ok(())
    }
}
