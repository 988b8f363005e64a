//! The commits that are durable in `fanfs_journal` and have yet to reach `fanfs_rows`.
//!
//! While any session holds an old snapshot, as `pg_dump` does, PostgreSQL keeps every version of a row, and each
//! update of the row visits them all. Nearly every commit changes the same few keys, such as the counters. So a commit
//! only appends a row here, and now and then a *checkpoint* writes the last value of each key to `fanfs_rows`.

use std::collections::BTreeMap;
use std::ops::Bound;

use bytes::Bytes;

use super::connection::{Connection, Fault};
use crate::engine::{Change, GROUP_BYTES_MAX, Key, Row};
use crate::hold::HOLD_KEY;

/// A commit that would take the journal beyond one of these is a checkpoint. They bound its pause, and a takeover's.
pub const COMMITS_MAX: i64 = 1024;
const KEYS_MAX: usize = 8192;
const BYTES_MAX: usize = GROUP_BYTES_MAX;

const LOAD: &str = "
    SELECT number, deleted, keys, contents FROM fanfs_journal
    WHERE number >= (SELECT number FROM fanfs_journal WHERE is_checkpoint ORDER BY number DESC LIMIT 1)
    ORDER BY number";

/// The last value of each key. `None` deletes it.
#[derive(Default)]
pub struct Overlay(BTreeMap<Key, Option<Bytes>>);

#[derive(Default)]
pub struct Journal {
    overlay: Overlay,
    /// The size of all its commits, also where a later one has replaced the value.
    bytes: usize,
    /// The number of the last checkpoint.
    checkpoint: i64,
}

/// Changes as the statements take them.
#[derive(Default)]
pub struct Columns {
    pub deleted: Vec<Vec<u8>>,
    pub keys: Vec<Vec<u8>>,
    pub contents: Vec<Vec<u8>>,
}

impl Columns {
    fn new<'a>(changes: impl IntoIterator<Item = (&'a Key, &'a Option<Bytes>)>) -> Self {
        let mut columns = Self::default();
        for (key, value) in changes {
            match value {
                Some(value) => {
                    columns.keys.push(key.to_vec());
                    columns.contents.push(value.to_vec());
                }
                None => columns.deleted.push(key.to_vec()),
            }
        }
        columns
    }
}

/// How a commit is to be made.
pub enum Plan {
    Append(Columns),
    /// A checkpoint has the journal's changes too. `previous` is the checkpoint before it.
    Checkpoint {
        columns: Columns,
        previous: i64,
    },
}

impl Journal {
    /// Reads the journal, and also gives the number of the last commit. The caller has fenced every other writer.
    pub async fn load(connection: &mut Connection) -> Result<(Self, i64), Fault> {
        let rows = connection.query(LOAD, &[]).await?;
        let (first, last) =
            rows.first().zip(rows.last()).ok_or_else(|| Fault::lasting("fanfs_journal has no checkpoint"))?;
        let (checkpoint, last): (i64, i64) = (first.try_get(0)?, last.try_get(0)?);
        if last - checkpoint + 1 != rows.len() as i64 {
            return Err(Fault::lasting("fanfs_journal lacks a commit"));
        }
        let mut journal = Self { checkpoint, ..Self::default() };
        for row in &rows {
            let column = |index| row.try_get::<_, Vec<&[u8]>>(index);
            let deleted = column(1)?.into_iter().map(|key| (key, None));
            let put = column(2)?.into_iter().zip(column(3)?.into_iter().map(Some));
            for (key, value) in deleted.chain(put) {
                journal.insert(&Change { key: key.into(), value: value.map(Bytes::copy_from_slice) });
            }
        }
        Ok((journal, last))
    }

    fn insert(&mut self, change: &Change) {
        self.bytes += change.bytes();
        self.overlay.0.insert(change.key.clone(), change.value.clone());
    }

    pub fn plan(&self, number: i64, changes: &[&Change]) -> Plan {
        let own = changes.iter().map(|change| (&change.key, &change.value));
        let fits = number - self.checkpoint <= COMMITS_MAX
            && self.overlay.0.len() + changes.len() <= KEYS_MAX
            && self.bytes + changes.iter().map(|change| change.bytes()).sum::<usize>() <= BYTES_MAX;
        // A server that finds commits lost writes the hold straight to the rows, where the journal must not hide it.
        if fits && changes.iter().all(|change| *change.key != *HOLD_KEY) {
            return Plan::Append(Columns::new(own));
        }
        let mut all: BTreeMap<_, _> = self.overlay.0.iter().collect();
        all.extend(own);
        Plan::Checkpoint { columns: Columns::new(all), previous: self.checkpoint }
    }

    pub fn note_appended(&mut self, changes: &[&Change]) {
        changes.iter().for_each(|change| self.insert(change));
    }

    pub fn note_checkpoint(&mut self, number: i64) {
        *self = Self { checkpoint: number, ..Self::default() };
    }

    /// The key's last value in the journal, or `None` if the rows have the answer.
    pub fn get(&self, key: &[u8]) -> Option<Option<Bytes>> {
        self.overlay.0.get(key).cloned()
    }

    /// Gives all of the journal that a scan can need. Take it before reading the rows, or a checkpoint in between would
    /// be missed.
    pub fn range(&self, prefix: &[u8], from: &[u8], limit: usize) -> Overlay {
        let (mut part, mut values) = (BTreeMap::new(), 0);
        for (key, value) in self.overlay.0.range::<[u8], _>((Bound::Included(from), Bound::Unbounded)) {
            if values == limit || !key.starts_with(prefix) {
                break;
            }
            values += usize::from(value.is_some());
            part.insert(key.clone(), value.clone());
        }
        Overlay(part)
    }
}

impl Overlay {
    /// Gives how many rows a scan must read beyond those that it wants.
    pub fn deletions(&self) -> usize {
        self.0.values().filter(|value| value.is_none()).count()
    }

    pub fn lay_over(mut self, rows: Vec<Row>, limit: usize) -> Vec<Row> {
        if self.0.is_empty() {
            return rows;
        }
        for (key, value) in rows {
            self.0.entry(key).or_insert(Some(value));
        }
        self.0.into_iter().filter_map(|(key, value)| Some((key, value?))).take(limit).collect()
    }
}
