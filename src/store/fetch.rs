//! Reading from the engine what a transaction has missed, while that holds no lock.
//!
//! While a local engine answers from this machine's memory, a few single rows are read directly instead, since running
//! the transaction again would cost as much as the read.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::sync::Semaphore;

use crate::engine::{Distance, Engine, Key, READERS_MAX, Row};
use crate::neighbours::{NEIGHBOURS_MAX, Run};
use crate::{StoreError, key_after};

/// The most rows that are asked of the engine at once.
const PAGE_ROWS_MAX: usize = 4096;
/// A fetch that takes longer has waited for a disk. Handing one to another thread costs a tenth of this.
const QUICK_FETCH_MAX: Duration = Duration::from_micros(500);
/// A fetch that takes no longer was answered from memory: even a fast drive needs more.
const CACHED_FETCH_MAX: Duration = Duration::from_micros(50);

/// The first `limit` rows whose keys have `prefix`, from the key `from` on.
pub struct PageRequest {
    pub prefix: Key,
    pub from: Key,
    pub limit: usize,
}

/// What a transaction has missed.
#[derive(Default)]
pub struct Requests {
    /// Each key, and whether its neighbours are worth reading ahead.
    pub keys: BTreeMap<Key, bool>,
    pub pages: Vec<PageRequest>,
}

/// What the engine has answered.
#[derive(Default)]
pub struct Fetched {
    pub values: BTreeMap<Key, Result<Option<Bytes>, StoreError>>,
    pub pages: Vec<(PageRequest, Result<Vec<Row>, StoreError>)>,
}

pub struct Fetcher {
    engine: Arc<dyn Engine>,
    run: Mutex<Run>,
    readers: Arc<Semaphore>,
    /// The last fetch has waited for a disk, so the next one is not made on a thread that serves calls.
    was_slow: AtomicBool,
    /// The engine is local and has answered the last fetch from memory, so the next row may be read directly.
    was_cached: AtomicBool,
    misses: IntCounter,
}

impl Requests {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.pages.is_empty()
    }
}

impl Fetcher {
    pub fn new(engine: Arc<dyn Engine>, misses: IntCounter) -> Self {
        Self {
            was_cached: (engine.distance() == Distance::Local).into(),
            engine,
            run: Mutex::default(),
            readers: Semaphore::new(READERS_MAX).into(),
            was_slow: false.into(),
            misses,
        }
    }

    pub async fn fetch(self: &Arc<Self>, requests: Requests) -> Fetched {
        match self.engine.distance() {
            Distance::Local if !self.was_slow.load(Ordering::Relaxed) => self.read_timed(requests),
            Distance::Local | Distance::Remote => {
                let (permit, fetcher) = (self.readers.clone().acquire_owned().await, self.clone());
                let read = move || {
                    // The thread holds the permit, since it reads on if this future is dropped.
                    let _permit = permit;
                    fetcher.read_timed(requests)
                };
                match tokio::task::spawn_blocking(read).await {
                    Ok(fetched) => fetched,
                    // The runtime is ending, and this task with it.
                    Err(error) if error.is_cancelled() => std::future::pending().await,
                    Err(error) => std::panic::resume_unwind(error.into_panic()),
                }
            }
            Distance::Simulated(delay) => {
                let fetched = self.read(requests);
                if !delay.is_zero() {
                    tokio::time::sleep(delay).await;
                }
                fetched
            }
        }
    }

    /// Gives the engine's first `limit` rows from the key `from` on, without the uncommitted changes.
    pub async fn fetch_rows(self: &Arc<Self>, from: Vec<u8>, limit: usize) -> Result<Vec<Row>, StoreError> {
        let request = PageRequest { prefix: Key::default(), from: from.into(), limit };
        let mut fetched = self.fetch(Requests { keys: BTreeMap::new(), pages: vec![request] }).await;
        let (_, rows) = fetched.pages.pop().expect("each request is answered");
        rows
    }

    /// Gives each key, and whether to read ahead from it. The lock is taken once, so that other threads' misses cannot
    /// break up a run among these.
    fn find_runs(&self, keys: BTreeMap<Key, bool>) -> Vec<(Key, bool)> {
        let (mut run, mut marked) = (self.run.lock(), Vec::with_capacity(keys.len()));
        for (key, has_neighbours) in keys {
            let mut completes_run = false;
            if has_neighbours {
                completes_run = run.note_miss(&key);
            }
            marked.push((key, completes_run));
        }
        marked
    }

    fn read_timed(&self, requests: Requests) -> Fetched {
        let began = Instant::now();
        let fetched = self.read(requests);
        self.note_time(began.elapsed());
        fetched
    }

    fn note_time(&self, time: Duration) {
        let was_cached = time <= CACHED_FETCH_MAX && self.engine.distance() == Distance::Local;
        // All threads read the flags, which seldom change.
        for (flag, value) in [(&self.was_slow, time > QUICK_FETCH_MAX), (&self.was_cached, was_cached)] {
            if flag.load(Ordering::Relaxed) != value {
                flag.store(value, Ordering::Relaxed);
            }
        }
    }

    /// Says whether to use [`Self::read_directly`] for this key. A key that completes a run is left to a fetch, which
    /// reads ahead.
    pub fn admit_direct_read(&self, key: &[u8], has_neighbours: bool) -> bool {
        if !self.was_cached.load(Ordering::Relaxed) {
            return false;
        }
        if has_neighbours {
            let mut run = self.run.lock();
            if run.would_complete(key) {
                return false;
            }
            run.note_miss(key);
        }
        true
    }

    pub fn read_directly(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.misses.inc();
        let began = Instant::now();
        let value = self.engine.get(key);
        self.note_time(began.elapsed());
        value
    }

    /// Blocks until the engine has answered.
    pub fn read(&self, Requests { keys, pages }: Requests) -> Fetched {
        let (mut fetched, mut single) = (Fetched::default(), Vec::new());
        for (key, completes_run) in self.find_runs(keys) {
            if fetched.values.contains_key(&key) {
                continue;
            }
            self.misses.inc();
            if completes_run {
                // If this fails, the key is read by itself below, which reports its own error.
                let rows = self.engine.scan(&key[..key.len() - 1], &key, NEIGHBOURS_MAX).unwrap_or_default();
                fetched.values.extend(rows.into_iter().map(|(key, value)| (key, Ok(Some(value)))));
            }
            if !fetched.values.contains_key(&key) {
                single.push(key);
            }
        }
        if !single.is_empty() {
            let values = self.engine.get_many(&single);
            fetched.values.extend(single.into_iter().zip(values));
        }
        for request in pages {
            let rows = self.read_page(&request);
            fetched.pages.push((request, rows));
        }
        fetched
    }

    fn read_page(&self, PageRequest { prefix, from, limit }: &PageRequest) -> Result<Vec<Row>, StoreError> {
        let mut rows = self.engine.scan(prefix, from, PAGE_ROWS_MAX.min(*limit))?;
        while rows.len() < *limit
            && rows.len().is_multiple_of(PAGE_ROWS_MAX)
            && let Some((last, _)) = rows.last()
        {
            let more = self.engine.scan(prefix, &key_after(last), PAGE_ROWS_MAX.min(limit - rows.len()))?;
            if more.is_empty() {
                break;
            }
            rows.extend(more);
        }
        Ok(rows)
    }
}
