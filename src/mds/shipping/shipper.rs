//! Chooses the drive for the copy, replaces the copy when that is due, and lets commits go on when there is none.
//!
//! A new copy is always made beside the old one, which takes commits until the new one has caught up. So shortening the
//! log, draining its drive or leaving a slow one never leaves the metadata with one copy.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use fanfs_control::{CommitNumber, CurrentCopy, Link, PostNotice, Serial, StoredImage};
use fanfs_layout::{DriveId, Timestamp};
use fanfs_rt::clock;
use fanfs_rt::rng::HashMap;
use fanfs_rt::task;
use fanfs_store::CommitLog;
use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::stream::{Stream, Target};
use super::{Positions, Shipping};
use crate::MetadataServer;
use crate::cluster::{Cluster, Fitness};
use crate::core::Core;

const TICK: Duration = Duration::from_millis(250);
/// How long commits wait for a copy before they go on with none.
const HOLD_MAX: Duration = Duration::from_secs(4);
/// When an entry has had no answer for this long, a copy is begun on another node.
const LAG_MAX: Duration = Duration::from_secs(1);
/// How long commits wait for a copy that has caught up to take their last ones.
const HANDOVER_MAX: Duration = Duration::from_secs(2);
const NOTICE_PATIENCE: Duration = Duration::from_millis(1500);
/// How long a drive on which a copy has failed is passed over.
const BACK_OFF: Duration = Duration::from_secs(10);
/// A copy is replaced when it has grown by twice its first size, and by at least this much.
const LOG_BYTES_MIN: u64 = 64 << 20;
/// Nothing reads a copy until it is needed, so it is replaced before damage has had much time.
const AGE_MAX: Duration = Duration::from_hours(24);

/// Whether a copy that has grown to `bytes` is to be replaced.
fn is_due(image: StoredImage, bytes: u64) -> bool {
    let age_seconds = clock::now::<Timestamp>().seconds.abs_diff(image.made_at.seconds);
    bytes.saturating_sub(image.bytes) > LOG_BYTES_MIN.max(image.bytes.saturating_mul(2))
        || age_seconds > AGE_MAX.as_secs()
}

struct Shipper<'a> {
    server: &'a MetadataServer,
    log: CommitLog,
    positions: Positions,
    wake: Arc<Notify>,
    /// The stream that was last made current.
    main: Option<Stream>,
    successor: Option<Stream>,
    /// Where a copy ends whose node may come back.
    resumable: Option<CommitNumber>,
    failed_at: HashMap<DriveId, Instant>,
    /// Since when commits have had no current copy to wait for.
    alone_since: Option<Instant>,
    /// The commit that was held at the last look, and since when.
    held: Option<(CommitNumber, Instant)>,
}

impl MetadataServer {
    pub(crate) async fn ship_log(&self) -> Infallible {
        let shared = self.lock().shipping.as_ref().map(|it| (it.log.clone(), it.positions, it.wake.clone()));
        let Some((log, positions, wake)) = shared else { return std::future::pending().await };
        let mut shipper = Shipper {
            server: self,
            log,
            positions,
            wake,
            main: None,
            successor: None,
            resumable: Some(positions.start),
            failed_at: HashMap::default(),
            alone_since: None,
            held: None,
        };
        loop {
            shipper.round().await;
            let _ = timeout(TICK, shipper.wake.notified()).await;
        }
    }

    /// Comes once the term is stored here, and before anything is served.
    pub(crate) fn begin_shipping(&self) {
        let core = &mut *self.lock();
        if let Some(shipping) = &mut core.shipping {
            shipping.begin(&core.cluster);
        }
    }

    /// Returns once the copy has this term, or has been given up. Otherwise a recovered store could use the term again.
    pub(crate) async fn copy_term(&self) {
        let commit = |core: &mut Core| {
            if let Some(shipping) = &core.shipping {
                shipping.origin.store(&mut core.tables);
            }
            Ok(())
        };
        let _ = self.durably(commit).await;
    }

    /// For a server that stops: returns once the copy has kept one commit waiting for long. Closing the store then commits
    /// the rest, of which nobody has been told.
    pub(crate) async fn await_held_commit(&self) {
        let held = || self.lock().shipping.as_ref().and_then(|it| it.log.held());
        loop {
            let before = held();
            sleep(LAG_MAX).await;
            if before.is_some() && before == held() {
                return;
            }
        }
    }

    /// Gives a node that joins the latest notice, before its drives act on any commit.
    pub(crate) async fn pass_notice_on(&self, link: &Link) {
        let notice = match &self.lock().shipping {
            Some(Shipping { notice: None, .. }) => return,
            shipping => shipping.as_ref().and_then(|it| it.notice.clone()),
        };
        let _ = timeout(NOTICE_PATIENCE, link.call(&PostNotice(notice))).await;
    }

    /// Waits for the copy to leave drives that are being drained. False if it has nowhere to go.
    pub(crate) async fn await_copy_off(&self, drives: &[DriveId]) -> bool {
        let mut has_had_a_round = false;
        loop {
            let places = self.lock().shipping.as_ref().and_then(|it| Some((it.current?, it.upcoming)));
            match places.filter(|(current, _)| drives.contains(current)) {
                None => return true,
                Some((current, upcoming)) if has_had_a_round && upcoming == Some(current) => return false,
                Some(_) => sleep(2 * TICK).await,
            }
            has_had_a_round = true;
        }
    }
}

impl Shipper<'_> {
    fn with<T>(&self, body: impl FnOnce(&mut Shipping, &Cluster, Instant) -> T) -> T {
        let core = &mut *self.server.lock();
        body(core.shipping.as_mut().expect("the shipper runs on a store with a log"), &core.cluster, core.now)
    }

    async fn round(&mut self) {
        let is_wanted = self.with(|shipping, cluster, _| {
            shipping.review_domains(cluster);
            shipping.is_wanted
        });
        self.drop_failed_streams();
        if is_wanted {
            self.choose_successor();
            self.hand_over().await;
        } else {
            (self.main, self.successor, self.resumable) = (None, None, None);
        }
        if self.log.is_copy_required() && (!is_wanted || self.has_held_too_long()) {
            self.main.iter().for_each(|main| main.set_current(false));
            self.post_notice(None).await;
            self.log.waive_copy();
            self.alone_since = None;
            warn!("the metadata has one copy: no drive in another failure domain takes its commits");
        }
        self.resumable = self.resumable.filter(|&end| self.log.continues(end));
        let ends = self.main.iter().chain(&self.successor).map(|stream| stream.progress().end);
        self.log.keep_after(ends.chain(self.resumable).min());
        self.publish();
    }

    fn current(&self) -> Option<&Stream> {
        self.main.as_ref().filter(|main| main.progress().is_current)
    }

    fn publish(&self) {
        let drive = |stream: Option<&Stream>| stream.map(|stream| stream.target.drive);
        let drives = (drive(self.current()), drive(self.successor.as_ref().or(self.main.as_ref())));
        self.with(|shipping, _, _| (shipping.current, shipping.upcoming) = drives);
    }

    fn drop_failed_streams(&mut self) {
        let has_failed = |stream: &mut Stream| stream.progress().failure.is_some();
        let (main, successor) = (self.main.take_if(has_failed), self.successor.take_if(has_failed));
        self.resumable = main.as_ref().map(|main| main.progress().end).or(self.resumable);
        for stream in main.into_iter().chain(successor) {
            self.note_failure(&stream, &stream.progress().failure.unwrap_or_default());
        }
    }

    fn note_failure(&mut self, Stream { target, .. }: &Stream, cause: &str) {
        let drive = self.with(|_, cluster, _| cluster.describe(target.drive));
        warn!("the copy of the metadata on {drive} has stopped: {cause}");
        // A node that joins again has a new link, and may go on at once.
        if !target.link.connection().is_closed() {
            self.failed_at.insert(target.drive, Instant::now());
        }
    }

    /// Starts a stream if there is a reason for one, and drops it if the reason has gone.
    fn choose_successor(&mut self) {
        self.failed_at.retain(|_, at| at.elapsed() < BACK_OFF);
        if self.main.is_none()
            && let Some((target, end)) =
                self.with(|shipping, cluster, now| shipping.take_resumable(cluster, now))
        {
            self.main = Some(self.start(target, Some(end)));
        }
        let Some(drive) = self.with(|shipping, cluster, now| self.best_drive(shipping, cluster, now)) else {
            self.successor = None;
            return;
        };
        if self.successor.as_ref().is_none_or(|successor| successor.target.drive != drive) {
            let target = self.with(|shipping, cluster, _| {
                let copy = shipping.next_serial();
                shipping.target(cluster, drive, copy)
            });
            self.successor = target.map(|target| self.start(target, None));
        }
    }

    fn start(&self, target: Target, resumed: Option<CommitNumber>) -> Stream {
        Stream::start((self.log.clone(), self.positions, self.wake.clone()), target, resumed)
    }

    /// The drive on which a new copy should be under way now, if any.
    fn best_drive(&self, shipping: &Shipping, cluster: &Cluster, now: Instant) -> Option<DriveId> {
        let fitness = |drive| shipping.fitness(cluster, drive, now);
        // What a new copy must be fitter than, and a drive whose node it must avoid.
        let (mut to_beat, mut lagging) = (None, None);
        if let Some(main) = &self.main {
            let progress = main.progress();
            if progress.asked_at.is_some_and(|at| at.elapsed() > LAG_MAX) {
                lagging = Some(main.target.drive);
            } else if progress.image.is_none_or(|image| !is_due(image, progress.bytes)) {
                to_beat = fitness(main.target.drive);
            }
        }
        if to_beat == Some(Fitness::BEST) {
            return None;
        }
        let is_candidate = |&drive: &DriveId| {
            fitness(drive) > to_beat
                && !self.failed_at.contains_key(&drive)
                && lagging.is_none_or(|lagging| !cluster.share_a_node(lagging, drive))
        };
        let under_way = self.successor.as_ref().map(|successor| successor.target.drive).filter(is_candidate);
        under_way.or_else(|| {
            let candidates = shipping.offers.keys().copied().filter(is_candidate);
            candidates.max_by_key(|&drive| (fitness(drive), cluster.free_bytes(drive)))
        })
    }

    /// Makes a stream that has caught up the current one.
    async fn hand_over(&mut self) {
        let is_ready = |stream: &mut Stream| {
            let progress = stream.progress();
            progress.has_caught_up
                && !progress.is_current
                && progress.asked_at.is_none_or(|at| at.elapsed() < LAG_MAX)
        };
        let Some(next) = self.successor.take_if(is_ready).or_else(|| self.main.take_if(is_ready)) else {
            return;
        };
        // Nothing is acknowledged from here until the notice is out, and the new copy first gets all that was.
        let (was_required, was_current) = (self.log.is_copy_required(), self.current().is_some());
        self.main.iter().for_each(|main| main.set_current(false));
        let last = self.log.require_copy();
        let catch_up = async {
            while next.progress().end < last && next.progress().failure.is_none() {
                self.wake.notified().await;
            }
        };
        let _ = timeout(HANDOVER_MAX, catch_up).await;
        if next.progress().end < last {
            self.main.iter().for_each(|main| main.set_current(was_current));
            if !was_required {
                self.log.waive_copy();
            }
            return self.note_failure(&next, &next.progress().failure.unwrap_or("it is too slow".into()));
        }
        let (place, drive) = self
            .with(|_, cluster, _| (cluster.place_of(next.target.drive), cluster.describe(next.target.drive)));
        self.main = None;
        self.post_notice(place.map(|(node, _)| CurrentCopy { id: next.target.copy, node })).await;
        info!("the metadata has its copy on {drive}");
        let drive = next.target.drive;
        self.with(|shipping, _, _| shipping.current = Some(drive));
        next.set_current(true);
        (self.main, self.successor, self.resumable, self.held) = (Some(next), None, None, None);
    }

    fn has_held_too_long(&mut self) -> bool {
        let now = Instant::now();
        self.alone_since = if self.current().is_some() { None } else { self.alone_since.or(Some(now)) };
        let since =
            |commit| self.held.filter(|&(earlier, _)| earlier == commit).map_or(now, |(_, since)| since);
        self.held = self.log.held().map(|commit| (commit, since(commit)));
        // While nothing is committed, a copy that is out of reach is still complete.
        self.held.is_some_and(|(_, since)| now >= since.min(self.alone_since.unwrap_or(now)) + HOLD_MAX)
    }

    /// Returns once the nodes that can be heard have it. The others get it when they join.
    async fn post_notice(&self, current: Option<CurrentCopy>) {
        let (notice, links) = self.with(|shipping, cluster, now| {
            (shipping.issue_notice(current), Vec::from_iter(cluster.links(now)))
        });
        let mut awaited = Vec::new();
        for (link, is_heard) in links {
            let post = PostNotice(Some(notice.clone()));
            let posting = task::spawn(async move { link.call(&post).await });
            awaited.extend(is_heard.then_some(posting));
        }
        let _ = timeout(NOTICE_PATIENCE, join_all(awaited)).await;
    }
}

impl Shipping {
    /// `None` if the drive cannot keep the copy now.
    fn fitness(&self, cluster: &Cluster, drive: DriveId, now: Instant) -> Option<Fitness> {
        self.offers.get(&drive).filter(|offer| !offer.link.connection().is_closed())?;
        cluster.fitness_for_metadata(drive, &self.failure_domain, now)
    }

    fn target(&self, cluster: &Cluster, drive: DriveId, copy: Serial) -> Option<Target> {
        Some(Target {
            copy,
            drive,
            uuid: cluster.uuid_of(drive)?,
            link: self.offers.get(&drive)?.link.clone(),
        })
    }

    /// A copy that the log can bring up to date, and the commit after which it does.
    fn take_resumable(&mut self, cluster: &Cluster, now: Instant) -> Option<(Target, CommitNumber)> {
        let offered =
            self.offers.iter().flat_map(|(&drive, offer)| offer.copies.iter().map(move |copy| (drive, copy)));
        let (drive, copy, end) = offered
            .filter(|&(drive, _)| self.fitness(cluster, drive, now).is_some())
            .find_map(|(drive, copy)| {
                let ends = [Some(copy.end), copy.previous_end].into_iter().flatten();
                let end = ends
                    .filter_map(|end| self.positions.commit_at(end))
                    .find(|&end| self.log.continues(end))?;
                Some((drive, copy.id, end))
            })?;
        self.offers.get_mut(&drive)?.copies.clear();
        Some((self.target(cluster, drive, copy)?, end))
    }
}
