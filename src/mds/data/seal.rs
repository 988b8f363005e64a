//! Sealing: fence the writers, sync, and compare the copies. Afterwards the file costs no data-server call.
//!
//! A write is acknowledged only once every copy has it. So the fence on any one copy ends the writing, any
//! one copy's contents will do, and those that are out of reach need not be waited for.

use std::time::Duration;

use fanfs_control::{Action, Contents, Intent, ObjectState};
use fanfs_layout::{DriveId, FileId};

use super::{Answer, Object, Phase, Segment, Standing};
use crate::cluster::{Fence, Reach};
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::Inode;
use crate::state::Use;

/// Bounds how long the sealer holds the lock.
const FILES_PER_TURN: usize = 256;
/// Long enough that a file which is written again soon is not sealed in between.
const IDLE_BEFORE_SEAL: Duration = Duration::from_secs(5);
/// Long enough for a writer that was redirected to get some writes in.
const IDLE_BEFORE_PRESSED_SEAL: Duration = Duration::from_millis(500);

impl Core {
    /// The inode, unless the file has been deleted meanwhile.
    pub fn surviving(&mut self, file: FileId) -> Result<Option<Inode>, FsError> {
        match self.tables.inode(file) {
            Err(FsError::Stale) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Has every copy seal, cut or punch. The caller stores the object.
    pub fn begin_seal(&mut self, object: &mut Object, action: Action) -> Vec<Fence> {
        if action != Action::Seal {
            let outdated = object.drives_where(|replica| !replica.has_acknowledged_bytes());
            self.drop_copies(object, &outdated);
            for drive in object.drives(Standing::Spare) {
                let fence = self.ask_copy(object, drive, action);
                object.replica_mut(fence.drive).into_iter().for_each(|spare| spare.answer = Answer::Judged);
            }
        }
        if let Action::Truncate { length } = action {
            object.length = object.length.min(length);
            object.reserved_length = object.reserved_length.min(length);
        }
        let current = object.drives(Standing::Current);
        let mut fences: Vec<_> =
            current.into_iter().map(|drive| self.ask_copy(object, drive, action)).collect();
        fences.extend(object.fences.iter());
        (object.phase, object.epoch) = (Phase::Sealing, self.cluster.next_epoch());
        fences
    }

    /// Between open and sealing no total changes, so the inode needs no storing.
    pub fn seal_object(&mut self, mut object: Object) -> Result<Vec<Fence>, FsError> {
        let fences = self.begin_seal(&mut object, Action::Seal);
        self.put_object(&mut object).map(|_| fences)
    }

    /// Fences every handle with which `file` can be written. Writers that are still entitled to are redirected.
    pub fn seal(&mut self, file: FileId) -> Result<Vec<Fence>, FsError> {
        let unsealed = |inode: &Inode| inode.file().is_ok_and(|body| body.unsealed_segments > 0);
        let Some(inode) = self.surviving(file)?.filter(unsealed) else {
            self.activities.end(file);
            return Ok(Vec::new());
        };
        let mut fences = Vec::new();
        for Segment { object, .. } in self.tables.segments(&inode)? {
            match object.phase {
                Phase::Open => fences.extend(self.seal_object(object)?),
                Phase::Sealing => {
                    fences.extend(object.replicas.iter().filter_map(|replica| match replica.answer {
                        Answer::Awaited(epoch) => Some(Fence { drive: replica.drive, epoch }),
                        Answer::Heard(_) | Answer::Judged => None,
                    }));
                    self.conclude(object)?;
                }
                Phase::Sealed => {}
            }
        }
        Ok(fences)
    }

    /// Seals an open object whose chain has lost some of its members, so that the others can go on.
    pub fn seal_if_broken(&mut self, object: Object) -> Result<(), FsError> {
        let reaches = Vec::from_iter(object.replicas.iter().map(|it| self.cluster.reach(it.drive, self.now)));
        if reaches.contains(&Reach::Serving) && reaches.iter().any(|reach| reach.is_gone()) {
            self.seal_object(object)?;
        }
        Ok(())
    }

    /// Whether the file has an open object on a drive that is at its limit of those.
    fn saturates_a_drive(&mut self, file: FileId) -> Result<bool, FsError> {
        let Some(inode) = self.surviving(file)? else { return Ok(false) };
        let open = self.tables.segments(&inode)?.into_iter().filter(|it| it.object.phase == Phase::Open);
        Ok(open.flat_map(|it| it.object.drives_where(|_| true)).any(|drive| self.cluster.is_saturated(drive)))
    }

    /// Seals some files that have been idle for a while, and says whether more may be due. While a drive is at its
    /// limit of open objects, that includes its files which are still open.
    pub fn seal_idle(&mut self) -> Result<bool, FsError> {
        let is_pressed = self.cluster.has_saturated_drive(self.now);
        let idle_time = if is_pressed { IDLE_BEFORE_PRESSED_SEAL } else { IDLE_BEFORE_SEAL };
        for _ in 0..FILES_PER_TURN {
            let Some(file) = self.activities.next_idle(idle_time, self.now) else { return Ok(false) };
            if !self.state.may_be_written(file) || is_pressed && self.saturates_a_drive(file)? {
                self.seal(file)?;
            } else if self
                .surviving(file)?
                .is_some_and(|it| it.file().is_ok_and(|it| it.placement.writes_locally))
            {
                // Its only copy should not wait for a client to tire of its delegation.
                self.clear_delegations(None, file, Use::Read).or_else(FsError::unless_wait)?;
            }
            self.tables.keep();
        }
        Ok(true)
    }

    /// A drive has carried out an intent, after which its copy is in `state`.
    pub fn note_applied(
        &mut self,
        drive: DriveId,
        intent: &Intent,
        state: ObjectState,
    ) -> Result<(), FsError> {
        if matches!(intent.action, Action::Delete | Action::Release | Action::MarkNotLast) {
            return Ok(());
        }
        let Some(mut object) = self.tables.object(intent.target.object)? else { return Ok(()) };
        // After a later intent, such as a further cut, this answer is out of date.
        let Some(replica) = object.replica_mut(drive).filter(|it| it.answer == Answer::Awaited(intent.epoch))
        else {
            return Ok(());
        };
        let contents = match state {
            ObjectState::Present(contents) => contents,
            ObjectState::Absent => Contents::default(),
            ObjectState::Lost => return self.condemn(object.id, drive),
        };
        replica.answer = Answer::Heard(contents);
        if object.is_sealed() {
            self.judge(&mut object, drive, contents);
            if object.equals(&contents) {
                self.discount_holes(&mut object, contents.allocated_bytes)?;
            }
        }
        self.put_object(&mut object)?;
        self.conclude(object)
    }

    /// Ends the sealing of a stored object, if every copy within reach has answered.
    pub fn conclude(&mut self, mut object: Object) -> Result<(), FsError> {
        let mut heard = Vec::new();
        for replica in object.replicas.iter().filter(|_| object.phase == Phase::Sealing) {
            match replica.answer {
                Answer::Awaited(_) if !self.cluster.reach(replica.drive, self.now).is_gone() => return Ok(()),
                Answer::Heard(contents) => heard.push((replica.drive, contents)),
                Answer::Awaited(_) | Answer::Judged => {}
            }
        }
        heard.sort_by_key(|(_, contents)| contents.length == 0);
        let Some(&(authority, contents)) = heard.first() else { return Ok(()) };
        let mut inode = self.tables.inode(object.home.file)?;
        if contents.length == 0 {
            if !self.make_hole(&mut inode, object)? {
                return Ok(());
            }
        } else {
            self.learn(&mut inode, &mut object, authority, &contents)?;
            (object.phase, object.length, object.digest) = (Phase::Sealed, contents.length, contents.digest);
            heard.into_iter().for_each(|(drive, contents)| self.judge(&mut object, drive, contents));
            self.put_owned(&mut inode, &mut object)?;
        }
        if inode.file()?.unsealed_segments == 0 {
            self.activities.end(inode.id);
            self.note_file_changed(&mut inode)?;
        }
        self.tables.put_inode(&inode);
        self.note_progress();
        Ok(())
    }

    /// Removes an empty object, once no handle can read it: its readers would miss the segment's next one.
    fn make_hole(&mut self, inode: &mut Inode, object: Object) -> Result<bool, FsError> {
        if self.await_fences(&object.fences).is_err() {
            return Ok(false);
        }
        let mut segment = Segment { index: object.home.segment, object };
        self.detach(inode, &segment)?;
        // Sealing an absent copy has fenced it wholly.
        segment.object.replicas.0.retain(|replica| replica.answer != Answer::Heard(Contents::default()));
        let fences = self.discard(segment.object)?;
        // This binds those that are out of reach to catch up before they serve again.
        fences.into_iter().for_each(|fence| _ = self.cluster.is_in_force(fence, self.now));
        Ok(true)
    }
}
