//! Opens and their share reservations (RFC 8881 section 9.7), and the stateids that I/O comes with.

use std::fmt::Debug;
use std::sync::Arc;

use fanfs_layout::FileId;
use fanfs_xdr::nfs4::{ClientId, ShareAccess, ShareDeny, StateId, Status};
use tokio::time::Instant;

use super::client::{Client, Kind};
use super::delegations::Use;
use super::file_state::{FileState, Holding, Owner, Serial, StateEntry};
use super::{SharedSet, State};
use crate::error::FsError;
use crate::export_id::ExportId;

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

    /// Gives what the access means for others' delegations.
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
#[derive(Clone, Default)]
pub(super) struct Shares {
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

#[derive(Clone)]
pub(super) struct Open {
    pub owner: Owner,
    pub share: Share,
    pub locks: SharedSet<Serial>,
}

impl FileState {
    fn set_share(&mut self, serial: Serial, share: Share) -> StateId {
        if let Some(Holding::Open(open)) = self.holding_mut(serial) {
            let old = std::mem::replace(&mut open.share, share);
            self.shares.replace(Some(old), Some(share));
        }
        self.advance(serial)
    }

    pub(super) fn find_open(&self, client: &Client, stateid: StateId) -> Result<(Serial, Share), Status> {
        match self.find(client, stateid)? {
            (serial, Holding::Open(open)) => Ok((serial, open.share)),
            _ => Err(Status::BadStateId),
        }
    }

    pub fn has_open(&self, owner: &Owner) -> bool {
        self.opens.contains_key(owner)
    }

    /// Says whether the client has the file open or delegated through another export than `export`, and if so,
    /// whether for writing.
    pub fn writes_through_others(&self, client: ClientId, export: ExportId) -> Option<bool> {
        self.rights_of(client).filter(|it| it.export() != Some(export)).map(Holding::writes).max()
    }

    /// Says whether the client has the file open or delegated, and if so, whether for writing.
    pub(super) fn client_writes(&self, client: ClientId) -> Option<bool> {
        self.rights_of(client).map(Holding::writes).max()
    }

    /// Says whether I/O that was admitted with `stateid` is being fenced, or has been since.
    pub fn is_cut_off(&self, client: &Client, stateid: StateId) -> bool {
        matches!(self.test_stateid(client, stateid), Status::BadSession | Status::DelegRevoked)
            || self.is_being_revoked()
    }

    pub fn downgrade(&mut self, client: &Client, stateid: StateId, share: Share) -> Result<StateId, Status> {
        let (serial, held) = self.find_open(client, stateid)?;
        if held.union(share) != held {
            return Err(Status::Inval);
        }
        let stateid = self.set_share(serial, share);
        if held.writes() {
            self.note_write_right_ended(client.id);
        }
        Ok(stateid)
    }

    /// Ends an open, and gives what it could do.
    pub fn close(&mut self, client: &Client, stateid: StateId, now: Instant) -> Result<Share, Status> {
        let (serial, share) = self.find_open(client, stateid)?;
        self.release(serial, now);
        Ok(share)
    }
}

impl State<'_, '_> {
    /// Says whether `share` goes with every open but that of `own`.
    fn is_shareable(&mut self, file: FileId, share: Share, own: Option<&Owner>) -> Result<bool, FsError> {
        let state = self.file(file)?;
        if !state.shares.union().clashes_with(share) {
            return Ok(true);
        }
        let clashes = |entry: &&StateEntry| matches!(&entry.holding, Holding::Open(open) if Some(&open.owner) != own && open.share.clashes_with(share));
        let holders: Vec<_> =
            state.entries.values().filter(clashes).map(|entry| entry.client.clone()).collect();
        let is_free = holders.is_empty();
        self.expel_if_silent(holders).map(|()| is_free)
    }

    /// Checks all that can refuse an open, of `file` or of one that is about to be made.
    pub fn check_open(
        &mut self,
        client: &Arc<Client>,
        owner: &Owner,
        file: Option<FileId>,
        share: Share,
    ) -> Result<(), Status> {
        if !self.clients.has_room(client, Kind::Open) {
            // This status reaches the application, so it does not wait for the next sweep.
            if self.clients.is_crowded() {
                self.expel_if_silent(Vec::from_iter(self.clients.longest_silent(self.txn.now())))?;
            }
            return Err(Status::NoSpc);
        }
        if let Some(file) = file {
            // A delegation covers only what its client does through the same handle.
            let state = self.file(file)?;
            let is_covered = state
                .delegations
                .get(&client.id)
                .and_then(|&serial| state.holding(serial))
                .is_some_and(|own| own.export() == owner.export);
            self.clear_delegations(is_covered.then_some(client.id), file, share.as_use())?;
            if !self.is_shareable(file, share, Some(owner))? {
                return Err(Status::ShareDenied);
            }
        }
        self.check_present(client)?;
        Ok(self.record(client)?)
    }

    /// Adds an open that has passed [`Self::check_open`].
    pub fn add_open(
        &mut self,
        client: &Arc<Client>,
        owner: Owner,
        file: FileId,
        share: Share,
    ) -> Result<StateId, FsError> {
        let clients = self.clients;
        let state = self.file_mut(file)?;
        if let Some(&serial) = state.opens.get(&owner)
            && let Some(Holding::Open(open)) = state.holding(serial)
        {
            return Ok(state.set_share(serial, open.share.union(share)));
        }
        let serial = clients.next_serial();
        state.opens.insert(owner.clone(), serial);
        state.shares.replace(None, Some(share));
        Ok(state.insert(serial, client, Holding::Open(Open { owner, share, locks: SharedSet::default() })))
    }

    /// Checks the stateid of a READ, a WRITE or the like. `permission` counts only for I/O without an open, as that of
    /// an open was checked when it was made.
    pub fn check_io(
        &mut self,
        client: &Client,
        file: FileId,
        stateid: StateId,
        wanted: Share,
        permission: Result<(), FsError>,
    ) -> Result<(), Status> {
        if stateid == StateId::ANONYMOUS || stateid == StateId::READ_BYPASS {
            // This comes first, so that a user who may not touch the file costs nobody a delegation.
            permission?;
            self.grace.check_over()?;
            self.clear_delegations(Some(client.id), file, wanted.as_use())?;
            let bypasses = stateid == StateId::READ_BYPASS && !wanted.writes();
            return if bypasses || self.is_shareable(file, wanted, None)? {
                Ok(())
            } else {
                Err(Status::Locked)
            };
        }
        let state = self.file(file)?;
        let holding = match state.find(client, stateid)?.1 {
            Holding::Lock(lock) => state.holding(lock.open).ok_or(Status::BadStateId)?,
            Holding::Layout(_) => return Err(Status::BadStateId),
            other => other,
        };
        // A write-only open may read: the client has to fill the rest of a page that it changes.
        if wanted.writes() && !holding.writes() { Err(Status::OpenMode) } else { Ok(()) }
    }
}
