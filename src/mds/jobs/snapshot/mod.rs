//! Snapshots: read-only copies of a tree's metadata, which share its objects.
//!
//! [`pause`] finds a moment at which all the tree's data is sealed. Pre-images keep the tree as it was then, while
//! clients go on and the [`copying`] drives the [`copier`]. One last commit takes the copy out of the [`trash`] and
//! puts it in the [`catalog`], so a crash leaves all of a snapshot or nothing. A clone is such a copy of a snapshot.

mod catalog;
mod copier;
mod copying;
mod pause;
#[cfg(test)]
mod tests;
mod trash;

use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::Bytes;
use fanfs_control::Meter;
use fanfs_control::snapshot::{SnapshotList, SnapshotQuery, SnapshotReport};
use fanfs_layout::{FileId, NamespacePath};
use fanfs_rt::clock;

use self::catalog::{
    add_clone, add_snapshot, check_clone, find_snapshot, prepare_snapshot, remove_snapshot, snapshot_report,
    snapshots_after,
};
use self::copying::Copying;
use self::pause::pause;
use self::trash::Trash;
use crate::error::{FsError, quoted};
use crate::fs::FileSystem;
use crate::metrics::Metrics;
use crate::namespace::Name;
use crate::report::json;
use crate::schema::Snapshot;

/// The most snapshots that one reply holds.
const LISTED_MAX: usize = 40_000;

pub struct SnapshotJob {
    fs: Arc<FileSystem>,
    /// A copy rests by how many calls these have counted.
    metrics: Arc<Metrics>,
    trash: Trash,
}

impl SnapshotJob {
    pub fn new(fs: Arc<FileSystem>, metrics: Arc<Metrics>) -> Self {
        Self { trash: Trash::new(fs.clone()), fs, metrics }
    }

    /// Empties the trash for as long as the server runs.
    pub async fn run(self: Arc<Self>) {
        self.trash.keep_empty().await;
    }

    pub async fn answer(&self, query: SnapshotQuery, meter: &Meter) -> anyhow::Result<Bytes> {
        let (path, name) = match &query {
            SnapshotQuery::List(None) => return json(&self.list(None).await?),
            SnapshotQuery::List(Some(path)) => {
                return json(&self.list(Some(self.fs.directory_at(path).await?)).await?);
            }
            SnapshotQuery::Create { path, name }
            | SnapshotQuery::Delete { path, name }
            | SnapshotQuery::Clone { path, name, .. } => (path, name),
        };
        let directory = self.fs.directory_at(path).await?;
        let name =
            Name::new(name.clone()).with_context(|| format!("{} cannot name a snapshot", quoted(name)))?;
        let report = match &query {
            SnapshotQuery::Clone { target, .. } => {
                let top = self.find(directory, &name).await.with_context(|| quoted(path))?;
                return json(&self.make_clone(top, target, meter).await?);
            }
            SnapshotQuery::Delete { .. } => self.delete(directory, &name).await,
            _ => self.create(directory, &name, meter).await,
        };
        json(&report.with_context(|| quoted(path))?)
    }

    async fn report_on(&self, top: FileId) -> anyhow::Result<SnapshotReport> {
        self.fs.commit(|tx| snapshot_report(tx, top)).await?.context("it has just been deleted")
    }

    async fn create(&self, directory: FileId, name: &Name, meter: &Meter) -> anyhow::Result<SnapshotReport> {
        let copying = Copying::begin(self, meter).await;
        let rehearse = self.fs.commit(|tx| {
            let prepared = prepare_snapshot(tx, directory, name);
            tx.discard_changes();
            prepared
        });
        rehearse.await??;
        pause(&self.fs, directory, meter).await?;
        let taken_at = clock::now();
        let (top, sources) = copying.copy(directory, true, meter).await?;
        self.fs.commit(|tx| add_snapshot(tx, directory, name, Snapshot { top, taken_at })).await??;
        Ok(SnapshotReport { sources, ..self.report_on(top).await? })
    }

    /// Gives the top of a snapshot.
    async fn find(&self, directory: FileId, name: &Name) -> anyhow::Result<FileId> {
        let found = self.fs.commit(|tx| find_snapshot(tx, directory, name)).await?;
        Ok(found.with_context(|| format!("it has no snapshot named {}", quoted(name.bytes())))?.1.file)
    }

    async fn delete(&self, directory: FileId, name: &Name) -> anyhow::Result<SnapshotReport> {
        let report = self.report_on(self.find(directory, name).await?).await?;
        let delete = self.fs.commit(|tx| {
            tx.on_commit(|| self.trash.wake());
            remove_snapshot(tx, directory, name)
        });
        delete.await?;
        Ok(report)
    }

    async fn make_clone(&self, top: FileId, target: &[u8], meter: &Meter) -> anyhow::Result<SnapshotReport> {
        let named = || quoted(target);
        let path = NamespacePath::parse(target).ok_or(FsError::BadName).with_context(named)?;
        let (name, parents) = path.names().split_last().ok_or(FsError::Exists).with_context(named)?;
        let name = Name::new(name.clone()).with_context(named)?;
        let directory = self.fs.directory_at(&[b"/", &parents.join(&b'/')[..]].concat()).await?;

        let copying = Copying::begin(self, meter).await;
        let report = self.report_on(top).await?;
        let rehearse = self.fs.commit(|tx| {
            let checked = check_clone(tx, directory, &name, top);
            tx.discard_changes();
            checked
        });
        rehearse.await.with_context(named)?;
        let (copy, sources) = copying.copy(top, false, meter).await?;
        self.fs.commit(|tx| add_clone(tx, directory, &name, copy)).await.with_context(named)?;
        Ok(SnapshotReport { sources, ..report })
    }

    async fn list(&self, directory: Option<FileId>) -> anyhow::Result<SnapshotList> {
        let (mut snapshots, mut after) = (Vec::new(), Some(0));
        while let Some(last) = after {
            let page = self.fs.commit(|tx| {
                let tops = snapshots_after(tx, directory, last)?;
                // All are tried before any error counts, so that the rows which they miss are fetched together.
                let reports: Vec<_> = tops.iter().map(|&(_, top)| snapshot_report(tx, top)).collect();
                let reports: Vec<_> =
                    reports.into_iter().filter_map(Result::transpose).collect::<Result<_, _>>()?;
                Ok((reports, tops.last().map(|&(position, _)| position)))
            });
            let (reports, next) = page.await?;
            snapshots.extend(reports);
            ensure!(
                snapshots.len() <= LISTED_MAX,
                "there are more than {LISTED_MAX} snapshots; name a directory"
            );
            after = next;
        }
        snapshots.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(SnapshotList { snapshots })
    }
}
