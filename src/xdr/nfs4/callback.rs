//! The back channel (RFC 8881 section 20). Its replies start with a [`CompoundReply`](super::CompoundReply).

use super::{
    Attributes, Bitmap, FileHandle, Fsid, IoMode, LayoutType, OPAQUE_BYTES_MAX, SessionId, StateId,
    StateOwner,
};
use crate::{List, Opaque, xdr_enum, xdr_struct, xdr_union};

/// The version of the callback program. The client picks its number.
pub const CALLBACK_VERSION: u32 = 1;
pub const REFERRING_SESSIONS_MAX: usize = 16;
pub const REFERRING_CALLS_MAX: usize = 64;

xdr_enum! {
    pub enum CbOpcode {
        GetAttr = 3,
        Recall = 4,
        LayoutRecall = 5,
        Notify = 6,
        PushDeleg = 7,
        RecallAny = 8,
        RecallableObjAvail = 9,
        RecallSlot = 10,
        Sequence = 11,
        WantsCancelled = 12,
        NotifyLock = 13,
        NotifyDeviceId = 14,
        Offload = 15,
        Illegal = 10044,
    }
}

xdr_union! {
    pub enum LayoutRecall {
        File { handle: FileHandle, offset: u64, length: u64, stateid: StateId } = 1,
        Fsid(Fsid) = 2,
        All = 3,
    }
}

xdr_struct! {
    /// The start of CB_COMPOUND. `count` operations follow, each a [`CbOpcode`] and its arguments.
    pub struct CbCompoundArgs {
        pub tag: Opaque<OPAQUE_BYTES_MAX>,
        pub minor_version: u32,
        /// An id that only NFSv4.0 uses.
        pub callback_ident: u32,
        pub count: u32,
    }

    pub struct ReferringCall {
        pub sequence: u32,
        pub slot: u32,
    }

    pub struct ReferringCalls {
        pub session: SessionId,
        pub calls: List<ReferringCall, REFERRING_CALLS_MAX>,
    }

    pub struct CbSequenceArgs {
        pub session: SessionId,
        pub sequence: u32,
        pub slot: u32,
        pub highest_slot: u32,
        pub cache_this: bool,
        pub referring: List<ReferringCalls, REFERRING_SESSIONS_MAX>,
    }

    pub struct CbSequenceOk {
        pub session: SessionId,
        pub sequence: u32,
        pub slot: u32,
        pub highest_slot: u32,
        pub target_highest_slot: u32,
    }

    pub struct CbLayoutRecallArgs {
        pub layout_type: LayoutType,
        pub io_mode: IoMode,
        pub changed: bool,
        pub what: LayoutRecall,
    }

    pub struct CbRecallArgs {
        pub stateid: StateId,
        pub truncate: bool,
        pub handle: FileHandle,
    }

    pub struct CbGetAttrArgs {
        pub handle: FileHandle,
        pub attributes: Bitmap,
    }

    pub struct CbGetAttrOk(pub Attributes);

    pub struct CbNotifyLockArgs {
        pub handle: FileHandle,
        pub owner: StateOwner,
    }
}
