//! A drive whose disk hangs fails at once, and gets a successor if the disk answers again.
//!
//! Unlike a restart, this keeps the write verifier, so it must lose no unstable byte. The page cache and the
//! table still hold all that was answered. So the successor inherits the table, and redoes no write: that
//! could land on a newer one.

use std::time::Duration;

use tokio::time::sleep;

use super::identity::JOURNAL;
use super::recovery::Plan;
use super::{Drive, DriveError, Failure, Loaded};
use crate::disk::Disk;
use crate::journal::Record;

/// The pause before a drive is reattached. It keeps a disk that hangs again and again from coming back each time at
/// once.
const REATTACH_PAUSE: Duration = Duration::from_secs(5);

impl<D: Disk> Drive<D> {
    pub(super) async fn fail_on_hang(&self) -> DriveError {
        self.disk.hang().await;
        self.stop_serving(Failure::Hang)
    }

    /// Makes the successor of a drive that has failed, or returns `None` if that is for good. The successor may have
    /// failed too.
    pub async fn reattach(&self) -> Option<Self> {
        let Failure::Hang = self.failure.get()? else { return None };
        let reattached = self.successor().await;
        let path = &self.setting.path;
        reattached.inspect_err(|error| tracing::error!("drive {path:?} stays failed: {error:#}")).ok()
    }

    async fn successor(&self) -> anyhow::Result<Self> {
        anyhow::ensure!(self.disk.drain().await, "its disk has dropped writes");
        sleep(REATTACH_PAUSE).await;
        let loaded = Loaded::read(self.disk.unwatched().clone()).await?;
        let Some(mut loaded) = loaded.filter(|loaded| loaded.identity == self.identity) else {
            anyhow::bail!("it has lost its identity");
        };
        loaded.table = self.table.lock().clone();
        let (unfinished, mut plan) = (Vec::from_iter(loaded.table.unfinished()), Plan::default());
        let drive = loaded.into_drive(self.setting.clone());
        let recovery = async {
            // The table is ahead of the journal. The record makes its snapshot count as the newer one.
            drive.journal.append(&Record::Floor(drive.table.lock().floor()));
            drive.checkpoint().await?;
            // Only now are the moves among them durable.
            for (object, step) in unfinished {
                plan.add(&mut drive.table.lock(), object, step);
            }
            drive.restore(JOURNAL, plan).await
        };
        drive.prepare(recovery).await;
        Ok(drive)
    }
}
