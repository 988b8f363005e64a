//! The metadata server: NFSv4.1 and 4.2 with flexible-files layouts.
//!
//! [`ops`] decodes a COMPOUND and runs each operation as a short transaction on the [`core`]:
//! [`namespace`] has POSIX's rules, [`state`] what clients hold, [`data`] the segments, and [`cluster`]
//! the data servers. The [`mover`] keeps copies where policy wants them, and [`tasks`] are what admins ask for.
//! [`shipping`] keeps a copy of an embedded store on another node.
//! Changes are ordered in memory and committed many at a time; a reply waits for the commit of whatever it has
//! read or written.

mod activity;
mod backup;
mod certainty;
mod cluster;
mod core;
mod damage;
mod data;
mod error;
mod exports;
mod groups;
#[cfg(any(test, feature = "sim"))]
pub mod harness;
mod import;
mod leadership;
mod metrics;
mod mover;
mod namespace;
mod ops;
mod paths;
mod policy;
mod queries;
mod quota;
mod recount;
mod refusals;
mod reload;
mod shipping;
#[cfg(any(test, feature = "sim"))]
pub mod simulated;
mod snapshot;
mod state;
mod tables;
mod tasks;
#[cfg(test)]
mod tests;
mod upkeep;
mod volume;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use fanfs_config::{Healing, MdsConfig};
use fanfs_layout::{HandleKey, Secret};
use fanfs_rpc::Limits;
use fanfs_rpc::net::Listener;
use fanfs_rt::clock;
use fanfs_rt::watch;
use fanfs_store::{Commits, Store, StoreError};
use parking_lot::{Mutex, RwLock};
use prometheus::Registry;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tracing::info;

pub use self::backup::{OfflineStore, Recovery, RecoveryOptions, Restoration, Witnesses};
use self::cluster::Cluster;
use self::core::Core;
use self::data::{Activities, Proxy};
use self::error::FsError;
use self::exports::Exports;
use self::groups::Groups;
pub use self::groups::user_name;
pub use self::leadership::Leadership;
use self::metrics::Metrics;
use self::mover::Mover;
use self::shipping::Shipping;
use self::state::{Callback, State};
use self::tables::{Table, Tables};
use self::volume::Volume;

/// The most that one READ or WRITE carries, which is also the most that Linux sends.
const IO_BYTES_MAX: u32 = 1 << 20;
/// That, and the operations around it.
const RECORD_BYTES_MAX: u32 = IO_BYTES_MAX + (16 << 10);
const BUFFER_BUDGET_BYTES: usize = 128 << 20;

pub struct MetadataServer {
    core: Mutex<Core>,
    commits: Commits,
    /// Changes whenever an operation that had to wait may be able to go on.
    progress: watch::Sender<()>,
    callbacks: Mutex<Option<mpsc::UnboundedReceiver<Callback>>>,
    volume: Volume,
    /// A call keeps those that it began with.
    exports: RwLock<Arc<Exports>>,
    refusals: refusals::Refusals,
    groups: Groups,
    healing: Healing,
    lease_seconds: u32,
    data_key: HandleKey,
    proxy: Proxy,
    metrics: Metrics,
    sampler: activity::Sampler,
    ready: AtomicBool,
    is_closing: AtomicBool,
}

impl MetadataServer {
    async fn open(
        mut store: Store,
        config: &MdsConfig,
        secret: &Secret,
        registry: &Registry,
    ) -> anyhow::Result<Arc<Self>> {
        if let Some(hold) = store.hold()? {
            return Err(StoreError::from(hold).into());
        }
        let server = Self::on_store(store, config, secret, registry)?;
        server.commits.flush().await?;
        server.begin_shipping();
        Ok(server)
    }

    /// The new term is not yet durable when this returns.
    fn on_store(
        mut store: Store,
        config: &MdsConfig,
        secret: &Secret,
        registry: &Registry,
    ) -> anyhow::Result<Arc<Self>> {
        let (commits, progress) = (store.commits(), watch::Sender::new(()));
        let (callback_queue, callbacks) = mpsc::unbounded_channel();
        let log = store.begin_log().map(|log| (log.clone(), log.last()));
        let lease_seconds = config.lease.as_secs() as u32;
        let load = |mut tables: Tables| {
            let now = commits.tenure().now();
            let volume = Volume::begin_term(&mut tables, lease_seconds, clock::now())?;
            let shipping =
                log.map(|log| Shipping::load(&mut tables, log, volume.term, &config.failure_domain));
            tables.load_quotas()?;
            tables.keep();
            let mut core = Core {
                cluster: Cluster::load(&mut tables, volume.term, now)?,
                state: State::load(&mut tables, &volume, config.lease, callback_queue, now)?,
                activities: Activities::recovered(tables.all(&Table::Unsealed.key())?, now),
                private_copies: Default::default(),
                mover: Mover::new(config, volume.cluster),
                lost_files: Default::default(),
                activity: Default::default(),
                quota: Default::default(),
                snapshot: Default::default(),
                import: Default::default(),
                policy: Default::default(),
                shipping: shipping.transpose()?,
                progress: progress.clone(),
                tables,
                now,
            };
            core.set_policies(&config.policies)?;
            core.begin_exports(&Exports::new(&config.exports, volume.handle_key));
            core.tables.keep();
            Ok::<_, FsError>((volume, core))
        };
        let (volume, core) = load(Tables::new(store)).context("cannot read the metadata store")?;
        Ok(Arc::new(Self {
            core: Mutex::new(core),
            commits,
            progress,
            callbacks: Mutex::new(Some(callbacks)),
            exports: RwLock::new(Exports::new(&config.exports, volume.handle_key).into()),
            refusals: Default::default(),
            groups: Groups::of_this_machine(),
            healing: config.healing,
            lease_seconds,
            data_key: HandleKey::new(secret, volume.cluster),
            proxy: Proxy::new(registry),
            metrics: Metrics::new(registry)?,
            sampler: Default::default(),
            ready: AtomicBool::new(false),
            is_closing: AtomicBool::new(false),
            volume,
        }))
    }

    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::Relaxed)
    }

    /// Serves until `stop`, or until the store fails: what is in memory can then never become true.
    pub async fn run(self: Arc<Self>, listener: Listener, stop: CancellationToken) -> anyhow::Result<()> {
        info!(address = %listener.local_addr(), term = self.volume.term.0, "the metadata server is active");
        let callbacks = self.callbacks.lock().take().context("the metadata server has run before")?;
        let limits = Limits::new(RECORD_BYTES_MAX as usize, BUFFER_BUDGET_BYTES);
        self.ready.store(true, Ordering::Relaxed);
        let closed = CancellationToken::new();
        let close = async {
            stop.cancelled().await;
            self.wind_down().await;
            closed.cancel();
        };
        let admit = async {
            let prepare = async {
                self.copy_term().await;
                self.hold_clients_if_blank().await;
            };
            closed.run_until_cancelled(prepare).await;
            fanfs_rpc::serve(listener, self.clone(), limits, closed.clone()).await
        };
        let serve = async { tokio::join!(biased; close, admit) };
        let mut ship = pin!(self.ship_log());
        let failure = tokio::select! {
            biased;
            _ = serve => None,
            () = self.keep_up() => None,
            () = self.make_private_copies() => None,
            () = self.run_mover() => None,
            () = self.name_lost_files() => None,
            () = self.empty_trash() => None,
            _ = async { tokio::join!(biased; self.keep_accounts(), self.recount_space()) } => None,
            () = self.send_callbacks(callbacks) => None,
            never = &mut ship => match never {},
            failure = self.commits.failed() => Some(failure),
        };
        self.ready.store(false, Ordering::Relaxed);
        match failure {
            Some(failure) => Err(failure).context("cannot commit to the metadata store"),
            // The next term goes on with the same copy only if that has the last commits too.
            None => tokio::select! {
                biased;
                flushed = self.commits.flush() => Ok(flushed?),
                never = ship => match never {},
                () = self.await_held_commit() => Ok(()),
            },
        }
    }
}
