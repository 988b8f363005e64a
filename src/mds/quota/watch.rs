//! Measuring the files that could take a quota beyond its limit, and stopping those that do.

use std::collections::BTreeMap;
use std::time::Duration;

use fanfs_layout::{FileId, SegmentIndex};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::limits::{Covering, Quota};
use super::writers::ROUND_INTERVAL;
use crate::MetadataServer;
use crate::core::Core;
use crate::error::FsError;
use crate::mover::OBJECTS_PER_TURN;
use crate::namespace::Inode;

/// For a file that waits for a layout.
const URGENT_INTERVAL: Duration = Duration::from_millis(20);

/// The open files under a quota, and at most how much they can add.
struct Exposure {
    quota: Quota,
    bytes: u64,
    files: Vec<FileId>,
}

impl Core {
    /// As `try_look_at`. A file with a damaged record must not keep the others unwatched.
    fn look_at(&mut self, file: FileId) -> Result<Option<(Inode, Covering)>, FsError> {
        match self.try_look_at(file) {
            Err(FsError::Io) => Ok(None),
            found => found,
        }
    }

    /// Watches `file` if it is under a quota and may be growing. Then gives it, with its quotas.
    fn try_look_at(&mut self, file: FileId) -> Result<Option<(Inode, Covering)>, FsError> {
        if let Some(inode) =
            self.surviving(file)?.filter(|it| it.file().is_ok_and(|body| body.unsealed_segments > 0))
            && (!self.is_current(&inode) || self.state.has_write_layout(file))
        {
            let quotas = self.tables.byte_quotas_over(&inode)?;
            if !quotas.is_empty() {
                self.watch(&inode)?;
                return Ok(Some((inode, quotas)));
            }
        }
        self.quota.writers.remove(&file);
        Ok(None)
    }

    /// Adds what `files` could still take to the `exposure` of their quotas.
    fn survey(&mut self, files: &[FileId], exposure: &mut BTreeMap<FileId, Exposure>) -> Result<(), FsError> {
        for &file in files {
            let Some((inode, quotas)) = self.look_at(file)? else { continue };
            if !self.state.may_be_written(file) {
                self.quota.to_measure.insert(file);
            }
            let body = inode.file()?;
            let longest = body.stripe.range(SegmentIndex(body.segment_limit.saturating_sub(1)));
            let bytes = (longest.end - longest.start) * u64::from(body.unsealed_segments);
            for quota in quotas {
                let sum =
                    exposure.entry(quota.folder).or_insert(Exposure { quota, bytes: 0, files: Vec::new() });
                sum.bytes = sum.bytes.saturating_add(bytes);
                sum.files.push(file);
            }
        }
        Ok(())
    }

    /// For files that have just been measured.
    fn judge_writers(&mut self, files: &[FileId]) -> Result<(), FsError> {
        let mut is_full = BTreeMap::new();
        for &file in files {
            let Some((inode, quotas)) = self.look_at(file)? else { continue };
            let allocated_bytes = inode.file()?.allocated_bytes;
            let now = self.now;
            let has_grown = self.watch(&inode)?.note_measured(allocated_bytes, now);
            for quota in quotas.into_iter().filter(|_| has_grown) {
                let full = match is_full.get(&quota.folder) {
                    Some(&full) => full,
                    None => self.tables.byte_room(&[quota], 1)? == 0,
                };
                is_full.insert(quota.folder, full);
                if full {
                    // Its writers are redirected, and so have each write checked.
                    self.seal(file)?;
                    self.tables.keep();
                }
            }
        }
        self.note_progress();
        Ok(())
    }
}

impl MetadataServer {
    /// One step of the watch, which tells nobody anything and so waits for no commit.
    async fn watch_step<T>(&self, body: impl FnOnce(&mut Core) -> Result<T, FsError>) -> Result<T, FsError> {
        let outcome = self.transact(body).0;
        tokio::task::yield_now().await;
        outcome
    }

    /// Finds the files that were being written before they came under a quota, or before this server started.
    async fn find_arrivals(&self) -> Result<(), FsError> {
        let (known, has_unknown) = {
            let quotas = &mut self.lock().tables.quotas;
            (std::mem::take(&mut quotas.arrivals), std::mem::take(&mut quotas.has_unknown_arrivals))
        };
        let look =
            |core: &mut Core, files: &[FileId]| files.iter().try_for_each(|&it| core.look_at(it).map(drop));
        for files in known.chunks(OBJECTS_PER_TURN) {
            self.watch_step(|core| look(core, files)).await?;
        }
        let mut after = has_unknown.then_some(FileId(0));
        while let Some(last) = after {
            let page = |core: &mut Core| {
                let (files, next) = core.tables.unsealed_after(last)?;
                look(core, &files).map(|()| next)
            };
            after = self.watch_step(page).await?;
        }
        Ok(())
    }

    /// Has those files measured that could take a quota beyond its limit.
    async fn survey_writers(&self) -> Result<(), FsError> {
        self.find_arrivals().await?;
        let (files, mut exposure) =
            (Vec::from_iter(self.lock().quota.writers.keys().copied()), BTreeMap::new());
        for files in files.chunks(OBJECTS_PER_TURN) {
            self.watch_step(|core| core.survey(files, &mut exposure)).await?;
        }
        for Exposure { quota, bytes, files } in exposure.into_values() {
            let choose = |core: &mut Core| {
                if core.tables.byte_room(&[quota], bytes)? < bytes {
                    core.quota.to_measure.extend(files);
                }
                Ok(())
            };
            // Its folder may have been removed.
            let _ = self.watch_step(choose).await;
        }
        Ok(())
    }

    async fn measure_writers(&self) -> Result<(), FsError> {
        let files = Vec::from_iter(std::mem::take(&mut self.lock().quota.to_measure));
        for files in files.chunks(OBJECTS_PER_TURN) {
            // A data server that does not answer takes no writes either.
            join_all(
                files.iter().map(|&file| timeout(ROUND_INTERVAL, self.refresh(file))).collect::<Vec<_>>(),
            )
            .await;
            self.watch_step(|core| core.judge_writers(files)).await?;
        }
        Ok(())
    }

    /// Runs for as long as the server does. A step that fails has logged why, and comes round again.
    pub(super) async fn watch_writers(&self) {
        let mut next_round = Instant::now();
        loop {
            if Instant::now() >= next_round {
                next_round = Instant::now() + ROUND_INTERVAL;
                let _ = self.survey_writers().await;
            }
            let _ = self.measure_writers().await;
            let has_quotas = self.lock().tables.quota_count() > 0;
            sleep(if has_quotas { URGENT_INTERVAL } else { ROUND_INTERVAL }).await;
        }
    }
}
