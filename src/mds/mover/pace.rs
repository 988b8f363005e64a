//! The limit on how fast each node moves and scrubs, which leaves the rest of its bandwidth to clients.

use std::time::Duration;

use fanfs_layout::{DriveId, ObjectId};
use fanfs_rt::rng::HashMap;
use tokio::time::{Instant, sleep};

use super::Rank;
use crate::MetadataServer;
use crate::cluster::NodeId;
use crate::core::Core;
use crate::error::FsError;

/// A chunk takes about this share of a second, within the bounds below.
const CHUNKS_PER_SECOND: u64 = 16;
const CHUNK_BYTES_MIN: u64 = 1 << 20;
const CHUNK_BYTES_MAX: u64 = 16 << 20;
/// So that a job notices soon when a writer begins to wait for it.
const NAP_MAX: Duration = Duration::from_millis(100);

pub struct Pace {
    bytes_per_second: u64,
    /// When each node has paid for the chunks so far.
    free_at: HashMap<NodeId, Instant>,
    /// For each node, the most urgent work that waits for it, and until when that is believed.
    first_in_line: HashMap<NodeId, (Rank, Instant)>,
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

    fn is_taken(&self, node: NodeId, rank: Rank, now: Instant) -> bool {
        self.first_in_line.get(&node).is_some_and(|&(first, until)| first < rank && now < until)
    }

    /// Charges `nodes`, or says how long to wait first.
    fn try_charge(&mut self, nodes: &[NodeId], rank: Rank, bytes: u64, now: Instant) -> Duration {
        if nodes.iter().any(|&node| self.is_taken(node, rank, now)) {
            return NAP_MAX;
        }
        let delay = nodes.iter().map(|&node| self.delay(node, now)).max().unwrap_or_default();
        // Timers are coarse, so a node may run a little into debt.
        let delay = delay.saturating_sub(NAP_MAX / 10);
        for &node in nodes {
            if delay.is_zero() {
                self.charge(node, bytes, now);
            } else {
                self.first_in_line.insert(node, (rank, now + 2 * NAP_MAX));
            }
        }
        delay
    }

    fn charge(&mut self, node: NodeId, bytes: u64, now: Instant) {
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        self.free_at.insert(node, now + self.delay(node, now) + cost);
    }
}

impl Core {
    /// Charges the drives' nodes, unless one has to wait first.
    fn try_pay(&mut self, job: ObjectId, drives: &[DriveId], bytes: u64) -> Result<Duration, FsError> {
        let servers = drives.iter().map(|&drive| Ok(self.cluster.server_of(drive, self.now)?.0));
        let mut nodes = servers.collect::<Result<Vec<_>, FsError>>()?;
        nodes.dedup();
        if self.mover.holds_up_writer(job) {
            return Ok(Duration::ZERO);
        }
        // Rebalancing and scrubbing have no rank, and come last.
        let rank = self.tables.object(job)?.and_then(|object| object.rank).unwrap_or(Rank::Lost);
        // A survey may find endangered data, and begins only once the jobs of this pass have ended.
        if rank >= Rank::Misplaced && self.mover.is_busy(job) && self.cluster.has_unsurveyed() {
            return Err(FsError::Wait);
        }
        Ok(self.mover.pace.try_charge(&nodes, rank, bytes, self.now))
    }
}

impl MetadataServer {
    pub(super) async fn pay(&self, job: ObjectId, drives: &[DriveId], bytes: u64) -> Result<(), FsError> {
        loop {
            match self.transact(|core| core.try_pay(job, drives, bytes)).0? {
                Duration::ZERO => return Ok(()),
                delay => sleep(delay.min(NAP_MAX)).await,
            }
        }
    }
}
