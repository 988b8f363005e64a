//! Carries one drive's intents to it, in order, for as long as its link lasts.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use fanfs_control::{Apply, DriveReply, Link};
use fanfs_layout::DriveId;
use tracing::warn;

use crate::MetadataServer;
use crate::error::FsError;

const RETRY_PAUSE_MIN: Duration = Duration::from_millis(200);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(60);

impl MetadataServer {
    pub(super) async fn carry_intents(self: Arc<Self>, drive: DriveId, link: Link) {
        let Ok(queued) = self.core.lock().cluster.drive(drive).map(|drive| drive.intents_queued.clone())
        else {
            return;
        };
        let carry = async {
            let mut pause = RETRY_PAUSE_MIN;
            loop {
                match self.carry_batch(drive, &link).await {
                    Ok(0) => queued.notified().await,
                    Ok(_) => pause = RETRY_PAUSE_MIN,
                    Err(cause) => {
                        warn!(drive = drive.0, peer = %link.connection().peer(), "cannot change objects: {cause:#}");
                        tokio::time::sleep(pause).await;
                        pause = RETRY_PAUSE_MAX.min(pause * 2);
                    }
                }
            }
        };
        tokio::select! {
            biased;
            () = link.connection().closed() => {}
            () = carry => {}
        }
    }

    async fn carry_batch(&self, drive: DriveId, link: &Link) -> anyhow::Result<usize> {
        // Durably: a drive must not destroy data for an operation that a crash could still undo.
        let batch = self.durably(|core| core.cluster.pending(&mut core.tables, drive)).await?;
        if batch.is_empty() {
            return Ok(0);
        }
        let intents = batch.iter().cloned().collect();
        let states = match link.call(&Apply { drive, intents }).await.context("no answer")? {
            DriveReply::Objects(states) if states.len() == batch.len() => states,
            DriveReply::Objects(_) => bail!("the answer has the wrong length"),
            DriveReply::Failed { reason } => bail!("{reason:?}"),
        };
        let (outcome, _) = self.transact(|core| {
            for (intent, state) in batch.iter().zip(states.iter()) {
                core.note_applied(drive, intent, *state)?;
                core.cluster.acknowledge(&mut core.tables, drive, intent.epoch);
                core.tables.keep();
            }
            core.note_progress();
            Ok::<_, FsError>(batch.len())
        });
        Ok(outcome?)
    }
}
