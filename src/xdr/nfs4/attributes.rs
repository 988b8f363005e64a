//! File attributes (RFC 8881 section 5) and the operations on them.

use bytes::Bytes;

use super::{Bitmap, StateId, Time};
use crate::{xdr_enum, xdr_struct, xdr_union};

xdr_enum! {
    pub enum Attribute {
        SupportedAttrs = 0,
        Type = 1,
        FhExpireType = 2,
        Change = 3,
        Size = 4,
        LinkSupport = 5,
        SymlinkSupport = 6,
        NamedAttr = 7,
        Fsid = 8,
        UniqueHandles = 9,
        LeaseTime = 10,
        ReadDirError = 11,
        Acl = 12,
        AclSupport = 13,
        Archive = 14,
        CanSetTime = 15,
        CaseInsensitive = 16,
        CasePreserving = 17,
        ChownRestricted = 18,
        FileHandle = 19,
        FileId = 20,
        FilesAvail = 21,
        FilesFree = 22,
        FilesTotal = 23,
        FsLocations = 24,
        Hidden = 25,
        Homogeneous = 26,
        MaxFileSize = 27,
        MaxLink = 28,
        MaxName = 29,
        MaxRead = 30,
        MaxWrite = 31,
        MimeType = 32,
        Mode = 33,
        NoTrunc = 34,
        NumLinks = 35,
        Owner = 36,
        OwnerGroup = 37,
        QuotaAvailHard = 38,
        QuotaAvailSoft = 39,
        QuotaUsed = 40,
        RawDev = 41,
        SpaceAvail = 42,
        SpaceFree = 43,
        SpaceTotal = 44,
        SpaceUsed = 45,
        System = 46,
        TimeAccess = 47,
        TimeAccessSet = 48,
        TimeBackup = 49,
        TimeCreate = 50,
        TimeDelta = 51,
        TimeMetadata = 52,
        TimeModify = 53,
        TimeModifySet = 54,
        MountedOnFileId = 55,
        DirNotifDelay = 56,
        DirentNotifDelay = 57,
        Dacl = 58,
        Sacl = 59,
        ChangePolicy = 60,
        FsStatus = 61,
        FsLayoutTypes = 62,
        LayoutHint = 63,
        LayoutTypes = 64,
        LayoutBlockSize = 65,
        LayoutAlignment = 66,
        FsLocationsInfo = 67,
        MdsThreshold = 68,
        RetentionGet = 69,
        RetentionSet = 70,
        RetentionEventGet = 71,
        RetentionEventSet = 72,
        RetentionHold = 73,
        ModeSetMasked = 74,
        SupportedExclusiveCreate = 75,
        FsCharsetCap = 76,
        CloneBlockSize = 77,
        SpaceFreed = 78,
        ChangeAttrType = 79,
        SecLabel = 80,
        ModeUmask = 81,
        XattrSupport = 82,
        Offline = 83,
        TimeDelegAccess = 84,
        TimeDelegModify = 85,
        OpenArguments = 86,
    }

    pub enum FileType {
        Regular = 1,
        Directory = 2,
        Block = 3,
        Character = 4,
        Symlink = 5,
        Socket = 6,
        Fifo = 7,
        AttributeDirectory = 8,
        NamedAttribute = 9,
    }

    pub enum ChangeAttrType {
        Monotonic = 0,
        VersionCounter = 1,
        VersionCounterNoPnfs = 2,
        TimeMetadata = 3,
        Undefined = 4,
    }
}

xdr_union! {
    #[derive(Copy)]
    pub enum SetTime {
        Server = 0,
        Client(Time) = 1,
    }
}

xdr_struct! {
    /// `fattr4`: the values of the attributes in `mask`, in ascending order, still encoded.
    #[derive(Default)]
    pub struct Attributes {
        pub mask: Bitmap,
        pub values: Bytes,
    }

    #[derive(Copy, Hash)]
    pub struct Fsid {
        pub major: u64,
        pub minor: u64,
    }

    /// `specdata4`.
    #[derive(Copy, Default)]
    pub struct DeviceNumbers {
        pub major: u32,
        pub minor: u32,
    }

    /// A mode with the caller's umask (RFC 8275).
    #[derive(Copy)]
    pub struct ModeUmask {
        pub mode: u32,
        pub umask: u32,
    }

    /// The values of OPEN's arguments that a server supports (RFC 9754 section 3).
    pub struct OpenArguments {
        pub share_access: Bitmap,
        pub share_deny: Bitmap,
        pub share_access_want: Bitmap,
        pub claim: Bitmap,
        pub create_mode: Bitmap,
    }

    pub struct GetAttrArgs(pub Bitmap);
    pub struct GetAttrOk(pub Attributes);

    pub struct SetAttrArgs {
        pub stateid: StateId,
        pub attributes: Attributes,
    }

    /// The attributes that were set.
    pub struct SetAttrOk(pub Bitmap);

    pub struct VerifyArgs(pub Attributes);
    pub struct NVerifyArgs(pub Attributes);
}
