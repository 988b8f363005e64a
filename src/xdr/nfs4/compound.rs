//! COMPOUND, the numbers of its operations, and which arguments go with which result.

use super::*;
use crate::{Opaque, Xdr, xdr_enum, xdr_struct};

pub const PROGRAM: u32 = 100_003;
pub const VERSION: u32 = 4;

xdr_enum! {
    /// The procedures of NFSv4. The callback program has the same two.
    pub enum Procedure {
        Null = 0,
        Compound = 1,
    }

    pub enum Opcode {
        Access = 3,
        Close = 4,
        Commit = 5,
        Create = 6,
        DelegPurge = 7,
        DelegReturn = 8,
        GetAttr = 9,
        GetFh = 10,
        Link = 11,
        Lock = 12,
        LockTest = 13,
        Unlock = 14,
        Lookup = 15,
        LookupParent = 16,
        NVerify = 17,
        Open = 18,
        OpenAttr = 19,
        OpenConfirm = 20,
        OpenDowngrade = 21,
        PutFh = 22,
        PutPubFh = 23,
        PutRootFh = 24,
        Read = 25,
        ReadDir = 26,
        ReadLink = 27,
        Remove = 28,
        Rename = 29,
        Renew = 30,
        RestoreFh = 31,
        SaveFh = 32,
        SecInfo = 33,
        SetAttr = 34,
        SetClientId = 35,
        SetClientIdConfirm = 36,
        Verify = 37,
        Write = 38,
        ReleaseLockOwner = 39,
        BackchannelCtl = 40,
        BindConnToSession = 41,
        ExchangeId = 42,
        CreateSession = 43,
        DestroySession = 44,
        FreeStateId = 45,
        GetDirDelegation = 46,
        GetDeviceInfo = 47,
        GetDeviceList = 48,
        LayoutCommit = 49,
        LayoutGet = 50,
        LayoutReturn = 51,
        SecInfoNoName = 52,
        Sequence = 53,
        SetSsv = 54,
        TestStateId = 55,
        WantDelegation = 56,
        DestroyClientId = 57,
        ReclaimComplete = 58,
        Allocate = 59,
        Copy = 60,
        CopyNotify = 61,
        Deallocate = 62,
        IoAdvise = 63,
        LayoutError = 64,
        LayoutStats = 65,
        OffloadCancel = 66,
        OffloadStatus = 67,
        ReadPlus = 68,
        Seek = 69,
        WriteSame = 70,
        Clone = 71,
        GetXattr = 72,
        SetXattr = 73,
        ListXattrs = 74,
        RemoveXattr = 75,
        Illegal = 10044,
    }
}

xdr_struct! {
    /// The start of COMPOUND. `count` operations follow, each an opcode and its arguments.
    pub struct CompoundArgs {
        pub tag: Opaque<OPAQUE_BYTES_MAX>,
        pub minor_version: u32,
        pub count: u32,
    }

    /// The start of the reply to COMPOUND and to CB_COMPOUND. `count` results follow.
    pub struct CompoundReply {
        pub status: Status,
        pub tag: Opaque<OPAQUE_BYTES_MAX>,
        pub count: u32,
    }
}

/// The arguments of an operation.
pub trait Operation: Xdr {
    const OPCODE: Opcode;
    /// What follows the status on success.
    type Ok: Xdr;
}

macro_rules! operations {
    ($($opcode:ident: $arguments:ty => $ok:ty,)+) => {
        $(impl Operation for $arguments {
            const OPCODE: Opcode = Opcode::$opcode;
            type Ok = $ok;
        })+
    };
}

operations! {
    Access: AccessArgs => AccessOk,
    Allocate: AllocateArgs => (),
    BackchannelCtl: BackchannelCtlArgs => (),
    BindConnToSession: BindConnToSessionArgs => BindConnToSessionOk,
    Clone: CloneArgs => (),
    Close: CloseArgs => CloseOk,
    Commit: CommitArgs => CommitOk,
    Copy: CopyArgs => CopyOk,
    Create: CreateArgs => CreateOk,
    CreateSession: CreateSessionArgs => CreateSessionOk,
    Deallocate: DeallocateArgs => (),
    DelegReturn: DelegReturnArgs => (),
    DestroyClientId: DestroyClientIdArgs => (),
    DestroySession: DestroySessionArgs => (),
    ExchangeId: ExchangeIdArgs => ExchangeIdOk,
    FreeStateId: FreeStateIdArgs => (),
    GetAttr: GetAttrArgs => GetAttrOk,
    GetDeviceInfo: GetDeviceInfoArgs => GetDeviceInfoOk,
    GetFh: GetFhArgs => GetFhOk,
    GetXattr: GetXattrArgs => GetXattrOk,
    LayoutCommit: LayoutCommitArgs => LayoutCommitOk,
    LayoutError: LayoutErrorArgs => (),
    LayoutGet: LayoutGetArgs => LayoutGetOk,
    LayoutReturn: LayoutReturnArgs => LayoutReturnOk,
    LayoutStats: LayoutStatsArgs => (),
    Link: LinkArgs => LinkOk,
    ListXattrs: ListXattrsArgs => ListXattrsOk,
    Lock: LockArgs => LockOk,
    LockTest: LockTestArgs => (),
    Lookup: LookupArgs => (),
    LookupParent: LookupParentArgs => (),
    NVerify: NVerifyArgs => (),
    Open: OpenArgs => OpenOk,
    OpenDowngrade: OpenDowngradeArgs => OpenDowngradeOk,
    PutFh: PutFhArgs => (),
    PutPubFh: PutPubFhArgs => (),
    PutRootFh: PutRootFhArgs => (),
    Read: ReadArgs => ReadOk,
    ReadDir: ReadDirArgs => ReadDirOk,
    ReadLink: ReadLinkArgs => ReadLinkOk,
    ReadPlus: ReadPlusArgs => ReadPlusOk,
    ReclaimComplete: ReclaimCompleteArgs => (),
    Remove: RemoveArgs => RemoveOk,
    RemoveXattr: RemoveXattrArgs => RemoveXattrOk,
    Rename: RenameArgs => RenameOk,
    RestoreFh: RestoreFhArgs => (),
    SaveFh: SaveFhArgs => (),
    SecInfo: SecInfoArgs => SecInfoOk,
    SecInfoNoName: SecInfoNoNameArgs => SecInfoOk,
    Seek: SeekArgs => SeekOk,
    Sequence: SequenceArgs => SequenceOk,
    SetAttr: SetAttrArgs => SetAttrOk,
    SetXattr: SetXattrArgs => SetXattrOk,
    TestStateId: TestStateIdArgs => TestStateIdOk,
    Unlock: UnlockArgs => UnlockOk,
    Verify: VerifyArgs => (),
    Write: WriteArgs => WriteOk,
}
