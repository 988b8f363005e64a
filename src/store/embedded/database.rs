//! The rows as readers see them: the active memtable, over the sealed one, over the tables.
//!
//! A row only ever moves down that order, and leaves one place after it has reached the next. So a reader that looks
//! from the top finds every commit that had ended when it began, and needs no snapshot.

use std::iter::Peekable;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::RwLock;

use super::Fault;
use super::memtable::{Memtable, Size};
use super::record::Header;
use super::tables::{self, Tables};
use crate::engine::{Change, Row};

pub struct Database {
    memtables: RwLock<Memtables>,
    tables: Tables,
}

#[derive(Clone, Default)]
pub struct Memtables {
    /// Takes the commits of the journal's active file.
    pub active: Arc<Memtable>,
    /// Holds all earlier commits that the tables lack.
    pub sealed: Option<Arc<Memtable>>,
}

impl Database {
    pub fn new(memtables: Memtables, tables: Tables) -> Self {
        Self { memtables: RwLock::new(memtables), tables }
    }

    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    pub fn get(&self, key: &[u8]) -> Result<Option<Bytes>, Fault> {
        let memtables = self.memtables.read();
        let changed = memtables.active.get(key).or_else(|| memtables.sealed.as_ref()?.get(key));
        drop(memtables);
        changed.map_or_else(|| self.tables.get(key), Ok)
    }

    /// Gives the rows whose keys have `prefix`, from the key `from` on.
    pub fn walk(
        &self,
        prefix: &[u8],
        from: &[u8],
    ) -> Result<impl Iterator<Item = Result<Row, Fault>>, Fault> {
        let Memtables { active, sealed } = self.memtables.read().clone();
        let sealed = sealed.into_iter().flat_map(|sealed| sealed.walk(prefix, from));
        Ok(overlay(active.walk(prefix, from), overlay(sealed, self.tables.walk(prefix, from)?)))
    }

    pub fn apply(&self, header: Header, changes: &[&Change]) {
        self.memtables.read().active.apply(header, changes.iter().map(|&change| change.clone()));
    }

    pub fn active_size(&self) -> Size {
        self.memtables.read().active.size()
    }

    pub fn has_sealed(&self) -> bool {
        self.memtables.read().sealed.is_some()
    }

    /// Begins a new memtable. The one that was sealed before must have been flushed.
    pub fn seal(&self) {
        let memtables = &mut *self.memtables.write();
        assert!(memtables.sealed.is_none(), "a sealed memtable is kept until it is in a table");
        let successor = Arc::new(memtables.active.successor());
        memtables.sealed = Some(std::mem::replace(&mut memtables.active, successor));
    }

    /// Moves the sealed memtable into a table.
    pub fn flush(&self) -> Result<(), Fault> {
        let Some(sealed) = self.memtables.read().sealed.clone() else { return Ok(()) };
        self.tables.flush(&sealed)?;
        self.memtables.write().sealed = None;
        Ok(())
    }

    /// Gives about what the oldest memtable will take as a table.
    pub fn next_flush_bytes(&self) -> u64 {
        let memtables = self.memtables.read();
        tables::bytes_for(memtables.sealed.as_ref().unwrap_or(&memtables.active).size())
    }

    /// Whether the live rows would fit in tables of `bytes_max`. Stops reading once they do not.
    pub fn fits_in(&self, bytes_max: u64) -> Result<bool, Fault> {
        let mut size = Size::default();
        for row in self.walk(b"", b"")? {
            let (key, value) = row?;
            size.row_count += 1;
            size.data_bytes += (key.len() + value.len()) as u64;
            if tables::bytes_for(size) > bytes_max {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Gives `rows` as they are after `changes`. Both are in the order of their keys.
fn overlay(
    changes: impl Iterator<Item = Change>,
    rows: impl Iterator<Item = Result<Row, Fault>>,
) -> impl Iterator<Item = Result<Row, Fault>> {
    let (mut changes, mut rows) = (changes.peekable(), rows.peekable());
    std::iter::from_fn(move || next_row(&mut changes, &mut rows))
}

fn next_row(
    changes: &mut Peekable<impl Iterator<Item = Change>>,
    rows: &mut Peekable<impl Iterator<Item = Result<Row, Fault>>>,
) -> Option<Result<Row, Fault>> {
    loop {
        let is_first = |change: &Change| match rows.peek() {
            Some(Ok((key, _))) => change.key <= *key,
            Some(Err(_)) => false,
            None => true,
        };
        let Some(change) = changes.next_if(is_first) else { return rows.next() };
        rows.next_if(|row| row.as_ref().is_ok_and(|(key, _)| *key == change.key));
        if let Some(value) = change.value {
            return Some(Ok((change.key, value)));
        }
    }
}
