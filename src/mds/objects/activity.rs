//! What has happened lately to each file that has an open segment.
//!
//! It decides when a file's attributes are current without asking, and when the file is idle enough
//! to seal. It is not stored: after a restart every such file counts as just written.

use std::fmt::Debug;
use std::time::Duration;

use fanfs_layout::FileId;
use hashlink::LinkedHashMap;
use tokio::time::Instant;

use crate::sharded::{SHARDS, Sharded};

/// A point in the order of the events that may have ended a write to one file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(u64);

struct Activity {
    at: Instant,
    written: Moment,
    /// When the last complete round of probes began.
    asked: Moment,
    only_root_wrote: bool,
}

#[derive(Default)]
struct Shard {
    /// The file with the oldest activity comes first.
    files: LinkedHashMap<FileId, Activity>,
    moment: Moment,
}

#[derive(Default)]
pub struct Activities(Sharded<Shard>);

impl Shard {
    fn note_written(&mut self, file: FileId, now: Instant) -> Option<&mut Activity> {
        let activity = self.files.to_back(&file)?;
        self.moment.0 += 1;
        activity.at = now;
        activity.written = self.moment;
        Some(activity)
    }
}

impl Activities {
    pub(super) fn recovered(files: Vec<FileId>, now: Instant) -> Self {
        let activities = Self::default();
        for file in files {
            activities.begin(file, now);
            activities.note_writer(file, false, now);
        }
        activities
    }

    pub(super) fn begin(&self, file: FileId, now: Instant) {
        let mut shard = self.0.of(&file);
        shard
            .files
            .insert(file, Activity { at: now, written: Moment(0), asked: Moment(0), only_root_wrote: true });
        shard.note_written(file, now);
    }

    pub(super) fn end(&self, file: FileId) {
        self.0.of(&file).files.remove(&file);
    }

    /// Notes that someone has been given a handle to write with.
    pub(super) fn note_writer(&self, file: FileId, is_root: bool, now: Instant) {
        if let Some(activity) = self.0.of(&file).note_written(file, now) {
            activity.only_root_wrote &= is_root;
        }
    }

    pub(super) fn only_root_wrote(&self, file: FileId) -> bool {
        self.0.of(&file).files.get(&file).is_some_and(|activity| activity.only_root_wrote)
    }

    /// Notes that writes may have reached the data servers up to now.
    pub fn note_written(&self, file: FileId, now: Instant) {
        self.0.of(&file).note_written(file, now);
    }

    pub fn moment(&self, file: FileId) -> Moment {
        self.0.of(&file).moment
    }

    /// Notes that every open object of the file has answered a probe that `began` then.
    pub fn note_asked(&self, file: FileId, began: Moment) {
        if let Some(activity) = self.0.of(&file).files.get_mut(&file) {
            activity.asked = activity.asked.max(began);
        }
    }

    pub fn asked_since_written(&self, file: FileId) -> bool {
        self.0.of(&file).files.get(&file).is_some_and(|activity| activity.asked >= activity.written)
    }

    /// Gives about `limit` files that have been idle for `idle_time`. Each comes up again after as long, unless it is sealed.
    pub fn take_idle(&self, idle_time: Duration, limit: usize, now: Instant) -> Vec<FileId> {
        let mut idle = Vec::new();
        for mut shard in self.0.each() {
            for _ in 0..limit.div_ceil(SHARDS) {
                let Some((&file, _)) =
                    shard.files.front().filter(|(_, activity)| now >= activity.at + idle_time)
                else {
                    break;
                };
                if let Some(activity) = shard.files.to_back(&file) {
                    activity.at = now;
                }
                idle.push(file);
            }
        }
        idle
    }
}
