//! Extended attributes (RFC 8276). Names travel without Linux's `user.` prefix.

use bytes::Bytes;

use super::ChangeInfo;
use crate::{List, xdr_enum, xdr_struct};

/// The most names in a listing: as many as fit the 64 KiB that Linux allows.
pub const XATTR_NAMES_MAX: usize = 8192;

xdr_enum! {
    pub enum SetXattrMode {
        Either = 0,
        Create = 1,
        Replace = 2,
    }
}

xdr_struct! {
    pub struct GetXattrArgs(pub Bytes);
    pub struct GetXattrOk(pub Bytes);

    pub struct SetXattrArgs {
        pub mode: SetXattrMode,
        pub name: Bytes,
        pub value: Bytes,
    }

    pub struct SetXattrOk(pub ChangeInfo);

    pub struct ListXattrsArgs {
        pub cookie: u64,
        pub reply_bytes_max: u32,
    }

    pub struct ListXattrsOk {
        pub cookie: u64,
        pub names: List<Bytes, XATTR_NAMES_MAX>,
        pub eof: bool,
    }

    pub struct RemoveXattrArgs(pub Bytes);
    pub struct RemoveXattrOk(pub ChangeInfo);
}
