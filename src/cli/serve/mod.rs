//! `fanfs serve`: runs a node's roles until a signal or a fatal error.
//!
//! What can be refused comes before what writes: the configuration, then every port, then the locks on the
//! drives, and only then the store. So a start that fails leaves things as they were. The exception is the
//! NFS port of a metadata server on a shared store, which is open only while that server is active.

mod manager;
mod reload;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use fanfs_config::{Config, MDS_PORT, MdsConfig};
use fanfs_ds::DataServer;
use fanfs_mds::Leadership;
use fanfs_rpc::net::{self, Listener};
use futures_util::future::OptionFuture;
use ipnet::IpNet;
use prometheus::Registry;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::reload::Reloader;
use super::logging::LogFormat;
use super::output::{plain, print};
use crate::admin::{self, Node, NotMetadataServer};

const READY_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long the exit waits, once the roles have stopped, for blocking work that nobody waits for, such as a name
/// look-up.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(
    override_usage = "fanfs serve DIR [--allow CIDR]... [--listen ADDRESS]\n       fanfs serve --config FILE",
    after_help = "Examples:
  fanfs serve /srv/fanfs --allow 10.0.0.0/16
  fanfs serve --config /etc/fanfs/fanfs.yaml --log-format json"
)]
pub struct Arguments {
    /// A directory for both roles' data. The first start writes DIR/fanfs.yaml
    #[arg(value_name = "DIR", required_unless_present = "config")]
    directory: Option<PathBuf>,
    /// Clients that may mount, such as 10.0.0.0/16; may be repeated [default: only this machine]
    #[arg(long, value_name = "CIDR", value_parser = fanfs_config::parse_allow)]
    allow: Vec<IpNet>,
    /// The NFS address, as IP or IP:PORT [default: loopback, or every address with --allow]
    #[arg(long, value_name = "ADDRESS", value_parser = fanfs_config::parse_listen)]
    listen: Option<SocketAddr>,
    /// Run the roles that this file has
    #[arg(long, value_name = "FILE", conflicts_with_all = ["directory", "allow", "listen"])]
    config: Option<PathBuf>,
    /// How to write the log
    #[arg(long, value_name = "FORMAT", env = "FANFS_LOG_FORMAT", value_enum, default_value_t)]
    pub log_format: LogFormat,
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new().context("cannot start threads")?;
    let outcome = runtime.block_on(serve(arguments));
    runtime.shutdown_timeout(EXIT_TIMEOUT);
    outcome
}

async fn serve(arguments: Arguments) -> anyhow::Result<()> {
    let mut signals = Signals::listen()?;
    let hangups = signal(SignalKind::hangup())?;
    let (file, config, ports, greeting) = match (&arguments.directory, &arguments.config) {
        (Some(directory), _) => {
            let quickstart = fanfs_config::quickstart(directory, &arguments.allow, arguments.listen)?;
            let ports = Ports::bind(&quickstart.config).await?;
            quickstart.create()?;
            let file = plain(&quickstart.file.to_string_lossy());
            let greeting = quickstart.config.mds.as_ref().map(|mds| {
                format!(
                    "fanfs is ready; its settings are in {file}. As root on a client:\n{}\n",
                    mount_command(mds)
                )
            });
            (quickstart.file, quickstart.config, ports, greeting)
        }
        (None, file) => {
            let file = file.clone().context("name a directory or --config FILE")?;
            let config = Config::load_to_serve(&file)?;
            let ports = Ports::bind(&config).await?;
            (file, config, ports, None)
        }
    };

    let stop = CancellationToken::new();
    let (roles, mut tasks) = start(&config, ports, &stop).await?;
    tokio::spawn(Reloader::new(file, config, roles.clone())?.run(hangups));
    tokio::spawn(manager::keep_informed(roles.clone()));
    tokio::spawn(announce(roles, greeting));

    let mut outcome = Ok(());
    loop {
        tokio::select! {
            () = signals.next() => {
                if stop.is_cancelled() {
                    outcome?;
                    bail!("stopped by a second signal, without waiting");
                }
                tracing::info!("stopping");
                manager::tell_stopping();
            }
            ended = tasks.join_next() => match ended {
                Some(ended) => outcome = outcome.and(ended.unwrap_or_else(|panic| Err(panic.into()))),
                None => return outcome,
            },
        }
        // A node runs whole or not at all.
        stop.cancel();
    }
}

struct Ports {
    admin: Listener,
    mds: Option<Listener>,
    ds: Option<Listener>,
}

impl Ports {
    async fn bind(config: &Config) -> anyhow::Result<Self> {
        let bind = |address: Option<SocketAddr>| OptionFuture::from(address.map(Listener::bind));
        Ok(Self {
            mds: bind(config.mds.as_ref().filter(|mds| !mds.is_shared()).map(|mds| mds.listen))
                .await
                .transpose()?,
            ds: bind(config.ds.as_ref().map(|ds| ds.listen)).await.transpose()?,
            admin: Listener::bind(config.admin).await?,
        })
    }
}

#[derive(Clone, Default)]
struct Roles {
    mds: Option<Arc<Leadership>>,
    ds: Option<Arc<DataServer>>,
    registry: Registry,
}

impl Roles {
    fn are_ready(&self) -> bool {
        match &self.mds {
            // The clients' address follows this, and must not leave over a data server's trouble.
            Some(mds) if mds.is_shared() => mds.is_ready(),
            mds => {
                mds.as_ref().is_none_or(|mds| mds.is_ready())
                    && self.ds.as_ref().is_none_or(|ds| ds.is_ready())
            }
        }
    }
}

/// Opens the roles, then runs them and the admin port until `stop`.
async fn start(
    config: &Config,
    ports: Ports,
    stop: &CancellationToken,
) -> anyhow::Result<(Roles, JoinSet<anyhow::Result<()>>)> {
    let (mut roles, mut tasks) = (Roles::default(), JoinSet::new());
    let registry = roles.registry.clone();
    if let Some((ds, listener)) = config.ds.as_ref().zip(ports.ds) {
        roles.ds = Some(DataServer::open(config, ds, listener, &registry).await?);
    }
    let mut stop_ds = stop.clone();
    if let Some(mds) = &config.mds {
        let (role, running) = Leadership::start(config, mds, ports.mds, &registry, stop.clone()).await?;
        // The metadata server's last calls may need the data server, so that stops second.
        roles.mds = Some(role);
        stop_ds = CancellationToken::new();
        let then_stop_ds = stop_ds.clone().drop_guard();
        tasks.spawn(async move {
            let outcome = running.await;
            drop(then_stop_ds);
            outcome
        });
    }
    if let Some(server) = roles.ds.clone() {
        tasks.spawn(server.run(stop_ds));
    }

    tracing::info!(
        "node {:?}, fanfs {}, admin port on {}",
        config.name,
        env!("CARGO_PKG_VERSION"),
        config.admin
    );
    let (watched, stopping) = (roles.clone(), stop.clone());
    let is_ready = Box::new(move || !stopping.is_cancelled() && watched.are_ready());
    let node = Node { secret: config.secret.clone(), registry, is_ready };
    // The admin port stays open until the process ends, as a role may need its links to stop cleanly.
    let never = CancellationToken::new();
    match roles.mds.clone() {
        Some(mds) => tokio::spawn(admin::serve(ports.admin, node, mds, never)),
        None => {
            let handler = Arc::new(NotMetadataServer { name: config.name.clone() });
            tokio::spawn(admin::serve(ports.admin, node, handler, never))
        }
    };
    Ok((roles, tasks))
}

async fn announce(roles: Roles, greeting: Option<String>) {
    while !roles.are_ready() {
        tokio::time::sleep(READY_POLL_INTERVAL).await;
    }
    tracing::info!("ready");
    if let Some(Err(error)) = greeting.as_deref().map(print) {
        tracing::warn!("{error:#}");
    }
}

fn mount_command(mds: &MdsConfig) -> String {
    let mut clients = mds.exports.iter().flat_map(|export| &export.clients);
    let address = match mds.listen.ip() {
        wildcard if wildcard.is_unspecified() => {
            clients.find_map(|client| net::local_address_towards(client.hosts().next()?).ok())
        }
        address => Some(address),
    };
    format_mount(address, mds.listen.port())
}

fn format_mount(address: Option<IpAddr>, port: u16) -> String {
    let host = match address {
        Some(IpAddr::V4(address)) => address.to_string(),
        Some(IpAddr::V6(address)) => format!("[{address}]"),
        None => plain(&rustix::system::uname().nodename().to_string_lossy()),
    };
    let port = if port == MDS_PORT { String::new() } else { format!(",port={port}") };
    format!("mount -t nfs -o vers=4.2{port} {host}:/ /mnt")
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    fn listen() -> anyhow::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

/// Serves in this process until `stop`.
#[cfg(test)]
pub(super) async fn serve_until(config: Config, stop: CancellationToken) -> anyhow::Result<()> {
    let (_, tasks) = start(&config, Ports::bind(&config).await?, &stop).await?;
    tasks.join_all().await.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mount_command_names_an_address_that_the_clients_reach() {
        let directory = tempfile::tempdir().unwrap();
        for (allow, listen, expected) in [
            ("10.0.0.0/8", "10.0.0.1", "mount -t nfs -o vers=4.2 10.0.0.1:/ /mnt"),
            ("::1", "[::1]:7", "mount -t nfs -o vers=4.2,port=7 [::1]:/ /mnt"),
            ("127.0.0.0/8", "0.0.0.0", "mount -t nfs -o vers=4.2 127.0.0.1:/ /mnt"),
        ] {
            let (allow, listen) =
                (fanfs_config::parse_allow(allow).unwrap(), fanfs_config::parse_listen(listen).unwrap());
            let config = fanfs_config::quickstart(directory.path(), &[allow], Some(listen)).unwrap().config;
            assert_eq!(mount_command(&config.mds.unwrap()), expected);
        }
    }
}
