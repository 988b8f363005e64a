//! What is known of one node and of one drive from moment to moment. A node's lock is taken before its drives'.

use std::fmt::Debug;
use std::hash::Hash;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::Buf;
use fanfs_control::{Advertised, DriveCondition, DriveReport, HEARTBEAT_INTERVAL, Join, LEASE, Link};
use fanfs_layout::Epoch;
use fanfs_rt::watch;
use fanfs_xdr::Xdr;
use tokio::time::Instant;

use super::roll_call::RollCall;

/// A node that has been silent for this long gets no new clients: a client caught in its first
/// connection to a dead node waits a minute, and no recall frees it.
const SILENCE_MAX: Duration = HEARTBEAT_INTERVAL.saturating_mul(3);

/// What is added to a lease, for clocks that run at different rates.
const LEASE_MARGIN: Duration = Duration::from_millis(100);
/// A drive's headroom is one part in this many of its size. Cached copies and moves between tiers leave that much,
/// so that they never cause a writer's ENOSPC.
const HEADROOM_SHARE: u64 = 50;
pub(super) const HEADROOM_BYTES_MIN: u64 = 16 << 20;
/// The most of a drive's headroom that is kept from layouts, for the writes that come before its next report.
const MARGIN_BYTES_MAX: u64 = 1 << 30;

/// The decay of expected bytes: with each report, one part in this many is taken never to come.
const EXPECTATION_DECAY: u64 = 8;

/// Whether a drive can be used now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    Serving,
    /// The drive's node is silent, but may still hold a lease. That is settled within seconds.
    Unsure,
    Away,
    /// The node is up and reports the drive as failed, or the drive has been removed. Waiting would not end.
    Failed,
}

impl Liveness {
    /// Says whether every fence on the drive is in force.
    pub fn is_gone(self) -> bool {
        matches!(self, Self::Away | Self::Failed)
    }
}

/// Where a node's NFS port is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// As this server reaches it.
    pub direct: SocketAddr,
    beside_metadata: bool,
    /// A digest of the node's other addresses.
    pub others_digest: u64,
}

impl Address {
    pub(super) fn new(join: &Join, joined_from: IpAddr) -> Self {
        let at_port = |port| SocketAddr::new(joined_from, port as u16);
        let (direct, beside_metadata) = match join.address {
            Advertised::At(direct) => (direct, false),
            Advertised::JoinedFrom { port } => (at_port(port), false),
            Advertised::BesideMetadata { port } => (at_port(port), true),
        };
        let digest = blake3::hash(&join.other_addresses.to_bytes());
        Self { direct, beside_metadata, others_digest: (&digest.as_bytes()[..]).get_u64() }
    }

    /// As it is for a client that reached the metadata server at `reached`.
    pub fn for_client(self, reached: IpAddr) -> SocketAddr {
        if self.beside_metadata { SocketAddr::new(reached, self.direct.port()) } else { self.direct }
    }
}

pub(super) struct NodeStatus {
    pub link: Option<Link>,
    pub address: Option<Address>,
    pub other_addresses: Vec<SocketAddr>,
    /// How often clients have asked for the addresses.
    pub address_turn: usize,
    /// The floor that the node is known to have.
    pub floor: Epoch,
    pub heard_at: Instant,
    /// When the node was last granted a lease. At first that is the start of the term: the last term's may still run.
    pub leased_at: Instant,
    /// When the node was first granted a lease over its present link.
    pub serving_since: Option<Instant>,
    /// How often the node has been out of service, and for how many of those times its layouts have been recalled.
    pub losses: u32,
    pub losses_handled: u32,
    pub asked: watch::Sender<RollCall>,
    pub answered: RollCall,
    pub clock_offset_seconds: i64,
}

#[derive(Clone, Copy)]
pub(super) struct DriveStatus {
    /// The last heartbeat's figures. There are none if the node runs without this drive or has not been heard.
    pub report: Option<DriveReport>,
    /// Every intent up to this epoch is acknowledged.
    pub applied: Epoch,
    /// The intents up to this epoch were taken to be in force unacknowledged, so a new lease waits for them.
    pub excused: Epoch,
    pub served_at: Instant,
    /// The space that has been given out since the last report.
    pub promised_bytes: u64,
    /// What the write layouts of the last seconds have yet to bring.
    pub expected_bytes: u64,
    /// What the mover's present pass would put on the drive.
    pub demand_bytes: u64,
    pub evictable_bytes: u64,
}

impl NodeStatus {
    pub fn new(now: Instant) -> Self {
        Self {
            link: None,
            address: None,
            other_addresses: Vec::new(),
            address_turn: 0,
            floor: Epoch::default(),
            heard_at: now,
            leased_at: now,
            serving_since: None,
            losses: 0,
            losses_handled: 0,
            asked: watch::Sender::default(),
            answered: RollCall::default(),
            clock_offset_seconds: 0,
        }
    }

    pub fn is_up(&self, now: Instant) -> bool {
        self.serving_since.is_some() && now < self.leased_at + SILENCE_MAX
    }

    /// Whether it has served for a while, so that a failure to reach it is not its own.
    pub fn is_steady(&self, now: Instant) -> bool {
        self.is_up(now) && self.serving_since.is_some_and(|since| now > since + LEASE)
    }

    pub fn lease_has_lapsed(&self, now: Instant) -> bool {
        now > self.leased_at + LEASE + LEASE_MARGIN
    }

    /// Says whether an answer can be expected. A node that waits for the answer to its join sends no heartbeats.
    pub fn is_heard(&self, now: Instant) -> bool {
        self.serving_since.is_none() || now < self.heard_at + SILENCE_MAX
    }

    /// Notes a heartbeat. After a silence that nobody noticed, because this server was stopped as well, the node counts
    /// as lost all the same.
    pub fn note_heard(&mut self, now: Instant) {
        if self.address.is_some() && now > self.heard_at + LEASE {
            self.losses += 1;
        }
        self.heard_at = now;
    }

    pub fn is_on(&self, link: &Link) -> bool {
        self.link.as_ref().is_some_and(|own| own.connection().id() == link.connection().id())
    }

    /// Gives the liveness of one of this node's drives.
    pub fn liveness(&self, drive: &DriveStatus, now: Instant) -> Liveness {
        match drive.condition() {
            _ if self.lease_has_lapsed(now) => Liveness::Away,
            _ if !self.is_up(now) => Liveness::Unsure,
            Some(DriveCondition::Healthy | DriveCondition::Full) => Liveness::Serving,
            Some(DriveCondition::Failed) | None => Liveness::Failed,
        }
    }
}

impl DriveStatus {
    /// Gives a drive's status at the start of a term. Any intent of an earlier term may have been excused.
    pub fn new(term_start: Epoch, now: Instant) -> Self {
        Self {
            report: None,
            applied: Epoch::default(),
            excused: term_start,
            served_at: now,
            promised_bytes: 0,
            expected_bytes: 0,
            demand_bytes: 0,
            evictable_bytes: 0,
        }
    }

    pub fn condition(&self) -> Option<DriveCondition> {
        self.report.map(|report| report.condition)
    }

    pub fn is_full(&self) -> bool {
        self.condition() == Some(DriveCondition::Full)
    }

    pub fn is_slow(&self) -> bool {
        self.report.is_some_and(|report| report.is_slow)
    }

    pub fn free_bytes(&self) -> u64 {
        self.report.map_or(0, |report| report.free_bytes)
    }

    pub fn headroom_bytes(&self) -> u64 {
        self.report.map_or(0, |report| report.total_bytes / HEADROOM_SHARE).max(HEADROOM_BYTES_MIN)
    }

    /// Gives how much is free beyond the headroom, which is negative if the drive is short of that.
    pub fn spare_bytes(&self) -> i128 {
        i128::from(self.free_bytes()) - i128::from(self.promised_bytes) - i128::from(self.headroom_bytes())
    }

    /// Gives how much would be free beyond the headroom if all that can be were evicted.
    pub fn room_bytes(&self) -> u64 {
        u64::try_from(self.spare_bytes() + i128::from(self.evictable_bytes)).unwrap_or(0)
    }

    /// Gives what could be written to the drive once its cached replicas have been evicted.
    pub fn available_bytes(&self) -> u64 {
        let free_bytes = self.report.map_or(0, |report| report.free_bytes);
        free_bytes.saturating_add(self.evictable_bytes).saturating_sub(self.promised_bytes)
    }

    pub fn takes_layouts_for(&self, bytes: u64) -> bool {
        let margin_bytes = self.headroom_bytes().min(MARGIN_BYTES_MAX);
        self.available_bytes().saturating_sub(self.expected_bytes) >= bytes.saturating_add(margin_bytes)
    }

    /// Takes a heartbeat's figures, and gives those before.
    pub fn note_report(&mut self, report: DriveReport) -> Option<DriveReport> {
        let arrived_bytes = self.report.map_or(0, |old| old.free_bytes.saturating_sub(report.free_bytes));
        let expected_bytes = self.expected_bytes.saturating_sub(arrived_bytes);
        self.expected_bytes = expected_bytes - expected_bytes.div_ceil(EXPECTATION_DECAY);
        self.promised_bytes = 0;
        self.report.replace(report)
    }
}
