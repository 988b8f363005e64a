//! A whole data server on disks in memory and on the caller's runtime, for simulations.
//!
//! It uses no thread, and no socket while a [`fanfs_rpc::net::memory::Network`] is installed and the
//! addresses to join are numeric. So a paused clock is exact.

use std::sync::Arc;

use fanfs_config::{Config, DsConfig};
use fanfs_remote::Buckets;
pub use fanfs_remote::memory::{Condition, MemoryBucket};
use fanfs_rpc::net::Listener;
use fanfs_rt::task;
use prometheus::Registry;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::xxh3_64;

use super::DataServer;
pub use super::disk::memory::{MemoryDisk, Stall};
pub use super::drive::INLINE_COVERED_BYTES;
pub use super::drive::replicas::{Replica, replicas};
use super::drive::{Bundling, Journalling, Setting};
use super::drive_slot::DriveSlot;
use super::engine::Workers;
use super::metrics::Metrics;
use super::remote::Gateway;

/// The journal's size. It and the limits below are small, so that short runs reach checkpoints and evictions.
const JOURNAL_BYTES: u64 = 512 << 10;
const DESCRIPTORS_MAX: usize = 16;
const JOURNALLING: Journalling = Journalling { bulky_bytes_min: 2 << 10, busy_objects_min: 2 };
const BUNDLING: Bundling = Bundling { object_bytes_max: INLINE_COVERED_BYTES, bundle_bytes: 32 << 10 };
const CHUNK_BYTES: u64 = 256 << 10;

/// How many objects each drive keeps entries for.
#[derive(Clone, Copy, Debug)]
pub struct Tables {
    pub open_max: usize,
    pub closed_max: usize,
}

impl Default for Tables {
    fn default() -> Self {
        Self { open_max: usize::MAX, closed_max: 64 }
    }
}

/// A running data server. Dropping this kills it: its connections close, and its disks keep their caches.
pub struct SimulatedServer {
    server: Arc<DataServer<MemoryDisk>>,
    disks: Vec<MemoryDisk>,
    stop: CancellationToken,
    running: JoinHandle<anyhow::Result<()>>,
}

impl SimulatedServer {
    /// Starts a server with a disk for each of `ds.drives`. Blank ones are formatted when the metadata server says so.
    pub async fn start(
        config: &Config,
        ds: &DsConfig,
        disks: &[MemoryDisk],
        registry: &Registry,
    ) -> anyhow::Result<Self> {
        Self::start_with(config, ds, (disks, Tables::default()), registry, &MemoryBucket::default()).await
    }

    /// Starts a server with buckets that outlast it, or that it shares with others.
    pub async fn start_with(
        config: &Config,
        ds: &DsConfig,
        (disks, tables): (&[MemoryDisk], Tables),
        registry: &Registry,
        buckets: impl Into<Buckets>,
    ) -> anyhow::Result<Self> {
        let gateway = Gateway::new(buckets.into(), CHUNK_BYTES, registry)?;
        assert_eq!(disks.len(), ds.drives.len());
        let listener = Listener::bind(ds.listen).await?;
        let (metrics, changed) = (Metrics::new(registry)?, Arc::new(Notify::new()));
        let (mut slots, clock) = (Vec::new(), Arc::default());
        for (path, disk) in ds.drives.iter().zip(disks) {
            let path = path.to_string_lossy().into_owned();
            let filesystem = xxh3_64(format!("{}:{path}", config.name).as_bytes());
            let setting = Setting {
                metrics: metrics.for_drive(&path),
                path,
                descriptors_max: DESCRIPTORS_MAX,
                open_entries_max: tables.open_max,
                closed_entries_max: tables.closed_max,
                journalling: JOURNALLING,
                bundling: BUNDLING,
                changed: changed.clone(),
                clock: Arc::clone(&clock),
            };
            slots.push(DriveSlot::open(filesystem, disk.attach(), JOURNAL_BYTES, setting).await?);
        }
        let workers = Workers::on_this_runtime();
        let server =
            DataServer::assemble(config, ds, listener, (slots, changed, clock), gateway, workers, metrics);
        let stop = CancellationToken::new();
        let running = task::spawn(server.clone().run(stop.clone()));
        Ok(Self { server, disks: disks.to_vec(), stop, running })
    }

    pub fn is_ready(&self) -> bool {
        self.server.is_ready()
    }

    /// Reconfigures the server as a reload does, for all but the drives.
    pub async fn reconfigure(&self, ds: &DsConfig) -> anyhow::Result<()> {
        self.server.join_as(ds, Vec::new()).await
    }

    /// Stops the server as SIGTERM does. It also gives the error of a server that has ended by itself.
    pub async fn stop(mut self) -> anyhow::Result<()> {
        self.stop.cancel();
        (&mut self.running).await?
    }

    /// Kills the server, and drops or tears what its disks had not synced.
    pub fn cut_power(self) {
        self.disks.iter().for_each(MemoryDisk::cut_power);
    }
}

impl Drop for SimulatedServer {
    fn drop(&mut self) {
        self.running.abort();
        // Calls that have begun are tasks of their own, which nobody can abort.
        self.disks.iter().for_each(MemoryDisk::detach_all);
    }
}
