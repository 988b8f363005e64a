//! What the passing of time sets off: leases, the end of grace, and sealing.

use std::time::Duration;

use super::MetadataServer;
use super::core::Core;
use super::error::FsError;

const TICK: Duration = Duration::from_millis(250);
/// Walks over all clients and layouts are made only this often.
const TICKS_PER_SWEEP: u64 = 4;

impl Core {
    fn tick(&mut self) -> Result<(), FsError> {
        for node in self.cluster.take_lost_nodes(self.now) {
            self.state.recall_layouts_on(node, self.now);
        }
        self.end_grace_if_due()
    }

    fn sweep(&mut self, rebuild_after: Duration) -> Result<(), FsError> {
        if self.cluster.review_drives(&mut self.tables, rebuild_after, self.now) {
            self.mover.wake();
        }
        self.tables.keep();
        self.state.wake_all_lock_waiters(self.now);
        self.review_doubts();
        self.despite_damage(Self::forget_stale_layouts)?;
        self.despite_damage(Self::sweep_recalls)?;
        self.sweep_clients()
    }
}

impl MetadataServer {
    /// A step that fails has logged why, and is tried again at the next tick.
    pub(super) async fn keep_up(&self) {
        for tick in 0u64.. {
            let _ = self.transact(Core::tick);
            if tick.is_multiple_of(TICKS_PER_SWEEP) {
                let _ = self.transact(|core| core.sweep(self.healing.rebuild_after));
                let _ = self.transact(|core| self.metrics.observe(core));
            }
            let next = tokio::time::Instant::now() + TICK;
            // One commit at a time, so that sealing a great many files leaves room for clients.
            while self.durably(Core::seal_idle).await == Ok(true) && tokio::time::Instant::now() < next {
                tokio::task::yield_now().await;
            }
            tokio::time::sleep_until(next).await;
        }
    }
}
