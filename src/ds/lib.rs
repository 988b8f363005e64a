//! The data server: NFSv3 READ, WRITE and COMMIT on objects, under signed handles and a short lease.
//!
//! `service` answers clients and `orders` the metadata server, which `membership` keeps joined. Both work
//! on a `drive`, which keeps its `journal` and reaches its `disk` through the `engine`.
//! `chain` passes writes on to the other copies, and `remote` reaches buckets and imported sources.
//! `metadata_copy` keeps a copy of the metadata server's store.
//! `docs/data-server.md` has the on-disk format.

mod bay;
mod chain;
mod clock;
mod disk;
mod drive;
mod engine;
mod errands;
mod journal;
mod membership;
mod metadata_copy;
mod metrics;
mod orders;
mod pacing;
mod reads;
mod refit;
mod remote;
mod server;
mod service;
mod session;
#[cfg(any(test, feature = "sim"))]
pub mod simulated;
#[cfg(test)]
mod tests;

pub use server::DataServer;
