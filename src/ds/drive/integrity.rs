//! Keeps an object's bytes and its checksums in step, and tells when they are not.
//!
//! The two reach the disk in any order, so only *published* inline checksums vouch for bytes. They are stored once
//! all that they cover is durable: in the journal after a sync, or in their pack after a checkpoint's. What lies
//! beyond them is summed again after a crash, so an append needs no precaution. Before bytes below their length
//! change, the journal must have their blocks in the object's *dirty range*, until the object's next sync.
//!
//! Reads take no lock, so they can see half a write. A mismatch counts only once it is seen under the object's lock.

use std::ops::Range;

use bytes::Bytes;
use fanfs_layout::ObjectId;

use super::body::Body;
use super::descriptors::{Checksums, Slot};
use super::sums::{BLOCK_BYTES, Source, Sum, Sums, ZEROS, blocks_of, bytes_of, whole};
use super::{Drive, DriveError};
use crate::disk::Disk;
use crate::journal::{Blocks, Redo};

/// An object's bytes, and a working copy of its checksums.
#[derive(Clone)]
pub struct Guarded<F> {
    pub object: ObjectId,
    pub body: Body<F>,
    pub sums: Sums<F>,
}

/// Bytes to write, with the sums of the blocks that they fill.
#[derive(Clone)]
pub struct Summed {
    pub data: Bytes,
    /// Where the whole blocks lie in `data`.
    whole: Range<usize>,
    sums: Vec<Sum>,
}

impl Summed {
    pub fn new(offset: u64, data: Bytes) -> Self {
        let start = data.len().min((offset.next_multiple_of(BLOCK_BYTES) - offset) as usize);
        let whole = start..data.len() - (data.len() - start) % ZEROS.len();
        Self { sums: Sum::of_each(&data[whole.clone()]).collect(), whole, data }
    }

    /// The sums of the blocks that hold these bytes and nothing else. They must begin a block.
    pub fn sums_alone(&self) -> Vec<Sum> {
        self.sums.iter().copied().chain(Sum::of_each(&self.data[self.whole.end..])).collect()
    }
}

/// How the sums change when a range becomes zeros.
pub struct Zeroing {
    /// The blocks that keep some of their bytes.
    pub edges: Vec<(u64, Sum)>,
    pub holes: Range<u64>,
}

impl Zeroing {
    pub fn meets_damage(&self) -> bool {
        self.edges.iter().any(|(_, sum)| *sum == Sum::DAMAGED)
    }

    pub async fn apply<D: Disk>(&self, disk: &D, sums: &mut Sums<D::File>) -> Result<(), DriveError> {
        for &(block, sum) in &self.edges {
            sums.put(disk, block, &[sum], 0).await?;
        }
        sums.clear(disk, self.holes.clone()).await
    }
}

impl Blocks {
    pub(super) fn range(self) -> Range<u64> {
        self.start..self.end
    }

    /// Extends the range to `blocks`. It at least doubles if it grows, so that a run of overwrites waits for the
    /// journal only a few times.
    pub(super) fn including(self, blocks: Range<u64>) -> Self {
        let span = self.end - self.start;
        if span == 0 {
            return Self { start: blocks.start, end: blocks.end };
        }
        let (lower, higher) = (self.start.saturating_sub(span), self.end.saturating_add(span));
        Self {
            start: if blocks.start < self.start { blocks.start.min(lower) } else { self.start },
            end: if blocks.end > self.end { blocks.end.max(higher) } else { self.end },
        }
    }
}

impl<D: Disk> Drive<D> {
    pub(super) fn count_damage<T>(&self, outcome: Result<T, DriveError>) -> Result<T, DriveError> {
        if matches!(outcome, Err(DriveError::Damaged)) {
            self.setting.metrics.checksum_failures.inc();
        }
        outcome
    }

    /// Reads the bytes of `blocks`, as far as the sums reach, and fails unless they match.
    pub(super) async fn read_blocks(
        &self,
        Guarded { object, body, sums }: &Guarded<D::File>,
        blocks: Range<u64>,
        source: Source,
    ) -> Result<Vec<u8>, DriveError> {
        let bytes = bytes_of(&blocks, sums.length());
        let count = (bytes.end - bytes.start) as usize;
        if count == 0 {
            return Ok(Vec::new());
        }
        let data = whole(body.read(&self.disk, *object, (bytes.start, count), source).await, &bytes)?;
        let expected = sums.get(&self.disk, blocks_of(&bytes), source).await?;
        if !Sum::of_each(&data).eq(expected) {
            return Err(DriveError::Damaged);
        }
        Ok(data)
    }

    /// The sums of the blocks that `data` touches, once it is written. The bytes that stay in them are
    /// verified, or the new sums would vouch for damage.
    pub(super) async fn sums_with(
        &self,
        guarded: &Guarded<D::File>,
        offset: u64,
        Summed { data, whole, mut sums }: Summed,
    ) -> Result<Vec<Sum>, DriveError> {
        if whole.start > 0 {
            sums.insert(0, self.sum_with(guarded, offset, &data[..whole.start]).await?);
        }
        if whole.end < data.len() {
            sums.push(self.sum_with(guarded, offset + whole.end as u64, &data[whole.end..]).await?);
        }
        Ok(sums)
    }

    /// The sum of one block, once a piece that lies within it is written.
    async fn sum_with(
        &self,
        guarded: &Guarded<D::File>,
        offset: u64,
        piece: &[u8],
    ) -> Result<Sum, DriveError> {
        let (block, skipped) = (offset / BLOCK_BYTES, (offset % BLOCK_BYTES) as usize);
        if skipped == 0 && (piece.len() == ZEROS.len() || offset >= guarded.sums.length()) {
            return Ok(Sum::of(piece));
        }
        let mut bytes = self.read_blocks(guarded, block..block + 1, Source::Cache).await?;
        bytes.resize(ZEROS.len(), 0);
        bytes[skipped..][..piece.len()].copy_from_slice(piece);
        Ok(Sum::of(&bytes))
    }

    /// Works out the sums for a range that becomes zeros. A damaged block that keeps some of its bytes stays damaged.
    pub(super) async fn plan_zeroing(
        &self,
        guarded: &Guarded<D::File>,
        Range { start, end }: Range<u64>,
    ) -> Result<Zeroing, DriveError> {
        let length = guarded.sums.length();
        let mut zeroing = Zeroing { edges: Vec::new(), holes: 0..0 };
        if start >= end.min(length) {
            return Ok(zeroing);
        }
        let end = if end < length { end } else { length.next_multiple_of(BLOCK_BYTES) };
        let inner_start = start.next_multiple_of(BLOCK_BYTES).min(end);
        let inner_end = (end - end % BLOCK_BYTES).max(inner_start);
        zeroing.holes = inner_start / BLOCK_BYTES..inner_end / BLOCK_BYTES;
        for edge in [start..inner_start, inner_end..end].into_iter().filter(|edge| !edge.is_empty()) {
            let zeros = &ZEROS[..(edge.end - edge.start) as usize];
            let sum = match self.count_damage(self.sum_with(guarded, edge.start, zeros).await) {
                Err(DriveError::Damaged) => Sum::DAMAGED,
                sum => sum?,
            };
            zeroing.edges.push((edge.start / BLOCK_BYTES, sum));
        }
        Ok(zeroing)
    }

    /// Journals that `bytes` are about to change, if they have checksums. The caller holds the object's lock.
    pub(super) async fn announce(
        &self,
        guarded: &Guarded<D::File>,
        bytes: &Range<u64>,
    ) -> Result<(), DriveError> {
        let vouched = bytes.start..bytes.end.min(guarded.sums.published_length());
        if vouched.is_empty() {
            return Ok(());
        }
        let known = self.table.lock().get(guarded.object).dirty;
        let dirty = known.including(blocks_of(&vouched));
        if dirty != known {
            self.record(guarded.object, Redo::Nothing, |entry| entry.dirty = dirty);
            self.journal.flush().await?;
        }
        Ok(())
    }

    /// Ends a change to an object. One that failed may have been done in part, like one that a crash interrupted.
    pub(super) fn finish_change<T>(
        &self,
        slot: &Slot<D::File>,
        guarded: Guarded<D::File>,
        outcome: &Result<T, DriveError>,
    ) {
        if outcome.is_err() {
            self.table.lock().suspect(guarded.object);
        }
        *slot.sums.lock() = if outcome.is_ok() { Checksums::Sound(guarded.sums) } else { Checksums::Unread };
    }
}
