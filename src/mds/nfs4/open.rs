//! OPEN and its kin (RFC 8881 section 18.16).

use std::sync::Arc;

use fanfs_layout::{FileId, Permission};
use fanfs_xdr::nfs4::{
    Ace, AceFlags, AceType, Attribute, Attributes, Bitmap, Claim, DelegationType, OpenArgs, ShareAccess,
    StateId, Status, WhyNoDelegation, *,
};

use super::compound::Compound;
use super::handles::searchable;
use super::set_attributes::Wanted;
use super::sighting::Sighting;
use crate::error::FsError;
use crate::exports::{Exports, Resolved};
use crate::fs::{Inquiry, Tx};
use crate::namespace::{Caller, DirectoryChange, Name, NewFile, look_up};
use crate::policy::note_used_without_data;
use crate::schema::{Fence, Inode};
use crate::state::{CallId, Client, DelegationKind, Offer, Owner, Share};

/// What to do if the name exists.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfPresent {
    Open,
    Fail,
    /// Fail, unless it was this very request that made it.
    Verify([u8; 8]),
}

struct Creation {
    if_present: IfPresent,
    wanted: Wanted,
    mask: Bitmap,
}

impl Creation {
    fn new(how: &CreateHow, minor_version: u32) -> Result<Self, Status> {
        let none = Attributes::default();
        let (if_present, attributes) = match how {
            CreateHow::Unchecked(attributes) => (IfPresent::Open, attributes),
            CreateHow::Guarded(attributes) => (IfPresent::Fail, attributes),
            CreateHow::Exclusive(verifier) => (IfPresent::Verify(verifier.0), &none),
            CreateHow::Exclusive41 { verifier, attributes } => (IfPresent::Verify(verifier.0), attributes),
        };
        let wanted = Wanted::at_creation(attributes, minor_version)?;
        Ok(Self { if_present, wanted, mask: attributes.mask })
    }
}

struct Opening<'a> {
    exports: &'a Exports,
    arguments: &'a OpenArgs,
    client: &'a Arc<Client>,
    owner: Owner,
    call: CallId,
    resolved: Resolved<'a>,
    caller: Caller,
    share: Share,
    creation: Option<Creation>,
}

/// The file that a claim leads to.
struct Found {
    inode: Arc<Inode>,
    change: ChangeInfo,
    attributes_set: Bitmap,
    fences: Vec<Fence>,
}

impl Found {
    fn as_it_is(inode: Arc<Inode>, change: ChangeInfo) -> Self {
        Self { inode, change, attributes_set: Bitmap::EMPTY, fences: Vec::new() }
    }
}

impl Opening<'_> {
    fn admit(
        &self,
        tx: &mut Tx,
        inquiry: &mut Inquiry,
        inode: &Inode,
        check_permission: bool,
    ) -> Result<(), Status> {
        inode.file()?;
        if self.share.writes() {
            self.resolved.writable()?;
        }
        if check_permission && self.share.writes() {
            self.caller.check(inode, Permission::WRITE)?;
        }
        if check_permission && self.share.reads() {
            self.caller.check_read_data(inode)?;
        }
        if check_permission && !self.share.writes() {
            tx.check_end_is_known(inode)?;
        }
        tx.state().check_open(self.client, &self.owner, Some(inode.id), self.share)?;
        // The other claims are for opens that the client has already.
        if matches!(self.arguments.claim, Claim::Null(_) | Claim::Fh) {
            tx.check_certain(inode.id, Some(self.client.id), inquiry)?;
        }
        Ok(())
    }

    /// Makes an exclusive create's verifier the client's own. Two nodes that booted together can well pick the same
    /// one, from their clock ticks and a pid.
    fn own_verifier(&self, verifier: [u8; 8]) -> [u8; 8] {
        let mut digest = [0; 8];
        blake3::Hasher::new().update(&verifier).update(&self.client.owner).finalize_xof().fill(&mut digest);
        digest
    }

    fn create(
        &self,
        tx: &mut Tx,
        directory: FileId,
        name: &Name,
        creation: &Creation,
    ) -> Result<Found, Status> {
        self.resolved.writable()?;
        tx.state().check_open(self.client, &self.owner, None, self.share)?;
        let verifier = match creation.if_present {
            IfPresent::Verify(verifier) => Some(self.own_verifier(verifier)),
            _ => None,
        };
        let new = NewFile { name, body: tx.empty_file(verifier), attributes: &creation.wanted.changes };
        let (file, change) = tx.create(&self.caller, directory, new)?;
        if let Some(size @ 1..) = creation.wanted.size {
            tx.objects().resize(file, size)?;
        }
        Ok(Found { attributes_set: creation.mask, ..Found::as_it_is(tx.inode(file)?, change.into()) })
    }

    fn by_name(&self, tx: &mut Tx, inquiry: &mut Inquiry, name: &bytes::Bytes) -> Result<Found, Status> {
        let directory = if self.creation.is_some() {
            tx.inode_for_update(self.resolved.file)?
        } else {
            tx.inode(self.resolved.file)?
        };
        searchable(&directory)?;
        let name = Name::new(name.clone())?;
        let Some(entry) = look_up(tx, &self.caller, &directory, &name)? else {
            return self.create(tx, directory.id, &name, self.creation.as_ref().ok_or(Status::NoEnt)?);
        };
        if self.resolved.is_pseudo() {
            return Err(Status::NoEnt);
        }
        let mut found =
            Found::as_it_is(tx.inode_for_update(entry.file)?, DirectoryChange::none(&directory).into());
        let inode = &found.inode.clone();
        match &self.creation {
            Some(Creation { if_present: IfPresent::Verify(verifier), mask, .. }) => {
                let own = Some(self.own_verifier(*verifier));
                if !inode.file().is_ok_and(|file| file.create_verifier == own) {
                    return Err(Status::Exist);
                }
                self.admit(tx, inquiry, inode, !self.caller.controls(inode))?;
                found.attributes_set = *mask;
            }
            Some(Creation { if_present: IfPresent::Fail, .. }) => return Err(Status::Exist),
            // Of the attributes, only a size of zero applies to a file that exists.
            Some(Creation { wanted: Wanted { size: Some(0), .. }, .. }) => {
                inode.file()?;
                self.resolved.writable()?;
                self.caller.check(inode, Permission::WRITE)?;
                self.admit(tx, inquiry, inode, true)?;
                // Truncating is writing, whatever access was asked for.
                tx.state().check_open(self.client, &self.owner, Some(inode.id), Share::WRITE)?;
                found.fences = tx.truncate(inode.id, 0, self.caller.is_root())?;
                found.inode = tx.inode(inode.id)?;
                found.attributes_set.insert(Attribute::Size);
            }
            _ => self.admit(tx, inquiry, inode, true)?,
        }
        Ok(found)
    }

    fn find(&self, tx: &mut Tx, inquiry: &mut Inquiry) -> Result<Found, Status> {
        let reclaim = matches!(self.arguments.claim, Claim::Previous(_));
        // Turning a delegation into an open takes nothing new, and a recall in grace needs it.
        if !matches!(self.arguments.claim, Claim::DelegateCurrent { .. } | Claim::DelegateCurrentFh(_)) {
            tx.state().check_claim(self.client, reclaim)?;
        }
        let (file, delegation) = match &self.arguments.claim {
            Claim::Null(name) => return self.by_name(tx, inquiry, name),
            Claim::Fh | Claim::Previous(_) => (self.resolved.file, None),
            Claim::DelegateCurrentFh(stateid) => (self.resolved.file, Some(*stateid)),
            Claim::DelegateCurrent { stateid, name } => {
                let (directory, name) = (tx.inode(self.resolved.file)?, Name::new(name.clone())?);
                let entry =
                    look_up(tx, &self.caller, &directory, &name)?.filter(|_| !self.resolved.is_pseudo());
                (entry.ok_or(Status::NoEnt)?.file, Some(*stateid))
            }
            Claim::DelegatePrevious(_) | Claim::DelegatePreviousFh => return Err(Status::NotSupp),
        };
        let (inode, state) = (tx.inode_for_update(file)?, tx.file_state(file)?);
        let delegated = delegation.map(|stateid| state.find_delegation(self.client, stateid)).transpose()?;
        // The open exists already, and the mode may have changed since: a file made read-only is still written.
        let was_allowed = reclaim && self.caller.controls(&inode)
            || delegated.is_some_and(|kind| kind.write || !self.share.writes());
        match self.admit(tx, inquiry, &inode, !was_allowed) {
            Err(Status::ShareDenied) if reclaim => Err(Status::ReclaimConflict),
            admitted => admitted.map(|()| Found::as_it_is(inode, ChangeInfo::default())),
        }
    }

    fn delegate(&self, tx: &mut Tx, inode: &Inode) -> Result<Delegation, FsError> {
        let (client, file, wants) = (self.client, inode.id, self.arguments.access);
        let reclaimed = |write, times| Ok(DelegationKind { write, times });
        // A write delegation also comes back with an open for reading, whose locks it may be hiding.
        let may_write = || {
            let is_permitted =
                self.caller.controls(inode) || self.caller.check(inode, Permission::WRITE).is_ok();
            self.share.writes() || self.resolved.is_writable() && is_permitted
        };
        // Under a delegation the client would not see what it does through the file's other handles.
        let has_other_handle =
            tx.file_state(file)?.writes_through_others(client.id, self.resolved.export_id()).is_some();
        let choice = match self.arguments.claim {
            Claim::Null(_) | Claim::Fh if has_other_handle => {
                Err(WhyNoDelegation::Contention { will_push: false })
            }
            Claim::Null(_) | Claim::Fh => tx.state().choose_delegation(client, file, self.share, wants)?,
            Claim::Previous(DelegationType::Read) => reclaimed(false, false),
            Claim::Previous(DelegationType::ReadWithTimes) => reclaimed(false, true),
            Claim::Previous(DelegationType::Write) if may_write() => reclaimed(true, false),
            Claim::Previous(DelegationType::WriteWithTimes) if may_write() => reclaimed(true, true),
            _ => return Ok(Delegation::None),
        };
        let kind = match choice {
            Ok(kind) => kind,
            Err(_) if !wants.intersects(ShareAccess::WANT_MASK) => return Ok(Delegation::None),
            Err(why) => return Ok(Delegation::NoneExplained(why)),
        };
        tx.state().add_delegation(
            Offer { client, inode, handle: self.exports.handle(self.resolved.with(file)), call: self.call },
            kind,
        )?;
        let Some((stateid, kind)) = tx.file_state(file)?.delegation_of(client.id) else {
            return Ok(Delegation::None);
        };
        // An entry that allows nothing: the client asks ACCESS about each user.
        let permissions = Ace {
            kind: AceType::Allow,
            flags: AceFlags::empty(),
            mask: AceMask::empty(),
            who: Default::default(),
        };
        let read = ReadDelegation { stateid, recall: false, permissions: permissions.clone() };
        // With no space promised, close() still flushes, and so still reports a full drive.
        let write = WriteDelegation { stateid, recall: false, space_limit: SpaceLimit::Size(0), permissions };
        Ok(match (kind.write, kind.times) {
            (false, false) => Delegation::Read(read),
            (false, true) => Delegation::ReadWithTimes(read),
            (true, false) => Delegation::Write(write),
            (true, true) => Delegation::WriteWithTimes(write),
        })
    }

    fn run(&self, tx: &mut Tx, inquiry: &mut Inquiry) -> Result<(Sighting, Vec<Fence>, OpenOk), Status> {
        let found = self.find(tx, inquiry)?;
        let file = found.inode.id;
        let mut flags = OpenFlags::LOCKTYPE_POSIX | OpenFlags::PRESERVE_UNLINKED | OpenFlags::MAY_NOTIFY_LOCK;
        let delegation = self.delegate(tx, &found.inode)?;
        let replaces_open = self.arguments.access.contains(ShareAccess::WANT_OPEN_XOR_DELEGATION)
            && matches!(self.arguments.claim, Claim::Null(_) | Claim::Fh)
            && self.arguments.deny.is_empty()
            && delegation.stateid().is_some()
            && !tx.file_state(file)?.has_open(&self.owner);
        flags.set(OpenFlags::NO_OPEN_STATEID, replaces_open);
        let stateid = if replaces_open {
            StateId::ANONYMOUS
        } else {
            tx.state().add_open(self.client, self.owner.clone(), file, self.share)?
        };
        if matches!(self.arguments.claim, Claim::Previous(_)) && self.share.writes() {
            let now = tx.now();
            tx.file_state_mut(file)?.note_write_reclaimed(self.client.id, now);
        }
        let is_new_open = matches!(self.arguments.claim, Claim::Null(_) | Claim::Fh);
        if is_new_open && !self.share.writes() && found.inode.size() == 0 {
            note_used_without_data(tx, &found.inode)?;
        }
        let reply =
            OpenOk { stateid, change: found.change, flags, attributes_set: found.attributes_set, delegation };
        Ok((Sighting::of(tx, file, self.client.id)?, found.fences, reply))
    }
}

impl Compound<'_> {
    pub async fn open(&mut self, arguments: OpenArgs) -> Result<OpenOk, Status> {
        let resolved = self.resolved()?;
        if ShareAccess::from_bits(arguments.access.bits()).is_none()
            || arguments.create.is_some() && !matches!(arguments.claim, Claim::Null(_))
        {
            return Err(Status::Inval);
        }
        let opening = Opening {
            exports: self.exports,
            arguments: &arguments,
            client: self.client()?,
            owner: Owner::of_open(self.client()?.id, resolved.export_id(), &arguments.owner.owner),
            call: self.slot()?.call_id(),
            resolved,
            caller: self.caller(resolved),
            share: Share::new(arguments.access, arguments.deny)?,
            creation: arguments
                .create
                .as_ref()
                .map(|how| Creation::new(how, self.header.minor_version))
                .transpose()?,
        };
        let (sighting, fences, reply) = self.run_past_doubt(|tx, inquiry| opening.run(tx, inquiry)).await?;
        self.move_to(resolved.with(sighting.inode.id));
        if fences.is_empty() {
            self.sighting = Some(sighting);
        } else {
            self.server.fs.wait_for(&fences).await;
        }
        // The LAYOUTGET that follows needs something to stand on, also when there is no open.
        let no_open = reply.flags.contains(OpenFlags::NO_OPEN_STATEID);
        self.adopt(reply.delegation.stateid().filter(|_| no_open).unwrap_or(reply.stateid));
        Ok(reply)
    }

    pub async fn open_downgrade(&mut self, arguments: OpenDowngradeArgs) -> Result<OpenDowngradeOk, Status> {
        let (file, client, stateid) =
            (self.resolved()?.file, self.client()?, self.resolve_exactly(arguments.stateid)?);
        let share = Share::new(arguments.access, arguments.deny)?;
        let stateid = self.change_state(file, |state, _| state.downgrade(client, stateid, share)).await?;
        Ok(OpenDowngradeOk(self.adopt(stateid)))
    }

    pub async fn close(&mut self, arguments: CloseArgs) -> Result<CloseOk, Status> {
        let (file, client, stateid) =
            (self.held_file()?, self.client()?, self.resolve_exactly(arguments.stateid)?);
        self.run(|tx| {
            let now = tx.now();
            // A file whose inode is damaged can be closed too.
            if tx.file_state_mut(file)?.close(client, stateid, now)?.writes()
                && let Ok(inode) = tx.inode(file)
            {
                let client = client.clone();
                tx.on_commit(move || client.note_closed(inode.size() == 0));
            }
            Ok(())
        })
        .await?;
        Ok(CloseOk(self.adopt(StateId::INVALID)))
    }

    pub async fn deleg_return(&mut self, DelegReturnArgs(stateid): DelegReturnArgs) -> Result<(), Status> {
        let (file, client, stateid) = (self.held_file()?, self.client()?, self.resolve(stateid)?);
        self.change_state(file, |state, now| state.return_delegation(client, stateid, now)).await
    }
}
