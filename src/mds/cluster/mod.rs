//! The data servers: who they are, whether they serve, and the changes that they still owe.
//!
//! The [`map`] of nodes and drives is immutable, and is replaced by an [`edit`]. What heartbeats tell lies beside it,
//! in a [`status`] for each node and drive with a lock of its own, so [`leases`] are renewed without a transaction.
//! A [`ClusterView`] answers questions about both.
//!
//! A data server serves only under a lease. So a fence counts as in force once the drive has acknowledged it *or* its
//! node's lease has run out, provided that the node gets no new lease before it has caught up. That is why a dead node
//! never holds up a truncate or a lock.

mod edit;
mod intents;
mod join;
mod leases;
mod map;
mod metadata_drives;
mod placement;
mod report;
mod roll_call;
mod space;
mod status;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use arc_swap::ArcSwap;
use fanfs_layout::{DriveId, Epoch, Term};
use fanfs_rpc::{ConnectionId, LogLimit};
use fanfs_rt::rng::HashMap;
use fanfs_rt::watch;
use fanfs_store::LeaderLease;
use parking_lot::Mutex;
use tokio::time::Instant;

pub use self::join::StoreFacts;
use self::map::ClusterMap;
pub use self::map::{NodeId, Zone};
pub use self::metadata_drives::Fitness;
pub use self::placement::{Room, Spot};
pub use self::roll_call::RollCall;
pub use self::status::{Address, Liveness};
pub use self::view::{ClusterView, Member};
use crate::error::FsError;
use crate::schema::{DRIVES, RESTORED};
use crate::sharded::Sharded;
use crate::txn::Txn;

pub struct Cluster {
    map: ArcSwap<ClusterMap>,
    /// The node that has joined on each connection.
    nodes_by_connection: Sharded<HashMap<ConnectionId, NodeId>>,
    /// Lower ids may have been given out by a store that is lost.
    first_new_drive: DriveId,
    term_start: Epoch,
    /// Handles below the floor are refused. It reaches `term_start` only as grace ends, so that a client which has
    /// not noticed the restart can still flush.
    floor: watch::Sender<Epoch>,
    /// Clients' handles below this epoch are from before the exports last took something away.
    revoked_below: AtomicU64,
    last_roll_call: AtomicU64,
    /// How often a heartbeat has brought a node back, or changed a drive's condition.
    liveness_changes: AtomicU64,
    /// The drives whose objects the mover has to give their priorities afresh.
    rescans: Mutex<BTreeSet<DriveId>>,
    /// The pairs of nodes that cannot reach each other, and since when.
    broken_pairs: ArcSwap<BTreeMap<(NodeId, NodeId), Instant>>,
    /// A drive that another store formatted has asked to join.
    has_met_foreign_drives: AtomicBool,
    began_at: Instant,
    refusals: LogLimit,
    leader_lease: LeaderLease,
}

impl Cluster {
    pub fn load(txn: &mut Txn, term: Term) -> Result<Self, FsError> {
        let (term_start, now) = (Epoch::first_of(term), txn.now());
        let records = txn.scan_all(&DRIVES.all())?;
        let rescans: BTreeSet<_> =
            records.iter().filter(|record| record.needs_rescan).map(|record| record.id).collect();
        let mut map = ClusterMap::default();
        for record in records {
            map.add_drive(record, term_start, now);
        }
        map.reindex();
        Ok(Self {
            map: ArcSwap::from_pointee(map),
            nodes_by_connection: Sharded::default(),
            first_new_drive: txn.get(&RESTORED.at(()))?.map_or(DriveId(1), |restored| restored.first_drive),
            term_start,
            floor: watch::Sender::new(Epoch::first_of(Term(term.0 - 1))),
            revoked_below: AtomicU64::new(0),
            last_roll_call: AtomicU64::new(0),
            liveness_changes: AtomicU64::new(0),
            rescans: rescans.into(),
            broken_pairs: ArcSwap::default(),
            has_met_foreign_drives: AtomicBool::new(false),
            began_at: now,
            refusals: LogLimit::default(),
            leader_lease: txn.db().commits().leader_lease().clone(),
        })
    }

    /// Gives the cluster as it is now. A view is for one transaction or one question, and is not kept over a wait.
    pub fn view(&self) -> ClusterView<'_> {
        self.view_at(self.leader_lease.now())
    }

    pub fn view_at(&self, now: Instant) -> ClusterView<'_> {
        ClusterView { cluster: self, map: self.map.load(), now }
    }

    /// Gives the time at which this term began.
    pub fn began_at(&self) -> Instant {
        self.began_at
    }

    pub fn has_met_foreign_drives(&self) -> bool {
        self.has_met_foreign_drives.load(Ordering::Relaxed)
    }

    pub fn is_of_this_term(&self, epoch: Epoch) -> bool {
        epoch >= self.term_start
    }

    /// Has the data servers refuse the handles that clients were given below `epoch`, from their next heartbeat on.
    pub fn revoke_handles_below(&self, epoch: Epoch) {
        self.revoked_below.fetch_max(epoch.0, Ordering::AcqRel);
    }

    pub fn revoked_below(&self) -> Epoch {
        Epoch(self.revoked_below.load(Ordering::Acquire))
    }

    /// Takes a drive whose objects are to get their priorities afresh. [`MapEdit::note_rescanned`] ends that.
    pub fn next_rescan(&self) -> Option<DriveId> {
        self.rescans.lock().pop_first()
    }

    pub fn has_rescans(&self) -> bool {
        !self.rescans.lock().is_empty()
    }
}
