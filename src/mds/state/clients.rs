//! The table of client ids (RFC 8881 section 18.35), and the end of a client.
//!
//! A silent client keeps its state until someone needs it. It is then *expelled*: it loses its sessions at once, and is
//! queued for the layer above, which fences its writes before anything passes on.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use crossbeam_utils::CachePadded;
use fanfs_layout::Term;
use fanfs_rpc::LogLimit;
use fanfs_rt::rng::HashMap;
use fanfs_xdr::nfs4::{ClientId, SessionId, Status};
use futures_util::stream::BoxStream;
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::warn;

use super::client::{Client, ClientStatus, Introduction, Kind};
use super::file_state::Serial;
use super::sessions::{SLOTS_MAX, Session};
use crate::limits::ServerLimits;
use crate::queue::Queue;
use crate::sharded::Sharded;

pub const SERVER_NAME: &str = concat!("fanfs ", env!("CARGO_PKG_VERSION"));

/// A silent client's opens keep deleted files' space and stop sealing, so courtesy has an end.
const COURTESY: Duration = Duration::from_secs(24 * 3600);

/// A client that has held nothing for this long is not waited for after a restart. An idle Linux client
/// would take up to two thirds of a lease to notice one.
const STATELESS_BEFORE_UNRECORDED: Duration = Duration::from_secs(5);

/// How many pairs of addresses are remembered. Beyond that, the oldest is forgotten.
const ALIASES_MAX: usize = 262_144;

/// The client ids of one owner, which is one machine and has a new id each time it boots.
#[derive(Clone, Default)]
pub(super) struct Incarnations {
    pub confirmed: Option<Arc<Client>>,
    pub unconfirmed: Option<Arc<Client>>,
}

/// The clients by id and by owner. Its lock is taken to mount and unmount, and by no call within a session.
pub(super) struct Registry {
    pub by_id: BTreeMap<ClientId, Arc<Client>>,
    pub by_owner: HashMap<Bytes, Incarnations>,
    /// Pairs of an address from which a machine calls data servers, and the other one that this server sees. They are
    /// not kept by client, since a machine that mounts again is a new one.
    aliases: LruCache<(IpAddr, IpAddr), ()>,
    pub last_mount_at: Instant,
}

pub struct Clients {
    term: Term,
    lease: Duration,
    limits: ServerLimits,
    last_serial: CachePadded<AtomicU64>,
    pub(super) registry: Mutex<Registry>,
    pub(super) sessions: Sharded<HashMap<SessionId, Arc<Session>>>,
    pub(super) slot_count: AtomicUsize,
    counts: CachePadded<[AtomicUsize; Kind::NAMED.len()]>,
    expelled: Queue<Arc<Client>>,
    clash_warning: LogLimit,
}

pub struct Exchanged {
    pub client: Arc<Client>,
    pub sequence: u32,
    pub is_confirmed: bool,
}

/// What a look at every client has found to do.
#[derive(Default)]
pub struct SweptClients {
    /// The clients that hold nothing, and need not be waited for after a restart.
    pub idle: Vec<Arc<Client>>,
    /// The clients that have been told of revoked delegations for a whole lease. Linux cannot name one whose
    /// DELEGRETURN met a deleted file, and would start a recovery with every call.
    pub heedless: Vec<Arc<Client>>,
}

impl Clients {
    pub(super) fn new(term: Term, lease: Duration, limits: ServerLimits, now: Instant) -> Self {
        let registry = Registry {
            by_id: BTreeMap::new(),
            by_owner: HashMap::default(),
            aliases: LruCache::new(ALIASES_MAX),
            last_mount_at: now,
        };
        Self {
            term,
            lease,
            limits,
            last_serial: CachePadded::default(),
            registry: registry.into(),
            sessions: Sharded::default(),
            slot_count: AtomicUsize::new(0),
            counts: Default::default(),
            expelled: Queue::default(),
            clash_warning: LogLimit::default(),
        }
    }

    pub fn lease(&self) -> Duration {
        self.lease
    }

    pub(super) fn next_serial(&self) -> Serial {
        Serial { term: self.term.0, number: self.last_serial.fetch_add(1, Ordering::Relaxed) + 1 }
    }

    pub fn get(&self, id: ClientId) -> Option<Arc<Client>> {
        self.registry.lock().by_id.get(&id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Client>> {
        self.registry.lock().by_id.values().cloned().collect()
    }

    /// Gives the clients that a server would wait for after a restart.
    pub fn recorded(&self) -> Vec<Arc<Client>> {
        self.all().into_iter().filter(|client| client.status().recorded_at.is_some()).collect()
    }

    pub(super) fn count(&self, kind: Kind) -> usize {
        self.counts[kind as usize].load(Ordering::Relaxed)
    }

    pub(super) fn recount(&self, status: &mut ClientStatus, kind: Kind, before: usize, after: usize) {
        status.counts[kind as usize] = status.counts[kind as usize] + after - before;
        self.counts[kind as usize].fetch_add(after.wrapping_sub(before), Ordering::Relaxed);
    }

    pub(super) fn has_room(&self, client: &Client, kind: Kind) -> bool {
        self.count(kind) < self.limits.entries
            && client.status().counts[kind as usize] < self.limits.entries_per_client
    }

    /// Says whether a table is nearly full, so that silent clients can no longer be indulged.
    pub(super) fn is_crowded(&self) -> bool {
        self.slot_count.load(Ordering::Relaxed) > SLOTS_MAX / 8 * 7
            || Kind::NAMED.iter().any(|&(kind, _)| self.count(kind) > self.limits.entries / 8 * 7)
    }

    /// Answers EXCHANGE_ID, by the cases of RFC 8881 section 18.35.4. NFS4ERR_DELAY lasts until a client has gone.
    pub fn exchange_id(
        &self,
        asker: Introduction,
        is_update: bool,
        now: Instant,
    ) -> Result<Exchanged, Status> {
        let mut registry = self.registry.lock();
        let incarnations = registry.by_owner.get(asker.owner).cloned().unwrap_or_default();
        if let Some(known) = incarnations.confirmed {
            let is_silent = known.is_silent(now);
            // With the same verifier it is one machine, at another of its addresses.
            if !is_silent && known.verifier != asker.verifier {
                self.warn_of_clash(&known, asker.address);
            }
            let (sequence, is_unused) = {
                let status = known.status();
                (
                    status.create_sequence.wrapping_add(1),
                    status.sessions.is_empty() && status.entries.is_empty(),
                )
            };
            match (known.principal == asker.principal, known.verifier == asker.verifier) {
                _ if known.is_expelled() => return Err(Status::Delay),
                (true, true) => return Ok(Exchanged { client: known, sequence, is_confirmed: true }),
                (false, _) if is_update => return Err(Status::Perm),
                (true, false) if is_update => return Err(Status::NotSame),
                // It has rebooted. The old incarnation goes when the new one is confirmed.
                (true, false) => {}
                (false, _) if is_silent || is_unused => {
                    self.expel(&known);
                    return Err(Status::Delay);
                }
                (false, _) => return Err(Status::ClientIdInUse),
            }
        }
        if is_update {
            return Err(Status::NoEnt);
        }
        if let Some(unconfirmed) = incarnations.unconfirmed {
            registry.remove(&unconfirmed);
        }
        if registry.by_id.len() >= self.limits.clients {
            drop(registry);
            if let Some(silent) = self.longest_silent(now) {
                self.expel_silent(&silent, now);
            }
            return Err(Status::Delay);
        }
        // A client only compares its id with others, so a 24-bit term leaves room enough for the serial.
        let client = Arc::new(Client::new(
            ClientId(u64::from(self.term.0) << 40 ^ self.next_serial().number),
            asker,
            self.lease,
            now,
        ));
        registry.by_owner.entry(client.owner.clone()).or_default().unconfirmed = Some(client.clone());
        registry.by_id.insert(client.id, client.clone());
        Ok(Exchanged { client, sequence: 1, is_confirmed: false })
    }

    fn warn_of_clash(&self, known: &Client, address: IpAddr) {
        if known.address != address && self.clash_warning.allows() {
            warn!(
                "the clients at {} and {address} both call themselves \"{}\" and will destroy each other's opens and locks: \
                 give each its own host name, or its own nfs.nfs4_unique_id",
                known.address,
                known.owner.escape_ascii()
            );
        }
    }

    /// Answers DESTROY_CLIENTID by expelling the client.
    pub fn destroy(&self, id: ClientId) -> Result<(), Status> {
        let registry = self.registry.lock();
        let client =
            registry.by_id.get(&id).filter(|client| !client.is_expelled()).ok_or(Status::StaleClientId)?;
        let status = client.status();
        // Linux forgets unused layouts without a word, so those alone do not make it busy.
        if !status.sessions.is_empty() || status.entries.len() > status.counts[Kind::Layout as usize] {
            return Err(Status::ClientIdBusy);
        }
        drop(status);
        self.expel(client);
        Ok(())
    }

    /// Begins to take a client's state away. Doing so again changes nothing.
    pub fn expel(&self, client: &Arc<Client>) {
        self.expel_if(client, |_| true);
    }

    /// Expels a client that was found silent at `now`, unless it has renewed its lease since.
    pub(super) fn expel_silent(&self, client: &Arc<Client>, now: Instant) {
        self.expel_if(client, |status| now > status.renewed_at + self.lease);
    }

    fn expel_if(&self, client: &Arc<Client>, is_due: impl FnOnce(&ClientStatus) -> bool) {
        let mut status = client.status();
        if !is_due(&status) || client.is_expelled.swap(true, Ordering::AcqRel) {
            return;
        }
        let sessions = std::mem::take(&mut status.sessions);
        drop(status);
        for (session, _) in sessions {
            self.remove_session(session);
        }
        self.expelled.push(client.clone());
    }

    /// Gives the clients that have been expelled, as they come.
    pub fn expelled(&self) -> BoxStream<'_, Arc<Client>> {
        self.expelled.stream()
    }

    /// Forgets an expelled client that holds nothing any more.
    pub fn remove(&self, client: &Client) {
        self.registry.lock().remove(client);
    }

    pub(super) fn longest_silent(&self, now: Instant) -> Option<Arc<Client>> {
        self.all()
            .into_iter()
            .min_by_key(|client| client.status().renewed_at)
            .filter(|client| client.is_silent(now))
    }

    /// Expels the clients that have been silent for too long, and gives those that need a transaction.
    pub fn sweep(&self, in_grace: bool, now: Instant) -> SweptClients {
        // While clients are still arriving a job is starting, and the first are about to open files.
        let are_arriving = in_grace || now < self.registry.lock().last_mount_at + STATELESS_BEFORE_UNRECORDED;
        let idle_allowance = if are_arriving { self.lease } else { STATELESS_BEFORE_UNRECORDED };
        let (mut swept, is_crowded) = (SweptClients::default(), self.is_crowded());
        for client in self.all() {
            let mut status = client.status();
            let (silence, is_stateless) =
                (now.saturating_duration_since(status.renewed_at), status.entries.is_empty());
            let is_idle = is_stateless && status.recorded_at.is_some_and(|at| now > at + idle_allowance);
            let is_heedless = status.revoked > 0
                && status.told_of_loss_at.is_some_and(|at| status.renewed_at > at + self.lease);
            shrink(&mut status.entries);
            drop(status);
            if silence > if is_stateless || is_crowded { self.lease } else { COURTESY } {
                self.expel_silent(&client, now);
            } else if is_idle {
                swept.idle.push(client);
            } else if is_heedless {
                swept.heedless.push(client);
            }
        }
        swept
    }

    pub fn note_alias(&self, alias: IpAddr, address: IpAddr) {
        if alias != address {
            self.registry.lock().aliases.insert((alias, address), ());
        }
    }

    /// Gives the clients on the machine that a data server sees at `address`.
    pub fn on_machine(&self, address: IpAddr) -> Vec<Arc<Client>> {
        let registry = self.registry.lock();
        registry
            .by_id
            .values()
            .filter(|it| it.address == address || registry.aliases.contains_key(&(address, it.address)))
            .cloned()
            .collect()
    }
}

impl Registry {
    fn remove(&mut self, client: &Client) {
        self.by_id.remove(&client.id);
        let Some(Incarnations { confirmed, unconfirmed }) = self.by_owner.remove(&client.owner) else {
            return;
        };
        let [confirmed, unconfirmed] =
            [confirmed, unconfirmed].map(|it| it.filter(|other| other.id != client.id));
        if confirmed.is_some() || unconfirmed.is_some() {
            self.by_owner.insert(client.owner.clone(), Incarnations { confirmed, unconfirmed });
        }
    }
}

/// Hands back the memory of a table that has been much larger.
pub(super) fn shrink<K: Eq + std::hash::Hash, V>(table: &mut HashMap<K, V>) {
    if table.capacity() > 1024.max(8 * table.len()) {
        table.shrink_to(2 * table.len());
    }
}
