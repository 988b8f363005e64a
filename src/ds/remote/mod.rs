//! Objects' copies in buckets and imported sources.
//!
//! `through` serves READs from them, and `tasks` and `upload` move bytes for the metadata server. Reads of
//! buckets share `chunks`. Whatever may wait for a source counts against that source's own limits, in `permits`
//! and its [`Lane`], so that one that hangs delays only its own files.

mod chunks;
mod metrics;
mod permits;
mod tasks;
mod through;
mod upload;

use std::ops::Range;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use fanfs_control::{Location, MountEvidence, Original, RemoteCopy, RemoteFault, Source};
use fanfs_remote::{Archive, Buckets, Remotes};
use fanfs_rpc::LogLimit;
use fanfs_rt::rng::HashMap;
use parking_lot::Mutex;
use prometheus::Registry;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use self::chunks::CHUNK_BYTES;
use self::chunks::Chunks;
use self::metrics::{Metrics, Request};
use self::permits::Permits;
use self::through::Descriptions;
pub use self::through::{Miss, Reading};

/// The most downloads in flight from each source.
const DOWNLOADS_MAX: usize = 32;
/// Each source's memory for replies to READs, and as much again for uploads.
const BUFFER_BYTES: usize = 256 << 20;

pub struct Gateway {
    pub remotes: Remotes,
    /// The runtime on which requests run, so that TLS and checksums take no time from the workers' clients.
    runtime: Handle,
    lanes: Mutex<HashMap<Source, Weak<Lane>>>,
    permits: Permits,
    chunks: Chunks,
    descriptions: Descriptions,
    metrics: Metrics,
    complaints: LogLimit,
}

/// One source's limits on this node: its downloads in flight, and its memory for replies and uploads.
struct Lane {
    source: Arc<Source>,
    downloads: Arc<Semaphore>,
    reply_bytes: Arc<Semaphore>,
    upload_bytes: Arc<Semaphore>,
}

async fn take(from: &Arc<Semaphore>, count: u64) -> OwnedSemaphorePermit {
    let count = count.min(BUFFER_BYTES as u64) as u32;
    from.clone().acquire_many_owned(count).await.expect("a lane is never closed")
}

#[derive(Clone)]
struct Remote {
    copy: Arc<RemoteCopy>,
    lane: Arc<Lane>,
}

impl Gateway {
    pub fn new(buckets: Buckets, chunk_bytes: u64, registry: &Registry) -> prometheus::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            remotes: Remotes::new(buckets),
            runtime: Handle::current(),
            lanes: Mutex::default(),
            permits: Permits::default(),
            chunks: Chunks::new(chunk_bytes),
            descriptions: Descriptions::default(),
            metrics: Metrics::new(registry)?,
            complaints: LogLimit::default(),
        }))
    }

    fn open(&self, copy: RemoteCopy) -> Remote {
        let source = match &copy.location {
            Location::Archived { bucket, .. } => Source::Prefix(bucket.clone()),
            Location::Imported(original) => original.source.clone(),
        };
        let mut lanes = self.lanes.lock();
        let lane = lanes.get(&source).and_then(Weak::upgrade).unwrap_or_else(|| {
            let [downloads, reply_bytes, upload_bytes] =
                [DOWNLOADS_MAX, BUFFER_BYTES, BUFFER_BYTES].map(|count| Arc::new(Semaphore::new(count)));
            let lane = Arc::new(Lane { source: source.clone().into(), downloads, reply_bytes, upload_bytes });
            lanes.retain(|_, lane| lane.strong_count() > 0);
            lanes.insert(source, Arc::downgrade(&lane));
            lane
        });
        Remote { copy: copy.into(), lane }
    }

    /// Reads all of `range`, which lies within the object. An imported directory is not cached: the kernel does that.
    async fn read(self: &Arc<Self>, remote: &Remote, range: Range<u64>) -> Result<Bytes, RemoteFault> {
        match *remote.lane.source {
            _ if range.is_empty() => Ok(Bytes::new()),
            Source::Directory(_) => self.load(&remote.copy, range).await,
            Source::Prefix(_) => self.read_chunks(remote, range).await,
        }
    }

    /// Reads `range` with one request, past the cache.
    async fn load(&self, copy: &RemoteCopy, range: Range<u64>) -> Result<Bytes, RemoteFault> {
        let length = range.end - range.start;
        let load = async {
            let data = match &copy.location {
                Location::Archived { .. } => self.archive(copy)?.read(range).await?,
                Location::Imported(original) => {
                    self.read_original(original.clone(), copy.mount_evidence.clone(), range).await?
                }
            };
            if data.len() as u64 == length { Ok(data) } else { Err(RemoteFault::bad("it is too short")) }
        };
        self.request(copy, Request::Read(length), load).await
    }

    async fn read_original(
        &self,
        original: Original,
        mount_evidence: MountEvidence,
        range: Range<u64>,
    ) -> Result<Bytes, RemoteFault> {
        let Original { source, path, offset, stamp } = original;
        let range = offset.saturating_add(range.start)..offset.saturating_add(range.end);
        match source {
            Source::Directory(root) => {
                self.remotes
                    .directories
                    .run(&root, move |directory| {
                        directory.if_mounted(&mount_evidence, |directory| {
                            directory.read(&path, &stamp, range.clone())
                        })
                    })
                    .await
            }
            Source::Prefix(bucket) => self.remotes.buckets.open(&bucket)?.read(&path, &stamp, range).await,
        }
    }

    fn archive(&self, copy: &RemoteCopy) -> Result<Archive, RemoteFault> {
        let Location::Archived { bucket, key } = &copy.location else {
            return Err(RemoteFault::away("an imported source is never changed"));
        };
        Archive::new(self.remotes.buckets.open(bucket)?, key, copy.length)
    }

    /// Counts a request, and has its fault say which file it is about.
    async fn request<T>(
        &self,
        copy: &RemoteCopy,
        request: Request,
        answer: impl Future<Output = Result<T, RemoteFault>>,
    ) -> Result<T, RemoteFault> {
        let answer = answer.await;
        self.metrics.count(&copy.location, request, answer.as_ref().err());
        answer.map_err(|fault| fault.of(name(&copy.location)))
    }
}

fn name(location: &Location) -> String {
    format!("{:?}", location.to_string())
}
