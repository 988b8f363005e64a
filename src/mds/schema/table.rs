//! A typed table, and the names of one of its rows and of a run of them.

use std::fmt::Debug;
use std::marker::PhantomData;

use bytes::{Buf, Bytes};
use fanfs_layout::FileId;
use fanfs_store::{Caching, key_after};
use fanfs_xdr::Xdr;

use super::key::{Key, KeyOf};
use super::version::{RecordError, Versioning};

/// Which lock a transaction takes for a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    /// The lock of the file whose id begins the key.
    File,
    /// The lock of the object whose id begins the key.
    Object,
    /// A lock of the row's own.
    Row,
    /// No lock: the row is derived from a record whose lock its writer holds.
    Derived,
}

/// What is known of a table apart from its types.
#[derive(Clone, Copy)]
pub struct TableSpec {
    pub prefix: &'static [u8],
    pub guard: Guard,
    pub caching: Caching,
    pub versioning: Versioning,
}

/// A table whose keys are made of `K` and whose records are `V`.
pub struct Table<K, V> {
    spec: TableSpec,
    types: PhantomData<fn(K) -> V>,
}

/// The name of one row, which may or may not exist.
pub struct Row<V> {
    spec: &'static TableSpec,
    key: Key,
    record: PhantomData<fn() -> V>,
}

/// The rows under a prefix, from some key on.
pub struct Rows<V> {
    first: Row<V>,
    prefix_bytes: usize,
}

impl<K, V> Table<K, V> {
    pub const fn new(prefix: &'static [u8], guard: Guard) -> Self {
        Self {
            spec: TableSpec { prefix, guard, caching: Caching::Keep, versioning: Versioning::FIRST },
            types: PhantomData,
        }
    }

    /// Marks a table whose rows are read by scans, or long after they are written. They would only push others
    /// out of the cache.
    pub const fn uncached(mut self) -> Self {
        self.spec.caching = Caching::Skip;
        self
    }

    fn row<P>(&'static self, parts: impl KeyOf<P>) -> Row<V> {
        let mut key = Key::from(self.spec.prefix);
        parts.append_to(&mut key);
        Row { spec: &self.spec, key, record: PhantomData }
    }

    fn rows<P>(&'static self, parts: impl KeyOf<P>) -> Rows<V> {
        let first = self.row(parts);
        Rows { prefix_bytes: first.key.len(), first }
    }

    pub fn at(&'static self, key: impl KeyOf<K>) -> Row<V> {
        self.row(key)
    }

    pub fn all(&'static self) -> Rows<V> {
        self.rows(())
    }

    /// Gives the row with this key, if that is one of this table's.
    pub fn row_of(&'static self, key: &[u8]) -> Option<Row<V>> {
        key.starts_with(self.spec.prefix).then(|| Row {
            spec: &self.spec,
            key: key.into(),
            record: PhantomData,
        })
    }
}

impl<A, B, V> Table<(A, B), V> {
    pub fn under(&'static self, first: impl KeyOf<A>) -> Rows<V> {
        self.rows(first)
    }
}

impl<A, B, C, V> Table<(A, B, C), V> {
    pub fn under(&'static self, first: impl KeyOf<A>) -> Rows<V> {
        self.rows(first)
    }

    pub fn under_both(&'static self, first_two: impl KeyOf<(A, B)>) -> Rows<V> {
        self.rows(first_two)
    }
}

impl<V> Clone for Row<V> {
    fn clone(&self) -> Self {
        self.sibling(&self.key)
    }
}

impl<V> Row<V> {
    pub fn key(&self) -> &Key {
        &self.key
    }

    pub fn spec(&self) -> &'static TableSpec {
        self.spec
    }

    /// Gives the id at this position in the key. It can be read although the record is damaged.
    pub fn number(&self, position: usize) -> Option<u64> {
        self.key.get(self.spec.prefix.len() + 8 * position..)?.try_get_u64().ok()
    }

    /// Gives the file whose id begins the key.
    pub fn file(&self) -> FileId {
        FileId(self.number(0).unwrap_or(0))
    }

    /// Gives the bytes that follow this many ids in the key.
    pub fn text(&self, numbers: usize) -> &[u8] {
        self.key.get(self.spec.prefix.len() + 8 * numbers..).unwrap_or_default()
    }

    /// Gives the row of the same table that has `key`.
    pub fn sibling(&self, key: &[u8]) -> Self {
        Self { spec: self.spec, key: key.into(), record: PhantomData }
    }
}

impl<V: Xdr> Row<V> {
    pub fn encode(&self, record: &V) -> Bytes {
        self.spec.versioning.encode(record)
    }

    pub fn decode(&self, value: Bytes) -> Result<V, RecordError> {
        self.spec.versioning.decode(value)
    }
}

impl<V> Clone for Rows<V> {
    fn clone(&self) -> Self {
        self.from(&self.first)
    }
}

impl<V> Rows<V> {
    /// Gives the same rows, beginning with `row`.
    pub fn from(&self, row: &Row<V>) -> Self {
        Self { first: row.clone(), prefix_bytes: self.prefix_bytes }
    }

    /// Gives the same rows, beginning behind `row`.
    pub fn after(&self, row: &Row<V>) -> Self {
        self.from(&row.sibling(&key_after(&row.key)))
    }

    pub fn prefix(&self) -> &[u8] {
        &self.first.key[..self.prefix_bytes]
    }

    /// Gives the id that follows the prefix in the key of one of the rows.
    pub fn id_in(&self, row: &Row<V>) -> Option<u64> {
        row.key.get(self.prefix_bytes..)?.try_get_u64().ok()
    }

    /// Gives the lowest key that is among the rows.
    pub fn first(&self) -> &Row<V> {
        &self.first
    }

    /// Gives the prefix as a row, whose lock guards them all if it has the id of a file or an object.
    pub fn head(&self) -> Row<V> {
        self.first.sibling(self.prefix())
    }
}
