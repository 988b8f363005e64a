//! The authenticated link on the admin port, and the messages that cross it.

mod handshake;
mod link;
mod messages;
pub mod metrics;
mod peers;
pub mod reports;
#[cfg(test)]
mod tests;

pub use handshake::FIRST_BYTE;
pub use link::{Handler, Link, LinkError, NoHandler};
pub use messages::*;
pub use peers::Peers;
