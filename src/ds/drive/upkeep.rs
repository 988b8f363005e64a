//! What a drive does by itself: write the journal, take checkpoints, and watch its disk.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use super::identity::IDENTITY;
use super::space::ROOM_BYTES_MIN;
use super::{Drive, DriveError, PARALLEL_OBJECTS_MAX};
use crate::ds::disk::{Disk, Durability, IfMissing};

const WATCH_INTERVAL: Duration = Duration::from_millis(250);
/// Bounds how long a failed write-back of journalled bytes goes unnoticed on a quiet drive.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(60);
const TRIAL: &str = "trial";

impl<D: Disk> Drive<D> {
    /// Must run for as long as the drive is used. Returns if it fails.
    pub async fn run(&self) {
        tokio::select! {
            biased;
            error = self.journal.write_frames() => drop(self.fail("cannot write its journal", error)),
            _ = self.take_checkpoints() => {}
            _ = self.watch() => {}
        }
    }

    /// Leaves nothing unstable and nothing to redo.
    pub async fn stop(&self) -> Result<(), DriveError> {
        let unstable = self.descriptors.lock().unstable_objects();
        stream::iter(unstable)
            .for_each_concurrent(PARALLEL_OBJECTS_MAX, |object| async move {
                let slot = self.slot(object);
                let _turn = slot.turn.lock().await;
                // An error has failed the drive, which the flush reports.
                let _ = self.stabilise(object, &slot).await;
            })
            .await;
        self.journal.flush().await?;
        self.checkpoint().await
    }

    /// Makes the files hold all that the journal does, so that the journal can start afresh.
    pub(super) async fn checkpoint(&self) -> Result<(), DriveError> {
        let _only_one = self.checkpointing.lock().await;
        self.check_working()?;
        let (mark, records) = {
            let table = self.table.lock();
            (self.journal.mark(), table.snapshot())
        };
        self.setting.metrics.checkpoints.inc();
        // One call for thousands of small files, which also reports errors of those that were closed.
        self.disk.sync_all().await.map_err(|error| self.fail("cannot sync its file system", error))?;
        self.check_working()?;
        let written = self.journal.write_snapshot(mark, records).await;
        written.map_err(|error| self.fail("cannot write its journal", error))
    }

    async fn take_checkpoints(&self) -> Result<(), DriveError> {
        loop {
            let is_due = tokio::select! {
                biased;
                () = self.journal.crowded() => true,
                () = self.checkpoint_wanted.notified() => true,
                () = sleep(CHECKPOINT_INTERVAL) => self.journal.has_records_since_snapshot(),
            };
            if is_due {
                self.checkpoint().await?;
                self.look_at_space()?;
            }
        }
    }

    async fn watch(&self) -> Result<(), DriveError> {
        loop {
            sleep(WATCH_INTERVAL).await;
            self.check_working()?;
            match self.disk.exists(IDENTITY).await {
                Ok(true) => {}
                Ok(false) => return Err(self.fail("its identity file is gone", "was the disk unmounted?")),
                Err(error) => return Err(self.fail("cannot see its identity file", error)),
            }
            self.look_at_space()?;
            if self.space.lock().needs_trial() && self.takes_a_write().await {
                self.change_space(|space| space.was_refused = false);
            }
        }
    }

    async fn takes_a_write(&self) -> bool {
        let Ok(file) = self.disk.open(TRIAL, IfMissing::Create).await else { return false };
        let removed = self.disk.remove(TRIAL).await;
        let data = vec![vec![0; ROOM_BYTES_MIN as usize].into()];
        removed.is_ok() && self.disk.write(&file, 0, data, Durability::Cached).await.is_ok()
    }
}
