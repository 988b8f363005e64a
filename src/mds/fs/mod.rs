//! The file system: the one place where the subjects below meet. It knows nothing of the protocol that calls it.
//!
//! [`FileSystem::run`] is the way in. Its body gets a [`Tx`], which has the operations that involve several subjects
//! and lends out each single one. Before the commit, whatever follows from the changes is brought in line.

mod certainty;
mod clients;
mod contents;
mod names;
mod path_heads;
mod paths;
mod redirect;
mod transaction;
mod volume;

use fanfs_config::MdsConfig;

pub use self::certainty::Inquiry;
pub use self::path_heads::PathHead;
use self::path_heads::PathHeads;
pub use self::redirect::Redirection;
pub use self::transaction::Tx;
use self::volume::begin_term;
pub use self::volume::{RestoreTime, keeps_orphans, note_checked, restore_after};
use crate::cluster::Cluster;
use crate::error::{FsError, MayWait};
use crate::limits::ServerLimits;
use crate::namespace::Depths;
use crate::objects::{Ongoing, Remotes};
use crate::policy::Policies;
use crate::quota::Quotas;
use crate::schema::{Fence, UNSEALED, Volume};
use crate::snapshot::Snapshots;
use crate::state::StateTables;
use crate::txn::{Db, Pending, Retry};

pub struct FileSystem {
    db: Db,
    volume: Volume,
    limits: ServerLimits,
    cluster: Cluster,
    depths: Depths,
    path_heads: PathHeads,
    objects: Ongoing,
    state: StateTables,
    quotas: Quotas,
    policies: Policies,
    snapshots: Snapshots,
    /// Whoever ends grace holds this.
    ending_grace: tokio::sync::Mutex<()>,
}

impl FileSystem {
    /// Begins a new term, in a new volume if the store is empty. The term is not yet durable when this returns.
    pub async fn open(db: Db, config: &MdsConfig, limits: ServerLimits) -> Result<Self, FsError> {
        let load = db.run(Retry::Never, |txn| {
            let volume = begin_term(txn, config.lease.as_secs() as u32)?;
            let remotes = Remotes::new(volume.cluster, config.buckets.clone());
            let objects = Ongoing::new(txn.scan_all(&UNSEALED.all())?, remotes, txn.now());
            let state = StateTables::load(txn, &volume, config.lease, limits)?;
            Ok::<_, FsError>((Cluster::load(txn, volume.term)?, objects, state, Quotas::load(txn)?, volume))
        });
        let (cluster, objects, state, quotas, volume) = load.await.provisional()?;
        db.epochs().begin_term(volume.term);
        let fs = Self {
            db,
            volume,
            limits,
            cluster,
            depths: Depths::default(),
            path_heads: PathHeads::default(),
            objects,
            state,
            quotas,
            policies: Policies::default(),
            snapshots: Snapshots::default(),
            ending_grace: Default::default(),
        };
        fs.attempt(|tx| fs.policies.set_rules(tx, &config.policies)).await?;
        Ok(fs)
    }

    pub fn db(&self) -> &Db {
        &self.db
    }

    pub fn volume(&self) -> &Volume {
        &self.volume
    }

    pub fn limits(&self) -> &ServerLimits {
        &self.limits
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub fn objects(&self) -> &Ongoing {
        &self.objects
    }

    pub fn state(&self) -> &StateTables {
        &self.state
    }

    pub fn quotas(&self) -> &Quotas {
        &self.quotas
    }

    pub fn policies(&self) -> &Policies {
        &self.policies
    }

    pub fn snapshots(&self) -> &Snapshots {
        &self.snapshots
    }

    /// Runs `body` as a transaction, and again after [`FsError::Wait`] for as long as `retry` says. The body may run
    /// many times, and must change nothing but through its [`Tx`].
    pub fn run<'a, T, E: MayWait>(
        &'a self,
        retry: Retry,
        mut body: impl FnMut(&mut Tx<'_, 'a>) -> Result<T, E>,
    ) -> impl Future<Output = Pending<'a, Result<T, E>>> {
        let mut is_data_damaged = false;
        self.db.run(retry, move |txn| {
            let (mut tx, liveness_version) = (Tx::new(self, txn), self.cluster.liveness_version());
            let mut outcome = body(&mut tx);
            if tx.will_commit(&outcome)
                && let Err(error) = tx.settle(&mut is_data_damaged)
            {
                tx.discard_changes();
                outcome = Err(error.into());
            }
            if self.cluster.liveness_version() != liveness_version {
                tx.restart();
            }
            outcome
        })
    }

    /// Runs `body` for a brief while if it has to wait, and returns once its outcome would survive a crash. Other tasks
    /// get a turn, so that a loop of these starves nobody.
    pub async fn commit<'a, T>(
        &'a self,
        body: impl FnMut(&mut Tx<'_, 'a>) -> Result<T, FsError>,
    ) -> Result<T, FsError> {
        let outcome = self.run(Retry::Briefly, body).await.durable().await;
        tokio::task::yield_now().await;
        outcome
    }

    /// Runs `body` without waiting for anything but the store, for a caller that promises nobody anything by it.
    pub async fn attempt<'a, T>(
        &'a self,
        body: impl FnMut(&mut Tx<'_, 'a>) -> Result<T, FsError>,
    ) -> Result<T, FsError> {
        let outcome = self.run(Retry::Never, body).await.provisional();
        tokio::task::coop::consume_budget().await;
        outcome
    }

    /// Waits for the fences of a change that has been made, and so cannot be left to the client to retry. The wait ends
    /// with the data server's lease at the latest.
    pub async fn wait_for(&self, fences: &[Fence]) {
        let mut budget = self.db.retry_budget();
        while !fences.is_empty() && !self.cluster.view().are_in_force(fences) {
            Box::pin(budget.wait()).await;
        }
    }
}
