//! What the journal stores. Changing any of it makes a new drive format.

use bytes::Bytes;
use fanfs_layout::{Epoch, ObjectId, Timestamp};
use fanfs_xdr::{xdr_struct, xdr_union};

use super::BLOCK_BYTES;

/// The size of the largest record that carries neither data nor checksums.
pub const PLAIN_RECORD_BYTES_MAX: u64 = 100;
/// The low bits of a [`Place`], which are its offset.
const OFFSET_BITS: u32 = 32;

xdr_struct! {
    /// A range of an object's blocks.
    #[derive(Copy, Default)]
    pub struct Blocks {
        pub start: u64,
        pub end: u64,
    }

    /// A bundle's number, and an offset in it. Bundles count from 1, so this is never 0.
    #[derive(Copy, PartialOrd, Ord)]
    pub struct Place(pub u64);

    /// An object's bytes in a bundle. They begin a block, and have the rest of their last one.
    #[derive(Copy)]
    pub struct Extent {
        pub start: Place,
        pub length: u64,
    }

    /// What a drive knows about an object besides its file.
    #[derive(Copy, Default)]
    pub struct Entry {
        /// The epoch below which handles may not write.
        pub write_fence: Epoch,
        /// The epoch below which handles may do nothing.
        pub all_fence: Epoch,
        /// The epoch at which the drive was told that the file may be longer than the object.
        pub marked_not_last: Option<Epoch>,
        /// The epoch of the newest handle that has written and is not fenced. The object is open while there is one.
        pub writer: Option<Epoch>,
        /// Bytes that were acknowledged as stable. Above zero, it also says that the object existed.
        pub durable_length: u64,
        pub written_at: Timestamp,
        /// The blocks that may be changing in place. After a crash their checksums say nothing.
        pub dirty: Blocks,
    }
}

xdr_union! {
    /// What recovery must do to an object's file.
    pub enum Redo {
        Nothing = 0,
        /// Writes `data` again. If the file is shorter than `length_before` it is lost, and writing to it would hide
        /// that.
        Write { offset: u64, length_before: u64, data: Bytes } = 1,
        Truncate { length: u64 } = 2,
        Remove = 3,
        /// The file was synced, and may hold newer bytes than earlier records: those must not be redone.
        Synced = 4,
        /// Puts the checksums in force that name `extent`, and writes `data` there. It has none if the bundle was synced.
        Bundle { extent: Extent, inline: Bytes, data: Bytes } = 5,
        /// Frees `extent`. The object has a synced file and these checksums now, or has none and is removed.
        Unbundle { extent: Extent, inline: Bytes } = 6,
    }

    pub enum Record {
        /// A change to an object. The entry is whole, so an object's last record decides it.
        Object { object: ObjectId, entry: Entry, redo: Redo } = 0,
        /// The epoch below which handles may do nothing, as their objects' entries may have been dropped.
        Floor(Epoch) = 1,
        /// An object's inline checksums, or nothing if it has none any more. What they cover is durable.
        InlineSums { object: ObjectId, inline: Bytes } = 2,
        /// Where the next object is bundled. A snapshot has it, and each [`Redo::Bundle`] moves it on.
        BundlesEnd(Place) = 3,
    }
}

impl Place {
    pub fn bundle(self) -> u64 {
        self.0 >> OFFSET_BITS
    }

    pub fn offset(self) -> u64 {
        self.0 % (1 << OFFSET_BITS)
    }

    pub fn next_bundle(self) -> Self {
        Self((self.bundle() + 1) << OFFSET_BITS)
    }
}

impl Default for Place {
    fn default() -> Self {
        Self(0).next_bundle()
    }
}

impl Extent {
    pub fn end(self) -> Place {
        let blocks = self.length.div_ceil(BLOCK_BYTES);
        Place(self.start.0.saturating_add(blocks.saturating_mul(BLOCK_BYTES)))
    }
}

impl Entry {
    /// Whether the entry must not be dropped.
    pub fn is_open(&self) -> bool {
        self.writer.is_some() || self.dirty != Blocks::default()
    }

    pub fn newest_epoch(&self) -> Epoch {
        self.write_fence.max(self.marked_not_last.unwrap_or_default()).max(self.writer.unwrap_or_default())
    }
}
