//! Changing, making and deleting objects. Their files' totals, their priorities and their intents follow from here.

use std::sync::Arc;

use fanfs_layout::{Epoch, FileId, ObjectId, Placement, SegmentIndex};
use fanfs_rt::clock;
use fanfs_xdr::List;

use super::Objects;
use super::caching::{renew_policy_request, take_on_policy};
use super::priority::priority_of;
use super::replicas::Transition;
use super::segments::{Segment, is_with_its_maker, segments};
use super::watches::UNWATCHED_SEGMENTS_MAX;
use crate::error::FsError;
use crate::schema::{Fence, Inode, Object, ObjectOwner, Phase, Priority, SEGMENTS, SegmentRow, UNSEALED};
use crate::txn::{Lock, Mode};

impl Objects<'_, '_> {
    /// Runs the state machine on an object that is not tracked yet, or is about to be replaced.
    fn transition<T>(
        &mut self,
        object: &mut Object,
        change: impl FnOnce(&mut Transition) -> T,
    ) -> Result<T, FsError> {
        self.txn.lock(Lock::Object(object.id), Mode::Exclusive)?;
        let mut epochs = || self.txn.next_epoch();
        let mut transition = Transition::new(object, &self.cluster, &mut epochs, clock::now());
        let outcome = change(&mut transition);
        for (drive, intent) in transition.into_intents() {
            self.cluster.queue(self.txn, drive, &intent);
        }
        Ok(outcome)
    }

    /// Gives an object that is likely to be changed. That also keeps the mover from claiming it meanwhile.
    pub fn for_update(&mut self, id: ObjectId) -> Result<Arc<Object>, FsError> {
        self.txn.lock(Lock::Object(id), Mode::Exclusive)?;
        self.txn.object(id)
    }

    /// Changes an object. Without a change, it still gets the priority that it should have now.
    pub fn update<T>(
        &mut self,
        id: ObjectId,
        change: impl FnOnce(&mut Transition) -> T,
    ) -> Result<T, FsError> {
        let old = self.for_update(id)?;
        let mut object = Object::clone(&old);
        let outcome = self.transition(&mut object, change)?;
        // Only an object that one segment has ever had can change its size or its phase.
        if old.references == 1 && !object.was_shared {
            self.retotal(object.owner.file, Some(&old), Some(&object))?;
            self.note_if_unseen(Some(&old), &object);
        }
        self.store(object).map(|()| outcome)
    }

    pub(super) fn store(&mut self, mut object: Object) -> Result<(), FsError> {
        object.priority = priority_of(&object, &self.cluster);
        object.is_undrained &= matches!(object.priority, Some(Priority::Undrained | Priority::Lost));
        self.txn.set_object(object.id, Some(object))
    }

    /// Gives a new object for a segment, without replicas or references yet.
    pub(super) fn new_object(&mut self, inode: &Inode, segment: SegmentIndex) -> Result<Object, FsError> {
        let file = inode.file()?;
        let mut object = Object {
            id: self.txn.new_object_id(),
            owner: ObjectOwner { file: inode.id, segment, stripe: file.stripe },
            references: 0,
            was_shared: false,
            phase: Phase::Open,
            epoch: Epoch::default(),
            length: 0,
            allocated_bytes: 0,
            reserved_length: 0,
            digest: None,
            wanted: file.placement.clone(),
            remote: None,
            cache_requests: List::default(),
            is_undrained: false,
            replicas: List::default(),
            fences: List::default(),
            priority: None,
        };
        renew_policy_request(&mut object);
        Ok(object)
    }

    /// Deletes an object that nothing refers to any more.
    pub fn discard(&mut self, id: ObjectId) -> Result<Vec<Fence>, FsError> {
        let mut object = Object::clone(&*self.for_update(id)?);
        self.transition(&mut object, |it| {
            it.drop_replicas(&it.object.drives_where(|_| true));
            it.fence_proxy_drive();
        })?;
        self.erase_remote(id, object.remote.take());
        self.txn.set_object(id, None).map(|()| object.fences.0)
    }

    /// Brings a file's totals in line with a segment that had the object `old`, and has `new`.
    fn retotal(&mut self, file: FileId, old: Option<&Object>, new: Option<&Object>) -> Result<(), FsError> {
        let share = |object: Option<&Object>| {
            object.map_or((0, 0), |object| (object.allocated_bytes, u32::from(!object.is_sealed())))
        };
        let ((old_bytes, old_unsealed), (new_bytes, new_unsealed)) = (share(old), share(new));
        if (old_bytes, old_unsealed) == (new_bytes, new_unsealed) {
            return Ok(());
        }
        let body = self.txn.file_mut(file)?;
        let was_unsealed = body.unsealed_segments > 0;
        body.allocated_bytes = body.allocated_bytes.saturating_add(new_bytes).saturating_sub(old_bytes);
        body.unsealed_segments = (body.unsealed_segments + new_unsealed).saturating_sub(old_unsealed);
        let is_unsealed = body.unsealed_segments > 0;
        if is_unsealed != was_unsealed {
            let is_large = body.segment_limit as usize > UNWATCHED_SEGMENTS_MAX;
            let (ongoing, now) = (self.ongoing, self.txn.now());
            self.txn.set(&UNSEALED.at(file), is_unsealed.then_some(&file));
            self.txn.on_commit(move || {
                if is_unsealed {
                    ongoing.activities.begin(file, now);
                } else {
                    ongoing.activities.end(file);
                }
                if is_unsealed && is_large {
                    ongoing.watches.begin(file);
                } else {
                    ongoing.watches.end(file);
                }
            });
        }
        Ok(())
    }

    /// Has the file's next refresh look at an unsealed object that is new, or has another phase, epoch or head. This
    /// follows [`Self::retotal`], which may begin the file's watch.
    fn note_if_unseen(&mut self, old: Option<&Object>, new: &Object) {
        let head = |object: &Object| object.replicas.first().map(|replica| replica.drive);
        if !new.is_sealed() && old.is_none_or(|old| !new.is_unchanged_since(old) || head(new) != head(old)) {
            let (watches, file, id) = (&self.ongoing.watches, new.owner.file, new.id);
            self.txn.on_commit(move || watches.note_unseen(file, id));
        }
    }

    /// Gives a segment that is a hole an object, and counts the reference.
    pub(super) fn attach(
        &mut self,
        file: FileId,
        index: SegmentIndex,
        mut object: Object,
    ) -> Result<(), FsError> {
        let body = self.txn.file_mut(file)?;
        body.segment_limit = body.segment_limit.max(index.0 + 1);
        object.references += 1;
        object.was_shared |= object.is_shared();
        take_on_policy(&mut object, &body.placement);
        self.txn.put(&SEGMENTS.at((file, index)), &SegmentRow { file, index, object: object.id });
        self.retotal(file, None, Some(&object))?;
        self.note_if_unseen(None, &object);
        self.store(object)
    }

    /// Makes a segment a hole. Its object still counts the reference.
    pub(super) fn detach(
        &mut self,
        file: FileId,
        index: SegmentIndex,
        object: &Object,
    ) -> Result<(), FsError> {
        self.txn.delete(&SEGMENTS.at((file, index)));
        self.retotal(file, Some(object), None)
    }

    /// Has a file's objects take on the placement that its policy now asks for.
    pub fn set_placement(&mut self, file: FileId, wanted: Placement) -> Result<(), FsError> {
        let inode = self.txn.inode_for_update(file)?;
        for Segment { object, .. } in segments(self.txn, &inode)? {
            if !(inode.is_read_only && is_with_its_maker(self.txn, &object)?) {
                self.update(object.id, |it| take_on_policy(it.object, &wanted))?;
            }
        }
        if inode.segment_limit() > 0 {
            self.wake_mover();
        }
        self.txn.file_mut(file)?.placement = wanted;
        Ok(())
    }
}
