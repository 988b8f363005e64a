//! The table of stateids, with its indexes by client and by file (RFC 8881 section 8.2).

use std::collections::BTreeMap;

use bytes::Bytes;
use fanfs_layout::FileId;
use fanfs_xdr::nfs4::{ClientId, StateId, Status};

use super::delegations::Delegation;
use super::file_writers::FileWriters;
use super::layouts::Layout;
use super::locks::{Lock, Waiter};
use super::opens::{Open, Shares};
use super::{ENTRIES_MAX, ENTRIES_PER_CLIENT_MAX, State};
use crate::core::Core;
use crate::error::FsError;
use crate::exports::ExportId;

/// With the term, the unchanging part of a stateid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Serial(u64);

/// An open-owner or a lock-owner.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub client: ClientId,
    /// An open-owner has one open of a file for each of its handles, which Linux takes for different files.
    pub export: Option<ExportId>,
    pub name: Bytes,
}

impl Owner {
    pub fn new(client: ClientId, name: &[u8]) -> Self {
        Self { client, export: None, name: Bytes::copy_from_slice(name) }
    }

    pub fn of_open(client: ClientId, export: ExportId, name: &[u8]) -> Self {
        Self { export: Some(export), ..Self::new(client, name) }
    }
}

pub enum Holding {
    Open(Open),
    Lock(Lock),
    Delegation(Delegation),
    /// A delegation that was taken away, until its client frees it.
    Revoked,
    Layout(Layout),
}

pub struct Entry {
    pub client: ClientId,
    pub file: FileId,
    pub seqid: u32,
    pub holding: Holding,
}

#[derive(Default)]
pub struct FileState {
    pub opens: BTreeMap<Owner, Serial>,
    pub shares: Shares,
    pub locks: BTreeMap<Owner, Serial>,
    pub waiters: Vec<Waiter>,
    pub delegations: BTreeMap<ClientId, Serial>,
    pub layouts: BTreeMap<ClientId, Serial>,
    pub writers: FileWriters,
}

impl FileState {
    pub fn opens_of(&self, client: ClientId) -> impl Iterator<Item = Serial> {
        let opens = self.opens.range(Owner::new(client, &[])..);
        opens.take_while(move |(owner, _)| owner.client == client).map(|(_, &serial)| serial)
    }

    pub fn is_open(&self) -> bool {
        !self.opens.is_empty() || !self.delegations.is_empty()
    }
}

#[derive(Clone, Copy)]
pub enum Kind {
    Open,
    LockOwner,
    LockRange,
    Delegation,
    Layout,
}

#[derive(Default)]
pub struct Tally([usize; 5]);

impl Tally {
    fn of(&mut self, kind: Kind) -> &mut usize {
        &mut self.0[kind as usize]
    }

    pub fn count(&self, kind: Kind) -> usize {
        self.0[kind as usize]
    }

    pub fn named(&self) -> impl Iterator<Item = (&'static str, usize)> {
        ["opens", "lock_owners", "locks", "delegations", "layouts"].into_iter().zip(self.0)
    }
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
    pub(super) fn export(&self) -> Option<ExportId> {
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

impl State {
    pub(super) fn has_room(&self, client: ClientId, kind: Kind) -> bool {
        let own = self.clients.get(&client).map_or(0, |client| client.tally.count(kind));
        self.tally.count(kind) < ENTRIES_MAX && own < ENTRIES_PER_CLIENT_MAX
    }

    pub(super) fn recount(&mut self, client: ClientId, kind: Kind, before: usize, after: usize) {
        let own = self.clients.get_mut(&client).map(|client| &mut client.tally);
        for tally in own.into_iter().chain([&mut self.tally]) {
            *tally.of(kind) = *tally.of(kind) + after - before;
        }
    }

    /// Adds an entry at seqid 0, for `advance` to make its first stateid. The caller indexes it by file.
    pub(super) fn insert(&mut self, client: ClientId, file: FileId, holding: Holding) -> Serial {
        let serial = Serial(self.next_serial());
        self.recount(client, holding.kind(), 0, 1);
        self.clients.get_mut(&client).map(|client| client.entries.insert(serial));
        self.entries.insert(serial, Entry { client, file, seqid: 0, holding });
        serial
    }

    pub(super) fn stateid(&self, serial: Serial) -> StateId {
        let mut other = [0; 12];
        other[..4].copy_from_slice(&self.term.0.to_be_bytes());
        other[4..].copy_from_slice(&serial.0.to_be_bytes());
        StateId { seqid: self.entries.get(&serial).map_or(0, |entry| entry.seqid), other }
    }

    /// The entry has changed: its next stateid. Seqid 0 is skipped, as it means "the current one".
    pub(super) fn advance(&mut self, serial: Serial) -> StateId {
        if let Some(entry) = self.entries.get_mut(&serial) {
            entry.seqid = entry.seqid.wrapping_add(1).max(1);
        }
        self.stateid(serial)
    }

    /// The client's entry, whatever the seqid.
    pub(super) fn identify(&self, client: ClientId, stateid: StateId) -> Result<(Serial, &Entry), Status> {
        // A call that was under way when its client was expelled could get a handle from behind the fence.
        if self.clients.get(&client).is_none_or(|client| client.expulsion.is_some()) {
            return Err(Status::BadSession);
        }
        let [a, b, c, d, serial @ ..] = stateid.other;
        let serial = Serial(u64::from_be_bytes(serial));
        let entry = self
            .entries
            .get(&serial)
            .filter(|entry| entry.client == client && [a, b, c, d] == self.term.0.to_be_bytes());
        Ok((serial, entry.ok_or(Status::BadStateId)?))
    }

    fn check(&self, client: ClientId, stateid: StateId) -> Result<(Serial, &Entry), Status> {
        let (serial, entry) = self.identify(client, stateid)?;
        match stateid.seqid.wrapping_sub(entry.seqid) as i32 {
            _ if matches!(entry.holding, Holding::Revoked) => Err(Status::DelegRevoked),
            _ if stateid.seqid == 0 => Ok((serial, entry)),
            0 => Ok((serial, entry)),
            1.. => Err(Status::BadStateId),
            ..0 => Err(Status::OldStateId),
        }
    }

    /// The client's current entry for `file`.
    pub(super) fn find(
        &self,
        client: ClientId,
        file: FileId,
        stateid: StateId,
    ) -> Result<(Serial, &Holding), Status> {
        let (serial, entry) = self.check(client, stateid)?;
        if entry.file == file { Ok((serial, &entry.holding)) } else { Err(Status::BadStateId) }
    }

    pub(super) fn entries_of(&self, client: ClientId) -> impl Iterator<Item = Serial> {
        self.clients.get(&client).into_iter().flat_map(|client| &client.entries).copied()
    }

    pub(super) fn holding(&self, serial: Serial) -> Option<&Holding> {
        self.entries.get(&serial).map(|entry| &entry.holding)
    }

    pub(super) fn holding_mut(&mut self, serial: Serial) -> Option<&mut Holding> {
        self.entries.get_mut(&serial).map(|entry| &mut entry.holding)
    }

    pub fn test_stateid(&self, client: ClientId, stateid: StateId) -> Status {
        self.check(client, stateid).err().unwrap_or(Status::Ok)
    }

    /// Takes an entry out of every index. An open's locks go with it.
    pub(super) fn remove(&mut self, serial: Serial) -> Option<Entry> {
        self.take_writer(serial);
        let entry = self.entries.remove(&serial)?;
        self.recount(entry.client, entry.holding.kind(), 1, 0);
        if let Some(client) = self.clients.get_mut(&entry.client) {
            client.entries.remove(&serial);
            client.revoked -= usize::from(matches!(entry.holding, Holding::Revoked));
        }
        let file = self.files.entry(entry.file).or_default();
        match &entry.holding {
            Holding::Open(open) => {
                file.opens.remove(&open.owner);
                file.shares.replace(Some(open.share), None);
                open.locks.iter().for_each(|&lock| drop(self.remove(lock)));
            }
            Holding::Lock(lock) => {
                file.locks.remove(&lock.owner);
                self.recount(entry.client, Kind::LockRange, lock.ranges.len(), 0);
                if let Some(Holding::Open(open)) = self.holding_mut(lock.open) {
                    open.locks.remove(&serial);
                }
            }
            Holding::Delegation(_) => drop(file.delegations.remove(&entry.client)),
            Holding::Layout(_) => drop(file.layouts.remove(&entry.client)),
            Holding::Revoked => {}
        }
        self.drop_if_unused(entry.file);
        if entry.holding.writes() {
            self.review_doubt(entry.client, entry.file);
        }
        Some(entry)
    }

    pub(super) fn drop_if_unused(&mut self, file: FileId) {
        if self
            .files
            .get(&file)
            .is_some_and(|state| !state.is_open() && state.layouts.is_empty() && state.locks.is_empty())
        {
            self.files.remove(&file);
        }
    }

    /// In grace nobody knows yet.
    pub fn may_be_open(&self, file: FileId) -> bool {
        self.in_grace() || self.files.get(&file).is_some_and(FileState::is_open)
    }

    /// A layout outlives CLOSE, but its client does not write with it before it has opened the file again.
    pub fn may_be_written(&self, file: FileId) -> bool {
        self.in_grace()
            || self.files.get(&file).is_some_and(|state| state.shares.has_writer())
            || self.write_delegation(file).is_some()
    }
}

impl Core {
    pub fn free_stateid(&mut self, client: ClientId, stateid: StateId) -> Result<(), Status> {
        let (serial, entry) = self.state.identify(client, stateid)?;
        if !matches!(entry.holding, Holding::Revoked) {
            self.state.check(client, stateid)?;
            if !matches!(&entry.holding, Holding::Lock(lock) if lock.ranges.is_empty()) {
                return Err(Status::LocksHeld);
            }
        }
        self.state.remove(serial);
        // Once it has acknowledged every loss, it may reclaim what it still has.
        Ok(self.record(client)?)
    }

    /// Frees the revoked delegations of a client that has been told of them for a whole lease. Linux
    /// cannot name one whose DELEGRETURN met a deleted file, and would start a recovery with every call.
    pub(super) fn free_revoked(&mut self, client: ClientId) -> Result<(), FsError> {
        let held = self.state.entries_of(client);
        let revoked: Vec<_> =
            held.filter(|&serial| matches!(self.state.holding(serial), Some(Holding::Revoked))).collect();
        revoked.into_iter().for_each(|serial| drop(self.state.remove(serial)));
        self.record(client)
    }

    /// Ends an entry, and does what follows from that for its file.
    pub(super) fn release(&mut self, serial: Serial) -> Result<(), FsError> {
        self.end_writer(serial)?;
        let Some(entry) = self.state.remove(serial) else { return Ok(()) };
        self.after_release(entry.file, &entry.holding)
    }

    pub(super) fn after_release(&mut self, file: FileId, holding: &Holding) -> Result<(), FsError> {
        if holding.writes() {
            self.activities.note_written(file, self.now);
        }
        if matches!(holding, Holding::Delegation(_) | Holding::Layout(_)) {
            self.note_progress();
        }
        self.state.wake_lock_waiters(file, self.now);
        self.reap(file)?;
        // The entry is gone for good, so this must not be undone if the operation fails later.
        self.tables.keep();
        Ok(())
    }
}
