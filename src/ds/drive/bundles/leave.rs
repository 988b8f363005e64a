//! How objects get out of a bundle, and how the space that they leave is freed.

use std::io;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use fanfs_control::Sought;
use fanfs_layout::ObjectId;
use tokio::time::sleep;

use crate::disk::{Disk, Durability, IfMissing};
use crate::drive::descriptors::Slot;
use crate::drive::error::{is_out_of_space, is_shortage, is_unreadable};
use crate::drive::identity::{bundle_name, object_name};
use crate::drive::sums::{InlineSums, Source};
use crate::drive::{Drive, DriveError};
use crate::journal::{Entry, Extent, Redo};

/// The pause before a bundle is opened again, when the process had no descriptor or memory for it.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(100);

/// What becomes of a bundled object whose bytes cannot be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IfUnreadable {
    Stay,
    /// It leaves without them, and so is lost. That is for an intent, which cannot be refused.
    Leave,
}

impl<D: Disk> Drive<D> {
    /// Gives the object a file of its own, if it is bundled. Bytes and checksums move as they are, so damage stays
    /// damage. The caller holds the object's lock.
    pub(in crate::drive) async fn unbundle(
        &self,
        object: ObjectId,
        slot: &Slot<D::File>,
        if_unreadable: IfUnreadable,
    ) -> Result<(), DriveError> {
        let Some((extent, inline)) = self.find_bundled(object).await? else { return Ok(()) };
        let read = match self.bundles.body(extent).await? {
            Some(body) => body.read(&self.disk, object, (0, extent.length as usize), Source::Cache).await,
            None => Ok(Vec::new()),
        };
        let data = match read {
            Err(error) if is_unreadable(&error) && if_unreadable == IfUnreadable::Leave => Vec::new(),
            Err(error) if is_unreadable(&error) => return self.count_damage(Err(DriveError::Damaged)),
            data => data?,
        };
        let file = match self.write_own_file(object, data.into()).await {
            Err(error) if is_out_of_space(&error) => {
                self.disk.remove(&object_name(object)).await?;
                self.bundles.release_spare().await?;
                return Err(error.into());
            }
            file => file?,
        };
        self.setting.metrics.object_syncs.inc();
        let synced = self.disk.sync(&file).await;
        synced.map_err(|error| self.fail(&format!("cannot sync object {object}"), error))?;
        let inline = InlineSums { place: None, ..inline }.encode(object);
        let keep_length = |entry: &mut Entry| entry.durable_length = extent.length;
        self.leave_bundle(object, slot, (extent, inline), keep_length).await
    }

    async fn write_own_file(&self, object: ObjectId, data: Bytes) -> io::Result<D::File> {
        let file = self.disk.open(&object_name(object), IfMissing::Create).await?;
        if self.disk.status(&file)?.length > 0 {
            self.disk.truncate(&file, 0).await?;
        }
        self.disk.write(&file, 0, vec![data], Durability::Cached).await.map(|()| file)
    }

    /// Puts `inline` in force in place of the checksums that name `extent`, and frees that. Without any, the object is
    /// removed. The caller holds the object's lock.
    pub(in crate::drive) async fn leave_bundle(
        &self,
        object: ObjectId,
        slot: &Slot<D::File>,
        (extent, inline): (Extent, Bytes),
        change: impl FnOnce(&mut Entry),
    ) -> Result<(), DriveError> {
        let _permit = self.bundles.moves.acquire().await;
        let is_removed = inline.is_empty();
        self.record(object, Redo::Unbundle { extent, inline: inline.clone() }, change);
        self.journal.flush().await?;
        slot.close();
        self.table.lock().set_inline_sums(object, inline);
        self.vacate(extent).await?;
        if is_removed {
            // A crash may have left files that the extent hid.
            let removed = self.remove_files(object).await;
            removed.map_err(|error| self.fail(&format!("cannot remove object {object}"), error))?;
        }
        self.table.lock().finish(object);
        Ok(())
    }

    async fn vacate(&self, extent: Extent) -> Result<(), DriveError> {
        self.bundles.vacated.lock().push(extent);
        // Whoever comes first frees all that wait, so that neighbours share a call.
        let _only_one = self.bundles.freeing.lock().await;
        let extents = std::mem::take(&mut *self.bundles.vacated.lock());
        self.free(extents).await?;
        self.check_working()
    }

    pub(super) async fn free(&self, mut extents: Vec<Extent>) -> Result<(), DriveError> {
        extents.sort_unstable_by_key(|extent| extent.start);
        for in_one in extents.chunk_by(|a, b| a.start.bundle() == b.start.bundle()) {
            let runs = in_one.chunk_by(|a, b| a.end() == b.start);
            let holes = runs.map(|run| run[0].start.offset()..run[run.len() - 1].end().offset());
            self.free_in_bundle(in_one[0].start.bundle(), &Vec::from_iter(holes)).await?;
        }
        Ok(())
    }

    /// Punches holes in a bundle, and removes it if it is full of them.
    pub(super) async fn free_in_bundle(&self, bundle: u64, holes: &[Range<u64>]) -> Result<(), DriveError> {
        let file = loop {
            match self.bundles.file(bundle).await {
                Err(error) if is_shortage(&error) => sleep(SHORTAGE_PAUSE).await,
                file => break file,
            }
        };
        let freed = async {
            let Some(file) = file? else { return Ok(()) };
            for hole in holes {
                self.disk.punch(&file, hole.clone()).await?;
            }
            let is_closed = bundle < self.table.lock().bundles_end().bundle();
            if is_closed && self.disk.seek(&file, 0, Sought::Data).await?.is_none() {
                self.disk.remove(&bundle_name(bundle)).await?;
            }
            io::Result::Ok(())
        };
        freed.await.map_err(|error| self.fail("cannot free space in a bundle", error))
    }
}
