//! OPEN and its kin (RFC 8881 section 18.16).

use fanfs_rt::clock;
use fanfs_xdr::nfs4::*;

use super::compound::Compound;
use super::handles::searchable;
use super::set_attributes::Wanted;
use crate::MetadataServer;
use crate::certainty::Inquiry;
use crate::cluster::Fence;
use crate::core::Core;
use crate::exports::Place;
use crate::namespace::{self, Body, Caller, FolderChange, Inode, Name, Permission};
use crate::state::{CallId, DelegationKind, Offer, Owner, Share};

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
    server: &'a MetadataServer,
    arguments: &'a OpenArgs,
    client: ClientId,
    owner: Owner,
    call: CallId,
    place: Place<'a>,
    caller: Caller,
    share: Share,
    creation: Option<Creation>,
}

/// The file that a claim leads to.
struct Found {
    inode: Inode,
    change: ChangeInfo,
    attributes_set: Bitmap,
    fences: Vec<Fence>,
}

impl Found {
    fn as_it_is(inode: Inode, change: ChangeInfo) -> Self {
        Self { inode, change, attributes_set: Bitmap::EMPTY, fences: Vec::new() }
    }
}

impl Opening<'_> {
    fn admit(
        &self,
        core: &mut Core,
        inquiry: &mut Inquiry,
        inode: &Inode,
        check_permission: bool,
    ) -> Result<(), Status> {
        inode.file()?;
        if self.share.writes() {
            self.place.writable()?;
        }
        if check_permission && self.share.writes() {
            self.caller.check(inode, Permission::WRITE)?;
        }
        if check_permission && self.share.reads() {
            self.caller.check_read_data(inode)?;
        }
        if check_permission && !self.share.writes() {
            core.check_end_is_known(inode)?;
        }
        core.check_open(&self.owner, Some(inode.id), self.share)?;
        // The other claims are for opens that the client has already.
        if matches!(self.arguments.claim, Claim::Null(_) | Claim::Fh) {
            core.check_certain(inode.id, Some(self.client), inquiry)?;
        }
        Ok(())
    }

    /// Two nodes that booted together can well pick the same verifier, from their clock ticks and a pid.
    fn own_verifier(&self, core: &mut Core, verifier: [u8; 8]) -> Result<[u8; 8], Status> {
        let mut digest = [0; 8];
        blake3::Hasher::new()
            .update(&verifier)
            .update(core.state.owner_of(self.client)?)
            .finalize_xof()
            .fill(&mut digest);
        Ok(digest)
    }

    fn create(
        &self,
        core: &mut Core,
        folder: Inode,
        name: &Name,
        creation: &Creation,
    ) -> Result<Found, Status> {
        self.place.writable()?;
        core.check_open(&self.owner, None, self.share)?;
        let verifier = match creation.if_present {
            IfPresent::Verify(verifier) => Some(self.own_verifier(core, verifier)?),
            _ => None,
        };
        let settings = core.policy.defaults();
        let (body, changes) = (Body::empty_file(settings, verifier), &creation.wanted.changes);
        let (mut inode, change) =
            namespace::create(&mut core.tables, &self.caller, folder, name, body, changes, clock::now())?;
        if core.review_new_file(&mut inode)? {
            core.tables.put_inode(&inode);
        }
        if let Some(size @ 1..) = creation.wanted.size {
            core.resize(&mut inode, size)?;
            core.tables.put_inode(&inode);
        }
        Ok(Found { attributes_set: creation.mask, ..Found::as_it_is(inode, change.into()) })
    }

    fn by_name(&self, core: &mut Core, inquiry: &mut Inquiry, name: &bytes::Bytes) -> Result<Found, Status> {
        let folder = core.tables.inode(self.place.file)?;
        searchable(&folder)?;
        let name = Name::new(name.clone())?;
        let Some(entry) = core.tables.look_up(&self.caller, &folder, &name)? else {
            return self.create(core, folder, &name, self.creation.as_ref().ok_or(Status::NoEnt)?);
        };
        if self.place.is_passage() {
            return Err(Status::NoEnt);
        }
        let mut found = Found::as_it_is(core.tables.inode(entry.file)?, FolderChange::none(&folder).into());
        let inode = &mut found.inode;
        match &self.creation {
            Some(Creation { if_present: IfPresent::Verify(verifier), mask, .. }) => {
                let own = Some(self.own_verifier(core, *verifier)?);
                if !inode.file().is_ok_and(|file| file.create_verifier == own) {
                    return Err(Status::Exist);
                }
                self.admit(core, inquiry, inode, !self.caller.controls(inode))?;
                found.attributes_set = *mask;
            }
            Some(Creation { if_present: IfPresent::Fail, .. }) => return Err(Status::Exist),
            // Of the attributes, only a size of zero applies to a file that exists.
            Some(Creation { wanted: Wanted { size: Some(0), .. }, .. }) => {
                inode.file()?;
                self.place.writable()?;
                self.caller.check(inode, Permission::WRITE)?;
                self.admit(core, inquiry, inode, true)?;
                // Truncating is writing, whatever access was asked for.
                core.check_open(&self.owner, Some(inode.id), Share::WRITE)?;
                found.fences = core.truncate(&self.caller, inode, 0)?;
                core.tables.put_inode(inode);
                found.attributes_set.insert(Attribute::Size);
            }
            _ => self.admit(core, inquiry, inode, true)?,
        }
        Ok(found)
    }

    fn find(&self, core: &mut Core, inquiry: &mut Inquiry) -> Result<Found, Status> {
        let reclaim = matches!(self.arguments.claim, Claim::Previous(_));
        // Turning a delegation into an open takes nothing new, and a recall in grace needs it.
        if !matches!(self.arguments.claim, Claim::DelegateCurrent { .. } | Claim::DelegateCurrentFh(_)) {
            core.state.check_claim(self.client, reclaim, core.now)?;
        }
        let (file, delegation) = match &self.arguments.claim {
            Claim::Null(name) => return self.by_name(core, inquiry, name),
            Claim::Fh | Claim::Previous(_) => (self.place.file, None),
            Claim::DelegateCurrentFh(stateid) => (self.place.file, Some(*stateid)),
            Claim::DelegateCurrent { stateid, name } => {
                let (folder, name) = (core.tables.inode(self.place.file)?, Name::new(name.clone())?);
                let entry =
                    core.tables.look_up(&self.caller, &folder, &name)?.filter(|_| !self.place.is_passage());
                (entry.ok_or(Status::NoEnt)?.file, Some(*stateid))
            }
            Claim::DelegatePrevious(_) | Claim::DelegatePreviousFh => return Err(Status::NotSupp),
        };
        let inode = core.tables.inode(file)?;
        let delegated =
            delegation.map(|stateid| core.state.find_delegation(self.client, file, stateid)).transpose()?;
        // The open exists already, and the mode may have changed since: a file made read-only is still written.
        let was_allowed = reclaim && self.caller.controls(&inode)
            || delegated.is_some_and(|kind| kind.write || !self.share.writes());
        match self.admit(core, inquiry, &inode, !was_allowed) {
            Err(Status::ShareDenied) if reclaim => Err(Status::ReclaimConflict),
            admitted => admitted.map(|()| Found::as_it_is(inode, ChangeInfo::default())),
        }
    }

    fn delegate(&self, core: &mut Core, inode: &Inode) -> Delegation {
        let (client, file, wants) = (self.client, inode.id, self.arguments.access);
        let reclaimed = |write, times| Ok(DelegationKind { write, times });
        // A write delegation also comes back with an open for reading, whose locks it may be hiding.
        let may_write = || {
            let is_permitted =
                self.caller.controls(inode) || self.caller.check(inode, Permission::WRITE).is_ok();
            self.share.writes() || self.place.is_writable() && is_permitted
        };
        // Under a delegation the client would not see what it does through the file's other handles.
        let has_other_handle =
            core.state.held_through_others((client, file), self.place.export_id()).next().is_some();
        let choice = match self.arguments.claim {
            Claim::Null(_) | Claim::Fh if has_other_handle => {
                Err(WhyNoDelegation::Contention { will_push: false })
            }
            Claim::Null(_) | Claim::Fh => {
                core.state.choose_delegation(&Offer { client, file, share: self.share, wants }, core.now)
            }
            Claim::Previous(DelegationType::Read) => reclaimed(false, false),
            Claim::Previous(DelegationType::ReadWithTimes) => reclaimed(false, true),
            Claim::Previous(DelegationType::Write) if may_write() => reclaimed(true, false),
            Claim::Previous(DelegationType::WriteWithTimes) if may_write() => reclaimed(true, true),
            _ => return Delegation::None,
        };
        let (stateid, kind) = match choice {
            Ok(kind) if core.state.can_delegate(client, file, kind.write) => {
                let handle = self.server.exports.read().handle(self.place.with(file));
                (
                    core.state.add_delegation(
                        (client, file),
                        (handle, self.call),
                        kind,
                        (inode.version, inode.size()),
                    ),
                    kind,
                )
            }
            Ok(_) => match core.state.reclaimed_delegation(client, file) {
                Some(held) => held,
                None => return Delegation::None,
            },
            Err(_) if !wants.intersects(ShareAccess::WANT_MASK) => return Delegation::None,
            Err(why) => return Delegation::NoneExplained(why),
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
        match (kind.write, kind.times) {
            (false, false) => Delegation::Read(read),
            (false, true) => Delegation::ReadWithTimes(read),
            (true, false) => Delegation::Write(write),
            (true, true) => Delegation::WriteWithTimes(write),
        }
    }

    fn run(&self, core: &mut Core, inquiry: &mut Inquiry) -> Result<(Found, OpenOk), Status> {
        let found = self.find(core, inquiry)?;
        let file = found.inode.id;
        let mut flags = OpenFlags::LOCKTYPE_POSIX | OpenFlags::PRESERVE_UNLINKED | OpenFlags::MAY_NOTIFY_LOCK;
        let delegation = self.delegate(core, &found.inode);
        let replaces_open = self.arguments.access.contains(ShareAccess::WANT_OPEN_XOR_DELEGATION)
            && matches!(self.arguments.claim, Claim::Null(_) | Claim::Fh)
            && self.arguments.deny.is_empty()
            && delegation_stateid(&delegation).is_some()
            && !core.state.has_open(&self.owner, file);
        flags.set(OpenFlags::NO_OPEN_STATEID, replaces_open);
        let stateid = if replaces_open {
            StateId::ANONYMOUS
        } else {
            core.add_open(self.owner.clone(), file, self.share)
        };
        if matches!(self.arguments.claim, Claim::Previous(_)) && self.share.writes() {
            core.note_write_reclaimed(self.client, file)?;
        }
        let is_new_open = matches!(self.arguments.claim, Claim::Null(_) | Claim::Fh);
        if is_new_open && !self.share.writes() && found.inode.size() == 0 {
            core.note_used_without_data(&found.inode);
        }
        let reply =
            OpenOk { stateid, change: found.change, flags, attributes_set: found.attributes_set, delegation };
        Ok((found, reply))
    }
}

fn delegation_stateid(delegation: &Delegation) -> Option<StateId> {
    match delegation {
        Delegation::Read(read) | Delegation::ReadWithTimes(read) => Some(read.stateid),
        Delegation::Write(write) | Delegation::WriteWithTimes(write) => Some(write.stateid),
        Delegation::None | Delegation::NoneExplained(_) => None,
    }
}

impl Compound<'_> {
    pub async fn open(&mut self, arguments: OpenArgs) -> Result<OpenOk, Status> {
        let place = self.place()?;
        if ShareAccess::from_bits(arguments.access.bits()).is_none()
            || arguments.create.is_some() && !matches!(arguments.claim, Claim::Null(_))
        {
            return Err(Status::Inval);
        }
        let opening = Opening {
            server: self.server,
            arguments: &arguments,
            client: self.client()?,
            owner: Owner::of_open(self.client()?, place.export_id(), &arguments.owner.owner),
            call: self.turn()?.call_id(),
            place,
            caller: self.caller(place),
            share: Share::new(arguments.access, arguments.deny)?,
            creation: arguments
                .create
                .as_ref()
                .map(|how| Creation::new(how, self.header.minor_version))
                .transpose()?,
        };
        let (found, reply) = self.run_past_doubt(|core, inquiry| opening.run(core, inquiry)).await?;
        self.server.wait_for(&found.fences).await;
        self.move_to(place.with(found.inode.id));
        // The LAYOUTGET that follows needs something to stand on, also when there is no open.
        let no_open = reply.flags.contains(OpenFlags::NO_OPEN_STATEID);
        self.adopt(delegation_stateid(&reply.delegation).filter(|_| no_open).unwrap_or(reply.stateid));
        Ok(reply)
    }

    pub async fn open_downgrade(&mut self, arguments: OpenDowngradeArgs) -> Result<OpenDowngradeOk, Status> {
        let (file, client, stateid) =
            (self.place()?.file, self.client()?, self.resolve_exactly(arguments.stateid)?);
        let share = Share::new(arguments.access, arguments.deny)?;
        let stateid = self.run(|core| core.downgrade(client, file, stateid, share)).await?;
        Ok(OpenDowngradeOk(self.adopt(stateid)))
    }

    pub async fn close(&mut self, arguments: CloseArgs) -> Result<CloseOk, Status> {
        let (file, client, stateid) =
            (self.held_file()?, self.client()?, self.resolve_exactly(arguments.stateid)?);
        self.run(|core| core.close(client, file, stateid)).await?;
        Ok(CloseOk(self.adopt(StateId::INVALID)))
    }

    pub async fn deleg_return(&mut self, DelegReturnArgs(stateid): DelegReturnArgs) -> Result<(), Status> {
        let (file, client, stateid) = (self.held_file()?, self.client()?, self.resolve(stateid)?);
        self.run(|core| core.return_delegation(client, file, stateid)).await
    }
}
