//! The record of one object: the bytes of a segment, and the drives that hold them.

use fanfs_control::{Contents, Digest, ObjectRef, Original, TRANSFER_BYTES_MAX};
use fanfs_layout::{
    DataHandle, DriveId, Epoch, FileId, Followers, ObjectId, Placement, Rights, SegmentIndex, Stripe, Tier,
    Timestamp,
};
use fanfs_xdr::{List, xdr_enum, xdr_struct, xdr_union};

use super::drive::Fence;
use super::remote::{Remote, Site};

const BLOCK_BYTES: u64 = 4096;

xdr_enum! {
    pub enum Phase {
        /// All replicas are current, and in their order they form the chain of the object's writes.
        Open = 0,
        /// The replicas have been asked for their final contents.
        Sealing = 1,
        Sealed = 2,
    }

    pub enum ReplicaState {
        Current = 0,
        /// The replica differs by writes that were never acknowledged, so it can stand in if need be.
        Divergent = 1,
        /// The replica is kept until a good one has replaced it.
        Damaged = 2,
        /// The mover is making the replica.
        Arriving = 3,
    }

    /// How urgently an object needs the mover, most urgent first. The first three have fewer copies than policy
    /// asks for.
    #[derive(PartialOrd, Ord)]
    pub enum Priority {
        OneCopy = 0,
        TwoCopies = 1,
        ThreeCopies = 2,
        Undrained = 3,
        Misplaced = 4,
        /// The object lacks the cached copy that policy asks for.
        Uncached = 5,
        /// The object lacks a cached copy for which only `stage` waits.
        Unstaged = 6,
        Lost = 7,
    }
}

xdr_union! {
    /// What has become of the last intent that asked a copy for its contents.
    #[derive(Copy)]
    pub enum Answer {
        Awaited(Epoch) = 0,
        Heard(Contents) = 1,
        Verified = 2,
    }

    /// Where a cached copy is wanted.
    #[derive(PartialOrd, Ord)]
    pub enum CacheTarget {
        Tier(Tier) = 0,
        Node(String) = 1,
    }

    #[derive(Copy)]
    pub enum Cause {
        Policy = 0,
        /// A client has read it from a bucket.
        Read = 1,
        Staged { until: Timestamp } = 2,
    }

}

xdr_struct! {
    #[derive(Copy)]
    pub struct Replica {
        pub drive: DriveId,
        pub state: ReplicaState,
        pub answer: Answer,
        /// How much is known to be durable there.
        pub stored_length: u64,
        /// The drive's last stamp that the file's times reflect.
        pub written_at: Timestamp,
        /// About when the replica was last read, if it is one that may be evicted.
        pub cached: Option<Timestamp>,
    }

    /// The segment that an object was made for. It may have let go of one that was shared.
    #[derive(Copy)]
    pub struct ObjectOwner {
        pub file: FileId,
        pub segment: SegmentIndex,
        pub stripe: Stripe,
    }

    pub struct Object {
        pub id: ObjectId,
        pub owner: ObjectOwner,
        /// The segments that refer to it.
        pub references: u64,
        /// Several have done so. It stays sealed for good.
        pub was_shared: bool,
        pub phase: Phase,
        /// The epoch of the last change other than a write.
        pub epoch: Epoch,
        /// As last heard.
        pub length: u64,
        pub allocated_bytes: u64,
        /// Where the last range that ALLOCATE set aside ends.
        pub reserved_length: u64,
        /// As of the last seal.
        pub digest: Option<Digest>,
        pub wanted: Placement,
        pub replicas: List<Replica, { usize::MAX }>,
        /// A copy outside the drives. While it has one, it never changes.
        pub remote: Option<Remote>,
        pub cache_requests: List<CacheRequest, { usize::MAX }>,
        /// The object was written to its writer's node alone, and has not been where policy wants it since.
        pub is_undrained: bool,
        /// What must be in force before it changes or its file outgrows it. At most one for a drive.
        pub fences: List<Fence, { usize::MAX }>,
        /// Where the mover's index lists it.
        pub priority: Option<Priority>,
    }

    /// A reason to keep a cached copy somewhere.
    pub struct CacheRequest {
        pub target: CacheTarget,
        pub cause: Cause,
    }
}

impl Priority {
    /// Says whether the object has fewer copies than policy asks for, other than by `write: local`.
    pub fn is_short(self) -> bool {
        self < Self::Undrained
    }

    /// Says whether `fanfs wait` waits for the object.
    pub fn is_awaited(self) -> bool {
        self < Self::Unstaged
    }
}

impl CacheRequest {
    pub fn expiry(&self) -> Option<Timestamp> {
        if let Cause::Staged { until } = self.cause { Some(until) } else { None }
    }
}

impl Replica {
    pub fn new(drive: DriveId, state: ReplicaState) -> Self {
        Self {
            drive,
            state,
            answer: Answer::Verified,
            stored_length: 0,
            written_at: Timestamp::default(),
            cached: None,
        }
    }

    /// Takes its drive's stamp of the last write, and says whether that is of a write not known before.
    ///
    /// A drive's stamps rise for as long as it remembers the object, so a lower one is usually an answer that was
    /// overtaken. But one that a wrong clock has left in the future gives way, or it would hide every write until then.
    pub fn note_stamp(&mut self, stamp: Timestamp, now: Timestamp) -> bool {
        let is_corrected = stamp != Timestamp::default() && stamp <= now && now < self.written_at;
        let is_news = stamp > self.written_at || is_corrected;
        if is_news {
            self.written_at = stamp;
        }
        is_news
    }

    pub fn is_durable(&self) -> bool {
        self.cached.is_none()
    }

    pub fn is_confirmed(&self) -> bool {
        self.state == ReplicaState::Current && self.answer == Answer::Verified
    }

    pub fn has_acknowledged_bytes(&self) -> bool {
        matches!(self.state, ReplicaState::Current | ReplicaState::Divergent)
    }
}

impl Object {
    /// The space that an object counts for, of what its file system says that it takes. The rest is that file system's own
    /// business, such as the blocks that XFS sets aside beyond the end of a growing file.
    pub fn counted_bytes(allocated_bytes: u64, length: u64) -> u64 {
        allocated_bytes.min(length.checked_next_multiple_of(BLOCK_BYTES).unwrap_or(u64::MAX))
    }

    pub fn is_sealed(&self) -> bool {
        self.phase == Phase::Sealed
    }

    /// Gives the object's offset in the file that it was made for.
    pub fn start(&self) -> u64 {
        self.owner.stripe.range(self.owner.segment).start
    }

    pub fn lies_beyond(&self, size: u64) -> bool {
        self.start() >= size
    }

    pub fn is_shared(&self) -> bool {
        self.references > 1
    }

    /// Says whether a change has to go to a private copy.
    pub fn is_immutable(&self) -> bool {
        self.was_shared || self.remote.is_some()
    }

    /// Gives the key that decides between drives that would do equally well.
    pub fn spot(&self) -> (FileId, SegmentIndex) {
        (self.owner.file, self.owner.segment)
    }

    pub fn is_unchanged_since(&self, earlier: &Self) -> bool {
        (self.id, self.phase, self.epoch) == (earlier.id, earlier.phase, earlier.epoch)
    }

    /// How much of its start may be written even if a drive is full.
    pub fn reservation(&self) -> u64 {
        if !self.is_immutable() && self.allocated_bytes >= self.length { self.reserved_length } else { 0 }
    }

    /// The most space that a copy of it takes. Another drive's file system may keep only large holes.
    pub fn copy_bytes_max(&self) -> u64 {
        const BLOCKS_PER_TRANSFER: u64 = TRANSFER_BYTES_MAX as u64 / BLOCK_BYTES;
        self.allocated_bytes.max(self.length.min(self.allocated_bytes.saturating_mul(BLOCKS_PER_TRANSFER)))
    }

    pub fn equals(&self, contents: &Contents) -> bool {
        self.length == contents.length && (self.length == 0 || self.digest == contents.digest)
    }

    pub fn replica(&self, drive: DriveId) -> Option<Replica> {
        self.replicas.iter().find(|replica| replica.drive == drive).copied()
    }

    pub fn replica_mut(&mut self, drive: DriveId) -> Option<&mut Replica> {
        self.replicas.0.iter_mut().find(|replica| replica.drive == drive)
    }

    pub fn drives_where(&self, wanted: impl Fn(&Replica) -> bool) -> Vec<DriveId> {
        self.replicas.iter().filter(|replica| wanted(replica)).map(|replica| replica.drive).collect()
    }

    pub fn drives(&self, state: ReplicaState) -> Vec<DriveId> {
        self.drives_where(|replica| replica.state == state)
    }

    pub fn durable_drives(&self) -> Vec<DriveId> {
        self.drives_where(|replica| replica.state == ReplicaState::Current && replica.is_durable())
    }

    pub fn target(&self, drive: DriveId) -> ObjectRef {
        ObjectRef {
            object: self.id,
            stored_length: self.replica(drive).map_or(0, |replica| replica.stored_length),
        }
    }

    /// Gives a data handle for the servers' own use. It does not tell where a file ends.
    pub fn handle(&self, drive: DriveId, epoch: Epoch, rights: Rights) -> DataHandle {
        let (ObjectOwner { file, segment, stripe }, stored_length) =
            (self.owner, self.target(drive).stored_length);
        let (object, followers) = (Some(self.id), Followers::default());
        DataHandle {
            file,
            segment,
            stripe,
            object,
            drive,
            followers,
            epoch,
            rights,
            stored_length,
            writer: None,
        }
    }

    pub fn sound_site(&self) -> Option<&Site> {
        self.remote.as_ref().filter(|remote| !remote.is_damaged).map(|remote| &remote.site)
    }

    pub fn proxy_drive(&self) -> Option<DriveId> {
        self.remote.as_ref()?.proxy_drive
    }

    /// Gives where the bytes are in an imported source, while the object has not left that.
    pub fn original(&self) -> Option<&Original> {
        match &self.remote.as_ref()?.site {
            Site::Source(original) => Some(original),
            Site::Bucket { .. } => None,
        }
    }

    pub fn is_staged_in(&self, target: &CacheTarget) -> bool {
        self.cache_requests.iter().any(|request| request.expiry().is_some() && request.target == *target)
    }

    pub fn first_expiry(&self) -> Option<Timestamp> {
        self.cache_requests.iter().filter_map(CacheRequest::expiry).min()
    }
}
