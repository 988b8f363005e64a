//! How a copy gains and loses its standing. The caller stores the object, unless it is passed by value.

use fanfs_control::{Action, Contents};
use fanfs_layout::{DriveId, ObjectId};
use fanfs_rt::clock;
use tracing::{error, warn};

use super::{Answer, Object, Phase, Standing};
use crate::cluster::{Fence, Reach};
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::Inode;

impl Core {
    /// Queues an intent that must be in force before the object next changes.
    pub(super) fn fence_copy(&mut self, object: &mut Object, drive: DriveId, action: Action) {
        let fence = self.cluster.queue(&mut self.tables, drive, object.target(drive), action);
        object.fences.0.retain(|&old| old.drive != drive && !self.cluster.is_in_force(old, self.now));
        object.fences.0.push(fence);
    }

    /// Queues an intent that the copy answers with its contents.
    pub fn ask_copy(&mut self, object: &mut Object, drive: DriveId, action: Action) -> Fence {
        if let (Action::Truncate { length }, Some(replica)) = (action, object.replica_mut(drive)) {
            replica.stored_length = replica.stored_length.min(length);
        }
        let fence = self.cluster.queue(&mut self.tables, drive, object.target(drive), action);
        if let Some(replica) = object.replica_mut(drive) {
            replica.answer = Answer::Awaited(fence.epoch);
        }
        fence
    }

    pub fn drop_copies(&mut self, object: &mut Object, drives: &[DriveId]) {
        for &drive in drives {
            self.fence_copy(object, drive, Action::Delete);
            object.replicas.0.retain(|replica| replica.drive != drive);
        }
    }

    fn demote(&mut self, object: &mut Object, drive: DriveId, standing: Standing) {
        self.fence_copy(object, drive, Action::Release);
        if let Some(replica) = object.replica_mut(drive) {
            (replica.standing, replica.answer, replica.cached) = (standing, Answer::Judged, None);
        }
    }

    /// Deletes an object that nothing refers to any more.
    pub fn discard(&mut self, mut object: Object) -> Result<Vec<Fence>, FsError> {
        let drives = object.drives_where(|_| true);
        self.drop_copies(&mut object, &drives);
        self.forget_remote(&mut object);
        self.forget_object(object.id)?;
        Ok(object.fences.0)
    }

    /// Compares a copy's final contents with those of its sealed object.
    pub(super) fn judge(&mut self, object: &mut Object, drive: DriveId, contents: Contents) {
        // Imported bytes are first summed by the first drive to fetch them.
        if object.digest.is_none() && object.length == contents.length {
            object.digest = contents.digest;
        }
        let (is_equal, id) = (object.equals(&contents), object.id);
        let is_alone = !object.replicas.iter().any(|other| other.drive != drive && other.is_confirmed());
        let Some(replica) = object.replica_mut(drive) else { return };
        (replica.answer, replica.stored_length) = (Answer::Judged, contents.length);
        replica.note_stamp(contents.written_at, clock::now());
        if is_equal {
            replica.standing = Standing::Current;
            return;
        }
        let standing = replica.standing;
        match standing {
            // No file's size includes the rest.
            Standing::Current if is_alone && contents.length > object.length => {
                self.ask_copy(object, drive, Action::Truncate { length: object.length });
            }
            Standing::Current if is_alone => {
                (object.length, object.digest) = (contents.length, contents.digest);
                object.reserved_length = object.reserved_length.min(contents.length);
                object.epoch = self.cluster.next_epoch();
            }
            Standing::Current => self.demote(object, drive, Standing::Spare),
            Standing::Spare | Standing::Damaged | Standing::Arriving => {
                warn!(object = %id, drive = drive.0, "a new copy differs from its original");
                self.drop_copies(object, &[drive]);
            }
        }
    }

    /// A copy has been found missing, short or unreadable.
    pub fn condemn(&mut self, id: ObjectId, drive: DriveId) -> Result<(), FsError> {
        let Some(mut object) = self.tables.object(id)? else { return Ok(()) };
        match object.replica(drive).map(|replica| replica.standing) {
            None | Some(Standing::Damaged) => return Ok(()),
            Some(Standing::Arriving) => self.drop_copies(&mut object, &[drive]),
            Some(Standing::Current | Standing::Spare) => self.demote(&mut object, drive, Standing::Damaged),
        }
        let (inode, copy) = (object.home.file.0, self.cluster.describe(drive));
        match object.drives_where(|replica| replica.has_acknowledged_bytes()).len() {
            0 if object.sound_site().is_none() => {
                error!(inode, object = %id, "data is lost: the last copy, on {copy}, is missing or damaged");
                self.reach_into(&object)?;
            }
            left => warn!(inode, object = %id, left, "the copy on {copy} is missing or damaged"),
        }
        if object.phase == Phase::Open {
            self.begin_seal(&mut object, Action::Seal);
        }
        self.put_object(&mut object)?;
        self.mover.wake();
        self.note_progress();
        self.conclude(object)
    }

    /// A lost object had bytes, of which this server may never have heard. If its file ended before it, a reader
    /// would take the rest for the whole.
    fn reach_into(&mut self, object: &Object) -> Result<(), FsError> {
        let inode = self.surviving(object.home.file)?.filter(|_| !object.is_sealed());
        if let Some(mut inode) = inode.filter(|inode| object.lies_beyond(inode.size())) {
            inode.file_mut()?.size = object.start() + 1;
            inode.note_change(clock::now());
            self.tables.put_inode(&inode);
        }
        Ok(())
    }

    /// Fails while the file may go on in an open segment whose drives have all failed.
    pub fn check_end_is_known(&mut self, inode: &Inode) -> Result<(), FsError> {
        if self.is_current(inode) {
            return Ok(());
        }
        let hides_end = |object: &Object| !object.is_sealed() && object.lies_beyond(inode.size());
        let segments = self.tables.segments(inode)?;
        let is_unknown = segments.iter().any(|it| hides_end(&it.object) && self.is_lost(&it.object));
        if is_unknown { Err(FsError::Io) } else { Ok(()) }
    }

    pub(super) fn is_lost(&self, object: &Object) -> bool {
        let mut holders = object.replicas.iter().filter(|replica| replica.has_acknowledged_bytes());
        holders.all(|replica| self.cluster.reach(replica.drive, self.now) == Reach::Failed)
    }

    /// Lets a spare take over if no current copy is within reach.
    fn fall_back(&mut self, object: Object) -> Result<(), FsError> {
        let reach = |drive| self.cluster.reach(drive, self.now);
        let current = object.drives(Standing::Current);
        let spare = object.drives(Standing::Spare).into_iter().find(|&drive| reach(drive) == Reach::Serving);
        match spare.filter(|_| current.iter().all(|&drive| reach(drive).is_gone())) {
            Some(spare) => self.promote(object, spare),
            None => Ok(()),
        }
    }

    /// Makes a spare the one current copy.
    pub(super) fn promote(&mut self, mut object: Object, spare: DriveId) -> Result<(), FsError> {
        object
            .drives(Standing::Current)
            .into_iter()
            .for_each(|drive| self.demote(&mut object, drive, Standing::Spare));
        object.replica_mut(spare).into_iter().for_each(|replica| replica.standing = Standing::Current);
        let action =
            if object.is_sealed() { Action::Truncate { length: object.length } } else { Action::Seal };
        object.epoch = self.ask_copy(&mut object, spare, action).epoch;
        self.put_object(&mut object).map(drop)
    }

    /// The drives that can be read from now. For an open object, its chain up to the first that cannot.
    pub fn serving_copies(&self, object: &Object) -> Vec<DriveId> {
        let serves = |drive| self.cluster.reach(drive, self.now) == Reach::Serving;
        match object.phase {
            Phase::Open => {
                object.replicas.iter().map(|replica| replica.drive).take_while(|&it| serves(it)).collect()
            }
            Phase::Sealing => Vec::new(),
            Phase::Sealed => object.drives_where(|replica| replica.is_confirmed() && serves(replica.drive)),
        }
    }

    /// For an object that cannot be used as it is: sets going whatever helps, and says if waiting is of use.
    /// The caller's copies of the object and its inode are out of date afterwards.
    pub fn recover<T>(&mut self, object: Object) -> Result<T, FsError> {
        if self.is_lost(&object) {
            return Err(FsError::Io);
        }
        match object.phase {
            Phase::Open => self.seal_if_broken(object)?,
            Phase::Sealing
                if object.replicas.iter().any(|replica| matches!(replica.answer, Answer::Heard(_))) =>
            {
                self.conclude(object)?;
            }
            Phase::Sealing | Phase::Sealed => self.fall_back(object)?,
        }
        Err(FsError::Wait)
    }
}
