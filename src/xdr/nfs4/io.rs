//! READ, WRITE and COMMIT.

use bytes::Bytes;

use super::{StateId, Verifier};
pub use crate::nfs3::Stability;
use crate::xdr_struct;

xdr_struct! {
    pub struct ReadArgs {
        pub stateid: StateId,
        pub offset: u64,
        pub count: u32,
    }

    pub struct ReadOk {
        pub eof: bool,
        pub data: Bytes,
    }

    pub struct WriteArgs {
        pub stateid: StateId,
        pub offset: u64,
        pub stable: Stability,
        pub data: Bytes,
    }

    pub struct WriteOk {
        pub count: u32,
        pub committed: Stability,
        pub verifier: Verifier,
    }

    pub struct CommitArgs {
        pub offset: u64,
        pub count: u32,
    }

    pub struct CommitOk(pub Verifier);
}
