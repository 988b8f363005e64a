//! What the metadata server has this node do with the handles of a file: seek, allocate and pull.
//!
//! A pull reads from another data server as any client would, so no byte crosses the metadata server.

use std::net::SocketAddr;
use std::ops::Range;
use std::pin::pin;

use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::disk::Disk;
use super::drive::{Drive, DriveError, Persistence, Ticket};
use super::service::TRANSFER_BYTES_MAX;
use super::session::Session;
use crate::control::{Errand, Outcome, PULL_BYTES_MAX, Peers, Position};
use crate::layout::{DataHandle, Rights};
use crate::xdr::nfs3::{Procedure, ReadArgs, ReadOk, Reply, Status};
use crate::xdr::{Encoder, Opaque};

const READS_IN_FLIGHT_MAX: usize = 4;

impl From<DriveError> for Outcome {
    fn from(error: DriveError) -> Self {
        match error {
            // The next heartbeat reports the failure, and another copy takes over.
            DriveError::Fenced | DriveError::Failed => Self::Again,
            DriveError::Full => Self::Full,
            other if other.is_damage() => Self::Damaged,
            other => failed(other),
        }
    }
}

fn failed(reason: impl ToString) -> Outcome {
    Outcome::Failed { reason: reason.to_string() }
}

/// A part of an object on this node.
struct Part<'a, D: Disk> {
    drive: &'a Drive<D>,
    ticket: Ticket,
    range: Range<u64>,
    /// The file offset of the object's first byte.
    base: u64,
}

impl<D: Disk> Part<'_, D> {
    async fn commit(&self) -> Result<Outcome, Outcome> {
        self.drive.commit(self.ticket).await?;
        Ok(Outcome::Stored(self.drive.find(self.ticket).await?.contents()))
    }
}

impl<D: Disk> Session<D> {
    fn part(&self, at: &Position, length: u64, needed: Rights) -> Result<Part<'_, D>, Outcome> {
        let handle = DataHandle::verify(&at.handle, &self.key).ok_or_else(|| failed("a bad handle"))?;
        let (DataHandle { epoch, stored_length, .. }, segment) = (handle, handle.range());
        let is_inside = segment.contains(&at.offset) && length <= segment.end - at.offset;
        let object = handle.object.filter(|_| is_inside && handle.rights.contains(needed));
        let object = object.ok_or_else(|| failed("the handle does not reach that far"))?;
        let drive =
            self.drives.get(&handle.drive).filter(|_| !self.floor.refuses(epoch)).ok_or(Outcome::Again)?;
        let start = at.offset - segment.start;
        let ticket =
            Ticket { object, epoch, stored_length, is_reserved: handle.rights.contains(Rights::RESERVED) };
        Ok(Part { drive, ticket, range: start..start + length, base: segment.start })
    }

    pub async fn run_errand(&self, peers: &Peers, errand: Errand) -> Result<Outcome, Outcome> {
        match errand {
            Errand::Seek { from, sought } => {
                let Part { drive, ticket, range, base } = self.part(&from, 0, Rights::empty())?;
                Ok(Outcome::Found(drive.seek(ticket, range.start, sought).await?.map(|at| base + at)))
            }
            Errand::Allocate { at, length } => {
                let part = self.part(&at, length, Rights::WRITE)?;
                part.drive.allocate(part.ticket, part.range.clone()).await?;
                part.commit().await
            }
            Errand::Pull { length, .. } if length > PULL_BYTES_MAX => Err(failed("too long a pull")),
            Errand::Pull { target, source, peer, length } => {
                let target = self.part(&target, length, Rights::WRITE)?;
                if let Some(peer) = peer {
                    self.pull(&target, peers, peer, &source).await?;
                } else {
                    let Part { drive, ticket, range, .. } = self.part(&source, length, Rights::empty())?;
                    let into = (target.ticket, target.range.clone());
                    target.drive.copy(into, (drive, ticket, range.start)).await?;
                }
                target.drive.metrics().copied_bytes.inc_by(length);
                target.commit().await
            }
        }
    }

    async fn pull(
        &self,
        target: &Part<'_, D>,
        peers: &Peers,
        peer: SocketAddr,
        source: &Position,
    ) -> Result<(), Outcome> {
        let Part { drive, ticket, range, .. } = target;
        let reads = stream::iter(range.clone().step_by(TRANSFER_BYTES_MAX)).map(|start| async move {
            let count = (range.end - start).min(TRANSFER_BYTES_MAX as u64) as u32;
            let offset = source.offset.saturating_add(start - range.start);
            let arguments = ReadArgs { handle: Opaque(source.handle.clone()), offset, count };
            read(peers, peer, arguments).await.map(|data| (start, data))
        });
        let mut reads = pin!(reads.buffered(READS_IN_FLIGHT_MAX));
        loop {
            let next = tokio::select! {
                biased;
                // The node cannot join again until this has ended.
                () = self.link.connection().closed() => return Err(Outcome::Again),
                next = reads.next() => next,
            };
            let Some((start, data)) = next.transpose()? else { return Ok(()) };
            if data.iter().all(|&byte| byte == 0) {
                drive.write_zeros(*ticket, start..start + data.len() as u64).await?;
            } else {
                drive.write(*ticket, start, data, Persistence::Unstable).await?;
            }
        }
    }
}

async fn read(peers: &Peers, peer: SocketAddr, arguments: ReadArgs) -> Result<Bytes, Outcome> {
    match peers.call::<ReadOk>(peer, Procedure::Read, Encoder::of(&arguments)).await {
        Some(Reply(Ok(read))) if read.data.len() == arguments.count as usize => Ok(read.data),
        // A short read means that the source was cut meanwhile.
        Some(Reply(Ok(_) | Err(Status::Stale))) => Err(Outcome::Again),
        // The peer has reported that itself, and there may be another copy.
        Some(Reply(Err(Status::Io))) => Err(Outcome::Again),
        Some(Reply(Err(status))) => Err(failed(format!("the data server at {peer} answers {status:?}"))),
        None => {
            tracing::warn!("cannot copy: the data server at {peer} does not answer this one");
            Err(Outcome::Unreachable)
        }
    }
}
