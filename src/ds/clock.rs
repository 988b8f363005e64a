//! The metadata server's clock, as a data server keeps it.
//!
//! Writes and reads are stamped with it, so that all of a file's times compare, whatever this machine's wall clock
//! says or does. It runs on the monotonic clock, and the answer to each heartbeat corrects it.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Instant;

use fanfs_layout::Timestamp;
use fanfs_rt::clock;

const NANOSECONDS_PER_SECOND: i64 = 1_000_000_000;

/// Nanoseconds since 1970, which fit an atomic.
pub type Nanoseconds = i64;

fn nanoseconds(time: Timestamp) -> Nanoseconds {
    time.seconds.saturating_mul(NANOSECONDS_PER_SECOND).saturating_add(time.nanoseconds.into())
}

pub fn timestamp(time: Nanoseconds) -> Timestamp {
    Timestamp {
        seconds: time.div_euclid(NANOSECONDS_PER_SECOND),
        nanoseconds: time.rem_euclid(NANOSECONDS_PER_SECOND) as u32,
    }
}

pub struct ClusterClock {
    /// The instant from which the clock counts. It is not the timers' instant: when a test pauses those, the metadata
    /// server's wall clock runs on.
    origin: Instant,
    time_at_origin: AtomicI64,
}

/// Begins with this machine's wall clock. No client is served before the first correction.
impl Default for ClusterClock {
    fn default() -> Self {
        Self { time_at_origin: nanoseconds(clock::now()).into(), origin: Instant::now() }
    }
}

impl ClusterClock {
    fn since_origin(&self, instant: Instant) -> Nanoseconds {
        instant.saturating_duration_since(self.origin).as_nanos() as Nanoseconds
    }

    fn at(&self, instant: Instant) -> Nanoseconds {
        self.time_at_origin.load(Relaxed).saturating_add(self.since_origin(instant))
    }

    pub fn now_nanoseconds(&self) -> Nanoseconds {
        self.at(Instant::now())
    }

    pub fn now(&self) -> Timestamp {
        timestamp(self.now_nanoseconds())
    }

    /// How far this machine's wall clock is ahead of the cluster's.
    pub fn own_offset_seconds(&self) -> i64 {
        nanoseconds(clock::now()).saturating_sub(self.now_nanoseconds()) / NANOSECONDS_PER_SECOND
    }

    /// Corrects the clock. The metadata server's clock showed `told` at some moment between `asked` and `answered`.
    /// This one changes only if that proves it wrong, so a slow answer does not undo what a quick one has taught.
    pub fn correct(&self, told: Timestamp, asked: Instant, answered: Instant) {
        let told = nanoseconds(told);
        if !(self.at(asked)..=self.at(answered)).contains(&told) {
            self.time_at_origin.store(told.saturating_sub(self.since_origin(answered)), Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn it_follows_steps_either_way_and_ignores_a_slow_answer() {
        const MILLISECOND: i64 = 1_000_000;
        let clock = ClusterClock::default();
        let after = |milliseconds| clock.origin + Duration::from_millis(milliseconds);
        let lag_after = |start: i64, [asked, read, answered]: [u64; 3]| {
            clock.correct(timestamp(start + read as i64 * MILLISECOND), after(asked), after(answered));
            (start - clock.at(clock.origin)) / MILLISECOND
        };
        let start = clock.at(clock.origin) + 30 * 86_400 * NANOSECONDS_PER_SECOND;
        assert_eq!(lag_after(start, [0, 1, 901]), 900);
        assert_eq!(lag_after(start, [1000, 1001, 1002]), 1);
        assert_eq!(lag_after(start, [2000, 2001, 4000]), 1);
        assert_eq!(lag_after(start - 5000 * MILLISECOND, [5000, 5001, 5003]), 2);
    }
}
