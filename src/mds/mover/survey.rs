//! Ranking the objects on a drive afresh, after a change to what its copies count for.

use fanfs_layout::{DriveId, ObjectId};

use super::{COPIES_PER_TURN, OBJECTS_PER_TURN};
use crate::MetadataServer;
use crate::cluster::Duty;
use crate::core::Core;
use crate::error::FsError;

impl Core {
    /// Until this is false, the index of chores is incomplete.
    pub fn is_surveying(&self) -> bool {
        !self.mover.surveys.is_empty()
            || self.cluster.has_unsurveyed()
            || self.cluster.has_returned_drives(self.now)
    }

    /// Gives the last object that was ranked. It passes over damaged records, which `fsck` reports.
    fn survey_page(&mut self, drive: DriveId, after: ObjectId) -> Result<Option<ObjectId>, FsError> {
        let (held, mut copies) = (self.tables.held_on(drive, after, OBJECTS_PER_TURN)?, 0);
        for &id in &held {
            self.keep_or_skip(|core| {
                let Some(mut object) = core.tables.object(id)? else { return Ok(()) };
                copies += object.replicas.len();
                core.put_object(&mut object).map(drop)
            })?;
            if copies > COPIES_PER_TURN {
                return Ok(Some(id));
            }
        }
        Ok(held.last().copied())
    }

    fn begin_survey(&mut self) -> Option<DriveId> {
        let drive = self.cluster.next_unsurveyed()?;
        self.mover.surveys.insert(drive, ObjectId::default());
        Some(drive)
    }
}

impl MetadataServer {
    /// One that fails holds up no other, and goes on from where it was at the next call.
    pub(super) async fn survey(&self) -> Result<(), FsError> {
        let mut outcome = Ok(());
        let mut failed = Vec::from_iter(self.lock().mover.surveys.keys().copied());
        while let Some(drive) = failed.pop().or_else(|| self.lock().begin_survey()) {
            outcome = outcome.and(self.survey_drive(drive).await);
        }
        outcome
    }

    async fn survey_drive(&self, drive: DriveId) -> Result<(), FsError> {
        let turn = |core: &mut Core| {
            let after = core.mover.surveys.get(&drive).copied().unwrap_or_default();
            let Some(last) = core.survey_page(drive, after)? else { return Ok(false) };
            core.mover.surveys.insert(drive, last);
            Ok(true)
        };
        while self.in_turn(turn).await? {}
        let drop_intents = |core: &mut Core| {
            Ok(core.cluster.duty(drive) == Duty::Removed
                && core.cluster.drop_intents(&mut core.tables, drive)?)
        };
        while self.in_turn(drop_intents).await? {}
        let end = |core: &mut Core| {
            core.cluster.store_survey(&mut core.tables, drive);
            core.mover.surveys.remove(&drive);
            Ok(())
        };
        self.transact(end).0
    }
}
