//! The one place where servers read the wall clock. Timers use `tokio::time`, which tests can pause.

use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

use crate::rng;

pub fn now<T: From<SystemTime>>() -> T {
    SystemTime::now().into()
}

/// The wall clock, for times at which something falls due. In a simulation it keeps pace with the timers, so that
/// a paused clock can jump to what is due.
pub fn paced_now<T: From<SystemTime>>() -> T {
    static ORIGIN: LazyLock<(SystemTime, Instant)> = LazyLock::new(|| (SystemTime::now(), Instant::now()));
    if !rng::is_seeded() {
        return now();
    }
    let (wall, origin) = *ORIGIN;
    let timers = tokio::time::Instant::now().into_std();
    (wall + timers.saturating_duration_since(origin) - origin.saturating_duration_since(timers)).into()
}
