//! The metadata store: ordered keys, changed in memory and committed many at a time.
//!
//! The metadata server calls [`Store`] under its one lock and never waits there for a commit. An
//! operation reads and stages changes, then calls [`Store::finish`], which queues them as one
//! atomic unit and names the [`Sequence`] that must be durable before the reply may leave. Later
//! operations see the unit at once, and inherit that dependency if they read from it.
//!
//! A read looks in four places, newest first: the staged changes, the cache, the uncommitted
//! changes and the [`Engine`]. A key stays among the uncommitted changes until its last unit is
//! durable, so whatever the committer is doing to the engine at that moment cannot be seen.
//!
//! `docs/store.md` describes the engines.

mod archive;
mod cache;
mod commits;
mod committer;
mod embedded;
mod engine;
mod error;
mod export;
mod hold;
#[cfg(test)]
mod memory;
mod metrics;
mod postgres;
mod scan;
mod tenure;
#[cfg(test)]
mod tests;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use bytes::Bytes;
use prometheus::Registry;

pub use archive::{ArchiveReader, ArchiveWriter};
use cache::Cache;
pub use commits::{Commits, Sequence};
use committer::Committer;
use embedded::Embedded;
use engine::{Change, Engine, Key, Unit};
pub use error::StoreError;
use export::Export;
pub use hold::Hold;
#[cfg(test)]
pub use memory::MemoryDisk;
use metrics::Metrics;
#[cfg(test)]
pub use postgres::tests::Database;
pub use postgres::{Lease, Member, Rival, Roster, SharedStore};
pub use tenure::Tenure;

/// The version of everything in a store, the metadata server's records included.
const FORMAT_VERSION: u32 = 1;

/// A key's value, or its absence, and the unit that made it so.
#[derive(Clone)]
struct Version {
    value: Option<Bytes>,
    sequence: Sequence,
}

/// Dropping a store commits what was finished, syncs the guard and unlocks the folder.
pub struct Store {
    engine: Arc<dyn Engine>,
    commits: Commits,
    #[cfg_attr(not(test), expect(dead_code, reason = "dropping it stops the committer"))]
    driver: Driver,
    metrics: Metrics,
    cache: Cache,
    staged: BTreeMap<Key, Option<Bytes>>,
    /// The latest version of each key in `units`.
    uncommitted: BTreeMap<Key, Version>,
    /// Finished units not yet seen to be durable, oldest first.
    units: VecDeque<Unit>,
    /// The newest unit that the current operation has read from.
    dependency: Sequence,
    export: Option<Export>,
}

/// Who runs the committer.
enum Driver {
    Thread(Option<JoinHandle<()>>),
    #[cfg(test)]
    AtOnce(Committer),
    #[cfg(test)]
    Manual(Committer),
}

impl Store {
    /// Opens or creates the embedded store in `folder`. Blocks while the journal is replayed.
    pub fn open(folder: &Path, cache_bytes: u64, registry: &Registry) -> Result<Self, StoreError> {
        let engine_bytes = cache_bytes / 2;
        let engine = Arc::new(Embedded::open(folder, engine_bytes)?);
        Self::start(engine, cache_bytes - engine_bytes, registry, Driver::spawn)
    }

    fn start(
        engine: Arc<dyn Engine>,
        cache_bytes: u64,
        registry: &Registry,
        driver: impl FnOnce(Committer) -> Result<Driver, StoreError>,
    ) -> Result<Self, StoreError> {
        let metrics = Metrics::register(registry)?;
        let commits = Commits::new(engine.backlog_bytes_max(), engine.tenure());
        let driver = driver(Committer::new(engine.clone(), commits.clone(), metrics.clone())?)?;
        Ok(Self {
            engine,
            commits,
            driver,
            metrics,
            cache: Cache::new(cache_bytes),
            staged: BTreeMap::new(),
            uncommitted: BTreeMap::new(),
            units: VecDeque::new(),
            dependency: Sequence::default(),
            export: None,
        })
    }

    pub fn commits(&self) -> Commits {
        self.commits.clone()
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        // No such key was ever stored, and an engine may panic on one.
        if key.len() > engine::KEY_BYTES_MAX {
            return Ok(None);
        }
        if let Some(value) = self.staged.get(key) {
            return Ok(value.clone());
        }
        let version = match self.cache.get(key).or_else(|| self.uncommitted.get(key)) {
            Some(version) => {
                self.metrics.cache_hits.inc();
                version.clone()
            }
            None => {
                self.metrics.cache_misses.inc();
                let version = Version { value: self.engine.get(key)?, sequence: Sequence::default() };
                self.cache.insert(key.into(), version.clone());
                version
            }
        };
        self.dependency = self.dependency.max(version.sequence);
        Ok(version.value)
    }

    pub fn put(&mut self, key: &[u8], value: Bytes) {
        // The value may be a slice of a whole request, which the cache must not keep alive.
        self.staged.insert(key.into(), Some(Bytes::copy_from_slice(&value)));
    }

    pub fn delete(&mut self, key: &[u8]) {
        self.staged.insert(key.into(), None);
    }

    /// Queues the staged changes as one atomic unit. Returns what the reads and writes since the
    /// last `finish` or `abort` depend on.
    ///
    /// A unit beyond the limits in [`engine`] is a bug in the caller, and fails the store.
    pub fn finish(&mut self) -> Sequence {
        if self.staged.is_empty() {
            return self.abort();
        }
        self.dependency = Sequence::default();
        self.retire_durable_units();
        let staged = std::mem::take(&mut self.staged);
        let unit =
            self.commits.enqueue(staged.into_iter().map(|(key, value)| Change { key, value }).collect());
        let sequence = unit.sequence;
        for Change { key, value } in unit.changes.iter() {
            let version = Version { value: value.clone(), sequence };
            self.cache.insert(key.clone(), version.clone());
            self.uncommitted.insert(key.clone(), version);
        }
        self.export = self.export.take().and_then(|export| export.note(&unit.changes));
        self.units.push_back(unit);
        #[cfg(test)]
        if let Driver::AtOnce(committer) = &self.driver {
            committer.commit_group();
        }
        sequence
    }

    /// Drops the staged changes. Returns what the reads depended on.
    pub fn abort(&mut self) -> Sequence {
        self.staged.clear();
        let dependency = std::mem::take(&mut self.dependency);
        if dependency > self.commits.last_durable() { dependency } else { Sequence::default() }
    }

    fn retire_durable_units(&mut self) {
        let durable = self.commits.last_durable();
        while let Some(unit) = self.units.pop_front_if(|unit| unit.sequence <= durable) {
            for change in unit.changes.iter() {
                if let Entry::Occupied(entry) = self.uncommitted.entry(change.key.clone())
                    && entry.get().sequence <= durable
                {
                    entry.remove();
                }
            }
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
            #[cfg(test)]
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
