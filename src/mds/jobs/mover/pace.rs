//! The limit on how fast each node moves and scrubs, which leaves the rest of its bandwidth to clients.

use std::time::Duration;

use fanfs_layout::{DriveId, ObjectId};
use fanfs_rt::rng::HashMap;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};

use super::Mover;
use crate::cluster::{ClusterView, NodeId};
use crate::error::FsError;
use crate::io::{Pacer, Verification};
use crate::schema::Priority;

/// A chunk takes about this share of a second, within the bounds below.
const CHUNKS_PER_SECOND: u64 = 16;
const CHUNK_BYTES_MIN: u64 = 1 << 20;
const CHUNK_BYTES_MAX: u64 = 16 << 20;
/// The longest sleep is short, so that a job notices soon when a writer begins to wait for it.
const NAP_MAX: Duration = Duration::from_millis(100);

/// What opening an object or checking a key costs.
pub(super) const OVERHEAD_BYTES: u64 = 64 << 10;

pub(super) struct Pace {
    bytes_per_second: u64,
    /// When each node has paid for the chunks so far.
    free_at: HashMap<NodeId, Instant>,
    /// For each node, the most urgent work that waits for it, and until when that is believed.
    first_in_line: HashMap<NodeId, (Priority, Instant)>,
}

impl Pace {
    pub fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second, free_at: HashMap::default(), first_in_line: HashMap::default() }
    }

    pub fn chunk_bytes(&self) -> u64 {
        (self.bytes_per_second / CHUNKS_PER_SECOND)
            .next_multiple_of(CHUNK_BYTES_MIN)
            .clamp(CHUNK_BYTES_MIN, CHUNK_BYTES_MAX)
    }

    pub fn delay(&self, node: NodeId, now: Instant) -> Duration {
        self.free_at.get(&node).map_or(Duration::ZERO, |at| at.saturating_duration_since(now))
    }

    fn is_taken(&self, node: NodeId, priority: Priority, now: Instant) -> bool {
        self.first_in_line.get(&node).is_some_and(|&(first, until)| first < priority && now < until)
    }

    /// Charges `nodes`, or says how long to wait first.
    fn try_charge(&mut self, nodes: &[NodeId], priority: Priority, bytes: u64, now: Instant) -> Duration {
        if nodes.iter().any(|&node| self.is_taken(node, priority, now)) {
            return NAP_MAX;
        }
        let delay = nodes.iter().map(|&node| self.delay(node, now)).max().unwrap_or_default();
        // Timers are coarse, so a node may run a little into debt.
        let delay = delay.saturating_sub(NAP_MAX / 10);
        for &node in nodes {
            if delay.is_zero() {
                self.charge(node, bytes, now);
            } else {
                self.first_in_line.insert(node, (priority, now + 2 * NAP_MAX));
            }
        }
        delay
    }

    fn charge(&mut self, node: NodeId, bytes: u64, now: Instant) {
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        self.free_at.insert(node, now + self.delay(node, now) + cost);
    }
}

/// Holds a verification to the pace of one job.
struct JobPacer<'m> {
    mover: &'m Mover,
    job: ObjectId,
}

impl Pacer for JobPacer<'_> {
    fn chunk_bytes(&self) -> u64 {
        self.mover.pace.lock().chunk_bytes()
    }

    fn pay(&self, drive: DriveId, bytes: u64) -> BoxFuture<'_, Result<(), FsError>> {
        Box::pin(async move { self.mover.pay(self.job, &[drive], bytes.max(OVERHEAD_BYTES)).await })
    }
}

impl Mover {
    /// Gives `favourite` if it is among `drives`, or else the one whose node has least to do.
    pub(super) fn least_busy(
        &self,
        cluster: &ClusterView,
        drives: Vec<DriveId>,
        favourite: Option<DriveId>,
    ) -> Option<DriveId> {
        let now = self.now();
        let delay = |drive| cluster.server_of(drive).map(|(node, _)| self.pace.lock().delay(node, now)).ok();
        drives.into_iter().min_by_key(|&drive| (Some(drive) != favourite, delay(drive)))
    }

    /// Reads one copy whole at the pace of `job`, and acts on what it finds.
    pub(super) async fn verify(
        &self,
        id: ObjectId,
        drive: DriveId,
        job: ObjectId,
    ) -> Result<Verification, FsError> {
        self.io.verify(id, drive, Some(&JobPacer { mover: self, job })).await
    }

    /// Waits until the nodes of `drives` may spend `bytes` on `job`.
    pub(super) async fn pay(&self, job: ObjectId, drives: &[DriveId], bytes: u64) -> Result<(), FsError> {
        loop {
            // Rebalancing and scrubbing have no priority, and come last.
            let priority = self.stored_priority(job).await?.unwrap_or(Priority::Lost);
            match self.try_pay(job, priority, drives, bytes)? {
                Duration::ZERO => return Ok(()),
                delay => sleep(delay.min(NAP_MAX)).await,
            }
        }
    }

    /// Charges the drives' nodes, or says how long to wait first.
    fn try_pay(
        &self,
        job: ObjectId,
        priority: Priority,
        drives: &[DriveId],
        bytes: u64,
    ) -> Result<Duration, FsError> {
        let cluster = self.fs.cluster().view();
        let mut nodes = drives
            .iter()
            .map(|&drive| Ok(cluster.server_of(drive)?.0))
            .collect::<Result<Vec<_>, FsError>>()?;
        nodes.dedup();
        if self.claims().holds_up_writer(job) {
            return Ok(Duration::ZERO);
        }
        // A rescan may find endangered data, and begins only once the jobs of this pass have ended.
        if priority >= Priority::Misplaced && self.claims().is_busy(job) && self.fs.cluster().has_rescans() {
            return Err(FsError::Wait);
        }
        Ok(self.pace.lock().try_charge(&nodes, priority, bytes, self.now()))
    }
}
