//! The data servers: who they are, whether they serve, and the changes that they still owe.
//!
//! A data server serves only under a lease. So a fence counts as in force once the drive has
//! acknowledged it *or* its node's lease has run out, provided that the node gets no new lease before
//! it has caught up. That is why a dead node never holds up a truncate or a lock.

mod courier;
mod intents;
mod join;
mod report;
mod service;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashSet, HashSetExt};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

pub use self::intents::{Fence, PendingIntent};
use super::error::FsError;
use super::tables::{Table, Tables};
use crate::control::{Advertised, DriveCondition, DriveReport, DriveUuid, HEARTBEAT_INTERVAL, LEASE, Link};
use crate::layout::{Candidate, DriveId, Epoch, FileId, SegmentIndex, Term, place};
use crate::xdr::xdr_struct;

/// A node that has been silent for this long gets no new clients: a client caught in its first
/// connection to a dead node waits a minute, and no recall frees it.
const SILENCE_MAX: Duration = HEARTBEAT_INTERVAL.saturating_mul(3);
/// Covers clocks that run at different rates.
const LEASE_MARGIN: Duration = Duration::from_millis(100);

/// A node's place in [`Cluster::nodes`]. It holds for one term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub u32);

xdr_struct! {
    struct DriveRecord {
        id: DriveId,
        uuid: DriveUuid,
        node: String,
        path: String,
    }
}

struct Drive {
    record: DriveRecord,
    node: NodeId,
    /// The last heartbeat's figures; `None` if the node runs without this drive or has not been heard.
    report: Option<DriveReport>,
    /// Every intent up to here is acknowledged.
    applied: Epoch,
    /// Intents up to here were taken to be in force unacknowledged, so a new lease waits for them.
    excused: Epoch,
    intents_queued: Arc<Notify>,
}

struct Node {
    name: String,
    drives: Vec<DriveId>,
    link: Option<Link>,
    address: Option<Address>,
    /// The floor that it is known to have.
    floor: Epoch,
    heard_at: Instant,
    /// When it was last granted a lease. At first, the start of the term: the last term's may still run.
    leased_at: Instant,
    /// It has been granted a lease over its present link.
    serving: bool,
}

/// Where a node's NFS port is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    /// As this server reaches it.
    pub direct: SocketAddr,
    beside_metadata: bool,
}

impl Address {
    fn new(advertised: Advertised, joined_from: IpAddr) -> Self {
        let at_port = |port| SocketAddr::new(joined_from, port as u16);
        match advertised {
            Advertised::At(direct) => Self { direct, beside_metadata: false },
            Advertised::JoinedFrom { port } => Self { direct: at_port(port), beside_metadata: false },
            Advertised::BesideMetadata { port } => Self { direct: at_port(port), beside_metadata: true },
        }
    }

    /// As it is for a client that reached the metadata server at `reached`.
    pub fn for_client(self, reached: IpAddr) -> SocketAddr {
        if self.beside_metadata { SocketAddr::new(reached, self.direct.port()) } else { self.direct }
    }
}

impl Node {
    fn is_up(&self, now: Instant) -> bool {
        self.serving && now < self.leased_at + SILENCE_MAX
    }

    fn lease_has_lapsed(&self, now: Instant) -> bool {
        now > self.leased_at + LEASE + LEASE_MARGIN
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

pub struct Cluster {
    nodes: Vec<Node>,
    drives: BTreeMap<DriveId, Drive>,
    /// Lower ids may have been given out by a store that is lost.
    first_new_drive: DriveId,
    term_start: Epoch,
    /// Handles below it are refused. It reaches `term_start` only as grace ends, so that a client which has
    /// not noticed the restart can still flush: see [`super::state`]'s layouts on why that matters.
    floor: watch::Sender<Epoch>,
    /// The last one given to an intent. New handles carry it.
    epoch: Epoch,
}

impl Cluster {
    pub fn load(tables: &mut Tables, term: Term, now: Instant) -> Result<Self, FsError> {
        let (term_start, floor) = (Epoch::first_of(term), Epoch::first_of(Term(term.0 - 1)));
        let mut cluster = Self {
            nodes: Vec::new(),
            drives: BTreeMap::new(),
            first_new_drive: tables.restored()?.map_or(DriveId(1), |restored| restored.first_drive),
            term_start,
            floor: watch::Sender::new(floor),
            epoch: term_start,
        };
        for record in tables.all(&Table::Drive.key())? {
            cluster.add_drive(record, now);
        }
        Ok(cluster)
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0 as usize]
    }

    fn node_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0 as usize]
    }

    fn drive(&self, id: DriveId) -> Result<&Drive, FsError> {
        self.drives.get(&id).ok_or(FsError::Io)
    }

    pub fn address(&self, node: NodeId) -> Option<Address> {
        self.nodes.get(node.0 as usize)?.address
    }

    /// The node that serves `drive` now.
    pub fn server_of(&self, drive: DriveId, now: Instant) -> Result<(NodeId, Address), FsError> {
        let drive = self.drive(drive)?;
        let node = self.node(drive.node);
        let address = node.address.filter(|_| node.is_up(now)).ok_or(FsError::Wait)?;
        match drive.report.map(|report| report.condition) {
            Some(DriveCondition::Healthy | DriveCondition::Full) => Ok((drive.node, address)),
            // The node is up and says that the only copy is out of reach: waiting would not end.
            Some(DriveCondition::Failed) | None => Err(FsError::Io),
        }
    }

    pub fn link_to(&self, drive: DriveId, now: Instant) -> Result<Link, FsError> {
        self.node(self.server_of(drive, now)?.0).link.clone().ok_or(FsError::Wait)
    }

    pub fn is_full(&self, drive: DriveId) -> bool {
        let report = self.drives.get(&drive).and_then(|drive| drive.report);
        report.is_some_and(|report| report.condition == DriveCondition::Full)
    }

    fn serving_drives(&self, now: Instant) -> impl Iterator<Item = (NodeId, DriveReport)> {
        let drives = self.nodes.iter().filter(move |node| node.is_up(now)).flat_map(|node| &node.drives);
        drives
            .filter_map(|id| self.drives.get(id).and_then(|drive| Some((drive.node, drive.report?))))
            .filter(|(_, report)| report.condition != DriveCondition::Failed)
    }

    /// A drive for a new segment, or for reading a hole if `wanted_bytes` is zero.
    pub fn place(
        &self,
        file: FileId,
        segment: SegmentIndex,
        wanted_bytes: u64,
        now: Instant,
    ) -> Result<DriveId, FsError> {
        let candidates: Vec<_> = self
            .serving_drives(now)
            .filter(|(_, report)| wanted_bytes == 0 || report.condition == DriveCondition::Healthy)
            .map(|(node, report)| Candidate { node, drive: report.drive, free_bytes: report.free_bytes })
            .collect();
        place(&candidates, file, segment, wanted_bytes).ok_or_else(|| {
            let one_may_return =
                self.nodes.iter().any(|node| !node.is_up(now) && !node.lease_has_lapsed(now));
            if self.serving_drives(now).next().is_some() && !one_may_return {
                FsError::NoSpace
            } else {
                FsError::Wait
            }
        })
    }

    /// The space of the drives that serve, each file system counted once.
    pub fn capacity(&self, now: Instant) -> Capacity {
        let mut counted = HashSet::new();
        let reports = self.serving_drives(now).map(|(_, report)| report);
        reports.filter(|report| counted.insert(report.filesystem)).fold(Capacity::default(), |sum, report| {
            Capacity {
                total_bytes: sum.total_bytes.saturating_add(report.total_bytes),
                free_bytes: sum.free_bytes.saturating_add(report.free_bytes),
            }
        })
    }

    /// Has the nodes refuse the handles of earlier terms, and says whether all do by now.
    pub fn fence_earlier_terms(&mut self, now: Instant) -> bool {
        self.floor.send_if_modified(|floor| std::mem::replace(floor, self.term_start) != self.term_start);
        self.nodes.iter().all(|node| node.floor == self.term_start || node.lease_has_lapsed(now))
    }

    /// The nodes that have been silent for a whole lease, each once since the last call.
    pub fn take_lapsed(&mut self, now: Instant) -> Vec<NodeId> {
        let mut lapsed = Vec::new();
        for (id, node) in (0..).zip(&mut self.nodes) {
            if now > node.heard_at + LEASE && node.address.take().is_some() {
                tracing::warn!(node = ?node.name, "a data server is down: its lease ran out");
                node.serving = false;
                node.link.take().inspect(|link| link.connection().close());
                lapsed.push(NodeId(id));
            }
        }
        lapsed
    }
}
