//! Changes to objects that are recorded here first, and repeated until their drive acknowledges them.

use tokio::time::Instant;

use super::Cluster;
use crate::control::{Action, BATCH_MAX, DriveCondition, Intent, ObjectRef};
use crate::layout::{DriveId, Epoch, FileId, SegmentIndex};
use crate::mds::error::FsError;
use crate::mds::tables::{Key, Table, Tables};
use crate::xdr::xdr_struct;

xdr_struct! {
    pub struct PendingIntent {
        pub file: FileId,
        pub segment: SegmentIndex,
        pub intent: Intent,
    }
}

/// An intent that someone waits to see in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fence {
    pub drive: DriveId,
    pub epoch: Epoch,
}

fn intent_key(drive: DriveId, epoch: Epoch) -> Key {
    Table::Intent.key().number(drive.0).number(epoch.0)
}

impl Cluster {
    pub fn queue(
        &mut self,
        tables: &mut Tables,
        drive: DriveId,
        (file, segment): (FileId, SegmentIndex),
        target: ObjectRef,
        action: Action,
    ) -> Fence {
        self.epoch = self.epoch.next();
        let epoch = self.epoch;
        tables.put(
            &intent_key(drive, epoch),
            &PendingIntent { file, segment, intent: Intent { epoch, target, action } },
        );
        if let Some(drive) = self.drives.get(&drive) {
            drive.intents_queued.notify_one();
        }
        Fence { drive, epoch }
    }

    /// The drive's oldest unacknowledged intents.
    pub(super) fn pending(
        &mut self,
        tables: &mut Tables,
        id: DriveId,
    ) -> Result<Vec<PendingIntent>, FsError> {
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
        let Some(drive) = self.drives.get_mut(&fence.drive) else { return true };
        let node = &self.nodes[drive.node.0 as usize];
        let out_of_service =
            node.serving && drive.report.is_none_or(|report| report.condition == DriveCondition::Failed);
        let excused = drive.applied < fence.epoch && (out_of_service || node.lease_has_lapsed(now));
        if excused {
            drive.excused = drive.excused.max(fence.epoch);
        }
        excused || drive.applied >= fence.epoch
    }
}
