//! What happens to many files' state at once: at the end of a client or of grace, and when a node is lost. Each file
//! has a transaction of its own.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use fanfs_layout::FileId;
use fanfs_xdr::nfs4::ClientId;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::FileSystem;
use crate::cluster::NodeId;
use crate::error::FsError;
use crate::limits::PAGE_ROWS;
use crate::state::{Client, FileState};

/// How long the end of a client rests after the store has failed.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

impl FileSystem {
    /// Changes the state of each of `files`. One file's failure, which has been logged, stops no other.
    pub async fn change_states(
        &self,
        files: impl IntoIterator<Item = FileId>,
        change: impl Fn(&mut FileState, Instant),
    ) -> Result<(), FsError> {
        let mut outcome = Ok(());
        for file in Vec::from_iter(files) {
            let changed = self.attempt(|tx| {
                let now = tx.now();
                tx.file_state_mut(file).map(|state| change(state, now))
            });
            outcome = outcome.and(changed.await);
        }
        outcome
    }

    /// Recalls the layouts of the clients that `holders` gives for each file.
    pub async fn recall_layouts(&self, holders: impl Fn(&FileState) -> Vec<ClientId>) -> Result<(), FsError> {
        let files = self.state.files().select(|state| !holders(state).is_empty());
        self.change_states(files, |state, now| {
            for client in holders(state) {
                state.recall_layout_of(client, now);
            }
        })
        .await
    }

    /// Frees the clients that may be waiting for a node that is lost.
    pub async fn recall_layouts_on_lost_nodes(&self) -> Result<(), FsError> {
        let lost = self.cluster.lost_nodes();
        if lost.is_empty() {
            return Ok(());
        }
        // A layout that was granted while the node still served must be in the table before that is searched.
        self.attempt(|tx| tx.run_alone()).await?;
        self.recall_layouts(|state| lost.iter().flat_map(|it| state.callers_of(it.node)).collect()).await?;
        for node in lost {
            self.cluster.note_recalled(node);
        }
        Ok(())
    }

    /// Notes that `node` has lost touch with the machine at `address`.
    pub async fn note_cut_off(&self, address: IpAddr, node: NodeId) -> Result<(), FsError> {
        for client in self.state.clients().on_machine(address) {
            client.note_unreachable(node, self.db.now());
            let recall = |state: &mut FileState, now| {
                if state.callers_of(node).contains(&client.id) {
                    state.recall_layout_of(client.id, now);
                }
            };
            self.change_states(client.files(), recall).await?;
        }
        Ok(())
    }

    /// Takes all state from a client that has been expelled. Its writes are fenced before anything passes on.
    pub async fn end_client(&self, client: Arc<Client>) {
        while self.try_to_end(&client).await.is_err() {
            sleep(RETRY_PAUSE).await;
        }
        self.state.clients().remove(&client);
        self.db.note_progress();
    }

    async fn try_to_end(&self, client: &Arc<Client>) -> Result<(), FsError> {
        self.attempt(|tx| tx.state().shut_out(client)).await?;
        let (files, mut fences) = (client.files(), Vec::new());
        for &file in &files {
            let sealed = self.attempt(|tx| {
                if !tx.file_state(file)?.is_written_by(client.id) {
                    return Ok(Vec::new());
                }
                match tx.objects().seal(file) {
                    // Nobody can open a file whose records are damaged.
                    Err(FsError::Io) if !tx.has_failed_read() => {
                        tx.discard_changes();
                        Ok(Vec::new())
                    }
                    sealed => sealed,
                }
            });
            fences.extend(sealed.await?);
        }
        if files.iter().any(|&file| self.state.files().peek(file).is_open()) {
            info!(client = %client.address, "taking the state of a client that is gone");
        }
        self.wait_for(&fences).await;
        self.attempt(|tx| tx.state().forfeit(client)).await?;
        self.change_states(files, |state, now| state.release_all(client.id, now)).await
    }

    /// Returns once a client that has been expelled is gone.
    pub async fn await_end_of(&self, client: ClientId) {
        let mut budget = self.db.retry_budget();
        while self.state.clients().get(client).is_some() {
            budget.wait().await;
        }
    }

    /// Ends grace if no client is worth waiting for, and every node refuses the handles of earlier terms.
    pub async fn end_grace_if_due(&self) -> Result<(), FsError> {
        let grace = self.state.grace();
        if !grace.is_due(self.db.now()) || !self.cluster.fence_earlier_terms() {
            return Ok(());
        }
        let _ending = self.ending_grace.lock().await;
        if !grace.lasts() {
            return Ok(());
        }
        for owners in grace.close().chunks(PAGE_ROWS) {
            self.attempt(|tx| owners.iter().try_for_each(|owner| tx.state().forfeit_missing(owner))).await?;
        }
        self.attempt(|tx| tx.state().end_grace()).await
    }

    pub async fn await_end_of_grace(&self) {
        let mut budget = self.db.retry_budget();
        while self.state.grace().lasts() {
            budget.wait().await;
        }
    }
}
