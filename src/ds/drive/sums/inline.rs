//! The inline checksums, which are the part of an object's checksums that changes at once: all of them, if the object
//! is small.

use bytes::{Buf, BufMut, Bytes};
use fanfs_layout::ObjectId;

use super::block::{BLOCK_BYTES, SUM_BYTES, Sum};
use crate::journal::{Extent, Place};

/// The most that encoded inline checksums take: a sector, which a power cut does not tear.
pub const INLINE_SUMS_BYTES_MAX: usize = 512;
/// The number of blocks whose checksums are inline. It is a part of the disk format.
pub const INLINE_BLOCKS: u64 = 120;
const FIXED_BYTES: usize = 24;
const CHECK_BYTES: usize = 4;
const PLACE_BYTES: usize = 8;
const _: () =
    assert!(FIXED_BYTES + (INLINE_BLOCKS * SUM_BYTES) as usize + PLACE_BYTES <= INLINE_SUMS_BYTES_MAX);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InlineSums {
    /// How many bytes the sums cover.
    pub length: u64,
    /// The fingerprint of the sums in the checksum file.
    pub file_fingerprint: u64,
    /// The sum of the last block, if that is not among the first. An append overwrites it in the checksum file.
    pub last: Sum,
    /// The sum of each block, up to [`INLINE_BLOCKS`].
    pub first: Vec<Sum>,
    /// Where the object lies, if it is bundled. It follows the sums, where a pack has zeros otherwise.
    pub place: Option<Place>,
}

impl InlineSums {
    pub fn bundled(Extent { start, length }: Extent, first: Vec<Sum>) -> Self {
        Self { length, first, place: Some(start), ..Self::default() }
    }

    pub fn extent(&self) -> Option<Extent> {
        let is_small = self.block_count() <= INLINE_BLOCKS;
        self.place.filter(|_| is_small).map(|start| Extent { start, length: self.length })
    }

    pub fn block_count(&self) -> u64 {
        self.length.div_ceil(BLOCK_BYTES)
    }

    pub fn resize(&mut self, length: u64) {
        self.length = length;
        self.first.resize(self.block_count().min(INLINE_BLOCKS) as usize, Sum::HOLE);
    }

    pub fn encode(&self, object: ObjectId) -> Bytes {
        let mut bytes = Vec::with_capacity(FIXED_BYTES + self.first.len() * SUM_BYTES as usize + PLACE_BYTES);
        bytes.put_u32(0);
        bytes.put_u64(self.length);
        bytes.put_u64(self.file_fingerprint);
        bytes.put_u32(self.last.0);
        for sum in self.first.iter() {
            bytes.put_u32(sum.0);
        }
        if let Some(place) = self.place {
            bytes.put_u64(place.0);
        }
        let check = check(object, &bytes);
        bytes[..CHECK_BYTES].copy_from_slice(&check.to_be_bytes());
        bytes.into()
    }

    /// Decodes inline checksums, or returns `None` if they are damaged or another object's.
    pub fn decode(object: ObjectId, bytes: &[u8]) -> Option<Self> {
        let mut fixed = bytes.get(..FIXED_BYTES)?;
        let (expected, length) = (fixed.get_u32(), fixed.get_u64());
        let count = length.div_ceil(BLOCK_BYTES).min(INLINE_BLOCKS);
        let (sums, mut rest) = bytes[FIXED_BYTES..].split_at_checked((count * SUM_BYTES) as usize)?;
        let place = rest.try_get_u64().ok().filter(|&place| place != 0).map(Place);
        let bytes = &bytes[..FIXED_BYTES + sums.len() + place.map_or(0, |_| PLACE_BYTES)];
        (check(object, bytes) == expected).then(|| Self {
            length,
            file_fingerprint: fixed.get_u64(),
            last: Sum(fixed.get_u32()),
            first: Sum::decode_all(sums).collect(),
            place,
        })
    }
}

fn check(object: ObjectId, encoded: &[u8]) -> u32 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&encoded[CHECK_BYTES..], object.0) as u32
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Generates short lengths, and those around the longest that inline checksums cover.
    fn lengths() -> impl Strategy<Value = u64> {
        prop_oneof![0..3 * BLOCK_BYTES, (INLINE_BLOCKS - 1) * BLOCK_BYTES..(INLINE_BLOCKS + 2) * BLOCK_BYTES]
    }

    proptest! {
        #[test]
        fn only_whole_inline_sums_of_the_same_object_decode(
            length in lengths(),
            place in proptest::option::of((1u64..).prop_map(Place)),
            at: usize,
            noise: Vec<u8>,
        ) {
            let (object, mut inline) = (ObjectId(7), InlineSums { place, ..InlineSums::default() });
            inline.resize(length);
            let mut bytes = inline.encode(object).to_vec();
            let mut sector = bytes.clone();
            sector.resize(INLINE_SUMS_BYTES_MAX, 0);
            prop_assert_eq!(InlineSums::decode(object, &sector), Some(inline.clone()));
            prop_assert_eq!(InlineSums::decode(object, &bytes), Some(inline));
            prop_assert_eq!(InlineSums::decode(ObjectId(8), &bytes), None);
            let at = at % bytes.len();
            bytes[at] ^= 1;
            prop_assert_eq!(InlineSums::decode(object, &bytes), None);
            prop_assert_eq!(InlineSums::decode(object, &noise), None);
        }
    }
}
