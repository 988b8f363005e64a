//! Sealing: fence the writers, sync, learn the final length. Afterwards the file costs no data-server call.

use super::segment::{Phase, Segment};
use crate::control::{Action, ObjectState};
use crate::layout::FileId;
use crate::mds::cluster::{Fence, PendingIntent};
use crate::mds::core::Core;
use crate::mds::error::FsError;
use crate::mds::namespace::Inode;

/// Bounds how long the sealer holds the lock.
const FILES_PER_TURN: usize = 256;

impl Core {
    /// The inode, unless the file has been deleted meanwhile.
    pub(super) fn surviving(&mut self, file: FileId) -> Result<Option<Inode>, FsError> {
        match self.tables.inode(file) {
            Err(FsError::Stale) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Fences every handle with which `file` can be written.
    pub fn seal(&mut self, file: FileId) -> Result<Vec<Fence>, FsError> {
        let unsealed = |inode: &Inode| inode.file().is_ok_and(|body| body.unsealed_segments > 0);
        let Some(mut inode) = self.surviving(file)?.filter(unsealed) else {
            self.activities.end(file);
            return Ok(Vec::new());
        };
        let mut fences = Vec::new();
        for segment in self.tables.segments(&inode)? {
            match segment.phase {
                // Between open and sealing no total changes, so the inode needs no storing.
                Phase::Open => fences.push(self.intend(&mut inode, &segment, Action::Seal)?),
                Phase::Sealing => fences.extend(segment.pending_fence()),
                Phase::Sealed => {}
            }
        }
        Ok(fences)
    }

    /// Seals some files that have been idle for a while, and says whether more may be due.
    pub fn seal_idle(&mut self) -> Result<bool, FsError> {
        for _ in 0..FILES_PER_TURN {
            let Some(file) = self.activities.next_idle(self.now) else { return Ok(false) };
            if !self.state.may_be_written(file) {
                self.seal(file)?;
                self.tables.keep();
            }
        }
        Ok(true)
    }

    /// A drive has carried out an intent, after which its object is in `state`.
    pub fn note_applied(&mut self, pending: &PendingIntent, state: ObjectState) -> Result<(), FsError> {
        match pending.intent.action {
            Action::Delete => return Ok(()),
            Action::Release => return self.note_released(pending),
            _ => {}
        }
        let Some(mut inode) = self.surviving(pending.file)? else { return Ok(()) };
        // After a later intent, such as a further cut, this answer is out of date.
        let current = |segment: &Segment| segment.epoch == pending.intent.epoch;
        let Some(old) = self.tables.segment(&inode, pending.segment)?.filter(current) else { return Ok(()) };
        let mut new = Segment { pending: false, ..old };
        self.learn(&mut inode, &mut new, state)?;
        if old.phase != Phase::Open {
            new.phase = Phase::Sealed;
            if let ObjectState::Present(contents) = state {
                (new.length, new.stored_length) = (contents.length, contents.length);
            }
        }
        let never_written = new.is_sealed() && state == ObjectState::Absent;
        self.set_segment(&mut inode, Some(&old), (!never_written).then_some(&new))?;
        self.tables.put_inode(&inode);
        if inode.file()?.unsealed_segments == 0 {
            self.activities.end(inode.id);
        }
        Ok(())
    }
}
