//! What the passing of time sets off: the end of leases, of grace and of clients, and sealing.

use std::sync::Arc;
use std::time::Duration;

use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;
use fanfs_store::Sequence;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep, timeout};

use crate::error::FsError;
use crate::fs::{FileSystem, Tx};
use crate::io::DataPath;
use crate::limits::PAGE_ROWS;
use crate::schema::{Fence, ORPHANS};
use crate::state::{FileState, SweptClients, Use};
use crate::txn::Retry;

const TICK: Duration = Duration::from_millis(250);
/// How often all clients are looked at, and the files that wait for something.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How long a file rests before it is sealed, so that a file which is written again soon is not sealed in between.
const IDLE_BEFORE_SEAL: Duration = Duration::from_secs(5);

/// The same while a drive is at its limit of open objects, which is long enough for a writer that was redirected to get some writes in.
const IDLE_BEFORE_PRESSED_SEAL: Duration = Duration::from_millis(500);

/// How long sealing waits for the drives to catch up before its next page, so that one which is stuck does not stop it.
const SEAL_BACKLOG_WAIT_MAX: Duration = Duration::from_millis(500);

/// After a change of the secret, a writer's layout is recalled once its file has not changed for this long.
const IDLE_BEFORE_RENEWAL: Duration = Duration::from_secs(1);
/// How long that is waited for, which is well within the minute that admins are told to leave before they drop the old secret.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(30);

/// A step that fails has logged why, and is tried again in the next round.
pub struct Upkeep {
    fs: Arc<FileSystem>,
    io: Arc<DataPath>,
    rebuild_after: Duration,
}

impl Upkeep {
    pub fn new(fs: Arc<FileSystem>, io: Arc<DataPath>, rebuild_after: Duration) -> Self {
        Self { fs, io, rebuild_after }
    }

    pub async fn run(self: Arc<Self>) {
        let end_clients = self
            .fs
            .state()
            .clients()
            .expelled()
            .for_each_concurrent(None, |client| self.fs.end_client(client))
            .boxed();
        tokio::join!(biased; self.watch_nodes(), end_clients, self.sweep(), self.forget_stale_layouts(), self.reap_orphans(), self.seal_idle_files());
    }

    async fn watch_nodes(&self) {
        loop {
            let _ = self.fs.recall_layouts_on_lost_nodes().await;
            let _ = self.fs.end_grace_if_due().await;
            sleep(TICK).await;
        }
    }

    async fn sweep(&self) {
        let (fs, state) = (&self.fs, self.fs.state());
        loop {
            if fs.attempt(|tx| fs.cluster().review_drives(tx, self.rebuild_after)).await == Ok(true) {
                fs.objects().claims().wake_mover();
            }
            let has_absent_node = fs.cluster().view().has_absent_node();
            for file in state.files().to_sweep() {
                let _ = fs.attempt(|tx| tx.state().sweep(file, has_absent_node)).await;
            }
            let SweptClients { idle, heedless } = state.clients().sweep(state.grace().lasts(), fs.db().now());
            for client in idle {
                let _ = fs.attempt(|tx| tx.state().unrecord_idle(&client)).await;
            }
            for client in heedless {
                let _ =
                    fs.change_states(client.files(), |state, now| state.free_revoked(client.id, now)).await;
                let _ = fs.attempt(|tx| tx.state().record(&client)).await;
            }
            state.files().shrink();
            sleep(SWEEP_INTERVAL).await;
        }
    }

    async fn forget_stale_layouts(&self) {
        let lease = self.fs.state().clients().lease();
        loop {
            sleep(lease / 4).await;
            let now = self.fs.db().now();
            let files = self.fs.state().files().select(|state| !state.stale_layouts(lease, now).is_empty());
            let forget = |state: &mut FileState, now| {
                for client in state.stale_layouts(lease, now) {
                    state.forget_layout_of(client, now);
                }
            };
            let _ = self.fs.change_states(files, forget).await;
        }
    }

    /// Deletes the files without a name that nobody has reclaimed.
    async fn reap_orphans(&self) {
        self.fs.await_end_of_grace().await;
        let mut rows = ORPHANS.all();
        loop {
            let Ok(page) = self.fs.commit(|tx| tx.scan_values(&rows, PAGE_ROWS)).await else {
                sleep(SWEEP_INTERVAL).await;
                continue;
            };
            let Some((last, _)) = page.last() else { return };
            rows = rows.after(last);
            for (row, _) in &page {
                let _ = self.fs.attempt(|tx| tx.reap(row.file())).await;
            }
        }
    }

    /// Seals the files that have been idle for a while. While a drive is at its limit of open objects, that includes its
    /// files which are still open.
    async fn seal_idle_files(&self) {
        let (fs, mut earlier) = (&self.fs, Vec::new());
        loop {
            let is_pressed = fs.cluster().view().space().has_saturated_drive();
            let idle_time = if is_pressed { IDLE_BEFORE_PRESSED_SEAL } else { IDLE_BEFORE_SEAL };
            let (files, mut dependency) = (
                fs.objects().activities().take_idle(idle_time, PAGE_ROWS, fs.db().now()),
                Sequence::default(),
            );
            let mut fences = Vec::new();
            for &file in &files {
                let seal = fs.run(Retry::Never, |tx| seal_if_unused(tx, file, is_pressed));
                fences.extend(seal.await.merge_into(&mut dependency).unwrap_or_default());
            }
            // One commit at a time, so that sealing a great many files leaves room for clients.
            fs.db().commits().durable(dependency).await;
            // A drive takes its intents in order, so a client's truncate would wait for all that are queued.
            let _ =
                timeout(SEAL_BACKLOG_WAIT_MAX, fs.wait_for(&std::mem::replace(&mut earlier, fences))).await;
            if files.is_empty() { sleep(TICK).await } else { tokio::task::yield_now().await }
        }
    }

    /// Recalls every layout after the secret has changed, since a writer must not still hold handles of the old one when
    /// that is dropped. A recall cancels its WRITEs, so it is made while there are none if possible.
    pub async fn renew_layouts(self: Arc<Self>) {
        let (fs, began, mut versions) = (&self.fs, Instant::now(), HashMap::default());
        let files = fs.state().files().select(|state| !state.layout_holders(true).is_empty());
        let mut written: Vec<_> = files
            .into_iter()
            .map(|file| (file, fs.state().files().peek(file).layout_holders(true)))
            .collect();
        let _ = fs.recall_layouts(|state| state.layout_holders(false)).await;
        while !written.is_empty() {
            for (file, writers) in std::mem::take(&mut written) {
                let is_overdue = began.elapsed() > RENEWAL_TIMEOUT;
                let is_known = !is_overdue && self.io.refresh(file).await.is_ok();
                let version =
                    fs.attempt(|tx| tx.inode(file)).await.ok().filter(|_| is_known).map(|it| it.version);
                if is_overdue || versions.insert(file, version) == Some(version) {
                    let _ = fs
                        .change_states([file], |state, now| {
                            for &client in &writers {
                                state.recall_layout_of(client, now);
                            }
                        })
                        .await;
                } else {
                    written.push((file, writers));
                }
            }
            sleep(IDLE_BEFORE_RENEWAL).await;
        }
    }
}

fn seal_if_unused(tx: &mut Tx, file: FileId, is_pressed: bool) -> Result<Vec<Fence>, FsError> {
    if !tx.state().may_be_written(file)? {
        return tx.objects().seal(file);
    }
    match tx.find_inode(file)? {
        Some(inode) if is_pressed && tx.objects().saturates_a_drive(&inode)? => tx.objects().seal(file),
        // Its only copy should not wait for a client to tire of its delegation.
        Some(inode) if inode.file()?.placement.writes_locally => {
            tx.state().clear_delegations(None, file, Use::Read).map(|()| Vec::new())
        }
        _ => Ok(Vec::new()),
    }
}
