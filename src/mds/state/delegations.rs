//! Delegations (RFC 8881 section 10, RFC 9754): when they are worth granting, and taking them back.
//!
//! A delegation costs a DELEGRETURN, and a recall if the file is shared. So one is granted unasked only
//! where it saves calls: on a file that this client has opened before, or for reading if it replaces
//! the open and with that the CLOSE.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use fanfs_layout::{FileId, Timestamp};
use fanfs_xdr::nfs4::{ClientId, FileHandle, ShareAccess, StateId, Status, WhyNoDelegation};
use tokio::time::Instant;

use super::State;
use super::callbacks::Callback;
use super::client::{Client, Kind};
use super::file_state::{Consequence, Event, FileState, Holding, Serial, StateEntry};
use super::opens::Share;
use super::sessions::CallId;
use crate::error::FsError;
use crate::schema::{Fence, Inode};

/// After a recall a file is taken to be shared for this long.
const CONTENTION_MEMORY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DelegationKind {
    pub write: bool,
    /// The holder, not this server, keeps the file's times.
    pub times: bool,
}

/// What someone is about to do to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Read,
    Change,
}

/// A file as the holder of its write delegation sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HolderView {
    pub change: u64,
    pub size: u64,
    pub accessed: Option<Timestamp>,
    pub modified: Option<Timestamp>,
}

#[derive(Clone)]
enum DelegationState {
    Held,
    Recalled(Instant),
    /// The holder's writes are being fenced.
    Revoking(Vec<Fence>),
}

#[derive(Clone)]
pub(super) struct Delegation {
    pub kind: DelegationKind,
    pub granted_by: CallId,
    pub handle: FileHandle,
    state: DelegationState,
    last_view: HolderView,
}

/// An OPEN that could be answered with a delegation.
pub struct Offer<'a> {
    pub client: &'a Arc<Client>,
    pub inode: &'a Inode,
    pub handle: FileHandle,
    pub call: CallId,
}

impl FileState {
    fn delegation_at(&self, serial: Serial) -> Option<&Delegation> {
        match self.holding(serial)? {
            Holding::Delegation(delegation) => Some(delegation),
            _ => None,
        }
    }

    fn delegation_mut(&mut self, serial: Serial) -> Option<&mut Delegation> {
        match self.holding_mut(serial)? {
            Holding::Delegation(delegation) => Some(delegation),
            _ => None,
        }
    }

    /// Gives the write delegation, which is its file's only one.
    pub(super) fn write_delegation(&self) -> Option<(ClientId, Serial, &Delegation)> {
        let (&client, &serial) = self.delegations.iter().next()?;
        self.delegation_at(serial)
            .filter(|delegation| delegation.kind.write)
            .map(|delegation| (client, serial, delegation))
    }

    /// Says whether the file's writers are being fenced, so that its write delegation can be revoked.
    pub(super) fn is_being_revoked(&self) -> bool {
        self.write_delegation()
            .is_some_and(|(.., delegation)| matches!(delegation.state, DelegationState::Revoking(_)))
    }

    pub fn is_write_delegated(&self) -> bool {
        self.write_delegation().is_some()
    }

    pub fn is_write_delegated_to_another(&self, client: ClientId) -> bool {
        self.write_delegation().is_some_and(|(holder, ..)| holder != client)
    }

    pub fn is_delegated_to_another(&self, client: Option<ClientId>) -> bool {
        self.delegations.keys().any(|&holder| Some(holder) != client)
    }

    pub fn has_delegated_times(&self) -> bool {
        self.write_delegation().is_some_and(|(.., delegation)| delegation.kind.times)
    }

    pub fn find_delegation(&self, client: &Client, stateid: StateId) -> Result<DelegationKind, Status> {
        match self.find(client, stateid)?.1 {
            Holding::Delegation(delegation) => Ok(delegation.kind),
            _ => Err(Status::BadStateId),
        }
    }

    /// Gives the delegation that the client has, which an earlier reclaim may have brought back already.
    pub fn delegation_of(&self, client: ClientId) -> Option<(StateId, DelegationKind)> {
        let serial = *self.delegations.get(&client)?;
        Some((self.stateid(serial), self.delegation_at(serial)?.kind))
    }

    /// Says whether a new delegation would conflict with nothing that is held now.
    fn can_delegate(&self, client: ClientId, write: bool) -> bool {
        let is_foreign_writer = |serial| {
            self.entries.get(serial).is_some_and(|entry| entry.client.id != client && entry.holding.writes())
        };
        let is_shared = if write {
            !self.delegations.is_empty() || self.opens_of(client).count() < self.opens.len()
        } else {
            self.is_write_delegated()
                || self.shares.has_writer() && self.opens.values().any(is_foreign_writer)
        };
        !is_shared && !self.shares.denies_any() && !self.delegations.contains_key(&client)
    }

    /// Says whether the holder has new changes that are still only in its cache (RFC 8881 section 10.4.3).
    pub fn note_view(&mut self, view: HolderView, known_size: u64) -> bool {
        let Some(delegation) = self
            .write_delegation()
            .map(|(_, serial, _)| serial)
            .and_then(|serial| self.delegation_mut(serial))
        else {
            return false;
        };
        let last = std::mem::replace(&mut delegation.last_view, view);
        view.change > last.change || view.size != last.size && view.size > known_size
    }

    pub fn return_delegation(
        &mut self,
        client: &Client,
        stateid: StateId,
        now: Instant,
    ) -> Result<(), Status> {
        self.find_delegation(client, stateid)?;
        self.release(Serial::of(stateid), now);
        Ok(())
    }

    /// Takes the fences after which the write delegation can be revoked.
    pub fn note_revocation_fences(&mut self, fences: Vec<Fence>) {
        if let Some((_, serial, _)) = self.write_delegation() {
            self.set_delegation_state(serial, DelegationState::Revoking(fences));
        }
    }

    fn set_delegation_state(&mut self, serial: Serial, state: DelegationState) {
        if let Some(delegation) = self.delegation_mut(serial) {
            delegation.state = state;
        }
    }

    fn revoke(&mut self, serial: Serial, now: Instant) {
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        let (holder, holding) =
            (entry.client.clone(), std::mem::replace(&mut entry.holding, Holding::Revoked));
        self.delegations.remove(&holder.id);
        self.recalled_delegations.remove_mut(&serial);
        self.after_release(holder.id, &holding, now);
        self.events.push(Event::Revoked(holder));
    }
}

impl State<'_, '_> {
    /// Decides whether an OPEN that `wants` this, or has not said, is worth a delegation.
    pub fn choose_delegation(
        &mut self,
        client: &Arc<Client>,
        file: FileId,
        share: Share,
        wants: ShareAccess,
    ) -> Result<Result<DelegationKind, WhyNoDelegation>, FsError> {
        let want = wants & ShareAccess::WANT_MASK;
        if want == ShareAccess::WANT_NO_DELEG {
            return Ok(Err(WhyNoDelegation::NotWanted));
        } else if want == ShareAccess::WANT_CANCEL {
            return Ok(Err(WhyNoDelegation::Cancelled));
        }
        let (state, write, is_asked) = (self.file(file)?, share.writes(), !want.is_empty());
        let (is_reopened, opener) = (client.status().recently_opened.contains_key(&file), client.clone());
        self.txn.on_commit(move || {
            opener.status().recently_opened.insert(file, ());
        });
        let replaces_open = wants.contains(ShareAccess::WANT_OPEN_XOR_DELEGATION);
        let pays =
            if write { is_reopened } else { (is_reopened || replaces_open) && !state.shares.has_writer() };
        let is_contended =
            self.files.contended_at(file).is_some_and(|at| self.txn.now() < at + CONTENTION_MEMORY);
        Ok(
            if is_contended
                || !self.clients.has_room(client, Kind::Delegation)
                || !state.can_delegate(client.id, write)
            {
                Err(WhyNoDelegation::Contention { will_push: false })
            } else if !(is_asked || pays) || client.back_channel().is_none() {
                Err(WhyNoDelegation::Resource { will_signal: false })
            } else {
                // The data servers report reads, and delegating the access time would make every reader write it back.
                Ok(DelegationKind {
                    write,
                    times: wants.contains(ShareAccess::WANT_DELEG_TIMESTAMPS) && (write || is_asked),
                })
            },
        )
    }

    /// Adds a delegation for an open that has passed its checks, unless that would conflict or not fit the table.
    pub fn add_delegation(
        &mut self,
        Offer { client, inode, handle, call }: Offer,
        kind: DelegationKind,
    ) -> Result<(), FsError> {
        if !self.clients.has_room(client, Kind::Delegation)
            || !self.file(inode.id)?.can_delegate(client.id, kind.write)
        {
            return Ok(());
        }
        let (serial, last_view) = (
            self.clients.next_serial(),
            HolderView { change: inode.version, size: inode.size(), accessed: None, modified: None },
        );
        let state = self.file_mut(inode.id)?;
        state.delegations.insert(client.id, serial);
        state.insert(
            serial,
            client,
            Holding::Delegation(Delegation {
                kind,
                granted_by: call,
                handle,
                state: DelegationState::Held,
                last_view,
            }),
        );
        Ok(())
    }

    /// Recalls the delegations that `usage` by `client` conflicts with, and waits until they are gone.
    pub fn clear_delegations(
        &mut self,
        client: Option<ClientId>,
        file: FileId,
        usage: Use,
    ) -> Result<(), FsError> {
        let state = self.file(file)?;
        if usage == Use::Read && !state.is_write_delegated() || !state.is_delegated_to_another(client) {
            return Ok(());
        }
        for (_, &serial) in state.delegations.iter().filter(|(holder, _)| Some(**holder) != client) {
            self.take_back(file, serial).or_else(FsError::unless_wait)?;
        }
        Err(self.txn.commit_then_retry())
    }

    /// Takes one step towards the end of a delegation.
    pub(super) fn take_back(&mut self, file: FileId, serial: Serial) -> Result<(), FsError> {
        let (state, now) = (self.file(file)?, self.txn.now());
        let Some(StateEntry { client: holder, holding: Holding::Delegation(delegation), .. }) =
            state.entries.get(&serial)
        else {
            return Ok(());
        };
        // A writer must not come back and flush its cache under locks that only it knew of.
        if delegation.kind.write {
            self.expel_if_silent(vec![holder.clone()])?;
        }
        let is_revoked = match &delegation.state {
            // A silent reader loses no more than is needed.
            _ if !delegation.kind.write && holder.is_silent(now) => true,
            DelegationState::Held => {
                let state = self.file_mut(file)?;
                state.set_delegation_state(serial, DelegationState::Recalled(now));
                state.recalled_delegations.insert_mut(serial);
                state.events.extend([Event::Contended, Event::Callback(Callback::Recall(serial))]);
                false
            }
            DelegationState::Recalled(at) if now < *at + self.clients.lease() => false,
            DelegationState::Recalled(_) if delegation.kind.write => {
                let state = self.file_mut(file)?;
                state.recall_layout_of(holder.id, now);
                state.take_writer_of(holder.id);
                state.set_delegation_state(serial, DelegationState::Revoking(Vec::new()));
                state.cause(Consequence::FenceForRevocation);
                false
            }
            DelegationState::Recalled(_) => true,
            DelegationState::Revoking(fences) => {
                !state.consequences.contains(&Consequence::FenceForRevocation)
                    && self.cluster.view_at(now).are_in_force(fences)
            }
        };
        if is_revoked {
            self.file_mut(file)?.revoke(serial, now);
            // Until it has acknowledged the loss, it must not be able to reclaim (RFC 8881 section 8.4.3).
            self.forfeit(holder)?;
        }
        Ok(())
    }
}
