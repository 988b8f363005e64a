//! The embedded engine: fjall in a folder.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use fjall::{Database, Keyspace, KeyspaceCreateOptions, PersistMode};

use super::StoreError;
use super::engine::{Change, Engine, Epoch, Row, Space};

const RESERVE_BYTES: u64 = 32 << 20;

pub struct Embedded {
    rows: Keyspace,
    database: Database,
    folder: std::path::PathBuf,
    epoch: AtomicU64,
}

impl Embedded {
    pub fn open(folder: &Path, memory_bytes: u64) -> Result<Self, StoreError> {
        let failed = |error| StoreError::failed(format!("open {folder:?}"), error);
        let database =
            Database::builder(folder.join("database")).cache_size(memory_bytes).open().map_err(failed)?;
        let rows = database.keyspace("rows", KeyspaceCreateOptions::default).map_err(failed)?;
        Ok(Self { rows, database, folder: folder.into(), epoch: AtomicU64::new(0) })
    }
}

impl Engine for Embedded {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        let value = self.rows.get(key).map_err(|error| StoreError::failed("read", error))?;
        Ok(value.map(|value| Bytes::copy_from_slice(&value)))
    }

    fn scan(&self, prefix: &[u8], from: &[u8], limit: usize) -> Result<Vec<Row>, StoreError> {
        let mut rows = Vec::new();
        for row in self.rows.range(from..).take(limit) {
            let (key, value) = row.into_inner().map_err(|error| StoreError::failed("read", error))?;
            if !key.starts_with(prefix) {
                break;
            }
            rows.push((Bytes::copy_from_slice(&key), Bytes::copy_from_slice(&value)));
        }
        Ok(rows)
    }

    fn take_epoch(&self) -> Result<Epoch, StoreError> {
        Ok(Epoch(self.epoch.fetch_add(1, Ordering::AcqRel) + 1))
    }

    fn commit(&self, epoch: Epoch, changes: &[&Change]) -> Result<(), StoreError> {
        if epoch.0 != self.epoch.load(Ordering::Acquire) {
            return Err(StoreError::Fenced);
        }
        let mut batch = self.database.batch().durability(Some(PersistMode::SyncData));
        for Change { key, value } in changes {
            match value {
                Some(value) => batch.insert(&self.rows, &key[..], &value[..]),
                None => batch.remove(&self.rows, &key[..]),
            }
        }
        batch.commit().map_err(|error| StoreError::failed("commit", error))
    }

    fn space(&self) -> Result<Space, StoreError> {
        let disk = rustix::fs::statvfs(&self.folder)
            .map_err(|error| StoreError::failed("measure its disk", error))?;
        let free_bytes = disk.f_bavail.saturating_mul(disk.f_frsize);
        Ok(Space { free_bytes, is_low: free_bytes < RESERVE_BYTES })
    }
}
