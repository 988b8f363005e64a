//! The authenticated link on the admin port, and the messages that cross it.

pub mod activity;
mod backup;
pub mod handshake;
pub mod import;
mod link;
mod locate;
mod messages;
pub mod metrics;
mod peers;
pub mod policy;
pub mod quota;
mod remote;
pub mod reports;
pub mod snapshot;
#[cfg(test)]
mod tests;
pub mod usage;

pub use backup::{Backup, BackupPage, BackupReply, RowChange};
pub use handshake::FIRST_BYTE;
pub use link::{Handler, Link, LinkError, NoHandler};
pub use locate::{AskRole, Role, locate};
pub use messages::*;
pub use peers::{Peers, call_nfs3};
pub use remote::*;
