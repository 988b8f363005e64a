//! What a data server says to the metadata server: joining, its lease, and its questions and complaints.

use std::net::SocketAddr;
use std::time::Duration;

use fanfs_layout::{ClusterId, DriveId, Epoch, FileId, ObjectId, SegmentIndex, Tier, Timestamp, WriterId};
use fanfs_xdr::{List, xdr_enum, xdr_struct, xdr_union};
use ipnet::IpNet;

use super::HeldMetadata;

/// How long a data server serves after it *sent* a heartbeat that was answered with a grant.
pub const LEASE: Duration = Duration::from_secs(3);
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
pub const DRIVES_PER_NODE_MAX: usize = 256;
pub const ADDRESSES_PER_NODE_MAX: usize = 16;
pub const LOCAL_CLIENTS_MAX: usize = 256;

xdr_struct! {
    /// Names a drive. It is drawn at random when the drive is formatted, and kept in its identity file.
    #[derive(Copy, Hash)]
    pub struct DriveUuid(pub [u8; 16]);

    #[derive(Copy)]
    pub struct DriveIdentity {
        pub cluster: ClusterId,
        pub uuid: DriveUuid,
    }

    pub struct JoiningDrive {
        /// The drive's path, as in the node's configuration.
        pub path: String,
        /// The drive's identity, or `None` if its directory has no identity file.
        pub identity: Option<DriveIdentity>,
        /// The highest epoch in the drive's journal. A store that has not reached it is out of date.
        pub epoch: Epoch,
        /// The highest object id that was written lately. A store that has not issued it would do so again.
        pub newest_object: ObjectId,
        /// Whether this process has yet to serve the drive, which may then have lost unstable data.
        pub has_restarted: bool,
        pub metadata: HeldMetadata,
    }

    /// The first call on a data server's link.
    pub struct Join {
        pub name: String,
        pub address: Advertised,
        /// Further addresses of the same port, over which clients are spread.
        pub other_addresses: List<SocketAddr, { ADDRESSES_PER_NODE_MAX - 1 }>,
        /// Whether the node shares a process with a metadata server that other machines can join, and was perhaps lost
        /// with it.
        pub is_beside_metadata: bool,
        pub failure_domain: String,
        pub tier: Tier,
        /// The clients that run on the node. An empty list stands for the addresses that it is advertised at and joined
        /// from.
        pub local_clients: List<IpNet, LOCAL_CLIENTS_MAX>,
        pub drives: List<JoiningDrive, DRIVES_PER_NODE_MAX>,
    }

    #[derive(Copy)]
    pub struct DriveReport {
        pub drive: DriveId,
        pub condition: DriveCondition,
        /// An id that is equal for drives that share one file system, so that `df` counts its space once.
        pub filesystem: u64,
        pub total_bytes: u64,
        /// What clients may still write: the file system's free space less the reserve.
        pub free_bytes: u64,
        /// Whether the drive is at its limit of open objects, and holds writes to others until some are sealed.
        pub is_saturated: bool,
        /// Whether the disk has lately stalled for seconds.
        pub is_slow: bool,
    }

    /// A node's request for its lease. It is sent every [`HEARTBEAT_INTERVAL`], and at once when a drive's condition
    /// changes.
    pub struct Heartbeat {
        pub drives: List<DriveReport, DRIVES_PER_NODE_MAX>,
        /// How far the node's wall clock is ahead of the metadata server's, as of the last answer.
        pub clock_offset_seconds: i64,
    }

    /// The answer to a heartbeat.
    pub struct Renewal {
        pub lease: Lease,
        /// The metadata server's wall clock, which file times follow.
        pub now: Timestamp,
        /// The epoch at which the exports last took something away. Clients' handles below it are from before.
        pub revoked_below: Epoch,
    }

    /// The last call of a data server that stops. It will answer no client again, so its lease may end now.
    pub struct Leave(pub ());

    /// Asks for the address of the NFS port of the node that now serves this drive.
    pub struct Locate(pub DriveId);

    /// Asks whether the part of a READ past its object's end is a hole, or the end of the file.
    pub struct FindEnd {
        pub file: FileId,
        pub segment: SegmentIndex,
        pub object: Option<ObjectId>,
        /// The file offset at which the READ ends.
        pub read_end: u64,
    }
}

xdr_enum! {
    pub enum DriveCondition {
        Healthy = 0,
        /// The drive refuses writes for lack of space.
        Full = 1,
        /// The drive serves nothing: its journal cannot be written, its identity file is gone, or its disk hangs.
        Failed = 2,
    }

    pub enum Lease {
        Granted = 0,
        /// There is no lease yet, as intents from the node's absence are still on their way. Ask again soon.
        Withheld = 1,
    }
}

xdr_union! {
    /// Where clients reach a data server.
    #[derive(Copy)]
    pub enum Advertised {
        At(SocketAddr) = 0,
        /// The server is at the address that the node joined from.
        JoinedFrom { port: u32 } = 1,
        /// The server is in the metadata server's process, so at whichever address the client reached that.
        BesideMetadata { port: u32 } = 2,
    }

    pub enum JoinReply {
        /// The node has joined. `drives` are in the order of the request. Handles below `floor` are refused. `epoch` is
        /// above that of every handle so far, and a drive that has restarted takes no writes below it.
        Accepted { cluster: ClusterId, floor: Epoch, epoch: Epoch, drives: List<DriveId, DRIVES_PER_NODE_MAX> } = 0,
        /// Every drive without an identity is new: format those, then join again.
        Format { cluster: ClusterId } = 1,
        Refused { reason: String } = 2,
        /// The node cannot join yet: this metadata server is not the active one, or waits for something that the reason
        /// names.
        Standby { reason: String } = 3,
        /// `fanfs recover` is at this address, and may read the drives' metadata. Keep the link, and ask again.
        Recovering = 4,
    }

    #[derive(Copy)]
    pub enum FileEnd {
        /// The size of the file, or any value up to it that is beyond `read_end`.
        Size(u64) = 0,
        /// The segment has another object now, or the file is gone.
        Stale = 1,
        /// A data server that would know is away. Ask again.
        Unknown = 2,
    }

    /// A data server's report of trouble. It is answered once the metadata server has acted, so that a client's retry
    /// gets another replica.
    #[derive(Copy)]
    pub enum Complaint {
        Damaged { object: ObjectId, drive: DriveId } = 0,
        /// Calls cannot be passed on between these two drives.
        Unreachable { object: Option<ObjectId>, from: DriveId, to: DriveId } = 1,
        /// A call along this object's chain has no answer yet.
        Stalled { object: ObjectId } = 2,
        /// A COMMIT is about to show this writer another verifier. `granted_at` is the epoch of its handle.
        NewVerifier { file: FileId, writer: WriterId, granted_at: Epoch } = 3,
        /// A connection from this address has fallen silent, so calls that it carried may be given up.
        ClientLost(SocketAddr) = 4,
        /// A write of this writer has arrived from `from`, which need not be the address that it mounted from.
        Introduction { file: FileId, writer: WriterId, granted_at: Epoch, from: SocketAddr } = 5,
    }
}
