//! What data servers, the metadata server and commands say to each other over a control link.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use ipnet::IpNet;

use super::activity::ActivityQuery;
use super::import::{Export, ExportReply, ImportQuery, Scan, ScanReply};
use super::policy::{PolicyQuery, Reads};
use super::quota::QuotaQuery;
use super::snapshot::SnapshotQuery;
use super::usage::{Charges, CollectUsage};
use super::{
    AskRole, Backup, BackupReply, Describe, RemoteCopy, RemoteErrand, RemoteOutcome, RemoteTrouble, Role,
};
use crate::layout::{ClusterId, DriveId, Epoch, FileId, ObjectId, SegmentIndex, Tier, Timestamp};
use crate::xdr::{Decoder, Encoder, List, Xdr, XdrError, xdr_enum, xdr_struct, xdr_union};

/// A data server serves for this long after it *sent* a heartbeat that was answered with a grant.
pub const LEASE: Duration = Duration::from_secs(3);
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
pub const DRIVES_PER_NODE_MAX: usize = 256;
/// Keeps an object's record below 64 KiB, if node names are of the usual length.
pub const STAGE_NODES_MAX: usize = 256;
pub const LOCAL_CLIENTS_MAX: usize = 256;
/// The most objects that one [`Apply`] or [`Probe`] names.
pub const BATCH_MAX: usize = 1024;
/// The most objects in a [`Page`].
pub const PAGE_OBJECTS_MAX: usize = 8192;
/// The most that one pull copies, and so syncs at a time, and that one [`Verify`] reads.
pub const PULL_BYTES_MAX: u64 = 64 << 20;

/// A request, with its procedure number and the type of its answer.
pub trait Request: Xdr {
    const PROCEDURE: Procedure;
    type Reply: Xdr;
}

macro_rules! procedures {
    ($($request:ident = $number:literal -> $reply:ty;)+) => {
        xdr_enum! { pub enum Procedure { $($request = $number),+ } }
        $(impl Request for $request {
            const PROCEDURE: Procedure = Procedure::$request;
            type Reply = $reply;
        })+
        #[cfg(test)]
        pub const FUZZ_TESTS: &[fn()] = &[$(crate::fuzz::xdr::<$request>, crate::fuzz::xdr::<$reply>),+];
    };
}

procedures! {
    // From a data server to the metadata server.
    Join = 1 -> JoinReply;
    Heartbeat = 2 -> Lease;
    FindEnd = 3 -> FileEnd;
    Locate = 4 -> Option<SocketAddr>;
    Complaint = 5 -> ();
    Describe = 6 -> Option<RemoteCopy>;
    RemoteTrouble = 7 -> ();
    Reads = 8 -> ();
    Leave = 9 -> ();
    // From the metadata server to a data server.
    Apply = 10 -> DriveReply;
    Probe = 11 -> DriveReply;
    Errand = 12 -> Outcome;
    RaiseFloor = 13 -> ();
    Verify = 14 -> DriveReply;
    ListObjects = 15 -> ListReply;
    RemoteErrand = 16 -> RemoteOutcome;
    Scan = 17 -> ScanReply;
    CollectUsage = 19 -> Charges;
    // From a command to the metadata server.
    Query = 20 -> QueryReply;
    Backup = 40 -> BackupReply;
    AskRole = 41 -> Role;
    Export = 42 -> ExportReply;
    // From the metadata server to a command.
    Progress = 30 -> ();
}

xdr_struct! {
    /// Drawn at random when a drive is formatted, and kept in its identity file.
    #[derive(Copy, Hash)]
    pub struct DriveUuid(pub [u8; 16]);

    #[derive(Copy)]
    pub struct DriveIdentity {
        pub cluster: ClusterId,
        pub uuid: DriveUuid,
    }

    pub struct JoiningDrive {
        /// As in the node's configuration.
        pub path: String,
        /// `None` if the folder has no identity file.
        pub identity: Option<DriveIdentity>,
        /// The highest epoch in the drive's journal. A store that has not reached it is out of date.
        pub epoch: Epoch,
        /// The highest id that was written lately. A store that has not issued it would do so again.
        pub newest_object: ObjectId,
    }

    /// The first call on a data server's link.
    pub struct Join {
        pub name: String,
        pub address: Advertised,
        pub failure_domain: String,
        pub tier: Tier,
        /// If there are none: the addresses that it is advertised at and joined from.
        pub local_clients: List<IpNet, LOCAL_CLIENTS_MAX>,
        pub drives: List<JoiningDrive, DRIVES_PER_NODE_MAX>,
    }

    #[derive(Copy)]
    pub struct DriveReport {
        pub drive: DriveId,
        pub condition: DriveCondition,
        /// Equal for drives that share one file system, so that `df` counts its space once.
        pub filesystem: u64,
        pub total_bytes: u64,
        /// What clients may still write: the file system's free space less the reserve.
        pub free_bytes: u64,
    }

    /// Sent every [`HEARTBEAT_INTERVAL`], and at once when a drive's condition changes.
    pub struct Heartbeat {
        pub drives: List<DriveReport, DRIVES_PER_NODE_MAX>,
    }

    /// The last call of a data server that stops. It will answer no client again, so its lease may end now.
    pub struct Leave(pub ());

    /// Where is the NFS port of the node that serves this drive now?
    pub struct Locate(pub DriveId);

    /// Sent about every second while a [`Task`] runs.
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

    /// From now on handles below this epoch are refused.
    pub struct RaiseFloor(pub Epoch);

    /// A READ reaches past its object's end: is the rest a hole, or the end of the file?
    pub struct FindEnd {
        pub file: FileId,
        pub segment: SegmentIndex,
        pub object: Option<ObjectId>,
        /// The file offset at which the READ ends.
        pub read_end: u64,
    }

    #[derive(Copy)]
    pub struct ObjectRef {
        pub object: ObjectId,
        /// As in a handle: an object shorter than this is lost.
        pub stored_length: u64,
    }

    /// A change to an object that the metadata server has recorded, and repeats until it is acknowledged.
    pub struct Intent {
        pub epoch: Epoch,
        pub target: ObjectRef,
        pub action: Action,
    }

    /// Carries out intents in order and durably. The reply has each object's state afterwards.
    pub struct Apply {
        pub drive: DriveId,
        pub intents: List<Intent, BATCH_MAX>,
    }

    /// Asks for objects' states, which include every WRITE that was answered. Changes and syncs nothing.
    pub struct Probe {
        pub drive: DriveId,
        pub objects: List<ObjectRef, BATCH_MAX>,
    }

    /// Reads a range of an object from the medium, not from the page cache. The reply has one state: `Lost`
    /// if the object is missing or short, or if a byte of the range fails its checksum.
    pub struct Verify {
        pub drive: DriveId,
        pub target: ObjectRef,
        pub offset: u64,
        /// At most [`PULL_BYTES_MAX`].
        pub length: u64,
    }

    /// Asks which objects have a file on the drive. One that exists throughout is in exactly one page.
    pub struct ListObjects {
        pub drive: DriveId,
        /// `None` at first, then the last page's `next`.
        pub cursor: Option<ObjectId>,
    }

    #[derive(Copy)]
    pub struct ListedObject {
        pub object: ObjectId,
        pub allocated_bytes: u64,
    }

    pub struct Page {
        /// Not in the order of their ids. There may be none although more pages follow.
        pub objects: List<ListedObject, PAGE_OBJECTS_MAX>,
        /// `None` on the last page.
        pub next: Option<ObjectId>,
    }

    /// Depends on an object's length and bytes alone, with holes as zeros: equal copies have equal digests.
    #[derive(Copy, Hash)]
    pub struct Digest(pub u64);

    /// A signed handle, and an offset in its file that lies within its segment.
    pub struct Position {
        pub handle: Bytes,
        pub offset: u64,
    }

    #[derive(Copy, Default)]
    pub struct Contents {
        pub length: u64,
        pub allocated_bytes: u64,
        /// Rises with every WRITE and with nothing else. Zero if the drive no longer remembers one.
        pub written_at: Timestamp,
        /// Given for `Seal`, `Cut` and `Punch`, also repeated ones, and by the [`Verify`] that reaches the end.
        pub digest: Option<Digest>,
    }
}

xdr_enum! {
    pub enum DriveCondition {
        Healthy = 0,
        /// Refuses writes for lack of space.
        Full = 1,
        /// Serves nothing: its journal cannot be written, its identity file is gone, or its disk hangs.
        Failed = 2,
    }

    pub enum Sought {
        Data = 0,
        Hole = 1,
    }

    pub enum Lease {
        Granted = 0,
        /// Intents from the node's absence are still on their way. Ask again soon.
        Withheld = 1,
    }
}

xdr_union! {
    /// Where clients reach a data server.
    #[derive(Copy)]
    pub enum Advertised {
        At(SocketAddr) = 0,
        /// At the address that it joined from.
        JoinedFrom { port: u32 } = 1,
        /// In the metadata server's process: at whichever address the client reached that.
        BesideMetadata { port: u32 } = 2,
    }

    pub enum JoinReply {
        /// `drives` are in the order of the request. Handles below `floor` are refused.
        Accepted { cluster: ClusterId, floor: Epoch, drives: List<DriveId, DRIVES_PER_NODE_MAX> } = 0,
        /// Every drive without an identity is new: format those, then join again.
        Format { cluster: ClusterId } = 1,
        Refused { reason: String } = 2,
        /// Not now: this metadata server is not the active one.
        Standby { reason: String } = 3,
    }

    #[derive(Copy)]
    pub enum FileEnd {
        /// The file's size, or any value up to it that is beyond `read_end`.
        Size(u64) = 0,
        /// The segment has another object now, or the file is gone.
        Stale = 1,
        /// A data server that would know is away. Ask again.
        Unknown = 2,
    }

    #[derive(Copy)]
    pub enum Action {
        /// Fence writes, drain those in flight, sync. If the object is absent, fence reads too.
        Seal = 0,
        /// As `Seal`, but fence reads too and drop the bytes from `length` on. Never extends.
        Cut { length: u64 } = 1,
        /// Fence everything and free the space.
        Delete = 2,
        /// The file may now be longer than this object: disregard `ENDS_FILE` in handles. Fences nothing.
        Outgrow = 3,
        /// As `Seal`, but fence reads too and make this range a hole. The length stays.
        Punch { offset: u64, length: u64 } = 4,
        /// One of a shared object's files lets go of it. Fence everything, and change nothing.
        Release = 5,
    }

    /// Work on one segment for a client's operation. What it changes is stable by the reply.
    pub enum Errand {
        Seek { from: Position, sought: Sought } = 0,
        /// Sets space aside, and lengthens the object to the range's end.
        Allocate { at: Position, length: u64 } = 1,
        /// Copies from the data server at `peer`, or from this one.
        Pull { target: Position, source: Position, peer: Option<SocketAddr>, length: u64 } = 2,
    }

    pub enum Outcome {
        /// Of a seek: the offset in the file, or `None` if no more data follows in this object.
        Found(Option<u64>) = 0,
        Stored(Contents) = 1,
        /// A handle is fenced, the drive has failed, or the peer cannot read its copy. A part may have been done.
        Again = 2,
        Full = 3,
        Failed { reason: String } = 4,
        /// One of this node's objects that the errand names is missing or damaged.
        Damaged = 5,
        /// The peer does not answer this node.
        Unreachable = 6,
    }

    #[derive(Copy)]
    pub enum ObjectState {
        /// Never written, or deleted.
        Absent = 0,
        Present(Contents) = 1,
        /// It existed, and is now missing, too short or unreadable.
        Lost = 2,
    }

    pub enum DriveReply {
        Objects(List<ObjectState, BATCH_MAX>) = 0,
        Failed { reason: String } = 1,
    }

    pub enum ListReply {
        Page(Page) = 0,
        Failed { reason: String } = 1,
    }

    pub enum Query {
        Status = 0,
        Info { path: Bytes } = 1,
        Task(Task) = 10,
        Policy(PolicyQuery) = 11,
        Import(ImportQuery) = 12,
        Snapshot(SnapshotQuery) = 13,
        Quota(QuotaQuery) = 14,
        Activity(ActivityQuery) = 15,
    }

    /// Work that may take long. It is given up when the link closes; what it has set going continues.
    pub enum Task {
        Wait { path: Bytes } = 0,
        Drain(Drives) = 1,
        Undrain(Drives) = 2,
        Remove { drives: Drives, lose_data: bool } = 3,
        Scrub = 4,
        /// `discard_newer` also collects orphans that may hold data from after a restored backup.
        Check { discard_newer: bool } = 5,
        Stage { path: Bytes, target: StageTarget, seconds: u64 } = 6,
        Unstage { path: Bytes } = 7,
    }

    pub enum StageTarget {
        /// One copy, spread over the tier's nodes.
        Tier(Tier) = 0,
        /// A whole copy on each.
        Nodes(List<String, STAGE_NODES_MAX>) = 1,
    }

    /// Answered once the metadata server has acted, so that a client's retry gets another copy.
    #[derive(Copy)]
    pub enum Complaint {
        Damaged { object: ObjectId, drive: DriveId } = 0,
        /// Writes cannot be passed on between these two.
        Unreachable { object: ObjectId, from: DriveId, to: DriveId } = 1,
    }

    pub enum QueryReply {
        /// One of the reports in [`super::reports`]. JSON lets a command read a newer server's answer.
        Json(Bytes) = 0,
        Failed { reason: String } = 1,
    }
}

macro_rules! as_text {
    ($($type:ty),+) => {$(
        impl Xdr for $type {
            fn encode(&self, out: &mut Encoder) {
                out.put(&self.to_string());
            }

            fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
                input.get::<String>()?.parse().map_err(|_| XdrError::BadText)
            }
        }
    )+};
}

as_text!(SocketAddr, IpAddr, IpNet);
