//! What the servers take from their surroundings: the wall clock, random numbers, tasks and the user database.
//!
//! A simulation replaces the first three at run time, for its own thread alone. Every other thread of the same
//! program behaves as in a release.

mod backoff;
pub mod clock;
pub mod nss;
pub mod rng;
pub mod task;
pub mod watch;

pub use backoff::Backoff;
