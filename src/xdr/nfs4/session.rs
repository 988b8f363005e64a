//! Client ids, sessions and their channels (RFC 8881 sections 2.10 and 18.33 to 18.51).

use bytes::Bytes;

use super::{Bitmap, ClientId, OPAQUE_BYTES_MAX, SessionId, StateId, Status, Time, Verifier};
use crate::rpc::AuthSys;
use crate::{List, Opaque, xdr_enum, xdr_struct, xdr_union};

/// The longest list of flavours, algorithms or GSS handles.
pub const SECURITY_CHOICES_MAX: usize = 16;
pub const TESTED_STATEIDS_MAX: usize = 1024;

xdr_flags! {
    pub struct ExchangeIdFlags {
        const SUPP_MOVED_REFER = 0x1;
        const SUPP_MOVED_MIGR = 0x2;
        const SUPP_FENCE_OPS = 0x4;
        const BIND_PRINC_STATEID = 0x100;
        const USE_NON_PNFS = 0x1_0000;
        const USE_PNFS_MDS = 0x2_0000;
        const USE_PNFS_DS = 0x4_0000;
        const UPD_CONFIRMED_REC_A = 0x4000_0000;
        const CONFIRMED_R = 0x8000_0000;
    }

    pub struct SessionFlags {
        const PERSIST = 0x1;
        const CONN_BACK_CHAN = 0x2;
        const CONN_RDMA = 0x4;
    }

    pub struct SequenceFlags {
        const CB_PATH_DOWN = 0x1;
        const CB_GSS_CONTEXTS_EXPIRING = 0x2;
        const CB_GSS_CONTEXTS_EXPIRED = 0x4;
        const EXPIRED_ALL_STATE_REVOKED = 0x8;
        const EXPIRED_SOME_STATE_REVOKED = 0x10;
        const ADMIN_STATE_REVOKED = 0x20;
        const RECALLABLE_STATE_REVOKED = 0x40;
        const LEASE_MOVED = 0x80;
        const RESTART_RECLAIM_NEEDED = 0x100;
        const CB_PATH_DOWN_SESSION = 0x200;
        const BACKCHANNEL_FAULT = 0x400;
        const DEVID_CHANGED = 0x800;
        const DEVID_DELETED = 0x1000;
    }
}

xdr_enum! {
    pub enum ChannelsAsked {
        Fore = 1,
        Back = 2,
        ForeOrBoth = 3,
        BackOrBoth = 7,
    }

    pub enum ChannelsBound {
        Fore = 1,
        Back = 2,
        Both = 3,
    }
}

xdr_union! {
    pub enum StateProtectArgs {
        None = 0,
        MachineCredential(ProtectedOperations) = 1,
        Ssv {
            operations: ProtectedOperations,
            hash_algorithms: List<Bytes, SECURITY_CHOICES_MAX>,
            encryption_algorithms: List<Bytes, SECURITY_CHOICES_MAX>,
            window: u32,
            gss_handle_count: u32,
        } = 2,
    }

    pub enum StateProtectOk {
        None = 0,
        MachineCredential(ProtectedOperations) = 1,
        Ssv {
            operations: ProtectedOperations,
            hash_algorithm: u32,
            encryption_algorithm: u32,
            ssv_bytes: u32,
            window: u32,
            gss_handles: List<Bytes, SECURITY_CHOICES_MAX>,
        } = 2,
    }

    /// A credential that the server may put on callbacks.
    pub enum CallbackSecurity {
        None = 0,
        Sys(AuthSys) = 1,
        Gss { service: u32, handle_from_server: Bytes, handle_from_client: Bytes } = 6,
    }
}

xdr_struct! {
    pub struct ProtectedOperations {
        pub must_enforce: Bitmap,
        pub must_allow: Bitmap,
    }

    pub struct Implementation {
        pub domain: Bytes,
        pub name: Bytes,
        pub date: Time,
    }

    /// The arguments of EXCHANGE_ID. An array of at most one item has the wire form of an `Option`, here and elsewhere.
    pub struct ExchangeIdArgs {
        pub verifier: Verifier,
        pub owner: Opaque<OPAQUE_BYTES_MAX>,
        pub flags: ExchangeIdFlags,
        pub state_protect: StateProtectArgs,
        pub implementation: Option<Implementation>,
    }

    pub struct ExchangeIdOk {
        pub client: ClientId,
        pub sequence: u32,
        pub flags: ExchangeIdFlags,
        pub state_protect: StateProtectOk,
        pub server_minor_id: u64,
        pub server_major_id: Opaque<OPAQUE_BYTES_MAX>,
        pub server_scope: Opaque<OPAQUE_BYTES_MAX>,
        pub implementation: Option<Implementation>,
    }

    #[derive(Copy)]
    pub struct ChannelAttributes {
        pub header_pad_bytes: u32,
        pub request_bytes_max: u32,
        pub response_bytes_max: u32,
        pub cached_response_bytes_max: u32,
        pub operations_max: u32,
        pub requests_max: u32,
        pub rdma_ird: Option<u32>,
    }

    pub struct CreateSessionArgs {
        pub client: ClientId,
        pub sequence: u32,
        pub flags: SessionFlags,
        pub fore: ChannelAttributes,
        pub back: ChannelAttributes,
        pub callback_program: u32,
        pub callback_security: List<CallbackSecurity, SECURITY_CHOICES_MAX>,
    }

    pub struct CreateSessionOk {
        pub session: SessionId,
        pub sequence: u32,
        pub flags: SessionFlags,
        pub fore: ChannelAttributes,
        pub back: ChannelAttributes,
    }

    pub struct BindConnToSessionArgs {
        pub session: SessionId,
        pub channels: ChannelsAsked,
        pub rdma: bool,
    }

    pub struct BindConnToSessionOk {
        pub session: SessionId,
        pub channels: ChannelsBound,
        pub rdma: bool,
    }

    pub struct BackchannelCtlArgs {
        pub callback_program: u32,
        pub callback_security: List<CallbackSecurity, SECURITY_CHOICES_MAX>,
    }

    pub struct DestroySessionArgs(pub SessionId);
    pub struct DestroyClientIdArgs(pub ClientId);

    #[derive(Copy)]
    pub struct SequenceArgs {
        pub session: SessionId,
        pub sequence: u32,
        pub slot: u32,
        pub highest_slot: u32,
        pub cache_this: bool,
    }

    pub struct SequenceOk {
        pub session: SessionId,
        pub sequence: u32,
        pub slot: u32,
        pub highest_slot: u32,
        pub target_highest_slot: u32,
        pub flags: SequenceFlags,
    }

    pub struct ReclaimCompleteArgs {
        pub one_fs: bool,
    }

    pub struct TestStateIdArgs(pub List<StateId, TESTED_STATEIDS_MAX>);
    pub struct TestStateIdOk(pub List<Status, TESTED_STATEIDS_MAX>);
    pub struct FreeStateIdArgs(pub StateId);
}
