//! Starts and stops the parts of a data server.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use futures_util::future::join_all;
use parking_lot::Mutex;
use prometheus::Registry;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::bay::{self, Bay};
use super::chain::Hops;
use super::disk::{Disk, LocalDisk};
use super::engine::Workers;
use super::membership::Membership;
use super::metrics::Metrics;
use super::remote::Gateway;
use super::service::{Nfs3Service, TRANSFER_BYTES_MAX};
use super::session::LeaseKeeper;
use crate::config::{Config, DsConfig};
use crate::control::Advertised;
use crate::remote::Buckets;
use crate::rpc::net::Listener;

/// A transfer with its RPC header and arguments.
const RECORD_BYTES_MAX: usize = TRANSFER_BYTES_MAX + 4096;

pub struct DataServer<D: Disk = LocalDisk> {
    lease: Arc<LeaseKeeper<D>>,
    /// Taken by `run`, so that the port and the drives are free once that returns.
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
        let changed = Arc::new(Notify::new());
        let bays = bay::open_all(&ds.drives, &changed, &metrics).await?;
        let gateway = Gateway::new(Buckets::from_environment(), registry)?;
        Ok(Self::assemble(
            config,
            ds,
            listener,
            (bays, changed),
            gateway,
            Workers::start(ds.engine)?,
            metrics,
        ))
    }
}

impl<D: Disk> DataServer<D> {
    /// `changed` is the one that the bays tell.
    pub(super) fn assemble(
        config: &Config,
        ds: &DsConfig,
        listener: Listener,
        (bays, changed): (Vec<Bay<D>>, Arc<Notify>),
        gateway: Arc<Gateway>,
        workers: Workers,
        metrics: Metrics,
    ) -> Arc<Self> {
        metrics.show_engine(workers.engine_name());
        let lease = Arc::new(LeaseKeeper::default());
        let hops = Arc::new(Hops::new(&config.name, config.secret.clone(), RECORD_BYTES_MAX));
        let membership = Membership {
            name: config.name.clone(),
            failure_domain: ds.failure_domain.clone().unwrap_or_else(|| config.name.clone()),
            tier: ds.tier.clone(),
            local_clients: ds.local_clients.clone(),
            hops: hops.clone(),
            gateway,
            secret: config.secret.clone(),
            address: advertised(
                ds.advertise,
                listener.local_addr(),
                config.mds.as_ref().is_some_and(|mds| !mds.is_shared()),
            ),
            targets: ds.join.clone(),
            bays,
            changed,
            lease: lease.clone(),
            orders: Arc::default(),
        };
        let service = Arc::new(Nfs3Service::new(lease.clone(), hops, metrics));
        Arc::new(Self { lease, parts: Mutex::new(Some(Parts { listener, workers, service, membership })) })
    }

    /// Whether the server has joined and holds a lease.
    pub fn is_ready(&self) -> bool {
        self.lease.current().is_some()
    }

    /// Serves until `stop`, then syncs the drives. Fails if the first join is refused.
    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> anyhow::Result<()> {
        let parts = self.parts.lock().take().context("the data server has run before")?;
        let Parts { listener, workers, service, mut membership } = parts;
        tracing::info!("data server on {}, with the {} engine", listener.local_addr(), workers.engine_name());
        let served = tokio::select! {
        biased;
                   () = stop.cancelled() => Ok(()),
                   () = accept(listener, &workers, service) => Ok(()),
                   Err(error) = membership.run(&workers) => Err(error),
               };
        membership.leave().await;
        membership.hops.close();
        let stopped = join_all(membership.bays.iter().map(stop_drive)).await;
        workers.stop().await?;
        served.and(stopped.into_iter().collect())
    }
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
            match stream.and_then(|stream| stream.attach()) {
                Ok(stream) => {
                    let serve = async {
                        let connection = service.hops.admit(stream, service.clone()).await?.close_on_drop();
                        connection.closed().await;
                        Some(())
                    };
                    ended.run_until_cancelled(serve).await;
                }
                Err(error) => tracing::debug!("cannot hand a connection to a worker: {error}"),
            }
        });
    }
}

async fn stop_drive<D: Disk>(bay: &Bay<D>) -> anyhow::Result<()> {
    // A drive that failed earlier has said so then.
    let Some(drive) = bay.drive().filter(|drive| drive.failure().is_none()) else { return Ok(()) };
    let stopped = drive.stop().await;
    stopped.map_err(|_| anyhow!("drive {:?}: {}", bay.path(), drive.failure().unwrap_or_default()))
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
