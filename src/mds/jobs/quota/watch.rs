//! Measuring the files that could take a quota beyond its limit, and stopping those that do.
//!
//! Each file has a transaction of its own, so one with a damaged record keeps no other unwatched. The watch tells
//! nobody anything, and so waits for no commit.

use std::collections::BTreeMap;
use std::time::Duration;

use fanfs_layout::{FileId, SegmentIndex};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::QuotaJob;
use crate::error::FsError;
use crate::fs::Tx;
use crate::limits::PAGE_ROWS;
use crate::quota::{Arrivals, Covering, ROUND_INTERVAL};
use crate::schema::{Quota, UNSEALED};
use crate::txn::Pager;

/// How soon a file that waits for a layout is measured.
const URGENT_INTERVAL: Duration = Duration::from_millis(20);

/// A file under a quota on bytes that may be growing.
struct Writer {
    allocated_bytes: u64,
    /// The most that its unsealed segments can add.
    growth_max: u64,
    may_be_written: bool,
    quotas: Covering,
}

/// The open files under a quota, and at most how much they can add.
struct Exposure {
    quota: Quota,
    bytes: u64,
    files: Vec<FileId>,
}

/// Has `file` watched, and gives it, if it is under a quota and may be growing. Otherwise it is watched no more.
fn look_at(tx: &mut Tx, file: FileId) -> Result<Option<Writer>, FsError> {
    let (watched, now) = (tx.fs().quotas().writers(), tx.now());
    if let Some(inode) = tx.find_inode(file)?.filter(|inode| inode.is_unsealed())
        && (!tx.is_current(&inode)? || tx.file_state(file)?.has_write_layout())
    {
        let quotas = tx.fs().quotas().byte_quotas_over(tx, &inode)?;
        if !quotas.is_empty() {
            let body = inode.file()?.clone();
            let longest = body.stripe.range(SegmentIndex(body.segment_limit.saturating_sub(1)));
            let writer = Writer {
                allocated_bytes: body.allocated_bytes,
                growth_max: (longest.end - longest.start) * u64::from(body.unsealed_segments),
                may_be_written: tx.state().may_be_written(file)?,
                quotas,
            };
            tx.on_commit(move || watched.watch(file, &body, now));
            return Ok(Some(writer));
        }
    }
    tx.on_commit(move || watched.forget(file));
    Ok(None)
}

impl QuotaJob {
    /// Runs for as long as the server does. A step that fails has logged why, and comes round again.
    pub(super) async fn watch_writers(&self) {
        let mut next_round = Instant::now();
        loop {
            if Instant::now() >= next_round {
                next_round = Instant::now() + ROUND_INTERVAL;
                let _ = self.find_arrivals().await;
                self.choose_files_to_measure().await;
            }
            self.measure_writers().await;
            sleep(if self.fs.quotas().count() > 0 { URGENT_INTERVAL } else { ROUND_INTERVAL }).await;
        }
    }

    async fn writer(&self, file: FileId) -> Option<Writer> {
        self.fs.attempt(|tx| look_at(tx, file)).await.ok().flatten()
    }

    /// Says whether the quota has less room than `bytes`. One whose directory has been removed has enough.
    async fn lacks_room(&self, quota: Quota, bytes: u64) -> bool {
        let room = self.fs.attempt(|tx| self.fs.quotas().byte_room(tx, &[quota], bytes)).await;
        room.is_ok_and(|room| room < bytes)
    }

    /// Finds the files that were being written before they came under a quota, or before this server started.
    async fn find_arrivals(&self) -> Result<(), FsError> {
        let Arrivals { files, may_be_any } = self.fs.quotas().writers().take_arrivals();
        for file in files {
            self.writer(file).await;
        }
        let mut pager = Pager::by_file(self.fs.db(), UNSEALED.all());
        while may_be_any && !pager.has_ended() {
            let (files, rest) = self.fs.attempt(|tx| pager.scan(tx)).await?;
            for file in files {
                self.writer(file).await;
            }
            pager = rest;
        }
        Ok(())
    }

    /// Has those files measured that could take a quota beyond its limit, and those whose writers have left.
    async fn choose_files_to_measure(&self) {
        let (watched, mut exposures) = (self.fs.quotas().writers(), BTreeMap::new());
        for file in watched.files() {
            let Some(writer) = self.writer(file).await else { continue };
            if !writer.may_be_written {
                watched.request_measuring([file]);
            }
            for quota in writer.quotas {
                let sum = exposures.entry(quota.directory).or_insert(Exposure {
                    quota,
                    bytes: 0,
                    files: Vec::new(),
                });
                sum.bytes = sum.bytes.saturating_add(writer.growth_max);
                sum.files.push(file);
            }
        }
        for Exposure { quota, bytes, files } in exposures.into_values() {
            if self.lacks_room(quota, bytes).await {
                watched.request_measuring(files);
            }
        }
    }

    async fn measure_writers(&self) {
        let files = Vec::from_iter(self.fs.quotas().writers().take_to_measure());
        for files in files.chunks(PAGE_ROWS) {
            // A data server that does not answer takes no writes either.
            let calls: Vec<_> =
                files.iter().map(|&file| timeout(ROUND_INTERVAL, self.io.refresh(file))).collect();
            join_all(calls).await;
            self.stop_growth_at_limits(files).await;
            self.fs.db().note_progress();
        }
    }

    /// Seals those of `files`, which have just been measured, that have grown under a full quota. Their writers are
    /// then redirected, and so have each write checked.
    async fn stop_growth_at_limits(&self, files: &[FileId]) {
        let mut is_full = BTreeMap::new();
        for &file in files {
            let Some(writer) = self.writer(file).await else { continue };
            if !self.fs.quotas().writers().note_measured(file, writer.allocated_bytes, self.fs.db().now()) {
                continue;
            }
            for quota in writer.quotas {
                let full = match is_full.get(&quota.directory) {
                    Some(&full) => full,
                    None => self.lacks_room(quota, 1).await,
                };
                is_full.insert(quota.directory, full);
                if full {
                    let _ = self.fs.attempt(|tx| tx.objects().seal(file)).await;
                    break;
                }
            }
        }
    }
}
