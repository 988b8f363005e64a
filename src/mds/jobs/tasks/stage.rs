//! `stage` and `unstage`: cached copies ahead of a job.
//!
//! The tree is walked three times: to see whether it fits, to leave the requests for the mover, and to see them met.
//! Whatever comes in later may evict what came first, so the last walk is repeated until it has not had to wait,
//! and the nodes whose copies it has counted are still alive.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::{bail, ensure};
use fanfs_control::reports::{TaskReport, counted};
use fanfs_control::{Meter, StageTarget};
use fanfs_layout::{DriveId, FileId, Timestamp};
use fanfs_rt::clock;
use indicatif::HumanBytes;

use super::settle::seal_unless_written;
use super::visit::{Visit, tree_named};
use super::{Tasks, success};
use crate::error::FsError;
use crate::fs::Tx;
use crate::jobs::mover::obstacle_to;
use crate::objects::{Coverage, Segment, meets_request, segments, serving_replicas, stage, zone_of};
use crate::schema::{CacheRequest, CacheTarget, Cause, Inode, Object, Replica};

const PERIOD_MAX: Duration = Duration::from_hours(3650 * 24);
/// How long a copy may stay blocked before the command fails. That outlasts a node's restart.
const OBSTACLE_TIMEOUT: Duration = Duration::from_secs(15);

/// How the files stand that have been looked at.
#[derive(Default)]
struct Staged {
    bytes: u64,
    /// The drives whose copies were within reach.
    drives: BTreeSet<DriveId>,
    being_written: u64,
    /// The copies whose request has gone: by eviction or expiry, or since the file is new.
    unrequested: u64,
}

/// Whether a file has the copies that have been requested.
enum Wanting {
    Nothing,
    Copy { obstacle: Option<String> },
}

impl Staged {
    fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.drives.extend(other.drives);
        self.being_written += other.being_written;
        self.unrequested += other.unrequested;
    }
}

/// Gives the bytes of the file's objects, and for each request how many of them a durable copy does not cover. A
/// drive's room includes its cached copies, so only durable ones lessen the need.
fn measure(tx: &mut Tx, inode: &Inode, requests: &[CacheRequest]) -> Result<(u64, Vec<u64>), FsError> {
    let (cluster, mut bytes, mut needs) = (tx.cluster(), 0, vec![0; requests.len()]);
    for Segment { object, .. } in segments(tx, inode)? {
        let durable = Coverage::of_drives(object.durable_drives(), &cluster);
        bytes += object.allocated_bytes;
        for (request, need) in requests.iter().zip(&mut needs) {
            if !durable.meets(request) {
                *need += object.allocated_bytes;
            }
        }
    }
    Ok((bytes, needs))
}

fn wake_mover_on_commit(tx: &mut Tx) {
    let claims = tx.fs().objects().claims();
    tx.on_commit(|| claims.wake_mover());
}

/// Leaves the requests with the file's objects, and says whether all could take them.
fn request_copies(tx: &mut Tx, inode: &Inode, requests: &[CacheRequest]) -> Result<bool, FsError> {
    let (cluster, mut has_room) = (tx.cluster(), true);
    for Segment { object, .. } in segments(tx, inode)? {
        has_room &= tx.objects().update(object.id, |it| stage(it.object, requests, &cluster))?;
    }
    wake_mover_on_commit(tx);
    // Sealing begins now, so that the round trips of many files overlap.
    seal_unless_written(tx, inode.id).map(drop).or_else(FsError::unless_wait)?;
    Ok(has_room)
}

fn withdraw_requests(tx: &mut Tx, inode: &Inode) -> Result<(), FsError> {
    for Segment { object, .. } in segments(tx, inode)? {
        tx.objects().update(object.id, |it| {
            it.object.cache_requests.0.retain(|request| request.expiry().is_none())
        })?;
    }
    wake_mover_on_commit(tx);
    Ok(())
}

/// Gives why a request is not met by a copy within reach. The mover would wait for a node that is away, so a
/// cached copy there is given up if another node of its tier can have one instead.
fn unblock(tx: &mut Tx, object: &Object, request: &CacheRequest) -> Result<Option<String>, FsError> {
    let (cluster, obstacle) = (tx.cluster(), obstacle_to(tx, object, request));
    let is_away =
        |it: &&Replica| meets_request(it, request, &cluster) && cluster.liveness(it.drive).is_gone();
    let Some(away) = object.replicas.iter().find(is_away) else { return Ok(obstacle) };
    if away.is_durable() || obstacle.is_some() {
        return Ok(Some(format!("a copy is on {}, which is away", cluster.describe(away.drive))));
    }
    tx.objects().update(object.id, |it| it.drop_replicas(&[away.drive]))?;
    wake_mover_on_commit(tx);
    Ok(None)
}

/// Counts the file's copies, up to the first that has yet to be made.
fn count_staged(tx: &mut Tx, file: FileId, requests: &[CacheRequest]) -> Result<(Staged, Wanting), FsError> {
    let is_closed = seal_unless_written(tx, file)?;
    let (inode, cluster, mut staged) = (tx.inode(file)?, tx.cluster(), Staged::default());
    for Segment { object, .. } in segments(tx, &inode)? {
        if !object.is_sealed() {
            staged.being_written = 1;
        }
        let serving = serving_replicas(&object, &cluster);
        staged.drives.extend(&serving);
        let coverage = Coverage::of_drives(serving, &cluster);
        for request in requests.iter().filter(|_| is_closed || object.is_sealed()) {
            if object.is_sealed() && coverage.meets(request) {
                staged.bytes += object.allocated_bytes;
            } else if object.is_staged_in(&request.target) {
                return Ok((staged, Wanting::Copy { obstacle: unblock(tx, &object, request)? }));
            } else {
                staged.unrequested += 1;
            }
        }
    }
    Ok((staged, Wanting::Nothing))
}

impl Tasks {
    /// Waits for the copies of each file in turn, unless they stay blocked, and says whether it has had to. `show`
    /// gets the bytes that are there so far.
    async fn await_staging(
        &self,
        top: &Inode,
        requests: &[CacheRequest],
        show: impl Fn(u64),
    ) -> anyhow::Result<(Staged, bool)> {
        let (mut visit, mut all, mut has_waited) = (Visit::of_tree(&self.fs, top), Staged::default(), false);
        while let Some(file) = visit.next().await? {
            let (mut budget, mut blocked_since) = (self.fs.db().retry_budget(), None);
            while let Some((staged, wanting)) =
                visit.run(file, |tx, _| count_staged(tx, file, requests)).await?
            {
                show(all.bytes + staged.bytes);
                let Wanting::Copy { obstacle } = wanting else {
                    all.add(staged);
                    break;
                };
                let now = self.fs.db().now();
                blocked_since = obstacle.as_ref().map(|_| blocked_since.unwrap_or(now));
                if let Some((obstacle, since)) = obstacle.zip(blocked_since)
                    && now > since + OBSTACLE_TIMEOUT
                {
                    bail!("{obstacle}. Staging goes on by itself when it can");
                }
                has_waited = true;
                budget.wait().await;
            }
        }
        Ok((all, has_waited))
    }

    /// Fails unless the copies that are asked for would fit, and gives the bytes of them all.
    async fn check_fit(&self, top: &Inode, requests: &[CacheRequest]) -> anyhow::Result<u64> {
        let (mut visit, mut total, mut needs) = (Visit::of_tree(&self.fs, top), 0, vec![0; requests.len()]);
        while let Some(file) = visit.next().await? {
            let (bytes, file_needs) =
                visit.run(file, |tx, inode| measure(tx, inode, requests)).await?.unwrap_or_default();
            total += bytes * requests.len() as u64;
            for (need, file_need) in needs.iter_mut().zip(file_needs) {
                *need += file_need;
            }
        }
        self.living_drives().await;
        let cluster = self.fs.cluster().view();
        for (request, need) in requests.iter().zip(needs) {
            let zone = zone_of(&request.target);
            let room = cluster.space().room_bytes(zone);
            ensure!(
                cluster.has_drives_in(zone),
                "there is no {zone}; `fanfs status` lists the nodes and their tiers"
            );
            ensure!(
                need <= room,
                "it needs {} on {zone}, whose drives that serve have room for {}",
                HumanBytes(need),
                HumanBytes(room)
            );
        }
        Ok(total)
    }

    pub(super) async fn stage(
        &self,
        path: &[u8],
        target: StageTarget,
        period: Duration,
        meter: &Meter,
    ) -> anyhow::Result<TaskReport> {
        ensure!(period <= PERIOD_MAX, "data can be staged for ten years at most");
        let top = tree_named(&self.fs, path).await?;
        let cause = Cause::Staged { until: Timestamp::from(clock::paced_now::<SystemTime>() + period) };
        let targets = match target {
            StageTarget::Tier(tier) => vec![CacheTarget::Tier(tier)],
            StageTarget::Nodes(nodes) => nodes.0.into_iter().map(CacheTarget::Node).collect(),
        };
        let requests = Vec::from_iter(targets.into_iter().map(|target| CacheRequest { target, cause }));
        meter.set("measuring", 0, 0);
        let total = self.check_fit(&top, &requests).await?;
        meter.set("staging", 0, total);
        let (mut visit, mut has_room) = (Visit::of_tree(&self.fs, &top), true);
        while let Some(file) = visit.next().await? {
            has_room &=
                visit.run(file, |tx, inode| request_copies(tx, inode, &requests)).await?.unwrap_or(true);
        }
        ensure!(has_room, "a file is staged in too many places; `fanfs unstage` it first");
        loop {
            let show = |bytes: u64| meter.set("staging", bytes.min(total), total);
            let (Staged { bytes, drives, being_written, unrequested }, has_waited) =
                self.await_staging(&top, &requests, show).await?;
            ensure!(
                unrequested == 0,
                "{} evicted, expired or added meanwhile, and {} not staged",
                counted(unrequested, "segment was", "segments were"),
                if unrequested == 1 { "is" } else { "are" }
            );
            ensure!(
                being_written != 1,
                "1 file is open for writing. What it holds now is staged once it is closed"
            );
            ensure!(
                being_written == 0,
                "{being_written} files are open for writing. What they hold now is staged once they are closed"
            );
            if !has_waited && self.living_among(&drives).await == drives {
                return Ok(success(format!(
                    "{} are staged for {}.",
                    HumanBytes(bytes),
                    humantime::format_duration(period)
                )));
            }
        }
    }

    pub(super) async fn unstage(&self, path: &[u8], meter: &Meter) -> anyhow::Result<TaskReport> {
        meter.set("unstaging", 0, 0);
        let top = tree_named(&self.fs, path).await?;
        let mut visit = Visit::of_tree(&self.fs, &top);
        while let Some(file) = visit.next().await? {
            visit.run(file, withdraw_requests).await?;
        }
        Ok(success("Its staged copies are being dropped.".into()))
    }
}
