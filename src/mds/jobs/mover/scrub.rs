//! Reading copies back from their drives, to find damage before a reader or a rebuild does.

use std::time::Duration;

use fanfs_control::RemoteTask;
use fanfs_layout::ObjectId;
use futures_util::future::join_all;
use futures_util::stream::{self, StreamExt};
use tokio::time::sleep;

use super::Mover;
use super::pace::OVERHEAD_BYTES;
use super::rebalance::drive_usages;
use super::remotes::Runner;
use crate::error::FsError;
use crate::fs::Tx;
use crate::io::Verification;
use crate::objects::objects_after;
use crate::schema::{AdminState, BUCKET_USAGE, OBJECTS, Object, Priority, ReplicaState, SCRUB, Site};
use crate::txn::Pager;

const OBJECTS_AT_ONCE: usize = 16;
const CREDIT_INTERVAL: Duration = Duration::from_secs(1);

/// One page of a scrub.
pub struct Scrubbed {
    pub last: ObjectId,
    pub bytes: u64,
    pub verifications: Vec<Result<Verification, FsError>>,
}

fn cost(object: &Object) -> u64 {
    let has_key = object.remote.as_ref().is_some_and(|remote| matches!(remote.site, Site::Bucket { .. }));
    (object.allocated_bytes + OVERHEAD_BYTES) * object.replicas.len() as u64
        + OVERHEAD_BYTES * u64::from(has_key)
}

/// Gives what one pass over everything costs.
pub fn scrub_bytes(tx: &mut Tx) -> Result<u64, FsError> {
    let drives = tx.cluster().drives_with(|state| state != AdminState::Removed);
    let on_drives: u64 =
        drive_usages(tx, drives)?.iter().map(|(_, usage)| usage.bytes + usage.objects * OVERHEAD_BYTES).sum();
    let keys: u64 = tx.scan_all(&BUCKET_USAGE.all())?.iter().map(|usage| usage.objects).sum();
    Ok(on_drives + keys * OVERHEAD_BYTES)
}

fn next_page_bytes(tx: &mut Tx) -> Result<u64, FsError> {
    let after = tx.get(&SCRUB.at(()))?.unwrap_or_default();
    Ok(objects_after(tx, after, OBJECTS_AT_ONCE)?.iter().map(cost).sum())
}

impl Mover {
    /// Begins a pass over the objects that follow `after`.
    pub fn scrub_pass(&self, after: ObjectId) -> Pager<Object> {
        Pager::by_object(self.fs.db(), OBJECTS.all().after(&OBJECTS.at(after)))
            .with_page_rows(OBJECTS_AT_ONCE)
    }

    /// Scrubs the next page of a pass, or gives `None` at its end.
    pub async fn scrub_page(&self, pass: &mut Pager<Object>) -> Result<Option<Scrubbed>, FsError> {
        let objects = self.fs.next_records(pass).await?.unwrap_or_default();
        let Some(last) = objects.last().map(|object| object.id) else { return Ok(None) };
        let (mut copies, mut bytes) = (Vec::new(), 0);
        for object in &objects {
            bytes += cost(object);
            let is_lost = object.priority == Some(Priority::Lost);
            let due = object.drives_where(|it| {
                it.state == ReplicaState::Current || is_lost && it.state == ReplicaState::Damaged
            });
            copies.extend(due.into_iter().map(|drive| (object.id, drive)));
        }
        let checks = stream::iter(copies).map(|(id, drive)| self.verify(id, drive, id));
        let mut verifications: Vec<_> = checks.buffer_unordered(OBJECTS_AT_ONCE).collect().await;
        let remote = objects.iter().filter(|object| object.remote.is_some());
        verifications.extend(join_all(remote.map(|object| self.check_remote(object))).await);
        Ok(Some(Scrubbed { last, bytes, verifications }))
    }

    /// Checks every remote copy. A restored store does not know which have gone since its backup.
    pub async fn check_remotes(&self) -> Result<(), FsError> {
        let mut pager = Pager::by_object(self.fs.db(), OBJECTS.all());
        while let Some(objects) = self.fs.next_records(&mut pager).await? {
            let remote = objects.iter().filter(|object| object.sound_site().is_some());
            for verification in join_all(remote.map(|object| self.check_remote(object))).await {
                verification?;
            }
        }
        Ok(())
    }

    /// Checks one remote copy. A bucket charges for reading and keeps checksums of its own, so only a copy that was found
    /// bad is read.
    pub async fn check_remote(&self, object: &Object) -> Result<Verification, FsError> {
        let task = if object.sound_site().is_some() { RemoteTask::Check } else { RemoteTask::Verify };
        match self.consult_remote(object, Runner::Any(object.id), task).await {
            Ok(()) if object.sound_site().is_some() => Ok(Verification::Good),
            Ok(()) => {
                self.fs.commit(|tx| tx.objects().note_remote_sound(object)).await.map(|()| Verification::Good)
            }
            Err(FsError::Io) => Ok(Verification::Bad),
            Err(FsError::Stale) => Ok(Verification::Moot),
            Err(error) => Err(error),
        }
    }

    /// Spreads each pass evenly over `scrub_every`, for as long as the server runs.
    pub(super) async fn scrub_in_background(&self) {
        let Some(period) = self.scrub_every else { return };
        let (mut credit_bytes, mut pass) = (0.0, None);
        loop {
            sleep(CREDIT_INTERVAL).await;
            let total = self.fs.attempt(scrub_bytes).await.unwrap_or(0) as f64;
            credit_bytes = (credit_bytes + total * CREDIT_INTERVAL.div_duration_f64(period)).min(total);
            // Paying afterwards would scrub a page at every start.
            while total > 0.0
                && credit_bytes >= self.fs.attempt(next_page_bytes).await.unwrap_or(u64::MAX) as f64
            {
                let Ok(bytes) = self.scrub_on(&mut pass).await else { break };
                credit_bytes -= bytes.max(OVERHEAD_BYTES) as f64;
            }
        }
    }

    /// Scrubs one page from where the last ended, and gives its cost. Without a `pass`, it goes on from the stored place.
    async fn scrub_on(&self, pass: &mut Option<Pager<Object>>) -> Result<u64, FsError> {
        let after = self.fs.attempt(|tx| tx.get(&SCRUB.at(()))).await?;
        let mut pager = pass.take().unwrap_or_else(|| self.scrub_pass(after.unwrap_or_default()));
        let page = self.scrub_page(&mut pager).await?;
        *pass = page.is_some().then_some(pager);
        let (last, bytes) = page.map_or((ObjectId::default(), 0), |page| (page.last, page.bytes));
        self.fs
            .commit(|tx| {
                tx.put(&SCRUB.at(()), &last);
                Ok(bytes)
            })
            .await
    }
}
