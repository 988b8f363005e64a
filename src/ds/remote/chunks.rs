//! Aligned pieces of objects in buckets, each downloaded once for all who want it, and kept for a short while.
//!
//! A download is a task of its own, so it goes on when its reader gives up, and a slow bucket is still read.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fanfs_control::{RemoteCopy, RemoteFault};
use fanfs_remote::FRAME_BYTES;
use fanfs_rt::rng::HashMap;
use fanfs_rt::task;
use futures_util::FutureExt;
use futures_util::future::{self, BoxFuture, Shared};
use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep};

use super::{DOWNLOADS_MAX, Gateway, Remote, take};

pub const CHUNK_BYTES: u64 = 4 << 20;
const READAHEAD_CHUNKS: u64 = 8;
/// The size of the cache, in whole chunks.
const KEPT_CHUNKS_MAX: u64 = 128;
/// What a chunk costs besides its bytes.
const OVERHEAD_BYTES: usize = 4096;
/// How long a chunk is kept: long enough for the copy that the metadata server orders after a first read.
const KEEP_FOR: Duration = Duration::from_secs(60);

type Key = (Arc<RemoteCopy>, u64);
type Download = Shared<BoxFuture<'static, Result<Bytes, RemoteFault>>>;

pub struct Chunks {
    chunk_bytes: u64,
    state: Mutex<State>,
}

impl Chunks {
    pub fn new(chunk_bytes: u64) -> Self {
        assert!(chunk_bytes.is_multiple_of(FRAME_BYTES), "a frame is checked as a whole");
        Self { chunk_bytes, state: Mutex::default() }
    }
}

#[derive(Default)]
struct State {
    arriving: HashMap<Key, Download>,
    /// The cached chunks, in the order of their last use and with its time.
    kept: LinkedHashMap<Key, (Bytes, Instant)>,
    kept_bytes: usize,
    is_swept: bool,
}

impl State {
    fn has(&self, key: &Key) -> bool {
        self.kept.contains_key(key) || self.arriving.contains_key(key)
    }

    fn get(&mut self, key: &Key) -> Option<Download> {
        let Some((data, used_at)) = self.kept.to_back(key) else { return self.arriving.get(key).cloned() };
        *used_at = Instant::now();
        Some(future::ok(data.clone()).boxed().shared())
    }

    fn trim(&mut self, chunk_bytes: u64) {
        while let Some((_, (data, used_at))) = self.kept.front()
            && (self.kept_bytes as u64 > KEPT_CHUNKS_MAX * chunk_bytes || used_at.elapsed() >= KEEP_FOR)
        {
            self.kept_bytes -= data.len() + OVERHEAD_BYTES;
            self.kept.pop_front();
        }
    }
}

impl Gateway {
    /// Reads `range` through the cache. It copies the bytes, or a short reply that waits to be sent would keep a whole
    /// chunk alive.
    pub(super) async fn read_chunks(
        self: &Arc<Self>,
        remote: &Remote,
        range: Range<u64>,
    ) -> Result<Bytes, RemoteFault> {
        let chunk_bytes = self.chunks.chunk_bytes;
        let mut data = Vec::new();
        for index in range.start / chunk_bytes..range.end.div_ceil(chunk_bytes) {
            let found = self.chunks.state.lock().get(&(remote.copy.clone(), index));
            let download = match found {
                Some(download) => download,
                None => self.download(remote, index, take(&remote.lane.downloads, 1).await),
            };
            self.read_ahead(remote, index);
            let (chunk, start) = (download.await?, index * chunk_bytes);
            let end = chunk.len().min((range.end - start) as usize);
            data.extend_from_slice(&chunk[range.start.saturating_sub(start) as usize..end]);
        }
        Ok(data.into())
    }

    /// Downloads ahead of a reader that seems to go on in order. It leaves a part of the source's downloads to those
    /// that wait.
    fn read_ahead(self: &Arc<Self>, remote: &Remote, index: u64) {
        let chunk_bytes = self.chunks.chunk_bytes;
        let has = |index| self.chunks.state.lock().has(&(remote.copy.clone(), index));
        let count = match index.checked_sub(1) {
            None => 1,
            Some(previous) if has(previous) => READAHEAD_CHUNKS,
            Some(_) => 0,
        };
        let end = remote.copy.length.div_ceil(chunk_bytes).min(index + 1 + count);
        let downloads = &remote.lane.downloads;
        for index in (index + 1..end).filter(|&index| !has(index)) {
            if downloads.available_permits() > DOWNLOADS_MAX / 4
                && let Ok(permit) = downloads.clone().try_acquire_owned()
            {
                drop(self.download(remote, index, permit));
            }
        }
    }

    fn download(self: &Arc<Self>, remote: &Remote, index: u64, permit: OwnedSemaphorePermit) -> Download {
        let (key, state) = ((remote.copy.clone(), index), &mut *self.chunks.state.lock());
        if let Some(download) = state.get(&key) {
            return download;
        }
        let chunk_bytes = self.chunks.chunk_bytes;
        let (gateway, remote) = (self.clone(), remote.clone());
        let task = task::spawn_on(&self.runtime, async move {
            let start = index * chunk_bytes;
            let loaded = gateway.load(&remote.copy, start..remote.copy.length.min(start + chunk_bytes)).await;
            gateway.settle((remote.copy.clone(), index), loaded.as_ref().ok());
            drop((permit, remote));
            loaded
        });
        let download = task.map(|ended| ended.map_err(RemoteFault::away)?).boxed().shared();
        state.arriving.insert(key, download.clone());
        download
    }

    fn settle(self: &Arc<Self>, key: Key, data: Option<&Bytes>) {
        let state = &mut *self.chunks.state.lock();
        state.arriving.remove(&key);
        let Some(data) = data else { return };
        state.kept_bytes += data.len() + OVERHEAD_BYTES;
        state.kept.insert(key, (data.clone(), Instant::now()));
        state.trim(self.chunks.chunk_bytes);
        if !std::mem::replace(&mut state.is_swept, true) {
            task::spawn(self.clone().sweep());
        }
    }

    /// Gives the memory back once nobody reads.
    async fn sweep(self: Arc<Self>) {
        loop {
            sleep(KEEP_FOR).await;
            let state = &mut *self.chunks.state.lock();
            state.trim(self.chunks.chunk_bytes);
            if state.kept.is_empty() {
                state.is_swept = false;
                return;
            }
        }
    }
}
