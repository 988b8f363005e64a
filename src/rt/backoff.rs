//! Pauses between the tries of something that may fail for a while.

use std::time::Duration;

/// Pauses that double from a minimum to a maximum. They have no jitter, so that a simulation repeats.
#[derive(Clone, Debug)]
pub struct Backoff {
    min: Duration,
    max: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(min: Duration, max: Duration) -> Self {
        Self { min, max, next: min }
    }

    /// Returns the pause to take now, and lengthens the next.
    pub fn next_pause(&mut self) -> Duration {
        let pause = self.next;
        self.next = self.max.min(2 * pause);
        pause
    }

    /// Starts from the minimum again, as after a success.
    pub fn reset(&mut self) {
        self.next = self.min;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_maximum_until_a_reset() {
        let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_millis(500));
        assert_eq!([(); 5].map(|()| backoff.next_pause().as_millis()), [100, 200, 400, 500, 500]);
        backoff.reset();
        assert_eq!(backoff.next_pause().as_millis(), 100);
    }
}
