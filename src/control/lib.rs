//! The authenticated link on the admin port, and the messages that cross it.

pub mod acl;
pub mod activity;
mod backup;
mod changes;
mod fault;
#[cfg(test)]
mod fuzz;
pub mod handshake;
pub mod import;
mod link;
mod locate;
mod membership;
mod metadata_copy;
mod meter;
pub mod metrics;
mod object_requests;
mod peers;
pub mod policy;
mod procedures;
mod queries;
pub mod quota;
mod redirect;
mod remote;
pub mod reports;
pub mod snapshot;
mod stamp;
#[cfg(test)]
mod tests;
pub mod usage;

pub use backup::{Backup, BackupPage, BackupReply, RowChange};
pub use changes::{ChangeCursor, ChangeLog, Changes, ChangesReply, ListChanges};
pub use handshake::FIRST_BYTE;
pub use link::{Handler, Link, LinkError, NoHandler};
pub use locate::{AskRole, Role, locate};
pub use membership::*;
pub use metadata_copy::*;
pub use meter::Meter;
pub use object_requests::*;
pub use peers::{NFS3_RECORD_BYTES_MAX, Peers, TRANSFER_BYTES_MAX, call_nfs3};
pub use procedures::*;
pub use queries::*;
pub use redirect::*;
pub use remote::*;
pub use stamp::Witness;
