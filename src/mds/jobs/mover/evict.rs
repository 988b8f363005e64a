//! Letting cached copies go: those whose staging has expired, and the least recently read on a drive that is filling.

use std::collections::BTreeMap;
use std::time::Duration;

use fanfs_control::HEARTBEAT_INTERVAL;
use fanfs_layout::{DriveId, Timestamp};
use fanfs_rt::clock;
use fanfs_store::Sequence;
use tokio::time::{Instant, sleep};

use super::Mover;
use super::plan::{is_unchecked, needs_no_cache};
use super::rebalance::drive_usages;
use crate::error::FsError;
use crate::fs::Tx;
use crate::limits::PAGE_ROWS;
use crate::objects::meets_request;
use crate::schema::{AdminState, CACHED, Cached, DriveUsage, EXPIRIES, Expiry, Fence, OBJECTS, ReplicaState};
use crate::txn::{Retry, Txn};

const TICK: Duration = Duration::from_millis(250);
/// A drive has reported the space that was freed after this long.
const REPORT_DELAY: Duration = HEARTBEAT_INTERVAL.saturating_mul(2);
/// How long a drive is left alone whose cached copies are all the last ones within reach.
const STUCK_REST: Duration = Duration::from_secs(5);

/// Why a drive's figures are not acted on yet.
#[derive(Clone, Copy)]
enum Pause {
    Deleting(Fence),
    Until(Instant),
}

/// Gives the next stagings that have ended by `now`.
fn expiries_due(txn: &mut Txn, now: Timestamp) -> Result<Vec<Expiry>, FsError> {
    if txn.scan(&EXPIRIES.all(), 1)?.first().is_none_or(|first| first.at > now) {
        return Ok(Vec::new());
    }
    let mut page = txn.scan(&EXPIRIES.all(), PAGE_ROWS)?;
    page.retain(|expiry| expiry.at <= now);
    txn.preload(page.iter().map(|expiry| OBJECTS.at(expiry.object)))?;
    Ok(page)
}

fn expire(tx: &mut Tx, due: Expiry, now: Timestamp) -> Result<(), FsError> {
    tx.delete(&due.row());
    if tx.find_object(due.object)?.is_none() {
        return Ok(());
    }
    tx.objects().update(due.object, |it| {
        it.object.cache_requests.0.retain(|request| request.expiry().is_none_or(|until| until > now));
    })
}

/// Drops a cached copy if the data can do without it, and gives how many bytes that frees.
fn evict_copy(tx: &mut Tx, Cached { drive, object: id, .. }: Cached) -> Result<u64, FsError> {
    let Some(object) = tx.find_object(id)? else { return Ok(0) };
    let Some(replica) =
        object.replica(drive).filter(|it| !it.is_durable() && it.state == ReplicaState::Current)
    else {
        return Ok(0);
    };
    let cluster = tx.cluster();
    if !needs_no_cache(&object, &cluster) || is_unchecked(tx, &object)? {
        return Ok(0);
    }
    tx.objects().update(id, |it| {
        it.object.cache_requests.0.retain(|request| !meets_request(&replica, request, &cluster));
        it.drop_replicas(&[drive]);
    })?;
    Ok(object.allocated_bytes.max(1))
}

impl Mover {
    /// Runs for as long as the server does. A step that fails has logged why.
    pub(super) async fn evict_copies(&self) {
        let mut pauses = BTreeMap::new();
        loop {
            sleep(TICK).await;
            self.end_pauses(&mut pauses);
            for (drive, bytes) in self.crowded_drives(&pauses).await.unwrap_or_default() {
                if let Ok(pause) = self.evict(drive, bytes).await {
                    pauses.insert(drive, pause);
                }
            }
            let began = Instant::now();
            while self.expire_page().await == Ok(true) && began.elapsed() < TICK {}
        }
    }

    fn end_pauses(&self, pauses: &mut BTreeMap<DriveId, Pause>) {
        let (cluster, now) = (self.fs.cluster().view(), self.now());
        for pause in pauses.values_mut() {
            if matches!(*pause, Pause::Deleting(fence) if cluster.is_in_force(fence)) {
                *pause = Pause::Until(now + REPORT_DELAY);
            }
        }
        pauses.retain(|_, pause| !matches!(*pause, Pause::Until(end) if now >= end));
    }

    /// Gives the drives that need evictions now, and how many bytes.
    async fn crowded_drives(
        &self,
        pauses: &BTreeMap<DriveId, Pause>,
    ) -> Result<Vec<(DriveId, u64)>, FsError> {
        let usages = self
            .fs
            .attempt(|tx| {
                let cluster = tx.cluster();
                let mut drives = cluster.drives_with(|state| state != AdminState::Removed);
                drives.retain(|&drive| !pauses.contains_key(&drive) && cluster.serves(drive));
                drive_usages(tx, drives)
            })
            .await?;
        let (cluster, mut crowded) = (self.fs.cluster().view(), Vec::new());
        for (drive, DriveUsage { cached_bytes, .. }) in usages {
            cluster.space().note_evictable(drive, cached_bytes);
            let shortfall = cluster.space().shortfall_bytes(drive);
            if cached_bytes > 0 && shortfall > 0 {
                crowded.push((drive, shortfall));
            }
        }
        Ok(crowded)
    }

    async fn evict(&self, drive: DriveId, wanted_bytes: u64) -> Result<Pause, FsError> {
        let (mut freed, mut rows) = (0, CACHED.under(drive));
        while freed < wanted_bytes {
            let page = self
                .fs
                .commit(|tx| {
                    let page = tx.scan(&rows, PAGE_ROWS)?;
                    tx.preload(page.iter().map(|cached| OBJECTS.at(cached.object))).map(|()| page)
                })
                .await?;
            let Some(last) = page.last() else { break };
            rows = rows.after(&last.row());
            let mut sequence = Sequence::default();
            for &cached in &page {
                if freed < wanted_bytes {
                    freed += self
                        .fs
                        .run(Retry::Never, |tx| evict_copy(tx, cached))
                        .await
                        .merge_into(&mut sequence)?;
                }
            }
            self.fs.db().commits().durable(sequence).await;
        }
        let cluster = self.fs.cluster().view();
        if freed == 0 {
            cluster.space().note_evictable(drive, 0);
            return Ok(Pause::Until(self.now() + STUCK_REST));
        }
        self.metrics.evicted_bytes.inc_by(freed);
        Ok(Pause::Deleting(cluster.barrier(self.fs.db(), drive)))
    }

    /// Ends the stagings of one page of objects, and says whether more may be due.
    async fn expire_page(&self) -> Result<bool, FsError> {
        let (now, mut sequence) = (clock::paced_now(), Sequence::default());
        let page = self.fs.commit(|tx| expiries_due(tx, now)).await?;
        if page.is_empty() {
            return Ok(false);
        }
        for due in page {
            self.fs.run(Retry::Never, |tx| expire(tx, due, now)).await.merge_into(&mut sequence)?;
        }
        self.wake();
        self.fs.db().commits().durable(sequence).await;
        Ok(true)
    }
}
