//! Every call into fjall, and its settings.
//!
//! One keyspace holds the [`Header`] under key 0 and each row under 1 followed by its key.

use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use byteview::ByteView;
use fjall::compaction::Leveled;
use fjall::config::{CompressionPolicy, PartitioningPolicy};
use fjall::{AbstractTree, CompressionType, Keyspace, KeyspaceCreateOptions, PersistMode, Slice};
use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard};

use super::Fault;
use crate::engine::{Change, Generation, Row};

pub const HEADER_KEY: &[u8] = &[0];
const ROW_TAG: &[u8] = &[1];

const TABLE_BYTES: u64 = 16 << 20;
const MEMTABLE_BYTES_MAX: u64 = 32 << 20;
/// The most memtables beside the one that takes writes.
const SEALED_MEMTABLES_MAX: usize = 2;
/// The most runs on level 0. At 20, fjall stalls commits in a loop that never notices a dead worker.
const LEVEL_0_RUNS_MAX: usize = 16;
/// How many threads flush and compact. With two, fjall's first worker spins while the other compacts.
const WORKER_THREADS: usize = 3;
const OPEN_TABLES_MAX: usize = 256;
/// What a table spends on a row beside its key and value: lengths, sequence, index and filter.
const ROW_OVERHEAD_BYTES: u64 = 8;

/// The header is part of every commit.
#[derive(Clone, Copy)]
pub struct Header {
    pub version: u32,
    pub generation: Generation,
    /// Counts commits from 1, across restarts.
    pub commit: u64,
}

impl Header {
    pub const BYTES: usize = 20;

    fn encode(self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(Self::BYTES);
        bytes.put_u32(self.version);
        bytes.put_u64(self.generation.0);
        bytes.put_u64(self.commit);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut bytes = bytes.get(..Self::BYTES)?;
        Some(Self {
            version: bytes.get_u32(),
            generation: Generation(bytes.get_u64()),
            commit: bytes.get_u64(),
        })
    }
}

/// The mode says who flushes and compacts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// fjall's workers, in the background.
    Roomy,
    /// The committer, in small steps that it has the space for.
    Tight,
}

/// A fjall database that can be closed and opened again under its readers.
#[derive(Clone)]
pub struct Database {
    pub path: PathBuf,
    memory_bytes: u64,
    open: Arc<RwLock<Option<Open>>>,
}

struct Open {
    rows: Keyspace,
    fjall: fjall::Database,
}

impl Open {
    /// Versions older than this are hidden from every reader.
    fn watermark(&self) -> u64 {
        self.fjall.supervisor.snapshot_tracker.get_seqno_safe_to_gc()
    }
}

impl Database {
    pub fn closed(path: &Path, memory_bytes: u64) -> Self {
        Self { path: path.into(), memory_bytes, open: Arc::default() }
    }

    /// Closes the database, runs `while_closed` and opens it, replaying the journal and deleting
    /// unused tables. Readers wait meanwhile.
    pub fn reopen<T>(&self, mode: Mode, while_closed: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
        let mut open = self.open.write();
        *open = None;
        let result = while_closed()?;
        let memtables_bytes = self.memtable_bytes_max() * (1 + SEALED_MEMTABLES_MAX as u64);
        let fjall = fjall::Database::builder(&self.path)
            .cache_size(self.memory_bytes.saturating_sub(memtables_bytes))
            .journal_compression(CompressionType::None)
            .max_cached_files(Some(OPEN_TABLES_MAX))
            .worker_threads_unchecked(if mode == Mode::Roomy { WORKER_THREADS } else { 0 })
            .open()?;
        *open = Some(Open { rows: fjall.keyspace("rows", keyspace_options)?, fjall });
        Ok(result)
    }

    pub fn close(&self) {
        *self.open.write() = None;
    }

    fn open(&self) -> Result<MappedRwLockReadGuard<'_, Open>, Fault> {
        RwLockReadGuard::try_map(self.open.read(), Option::as_ref).map_err(|_| Fault::Closed)
    }

    pub fn header(&self) -> Result<Option<Header>, Fault> {
        Ok(self.open()?.rows.get(HEADER_KEY)?.and_then(|value| Header::decode(&value)))
    }

    /// Values are copied, since fjall's own keep a whole block alive.
    pub fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Fault> {
        Ok(self.open()?.rows.get(row_key(key))?.map(|value| Bytes::copy_from_slice(&value)))
    }

    pub fn scan(&self, prefix: &[u8], from: &[u8], limit: usize) -> Result<Vec<Row>, Fault> {
        let (_, end) = fjall::util::prefix_to_range(&row_key(prefix));
        let open = self.open()?;
        let rows = open.rows.range((Bound::Included(row_key(from)), end)).take(limit).map(|row| {
            let (key, value) = row.into_inner()?;
            Ok((key[ROW_TAG.len()..].into(), Bytes::copy_from_slice(&value)))
        });
        rows.collect()
    }

    pub fn commit(&self, header: Header, changes: &[&Change]) -> Result<(), Fault> {
        let open = self.open()?;
        let mut batch = fjall::OwnedWriteBatch::with_capacity(open.fjall.clone(), 1 + changes.len());
        batch.insert(&open.rows, HEADER_KEY, header.encode());
        for Change { key, value } in changes {
            match value {
                Some(value) => batch.insert(&open.rows, row_key(key), &value[..]),
                None => batch.remove(&open.rows, row_key(key)),
            }
        }
        Ok(batch.durability(Some(PersistMode::SyncData)).commit()?)
    }

    fn memtable_bytes_max(&self) -> u64 {
        (self.memory_bytes / 6).clamp(1 << 18, MEMTABLE_BYTES_MAX)
    }

    pub fn is_memtable_full(&self) -> Result<bool, Fault> {
        Ok(self.open()?.rows.tree.active_memtable().size() >= self.memtable_bytes_max())
    }

    /// Hands the memtable to the workers, or returns false if they are too far behind.
    pub fn try_seal_memtable(&self) -> Result<bool, Fault> {
        let open = self.open()?;
        // This fails if a worker has died.
        open.fjall.persist(PersistMode::Buffer)?;
        let has_room = open.rows.sealed_memtable_count() < SEALED_MEMTABLES_MAX
            && open.rows.tree.l0_run_count() < LEVEL_0_RUNS_MAX;
        if has_room {
            open.rows.rotate_memtable()?;
        }
        Ok(has_room)
    }

    /// Writes all memtables to a table, or returns false if a compaction must come first.
    pub fn try_flush(&self) -> Result<bool, Fault> {
        let open = self.open()?;
        let has_room = open.rows.tree.l0_run_count() < LEVEL_0_RUNS_MAX;
        if has_room {
            open.rows.rotate_memtable()?;
            open.rows.tree.flush_active_memtable(open.watermark())?;
        }
        Ok(has_room)
    }

    /// Runs one compaction, if one is due. Its inputs are deleted when the database is reopened.
    pub fn compact_once(&self, table_bytes: u64) -> Result<bool, Fault> {
        let open = self.open()?;
        let before = open.rows.tree.current_version().id();
        open.rows
            .tree
            .compact(Arc::new(Leveled::default().with_table_target_size(table_bytes)), open.watermark())?;
        Ok(open.rows.tree.current_version().id() != before)
    }

    /// Rewrites all tables without their dead rows.
    pub fn compact_all(&self, table_bytes: u64) -> Result<(), Fault> {
        let open = self.open()?;
        Ok(open.rows.tree.major_compact(table_bytes, open.watermark())?)
    }

    pub fn tables_bytes(&self) -> Result<u64, Fault> {
        Ok(self.open()?.rows.disk_space())
    }

    /// Gives an upper bound on what all memtables take as a table.
    pub fn unflushed_bytes(&self) -> Result<u64, Fault> {
        Ok(self.open()?.fjall.write_buffer_size())
    }

    /// Whether the live rows would fit in tables of `bytes_max`. Stops reading once they do not.
    pub fn fits_in(&self, bytes_max: u64) -> Result<bool, Fault> {
        let mut bytes = 0;
        let open = self.open()?;
        for row in open.rows.iter() {
            let (key, value) = row.into_inner()?;
            bytes += (key.len() + value.len()) as u64 + ROW_OVERHEAD_BYTES;
            if bytes > bytes_max {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

fn row_key(key: &[u8]) -> Slice {
    ByteView::fused(ROW_TAG, key).into()
}

/// Gives the options of the keyspace. fjall stores these when the database is created. Its default bloom filters, on
/// every level, answer the lookup of the absent name that precedes each create.
fn keyspace_options() -> KeyspaceCreateOptions {
    KeyspaceCreateOptions::default()
        // Memtables are sealed by the committer, which knows today's memory budget.
        .max_memtable_size(u64::MAX)
        // Most reads happen on a thread that serves calls, and `fits_in` must predict sizes.
        .data_block_compression_policy(CompressionPolicy::disabled())
        // A whole table's filter or index could be too large for the block cache to keep.
        .filter_block_partitioning_policy(PartitioningPolicy::new([false, true]))
        .index_block_partitioning_policy(PartitioningPolicy::new([false, true]))
        .compaction_strategy(Arc::new(Leveled::default().with_table_target_size(TABLE_BYTES)))
}
