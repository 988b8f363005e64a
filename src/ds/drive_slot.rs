//! A configured drive directory, on its way from locked to serving.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use fanfs_control::{DriveReport, JoiningDrive};
use fanfs_layout::{ClusterId, DriveId, Epoch};
use fanfs_rpc::net::descriptor_limit;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::clock::ClusterClock;
use super::disk::{Disk, LocalDisk};
use super::drive::{self, Bundling, Drive, Journalling, Loaded, Setting};
use super::engine::Workers;
use super::metadata_copy::MetadataDirectory;
use super::metrics::Metrics;

const DESCRIPTORS_PER_DRIVE_MIN: usize = 8;
const DESCRIPTORS_PER_DRIVE_MAX: usize = 16 * 1024;
const OPEN_ENTRIES_MAX: usize = 1 << 20;
const CLOSED_ENTRIES_MAX: usize = 128 * 1024;

pub struct DriveSlot<D: Disk> {
    disk: D,
    filesystem: u64,
    /// The size of the journal, should the drive have to be formatted.
    journal_bytes: u64,
    setting: Setting,
    /// The drive as it was read, until it is recovered.
    loaded: Option<Loaded<D>>,
    drive: Option<Arc<Drive<D>>>,
    metadata: Option<Arc<MetadataDirectory<D>>>,
    /// The successor of a drive that hung. It takes over at the next join.
    successor: Arc<Mutex<Option<Arc<Drive<D>>>>>,
    /// The epoch of the first join with the drive. Older handles may have written bytes that are lost.
    joined_at: Option<Epoch>,
    /// Ends the drive's own tasks when this is dropped, which frees the directory.
    running: DropGuard,
}

/// Locks and reads the directories, and changes nothing in them. The node will have `drive_count` in all.
pub async fn open_all(
    paths: &[PathBuf],
    drive_count: usize,
    changed: &Arc<Notify>,
    clock: &Arc<ClusterClock>,
    metrics: &Metrics,
) -> anyhow::Result<Vec<DriveSlot<LocalDisk>>> {
    let mut disks: Vec<LocalDisk> = Vec::new();
    for path in paths {
        let disk = LocalDisk::new(path).with_context(|| format!("drive {path:?}"))?;
        if let Some(first) = disks.iter().position(|earlier| earlier.is_same_directory(&disk)) {
            bail!("drives {:?} and {path:?} are the same directory; list it once", paths[first]);
        }
        disks.push(disk);
    }
    // Over half is left for connections, and for a metadata server in the same process. A large object
    // has two files, and bundles and packs of checksums take a few more.
    let descriptors_max = (descriptor_limit() / 5 / drive_count.max(1))
        .clamp(DESCRIPTORS_PER_DRIVE_MIN, DESCRIPTORS_PER_DRIVE_MAX);
    try_join_all(paths.iter().zip(disks).map(|(path, disk)| async move {
        let path = path.to_string_lossy().into_owned();
        disk.lock().await.with_context(|| format!("drive {path:?}"))?;
        let space = disk.space().with_context(|| format!("drive {path:?}"))?;
        let setting = Setting {
            metrics: metrics.for_drive(&path),
            path,
            descriptors_max,
            open_entries_max: OPEN_ENTRIES_MAX,
            closed_entries_max: CLOSED_ENTRIES_MAX,
            journalling: Journalling::default(),
            bundling: Bundling::default(),
            changed: changed.clone(),
            clock: clock.clone(),
        };
        DriveSlot::open(disk.filesystem(), disk, drive::journal_bytes(space), setting).await
    }))
    .await
}

impl<D: Disk> DriveSlot<D> {
    /// Reads the directory, and changes nothing in it.
    pub async fn open(
        filesystem: u64,
        disk: D,
        journal_bytes: u64,
        setting: Setting,
    ) -> anyhow::Result<Self> {
        let loaded = Loaded::read(disk.clone()).await.with_context(|| format!("drive {:?}", setting.path))?;
        Ok(Self {
            disk,
            filesystem,
            journal_bytes,
            setting,
            loaded,
            drive: None,
            metadata: None,
            successor: Arc::default(),
            joined_at: None,
            running: CancellationToken::new().drop_guard(),
        })
    }

    pub fn path(&self) -> &str {
        &self.setting.path
    }

    pub fn drive(&self) -> Option<&Arc<Drive<D>>> {
        self.drive.as_ref()
    }

    pub fn metadata(&self) -> Option<Arc<MetadataDirectory<D>>> {
        self.metadata.clone()
    }

    pub fn is_blank(&self) -> bool {
        self.loaded.is_none() && self.drive.is_none()
    }

    pub async fn format(&mut self, cluster: ClusterId) -> anyhow::Result<()> {
        let formatted = async {
            drive::format(&self.disk, cluster, self.journal_bytes).await?;
            Loaded::read(self.disk.clone()).await
        };
        self.loaded = formatted.await.with_context(|| format!("cannot format drive {:?}", self.path()))?;
        tracing::info!("formatted drive {:?}", self.path());
        Ok(())
    }

    /// Recovers the drive and sets it running, unless it is blank or runs already.
    pub async fn start(&mut self, workers: &Workers) {
        if let Some(loaded) = self.loaded.take() {
            let mut drive = Arc::new(loaded.recover(self.setting.clone()).await);
            self.metadata =
                Some(MetadataDirectory::open(self.disk.clone(), drive.identity().uuid, self.path()).await);
            self.drive = Some(drive.clone());
            let (successor, changed) = (self.successor.clone(), self.setting.changed.clone());
            let run = async move {
                drive.run().await;
                while let Some(reattached) = drive.reattach().await {
                    drive = Arc::new(reattached);
                    if drive.failure().is_none() {
                        *successor.lock() = Some(drive.clone());
                        changed.notify_one();
                    }
                    drive.run().await;
                }
            };
            let ended = self.running.token().clone();
            workers.spawn(async move { _ = ended.run_until_cancelled(run).await });
        }
        if let Some(successor) = self.successor.lock().take() {
            tracing::info!("drive {:?} answers again", self.setting.path);
            self.drive = Some(successor);
        }
    }

    pub async fn stop(&self) -> anyhow::Result<()> {
        // A drive that failed earlier has said so then.
        let Some(drive) = self.drive().filter(|drive| drive.failure().is_none()) else { return Ok(()) };
        let stopped = drive.stop().await;
        stopped.map_err(|_| anyhow!("drive {:?}: {}", self.path(), drive.failure().unwrap_or_default()))
    }

    /// Whether a drive that hung could serve again, if the node joined anew.
    pub fn can_reattach(&self) -> bool {
        self.successor.lock().is_some()
    }

    pub fn joining(&self) -> JoiningDrive {
        JoiningDrive {
            path: self.path().to_owned(),
            identity: self.drive().map(|drive| drive.identity()),
            epoch: self.drive().map(|drive| drive.newest_epoch()).unwrap_or_default(),
            newest_object: self.drive().and_then(|drive| drive.newest_object()).unwrap_or_default(),
            has_restarted: self.joined_at.is_none(),
            metadata: self.metadata.as_ref().map(|directory| directory.held()).unwrap_or_default(),
        }
    }

    /// Notes a join, and returns the epoch below which the drive takes no writes.
    pub fn note_joined(&mut self, epoch: Epoch) -> Epoch {
        *self.joined_at.get_or_insert(epoch)
    }

    pub fn report(&self, id: DriveId) -> Option<DriveReport> {
        let health = self.drive()?.health();
        self.setting.metrics.show(&health);
        Some(DriveReport {
            drive: id,
            condition: health.condition,
            filesystem: self.filesystem,
            total_bytes: health.total_bytes,
            free_bytes: health.free_bytes,
            is_saturated: health.is_saturated,
            is_slow: health.is_slow,
        })
    }
}
