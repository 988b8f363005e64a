//! The part of NFSv3 (RFC 1813) that a flexible-files data server speaks: NULL, READ, WRITE and COMMIT.

use bytes::Bytes;

use super::{Decoder, Encoder, Opaque, Xdr, XdrError, xdr_enum, xdr_struct};

pub const PROGRAM: u32 = 100_003;
pub const VERSION: u32 = 3;

xdr_enum! {
    pub enum Procedure { Null = 0, Read = 6, Write = 7, Commit = 21 }

    /// `nfsstat3`, less `NFS3_OK`: see [`Reply`].
    pub enum Status {
        Perm = 1,
        NoEnt = 2,
        Io = 5,
        Nxio = 6,
        Access = 13,
        Exist = 17,
        Xdev = 18,
        NoDev = 19,
        NotDir = 20,
        IsDir = 21,
        Inval = 22,
        FBig = 27,
        NoSpc = 28,
        Rofs = 30,
        Mlink = 31,
        NameTooLong = 63,
        NotEmpty = 66,
        Dquot = 69,
        Stale = 70,
        Remote = 71,
        BadHandle = 10001,
        NotSync = 10002,
        BadCookie = 10003,
        NotSupp = 10004,
        TooSmall = 10005,
        ServerFault = 10006,
        BadType = 10007,
        Jukebox = 10008,
    }

    #[derive(PartialOrd, Ord)]
    pub enum Stability { Unstable = 0, DataSync = 1, FileSync = 2 }
}

xdr_struct! {
    #[derive(Copy, Default)]
    pub struct Time {
        pub seconds: u32,
        pub nanoseconds: u32,
    }

    /// `fattr3`.
    #[derive(Copy, Default)]
    pub struct Attributes {
        pub kind: u32,
        pub mode: u32,
        pub links: u32,
        pub uid: u32,
        pub gid: u32,
        pub size: u64,
        pub used: u64,
        pub device_major: u32,
        pub device_minor: u32,
        pub fsid: u64,
        pub file_id: u64,
        pub atime: Time,
        pub mtime: Time,
        pub ctime: Time,
    }

    /// `wcc_attr`.
    #[derive(Copy)]
    pub struct AttributesBefore {
        pub size: u64,
        pub mtime: Time,
        pub ctime: Time,
    }

    /// Weak cache consistency data. The default says nothing.
    #[derive(Copy, Default)]
    pub struct Wcc {
        pub before: Option<AttributesBefore>,
        pub after: Option<Attributes>,
    }

    pub struct ReadArgs {
        pub handle: Opaque<64>,
        pub offset: u64,
        pub count: u32,
    }

    pub struct ReadOk {
        pub attributes: Option<Attributes>,
        pub count: u32,
        pub eof: bool,
        pub data: Bytes,
    }

    pub struct WriteArgs {
        pub handle: Opaque<64>,
        pub offset: u64,
        pub count: u32,
        pub stable: Stability,
        pub data: Bytes,
    }

    pub struct WriteOk {
        pub wcc: Wcc,
        pub count: u32,
        pub committed: Stability,
        pub verifier: [u8; 8],
    }

    pub struct CommitArgs {
        pub handle: Opaque<64>,
        pub offset: u64,
        pub count: u32,
    }

    pub struct CommitOk {
        pub wcc: Wcc,
        pub verifier: [u8; 8],
    }
}

/// The results of a procedure that succeeded.
pub trait Results: Xdr {
    /// What follows the status if it fails instead. It is sent empty and ignored when received.
    type Failure: Xdr + Default;
}

impl Results for ReadOk {
    type Failure = Option<Attributes>;
}

impl Results for WriteOk {
    type Failure = Wcc;
}

impl Results for CommitOk {
    type Failure = Wcc;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply<T>(pub Result<T, Status>);

impl<T: Results> Xdr for Reply<T> {
    fn encode(&self, out: &mut Encoder) {
        match &self.0 {
            Ok(results) => out.put(&0u32).put(results),
            Err(status) => out.put(status).put(&T::Failure::default()),
        };
    }

    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        let value = input.get()?;
        if value == 0 {
            return Ok(Self(Ok(input.get()?)));
        }
        let status = Status::from_number(value).ok_or(XdrError::BadValue { name: "Status", value })?;
        input.get::<T::Failure>()?;
        Ok(Self(Err(status)))
    }
}
