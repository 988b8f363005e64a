//! Everything that operations change, behind one lock, and the transactions that change it.
//!
//! A transaction is plain code that never waits: not for a commit, a data server or a client. If it
//! cannot finish it sets going what it needs, returns [`FsError::Wait`], and is run again later.

use std::time::Duration;

use fanfs_rt::watch;
use fanfs_store::Sequence;
use futures_util::stream::{self, BoxStream, StreamExt};
use parking_lot::MutexGuard;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::MetadataServer;
use super::cluster::{Cluster, Fence};
use super::data::{Activities, PrivateCopies};
use super::error::{FsError, Retry};
use super::mover::Mover;
use super::state::State;
use super::tables::Tables;
use super::tasks::LostFiles;

/// How long an operation is held before its client is told to try again. Most waits are one round
/// trip, and holding the call spares the client its back-off of 0.1 to 15 s.
const PATIENCE: Duration = Duration::from_secs(2);
/// Some waits end by the passing of time alone, which nobody announces.
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);

pub struct Core {
    pub tables: Tables,
    pub state: State,
    pub cluster: Cluster,
    pub activities: Activities,
    pub private_copies: PrivateCopies,
    pub mover: Mover,
    pub lost_files: LostFiles,
    pub activity: super::activity::ActivityState,
    pub quota: super::quota::QuotaState,
    pub snapshot: super::snapshot::SnapshotState,
    pub import: super::import::ImportState,
    pub policy: super::policy::PolicyState,
    /// `None` on a store in a database.
    pub shipping: Option<super::shipping::Shipping>,
    pub progress: watch::Sender<()>,
    /// When this transaction began, by a clock that skips database outages. Compare it only with itself.
    pub now: Instant,
}

impl Core {
    pub fn note_progress(&self) {
        self.progress.send_replace(());
    }
}

pub struct Patience<'a> {
    progress: &'a watch::Sender<()>,
    waiting: Option<(watch::Receiver<()>, Instant)>,
}

impl<'a> Patience<'a> {
    pub fn new(server: &'a MetadataServer) -> Self {
        Self { progress: &server.progress, waiting: None }
    }

    /// Returns when another try is worth making, or false once patience has run out.
    pub async fn wait(&mut self) -> bool {
        let Some((progress, deadline)) = &mut self.waiting else {
            // Subscribing only now keeps it off the fast path; the try that follows at once closes the gap.
            self.waiting = Some((self.progress.subscribe(), Instant::now() + PATIENCE));
            return true;
        };
        let _ = timeout(RECHECK_INTERVAL, progress.changed()).await;
        Instant::now() < *deadline
    }
}

impl MetadataServer {
    pub(super) fn lock(&self) -> MutexGuard<'_, Core> {
        let mut core = self.core.lock();
        core.now = self.commits.tenure().now();
        core
    }

    /// Runs `body` once. Nothing that it found or did may be revealed before the sequence is durable.
    pub(super) fn transact<T, E: Retry>(
        &self,
        body: impl FnOnce(&mut Core) -> Result<T, E>,
    ) -> (Result<T, E>, Sequence) {
        let mut core = self.lock();
        let outcome = body(&mut core);
        if outcome.as_ref().err().is_none_or(Retry::is_wait) {
            core.tables.keep();
        }
        (outcome, core.tables.end())
    }

    /// Runs `body` until it need not wait, or patience runs out.
    pub(super) async fn persist<T, E: Retry>(
        &self,
        mut body: impl FnMut(&mut Core) -> Result<T, E>,
    ) -> (Result<T, E>, Sequence) {
        let (outcome, mut depends_on) = self.transact(&mut body);
        if !outcome.as_ref().is_err_and(Retry::is_wait) {
            return (outcome, depends_on);
        }
        // Boxed, so that its timer does not enlarge the future of every call.
        Box::pin(async move {
            let (mut patience, mut outcome) = (Patience::new(self), outcome);
            while outcome.as_ref().is_err_and(Retry::is_wait) && patience.wait().await {
                let sequence;
                (outcome, sequence) = self.transact(&mut body);
                depends_on = depends_on.max(sequence);
            }
            (outcome, depends_on)
        })
        .await
    }

    /// As `persist`, and returns only once the outcome would survive a crash.
    pub(super) async fn durably<T>(
        &self,
        body: impl FnMut(&mut Core) -> Result<T, FsError>,
    ) -> Result<T, FsError> {
        let (outcome, depends_on) = self.persist(body).await;
        self.commits.durable(depends_on).await;
        outcome
    }

    /// One step of a long job in the background, which then lets others run.
    pub(super) async fn in_turn<T>(
        &self,
        body: impl FnMut(&mut Core) -> Result<T, FsError>,
    ) -> Result<T, FsError> {
        let outcome = self.durably(body).await;
        tokio::task::yield_now().await;
        outcome
    }

    /// Runs `body` until it need not wait, however long that takes.
    pub(super) async fn eventually<T>(
        &self,
        mut body: impl FnMut(&mut Core) -> Result<T, FsError>,
    ) -> Result<T, FsError> {
        loop {
            match self.durably(&mut body).await {
                Err(FsError::Wait) => {}
                outcome => return outcome,
            }
        }
    }

    /// The jobs that transactions leave for `take`, and announce on `queued`.
    pub(super) fn queue_of<'a, T: Send + 'a>(
        &'a self,
        queued: &'a Notify,
        take: fn(&mut Core) -> Option<T>,
    ) -> BoxStream<'a, T> {
        stream::unfold((), move |()| async move {
            loop {
                let job = take(&mut self.lock());
                match job {
                    Some(job) => return Some((job, ())),
                    None => queued.notified().await,
                }
            }
        })
        .boxed()
    }

    /// For a change that has been made, and so cannot be left to the client to retry. The wait ends with
    /// the data server's lease at the latest.
    pub(super) async fn wait_for(&self, fences: &[Fence]) {
        while !fences.is_empty() && self.persist(|core| core.await_fences(fences)).await.0.is_err() {}
    }
}
