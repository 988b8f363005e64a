//! Sealing: fence the writers, sync, and compare the replicas. Afterwards the file costs no call to a data server.

use fanfs_control::{Action, Contents, Intent, ObjectState};
use fanfs_layout::{DriveId, FileId, ObjectId};
use fanfs_rt::clock;

use super::Objects;
use super::replicas::final_answers;
use super::segments::{Segment, segments};
use crate::error::FsError;
use crate::namespace::drop_privileges;
use crate::schema::{Answer, Fence, Inode, Object, Phase};
use crate::txn::{Lock, Mode};

/// Says whether a drive's answer to this action has the replica's contents.
pub fn is_answered(action: Action) -> bool {
    !matches!(action, Action::Delete | Action::Release | Action::MarkNotLast)
}

impl Objects<'_, '_> {
    pub fn seal_object(&mut self, id: ObjectId) -> Result<Vec<Fence>, FsError> {
        self.update(id, |it| it.begin_seal(Action::Seal))
    }

    /// Fences every handle with which `file` can be written. Writers that are still entitled to are redirected.
    pub fn seal(&mut self, file: FileId) -> Result<Vec<Fence>, FsError> {
        self.txn.lock(Lock::File(file), Mode::Exclusive)?;
        let Some(inode) = self.txn.find_inode(file)?.filter(|inode| inode.is_unsealed()) else {
            let activities = &self.ongoing.activities;
            self.txn.on_commit(move || activities.end(file));
            return Ok(Vec::new());
        };
        let mut fences = Vec::new();
        for Segment { object, .. } in segments(self.txn, &inode)? {
            match object.phase {
                Phase::Open => fences.extend(self.seal_object(object.id)?),
                Phase::Sealing => {
                    for replica in object.replicas.iter() {
                        if let Answer::Awaited(epoch) = replica.answer {
                            fences.push(Fence { drive: replica.drive, epoch });
                        }
                    }
                    self.finish_seal(object.id)?;
                }
                Phase::Sealed => {}
            }
        }
        Ok(fences)
    }

    /// Says whether the file has an open object on a drive that is at its limit of those.
    pub fn saturates_a_drive(&mut self, inode: &Inode) -> Result<bool, FsError> {
        let open = segments(self.txn, inode)?.into_iter().filter(|it| it.object.phase == Phase::Open);
        Ok(open
            .flat_map(|it| it.object.drives_where(|_| true))
            .any(|drive| self.cluster.space().is_saturated(drive)))
    }

    /// Takes the state in which a drive has its replica after it has carried out an intent.
    pub fn note_applied(
        &mut self,
        drive: DriveId,
        intent: &Intent,
        state: ObjectState,
    ) -> Result<(), FsError> {
        let id = intent.target.object;
        if !is_answered(intent.action) {
            return Ok(());
        }
        self.txn.lock(Lock::Object(id), Mode::Exclusive)?;
        // After a later intent, such as a further truncate, this answer is out of date.
        if !self
            .txn
            .find_object(id)?
            .and_then(|object| object.replica(drive))
            .is_some_and(|it| it.answer == Answer::Awaited(intent.epoch))
        {
            return Ok(());
        }
        let contents = match state {
            ObjectState::Present(contents) => contents,
            ObjectState::Absent => Contents::default(),
            ObjectState::Lost => return self.mark_corrupt(id, drive),
        };
        let is_equal = self.update(id, |it| {
            it.note_answer(drive, contents);
            it.object.is_sealed() && it.object.equals(&contents)
        })?;
        if is_equal {
            self.discount_holes(id, contents.allocated_bytes)?;
        }
        self.finish_seal(id)
    }

    /// Ends the sealing of an object, if every replica within reach has answered.
    pub fn finish_seal(&mut self, id: ObjectId) -> Result<(), FsError> {
        let object = self.txn.object(id)?;
        let (file, answers) = (object.owner.file, final_answers(&object, &self.cluster));
        let Some(&(authority, contents)) = answers.first() else { return Ok(()) };
        if contents.length > 0 {
            self.apply_drive_attributes(id, authority, &contents)?;
            self.update(id, |it| it.finish_seal(&answers))?;
        } else if self.cluster.are_in_force(&object.fences) {
            self.make_hole(&object)?;
        } else {
            return Ok(());
        }
        if !self.txn.inode(file)?.is_unsealed() {
            self.note_contents_set(file)?;
        }
        self.txn.note_progress();
        Ok(())
    }

    /// Removes an empty object that no handle can read any more. Its readers would have missed the segment's next one.
    fn make_hole(&mut self, object: &Object) -> Result<(), FsError> {
        // Sealing an absent replica has fenced it wholly.
        self.update(object.id, |it| {
            it.object.replicas.0.retain(|replica| replica.answer != Answer::Heard(Contents::default()))
        })?;
        self.detach(object.owner.file, object.owner.segment, object)?;
        for fence in self.discard(object.id)? {
            // This binds those that are out of reach to catch up before they serve again.
            self.cluster.is_in_force(fence);
        }
        Ok(())
    }

    /// Notes that the file has been sealed, or its contents set in another way. Its idle time begins anew.
    pub(super) fn note_contents_set(&mut self, file: FileId) -> Result<(), FsError> {
        let body = self.txn.file_mut(file)?;
        body.used = clock::paced_now();
        body.archived_idle_seconds = 0;
        self.txn.request_review(file);
        Ok(())
    }

    /// Takes what a drive said about an unsealed object into its record and its file's attributes.
    pub fn apply_drive_attributes(
        &mut self,
        id: ObjectId,
        drive: DriveId,
        contents: &Contents,
    ) -> Result<(), FsError> {
        let (object, now) = (self.txn.object(id)?, clock::now());
        let (file, is_head) =
            (object.owner.file, object.replicas.first().is_some_and(|head| head.drive == drive));
        let end = if contents.length > 0 { object.start().saturating_add(contents.length) } else { 0 };
        let has_grown = end > self.txn.inode_for_update(file)?.file()?.size;
        let is_news = self.update(id, |it| {
            it.object.length = it.object.length.max(contents.length);
            it.object.allocated_bytes = Object::counted_bytes(contents.allocated_bytes, contents.length);
            it.object.replica_mut(drive).map(|replica| replica.note_stamp(contents.written_at, now))
        })?;
        if !is_news.ok_or(FsError::Io)? && !has_grown {
            return Ok(());
        }
        let inode = self.txn.inode_mut(file)?;
        if has_grown {
            inode.file_mut()?.size = end;
        }
        // A drive's stamps stay ahead once a wrong clock has put them there.
        let written_at = contents.written_at.min(now);
        // Another replica's stamp is news even for writes that are known, and must not undo a later utimes.
        if is_head || has_grown || contents.written_at > inode.changed {
            inode.note_modification(written_at);
        } else {
            inode.note_change(written_at);
        }
        if !self.ongoing.activities.only_root_wrote(file) {
            drop_privileges(inode);
        }
        Ok(())
    }
}
