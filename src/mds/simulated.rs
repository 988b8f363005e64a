//! The metadata server on a store in memory and on the caller's runtime, for simulations.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fanfs_config::MdsConfig;
use fanfs_control::Link;
use fanfs_control::reports::StatusReport;
use fanfs_layout::{ObjectId, Secret, SegmentIndex};
use fanfs_rpc::net::Listener;
use fanfs_rt::{clock, rng, task};
use fanfs_store::Store;
use prometheus::Registry;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::MetadataServer;
use super::cluster::Duty;
use super::core::Core;
use super::data::segment_key;
use super::error::FsError;
use super::tables::Table;
use super::volume::ROOT;

impl MetadataServer {
    /// What `open` does, for a store that has no thread to commit for it.
    pub fn in_memory(store: Store, config: &MdsConfig, secret: &Secret) -> Arc<Self> {
        let server = Self::on_store(store, config, secret, &Registry::new()).unwrap();
        server.lock().tables.commit_queued();
        server.begin_shipping();
        server
    }

    /// Serves both ports until its process is killed, which loses what is not yet committed.
    pub async fn simulate(
        self: Arc<Self>,
        nfs: SocketAddr,
        admin: SocketAddr,
        secret: Secret,
        commit_ms_max: u64,
    ) {
        let (nfs, admin) = (Listener::bind(nfs).await.unwrap(), Listener::bind(admin).await.unwrap());
        let admit = async {
            loop {
                let (stream, secret, server) = (admin.accept().await, secret.clone(), self.clone());
                task::spawn(async move { Link::accept(stream, &secret, server).await.is_ok() });
            }
        };
        let commit = async {
            let committer = self.lock().tables.store().committer();
            loop {
                self.commits.queued().await;
                self.commits.turn().await;
                committer.begin_group();
                sleep(Duration::from_millis(rng::within(0..=commit_ms_max))).await;
                committer.finish_group();
            }
        };
        tokio::select! {
            biased;
            ended = self.clone().run(nfs, CancellationToken::new()) => panic!("the server has stopped: {ended:?}"),
            () = admit => {}
            () = commit => {}
        }
    }

    /// At this very moment, and true after a crash too.
    pub fn durable_status(&self) -> StatusReport {
        let status = self.transact(Core::status).0.unwrap();
        self.lock().tables.commit_queued();
        status
    }

    pub fn reload_policies(&self, rules: &[fanfs_layout::Rule]) {
        self.transact(|core| core.set_policies(rules)).0.unwrap();
    }

    pub fn reload_buckets(&self, config: &MdsConfig) {
        self.lock().set_buckets(config.buckets.clone());
    }

    pub fn is_in_grace(&self) -> bool {
        self.lock().state.in_grace()
    }

    /// What the store holds beyond an empty volume.
    pub fn leftovers(&self) -> Vec<(&'static str, usize)> {
        let core = &mut *self.lock();
        let mut left = Vec::new();
        for (name, table, permanent) in [
            ("stored inodes", Table::Inode, 1),
            ("stored names", Table::Name, 0),
            ("stored listings", Table::Listing, 0),
            ("stored links", Table::Link, 0),
            ("stored due times", Table::Due, 0),
            ("stored attributes", Table::Xattr, 0),
            ("stored segments", Table::Segment, 0),
            ("stored objects", Table::Object, 0),
            ("stored copies", Table::Holding, 0),
            ("stored chores", Table::Chore, 0),
            ("stored unsealed files", Table::Unsealed, 0),
            ("stored orphans", Table::Orphan, 0),
            ("stored cached copies", Table::Cached, 0),
            ("stored expiries", Table::Expiry, 0),
            ("stored erasures", Table::Erasure, 0),
            ("stored bucket totals", Table::BucketUsage, 0),
            ("stored intents", Table::Intent, 0),
            ("stored snapshots", Table::Snapshot, 0),
            ("stored trash", Table::Trash, 0),
            ("stored pins", Table::Pin, 0),
            ("stored quotas", Table::Quota, 0),
        ] {
            left.push((name, core.tables.row_count(table) - permanent));
        }
        let totals = core.tables.totals(ROOT).unwrap();
        left.extend([("total bytes", totals.bytes as usize), ("total files", totals.files as usize)]);
        left.push(("stored accounts", core.tables.row_count(Table::Account).saturating_sub(1)));
        left.push(("counted files", core.tables.counters().unwrap().files as usize - 1));
        for drive in core.cluster.drives_with(|_: Duty| true) {
            left.push(("counted bytes", core.tables.drive_usage(drive).unwrap().bytes as usize));
        }
        left.retain(|&(_, count)| count > 0);
        left
    }

    /// Damages the store: the file loses its first segment.
    pub fn lose_a_segment_row(&self, name: &str) {
        let lose = |core: &mut Core| {
            let file = core.tables.entry(ROOT, name.as_bytes())?.unwrap().file;

            core.tables.delete(&segment_key(file, SegmentIndex::FIRST));
            Ok::<_, FsError>(())
        };
        self.transact(lose).0.unwrap();
    }

    /// From the next start on, the store looks as if it had been restored from a backup of this moment.
    pub fn pretend_restored(&self) {
        let core = &mut *self.lock();
        core.tables.leap(clock::now(), SystemTime::now()).unwrap();
        core.tables.keep();
        core.tables.commit_queued();
    }

    /// Damages the store: every object claims `references`.
    pub fn miscount_references(&self, references: u64) {
        let miscount = |core: &mut Core| {
            let objects = core.tables.objects_after(ObjectId::default(), usize::MAX)?;
            objects.into_iter().try_for_each(|mut object| {
                object.references = references;
                core.put_object(&mut object).map(drop)
            })
        };
        self.transact(miscount).0.unwrap();
    }
}
