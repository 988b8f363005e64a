//! Prefix scans: a three-way merge of staged changes, uncommitted changes and the engine's rows.
//!
//! A scan visits only the keys up to its last row and bypasses the cache, so that listing a large
//! folder evicts nothing.

use std::collections::VecDeque;
use std::ops::Bound;

use super::engine::{Engine, Row};
use super::{Store, StoreError, key_after};

/// The most rows fetched from the engine at once.
const PAGE_ROWS_MAX: usize = 4096;
const USUAL_ROWS: usize = 128;

impl Store {
    /// The first `limit` rows whose keys have `prefix` and are not below `from`.
    pub fn scan(&mut self, prefix: &[u8], from: &[u8], limit: usize) -> Result<Vec<Row>, StoreError> {
        let from = from.max(prefix);
        let mut rows = Vec::with_capacity(limit.min(USUAL_ROWS));
        if !from.starts_with(prefix) {
            return Ok(rows);
        }
        let range = (Bound::Included(from), Bound::Unbounded);
        let mut staged =
            self.staged.range::<[u8], _>(range).take_while(|(key, _)| key.starts_with(prefix)).peekable();
        let mut uncommitted = self
            .uncommitted
            .since(self.commits.last_durable())
            .range::<[u8], _>(range)
            .take_while(|(key, _)| key.starts_with(prefix))
            .peekable();
        let mut stored = Pages::new(&*self.engine, prefix, from, limit);

        while rows.len() < limit {
            let changed = staged
                .peek()
                .map(|&(key, _)| key)
                .into_iter()
                .chain(uncommitted.peek().map(|&(key, _)| key))
                .min();
            let Some(key) = changed else {
                let Some(row) = stored.next_if(|_| true)? else { break };
                rows.push(row);
                continue;
            };
            // A stored row with the changed key itself is out of date, and is dropped here.
            if let Some(row) = stored.next_if(|stored| stored <= &key[..])?
                && row.0 != *key
            {
                rows.push(row);
                continue;
            }
            let mut value = None;
            if let Some((_, version)) = uncommitted.next_if(|&(other, _)| other == key) {
                // A deletion counts too: the row's absence is as provisional as a new row.
                self.dependency = self.dependency.max(version.sequence);
                value = version.value.as_ref();
            }
            if let Some((_, staged)) = staged.next_if(|&(other, _)| other == key) {
                value = staged.value.as_ref();
            }
            rows.extend(value.map(|value| (key.clone(), value.clone())));
        }
        Ok(rows)
    }
}

/// The engine's rows, fetched as they are needed.
struct Pages<'a> {
    engine: &'a dyn Engine,
    prefix: &'a [u8],
    /// Where the next page starts; `None` after the last.
    from: Option<Vec<u8>>,
    page_rows: usize,
    rows: VecDeque<Row>,
}

impl<'a> Pages<'a> {
    fn new(engine: &'a dyn Engine, prefix: &'a [u8], from: &[u8], limit: usize) -> Self {
        let page_rows = limit.clamp(1, PAGE_ROWS_MAX);
        Self { engine, prefix, from: Some(from.to_vec()), page_rows, rows: VecDeque::new() }
    }

    fn next_if(&mut self, wanted: impl FnOnce(&[u8]) -> bool) -> Result<Option<Row>, StoreError> {
        if self.rows.is_empty()
            && let Some(from) = self.from.take()
        {
            let page = self.engine.scan(self.prefix, &from, self.page_rows)?;
            self.from = page.get(self.page_rows - 1).map(|(last, _)| key_after(last));
            // A further page means that deletions hid rows, and they tend to come in runs.
            self.page_rows = (self.page_rows * 2).min(PAGE_ROWS_MAX);
            self.rows = page.into();
        }
        Ok(self.rows.pop_front_if(|(key, _)| wanted(key)))
    }
}
