//! An object's checksums: a *head* with those of its first blocks, and a file of its own for the *rest*.
//!
//! This module keeps them. When they may be trusted is the business of `integrity`.

mod block;
mod head;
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
use self::head::HEAD_BLOCKS;
pub use self::head::Head;
pub use self::packs::{Change, Packs, pack_of};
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

/// Where the sums of `blocks` lie in the checksum file.
fn place_of(blocks: &Range<u64>) -> Range<u64> {
    let [start, end] = [blocks.start, blocks.end].map(|block| block.saturating_sub(HEAD_BLOCKS) * SUM_BYTES);
    start..end
}

fn digest(length: u64, fingerprint: u64) -> Digest {
    Digest(xxh3_64([length, fingerprint].map(u64::to_be_bytes).as_flattened()))
}

/// The length up to which an object needs no file for its checksums.
#[cfg(any(test, feature = "sim"))]
pub const HEAD_COVERS_BYTES: u64 = HEAD_BLOCKS * BLOCK_BYTES;

#[cfg(test)]
pub fn digest_of(data: &[u8]) -> Digest {
    digest(data.len() as u64, fingerprint(0, &Vec::from_iter(Sum::of_each(data))))
}

/// An object's checksums. A clone keeps its inline checksums, and shares the checksum file.
#[derive(Clone)]
pub struct Sums<F> {
    object: ObjectId,
    head: Arc<Head>,
    rest: Option<F>,
    /// The length in the newest inline checksums that a crash could leave in force.
    published_length: u64,
}

impl<F> Sums<F> {
    /// Opens an object's checksums. It drops what a crash has left in the checksum file beyond `head`, and all beyond
    /// `length_max`. If that shortens them, the caller must [`Self::recount`].
    pub async fn open<D: Disk<File = F>>(
        disk: &D,
        object: ObjectId,
        mut head: Head,
        length_max: u64,
    ) -> Result<Self, DriveError> {
        let published_length = head.length;
        head.resize(published_length.min(length_max));
        let (count, last) = (head.block_count(), head.last);
        let ends_in_block = head.length == published_length && !head.length.is_multiple_of(BLOCK_BYTES);
        let mut sums = Self { object, head: Arc::new(head), rest: None, published_length };
        if count > HEAD_BLOCKS {
            let file = disk.open(&sums_name(object), IfMissing::Fail).await.map_err(as_damage)?;
            let (place, found_bytes) = (place_of(&(count - 1..count)), disk.status(&file)?.length);
            if found_bytes < place.end {
                return Err(DriveError::Damaged);
            }
            if found_bytes > place.end {
                disk.truncate(&file, place.end).await?;
            }
            let last = Sum::encode_all(&[last]);
            if ends_in_block && whole(disk.read(&file, place.start, last.len()).await, &place)? != last {
                disk.write(&file, place.start, vec![last.into()], Durability::Cached).await?;
            }
            sums.rest = Some(file);
        }
        Ok(sums)
    }

    pub fn length(&self) -> u64 {
        self.head.length
    }

    pub fn published_length(&self) -> u64 {
        self.published_length
    }

    pub fn rest(&self) -> Option<&F> {
        self.rest.as_ref()
    }

    /// Encodes the inline checksums, for the caller to put in force.
    pub fn publish(&mut self) -> Bytes {
        self.published_length = self.head.length;
        self.head.encode(self.object)
    }

    /// Those of `blocks` that exist and have their sums in the checksum file.
    fn in_rest(&self, blocks: &Range<u64>) -> Range<u64> {
        let start = blocks.start.max(HEAD_BLOCKS);
        start..blocks.end.min(self.head.block_count()).max(start)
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
        sums.extend(self.head.first.iter().skip(blocks.start as usize).take(count));
        let place = place_of(&self.in_rest(&blocks));
        if let Some(file) = self.rest.as_ref().filter(|_| !place.is_empty()) {
            let bytes = (place.end - place.start) as usize;
            let read = match source {
                Source::Cache => disk.read(file, place.start, bytes).await,
                Source::Medium => disk.read_medium(&sums_name(self.object), place.start, bytes).await,
            };
            sums.extend(Sum::decode_all(&whole(read, &place)?));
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
        let (first, rest) = sums.split_at((HEAD_BLOCKS.clamp(start, end) - start) as usize);
        let rest_blocks = end - rest.len() as u64..end;
        let old = self.get(disk, rest_blocks.clone(), Source::Cache).await?;
        // Rewriting a hole could need space, which a cut on a full disk does not have.
        if !rest.is_empty() && (old != rest || end > self.head.block_count()) {
            let (offset, bytes) = (place_of(&rest_blocks).start, Sum::encode_all(rest));
            disk.write(self.make_rest(disk).await?, offset, vec![bytes.into()], Durability::Cached).await?;
        }
        let head = Arc::make_mut(&mut self.head);
        head.resize(head.length.max(length));
        for (to, from) in head.first.iter_mut().skip(start as usize).zip(first) {
            *to = *from;
        }
        head.rest_fingerprint ^= fingerprint(rest_blocks.start, &old) ^ fingerprint(rest_blocks.start, rest);
        if let Some(&last) = rest.last().filter(|_| end == head.block_count()) {
            head.last = last;
        }
        Ok(())
    }

    async fn make_rest<D: Disk<File = F>>(&mut self, disk: &D) -> io::Result<&F> {
        let file = match self.rest.take() {
            Some(file) => file,
            None => {
                let file = disk.open(&sums_name(self.object), IfMissing::Create).await?;
                if disk.status(&file)?.length > 0 {
                    disk.truncate(&file, 0).await?;
                }
                file
            }
        };
        Ok(self.rest.insert(file))
    }

    /// Adds a hole up to `length`, if the object is shorter.
    pub async fn grow<D: Disk<File = F>>(&mut self, disk: &D, length: u64) -> Result<(), DriveError> {
        let count = length.div_ceil(BLOCK_BYTES);
        let last = (count > self.head.block_count()).then_some(Sum::HOLE);
        self.put(disk, count.saturating_sub(1), last.as_slice(), length).await
    }

    /// Makes `blocks` holes.
    pub async fn clear<D: Disk<File = F>>(&mut self, disk: &D, blocks: Range<u64>) -> Result<(), DriveError> {
        let in_rest = self.in_rest(&blocks);
        let cleared = self.scan(disk, in_rest.clone()).await?.fingerprint;
        if let Some(file) = self.rest.as_ref().filter(|_| cleared != 0) {
            disk.punch(file, place_of(&in_rest)).await?;
        }
        let head = Arc::make_mut(&mut self.head);
        let first = head.first.iter_mut().take(blocks.end as usize).skip(blocks.start as usize);
        for sum in first {
            *sum = Sum::HOLE;
        }
        head.rest_fingerprint ^= cleared;
        if blocks.contains(&head.block_count().saturating_sub(1)) {
            head.last = Sum::HOLE;
        }
        Ok(())
    }

    /// Drops the sums beyond `length`. The caller has set the sum of the block in which the object now ends.
    pub async fn shrink<D: Disk<File = F>>(&mut self, disk: &D, length: u64) -> Result<(), DriveError> {
        let count = length.div_ceil(BLOCK_BYTES);
        let (mut rest_fingerprint, mut last) = (0, Sum::HOLE);
        if let Some(file) = self.rest.as_ref().filter(|_| count > HEAD_BLOCKS) {
            let dropped = self.scan(disk, self.in_rest(&(count..u64::MAX))).await?;
            rest_fingerprint = self.head.rest_fingerprint ^ dropped.fingerprint;
            last = self.get(disk, count - 1..count, Source::Cache).await?[0];
            disk.truncate(file, place_of(&(0..count)).end).await?;
        } else if self.rest.take().is_some() {
            disk.remove(&sums_name(self.object)).await?;
        }
        let head = Arc::make_mut(&mut self.head);
        head.resize(length);
        head.rest_fingerprint = rest_fingerprint;
        head.last = last;
        Ok(())
    }

    /// Makes the inline checksums agree with the checksum file, after a crash has changed them apart.
    pub async fn recount<D: Disk<File = F>>(&mut self, disk: &D) -> Result<(), DriveError> {
        let rest = self.in_rest(&(0..u64::MAX));
        let last = self.get(disk, rest.end - 1..rest.end, Source::Cache).await?[0];
        let rest_fingerprint = self.scan(disk, rest).await?.fingerprint;
        let head = Arc::make_mut(&mut self.head);
        head.rest_fingerprint = rest_fingerprint;
        head.last = last;
        Ok(())
    }

    /// The object's digest. It checks the checksum file against its inline fingerprint, since a wrong digest could make
    /// a sound replica look like the odd one.
    pub async fn digest<D: Disk<File = F>>(&self, disk: &D) -> Result<Digest, DriveError> {
        let (head, rest) = (&self.head, self.scan(disk, self.in_rest(&(0..u64::MAX))).await?);
        let is_linked =
            self.rest.as_ref().map_or(Ok(true), |file| disk.status(file).map(|it| it.is_linked))?;
        let has_damage = rest.has_damage || head.first.contains(&Sum::DAMAGED);
        if has_damage || !is_linked || rest.fingerprint != head.rest_fingerprint {
            return Err(DriveError::Damaged);
        }
        Ok(digest(head.length, fingerprint(0, &head.first) ^ rest.fingerprint))
    }

    /// Fingerprints the sums of `blocks` in the checksum file. It skips long holes, as an object may be far larger than
    /// its data.
    async fn scan<D: Disk<File = F>>(&self, disk: &D, mut blocks: Range<u64>) -> Result<Scan, DriveError> {
        let mut scan = Scan::default();
        while let Some(file) = self.rest.as_ref().filter(|_| !blocks.is_empty()) {
            if blocks.end - blocks.start > SCAN_BLOCKS_MAX {
                let data = disk.seek(file, place_of(&blocks).start, Sought::Data).await.map_err(as_damage)?;
                blocks.start = data.map_or(blocks.end, |at| (HEAD_BLOCKS + at / SUM_BYTES).min(blocks.end));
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
