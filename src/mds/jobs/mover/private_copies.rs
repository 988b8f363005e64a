//! Filling the private copies that writers have set going, and moving their segments over to them.

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt};

use super::Mover;
use crate::error::FsError;
use crate::objects::PrivateCopy;
use crate::schema::ReplicaState;

impl Mover {
    /// Runs for as long as the server does.
    pub(super) async fn make_private_copies(&self) {
        let jobs = self.fs.objects().private_copies().jobs();
        jobs.for_each_concurrent(None, |job| self.make_private_copy(job)).boxed().await;
    }

    async fn make_private_copy(&self, job: PrivateCopy) {
        let outcome = self.fill_and_adopt(&job).await;
        if outcome.is_err() {
            // If this fails it has logged why, and a later pass deletes the copy.
            let _ = self.fs.attempt(|tx| tx.objects().discard(job.copy.id)).await;
        }
        self.fs.objects().private_copies().finish(&job, outcome, self.now());
        // Only the claim has kept the passes from deleting an object without references.
        self.release(job.copy.id);
    }

    async fn fill_and_adopt(&self, job: &PrivateCopy) -> Result<(), FsError> {
        let drives = job.copy.drives(ReplicaState::Arriving).into_iter();
        for filled in join_all(drives.map(|drive| self.fill(&job.copy, drive, &job.original))).await {
            filled?;
        }
        self.fs.attempt(|tx| tx.objects().adopt_private_copy(job)).await
    }
}
