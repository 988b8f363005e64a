//! What a file should hold. Only the start of each of its first segments is ever written, which keeps runs cheap.

use std::ops::Range;

use fanfs_mds::harness::SEGMENT_BYTES;
use fanfs_rt::rng;

const SEGMENTS: u64 = 3;
/// Several blocks of checksums.
const WINDOW_BYTES: u64 = 16 << 10;

#[derive(Clone)]
pub struct Contents {
    pub size: u64,
    /// Zeros from the size on.
    windows: Vec<u8>,
}

pub fn windows() -> impl Iterator<Item = Range<u64>> {
    (0..SEGMENTS).map(|index| index * SEGMENT_BYTES..index * SEGMENT_BYTES + WINDOW_BYTES)
}

/// Not empty, and within one window.
pub fn any_range() -> Range<u64> {
    let (start, unit) = (rng::pick(&[0, 0, 1, 2]) * SEGMENT_BYTES, rng::pick(&[1, 4096]));
    let first = rng::within(0..WINDOW_BYTES / unit);
    start + first * unit..start + rng::within(first + 1..=WINDOW_BYTES / unit) * unit
}

/// Where the first byte from `offset` on lies among the windows.
fn index(offset: u64) -> usize {
    (offset / SEGMENT_BYTES * WINDOW_BYTES + WINDOW_BYTES.min(offset % SEGMENT_BYTES)) as usize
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
