//! The sorted tables on the disk: every call into lsm-tree, and its settings.
//!
//! The tree holds the [`Header`] of its last commit under key 0, and each row under 1 followed by its key. Its own
//! memtable stays empty, and nothing reads an earlier state than the latest, so a compaction may drop all others.
//!
//! A cold read is quickest if each table's filter and index stay in memory, whole. So tables are written that way until
//! those take half of the cache. From then on they are written in partitions, which are cached like any other block.

use std::fs::File;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use byteview::ByteView;
use lsm_tree::compaction::Leveled;
use lsm_tree::config::{
    BlockSizePolicy, BloomConstructionPolicy, CompressionPolicy, FilterPolicy, FilterPolicyEntry,
    HashRatioPolicy, PartitioningPolicy, PinningPolicy, RestartIntervalPolicy,
};
use lsm_tree::{
    AbstractTree, AnyTree, Cache, Config, DescriptorTable, Guard, InternalValue, SeqNo,
    SequenceNumberCounter, Slice, ValueType,
};
use parking_lot::{MappedRwLockReadGuard, Mutex, RwLock, RwLockReadGuard};

use super::Fault;
use super::memtable::{Memtable, Size};
use super::record::Header;
use crate::engine::Row;

pub const HEADER_KEY: &[u8] = &[0];
pub const ROW_TAG: &[u8] = &[1];
/// The tree lies where fjall put it, so that a store of an older format opens in place.
const TREE: &str = "keyspaces/1";
const LATEST: SeqNo = SeqNo::MAX;
const OPEN_TABLES_MAX: usize = 256;
/// A cold read copies and checks a whole block. Smaller ones would cost more in their index than they save.
const BLOCK_BYTES: u32 = 2048;
/// Within a block, a hash of the key leads to a run of this many rows, which is searched in order.
const RUN_ROWS: u8 = 4;
const HASH_BUCKETS_PER_ROW: f32 = 2.0;
/// What a table spends on a row beside its key and value: lengths, sequence, hash and filter.
const ROW_OVERHEAD_BYTES: u64 = 8;
/// What it spends on a block: header, trailer and the entry in the index.
const BLOCK_OVERHEAD_BYTES: u64 = 112;

pub struct Tables {
    path: PathBuf,
    /// The limit for the block cache, and again for whole filters and indexes.
    half_cache_bytes: u64,
    writes_partitions: AtomicBool,
    open: RwLock<Option<Open>>,
    /// A copy of the tree's shape, since the tree's own lock is held during syncs.
    shape: Mutex<Shape>,
}

struct Open {
    tree: AnyTree,
    /// Each flush numbers its rows from this counter, so that they prevail over those of earlier ones.
    sequence: SequenceNumberCounter,
}

#[derive(Clone, Copy, Default)]
pub struct Shape {
    /// Rises with each flush and each compaction.
    version: u64,
    pub bytes: u64,
    /// The flushes that have not been merged yet. A read searches each of them.
    pub level_0_run_count: usize,
    /// The size of the filters and indexes that stay in memory.
    pinned_bytes: u64,
}

impl Tables {
    pub fn exist(database: &Path) -> Result<bool, Fault> {
        Ok(database.join(TREE).join("current").try_exists()?)
    }

    /// Whether anything has ever been flushed.
    pub fn have_rows(database: &Path) -> Result<bool, Fault> {
        let tables = database.join(TREE).join("tables");
        Ok(tables.try_exists()? && tables.read_dir()?.next().is_some())
    }

    /// Opens the tree, or creates it.
    pub fn open(database: &Path, cache_bytes: u64) -> Result<Self, Fault> {
        let path = database.join(TREE);
        std::fs::create_dir_all(&path)?;
        let tables = Self {
            path,
            half_cache_bytes: cache_bytes / 2,
            writes_partitions: false.into(),
            open: RwLock::default(),
            shape: Mutex::default(),
        };
        tables.reopen()?;
        for directory in tables.path.ancestors().take_while(|directory| directory.starts_with(database)) {
            File::open(directory)?.sync_all()?;
        }
        Ok(tables)
    }

    /// Closes and opens the tree, which deletes what a failed flush or compaction has left. Readers wait meanwhile.
    pub fn reopen(&self) -> Result<(), Fault> {
        let mut open = self.open.write();
        *open = None;
        self.writes_partitions.store(self.has_pinned_enough(), Ordering::Relaxed);
        // After a kill or a failure, the latest list of tables may have its name only in the page cache.
        File::open(&self.path)?.sync_all()?;
        let sequence = SequenceNumberCounter::default();
        let tree = self.config(sequence.clone()).open()?;
        sequence.set(tree.get_highest_persisted_seqno().map_or(0, |highest| highest + 1));
        *self.shape.lock() = Shape::of(&tree);
        *open = Some(Open { tree, sequence });
        Ok(())
    }

    fn has_pinned_enough(&self) -> bool {
        self.shape().pinned_bytes > self.half_cache_bytes
    }

    /// Whether the tree must be reopened before the next compaction, so that it goes over to partitions.
    pub fn needs_partitions(&self) -> bool {
        !self.writes_partitions.load(Ordering::Relaxed) && self.has_pinned_enough()
    }

    fn config(&self, sequence: SequenceNumberCounter) -> Config {
        let filter = |bits| FilterPolicyEntry::Bloom(BloomConstructionPolicy::BitsPerKey(bits));
        // Level 0 is small and is searched by every read, so it is never in partitions.
        let partitioning = PartitioningPolicy::new([false, self.writes_partitions.load(Ordering::Relaxed)]);
        Config::new(&self.path, sequence, SequenceNumberCounter::default())
            .use_cache(Arc::new(Cache::with_capacity_bytes(self.half_cache_bytes)))
            .use_descriptor_table(Some(Arc::new(DescriptorTable::new(OPEN_TABLES_MAX))))
            // Most reads happen on a thread that serves calls, and the search for dead rows must predict sizes.
            .data_block_compression_policy(CompressionPolicy::disabled())
            .data_block_size_policy(BlockSizePolicy::all(BLOCK_BYTES))
            .data_block_restart_interval_policy(RestartIntervalPolicy::all(RUN_ROWS))
            .data_block_hash_ratio_policy(HashRatioPolicy::all(HASH_BUCKETS_PER_ROW))
            // The filters answer the lookup of the absent name that precedes each create.
            .filter_policy(FilterPolicy::new([filter(16.0), filter(10.0)]))
            .filter_block_partitioning_policy(partitioning.clone())
            .index_block_partitioning_policy(partitioning)
            // A whole filter or index could be too large for the block cache to keep.
            .filter_block_pinning_policy(PinningPolicy::all(true))
            .index_block_pinning_policy(PinningPolicy::all(true))
    }

    fn lock(&self) -> Result<MappedRwLockReadGuard<'_, Open>, Fault> {
        RwLockReadGuard::try_map(self.open.read(), Option::as_ref).map_err(|_| Fault::Closed)
    }

    pub fn shape(&self) -> Shape {
        *self.shape.lock()
    }

    /// Brings the shape up to date. A flush and a compaction may do so at once.
    fn note_shape(&self, tree: &AnyTree) {
        let (new, mut shape) = (Shape::of(tree), self.shape.lock());
        if new.version > shape.version {
            *shape = new;
        }
    }

    pub fn header(&self) -> Result<Option<Header>, Fault> {
        Ok(self.lock()?.tree.get(HEADER_KEY, LATEST)?.and_then(|value| Header::decode(&value)))
    }

    /// Values are copied, since the tree's own keep a whole block alive.
    pub fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Fault> {
        Ok(self.lock()?.tree.get(row_key(key), LATEST)?.map(|value| Bytes::copy_from_slice(&value)))
    }

    /// Gives the rows whose keys have `prefix`, from the key `from` on.
    pub fn walk(
        &self,
        prefix: &[u8],
        from: &[u8],
    ) -> Result<impl Iterator<Item = Result<Row, Fault>>, Fault> {
        let (_, end) = lsm_tree::util::prefix_to_range(&row_key(prefix));
        let open = self.lock()?;
        let rows = open.tree.range((Bound::Included(row_key(from)), end), LATEST, None);
        Ok(rows.map(move |row| {
            // The tree must not be reopened under the walk.
            let _ = &open;
            let (key, value) = row.into_inner()?;
            Ok((key[ROW_TAG.len()..].into(), Bytes::copy_from_slice(&value)))
        }))
    }

    /// Adds the memtable's rows and header to the tree, durably and all at once.
    pub fn flush(&self, memtable: &Memtable) -> Result<(), Fault> {
        let Open { tree, sequence } = &*self.lock()?;
        let sequence = sequence.next();
        let item = |key: Slice, value: Option<&[u8]>| match value {
            Some(value) => Ok(InternalValue::from_components(key, value, sequence, ValueType::Value)),
            None => Ok(InternalValue::new_tombstone(key, sequence)),
        };
        let written = memtable.read_all(|header, rows| {
            let mut encoded = [0; Header::BYTES];
            header.encode(&mut encoded[..]);
            let rows = rows.iter().map(|(key, value)| item(row_key(key), value.as_deref()));
            tree.flush_to_tables([item(HEADER_KEY.into(), Some(&encoded))].into_iter().chain(rows))
        })?;
        let (tables, _) = written.expect("the header alone makes a table");
        tree.register_tables(&tables, None, None, &[], LATEST)?;
        self.note_shape(tree);
        Ok(())
    }

    /// Runs one compaction, if one is due, and says whether the tree has changed.
    pub fn compact_once(&self, table_bytes: u64) -> Result<bool, Fault> {
        let (before, tree) = (self.shape().version, &self.lock()?.tree);
        tree.compact(Arc::new(Leveled::default().with_table_target_size(table_bytes)), LATEST)?;
        self.note_shape(tree);
        Ok(self.shape().version != before)
    }

    /// Rewrites all tables without their dead rows.
    pub fn compact_all(&self, table_bytes: u64) -> Result<(), Fault> {
        let tree = &self.lock()?.tree;
        tree.major_compact(table_bytes, LATEST)?;
        self.note_shape(tree);
        Ok(())
    }
}

impl Shape {
    fn of(tree: &AnyTree) -> Self {
        let version = tree.current_version();
        Self {
            version: version.id(),
            bytes: version.iter_levels().map(|level| level.size()).sum(),
            level_0_run_count: version.l0().run_count(),
            pinned_bytes: (tree.pinned_filter_size() + tree.pinned_block_index_size()) as u64,
        }
    }
}

/// Gives about what rows of this size take as tables.
pub fn bytes_for(Size { row_count, data_bytes }: Size) -> u64 {
    let rows_bytes = data_bytes + row_count * ROW_OVERHEAD_BYTES;
    rows_bytes + row_count.min(data_bytes.div_ceil(BLOCK_BYTES.into())) * BLOCK_OVERHEAD_BYTES
}

fn row_key(key: &[u8]) -> Slice {
    ByteView::fused(ROW_TAG, key).into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Change;

    const ROWS: u32 = 20_000;

    fn key(number: u32) -> [u8; 8] {
        xxhash_rust::xxh3::xxh3_64(&number.to_be_bytes()).to_be_bytes()
    }

    fn fill(tables: &Tables, value_bytes: usize) -> Size {
        let (memtable, value) = (Memtable::default(), Bytes::from(vec![0; value_bytes]));
        let changes = (0..ROWS).map(|number| Change { key: key(number).into(), value: Some(value.clone()) });
        memtable.apply(Header::default(), changes);
        tables.flush(&memtable).unwrap();
        tables.compact_all(1 << 20).unwrap();
        memtable.size()
    }

    #[test]
    fn filters_and_indexes_stay_whole_in_memory_only_while_they_fit() {
        for (cache_bytes, fits) in [(1 << 20, true), (32 << 10, false)] {
            let directory = tempfile::tempdir().unwrap();
            let tables = Tables::open(directory.path(), cache_bytes).unwrap();
            fill(&tables, 100);
            assert_eq!(tables.needs_partitions(), !fits);
            tables.reopen().unwrap();
            tables.compact_all(1 << 20).unwrap();
            assert!(!tables.needs_partitions() && tables.shape().pinned_bytes <= cache_bytes / 2);
            assert_eq!(tables.shape().pinned_bytes > ROWS.into(), fits);
            assert!(
                (0..2 * ROWS)
                    .step_by(97)
                    .all(|number| tables.get(&key(number)).unwrap().is_some() == (number < ROWS))
            );
        }
    }

    #[test]
    fn the_size_of_tables_is_predicted_to_a_tenth() {
        for value_bytes in [30, 220, 1000] {
            let directory = tempfile::tempdir().unwrap();
            let tables = Tables::open(directory.path(), 1 << 20).unwrap();
            let (predicted, bytes) = (bytes_for(fill(&tables, value_bytes)), tables.shape().bytes);
            assert!(predicted.abs_diff(bytes) < bytes / 10, "{predicted} for {bytes}");
        }
    }
}
