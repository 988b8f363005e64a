//! Delegations (RFC 8881 section 10, RFC 9754): when they are worth granting, and taking them back.
//!
//! A delegation costs a DELEGRETURN, and a recall if the file is shared. So one is granted unasked only
//! where it saves calls: on a file that this client has opened before, or for reading if it replaces
//! the open and with that the CLOSE.

use std::time::Duration;

use fanfs_layout::{FileId, Timestamp};
use fanfs_xdr::nfs4::{
    Attribute, Bitmap, CbGetAttrArgs, CbGetAttrOk, CbOpcode, CbRecallArgs, ClientId, FileHandle, ShareAccess,
    StateId, Status, WhyNoDelegation,
};
use fanfs_xdr::{Decoder, Xdr};
use tokio::time::Instant;
use tracing::warn;

use super::holdings::{Holding, Kind, Serial};
use super::{CallId, Callback, Share, State};
use crate::MetadataServer;
use crate::cluster::Fence;
use crate::core::Core;
use crate::error::FsError;

/// After a recall a file is taken to be shared for this long.
const CONTENTION_MEMORY: Duration = Duration::from_secs(60);
const GETATTR_TIMEOUT: Duration = Duration::from_secs(1);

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
    change: u64,
    pub size: u64,
    pub accessed: Option<Timestamp>,
    pub modified: Option<Timestamp>,
}

enum Tenure {
    Held,
    Recalled(Instant),
    /// Its holder's writes are being fenced.
    Revoking(Vec<Fence>),
}

pub struct Delegation {
    pub kind: DelegationKind,
    pub granted_by: CallId,
    pub(super) handle: FileHandle,
    tenure: Tenure,
    last_view: HolderView,
}

impl Delegation {
    pub fn recall_arguments(&self, stateid: StateId) -> CbRecallArgs {
        CbRecallArgs { stateid, truncate: false, handle: self.handle.clone() }
    }
}

/// An OPEN that could be answered with a delegation.
pub struct Offer {
    pub client: ClientId,
    pub file: FileId,
    pub share: Share,
    pub wants: ShareAccess,
}

impl State {
    fn delegation_at(&self, serial: Serial) -> Option<&Delegation> {
        match self.holding(serial)? {
            Holding::Delegation(delegation) => Some(delegation),
            _ => None,
        }
    }

    /// A write delegation is its file's only one.
    pub(super) fn write_delegation(&self, file: FileId) -> Option<(ClientId, Serial, &Delegation)> {
        let (&client, &serial) = self.files.get(&file)?.delegations.first_key_value()?;
        self.delegation_at(serial)
            .filter(|delegation| delegation.kind.write)
            .map(|delegation| (client, serial, delegation))
    }

    /// The file's writers are being fenced, so that its write delegation can be revoked.
    pub(super) fn is_being_revoked(&self, file: FileId) -> bool {
        self.write_delegation(file)
            .is_some_and(|(.., delegation)| matches!(delegation.tenure, Tenure::Revoking(_)))
    }

    pub fn is_write_delegated_to_another(&self, client: ClientId, file: FileId) -> bool {
        self.write_delegation(file).is_some_and(|(holder, ..)| holder != client)
    }

    pub fn write_delegated_files(&self) -> Vec<FileId> {
        self.files.keys().copied().filter(|&file| self.write_delegation(file).is_some()).collect()
    }

    pub fn has_delegated_times(&self, file: FileId) -> bool {
        self.write_delegation(file).is_some_and(|(.., delegation)| delegation.kind.times)
    }

    /// In grace nobody knows yet.
    pub fn may_be_delegated_to_another(&self, client: ClientId, file: FileId) -> bool {
        self.in_grace()
            || self
                .files
                .get(&file)
                .is_some_and(|state| state.delegations.keys().any(|&holder| holder != client))
    }

    pub fn find_delegation(
        &self,
        client: ClientId,
        file: FileId,
        stateid: StateId,
    ) -> Result<DelegationKind, Status> {
        match self.find(client, file, stateid)?.1 {
            Holding::Delegation(delegation) => Ok(delegation.kind),
            _ => Err(Status::BadStateId),
        }
    }

    /// Whether a delegation would fit in the table, and conflict with nothing that is held now.
    pub fn can_delegate(&self, client: ClientId, file: FileId, write: bool) -> bool {
        if !self.has_room(client, Kind::Delegation) {
            return false;
        }
        let Some(state) = self.files.get(&file) else { return true };
        let is_foreign_writer = |serial| {
            self.entries.get(serial).is_some_and(|entry| entry.client != client && entry.holding.writes())
        };
        let shared = match write {
            true => !state.delegations.is_empty() || state.opens_of(client).count() < state.opens.len(),
            false => {
                self.write_delegation(file).is_some()
                    || state.shares.has_writer() && state.opens.values().any(is_foreign_writer)
            }
        };
        !shared && !state.shares.denies_any() && !state.delegations.contains_key(&client)
    }

    pub fn choose_delegation(
        &mut self,
        offer: &Offer,
        now: Instant,
    ) -> Result<DelegationKind, WhyNoDelegation> {
        let Offer { client, file, share, wants } = *offer;
        let want = wants & ShareAccess::WANT_MASK;
        if want == ShareAccess::WANT_NO_DELEG {
            return Err(WhyNoDelegation::NotWanted);
        } else if want == ShareAccess::WANT_CANCEL {
            return Err(WhyNoDelegation::Cancelled);
        }
        let (write, asked) = (share.writes(), !want.is_empty());
        let reopened = self
            .clients
            .get_mut(&client)
            .is_some_and(|client| client.recently_opened.insert(file, ()).is_some());
        let replaces_open = wants.contains(ShareAccess::WANT_OPEN_XOR_DELEGATION);
        let has_writer = self.files.get(&file).is_some_and(|state| state.shares.has_writer());
        let pays = if write { reopened } else { (reopened || replaces_open) && !has_writer };
        let contended = self.contended.peek(&file).is_some_and(|&at| now < at + CONTENTION_MEMORY);
        if contended || !self.can_delegate(client, file, write) {
            return Err(WhyNoDelegation::Contention { will_push: false });
        }
        if !(asked || pays) || self.back_channel(client).is_none() {
            return Err(WhyNoDelegation::Resource { will_signal: false });
        }
        // The data servers report reads, and delegating the access time would make every reader write it back.
        Ok(DelegationKind {
            write,
            times: wants.contains(ShareAccess::WANT_DELEG_TIMESTAMPS) && (write || asked),
        })
    }

    pub fn add_delegation(
        &mut self,
        (client, file): (ClientId, FileId),
        (handle, granted_by): (FileHandle, CallId),
        kind: DelegationKind,
        (change, size): (u64, u64),
    ) -> StateId {
        let last_view = HolderView { change, size, accessed: None, modified: None };
        let serial = self.insert(
            client,
            file,
            Holding::Delegation(Delegation { kind, granted_by, handle, tenure: Tenure::Held, last_view }),
        );
        self.files.entry(file).or_default().delegations.insert(client, serial);
        self.advance(serial)
    }

    /// The delegation that an earlier reclaim by this client has brought back already.
    pub fn reclaimed_delegation(&self, client: ClientId, file: FileId) -> Option<(StateId, DelegationKind)> {
        let serial = *self.files.get(&file)?.delegations.get(&client)?;
        Some((self.stateid(serial), self.delegation_at(serial)?.kind))
    }

    /// Says whether the holder has new changes that are still only in its cache (RFC 8881 section 10.4.3).
    pub fn note_view(&mut self, file: FileId, view: HolderView, known_size: u64) -> bool {
        let serial = self.write_delegation(file).map(|(_, serial, _)| serial);
        let Some(Holding::Delegation(delegation)) = serial.and_then(|serial| self.holding_mut(serial)) else {
            return false;
        };
        let last = std::mem::replace(&mut delegation.last_view, view);
        view.change > last.change || view.size != last.size && view.size > known_size
    }
}

impl Core {
    /// Recalls the delegations that `usage` by `client` conflicts with, and waits until they are gone.
    pub fn clear_delegations(
        &mut self,
        client: Option<ClientId>,
        file: FileId,
        usage: Use,
    ) -> Result<(), FsError> {
        let Some(state) = self.state.files.get(&file) else { return Ok(()) };
        let conflicting: Vec<_> = match usage {
            Use::Read => self
                .state
                .write_delegation(file)
                .map(|(holder, serial, _)| (holder, serial))
                .into_iter()
                .collect(),
            Use::Change => state.delegations.iter().map(|(&holder, &serial)| (holder, serial)).collect(),
        };
        let others = conflicting.into_iter().filter(|&(holder, _)| Some(holder) != client);
        let outcomes: Vec<_> = others.map(|(holder, serial)| self.take_back(holder, file, serial)).collect();
        outcomes.into_iter().collect()
    }

    /// A recall runs its course even if whoever caused it has given up.
    pub fn sweep_recalls(&mut self) -> Result<(), FsError> {
        let mut recalled = std::mem::take(&mut self.state.recalled);
        recalled.retain(|&serial| self.state.delegation_at(serial).is_some());
        self.state.recalled.extend(&recalled);
        recalled.into_iter().try_for_each(|serial| {
            let Some(entry) = self.state.entries.get(&serial) else { return Ok(()) };
            self.take_back(entry.client, entry.file, serial).or_else(FsError::unless_wait)?;
            self.tables.keep();
            Ok(())
        })
    }

    /// One step towards the end of a delegation. After the last, too, the operation starts again.
    fn take_back(&mut self, holder: ClientId, file: FileId, serial: Serial) -> Result<(), FsError> {
        // A writer must not come back and flush its cache under locks that only it knew of.
        if self.state.write_delegation(file).is_some() {
            self.expel_if_silent(&[holder])?;
        }
        let Some(delegation) = self.state.delegation_at(serial) else { return Ok(()) };
        let tenure = match &delegation.tenure {
            // A silent reader loses no more than is needed.
            _ if self.state.is_silent(holder, self.now) => {
                return self.revoke(serial).and(Err(FsError::Wait));
            }
            Tenure::Held => {
                self.state.contended.insert(file, self.now);
                self.state.recalled.insert(serial);
                self.state.queue(Callback::Recall(serial));
                Tenure::Recalled(self.now)
            }
            Tenure::Recalled(at) if self.now < *at + self.state.lease => return Err(FsError::Wait),
            Tenure::Recalled(_) if delegation.kind.write => {
                self.state.recall_layout_of(holder, file, self.now);
                self.state.layout_of(holder, file).map(|layout| self.state.take_writer(layout));
                Tenure::Revoking(self.seal(file)?)
            }
            Tenure::Recalled(_) => Tenure::Revoking(Vec::new()),
            Tenure::Revoking(fences) => {
                self.await_fences(&fences.clone())?;
                return self.revoke(serial).and(Err(FsError::Wait));
            }
        };
        if let Some(Holding::Delegation(delegation)) = self.state.holding_mut(serial) {
            delegation.tenure = tenure;
        }
        Err(FsError::Wait)
    }

    fn revoke(&mut self, serial: Serial) -> Result<(), FsError> {
        let Some(entry) = self.state.entries.get_mut(&serial) else { return Ok(()) };
        let (holder, file, holding) =
            (entry.client, entry.file, std::mem::replace(&mut entry.holding, Holding::Revoked));
        self.state.files.entry(file).or_default().delegations.remove(&holder);
        self.state.drop_if_unused(file);
        self.state.review_doubt(holder, file);
        if let Some(client) = self.state.clients.get_mut(&holder) {
            warn!(client = %client.address, inode = file.0, "revoked a delegation that was not returned in time");
            (client.revoked, client.told_of_loss_at) = (client.revoked + 1, None);
        }
        // Until it has acknowledged the loss, it must not be able to reclaim (RFC 8881 section 8.4.3).
        self.forfeit(holder);
        self.after_release(file, &holding)
    }

    pub fn return_delegation(
        &mut self,
        client: ClientId,
        file: FileId,
        stateid: StateId,
    ) -> Result<(), Status> {
        self.state.find_delegation(client, file, stateid)?;
        let (serial, _) = self.state.identify(client, stateid)?;
        Ok(self.release(serial)?)
    }
}

impl MetadataServer {
    /// Asks the holder of the file's write delegation. `None` if there is none, or it does not answer.
    pub async fn ask_holder(&self, file: FileId) -> Option<HolderView> {
        let (holder, arguments) =
            self.lock().state.write_delegation(file).map(|(holder, _, delegation)| {
                let all = [
                    Attribute::Change,
                    Attribute::Size,
                    Attribute::TimeDelegAccess,
                    Attribute::TimeDelegModify,
                ];
                let attributes = Bitmap::of(if delegation.kind.times { &all } else { &all[..2] });
                (holder, CbGetAttrArgs { handle: delegation.handle.clone(), attributes }.to_bytes())
            })?;
        let call = self.call_back(holder, CbOpcode::GetAttr, &arguments, None);
        let (Status::Ok, mut results) = tokio::time::timeout(GETATTR_TIMEOUT, call).await.ok()?? else {
            return None;
        };
        let CbGetAttrOk(attributes) = results.get().ok()?;
        let mut values = Decoder::new(attributes.values);
        if !Bitmap::of(&[Attribute::Change, Attribute::Size]).is_subset(attributes.mask) {
            return None;
        }
        let (change, size) = (values.get().ok()?, values.get().ok()?);
        let mut time =
            |attribute| attributes.mask.contains(attribute).then(|| values.get::<Timestamp>().ok()).flatten();
        Some(HolderView {
            change,
            size,
            accessed: time(Attribute::TimeDelegAccess),
            modified: time(Attribute::TimeDelegModify),
        })
    }
}
