//! An object's checksums: the *inline checksums* of its first blocks, and a *checksum file* for all others.
//!
//! This module keeps them. When they may be trusted is the business of `integrity`.

mod block;
mod inline;
mod packs;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use fanfs_control::{Digest, Sought};
use fanfs_layout::ObjectId;
use xxhash_rust::xxh3::xxh3_64;

pub use self::block::{BLOCK_BYTES, Sum, ZEROS, blocks_of, bytes_of};
use self::block::{SUM_BYTES, fingerprint};
use self::inline::INLINE_BLOCKS;
pub use self::inline::{INLINE_SUMS_BYTES_MAX, InlineSums};
pub use self::packs::{Change, OBJECTS_PER_PACK, Packs, inline_sums_in_pack, pack_of};
use super::DriveError;
use super::error::as_damage;
use super::identity::sums_name;
use crate::disk::{Disk, Durability, IfMissing};

const SCAN_BLOCKS_MAX: u64 = 64 << 10;

/// Takes the result of a read of `bytes`, which is damage unless they are all there.
pub fn whole(read: io::Result<Vec<u8>>, bytes: &Range<u64>) -> Result<Vec<u8>, DriveError> {
    let is_whole = |data: &Vec<u8>| data.len() as u64 == bytes.end - bytes.start;
    Some(read.map_err(as_damage)?).filter(is_whole).ok_or(DriveError::Damaged)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Cache,
    Medium,
}

/// The byte range of the checksum file that holds the sums of `blocks`.
fn offsets_of(blocks: &Range<u64>) -> Range<u64> {
    let [start, end] =
        [blocks.start, blocks.end].map(|block| block.saturating_sub(INLINE_BLOCKS) * SUM_BYTES);
    start..end
}

fn digest(length: u64, fingerprint: u64) -> Digest {
    Digest(xxh3_64([length, fingerprint].map(u64::to_be_bytes).as_flattened()))
}

/// The length up to which an object needs no file for its checksums.
pub const INLINE_COVERED_BYTES: u64 = INLINE_BLOCKS * BLOCK_BYTES;

#[cfg(test)]
pub fn digest_of(data: &[u8]) -> Digest {
    digest(data.len() as u64, fingerprint(0, &Vec::from_iter(Sum::of_each(data))))
}

/// An object's checksums. A clone keeps its inline checksums, and shares the checksum file.
#[derive(Clone)]
pub struct Sums<F> {
    object: ObjectId,
    inline: Arc<InlineSums>,
    file: Option<F>,
    /// The length in the newest inline checksums that a crash could leave in force.
    published_length: u64,
}

impl<F> Sums<F> {
    /// Opens an object's checksums. It drops what a crash has left in the checksum file beyond `inline`, and all beyond
    /// `length_max`. If that shortens them, the caller must [`Self::recount`].
    pub async fn open<D: Disk<File = F>>(
        disk: &D,
        object: ObjectId,
        mut inline: InlineSums,
        length_max: u64,
    ) -> Result<Self, DriveError> {
        let published_length = inline.length;
        inline.resize(published_length.min(length_max));
        let (count, last) = (inline.block_count(), inline.last);
        let ends_in_block = inline.length == published_length && !inline.length.is_multiple_of(BLOCK_BYTES);
        let mut sums = Self { object, inline: Arc::new(inline), file: None, published_length };
        if count > INLINE_BLOCKS {
            let file = disk.open(&sums_name(object), IfMissing::Fail).await.map_err(as_damage)?;
            let (offsets, found_bytes) = (offsets_of(&(count - 1..count)), disk.status(&file)?.length);
            if found_bytes < offsets.end {
                return Err(DriveError::Damaged);
            }
            if found_bytes > offsets.end {
                disk.truncate(&file, offsets.end).await?;
            }
            let last = Sum::encode_all(&[last]);
            if ends_in_block && whole(disk.read(&file, offsets.start, last.len()).await, &offsets)? != last {
                disk.write(&file, offsets.start, vec![last.into()], Durability::Cached).await?;
            }
            sums.file = Some(file);
        }
        Ok(sums)
    }

    pub fn length(&self) -> u64 {
        self.inline.length
    }

    pub fn published_length(&self) -> u64 {
        self.published_length
    }

    pub fn file(&self) -> Option<&F> {
        self.file.as_ref()
    }

    /// Encodes the inline checksums, for the caller to put in force.
    pub fn publish(&mut self) -> Bytes {
        self.published_length = self.inline.length;
        self.inline.encode(self.object)
    }

    /// The part of `blocks` that exists and has its sums in the checksum file.
    fn in_file(&self, blocks: &Range<u64>) -> Range<u64> {
        let start = blocks.start.max(INLINE_BLOCKS);
        start..blocks.end.min(self.inline.block_count()).max(start)
    }

    /// The sum of each of `blocks`. Those beyond the end are holes.
    pub async fn get<D: Disk<File = F>>(
        &self,
        disk: &D,
        blocks: Range<u64>,
        source: Source,
    ) -> Result<Vec<Sum>, DriveError> {
        let count = (blocks.end - blocks.start) as usize;
        let mut sums = Vec::with_capacity(count);
        sums.extend(self.inline.first.iter().skip(blocks.start as usize).take(count));
        let offsets = offsets_of(&self.in_file(&blocks));
        if let Some(file) = self.file.as_ref().filter(|_| !offsets.is_empty()) {
            let bytes = (offsets.end - offsets.start) as usize;
            let read = match source {
                Source::Cache => disk.read(file, offsets.start, bytes).await,
                Source::Medium => disk.read_medium(&sums_name(self.object), offsets.start, bytes).await,
            };
            sums.extend(Sum::decode_all(&whole(read, &offsets)?));
        }
        sums.resize(count, Sum::HOLE);
        Ok(sums)
    }

    /// Sets the sums from block `start` on. If the object grows to `length`, they include its last block.
    pub async fn put<D: Disk<File = F>>(
        &mut self,
        disk: &D,
        start: u64,
        sums: &[Sum],
        length: u64,
    ) -> Result<(), DriveError> {
        let end = start + sums.len() as u64;
        let (first, later) = sums.split_at((INLINE_BLOCKS.clamp(start, end) - start) as usize);
        let file_blocks = end - later.len() as u64..end;
        let old = self.get(disk, file_blocks.clone(), Source::Cache).await?;
        // Rewriting a hole could need space, which a truncation on a full disk does not have.
        if !later.is_empty() && (old != later || end > self.inline.block_count()) {
            let (offset, bytes) = (offsets_of(&file_blocks).start, Sum::encode_all(later));
            disk.write(self.make_file(disk).await?, offset, vec![bytes.into()], Durability::Cached).await?;
        }
        let inline = Arc::make_mut(&mut self.inline);
        inline.resize(inline.length.max(length));
        for (to, from) in inline.first.iter_mut().skip(start as usize).zip(first) {
            *to = *from;
        }
        inline.file_fingerprint ^=
            fingerprint(file_blocks.start, &old) ^ fingerprint(file_blocks.start, later);
        if let Some(&last) = later.last().filter(|_| end == inline.block_count()) {
            inline.last = last;
        }
        Ok(())
    }

    async fn make_file<D: Disk<File = F>>(&mut self, disk: &D) -> io::Result<&F> {
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                let file = disk.open(&sums_name(self.object), IfMissing::Create).await?;
                if disk.status(&file)?.length > 0 {
                    disk.truncate(&file, 0).await?;
                }
                file
            }
        };
        Ok(self.file.insert(file))
    }

    /// Adds a hole up to `length`, if the object is shorter.
    pub async fn grow<D: Disk<File = F>>(&mut self, disk: &D, length: u64) -> Result<(), DriveError> {
        let count = length.div_ceil(BLOCK_BYTES);
        let last = (count > self.inline.block_count()).then_some(Sum::HOLE);
        self.put(disk, count.saturating_sub(1), last.as_slice(), length).await
    }

    /// Makes `blocks` holes.
    pub async fn clear<D: Disk<File = F>>(&mut self, disk: &D, blocks: Range<u64>) -> Result<(), DriveError> {
        let in_file = self.in_file(&blocks);
        let cleared = self.scan(disk, in_file.clone()).await?.fingerprint;
        if let Some(file) = self.file.as_ref().filter(|_| cleared != 0) {
            disk.punch(file, offsets_of(&in_file)).await?;
        }
        let inline = Arc::make_mut(&mut self.inline);
        let first = inline.first.iter_mut().take(blocks.end as usize).skip(blocks.start as usize);
        for sum in first {
            *sum = Sum::HOLE;
        }
        inline.file_fingerprint ^= cleared;
        if blocks.contains(&inline.block_count().saturating_sub(1)) {
            inline.last = Sum::HOLE;
        }
        Ok(())
    }

    /// Drops the sums beyond `length`. The caller has set the sum of the block in which the object now ends.
    pub async fn shrink<D: Disk<File = F>>(&mut self, disk: &D, length: u64) -> Result<(), DriveError> {
        let count = length.div_ceil(BLOCK_BYTES);
        let (mut file_fingerprint, mut last) = (0, Sum::HOLE);
        if let Some(file) = self.file.as_ref().filter(|_| count > INLINE_BLOCKS) {
            let dropped = self.scan(disk, self.in_file(&(count..u64::MAX))).await?;
            file_fingerprint = self.inline.file_fingerprint ^ dropped.fingerprint;
            last = self.get(disk, count - 1..count, Source::Cache).await?[0];
            disk.truncate(file, offsets_of(&(0..count)).end).await?;
        } else if self.file.take().is_some() {
            disk.remove(&sums_name(self.object)).await?;
        }
        let inline = Arc::make_mut(&mut self.inline);
        inline.resize(length);
        inline.file_fingerprint = file_fingerprint;
        inline.last = last;
        Ok(())
    }

    /// Makes the inline checksums agree with the checksum file, after a crash has changed them apart.
    pub async fn recount<D: Disk<File = F>>(&mut self, disk: &D) -> Result<(), DriveError> {
        let blocks = self.in_file(&(0..u64::MAX));
        let last = self.get(disk, blocks.end - 1..blocks.end, Source::Cache).await?[0];
        let file_fingerprint = self.scan(disk, blocks).await?.fingerprint;
        let inline = Arc::make_mut(&mut self.inline);
        inline.file_fingerprint = file_fingerprint;
        inline.last = last;
        Ok(())
    }

    /// The object's digest. It checks the checksum file against its inline fingerprint, since a wrong digest could make
    /// a sound replica look like the odd one.
    pub async fn digest<D: Disk<File = F>>(&self, disk: &D) -> Result<Digest, DriveError> {
        let (inline, scan) = (&self.inline, self.scan(disk, self.in_file(&(0..u64::MAX))).await?);
        let is_linked =
            self.file.as_ref().map_or(Ok(true), |file| disk.status(file).map(|it| it.is_linked))?;
        let has_damage = scan.has_damage || inline.first.contains(&Sum::DAMAGED);
        if has_damage || !is_linked || scan.fingerprint != inline.file_fingerprint {
            return Err(DriveError::Damaged);
        }
        Ok(digest(inline.length, fingerprint(0, &inline.first) ^ scan.fingerprint))
    }

    /// Fingerprints the sums of `blocks` in the checksum file. It skips long holes, as an object may be far larger than
    /// its data.
    async fn scan<D: Disk<File = F>>(&self, disk: &D, mut blocks: Range<u64>) -> Result<Scan, DriveError> {
        let mut scan = Scan::default();
        while let Some(file) = self.file.as_ref().filter(|_| !blocks.is_empty()) {
            if blocks.end - blocks.start > SCAN_BLOCKS_MAX {
                let data =
                    disk.seek(file, offsets_of(&blocks).start, Sought::Data).await.map_err(as_damage)?;
                blocks.start = data.map_or(blocks.end, |at| (INLINE_BLOCKS + at / SUM_BYTES).min(blocks.end));
            }
            let end = blocks.end.min(blocks.start + SCAN_BLOCKS_MAX);
            let sums = self.get(disk, blocks.start..end, Source::Cache).await?;
            scan.fingerprint ^= fingerprint(blocks.start, &sums);
            scan.has_damage |= sums.contains(&Sum::DAMAGED);
            blocks.start = end;
        }
        Ok(scan)
    }
}

#[derive(Default)]
struct Scan {
    fingerprint: u64,
    has_damage: bool,
}
