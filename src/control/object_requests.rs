//! What the metadata server has a data server do with the objects on its drives.

use std::net::SocketAddr;

use bytes::Bytes;
use fanfs_layout::{DriveId, Epoch, ObjectId, Timestamp};
use fanfs_xdr::{List, xdr_enum, xdr_struct, xdr_union};

/// The most objects that one [`Apply`] or [`Probe`] names.
pub const BATCH_MAX: usize = 1024;
/// The most objects in a [`Page`].
pub const PAGE_OBJECTS_MAX: usize = 8192;
/// The most that one pull copies, and so syncs at a time, and that one [`Verify`] reads.
pub const PULL_BYTES_MAX: u64 = 64 << 20;

xdr_struct! {
    /// Has a node refuse handles below this epoch from now on.
    pub struct RaiseFloor(pub Epoch);

    /// Asks for an answer, which shows that the process at the other end of the link still runs.
    pub struct Ping(pub ());

    #[derive(Copy)]
    pub struct ObjectRef {
        pub object: ObjectId,
        /// The length that is known to be durable, as in a handle. An object shorter than this is lost.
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

    /// A [`Probe`] that first frees the blocks which the file system has set aside by itself, as a seal does.
    pub struct Trim(pub Probe);

    /// Reads a range of an object from the medium, not from the page cache. The reply has one state: `Lost`
    /// if the object is missing or short, or if a byte of the range fails its checksum.
    pub struct Verify {
        pub drive: DriveId,
        pub target: ObjectRef,
        pub offset: u64,
        /// The length of the range, which is at most [`PULL_BYTES_MAX`].
        pub length: u64,
    }

    /// Asks which objects have a file on the drive. One that exists throughout is in exactly one page.
    pub struct ListObjects {
        pub drive: DriveId,
        /// Where the page begins: `None` at first, then the last page's `next`.
        pub cursor: Option<ObjectId>,
    }

    #[derive(Copy)]
    pub struct ListedObject {
        pub object: ObjectId,
        pub allocated_bytes: u64,
    }

    pub struct Page {
        /// The objects, not in the order of their ids. There may be none although more pages follow.
        pub objects: List<ListedObject, PAGE_OBJECTS_MAX>,
        /// The cursor of the next page, or `None` on the last.
        pub next: Option<ObjectId>,
    }

    /// A hash of an object's length and bytes alone, with holes as zeros. Equal replicas have equal digests.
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
        /// A time that rises with every WRITE and with nothing else. It is zero if the drive no longer remembers one.
        pub written_at: Timestamp,
        /// The object's digest. It is given for `Seal`, `Truncate` and `Punch`, also repeated ones, and by the
        /// [`Verify`] that reaches the end.
        pub digest: Option<Digest>,
    }
}

xdr_enum! {
    pub enum Sought {
        Data = 0,
        Hole = 1,
    }
}

xdr_union! {
    #[derive(Copy)]
    pub enum Action {
        /// Fence writes, drain those in flight, sync. If the object is absent, fence reads too.
        Seal = 0,
        /// As `Seal`, but fence reads too and drop the bytes from `length` on. Never extends.
        Truncate { length: u64 } = 1,
        /// Fence everything and free the space.
        Delete = 2,
        /// The file may now be longer than this object: disregard `ENDS_FILE` in handles. Fences nothing.
        MarkNotLast = 3,
        /// As `Seal`, but fence reads too and make this range a hole. The length stays.
        Punch { offset: u64, length: u64 } = 4,
        /// Fence everything and change nothing, because one of the files that share the object drops its reference.
        Release = 5,
    }

    /// Work on one segment for a client's operation. What it changes is stable by the reply.
    pub enum DsTask {
        Seek { from: Position, sought: Sought } = 0,
        /// Sets space aside, and lengthens the object to the range's end.
        Allocate { at: Position, length: u64 } = 1,
        /// Copies from the data server at `peer`, or from this one.
        Pull { target: Position, source: Position, peer: Option<SocketAddr>, length: u64 } = 2,
    }

    pub enum Outcome {
        /// The answer to a seek: the offset in the file, or `None` if no more data follows in this object.
        Found(Option<u64>) = 0,
        Stored(Contents) = 1,
        /// A handle is fenced, the drive has failed, or the peer cannot read its copy. A part may have been done.
        Again = 2,
        Full = 3,
        Failed { reason: String } = 4,
        /// One of this node's objects that the task names is missing or damaged.
        Damaged = 5,
        /// The peer does not answer this node.
        Unreachable = 6,
    }

    #[derive(Copy)]
    pub enum ObjectState {
        /// The object was never written, or has been deleted.
        Absent = 0,
        Present(Contents) = 1,
        /// The object existed, and is now missing, too short or unreadable.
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
}
