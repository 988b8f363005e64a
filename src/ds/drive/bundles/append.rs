//! How objects get into a bundle. One stage writes all that have arrived while the other makes those before durable.

use std::io;

use bytes::Bytes;
use fanfs_layout::{ObjectId, Timestamp};
use tokio::sync::{mpsc, oneshot};

use crate::disk::{Disk, Durability, IfMissing};
use crate::drive::body::Body;
use crate::drive::descriptors::{Checksums, Slot};
use crate::drive::error::{is_shortage, is_unreadable};
use crate::drive::integrity::Summed;
use crate::drive::sums::{InlineSums, Sum, Sums, ZEROS};
use crate::drive::{Drive, DriveError};
use crate::journal::{Extent, Place, Redo};

/// An object on its way into a bundle.
pub struct Parcel<F> {
    object: ObjectId,
    data: Bytes,
    sums: Vec<Sum>,
    /// It is dropped if the object cannot be bundled.
    done: oneshot::Sender<(Body<F>, InlineSums)>,
}

/// A parcel whose bytes the page cache has.
struct Written<F> {
    parcel: Parcel<F>,
    file: F,
    extent: Extent,
}

impl<D: Disk> Drive<D> {
    /// Stores a new object in a bundle, durably, or returns false if it must have a file. `summed` begins at offset 0,
    /// and the caller holds the object's lock.
    pub(in crate::drive) async fn bundle(
        &self,
        object: ObjectId,
        slot: &Slot<D::File>,
        summed: &Summed,
    ) -> Result<bool, DriveError> {
        if summed.data.len() as u64 > self.setting.bundling.object_bytes_max {
            return Ok(false);
        }
        let sums = summed.sums_alone();
        // A file system may keep zeros as a hole, and a bundle that is one hole is removed.
        if sums.iter().all(|&sum| sum == Sum::HOLE) || !self.is_unwritten(object, slot).await? {
            return Ok(false);
        }
        let _permit = self.bundles.moves.acquire().await;
        let (done, outcome) = oneshot::channel();
        self.bundles.arrivals.lock().push(Parcel { object, data: summed.data.clone(), sums, done });
        self.bundles.arrived.notify_one();
        let outcome = tokio::select! {
            biased;
            closed = self.journal.closed() => return Err(closed.into()),
            outcome = outcome => outcome,
        };
        let Ok((body, inline)) = outcome else { return self.check_working().map(|()| false) };
        let sums = Sums::open(&self.disk, object, inline, u64::MAX).await?;
        *slot.sums.lock() = Checksums::Sound(sums);
        *slot.body.lock() = Some(body);
        Ok(true)
    }

    /// Whether the object has no bytes that were written since the server started, or that were ever stable. It may
    /// have a file with unstable ones from before a crash, which its extent then hides.
    async fn is_unwritten(&self, object: ObjectId, slot: &Slot<D::File>) -> io::Result<bool> {
        // The entry knows of unstable writes also after a hang, which the descriptors do not outlast.
        if self.table.lock().get(object).written_at != Timestamp::default() || slot.body.lock().is_some() {
            return Ok(false);
        }
        // The next checkpoint needs the pack anyway, and one that stays open spares its other objects a search.
        match self.published_sums(object, IfMissing::Create).await {
            Err(error) if is_unreadable(&error) => Ok(false),
            inline => Ok(inline?.is_empty()),
        }
    }

    /// Appends the objects that arrive, until the drive fails.
    pub(in crate::drive) async fn fill_bundles(&self) -> DriveError {
        let (written, mut to_commit) = mpsc::unbounded_channel();
        let write = async {
            let mut end = self.table.lock().bundles_end();
            loop {
                self.bundles.arrived.notified().await;
                let parcels = std::mem::take(&mut *self.bundles.arrivals.lock());
                for parcel in self.write_parcels(parcels, &mut end).await {
                    let _ = written.send(parcel);
                }
            }
        };
        let commit = async {
            loop {
                let mut group = Vec::new();
                to_commit.recv_many(&mut group, usize::MAX).await;
                if let Err(error) = self.commit_parcels(group).await {
                    return error;
                }
            }
        };
        tokio::select! {
            biased;
            error = write => error,
            error = commit => error,
        }
    }

    /// Writes the parcels at `end`, and moves that on. If that fails, it returns none, and their writers try files.
    async fn write_parcels(&self, parcels: Vec<Parcel<D::File>>, end: &mut Place) -> Vec<Written<D::File>> {
        if parcels.is_empty() {
            return Vec::new();
        }
        let is_full = end.offset() >= self.setting.bundling.bundle_bytes;
        let start = if is_full { end.next_bundle() } else { *end };
        let (mut chunks, mut extents, mut next) = (Vec::new(), Vec::new(), start);
        for Parcel { data, .. } in &parcels {
            let extent = Extent { start: next, length: data.len() as u64 };
            next = extent.end();
            let padding = (next.offset() - extent.start.offset() - extent.length) as usize;
            chunks.extend([data.clone(), Bytes::from_static(&ZEROS[..padding])]);
            extents.push(extent);
        }
        match self.append_to_bundle(start, chunks).await {
            Ok(file) => {
                *end = next;
                let written = |(parcel, extent)| Written { parcel, file: file.clone(), extent };
                parcels.into_iter().zip(extents).map(written).collect()
            }
            Err(error) => {
                if !is_shortage(&error) {
                    tracing::warn!("drive {:?} gives up bundle {:08x}: {error}", self.path(), start.bundle());
                    *end = start.next_bundle();
                }
                Vec::new()
            }
        }
    }

    async fn append_to_bundle(&self, start: Place, chunks: Vec<Bytes>) -> io::Result<D::File> {
        let file = self.bundles.file_to_fill(start.bundle()).await?;
        if let Err(error) = self.disk.write(&file, start.offset(), chunks, Durability::Cached).await {
            // A full disk gets back the part that fitted.
            self.disk.truncate(&file, start.offset()).await?;
            return Err(error);
        }
        Ok(file)
    }

    /// Makes the parcels durable: by a copy in the journal if they are few, or else by a sync.
    async fn commit_parcels(&self, group: Vec<Written<D::File>>) -> Result<(), DriveError> {
        let is_journalled = self.journal.takes_data(group.iter().map(|it| it.extent.length).sum());
        if !is_journalled {
            for run in group.chunk_by(|a, b| a.extent.start.bundle() == b.extent.start.bundle()) {
                self.setting.metrics.object_syncs.inc();
                self.disk
                    .sync(&run[0].file)
                    .await
                    .map_err(|error| self.fail("cannot sync a bundle", error))?;
            }
        }
        let (now, first_bundle) = (self.setting.clock.now(), self.table.lock().bundles_end().bundle());
        let mut moves = Vec::with_capacity(group.len());
        for Written { parcel: Parcel { object, data, sums, done }, file, extent } in group {
            let inline = InlineSums::bundled(extent, sums);
            let data = if is_journalled { data } else { Bytes::new() };
            let encoded = inline.encode(object);
            self.record(object, Redo::Bundle { extent, inline: encoded.clone(), data }, |entry| {
                entry.written_at = now.but_after(entry.written_at);
                entry.durable_length = extent.length;
            });
            moves.push((object, encoded, done, (Body::Bundled(file, extent), inline)));
        }
        self.journal.flush().await?;
        for (object, encoded, done, bundled) in moves {
            let mut table = self.table.lock();
            table.set_inline_sums(object, encoded);
            table.finish(object);
            drop(table);
            let _ = done.send(bundled);
        }
        let last_bundle = self.table.lock().bundles_end().bundle();
        for full in first_bundle..last_bundle {
            self.free_in_bundle(full, &[]).await?;
        }
        Ok(())
    }
}
