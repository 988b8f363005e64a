//! Changes to objects that are recorded here first, and repeated until their drive acknowledges them.

use std::sync::Arc;

use fanfs_control::{BATCH_MAX, Intent};
use fanfs_layout::{DriveId, Epoch};
use tokio::sync::Notify;

use super::view::ClusterView;
use crate::error::FsError;
use crate::schema::{AdminState, Fence, INTENTS};
use crate::txn::{Db, Txn};

impl ClusterView<'_> {
    /// Records an intent, whose epoch the transaction has taken. A drive that has been removed gets none.
    pub fn queue(&self, txn: &mut Txn, drive: DriveId, intent: &Intent) {
        if let Some(known) =
            self.map.drives.get(&drive).filter(|known| known.record.admin_state != AdminState::Removed)
        {
            txn.put(&INTENTS.at((drive, intent.epoch)), intent);
            let queued = known.intents_queued.clone();
            txn.on_commit(move || queued.notify_one());
        }
    }

    /// Gives a fence that is in force once every intent so far is.
    pub fn barrier(&self, db: &Db, drive: DriveId) -> Fence {
        let epoch = db.epochs().current();
        if let Some(drive) = self.map.drives.get(&drive) {
            drive.intents_queued.notify_one();
        }
        Fence { drive, epoch }
    }

    /// Gives what wakes the sender of the drive's intents.
    pub fn intents_queued(&self, drive: DriveId) -> Option<Arc<Notify>> {
        Some(self.map.drives.get(&drive)?.intents_queued.clone())
    }

    /// Gives the drive's oldest unacknowledged intents. `closed` is from [`Epochs::closed`], before the transaction.
    pub fn pending_intents(
        &self,
        txn: &mut Txn,
        drive: DriveId,
        closed: Epoch,
    ) -> Result<Vec<Intent>, FsError> {
        let applied = self.status_of(drive).ok_or(FsError::Io)?.applied;
        let mut batch = txn.scan(&INTENTS.under(drive).after(&INTENTS.at((drive, applied))), BATCH_MAX)?;
        batch.retain(|intent| intent.epoch <= closed);
        if batch.is_empty() {
            self.note_applied(txn, drive, closed);
        }
        Ok(batch)
    }

    fn note_applied(&self, txn: &mut Txn, drive: DriveId, epoch: Epoch) {
        if let Some(status) = self.map.drives.get(&drive).map(|drive| drive.status.clone()) {
            txn.on_commit(move || {
                let mut status = status.lock();
                status.applied = status.applied.max(epoch);
            });
        }
    }

    /// Drops an intent that the drive has carried out, as it has all before it.
    pub fn acknowledge(&self, txn: &mut Txn, drive: DriveId, epoch: Epoch) {
        txn.delete(&INTENTS.at((drive, epoch)));
        self.note_applied(txn, drive, epoch);
    }

    /// Says whether no client can get past `fence` any more, now or later. If that is because the drive is gone, its
    /// node gets no lease before it has caught up.
    pub fn is_in_force(&self, fence: Fence) -> bool {
        let Some(drive) =
            self.map.drives.get(&fence.drive).filter(|drive| drive.record.admin_state != AdminState::Removed)
        else {
            return true;
        };
        // The node's lock keeps a heartbeat from coming between the look and the excuse.
        let (node, mut status) = (self.map.node(drive.node).status.lock(), drive.status.lock());
        if status.applied >= fence.epoch {
            return true;
        }
        let is_gone = node.liveness(&status, self.now).is_gone();
        if is_gone && status.excused < fence.epoch {
            status.excused = fence.epoch;
            // The intent may yet be rolled back, and then only this moves the sender past its epoch.
            drive.intents_queued.notify_one();
        }
        is_gone
    }

    pub fn are_in_force(&self, fences: &[Fence]) -> bool {
        fences.iter().all(|&fence| self.is_in_force(fence))
    }

    /// Waits for `fences`, and has the transaction committed meanwhile, since it may hold their intents.
    pub fn await_fences(&self, txn: &mut Txn, fences: &[Fence]) -> Result<(), FsError> {
        if self.are_in_force(fences) { Ok(()) } else { Err(txn.commit_then_retry()) }
    }
}
