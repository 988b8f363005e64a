//! Which of a file's objects have changed on a drive, so that a `stat` of a large open file need not probe them all.
//!
//! A drive watches only the files that it has been asked about, and only in memory. It may forget any of them at any
//! time, and then says so. A change is noted after a probe can see it and before it is acknowledged. So whoever asks
//! first and probes afterwards misses no acknowledged write.

#[cfg(test)]
mod tests;

use fanfs_layout::{DriveId, FileId, ObjectId};
use fanfs_rt::rng::{HashMap, HashSeed, random};
use fanfs_xdr::{List, xdr_struct, xdr_union};
use hashlink::LinkedHashMap;

use super::BATCH_MAX;

/// The most files that a drive watches.
const FILES_MAX: usize = 4096;
/// The most changed objects that a drive remembers, of all files together.
const OBJECTS_MAX: usize = 65_536;

xdr_struct! {
    /// A point in the changes of one drive.
    #[derive(Copy)]
    pub struct ChangeCursor {
        /// A random number, which is new whenever the drive starts or is reattached.
        pub log: u64,
        pub position: u64,
    }

    /// Asks which of a file's objects have changed, and has the drive watch the file from now on. It may be repeated
    /// with the same cursor, and puts all earlier cursors of the file out of date.
    pub struct ListChanges {
        pub drive: DriveId,
        pub file: FileId,
        /// The `next` of an earlier answer about this file.
        pub since: Option<ChangeCursor>,
    }

    pub struct Changes {
        /// The objects that were written, allocated, committed or found damaged under a handle of the file, or `None`
        /// if the drive does not know. What intents do is left out, since the metadata server has sent those.
        pub objects: Option<List<ObjectId, BATCH_MAX>>,
        pub next: ChangeCursor,
    }
}

xdr_union! {
    pub enum ChangesReply {
        Changes(Changes) = 0,
        Failed { reason: String } = 1,
    }
}

struct Watch {
    /// The position after which no change is missing.
    complete_after: u64,
    /// The position of each object's last change.
    changed: HashMap<ObjectId, u64>,
}

/// What a drive keeps to answer [`ListChanges`].
pub struct ChangeLog {
    now: ChangeCursor,
    /// The watched files. The one that was asked about longest ago comes first.
    watches: LinkedHashMap<FileId, Watch, HashSeed>,
    object_count: usize,
    files_max: usize,
    objects_max: usize,
}

impl Default for ChangeLog {
    fn default() -> Self {
        Self::with_limits(FILES_MAX, OBJECTS_MAX)
    }
}

impl ChangeLog {
    fn with_limits(files_max: usize, objects_max: usize) -> Self {
        let now = ChangeCursor { log: random(), position: 0 };
        Self { now, watches: LinkedHashMap::default(), object_count: 0, files_max, objects_max }
    }

    /// Notes that a probe of the object may now give another answer.
    pub fn note(&mut self, file: FileId, object: ObjectId) {
        // Also for a file without a watch, or a later watch would honour a cursor from before this change.
        self.now.position += 1;
        let Some(watch) = self.watches.get_mut(&file) else { return };
        if watch.changed.insert(object, self.now.position).is_some() {
            return;
        }
        self.object_count += 1;
        if watch.changed.len() > BATCH_MAX {
            self.take_watch(file);
        }
        self.keep_limits();
    }

    /// Answers a [`ListChanges`].
    pub fn list(&mut self, file: FileId, since: Option<ChangeCursor>) -> Changes {
        let since = since.filter(|since| since.log == self.now.log).map(|since| since.position);
        let mut watch = Watch { complete_after: self.now.position, changed: HashMap::default() };
        let mut objects = None;
        if let (Some(old), Some(since)) = (self.take_watch(file), since)
            && old.complete_after <= since
        {
            // The changes since then are kept, since this answer may get lost.
            let changed = old.changed.into_iter().filter(|&(_, position)| position > since).collect();
            watch = Watch { complete_after: since, changed };
            objects = Some(watch.changed.keys().copied().collect());
        }
        self.object_count += watch.changed.len();
        self.watches.insert(file, watch);
        self.keep_limits();
        Changes { objects, next: self.now }
    }

    fn take_watch(&mut self, file: FileId) -> Option<Watch> {
        let watch = self.watches.remove(&file)?;
        self.object_count -= watch.changed.len();
        Some(watch)
    }

    fn keep_limits(&mut self) {
        while (self.watches.len() > self.files_max || self.object_count > self.objects_max)
            && let Some((&oldest, _)) = self.watches.front()
        {
            self.take_watch(oldest);
        }
    }
}
