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
mod log;
#[cfg(any(test, feature = "sim"))]
mod memory;
mod metrics;
mod neighbours;
mod postgres;
mod scan;
mod tenure;
#[cfg(test)]
mod tests;
mod uncommitted;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

pub use archive::{ArchiveReader, ArchiveWriter};
use bytes::Bytes;
use cache::Cache;
pub use commits::{Commits, Sequence};
use committer::Committer;
use embedded::Embedded;
use engine::{Change, Engine, Key};
pub use error::StoreError;
use export::Export;
pub use hold::Hold;
pub use log::{CommitLog, Image};
#[cfg(any(test, feature = "sim"))]
pub use memory::MemoryDisk;
use metrics::Metrics;
pub use postgres::{Lease, Member, Rival, Roster, SharedStore, lease_holder};
use prometheus::Registry;
use smallvec::SmallVec;
pub use tenure::Tenure;
use uncommitted::Uncommitted;

/// The version of everything in a store, the metadata server's records included.
const FORMAT_VERSION: u32 = 3;
/// Version 3 has further tables and longer stamps, and reads every record of version 2 as it is. The first commit raises
/// the number, since an older release would leave those tables out of date.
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

/// A key's value, or its absence, and the unit that made it so.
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

struct Staged {
    value: Option<Bytes>,
    caching: Caching,
}

/// Dropping a store commits what was finished, syncs the guard and unlocks the folder.
pub struct Store {
    engine: Arc<dyn Engine>,
    commits: Commits,
    #[cfg_attr(
        not(any(test, feature = "sim")),
        expect(dead_code, reason = "dropping it stops the committer")
    )]
    driver: Driver,
    metrics: Metrics,
    cache: Cache,
    run: neighbours::Run,
    staged: BTreeMap<Key, Staged>,
    uncommitted: Uncommitted,
    /// The newest unit that the current operation has read from.
    dependency: Sequence,
    export: Option<Export>,
}

/// Who runs the committer.
enum Driver {
    Thread(Option<JoinHandle<()>>),
    #[cfg(any(test, feature = "sim"))]
    AtOnce(Committer),
    #[cfg(any(test, feature = "sim"))]
    Manual(Committer),
}

impl Store {
    /// Opens or creates the embedded store in `folder`. Blocks while the journal is replayed.
    pub fn open(folder: &Path, memory_bytes: u64, registry: &Registry) -> Result<Self, StoreError> {
        let engine_bytes = memory_bytes / 4;
        let engine = Arc::new(Embedded::open(folder, engine_bytes)?);
        Self::start(engine, for_caches(memory_bytes) - engine_bytes, registry, Driver::spawn)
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
            run: Default::default(),
            staged: BTreeMap::new(),
            uncommitted: Uncommitted::default(),
            dependency: Sequence::default(),
            export: None,
        })
    }

    pub fn commits(&self) -> Commits {
        self.commits.clone()
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.get_unless(key, || false)
    }

    /// `was_never_stored` may spare a search of the engine.
    pub fn get_unless(
        &mut self,
        key: &[u8],
        was_never_stored: impl FnOnce() -> bool,
    ) -> Result<Option<Bytes>, StoreError> {
        self.get_from_memory(key, was_never_stored).map_or_else(|| self.get_from_engine(key), Ok)
    }

    /// `None` if only the engine knows.
    fn get_from_memory(
        &mut self,
        key: &[u8],
        was_never_stored: impl FnOnce() -> bool,
    ) -> Option<Option<Bytes>> {
        // No such key was ever stored, and an engine may panic on one.
        if key.len() > engine::KEY_BYTES_MAX {
            return Some(None);
        }
        if let Some(staged) = self.staged.get(key) {
            return Some(staged.value.clone());
        }
        let version = match self.cache.get(key) {
            None if was_never_stored() => return Some(None),
            None => self.uncommitted.since(self.commits.last_durable()).get(key)?.clone(),
            Some(cached) => cached,
        };
        self.metrics.cache_hits.inc();
        self.depend_on(version.sequence);
        Some(version.value)
    }

    /// For a row that the caller has read earlier and kept.
    pub fn depend_on(&mut self, sequence: Sequence) {
        self.dependency = self.dependency.max(sequence);
    }

    /// For a key made of an id that has just been handed out. It spares the first read a search of the engine.
    pub fn note_unused(&mut self, key: &[u8]) {
        debug_assert!(!matches!(self.engine.get(key), Ok(Some(_))), "{} is in use", key.escape_ascii());
        self.cache.insert(key, None, Sequence::default());
    }

    fn get_from_engine(&mut self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.metrics.cache_misses.inc();
        let value = self.engine.get(key)?;
        self.cache.insert(key, value.as_deref(), Sequence::default());
        Ok(value)
    }

    pub fn put(&mut self, key: &[u8], value: Bytes) {
        // The value may be a slice of a whole request, which must not be kept alive until the commit.
        self.put_as(key, Bytes::copy_from_slice(&value), Caching::Keep);
    }

    /// `value` must have an allocation to itself.
    pub fn put_as(&mut self, key: &[u8], value: Bytes, caching: Caching) {
        self.staged.insert(key.into(), Staged { value: Some(value), caching });
    }

    pub fn delete(&mut self, key: &[u8]) {
        self.staged.insert(key.into(), Staged { value: None, caching: Caching::Skip });
    }

    /// Queues the staged changes as one atomic unit. Returns what the reads and writes since the
    /// last `finish` or `abort` depend on.
    ///
    /// A key or value beyond the limits in [`engine`] is a bug in the caller, and fails the store.
    pub fn finish(&mut self) -> Sequence {
        if self.staged.is_empty() {
            return self.abort();
        }
        self.dependency = Sequence::default();
        self.uncommitted.retire(self.commits.last_durable());
        let mut cachings = SmallVec::<[_; 16]>::new();
        // One at a time, which keeps the map's allocation.
        let changes = (0..self.staged.len()).map(|_| {
            let (key, Staged { value, caching }) = self.staged.pop_first().expect("they were counted");
            cachings.push(caching);
            Change { key, value }
        });
        let unit = self.commits.enqueue(changes.collect());
        let sequence = unit.sequence;
        for (Change { key, value }, caching) in unit.changes.iter().zip(cachings) {
            match caching {
                Caching::Keep => self.cache.insert(key, value.as_deref(), sequence),
                Caching::Skip => self.cache.remove(key),
            }
        }
        self.export = self.export.take().and_then(|export| export.note(&unit.changes));
        self.uncommitted.push(unit);
        #[cfg(any(test, feature = "sim"))]
        if let Driver::AtOnce(committer) = &self.driver {
            committer.commit_group();
        }
        sequence
    }

    /// Drops the staged changes. Returns what the reads depended on.
    pub fn abort(&mut self) -> Sequence {
        while self.staged.pop_last().is_some() {}
        let dependency = std::mem::take(&mut self.dependency);
        if dependency > self.commits.last_durable() { dependency } else { Sequence::default() }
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
