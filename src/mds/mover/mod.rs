//! The mover: compares where an object is with where policy wants it, and copies or drops.
//!
//! Every object that is not as it should be is in an index, by [`rank`], which is kept whenever its record is
//! stored. When a drive's duty changes, a [`survey`] ranks the objects that it holds afresh. All that is in the
//! store, so the work goes on after a restart. [`plan`] decides one object's next step, [`job`] takes it, and
//! [`fill`] makes a copy, from data server to data server. Steps that need a bucket or an imported source are taken in
//! passes of their own, so that those hold up nothing else.

mod archive;
mod evict;
mod explain;
mod fill;
mod goal;
mod job;
mod pace;
mod plan;
mod rank;
mod rebalance;
mod relieve;
mod remotes;
mod scrub;
mod sources;
mod survey;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fanfs_config::MdsConfig;
use fanfs_layout::{ClusterId, DriveId, ObjectId};
use fanfs_rt::rng::{HashMap, HashSet};
use futures_util::FutureExt;
use futures_util::stream::{self, BoxStream, StreamExt};
use hashlink::LruCache;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use self::pace::Pace;
pub use self::rank::{Chore, Rank};
use self::remotes::Remotes;
pub use self::scrub::Verdict;
use super::MetadataServer;
use super::core::Core;
use super::data::Object;
use super::error::FsError;

/// Objects in the background at a time. As many again may hold up writers.
const JOBS_MAX: usize = 64;
/// Bounds how long the mover holds the lock.
pub const OBJECTS_PER_TURN: usize = 256;
/// The same, for objects that are staged on many nodes.
const COPIES_PER_TURN: usize = 8 * OBJECTS_PER_TURN;
const REST_MIN: Duration = Duration::from_millis(500);
const REST_MAX: Duration = Duration::from_secs(60);
/// Work that cannot be done now takes at most one part in this many of the time.
const REST_PER_WORK: u32 = 20;
/// A long pass begins again this often, so that urgent work does not wait for its end.
const PASS_TIME_MAX: Duration = Duration::from_secs(30);
/// Longer than a client backs off after NFS4ERR_DELAY.
const WRITER_AWAITED: Duration = Duration::from_secs(20);
const AWAITED_WRITERS_MAX: usize = 65_536;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Haste {
    Paced,
    /// A writer is waiting.
    Urgent,
}

/// Remote lanes at a time. Others wait until one has run out of work.
const LANES_MAX: usize = 16;
/// The most reasons that `status` gives for work that cannot be done.
const OBSTACLES_MAX: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    Drives,
    /// One for reading each bucket or source, and one for uploads to each. Its jobs may also take later steps.
    Remote(u64),
}

/// How a job or a pass went, from the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Effect {
    Idle,
    Failed,
    Progress,
}

pub struct Mover {
    /// Nobody may begin to write to these.
    busy: HashMap<ObjectId, Haste>,
    /// The busy ones whose jobs take every step, although a writer waits.
    thorough: HashSet<ObjectId>,
    /// Until when each is left without cached copies, for a writer who has had them dropped.
    awaited_writers: LruCache<ObjectId, Instant>,
    urgent: Vec<ObjectId>,
    urgent_queued: Arc<Notify>,
    woken: Arc<Notify>,
    /// The remote lanes that run or are queued.
    lanes: BTreeSet<Lane>,
    new_lanes: Vec<Lane>,
    lane_queued: Arc<Notify>,
    pub remotes: Remotes,
    /// Why segments could not be placed in the last pass, and how many.
    pub obstacles: BTreeMap<String, u64>,
    obstacles_so_far: BTreeMap<String, u64>,
    pace: Pace,
    search: rebalance::Search,
    relief: relieve::Relief,
    /// The surveys that run or have failed, each with the last object that it has ranked.
    surveys: BTreeMap<DriveId, ObjectId>,
    /// The passes since one got anything done.
    pub fruitless_passes: u64,
}

impl Mover {
    pub fn new(config: &MdsConfig, cluster: ClusterId) -> Self {
        Self {
            busy: HashMap::default(),
            thorough: HashSet::default(),
            awaited_writers: LruCache::new(AWAITED_WRITERS_MAX),
            urgent: Vec::new(),
            urgent_queued: Arc::default(),
            woken: Arc::default(),
            lanes: BTreeSet::new(),
            new_lanes: Vec::new(),
            lane_queued: Arc::default(),
            remotes: Remotes::new(cluster, config.buckets.clone()),
            obstacles: BTreeMap::new(),
            obstacles_so_far: BTreeMap::new(),
            pace: Pace::new(config.healing.move_rate),
            search: rebalance::Search::default(),
            relief: relieve::Relief::default(),
            surveys: BTreeMap::new(),
            fruitless_passes: 0,
        }
    }

    /// Something has happened after which work that could not be done may be possible.
    pub fn wake(&self) {
        self.woken.notify_one();
    }

    fn open_lane(&mut self, lane: Lane) {
        if lane != Lane::Drives && self.lanes.len() < LANES_MAX && self.lanes.insert(lane) {
            self.new_lanes.push(lane);
            self.lane_queued.notify_one();
        }
    }

    pub fn hurry_if_busy(&mut self, object: ObjectId) -> bool {
        self.busy.get_mut(&object).map(|haste| *haste = Haste::Urgent).is_some()
    }

    /// A writer needs the object repaired, and asks again until it is.
    pub fn hurry(&mut self, object: ObjectId) {
        let urgent = self.busy.values().filter(|&&haste| haste == Haste::Urgent).count();
        if !self.hurry_if_busy(object) && urgent < 2 * JOBS_MAX {
            self.claim_urgently(object);
            self.urgent.push(object);
            self.urgent_queued.notify_one();
        }
    }

    /// A writer must ask again. If it found a new cached copy each time, it would never get to write.
    pub fn await_writer(&mut self, object: ObjectId, now: Instant) {
        self.awaited_writers.insert(object, now + WRITER_AWAITED);
    }

    pub fn note_writer_came(&mut self, object: ObjectId) {
        self.awaited_writers.remove(&object);
    }

    fn awaits_writer(&self, object: ObjectId, now: Instant) -> bool {
        self.awaited_writers.peek(&object).is_some_and(|&until| now < until)
    }

    pub fn claim_urgently(&mut self, object: ObjectId) {
        self.busy.insert(object, Haste::Urgent);
    }

    fn claim(&mut self, object: ObjectId) -> bool {
        !self.is_busy(object) && self.busy.insert(object, Haste::Paced).is_none()
    }

    pub fn release(&mut self, object: ObjectId) {
        self.busy.remove(&object);
        self.thorough.remove(&object);
    }

    pub fn is_busy(&self, object: ObjectId) -> bool {
        self.busy.contains_key(&object)
    }

    fn holds_up_writer(&self, object: ObjectId) -> bool {
        self.busy.get(&object) == Some(&Haste::Urgent)
    }

    /// Whether its job does only what a writer needs to go on.
    fn is_urgent(&self, object: ObjectId) -> bool {
        self.holds_up_writer(object) && !self.thorough.contains(&object)
    }
}

impl Core {
    /// Has an open object sealed and put where policy wants it before it takes another write, if that can be done.
    pub fn place_before_writing(&mut self, object: &Object) -> Result<(), FsError> {
        if self.mover.is_busy(object.id) || self.mover.thorough.len() >= JOBS_MAX {
            return Ok(());
        }
        self.mover.thorough.insert(object.id);
        let step = self.plan(object, None);
        if matches!(step, Ok(Some(_))) {
            self.mover.claim(object.id);
            self.mover.urgent.push(object.id);
            self.mover.urgent_queued.notify_one();
        } else {
            self.mover.thorough.remove(&object.id);
        }
        step.map(drop)
    }

    /// The next chores that can be worked on now, and where the page ends.
    fn workable_chores(
        &mut self,
        lane: Lane,
        after: Option<Chore>,
    ) -> Result<Option<(Vec<ObjectId>, Chore)>, FsError> {
        let (chores, mut workable) = (self.tables.chores(after, OBJECTS_PER_TURN)?, Vec::new());
        let mut copies = 0;
        for chore in &chores {
            let Some(mut object) = self.tables.object(chore.object)? else { continue };
            self.put_object(&mut object)?;
            self.tables.keep();
            let step = if self.mover.is_busy(object.id) { None } else { self.plan(&object, None)? };
            match step.map(|step| self.lane_of(&object, &step)) {
                Some(needed) if needed == lane => workable.push(object.id),
                Some(other) => self.mover.open_lane(other),
                None => {}
            }
            let obstacle = (lane == Lane::Drives && object.rank != Some(Rank::Lost))
                .then(|| self.placing_obstacle(&object));
            if let Some(obstacle) = obstacle.flatten().filter(|_| !self.mover.is_busy(object.id)) {
                let known = &mut self.mover.obstacles_so_far;
                if known.len() < OBSTACLES_MAX || known.contains_key(&obstacle) {
                    *known.entry(obstacle).or_default() += 1;
                }
            }
            copies += object.replicas.len().max(object.wishes.len());
            if copies > COPIES_PER_TURN {
                return Ok(Some((workable, *chore)));
            }
        }
        Ok(chores.last().map(|&last| (workable, last)))
    }
}

impl MetadataServer {
    /// Runs for as long as the server does.
    pub(super) async fn run_mover(&self) {
        let queued = self.lock().mover.urgent_queued.clone();
        let urgent = self.queue_of(&queued, |core| core.mover.urgent.pop());
        let for_writers = urgent
            .for_each_concurrent(None, |id| self.tend_claimed(id, Lane::Drives, None).map(drop))
            .boxed();
        tokio::join!(
            biased;
            for_writers,
            self.make_passes(),
            self.run_remote_lanes(),
            self.erase_keys(),
            self.watch_sources(),
            self.evict_copies(),
            self.review_policies(),
            self.scrub_in_background(),
        );
    }

    async fn make_passes(&self) {
        let (woken, mut rest) = (self.lock().mover.woken.clone(), REST_MIN);
        loop {
            let began = Instant::now();
            self.lock().cluster.forget_demands();
            // A step that fails has logged why.
            let surveyed = self.survey().await.map_or(Effect::Failed, |()| Effect::Idle);
            let mut outcome = surveyed.max(self.do_chores(Lane::Drives).await);
            for next_moves in [Core::next_relief, Core::next_moves] {
                if outcome != Effect::Progress {
                    outcome = outcome.max(self.rebalance(next_moves).await.unwrap_or(Effect::Failed));
                }
            }
            {
                let core = &mut *self.lock();
                core.mover.fruitless_passes =
                    if outcome == Effect::Progress { 0 } else { core.mover.fruitless_passes + 1 };
                core.mover.obstacles = std::mem::take(&mut core.mover.obstacles_so_far);
                core.note_progress();
            }
            rest = match outcome {
                Effect::Progress => Duration::ZERO,
                Effect::Failed => (rest * 2).max(REST_MIN),
                Effect::Idle => (began.elapsed() * REST_PER_WORK).max(REST_MIN),
            }
            .min(REST_MAX);
            let _ = timeout(rest, woken.notified()).await;
        }
    }

    /// The passes of the lane for drives find their work.
    async fn run_remote_lanes(&self) {
        let queued = self.lock().mover.lane_queued.clone();
        let run = |lane| async move {
            while self.do_chores(lane).await == Effect::Progress {
                self.lock().note_progress();
            }
            tokio::time::sleep(REST_MIN).await;
            self.lock().mover.lanes.remove(&lane);
        };
        self.queue_of(&queued, |core| core.mover.new_lanes.pop())
            .for_each_concurrent(None, run)
            .boxed()
            .await;
    }

    async fn do_chores(&self, lane: Lane) -> Effect {
        let began = Instant::now();
        let has_progressed = &AtomicBool::new(false);
        let next_page = |after| async move {
            let is_overdue = has_progressed.load(Ordering::Relaxed) && began.elapsed() > PASS_TIME_MAX;
            let page = |core: &mut Core| match is_overdue || core.cluster.has_unsurveyed() {
                true => Ok(None),
                false => core.workable_chores(lane, after),
            };
            let (objects, last) = self.in_turn(page).await.ok()??;
            Some((objects, Some(last)))
        };
        let jobs = stream::unfold(None, next_page).flat_map(stream::iter).map(|id| (id, None)).boxed();
        self.tend_all(lane, jobs, has_progressed).await
    }

    /// Each job is an object, and perhaps a drive that is to get a copy of it.
    async fn tend_all(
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
