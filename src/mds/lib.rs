//! The metadata server: NFSv4.1 and 4.2 with flexible-files layouts.
//!
//! Its modules are layers, and each imports only from those before it:
//!
//! - [`schema`] has the tables and records, and [`txn`] the transactions on them.
//! - The subjects: the [`cluster`] of data servers, the [`namespace`], [`objects`], clients' [`state`], [`quota`],
//!   [`policy`] and [`snapshot`].
//! - [`fs`] is the one place where the subjects meet, and [`io`] calls the data servers for it.
//! - [`jobs`] work in the background, and [`shipping`] keeps a copy of an embedded store on another node.
//! - [`nfs4`] and [`control`] answer calls, [`server`] is one term of them all, and [`leadership`] begins and ends terms.
//!
//! Changes are ordered in memory and committed many at a time. A reply waits for the commit of whatever it has read or
//! written. `docs/internals/metadata-server.md` has the design.

mod acl;
mod activity;
mod backup;
mod cluster;
mod control;
mod error;
mod export_id;
mod exports;
mod fs;
mod groups;
#[cfg(any(test, feature = "sim"))]
pub mod harness;
mod io;
mod jobs;
mod leadership;
mod limits;
mod metrics;
mod namespace;
mod nfs4;
mod objects;
mod policy;
mod queue;
mod quota;
mod report;
mod schema;
mod server;
mod sharded;
mod shipping;
mod snapshot;
mod state;
mod status;
#[cfg(test)]
mod tests;
mod txn;

pub use self::backup::{OfflineStore, Recovery, RecoveryOptions, Restoration, Witnesses};
pub use self::groups::user_name;
pub use self::leadership::Leadership;
pub use self::limits::ServerLimits;
pub use self::server::MetadataServer;
#[cfg(any(test, feature = "sim"))]
pub use self::server::at_once;
