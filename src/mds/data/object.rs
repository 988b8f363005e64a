//! The record of one object: the bytes of a segment, and the drives that hold them.
//!
//! Every current copy holds all that was acknowledged. A copy that stops being current is fenced, and the
//! object does not change until that fence is in force. So no handle ever reads stale bytes.

use fanfs_control::{Contents, Digest, ObjectRef, TRANSFER_BYTES_MAX};
use fanfs_layout::{
    DataHandle, DriveId, Epoch, FileId, Followers, ObjectId, Placement, Rights, SegmentIndex, Stripe,
    Timestamp,
};
use fanfs_xdr::{List, xdr_enum, xdr_struct, xdr_union};

use super::{Remote, Wish};
use crate::cluster::Fence;
use crate::mover::Rank;

const BLOCK_BYTES: u64 = 4096;

xdr_enum! {
    pub enum Phase {
        /// All its copies are current, and form the chain of its writes in their order.
        Open = 0,
        /// Its copies have been asked for their final contents.
        Sealing = 1,
        Sealed = 2,
    }

    pub enum Standing {
        Current = 0,
        /// It differs by writes that were never acknowledged, so it can stand in if need be.
        Spare = 1,
        /// Kept until a good copy has replaced it.
        Damaged = 2,
        /// The mover is making it.
        Arriving = 3,
    }
}

xdr_union! {
    /// What has become of the last intent that asked a copy for its contents.
    #[derive(Copy)]
    pub enum Answer {
        Awaited(Epoch) = 0,
        Heard(Contents) = 1,
        Judged = 2,
    }
}

xdr_struct! {
    #[derive(Copy)]
    pub struct Replica {
        pub drive: DriveId,
        pub standing: Standing,
        pub answer: Answer,
        /// How much is known to be durable there.
        pub stored_length: u64,
        /// That drive's last stamp that the file's times reflect.
        pub written_at: Timestamp,
        /// For a copy that may be evicted: about when it was last read.
        pub cached: Option<Timestamp>,
    }

    /// The segment that an object was made for. It may have let go of one that was shared.
    #[derive(Copy)]
    pub struct Home {
        pub file: FileId,
        pub segment: SegmentIndex,
        pub stripe: Stripe,
    }

    pub struct Object {
        pub id: ObjectId,
        pub home: Home,
        /// The segments that refer to it.
        pub references: u64,
        /// Several have done so. It stays sealed for good.
        pub was_shared: bool,
        pub phase: Phase,
        /// That of its last change other than a write.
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
        pub wishes: List<Wish, { usize::MAX }>,
        /// It was written to its writer's node alone, and has not been where policy wants it since.
        pub is_undrained: bool,
        /// What must be in force before it changes or its file outgrows it. At most one for a drive.
        pub fences: List<Fence, { usize::MAX }>,
        /// Where the mover's index lists it.
        pub rank: Option<Rank>,
    }
}

impl Replica {
    pub fn new(drive: DriveId, standing: Standing) -> Self {
        Self {
            drive,
            standing,
            answer: Answer::Judged,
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
        self.standing == Standing::Current && self.answer == Answer::Judged
    }

    pub fn has_acknowledged_bytes(&self) -> bool {
        matches!(self.standing, Standing::Current | Standing::Spare)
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

    /// The offset in its home file.
    pub fn start(&self) -> u64 {
        self.home.stripe.range(self.home.segment).start
    }

    pub fn lies_beyond(&self, size: u64) -> bool {
        self.start() >= size
    }

    pub fn is_shared(&self) -> bool {
        self.references > 1
    }

    /// Then a change goes to a private copy.
    pub fn is_frozen(&self) -> bool {
        self.was_shared || self.remote.is_some()
    }

    /// What decides between drives that would do equally well.
    pub fn spot(&self) -> (FileId, SegmentIndex) {
        (self.home.file, self.home.segment)
    }

    pub fn is_unchanged_since(&self, earlier: &Self) -> bool {
        (self.id, self.phase, self.epoch) == (earlier.id, earlier.phase, earlier.epoch)
    }

    /// How much of its start may be written even if a drive is full.
    pub fn reservation(&self) -> u64 {
        if !self.is_frozen() && self.allocated_bytes >= self.length { self.reserved_length } else { 0 }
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

    pub fn drives(&self, standing: Standing) -> Vec<DriveId> {
        self.drives_where(|replica| replica.standing == standing)
    }

    pub fn durable_drives(&self) -> Vec<DriveId> {
        self.drives_where(|replica| replica.standing == Standing::Current && replica.is_durable())
    }

    pub fn target(&self, drive: DriveId) -> ObjectRef {
        ObjectRef {
            object: self.id,
            stored_length: self.replica(drive).map_or(0, |replica| replica.stored_length),
        }
    }

    /// For the servers' own use: it does not tell where a file ends.
    pub fn handle(&self, drive: DriveId, epoch: Epoch, rights: Rights) -> DataHandle {
        let (Home { file, segment, stripe }, stored_length) = (self.home, self.target(drive).stored_length);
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
}
