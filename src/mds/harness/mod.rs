//! Runs the real metadata server on a disk and a network in memory, under tokio's paused clock.
//!
//! [`data_server`] stands in for the data servers, [`client`] is an NFSv4.2 client that renews its lease
//! and answers callbacks, and [`calls`] has its everyday operations. Time passes only while every task
//! waits, so a lease takes no real time and a duration can be asserted.

mod calls;
mod client;
mod data_server;
mod directories;
mod request;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fanfs_config::{Access, Export, Healing, MdsConfig, Squash, StoreLocation};
use fanfs_control::{Directions, Link, Purpose, Redirect};
use fanfs_layout::{NamespacePath, Rule, Secret, Stripe};
use fanfs_rpc::net::Listener;
use fanfs_rpc::net::memory::{Installation, Network};
use fanfs_store::MemoryDisk;
use fanfs_xdr::nfs4::{ClientId, StateId, Status};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub use self::calls::*;
pub use self::client::{Callback, Client, Delegated, SLOTS, limits};
pub use self::data_server::DataServer;
pub use self::directories::*;
pub use self::request::{Request, Results};
use crate::fs::FileSystem;
use crate::limits::ServerLimits;
use crate::schema::CLIENTS;
use crate::server::MetadataServer;

pub const LEASE: Duration = Duration::from_secs(15);
pub const SECOND: Duration = Duration::from_secs(1);
pub const SEGMENT_BYTES: u64 = 2 << 20;
const COMMIT_INTERVAL: Duration = Duration::from_millis(50);
pub const NFS_ADDRESS: SocketAddr = address(1, 2049);
pub const CONTROL_ADDRESS: SocketAddr = address(1, 9049);

pub const fn address(host: u8, port: u16) -> SocketAddr {
    SocketAddr::new(IpAddr::V4(Ipv4Addr::new(127, 0, 0, host)), port)
}

pub fn secret() -> Secret {
    Secret::from_text(&[b's'; Secret::BYTES_MIN]).unwrap()
}

/// Writable by every client, with nobody squashed.
pub fn export(path: &str) -> Export {
    Export {
        path: NamespacePath::parse(path.as_bytes()).unwrap(),
        clients: vec!["127.0.0.0/24".parse().unwrap()],
        access: Access::ReadWrite,
        squash: Squash::None,
        anonuid: 65_534,
        anongid: 65_534,
        secure: true,
        manage_gids: false,
    }
}

/// Gives the settings that a test begins with.
pub fn config() -> MdsConfig {
    MdsConfig {
        buckets: Default::default(),
        listen: NFS_ADDRESS,
        store: StoreLocation::Directory(Default::default()),
        lease: LEASE,
        exports: vec![export("/")],
        policies: vec![Rule {
            stripe: Stripe::from_bytes(SEGMENT_BYTES),
            copies: Some(1),
            ..Rule::default()
        }],
        cache_bytes: 0,
        // That of the stand-in for data servers, which keeps no copy of the metadata.
        failure_domain: "node".into(),
        healing: Healing { scrub_every: None, ..Healing::default() },
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Commits {
    AtOnce,
    /// Every [`COMMIT_INTERVAL`], so that a crash loses the last changes.
    Periodic,
}

/// One run of the metadata server, from its start to its crash.
struct Process {
    server: Arc<MetadataServer>,
    tasks: JoinSet<()>,
    links: Arc<Mutex<Vec<Link>>>,
    commits_held: Arc<AtomicBool>,
}

impl Process {
    async fn start(disk: &MemoryDisk, config: &MdsConfig, commits: Commits) -> Self {
        let store = if commits == Commits::AtOnce { disk.open() } else { disk.open_manual() };
        let (server, mut tasks) =
            (MetadataServer::in_memory(store, config, ServerLimits::SMALL, &secret()).await, JoinSet::new());
        let (links, commits_held) = (Arc::new(Mutex::new(Vec::new())), Arc::new(AtomicBool::new(false)));
        let running =
            server.clone().run(Listener::bind(NFS_ADDRESS).await.unwrap(), CancellationToken::new());
        tasks.spawn(async { running.await.unwrap() });
        let (control, handler, accepted) =
            (Listener::bind(CONTROL_ADDRESS).await.unwrap(), server.clone(), links.clone());
        tasks.spawn(async move {
            loop {
                let link = Link::accept(control.accept().await, &secret(), handler.clone()).await;
                accepted.lock().extend(link);
            }
        });
        if commits == Commits::Periodic {
            let (server, held) = (server.clone(), commits_held.clone());
            tasks.spawn(async move {
                loop {
                    sleep(COMMIT_INTERVAL).await;
                    if !held.load(Ordering::Relaxed) {
                        server.fs().db().store().commit_queued();
                    }
                }
            });
        }
        Self { server, tasks, links, commits_held }
    }

    fn assert_running(&mut self) {
        let ended = self.tasks.try_join_next();
        assert!(ended.is_none(), "the server has stopped: {ended:?}");
    }
}

pub struct Cluster {
    /// Takes effect at the next restart.
    pub config: MdsConfig,
    pub data: Arc<DataServer>,
    disk: MemoryDisk,
    commits: Commits,
    process: Process,
    _network: Installation,
}

impl Cluster {
    pub async fn start() -> Self {
        Self::committing(Commits::AtOnce).await
    }

    pub async fn committing(commits: Commits) -> Self {
        let config = config();
        let (network, disk) = (Network::install(), MemoryDisk::default());
        let process = Process::start(&disk, &config, commits).await;
        let data = DataServer::start().await;
        until("the data server has a lease", || data.has_lease()).await;
        Self { config, data, disk, commits, process, _network: network }
    }

    /// A crash, which loses what was not committed, and a new start.
    pub async fn restart(&mut self) {
        self.process.assert_running();
        self.process.tasks.shutdown().await;
        for link in self.process.links.lock().iter() {
            link.connection().close();
        }
        self.process = Process::start(&self.disk, &self.config, self.commits).await;
    }

    pub fn server(&self) -> &MetadataServer {
        &self.process.server
    }

    pub(crate) fn fs(&self) -> &FileSystem {
        self.server().fs()
    }

    /// Runs a transaction that must succeed.
    #[cfg(test)]
    pub(crate) async fn transact<'a, T>(
        &'a self,
        body: impl FnMut(&mut crate::fs::Tx<'_, 'a>) -> Result<T, crate::error::FsError>,
    ) -> T {
        self.server().transact(body).await
    }

    pub fn hold_commits(&self, held: bool) {
        assert!(self.commits == Commits::Periodic);
        self.process.commits_held.store(held, Ordering::Relaxed);
    }

    /// What a data server would be told that asked about a call under this layout.
    pub async fn redirect(&self, layout: &Segment, purpose: Purpose) -> Directions {
        self.server().control().redirect(Redirect { handle: layout.handle.0.clone(), purpose }).await
    }

    pub fn in_grace(&self) -> bool {
        self.server().is_in_grace()
    }

    pub async fn grace_ends(&self) {
        until("grace has ended", || !self.in_grace()).await;
    }

    pub fn knows(&self, client: ClientId) -> bool {
        self.fs().state().clients().get(client).is_some_and(|client| !client.is_expelled())
    }

    pub fn has_revoked(&self, client: ClientId, stateid: StateId) -> bool {
        let state = self.fs().state();
        let test = |client: Arc<crate::state::Client>| {
            Some(state.files().peek(client.file_of(stateid)?).test_stateid(&client, stateid))
        };
        state.clients().get(client).and_then(test) == Some(Status::DelegRevoked)
    }

    pub fn count(&self, table: &str) -> usize {
        self.fs().state().census().into_iter().find(|(name, _)| *name == table).unwrap().1
    }

    /// For when every client has left and every file is removed: nothing may stay behind, anywhere.
    pub async fn assert_empty(&mut self) {
        sleep(LEASE + 2 * SECOND).await;
        self.process.assert_running();
        let mut left = self.process.server.leftovers().await;
        left.extend(self.fs().state().census().into_iter().chain(self.fs().state().index_census()));
        left.push(("stored clients", self.server().row_count(CLIENTS.all()).await));
        left.push(("objects", self.data.object_count()));
        left.retain(|&(_, count)| count > 0);
        assert_eq!(left, []);
    }
}

/// Lets time pass until `condition` holds, which it must within a few leases.
pub async fn until(what: &str, condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            sleep(SECOND / 10).await;
        }
    };
    assert!(tokio::time::timeout(4 * LEASE, wait).await.is_ok(), "it never came true that {what}");
}

/// Runs `test` once for each seed of [`fanfs_testkit::fuzz::rounds`], on a paused clock of its own.
#[cfg(test)]
pub fn for_each_seed(count: u64, test: impl AsyncFn(u64)) {
    fanfs_testkit::fuzz::rounds(count, |seed| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(test(seed));
    });
}
