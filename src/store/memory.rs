//! An engine in memory, for tests. Its stores have no thread, so they work under a paused clock.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fanfs_control::CommitNumber;
use parking_lot::Mutex;
use prometheus::Registry;

use super::engine::{Change, Distance, Engine, Generation, Row, Space};
use super::{Committer, Driver, Store, StoreError};

const CACHE_BYTES: u64 = 1 << 20;

/// What survives a crash. Opening it again fences the earlier store and shows only what that one
/// had committed.
#[derive(Clone, Default)]
pub struct MemoryDisk(Arc<Mutex<Contents>>);

#[derive(Clone, Default)]
struct Contents {
    rows: BTreeMap<Vec<u8>, Bytes>,
    generation: Generation,
    last_commit: CommitNumber,
    is_low: bool,
    unreadable: Option<u8>,
    cache_bytes: Option<u64>,
    read_delay: Duration,
}

impl MemoryDisk {
    /// Opens a store that commits each batch as soon as it is queued.
    pub fn open(&self) -> Store {
        self.start(Driver::AtOnce)
    }

    /// Opens a store that commits only in [`Store::commit_queued`].
    pub fn open_manual(&self) -> Store {
        self.start(Driver::Manual)
    }

    /// Gives a way back to what the disk holds now.
    pub fn snapshot(&self) -> impl FnOnce() + use<> {
        let (disk, Contents { rows, last_commit, .. }) = (self.clone(), self.0.lock().clone());
        move || {
            let mut contents = disk.0.lock();
            (contents.rows, contents.last_commit) = (rows, last_commit);
        }
    }

    /// Makes the disk new and blank. Its cache size and read delay stay.
    pub fn destroy(&self) {
        let mut contents = self.0.lock();
        let Contents { generation, cache_bytes, read_delay, .. } = *contents;
        *contents = Contents {
            generation: Generation(generation.0 + 1),
            cache_bytes,
            read_delay,
            ..Contents::default()
        };
    }

    /// Sets the size of the cache for the stores that are opened from now on.
    pub fn set_cache_bytes(&self, bytes: u64) {
        self.0.lock().cache_bytes = Some(bytes);
    }

    /// Makes each fetch take this long after it has read the rows, so that they can change meanwhile.
    pub fn set_read_delay(&self, delay: Duration) {
        self.0.lock().read_delay = delay;
    }

    /// Makes the disk nearly full, or not. A store notices at its next commit or [`Store::commit_queued`].
    pub fn set_low(&self, is_low: bool) {
        self.0.lock().is_low = is_low;
    }

    /// Makes every read of the keys that begin with this byte fail.
    pub fn set_unreadable(&self, first_byte: Option<u8>) {
        self.0.lock().unreadable = first_byte;
    }

    fn check_readable(&self, key: &[u8]) -> Result<(), StoreError> {
        let is_unreadable = self.0.lock().unreadable.is_some_and(|byte| key.starts_with(&[byte]));
        if is_unreadable {
            Err(StoreError::Damaged { directory: "memory".into(), fault: "a read has failed".into() })
        } else {
            Ok(())
        }
    }

    fn start(&self, driver: fn(Committer) -> Driver) -> Store {
        let cache_bytes = self.0.lock().cache_bytes.unwrap_or(CACHE_BYTES);
        Store::start(Arc::new(self.clone()), cache_bytes, &Registry::new(), |committer| Ok(driver(committer)))
            .unwrap()
    }
}

impl Store {
    pub fn in_memory() -> Self {
        MemoryDisk::default().open()
    }

    /// Runs one round of the committer of a store that has no thread.
    pub fn commit_queued(&self) {
        self.committer().commit_group();
    }

    /// Gives the committer, for running the two halves of a commit at different times.
    pub fn committer(&self) -> Committer {
        match &self.driver {
            Driver::AtOnce(committer) | Driver::Manual(committer) => committer.clone(),
            Driver::Thread(_) => panic!("this store commits by itself"),
        }
    }
}

impl Engine for MemoryDisk {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.check_readable(key)?;
        Ok(self.0.lock().rows.get(key).cloned())
    }

    fn scan(&self, prefix: &[u8], from: &[u8], limit: usize) -> Result<Vec<Row>, StoreError> {
        self.check_readable(prefix)?;
        let contents = self.0.lock();
        let rows = contents.rows.range::<[u8], _>((Bound::Included(from), Bound::Unbounded));
        let rows = rows.take_while(|(key, _)| key.starts_with(prefix)).take(limit);
        Ok(rows.map(|(key, value)| (key[..].into(), value.clone())).collect())
    }

    fn distance(&self) -> Distance {
        Distance::Simulated(self.0.lock().read_delay)
    }

    fn take_generation(&self) -> Result<Generation, StoreError> {
        let mut contents = self.0.lock();
        contents.generation.0 += 1;
        Ok(contents.generation)
    }

    fn commit(&self, generation: Generation, changes: &[&Change]) -> Result<(), StoreError> {
        let mut contents = self.0.lock();
        if generation != contents.generation {
            return Err(StoreError::Fenced);
        }
        for Change { key, value } in changes {
            match value {
                Some(value) => contents.rows.insert(key.to_vec(), value.clone()),
                None => contents.rows.remove(&key[..]),
            };
        }
        contents.last_commit.0 += 1;
        Ok(())
    }

    fn last_commit(&self) -> Option<CommitNumber> {
        Some(self.0.lock().last_commit)
    }

    fn space(&self) -> Result<Space, StoreError> {
        let is_low = self.0.lock().is_low;
        Ok(Space { free_bytes: if is_low { 0 } else { 1 << 40 }, is_low })
    }
}
