//! Changes to objects that are recorded here first, and repeated until their drive acknowledges them.

use fanfs_control::{Action, BATCH_MAX, Intent, ObjectRef};
use fanfs_layout::{DriveId, Epoch};
use fanfs_xdr::xdr_struct;
use tokio::time::Instant;

use super::{Cluster, Duty};
use crate::core::Core;
use crate::error::FsError;
use crate::tables::{Key, Table, Tables};

xdr_struct! {
    /// An intent that someone waits to see in force.
    #[derive(Copy)]
    pub struct Fence {
        pub drive: DriveId,
        pub epoch: Epoch,
    }
}

fn intent_key(drive: DriveId, epoch: Epoch) -> Key {
    Table::Intent.key().number(drive.0).number(epoch.0)
}

impl Cluster {
    pub fn next_epoch(&mut self) -> Epoch {
        self.epoch = self.epoch.next();
        self.epoch
    }

    pub fn queue(&mut self, tables: &mut Tables, drive: DriveId, target: ObjectRef, action: Action) -> Fence {
        let epoch = self.next_epoch();
        if let Some(known) = self.drives.get(&drive).filter(|known| known.record.duty != Duty::Removed) {
            tables.put(&intent_key(drive, epoch), &Intent { epoch, target, action });
            known.intents_queued.notify_one();
        }
        Fence { drive, epoch }
    }

    /// In force once every intent so far is.
    pub fn barrier(&self, drive: DriveId) -> Fence {
        self.drives.get(&drive).inspect(|drive| drive.intents_queued.notify_one());
        Fence { drive, epoch: self.epoch }
    }

    /// Drops some of a removed drive's intents, and says whether there were any.
    pub fn drop_intents(&mut self, tables: &mut Tables, drive: DriveId) -> Result<bool, FsError> {
        let batch = self.pending(tables, drive)?;
        batch.iter().for_each(|intent| self.acknowledge(tables, drive, intent.epoch));
        Ok(!batch.is_empty())
    }

    /// The drive's oldest unacknowledged intents.
    pub(super) fn pending(&mut self, tables: &mut Tables, id: DriveId) -> Result<Vec<Intent>, FsError> {
        let drive = self.drives.get_mut(&id).ok_or(FsError::Io)?;
        let batch = tables.scan(
            &Table::Intent.key().number(id.0),
            &intent_key(id, drive.applied.next()),
            BATCH_MAX,
        )?;
        if batch.is_empty() {
            drive.applied = self.epoch;
        }
        Ok(batch)
    }

    pub(super) fn acknowledge(&mut self, tables: &mut Tables, id: DriveId, epoch: Epoch) {
        tables.delete(&intent_key(id, epoch));
        if let Some(drive) = self.drives.get_mut(&id) {
            drive.applied = drive.applied.max(epoch);
        }
    }

    /// Whether no client can get past `fence` any more, now or later.
    pub fn is_in_force(&mut self, fence: Fence, now: Instant) -> bool {
        let is_gone = self.reach(fence.drive, now).is_gone();
        let Some(drive) = self.drives.get_mut(&fence.drive) else { return true };
        let excused = drive.applied < fence.epoch && is_gone;
        if excused {
            drive.excused = drive.excused.max(fence.epoch);
        }
        excused || drive.applied >= fence.epoch
    }
}

impl Core {
    pub fn await_fences(&mut self, fences: &[Fence]) -> Result<(), FsError> {
        if fences.iter().all(|&fence| self.cluster.is_in_force(fence, self.now)) {
            Ok(())
        } else {
            Err(FsError::Wait)
        }
    }
}
