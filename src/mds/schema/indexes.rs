//! The records that are derived from objects.

use fanfs_layout::{DriveId, ObjectId, Timestamp};
use fanfs_xdr::xdr_struct;

use super::object::Priority;
use super::table::Row;
use super::tables::{CACHED, EXPIRIES, WORK_ITEMS};

xdr_struct! {
    #[derive(Copy, Default)]
    pub struct DriveUsage {
        pub bytes: u64,
        pub objects: u64,
        /// The part of `bytes` that is in cached copies.
        pub cached_bytes: u64,
    }

    /// A drive's cached copies are listed from the least recently read.
    #[derive(Copy)]
    pub struct Cached {
        pub drive: DriveId,
        pub read_at: Timestamp,
        pub object: ObjectId,
    }

    /// Staged objects are listed by their first expiry.
    #[derive(Copy)]
    pub struct Expiry {
        pub at: Timestamp,
        pub object: ObjectId,
    }

    /// An object that the mover has to look at.
    #[derive(Copy)]
    pub struct WorkItem {
        pub priority: Priority,
        pub object: ObjectId,
    }

    #[derive(Copy, Default)]
    pub struct WorkTotals {
        pub objects: u64,
        pub bytes: u64,
    }

}

impl DriveUsage {
    pub fn durable_bytes(self) -> u64 {
        self.bytes.saturating_sub(self.cached_bytes)
    }
}

impl Cached {
    pub fn row(self) -> Row<Self> {
        CACHED.at((self.drive, self.read_at, self.object))
    }
}

impl Expiry {
    pub fn row(self) -> Row<Self> {
        EXPIRIES.at((self.at, self.object))
    }
}

impl WorkItem {
    pub fn row(self) -> Row<Self> {
        WORK_ITEMS.at((self.priority, self.object))
    }
}
