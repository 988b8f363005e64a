//! What all clients together show of the server's link: how fast large records arrive, and whether it is full.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::DELAYED_FOR;
use crate::net::tuning::RoundTrip;

/// A link counts as full once a round trip takes this much more than twice the shortest.
pub const QUEUEING_TIME_MIN: Duration = Duration::from_millis(1);
/// Long enough to span several round trips between two sites.
const PERIOD: Duration = Duration::from_millis(100);

#[derive(Debug)]
struct Period {
    began: Instant,
    bytes: u64,
    /// The bytes a second of the period before.
    earlier_rate: f64,
}

#[derive(Debug)]
pub struct Intake(Mutex<Period>);

impl Default for Intake {
    fn default() -> Self {
        Self(Mutex::new(Period { began: Instant::now(), bytes: 0, earlier_rate: 0.0 }))
    }
}

impl Intake {
    pub fn note(&self, bytes: usize) {
        let (period, now) = (&mut *self.0.lock(), Instant::now());
        period.bytes += bytes as u64;
        let elapsed = now.saturating_duration_since(period.began);
        if elapsed >= PERIOD {
            *period =
                Period { began: now, bytes: 0, earlier_rate: period.bytes as f64 / elapsed.as_secs_f64() };
        }
    }

    /// Gives how many bytes have lately arrived in so much time.
    pub fn bytes_in(&self, time: Duration) -> usize {
        let period = self.0.lock();
        (period.earlier_rate.max(period.bytes as f64 / PERIOD.as_secs_f64()) * time.as_secs_f64()) as usize
    }
}

/// The latest sign of a queue. Any client's will do: one that connects to a full link has never seen it otherwise.
#[derive(Debug, Default)]
pub struct Fullness(Mutex<Option<(Instant, Duration)>>);

impl Fullness {
    /// Notes a connection's round trips. While the link counts as full, gives the round trip from which it does.
    pub fn note(&self, RoundTrip { smoothed, shortest }: RoundTrip) -> Option<Duration> {
        let (sign, now) = (&mut *self.0.lock(), Instant::now());
        sign.take_if(|&mut (at, _)| now > at + DELAYED_FOR);
        let full = 2 * shortest + QUEUEING_TIME_MIN;
        if smoothed >= full && sign.is_none_or(|(_, known)| full <= known) {
            *sign = Some((now, full));
        }
        sign.map(|(_, full)| full)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_latecomer_learns_of_the_queue_from_others_and_distance_is_none() {
        let fullness = Fullness::default();
        let note = |smoothed, shortest| {
            let [smoothed, shortest] = [smoothed, shortest].map(Duration::from_millis);
            fullness.note(RoundTrip { smoothed, shortest }).map(|full| full.as_millis())
        };
        assert_eq!(
            [note(30, 20), note(30, 1), note(30, 20), note(90, 20)],
            [None, Some(3), Some(3), Some(3)]
        );
        tokio::time::advance(2 * DELAYED_FOR).await;
        assert_eq!(note(30, 20), None);
    }

    #[tokio::test(start_paused = true)]
    async fn the_rate_follows_within_two_periods() {
        let intake = Intake::default();
        for bytes_per_millisecond in [1000, 50_000, 200] {
            for _ in 0..2 * PERIOD.as_millis() {
                tokio::time::advance(Duration::from_millis(1)).await;
                intake.note(bytes_per_millisecond);
            }
            assert_eq!(intake.bytes_in(Duration::from_secs(1)), 1000 * bytes_per_millisecond);
        }
    }
}
