//! The unit that a checksum covers.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

pub const BLOCK_BYTES: u64 = 4096;
pub const SUM_BYTES: u64 = 4;
pub static ZEROS: [u8; BLOCK_BYTES as usize] = [0; BLOCK_BYTES as usize];
const CRC_OF_ZEROS: u32 = 0x98f9_4189;

/// The CRC32C of a block, padded with zeros, less that of a block of zeros. So lengthening an object
/// changes no sum, and the sums of a hole are a hole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sum(pub u32);

impl Sum {
    pub const HOLE: Self = Self(0);
    /// A sum that matches no bytes, for a block that had to be changed although it was damaged.
    pub const DAMAGED: Self = Self(u32::MAX);

    pub fn of(block: &[u8]) -> Self {
        if block.len() < ZEROS.len() {
            let mut padded = ZEROS;
            padded[..block.len()].copy_from_slice(block);
            return Self::of(&padded);
        }
        Self((crc_fast::crc32_iscsi(block) ^ CRC_OF_ZEROS).min(Self::DAMAGED.0 - 1))
    }

    pub fn of_each(data: &[u8]) -> impl Iterator<Item = Self> {
        data.chunks(BLOCK_BYTES as usize).map(Self::of)
    }

    pub fn decode_all(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks().0.iter().map(|&sum| Self(u32::from_be_bytes(sum)))
    }

    pub fn encode_all(sums: &[Self]) -> Vec<u8> {
        sums.iter().flat_map(|sum| sum.0.to_be_bytes()).collect()
    }
}

/// Hashes sums together with their block numbers. Holes add nothing, and parts are added and removed by XOR.
pub fn fingerprint(first_block: u64, sums: &[Sum]) -> u64 {
    let stored = (first_block..).zip(sums).filter(|(_, sum)| **sum != Sum::HOLE);
    let pair = |block: u64, sum: Sum| (u128::from(block) << u32::BITS | u128::from(sum.0)).to_be_bytes();
    stored.fold(0, |all, (block, &sum)| all ^ xxh3_64(&pair(block, sum)))
}

/// The blocks that `bytes` touch.
pub fn blocks_of(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / BLOCK_BYTES..bytes.end.div_ceil(BLOCK_BYTES)
}

/// The bytes of `blocks` in an object of this length.
pub fn bytes_of(blocks: &Range<u64>, length: u64) -> Range<u64> {
    let [start, end] = [blocks.start, blocks.end].map(|block| block.saturating_mul(BLOCK_BYTES).min(length));
    start..end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_is_a_crc32c_that_is_zero_for_zeros() {
        // From RFC 3720, appendix B.4.
        assert_eq!(crc_fast::crc32_iscsi(&[0; 32]), 0x8a91_36aa);
        assert_eq!([Sum::of(&ZEROS), Sum::of(&[])], [Sum::HOLE; 2]);
        assert_eq!(Sum::of(b"padded"), Sum::of(b"padded\0\0"));
    }
}
