//! What has happened lately to each file that has an open segment.
//!
//! It decides when a file's attributes are current without asking, and when the file is idle enough
//! to seal. It is not stored: after a restart every such file counts as just written.

use std::time::Duration;

use fanfs_layout::FileId;
use hashlink::LinkedHashMap;
use tokio::time::Instant;

/// A point in the order of all events that may have ended a write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(u64);

struct Activity {
    at: Instant,
    written: Moment,
    /// When the last complete round of probes began.
    asked: Moment,
    only_root_wrote: bool,
}

/// Oldest activity first.
#[derive(Default)]
pub struct Activities {
    files: LinkedHashMap<FileId, Activity>,
    moment: Moment,
}

impl Activities {
    pub fn recovered(files: Vec<FileId>, now: Instant) -> Self {
        let mut activities = Self::default();
        for file in files {
            activities.begin(file, now);
            activities.note_writer(file, false);
        }
        activities
    }

    pub(super) fn begin(&mut self, file: FileId, now: Instant) {
        self.files
            .insert(file, Activity { at: now, written: Moment(0), asked: Moment(0), only_root_wrote: true });
        self.note_written(file, now);
    }

    pub(super) fn end(&mut self, file: FileId) {
        self.files.remove(&file);
    }

    pub(super) fn note_writer(&mut self, file: FileId, is_root: bool) {
        if let Some(activity) = self.files.get_mut(&file) {
            activity.only_root_wrote &= is_root;
        }
    }

    pub(super) fn only_root_wrote(&self, file: FileId) -> bool {
        self.files.get(&file).is_some_and(|activity| activity.only_root_wrote)
    }

    /// Writes may have reached the data servers up to now.
    pub fn note_written(&mut self, file: FileId, now: Instant) {
        if let Some(activity) = self.files.to_back(&file) {
            self.moment.0 += 1;
            (activity.at, activity.written) = (now, self.moment);
        }
    }

    pub(super) fn moment(&self) -> Moment {
        self.moment
    }

    pub(super) fn note_asked(&mut self, file: FileId, began: Moment) {
        if let Some(activity) = self.files.get_mut(&file) {
            activity.asked = activity.asked.max(began);
        }
    }

    pub(super) fn asked_since_written(&self, file: FileId) -> bool {
        self.files.get(&file).is_some_and(|activity| activity.asked >= activity.written)
    }

    /// The file that has been idle longest, if for `idle_time`. It comes up again unless `end` is called.
    pub(super) fn next_idle(&mut self, idle_time: Duration, now: Instant) -> Option<FileId> {
        let (&file, _) = self.files.front().filter(|(_, activity)| now >= activity.at + idle_time)?;
        self.files.to_back(&file)?.at = now;
        Some(file)
    }
}
