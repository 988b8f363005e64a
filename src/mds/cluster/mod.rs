//! The data servers: who they are, whether they serve, and the changes that they still owe.
//!
//! A data server serves only under a lease. So a fence counts as in force once the drive has
//! acknowledged it *or* its node's lease has run out, provided that the node gets no new lease before
//! it has caught up. That is why a dead node never holds up a truncate or a lock.

mod courier;
mod duty;
mod info;
mod intents;
mod join;
mod metadata_drives;
mod placing;
mod report;
mod roll_call;
mod service;
mod space;
mod tiers;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use fanfs_control::{Advertised, DriveCondition, DriveReport, DriveUuid, HEARTBEAT_INTERVAL, LEASE, Link};
use fanfs_layout::{DriveId, Epoch, Term, Tier};
use fanfs_rpc::LogLimit;
use fanfs_rt::rng::HashSet;
use fanfs_rt::watch;
use fanfs_xdr::xdr_struct;
use ipnet::IpNet;
use tokio::sync::Notify;
use tokio::time::Instant;

pub use self::duty::Duty;
pub use self::intents::Fence;
pub use self::metadata_drives::Fitness;
pub use self::roll_call::RollCall;
use self::tiers::Outlook;
pub use self::tiers::{Room, Zone};
use super::error::FsError;
use super::tables::{Table, Tables};

/// A node that has been silent for this long gets no new clients: a client caught in its first
/// connection to a dead node waits a minute, and no recall frees it.
const SILENCE_MAX: Duration = HEARTBEAT_INTERVAL.saturating_mul(3);
/// Covers clocks that run at different rates.
const LEASE_MARGIN: Duration = Duration::from_millis(100);

/// A node's place in [`Cluster::nodes`]. It holds for one term.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(pub u32);

xdr_struct! {
    struct DriveRecord {
        id: DriveId,
        uuid: DriveUuid,
        node: String,
        path: String,
        failure_domain: String,
        tier: Tier,
        duty: Duty,
        /// Its copies no longer count, and are made anew.
        is_given_up: bool,
        /// The ranks of its objects may be out of date.
        needs_survey: bool,
    }
}

impl DriveRecord {
    fn store(&self, tables: &mut Tables) {
        tables.put(&Table::Drive.key().number(self.id.0), self);
    }
}

/// Whether a drive can be used now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Serving,
    /// Its node is silent, but may still hold a lease. That is settled within seconds.
    Unsure,
    Away,
    /// Its node is up and says that it is out of order, or it has been removed. Waiting would not end.
    Failed,
}

impl Reach {
    /// Then every fence on it is in force.
    pub fn is_gone(self) -> bool {
        matches!(self, Self::Away | Self::Failed)
    }
}

struct Drive {
    record: DriveRecord,
    node: NodeId,
    /// The last heartbeat's figures; `None` if the node runs without this drive or has not been heard.
    report: Option<DriveReport>,
    outlook: Outlook,
    /// Every intent up to here is acknowledged.
    applied: Epoch,
    /// Intents up to here were taken to be in force unacknowledged, so a new lease waits for them.
    excused: Epoch,
    intents_queued: Arc<Notify>,
    served_at: Instant,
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
    /// When it was first granted a lease over its present link.
    serving_since: Option<Instant>,
    local_clients: Vec<IpNet>,
    /// It has been out of service, and the layouts that name it have yet to be recalled.
    is_lost: bool,
    /// It has had a drive in use during this term.
    was_in_use: bool,
    asked: watch::Sender<RollCall>,
    answered: RollCall,
    clock_offset_seconds: i64,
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
        self.serving_since.is_some() && now < self.leased_at + SILENCE_MAX
    }

    /// Whether it has served for a while, so that a failure to reach it is not its own.
    fn is_steady(&self, now: Instant) -> bool {
        self.is_up(now) && self.serving_since.is_some_and(|since| now > since + LEASE)
    }

    /// After a silence that nobody noticed, because this server was stopped as well, it counts as lost all the same.
    fn note_heard(&mut self, now: Instant) {
        self.is_lost |= self.address.is_some() && now > self.heard_at + LEASE;
        self.heard_at = now;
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
    /// not noticed the restart can still flush.
    floor: watch::Sender<Epoch>,
    /// Clients' handles below it are from before the exports last took something away.
    revoked_below: Epoch,
    /// The last one given to an intent. New handles carry it.
    epoch: Epoch,
    last_roll_call: RollCall,
    /// Drives whose objects the mover has to rank afresh.
    unsurveyed: BTreeSet<DriveId>,
    has_default_tier: bool,
    /// Whether a drive that another store formatted has asked to join.
    has_met_foreign_drives: bool,
    began_at: Instant,
    refusals: LogLimit,
    /// Pairs of nodes that cannot reach each other, and since when.
    broken_pairs: BTreeMap<(NodeId, NodeId), Instant>,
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
            revoked_below: Epoch::default(),
            epoch: term_start,
            last_roll_call: RollCall::default(),
            unsurveyed: BTreeSet::new(),
            has_default_tier: false,
            has_met_foreign_drives: false,
            began_at: now,
            refusals: LogLimit::default(),
            broken_pairs: BTreeMap::new(),
        };
        for record in tables.all(&Table::Drive.key())? {
            cluster.add_drive(record, now);
        }
        cluster.note_tiers();
        Ok(cluster)
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// Has the data servers refuse the handles that clients were given below `epoch`, from their next heartbeat on.
    pub fn revoke_handles_below(&mut self, epoch: Epoch) {
        self.revoked_below = epoch;
    }

    pub fn revoked_below(&self) -> Epoch {
        self.revoked_below
    }

    pub fn is_of_this_term(&self, epoch: Epoch) -> bool {
        epoch >= self.term_start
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

    /// Whether a node that clients may still be calling does not serve. One that has been removed since counts too.
    pub fn has_absent_node(&self, now: Instant) -> bool {
        self.nodes.iter().any(|node| node.was_in_use && !node.is_up(now))
    }

    pub fn is_steady(&self, node: NodeId, now: Instant) -> bool {
        self.nodes.get(node.0 as usize).is_some_and(|node| node.is_steady(now))
    }

    pub fn address(&self, node: NodeId) -> Option<Address> {
        self.nodes.get(node.0 as usize)?.address
    }

    /// Each node that has a drive, with its link and address while it is up.
    pub fn members(&self, now: Instant) -> impl Iterator<Item = (&str, Option<(&Link, Address)>)> {
        let members = self.nodes.iter().filter(|node| !node.drives.is_empty());
        members.map(move |node| {
            (&node.name[..], node.link.as_ref().zip(node.address).filter(|_| node.is_up(now)))
        })
    }

    pub fn describe(&self, drive: DriveId) -> String {
        match self.drives.get(&drive) {
            Some(Drive { record, .. }) => format!("drive {:?} of node {:?}", record.path, record.node),
            None => format!("the unknown drive {}", drive.0),
        }
    }

    pub fn reach(&self, drive: DriveId, now: Instant) -> Reach {
        let Some(drive) = self.drives.get(&drive).filter(|drive| drive.record.duty != Duty::Removed) else {
            return Reach::Failed;
        };
        let node = self.node(drive.node);
        match drive.report.map(|report| report.condition) {
            _ if node.lease_has_lapsed(now) => Reach::Away,
            _ if !node.is_up(now) => Reach::Unsure,
            Some(DriveCondition::Healthy | DriveCondition::Full) => Reach::Serving,
            Some(DriveCondition::Failed) | None => Reach::Failed,
        }
    }

    /// The node that serves `drive` now.
    pub fn server_of(&self, drive: DriveId, now: Instant) -> Result<(NodeId, Address), FsError> {
        let node = self.drive(drive)?.node;
        let address = self.node(node).address.filter(|_| self.reach(drive, now) == Reach::Serving);
        address.map(|address| (node, address)).ok_or(FsError::Wait)
    }

    /// Where the node of `from` finds `to`, unless it has that drive itself.
    pub fn peer_address(
        &self,
        from: DriveId,
        to: DriveId,
        now: Instant,
    ) -> Result<Option<SocketAddr>, FsError> {
        let ((node, address), reached) =
            (self.server_of(to, now)?, self.link_to(from, now)?.connection().local());
        Ok((node != self.drive(from)?.node).then(|| address.for_client(reached.ip())))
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

    /// The space of the drives that serve, each file system counted once.
    pub fn capacity(&self, now: Instant) -> Capacity {
        let mut counted = HashSet::default();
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

    /// The nodes that have stopped or been silent for a whole lease, each once since the last call.
    pub fn take_lost_nodes(&mut self, now: Instant) -> Vec<NodeId> {
        let mut lost = Vec::new();
        for (id, node) in (0..).zip(&mut self.nodes) {
            if now > node.heard_at + LEASE && node.address.take().is_some() {
                tracing::warn!(node = ?node.name, "a data server is down: its lease ran out");
                (node.serving_since, node.is_lost) = (None, true);
                node.link.take().inspect(|link| link.connection().close());
            }
            if std::mem::take(&mut node.is_lost) {
                lost.push(NodeId(id));
            }
        }
        lost
    }
}
