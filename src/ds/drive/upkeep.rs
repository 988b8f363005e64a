//! What a drive does by itself: write the journal, take checkpoints, and watch its disk.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use super::error::is_shortage;
use super::identity::IDENTITY;
use super::space::ROOM_BYTES_MIN;
use super::sums::{Change, pack_of};
use super::{Drive, DriveError, PARALLEL_OBJECTS_MAX};
use crate::disk::{Disk, Durability, IfMissing};
use crate::journal::Record;

const WATCH_INTERVAL: Duration = Duration::from_millis(250);
/// The longest time between checkpoints. It bounds how long a failed write-back of journalled bytes goes unnoticed on a
/// quiet drive.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(60);
const STREAM_BYTES_MIN: u64 = 1 << 20;
const PARALLEL_PACKS_MAX: usize = 16;
const TEST_FILE: &str = "trial";

impl<D: Disk> Drive<D> {
    /// Does the drive's background work, and must run for as long as the drive is used. Returns if the drive fails.
    pub async fn run(&self) {
        if self.failure().is_some() {
            return;
        }
        tokio::select! {
            biased;
            _ = self.fail_on_hang() => {}
            error = self.journal.write_frames() => drop(self.fail("cannot write its journal", error)),
            _ = self.fill_bundles() => {}
            _ = self.take_checkpoints() => {}
            _ = self.watch() => {}
            () = self.settle_regularly() => {}
            () = self.write_streams_behind() => {}
        }
    }

    /// Syncs the drive, leaving nothing unstable and nothing to redo.
    pub async fn stop(&self) -> Result<(), DriveError> {
        let mut objects = self.descriptors.lock().unstable_objects();
        objects.extend(self.table.lock().dirty_objects());
        self.settle_all(objects, PARALLEL_OBJECTS_MAX).await;
        self.journal.flush().await?;
        self.checkpoint().await
    }

    /// Makes the files hold all that the journal does, so that the journal can start afresh.
    pub(super) async fn checkpoint(&self) -> Result<(), DriveError> {
        let _only_one = self.checkpointing.lock().await;
        self.check_working()?;
        let (mark, records, inline_sums) = {
            let table = self.table.lock();
            (self.journal.mark(), table.snapshot(), table.inline_sums())
        };
        self.setting.metrics.checkpoints.inc();
        // One call for thousands of small files, which also reports errors of those that were closed.
        self.disk.sync_all().await.map_err(|error| self.fail("cannot sync its file system", error))?;
        self.check_working()?;
        // Only now is all that they cover durable.
        let mut snapshot = self.store_inline_sums(&inline_sums).await?;
        // After them, as an unfinished move has newer checksums.
        snapshot.extend(records);
        let written = self.journal.write_snapshot(mark, snapshot).await;
        written.map_err(|error| self.fail("cannot write its journal", error))
    }

    /// Writes inline checksums to their packs. Returns those that found no room or no descriptor, for the snapshot to
    /// carry.
    async fn store_inline_sums(&self, inline_sums: &[Change]) -> Result<Vec<Record>, DriveError> {
        let by_pack = inline_sums.chunk_by(|(a, _), (b, _)| pack_of(*a) == pack_of(*b));
        let writes: Vec<_> = by_pack.map(|changes| self.store_pack(changes)).collect();
        let left: Vec<_> = stream::iter(writes).buffered(PARALLEL_PACKS_MAX).collect().await;
        let left = left.into_iter().collect::<Result<Vec<_>, _>>()?.concat();
        Ok(left.into_iter().map(|(object, inline)| Record::InlineSums { object, inline }).collect())
    }

    async fn store_pack<'a>(&self, changes: &'a [Change]) -> Result<&'a [Change], DriveError> {
        match self.packs.write(pack_of(changes[0].0), changes).await {
            Ok(()) => self.table.lock().forget_inline_sums(changes),
            Err(error) if is_shortage(&error) => return Ok(changes),
            Err(error) => return Err(self.fail("cannot store checksums", error)),
        }
        Ok(&[])
    }

    async fn take_checkpoints(&self) -> Result<(), DriveError> {
        loop {
            let is_due = tokio::select! {
                biased;
                () = self.journal.crowded() => true,
                () = self.checkpoint_wanted.notified() => true,
                () = sleep(CHECKPOINT_INTERVAL) => self.journal.has_records_since_snapshot(),
            };
            if is_due {
                self.checkpoint().await?;
                self.look_at_space()?;
            }
        }
    }

    /// Begins to write out files that are being streamed. Otherwise the medium would rest while a checkpoint arrives,
    /// and the network while it is committed.
    async fn write_streams_behind(&self) {
        loop {
            sleep(WATCH_INTERVAL).await;
            let streams = self.descriptors.lock().take_streams(STREAM_BYTES_MIN);
            for file in streams {
                // The object's next sync reports whatever goes wrong.
                let _ = self.disk.write_behind(&file).await;
            }
        }
    }

    async fn watch(&self) -> Result<(), DriveError> {
        loop {
            sleep(WATCH_INTERVAL).await;
            self.check_working()?;
            match self.disk.exists(IDENTITY).await {
                Ok(true) => {}
                Ok(false) => return Err(self.fail("its identity file is gone", "was the disk unmounted?")),
                Err(error) => return Err(self.fail("cannot see its identity file", error)),
            }
            self.look_at_space()?;
            if self.space.lock().needs_test_write() && self.takes_a_write().await {
                self.change_space(|space| space.was_refused = false);
            }
            self.keep_spare().await;
        }
    }

    async fn takes_a_write(&self) -> bool {
        let Ok(file) = self.disk.open(TEST_FILE, IfMissing::Create).await else { return false };
        let removed = self.disk.remove(TEST_FILE).await;
        let data = vec![vec![0; ROOM_BYTES_MIN as usize].into()];
        removed.is_ok() && self.disk.write(&file, 0, data, Durability::Cached).await.is_ok()
    }
}
