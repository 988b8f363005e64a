//! Reads files from the data servers, as a client with layouts does.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use bytes::Bytes;
use fanfs_control::import::{Export, ExportReply, Exported, Gate, Item, Listed, ReadRoute};
use fanfs_control::{Link, Peers};
use fanfs_layout::FileId;
use fanfs_rt::Backoff;
use fanfs_xdr::nfs3::{Procedure, ReadArgs, ReadOk, Reply, Status};
use fanfs_xdr::{Encoder, List, Opaque};
use futures_util::future::{ready, try_join_all};
use futures_util::stream::{self, Stream, StreamExt, TryStreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

const READ_BYTES: u64 = 1 << 20;
/// The smallest piece. A piece is also a part of an upload, of which S3 takes 10,000.
pub const PIECE_BYTES_MIN: u64 = 8 << 20;
const PIECES_MAX: u64 = 10_000;
/// The pieces of one file that are read at once. With the default stripe they span four segments, and so four data
/// servers.
const PIECES_AT_A_TIME: usize = 32;
/// The memory for all pieces that are being read or written. A larger piece has all of it to itself.
const MEMORY_BYTES: u64 = 256 << 20;
/// The most READs in flight. Their replies must fit the connections' budget, or none might arrive whole.
const READS_AT_A_TIME: usize = 96;
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a request is tried. It outlasts a data server's restart, and a metadata server's grace.
const TIMEOUT: Duration = Duration::from_secs(180);
const PAUSE_MIN: Duration = Duration::from_millis(20);
const PAUSE_MAX: Duration = Duration::from_secs(2);
const IO_ERRORS_MAX: usize = 8;

#[derive(Debug, thiserror::Error)]
#[error("it has changed while it was read")]
pub struct Changed;

pub struct Piece {
    pub offset: u64,
    pub data: Vec<u8>,
    pub memory: OwnedSemaphorePermit,
}

pub struct Reader {
    link: Link,
    peers: Peers,
    pub(super) memory: Arc<Semaphore>,
    reads: Semaphore,
    bytes_read: AtomicU64,
}

/// Paces the tries of one request, and ends them at a deadline.
struct RetryBudget {
    backoff: Backoff,
    deadline: Instant,
}

impl RetryBudget {
    fn new() -> Self {
        Self { backoff: Backoff::new(PAUSE_MIN, PAUSE_MAX), deadline: Instant::now() + TIMEOUT }
    }

    async fn wait(&mut self) -> anyhow::Result<()> {
        ensure!(Instant::now() < self.deadline, "the servers that hold it do not answer; see `fanfs status`");
        sleep(self.backoff.next_pause()).await;
        Ok(())
    }
}

fn unexpected() -> anyhow::Error {
    anyhow!("the metadata server has given an answer of the wrong kind")
}

impl Reader {
    pub fn new(link: Link) -> Self {
        Self {
            link,
            peers: Peers::new(CALL_TIMEOUT),
            memory: Arc::new(Semaphore::new(MEMORY_BYTES as usize)),
            reads: Semaphore::new(READS_AT_A_TIME),
            bytes_read: AtomicU64::new(0),
        }
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }

    pub async fn lost(&self) {
        self.link.connection().closed().await;
    }

    async fn ask(&self, request: Export) -> anyhow::Result<ExportReply> {
        let mut retries = RetryBudget::new();
        loop {
            let reply = timeout(TIMEOUT, self.link.call(&request)).await;
            match reply.inspect_err(|_| self.link.connection().close())?? {
                ExportReply::Again => retries.wait().await?,
                ExportReply::Gone => {
                    bail!("it was deleted or replaced during the export; run the command again")
                }
                ExportReply::Failed { reason } => bail!(reason),
                reply => return Ok(reply),
            }
        }
    }

    pub async fn look(&self, file: FileId) -> anyhow::Result<Exported> {
        let ExportReply::Found(found) = self.ask(Export::Look(file)).await? else { return Err(unexpected()) };
        Ok(found)
    }

    /// Takes from `item` what the gates would not let anyone use, and says what that has changed.
    pub async fn confine(&self, item: &mut Item, gates: &[Gate]) -> anyhow::Result<Option<String>> {
        if gates.is_empty() {
            return Ok(None);
        }
        let request = Export::Confine { item: item.clone(), gates: List(gates.to_vec()) };
        let ExportReply::Confined { item: confined, warning } = self.ask(request).await? else {
            return Err(unexpected());
        };
        *item = confined;
        Ok(warning)
    }

    pub async fn list(&self, directory: FileId, after: u64) -> anyhow::Result<(Vec<Listed>, Option<u64>)> {
        match self.ask(Export::List { directory, after }).await? {
            ExportReply::Page { entries, next } => Ok((entries.0, next)),
            _ => Err(unexpected()),
        }
    }

    /// Streams a file's pieces in order. The stream ends with an error unless the file is still the version that was
    /// found.
    pub fn pieces(
        &self,
        file: FileId,
        found: &Exported,
        skips_holes: bool,
    ) -> impl Stream<Item = anyhow::Result<Piece>> {
        let (size, version, seeks) = (found.item.size(), found.version, skips_holes && found.may_have_holes);
        let piece_bytes = if skips_holes { 0 } else { size.div_ceil(PIECES_MAX) }.max(PIECE_BYTES_MIN);
        let ranges = stream::try_unfold(0..if seeks { 0 } else { size }, move |mut data| async move {
            if data.is_empty() && data.start < size {
                data = self.find_data(file, data.start).await?;
                data = data.start.min(size)..data.end.min(size);
            }
            let end = data.end.min(data.start + piece_bytes);
            anyhow::Ok((!data.is_empty()).then_some((data.start..end, end..data.end)))
        });
        let check = stream::once(async move {
            ensure!(size == 0 || self.look(file).await?.version == version, Changed);
            Ok(None)
        });
        // In order, or later pieces could hold the memory that the first one waits for.
        let ranges = ranges.and_then(move |range| async move {
            let bytes = (range.end - range.start).min(MEMORY_BYTES) as u32;
            anyhow::Ok((range, self.memory.clone().acquire_many_owned(bytes).await?))
        });
        let pieces = ranges
            .map_ok(move |(range, memory)| self.piece(file, range, memory))
            .try_buffered(PIECES_AT_A_TIME);
        pieces.map_ok(Some).chain(check).try_filter_map(|piece| ready(Ok(piece)))
    }

    /// The next range of data. It takes in small holes, which cost less to read than to ask about.
    async fn find_data(&self, file: FileId, offset: u64) -> anyhow::Result<Range<u64>> {
        match self.ask(Export::FindData { file, offset }).await? {
            ExportReply::Data { start, end } if start < end => Ok(start..end.max(start + READ_BYTES)),
            ExportReply::Data { .. } => Ok(0..0),
            _ => Err(unexpected()),
        }
    }

    async fn piece(
        &self,
        file: FileId,
        range: Range<u64>,
        memory: OwnedSemaphorePermit,
    ) -> anyhow::Result<Piece> {
        let length = range.end - range.start;
        let mut data = vec![0; length as usize];
        let (mut offset, mut rest) = (range.start, &mut data[..]);
        while !rest.is_empty() {
            let (routes, end) = self.grant(file, offset, false).await?;
            let (within, beyond) = rest.split_at_mut((end.min(range.end) - offset) as usize);
            let chunks = within.chunks_mut(READ_BYTES as usize).zip((offset..).step_by(READ_BYTES as usize));
            try_join_all(chunks.map(|(chunk, offset)| self.fill(file, offset, chunk, routes.clone())))
                .await?;
            offset = end;
            rest = beyond;
        }
        Ok(Piece { offset: range.start, data, memory })
    }

    async fn grant(
        &self,
        file: FileId,
        offset: u64,
        has_failed: bool,
    ) -> anyhow::Result<(Vec<ReadRoute>, u64)> {
        match self.ask(Export::Grant { file, offset, has_failed }).await? {
            ExportReply::Granted { routes, end } if end > offset && !routes.is_empty() => Ok((routes.0, end)),
            _ => Err(unexpected()),
        }
    }

    /// Reads a chunk within one segment. After any refusal it asks for new handles, and tries the next replica.
    async fn fill(
        &self,
        file: FileId,
        mut offset: u64,
        mut chunk: &mut [u8],
        mut routes: Vec<ReadRoute>,
    ) -> anyhow::Result<()> {
        let (mut retries, mut refusals, mut io_errors) = (RetryBudget::new(), 0, 0);
        while !chunk.is_empty() {
            let ReadRoute { address, handle } = &routes[refusals % routes.len()];
            let arguments =
                ReadArgs { handle: Opaque(Bytes::clone(handle)), offset, count: chunk.len() as u32 };
            let turn = self.reads.acquire().await?;
            let reply = self.peers.call(*address, Procedure::Read, Encoder::of(&arguments)).await;
            drop(turn);
            let has_failed = match reply {
                Some(Reply(Ok(ReadOk { data, .. }))) => {
                    ensure!((1..=chunk.len()).contains(&data.len()), Changed);
                    let (filled, rest) = chunk.split_at_mut(data.len());
                    filled.copy_from_slice(&data);
                    self.bytes_read.fetch_add(data.len() as u64, Ordering::Relaxed);
                    offset += data.len() as u64;
                    chunk = rest;
                    continue;
                }
                refusal => matches!(refusal, Some(Reply(Err(Status::Io)))),
            };
            refusals += 1;
            io_errors += usize::from(has_failed);
            ensure!(io_errors < IO_ERRORS_MAX, "input/output error; the data server's log has the cause");
            retries.wait().await?;
            routes = self.grant(file, offset, has_failed).await?.0;
        }
        Ok(())
    }
}
