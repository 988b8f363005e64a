//! `wait`: until the files below a path are sealed and placed as policy asks.
//!
//! The mover goes on counting a copy for `rebuild_after` once its node is away. This does not, since the node may
//! never come back.

use std::time::Duration;

use tokio::time::sleep;

use super::{Meter, POLL_INTERVAL};
use crate::control::reports::TaskReport;
use crate::layout::{DriveId, FileId, ObjectId};
use crate::mds::MetadataServer;
use crate::mds::cluster::{Duty, Reach};
use crate::mds::core::Core;
use crate::mds::data::{Object, Segment};
use crate::mds::error::FsError;
use crate::mds::mover::{Chore, OBJECTS_PER_TURN, Rank};
use crate::mds::namespace::Inode;
use crate::mds::state::Use;
use crate::mds::volume::ROOT;

impl Core {
    /// Begins to seal the file unless it is open for writing, and says which. Waits while that cannot be told.
    pub(super) fn seal_unless_written(&mut self, file: FileId) -> Result<bool, FsError> {
        self.clear_delegations(None, file, Use::Read)?;
        if self.state.in_grace() {
            return Err(FsError::Wait);
        } else if self.state.may_be_written(file) {
            return Ok(false);
        }
        self.seal(file).map(|_| true)
    }

    /// So that the round trips of many files overlap.
    pub(super) fn begin_settling(&mut self, inode: &Inode) -> Result<(), FsError> {
        self.seal_unless_written(inode.id).map(drop).or_else(FsError::unless_wait)
    }

    /// Whether one of its durable copies cannot be read now.
    fn lacks_a_copy(&self, object: &Object) -> bool {
        let serving = self.serving_copies(object);
        object.durable_drives().iter().any(|drive| !serving.contains(drive))
    }

    /// Waits until nothing more is to be done, and says whether a segment is lost.
    fn settle_file(&mut self, inode: &Inode) -> Result<bool, FsError> {
        if !self.seal_unless_written(inode.id)? {
            return Ok(false);
        }
        let segments = self.tables.segments(inode)?;
        let is_lost = |segment: &Segment| segment.object.rank == Some(Rank::Lost);
        let is_settled = |Segment { object, .. }: &Segment| {
            object.is_sealed() && !object.rank.is_some_and(Rank::is_awaited) && !self.lacks_a_copy(object)
        };
        match segments.iter().all(|segment| is_settled(segment) || is_lost(segment)) {
            true => Ok(segments.iter().any(is_lost)),
            false => Err(FsError::Wait),
        }
    }

    fn await_index(&mut self) -> Result<(), FsError> {
        if self.is_surveying() || self.tables.is_reviewing()? { Err(FsError::Wait) } else { Ok(()) }
    }

    /// For an object that is not settled: waits, unless its file is being written.
    fn await_object(&mut self, object: &Object) -> Result<(), FsError> {
        self.clear_delegations(None, object.home.file, Use::Read)?;
        let is_written =
            !object.was_shared && !self.state.in_grace() && self.state.may_be_written(object.home.file);
        if is_written { Ok(()) } else { Err(FsError::Wait) }
    }

    /// Waits for the chores of one page. Gives the last, if there may be more to wait for.
    fn await_chores(&mut self, after: Option<Chore>) -> Result<Option<Chore>, FsError> {
        let chores = self.tables.chores(after, OBJECTS_PER_TURN)?;
        for chore in chores.iter().filter(|chore| chore.rank.is_awaited()) {
            if let Some(object) = self.tables.object(chore.object)? {
                self.await_object(&object)?;
            }
        }
        Ok(chores.last().copied().filter(|last| last.rank.is_awaited()))
    }

    /// Waits until the drive serves, or the durable copies of one page are replaced or lost. Gives the last.
    fn await_copies_on(&mut self, drive: DriveId, after: ObjectId) -> Result<Option<ObjectId>, FsError> {
        if self.cluster.reach(drive, self.now) == Reach::Serving {
            return Ok(None);
        }
        let (held, last) = self.tables.holdings(drive, after, OBJECTS_PER_TURN)?;
        let is_missed = |it: &&Object| it.rank != Some(Rank::Lost) && it.durable_drives().contains(&drive);
        held.iter().filter(is_missed).try_for_each(|object| self.await_object(object)).map(|()| last)
    }
}

impl MetadataServer {
    pub(super) async fn wait(&self, path: &[u8], meter: &Meter) -> anyhow::Result<TaskReport> {
        let top = self.tree_named(path).await?;
        meter.set("waiting for clients to write again after a fault", 0, 0);
        self.await_certainty(top.id, Duration::MAX).await?;
        self.lock().mover.wake();
        meter.set("applying policies", 0, 0);
        self.eventually(Core::await_index).await?;
        let mut lost = false;
        if top.id == ROOT {
            self.wait_for_all(meter).await?;
            lost = self.durably(|core| core.tables.backlog()).await?.lost > 0;
        } else {
            let (mut total, mut done) = (0, 0);
            meter.set("sealing files", 0, 0);
            let begin = |core: &mut Core, inode: &Inode| core.begin_settling(inode).map(|()| total += 1);
            self.visit_tree(&top, begin).await?;
            let settle = |core: &mut Core, inode: &Inode| {
                meter.set("sealing and placing files", total.min(done), total);
                (lost, done) = (core.settle_file(inode)? || lost, done + 1);
                Ok(())
            };
            self.visit_tree(&top, settle).await?;
        }
        let finding = "Some segments have no good copy within reach. `fanfs status` names their files.";
        Ok(TaskReport { succeeded: !lost, findings: Vec::from_iter(lost.then(|| finding.to_owned())) })
    }

    /// By the indexes, so that it costs nothing for the files that are settled.
    async fn wait_for_all(&self, meter: &Meter) -> Result<(), FsError> {
        let files = self.unsealed_files().await?;
        self.visit_files(&files, &mut Core::begin_settling).await?;
        let mut done = 0;
        let mut settle = |core: &mut Core, inode: &Inode| {
            meter.set("sealing and placing files", done, files.len() as u64);
            core.settle_file(inode).map(|_| done += 1)
        };
        self.visit_files(&files, &mut settle).await?;
        // A node that returns with other bytes, or is removed, leaves new chores.
        loop {
            self.wait_for_chores(meter).await?;
            if !self.wait_for_absent_copies(meter).await? {
                return Ok(());
            }
            self.eventually(Core::await_index).await?;
        }
    }

    /// Says whether there were any.
    async fn wait_for_absent_copies(&self, meter: &Meter) -> Result<bool, FsError> {
        let mut has_waited = false;
        meter.set("waiting for nodes that are away", 0, 0);
        let drives = self.lock().cluster.drives_with(|duty| duty != Duty::Removed);
        for drive in drives {
            let mut after = Some(ObjectId::default());
            while let Some(last) = after {
                // This can take minutes, so it is not tried again at every sign of progress.
                match self.transact(|core| core.await_copies_on(drive, last)).0 {
                    Err(FsError::Wait) => {
                        has_waited = true;
                        sleep(POLL_INTERVAL).await;
                    }
                    page => after = page?,
                }
                tokio::task::yield_now().await;
            }
        }
        Ok(has_waited)
    }

    async fn wait_for_chores(&self, meter: &Meter) -> Result<(), FsError> {
        let (mut after, mut most) = (None, 0);
        loop {
            let backlog = self.durably(|core| core.tables.backlog()).await?;
            let left = backlog.lost
                + backlog.short_of_copies
                + backlog.undrained
                + backlog.misplaced
                + backlog.uncached;
            most = most.max(left);
            meter.set("placing segments", most - left, most);
            after = match self.in_turn(|core| core.await_chores(after)).await {
                Ok(None) => return Ok(()),
                Ok(next) => next,
                // A chore can move to an earlier rank meanwhile.
                Err(FsError::Wait) => None,
                Err(error) => return Err(error),
            };
        }
    }
}
