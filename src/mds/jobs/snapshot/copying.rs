//! Making one copy at a time, at a pace that leaves room for clients.

use std::time::Duration;

use fanfs_control::Meter;
use fanfs_layout::{FileId, ObjectId};
use fanfs_store::Sequence;
use tokio::sync::MutexGuard;
use tokio::time::{Instant, sleep};

use super::SnapshotJob;
use super::copier::{Copier, SharedData};
use crate::cluster::Liveness;
use crate::error::FsError;
use crate::fs::Tx;
use crate::schema::ReplicaState;

/// A turn copies as many rows as this many full transactions do, and then waits for the commit of the turn before.
const TRANSACTIONS_PER_TURN: usize = 4;
/// The copy rests for the calls that clients have made during a turn, and so leaves them up to two thirds of the time.
const REST_PER_CALL: Duration = Duration::from_micros(100);

const REST_PER_WORK: u32 = 2;

const REPAIR_TIMEOUT: Duration = Duration::from_secs(60);

const REPAIR_PAUSE: Duration = Duration::from_millis(50);

/// The one copy that is being made. It clears up, also if the command goes away.
pub(super) struct Copying<'a> {
    job: &'a SnapshotJob,
    _trash: MutexGuard<'a, ()>,
}

impl Drop for Copying<'_> {
    fn drop(&mut self) {
        self.job.fs.snapshots().end(self.job.fs.db());
        self.job.trash.wake();
    }
}

/// Says whether a replica within reach differs from the others, and would change the object if it had to stand in.
fn has_serving_divergent_replica(tx: &mut Tx, id: ObjectId) -> Result<bool, FsError> {
    let Some(object) = tx.find_object(id)? else { return Ok(false) };
    let cluster = tx.cluster();
    Ok(object
        .drives(ReplicaState::Divergent)
        .into_iter()
        .any(|drive| cluster.liveness(drive) == Liveness::Serving))
}

impl<'a> Copying<'a> {
    pub async fn begin(job: &'a SnapshotJob, meter: &Meter) -> Self {
        meter.set("waiting for another snapshot or clone", 0, 0);
        Self { job, _trash: job.trash.hold().await }
    }

    /// Ends the pause, and gives the top of a whole copy, which is still in the trash. Also gives the imported sources
    /// on which it depends.
    pub async fn copy(
        &self,
        top: FileId,
        is_read_only: bool,
        meter: &Meter,
    ) -> anyhow::Result<(FileId, Vec<String>)> {
        let (fs, metrics) = (&*self.job.fs, &self.job.metrics);
        let (mut copier, copy) = Copier::begin(fs, top, is_read_only).await?;
        // Only the meter needs this, and the tree may have been removed by now.
        let total = fs.attempt(|tx| fs.quotas().unsettled().totals(tx, top)).await.unwrap_or_default().files;
        let (mut previous, mut calls) = (Sequence::default(), metrics.calls.compound_count());
        loop {
            let (began, mut sequence, mut rows) = (Instant::now(), Sequence::default(), 0);
            while !copier.is_done() && rows < TRANSACTIONS_PER_TURN * fs.limits().copied_rows {
                rows += copier.step(&mut sequence).await?;
            }
            if copier.is_done() {
                break;
            }
            let rest_max = began.elapsed() * REST_PER_WORK;
            meter.set("copying metadata", copier.entries_done().min(total), total);
            // One commit overlaps the next turn. With more, other clients' commits would queue behind them.
            fs.db().commits().durable(std::mem::replace(&mut previous, sequence)).await;
            tokio::task::yield_now().await;
            let earlier = std::mem::replace(&mut calls, metrics.calls.compound_count());
            let rest = REST_PER_CALL.saturating_mul((calls - earlier) as u32).min(rest_max);
            if rest >= Duration::from_millis(1) {
                sleep(rest).await;
            }
        }
        let SharedData { divergent, sources } = copier.into_shared_data();
        meter.set("making copies equal", 0, 0);
        self.await_repairs(&divergent).await?;
        Ok((copy, Vec::from_iter(sources)))
    }

    /// Waits for the repair of divergent replicas, since one that stood in later would change the snapshot's bytes. One
    /// that cannot be repaired is still better than no second replica, so the wait has an end.
    async fn await_repairs(&self, objects: &[ObjectId]) -> Result<(), FsError> {
        let (fs, deadline) = (&self.job.fs, Instant::now() + REPAIR_TIMEOUT);
        for &object in objects {
            while fs.commit(|tx| has_serving_divergent_replica(tx, object)).await?
                && Instant::now() < deadline
            {
                fs.objects().claims().wake_mover();
                sleep(REPAIR_PAUSE).await;
            }
        }
        Ok(())
    }
}
