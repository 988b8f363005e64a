//! Chooses the drive for the copy, replaces the copy when that is due, and lets commits go on when there is none.
//!
//! A new copy is always made beside the old one, which takes commits until the new one has caught up. So shortening the
//! log, draining its drive or leaving a slow one never leaves the metadata with one copy.

use std::time::Duration;

use fanfs_control::{CommitNumber, CurrentCopy, PostNotice, StoredImage};
use fanfs_layout::{DriveId, Timestamp};
use fanfs_rt::rng::HashMap;
use fanfs_rt::{clock, task};
use fanfs_store::CommitLog;
use futures_util::future::join_all;
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use super::state::CopyState;
use super::stream::{Stream, Target};
use super::{LAG_MAX, NOTICE_TIMEOUT, Shipping};
use crate::cluster::{ClusterView, Fitness};

/// How long commits wait for a copy before they go on with none.
const HOLD_MAX: Duration = Duration::from_secs(4);
/// How long commits wait for a copy that has caught up to take their last ones.
const HANDOVER_MAX: Duration = Duration::from_secs(2);
/// How long a drive on which a copy has failed is passed over.
const BACK_OFF: Duration = Duration::from_secs(10);
/// A copy is replaced when it has grown by twice its first size, and by at least this much.
const LOG_BYTES_MIN: u64 = 64 << 20;
/// Nothing reads a copy until it is needed, so it is replaced before damage has had much time.
const AGE_MAX: Duration = Duration::from_hours(24);

/// Says whether a copy that has grown to `bytes` is to be replaced.
fn is_due(image: StoredImage, bytes: u64) -> bool {
    let age_seconds = clock::now::<Timestamp>().seconds.abs_diff(image.made_at.seconds);
    bytes.saturating_sub(image.bytes) > LOG_BYTES_MIN.max(image.bytes.saturating_mul(2))
        || age_seconds > AGE_MAX.as_secs()
}

pub(super) struct Shipper<'a> {
    shipping: &'a Shipping,
    log: &'a CommitLog,
    /// The stream that was last made current.
    main: Option<Stream>,
    successor: Option<Stream>,
    /// A copy whose node may come back ends at this commit.
    resumable: Option<CommitNumber>,
    failed_at: HashMap<DriveId, Instant>,
    /// Commits have had no current copy to wait for since then.
    alone_since: Option<Instant>,
    /// The commit that was held at the last look, and since when.
    held: Option<(CommitNumber, Instant)>,
}

impl<'a> Shipper<'a> {
    pub fn new(shipping: &'a Shipping) -> Self {
        Self {
            shipping,
            log: &shipping.log,
            main: None,
            successor: None,
            resumable: Some(shipping.positions.start),
            failed_at: HashMap::default(),
            alone_since: None,
            held: None,
        }
    }

    pub async fn round(&mut self) {
        let is_wanted = self.shipping.review_domains();
        self.drop_failed_streams();
        if is_wanted {
            self.choose_successor();
            self.hand_over().await;
        } else {
            self.main = None;
            self.successor = None;
            self.resumable = None;
        }
        if self.log.is_copy_required() && (!is_wanted || self.has_held_too_long()) {
            self.set_current(false);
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

    fn set_current(&self, is_current: bool) {
        if let Some(main) = &self.main {
            main.set_current(is_current);
        }
    }

    fn publish(&self) {
        let current = self.current().map(|stream| stream.target.drive);
        let mut state = self.shipping.state.lock();
        state.current = current;
        state.upcoming = self.successor.as_ref().or(self.main.as_ref()).map(|stream| stream.target.drive);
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
        let drive = self.shipping.fs.cluster().view().describe(target.drive);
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
            && let Some((target, end)) = self
                .shipping
                .with(|state, cluster| state.take_resumable(cluster, self.log, self.shipping.positions))
        {
            self.main = Some(self.start(target, Some(end)));
        }
        let Some(drive) = self.shipping.with(|state, cluster| self.best_drive(state, cluster)) else {
            self.successor = None;
            return;
        };
        if self.successor.as_ref().is_none_or(|successor| successor.target.drive != drive) {
            let target = self.shipping.with(|state, cluster| {
                let copy = state.next_serial();
                state.target(cluster, drive, copy)
            });
            self.successor = target.map(|target| self.start(target, None));
        }
    }

    fn start(&self, target: Target, resumed: Option<CommitNumber>) -> Stream {
        Stream::start(
            (self.log.clone(), self.shipping.positions, self.shipping.wake.clone()),
            target,
            resumed,
        )
    }

    /// Gives the drive on which a new copy should be under way now, if any.
    fn best_drive(&self, state: &CopyState, cluster: &ClusterView) -> Option<DriveId> {
        let fitness = |drive| state.fitness(cluster, drive);
        // A new copy must be fitter than `to_beat`, and must avoid the node of `lagging`.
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
                && lagging.is_none_or(|lagging| cluster.node_of(lagging) != cluster.node_of(drive))
        };
        let under_way = self.successor.as_ref().map(|successor| successor.target.drive).filter(is_candidate);
        under_way.or_else(|| {
            let candidates = state.offers.keys().copied().filter(is_candidate);
            candidates.max_by_key(|&drive| (fitness(drive), cluster.space().free_bytes(drive)))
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
        self.set_current(false);
        let last = self.log.require_copy();
        let catch_up = async {
            while next.progress().end < last && next.progress().failure.is_none() {
                self.shipping.wake.notified().await;
            }
        };
        let _ = timeout(HANDOVER_MAX, catch_up).await;
        if next.progress().end < last {
            self.set_current(was_current);
            if !was_required {
                self.log.waive_copy();
            }
            return self.note_failure(&next, &next.progress().failure.unwrap_or("it is too slow".into()));
        }
        let (node, drive) = self.shipping.with(|_, cluster| {
            (cluster.node_name_of(next.target.drive).map(str::to_owned), cluster.describe(next.target.drive))
        });
        self.main = None;
        self.post_notice(node.map(|node| CurrentCopy { id: next.target.copy, node })).await;
        info!("the metadata has its copy on {drive}");
        let drive = next.target.drive;
        self.shipping.state.lock().current = Some(drive);
        next.set_current(true);
        self.main = Some(next);
        self.successor = None;
        self.resumable = None;
        self.held = None;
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

    /// Issues a notice, and returns once the nodes that can be heard have it. The others get it when they join.
    async fn post_notice(&self, current: Option<CurrentCopy>) {
        let (notice, links) =
            self.shipping.with(|state, cluster| (state.issue_notice(current), cluster.links()));
        let mut awaited = Vec::new();
        for (link, is_heard) in links {
            let post = PostNotice(Some(notice.clone()));
            let posting = task::spawn(async move { link.call(&post).await });
            if is_heard {
                awaited.push(posting);
            }
        }
        let _ = timeout(NOTICE_TIMEOUT, join_all(awaited)).await;
    }
}
