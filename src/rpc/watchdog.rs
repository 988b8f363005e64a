//! Notices that a transfer has stopped.
//!
//! It counts ticks instead of reading the clock, which keeps the clock off the hot path and does not blame
//! the peer for time in which this process did not run.

use super::limits::PROGRESS_BYTES_MIN;

#[derive(Debug, Default)]
pub struct Watchdog {
    bytes: usize,
    ticks: u32,
}

impl Watchdog {
    pub fn reset(&mut self) {
        *self = Self::default();
    }

    pub fn moved(&mut self, bytes: usize) {
        self.bytes += bytes;
        if self.bytes >= PROGRESS_BYTES_MIN {
            self.reset();
        }
    }

    pub fn ticks(&self) -> u32 {
        self.ticks
    }

    /// Returns for how many ticks in a row the transfer has waited without progress.
    pub fn tick(&mut self, is_waiting: bool) -> u32 {
        self.ticks = if is_waiting { self.ticks + 1 } else { 0 };
        self.ticks
    }
}
