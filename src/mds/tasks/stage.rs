//! `stage` and `unstage`: cached copies ahead of a job.
//!
//! The tree is walked three times: to see whether it fits, to leave the wishes for the mover, and to see them met.
//! Whatever comes in later may evict what came first, so the last walk is repeated until it has not had to wait,
//! and the nodes whose copies it has counted are still alive.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use anyhow::{bail, ensure};
use fanfs_control::StageTarget;
use fanfs_control::reports::TaskReport;
use fanfs_layout::{DriveId, Timestamp};
use fanfs_rt::clock;
use indicatif::HumanBytes;
use tokio::time::Instant;

use super::Meter;
use crate::MetadataServer;
use crate::core::Core;
use crate::data::{Cause, Coverage, Object, Place, Replica, Segment, Wish};
use crate::error::FsError;
use crate::namespace::Inode;

const PERIOD_MAX: Duration = Duration::from_hours(3650 * 24);
/// Outlasts a node's restart.
const OBSTACLE_PATIENCE: Duration = Duration::from_secs(15);

/// How the files stand that have been looked at.
#[derive(Default)]
struct Survey {
    staged_bytes: u64,
    /// The drives whose copies were within reach.
    drives: BTreeSet<DriveId>,
    has_waited: bool,
    being_written: u64,
    /// The wish has gone: by eviction or expiry, or since the file is new.
    unwished: u64,
    obstacle: Option<(String, Instant)>,
}

impl Core {
    fn change_objects(
        &mut self,
        inode: &Inode,
        mut change: impl FnMut(&Self, &mut Object),
    ) -> Result<(), FsError> {
        for Segment { mut object, .. } in self.tables.segments(inode)? {
            change(self, &mut object);
            self.put_object(&mut object)?;
            self.tables.keep();
        }
        self.mover.wake();
        Ok(())
    }

    /// Why a wish is not met by a copy within reach. The mover would wait for a node that is away, so a cached copy
    /// there is given up if another node of its tier can have one instead.
    fn unblock(&mut self, mut object: Object, wish: &Wish) -> Result<Option<String>, FsError> {
        let is_away = |it: &Replica| {
            wish.is_met_by(it, &self.cluster) && self.cluster.reach(it.drive, self.now).is_gone()
        };
        let Some(away) = object.replicas.iter().copied().find(is_away) else {
            return Ok(self.obstacle_to(&object, wish));
        };
        if away.is_durable() || self.obstacle_to(&object, wish).is_some() {
            return Ok(Some(format!("a copy is on {}, which is away", self.cluster.describe(away.drive))));
        }
        self.drop_copies(&mut object, &[away.drive]);
        self.mover.wake();
        self.put_object(&mut object).map(|_| None)
    }

    /// Waits for the file's copies, unless they stay blocked. `show` gets the bytes that are there so far.
    fn await_staging(
        &mut self,
        inode: &Inode,
        wishes: &[Wish],
        survey: &mut Survey,
        show: impl Fn(u64),
    ) -> Result<(), FsError> {
        let is_closed = self.seal_unless_written(inode.id)?;
        let (mut staged_bytes, mut unwished, mut is_open) = (survey.staged_bytes, 0, false);
        for Segment { object, .. } in self.tables.segments(inode)? {
            is_open |= !object.is_sealed();
            let serving = self.serving_copies(&object);
            survey.drives.extend(&serving);
            let coverage = Coverage::of_drives(serving, &self.cluster);
            for wish in wishes.iter().filter(|_| is_closed || object.is_sealed()) {
                if object.is_sealed() && coverage.meets(wish) {
                    staged_bytes += object.allocated_bytes;
                } else if object.is_staged_in(&wish.place) {
                    let since = survey.obstacle.take().map_or(self.now, |(_, since)| since);
                    survey.obstacle = self.unblock(object, wish)?.map(|obstacle| (obstacle, since));
                    survey.has_waited = true;
                    show(staged_bytes);
                    let is_blocked = survey.obstacle.is_some() && self.now > since + OBSTACLE_PATIENCE;
                    return Err(if is_blocked { FsError::NoSpace } else { FsError::Wait });
                } else {
                    unwished += 1;
                }
            }
        }
        (survey.staged_bytes, survey.unwished, survey.obstacle) =
            (staged_bytes, survey.unwished + unwished, None);
        survey.being_written += u64::from(is_open);
        show(staged_bytes);
        Ok(())
    }
}

impl MetadataServer {
    /// Gives the bytes of all the copies that are asked for.
    async fn check_fit(&self, top: &Inode, wishes: &[Wish]) -> anyhow::Result<u64> {
        let (mut total, mut needs) = (0, vec![0; wishes.len()]);
        let count = |core: &mut Core, inode: &Inode| {
            for Segment { object, .. } in core.tables.segments(inode)? {
                // A drive's room includes its cached copies, so only durable ones lessen the need.
                let durable = Coverage::of_drives(object.durable_drives(), &core.cluster);
                for (wish, need) in wishes.iter().zip(&mut needs) {
                    total += object.allocated_bytes;
                    *need += if durable.meets(wish) { 0 } else { object.allocated_bytes };
                }
            }
            Ok(())
        };
        self.visit_tree(top, count).await?;
        self.living_drives().await?;
        let core = self.lock();
        for (wish, need) in wishes.iter().zip(needs) {
            let zone = wish.place.zone();
            let room = core.cluster.room_bytes(zone, core.now);
            ensure!(
                core.cluster.has_drives_in(zone),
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
        let top = self.tree_named(path).await?;
        let until = Timestamp::from(clock::paced_now::<SystemTime>() + period);
        let places = match target {
            StageTarget::Tier(tier) => vec![Place::Tier(tier)],
            StageTarget::Nodes(nodes) => nodes.0.into_iter().map(Place::Node).collect(),
        };
        let wishes =
            &Vec::from_iter(places.into_iter().map(|place| Wish { place, cause: Cause::Staged { until } }));
        meter.set("measuring", 0, 0);
        let total = self.check_fit(&top, wishes).await?;
        meter.set("staging", 0, total);
        let mut has_room = true;
        let ask = |core: &mut Core, inode: &Inode| {
            core.change_objects(inode, |core, object| has_room &= object.stage(wishes, &core.cluster))?;
            // So that the round trips of many files overlap.
            core.seal_unless_written(inode.id).map(drop).or_else(FsError::unless_wait)
        };
        self.visit_tree(&top, ask).await?;
        ensure!(has_room, "a file is staged in too many places; `fanfs unstage` it first");
        loop {
            let (mut survey, show) =
                (Survey::default(), |bytes: u64| meter.set("staging", bytes.min(total), total));
            let watch = |core: &mut Core, inode: &Inode| core.await_staging(inode, wishes, &mut survey, show);
            let outcome = self.visit_tree(&top, watch).await;
            if let Some((obstacle, _)) = survey.obstacle.as_ref().filter(|_| outcome.is_err()) {
                bail!("{obstacle}. Staging goes on by itself when it can");
            }
            outcome?;
            let Survey { staged_bytes, being_written, unwished, has_waited, drives, .. } = survey;
            ensure!(
                unwished == 0,
                "{unwished} segments were evicted, expired or added meanwhile, and are not staged"
            );
            ensure!(
                being_written == 0,
                "{being_written} files are open for writing. What they hold now is staged once they are closed"
            );
            if !has_waited && self.living_among(&drives).await? == drives {
                let finding = format!(
                    "{} are staged for {}.",
                    HumanBytes(staged_bytes),
                    humantime::format_duration(period)
                );
                return Ok(TaskReport { succeeded: true, findings: vec![finding] });
            }
        }
    }

    pub(super) async fn unstage(&self, path: &[u8], meter: &Meter) -> anyhow::Result<TaskReport> {
        meter.set("unstaging", 0, 0);
        let withdraw = |core: &mut Core, inode: &Inode| {
            core.change_objects(inode, |_, object| object.wishes.0.retain(|wish| wish.expiry().is_none()))
        };
        self.visit_tree(&self.tree_named(path).await?, withdraw).await?;
        Ok(TaskReport { succeeded: true, findings: vec!["Its staged copies are being dropped.".into()] })
    }
}
