//! The form in which an object is kept in a bucket: frames, each with a checksum of its own.
//!
//! So any range is read and verified with one request. `docs/internals/data-server.md` describes the format.

use std::ops::Range;

use bytes::{BufMut, Bytes};
use crc_fast::{CrcAlgorithm, Digest};
use fanfs_control::RemoteFault;
use object_store::path::Path;

use super::Prefix;

const MAGIC: &[u8; 6] = b"fanfs\0";
const VERSION: u8 = 1;
const HEADER_BYTES: u64 = 16;
/// The object's bytes in every frame but the last.
pub const FRAME_BYTES: u64 = 64 << 10;

/// The key in a bucket that holds one object.
pub struct Archive {
    pub prefix: Prefix,
    pub key: Path,
    /// The key without the prefix, so that the keys can be copied to another.
    name: String,
    length: u64,
}

/// How much of its key an object's first `length` bytes take.
fn stored(length: u64) -> u64 {
    length.saturating_add(length.div_ceil(FRAME_BYTES).max(1) * HEADER_BYTES)
}

impl Archive {
    pub fn new(prefix: Prefix, name: &str, length: u64) -> Result<Self, RemoteFault> {
        Ok(Self { key: prefix.key(name.as_bytes())?, prefix, name: name.into(), length })
    }

    /// Makes a frame's header. Its checksum also fails for a sound frame at the wrong offset, or of another object.
    fn header(&self, offset: u64, data: &[u8]) -> Vec<u8> {
        let mut sum = Digest::new(CrcAlgorithm::Crc64Nvme);
        for part in [self.name.as_bytes(), &self.length.to_be_bytes(), &offset.to_be_bytes(), data] {
            sum.update(part);
        }
        [&MAGIC[..], &[VERSION, !VERSION], &sum.finalize().to_be_bytes()].concat()
    }

    /// The frames for `data`, which begins a frame and ends one. An empty object has one, too.
    pub fn encode(&self, offset: u64, data: &[u8]) -> Bytes {
        let mut frames = Vec::with_capacity(stored(data.len() as u64) as usize);
        for start in (0..data.len().max(1)).step_by(FRAME_BYTES as usize) {
            let data = &data[start..data.len().min(start + FRAME_BYTES as usize)];
            frames.put_slice(&self.header(offset + start as u64, data));
            frames.put_slice(data);
        }
        frames.into()
    }

    /// Reads and checks `range`, which begins a frame and ends one.
    pub async fn read(&self, range: Range<u64>) -> Result<Bytes, RemoteFault> {
        match self.read_once(range.clone()).await {
            // A newer format looks like damage, and so does a bit that was changed on the way.
            Err(RemoteFault::Bad { .. }) => {
                self.check().await?;
                self.read_once(range).await
            }
            read => read,
        }
    }

    async fn read_once(&self, range: Range<u64>) -> Result<Bytes, RemoteFault> {
        let start = range.start + range.start / FRAME_BYTES * HEADER_BYTES;
        let (frames, object) = self.prefix.get(&self.key, start..stored(range.end), None).await?;
        self.check_size(object.size)?;
        let mut data = Vec::with_capacity((range.end - range.start) as usize);
        for frame in frames.chunks((HEADER_BYTES + FRAME_BYTES) as usize) {
            let offset = range.start + data.len() as u64;
            match frame.split_at_checked(HEADER_BYTES as usize) {
                Some((header, bytes)) if header == self.header(offset, bytes) => data.put_slice(bytes),
                _ => return Err(RemoteFault::bad(format!("its checksum at byte {offset} is wrong"))),
            }
        }
        Ok(data.into())
    }

    /// Whether the key exists, in this format and with the right size.
    pub async fn check(&self) -> Result<(), RemoteFault> {
        // Not HEAD, whose answer cannot tell a missing key from a missing bucket.
        let (header, object) = self.prefix.get(&self.key, 0..HEADER_BYTES, None).await?;
        match header.strip_prefix(MAGIC) {
            Some([VERSION, ..]) => self.check_size(object.size),
            // An upgrade helps, so the copy must not be given up.
            Some(&[version, inverse, ..]) if version > VERSION && inverse == !version => {
                Err(RemoteFault::away(format!(
                    "it has format {version}, and this fanfs reads only format {VERSION}: upgrade it"
                )))
            }
            _ => Err(RemoteFault::bad("it is not an object of fanfs")),
        }
    }

    fn check_size(&self, size: u64) -> Result<(), RemoteFault> {
        let expected = stored(self.length);
        if size == expected {
            Ok(())
        } else {
            Err(RemoteFault::bad(format!("it has {size} bytes, not {expected}")))
        }
    }
}

#[cfg(test)]
mod tests {
    use object_store::ObjectStoreExt;
    use proptest::prelude::*;

    use super::*;
    use crate::memory::MemoryBucket;

    fn archive(bucket: &MemoryBucket, name: &str, length: u64) -> Archive {
        Archive::new(Prefix { store: std::sync::Arc::new(bucket.clone()), root: "root".into() }, name, length)
            .unwrap()
    }

    async fn store(bucket: &MemoryBucket, data: &[u8]) -> Archive {
        let archive = archive(bucket, "name", data.len() as u64);
        bucket.contents.put(&archive.key, archive.encode(0, data).into()).await.unwrap();
        archive
    }

    #[test]
    fn the_format_stays_as_it_is_documented() {
        let summed = b"k\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\0hi";
        let sum = crc_fast::checksum(CrcAlgorithm::Crc64Nvme, summed).to_be_bytes();
        let frames = archive(&MemoryBucket::default(), "k", 2).encode(0, b"hi");
        assert_eq!(frames, [&b"fanfs\0\x01\xfe"[..], &sum, b"hi"].concat());
    }

    #[tokio::test]
    async fn a_newer_format_is_named_and_is_not_damage() {
        let bucket = MemoryBucket::default();
        let archive = store(&bucket, &[7; 100_000]).await;
        bucket.edit(&archive.key, |stored| *stored = [&b"fanfs\0\x02\xfd"[..], &[0; 99_999]].concat()).await;
        let fault = archive.read(FRAME_BYTES..100_000).await.unwrap_err();
        assert!(matches!(&fault, RemoteFault::Away { reason } if reason.contains("format 2")), "{fault}");
    }

    #[tokio::test]
    async fn sound_frames_in_the_wrong_place_are_refused() {
        let (bucket, length) = (MemoryBucket::default(), 2 * FRAME_BYTES);
        let first = store(&bucket, &vec![0; length as usize]).await;
        let other = archive(&bucket, "other", length);
        bucket.contents.copy(&first.key, &other.key).await.unwrap();
        bucket.edit(&first.key, |frames| frames.rotate_left(stored(FRAME_BYTES) as usize)).await;
        for archive in [first, other] {
            assert!(matches!(archive.read(0..length).await, Err(RemoteFault::Bad { .. })));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn every_frame_reads_back_unless_a_bit_of_it_is_changed(
            length in prop_oneof![0..3 * FRAME_BYTES, (0..4u64).prop_map(|frames| frames * FRAME_BYTES)],
            at in prop_oneof![0..16u64, any::<u64>()],
            bit in 0..8u8,
        ) {
            tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
                let data: Vec<u8> = (0..length).map(|at| (at % 251) as u8).collect();
                let (bucket, at) = (MemoryBucket::default(), at % stored(length));
                let archive = store(&bucket, &data).await;
                assert_eq!(archive.read(0..length).await.unwrap(), data);
                bucket.edit(&archive.key, |stored| stored[at as usize] ^= 1 << bit).await;
                for frame in 0..length.div_ceil(FRAME_BYTES).max(1) {
                    let range = frame * FRAME_BYTES..length.min((frame + 1) * FRAME_BYTES);
                    let read = archive.read(range.clone()).await;
                    if frame == at / stored(FRAME_BYTES) {
                        assert!(matches!(read, Err(RemoteFault::Bad { .. })));
                    } else {
                        assert_eq!(read.unwrap(), data[range.start as usize..range.end as usize]);
                    }
                }
            });
        }
    }
}
