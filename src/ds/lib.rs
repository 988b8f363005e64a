//! The data server: NFSv3 READ, WRITE and COMMIT on objects, under signed handles and a short lease.
//!
//! `service` answers clients and `control_handler` the metadata server, which `membership` keeps joined. Both work
//! on a `drive`, which keeps its `journal` and reaches its `disk` through the `engine`.
//! `chain` passes writes on to the other copies, and `remote` reaches buckets and imported sources.
//! `metadata_copy` keeps a copy of the metadata server's store.
//! `docs/internals/data-server.md` has the on-disk format.

mod chain;
mod clock;
mod control_handler;
mod disk;
mod drive;
mod drive_slot;
mod engine;
mod journal;
mod membership;
mod metadata_copy;
mod metrics;
mod pacing;
mod reads;
mod reconfiguration;
mod remote;
mod server;
mod service;
mod session;
#[cfg(any(test, feature = "sim"))]
pub mod simulated;
mod tasks;
#[cfg(test)]
mod tests;

pub use server::DataServer;
