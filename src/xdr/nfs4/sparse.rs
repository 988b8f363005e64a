//! Holes, preallocation, clones and copies (RFC 7862 section 15).

use bytes::Bytes;

use super::{NetAddress, Stability, StateId, Verifier};
use crate::{List, xdr_enum, xdr_struct, xdr_union};

pub const READ_PLUS_EXTENTS_MAX: usize = 1024;
pub const COPY_SOURCES_MAX: usize = 16;

xdr_enum! {
    pub enum Content {
        Data = 0,
        Hole = 1,
    }
}

xdr_union! {
    pub enum Extent {
        Data { offset: u64, data: Bytes } = 0,
        Hole { offset: u64, length: u64 } = 1,
    }

    pub enum NetLocation {
        Name(Bytes) = 1,
        Url(Bytes) = 2,
        Address(NetAddress) = 3,
    }
}

xdr_struct! {
    pub struct SeekArgs {
        pub stateid: StateId,
        pub offset: u64,
        pub what: Content,
    }

    pub struct SeekOk {
        pub eof: bool,
        pub offset: u64,
    }

    pub struct AllocateArgs {
        pub stateid: StateId,
        pub offset: u64,
        pub length: u64,
    }

    pub struct DeallocateArgs {
        pub stateid: StateId,
        pub offset: u64,
        pub length: u64,
    }

    pub struct ReadPlusArgs {
        pub stateid: StateId,
        pub offset: u64,
        pub count: u32,
    }

    pub struct ReadPlusOk {
        pub eof: bool,
        pub extents: List<Extent, READ_PLUS_EXTENTS_MAX>,
    }

    /// The arguments of CLONE, from the saved file handle to the current one. A `count` of 0 reaches the end of the
    /// source.
    pub struct CloneArgs {
        pub source_stateid: StateId,
        pub target_stateid: StateId,
        pub source_offset: u64,
        pub target_offset: u64,
        pub count: u64,
    }

    /// How a COPY must be, or was, carried out. It also follows the status OFFLOAD_NO_REQS.
    pub struct CopyRequirements {
        pub consecutive: bool,
        pub synchronous: bool,
    }

    pub struct CopyArgs {
        pub range: CloneArgs,
        pub requirements: CopyRequirements,
        /// The servers that have the source. It is empty for a copy within the server.
        pub source_servers: List<NetLocation, COPY_SOURCES_MAX>,
    }

    pub struct CopyOk {
        /// The stateid of the copy, if that goes on in the background.
        pub callback: Option<StateId>,
        pub count: u64,
        pub committed: Stability,
        pub verifier: Verifier,
        pub requirements: CopyRequirements,
    }
}
