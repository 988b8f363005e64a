//! One term of the metadata server: its parts, put together and run.

#[cfg(any(test, feature = "sim"))]
mod simulated;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use fanfs_config::MdsConfig;
use fanfs_control::{Handler, Heartbeat, Link, Procedure, Renewal};
use fanfs_layout::Secret;
use fanfs_rpc::net::Listener;
use fanfs_rpc::{Limits, Rejection};
use fanfs_rt::task;
use fanfs_store::{Store, StoreError};
use fanfs_xdr::{Decoder, Encoder};
use futures_util::FutureExt;
use futures_util::future::select_all;
use prometheus::Registry;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::info;

#[cfg(any(test, feature = "sim"))]
pub use self::simulated::at_once;
use crate::activity::Activity;
use crate::backup::hold_clients_if_blank;
use crate::control::{ControlServer, Jobs};
use crate::error::FsError;
use crate::exports::ExportTable;
use crate::fs::FileSystem;
use crate::groups::Groups;
use crate::io::DataPath;
use crate::jobs::import::Imports;
use crate::jobs::mover::Mover;
use crate::jobs::policy::PolicyJob;
use crate::jobs::quota::QuotaJob;
use crate::jobs::recount::Recount;
use crate::jobs::snapshot::SnapshotJob;
use crate::jobs::tasks::Tasks;
use crate::jobs::upkeep::Upkeep;
use crate::limits::{RECORD_BYTES_MAX, ServerLimits};
use crate::metrics::Metrics;
use crate::nfs4::Nfs4Server;
use crate::shipping::Shipping;
use crate::status::Reports;
use crate::txn::Db;

pub const BUFFER_BUDGET_BYTES: usize = 128 << 20;
/// How often the gauges are brought up to date.
const OBSERVATION_INTERVAL: Duration = Duration::from_secs(1);

pub struct MetadataServer {
    fs: Arc<FileSystem>,
    io: Arc<DataPath>,
    metrics: Arc<Metrics>,
    /// There is none on a store in a database.
    shipping: Option<Arc<Shipping>>,
    upkeep: Arc<Upkeep>,
    recount: Arc<Recount>,
    nfs4: Arc<Nfs4Server>,
    control: Arc<ControlServer>,
    is_ready: AtomicBool,
}

impl MetadataServer {
    /// Returns once the new term is durable.
    pub(crate) async fn open(
        store: Store,
        config: &MdsConfig,
        secret: &Secret,
        registry: &Registry,
    ) -> anyhow::Result<Arc<Self>> {
        if let Some(hold) = store.hold().await? {
            return Err(StoreError::from(hold).into());
        }
        let server = Self::on_store(store, config, ServerLimits::default(), secret, registry).await?;
        server.fs.db().commits().flush().await?;
        server.begin_shipping();
        Ok(server)
    }

    async fn on_store(
        store: Store,
        config: &MdsConfig,
        limits: ServerLimits,
        secret: &Secret,
        registry: &Registry,
    ) -> anyhow::Result<Arc<Self>> {
        let log = store.begin_log().map(|log| (log.clone(), log.last()));
        let load = async {
            let fs = Arc::new(FileSystem::open(Db::open(store, &limits).await?, config, limits).await?);
            let shipping = match log {
                Some(log) => Some(Arc::new(Shipping::load(fs.clone(), log, &config.failure_domain).await?)),
                None => None,
            };
            let exports = ExportTable::begin(fs.clone(), &config.exports).await?;
            anyhow::Ok((fs, shipping, exports))
        };
        let (fs, shipping, exports) = load.await.context("cannot read the metadata store")?;
        let (metrics, groups) = (Arc::new(Metrics::new(registry)?), Arc::new(Groups::of_this_machine()));
        let (io, activity) = (
            Arc::new(DataPath::new(fs.clone(), metrics.clone(), secret, registry)),
            Arc::new(Activity::new(fs.clone())),
        );
        let mover = Arc::new(Mover::new(fs.clone(), io.clone(), metrics.clone(), config));
        let imports =
            Arc::new(Imports::new(fs.clone(), io.clone(), mover.clone(), groups.clone(), metrics.clone()));
        let tasks =
            Arc::new(Tasks::new(fs.clone(), io.clone(), mover.clone(), imports.clone(), shipping.clone()));
        let jobs = Jobs {
            reports: Reports::new(fs.clone(), io.clone(), mover.clone(), shipping.clone(), tasks.clone())
                .into(),
            policy: PolicyJob::new(fs.clone()).into(),
            quota: QuotaJob::new(fs.clone(), io.clone()).into(),
            snapshot: SnapshotJob::new(fs.clone(), metrics.clone()).into(),
            activity: activity.clone(),
            mover,
            imports,
            tasks,
        };
        Ok(Arc::new(Self {
            recount: Recount::new(fs.clone()).into(),
            upkeep: Upkeep::new(fs.clone(), io.clone(), config.healing.rebuild_after).into(),
            nfs4: Nfs4Server::new(fs.clone(), io.clone(), exports, groups, activity, metrics.clone()).into(),
            control: ControlServer::new(fs.clone(), io.clone(), shipping.clone(), jobs).into(),
            fs,
            io,
            metrics,
            shipping,
            is_ready: AtomicBool::new(false),
        }))
    }

    fn begin_shipping(&self) {
        if let Some(shipping) = &self.shipping {
            shipping.begin();
        }
    }

    pub(crate) fn fs(&self) -> &Arc<FileSystem> {
        &self.fs
    }

    pub(crate) fn io(&self) -> &DataPath {
        &self.io
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Relaxed)
    }

    /// Renews a node's lease. That takes no transaction and never waits, so it may be called on any thread.
    pub(crate) fn heartbeat(&self, heartbeat: &Heartbeat, link: &Link) -> Renewal {
        self.control.heartbeat(heartbeat, link)
    }

    /// Takes new exports, policies, buckets and the failure domain.
    pub async fn reconfigure(&self, config: &MdsConfig) -> Result<(), FsError> {
        if let Some(shipping) = &self.shipping {
            shipping.set_failure_domain(&config.failure_domain);
        }
        let exports = self.nfs4.exports().replace(&config.exports).await;
        self.control.jobs().mover.set_buckets(config.buckets.clone());
        self.fs.commit(|tx| self.fs.policies().set_rules(tx, &config.policies)).await.and(exports)
    }

    /// Recalls every layout, after the secret has changed.
    pub(crate) async fn renew_layouts(self: Arc<Self>) {
        self.upkeep.clone().renew_layouts().await;
    }

    async fn observe(self: Arc<Self>) {
        loop {
            if let Ok(status) = self.control.jobs().reports.summary().await.provisional() {
                self.metrics.observe(self.fs.state(), &status);
            }
            sleep(OBSERVATION_INTERVAL).await;
        }
    }

    /// Starts each background job on a task of its own, which ends when its handle is dropped.
    fn start_jobs(self: &Arc<Self>) -> Vec<AbortOnDropHandle<()>> {
        let jobs = self.control.jobs();
        let running = [
            self.upkeep.clone().run().boxed(),
            self.nfs4.clone().send_callbacks().boxed(),
            jobs.mover.clone().run().boxed(),
            jobs.tasks.clone().run().boxed(),
            jobs.policy.clone().run().boxed(),
            jobs.quota.clone().run().boxed(),
            jobs.snapshot.clone().run().boxed(),
            self.recount.clone().run().boxed(),
            self.clone().observe().boxed(),
        ];
        running
            .into_iter()
            .map(|job| AbortOnDropHandle::new(task::spawn(job.then(|()| std::future::pending()))))
            .collect()
    }

    async fn serve(&self, listener: Listener, stop: CancellationToken) {
        let closed = CancellationToken::new();
        let close = async {
            stop.cancelled().await;
            self.nfs4.wind_down().await;
            closed.cancel();
        };
        let admit = async {
            let prepare = async {
                if let Some(shipping) = &self.shipping {
                    shipping.copy_term().await;
                }
                hold_clients_if_blank(&self.fs).await;
            };
            closed.run_until_cancelled(prepare).await;
            fanfs_rpc::serve(
                listener,
                self.nfs4.clone(),
                Limits::new(RECORD_BYTES_MAX as usize, BUFFER_BUDGET_BYTES),
                closed.clone(),
            )
            .await
        };
        tokio::join!(biased; close, admit);
    }

    /// Serves until `stop`, or until the store fails: what is in memory can then never become true.
    pub(crate) async fn run(
        self: Arc<Self>,
        listener: Listener,
        stop: CancellationToken,
    ) -> anyhow::Result<()> {
        info!(address = %listener.local_addr(), term = self.fs.volume().term.0, "the metadata server is active");
        self.is_ready.store(true, Ordering::Relaxed);
        let commits = self.fs.db().commits();
        let mut ship = pin!(async {
            match &self.shipping {
                Some(shipping) => shipping.clone().run().await,
                None => std::future::pending().await,
            }
        });
        let outcome = tokio::select! {
            biased;
            () = self.serve(listener, stop) => Ok(()),
            (ended, ..) = select_all(self.start_jobs()) => ended.context("a background job has stopped"),
            never = &mut ship => match never {},
            failure = commits.failed() => Err(failure).context("cannot commit to the metadata store"),
        };
        self.is_ready.store(false, Ordering::Relaxed);
        outcome?;
        let held = async {
            match &self.shipping {
                Some(shipping) => shipping.await_held_commit().await,
                None => std::future::pending().await,
            }
        };
        // The next term goes on with the same copy only if that has the last commits too.
        tokio::select! {
            biased;
            flushed = commits.flush() => Ok(flushed?),
            never = ship => match never {},
            () = held => Ok(()),
        }
    }
}

impl Handler for MetadataServer {
    async fn handle(
        self: Arc<Self>,
        link: Link,
        procedure: Procedure,
        arguments: Decoder,
    ) -> Result<Encoder, Rejection> {
        self.control.clone().handle(link, procedure, arguments).await
    }
}
