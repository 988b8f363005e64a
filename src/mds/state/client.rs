//! One client id: a machine from one boot to the next (RFC 8881 section 2.4).

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use crossbeam_utils::CachePadded;
use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;
use fanfs_xdr::nfs4::{ClientId, CreateSessionOk, SessionId, StateId, Verifier};
use hashlink::LruCache;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::back_channel::BackChannel;
use super::file_state::Serial;
use super::implementation::Fallback;
use crate::cluster::NodeId;
use crate::schema::{CLIENTS, Row};

/// How many of a client's opens are remembered, which is just under the 5,000 delegations beyond which Linux returns one with every close.
const RECENT_OPENS_MAX: usize = 4096;

/// Who set a client id up: the uid, if the call had one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Principal(pub Option<u32>);

/// How long a client that could not reach a node writes through this server instead. Linux shuns a device for as long.
const UNREACHABLE_TIME: Duration = Duration::from_secs(120);

/// A kind of state, which has a limit of its own.
#[derive(Clone, Copy)]
pub enum Kind {
    Open,
    LockOwner,
    LockRange,
    Delegation,
    Layout,
}

impl Kind {
    /// Each kind, with its name in the metrics.
    pub const NAMED: [(Self, &str); 5] = [
        (Self::Open, "opens"),
        (Self::LockOwner, "lock_owners"),
        (Self::LockRange, "locks"),
        (Self::Delegation, "delegations"),
        (Self::Layout, "layouts"),
    ];
}

pub struct Client {
    pub id: ClientId,
    pub owner: Bytes,
    /// A digest of `owner` and `verifier`, which outlasts a restart of the server.
    pub incarnation: [u8; 16],
    pub address: IpAddr,
    pub(super) verifier: Verifier,
    pub(super) principal: Principal,
    /// The row that lets the client reclaim. Its lock is held by every transaction that gives the client state.
    pub(super) row: Row<Bytes>,
    lease: Duration,
    /// When the client sent RECLAIM_COMPLETE.
    pub(super) reclaimed_at: OnceLock<Instant>,
    /// The client has lost its sessions, and loses its state once its writes are fenced.
    pub(super) is_expelled: AtomicBool,
    /// Every call changes this, and reads the other fields.
    status: CachePadded<Mutex<ClientStatus>>,
}

pub(super) struct ClientStatus {
    pub is_confirmed: bool,
    pub renewed_at: Instant,
    /// The sequence id of the client's last CREATE_SESSION, and the reply to that.
    pub create_sequence: u32,
    pub create_reply: Option<CreateSessionOk>,
    pub sessions: Vec<(SessionId, Arc<BackChannel>)>,
    /// When the client last took state, as long as the store has its name.
    pub recorded_at: Option<Instant>,
    /// The file of each of the client's stateids.
    pub entries: HashMap<Serial, FileId>,
    pub counts: [usize; Kind::NAMED.len()],
    /// How much file data the client has sent through this server.
    pub proxied_bytes: u64,
    /// How many of its entries are revoked delegations, and when SEQUENCE first told it of the latest.
    pub revoked: usize,
    pub told_of_loss_at: Option<Instant>,
    pub recently_opened: LruCache<FileId, ()>,
    /// The nodes that the client could not reach, and until when it is given no write layouts on each.
    unreachable: BTreeMap<NodeId, Instant>,
    fallback: Fallback,
    /// How many files in a row the client has opened for writing and left empty.
    empty_files: u32,
}

/// What a machine says of itself in EXCHANGE_ID.
#[derive(Clone, Copy)]
pub struct Introduction<'a> {
    pub owner: &'a [u8],
    pub verifier: Verifier,
    pub principal: Principal,
    pub address: IpAddr,
}

impl Client {
    pub(super) fn new(
        id: ClientId,
        Introduction { owner, verifier, principal, address }: Introduction,
        lease: Duration,
        now: Instant,
    ) -> Self {
        let status = ClientStatus {
            is_confirmed: false,
            renewed_at: now,
            create_sequence: 0,
            create_reply: None,
            sessions: Vec::new(),
            recorded_at: None,
            entries: HashMap::default(),
            counts: Default::default(),
            proxied_bytes: 0,
            revoked: 0,
            told_of_loss_at: None,
            recently_opened: LruCache::new(RECENT_OPENS_MAX),
            unreachable: BTreeMap::new(),
            fallback: Fallback::default(),
            empty_files: 0,
        };
        let mut incarnation = [0; 16];
        blake3::Hasher::new().update(&verifier.0).update(owner).finalize_xof().fill(&mut incarnation);
        Self {
            id,
            incarnation,
            owner: Bytes::copy_from_slice(owner),
            address,
            verifier,
            principal,
            row: CLIENTS.at(owner),
            lease,
            reclaimed_at: OnceLock::new(),
            is_expelled: AtomicBool::new(false),
            status: Mutex::new(status).into(),
        }
    }

    pub(super) fn status(&self) -> MutexGuard<'_, ClientStatus> {
        self.status.lock()
    }

    pub fn is_expelled(&self) -> bool {
        self.is_expelled.load(Ordering::Acquire)
    }

    pub fn is_silent(&self, now: Instant) -> bool {
        self.is_expelled() || now > self.status().renewed_at + self.lease
    }

    /// Renews the lease. A call that is held counts for that too (RFC 8881 section 8.3).
    pub fn renew(&self, now: Instant) {
        self.status().renewed_at = now;
    }

    pub fn reclaimed_at(&self) -> Option<Instant> {
        self.reclaimed_at.get().copied()
    }

    pub fn fallback(&self) -> Fallback {
        self.status().fallback
    }

    pub fn set_fallback(&self, fallback: Fallback) {
        self.status().fallback = fallback;
    }

    pub fn empty_files(&self) -> u32 {
        self.status().empty_files
    }

    /// Notes that the client has closed a file that it could write.
    pub fn note_closed(&self, is_empty: bool) {
        let empty_files = &mut self.status().empty_files;
        *empty_files = if is_empty { empty_files.saturating_add(1) } else { 0 };
    }

    pub fn note_proxied(&self, bytes: u64) {
        self.status().proxied_bytes += bytes;
    }

    /// Gives the files of which the client holds anything.
    pub fn files(&self) -> BTreeSet<FileId> {
        let files: Vec<_> = self.status().entries.values().copied().collect();
        files.into_iter().collect()
    }

    pub fn file_of(&self, stateid: StateId) -> Option<FileId> {
        self.status().entries.get(&Serial::of(stateid)).copied()
    }

    pub fn back_channel(&self) -> Option<Arc<BackChannel>> {
        self.status().sessions.iter().rev().map(|(_, back)| back).find(|back| back.is_up()).cloned()
    }

    pub fn note_unreachable(&self, node: NodeId, now: Instant) {
        let unreachable = &mut self.status().unreachable;
        unreachable.retain(|_, &mut until| now < until);
        unreachable.insert(node, now + UNREACHABLE_TIME);
    }

    /// Says whether writes that the client sent to `node` would probably fail, and be left dirty.
    pub fn cannot_reach(&self, node: NodeId, now: Instant) -> bool {
        self.status().unreachable.get(&node).is_some_and(|&until| now < until)
    }

    pub fn cannot_reach_some(&self, now: Instant) -> bool {
        self.status().unreachable.values().any(|&until| now < until)
    }
}
