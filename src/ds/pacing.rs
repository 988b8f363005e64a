//! Telling the metadata server a thing once in a while, however many calls give cause to.

use std::hash::Hash;
use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

/// The most subjects that are remembered. One that is forgotten comes up once more than it need.
const SUBJECTS_MAX: usize = 65_536;

/// A rate limiter that lets each subject come up once in each interval.
pub struct Pacing<K> {
    interval: Duration,
    raised: Mutex<LruCache<K, Instant>>,
}

impl<K: Eq + Hash> Pacing<K> {
    pub fn new(interval: Duration) -> Self {
        Self { interval, raised: LruCache::new(SUBJECTS_MAX).into() }
    }

    /// Whether `subject` is due, which is true for one caller in each interval.
    pub fn is_due(&self, subject: K) -> bool {
        let (raised, now) = (&mut *self.raised.lock(), Instant::now());
        let is_due = raised.peek(&subject).is_none_or(|&at| now >= at + self.interval);
        if is_due {
            raised.insert(subject, now);
        }
        is_due
    }
}
