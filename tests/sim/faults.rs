//! What goes wrong, in episodes. A storm overlaps faults that destroy nothing that was synced. The other episodes
//! leave one good copy of everything. None excuses an error, unless it fills every drive.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use fanfs_control::{StageTarget, Task};
use fanfs_ds::simulated::{Condition, Replica, Stall, replicas};
use fanfs_mds::harness::SECOND;
use fanfs_rt::rng::{one_in, pick, within};
use futures_util::future::join_all;
use tokio::sync::RwLock;
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use super::admin::{self, FSCK, drives_of};
use super::client::Machine;
use super::cluster::{Cluster, GPU, Host, tier};
use super::tiering::Tiering;
use super::{network, sleep_up_to};

/// The longest that a job may pause for the loss of one node or drive.
pub const PAUSE_MAX: Duration = Duration::from_secs(15);
const RESTLESS_TIME_MAX: Duration = Duration::from_secs(170);
/// The length of a long outage. Linux gives up a call to a data server after 60 s.
const LONG_OUTAGE_SECONDS: std::ops::Range<u32> = 61..130;
const STORM_FAULTS_MAX: usize = 6;
const NODES_MAX: usize = 6;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Crash(Host),
    PowerCut(Host),
    Hang(Host),
    Unplugged(Host),
    Cut(Host, Host),
    Reset(Host),
    Blackout,
    SlowNetwork,
    /// A disk stalls, too briefly for the drive to be given up.
    SlowDisk(Host),
    HungDisk(Host),
    FailedSync(Host),
    Drain(Host),
    Join,
    Audit,
    Bucket(Condition),
    /// Another program fills the GPU node's disk almost to its reserve.
    Crowd,
    Stage,
    NewRules,
}

pub struct Faults<'a> {
    pub cluster: &'a Cluster,
    pub machines: &'a [Arc<Machine>],
    pub copies: usize,
    pub delay_ms_max: u64,
    pub tiering: Tiering,
    /// Since when nothing is wrong but the loss of one node or drive.
    pub one_loss_since: Cell<Option<Instant>>,
    /// A lock that is read for each step of the jobs that cannot bear an error, and of the one that can.
    pub strict_jobs: RwLock<()>,
    pub closing_job: RwLock<()>,
    /// How often the drives have all been filled or freed. It is odd while they are full.
    pub fillings: Cell<u32>,
    /// Whether the jobs are to close their files and wait.
    pub is_resting: Cell<bool>,
}

/// Damages one copy of an object behind its drive's back.
pub fn damage(Replica { disk, file: name, range }: &Replica) {
    if range.is_empty() || disk.contents(name).is_none() {
        return;
    }
    let (kind, at) = (within(0..4), within(range.clone()));
    info!("{name} is damaged in way {kind} at {at:#x}");
    match kind {
        0 => disk.rot(name, at),
        1 => disk.tamper(name, |bytes| bytes[at] ^= 1),
        2 => disk.make_unreadable(name, at),
        _ => disk.unlink(name),
    }
}

impl Faults<'_> {
    pub async fn episode(&self) {
        match within(0..14) {
            0 | 1 => return self.long_outage().await,
            2 => return self.fill_one_node().await,
            3 => return self.fill_every_drive().await,
            4 | 5 => return self.destroy_the_metadata_disk().await,
            _ => {}
        }
        match if self.copies > 1 && self.tiering != Tiering::Local { within(0..10) } else { 0 } {
            0..5 => self.storm().await,
            5..8 => self.lose_one().await,
            8 => self.rot().await,
            _ => self.lose_all_but_one_copy().await,
        }
    }

    async fn suffer(&self, fault: Fault, time: Duration) {
        info!("FAULT {fault:?} for {time:?}");
        let (cluster, network) = (self.cluster, network());
        let set = async |change: &dyn Fn(bool)| {
            change(true);
            sleep(time).await;
            change(false);
        };
        let outage = async |hosts: &[Host], stop: fn(&Cluster, Host)| {
            for &host in hosts.iter() {
                stop(cluster, host);
            }
            sleep(time).await;
            for &host in hosts {
                cluster.start(host);
                sleep_up_to(time / 4).await;
            }
        };
        match fault {
            Fault::Crash(host) => outage(&[host], Cluster::crash).await,
            Fault::PowerCut(host) => outage(&[host], Cluster::cut_power).await,
            Fault::Blackout => {
                let mut hosts = cluster.nodes();
                hosts.insert(within(0..=hosts.len()), Host::METADATA);
                outage(&hosts, Cluster::cut_power).await;
            }
            Fault::Hang(host) => set(&|is_on| cluster.set_frozen(host, is_on)).await,
            Fault::Unplugged(host) => set(&|is_on| network.set_unplugged(host.ip(), is_on)).await,
            Fault::Cut(one, other) => set(&|is_on| network.set_cut(one.ip(), other.ip(), is_on)).await,
            Fault::Reset(host) => network.reset(host.ip()),
            Fault::SlowNetwork => {
                set(&|is_on| network.set_delay_ms_max(if is_on { 400 } else { self.delay_ms_max })).await;
            }
            Fault::SlowDisk(node) | Fault::HungDisk(node) => {
                let disk = pick(&cluster.disks(node));
                let stall = match fault {
                    Fault::SlowDisk(_) => pick(&[Stall::Syncs, Stall::SyncedWrites, Stall::Everything]),
                    _ => pick(&[Stall::SyncedWrites, Stall::Everything]),
                };
                set(&|is_on| disk.state().stall = if is_on { stall } else { Stall::Nothing }).await;
            }
            Fault::FailedSync(node) => {
                let disk = pick(&cluster.disks(node));
                set(&|is_on| disk.state().fails_a_sync = is_on).await;
                cluster.cut_power(node);
                cluster.start(node);
            }
            // Other faults may interrupt these, so their outcome says nothing.
            Fault::Drain(node) => _ = timeout(time, admin::attempt(Task::Drain(drives_of(node)))).await,
            Fault::Audit => {
                _ = timeout(time, admin::attempt(pick(&[FSCK, Task::Scrub, admin::wait("/")]))).await
            }
            Fault::Join if cluster.nodes().len() < NODES_MAX => _ = cluster.add_node(1, |_| {}),
            Fault::Join => {}
            Fault::Bucket(condition) => {
                set(&|is_on| cluster.bucket.set(if is_on { condition } else { Condition::Healthy })).await
            }
            Fault::Crowd => {
                let disks = cluster
                    .nodes()
                    .into_iter()
                    .filter(|&it| cluster.is_gpu_node(it))
                    .flat_map(|it| cluster.disks(it));
                let disks: Vec<_> = disks.collect();
                set(&|is_on| {
                    disks.iter().for_each(|disk| {
                        disk.state().available_bytes = if is_on { 60 << 20 } else { 1 << 30 }
                    })
                })
                .await;
            }
            Fault::Stage => {
                _ = timeout(
                    time,
                    admin::attempt(admin::stage("/", StageTarget::Tier(tier(GPU)), within(1..20))),
                )
                .await;
            }
            Fault::NewRules => {
                let rules = self.tiering.any_rules(&cluster.config.borrow().policies[0]);
                cluster.set_policies(rules);
            }
        }
    }

    async fn storm(&self) {
        let nodes = self.cluster.nodes();
        let any_fault = || {
            let (node, client) = (pick(&nodes), pick(self.machines).host);
            let server = if one_in(4) { Host::METADATA } else { node };
            let conditions = [
                Condition::Hung,
                Condition::Slow(SECOND),
                Condition::Throttling,
                Condition::Absent,
                Condition::LosingReplies,
                Condition::Corrupting,
            ];
            match within(0..if self.tiering == Tiering::None { 20 } else { 32 }) {
                0..3 => Fault::Crash(server),
                3..7 => Fault::PowerCut(server),
                7 => Fault::Hang(server),
                8 => Fault::Unplugged(server),
                9..11 => Fault::Cut(node, pick(&nodes)),
                11 => Fault::Cut(node, Host::METADATA),
                12 => Fault::Cut(server, client),
                13 => Fault::Reset(pick(&[server, client])),
                14 => Fault::Blackout,
                15 => Fault::SlowNetwork,
                16 => Fault::SlowDisk(node),
                17 => Fault::Drain(node),
                18 => Fault::Join,
                19 => Fault::Audit,
                20..25 => Fault::Bucket(pick(&conditions)),
                25..27 => Fault::Crowd,
                27..29 => Fault::Stage,
                _ => Fault::NewRules,
            }
        };
        let faults: Vec<_> = (0..within(1..=STORM_FAULTS_MAX)).map(|_| any_fault()).collect();
        join_all(faults.iter().map(|&fault| async move {
            sleep_up_to(5 * SECOND).await;
            let longest_ms = if let Fault::SlowDisk(_) = fault { 2000 } else { pick(&[100, 3000, 9000]) };
            self.suffer(fault, Duration::from_millis(within(0..longest_ms))).await;
        }))
        .await;
        for fault in faults {
            // It may not have joined yet, and then nothing was drained.
            while let Fault::Drain(node) = fault
                && admin::attempt(Task::Undrain(drives_of(node)))
                    .await
                    .is_err_and(|it| !it.contains("no node"))
            {
                sleep(SECOND).await;
            }
        }
    }

    /// Waits for the cluster to heal. Files that are written again and again may never all be in their tier at once, so
    /// in the end the jobs rest.
    async fn until_healthy(&self) {
        if timeout(RESTLESS_TIME_MAX, self.cluster.until_healthy()).await.is_err() {
            self.is_resting.set(true);
            self.cluster.until_healthy().await;
            self.is_resting.set(false);
        }
    }

    pub async fn let_rest(&self) {
        while self.is_resting.get() {
            sleep(SECOND).await;
        }
    }

    async fn long_outage(&self) {
        let node = pick(&self.cluster.nodes());
        let fault = pick(&[
            Fault::Crash(Host::METADATA),
            Fault::PowerCut(Host::METADATA),
            Fault::Hang(node),
            Fault::Cut(node, Host::METADATA),
            Fault::Cut(node, pick(self.machines).host),
        ]);
        self.suffer(fault, within(LONG_OUTAGE_SECONDS) * SECOND).await;
    }

    /// Destroys the store at any moment of the jobs' work, and sometimes just after a crash or with a power cut of
    /// every server.
    async fn destroy_the_metadata_disk(&self) {
        self.cluster.until_serving().await;
        sleep_up_to(2 * SECOND).await;
        if one_in(3) {
            self.suffer(pick(&[Fault::Crash, Fault::PowerCut])(Host::METADATA), SECOND / 10).await;
            sleep_up_to(SECOND).await;
        }
        self.cluster.destroy_store();
        if one_in(3) {
            for node in self.cluster.nodes() {
                self.cluster.cut_power(node);
            }
            sleep_up_to(2 * SECOND).await;
            for node in self.cluster.nodes() {
                self.cluster.start(node);
            }
        }
        sleep_up_to(pick(&[1, 10, 100]) * SECOND).await;
        assert_eq!(self.cluster.recover(false).await.unwrap().shortfall, None);
        self.cluster.start(Host::METADATA);
    }

    /// Another program takes all the space of these nodes' disks.
    async fn fill(&self, nodes: &[Host]) {
        info!("FAULT {nodes:?} are full");
        let disks: Vec<_> = nodes.iter().flat_map(|&node| self.cluster.disks(node)).collect();
        for disk in disks.iter() {
            disk.state().available_bytes = 0;
        }
        sleep(within(1..15) * SECOND).await;
        for disk in disks.iter() {
            disk.state().available_bytes = 1 << 30;
        }
        sleep(2 * SECOND).await;
        info!("{nodes:?} have room again");
    }

    async fn fill_one_node(&self) {
        self.until_healthy().await;
        let mut nodes = self.cluster.nodes();
        nodes.retain(|&node| !self.cluster.is_gpu_node(node));
        let min_copies = self.cluster.config.borrow().policies[0].min_copies.unwrap() as usize;
        if nodes.len() > min_copies {
            self.fill(&[pick(&self.cluster.nodes())]).await;
        }
    }

    /// Fills every drive. Pages that an earlier fault has left dirty are written first: nobody would hear that they
    /// find no room.
    async fn fill_every_drive(&self) {
        let (_strict, closing) = (self.strict_jobs.write().await, self.closing_job.write().await);
        join_all(self.machines.iter().map(|machine| machine.sync_all())).await;
        self.cluster.until_serving().await;
        drop(closing);
        sleep_up_to(2 * SECOND).await;
        self.fillings.set(self.fillings.get() + 1);
        self.fill(&self.cluster.nodes()).await;
        self.fillings.set(self.fillings.get() + 1);
    }

    /// Loses one node or drive for longer than a job may pause.
    async fn lose_one(&self) {
        self.until_healthy().await;
        let node = pick(&self.cluster.nodes());
        let kinds = [
            Fault::Crash,
            Fault::PowerCut,
            Fault::Hang,
            Fault::Unplugged,
            Fault::HungDisk,
            Fault::FailedSync,
        ];
        self.one_loss_since.set(Some(Instant::now()));
        self.suffer(pick(&kinds)(node), PAUSE_MAX + 2 * SECOND).await;
        self.until_healthy().await;
        sleep(SECOND).await;
        self.one_loss_since.set(None);
        self.until_healthy().await;
    }

    async fn rot(&self) {
        self.until_healthy().await;
        let victim = pick(&self.cluster.nodes());
        for disk in self.cluster.disks(victim) {
            replicas(&disk).values().filter(|_| one_in(2)).for_each(damage);
        }
        sleep_up_to(3 * SECOND).await;
        admin::attempt(Task::Scrub).await.unwrap();
    }

    async fn lose_all_but_one_copy(&self) {
        self.until_healthy().await;
        let (mut lost, mut has_lost_gpus) = (Vec::new(), false);
        for _ in 1..self.copies {
            let node = pick(&self.cluster.nodes());
            has_lost_gpus |= self.cluster.is_gpu_node(node);
            lost.push(node);
            self.cluster.destroy(node);
        }
        if one_in(3) {
            sleep_up_to(5 * SECOND).await;
            self.suffer(Fault::Blackout, SECOND).await;
        }
        sleep(4 * SECOND).await;
        for _ in lost.iter() {
            self.cluster.add_node(1, |_| {});
        }
        if has_lost_gpus {
            self.cluster.add_gpu_node(self.machines[0].host);
        }
        for node in lost {
            admin::attempt(Task::Remove { drives: drives_of(node), lose_data: false }).await.unwrap();
        }
    }
}
