//! The sorted tables on the disk: every call into lsm-tree, and its settings.
//!
//! The tree holds the [`Header`] of its last commit under key 0, and each row under 1 followed by its key. Its own
//! memtable stays empty, and nothing reads an earlier state than the latest, so a compaction may drop all others.

use std::fs::File;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use byteview::ByteView;
use lsm_tree::compaction::Leveled;
use lsm_tree::config::{
    BloomConstructionPolicy, CompressionPolicy, FilterPolicy, FilterPolicyEntry, PartitioningPolicy,
};
use lsm_tree::{
    AbstractTree, AnyTree, Cache, Config, DescriptorTable, Guard, InternalValue, SeqNo,
    SequenceNumberCounter, Slice, ValueType,
};
use parking_lot::{MappedRwLockReadGuard, Mutex, RwLock, RwLockReadGuard};

use super::Fault;
use super::memtable::Memtable;
use super::record::Header;
use crate::engine::Row;

pub const HEADER_KEY: &[u8] = &[0];
pub const ROW_TAG: &[u8] = &[1];
/// The tree lies where fjall put it, so that a store of an older format opens in place.
const TREE: &str = "keyspaces/1";
const LATEST: SeqNo = SeqNo::MAX;
const OPEN_TABLES_MAX: usize = 256;

pub struct Tables {
    path: PathBuf,
    cache_bytes: u64,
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
        let tables = Self { path, cache_bytes, open: RwLock::default(), shape: Mutex::default() };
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
        // After a kill or a failure, the latest list of tables may have its name only in the page cache.
        File::open(&self.path)?.sync_all()?;
        let sequence = SequenceNumberCounter::default();
        let tree = self.config(sequence.clone()).open()?;
        sequence.set(tree.get_highest_persisted_seqno().map_or(0, |highest| highest + 1));
        *self.shape.lock() = Shape::of(&tree);
        *open = Some(Open { tree, sequence });
        Ok(())
    }

    fn config(&self, sequence: SequenceNumberCounter) -> Config {
        let filter = |bits| FilterPolicyEntry::Bloom(BloomConstructionPolicy::BitsPerKey(bits));
        Config::new(&self.path, sequence, SequenceNumberCounter::default())
            .use_cache(Arc::new(Cache::with_capacity_bytes(self.cache_bytes)))
            .use_descriptor_table(Some(Arc::new(DescriptorTable::new(OPEN_TABLES_MAX))))
            // Most reads happen on a thread that serves calls, and the search for dead rows must predict sizes.
            .data_block_compression_policy(CompressionPolicy::disabled())
            // The filters answer the lookup of the absent name that precedes each create.
            .filter_policy(FilterPolicy::new([filter(16.0), filter(10.0)]))
            // A whole table's filter or index could be too large for the block cache to keep.
            .filter_block_partitioning_policy(PartitioningPolicy::new([false, true]))
            .index_block_partitioning_policy(PartitioningPolicy::new([false, true]))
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
        }
    }
}

fn row_key(key: &[u8]) -> Slice {
    ByteView::fused(ROW_TAG, key).into()
}
