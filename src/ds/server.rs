//! Starts and stops the parts of a data server.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use fanfs_config::{Config, DsConfig};
use fanfs_control::{Advertised, Leave};
use fanfs_remote::Buckets;
use fanfs_rpc::net::Listener;
use fanfs_rt::task;
use futures_util::future::join_all;
use parking_lot::Mutex;
use prometheus::Registry;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::chain::Hops;
use super::clock::ClusterClock;
use super::disk::{Disk, LocalDisk};
use super::drive_slot::{self, DriveSlot};
use super::engine::Workers;
use super::membership::Membership;
use super::metrics::Metrics;
use super::reconfiguration::Reconfiguration;
use super::remote::{CHUNK_BYTES, Gateway};
use super::service::Nfs3Service;
use super::session::LeaseKeeper;

const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct DataServer<D: Disk = LocalDisk> {
    name: String,
    runtimes: Vec<Handle>,
    metrics: Metrics,
    changed: Arc<Notify>,
    clock: Arc<ClusterClock>,
    reconfigurations: mpsc::Sender<Reconfiguration<D>>,
    lease: Arc<LeaseKeeper<D>>,
    /// The parts that `run` takes, so that the port and the drives are free once that returns.
    parts: Mutex<Option<Parts<D>>>,
}

struct Parts<D: Disk> {
    listener: Listener,
    workers: Workers,
    service: Arc<Nfs3Service<D>>,
    membership: Membership<D>,
}

impl DataServer {
    /// Locks and reads the drives, and changes nothing on them.
    pub async fn open(
        config: &Config,
        ds: &DsConfig,
        listener: Listener,
        registry: &Registry,
    ) -> anyhow::Result<Arc<Self>> {
        let metrics = Metrics::new(registry)?;
        let (changed, clock) = (Arc::new(Notify::new()), Arc::default());
        let slots = drive_slot::open_all(&ds.drives, ds.drives.len(), &changed, &clock, &metrics).await?;
        let gateway = Gateway::new(Buckets::from_environment(), CHUNK_BYTES, registry)?;
        Ok(Self::assemble(
            config,
            ds,
            listener,
            (slots, changed, clock),
            gateway,
            Workers::start(ds.engine)?,
            metrics,
        ))
    }

    /// Goes from `old` to the drives, tier, failure domain and local clients of `new`, or changes nothing.
    pub async fn reconfigure(&self, old: &DsConfig, new: &DsConfig) -> anyhow::Result<()> {
        let only_in = |a: &DsConfig, b: &DsConfig| -> Vec<_> {
            a.drives.iter().filter(|path| !b.drives.contains(path)).cloned().collect()
        };
        let (added, dropped) = (only_in(new, old), only_in(old, new));
        let terms =
            |ds: &DsConfig| (failure_domain(&self.name, ds), ds.tier.clone(), ds.local_clients.clone());
        if added.is_empty() && dropped.is_empty() && terms(old) == terms(new) {
            return Ok(());
        }
        let attempt = async {
            let slots =
                drive_slot::open_all(&added, new.drives.len(), &self.changed, &self.clock, &self.metrics)
                    .await?;
            self.join_as(new, slots).await
        };
        let outcome = attempt.await;
        for path in if outcome.is_ok() { &dropped } else { &added } {
            self.metrics.forget_drive(&path.to_string_lossy());
        }
        outcome
    }
}

impl<D: Disk> DataServer<D> {
    /// Puts a server together. `changed` and `clock` are those that the drive slots were opened with.
    pub(super) fn assemble(
        config: &Config,
        ds: &DsConfig,
        listener: Listener,
        (slots, changed, clock): (Vec<DriveSlot<D>>, Arc<Notify>, Arc<ClusterClock>),
        gateway: Arc<Gateway>,
        workers: Workers,
        metrics: Metrics,
    ) -> Arc<Self> {
        metrics.show_engine(workers.engine_name());
        let lease = Arc::new(LeaseKeeper::default());
        let hops = Arc::new(Hops::new(&config.name, config.secret.clone()));
        let (reconfigurations, reconfiguration_queue) = mpsc::channel(1);
        let membership = Membership {
            name: config.name.clone(),
            failure_domain: failure_domain(&config.name, ds),
            tier: ds.tier.clone(),
            local_clients: ds.local_clients.clone(),
            hops: hops.clone(),
            gateway,
            secret: config.secret.clone(),
            address: advertised(
                ds.advertise.first().copied(),
                listener.local_addr(),
                config.mds.as_ref().is_some_and(|mds| !mds.is_shared()),
            ),
            other_addresses: ds.advertise.iter().skip(1).copied().collect(),
            is_beside_metadata: config.mds.is_some() && !config.admin.ip().is_loopback(),
            targets: ds.join.clone(),
            slots,
            changed: changed.clone(),
            clock: clock.clone(),
            lease: lease.clone(),
            handler: Arc::default(),
            reconfigurations: reconfiguration_queue,
            pending: None,
            has_joined: false,
        };
        let service = Arc::new(Nfs3Service::new(lease.clone(), hops, metrics.clone()));
        Arc::new(Self {
            name: config.name.clone(),
            runtimes: workers.runtimes(),
            metrics,
            changed,
            clock,
            reconfigurations,
            lease,
            parts: Mutex::new(Some(Parts { listener, workers, service, membership })),
        })
    }

    /// Joins anew as `new` says, with `slots` for the drives that it lacks, or changes nothing.
    pub(super) async fn join_as(&self, new: &DsConfig, slots: Vec<DriveSlot<D>>) -> anyhow::Result<()> {
        let (verdict, answer) = oneshot::channel();
        let change = Reconfiguration {
            failure_domain: failure_domain(&self.name, new),
            tier: new.tier.clone(),
            local_clients: new.local_clients.clone(),
            paths: new.drives.iter().map(|path| path.to_string_lossy().into_owned()).collect(),
            slots,
            verdict,
        };
        // If it is not taken, it is dropped with its verdict.
        let _ = self.reconfigurations.send(change).await;
        answer.await.context("the data server has stopped")?
    }

    /// Whether the server has joined and holds a lease.
    pub fn is_ready(&self) -> bool {
        self.lease.current().is_some()
    }

    /// Returns once each worker has got to a new task, and so past those that were ready before.
    pub async fn roll_call(&self) {
        join_all(self.runtimes.iter().map(|runtime| task::spawn_on(runtime, async {}))).await;
    }

    /// Gives the lease back, once the clients' connections have been told to close.
    async fn give_up_lease(&self) {
        let Some(session) = self.lease.current() else { return };
        self.lease.revoke();
        self.roll_call().await;
        // Without this the lease runs out by itself.
        let _ = session.link.call(&Leave(())).await;
    }

    /// Serves until `stop`, then syncs the drives. Fails if the first join is refused.
    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> anyhow::Result<()> {
        let parts = self.parts.lock().take().context("the data server has run before")?;
        let Parts { listener, workers, service, mut membership } = parts;
        tracing::info!("data server on {}, with the {} engine", listener.local_addr(), workers.engine_name());
        let serve = async {
            tokio::select! {
                biased;
                () = stop.cancelled() => {}
                never = service.holds.keep_pulse() => match never {},
                () = accept(listener, &workers, service.clone()) => {}
            }
            let _ = timeout(LEAVE_TIMEOUT, self.give_up_lease()).await;
        };
        let served = tokio::select! {
            biased;
            () = serve => Ok(()),
            Err(error) = membership.run(&workers) => Err(error),
        };
        membership.leave().await;
        membership.hops.close();
        let stopped = join_all(membership.slots.iter().map(DriveSlot::stop)).await;
        workers.stop().await?;
        served.and(stopped.into_iter().collect())
    }
}

fn failure_domain(name: &str, ds: &DsConfig) -> String {
    ds.failure_domain.as_deref().unwrap_or(name).to_owned()
}

fn advertised(configured: Option<SocketAddr>, listening: SocketAddr, has_metadata: bool) -> Advertised {
    let port = listening.port().into();
    match configured {
        Some(address) => Advertised::At(address),
        None if !listening.ip().is_unspecified() => Advertised::At(listening),
        None if has_metadata => Advertised::BesideMetadata { port },
        None => Advertised::JoinedFrom { port },
    }
}

/// Deals connections out to the workers. Dropping this closes them.
async fn accept<D: Disk>(listener: Listener, workers: &Workers, service: Arc<Nfs3Service<D>>) {
    let ended = CancellationToken::new();
    let _end_on_drop = ended.drop_guard_ref();
    loop {
        let stream = listener.accept().await.detach();
        let (service, ended) = (service.clone(), ended.clone());
        workers.spawn(async move {
            let served = async { service.serve_connection(stream?.attach()?).await };
            if let Some(Err(error)) = ended.run_until_cancelled(served).await {
                tracing::debug!("cannot hand a connection to a worker: {error}");
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_is_never_advertised() {
        let address = |text: &str| text.parse::<SocketAddr>().unwrap();
        let (own, other) = (address("127.0.0.1:2050"), address("127.0.0.2:7"));
        assert_eq!(advertised(Some(other), own, true), Advertised::At(other));
        assert_eq!(advertised(None, own, true), Advertised::At(own));
        assert_eq!(advertised(None, address("[::]:2050"), true), Advertised::BesideMetadata { port: 2050 });
        assert_eq!(advertised(None, address("0.0.0.0:2050"), false), Advertised::JoinedFrom { port: 2050 });
    }
}
