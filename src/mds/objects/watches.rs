//! Where to look for what is new in a large file, without reading all its segments.
//!
//! Each unsealed object of a watched file is either *unseen*, or was probed after its head gave the cursor that is kept
//! here. So a refresh has to probe only the unseen objects and those that the heads list as changed. None of this is
//! stored, and any watch may be forgotten: the next refresh then probes everything.

use std::collections::BTreeMap;

use fanfs_control::ChangeCursor;
use fanfs_layout::{DriveId, FileId, ObjectId};
use hashlink::LinkedHashMap;

use crate::sharded::{SHARDS, Sharded};

/// The most segments of a file that is not watched. Probing so few saves the round trip that asks for changes.
pub const UNWATCHED_SEGMENTS_MAX: usize = 16;
/// The most files that are watched.
const FILES_MAX: usize = 4096;
/// The most unseen objects of one file.
const UNSEEN_MAX: usize = 1024;

pub type Cursors = BTreeMap<DriveId, ChangeCursor>;

/// What was known of a file when a refresh began.
pub struct Known {
    /// The cursor of each head, or `None` if everything must be probed.
    pub cursors: Option<Cursors>,
    /// The objects that have been opened, have begun to seal or have got another head since they were last probed.
    pub unseen: Vec<ObjectId>,
    tick: u64,
}

struct Watch {
    cursors: Option<Cursors>,
    /// The tick at which each object became unseen.
    unseen: BTreeMap<ObjectId, u64>,
    /// The tick up to which objects may have been dropped from `unseen`, or never put there.
    complete_after: u64,
}

#[derive(Default)]
struct Shard {
    /// The file that was refreshed longest ago comes first.
    files: LinkedHashMap<FileId, Watch>,
    tick: u64,
}

#[derive(Default)]
pub struct Watches(Sharded<Shard>);

impl Shard {
    fn next_tick(&mut self) -> u64 {
        self.tick += 1;
        self.tick
    }

    fn insert(&mut self, file: FileId, cursors: Option<Cursors>) {
        let complete_after = self.next_tick();
        self.files.insert(file, Watch { cursors, unseen: BTreeMap::new(), complete_after });
        if self.files.len() > FILES_MAX / SHARDS {
            self.files.pop_front();
        }
    }
}

impl Watches {
    /// Watches a file that has had no unsealed object up to now, so that nothing has to be found out about it.
    pub(super) fn begin(&self, file: FileId) {
        self.0.of(&file).insert(file, Some(Cursors::new()));
    }

    pub(super) fn end(&self, file: FileId) {
        self.0.of(&file).files.remove(&file);
    }

    pub(super) fn note_unseen(&self, file: FileId, object: ObjectId) {
        let mut shard = self.0.of(&file);
        let tick = shard.next_tick();
        let Some(watch) = shard.files.get_mut(&file) else { return };
        watch.unseen.insert(object, tick);
        if watch.unseen.len() > UNSEEN_MAX {
            shard.files.remove(&file);
        }
    }

    /// Gives what is known of the file, and watches it from now on. A refresh calls this before it reads any object.
    pub fn known(&self, file: FileId) -> Known {
        let mut shard = self.0.of(&file);
        if shard.files.to_back(&file).is_none() {
            shard.insert(file, None);
        }
        let (tick, watch) = (shard.next_tick(), &shard.files[&file]);
        Known { cursors: watch.cursors.clone(), unseen: watch.unseen.keys().copied().collect(), tick }
    }

    /// Notes that a refresh which began with `known` has taken in every answer, and got `cursors` before it probed.
    pub fn note_refreshed(&self, file: FileId, known: &Known, cursors: Cursors) {
        if let Some(watch) = self.0.of(&file).files.get_mut(&file)
            && watch.complete_after < known.tick
        {
            watch.cursors = Some(cursors);
            watch.unseen.retain(|_, tick| *tick > known.tick);
            watch.complete_after = known.tick;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: FileId = FileId(1);

    #[test]
    fn an_object_that_changes_during_a_refresh_stays_unseen() {
        let watches = Watches::default();
        watches.begin(FILE);
        watches.note_unseen(FILE, ObjectId(1));
        watches.note_unseen(FILE, ObjectId(2));
        let known = watches.known(FILE);
        watches.note_unseen(FILE, ObjectId(2));
        watches.note_refreshed(FILE, &known, Cursors::new());
        assert_eq!(watches.known(FILE).unseen, [ObjectId(2)]);
    }

    #[test]
    fn a_refresh_does_not_vouch_for_a_watch_that_was_forgotten_meanwhile() {
        let watches = Watches::default();
        let known = watches.known(FILE);
        for object in 0..=UNSEEN_MAX {
            watches.note_unseen(FILE, ObjectId(object as u64));
        }
        watches.known(FILE);
        watches.note_refreshed(FILE, &known, Cursors::new());
        assert_eq!(watches.known(FILE).cursors, None);
    }
}
