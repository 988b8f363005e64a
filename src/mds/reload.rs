//! New exports, policies and buckets for a server that is active.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::MetadataServer;
use super::error::FsError;
use super::exports::Exports;
use crate::chance::HashMap;
use crate::config::{Export, MdsConfig};

const OLD_CALLS_PATIENCE: Duration = Duration::from_secs(5);
const OLD_CALLS_PAUSE: Duration = Duration::from_millis(10);
const FILES_PER_TURN: usize = 64;
/// After a change of the secret, a writer's layout is recalled once its file has not changed for this long.
const IDLE_TIME: Duration = Duration::from_secs(1);
/// Well within the minute that admins are told to leave before they drop the old secret.
const IDLE_PATIENCE: Duration = Duration::from_secs(30);

impl MetadataServer {
    pub(super) async fn reconfigure(&self, config: &MdsConfig) -> Result<(), FsError> {
        let exports = self.set_exports(&config.exports).await;
        let rules = self.durably(|core| {
            core.set_policies(&config.policies)?;
            core.set_buckets(config.buckets.clone());
            Ok(())
        });
        rules.await.and(exports)
    }

    /// File handles name their export by its path, so they stay good for as long as that is exported to their
    /// client. Layouts are not checked against exports, so those that the new ones would not grant are taken back.
    async fn set_exports(&self, exports: &[Export]) -> Result<(), FsError> {
        let new = Arc::new(Exports::new(exports, self.volume.handle_key));
        let old = std::mem::replace(&mut *self.exports.write(), new.clone());
        if old == new {
            return Ok(());
        }
        // A call that began under the old ones may still be granted a layout.
        let old_calls = async {
            while Arc::strong_count(&old) > 1 {
                sleep(OLD_CALLS_PAUSE).await;
            }
        };
        let _ = timeout(OLD_CALLS_PATIENCE, old_calls).await;
        let is_void = |client, handle: &[u8], writes: bool| {
            !new.follow(SocketAddr::new(client, 0), handle).is_ok_and(|place| !writes || place.is_writable())
        };
        let written = self.in_turn(|core| Ok(core.state.revoke_layouts_if(is_void, core.now))).await?;
        // Only now, or a writer's redirect would give back what this takes.
        if !new.only_add_clients_to(&old) {
            let cluster = &mut self.lock().cluster;
            let epoch = cluster.next_epoch();
            cluster.revoke_handles_below(epoch);
        }
        for files in written.chunks(FILES_PER_TURN) {
            self.in_turn(|core| files.iter().try_for_each(|&file| core.seal(file).map(drop))).await?;
        }
        Ok(())
    }

    /// After the secret has changed: a writer must not still hold handles of the old one when that is dropped. A recall
    /// cancels its WRITEs, so it is made while there are none if possible.
    pub(super) async fn renew_layouts(self: Arc<Self>) {
        let (began, mut versions) = (Instant::now(), HashMap::default());
        let mut writers = {
            let core = &mut *self.lock();
            core.state.recall_read_layouts(core.now)
        };
        while !writers.is_empty() {
            for (client, file) in std::mem::take(&mut writers) {
                let is_overdue = began.elapsed() > IDLE_PATIENCE;
                let is_known = !is_overdue && self.refresh(file).await.is_ok();
                let version = self
                    .transact(|core| core.tables.view_inode(file))
                    .0
                    .ok()
                    .filter(|_| is_known)
                    .map(|it| it.version);
                if is_overdue || versions.insert((client, file), version) == Some(version) {
                    let core = &mut *self.lock();
                    core.state.recall_layout_of(client, file, core.now);
                } else {
                    writers.push((client, file));
                }
            }
            sleep(IDLE_TIME).await;
        }
    }
}
