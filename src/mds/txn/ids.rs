//! The ids of files and objects, and the count of files.
//!
//! They are counted in memory, so that no two transactions meet on a row. A commit that has used an id writes the
//! counters as it takes its place in the order of commits. An id that a rolled-back run has taken stays unused.

use std::sync::atomic::{AtomicU64, Ordering};

use fanfs_layout::{FileId, ObjectId, VolumeId};

use super::{Lock, Txn};
use crate::schema::{COUNTERS, Counters, ROOT, Row};

pub struct Ids {
    last_file: AtomicU64,
    last_object: AtomicU64,
    files: AtomicU64,
}

impl Ids {
    pub(super) fn new(Counters { last_file, last_object, files }: Counters) -> Self {
        Self { last_file: last_file.max(ROOT.0).into(), last_object: last_object.into(), files: files.into() }
    }

    pub fn counters(&self) -> Counters {
        let [last_file, last_object, files] =
            [&self.last_file, &self.last_object, &self.files].map(|it| it.load(Ordering::Acquire));
        Counters { last_file, last_object, files }
    }

    pub fn last_file(&self) -> FileId {
        VolumeId::ROOT.file(self.last_file.load(Ordering::Acquire))
    }

    pub fn last_object(&self) -> ObjectId {
        VolumeId::ROOT.object(self.last_object.load(Ordering::Acquire))
    }

    /// Says whether no file has ever been made.
    pub fn is_unused(&self) -> bool {
        self.last_file() <= ROOT
    }

    /// Gives the counters' row for a commit. Only one commit at a time calls this.
    pub(super) fn counters_row(&self, added_files: i64) -> fanfs_store::Change {
        self.files
            .store(self.files.load(Ordering::Acquire).saturating_add_signed(added_files), Ordering::Release);
        let row = COUNTERS.at(());
        fanfs_store::Change { key: row.key()[..].into(), value: Some(row.encode(&self.counters())) }
    }
}

impl Txn<'_> {
    pub fn new_file_id(&mut self) -> FileId {
        self.has_taken_ids = true;
        let id = VolumeId::ROOT.file(self.db.ids.last_file.fetch_add(1, Ordering::AcqRel) + 1);
        self.new_ids.push(Lock::File(id));
        id
    }

    pub fn new_object_id(&mut self) -> ObjectId {
        self.has_taken_ids = true;
        let id = VolumeId::ROOT.object(self.db.ids.last_object.fetch_add(1, Ordering::AcqRel) + 1);
        self.new_ids.push(Lock::Object(id));
        id
    }

    /// Says whether `row` belongs to a file or object whose id this run has taken. The store has no such row, and must not
    /// be asked: the next run would take another id, and miss again.
    pub(super) fn is_under_new_id<V>(&self, row: &Row<V>) -> bool {
        !self.new_ids.is_empty() && Lock::of(row).is_some_and(|lock| self.new_ids.contains(&lock))
    }

    /// Leaves the ids of files and objects up to `serial` unused. The transaction must also change a row.
    pub fn skip_ids_to(&mut self, serial: u64) {
        self.has_taken_ids = true;
        self.db.ids.last_file.fetch_max(serial, Ordering::AcqRel);
        self.db.ids.last_object.fetch_max(serial, Ordering::AcqRel);
    }
}
