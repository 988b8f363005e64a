//! Objects that several segments refer to.
//!
//! A shared object is sealed and never changes, not even for its last user: a reply to another file's reader may still
//! be on its way, straight from the object's pages. A segment that lets go of it fences all its handles. Fences are the
//! object's, not a file's: what one user sets off makes the clients of the others get a new handle, or ask where their
//! file ends, and both are always safe.
//!
//! While a tree is being copied, a file there may be about to change or drop an object that the copy has yet to reach.
//! A *pin* is a reference that keeps the object as it is until the copy is complete.

use std::sync::Arc;

use fanfs_control::Action;
use fanfs_layout::{FileId, ObjectId};
use tracing::error;

use super::Objects;
use super::segments::Segment;
use crate::error::FsError;
use crate::schema::{Fence, Object, PINS, ReplicaState, SegmentRow};

impl Objects<'_, '_> {
    /// Gives the segment's object, if it may be changed. That can take a private copy, and so a wait.
    pub(super) fn own(&mut self, file: FileId, segment: &Segment) -> Result<Arc<Object>, FsError> {
        self.pin_if_needed(file, segment)?;
        let object = self.for_update(segment.object.id)?;
        if object.is_immutable() {
            self.begin_private_copy(file, segment.index, &object)?;
            return Err(self.txn.commit_then_retry());
        }
        Ok(object)
    }

    /// As [`Self::own`], for a truncate or a punch, which need no replica within reach.
    pub(super) fn own_to_alter(&mut self, file: FileId, segment: &Segment) -> Result<ObjectId, FsError> {
        let object = self.own(file, segment)?;
        if object.drives(ReplicaState::Current).is_empty() { self.recover(object.id) } else { Ok(object.id) }
    }

    /// Makes a segment a hole, and gives the fences after which no handle reads its old bytes.
    pub(super) fn let_go(&mut self, file: FileId, segment: &Segment) -> Result<Vec<Fence>, FsError> {
        self.pin_if_needed(file, segment)?;
        let object = self.for_update(segment.object.id)?;
        self.detach(file, segment.index, &object)?;
        if !object.is_shared() {
            return self.discard(object.id);
        }
        self.update(object.id, |it| {
            it.object.references -= 1;
            for drive in it.object.drives(ReplicaState::Current) {
                it.fence(drive, Action::Release);
            }
            it.fence_proxy_drive();
            it.object.fences.to_vec()
        })
    }

    /// Gives a new file a segment that another has or had, and gives its object.
    pub fn duplicate_segment(&mut self, file: FileId, row: &SegmentRow) -> Result<Arc<Object>, FsError> {
        let object = self.for_update(row.object)?;
        if !object.is_sealed() {
            error!(inode = row.file.0, object = %object.id, "cannot share an object that is not sealed");
            return Err(FsError::Io);
        }
        self.attach(file, row.index, Object::clone(&object)).map(|()| object)
    }

    fn pin_if_needed(&mut self, file: FileId, segment: &Segment) -> Result<(), FsError> {
        let id = segment.object.id;
        // An object that is not sealed belongs to a file that has come into the tree since.
        if self.retention.needs(self.txn, &SegmentRow { file, index: segment.index, object: id })?
            && self.for_update(id)?.is_sealed()
            && self.txn.get(&PINS.at(id))?.is_none()
        {
            self.txn.put(&PINS.at(id), &id);
            self.update(id, |it| {
                it.object.references += 1;
                it.object.was_shared = true;
            })?;
        }
        Ok(())
    }

    /// Drops a pin. No handle stems from one, so there is none to fence.
    pub fn unpin(&mut self, id: ObjectId) -> Result<(), FsError> {
        self.txn.delete(&PINS.at(id));
        match self.txn.find_object(id)? {
            Some(object) if object.is_shared() => self.update(id, |it| it.object.references -= 1),
            Some(_) => self.discard(id).map(drop),
            None => Ok(()),
        }
    }
}
