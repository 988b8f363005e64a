//! Opens and their share reservations (RFC 8881 section 9.7), and the stateids that I/O comes with.

use std::collections::BTreeSet;

use fanfs_layout::FileId;
use fanfs_xdr::nfs4::{ClientId, ShareAccess, ShareDeny, StateId, Status};

use super::holdings::{Holding, Kind, Owner, Serial};
use super::{State, Use};
use crate::core::Core;
use crate::error::FsError;
use crate::exports::ExportId;

const READ: u32 = 1;
const WRITE: u32 = 2;

/// What an open may do, and what it forbids others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    access: u32,
    deny: u32,
}

impl Share {
    pub const READ: Self = Self { access: READ, deny: 0 };
    pub const WRITE: Self = Self { access: WRITE, deny: 0 };

    pub fn new(access: ShareAccess, deny: ShareDeny) -> Result<Self, Status> {
        let (access, deny) = (access.bits() & 0xff, deny.bits());
        if (1..=READ | WRITE).contains(&access) && deny <= READ | WRITE {
            Ok(Self { access, deny })
        } else {
            Err(Status::Inval)
        }
    }

    pub fn reads(self) -> bool {
        self.access & READ != 0
    }

    pub fn writes(self) -> bool {
        self.access & WRITE != 0
    }

    /// What it means for others' delegations.
    pub fn as_use(self) -> Use {
        if self.writes() || self.deny & READ != 0 { Use::Change } else { Use::Read }
    }

    fn union(self, other: Self) -> Self {
        Self { access: self.access | other.access, deny: self.deny | other.deny }
    }

    fn clashes_with(self, other: Self) -> bool {
        self.access & other.deny != 0 || self.deny & other.access != 0
    }
}

/// How many of a file's opens have each bit, so that the usual open looks at none of them.
#[derive(Default)]
pub struct Shares {
    counts: [u32; 4],
}

impl Shares {
    pub fn replace(&mut self, old: Option<Share>, new: Option<Share>) {
        let has = |share: Option<Share>, bit: usize| {
            share.map_or(0, |share| (share.deny << 2 | share.access) >> bit & 1)
        };
        for (bit, count) in self.counts.iter_mut().enumerate() {
            *count = *count + has(new, bit) - has(old, bit);
        }
    }

    fn union(&self) -> Share {
        let [read, write, deny_read, deny_write] = self.counts.map(|count| u32::from(count > 0));
        Share { access: read | write << 1, deny: deny_read | deny_write << 1 }
    }

    pub fn has_writer(&self) -> bool {
        self.union().writes()
    }

    pub fn denies_any(&self) -> bool {
        self.union().deny != 0
    }
}

pub struct Open {
    pub owner: Owner,
    pub share: Share,
    pub locks: BTreeSet<Serial>,
}

impl State {
    fn open_at(&self, serial: Serial) -> Option<&Open> {
        match self.holding(serial)? {
            Holding::Open(open) => Some(open),
            _ => None,
        }
    }

    fn set_share(&mut self, file: FileId, serial: Serial, share: Share) -> StateId {
        if let Some(Holding::Open(open)) = self.holding_mut(serial) {
            let old = std::mem::replace(&mut open.share, share);
            self.files.entry(file).or_default().shares.replace(Some(old), Some(share));
        }
        self.advance(serial)
    }

    pub(super) fn find_open(
        &self,
        client: ClientId,
        file: FileId,
        stateid: StateId,
    ) -> Result<(Serial, Share), Status> {
        match self.find(client, file, stateid)? {
            (serial, Holding::Open(open)) => Ok((serial, open.share)),
            _ => Err(Status::BadStateId),
        }
    }

    pub fn has_open(&self, owner: &Owner, file: FileId) -> bool {
        self.files.get(&file).is_some_and(|state| state.opens.contains_key(owner))
    }

    /// The client's opens and delegation of `file` whose handles name another export than `export`.
    pub fn held_through_others(
        &self,
        (client, file): (ClientId, FileId),
        export: ExportId,
    ) -> impl Iterator<Item = &Holding> {
        let held = self
            .files
            .get(&file)
            .into_iter()
            .flat_map(move |state| state.opens_of(client).chain(state.delegations.get(&client).copied()));
        held.filter_map(|serial| self.holding(serial)).filter(move |it| it.export() != Some(export))
    }

    /// Whether I/O that was admitted with `stateid` is being fenced, or has been since.
    pub fn is_cut_off(&self, client: ClientId, file: FileId, stateid: StateId) -> bool {
        matches!(self.test_stateid(client, stateid), Status::BadSession | Status::DelegRevoked)
            || self.is_being_revoked(file)
    }

    /// Whether the client has the file open or delegated, and if so, whether for writing.
    pub(super) fn client_writes(&self, client: ClientId, file: FileId) -> Option<bool> {
        let state = self.files.get(&file)?;
        let held = state.opens_of(client).chain(state.delegations.get(&client).copied());
        held.filter_map(|serial| self.holding(serial)).map(Holding::writes).max()
    }
}

impl Core {
    /// Whether `share` goes with every open but those that `is_own`.
    fn is_shareable(
        &mut self,
        file: FileId,
        share: Share,
        is_own: impl Fn(&Owner) -> bool,
    ) -> Result<bool, Status> {
        let Some(state) =
            self.state.files.get(&file).filter(|state| state.shares.union().clashes_with(share))
        else {
            return Ok(true);
        };
        let others = state
            .opens
            .values()
            .filter_map(|&serial| self.state.open_at(serial))
            .filter(|open| !is_own(&open.owner));
        let holders: Vec<_> =
            others.filter(|open| open.share.clashes_with(share)).map(|open| open.owner.client).collect();
        self.expel_if_silent(&holders)?;
        Ok(holders.is_empty())
    }

    /// Everything that can refuse an open, so that `add_open` cannot fail after the file was created.
    pub fn check_open(&mut self, owner: &Owner, file: Option<FileId>, share: Share) -> Result<(), Status> {
        let client = owner.client;
        if !self.state.has_room(client, Kind::Open) {
            // Before the next sweep would: this status reaches the application.
            if self.state.is_crowded() {
                self.expel_longest_silent()?;
            }
            return Err(Status::NoSpc);
        }
        if let Some(file) = file {
            // A delegation covers only what its client does through the same handle.
            let own = self
                .state
                .files
                .get(&file)
                .and_then(|state| self.state.holding(*state.delegations.get(&client)?));
            let is_covered = own.is_some_and(|delegation| delegation.export() == owner.export);
            self.clear_delegations(is_covered.then_some(client), file, share.as_use())?;
            if !self.is_shareable(file, share, |other| other == owner)? {
                return Err(Status::ShareDenied);
            }
        }
        Ok(self.record(client)?)
    }

    pub fn add_open(&mut self, owner: Owner, file: FileId, share: Share) -> StateId {
        let (state, client) = (&mut self.state, owner.client);
        let known = state.files.get(&file).and_then(|file| file.opens.get(&owner)).copied();
        if let Some((serial, open)) = known.and_then(|serial| Some((serial, state.open_at(serial)?))) {
            return state.set_share(file, serial, open.share.union(share));
        }
        let serial = state.insert(
            client,
            file,
            Holding::Open(Open { owner: owner.clone(), share, locks: BTreeSet::new() }),
        );
        let file = state.files.entry(file).or_default();
        file.opens.insert(owner, serial);
        file.shares.replace(None, Some(share));
        state.advance(serial)
    }

    pub fn downgrade(
        &mut self,
        client: ClientId,
        file: FileId,
        stateid: StateId,
        share: Share,
    ) -> Result<StateId, Status> {
        let (serial, held) = self.state.find_open(client, file, stateid)?;
        if held.union(share) != held {
            return Err(Status::Inval);
        }
        if held.writes() {
            self.activities.note_written(file, self.now);
        }
        let stateid = self.state.set_share(file, serial, share);
        self.state.review_doubt(client, file);
        Ok(stateid)
    }

    pub fn close(&mut self, client: ClientId, file: FileId, stateid: StateId) -> Result<(), Status> {
        let (serial, _) = self.state.find_open(client, file, stateid)?;
        Ok(self.release(serial)?)
    }

    /// Checks the stateid of a READ, a WRITE or the like. `permission` counts only for I/O without
    /// an open, as that of an open was checked when it was made.
    pub fn check_io(
        &mut self,
        client: ClientId,
        file: FileId,
        stateid: StateId,
        wanted: Share,
        permission: Result<(), FsError>,
    ) -> Result<(), Status> {
        if stateid == StateId::ANONYMOUS || stateid == StateId::READ_BYPASS {
            // First, so that a user who may not touch the file costs nobody a delegation.
            permission?;
            self.state.check_not_in_grace()?;
            self.clear_delegations(Some(client), file, wanted.as_use())?;
            let bypasses = stateid == StateId::READ_BYPASS && !wanted.writes();
            return if bypasses || self.is_shareable(file, wanted, |_| false)? {
                Ok(())
            } else {
                Err(Status::Locked)
            };
        }
        let holding = match self.state.find(client, file, stateid)?.1 {
            Holding::Lock(lock) => self.state.holding(lock.open).ok_or(Status::BadStateId)?,
            Holding::Layout(_) => return Err(Status::BadStateId),
            other => other,
        };
        // A write-only open may read: the client has to fill the rest of a page that it changes.
        if wanted.writes() && !holding.writes() { Err(Status::OpenMode) } else { Ok(()) }
    }
}
