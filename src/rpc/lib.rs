//! ONC RPC over TCP (RFC 5531). Knows no NFS.
//!
//! A [`Connection`] works in both directions: it hands the peer's calls to a [`Service`] and makes calls
//! of its own, which is all that a back channel or a control link needs. One task (`driver`) owns the
//! socket. It cuts records out of the stream (`reader`), pays for them from a fixed budget (`budget`) and
//! sends whatever is ready in one vectored write (`writer`). `limits` names every bound, and `fairness`
//! shares a server among its clients.

mod budget;
mod connection;
mod driver;
mod fairness;
mod limits;
mod log_limit;
mod mac;
pub mod net;
mod piped;
mod reader;
mod server;
mod service;
#[cfg(test)]
mod tests;
mod watchdog;
mod writer;

pub use connection::{CallError, CloseOnDrop, Connection, ConnectionId};
pub use fanfs_xdr::rpc::{Credential, Target};
pub use limits::Limits;
pub use log_limit::LogLimit;
pub use mac::RecordKeys;
pub use piped::Piped;
pub use server::serve;
pub use service::{Call, NoService, Rejection, Service};
