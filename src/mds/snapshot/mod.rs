//! Snapshots: read-only copies of a tree's metadata, which share its objects.
//!
//! [`pause`] finds a moment at which all the tree's data is sealed. [`past`] keeps the tree as it was then, while
//! clients go on and a [`job`] drives the [`copier`]. One last commit takes the copy out of the [`trash`] and puts it
//! in the [`catalog`], so a crash leaves all of a snapshot or nothing. A clone is such a copy of a snapshot.

mod catalog;
mod copier;
mod job;
mod past;
mod pause;
#[cfg(test)]
mod tests;
mod trash;

use anyhow::{Context, ensure};
use bytes::Bytes;
use fanfs_control::snapshot::{SnapshotList, SnapshotQuery, SnapshotReport};
use fanfs_layout::{FileId, NamespacePath};
use fanfs_rt::clock;

use self::catalog::Snapshot;
use self::job::Job;
pub use self::job::SnapshotState;
pub use self::past::Past;
use super::MetadataServer;
use super::core::Core;
use super::error::{FsError, quoted};
use super::namespace::Name;
use super::queries::json;
use super::tasks::Meter;

/// What one reply holds.
const LISTED_MAX: usize = 40_000;

impl MetadataServer {
    async fn report_on(&self, top: FileId) -> anyhow::Result<SnapshotReport> {
        self.durably(|core| core.tables.snapshot_report(top)).await?.context("it has just been deleted")
    }

    async fn create_snapshot(
        &self,
        folder: FileId,
        name: &Name,
        meter: &Meter,
    ) -> anyhow::Result<SnapshotReport> {
        let workshop = self.lock().snapshot.workshop.clone();
        let job = Job::begin(self, &workshop, meter).await;
        let rehearse = |core: &mut Core| core.tables.shelf_for(folder, name).inspect(|_| core.tables.undo());
        self.durably(rehearse).await??;
        self.pause(folder, meter).await?;
        let taken_at = clock::now();
        let (top, sources) = job.copy(folder, true, meter).await?;
        let publish = |core: &mut Core| {
            let added = core.tables.add_snapshot(folder, name, Snapshot { top, taken_at })?;
            Ok(added.map(|()| core.queue_review(top)))
        };
        self.durably(publish).await??;
        Ok(SnapshotReport { sources, ..self.report_on(top).await? })
    }

    async fn find_snapshot(&self, folder: FileId, name: &Name) -> anyhow::Result<FileId> {
        let found = self.durably(|core| core.tables.snapshot_entry(folder, name)).await?;
        Ok(found.with_context(|| format!("it has no snapshot named {}", quoted(name.bytes())))?.1.file)
    }

    async fn delete_snapshot(&self, folder: FileId, name: &Name) -> anyhow::Result<SnapshotReport> {
        let report = self.report_on(self.find_snapshot(folder, name).await?).await?;
        let delete = |core: &mut Core| {
            core.snapshot.workshop.has_trash.notify_one();
            core.tables.remove_snapshot(folder, name)
        };
        Ok(self.durably(delete).await.map(|()| report)?)
    }

    async fn clone_snapshot(
        &self,
        top: FileId,
        target: &[u8],
        meter: &Meter,
    ) -> anyhow::Result<SnapshotReport> {
        let path = NamespacePath::parse(target).ok_or(FsError::BadName).with_context(|| quoted(target))?;
        let (name, parents) =
            path.names().split_last().ok_or(FsError::Exists).with_context(|| quoted(target))?;
        let name = Name::new(name.clone()).with_context(|| quoted(target))?;
        let folder = self.folder_at(&[b"/", &parents.join(&b'/')[..]].concat()).await?;
        let workshop = self.lock().snapshot.workshop.clone();
        let job = Job::begin(self, &workshop, meter).await;
        let report = self.report_on(top).await?;
        let checked = self.durably(|core| core.tables.folder_for_clone(folder, &name, top)).await;
        checked.with_context(|| quoted(target))?;
        let (copy, sources) = job.copy(top, false, meter).await?;
        let publish =
            |core: &mut Core| core.tables.add_clone(folder, &name, copy).map(|()| core.queue_review(copy));
        self.durably(publish)
            .await
            .with_context(|| quoted(target))
            .map(|()| SnapshotReport { sources, ..report })
    }

    async fn list_snapshots(&self, folder: Option<FileId>) -> anyhow::Result<SnapshotList> {
        let (mut snapshots, mut after) = (Vec::new(), Some(0));
        while let Some(last) = after {
            let page = |core: &mut Core| {
                let tops = core.tables.snapshots_after(folder, last)?;
                for &(_, top) in &tops {
                    snapshots.extend(core.tables.snapshot_report(top)?);
                }
                Ok(tops.last().map(|&(position, _)| position))
            };
            after = self.in_turn(page).await?;
            ensure!(
                snapshots.len() <= LISTED_MAX,
                "there are more than {LISTED_MAX} snapshots; name a folder"
            );
        }
        snapshots.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(SnapshotList { snapshots })
    }

    pub(super) async fn answer_snapshot(&self, query: SnapshotQuery, meter: &Meter) -> anyhow::Result<Bytes> {
        let (path, name) = match &query {
            SnapshotQuery::List(None) => return json(&self.list_snapshots(None).await?),
            SnapshotQuery::List(Some(path)) => {
                return json(&self.list_snapshots(Some(self.folder_at(path).await?)).await?);
            }
            SnapshotQuery::Create { path, name }
            | SnapshotQuery::Delete { path, name }
            | SnapshotQuery::Clone { path, name, .. } => (path, name),
        };
        let folder = self.folder_at(path).await?;
        let name =
            Name::new(name.clone()).with_context(|| format!("{} cannot name a snapshot", quoted(name)))?;
        let report = match &query {
            SnapshotQuery::Clone { target, .. } => {
                let top = self.find_snapshot(folder, &name).await.with_context(|| quoted(path))?;
                return json(&self.clone_snapshot(top, target, meter).await?);
            }
            SnapshotQuery::Delete { .. } => self.delete_snapshot(folder, &name).await,
            _ => self.create_snapshot(folder, &name, meter).await,
        };
        json(&report.with_context(|| quoted(path))?)
    }
}
