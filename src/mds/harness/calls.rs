//! A client's everyday operations, and the arguments that they are built from.

use bytes::Bytes;
use fanfs_rpc::net::{self, SourcePort};
use fanfs_rpc::{Connection, Credential, NoService, Target};
use fanfs_xdr::nfs4::*;
use fanfs_xdr::{Decoder, Encoder, Opaque, Xdr, nfs3};

use super::client::limits;
use super::{Client, Delegated, Request};

/// These three decline a delegation.
pub const READ: ShareAccess = ShareAccess::READ.union(ShareAccess::WANT_NO_DELEG);
pub const WRITE: ShareAccess = ShareAccess::WRITE.union(ShareAccess::WANT_NO_DELEG);
pub const BOTH: ShareAccess = ShareAccess::BOTH.union(ShareAccess::WANT_NO_DELEG);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct File {
    pub handle: FileHandle,
    pub stateid: StateId,
    pub delegation: Option<Delegated>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stat {
    pub kind: FileType,
    pub change: u64,
    pub size: u64,
    pub mode: u32,
    pub links: u32,
    pub uid: u32,
    pub changed: Time,
    pub modified: Time,
}

/// A layout of one segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub stateid: StateId,
    pub range: std::ops::Range<u64>,
    server: std::net::SocketAddr,
    pub(super) handle: Opaque<64>,
}

pub fn bytes(text: &str) -> Bytes {
    Bytes::copy_from_slice(text.as_bytes())
}

pub fn attribute(attribute: Attribute, value: impl Xdr) -> Attributes {
    Attributes { mask: Bitmap::of(&[attribute]), values: value.to_bytes() }
}

pub fn owner(name: &str) -> StateOwner {
    // Within a session the server must ignore this id.
    StateOwner { client: ClientId(0), owner: Opaque(bytes(name)) }
}

pub fn claiming(claim: Claim, access: ShareAccess) -> OpenArgs {
    OpenArgs { seqid: 0, access, deny: ShareDeny::empty(), owner: owner("opener"), create: None, claim }
}

pub fn opening(name: &str, access: ShareAccess) -> OpenArgs {
    claiming(Claim::Null(bytes(name)), access)
}

pub fn creating(name: &str, access: ShareAccess) -> OpenArgs {
    OpenArgs {
        create: Some(CreateHow::Unchecked(attribute(Attribute::Mode, 0o666u32))),
        ..opening(name, access)
    }
}

pub fn making(name: &str, kind: CreateType) -> CreateArgs {
    CreateArgs { kind, name: bytes(name), attributes: attribute(Attribute::Mode, 0o777u32) }
}

pub fn locking(file: &File, name: &str, kind: LockType, offset: u64, length: u64) -> LockArgs {
    let locker = Locker::New { open_seqid: 0, open_stateid: file.stateid, lock_seqid: 0, owner: owner(name) };
    LockArgs { kind, reclaim: false, offset, length, locker }
}

pub fn unlocking(stateid: StateId, offset: u64, length: u64) -> UnlockArgs {
    UnlockArgs { kind: LockType::Write, seqid: 0, stateid, offset, length }
}

pub fn writing(stateid: StateId, offset: u64, data: &[u8]) -> WriteArgs {
    WriteArgs { stateid, offset, stable: Stability::Unstable, data: Bytes::copy_from_slice(data) }
}

pub fn listing(cookie: u64, reply_bytes_max: u32) -> ReadDirArgs {
    let (verifier, attributes) = (Verifier::default(), Bitmap::of(&[Attribute::Size]));
    ReadDirArgs { cookie, verifier, directory_bytes_max: 0, reply_bytes_max, attributes }
}

pub fn getting_layout(stateid: StateId, io_mode: IoMode, offset: u64) -> LayoutGetArgs {
    LayoutGetArgs {
        signal_available: false,
        layout_type: LayoutType::FLEX_FILES,
        io_mode,
        offset,
        length: LENGTH_ALL,
        length_min: 1,
        stateid,
        reply_bytes_max: 4096,
    }
}

pub fn committing_layout(stateid: StateId, size: u64) -> LayoutCommitArgs {
    LayoutCommitArgs {
        offset: 0,
        length: size,
        reclaim: false,
        stateid,
        last_write_offset: Some(size - 1),
        time_modify: None,
        update: LayoutBody { layout_type: LayoutType::FLEX_FILES, body: Bytes::new() },
    }
}

pub fn returning_layout(stateid: StateId) -> LayoutReturnArgs {
    let what = LayoutReturn::File { offset: 0, length: LENGTH_ALL, stateid, body: Bytes::new() };
    LayoutReturnArgs { reclaim: false, layout_type: LayoutType::FLEX_FILES, io_mode: IoMode::Any, what }
}

impl Client {
    pub async fn root(&self) -> FileHandle {
        let mut results = self.send(&Request::of(PutRootFhArgs).then(GetFhArgs)).await;
        results.take::<PutRootFhArgs>().unwrap();
        results.take::<GetFhArgs>().unwrap().0
    }

    /// The result of an operation, and the file handle that it leaves current.
    pub async fn follow<O: Operation>(
        &self,
        from: &FileHandle,
        arguments: O,
    ) -> Result<(O::Ok, FileHandle), Status> {
        let mut results =
            self.send(&Request::at(from).then(arguments).then(GetFhArgs)).await.after_handle()?;
        Ok((results.take::<O>()?, results.take::<GetFhArgs>()?.0))
    }

    pub async fn lookup(&self, directory: &FileHandle, name: &str) -> Result<FileHandle, Status> {
        Ok(self.follow(directory, LookupArgs(bytes(name))).await?.1)
    }

    pub async fn mkdir(&self, directory: &FileHandle, name: &str) -> Result<FileHandle, Status> {
        Ok(self.follow(directory, making(name, CreateType::Directory)).await?.1)
    }

    pub async fn remove(&self, directory: &FileHandle, name: &str) -> Result<(), Status> {
        self.at(directory, RemoveArgs(bytes(name))).await.map(drop)
    }

    async fn between(
        &self,
        saved: &FileHandle,
        current: &FileHandle,
        arguments: impl Operation,
    ) -> Result<(), Status> {
        let request = Request::at(saved).then(SaveFhArgs).then(PutFhArgs(current.clone())).then(arguments);
        Some(self.send(&request).await.status).filter(|&status| status != Status::Ok).map_or(Ok(()), Err)
    }

    pub async fn link(&self, file: &FileHandle, directory: &FileHandle, name: &str) -> Result<(), Status> {
        self.between(file, directory, LinkArgs(bytes(name))).await
    }

    pub async fn rename(&self, from: (&FileHandle, &str), to: (&FileHandle, &str)) -> Result<(), Status> {
        self.between(from.0, to.0, RenameArgs { old_name: bytes(from.1), new_name: bytes(to.1) }).await
    }

    /// One page, and whether it is the last.
    pub async fn list(
        &self,
        directory: &FileHandle,
        page: ReadDirArgs,
    ) -> Result<(Vec<DirectoryEntry>, bool), Status> {
        let mut results = self.send(&Request::at(directory).then(page)).await.after_handle()?;
        results.take::<ReadDirArgs>()?;
        let mut entries = Vec::new();
        loop {
            match results.rest.get().unwrap() {
                DirectoryItem::Entry(entry) => entries.push(entry),
                DirectoryItem::End { eof } => return Ok((entries, eof)),
            }
        }
    }

    pub async fn stat(&self, handle: &FileHandle) -> Result<Stat, Status> {
        use Attribute::{Change, Mode, NumLinks, Owner, Size, TimeMetadata, TimeModify, Type};
        let mask = Bitmap::of(&[Type, Change, Size, Mode, NumLinks, Owner, TimeMetadata, TimeModify]);
        let GetAttrOk(attributes) = self.at(handle, GetAttrArgs(mask)).await?;
        assert_eq!(attributes.mask, mask);
        let mut values = Decoder::new(attributes.values);
        Ok(Stat {
            kind: values.get()?,
            change: values.get()?,
            size: values.get()?,
            mode: values.get()?,
            links: values.get()?,
            uid: values.get::<String>()?.parse().unwrap(),
            changed: values.get()?,
            modified: values.get()?,
        })
    }

    pub async fn chmod(&self, handle: &FileHandle, mode: u32) -> Result<(), Status> {
        let attributes = attribute(Attribute::Mode, mode);
        self.at(handle, SetAttrArgs { stateid: StateId::ANONYMOUS, attributes }).await.map(drop)
    }

    pub async fn open(&self, at: &FileHandle, arguments: OpenArgs) -> Result<File, Status> {
        let (opened, handle) = self.follow(at, arguments).await?;
        let delegation = match opened.delegation {
            Delegation::Read(read) | Delegation::ReadWithTimes(read) => {
                Some(Delegated { stateid: read.stateid, write: false })
            }
            Delegation::Write(write) | Delegation::WriteWithTimes(write) => {
                Some(Delegated { stateid: write.stateid, write: true })
            }
            Delegation::None | Delegation::NoneExplained(_) => None,
        };
        self.memory().delegations.extend(delegation.map(|held| (handle.clone(), held)));
        Ok(File { handle, stateid: opened.stateid, delegation })
    }

    /// Opens a file in the root for reading and writing, and makes it if need be.
    pub async fn create(&self, name: &str) -> File {
        self.open(&self.root().await, creating(name, BOTH)).await.unwrap()
    }

    pub async fn reclaim(&self, file: &File) -> Result<File, Status> {
        self.open(&file.handle, claiming(Claim::Previous(DelegationType::None), BOTH)).await
    }

    pub async fn close(&self, file: &File) -> Result<(), Status> {
        self.at(&file.handle, CloseArgs { seqid: 0, stateid: file.stateid }).await.map(drop)
    }

    /// The whole file, for the lock-owner "locker".
    pub async fn lock(&self, file: &File, kind: LockType) -> Result<StateId, Status> {
        Ok(self.at(&file.handle, locking(file, "locker", kind, 0, LENGTH_ALL)).await?.0)
    }

    pub async fn write(&self, file: &File, offset: u64, data: &[u8]) -> Result<(), Status> {
        let written = self.at(&file.handle, writing(file.stateid, offset, data)).await?;
        assert_eq!(written.count as usize, data.len());
        Ok(())
    }

    /// Fewer bytes only at the file's end.
    pub async fn read(&self, file: &File, offset: u64, count: usize) -> Result<Vec<u8>, Status> {
        let mut data = Vec::new();
        while data.len() < count {
            let (offset, count) = (offset + data.len() as u64, (count - data.len()) as u32);
            let read = self.at(&file.handle, ReadArgs { stateid: file.stateid, offset, count }).await?;
            data.extend_from_slice(&read.data);
            if read.eof {
                break;
            }
            assert!(!read.data.is_empty(), "a read that is not at the end makes progress");
        }
        Ok(data)
    }

    pub async fn truncate(&self, file: &File, size: u64) -> Result<(), Status> {
        let attributes = attribute(Attribute::Size, size);
        self.at(&file.handle, SetAttrArgs { stateid: file.stateid, attributes }).await.map(drop)
    }

    /// For writing the segment that holds `offset`.
    pub async fn layout(&self, file: &File, offset: u64) -> Result<Segment, Status> {
        let got = self.at(&file.handle, getting_layout(file.stateid, IoMode::ReadWrite, offset)).await?;
        let Layout { offset, length, content, .. } = got.layouts[0].clone();
        let server = FlexLayout::from_bytes(content.body)?.mirrors[0].0[0].clone();
        let question = GetDeviceInfoArgs {
            device: server.device,
            layout_type: LayoutType::FLEX_FILES,
            reply_bytes_max: 4096,
            notifications: Bitmap::EMPTY,
        };
        let device = FlexDevice::from_bytes(self.in_session(question).await?.address.body)?;
        Ok(Segment {
            stateid: got.stateid,
            range: offset..offset + length,
            server: device.addresses[0].to_socket_address().unwrap(),
            handle: Opaque(server.handles[0].0.clone()),
        })
    }
}

impl Segment {
    /// Straight to the data server.
    pub async fn write(&self, offset: u64, data: &[u8]) -> Result<(), nfs3::Status> {
        let stream = net::connect(self.server, SourcePort::Any).await.unwrap();
        let connection = Connection::start(stream, NoService.into(), limits());
        let (program, version, procedure) = (nfs3::PROGRAM, nfs3::VERSION, nfs3::Procedure::Write as u32);
        let target = Target { program, version, procedure, credential: Credential::None };
        let (handle, count, data) = (self.handle.clone(), data.len() as u32, Bytes::copy_from_slice(data));
        let arguments = nfs3::WriteArgs { handle, offset, count, stable: Stability::FileSync, data };
        let mut reply = connection.call(&target, Encoder::of(&arguments)).await.unwrap();
        connection.close();
        let written = reply.get::<nfs3::Reply<nfs3::WriteOk>>().unwrap().0?;
        assert_eq!(written.count, count);
        Ok(())
    }
}
