//! Byte-range locks: LOCK, LOCKT and LOCKU (RFC 8881 sections 18.10 to 18.12).

use super::{StateId, StateOwner};
use crate::{xdr_enum, xdr_struct, xdr_union};

xdr_enum! {
    pub enum LockType {
        Read = 1,
        Write = 2,
        ReadWait = 3,
        WriteWait = 4,
    }
}

xdr_union! {
    pub enum Locker {
        Existing { stateid: StateId, seqid: u32 } = 0,
        New { open_seqid: u32, open_stateid: StateId, lock_seqid: u32, owner: StateOwner } = 1,
    }
}

xdr_struct! {
    pub struct LockArgs {
        pub kind: LockType,
        pub reclaim: bool,
        pub offset: u64,
        pub length: u64,
        pub locker: Locker,
    }

    pub struct LockOk(pub StateId);

    /// The lock that is in the way. It follows the status DENIED of LOCK and LOCKT.
    pub struct LockDenied {
        pub offset: u64,
        pub length: u64,
        pub kind: LockType,
        pub owner: StateOwner,
    }

    pub struct LockTestArgs {
        pub kind: LockType,
        pub offset: u64,
        pub length: u64,
        pub owner: StateOwner,
    }

    pub struct UnlockArgs {
        pub kind: LockType,
        pub seqid: u32,
        pub stateid: StateId,
        pub offset: u64,
        pub length: u64,
    }

    pub struct UnlockOk(pub StateId);
}
