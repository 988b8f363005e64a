//! The one place where servers read the wall clock. Timers use `tokio::time`, which tests can pause.

use std::time::SystemTime;

pub fn now<T: From<SystemTime>>() -> T {
    SystemTime::now().into()
}
