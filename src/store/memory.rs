//! An engine in memory, for tests. Its stores have no thread, so they work under a paused clock.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use fanfs_control::CommitNumber;
use parking_lot::Mutex;
use prometheus::Registry;

use super::engine::{Change, Engine, Epoch, Row, Space};
use super::{Committer, Driver, Store, StoreError};

const CACHE_BYTES: u64 = 1 << 20;

/// What survives a crash. Opening it again fences the earlier store and shows only what that one
/// had committed.
#[derive(Clone, Default)]
pub struct MemoryDisk(Arc<Mutex<Contents>>);

#[derive(Clone, Default)]
struct Contents {
    rows: BTreeMap<Vec<u8>, Bytes>,
    epoch: Epoch,
    last_commit: CommitNumber,
    is_low: bool,
    unreadable: Option<u8>,
}

impl MemoryDisk {
    /// A store that commits each unit within `finish`.
    pub fn open(&self) -> Store {
        self.start(Driver::AtOnce)
    }

    /// A store that commits only in [`Store::commit_queued`].
    pub fn open_manual(&self) -> Store {
        self.start(Driver::Manual)
    }

    /// Gives a way back to what it holds now.
    pub fn snapshot(&self) -> impl FnOnce() + use<> {
        let (disk, Contents { rows, last_commit, .. }) = (self.clone(), self.0.lock().clone());
        move || {
            let mut contents = disk.0.lock();
            (contents.rows, contents.last_commit) = (rows, last_commit);
        }
    }

    /// It becomes a new, blank disk.
    pub fn destroy(&self) {
        let mut contents = self.0.lock();
        *contents = Contents { epoch: Epoch(contents.epoch.0 + 1), ..Contents::default() };
    }

    /// A store notices at its next commit or [`Store::commit_queued`].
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
            Err(StoreError::Damaged { folder: "memory".into(), fault: "a read has failed".into() })
        } else {
            Ok(())
        }
    }

    fn start(&self, driver: fn(Committer) -> Driver) -> Store {
        Store::start(Arc::new(self.clone()), CACHE_BYTES, &Registry::new(), |committer| Ok(driver(committer)))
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

    /// For running the two halves of a commit at different times.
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

    fn take_epoch(&self) -> Result<Epoch, StoreError> {
        let mut contents = self.0.lock();
        contents.epoch.0 += 1;
        Ok(contents.epoch)
    }

    fn commit(&self, epoch: Epoch, changes: &[&Change]) -> Result<(), StoreError> {
        let mut contents = self.0.lock();
        if epoch != contents.epoch {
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
