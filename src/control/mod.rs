//! The authenticated link on the admin port, and the messages that cross it.

mod messages;
pub mod reports;

pub use messages::*;
