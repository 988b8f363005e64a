//! Snapshots: read-only copies of a tree's metadata, which share its objects.
//!
//! [`pause`] finds a moment at which all the tree's data is sealed. [`past`] keeps the tree as it was then, while
//! clients go on and the [`copier`] works. One last commit takes the copy out of the [`trash`] and puts it on its
//! folder's shelf, so a crash leaves all of a snapshot or nothing. A clone is such a copy of a snapshot.

mod copier;
mod past;
mod pause;
#[cfg(test)]
mod tests;
mod trash;

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, anyhow, ensure};
use bytes::Bytes;
use tokio::sync::{Mutex, MutexGuard, Notify};
use tokio::time::{Instant, sleep};

use self::copier::Copier;
pub use self::past::Past;
use self::trash::trash_key;
use super::MetadataServer;
use super::core::Core;
use super::error::FsError;
use super::mover::OBJECTS_PER_TURN;
use super::namespace::{Cookie, Entry, Inode, NOWHERE, Name};
use super::queries::json;
use super::tables::{Key, Table, Tables};
use super::tasks::Meter;
use crate::clock;
use crate::control::snapshot::{SnapshotList, SnapshotQuery, SnapshotReport};
use crate::layout::{FileId, NamespacePath, Timestamp};
use crate::store::Sequence;
use crate::xdr::xdr_struct;

const SNAPSHOTS_PER_FOLDER_MAX: u64 = 10_000;
/// The copy rests for the calls that clients have made during a turn, and so leaves them up to two thirds of the time.
const REST_PER_CALL: Duration = Duration::from_micros(100);
const REST_PER_WORK: u32 = 2;
/// What one reply holds.
const LISTED_MAX: usize = 40_000;

xdr_struct! {
    #[derive(Copy)]
    struct Snapshot {
        top: FileId,
        taken_at: Timestamp,
    }
}

fn snapshot_key(top: FileId) -> Key {
    Table::Snapshot.key().number(top.0)
}

#[derive(Default)]
struct Workshop {
    /// Held while a tree is copied, and for each step of emptying the trash.
    bench: Mutex<()>,
    has_trash: Notify,
}

/// Its state in memory, as a part of the core.
#[derive(Default)]
pub struct SnapshotState {
    workshop: Arc<Workshop>,
}

/// The one copy that is being made. It clears up, also if the command goes away.
struct Job<'a> {
    server: &'a MetadataServer,
    workshop: &'a Workshop,
    _bench: MutexGuard<'a, ()>,
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        let _freed_without_the_lock = {
            let core = &mut *self.server.lock();
            core.tables.paused = None;
            core.note_progress();
            core.tables.past.take()
        };
        self.workshop.has_trash.notify_one();
    }
}

impl<'a> Job<'a> {
    async fn begin(server: &'a MetadataServer, workshop: &'a Workshop, meter: &Meter) -> Self {
        meter.set("waiting for another snapshot or clone", 0, 0);
        Self { server, workshop, _bench: workshop.bench.lock().await }
    }

    /// Ends the pause, and gives the top of a whole copy, which is still in the trash.
    async fn copy(&self, top: FileId, is_frozen: bool, meter: &Meter) -> anyhow::Result<FileId> {
        let begin = |core: &mut Core| {
            core.tables.paused = None;
            core.note_progress();
            Ok::<_, FsError>((Copier::begin(core, top, is_frozen)?, core.tables.totals(top)?.files))
        };
        let ((mut copier, copy), total) = self.server.transact(begin).0?;
        let (mut previous, mut calls) = (Sequence::default(), self.server.metrics.compound_count());
        loop {
            let turn = |core: &mut Core| match core.tables.past.as_ref().is_none_or(|past| past.is_spoilt) {
                true => Ok(None),
                false => copier.turn(core).map(Some),
            };
            let began = Instant::now();
            let (has_more, sequence) = self.server.transact(turn);
            let rest_max = began.elapsed() * REST_PER_WORK;
            if !has_more?.context("too much in the folder has changed while it was copied; try again")? {
                return Ok(copy);
            }
            meter.set("copying metadata", copier.entries_done.min(total), total);
            // One commit overlaps the next turn. With more, other clients' commits would queue behind them.
            self.server.commits.durable(std::mem::replace(&mut previous, sequence)).await;
            tokio::task::yield_now().await;
            let earlier = std::mem::replace(&mut calls, self.server.metrics.compound_count());
            let rest = REST_PER_CALL.saturating_mul((calls - earlier) as u32).min(rest_max);
            if rest >= Duration::from_millis(1) {
                sleep(rest).await;
            }
        }
    }
}

fn quoted(text: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(text))
}

impl Tables {
    pub(super) fn shown_path(&mut self, file: FileId) -> Result<String, FsError> {
        let path = self.path_of(file)?.filter(|path| !path.is_empty());
        Ok(String::from_utf8_lossy(path.as_deref().unwrap_or(b"/")).into_owned())
    }

    fn snapshot_entry(&mut self, folder: FileId, name: &Name) -> Result<Option<(Inode, Entry)>, FsError> {
        let Some(shelf) = self.inode(folder)?.shelf() else { return Ok(None) };
        self.entry(shelf, name.bytes())?.map(|entry| Ok((self.inode(shelf)?, entry))).transpose()
    }

    /// `None` if it has been deleted.
    fn snapshot_report(&mut self, top: FileId) -> Result<Option<SnapshotReport>, FsError> {
        let Some(Snapshot { taken_at, .. }) = self.get(&snapshot_key(top))? else { return Ok(None) };
        let home = self.inode(top)?.home.ok_or(FsError::Io)?;
        let folder = self.inode(home.folder)?.folder()?.parent;
        let (path, totals) = (self.shown_path(folder)?, self.totals(top)?);
        let taken_at = UNIX_EPOCH + Duration::from_secs(taken_at.seconds.max(0) as u64);
        Ok(Some(SnapshotReport {
            path,
            name: String::from_utf8_lossy(&home.name).into_owned(),
            taken_at: humantime::format_rfc3339_seconds(taken_at).to_string(),
            bytes: totals.bytes,
            files: totals.files,
        }))
    }

    /// Takes a finished copy out of the trash and gives it a name.
    fn publish(&mut self, folder: &mut Inode, name: &Name, top: FileId) -> Result<(), FsError> {
        let mut top = self.inode(top)?;
        self.delete(&trash_key(top.id));
        top.set_parent(folder.id)?;
        self.attach(folder, name, &mut top, None)?;
        self.put_inode(&top);
        self.put_folder(folder, clock::now());
        Ok(())
    }

    /// The shelf on which a snapshot can go under `name`. The caller stores it.
    fn shelf_for(&mut self, folder: FileId, name: &Name) -> Result<anyhow::Result<Inode>, FsError> {
        let mut folder = self.inode(folder)?;
        let shelf = match folder.shelf() {
            _ if folder.is_frozen => return Ok(Err(anyhow!("it is part of a snapshot"))),
            Some(shelf) => self.inode(shelf)?,
            None => match self.add_shelf(&mut folder, clock::now()) {
                Err(FsError::Exists) => {
                    return Ok(Err(anyhow!("it has an entry named .snapshot; rename that")));
                }
                shelf => shelf?,
            },
        };
        Ok(if self.entry(shelf.id, name.bytes())?.is_some() {
            Err(anyhow!("it has a snapshot named {}", quoted(name.bytes())))
        } else if shelf.folder()?.entries >= SNAPSHOTS_PER_FOLDER_MAX {
            Err(anyhow!("it has {SNAPSHOTS_PER_FOLDER_MAX} snapshots, which is the most"))
        } else {
            Ok(shelf)
        })
    }

    /// The folder in which a clone of `top` can go under `name`.
    fn folder_for_clone(&mut self, folder: FileId, name: &Name, top: FileId) -> Result<Inode, FsError> {
        let folder = self.inode(folder)?;
        if folder.is_frozen {
            return Err(FsError::ReadOnly);
        } else if self.entry(folder.id, name.bytes())?.is_some() {
            return Err(FsError::Exists);
        }
        let top = self.inode(top)?;
        self.check_arrival(&top, None, folder.id, None).map(|()| folder)
    }
}

impl MetadataServer {
    /// The folder at an admin's `path`.
    pub(super) async fn folder_at(&self, path: &[u8]) -> anyhow::Result<FileId> {
        let inode = self.named(path).await?;
        inode.folder().map(|_| inode.id).with_context(|| quoted(path))
    }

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
        let top = job.copy(folder, true, meter).await?;
        let publish = |core: &mut Core| {
            let mut shelf = match core.tables.shelf_for(folder, name)? {
                Ok(shelf) => shelf,
                Err(refusal) => return Ok(Err(refusal)),
            };
            core.tables.put(&snapshot_key(top), &Snapshot { top, taken_at });
            core.tables.publish(&mut shelf, name, top)?;
            core.queue_review(top);
            Ok(Ok(()))
        };
        self.durably(publish).await??;
        self.report_on(top).await
    }

    async fn find_snapshot(&self, folder: FileId, name: &Name) -> anyhow::Result<FileId> {
        let found = self.durably(|core| core.tables.snapshot_entry(folder, name)).await?;
        Ok(found.with_context(|| format!("it has no snapshot named {}", quoted(name.bytes())))?.1.file)
    }

    async fn delete_snapshot(&self, folder: FileId, name: &Name) -> anyhow::Result<SnapshotReport> {
        let report = self.report_on(self.find_snapshot(folder, name).await?).await?;
        let delete = |core: &mut Core| {
            let (tables, now) = (&mut core.tables, clock::now());
            let (mut shelf, entry) = tables.snapshot_entry(folder, name)?.ok_or(FsError::NotFound)?;
            let mut top = tables.inode(entry.file)?;
            tables.detach(&mut shelf, &entry, &mut top)?;
            top.set_parent(NOWHERE)?;
            tables.put_inode(&top);
            tables.put_in_trash(top.id);
            tables.delete(&snapshot_key(top.id));
            tables.put_folder(&mut shelf, now);
            core.snapshot.workshop.has_trash.notify_one();
            if shelf.folder()?.entries == 0 { tables.remove_shelf(&shelf, now) } else { Ok(()) }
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
        let copy = job.copy(top, false, meter).await?;
        let publish = |core: &mut Core| {
            let mut folder = core.tables.folder_for_clone(folder, &name, copy)?;
            core.tables.publish(&mut folder, &name, copy)?;
            core.queue_review(copy);
            Ok(())
        };
        self.durably(publish).await.with_context(|| quoted(target)).map(|()| report)
    }

    async fn list_snapshots(&self, folder: Option<FileId>) -> anyhow::Result<SnapshotList> {
        let (mut snapshots, mut after) = (Vec::new(), Some(0));
        while let Some(last) = after {
            let page = |core: &mut Core| {
                let tables = &mut core.tables;
                let tops: Vec<(u64, FileId)> = match folder.map(|it| tables.inode(it)).transpose()? {
                    None => {
                        let from = snapshot_key(FileId(last + 1));
                        let rows: Vec<Snapshot> =
                            tables.scan(&Table::Snapshot.key(), &from, OBJECTS_PER_TURN)?;
                        rows.iter().map(|row| (row.top.0, row.top)).collect()
                    }
                    Some(folder) => {
                        let entries =
                            tables.list(folder.shelf().unwrap_or(NOWHERE), Cookie(last), OBJECTS_PER_TURN)?;
                        entries.iter().map(|entry| (entry.cookie.0, entry.file)).collect()
                    }
                };
                for &(_, top) in &tops {
                    snapshots.extend(tables.snapshot_report(top)?);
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
