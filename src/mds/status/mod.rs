//! The reports for `status` and `info`, which are made from what the other parts know.

mod info;
mod warnings;

use std::collections::BTreeSet;
use std::sync::Arc;

use fanfs_control::reports::{BucketReport, Health, StatusReport};
use fanfs_layout::FileId;

use self::warnings::{Warnings, damage_warning};
use crate::backup::replaces_a_lost_store;
use crate::error::FsError;
use crate::fs::{FileSystem, Tx};
use crate::io::DataPath;
use crate::jobs::import::source_statuses;
use crate::jobs::mover::Mover;
use crate::jobs::tasks::Tasks;
use crate::limits::PAGE_ROWS;
use crate::namespace::path_of;
use crate::objects::{backlog, work_totals};
use crate::schema::{BUCKET_USAGE, OBJECTS, Priority, RESTORED, WORK_ITEMS};
use crate::shipping::Shipping;
use crate::txn::{Pending, Retry, Txn};

const UNDRAINED_FILES_MAX: usize = 100;
/// How many work items are searched for those files.
const UNDRAINED_ITEMS_MAX: usize = 4 * PAGE_ROWS;

pub struct Reports {
    fs: Arc<FileSystem>,
    io: Arc<DataPath>,
    mover: Arc<Mover>,

    shipping: Option<Arc<Shipping>>,
    tasks: Arc<Tasks>,
}

fn bucket_reports(tx: &mut Tx) -> Result<Vec<BucketReport>, FsError> {
    let used = tx.scan_all(&BUCKET_USAGE.all())?;
    let remotes = tx.fs().objects().remotes();
    let empty = remotes.buckets().keys().filter(|&name| used.iter().all(|it| it.name != *name));
    let empty = empty.map(|name| BucketReport { name: name.0.clone(), ..BucketReport::default() });
    let used = used.iter().map(|it| BucketReport {
        name: it.name.0.clone(),
        used_bytes: it.bytes,
        segments: it.objects,
    });
    Ok(used.chain(empty).collect())
}

/// Gives the first files whose objects have yet to leave their writers' nodes.
fn undrained_files(txn: &mut Txn) -> Result<BTreeSet<FileId>, FsError> {
    let items = txn.scan(&WORK_ITEMS.under(Priority::Undrained), UNDRAINED_ITEMS_MAX)?;
    txn.preload(items.iter().map(|item| OBJECTS.at(item.object)))?;
    let mut files = BTreeSet::new();
    for item in items {
        files.extend(txn.peek(&OBJECTS.at(item.object))?.map(|object| object.owner.file));
    }
    Ok(files)
}

impl Reports {
    pub fn new(
        fs: Arc<FileSystem>,
        io: Arc<DataPath>,
        mover: Arc<Mover>,
        shipping: Option<Arc<Shipping>>,
        tasks: Arc<Tasks>,
    ) -> Self {
        Self { fs, io, mover, shipping, tasks }
    }

    /// Gives the whole report, for `fanfs status`.
    pub async fn status(&self) -> Result<StatusReport, FsError> {
        self.tasks.await_lost_files().await;
        let undrained_files = self.undrained_paths().await?;
        let mut report = StatusReport { undrained_files, ..self.summary().await.provisional()? };
        if let Some(warning) = damage_warning(&self.fs.db().damage().keys()) {
            report.warnings.push(warning);
            if report.health == Health::Ok {
                report.health = Health::Degraded;
            }
        }
        Ok(report)
    }

    /// Gives the report without undrained files and damaged records. It is one transaction that waits for nothing, and
    /// is cheap enough to be made every second.
    pub async fn summary(&self) -> Pending<'_, Result<StatusReport, FsError>> {
        self.fs.run(Retry::Never, |tx| self.summarize(tx)).await
    }

    fn summarize(&self, tx: &mut Tx) -> Result<StatusReport, FsError> {
        let cluster = tx.cluster();
        // This comes before the backlog, which a rescan that ends in between would have raised.
        let is_rescanning = self.mover.is_rescanning();
        let (nodes, segments, buckets) = (cluster.node_reports(tx)?, backlog(tx)?, bucket_reports(tx)?);
        let metadata_copy = self.shipping.as_ref().map(|shipping| shipping.report());

        let mut warnings = Warnings::default();
        warnings.about_nodes(&nodes);
        warnings.about_segments(&segments);
        warnings.about_broken_pairs(&cluster);
        warnings.extend(self.fs.policies().in_force().missing_tiers(&cluster));
        warnings.about_remotes(&self.fs.objects().remotes(), &buckets, &cluster, tx.now());
        warnings.about_obstacles(self.mover.obstacles());
        warnings.extend(self.fs.policies().in_force().missing_paths(tx));
        warnings.about_restore(tx.get(&RESTORED.at(()))?);
        warnings.about_doubts(self.fs.state().doubt_count());
        warnings.about_metadata(metadata_copy.as_ref(), tx.check_room().is_ok());
        warnings.about_joining(replaces_a_lost_store(&self.fs), &nodes);

        let health = if !cluster.has_serving_drive() {
            Health::Down
        } else if warnings.is_degraded() || is_rescanning {
            Health::Degraded
        } else {
            Health::Ok
        };
        let capacity = cluster.space().capacity();
        Ok(StatusReport {
            health,
            warnings: warnings.into_lines(),
            clients: self.fs.state().clients().confirmed().len() as u64,
            files: tx.db().ids().counters().files,
            total_bytes: capacity.total_bytes,
            free_bytes: capacity.free_bytes,
            nodes,
            metadata_servers: Vec::new(),
            metadata_copy,
            lost_files: if segments.lost > 0 { self.tasks.lost_files() } else { Vec::new() },
            segments,
            undrained_bytes: work_totals(tx, Priority::Undrained)?.bytes,
            undrained_files: Vec::new(),
            buckets,
            sources: source_statuses(tx)?,
        })
    }

    async fn undrained_paths(&self) -> Result<Vec<String>, FsError> {
        let mut paths = Vec::new();
        for file in self.fs.attempt(|tx| undrained_files(tx)).await?.into_iter().take(UNDRAINED_FILES_MAX) {
            // A damaged directory above it has a warning of its own.
            if let Ok(Some(path)) = self.fs.attempt(|tx| path_of(tx, file)).await {
                paths.push(String::from_utf8_lossy(&path).into_owned());
            }
        }
        Ok(paths)
    }
}
