//! What a file should hold. Only a window in each of its first segments is ever written, which keeps runs cheap.

use std::ops::Range;

use fanfs_ds::simulated::INLINE_COVERED_BYTES;
use fanfs_mds::harness::SEGMENT_BYTES;
use fanfs_rt::rng;

const SEGMENTS: u64 = 3;
/// The size of a window: several blocks of checksums.
const WINDOW_BYTES: u64 = 16 << 10;
/// Where each window begins in its segment. The last lies across the point at which checksums move to a file.
const WINDOW_OFFSETS: [u64; SEGMENTS as usize] = [0, 0, INLINE_COVERED_BYTES - 4096];

#[derive(Clone)]
pub struct Contents {
    pub size: u64,
    /// The windows' bytes, which are zeros from the size on.
    windows: Vec<u8>,
}

pub fn window_start(segment: u64) -> u64 {
    segment * SEGMENT_BYTES + WINDOW_OFFSETS[segment as usize]
}

pub fn windows() -> impl Iterator<Item = Range<u64>> {
    (0..SEGMENTS).map(|segment| window_start(segment)..window_start(segment) + WINDOW_BYTES)
}

/// A range that is not empty, and lies within one window.
pub fn any_range() -> Range<u64> {
    let (start, unit) = (window_start(rng::pick(&[0, 0, 1, 2, 2])), rng::pick(&[1, 4096]));
    let first = rng::within(0..WINDOW_BYTES / unit);
    start + first * unit..start + rng::within(first + 1..=WINDOW_BYTES / unit) * unit
}

/// Where the first byte from `offset` on lies among the windows.
fn index(offset: u64) -> usize {
    windows().map(|window| offset.clamp(window.start, window.end) - window.start).sum::<u64>() as usize
}

impl Contents {
    pub fn empty() -> Self {
        Self { size: 0, windows: vec![0; (SEGMENTS * WINDOW_BYTES) as usize] }
    }

    pub fn read(&self, range: &Range<u64>) -> &[u8] {
        &self.windows[index(range.start)..index(range.end.min(self.size).max(range.start))]
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) {
        self.windows[index(offset)..][..data.len()].copy_from_slice(data);
        self.size = self.size.max(offset + data.len() as u64);
    }

    pub fn punch(&mut self, range: Range<u64>) {
        self.windows[index(range.start)..index(range.end)].fill(0);
    }

    pub fn truncate(&mut self, size: u64) {
        self.punch(size..SEGMENTS * SEGMENT_BYTES);
        self.size = size;
    }

    pub fn clone_whole(&mut self, source: &Self) {
        self.windows[..index(source.size)].copy_from_slice(&source.windows[..index(source.size)]);
        self.size = self.size.max(source.size);
    }
}

/// Runs of equal bytes and their lengths, for a message.
pub fn runs(data: &[u8]) -> Vec<(u8, usize)> {
    data.chunk_by(PartialEq::eq).map(|run| (run[0], run.len())).collect()
}
