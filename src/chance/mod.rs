//! What is left to chance and can change the order of events. A simulation makes it follow from a seed.

#[cfg(test)]
mod seeded;
#[cfg(test)]
pub mod watch;

#[cfg(not(test))]
pub use foldhash::{HashMap, HashSet};
#[cfg(not(test))]
pub use rand::random;
#[cfg(not(test))]
pub use tokio::sync::watch;

#[cfg(test)]
pub use self::seeded::*;
