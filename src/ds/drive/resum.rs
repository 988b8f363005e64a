//! Loads an object's checksums, and computes again those that a crash has left in doubt.

use std::ops::Range;
use std::time::Duration;

use fanfs_control::{ObjectRef, Sought};
use fanfs_layout::ObjectId;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use super::body::Body;
use super::descriptors::{Checksums, Slot};
use super::error::as_damage;
use super::identity::object_name;
use super::integrity::Guarded;
use super::sums::{BLOCK_BYTES, InlineSums, Source, Sum, Sums, blocks_of, bytes_of, whole};
use super::{Drive, DriveError};
use crate::disk::{Disk, IfMissing};
use crate::journal::{Blocks, Redo};

pub const CHUNK_BLOCKS: u64 = 256;
/// How long blocks stay dirty at most if nobody syncs their object, as after small stable overwrites.
const SETTLE_INTERVAL: Duration = Duration::from_secs(30);
const PARALLEL_SETTLES_MAX: usize = 8;

impl<D: Disk> Drive<D> {
    /// Fills in the slot's checksums if they are unread. The caller holds the object's lock.
    pub(super) async fn load_sums(
        &self,
        target: ObjectRef,
        slot: &Slot<D::File>,
        file: &D::File,
    ) -> Result<(), DriveError> {
        if !matches!(*slot.sums.lock(), Checksums::Unread) {
            return Ok(());
        }
        let (sums, has_changed) = match self.count_damage(self.read_sums(target, file.clone()).await) {
            Ok((sums, has_changed)) => (Checksums::Sound(sums), has_changed),
            Err(DriveError::Damaged) => (Checksums::Damaged, false),
            Err(error) => return Err(error),
        };
        *slot.sums.lock() = sums;
        if has_changed { self.sync(target.object, slot, file).await } else { Ok(()) }
    }

    /// Sums the writes that recovery has redone, before its checkpoint forgets them.
    pub(super) async fn sum_redone_writes(&self, object: ObjectId) -> Result<(), DriveError> {
        let summed = async {
            let file = self.disk.open(&object_name(object), IfMissing::Fail).await.map_err(as_damage)?;
            self.read_sums(ObjectRef { object, stored_length: 0 }, file).await
        };
        self.table.lock().suspect(object);
        let summed = summed.await;
        let mut table = self.table.lock();
        match summed {
            Ok((mut sums, _)) => table.set_inline_sums(object, sums.publish()),
            // Whoever uses the object will find that too.
            Err(DriveError::Damaged) => {}
            Err(error) => return Err(error),
        }
        table.trust(object);
        Ok(())
    }

    /// Reads an object's checksums, and says whether they differ from the published ones.
    async fn read_sums(
        &self,
        ObjectRef { object, stored_length }: ObjectRef,
        file: D::File,
    ) -> Result<(Sums<D::File>, bool), DriveError> {
        let length = self.disk.status(&file)?.length;
        let (entry, is_suspect) = {
            let table = self.table.lock();
            (table.get(object), table.is_suspect(object))
        };
        let inline = match length {
            0 => Default::default(),
            _ => self.published_sums(object, IfMissing::Fail).await.map_err(as_damage)?,
        };
        let may_lack_inline_sums = length == 0 || is_suspect || entry.durable_length.max(stored_length) == 0;
        let inline = if inline.is_empty() && may_lack_inline_sums {
            InlineSums::default()
        } else {
            InlineSums::decode(object, &inline)
                .filter(|inline| inline.place.is_none())
                .ok_or(DriveError::Damaged)?
        };
        // An unfinished truncation has shortened the file. Any other short file is lost, and must go on looking so.
        let length_max = if is_suspect { length } else { u64::MAX };
        let sums = Sums::open(&self.disk, object, inline, length_max).await?;
        let (mut guarded, dirty) = (Guarded { object, body: Body::Own(file), sums }, entry.dirty.range());
        let has_grown = length > guarded.sums.length();
        if has_grown {
            self.sum_appended(&mut guarded, length, &dirty).await?;
        }
        if is_suspect && (!dirty.is_empty() || guarded.sums.length() < guarded.sums.published_length()) {
            self.sum_again(&mut guarded, dirty).await?;
            guarded.sums.recount(&self.disk).await?;
        }
        Ok((guarded.sums, has_grown || is_suspect))
    }

    async fn sum_appended(
        &self,
        guarded: &mut Guarded<D::File>,
        length: u64,
        dirty: &Range<u64>,
    ) -> Result<(), DriveError> {
        let blocks = blocks_of(&(guarded.sums.length()..length));
        // The inline checksums still vouch for the start of the block in which they end.
        let shared = blocks.start;
        let is_damaged = !dirty.contains(&shared)
            && match self.count_damage(self.read_blocks(guarded, shared..shared + 1, Source::Cache).await) {
                Err(DriveError::Damaged) => true,
                read => read.map(|_| false)?,
            };
        guarded.sums.grow(&self.disk, length).await?;
        self.sum_again(guarded, blocks).await?;
        if is_damaged {
            guarded.sums.put(&self.disk, shared, &[Sum::DAMAGED], 0).await?;
        }
        Ok(())
    }

    /// Computes the sums of `blocks` anew, from their bytes as they are.
    async fn sum_again(&self, guarded: &mut Guarded<D::File>, blocks: Range<u64>) -> Result<(), DriveError> {
        let (file, sums) = (guarded.body.to_change()?, &mut guarded.sums);
        let (mut at, end) = (blocks.start, blocks.end.min(sums.length().div_ceil(BLOCK_BYTES)));
        while at < end {
            if end - at > CHUNK_BLOCKS {
                let data = self.disk.seek(file, at * BLOCK_BYTES, Sought::Data).await.map_err(as_damage)?;
                let hole_end = data.map_or(end, |offset| end.min(offset / BLOCK_BYTES));
                sums.clear(&self.disk, at..hole_end).await?;
                at = hole_end;
            }
            let chunk = at..end.min(at + CHUNK_BLOCKS);
            let bytes = bytes_of(&chunk, sums.length());
            let read = self.disk.read(file, bytes.start, (bytes.end - bytes.start) as usize).await;
            let found: Vec<Sum> = Sum::of_each(&whole(read, &bytes)?).collect();
            sums.put(&self.disk, at, &found, 0).await?;
            at = chunk.end;
        }
        Ok(())
    }

    /// Leaves nothing of the object unstable or dirty. Returns its length, if it exists. The caller holds its lock.
    pub(super) async fn settle(
        &self,
        target: ObjectRef,
        slot: &Slot<D::File>,
    ) -> Result<Option<u64>, DriveError> {
        let (object, found) = (target.object, self.examine(target, slot, IfMissing::Fail).await?);
        let is_dirty = !found.entry.dirty.range().is_empty();
        let is_unstable = self.descriptors.lock().is_unstable(object);
        match found.file() {
            Some(file) if is_dirty || is_unstable => self.sync(object, slot, file).await?,
            None if is_dirty => {
                self.table.lock().trust(object);
                self.record(object, Redo::Nothing, |entry| entry.dirty = Blocks::default());
            }
            _ => {}
        }
        Ok(found.body.map(|_| found.length))
    }

    pub(super) async fn settle_all(&self, objects: Vec<ObjectId>, parallel_max: usize) {
        let settle = |object| async move {
            let slot = self.slot(object);
            let _guard = slot.lock.lock().await;
            // An error has failed the drive, or waits for the object's next user.
            let _ = self.settle(ObjectRef { object, stored_length: 0 }, &slot).await;
        };
        stream::iter(objects).for_each_concurrent(parallel_max, settle).await;
    }

    /// Settles objects with dirty ranges at intervals. The first round takes what the last crash left, which may be too
    /// much to hold up a start for.
    pub(super) async fn settle_regularly(&self) {
        loop {
            let dirty = self.table.lock().dirty_objects();
            self.settle_all(dirty, PARALLEL_SETTLES_MAX).await;
            sleep(SETTLE_INTERVAL).await;
        }
    }
}
