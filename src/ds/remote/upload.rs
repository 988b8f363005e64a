//! Writes an object to a bucket, and reads all of it back: the drives' copies may be deleted on the strength of that.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use fanfs_control::{Position, RemoteCopy, RemoteOutcome, TRANSFER_BYTES_MAX};
use fanfs_layout::Rights;
use fanfs_remote::{Archive, FRAME_BYTES, bucket_fault, in_time};
use fanfs_rt::task;
use futures_util::stream::{self, FuturesUnordered};
use futures_util::{TryFutureExt, TryStreamExt};
use object_store::{MultipartUpload, ObjectStoreExt};
use tokio::sync::OwnedSemaphorePermit;

use super::metrics::Request;
use super::{Remote, take};
use crate::disk::Disk;
use crate::session::Session;
use crate::tasks::{Part, failed};

/// The smallest part of an upload. S3 takes no part below 5 MiB but the last, and at most [`PARTS_MAX`].
const PART_BYTES_MIN: u64 = 8 << 20;
const PARTS_MAX: u64 = 10_000;
const PARTS_IN_FLIGHT_MAX: usize = 4;
/// How much faster servers put the parts together than they take them in, at least. They do so before they answer.
const COMPLETION_SPEEDUP: u64 = 100;
const ABORT_ATTEMPTS_MAX: u32 = 20;
const ABORT_AGAIN_AFTER: Duration = Duration::from_secs(30);

fn part_bytes(length: u64) -> u64 {
    length.div_ceil(PARTS_MAX).next_multiple_of(FRAME_BYTES).max(PART_BYTES_MIN)
}

/// The parts of an upload. An empty object has one.
fn parts(length: u64) -> impl Iterator<Item = Range<u64>> {
    let bytes = part_bytes(length);
    (0..length.max(1)).step_by(bytes as usize).map(move |start| start..length.min(start + bytes))
}

struct Upload<'a, D: Disk> {
    session: &'a Session<D>,
    source: Part<'a, D>,
    copy: &'a RemoteCopy,
    archive: Archive,
}

impl<D: Disk> Session<D> {
    pub(super) async fn upload(&self, source: &Position, remote: &Remote) -> Result<(), RemoteOutcome> {
        let (copy, length) = (&*remote.copy, remote.copy.length);
        let source = self.part(source, length, Rights::empty())?;
        if source.is_remote || source.range.start != 0 {
            return Err(failed("an upload takes a whole object from a drive").into());
        }
        let upload = Upload { session: self, source, copy, archive: self.gateway.archive(copy)? };
        let _room = self.room_for_parts(remote).await?;
        if length <= PART_BYTES_MIN {
            let (Archive { prefix, key, .. }, frames) = (&upload.archive, upload.frames(0..length).await?);
            self.while_joined(upload.send(length, length, prefix.store.put(key, frames.into()))).await?;
        } else {
            upload.in_parts().await?;
        }
        self.read_back(copy).await
    }

    pub(super) async fn verify(&self, remote: &Remote) -> Result<(), RemoteOutcome> {
        let _room = self.room_for_parts(remote).await?;
        self.read_back(&remote.copy).await
    }

    async fn room_for_parts(&self, remote: &Remote) -> Result<OwnedSemaphorePermit, RemoteOutcome> {
        let length = remote.copy.length;
        let bytes = length.min(part_bytes(length).saturating_mul(PARTS_IN_FLIGHT_MAX as u64));
        self.while_joined(async { Ok(take(&remote.lane.upload_bytes, bytes).await) }).await
    }

    async fn read_back(&self, copy: &RemoteCopy) -> Result<(), RemoteOutcome> {
        let verified = stream::iter(parts(copy.length).map(Ok))
            .try_for_each_concurrent(PARTS_IN_FLIGHT_MAX, |part| {
                self.gateway.load(copy, part).map_ok(drop).err_into()
            });
        self.while_joined(verified).await
    }
}

impl<D: Disk> Upload<'_, D> {
    async fn frames(&self, range: Range<u64>) -> Result<Bytes, RemoteOutcome> {
        let Part { drive, ticket, .. } = self.source;
        let found = drive.find(ticket).await?;
        if found.length != self.copy.length {
            return Err(
                failed(format!("the object has {} bytes, not {}", found.length, self.copy.length)).into()
            );
        }
        let mut data = Vec::with_capacity((range.end - range.start) as usize);
        for start in range.clone().step_by(TRANSFER_BYTES_MAX) {
            let count = TRANSFER_BYTES_MAX.min((range.end - start) as usize);
            data.extend_from_slice(&drive.read(ticket, &found, start, count).await?);
        }
        Ok(self.archive.encode(range.start, &data))
    }

    /// Sends a request that carries `bytes`, and may take as long as one that carries `timeout_bytes`.
    async fn send<T>(
        &self,
        bytes: u64,
        timeout_bytes: u64,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, RemoteOutcome> {
        let request = in_time(timeout_bytes, request.map_err(bucket_fault));
        Ok(self.session.gateway.request(self.copy, Request::Write(bytes), request).await?)
    }

    async fn in_parts(&self) -> Result<(), RemoteOutcome> {
        let Archive { prefix, key, .. } = &self.archive;
        let mut upload = self.session.while_joined(self.send(0, 0, prefix.store.put_multipart(key))).await?;
        let sent = self.send_parts(&mut *upload).await;
        if sent.is_err() {
            task::spawn(abort(upload));
        }
        sent
    }

    async fn send_parts(&self, upload: &mut dyn MultipartUpload) -> Result<(), RemoteOutcome> {
        let (session, length) = (self.session, self.copy.length);
        let mut in_flight = FuturesUnordered::new();
        for part in parts(length) {
            if in_flight.len() == PARTS_IN_FLIGHT_MAX {
                session.while_joined(in_flight.try_next()).await?;
            }
            let bytes = part.end - part.start;
            let frames = self.frames(part).await?;
            in_flight.push(self.send(bytes, bytes, upload.put_part(frames.into())));
        }
        session.while_joined(in_flight.try_collect::<()>()).await?;
        session.while_joined(self.send(0, length / COMPLETION_SPEEDUP, upload.complete())).await.map(drop)
    }
}

/// Aborts an upload. Its parts cost money, and no listing of keys shows them.
async fn abort(mut upload: Box<dyn MultipartUpload>) {
    for attempt in 1..=ABORT_ATTEMPTS_MAX {
        let aborted = in_time(0, async {
            match upload.abort().await {
                Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
                Err(error) => Err(bucket_fault(error)),
            }
        });
        match aborted.await {
            Ok(()) => return,
            Err(fault) if attempt == ABORT_ATTEMPTS_MAX => {
                tracing::warn!("the parts of a failed upload stay in its bucket: {fault}");
            }
            Err(_) => tokio::time::sleep(ABORT_AGAIN_AFTER).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_object_keeps_to_the_limits_of_s3() {
        let parts: Vec<_> = parts(1 << 40).collect();
        assert!(parts.len() as u64 <= PARTS_MAX && parts.last().unwrap().end == 1 << 40);
        assert!(parts.iter().all(|part| part.start.is_multiple_of(FRAME_BYTES)));
    }
}
