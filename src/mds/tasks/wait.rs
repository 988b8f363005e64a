//! `wait`: until the files below a path are sealed and placed as policy asks.

use super::Meter;
use crate::control::reports::TaskReport;
use crate::layout::FileId;
use crate::mds::MetadataServer;
use crate::mds::core::Core;
use crate::mds::data::Segment;
use crate::mds::error::FsError;
use crate::mds::mover::{Chore, OBJECTS_PER_TURN, Rank};
use crate::mds::namespace::Inode;
use crate::mds::state::Use;
use crate::mds::tables::Table;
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

    /// Waits until nothing more is to be done, and says whether a segment is lost.
    fn settle_file(&mut self, inode: &Inode) -> Result<bool, FsError> {
        if !self.seal_unless_written(inode.id)? {
            return Ok(false);
        }
        let is_lost = |segment: &Segment| segment.object.rank == Some(Rank::Lost);
        let is_settled = |Segment { object, .. }: &Segment| {
            object.is_sealed() && !object.rank.is_some_and(Rank::is_awaited)
        };
        let segments = self.tables.segments(inode)?;
        match segments.iter().all(|segment| is_settled(segment) || is_lost(segment)) {
            true => Ok(segments.iter().any(is_lost)),
            false => Err(FsError::Wait),
        }
    }

    fn await_index(&mut self) -> Result<(), FsError> {
        if self.is_surveying() || self.tables.is_reviewing()? { Err(FsError::Wait) } else { Ok(()) }
    }

    /// Waits for the chores of one page, but for those of files that are being written. Gives the last.
    fn await_chores(&mut self, after: Option<Chore>) -> Result<Option<Chore>, FsError> {
        let chores = self.tables.chores(after, OBJECTS_PER_TURN)?;
        for chore in chores.iter().filter(|chore| chore.rank.is_awaited()) {
            let Some(object) = self.tables.object(chore.object)? else { continue };
            self.clear_delegations(None, object.home.file, Use::Read)?;
            if object.was_shared || self.state.in_grace() || !self.state.may_be_written(object.home.file) {
                return Err(FsError::Wait);
            }
        }
        Ok(chores.last().copied())
    }
}

impl MetadataServer {
    pub(super) async fn wait(&self, path: &[u8], meter: &Meter) -> anyhow::Result<TaskReport> {
        let top = self.named(path).await?;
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
        let files: Vec<FileId> = self.durably(|core| core.tables.all(&Table::Unsealed.key())).await?;
        self.visit_files(&files, &mut Core::begin_settling).await?;
        let mut done = 0;
        let mut settle = |core: &mut Core, inode: &Inode| {
            meter.set("sealing and placing files", done, files.len() as u64);
            core.settle_file(inode).map(|_| done += 1)
        };
        self.visit_files(&files, &mut settle).await?;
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
