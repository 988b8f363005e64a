//! The tracked records, which are inodes and objects. A transaction has one copy of each, and writes those that have
//! changed when it commits.

use std::sync::Arc;

use fanfs_layout::{FileId, ObjectId};
use fanfs_store::{Caching, Sequence, Transaction};
use fanfs_xdr::Xdr;
use smallvec::SmallVec;
use tracing::error;

use super::Txn;
use super::locks::{Lock, Mode};
use super::small_map::SmallMap;
use crate::error::FsError;
use crate::schema::{FileBody, INODES, Inode, OBJECTS, Object, Row};

/// A record as it is stored and as the transaction has it. `None` means that it does not exist.
#[derive(Clone)]
pub struct Changed<T> {
    pub old: Option<Arc<T>>,
    pub new: Option<Arc<T>>,
}

/// The records that a transaction has changed.
pub type Changes<Id, T> = SmallVec<[(Id, Changed<T>); 4]>;

type Records<Id, T> = SmallMap<Id, Changed<T>, [(Id, Changed<T>); 4]>;

pub(super) struct Tracked<Id: Ord + Copy, T: Clone>(Records<Id, T>);

impl<Id: Ord + Copy, T: Clone> Default for Tracked<Id, T> {
    fn default() -> Self {
        Self(SmallMap::default())
    }
}

impl<Id: Ord + Copy, T: Clone + Eq> Tracked<Id, T> {
    fn get(&self, id: Id) -> Option<Option<Arc<T>>> {
        self.0.get(&id).map(|record| record.new.clone())
    }

    /// Begins to track a record as it is stored.
    fn track(&mut self, id: Id, old: Option<Arc<T>>) {
        self.0.insert(id, Changed { new: old.clone(), old });
    }

    /// Replaces a record. A record that is not tracked yet is taken to be new.
    fn set(&mut self, id: Id, record: Option<T>) {
        let new = record.map(Arc::new);
        match self.0.get_mut(&id) {
            Some(tracked) => tracked.new = new,
            None => self.0.insert(id, Changed { old: None, new }),
        }
    }

    fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        self.0.get_mut(&id)?.new.as_mut().map(Arc::make_mut)
    }

    fn changed(&self) -> impl Iterator<Item = (Id, &Changed<T>)> {
        self.0.iter().filter(|(_, record)| record.old != record.new).map(|(&id, record)| (id, record))
    }

    /// Gives the records that have been replaced, even if by an equal one.
    pub(super) fn replaced(&self) -> impl Iterator<Item = Id> {
        let address = |record: &Option<Arc<T>>| record.as_ref().map(Arc::as_ptr);
        self.0.iter().filter(move |(_, it)| address(&it.old) != address(&it.new)).map(|(&id, _)| id)
    }

    fn changes(&self) -> Changes<Id, T> {
        self.changed().map(|(id, record)| (id, record.clone())).collect()
    }
}

impl Txn<'_> {
    fn stored_inode(&mut self, id: FileId) -> Result<Option<Inode>, FsError> {
        let row = INODES.at(id);
        let read = self.rows.get_among_neighbours(row.key());
        self.record(&row, read)
    }

    /// Gives the inode, or `None` if the file has been deleted.
    pub fn find_inode(&mut self, id: FileId) -> Result<Option<Arc<Inode>>, FsError> {
        if let Some(tracked) = self.inodes.get(id) {
            return Ok(tracked);
        }
        if self.last_read.as_ref().is_none_or(|inode| inode.id != id) {
            self.lock(Lock::File(id), Mode::Shared)?;
            let stored = self.peek_inode(id)?;
            // A damaged record could pass for another file's.
            self.last_read = stored.clone().filter(|inode| inode.id == id);
            return Ok(stored);
        }
        Ok(self.last_read.clone())
    }

    /// Gives the inode without its lock and without this transaction's changes, so it may be out of date by the commit.
    pub fn peek_inode(&mut self, id: FileId) -> Result<Option<Arc<Inode>>, FsError> {
        let change_count = self.db.recent_inodes.change_count(id);
        if let Some((inode, sequence)) = self.db.recent_inodes.get(id, change_count) {
            self.depend_on(sequence);
            return Ok(Some(inode));
        }
        let stored = self.stored_inode(id)?.map(Arc::new);
        if let Some(inode) = stored.as_ref().filter(|inode| inode.id == id) {
            self.db.recent_inodes.keep(inode.clone(), change_count, self.rows.dependency());
        }
        Ok(stored)
    }

    /// Gives the inode as it is now. Later changes by this transaction do not show in it.
    pub fn inode(&mut self, id: FileId) -> Result<Arc<Inode>, FsError> {
        self.find_inode(id)?.ok_or(FsError::Stale)
    }

    /// As [`Self::inode`], for one that is likely to be changed. That spares the change its upgrade of the lock.
    pub fn inode_for_update(&mut self, id: FileId) -> Result<Arc<Inode>, FsError> {
        self.lock(Lock::File(id), Mode::Exclusive)?;
        self.inode(id)
    }

    /// Tracks an inode that is about to be changed. Those that are only read need no record.
    fn track_inode(&mut self, id: FileId) -> Result<(), FsError> {
        if self.inodes.0.get(&id).is_none_or(|tracked| tracked.new.is_none()) {
            let stored = self.inode_for_update(id)?;
            self.inodes.track(id, Some(stored));
        }
        Ok(())
    }

    pub fn inode_mut(&mut self, id: FileId) -> Result<&mut Inode, FsError> {
        self.track_inode(id)?;
        self.inodes.get_mut(id).ok_or(FsError::Stale)
    }

    pub fn file_mut(&mut self, id: FileId) -> Result<&mut FileBody, FsError> {
        self.inode_mut(id)?.file_mut()
    }

    /// Adds an inode whose id has just been taken.
    pub fn insert_inode(&mut self, inode: Inode) -> Result<(), FsError> {
        self.lock(Lock::File(inode.id), Mode::Exclusive)?;
        self.inodes.set(inode.id, Some(inode));
        Ok(())
    }

    pub fn delete_inode(&mut self, id: FileId) -> Result<(), FsError> {
        self.track_inode(id)?;
        self.inodes.set(id, None);
        Ok(())
    }

    /// Gives a directory on a walk towards the root. It is not locked itself, so of its fields only its name and
    /// parent are sure to hold until the commit.
    pub fn ancestor(&mut self, id: FileId) -> Result<Option<Arc<Inode>>, FsError> {
        self.lock(Lock::Tree, Mode::Shared)?;
        if let Some(tracked) = self.inodes.get(id) {
            return Ok(tracked);
        }
        Ok(self.stored_ancestor(id)?.map(Arc::new))
    }

    /// As [`Self::ancestor`], without any lock and without this transaction's changes.
    pub fn stored_ancestor(&mut self, id: FileId) -> Result<Option<Inode>, FsError> {
        let stored = self.stored_inode(id);
        if matches!(stored, Err(FsError::Restart)) {
            self.missed_ancestor = Some(id);
        }
        stored
    }

    /// Gives the object, or `None` if it has been deleted.
    pub fn find_object(&mut self, id: ObjectId) -> Result<Option<Arc<Object>>, FsError> {
        if let Some(tracked) = self.objects.get(id) {
            return Ok(tracked);
        }
        let stored = self.get(&OBJECTS.at(id))?.map(Arc::new);
        self.objects.track(id, stored.clone());
        Ok(stored)
    }

    /// Gives an object that another record refers to, as it is now.
    pub fn object(&mut self, id: ObjectId) -> Result<Arc<Object>, FsError> {
        self.find_object(id)?.ok_or_else(|| {
            error!("the metadata store lacks the object {id}; run `fanfs fsck`");
            FsError::Io
        })
    }

    /// Adds, replaces or deletes an object. Its id has just been taken, or it has been read in this transaction.
    pub fn set_object(&mut self, id: ObjectId, object: Option<Object>) -> Result<(), FsError> {
        self.lock(Lock::Object(id), Mode::Exclusive)?;
        self.objects.set(id, object);
        Ok(())
    }

    pub fn changed_inodes(&self) -> Changes<FileId, Inode> {
        self.inodes.changes()
    }

    pub fn changed_objects(&self) -> Changes<ObjectId, Object> {
        self.objects.changes()
    }

    /// Stages the records that have changed, and gives how many more inodes there are.
    pub(super) fn write_records(&mut self) -> i64 {
        fn stage<V: Xdr>(rows: &mut Transaction, row: Row<V>, record: Option<&V>) {
            match record {
                Some(record) => rows.put(row.key(), row.encode(record), Caching::Keep),
                None => rows.delete(row.key()),
            }
        }
        let mut added_files = 0;
        for (id, Changed { old, new }) in self.inodes.changed() {
            added_files += i64::from(new.is_some()) - i64::from(old.is_some());
            stage(&mut self.rows, INODES.at(id), new.as_deref());
        }
        for (id, Changed { new, .. }) in self.objects.changed() {
            stage(&mut self.rows, OBJECTS.at(id), new.as_deref());
        }
        added_files
    }

    pub(super) fn staged_inodes(&self) -> SmallVec<[FileId; 4]> {
        let inodes = INODES.all();
        self.rows.staged(inodes.prefix()).map(|(key, _)| inodes.first().sibling(key).file()).collect()
    }

    /// Voids the decoded inodes that the commit `sequence` has written. This thread keeps the new ones, which its next
    /// transaction is likely to read.
    pub(super) fn note_written_inodes(&self, written: &[FileId], sequence: Sequence) {
        for &id in written {
            let change_count = self.db.recent_inodes.note_changed(id);
            if let Some(inode) = self.inodes.get(id).flatten() {
                self.db.recent_inodes.keep(inode, change_count, sequence);
            }
        }
    }

    /// Says whether the run has changed any row or record.
    pub fn has_changes(&self) -> bool {
        !self.inodes.0.is_empty()
            || self.objects.changed().next().is_some()
            || self.rows.has_changes()
            || !self.to_review.is_empty()
    }
}
