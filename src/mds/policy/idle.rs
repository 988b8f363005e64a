//! Idle time: when a file was last used, and an index of when that will next matter.
//!
//! Use does not move a file's row in the index. When the row comes due, the review finds that the file has
//! been used since, and makes a new one. So a busy file costs one review for each idle period.

use std::time::Duration;

use fanfs_control::policy::{Read, Reads, TimedRead};
use fanfs_layout::{FileId, Timestamp};
use fanfs_rt::clock;
use fanfs_xdr::xdr_struct;

use super::WORK_PER_TURN;
use crate::MetadataServer;
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::{FileBody, Inode};
use crate::tables::{Key, Table, Tables};

/// A use is stored only if the last is older than this part of the shortest `idle_for`.
const GRAINS_PER_PERIOD: u32 = 16;
/// Also without such a rule, so that one added later does not take files in use for idle.
const GRAIN_MAX: Duration = Duration::from_hours(1);

xdr_struct! {
    struct Due {
        at: Timestamp,
        file: FileId,
    }
}

fn due_key(at: Timestamp, file: FileId) -> Key {
    Table::Due.key().number(at.seconds.max(0) as u64).number(at.nanoseconds).number(file.0)
}

pub(super) fn time_between(earlier: Timestamp, later: Timestamp) -> Duration {
    let since_1970 = |time: Timestamp| Duration::new(time.seconds.max(0) as u64, time.nanoseconds);
    since_1970(later).saturating_sub(since_1970(earlier))
}

/// Idle time begins once a file has contents and is sealed.
fn can_idle(file: &FileBody) -> bool {
    file.size > 0 && file.unsealed_segments == 0
}

pub(super) fn idle_seconds(file: &FileBody, now: Timestamp) -> u64 {
    if can_idle(file) { time_between(file.used, now).as_secs() } else { 0 }
}

impl Tables {
    pub fn unschedule(&mut self, inode: &Inode) {
        if let Some(at) = inode.file().ok().and_then(|file| file.due) {
            self.delete(&due_key(at, inode.id));
        }
    }
}

impl Core {
    /// Has the file reviewed no later than when it has been idle for this long. The caller stores the inode.
    pub(super) fn schedule(&mut self, inode: &mut Inode, idle_seconds: u64) -> Result<(), FsError> {
        let file = inode.file()?;
        let at = Timestamp {
            seconds: file.used.seconds.max(0).saturating_add_unsigned(idle_seconds),
            ..file.used
        };
        if can_idle(file) && file.due.is_none_or(|due| at < due) {
            self.tables.unschedule(inode);
            self.tables.put(&due_key(at, inode.id), &Due { at, file: inode.id });
            inode.file_mut()?.due = Some(at);
            self.policy.due_from = self.policy.due_from.into_iter().chain([at]).min();
        }
        Ok(())
    }

    /// One turn. Says whether there may be more to do.
    pub(super) fn review_due(&mut self) -> Result<bool, FsError> {
        let (now, mut work) = (clock::paced_now(), 0);
        let Some(from) = self.policy.due_from.filter(|&from| from <= now) else { return Ok(false) };
        let page: Vec<Due> =
            self.tables.scan(&Table::Due.key(), &due_key(from, FileId(0)), WORK_PER_TURN + 1)?;
        // The reviews below may lower it again.
        self.policy.due_from = None;
        for Due { at, file } in page {
            if at > now || work >= WORK_PER_TURN {
                self.policy.due_from = self.policy.due_from.into_iter().chain([at]).min();
                return Ok(at <= now);
            }
            work += 1;
            self.tables.delete(&due_key(at, file));
            let reviewed = self.keep_or_skip(|core| {
                let Some(mut inode) = core.surviving(file)? else { return Ok(()) };
                work += inode.segment_limit();
                inode.file_mut()?.due.take_if(|due| *due == at);
                core.apply_rules(&mut inode, false)?;
                core.tables.put_inode(&inode);
                Ok(())
            });
            if let Err(error) = reviewed {
                self.tables.put(&due_key(at, file), &Due { at, file });
                self.tables.keep();
                self.policy.due_from = self.policy.due_from.into_iter().chain([at]).min();
                return Err(error);
            }
        }
        Ok(false)
    }

    /// Counts a use, and says whether that is worth storing.
    pub(super) fn touch(&self, file: &mut FileBody) -> bool {
        let shortest = self.policy.in_force.shortest_idle_seconds.map(Duration::from_secs);
        let grain = shortest.map_or(GRAIN_MAX, |shortest| GRAIN_MAX.min(shortest / GRAINS_PER_PERIOD));
        let now = clock::paced_now();
        let is_news = time_between(file.used, now) >= grain;
        file.used = if is_news { now } else { file.used };
        is_news
    }

    /// Clones and snapshots share objects with the file that those were made for. That file keeps the time of
    /// last use for them all, so that an idle one does not send away what another reads.
    pub(super) fn share_last_use(&mut self, inode: &mut Inode) -> Result<bool, FsError> {
        let own = inode.file()?.used;
        let shared = self.tables.segments(inode)?.into_iter().filter(|segment| segment.object.is_shared());
        let mut makers: Vec<_> = shared.map(|segment| segment.object.home.file).collect();
        makers.dedup();
        for maker in makers {
            if let Some(maker) = self.surviving(maker)? {
                let used = &mut inode.file_mut()?.used;
                *used = maker.file()?.used.max(*used);
            }
        }
        Ok(inode.file()?.used > own)
    }

    /// `read_at` is `None` if a client has read only another file that shares its objects.
    fn note_file_read(&mut self, file: FileId, read_at: Option<Timestamp>) -> Result<(), FsError> {
        let Some(mut inode) = self.surviving(file)? else { return Ok(()) };
        let is_accessed = read_at.is_some_and(|at| self.policy.access_times.note_read(&mut inode, at));
        let is_touched = self.touch(inode.file_mut()?);
        if is_touched && self.policy.in_force.shortest_idle_seconds.is_some() {
            self.apply_rules(&mut inode, false)?;
        }
        if is_touched || is_accessed {
            self.tables.put_inode(&inode);
        }
        Ok(())
    }

    fn hear_read(&mut self, TimedRead { read, at }: TimedRead) -> Result<(), FsError> {
        let Read { file, object, drive } = read;
        self.note_file_read(file, Some(at.min(clock::now())))?;
        let Some(object) = object.map(|object| self.tables.object(object)).transpose()?.flatten() else {
            return Ok(());
        };
        if object.is_shared() && object.home.file != file {
            self.note_file_read(object.home.file, None)?;
        }
        self.note_read(object.id, drive)
    }
}

impl MetadataServer {
    /// Nobody waits for these commits: a crash may forget the last reads.
    pub(crate) async fn hear_reads(&self, Reads(reads): Reads) {
        for turn in reads.chunks(WORK_PER_TURN / 4) {
            let _ = self.transact(|core| {
                turn.iter().try_for_each(|&read| core.keep_or_skip(|core| core.hear_read(read)))
            });
            tokio::task::yield_now().await;
        }
    }
}
