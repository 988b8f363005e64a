//! What this server asks of the data servers about files' bytes: their sizes, reads and writes for clients without
//! layouts, seeks, allocations and copies. Each step is a transaction, and each call is made between two of those.

mod holes;
mod proxy;
mod refresh;
mod tasks;
mod transfer;
mod verify;

use std::sync::Arc;

use fanfs_control::metrics::{IoBytes, io_bytes};
use fanfs_control::{HEARTBEAT_INTERVAL, Peers, Position};
use fanfs_layout::{DataHandle, HandleKey, Rights, Secret};
use prometheus::Registry;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use self::proxy::PROXY_CALL_TIMEOUT;
use self::refresh::{Batches, Rounds};
use self::tasks::TASKS_MAX;
pub use self::verify::{Pacer, Verification};
use crate::error::FsError;
use crate::fs::FileSystem;
use crate::metrics::Metrics;

pub struct DataPath {
    fs: Arc<FileSystem>,
    metrics: Arc<Metrics>,
    data_key: HandleKey,
    peers: Peers,
    rounds: Rounds,
    probes: Batches,
    task_permits: Semaphore,
    proxied_bytes: IoBytes,
}

impl DataPath {
    pub fn new(fs: Arc<FileSystem>, metrics: Arc<Metrics>, secret: &Secret, registry: &Registry) -> Self {
        Self {
            data_key: HandleKey::new(secret, fs.volume().cluster),
            fs,
            metrics,
            peers: Peers::new(PROXY_CALL_TIMEOUT),
            rounds: Rounds::default(),
            probes: Batches::default(),
            task_permits: Semaphore::new(TASKS_MAX),
            proxied_bytes: io_bytes(registry, "proxied"),
        }
    }

    /// Gives the key that signs the handles of data servers.
    pub fn key(&self) -> &HandleKey {
        &self.data_key
    }

    /// Signs a handle for this server's own use.
    pub fn position(&self, handle: DataHandle, offset: u64) -> Position {
        let handle = DataHandle { rights: handle.rights | Rights::PROXY, ..handle };
        Position { handle: handle.sign(&self.data_key), offset }
    }

    /// Tries again, with new handles, while a fence or an absent server is in the way.
    async fn insist<T, F: Future<Output = Result<T, FsError>>>(
        &self,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T, FsError> {
        let mut budget = self.fs.db().retry_budget();
        loop {
            match attempt().await {
                Err(FsError::Wait) if budget.wait().await => {}
                outcome => return outcome,
            }
        }
    }

    /// As [`Self::insist`], for tasks that take space. A drive can be full before its report has come, and after that
    /// its segments move.
    async fn insist_on_room<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T, FsError>
    where
        F: Future<Output = Result<T, FsError>>,
    {
        match self.insist(&mut attempt).await {
            Err(FsError::NoSpace) => sleep(HEARTBEAT_INTERVAL).await,
            outcome => return outcome,
        }
        self.insist(attempt).await
    }
}
