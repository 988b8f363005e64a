//! A file is a fixed grid of disjoint segments, and a layout covers exactly one.
//!
//! The Linux client keeps a file's segments in a plain list, so they grow along the file: 64 of one
//! stripe, then runs of 128 that double in length. They must never overlap, or kernels before 6.17
//! merge segments that lie on different servers.

use std::ops::Range;

use fanfs_xdr::{Decoder, Encoder, Xdr, XdrError, xdr_struct};

/// The size of the largest file. Such a file has at most 3,500 segments, so that deleting all their copies fits one
/// commit.
pub const FILE_SIZE_MAX: u64 = 1 << 50;

/// Segments begin at multiples of this. The client does not split a folio at a segment's start, and the largest folio
/// is 2 MiB.
const ALIGNMENT_BYTES: u64 = 2 << 20;
const STRIPE_BYTES_MAX: u64 = 64 << 30;
/// The length at which segments stop doubling, well below the largest file that ext4 holds.
const SEGMENT_BYTES_MAX: u64 = 1 << 40;
const FIRST_RUN_SEGMENTS: u64 = 64;
const LATER_RUN_SEGMENTS: u64 = 128;

xdr_struct! {
    #[derive(Copy, Hash, PartialOrd, Ord)]
    pub struct SegmentIndex(pub u32);
}

impl SegmentIndex {
    pub const FIRST: Self = Self(0);
}

/// The length of a file's first segments, which fixes its whole grid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stripe {
    units: u16,
}

/// Consecutive segments of one length. The last run has no end.
struct Run {
    first_index: u64,
    start: u64,
    segment_bytes: u64,
}

impl Stripe {
    pub const DEFAULT: Self = Self { units: 32 };

    /// The stripe of this length, or `None` unless that is a multiple of 2 MiB, from 2 MiB to 64 GiB.
    pub fn from_bytes(bytes: u64) -> Option<Self> {
        (bytes.is_multiple_of(ALIGNMENT_BYTES) && (1..=STRIPE_BYTES_MAX).contains(&bytes))
            .then_some(Self { units: (bytes / ALIGNMENT_BYTES) as u16 })
    }

    pub fn bytes(self) -> u64 {
        u64::from(self.units) * ALIGNMENT_BYTES
    }

    pub(super) fn units(self) -> u16 {
        self.units
    }

    pub(super) fn from_units(units: u16) -> Option<Self> {
        Self::from_bytes(u64::from(units) * ALIGNMENT_BYTES)
    }

    fn last_run_where(self, reached: impl Fn(&Run) -> bool) -> Run {
        let mut run = Run { first_index: 0, start: 0, segment_bytes: self.bytes() };
        while run.segment_bytes * 2 <= SEGMENT_BYTES_MAX {
            let count = if run.first_index == 0 { FIRST_RUN_SEGMENTS } else { LATER_RUN_SEGMENTS };
            let next = Run {
                first_index: run.first_index + count,
                start: run.start + count * run.segment_bytes,
                segment_bytes: run.segment_bytes * 2,
            };
            if !reached(&next) {
                break;
            }
            run = next;
        }
        run
    }

    /// The segment that holds `offset`. Offsets beyond [`FILE_SIZE_MAX`] count as that one.
    pub fn segment_at(self, offset: u64) -> SegmentIndex {
        let offset = offset.min(FILE_SIZE_MAX);
        let run = self.last_run_where(|run| run.start <= offset);
        SegmentIndex((run.first_index + (offset - run.start) / run.segment_bytes) as u32)
    }

    /// The file offsets that a segment covers.
    pub fn range(self, segment: SegmentIndex) -> Range<u64> {
        let index = u64::from(segment.0);
        let run = self.last_run_where(|run| run.first_index <= index);
        let start = run.start.saturating_add((index - run.first_index).saturating_mul(run.segment_bytes));
        start..start.saturating_add(run.segment_bytes)
    }
}

impl Xdr for Stripe {
    fn encode(&self, out: &mut Encoder) {
        out.put(&u32::from(self.units));
    }

    fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
        let value: u32 = input.get()?;
        u16::try_from(value)
            .ok()
            .and_then(Self::from_units)
            .ok_or(XdrError::BadValue { name: "stripe", value })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_tebibyte_needs_about_a_thousand_segments() {
        assert_eq!(Stripe::DEFAULT.range(SegmentIndex(63)), 63 << 26..64 << 26);
        assert_eq!(Stripe::DEFAULT.range(SegmentIndex(64)), 64 << 26..66 << 26);
        assert_eq!(Stripe::DEFAULT.segment_at(1 << 40), SegmentIndex(833));
    }

    #[test]
    fn a_stripe_is_a_multiple_of_the_largest_folio() {
        for bytes in [0, 1 << 20, 3 << 20, STRIPE_BYTES_MAX + ALIGNMENT_BYTES] {
            assert_eq!(Stripe::from_bytes(bytes), None);
        }
    }

    proptest! {
        #[test]
        fn segments_tile_the_file(units in 1..=32768u16, bits in 0..=50u32, random: u64) {
            let stripe = Stripe::from_units(units).unwrap();
            let offset = random % (1 << bits);
            let segment = stripe.segment_at(offset);
            let range = stripe.range(segment);
            prop_assert!(range.contains(&offset));
            prop_assert!(range.start.is_multiple_of(ALIGNMENT_BYTES));
            prop_assert_eq!(stripe.range(SegmentIndex(segment.0 + 1)).start, range.end);
            prop_assert!(segment.0 <= u32::from(u16::MAX), "a handle has 16 bits for the index");
        }
    }
}
