//! The servers, their machines and what can be done to those. Doing a thing twice is doing it once.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fanfs_config::{Config, DsConfig, Engine, Healing, MdsConfig, StoreLocation};
use fanfs_control::{Bucket, Link};
use fanfs_ds::simulated::{MemoryBucket, MemoryDisk, Replica, SimulatedServer, Tables, replicas};
use fanfs_layout::{NamespacePath, ObjectId, Rule, Stripe, Tier};
use fanfs_mds::harness::{CONTROL_ADDRESS, NFS_ADDRESS, SECOND, SEGMENT_BYTES, address, export, secret};
use fanfs_mds::{MetadataServer, OfflineStore, Recovery, RecoveryOptions, ServerLimits, Witnesses};
use fanfs_rpc::net::Listener;
use fanfs_rt::rng;
use fanfs_rt::task::Process;
use prometheus::Registry;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::sleep;
use tracing::info;

use super::network;

pub const LEASE: Duration = Duration::from_secs(90);
pub const REBUILD_AFTER: Duration = Duration::from_secs(10);
pub const GPU: &str = "gpu";
pub const ARCHIVE: &str = "archive";
pub const ARCHIVE_URL: &str = "s3://cold/fanfs";
const FIRST_NODE: u8 = 10;

/// The last byte of a machine's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host(pub u8);

impl Host {
    pub const METADATA: Self = Self(1);
    pub const ADMIN: Self = Self(200);

    pub const fn client(number: u8) -> Self {
        Self(100 + number)
    }

    pub fn at(self, port: u16) -> SocketAddr {
        address(self.0, port)
    }

    pub fn ip(self) -> IpAddr {
        self.at(0).ip()
    }

    pub fn name(self) -> String {
        self.0.to_string()
    }
}

pub fn tier(name: &str) -> Tier {
    Tier(name.to_owned())
}

pub fn rule(path: &str, copies: u32, min_copies: u32) -> Rule {
    Rule {
        path: NamespacePath::parse(path.as_bytes()).unwrap(),
        stripe: Stripe::from_bytes(SEGMENT_BYTES),
        copies: Some(copies),
        min_copies: Some(min_copies),
        ..Rule::default()
    }
}

fn archive_at(url: &str) -> (Tier, Bucket) {
    (tier(ARCHIVE), Bucket::at(url))
}

struct Node {
    config: DsConfig,
    disks: Vec<MemoryDisk>,
    /// Sends new settings to the node's latest process.
    reloads: Option<UnboundedSender<DsConfig>>,
}

pub struct Cluster {
    /// The configuration, which takes effect when the metadata server next starts.
    pub config: RefCell<MdsConfig>,
    pub commit_ms_max: u64,
    pub tables: Tables,
    pub store: fanfs_store::MemoryDisk,
    /// How long the store takes for a read that misses its cache.
    pub read_delay: Duration,
    pub limits: ServerLimits,
    pub bucket: MemoryBucket,
    metadata: RefCell<Option<Arc<MetadataServer>>>,
    nodes: RefCell<BTreeMap<Host, Node>>,
    next_node: Cell<u8>,
    recovery_time: Cell<SystemTime>,
    running: RefCell<BTreeMap<Host, Process>>,
}

impl Cluster {
    /// Makes a cluster in which nothing runs yet.
    pub fn new(policy: Rule) -> Self {
        let config = MdsConfig {
            buckets: [archive_at(ARCHIVE_URL)].into(),
            listen: NFS_ADDRESS,
            store: StoreLocation::Directory(Default::default()),
            lease: LEASE,
            exports: vec![export("/")],
            policies: vec![policy],
            cache_bytes: 0,
            failure_domain: Host::METADATA.name(),
            healing: Healing { rebuild_after: REBUILD_AFTER, scrub_every: None, ..Healing::default() },
        };
        Self {
            config: config.into(),
            commit_ms_max: 2,
            tables: Tables::default(),
            store: Default::default(),
            read_delay: Duration::ZERO,
            limits: ServerLimits { name_filter_words: 16, ..ServerLimits::default() },
            bucket: Default::default(),
            metadata: Default::default(),
            nodes: Default::default(),
            next_node: FIRST_NODE.into(),
            recovery_time: (UNIX_EPOCH + Duration::from_hours(24 * 365 * 110)).into(),
            running: Default::default(),
        }
    }

    /// Starts a new data server.
    pub fn add_node(&self, drive_count: usize, configure: impl FnOnce(&mut DsConfig)) -> Host {
        let host = Host(self.next_node.replace(self.next_node.get() + 1));
        let mut config = DsConfig {
            tier: Default::default(),
            listen: host.at(2050),
            advertise: Vec::new(),
            join: vec![CONTROL_ADDRESS.to_string()],
            drives: (0..drive_count).map(|number| format!("/drive{number}").into()).collect(),
            engine: Engine::Auto,
            failure_domain: None,
            local_clients: Vec::new(),
        };
        configure(&mut config);
        let disks = (0..drive_count).map(|_| MemoryDisk::new(rng::random())).collect();
        self.nodes.borrow_mut().insert(host, Node { config, disks, reloads: None });
        self.start(host);
        host
    }

    /// Starts a data server of the tier `gpu` inside a client's machine.
    pub fn add_gpu_node(&self, client: Host) -> Host {
        self.add_node(1, |config| (config.tier, config.local_clients) = (tier(GPU), vec![client.ip().into()]))
    }

    pub fn is_gpu_node(&self, node: Host) -> bool {
        !self.nodes.borrow()[&node].config.tier.is_default()
    }

    /// Sets the rules as a reload does. A server that is down gets them at its start.
    pub fn set_policies(&self, rules: Vec<Rule>) {
        info!("the policies become {rules:?}");
        if let Some(server) = &*self.metadata.borrow() {
            self.at_once(server.reload_policies(&rules));
        }
        self.config.borrow_mut().policies = rules;
    }

    /// Sets the bucket as a reload does, which must find the metadata server running. `None` takes the bucket out.
    pub fn set_archive(&self, url: Option<&str>) {
        self.config.borrow_mut().buckets = url.map(archive_at).into_iter().collect();
        self.metadata().reload_buckets(&self.config.borrow());
    }

    /// Has a running data server take other settings, but the same drives.
    pub fn reload(&self, host: Host, configure: impl FnOnce(&mut DsConfig)) {
        let mut nodes = self.nodes.borrow_mut();
        let node = nodes.get_mut(&host).unwrap();
        configure(&mut node.config);
        node.reloads.as_ref().unwrap().send(node.config.clone()).unwrap();
    }

    pub fn nodes(&self) -> Vec<Host> {
        self.nodes.borrow().keys().copied().collect()
    }

    pub fn disks(&self, node: Host) -> Vec<MemoryDisk> {
        self.nodes.borrow()[&node].disks.clone()
    }

    /// The metadata server, which must be running.
    pub fn metadata(&self) -> Arc<MetadataServer> {
        self.metadata.borrow().clone().expect("the metadata server runs")
    }

    /// Does work on the metadata server while no time passes.
    pub fn at_once<T>(&self, work: impl Future<Output = T>) -> T {
        self.store.set_read_delay(Duration::ZERO);
        let outcome = fanfs_mds::at_once(work);
        self.store.set_read_delay(self.read_delay);
        outcome
    }

    /// Undoes a crash or a power cut.
    pub fn start(&self, host: Host) {
        network().set_unplugged(host.ip(), false);
        if self.running.borrow().contains_key(&host) {
            return;
        }
        info!("{host:?} starts");
        let process = Process::on(host.ip());
        // The last process lets go of its ports and disks meanwhile.
        let loading = sleep(SECOND / 100);
        if host == Host::METADATA {
            let server = self.at_once(MetadataServer::in_memory(
                self.store.open_manual(),
                &self.config.borrow(),
                self.limits,
                &secret(),
            ));
            self.metadata.replace(Some(server.clone()));
            let serving = server.simulate(NFS_ADDRESS, CONTROL_ADDRESS, secret(), self.commit_ms_max);
            process.spawn(async {
                loading.await;
                serving.await
            });
        } else {
            let config =
                Config { name: host.name(), secret: secret(), admin: host.at(9049), mds: None, ds: None };
            let (ds, disks) = (self.nodes.borrow()[&host].config.clone(), self.disks(host));
            let (bucket, (reloads, mut reloaded)) = (self.bucket.clone(), unbounded_channel());
            self.nodes.borrow_mut().get_mut(&host).unwrap().reloads = Some(reloads);
            let tables = self.tables;
            process.spawn(async move {
                loading.await;
                let server =
                    SimulatedServer::start_with(&config, &ds, (&disks, tables), &Registry::new(), &bucket)
                        .await
                        .unwrap();
                while let Some(ds) = reloaded.recv().await {
                    server.reconfigure(&ds).await.unwrap();
                }
            });
        }
        self.running.borrow_mut().insert(host, process);
    }

    /// Kills a host's server as SIGKILL does: its connections close, and its page cache stays.
    pub fn crash(&self, host: Host) {
        let Some(process) = self.running.borrow_mut().remove(&host) else { return };
        info!("{host:?} is killed");
        process.kill();
        if host == Host::METADATA {
            self.metadata.take();
        }
    }

    /// Cuts a host's power: it falls silent, and its disks drop or tear what was not synced.
    pub fn cut_power(&self, host: Host) {
        info!("{host:?} loses power");
        self.crash(host);
        network().set_unplugged(host.ip(), true);
        network().reset(host.ip());
        self.nodes
            .borrow()
            .get(&host)
            .into_iter()
            .flat_map(|node| &node.disks)
            .for_each(MemoryDisk::cut_power);
    }

    /// Destroys a node. It never comes back, and nor do its disks.
    pub fn destroy(&self, node: Host) {
        self.cut_power(node);
        self.nodes.borrow_mut().remove(&node);
    }

    /// The metadata server's machine fails, and comes back with a blank disk and no server running.
    pub fn destroy_store(&self) {
        info!("FAULT the metadata disk is destroyed");
        self.cut_power(Host::METADATA);
        self.store.destroy();
    }

    /// Recovers the store as `fanfs recover` does.
    pub async fn recover(&self, lose_data: bool) -> anyhow::Result<Recovery> {
        network().set_unplugged(Host::METADATA.ip(), false);
        let (process, witnesses) = (Process::on(Host::METADATA.ip()), Arc::new(Witnesses::default()));
        let handler = witnesses.clone();
        process.spawn(async move {
            sleep(SECOND / 100).await;
            let listener = Listener::bind(CONTROL_ADDRESS).await.unwrap();
            loop {
                let (stream, handler) = (listener.accept().await, handler.clone());
                fanfs_rt::task::spawn(async move { Link::accept(stream, &secret(), handler).await.is_ok() });
            }
        });
        // The real time would give other ids in each run of a seed.
        let now = self.recovery_time.get() + Duration::from_hours(24 * 30);
        self.recovery_time.set(now);
        let options = RecoveryOptions { timeout: 30 * SECOND, lose_data, now };
        let outcome = OfflineStore::of(self.store.open()).recover(&witnesses, &options, drop).await;
        process.kill();
        outcome
    }

    pub fn set_frozen(&self, host: Host, is_frozen: bool) {
        if let Some(process) = self.running.borrow().get(&host) {
            if is_frozen { process.freeze() } else { process.thaw() }
        }
    }

    pub fn restart(&self, host: Host) {
        self.crash(host);
        self.start(host);
    }

    /// For each object, its replicas and their nodes.
    pub fn objects(&self) -> BTreeMap<ObjectId, Vec<(Host, Replica)>> {
        let mut objects = BTreeMap::<_, Vec<_>>::new();
        for (&host, node) in self.nodes.borrow().iter() {
            for disk in &node.disks {
                for (object, replica) in replicas(disk) {
                    objects.entry(object).or_default().push((host, replica));
                }
            }
        }
        objects
    }
}
