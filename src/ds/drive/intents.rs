//! The metadata server's side of a drive: fences, truncations, deletions and questions.
//!
//! Intents are repeated until they are acknowledged, so each takes effect once for its epoch.

use std::ops::Range;

use bytes::Bytes;
use fanfs_control::{Action, Contents, Intent, ObjectRef, ObjectState};
use fanfs_layout::{Epoch, ObjectId};
use futures_util::{StreamExt, stream};
use hashlink::LinkedHashMap;

use super::bundles::IfUnreadable;
use super::descriptors::{Checksums, Slot};
use super::error::is_shortage;
use super::integrity::{Guarded, Zeroing};
use super::sums::{BLOCK_BYTES, blocks_of};
use super::{Drive, DriveError, Found, PARALLEL_OBJECTS_MAX};
use crate::disk::{Disk, IfMissing};
use crate::journal::{Blocks, Entry, Redo};

impl Entry {
    fn fence_writes(&mut self, epoch: Epoch) {
        self.write_fence = self.write_fence.max(epoch);
        self.writer = self.writer.filter(|&writer| writer >= epoch);
    }

    fn fence_all(&mut self, epoch: Epoch) {
        self.fence_writes(epoch);
        self.all_fence = self.all_fence.max(epoch);
    }

    /// Whether the truncation of this epoch has been carried out. A write under a newer handle shows that too, when the
    /// entry that knew the fence has been dropped.
    fn has_seen_truncation(&self, epoch: Epoch) -> bool {
        epoch <= self.all_fence || self.writer >= Some(epoch)
    }
}

impl<D: Disk> Drive<D> {
    pub async fn probe(&self, objects: &[ObjectRef]) -> Result<Vec<ObjectState>, DriveError> {
        let probes = stream::iter(objects.to_vec()).map(|target| async move {
            state_of(target.object, self.look_up(target).await.map(|found| found.state()))
        });
        let states: Vec<_> = probes.buffered(PARALLEL_OBJECTS_MAX).collect().await;
        self.check_working()?;
        states.into_iter().collect()
    }

    pub async fn trim_all(&self, objects: &[ObjectRef]) -> Result<Vec<ObjectState>, DriveError> {
        let trims = stream::iter(objects.to_vec()).map(|target| async move {
            let slot = self.slot(target.object);
            let _guard = slot.lock.lock().await;
            let state = async {
                let found = self.examine(target, &slot, IfMissing::Fail).await?;
                found.check(target.stored_length)?;
                Ok(self.trim(found).await?.state())
            };
            state_of(target.object, state.await)
        });
        let states: Vec<_> = trims.buffered(PARALLEL_OBJECTS_MAX).collect().await;
        self.check_working()?;
        states.into_iter().collect()
    }

    /// Carries out intents. Each object's intents run in order, and different objects' side by side, to share the
    /// syncs.
    pub async fn apply(&self, intents: &[Intent]) -> Result<Vec<ObjectState>, DriveError> {
        let mut by_object = LinkedHashMap::<ObjectId, Vec<usize>>::new();
        for (index, intent) in intents.iter().enumerate() {
            by_object.entry(intent.target.object).or_insert_with(Vec::new).push(index);
        }
        let runs = stream::iter(by_object).map(|(object, indexes)| async move {
            let _permit = self.intents.acquire().await;
            let slot = self.slot(object);
            let _guard = slot.lock.lock().await;
            let mut states = Vec::with_capacity(indexes.len());
            for index in indexes {
                states.push((index, self.apply_locked(&intents[index], &slot).await?));
            }
            Ok::<_, DriveError>(states)
        });
        // Every run ends before an error is returned: none may be dropped half-way.
        let runs: Vec<_> = runs.buffer_unordered(PARALLEL_OBJECTS_MAX).collect().await;
        let mut states = vec![ObjectState::Absent; intents.len()];
        for run in runs {
            for (index, state) in run? {
                states[index] = state;
            }
        }
        self.journal.flush().await?;
        self.look_at_space()?;
        let frees_space = |intent: &Intent| {
            matches!(intent.action, Action::Truncate { .. } | Action::Punch { .. } | Action::Delete)
        };
        if self.space.lock().is_full() && intents.iter().any(frees_space) {
            // ext4 counts freed blocks only once its own journal has committed.
            self.checkpoint_wanted.notify_one();
        }
        Ok(states)
    }

    async fn apply_locked(&self, intent: &Intent, slot: &Slot<D::File>) -> Result<ObjectState, DriveError> {
        self.check_working()?;
        let (epoch, ObjectRef { object, mut stored_length }) = (intent.epoch, intent.target);
        let entry = self.table.lock().get(object);
        if epoch < entry.all_fence {
            // A later truncation has overtaken what this intent knew.
            stored_length = 0;
        }
        let target = ObjectRef { object, stored_length };
        match intent.action {
            Action::MarkNotLast => {
                self.record(object, Redo::Nothing, |entry| {
                    entry.marked_not_last = entry.marked_not_last.max(Some(epoch))
                });
            }
            Action::Seal if epoch <= entry.write_fence => {}
            Action::Seal => self.seal(target, slot, epoch).await?,
            Action::Release => self.record(object, Redo::Nothing, |entry| entry.fence_all(epoch)),
            Action::Truncate { .. } | Action::Punch { .. } | Action::Delete
                if entry.has_seen_truncation(epoch) =>
            {
                self.record(object, Redo::Nothing, |entry| entry.fence_all(epoch));
            }
            Action::Truncate { length } => self.truncate(target, slot, epoch, length).await?,
            Action::Punch { offset, length } => {
                self.punch(target, slot, epoch, offset..offset.saturating_add(length)).await?;
            }
            Action::Delete => {
                self.delete(object, slot, epoch).await?;
                return Ok(ObjectState::Absent);
            }
        }
        let stored_length = match intent.action {
            Action::Truncate { length } => stored_length.min(length),
            Action::Delete => 0,
            Action::Seal | Action::MarkNotLast | Action::Punch { .. } | Action::Release => stored_length,
        };
        let state = async {
            let found = self.examine(ObjectRef { object, stored_length }, slot, IfMissing::Fail).await?;
            found.check(stored_length)?;
            match intent.action {
                Action::Seal | Action::Truncate { .. } | Action::Punch { .. } => {
                    self.state_with_digest(&self.trim(found).await?).await
                }
                Action::Delete | Action::MarkNotLast | Action::Release => Ok(found.state()),
            }
        };
        let mut state = state_of(object, state.await)?;
        // The fence has closed the object's entry, which may have left the table since.
        if let ObjectState::Present(contents) = &mut state {
            contents.written_at = contents.written_at.max(entry.written_at);
        }
        Ok(state)
    }

    /// Frees what the file system has set aside by itself, which would count against quotas for good. The caller has
    /// the object's lock.
    async fn trim(&self, mut found: Found<D::File>) -> Result<Found<D::File>, DriveError> {
        if let Some(file) = found.file().filter(|_| self.disk.speculates(found.allocated_bytes)) {
            // The bytes are as good as before, and an intent cannot be refused.
            if let Err(error) = self.disk.trim(file).await {
                tracing::debug!("cannot free an object's spare blocks: {error}");
            }
            found.allocated_bytes = self.disk.status(file)?.allocated_bytes;
        }
        Ok(found)
    }

    /// The object's state, with its digest. The caller holds its lock.
    pub(super) async fn state_with_digest(&self, found: &Found<D::File>) -> Result<ObjectState, DriveError> {
        let Some(sums) = &found.sums else { return Ok(found.state()) };
        let digest = Some(self.count_damage(sums.digest(&self.disk).await)?);
        Ok(ObjectState::Present(Contents { digest, ..found.contents() }))
    }

    async fn seal(&self, target: ObjectRef, slot: &Slot<D::File>, epoch: Epoch) -> Result<(), DriveError> {
        let object = target.object;
        let found = match self.settle(target, slot).await {
            Err(DriveError::Io(error)) if !is_shortage(&error) => None,
            found => found?,
        };
        self.record(object, Redo::Nothing, |entry| match found {
            Some(length) => {
                entry.fence_writes(epoch);
                entry.durable_length = entry.durable_length.max(length);
            }
            // The segment becomes a hole, and may get another object that this one's readers would miss.
            None => entry.fence_all(epoch),
        });
        Ok(())
    }

    async fn truncate(
        &self,
        target: ObjectRef,
        slot: &Slot<D::File>,
        epoch: Epoch,
        length: u64,
    ) -> Result<(), DriveError> {
        let object = target.object;
        if length > 0 {
            self.unbundle(object, slot, IfUnreadable::Leave).await?;
        } else if self.find_bundled(object).await?.is_some() {
            return self.delete(object, slot, epoch).await;
        }
        let found = match self.examine(target, slot, IfMissing::Fail).await {
            // Whatever was wrong with the object, it can be written afresh.
            Ok(Found { sums: None, .. }) | Err(DriveError::Io(_)) if length == 0 => {
                return self.delete(object, slot, epoch).await;
            }
            found => found?,
        };
        let guarded = found.guarded(object).filter(|guarded| guarded.sums.length() > length);
        let mut plan = None;
        if let Some(guarded) = guarded {
            let rest_of_block = length..length.next_multiple_of(BLOCK_BYTES);
            plan = Some((self.plan_zeroing(&guarded, rest_of_block).await?, guarded));
        }
        self.record(object, Redo::Truncate { length }, |entry| {
            entry.fence_all(epoch);
            entry.durable_length = entry.durable_length.min(length);
            if plan.is_some() {
                entry.dirty = entry.dirty.including(blocks_of(&(length..length + 1)));
            }
        });
        self.journal.flush().await?;
        let Some(file) = found.file() else {
            self.table.lock().finish(object);
            return Ok(());
        };
        if found.length > length {
            let truncated = self.disk.truncate(file, length).await;
            truncated.map_err(|error| self.fail(&format!("cannot truncate object {object}"), error))?;
        }
        if let Some((zeroing, guarded)) = plan {
            self.follow_intent(slot, guarded, zeroing, length).await?;
        }
        self.sync(object, slot, file).await
    }

    /// Carries out an intent to make a hole. The fence comes last, so a crash before it has the intent carried out
    /// again. The record of the sync precedes it, and keeps recovery from redoing older writes into the hole.
    async fn punch(
        &self,
        target: ObjectRef,
        slot: &Slot<D::File>,
        epoch: Epoch,
        range: Range<u64>,
    ) -> Result<(), DriveError> {
        let object = target.object;
        self.unbundle(object, slot, IfUnreadable::Leave).await?;
        let found = self.examine(target, slot, IfMissing::Fail).await?;
        if let Some(file) = found.file() {
            if range.start < range.end.min(found.length) {
                if let Some(guarded) = found.guarded(object) {
                    let zeroing = self.plan_zeroing(&guarded, range.clone()).await?;
                    self.announce(&guarded, &range).await?;
                    self.follow_intent(slot, guarded, zeroing, u64::MAX).await?;
                }
                let punched = self.disk.punch(file, range).await;
                punched.map_err(|error| self.fail(&format!("cannot punch object {object}"), error))?;
            }
            self.sync(object, slot, file).await?;
        }
        self.record(object, Redo::Nothing, |entry| entry.fence_all(epoch));
        Ok(())
    }

    /// Changes the checksums as an intent has changed the bytes. An intent cannot be refused, so checksums that cannot
    /// follow it leave the object damaged.
    async fn follow_intent(
        &self,
        slot: &Slot<D::File>,
        Guarded { object, mut sums, .. }: Guarded<D::File>,
        zeroing: Zeroing,
        length_max: u64,
    ) -> Result<(), DriveError> {
        let mut followed = zeroing.apply(&self.disk, &mut sums).await;
        if followed.is_ok() && length_max < sums.length() {
            followed = sums.shrink(&self.disk, length_max).await;
        }
        *slot.sums.lock() = match self.count_damage(followed) {
            Ok(()) => Checksums::Sound(sums),
            // That says nothing about the object. The restart sums the range again.
            Err(DriveError::Io(error)) if is_shortage(&error) => {
                return Err(self.fail(&format!("cannot change the checksums of object {object}"), error));
            }
            Err(error) => {
                tracing::warn!("the checksums of object {object} cannot be changed: {error}");
                Checksums::Damaged
            }
        };
        Ok(())
    }

    async fn delete(&self, object: ObjectId, slot: &Slot<D::File>, epoch: Epoch) -> Result<(), DriveError> {
        let empty = |entry: &mut Entry| {
            entry.fence_all(epoch);
            entry.durable_length = 0;
            entry.dirty = Blocks::default();
        };
        if let Some((extent, _)) = self.find_bundled(object).await? {
            return self.leave_bundle(object, slot, (extent, Bytes::new()), empty).await;
        }
        self.record(object, Redo::Remove, empty);
        self.journal.flush().await?;
        // An open file would keep its space.
        slot.close();
        self.descriptors.lock().mark_stable(object);
        let removed = self.remove_files(object).await;
        removed.map_err(|error| self.fail(&format!("cannot remove object {object}"), error))?;
        self.table.lock().finish(object);
        Ok(())
    }
}

/// Turns what is wrong with an object into its state, so that it is no error.
pub(super) fn state_of(
    object: ObjectId,
    state: Result<ObjectState, DriveError>,
) -> Result<ObjectState, DriveError> {
    match state {
        Err(DriveError::Lost) => Ok(ObjectState::Lost),
        Err(error @ DriveError::Damaged) => {
            tracing::warn!("object {object}: {error}");
            Ok(ObjectState::Lost)
        }
        Err(DriveError::Io(error)) if !is_shortage(&error) => {
            tracing::warn!("object {object} cannot be opened: {error}");
            Ok(ObjectState::Lost)
        }
        state => state,
    }
}
