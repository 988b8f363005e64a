//! The metadata server on a store in memory and on the caller's runtime, for tests and simulations.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use fanfs_config::MdsConfig;
use fanfs_control::reports::StatusReport;
use fanfs_control::{Link, Meter, Query};
use fanfs_layout::{ObjectId, Secret, SegmentIndex};
use fanfs_rpc::net::Listener;
use fanfs_rt::{clock, rng, task};
use fanfs_store::Store;
use futures_util::FutureExt;
use prometheus::Registry;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::MetadataServer;
use crate::control::ControlServer;
use crate::error::FsError;
use crate::fs::{RestoreTime, Tx};
use crate::limits::ServerLimits;
use crate::objects::objects_after;
use crate::schema::{
    ACCOUNTS, BUCKET_USAGE, CACHED, DRIVE_USAGE, DUE, ERASURES, EXPIRIES, INODES, INTENTS, LINKS, LISTINGS,
    NAMES, OBJECTS, ORPHANS, PINS, QUOTAS, REPLICAS_BY_DRIVE, ROOT, Rows, SEGMENTS, SNAPSHOTS, TRASH,
    UNSEALED, WORK_ITEMS, XATTR_VALUES,
};

/// Gives the outcome of work that waits for nothing but a store whose reads take no time.
pub fn at_once<T>(work: impl Future<Output = T>) -> T {
    tokio::task::unconstrained(work).now_or_never().expect("the work has had to wait")
}

impl MetadataServer {
    /// Does what `open` does, for a store that has no thread to commit for it.
    pub async fn in_memory(
        store: Store,
        config: &MdsConfig,
        limits: ServerLimits,
        secret: &Secret,
    ) -> Arc<Self> {
        let server = Self::on_store(store, config, limits, secret, &Registry::new()).await.unwrap();
        server.fs.db().store().commit_queued();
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
            let committer = self.fs.db().store().committer();
            loop {
                self.fs.db().commits().queued().await;
                self.fs.db().commits().turn().await;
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

    pub async fn backup_page(&self, request: fanfs_control::Backup) -> fanfs_control::BackupReply {
        crate::backup::backup_page(&self.fs, &self.io, request).await
    }

    #[cfg(test)]
    pub(crate) fn nfs4(&self) -> &crate::nfs4::Nfs4Server {
        &self.nfs4
    }

    pub(crate) fn control(&self) -> &ControlServer {
        &self.control
    }

    pub(crate) async fn answer(&self, query: Query, meter: &Meter) -> anyhow::Result<Bytes> {
        self.control.jobs().answer(query, meter).await
    }

    /// Runs a transaction that must succeed.
    pub(crate) async fn transact<'a, T>(
        &'a self,
        body: impl FnMut(&mut Tx<'_, 'a>) -> Result<T, FsError>,
    ) -> T {
        self.fs.attempt(body).await.unwrap()
    }

    /// Gives the status at this very moment, which is true after a crash too.
    pub async fn durable_status(&self) -> StatusReport {
        let status = self.control.jobs().reports.summary().await.provisional().unwrap();
        self.fs.db().store().commit_queued();
        status
    }

    pub async fn reload_policies(&self, rules: &[fanfs_layout::Rule]) {
        self.transact(|tx| self.fs.policies().set_rules(tx, rules)).await;
    }

    pub fn reload_buckets(&self, config: &MdsConfig) {
        self.control.jobs().mover.set_buckets(config.buckets.clone());
    }

    #[cfg(test)]
    pub(crate) fn jobs(&self) -> &crate::control::Jobs {
        self.control.jobs()
    }

    pub fn is_in_grace(&self) -> bool {
        self.fs.state().grace().lasts()
    }

    pub(crate) async fn row_count<V>(&self, rows: Rows<V>) -> usize {
        self.fs.db().store().scan(rows.prefix(), rows.prefix(), usize::MAX).await.unwrap().len()
    }

    /// Gives what the store holds beyond an empty volume.
    pub async fn leftovers(&self) -> Vec<(&'static str, usize)> {
        let totals = self.transact(|tx| self.fs.quotas().unsettled().totals(tx, ROOT)).await;
        let mut left = vec![
            ("stored inodes", self.row_count(INODES.all()).await - 1),
            ("stored names", self.row_count(NAMES.all()).await),
            ("stored listings", self.row_count(LISTINGS.all()).await),
            ("stored links", self.row_count(LINKS.all()).await),
            ("stored due times", self.row_count(DUE.all()).await),
            ("stored attributes", self.row_count(XATTR_VALUES.all()).await),
            ("stored segments", self.row_count(SEGMENTS.all()).await),
            ("stored objects", self.row_count(OBJECTS.all()).await),
            ("stored replicas", self.row_count(REPLICAS_BY_DRIVE.all()).await),
            ("stored work items", self.row_count(WORK_ITEMS.all()).await),
            ("stored unsealed files", self.row_count(UNSEALED.all()).await),
            ("stored orphans", self.row_count(ORPHANS.all()).await),
            ("stored cached copies", self.row_count(CACHED.all()).await),
            ("stored expiries", self.row_count(EXPIRIES.all()).await),
            ("stored erasures", self.row_count(ERASURES.all()).await),
            ("stored bucket totals", self.row_count(BUCKET_USAGE.all()).await),
            ("stored intents", self.row_count(INTENTS.all()).await),
            ("stored snapshots", self.row_count(SNAPSHOTS.all()).await),
            ("stored trash", self.row_count(TRASH.all()).await),
            ("stored pins", self.row_count(PINS.all()).await),
            ("stored quotas", self.row_count(QUOTAS.all()).await),
            ("stored accounts", self.row_count(ACCOUNTS.all()).await.saturating_sub(1)),
            ("total bytes", totals.bytes as usize),
            ("total files", totals.files as usize),
            ("counted files", self.fs.db().ids().counters().files as usize - 1),
        ];
        let usages = self.transact(|tx| tx.scan_all(&DRIVE_USAGE.all())).await;
        left.extend(usages.iter().map(|usage| ("counted bytes", usage.bytes as usize)));
        left.retain(|&(_, count)| count > 0);
        left
    }

    /// Damages the store: the file loses its first segment.
    pub async fn lose_a_segment_row(&self, name: &str) {
        self.transact(|tx| {
            let file = tx.entry(ROOT, name.as_bytes())?.unwrap().file;
            tx.delete(&SEGMENTS.at((file, SegmentIndex::FIRST)));
            Ok(())
        })
        .await;
    }

    /// Makes the store look, from the next start on, as if it had been restored from a backup of this moment.
    pub async fn pretend_restored(&self) {
        let time = RestoreTime::new(self.fs.db(), SystemTime::now()).unwrap();
        self.transact(|tx| time.advance_after_restore(tx, clock::now())).await;
        self.fs.db().store().commit_queued();
    }

    /// Damages the store: every object claims `references`.
    pub async fn miscount_references(&self, references: u64) {
        for object in self.transact(|tx| objects_after(tx, ObjectId::default(), usize::MAX)).await {
            self.transact(|tx| tx.objects().update(object.id, |it| it.object.references = references)).await;
        }
    }
}
