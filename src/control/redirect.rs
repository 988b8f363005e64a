//! What a data server asks when a writer's handle no longer leads to its segment.

use bytes::Bytes;
use fanfs_layout::Epoch;
use fanfs_xdr::{xdr_struct, xdr_union};

xdr_struct! {
    /// Asks where a client's call should go now. The metadata server does what it would for a LAYOUTGET.
    pub struct Redirect {
        /// The handle from the client's layout, as it was signed.
        pub handle: Bytes,
        pub purpose: Purpose,
    }

    /// Where a segment is, for the calls that come with one writer's handle.
    pub struct Route {
        /// A signed handle to the head of the chain, or to a copy to read.
        pub handle: Bytes,
        /// Whether later calls may take this route without asking.
        pub is_reusable: bool,
        /// The last restart, since the writer got its handle, of a drive that may have held its unstable data; zero
        /// if there was none. It goes into the write verifier.
        pub lost_at: Epoch,
    }
}

xdr_union! {
    #[derive(Copy)]
    pub enum Purpose {
        Read = 0,
        Write { offset: u64, count: u32 } = 1,
        Commit = 2,
    }

    pub enum Directions {
        Follow(Route) = 0,
        /// A seal has left the COMMIT nothing to do.
        Stable { lost_at: Epoch } = 1,
        /// The segment is being sealed, copied or repaired, or its drives are away. Ask again.
        Later = 2,
        /// There is no room, no quota or no good copy.
        Failed = 3,
        /// The client has returned that layout, or lost its right to it.
        Refused = 4,
    }
}
