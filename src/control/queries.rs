//! What commands ask of the metadata server.

use bytes::Bytes;
use fanfs_layout::Tier;
use fanfs_xdr::{List, xdr_struct, xdr_union};

use super::activity::ActivityQuery;
use super::import::ImportQuery;
use super::policy::PolicyQuery;
use super::quota::QuotaQuery;
use super::snapshot::SnapshotQuery;

/// The most nodes that one `stage` names. It keeps an object's record below 64 KiB, if their names are of the usual
/// length.
pub const STAGE_NODES_MAX: usize = 256;

xdr_struct! {
    /// How far a [`Task`] has got. It is sent about every second while that runs.
    #[derive(Default)]
    pub struct Progress {
        pub activity: String,
        pub done: u64,
        pub total: u64,
    }

    /// All of a node's drives, or one.
    pub struct Drives {
        pub node: String,
        pub path: Option<String>,
    }
}

xdr_union! {
    pub enum Query {
        Status = 0,
        Info { path: Bytes } = 1,
        Task(Task) = 10,
        Policy(PolicyQuery) = 11,
        Import(ImportQuery) = 12,
        Snapshot(SnapshotQuery) = 13,
        Quota(QuotaQuery) = 14,
        Activity(ActivityQuery) = 15,
        /// Asks for a list of [`super::import::SourceReport`].
        Sources = 16,
    }

    /// Work that may take long. It is given up when the link closes; what it has set going continues.
    pub enum Task {
        Wait { path: Bytes } = 0,
        Drain(Drives) = 1,
        Undrain(Drives) = 2,
        Remove { drives: Drives, lose_data: bool } = 3,
        Scrub = 4,
        /// Runs `fsck`. `discard_newer` also collects orphans that may hold data from after a restored backup.
        Check { discard_newer: bool } = 5,
        Stage { path: Bytes, target: StageTarget, seconds: u64 } = 6,
        Unstage { path: Bytes } = 7,
        Retire { path: Bytes, accepts_incomplete: bool } = 8,
    }

    pub enum StageTarget {
        /// One copy of the data, spread over the tier's nodes.
        Tier(Tier) = 0,
        /// A whole copy on each of these nodes.
        Nodes(List<String, STAGE_NODES_MAX>) = 1,
    }

    pub enum QueryReply {
        /// One of the reports in [`super::reports`]. JSON lets a command read a newer server's answer.
        Json(Bytes) = 0,
        Failed { reason: String } = 1,
    }
}
