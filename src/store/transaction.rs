//! One operation's view of the store: its reads, and its changes until they are committed.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Bound;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::engine::{Change, KEY_BYTES_MAX, Key, Row};
use crate::fetch::{Fetched, PageRequest, Requests};
use crate::shards::Pin;
use crate::{Caching, Sequence, Store, StoreError, Version, key_after};

/// The most rows that a transaction reads from the engine directly, in all its attempts. It may hold locks meanwhile.
const DIRECT_READS_MAX: u8 = 4;

#[derive(Clone, Debug)]
pub enum ReadError {
    /// Only the engine knows. The operation must be rolled back, and run again after [`Transaction::fetch`].
    Miss,
    Failed(StoreError),
}

/// A transaction leaves slow reads to [`Self::fetch`], and takes no lock on rows: keeping others off them is its caller's job.
/// It can be used for several attempts, and keeps what it has fetched. From its first fetch until it is dropped, all
/// changes to the store stay in memory, so it must not be kept for long.
pub struct Transaction<'a> {
    store: &'a Store,
    staged: BTreeMap<Key, (Option<Bytes>, Caching)>,
    missing: Requests,
    fetched: Fetched,
    /// The keys that this attempt knows to be unused. No pin covers them, so that holds only until it ends.
    unused: Vec<Key>,
    /// The pin is taken by the first fetch, and keeps `fetched` from going out of date unnoticed.
    pin: Option<Pin<'a>>,
    /// The newest batch that has been read from.
    dependency: Sequence,
    /// The hits are counted here, since all threads share the metric.
    hit_count: u64,
    direct_read_count: u8,
    has_enqueued: bool,
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        if self.hit_count > 0 {
            self.store.metrics.cache_hits.inc_by(self.hit_count);
        }
    }
}

impl<'a> Transaction<'a> {
    pub(crate) fn new(store: &'a Store) -> Self {
        Self {
            store,
            staged: BTreeMap::new(),
            missing: Requests::default(),
            fetched: Fetched::default(),
            unused: Vec::new(),
            pin: None,
            dependency: Sequence::default(),
            hit_count: 0,
            direct_read_count: 0,
            has_enqueued: false,
        }
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<Bytes>, ReadError> {
        self.get_unless(key, || false)
    }

    /// As [`Self::get`]. `was_never_stored` may spare a search of the engine.
    pub fn get_unless(
        &mut self,
        key: &[u8],
        was_never_stored: impl FnOnce() -> bool,
    ) -> Result<Option<Bytes>, ReadError> {
        match self.staged.get(key) {
            Some((value, _)) => Ok(value.clone()),
            None => self.read(key, was_never_stored, false),
        }
    }

    /// The key's value without this transaction's changes.
    pub fn get_stored(&mut self, key: &[u8]) -> Result<Option<Bytes>, ReadError> {
        self.read(key, || false, false)
    }

    /// As [`Self::get_stored`], for a table with short values and keys that end in a rising id, which is read ahead.
    pub fn get_among_neighbours(&mut self, key: &[u8]) -> Result<Option<Bytes>, ReadError> {
        self.read(key, || false, true)
    }

    fn read(
        &mut self,
        key: &[u8],
        was_never_stored: impl FnOnce() -> bool,
        has_neighbours: bool,
    ) -> Result<Option<Bytes>, ReadError> {
        // No such key was ever stored, and an engine may panic on one.
        if key.len() > KEY_BYTES_MAX {
            return Ok(None);
        }
        if let Some(version) = self.store.shards.get(key, was_never_stored) {
            self.hit_count += u64::from(!self.fetched.values.contains_key(key));
            self.depend_on(version.sequence);
            return Ok(version.value);
        }
        match self.fetched.values.get(key) {
            Some(value) => value.clone().map_err(ReadError::Failed),
            None if self.unused.iter().any(|unused| **unused == *key) => Ok(None),
            None => self.read_cold(key, has_neighbours),
        }
    }

    /// Reads a row that only the engine knows, or leaves it to the next fetch.
    fn read_cold(&mut self, key: &[u8], has_neighbours: bool) -> Result<Option<Bytes>, ReadError> {
        let Store { fetcher, shards, .. } = self.store;
        if self.has_missed()
            || self.direct_read_count == DIRECT_READS_MAX
            || !fetcher.admit_direct_read(key, has_neighbours)
        {
            self.missing.keys.insert(key.into(), has_neighbours);
            return Err(ReadError::Miss);
        }
        self.direct_read_count += 1;
        let pin = shards.pin();
        let stored = fetcher.read_directly(key).map_err(ReadError::Failed)?;
        let Some(change) = shards.fill(&pin, key, stored.as_deref()) else { return Ok(stored) };
        self.depend_on(change.sequence);
        Ok(change.value)
    }

    /// The first `limit` rows whose keys have `prefix` and are not below `from`. A scan bypasses the cache, so that
    /// listing a large directory evicts nothing.
    pub fn scan(&mut self, prefix: &[u8], from: &[u8], limit: usize) -> Result<Vec<Row>, ReadError> {
        let from = from.max(prefix);
        if limit == 0 || !from.starts_with(prefix) {
            return Ok(Vec::new());
        }
        let (mut rows, mut next, mut page_rows) = (Vec::new(), Key::from(from), limit);
        loop {
            let is_it = |request: &PageRequest| *request.prefix == *prefix && request.from == next;
            let Some((request, page)) = self.fetched.pages.iter().find(|(request, _)| is_it(request)) else {
                if !self.missing.pages.iter().any(is_it) {
                    self.missing.pages.push(PageRequest {
                        prefix: prefix.into(),
                        from: next,
                        limit: page_rows,
                    });
                }
                return Err(ReadError::Miss);
            };
            let page = page.as_ref().map_err(|error| ReadError::Failed(error.clone()))?;
            let end = page.get(request.limit - 1).map(|(last, _)| Key::from(key_after(last)));
            let dependency = self.merge(page, prefix, (&next, end.as_deref()), limit, &mut rows);
            self.dependency = self.dependency.max(dependency);
            match end {
                // Deletions have hidden rows, and they tend to come in runs.
                Some(end) if rows.len() < limit => (next, page_rows) = (end, request.limit.saturating_mul(2)),
                _ => return Ok(rows),
            }
        }
    }

    /// As [`Self::scan`], for a prefix under which nothing has ever been committed.
    pub fn scan_staged(&self, prefix: &[u8], from: &[u8], limit: usize) -> Vec<Row> {
        let mut rows = Vec::new();
        self.merge(&[], prefix, (from.max(prefix), None), limit, &mut rows);
        rows
    }

    /// Adds the rows from `start` to `end`, for which the engine gave `stored`, until there are `limit`. Gives the
    /// newest batch that they depend on.
    fn merge(
        &self,
        stored: &[Row],
        prefix: &[u8],
        (start, end): (&[u8], Option<&[u8]>),
        limit: usize,
        rows: &mut Vec<Row>,
    ) -> Sequence {
        let mut changes =
            self.store.shards.changes(prefix, start, end, limit.saturating_add(self.staged.len()));
        let staged = self.staged.range::<[u8], _>((Bound::Included(start), Bound::Unbounded));
        for (key, (value, _)) in staged.take_while(|(key, _)| key.starts_with(prefix)) {
            changes.insert(key.clone(), Version { value: value.clone(), sequence: Sequence::default() });
        }
        let (mut stored, mut dependency) = (stored.iter().peekable(), Sequence::default());
        for (key, version) in changes.into_iter().take_while(|(key, _)| end.is_none_or(|end| key[..] < *end))
        {
            while rows.len() < limit
                && let Some(row) = stored.next_if(|(stored, _)| *stored < key)
            {
                rows.push(row.clone());
            }
            if rows.len() == limit {
                break;
            }
            stored.next_if(|(stored, _)| *stored == key);
            // A deletion counts too: the row's absence is as provisional as a new row.
            dependency = dependency.max(version.sequence);
            if let Some(value) = version.value {
                rows.push((key, value));
            }
        }
        rows.extend(stored.take(limit - rows.len()).cloned());
        dependency
    }

    /// Notes a key made of an id that has just been handed out. That spares the first read a search of the engine.
    pub fn note_unused(&mut self, key: &[u8]) {
        self.store.shards.note_unused(key);
        self.unused.push(key.into());
    }

    /// Stages a row. `value` must have an allocation to itself, since it is kept until the commit.
    pub fn put(&mut self, key: &[u8], value: Bytes, caching: Caching) {
        self.staged.insert(key.into(), (Some(value), caching));
    }

    pub fn delete(&mut self, key: &[u8]) {
        self.staged.insert(key.into(), (None, Caching::Skip));
    }

    /// The keys under `prefix` that this attempt has changed, each with whether it has a row now.
    pub fn staged(&self, prefix: &[u8]) -> impl Iterator<Item = (&[u8], bool)> {
        let staged = self.staged.range::<[u8], _>((Bound::Included(prefix), Bound::Unbounded));
        staged
            .take_while(move |(key, _)| key.starts_with(prefix))
            .map(|(key, (value, _))| (&key[..], value.is_some()))
    }

    /// Makes the outcome wait for a commit whose rows have not been read in this attempt.
    pub fn depend_on(&mut self, sequence: Sequence) {
        self.dependency = self.dependency.max(sequence);
    }

    /// The newest batch that this attempt has read from.
    pub fn dependency(&self) -> Sequence {
        self.dependency
    }

    pub fn has_changes(&self) -> bool {
        !self.staged.is_empty()
    }

    pub fn has_missed(&self) -> bool {
        !self.missing.is_empty()
    }

    /// Reads what has been missed from the engine.
    pub async fn fetch(&mut self) {
        let requests = self.begin_fetch();
        let fetched = self.store.fetcher.fetch(requests).await;
        self.end_fetch(fetched);
    }

    pub(crate) fn begin_fetch(&mut self) -> Requests {
        if self.pin.is_none() {
            self.pin = Some(self.store.shards.pin());
        }
        mem::take(&mut self.missing)
    }

    pub(crate) fn end_fetch(&mut self, Fetched { values, pages }: Fetched) {
        for (key, value) in values {
            if let (Ok(value), Some(pin)) = (&value, &self.pin) {
                self.store.shards.fill(pin, &key, value.as_deref());
            }
            self.fetched.values.insert(key, value);
        }
        self.fetched.pages.extend(pages);
    }

    /// Queues the changes as one atomic batch, and shows them to readers. Gives what must be durable before anything
    /// that was read or written may be revealed.
    ///
    /// A key or value beyond the engines' limits is a bug in the caller, and fails the store.
    pub fn commit(&mut self) -> Sequence {
        let sequence = self.enqueue(|| None);
        self.wake_committer();
        sequence
    }

    /// The first half of [`Self::commit`], which [`Self::wake_committer`] must follow. `last_change` runs as the batch takes
    /// its place in the order of commits, and may add a row that all batches write. That row is not cached.
    pub fn enqueue(&mut self, last_change: impl FnOnce() -> Option<Change>) -> Sequence {
        if self.staged.is_empty() {
            return self.roll_back();
        }
        let (mut changes, mut cachings) =
            (Vec::with_capacity(self.staged.len() + 1), SmallVec::<[_; 16]>::new());
        for (key, (value, caching)) in mem::take(&mut self.staged) {
            changes.push(Change { key, value });
            cachings.push(caching);
        }
        let batch = self.store.commits.enqueue(changes, last_change);
        for (index, change) in batch.changes.iter().enumerate() {
            self.store.shards.publish(
                change,
                batch.sequence,
                cachings.get(index).copied().unwrap_or(Caching::Skip),
            );
        }
        self.unused.clear();
        self.dependency = Sequence::default();
        self.has_enqueued = true;
        batch.sequence
    }

    /// Tells the committer of the batch that has been queued, if there is one.
    pub fn wake_committer(&mut self) {
        if mem::take(&mut self.has_enqueued) {
            self.store.note_queued();
        }
    }

    /// Drops the changes. Gives what the reads depended on.
    pub fn roll_back(&mut self) -> Sequence {
        self.staged.clear();
        self.unused.clear();
        let dependency = mem::take(&mut self.dependency);
        if dependency > self.store.commits.last_durable() { dependency } else { Sequence::default() }
    }
}

impl Store {
    /// Reads one row, for a caller that has the store to itself.
    pub async fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.read_alone(|transaction| transaction.get(key)).await
    }

    /// As [`Transaction::scan`], for a caller that has the store to itself.
    pub async fn scan(&self, prefix: &[u8], from: &[u8], limit: usize) -> Result<Vec<Row>, StoreError> {
        self.read_alone(|transaction| transaction.scan(prefix, from, limit)).await
    }

    async fn read_alone<T>(
        &self,
        read: impl Fn(&mut Transaction) -> Result<T, ReadError>,
    ) -> Result<T, StoreError> {
        let mut transaction = self.begin();
        loop {
            match read(&mut transaction) {
                Ok(found) => return Ok(found),
                Err(ReadError::Failed(error)) => return Err(error),
                Err(ReadError::Miss) => transaction.fetch().await,
            }
        }
    }
}
