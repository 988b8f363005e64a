//! Going through the index of work items, most urgent first, in one lane for drives and one for each remote site.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fanfs_layout::{DriveId, ObjectId};
use futures_util::FutureExt;
use futures_util::stream::{self, BoxStream, StreamExt};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use xxhash_rust::xxh3::xxh3_64;

use super::explain::placing_obstacle;
use super::job::Effect;
use super::plan::{Haste, Step};
use super::rebalance::Search;
use super::relieve::Relief;
use super::rescan::reprioritize;
use super::{Mover, REST_MAX, REST_PER_WORK};
use crate::cluster::ClusterView;
use crate::error::FsError;
use crate::fs::Tx;
use crate::limits::PAGE_ROWS;
use crate::objects::{JOBS_MAX, serving_replicas, work_items};
use crate::queue::Queue;
use crate::schema::{OBJECTS, Object, Priority, WorkItem};
use crate::txn::Txn;

const REST_MIN: Duration = Duration::from_millis(500);
/// A long pass begins again this often, so that urgent work does not wait for its end.
pub(super) const PASS_TIME_MAX: Duration = Duration::from_secs(30);
/// The most remote lanes at a time. Others wait until one has run out of work.
const LANES_MAX: usize = 16;
/// The most reasons that `status` gives for work that cannot be done.
const OBSTACLES_MAX: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Lane {
    Drives,
    /// There is one for reading each bucket or source, and one for uploads to each. Its jobs may also take later steps.
    Remote(u64),
}

impl Lane {
    pub(super) fn of(object: &Object, step: &Step, cluster: &ClusterView) -> Self {
        let named = |name: String| Self::Remote(xxh3_64(name.as_bytes()));
        match (step, &object.remote) {
            (Step::Upload(bucket), _) => named(bucket.to_string()),
            (Step::CopyTo(..), Some(remote)) if serving_replicas(object, cluster).is_empty() => {
                named(remote.site.to_string())
            }
            _ => Self::Drives,
        }
    }
}

/// The remote lanes that run or are queued.
#[derive(Default)]
pub(super) struct Lanes {
    open: Mutex<BTreeSet<Lane>>,
    queued: Queue<Lane>,
}

impl Lanes {
    pub(super) fn open(&self, lane: Lane) {
        let mut open = self.open.lock();
        if lane != Lane::Drives && open.len() < LANES_MAX && open.insert(lane) {
            self.queued.push(lane);
        }
    }
}

/// One pass of one lane through the index.
struct Pass {
    lane: Lane,
    began: Instant,
    has_progressed: AtomicBool,
    /// Why segments cannot be placed, and how many. Only the lane for drives counts them.
    obstacles: Mutex<BTreeMap<String, u64>>,
}

impl Pass {
    fn new(lane: Lane) -> Self {
        Self {
            lane,
            began: Instant::now(),
            has_progressed: AtomicBool::new(false),
            obstacles: Mutex::default(),
        }
    }

    fn is_overdue(&self) -> bool {
        self.has_progressed.load(Ordering::Relaxed) && self.began.elapsed() > PASS_TIME_MAX
    }

    fn count(&self, obstacle: String) {
        let mut known = self.obstacles.lock();
        if known.len() < OBSTACLES_MAX || known.contains_key(&obstacle) {
            *known.entry(obstacle).or_default() += 1;
        }
    }
}

/// What a pass finds for one work item.
#[derive(Default)]
struct Finding {
    /// The lane of its next step, if it has one.
    lane: Option<Lane>,
    obstacle: Option<String>,
}

/// Gives the work items that follow `after`, and has their objects fetched together.
pub(super) fn work_page(txn: &mut Txn, after: Option<WorkItem>) -> Result<Vec<WorkItem>, FsError> {
    let items = work_items(txn, after, PAGE_ROWS)?;
    txn.preload(items.iter().map(|item| OBJECTS.at(item.object)))?;
    Ok(items)
}

impl Mover {
    /// Runs for as long as the server does. A step that fails has logged why.
    pub(super) async fn make_passes(&self) {
        let (mut rest, mut relief, mut search) = (REST_MIN, Relief::default(), Search::default());
        loop {
            let began = Instant::now();
            self.fs.cluster().view().space().forget_demands();
            let rescanned = self.rescan().await.map_or(Effect::Failed, |()| Effect::Idle);
            let pass = Pass::new(Lane::Drives);
            let mut outcome = rescanned.max(self.make_pass(&pass).await);
            if outcome != Effect::Progress {
                outcome = outcome.max(self.rebalance(&mut relief).await.unwrap_or(Effect::Failed));
            }
            if outcome != Effect::Progress {
                outcome = outcome.max(self.rebalance(&mut search).await.unwrap_or(Effect::Failed));
            }
            *self.obstacles.lock() = pass.obstacles.into_inner();
            let fruitless_passes = if outcome == Effect::Progress { 0 } else { self.fruitless_passes() + 1 };
            self.fruitless_passes.store(fruitless_passes, Ordering::Release);
            self.fs.db().note_progress();
            rest = match outcome {
                Effect::Progress => Duration::ZERO,
                Effect::Failed => (rest * 2).max(REST_MIN),
                Effect::Idle => (began.elapsed() * REST_PER_WORK).max(REST_MIN),
            }
            .min(REST_MAX);
            let _ = timeout(rest, self.claims().mover_woken()).await;
        }
    }

    /// Runs the remote lanes for which the passes of the lane for drives find work.
    pub(super) async fn run_remote_lanes(&self) {
        let run = |lane| async move {
            while self.make_pass(&Pass::new(lane)).await == Effect::Progress {
                self.fs.db().note_progress();
            }
            sleep(REST_MIN).await;
            self.lanes.open.lock().remove(&lane);
        };
        self.lanes.queued.stream().for_each_concurrent(None, run).boxed().await;
    }

    async fn make_pass(&self, pass: &Pass) -> Effect {
        let pages = stream::unfold(None, |after| self.next_workable(pass, after));
        let jobs = pages.flat_map(stream::iter).map(|id| (id, None)).boxed();
        self.tend_all(pass.lane, jobs, &pass.has_progressed).await
    }

    /// Gives the next objects that the pass can work on now and where their page ends, or `None` if the pass is over.
    async fn next_workable(
        &self,
        pass: &Pass,
        after: Option<WorkItem>,
    ) -> Option<(Vec<ObjectId>, Option<WorkItem>)> {
        if pass.is_overdue() || self.fs.cluster().has_rescans() {
            return None;
        }
        let items = self.fs.commit(|tx| work_page(tx, after)).await.ok()?;
        let (last, mut workable) = (*items.last()?, Vec::new());
        for WorkItem { object, .. } in items {
            // A record that cannot be read has been logged, and holds up no other.
            let finding = self.fs.attempt(|tx| self.look_at(tx, object, pass.lane)).await.unwrap_or_default();
            match finding.lane {
                Some(needed) if needed == pass.lane => workable.push(object),
                Some(other) => self.lanes.open(other),
                None => {}
            }
            if let Some(obstacle) = finding.obstacle {
                pass.count(obstacle);
            }
        }
        Some((workable, Some(last)))
    }

    fn look_at(&self, tx: &mut Tx, id: ObjectId, lane: Lane) -> Result<Finding, FsError> {
        let Some(object) = reprioritize(tx, id)?.filter(|_| !self.claims().is_busy(id)) else {
            return Ok(Finding::default());
        };
        let step = self.plan(tx, &object, Haste::Paced, None)?;
        let is_counted = lane == Lane::Drives && object.priority != Some(Priority::Lost);
        Ok(Finding {
            lane: step.map(|step| Lane::of(&object, &step, &tx.cluster())),
            obstacle: if is_counted { placing_obstacle(tx, &object) } else { None },
        })
    }

    /// Runs `jobs`, each of which is an object, and perhaps a drive that is to get a copy of it.
    pub(super) async fn tend_all(
        &self,
        lane: Lane,
        jobs: BoxStream<'_, (ObjectId, Option<DriveId>)>,
        has_progressed: &AtomicBool,
    ) -> Effect {
        let mut effects =
            jobs.map(|(id, extra)| self.tend(id, lane, extra)).buffer_unordered(JOBS_MAX).boxed();
        let mut best = Effect::Idle;
        while let Some(effect) = effects.next().await {
            best = best.max(effect);
            has_progressed.store(best == Effect::Progress, Ordering::Relaxed);
        }
        best
    }
}
