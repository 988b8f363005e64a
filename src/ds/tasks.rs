//! What the metadata server has this node do with the handles of a file: seek, allocate and pull.
//!
//! A pull reads from another data server as any client would, so no byte crosses the metadata server.

use std::net::SocketAddr;
use std::ops::Range;
use std::pin::pin;

use bytes::Bytes;
use fanfs_control::{DsTask, Outcome, PULL_BYTES_MAX, Peers, Position, Sought, TRANSFER_BYTES_MAX};
use fanfs_layout::{DataHandle, Rights};
use fanfs_xdr::nfs3::{Procedure, ReadArgs, ReadOk, Reply, Status};
use fanfs_xdr::{Encoder, Opaque};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};

use super::disk::Disk;
use super::drive::{Drive, DriveError, Persistence, Ticket};
use super::remote::{Miss, Reading};
use super::session::Session;

const READS_IN_FLIGHT_MAX: usize = 4;
/// The smallest hole that a drive's file system keeps.
const BLOCK_BYTES: usize = 4096;

/// Splits `data` where its blocks change between all zeros and anything else, and says which runs are zeros.
fn runs(data: &[u8]) -> Vec<(Range<usize>, bool)> {
    let mut runs = Vec::<(Range<usize>, bool)>::new();
    for (block, start) in data.chunks(BLOCK_BYTES).zip((0..).step_by(BLOCK_BYTES)) {
        let (end, is_hole) = (start + block.len(), block == &[0; BLOCK_BYTES][..block.len()]);
        match runs.last_mut() {
            Some((run, was_hole)) if *was_hole == is_hole => run.end = end,
            _ => runs.push((start..end, is_hole)),
        }
    }
    runs
}

impl From<DriveError> for Outcome {
    fn from(error: DriveError) -> Self {
        match error {
            // The next heartbeat reports the failure, and another copy takes over.
            DriveError::Fenced | DriveError::Failed => Self::Again,
            // It also has the metadata server seal some objects.
            DriveError::Saturated => Self::Again,
            DriveError::Full => Self::Full,
            other if other.is_damage() => Self::Damaged,
            other => failed(other),
        }
    }
}

impl From<Miss> for Outcome {
    /// Asks for another try. The metadata server has heard of any trouble, and there may be another replica.
    fn from(_: Miss) -> Self {
        Self::Again
    }
}

pub fn failed(reason: impl ToString) -> Outcome {
    Outcome::Failed { reason: reason.to_string() }
}

/// A part of an object on this node.
pub struct Part<'a, D: Disk> {
    pub drive: &'a Drive<D>,
    pub ticket: Ticket,
    pub range: Range<u64>,
    /// Whether the bytes are in a remote copy, so that the drive only keeps the object's fences.
    pub is_remote: bool,
    /// The file offset of the object's first byte.
    base: u64,
}

impl<D: Disk> Part<'_, D> {
    pub async fn commit(&self) -> Result<Outcome, Outcome> {
        self.drive.commit(self.ticket).await?;
        Ok(Outcome::Stored(self.drive.find(self.ticket).await?.contents()))
    }
}

impl<D: Disk> Session<D> {
    pub(super) fn part(&self, at: &Position, length: u64, needed: Rights) -> Result<Part<'_, D>, Outcome> {
        let handle = DataHandle::verify(&at.handle, &self.key).ok_or_else(|| failed("a bad handle"))?;
        let segment = handle.range();
        let is_inside = segment.contains(&at.offset) && length <= segment.end - at.offset;
        let ticket = Ticket::of(&handle).filter(|_| is_inside && handle.rights.contains(needed));
        let ticket = ticket.ok_or_else(|| failed("the handle does not reach that far"))?;
        let drive = self
            .drives
            .get(&handle.drive)
            .filter(|_| !self.floor.refuses(handle.epoch))
            .ok_or(Outcome::Again)?;
        let start = at.offset - segment.start;
        let is_remote = handle.rights.contains(Rights::REMOTE);
        Ok(Part { drive, ticket, range: start..start + length, is_remote, base: segment.start })
    }

    pub async fn run_task(&self, peers: &Peers, ds_task: DsTask) -> Result<Outcome, Outcome> {
        match ds_task {
            DsTask::Seek { from, sought } => {
                let part = self.part(&from, 0, Rights::empty())?;
                let at = if part.is_remote {
                    self.seek_remote(&part, sought).await?
                } else {
                    part.drive.seek(part.ticket, part.range.start, sought).await?
                };
                Ok(Outcome::Found(at.map(|at| part.base + at)))
            }
            DsTask::Allocate { at, length } => {
                let part = self.part(&at, length, Rights::WRITE)?;
                part.drive.allocate(part.ticket, part.range.clone()).await?;
                part.commit().await
            }
            DsTask::Pull { length, .. } if length > PULL_BYTES_MAX => Err(failed("too long a pull")),
            DsTask::Pull { target, source, peer, length } => {
                let target = self.part(&target, length, Rights::WRITE)?;
                let start = target.range.start;
                if let Some(peer) = peer {
                    let piece = |range: Range<u64>| {
                        let offset = source.offset.saturating_add(range.start - start);
                        let count = (range.end - range.start) as u32;
                        read(peers, peer, ReadArgs { handle: Opaque(source.handle.clone()), offset, count })
                    };
                    self.fill(&target, piece).await?;
                } else {
                    let source = self.part(&source, length, Rights::empty())?;
                    if source.is_remote {
                        let at = |offset| source.range.start + (offset - start);
                        self.fill(&target, |range| self.read_remote(&source, at(range.start)..at(range.end)))
                            .await?;
                    } else {
                        let into = (target.ticket, target.range.clone());
                        target.drive.copy(into, (source.drive, source.ticket, source.range.start)).await?;
                    }
                }
                target.drive.metrics().copied_bytes.inc_by(length);
                target.commit().await
            }
        }
    }

    /// Waits on another server, but only while the link lasts: the node cannot join again until its tasks have ended.
    pub(super) async fn while_joined<T, E: From<Outcome>>(
        &self,
        wait: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        tokio::select! {
            biased;
            () = self.link.connection().closed() => Err(Outcome::Again.into()),
            outcome = wait => outcome,
        }
    }

    /// Writes what `read` gives for each piece of the target's range. Blocks of zeros stay holes.
    pub(super) async fn fill<E: From<Outcome>, F: Future<Output = Result<Bytes, E>>>(
        &self,
        target: &Part<'_, D>,
        read: impl Fn(Range<u64>) -> F,
    ) -> Result<(), E> {
        let Part { drive, ticket, range, .. } = target;
        let reads = stream::iter(range.clone().step_by(TRANSFER_BYTES_MAX)).map(|start| {
            read(start..range.end.min(start + TRANSFER_BYTES_MAX as u64)).map_ok(move |data| (start, data))
        });
        let mut reads = pin!(reads.buffered(READS_IN_FLIGHT_MAX));
        while let Some((start, data)) = self.while_joined(reads.try_next()).await? {
            for (run, is_hole) in runs(&data) {
                let (from, to) = (start + run.start as u64, start + run.end as u64);
                let written = if is_hole {
                    drive.write_zeros(*ticket, from..to).await
                } else {
                    drive.write(*ticket, from, data.slice(run), Persistence::Unstable).await.map(drop)
                };
                written.map_err(Outcome::from)?;
            }
        }
        Ok(())
    }

    fn reading(&self, ticket: Ticket) -> Reading<'_> {
        Reading { gateway: &self.gateway, link: &self.link, caller: self.link.connection().peer(), ticket }
    }

    async fn read_remote(&self, source: &Part<'_, D>, range: Range<u64>) -> Result<Bytes, Outcome> {
        source.drive.check_readable(source.ticket)?;
        let mut data = Vec::from(self.reading(source.ticket).read(range.clone()).await?.data);
        source.drive.check_readable(source.ticket)?;
        data.resize((range.end - range.start) as usize, 0);
        Ok(data.into())
    }

    /// Seeks in a remote copy, which has no holes.
    async fn seek_remote(&self, part: &Part<'_, D>, sought: Sought) -> Result<Option<u64>, Outcome> {
        let (offset, length) = (part.range.start, self.reading(part.ticket).object_length().await?);
        part.drive.check_readable(part.ticket)?;
        Ok(match sought {
            Sought::Data => (offset < length).then_some(offset),
            Sought::Hole => Some(offset.max(length)),
        })
    }
}

async fn read(peers: &Peers, peer: SocketAddr, arguments: ReadArgs) -> Result<Bytes, Outcome> {
    match peers.call::<ReadOk>(peer, Procedure::Read, Encoder::of(&arguments)).await {
        Some(Reply(Ok(read))) if read.data.len() == arguments.count as usize => Ok(read.data),
        // A short read means that the source was truncated meanwhile.
        Some(Reply(Ok(_) | Err(Status::Stale))) => Err(Outcome::Again),
        // The peer has reported that itself, and there may be another copy.
        Some(Reply(Err(Status::Io | Status::Jukebox))) => Err(Outcome::Again),
        Some(Reply(Err(status))) => Err(failed(format!("the data server at {peer} answers {status:?}"))),
        None => {
            tracing::warn!("cannot copy: the data server at {peer} does not answer this one");
            Err(Outcome::Unreachable)
        }
    }
}
