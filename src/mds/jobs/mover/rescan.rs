//! Giving the objects on a drive their priorities afresh, after a change to what its copies count for.

use std::sync::Arc;

use fanfs_layout::{DriveId, ObjectId};
use fanfs_store::Sequence;

use super::Mover;
use crate::error::FsError;
use crate::fs::Tx;
use crate::limits::PAGE_ROWS;
use crate::objects::priority_of;
use crate::schema::{AdminState, INTENTS, OBJECTS, Object};
use crate::txn::{Pager, Retry};

/// Gives an object the priority that it should have now, and gives the object if it exists. One that has that priority
/// is only read, and so holds up no other reader.
pub(super) fn reprioritize(tx: &mut Tx, id: ObjectId) -> Result<Option<Arc<Object>>, FsError> {
    match tx.find_object(id)? {
        Some(object) if object.priority != priority_of(&object, &tx.cluster()) => {
            tx.objects().update(id, |_| ())?;
            tx.find_object(id)
        }
        found => Ok(found),
    }
}

/// Drops the next intents of a drive that has been removed, and says whether there may be more.
fn drop_intents(tx: &mut Tx, drive: DriveId) -> Result<bool, FsError> {
    if tx.cluster().admin_state(drive) != AdminState::Removed {
        return Ok(false);
    }
    let page = tx.scan_values(&INTENTS.under(drive), PAGE_ROWS)?;
    for (row, _) in &page {
        tx.delete(row);
    }
    Ok(!page.is_empty())
}

impl Mover {
    /// Says whether the index of work items may be incomplete.
    pub fn is_rescanning(&self) -> bool {
        // These are asked in the order in which a drive passes through them, so that none slips by in between.
        self.fs.cluster().view().has_returned_drives()
            || self.fs.cluster().has_rescans()
            || !self.rescans.lock().is_empty()
    }

    /// Runs the rescans that are due. One that fails holds up no other, and goes on from where it was at the next call.
    pub(super) async fn rescan(&self) -> Result<(), FsError> {
        let mut outcome = Ok(());
        let mut failed = Vec::from_iter(self.rescans.lock().keys().copied());
        while let Some(drive) = failed.pop().or_else(|| self.begin_rescan()) {
            outcome = outcome.and(self.rescan_drive(drive).await);
        }
        outcome
    }

    fn begin_rescan(&self) -> Option<DriveId> {
        // The lock comes first, so that `is_rescanning` finds the drive in one place or the other.
        let mut rescans = self.rescans.lock();
        let drive = self.fs.cluster().next_rescan()?;
        rescans.insert(drive, Pager::on_drive(self.fs.db(), drive));
        Some(drive)
    }

    async fn rescan_drive(&self, drive: DriveId) -> Result<(), FsError> {
        let mut pager = self.rescans.lock().get(&drive).cloned().ok_or(FsError::Io)?;
        while let Some(held) = self.fs.next_records(&mut pager).await? {
            self.rescan_page(&held).await?;
            self.rescans.lock().insert(drive, pager.clone());
        }
        while self.fs.commit(|tx| drop_intents(tx, drive)).await? {}
        self.fs.attempt(|tx| self.fs.cluster().edit(tx, |edit| edit.note_rescanned(drive))).await?;
        self.rescans.lock().remove(&drive);
        Ok(())
    }

    /// Passes over damaged records, which `fsck` reports.
    async fn rescan_page(&self, held: &[ObjectId]) -> Result<(), FsError> {
        self.fs.attempt(|tx| tx.preload(held.iter().map(|&id| OBJECTS.at(id)))).await?;
        let mut sequence = Sequence::default();
        for &id in held {
            let step = self.fs.run(Retry::Never, |tx| match reprioritize(tx, id) {
                Err(FsError::Io) if !tx.has_failed_read() => {
                    tx.discard_changes();
                    Ok(())
                }
                outcome => outcome.map(drop),
            });
            step.await.merge_into(&mut sequence)?;
        }
        self.fs.db().commits().durable(sequence).await;
        Ok(())
    }
}
