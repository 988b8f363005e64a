//! The last change to each key that is in a journal and not yet in a table.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::RwLock;

use super::record::Header;
use crate::engine::{Change, Key};

/// What a row costs in memory beside its key and value: its half-empty node, and the counts of references.
const ROW_OVERHEAD_BYTES: u64 = 128;
/// A walk copies this many changes each time that it takes the lock, so that it never holds up a commit for long.
const WALK_STEP_CHANGES: usize = 32;

#[derive(Default)]
pub struct Memtable(RwLock<Contents>);

#[derive(Default)]
struct Contents {
    rows: BTreeMap<Key, Option<Bytes>>,
    /// The header of the last commit.
    header: Header,
    data_bytes: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Size {
    pub row_count: u64,
    /// The length of all keys and values.
    pub data_bytes: u64,
}

impl Size {
    pub fn memory_bytes(self) -> u64 {
        self.data_bytes + self.row_count * ROW_OVERHEAD_BYTES
    }
}

impl Memtable {
    /// Gives an empty memtable for the commits after this one's.
    pub fn successor(&self) -> Self {
        Self(RwLock::new(Contents { header: self.0.read().header, ..Contents::default() }))
    }

    pub fn apply(&self, header: Header, changes: impl Iterator<Item = Change>) {
        let contents = &mut *self.0.write();
        contents.header = header;
        for change in changes {
            contents.data_bytes += change.bytes() as u64;
            let key_bytes = change.key.len();
            if let Some(replaced) = contents.rows.insert(change.key, change.value) {
                contents.data_bytes -= (key_bytes + replaced.map_or(0, |value| value.len())) as u64;
            }
        }
    }

    /// Gives `None` if the key has not changed, and `Some(None)` if it was deleted.
    pub fn get(&self, key: &[u8]) -> Option<Option<Bytes>> {
        self.0.read().rows.get(key).cloned()
    }

    pub fn size(&self) -> Size {
        let contents = self.0.read();
        Size { row_count: contents.rows.len() as u64, data_bytes: contents.data_bytes }
    }

    /// Shows the header and all rows to `reader`. A commit would wait for it, so the memtable should be sealed.
    pub fn read_all<T>(&self, reader: impl FnOnce(Header, &BTreeMap<Key, Option<Bytes>>) -> T) -> T {
        let contents = self.0.read();
        reader(contents.header, &contents.rows)
    }

    /// Gives the changes whose keys have `prefix`, from the key `from` on. It may see commits that come meanwhile.
    pub fn walk(self: Arc<Self>, prefix: &[u8], from: &[u8]) -> impl Iterator<Item = Change> {
        let mut start = Some(Bound::Included(Key::from(from)));
        let take_step = move || {
            let contents = self.0.read();
            let rows = contents.rows.range((start.take()?, Bound::Unbounded));
            let rows = rows.take_while(|(key, _)| key.starts_with(prefix)).take(WALK_STEP_CHANGES);
            let step =
                Vec::from_iter(rows.map(|(key, value)| Change { key: key.clone(), value: value.clone() }));
            start = step.get(WALK_STEP_CHANGES - 1).map(|last| Bound::Excluded(last.key.clone()));
            Some(step)
        };
        std::iter::from_fn(take_step).flatten()
    }
}
