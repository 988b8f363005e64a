//! One rule to a test.

mod buckets;
mod caches;
mod closing;
mod copies;
mod doubts;
mod integrity;
mod metadata;
mod mover;
mod policies;
mod reload;
mod restore;
mod sharing;
mod snapshots;
mod tasks;
mod tiers;

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use fanfs_control::LEASE;
use fanfs_layout::Rule;
use fanfs_mds::harness::SECOND;
use fanfs_xdr::nfs4::{Stability, Status};
use tokio::time::sleep;

use super::admin::{self, placement};
use super::client::{Machine, Route};
use super::cluster::{ARCHIVE_URL, Cluster, GPU, Host, REBUILD_AFTER, rule, tier};
use super::tiering::*;
use super::{network, simulate, until};

const FILE_BYTES: usize = 32 << 10;

/// A cluster with one client.
struct Site {
    cluster: Cluster,
    machine: Arc<Machine>,
}

impl Deref for Site {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

fn scenario(test: impl AsyncFnOnce()) {
    simulate(0, test());
}

fn is_node(address: IpAddr) -> bool {
    Host::METADATA.ip() < address && address < Host::client(0).ip()
}

/// The contents of a file, which differ between paths and have no zeros.
fn contents(path: &str) -> Vec<u8> {
    vec![path.bytes().fold(0, u8::wrapping_add) | 1; FILE_BYTES]
}

impl Site {
    async fn start(node_count: usize, policy: Rule) -> Self {
        Self::around(Cluster::new(policy), node_count).await
    }

    /// Starts a site whose mover copies one file a second on each node.
    async fn slow(node_count: usize, policies: &[Rule]) -> Self {
        let mut cluster = Cluster::new(rule("/", 2, 1));
        cluster.config.get_mut().healing.move_rate = FILE_BYTES as u64;
        cluster.config.get_mut().policies.extend_from_slice(policies);
        Self::around(cluster, node_count).await
    }

    async fn around(cluster: Cluster, node_count: usize) -> Self {
        cluster.start(Host::METADATA);
        for _ in 0..node_count {
            cluster.add_node(1, |_| {});
        }
        cluster.until_healthy().await;
        Self { cluster, machine: Machine::mount(Host::client(0), Route::Layouts) }
    }

    /// Starts two nodes of the default tier, and a third in the client's machine. `rules` follow one for two copies.
    async fn with_gpu(rules: &[Rule]) -> (Self, Host) {
        let mut cluster = Cluster::new(rule("/", 2, 1));
        cluster.config.get_mut().policies.extend_from_slice(rules);
        let gpu = cluster.add_gpu_node(Host::client(0));
        (Self::around(cluster, 2).await, gpu)
    }

    fn follow(&self, rules: &[Rule]) {
        self.set_policies([&[rule("/", 2, 1)], rules].concat());
    }

    async fn until_warned(&self, words: &str) {
        until(|| {
            Some(self.status().warnings)
                .filter(|all| !all.iter().any(|it| it.contains(words)))
                .map_or(Ok(()), Err)
        })
        .await;
    }

    /// Keeps the node's free space at `files` files' worth above its headroom, less what it holds.
    fn limit_room(&self, node: Host, files: usize) {
        const RESERVE_AND_HEADROOM: usize = (48 << 20) + (1 << 30) / 50;
        let disk = self.disks(node).remove(0);
        fanfs_rt::task::spawn(async move {
            loop {
                let free = RESERVE_AND_HEADROOM + files * FILE_BYTES + FILE_BYTES / 2
                    - disk.objects().len() * FILE_BYTES;
                disk.state().available_bytes = free as u64;
                sleep(SECOND / 50).await;
            }
        });
    }

    async fn write(&self, path: &str) {
        let file = self.machine.open(path).await;
        file.write(0, &contents(path), Stability::Unstable).await;
        file.close().await;
    }

    /// Writes files in `directory`, and waits until they are sealed and in place.
    async fn fill(&self, directory: &str, count: usize) -> Vec<String> {
        let paths: Vec<_> = (0..count).map(|number| format!("{directory}/{number}")).collect();
        for path in &paths {
            self.write(path).await;
        }
        admin::run(admin::wait("/")).await;
        paths
    }

    /// Checks that a file holds what `write` wrote.
    async fn read(&self, path: &str) -> Result<(), Status> {
        let file = self.machine.open(path).await;
        let read = file.read(0, 2 * FILE_BYTES).await;
        file.close().await;
        read.map(|data| assert!(data == contents(path), "{path} has changed"))
    }

    async fn assert_intact(&self, paths: &[String]) {
        for path in paths {
            assert_eq!(self.read(path).await, Ok(()), "{path}");
        }
    }

    async fn until_drives_are_empty(&self) {
        until(|| Some(self.objects().len()).filter(|&left| left > 0).map_or(Ok(()), Err)).await;
    }

    fn object_count(&self, node: Host) -> usize {
        self.disks(node).iter().map(|disk| fanfs_ds::simulated::replicas(disk).len()).sum()
    }

    /// How many files' worth of bytes the data servers have sent each other.
    fn files_sent(&self) -> usize {
        network().delivered_bytes(|from, to| is_node(from) && is_node(to)) as usize / FILE_BYTES
    }

    /// Loses a node, and returns once its lease has run out.
    async fn lose(&self, node: Host) {
        self.cut_power(node);
        sleep(LEASE + SECOND).await;
    }

    async fn until_short_of_copies(&self, is_wanted: impl Fn(u64) -> bool) {
        until(|| {
            Some(self.status().segments.short_of_copies).filter(|&it| !is_wanted(it)).map_or(Ok(()), Err)
        })
        .await;
    }
}

/// The tiers of the copies of a file with one segment, in order, with a `+` for each cached one.
async fn tiers(path: &str) -> String {
    let copies = admin::info(path).await.segments.remove(0).copies;
    let mut tiers: Vec<_> = copies.into_iter().map(|it| it.tier + if it.cached { "+" } else { "" }).collect();
    tiers.sort();
    tiers.join(" ")
}

async fn until_in(path: &str, wanted: &str) {
    let began = tokio::time::Instant::now();
    while let found = tiers(path).await
        && found != wanted
    {
        assert!(began.elapsed() < 60 * SECOND, "{path} is in {found:?}, not in {wanted:?}");
        sleep(SECOND / 4).await;
    }
}

/// The nodes that hold a file with one segment.
async fn holders(path: &str) -> Vec<Host> {
    placement(path).await.remove(0)
}
