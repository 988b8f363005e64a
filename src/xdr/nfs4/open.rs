//! Opens and delegations (RFC 8881 section 18.16, RFC 9754). Sessions leave every `seqid` unused.

use bytes::Bytes;

use super::{Ace, Attributes, Bitmap, ChangeInfo, StateId, StateOwner, Verifier};
use crate::{xdr_enum, xdr_struct, xdr_union};

xdr_flags! {
    /// The access that an OPEN asks for, and the delegation that it wants. The bits under `WANT_MASK` are a number:
    /// compare them, as `WANT_CANCEL` contains other values.
    pub struct ShareAccess {
        const READ = 0x1;
        const WRITE = 0x2;
        const BOTH = 0x3;
        const WANT_READ_DELEG = 0x100;
        const WANT_WRITE_DELEG = 0x200;
        const WANT_ANY_DELEG = 0x300;
        const WANT_NO_DELEG = 0x400;
        const WANT_CANCEL = 0x500;
        const WANT_MASK = 0xff00;
        const WANT_SIGNAL_WHEN_AVAILABLE = 0x1_0000;
        const WANT_PUSH_WHEN_UNCONTENDED = 0x2_0000;
        const WANT_DELEG_TIMESTAMPS = 0x10_0000;
        const WANT_OPEN_XOR_DELEGATION = 0x20_0000;
    }

    pub struct ShareDeny {
        const READ = 0x1;
        const WRITE = 0x2;
    }

    pub struct OpenFlags {
        const CONFIRM = 0x2;
        const LOCKTYPE_POSIX = 0x4;
        const PRESERVE_UNLINKED = 0x8;
        const NO_OPEN_STATEID = 0x10;
        const MAY_NOTIFY_LOCK = 0x20;
    }
}

xdr_enum! {
    pub enum DelegationType {
        None = 0,
        Read = 1,
        Write = 2,
        NoneExplained = 3,
        ReadWithTimes = 4,
        WriteWithTimes = 5,
    }
}

xdr_union! {
    pub enum CreateHow {
        Unchecked(Attributes) = 0,
        Guarded(Attributes) = 1,
        Exclusive(Verifier) = 2,
        Exclusive41 { verifier: Verifier, attributes: Attributes } = 3,
    }

    pub enum Claim {
        Null(Bytes) = 0,
        Previous(DelegationType) = 1,
        DelegateCurrent { stateid: StateId, name: Bytes } = 2,
        DelegatePrevious(Bytes) = 3,
        Fh = 4,
        DelegateCurrentFh(StateId) = 5,
        DelegatePreviousFh = 6,
    }

    pub enum Delegation {
        None = 0,
        Read(ReadDelegation) = 1,
        Write(WriteDelegation) = 2,
        NoneExplained(WhyNoDelegation) = 3,
        ReadWithTimes(ReadDelegation) = 4,
        WriteWithTimes(WriteDelegation) = 5,
    }

    pub enum WhyNoDelegation {
        NotWanted = 0,
        Contention { will_push: bool } = 1,
        Resource { will_signal: bool } = 2,
        FileTypeNotSupported = 3,
        WriteFileTypeNotSupported = 4,
        UpgradeNotSupported = 5,
        DowngradeNotSupported = 6,
        Cancelled = 7,
        IsDirectory = 8,
    }

    pub enum SpaceLimit {
        Size(u64) = 1,
        Blocks { count: u32, block_bytes: u32 } = 2,
    }
}

xdr_struct! {
    pub struct ReadDelegation {
        pub stateid: StateId,
        pub recall: bool,
        pub permissions: Ace,
    }

    pub struct WriteDelegation {
        pub stateid: StateId,
        pub recall: bool,
        pub space_limit: SpaceLimit,
        pub permissions: Ace,
    }

    pub struct OpenArgs {
        pub seqid: u32,
        pub access: ShareAccess,
        pub deny: ShareDeny,
        pub owner: StateOwner,
        pub create: Option<CreateHow>,
        pub claim: Claim,
    }

    pub struct OpenOk {
        pub stateid: StateId,
        pub change: ChangeInfo,
        pub flags: OpenFlags,
        pub attributes_set: Bitmap,
        pub delegation: Delegation,
    }

    pub struct OpenDowngradeArgs {
        pub stateid: StateId,
        pub seqid: u32,
        pub access: ShareAccess,
        pub deny: ShareDeny,
    }

    pub struct OpenDowngradeOk(pub StateId);

    pub struct CloseArgs {
        pub seqid: u32,
        pub stateid: StateId,
    }

    pub struct CloseOk(pub StateId);
    pub struct DelegReturnArgs(pub StateId);
}

impl Delegation {
    pub fn stateid(&self) -> Option<StateId> {
        match self {
            Self::Read(read) | Self::ReadWithTimes(read) => Some(read.stateid),
            Self::Write(write) | Self::WriteWithTimes(write) => Some(write.stateid),
            Self::None | Self::NoneExplained(_) => None,
        }
    }
}
