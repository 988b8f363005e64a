//! What a drive remembers about objects, and how it forgets.
//!
//! An entry matters only to handles older than its last intent: newer ones carry the stored length and
//! know whether the object ends its file. So the entries of objects that are not open can be dropped, if
//! the drive's floor rises to refuse those older handles. Readers then fetch new ones, and writers are
//! redirected.

use bytes::Bytes;
use fanfs_layout::{Epoch, ObjectId};
use fanfs_rt::rng::{HashMap, HashSet};

use super::sums::Change;
use crate::journal::{Blocks, Entry, Place, Record, Redo};

#[derive(Clone, Default)]
pub struct Table {
    entries: HashMap<ObjectId, Entry>,
    open_count: usize,
    floor: Epoch,
    bundles_end: Place,
    /// Truncations, removals and moves that are journalled but not yet done. A snapshot must carry them over.
    unfinished: HashMap<ObjectId, Redo>,
    /// Published inline checksums that no checkpoint has stored yet. The journal's size bounds them.
    inline_sums: HashMap<ObjectId, Bytes>,
    /// Objects whose last change may have been done in part.
    suspects: HashSet<ObjectId>,
}

impl Table {
    pub fn get(&self, object: ObjectId) -> Entry {
        self.entries.get(&object).copied().unwrap_or_default()
    }

    pub fn floor(&self) -> Epoch {
        self.floor
    }

    /// The floor that applies to an object. An open object's entry has been here since its writer was admitted, so
    /// nothing about that handle has been forgotten. Otherwise a long write would be fenced whenever many other files
    /// are deleted.
    pub fn floor_for(&self, object: ObjectId) -> Epoch {
        self.get(object).writer.map_or(self.floor, |writer| writer.min(self.floor))
    }

    pub fn open_count(&self) -> usize {
        self.open_count
    }

    pub fn closed_count(&self) -> usize {
        self.entries.len() - self.open_count
    }

    pub fn newest_epoch(&self) -> Epoch {
        self.entries.values().map(Entry::newest_epoch).fold(self.floor, Epoch::max)
    }

    /// The highest id of an object with bytes. An orphan that was deleted can have any id.
    pub fn newest_object(&self) -> Option<ObjectId> {
        self.entries.iter().filter(|(_, entry)| entry.durable_length > 0).map(|(&object, _)| object).max()
    }

    pub fn update(&mut self, object: ObjectId, change: impl FnOnce(&mut Entry)) -> Entry {
        let entry = self.entries.entry(object).or_default();
        self.open_count -= usize::from(entry.is_open());
        change(entry);
        self.open_count += usize::from(entry.is_open());
        *entry
    }

    pub fn raise_floor(&mut self, floor: Epoch) {
        self.floor = self.floor.max(floor);
    }

    pub fn bundles_end(&self) -> Place {
        self.bundles_end
    }

    pub fn extend_bundles(&mut self, end: Place) {
        self.bundles_end = self.bundles_end.max(end);
    }

    /// Drops the oldest entries of closed objects until at most `keep` are left, and raises the floor.
    pub fn shrink(&mut self, keep: usize) {
        let closed = self.entries.values().filter(|entry| !entry.is_open());
        let mut epochs: Vec<Epoch> = closed.map(Entry::newest_epoch).collect();
        if let Some(last_dropped) = epochs.len().checked_sub(keep + 1) {
            let floor = *epochs.select_nth_unstable(last_dropped).1;
            self.entries.retain(|_, entry| entry.is_open() || entry.newest_epoch() > floor);
            self.raise_floor(floor);
        }
    }

    pub fn begin(&mut self, object: ObjectId, redo: Redo) {
        self.unfinished.insert(object, redo);
    }

    pub fn finish(&mut self, object: ObjectId) {
        self.unfinished.remove(&object);
    }

    pub fn unfinished(&self) -> impl Iterator<Item = (ObjectId, Redo)> {
        self.unfinished.iter().map(|(&object, redo)| (object, redo.clone()))
    }

    pub fn inline(&self, object: ObjectId) -> Option<Bytes> {
        self.inline_sums.get(&object).cloned()
    }

    pub fn set_inline_sums(&mut self, object: ObjectId, inline: Bytes) {
        self.inline_sums.insert(object, inline);
    }

    /// The inline checksums that await a checkpoint, in the order of their objects.
    pub fn inline_sums(&self) -> Vec<Change> {
        let mut inline_sums: Vec<_> =
            self.inline_sums.iter().map(|(&object, inline)| (object, inline.clone())).collect();
        inline_sums.sort_unstable_by_key(|(object, _)| *object);
        inline_sums
    }

    pub fn forget_inline_sums(&mut self, stored: &[Change]) {
        for (object, inline) in stored {
            if self.inline_sums.get(object) == Some(inline) {
                self.inline_sums.remove(object);
            }
        }
    }

    pub fn dirty_objects(&self) -> Vec<ObjectId> {
        let dirty = self.entries.iter().filter(|(_, entry)| entry.dirty != Blocks::default());
        let mut objects: Vec<_> = dirty.map(|(&object, _)| object).collect();
        // A seed must replay a simulation.
        objects.sort_unstable();
        objects
    }

    pub fn is_suspect(&self, object: ObjectId) -> bool {
        self.suspects.contains(&object)
    }

    pub fn suspect(&mut self, object: ObjectId) {
        self.suspects.insert(object);
    }

    pub fn trust(&mut self, object: ObjectId) {
        self.suspects.remove(&object);
    }

    pub fn snapshot(&self) -> Vec<Record> {
        let entries = self.entries.iter().map(|(&object, &entry)| (object, entry, Redo::Nothing));
        let unfinished =
            self.unfinished.iter().map(|(&object, redo)| (object, self.get(object), redo.clone()));
        let objects =
            entries.chain(unfinished).map(|(object, entry, redo)| Record::Object { object, entry, redo });
        [Record::Floor(self.floor), Record::BundlesEnd(self.bundles_end)].into_iter().chain(objects).collect()
    }
}
