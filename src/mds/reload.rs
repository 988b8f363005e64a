//! New exports, policies and buckets for a server that is active.

use std::sync::Arc;
use std::time::Duration;

use fanfs_config::{Export, MdsConfig};
use fanfs_rt::rng::HashMap;
use tokio::time::{Instant, sleep, timeout};

use super::MetadataServer;
use super::core::Core;
use super::error::FsError;

const OLD_CALLS_PATIENCE: Duration = Duration::from_secs(5);
const OLD_CALLS_PAUSE: Duration = Duration::from_millis(10);
const FILES_PER_TURN: usize = 64;
/// After a change of the secret, a writer's layout is recalled once its file has not changed for this long.
const IDLE_TIME: Duration = Duration::from_secs(1);
/// Well within the minute that admins are told to leave before they drop the old secret.
const IDLE_PATIENCE: Duration = Duration::from_secs(30);

impl MetadataServer {
    pub async fn reconfigure(&self, config: &MdsConfig) -> Result<(), FsError> {
        let exports = self.set_exports(&config.exports).await;
        let rules = self.durably(|core| {
            core.set_policies(&config.policies)?;
            core.set_buckets(config.buckets.clone());
            Ok(())
        });
        rules.await.and(exports)
    }

    /// The handle of a file stays good for as long as an export holds the file for its client.
    /// Data servers know no exports, so the layouts that the new ones would not grant are revoked.
    async fn set_exports(&self, exports: &[Export]) -> Result<(), FsError> {
        let Some(new) = self.exports.read().replaced_by(exports).map(Arc::new) else { return Ok(()) };
        let old = std::mem::replace(&mut *self.exports.write(), new.clone());
        // A call that began under the old ones may still be granted a layout.
        let old_calls = async {
            while Arc::strong_count(&old) > 1 {
                sleep(OLD_CALLS_PAUSE).await;
            }
        };
        let _ = timeout(OLD_CALLS_PATIENCE, old_calls).await;
        let may_take_away = !new.only_add_clients_to(&old);
        let writers = if may_take_away { self.lock().state.write_layouts() } else { Vec::new() };
        // One file's damaged record must not leave the others' layouts in force.
        let mut outcome = Ok(());
        for turn in writers.chunks(FILES_PER_TURN) {
            let review = |core: &mut Core| {
                for &writer in turn {
                    match core.review_writer(&new, writer) {
                        Ok(()) => core.tables.keep(),
                        Err(error) => {
                            core.tables.undo();
                            core.state.revoke_layout_of(writer.0, writer.1, core.now);
                            outcome = Err(error);
                        }
                    }
                }
                Ok(())
            };
            self.in_turn(review).await?;
        }
        let note = |core: &mut Core| {
            core.note_exports(&new, may_take_away);
            Ok(())
        };
        self.durably(note).await.and(outcome)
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
