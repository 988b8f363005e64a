//! The bytes of the test files, which cost nothing to make and a `memcmp` to check.
//!
//! Every file is the same ring of random bytes, repeated, and starts at a place of its own in it.
//! The ring's length is prime, so a block that lands in another file, or is moved by fewer than a
//! million blocks, differs from what belongs there.

use anyhow::bail;
use bytes::Bytes;

use super::LARGE_BLOCK_BYTES;

const RING_BYTES: u64 = 1_048_583;
/// The distance between the starts of consecutive files. Any large number below the ring's length does.
const FILE_STRIDE: u64 = 648_059;

const SPOT_DISTANCE: usize = 64 << 10;
const SPOT_BYTES: usize = 64;

pub struct Pattern {
    /// The ring, and its start again, so that no block wraps around.
    bytes: Bytes,
}

impl Pattern {
    /// Makes a directory's pattern. Each has its own ring, so that blocks left by an earlier run cannot pass.
    pub fn new(directory: &str) -> Self {
        let mut bytes = vec![0; RING_BYTES as usize];
        blake3::Hasher::new().update(directory.as_bytes()).finalize_xof().fill(&mut bytes);
        bytes.extend_from_within(..LARGE_BLOCK_BYTES as usize);
        Self { bytes: bytes.into() }
    }

    /// Checks only a few bytes of every 64 KiB, which finds a block that is missing or misplaced.
    pub fn spot_check(&self, file: u64, offset: u64, data: &[u8]) -> anyhow::Result<()> {
        let mut spots = (offset..).step_by(SPOT_DISTANCE).zip(data.chunks(SPOT_DISTANCE));
        spots.try_for_each(|(offset, rest)| self.check(file, offset, &rest[..rest.len().min(SPOT_BYTES)]))
    }

    /// The bytes of a file at `offset`. `count` is at most a large block.
    pub fn block(&self, file: u64, offset: u64, count: usize) -> Bytes {
        let start = ((file % RING_BYTES * FILE_STRIDE + offset % RING_BYTES) % RING_BYTES) as usize;
        self.bytes.slice(start..start + count)
    }

    pub fn check(&self, file: u64, offset: u64, data: &[u8]) -> anyhow::Result<()> {
        let expected = self.block(file, offset, data.len());
        if expected != data {
            let good = expected.iter().zip(data).take_while(|(expected, read)| expected == read).count();
            bail!("the data differs from what was written, from byte {}", offset + good as u64);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    fn pattern() -> Pattern {
        Pattern::new("directory")
    }

    #[test]
    fn any_part_of_a_written_block_passes() {
        let pattern = pattern();
        let block = pattern.block(7, 5 << 20, LARGE_BLOCK_BYTES as usize);
        for (index, page) in (0..).zip(block.chunks(4096)) {
            pattern.check(7, (5 << 20) + index * 4096, page).unwrap();
        }
    }

    #[test]
    fn misplaced_and_zeroed_blocks_fail() {
        let pattern = pattern();
        let block = pattern.block(7, 0, 4096);
        for (file, offset) in [(8, 0), (7, 4096), (7, 1 << 20), (7, 64 << 20), (7, 1 << 32)] {
            assert!(pattern.check(file, offset, &block).is_err(), "file {file} at {offset}");
        }
        assert!(pattern.check(7, 0, &[0; 4096]).is_err());
        assert!(pattern.spot_check(7, 0, &block).is_ok() && pattern.spot_check(7, 4096, &block).is_err());
    }

    #[test]
    fn the_first_wrong_byte_is_named() {
        let pattern = pattern();
        let mut block = pattern.block(0, 1000, 100).to_vec();
        block[99] ^= 1;
        assert!(pattern.check(0, 1000, &block).unwrap_err().to_string().ends_with("from byte 1099"));
    }
}
