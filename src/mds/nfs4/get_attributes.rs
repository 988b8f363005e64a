//! GETATTR, VERIFY and NVERIFY, and the encoding of attributes (RFC 8881 section 5).

use std::sync::Arc;

use fanfs_layout::{FILE_SIZE_MAX, FileId};
use fanfs_rt::clock;
use fanfs_xdr::nfs4::Attribute::{self, *};
use fanfs_xdr::nfs4::{
    self, Attributes, Bitmap, ChangeAttrType, FileType, GetAttrArgs, LayoutType, NVerifyArgs, Status, Time,
    VerifyArgs,
};
use fanfs_xdr::{Encoder, List};

use super::Nfs4Server;
use super::compound::Compound;
use super::sighting::Sighting;
use crate::error::FsError;
use crate::exports::Resolved;
use crate::fs::Tx;
use crate::limits::IO_BYTES_MAX;
use crate::namespace::{LINKS_MAX, NAME_BYTES_MAX};
use crate::quota::Allowance;
use crate::schema::{Body, Inode};
use crate::state::Use;

/// The attributes that a write to a data server changes.
pub const FROM_DATA_SERVERS: Bitmap = Bitmap::of(&[Change, Size, SpaceUsed, TimeMetadata, TimeModify]);
const OF_THE_VOLUME: Bitmap =
    Bitmap::of(&[FilesAvail, FilesFree, FilesTotal, SpaceAvail, SpaceFree, SpaceTotal]);
const WRITE_ONLY: Bitmap =
    Bitmap::of(&[TimeAccessSet, TimeModifySet, ModeUmask, TimeDelegAccess, TimeDelegModify]);
const AT_EXCLUSIVE_CREATE: Bitmap =
    Bitmap::of(&[Size, Acl, Mode, Owner, OwnerGroup, TimeAccessSet, TimeModifySet, ModeUmask]);
#[rustfmt::skip]
const SUPPORTED: Bitmap = FROM_DATA_SERVERS.union(OF_THE_VOLUME).union(WRITE_ONLY).union(Bitmap::of(&[
    SupportedAttrs, Type, FhExpireType, LinkSupport, SymlinkSupport, NamedAttr, Fsid, UniqueHandles, LeaseTime,
    ReadDirError, CanSetTime, CaseInsensitive, CasePreserving, ChownRestricted, FileHandle, Attribute::FileId,
    Homogeneous, MaxFileSize, MaxLink, MaxName, MaxRead, MaxWrite, Mode, NoTrunc, NumLinks, Owner, OwnerGroup,
    RawDev, TimeAccess, TimeCreate, TimeDelta, MountedOnFileId, FsLayoutTypes, SupportedExclusiveCreate,
    Acl, AclSupport, CloneBlockSize, ChangeAttrType, XattrSupport, OpenArguments,
]));
/// Roughly what a small file takes in the store, for the inode counts of `df -i`.
const STORE_BYTES_PER_FILE: u64 = 512;

pub fn supported(minor_version: u32) -> Bitmap {
    const UP_TO_4_1: Bitmap = Bitmap::from_bits((1 << CloneBlockSize as u32) - 1);
    if minor_version > 1 { SUPPORTED } else { SUPPORTED.intersection(UP_TO_4_1) }
}

/// Gives those of the `asked` attributes that the client gets.
pub fn readable(asked: Bitmap, minor_version: u32) -> Result<Bitmap, Status> {
    let mask = asked.intersection(supported(minor_version));
    if mask.intersection(WRITE_ONLY).is_empty() { Ok(mask) } else { Err(Status::Inval) }
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    bytes: Allowance,
    files: Allowance,
}

impl Usage {
    /// Gives the usage of the volume, or of the quotas over `file`. It is only worked out if `mask` needs it.
    pub fn of(tx: &mut Tx, file: FileId, mask: Bitmap) -> Result<Self, FsError> {
        if mask.intersection(OF_THE_VOLUME).is_empty() {
            return Ok(Self::default());
        }
        let ([bytes, files], capacity) =
            (tx.fs().quotas().allowances(tx, file)?, tx.cluster().space().capacity());
        let files_free = tx.db().commits().space().free_bytes / STORE_BYTES_PER_FILE;
        let within = |quota: Option<Allowance>, limit, free: u64| match quota {
            Some(quota) => Allowance { available: quota.available.min(free), ..quota },
            None => Allowance { limit, unused: free, available: free },
        };
        Ok(Usage {
            bytes: within(bytes, capacity.total_bytes, capacity.free_bytes),
            files: within(files, tx.db().ids().counters().files + files_free, files_free),
        })
    }
}

fn file_type(body: &Body) -> FileType {
    match body {
        Body::File(_) => FileType::Regular,
        Body::Directory(_) => FileType::Directory,
        Body::Block(_) => FileType::Block,
        Body::Character(_) => FileType::Character,
        Body::Symlink(_) => FileType::Symlink,
        Body::Socket => FileType::Socket,
        Body::Fifo => FileType::Fifo,
    }
}

/// Encodes an owner or group. Under AUTH_SYS that is its number in decimal (RFC 8881 section 5.9).
fn put_id(out: &mut Encoder, id: u32) -> &mut Encoder {
    out.opaque(itoa::Buffer::new().format(id).as_bytes())
}

/// Gives what OPEN understands, as bitmaps of the values in RFC 9754 section 3.1.
fn open_arguments() -> nfs4::OpenArguments {
    nfs4::OpenArguments {
        share_access: Bitmap::from_bits(0b1110),
        share_deny: Bitmap::from_bits(0b1111),
        // Any delegation, none, cancel; delegated times; a delegation instead of an open.
        share_access_want: Bitmap::from_bits(1 << 3 | 1 << 4 | 1 << 5 | 1 << 20 | 1 << 21),
        // All but the two that reclaim a delegation after the *client* has restarted.
        claim: Bitmap::from_bits(0b11_0111),
        create_mode: Bitmap::from_bits(0b1111),
    }
}

/// What a file's attributes are made from.
pub struct Subject<'a> {
    pub resolved: Resolved<'a>,
    pub inode: &'a Inode,
    pub usage: Usage,
}

impl Nfs4Server {
    /// Writes a `fattr4`. `mask` must have come from [`readable`].
    pub fn put_attributes(&self, out: &mut Encoder, subject: &Subject, mask: Bitmap, minor_version: u32) {
        out.put(&mask).nest(|out| self.put_values(out, subject, mask, minor_version));
    }

    fn put_values(&self, out: &mut Encoder, subject: &Subject, mask: Bitmap, minor_version: u32) {
        let Subject { resolved, inode, usage } = subject;
        for attribute in mask.attributes() {
            match attribute {
                SupportedAttrs => out.put(&supported(minor_version)),
                Type => out.put(&file_type(&inode.body)),
                // FH4_PERSISTENT.
                FhExpireType => out.put(&0u32),
                Change => out.put(&inode.version),
                Size => out.put(&inode.size()),
                LinkSupport | SymlinkSupport | CanSetTime | CasePreserving | ChownRestricted
                | Homogeneous | NoTrunc | XattrSupport => out.put(&true),
                // A file has a handle for each export that it is reached through.
                NamedAttr | CaseInsensitive | UniqueHandles => out.put(&false),
                Fsid => out.put(&self.fs.volume().cluster.0),
                LeaseTime => out.put(&self.lease_seconds),
                ReadDirError => out.put(&Status::Ok),
                FileHandle => out.opaque(&self.exports.current().signed(*resolved)),
                Attribute::FileId | MountedOnFileId => out.put(&inode.id),
                FilesAvail => out.put(&usage.files.available),
                FilesFree => out.put(&usage.files.unused),
                FilesTotal => out.put(&usage.files.limit),
                MaxFileSize => out.put(&FILE_SIZE_MAX),
                CloneBlockSize => out.put(&super::copy::CLONE_BLOCK_BYTES),
                MaxLink => out.put(&LINKS_MAX),
                MaxName => out.put(&(NAME_BYTES_MAX as u32)),
                MaxRead | MaxWrite => out.put(&u64::from(IO_BYTES_MAX)),
                Acl => out.put(&super::acl::encode(inode)),
                AclSupport => out.put(&(nfs4::AclSupport::ALLOW | nfs4::AclSupport::DENY)),
                Mode => out.put(&inode.mode),
                NumLinks => out.put(&inode.links),
                Owner => put_id(out, inode.uid),
                OwnerGroup => put_id(out, inode.gid),
                RawDev => match &inode.body {
                    Body::Block(device) | Body::Character(device) => out.put(device),
                    _ => out.put(&nfs4::DeviceNumbers::default()),
                },
                SpaceAvail => out.put(&usage.bytes.available),
                SpaceFree => out.put(&usage.bytes.unused),
                SpaceTotal => out.put(&usage.bytes.limit),
                SpaceUsed => out.put(&inode.file().map_or(0, |file| file.allocated_bytes)),
                TimeAccess => out.put(&inode.accessed),
                TimeCreate => out.put(&inode.created),
                TimeDelta => out.put(&Time { seconds: 0, nanoseconds: 1 }),
                TimeMetadata => out.put(&inode.changed),
                TimeModify => out.put(&inode.modified),
                FsLayoutTypes => out.put(&List::<_, 1>(vec![LayoutType::FLEX_FILES])),
                SupportedExclusiveCreate => {
                    out.put(&AT_EXCLUSIVE_CREATE.intersection(supported(minor_version)))
                }
                // It does only rise. But told so, Linux takes any higher one for news, and lets a reply that a
                // write to a data server has overtaken shorten the file.
                ChangeAttrType => out.put(&ChangeAttrType::Undefined),
                OpenArguments => out.put(&open_arguments()),
                _ => &mut *out,
            };
        }
    }
}

impl Compound<'_> {
    /// The inode as the holder of its write delegation has it, with data that it has not written yet.
    async fn as_its_holder_sees_it(&mut self, file: FileId) -> Result<Inode, Status> {
        let (client, view) = (self.client()?.id, self.server.ask_holder(file).await);
        if view.is_none() {
            self.run(|tx| Ok(tx.state().clear_delegations(Some(client), file, Use::Read)?)).await?;
        }
        self.server.io.refresh(file).await?;
        self.run(|tx| {
            let size = tx.inode_for_update(file)?.size();
            // What it has flushed, the data servers have told us already.
            if let Some(view) = view
                && tx.file_state_mut(file)?.note_view(view, size)
            {
                tx.inode_mut(file)?.note_modification(clock::now());
            }
            let mut inode = Inode::clone(&*tx.inode(file)?);
            if let Some(view) = view {
                inode.accessed = view.accessed.unwrap_or(inode.accessed);
                inode.modified = view.modified.unwrap_or(inode.modified);
                inode.file_mut()?.size = view.size.max(size);
            }
            Ok(inode)
        })
        .await
    }

    async fn as_data_servers_see_it(&mut self, file: FileId) -> Result<Arc<Inode>, Status> {
        self.server.io.refresh(file).await?;
        self.run(|tx| Ok(tx.inode(file)?)).await
    }

    async fn current_inode(&mut self, mask: Bitmap) -> Result<(Arc<Inode>, Usage), Status> {
        let (resolved, client, refreshed) = (self.resolved()?, self.client()?.id, self.refreshed.take());
        let file = resolved.file;
        let (Sighting { mut inode, is_delegated, is_current }, usage) = match self.sighting.take() {
            Some(sighting) if mask.intersection(OF_THE_VOLUME).is_empty() => (sighting, Usage::default()),
            _ => self.run(|tx| Ok((Sighting::of(tx, file, client)?, Usage::of(tx, file, mask)?))).await?,
        };
        if !mask.intersection(FROM_DATA_SERVERS).is_empty() {
            if is_delegated {
                inode = Box::pin(self.as_its_holder_sees_it(file)).await?.into();
            } else if !is_current && refreshed != Some(file) {
                inode = Box::pin(self.as_data_servers_see_it(file)).await?;
            }
        }
        Ok((inode, usage))
    }

    pub async fn get_attr(&mut self) -> Result<(), Status> {
        let GetAttrArgs(mut asked) = self.input.get()?;
        let file = self.resolved()?.file;
        // While Linux 6.12 keeps a file's times, it takes the size after a LAYOUTCOMMIT even if its own later
        // writes have passed that, and then appends in the wrong place. The holder knows the size anyway.
        if self.follows_layout_commit && self.peek_state(file).has_delegated_times() {
            asked = asked.difference(Bitmap::of(&[Size]));
        }
        let mask = readable(asked, self.header.minor_version)?;
        let (inode, usage) = self.current_inode(mask).await?;
        let subject = Subject { resolved: self.resolved()?, inode: &inode, usage };
        self.server.put_attributes(&mut self.reply, &subject, mask, self.header.minor_version);
        Ok(())
    }

    async fn matches(&mut self, expected: Attributes) -> Result<bool, Status> {
        self.resolved()?;
        if !expected.mask.is_subset(supported(self.header.minor_version)) {
            return Err(Status::AttrNotSupp);
        }
        if expected.mask.contains(ReadDirError) {
            return Err(Status::Inval);
        }
        let (mask, mut values) = (readable(expected.mask, self.header.minor_version)?, Encoder::new());
        let (inode, usage) = self.current_inode(mask).await?;
        let subject = Subject { resolved: self.resolved()?, inode: &inode, usage };
        self.server.put_values(&mut values, &subject, mask, self.header.minor_version);
        Ok(values.into_bytes() == expected.values)
    }

    pub async fn verify(&mut self, VerifyArgs(expected): VerifyArgs) -> Result<(), Status> {
        if self.matches(expected).await? { Ok(()) } else { Err(Status::NotSame) }
    }

    pub async fn n_verify(&mut self, NVerifyArgs(expected): NVerifyArgs) -> Result<(), Status> {
        if self.matches(expected).await? { Err(Status::Same) } else { Ok(()) }
    }
}
