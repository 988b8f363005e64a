//! The one place where servers read the wall clock. Timers use `tokio::time`, which tests can pause.

use std::time::SystemTime;

pub fn now<T: From<SystemTime>>() -> T {
    SystemTime::now().into()
}

/// For times at which something falls due.
#[cfg(not(test))]
pub use now as paced_now;

/// In tests it keeps pace with the timers, so that a paused clock can jump to what is due.
#[cfg(test)]
pub fn paced_now<T: From<SystemTime>>() -> T {
    use std::sync::LazyLock;
    use std::time::Instant;
    static ORIGIN: LazyLock<(SystemTime, Instant)> = LazyLock::new(|| (SystemTime::now(), Instant::now()));
    let ((wall, origin), timers) = (*ORIGIN, tokio::time::Instant::now().into_std());
    (wall + timers.saturating_duration_since(origin) - origin.saturating_duration_since(timers)).into()
}
