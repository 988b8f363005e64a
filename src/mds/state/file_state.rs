//! What clients hold of one file: its stateids, and their indexes (RFC 8881 section 8.2).

use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;

use bytes::Buf;
use fanfs_xdr::nfs4::{ClientId, StateId, Status};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::callbacks::Callback;
use super::client::{Client, Kind};
use super::delegations::Delegation;
use super::doubts::Doubts;
use super::file_writers::FileWriters;
use super::layouts::Layout;
use super::locks::{ByteLock, Waiter};
use super::opens::{Open, Shares};
use super::{SharedMap, SharedSet};
use crate::export_id::ExportId;
use crate::txn::SmallMap;

/// The unchanging part of a stateid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Serial {
    pub(super) term: u32,
    pub(super) number: u64,
}

impl Serial {
    pub fn of(stateid: StateId) -> Self {
        let mut other = &stateid.other[..];
        Self { term: other.get_u32(), number: other.get_u64() }
    }

    pub(super) fn at(self, seqid: u32) -> StateId {
        let mut other = [0; 12];
        other[..4].copy_from_slice(&self.term.to_be_bytes());
        other[4..].copy_from_slice(&self.number.to_be_bytes());
        StateId { seqid, other }
    }
}

/// An open-owner or a lock-owner.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub client: ClientId,
    /// An open-owner has one open of a file for each of its handles, which Linux takes for different files.
    pub export: Option<ExportId>,
    /// Linux's names have up to 24 bytes.
    pub name: SmallVec<[u8; 24]>,
}

impl Owner {
    pub fn new(client: ClientId, name: &[u8]) -> Self {
        Self { client, export: None, name: SmallVec::from_slice(name) }
    }

    pub fn of_open(client: ClientId, export: ExportId, name: &[u8]) -> Self {
        Self { export: Some(export), ..Self::new(client, name) }
    }
}

/// What one stateid stands for.
#[derive(Clone)]
pub(super) enum Holding {
    Open(Open),
    Lock(ByteLock),
    Delegation(Delegation),
    /// A delegation that was taken away, until its client frees it.
    Revoked,
    Layout(Layout),
}

#[derive(Clone)]
pub(super) struct StateEntry {
    pub client: Arc<Client>,
    pub seqid: u32,
    pub holding: Holding,
}

/// A file's entries. They are large, so copies share them until they change.
#[derive(Clone, Default)]
pub(super) struct Entries(EntryMap);

/// An open or a delegation, and a layout, lie inline.
type EntryMap = SmallMap<Serial, Arc<StateEntry>, [(Serial, Arc<StateEntry>); 2]>;

impl Entries {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, serial: &Serial) -> Option<&StateEntry> {
        self.0.get(serial).map(Arc::as_ref)
    }

    pub fn get_mut(&mut self, serial: &Serial) -> Option<&mut StateEntry> {
        self.0.get_mut(serial).map(Arc::make_mut)
    }

    pub fn values(&self) -> impl Iterator<Item = &StateEntry> {
        self.0.values().map(Arc::as_ref)
    }
}

/// A change that the clients' tables learn of when its transaction commits.
#[derive(Clone)]
pub(super) enum Event {
    Added(Arc<Client>, Serial, Kind),
    Removed { client: Arc<Client>, serial: Serial, kind: Kind, was_revoked: bool },
    RangesChanged { client: Arc<Client>, before: usize, after: usize },
    Revoked(Arc<Client>),
    Contended,
    Callback(Callback),
}

/// What has to be done to a file's data, in the transaction that has changed its state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Consequence {
    /// Calls may be on their way that must not land, so the file is sealed.
    FenceWriters,
    /// The same, and [`FileState::note_revocation_fences`] gets the fences.
    FenceForRevocation,
    /// A client has stopped writing under a layout, so the data servers may know more than the last probe found.
    WriterLeft,
    /// A delegation or a layout has ended, for which others may be waiting.
    Returned,
    /// Nobody has the file open any more.
    Closed,
}

#[derive(Clone, Default)]
pub struct FileState {
    pub(super) entries: Entries,
    pub(super) opens: SmallMap<Owner, Serial>,
    pub(super) shares: Shares,
    pub(super) locks: SharedMap<Owner, Serial>,
    pub(super) waiters: Option<Arc<Vec<Waiter>>>,
    pub(super) delegations: SmallMap<ClientId, Serial>,
    pub(super) recalled_delegations: SharedSet<Serial>,
    pub(super) layouts: SmallMap<ClientId, Serial>,
    pub(super) writers: FileWriters,
    pub(super) doubts: Doubts,
    pub(super) events: Vec<Event>,
    pub(super) consequences: SmallVec<[Consequence; 8]>,
}

impl Holding {
    /// Whether it entitles its client to write.
    pub fn writes(&self) -> bool {
        match self {
            Self::Open(open) => open.share.writes(),
            Self::Delegation(delegation) => delegation.kind.write,
            Self::Lock(_) | Self::Revoked | Self::Layout(_) => false,
        }
    }

    /// The export that its handle names. A file can have a handle for each.
    pub fn export(&self) -> Option<ExportId> {
        match self {
            Self::Open(open) => open.owner.export,
            Self::Delegation(delegation) => Some(ExportId::in_handle(&delegation.handle)),
            Self::Layout(layout) => Some(ExportId::in_handle(&layout.handle)),
            Self::Lock(_) | Self::Revoked => None,
        }
    }

    fn kind(&self) -> Kind {
        match self {
            Self::Open(_) => Kind::Open,
            Self::Lock(_) => Kind::LockOwner,
            Self::Delegation(_) | Self::Revoked => Kind::Delegation,
            Self::Layout(_) => Kind::Layout,
        }
    }
}

impl FileState {
    pub fn is_open(&self) -> bool {
        !self.opens.is_empty() || !self.delegations.is_empty()
    }

    /// Says whether a client may write. A layout outlives CLOSE, but its client does not write with it before it has
    /// opened the file again.
    pub fn has_writer(&self) -> bool {
        self.shares.has_writer() || self.write_delegation().is_some()
    }

    /// Says whether the passing of time can change anything here.
    pub(super) fn needs_sweeping(&self) -> bool {
        self.waiters.is_some() || !self.recalled_delegations.is_empty() || !self.doubts.is_empty()
    }

    pub(super) fn cause(&mut self, consequence: Consequence) {
        if !self.consequences.contains(&consequence) {
            self.consequences.push(consequence);
        }
    }

    pub(super) fn opens_of(&self, client: ClientId) -> impl Iterator<Item = Serial> {
        self.opens
            .iter_from(Owner::new(client, &[]))
            .take_while(move |(owner, _)| owner.client == client)
            .map(|(_, &serial)| serial)
    }

    /// Gives the client's opens, and its delegation.
    pub(super) fn rights_of(&self, client: ClientId) -> impl Iterator<Item = &Holding> {
        self.opens_of(client)
            .chain(self.delegations.get(&client).copied())
            .filter_map(|serial| self.holding(serial))
    }

    pub(super) fn holding(&self, serial: Serial) -> Option<&Holding> {
        self.entries.get(&serial).map(|entry| &entry.holding)
    }

    pub(super) fn holding_mut(&mut self, serial: Serial) -> Option<&mut Holding> {
        self.entries.get_mut(&serial).map(|entry| &mut entry.holding)
    }

    /// Adds an entry, and gives its first stateid. The caller indexes it.
    pub(super) fn insert(&mut self, serial: Serial, client: &Arc<Client>, holding: Holding) -> StateId {
        self.events.push(Event::Added(client.clone(), serial, holding.kind()));
        self.entries.0.insert(serial, Arc::new(StateEntry { client: client.clone(), seqid: 1, holding }));
        serial.at(1)
    }

    pub(super) fn stateid(&self, serial: Serial) -> StateId {
        serial.at(self.entries.get(&serial).map_or(0, |entry| entry.seqid))
    }

    /// Gives the next stateid of an entry that has changed. Seqid 0 is skipped, as it means "the current one".
    pub(super) fn advance(&mut self, serial: Serial) -> StateId {
        if let Some(entry) = self.entries.get_mut(&serial) {
            entry.seqid = entry.seqid.wrapping_add(1).max(1);
        }
        self.stateid(serial)
    }

    /// Gives the client's entry, whatever the seqid.
    pub(super) fn identify(
        &self,
        client: &Client,
        stateid: StateId,
    ) -> Result<(Serial, &StateEntry), Status> {
        // A call that was under way when its client was expelled could get a handle from behind the fence.
        if client.is_expelled() {
            return Err(Status::BadSession);
        }
        let serial = Serial::of(stateid);
        Ok((
            serial,
            self.entries
                .get(&serial)
                .filter(|entry| entry.client.id == client.id)
                .ok_or(Status::BadStateId)?,
        ))
    }

    /// Gives the client's entry, if `stateid` is its current one.
    pub(super) fn find(&self, client: &Client, stateid: StateId) -> Result<(Serial, &Holding), Status> {
        let (serial, entry) = self.identify(client, stateid)?;
        match stateid.seqid.wrapping_sub(entry.seqid) as i32 {
            _ if matches!(entry.holding, Holding::Revoked) => Err(Status::DelegRevoked),
            _ if stateid.seqid == 0 => Ok((serial, &entry.holding)),
            0 => Ok((serial, &entry.holding)),
            1.. => Err(Status::BadStateId),
            ..0 => Err(Status::OldStateId),
        }
    }

    pub fn test_stateid(&self, client: &Client, stateid: StateId) -> Status {
        self.find(client, stateid).err().unwrap_or(Status::Ok)
    }

    /// Takes an entry out of every index. An open's locks go with it.
    pub(super) fn remove(&mut self, serial: Serial, now: Instant) -> Option<Arc<StateEntry>> {
        self.end_writer(serial, now);
        let entry = self.entries.0.remove(&serial)?;
        let (client, was_revoked) = (entry.client.clone(), matches!(entry.holding, Holding::Revoked));
        match &entry.holding {
            Holding::Open(open) => {
                self.opens.remove(&open.owner);
                self.shares.replace(Some(open.share), None);
                for &lock in &open.locks {
                    self.remove(lock, now);
                }
            }
            Holding::Lock(lock) => {
                self.locks.remove_mut(&lock.owner);
                self.events.push(Event::RangesChanged {
                    client: client.clone(),
                    before: lock.ranges.len(),
                    after: 0,
                });
                if let Some(Holding::Open(open)) = self.holding_mut(lock.open) {
                    open.locks.remove_mut(&serial);
                }
            }
            Holding::Delegation(_) => {
                self.delegations.remove(&client.id);
                self.recalled_delegations.remove_mut(&serial);
            }
            Holding::Layout(_) => {
                self.layouts.remove(&client.id);
            }
            Holding::Revoked => {}
        }
        self.events.push(Event::Removed { client, serial, kind: entry.holding.kind(), was_revoked });
        Some(entry)
    }

    /// Ends an entry, and does what follows from that for the file.
    pub fn release(&mut self, serial: Serial, now: Instant) {
        if let Some(entry) = self.remove(serial, now) {
            self.after_release(entry.client.id, &entry.holding, now);
        }
    }

    pub(super) fn after_release(&mut self, client: ClientId, holding: &Holding, now: Instant) {
        if holding.writes() {
            self.note_write_right_ended(client);
        }
        if matches!(holding, Holding::Delegation(_) | Holding::Layout(_)) {
            self.cause(Consequence::Returned);
        }
        if !self.is_open() && !matches!(holding, Holding::Layout(_)) {
            self.cause(Consequence::Closed);
        }
        self.wake_lock_waiters(now);
    }

    fn serials_where(&self, client: ClientId, wanted: impl Fn(&Holding) -> bool) -> Vec<Serial> {
        self.entries
            .0
            .iter()
            .filter(|(_, entry)| entry.client.id == client && wanted(&entry.holding))
            .map(|(&serial, _)| serial)
            .collect()
    }

    /// Ends all that a client holds.
    pub fn release_all(&mut self, client: ClientId, now: Instant) {
        for serial in self.serials_where(client, |_| true) {
            self.release(serial, now);
        }
    }

    pub fn free_revoked(&mut self, client: ClientId, now: Instant) {
        for serial in self.serials_where(client, |holding| matches!(holding, Holding::Revoked)) {
            self.remove(serial, now);
        }
    }

    pub fn free_stateid(&mut self, client: &Client, stateid: StateId, now: Instant) -> Result<(), Status> {
        let (serial, entry) = self.identify(client, stateid)?;
        if !matches!(entry.holding, Holding::Revoked)
            && !matches!(self.find(client, stateid)?.1, Holding::Lock(lock) if lock.ranges.is_empty())
        {
            return Err(Status::LocksHeld);
        }
        self.remove(serial, now);
        Ok(())
    }
}
