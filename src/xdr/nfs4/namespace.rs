//! File handles, names and directories.

use bytes::Bytes;

use super::{Attributes, Bitmap, ChangeInfo, DeviceNumbers, FileHandle, SECURITY_CHOICES_MAX, Verifier};
use crate::{Decoder, Encoder, List, Xdr, XdrError, xdr_enum, xdr_struct, xdr_union};

macro_rules! no_arguments {
    ($($name:ident),+) => {$(
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name;

        impl Xdr for $name {
            fn encode(&self, _: &mut Encoder) {}

            fn decode(_: &mut Decoder) -> Result<Self, XdrError> {
                Ok(Self)
            }
        }
    )+};
}
no_arguments!(
    GetFhArgs,
    PutRootFhArgs,
    PutPubFhArgs,
    SaveFhArgs,
    RestoreFhArgs,
    LookupParentArgs,
    ReadLinkArgs
);

xdr_flags! {
    pub struct AccessFlags {
        const READ = 0x1;
        const LOOKUP = 0x2;
        const MODIFY = 0x4;
        const EXTEND = 0x8;
        const DELETE = 0x10;
        const EXECUTE = 0x20;
        const XATTR_READ = 0x40;
        const XATTR_WRITE = 0x80;
        const XATTR_LIST = 0x100;
    }
}

xdr_enum! {
    pub enum SecInfoStyle {
        CurrentFh = 0,
        Parent = 1,
    }
}

xdr_union! {
    /// What CREATE is to make. It cannot make the first and the last two, but they are well-formed and earn BADTYPE.
    pub enum CreateType {
        Regular = 1,
        Directory = 2,
        Block(DeviceNumbers) = 3,
        Character(DeviceNumbers) = 4,
        Symlink(Bytes) = 5,
        Socket = 6,
        Fifo = 7,
        AttributeDirectory = 8,
        NamedAttribute = 9,
    }

    pub enum SecurityFlavor {
        None = 0,
        Sys = 1,
        Gss { oid: Bytes, qop: u32, service: u32 } = 6,
    }

    /// READDIR's linked list, a link at a time: any number of entries, then one `End`.
    pub enum DirectoryItem {
        End { eof: bool } = 0,
        Entry(DirectoryEntry) = 1,
    }
}

xdr_struct! {
    pub struct PutFhArgs(pub FileHandle);
    pub struct GetFhOk(pub FileHandle);
    pub struct LookupArgs(pub Bytes);
    pub struct ReadLinkOk(pub Bytes);

    pub struct AccessArgs(pub AccessFlags);

    pub struct AccessOk {
        pub supported: AccessFlags,
        pub access: AccessFlags,
    }

    pub struct CreateArgs {
        pub kind: CreateType,
        pub name: Bytes,
        pub attributes: Attributes,
    }

    pub struct CreateOk {
        pub change: ChangeInfo,
        pub attributes_set: Bitmap,
    }

    pub struct LinkArgs(pub Bytes);
    pub struct LinkOk(pub ChangeInfo);
    pub struct RemoveArgs(pub Bytes);
    pub struct RemoveOk(pub ChangeInfo);

    pub struct RenameArgs {
        pub old_name: Bytes,
        pub new_name: Bytes,
    }

    pub struct RenameOk {
        pub source: ChangeInfo,
        pub target: ChangeInfo,
    }

    pub struct ReadDirArgs {
        pub cookie: u64,
        pub verifier: Verifier,
        pub directory_bytes_max: u32,
        pub reply_bytes_max: u32,
        pub attributes: Bitmap,
    }

    /// The start of READDIR's result. [`DirectoryItem`]s follow it.
    pub struct ReadDirOk {
        pub verifier: Verifier,
    }

    pub struct DirectoryEntry {
        pub cookie: u64,
        pub name: Bytes,
        pub attributes: Attributes,
    }

    pub struct SecInfoArgs(pub Bytes);
    pub struct SecInfoNoNameArgs(pub SecInfoStyle);
    pub struct SecInfoOk(pub List<SecurityFlavor, SECURITY_CHOICES_MAX>);
}
