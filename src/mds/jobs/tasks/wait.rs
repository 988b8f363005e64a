//! `wait`: until all that was written below a path has the copies that policy asks for, on nodes that are alive.
//!
//! Files that nobody writes are sealed and placed. A file that is being written cannot be expected to come to rest, so
//! only the objects that it has when its turn comes are waited for, and each only until it has its durable copies.
//!
//! The mover goes on counting a copy for `rebuild_after` once its node is away. This does not, since the node may
//! never come back.

use std::sync::Arc;
use std::time::Duration;

use fanfs_control::Meter;
use fanfs_control::reports::TaskReport;
use fanfs_layout::{DriveId, FileId, ObjectId};
use indicatif::HumanBytes;
use tokio::time::{Instant, sleep};

use super::settle::{Settled, Standing, begin_settling, is_placed, seal_unless_written, standing_of};
use super::visit::{Visit, find_objects, tree_named, unsealed_files};
use super::{POLL_INTERVAL, Tasks};
use crate::error::{FsError, quoted};
use crate::fs::Tx;
use crate::limits::PAGE_ROWS;
use crate::objects::{backlog, work_items};
use crate::schema::{Inode, Object, Phase, Priority, ROOT, SOURCE_USAGE, SourceUsage, WorkItem};
use crate::txn::Pager;

/// A writer is left alone for this long between two moves that hold it up.
const WRITERS_TURN: Duration = Duration::from_millis(500);

/// What one pass over the files has found.
#[derive(Default)]
struct Pass {
    settled: Settled,
    /// When an object that it waits for was last seen being moved.
    moved_at: Option<Instant>,
}

/// Gives the objects of one page of work items that are waited for, and its last item if more may follow.
fn awaited_work(
    tx: &mut Tx,
    after: Option<WorkItem>,
    newest: ObjectId,
) -> Result<(Vec<Arc<Object>>, Option<WorkItem>), FsError> {
    // The backlog's locks keep an item from changing its priority during the scan, which could then see neither row.
    backlog(tx)?;
    let items = work_items(tx, after, PAGE_ROWS)?;
    let ids = Vec::from_iter(items.iter().filter(|item| item.priority.is_awaited()).map(|item| item.object));
    let mut awaited = Vec::new();
    for object in find_objects(tx, &ids)? {
        if !is_placed(tx, &object, newest)? {
            awaited.push(object);
        }
    }
    Ok((awaited, items.last().copied().filter(|last| last.priority.is_awaited())))
}

/// Says whether the drive is away with a durable copy of one of the objects, which is neither replaced nor lost.
fn misses_copies_on(tx: &mut Tx, drive: DriveId, ids: &[ObjectId]) -> Result<bool, FsError> {
    let is_missed =
        |it: &Arc<Object>| it.priority != Some(Priority::Lost) && it.durable_drives().contains(&drive);
    Ok(!tx.cluster().serves(drive) && find_objects(tx, ids)?.iter().any(is_missed))
}

/// Says that files rely on a source, which no rule has them leave.
fn source_finding(usage: &SourceUsage) -> String {
    format!(
        "The source {} still holds {} of imported data. It can go only after `fanfs source retire`.",
        quoted(usage.source.address()),
        HumanBytes(usage.bytes)
    )
}

impl Tasks {
    pub(super) async fn wait(&self, path: &[u8], meter: &Meter) -> anyhow::Result<TaskReport> {
        let top = tree_named(&self.fs, path).await?;
        meter.set("waiting for clients to write again after a fault", 0, 0);
        self.fs.await_certainty(top.id, Duration::MAX).await?;
        self.wake_mover();
        let (has_lost, used_sources) = if top.id == ROOT {
            self.wait_for_all(meter).await?;
            (self.fs.commit(|tx| backlog(tx)).await?.lost > 0, None)
        } else {
            let settled = self.wait_for_tree(&top, meter).await?;
            (settled.has_lost, Some(settled.sources))
        };
        let mut usages = self.fs.commit(|tx| tx.scan_all(&SOURCE_USAGE.all())).await?;
        usages.retain(|usage| used_sources.as_ref().is_none_or(|used| used.contains(usage.source.address())));
        let mut findings = Vec::from_iter(usages.iter().map(source_finding));
        if has_lost {
            findings.push(
                "Some segments have no good copy within reach. `fanfs status` names their files.".into(),
            );
        }
        Ok(TaskReport { succeeded: !has_lost, findings })
    }

    async fn await_policies(&self, meter: &Meter) {
        meter.set("applying policies", 0, 0);
        let mut budget = self.fs.db().retry_budget();
        while self.is_index_behind() {
            budget.wait().await;
        }
    }

    /// Has the open ones among the awaited objects moved ahead of their writers. A writer that has opened one again
    /// would keep it from the mover for ever.
    async fn overtake_writers(&self, awaited: &[Arc<Object>], pass: &mut Pass) -> Result<(), FsError> {
        let now = self.fs.db().now();
        if awaited.iter().any(|object| self.fs.objects().claims().is_busy(object.id)) {
            pass.moved_at = Some(now);
        } else if pass.moved_at.is_none_or(|at| now >= at + WRITERS_TURN) {
            for object in awaited {
                if object.phase == Phase::Open {
                    let place = self.fs.attempt(|tx| match tx.find_object(object.id)? {
                        Some(object) if object.phase == Phase::Open => {
                            self.mover.place_before_writing(tx, &object)
                        }
                        _ => Ok(()),
                    });
                    place.await.or_else(FsError::unless_wait)?;
                    pass.moved_at = Some(now);
                }
            }
        }
        Ok(())
    }

    /// Waits until nothing more is to be done for the objects that the file has now.
    async fn settle_file(&self, visit: &mut Visit<'_>, file: FileId, pass: &mut Pass) -> Result<(), FsError> {
        let begun =
            visit.run(file, |tx, _| seal_unless_written(tx, file).map(|_| tx.db().ids().last_object()));
        let Some(newest) = begun.await? else { return Ok(()) };
        let mut budget = self.fs.db().retry_budget();
        loop {
            let look = visit.run(file, |tx, _| {
                let standing = standing_of(tx, file, newest)?;
                // A seal that has lost one of its nodes ends only when it is looked at again.
                for object in standing.awaited.iter().filter(|object| object.phase == Phase::Sealing) {
                    tx.objects().finish_seal(object.id)?;
                }
                Ok(standing)
            });
            let Some(Standing { settled, awaited }) = look.await? else { return Ok(()) };
            pass.settled.add(settled);
            if awaited.is_empty() {
                return Ok(());
            }
            self.overtake_writers(&awaited, pass).await?;
            budget.wait().await;
        }
    }

    async fn settle_files(&self, files: Vec<FileId>, pass: &mut Pass, meter: &Meter) -> Result<(), FsError> {
        let (total, mut done, mut visit) = (files.len() as u64, 0, Visit::of_files(&self.fs, files));
        while let Some(file) = visit.next().await? {
            meter.set("sealing and placing files", done, total);
            self.settle_file(&mut visit, file, pass).await?;
            done += 1;
        }
        Ok(())
    }

    /// Sets going what the files at or below `top` need, and gives those that need more than this first look. It
    /// waits for none of them, so that files which are renamed later are not missed.
    async fn glance_at_tree(&self, top: &Inode, pass: &mut Pass) -> Result<Vec<FileId>, FsError> {
        let (mut visit, mut unsettled) = (Visit::of_tree(&self.fs, top).with_snapshots(), Vec::new());
        while let Some(file) = visit.next().await? {
            let glance = visit.run(file, |tx, inode| {
                if !begin_settling(tx, inode)? {
                    return Ok(None);
                }
                let newest = tx.db().ids().last_object();
                standing_of(tx, file, newest).map(Some)
            });
            match glance.await? {
                Some(Some(Standing { settled, awaited })) if awaited.is_empty() => pass.settled.add(settled),
                Some(_) => unsettled.push(file),
                None => {}
            }
        }
        Ok(unsettled)
    }

    async fn wait_for_tree(&self, top: &Inode, meter: &Meter) -> Result<Settled, FsError> {
        loop {
            self.await_policies(meter).await;
            meter.set("sealing files", 0, 0);
            let mut pass = Pass::default();
            let files = self.glance_at_tree(top, &mut pass).await?;
            self.settle_files(files, &mut pass, meter).await?;
            meter.set("checking that the nodes are alive", 0, 0);
            if self.living_among(&pass.settled.drives).await == pass.settled.drives {
                return Ok(pass.settled);
            }
        }
    }

    /// Waits for the whole volume by the indexes, so that it costs nothing for the files that are settled.
    async fn wait_for_all(&self, meter: &Meter) -> Result<(), FsError> {
        self.await_policies(meter).await;
        let (mut pass, mut files) = (Pass::default(), unsealed_files(&self.fs).await?);
        files.extend(self.fs.state().files().select(|state| state.is_write_delegated()));
        let mut visit = Visit::of_files(&self.fs, files.clone());
        while let Some(file) = visit.next().await? {
            visit.run(file, begin_settling).await?;
        }
        self.settle_files(files, &mut pass, meter).await?;
        let newest = self.fs.db().ids().last_object();
        // A node that returns with other bytes, or is removed, leaves new work items.
        loop {
            self.wait_for_work_items(newest, &mut pass, meter).await?;
            meter.set("checking that the nodes are alive", 0, 0);
            self.living_drives().await;
            let has_waited = self.wait_for_absent_copies(meter).await?;
            if !has_waited && !self.mover.is_rescanning() {
                return Ok(());
            }
            self.await_policies(meter).await;
        }
    }

    /// Waits for the durable copies on drives that do not serve, and says whether there were any.
    async fn wait_for_absent_copies(&self, meter: &Meter) -> Result<bool, FsError> {
        let mut has_waited = false;
        meter.set("waiting for nodes that are away", 0, 0);
        for drive in self.drives_in_use() {
            let mut pager = Pager::on_drive(self.fs.db(), drive);
            while !self.fs.cluster().view().serves(drive)
                && let Some(ids) = self.fs.next_records(&mut pager).await?
            {
                // This can take minutes, so it is not tried again at every sign of progress.
                while self.fs.attempt(|tx| misses_copies_on(tx, drive, &ids)).await? {
                    has_waited = true;
                    sleep(POLL_INTERVAL).await;
                }
            }
        }
        Ok(has_waited)
    }

    async fn wait_for_work_items(
        &self,
        newest: ObjectId,
        pass: &mut Pass,
        meter: &Meter,
    ) -> Result<(), FsError> {
        let (mut after, mut most) = (None, 0);
        loop {
            let work = self.fs.commit(|tx| backlog(tx)).await?;
            let left = work.lost + work.short_of_copies + work.undrained + work.misplaced + work.uncached;
            most = most.max(left);
            meter.set("placing segments", most - left, most);
            let mut budget = self.fs.db().retry_budget();
            after = loop {
                match self.fs.commit(|tx| awaited_work(tx, after, newest)).await? {
                    (awaited, _) if !awaited.is_empty() => self.overtake_writers(&awaited, pass).await?,
                    (_, None) => return Ok(()),
                    (_, next) => break next,
                }
                if !budget.wait().await {
                    // A work item can move to an earlier priority meanwhile.
                    break None;
                }
            };
        }
    }
}
