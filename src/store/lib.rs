//! The metadata store: ordered keys, changed in memory and committed many at a time.
//!
//! All threads share one [`Store`], and each operation has a [`Transaction`] of its own. That reads and stages
//! changes, and its commit queues them as one atomic batch and names the [`Sequence`] that must be durable before the
//! reply may leave. Later operations see the batch at once, and inherit that dependency if they read from it.
//!
//! The store locks no rows. A batch comes into view one key at a time, so its caller keeps others away from those
//! keys until the commit returns. So that nobody holds such a lock for long, a transaction asks the [`Engine`] for at
//! most a few rows, and only while that answers from this machine's memory. Any other read that the store's own memory
//! cannot answer is a [`ReadError::Miss`]. The caller rolls back, unlocks, awaits [`Transaction::fetch`] and tries again.
//!
//! A read looks in four places, newest first: the staged changes, the cache, the uncommitted changes and what the
//! transaction has fetched. A change stays among the uncommitted ones until it is durable and every transaction that
//! began to fetch before then has ended. So it makes no difference whether a read of the engine saw it.
//!
//! `docs/internals/store.md` describes the engines.

mod archive;
mod cache;
mod commits;
mod committer;
mod embedded;
mod engine;
mod error;
mod export;
mod fetch;
mod hold;
mod leader_lease;
mod log;
#[cfg(any(test, feature = "sim"))]
mod memory;
mod metrics;
mod neighbours;
mod postgres;
mod shards;
mod tap;
#[cfg(test)]
mod tests;
mod transaction;
mod uncommitted;

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

pub use archive::{ArchiveReader, ArchiveWriter};
use bytes::Bytes;
pub use commits::{Commits, Sequence, SequenceCell};
use committer::Committer;
use embedded::Embedded;
use engine::Engine;
pub use engine::{Change, Row};
pub use error::StoreError;
use export::Export;
use fetch::Fetcher;
pub use hold::Hold;
pub use leader_lease::LeaderLease;
pub use log::{CommitLog, Image};
#[cfg(any(test, feature = "sim"))]
pub use memory::MemoryDisk;
use metrics::Metrics;
use parking_lot::Mutex;
pub use postgres::{Lease, Member, Rival, Roster, SharedStore, lease_holder};
use prometheus::Registry;
use shards::Shards;
pub use transaction::{ReadError, Transaction};

/// The version of everything in a store, the metadata server's records included.
const FORMAT_VERSION: u32 = 5;
/// Version 3 added tables and longer stamps. In version 4 a record ends in a byte that gives its own version, and one
/// without it is read as it is. In version 5 the embedded engine has a journal of its own. The first commit raises the
/// number, since an older release would leave those tables out of date and could not read those records or commits.
const READABLE_VERSIONS: RangeInclusive<u32> = 2..=FORMAT_VERSION;

/// Refuses the rows of a backup or a copy that this release cannot read.
pub fn check_format(version: u32) -> Result<(), StoreError> {
    if READABLE_VERSIONS.contains(&version) { Ok(()) } else { Err(StoreError::OtherRows { version }) }
}

/// The first key that sorts after `key`, at which the next page of a scan begins.
pub fn key_after(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}

/// The rest of a server's memory is for its clients' state, its buffers and the allocator's slack.
fn for_caches(memory_bytes: u64) -> u64 {
    memory_bytes / 4 * 3
}

/// A key's value, or its absence, and the batch that made it so.
#[derive(Clone)]
struct Version {
    value: Option<Bytes>,
    sequence: Sequence,
}

/// Whether a row is worth a place in the cache before anyone has read it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caching {
    Keep,
    Skip,
}

/// Dropping a store commits what was queued, syncs the guard and unlocks the directory.
pub struct Store {
    engine: Arc<dyn Engine>,
    commits: Commits,
    #[cfg_attr(
        not(any(test, feature = "sim")),
        expect(dead_code, reason = "dropping it stops the committer")
    )]
    driver: Driver,
    metrics: Metrics,
    shards: Shards,
    fetcher: Arc<Fetcher>,
    /// The export that is under way, between two of its pages.
    export: Mutex<Option<Export>>,
}

/// The driver runs the committer.
enum Driver {
    Thread(Option<JoinHandle<()>>),
    #[cfg(any(test, feature = "sim"))]
    AtOnce(Committer),
    #[cfg(any(test, feature = "sim"))]
    Manual(Committer),
}

impl Store {
    /// Opens or creates the embedded store in `directory`. Blocks while the journal is replayed.
    pub fn open(directory: &Path, memory_bytes: u64, registry: &Registry) -> Result<Self, StoreError> {
        let engine_bytes = memory_bytes / 4;
        let engine = Arc::new(Embedded::open(directory, engine_bytes)?);
        Self::start(engine, for_caches(memory_bytes) - engine_bytes, registry, Driver::spawn)
    }

    fn start(
        engine: Arc<dyn Engine>,
        cache_bytes: u64,
        registry: &Registry,
        driver: impl FnOnce(Committer) -> Result<Driver, StoreError>,
    ) -> Result<Self, StoreError> {
        let metrics = Metrics::register(registry)?;
        let commits = Commits::new(engine.backlog_bytes_max(), engine.leader_lease());
        let driver = driver(Committer::new(engine.clone(), commits.clone(), metrics.clone())?)?;
        Ok(Self {
            shards: Shards::new(cache_bytes, commits.clone()),
            fetcher: Arc::new(Fetcher::new(engine.clone(), metrics.cache_misses.clone())),
            export: Mutex::default(),
            engine,
            commits,
            driver,
            metrics,
        })
    }

    /// Begins a transaction, which takes no lock and allocates nothing.
    pub fn begin(&self) -> Transaction<'_> {
        Transaction::new(self)
    }

    pub fn commits(&self) -> Commits {
        self.commits.clone()
    }

    /// Tells the committer of a batch that has been queued.
    fn note_queued(&self) {
        self.commits.wake_committer();
        #[cfg(any(test, feature = "sim"))]
        if let Driver::AtOnce(committer) = &self.driver {
            committer.commit_group();
        }
    }
}

impl Driver {
    fn spawn(committer: Committer) -> Result<Self, StoreError> {
        let thread = std::thread::Builder::new().name("committer".into()).spawn(|| committer.run());
        Ok(Self::Thread(Some(thread.map_err(|error| StoreError::failed("start its committer", error))?)))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let thread = match self {
            Self::Thread(thread) => thread.take(),
            #[cfg(any(test, feature = "sim"))]
            Self::AtOnce(_) | Self::Manual(_) => None,
        };
        if thread.is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the metadata store's committer panicked");
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.commits.close();
    }
}
