//! What clients hold: sessions, opens, locks, delegations and layouts.
//!
//! None of it is stored, only the names of the clients that hold some; after a restart they reclaim it
//! ([`grace`]). A client that falls silent keeps everything until another needs it ([`expiry`]).

mod back_channel;
mod callbacks;
mod census;
mod clients;
mod closing;
mod delegations;
mod doubts;
mod expiry;
mod file_writers;
mod grace;
mod holdings;
mod implementation;
mod layouts;
mod locks;
mod opens;
mod ranges;
mod reach;
mod sessions;
mod slots;
mod writers;

use std::time::Duration;

use bytes::Bytes;
use fanfs_layout::{FileId, Term, WriterId};
use fanfs_rpc::LogLimit;
use fanfs_rt::rng::{HashMap, HashSet};
use fanfs_store::Sequence;
use fanfs_xdr::nfs4::{ClientId, SessionId};
use hashlink::LruCache;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;

pub use self::callbacks::Callback;
pub use self::census::Listing;
use self::clients::{Client, Incarnations};
pub use self::clients::{Principal, SERVER_NAME};
pub use self::delegations::{DelegationKind, Offer, Use};
use self::doubts::Doubts;
use self::grace::Grace;
pub use self::holdings::Owner;
use self::holdings::{Entry, FileState, Serial, Tally};
pub use self::implementation::Fallback;
pub use self::layouts::Granting;
pub use self::opens::Share;
pub use self::ranges::Span;
use self::reach::Aliases;
use self::sessions::Session;
pub use self::sessions::{CallId, Request, Sequenced, Turn};
pub use self::writers::WriterRights;
use super::error::FsError;
use super::tables::Tables;
use super::volume::Volume;

// Tests get limits that they can reach.
const CLIENTS_MAX: usize = if cfg!(test) { 64 } else { 32_768 };
const SESSIONS_PER_CLIENT_MAX: usize = 16;
const SLOTS_PER_SESSION_MAX: u32 = 256;
/// Over all sessions. A slot holds its last reply, which is typically 300 bytes.
const SLOTS_MAX: usize = 1 << 20;
/// Of each kind of state, over all clients. An entry takes about 500 bytes.
const ENTRIES_MAX: usize = if cfg!(test) { 384 } else { 1 << 21 };
/// Of each kind, so that one client cannot use up the table.
const ENTRIES_PER_CLIENT_MAX: usize = if cfg!(test) { 256 } else { 1 << 18 };
const CONTENDED_FILES_MAX: usize = 65_536;

pub struct State {
    term: Term,
    lease: Duration,
    last_serial: u64,
    clients: HashMap<ClientId, Client>,
    owners: HashMap<Bytes, Incarnations>,
    sessions: HashMap<SessionId, Session>,
    slot_count: usize,
    entries: HashMap<Serial, Entry>,
    files: HashMap<FileId, FileState>,
    tally: Tally,
    last_writer: WriterId,
    doubts: Doubts,
    aliases: Aliases,
    /// The files that someone waits to lock.
    awaited: HashSet<FileId>,
    /// At least as many as there are; each sweep makes it exact.
    waiter_count: usize,
    /// The delegations that have been recalled. A sweep drops those that are gone.
    recalled: HashSet<Serial>,
    /// When each file's delegation was last recalled.
    contended: LruCache<FileId, Instant>,
    layouts_swept_at: Instant,
    grace: Option<Grace>,
    last_mount_at: Instant,
    /// The commit that last took a client's right to reclaim.
    last_forfeit: Sequence,
    /// Unbounded, but a callback is queued at most once for each entry or waiter.
    callbacks: UnboundedSender<Callback>,
    clash_warning: LogLimit,
}

impl State {
    pub fn load(
        tables: &mut Tables,
        volume: &Volume,
        lease: Duration,
        callbacks: UnboundedSender<Callback>,
        now: Instant,
    ) -> Result<Self, FsError> {
        Ok(Self {
            term: volume.term,
            lease,
            last_serial: 0,
            clients: HashMap::default(),
            owners: HashMap::default(),
            sessions: HashMap::default(),
            slot_count: 0,
            entries: HashMap::default(),
            files: HashMap::default(),
            tally: Tally::default(),
            last_writer: WriterId(0),
            doubts: Doubts::default(),
            aliases: Aliases::default(),
            awaited: Default::default(),
            waiter_count: 0,
            recalled: Default::default(),
            last_mount_at: now,
            last_forfeit: Sequence::default(),
            contended: LruCache::new(CONTENDED_FILES_MAX),
            layouts_swept_at: now,
            grace: Grace::begin(tables, volume, now)?,
            callbacks,
            clash_warning: LogLimit::default(),
        })
    }

    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    pub fn client_count(&self) -> usize {
        self.clients.values().filter(|client| client.confirmed).count()
    }

    /// The size of every table, by name.
    pub fn census(&self) -> impl Iterator<Item = (&'static str, usize)> {
        [("clients", self.clients.len()), ("sessions", self.sessions.len()), ("doubts", self.doubt_count())]
            .into_iter()
            .chain(self.tally.named())
    }

    /// A table is nearly full, so silent clients can no longer be indulged.
    fn is_crowded(&self) -> bool {
        self.slot_count > SLOTS_MAX / 8 * 7
            || self.tally.named().any(|(_, count)| count > ENTRIES_MAX / 8 * 7)
    }

    /// The size of the indexes behind those tables.
    #[cfg(any(test, feature = "sim"))]
    pub fn index_census(&self) -> [(&'static str, usize); 7] {
        [
            ("owners", self.owners.len()),
            ("slots", self.slot_count),
            ("entries", self.entries.len()),
            ("files", self.files.len()),
            ("awaited", self.awaited.len()),
            ("waiters", self.waiter_count),
            ("recalled", self.recalled.len()),
        ]
    }

    /// Hands back the memory of tables that have been much larger.
    fn shrink(&mut self) {
        fn trim<K: Eq + std::hash::Hash, V>(table: &mut HashMap<K, V>) {
            if table.capacity() > 1024.max(8 * table.len()) {
                table.shrink_to(2 * table.len());
            }
        }
        trim(&mut self.clients);
        trim(&mut self.owners);
        trim(&mut self.sessions);
        trim(&mut self.entries);
        trim(&mut self.files);
    }
}
