//! `wait`: until the files below a path are sealed and placed as policy asks.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;

use super::Meter;
use crate::control::reports::TaskReport;
use crate::layout::{FileId, NamespacePath};
use crate::mds::MetadataServer;
use crate::mds::core::Core;
use crate::mds::data::Segment;
use crate::mds::error::FsError;
use crate::mds::mover::{Chore, OBJECTS_PER_TURN, Rank};
use crate::mds::namespace::{Inode, Walk};
use crate::mds::state::Use;
use crate::mds::tables::Table;
use crate::mds::volume::ROOT;

impl Core {
    /// Begins to seal the file unless it is open for writing, and says which. `None` while that cannot be told.
    pub(super) fn seal_unless_written(&mut self, file: FileId) -> Result<Option<bool>, FsError> {
        if let Err(error) = self.clear_delegations(None, file, Use::Read) {
            return error.unless_wait().map(|()| None);
        }
        if self.state.in_grace() || self.state.may_be_written(file) {
            return Ok((!self.state.in_grace()).then_some(false));
        }
        self.seal(file)?;
        self.tables.keep();
        Ok(Some(true))
    }

    /// Whether there is nothing more to wait for. If there is, it has been set going.
    fn settle_file(&mut self, file: FileId, lost: &mut bool) -> Result<bool, FsError> {
        match self.seal_unless_written(file)? {
            Some(true) => {}
            other => return Ok(other.is_some()),
        }
        let Some(inode) = self.surviving(file)? else { return Ok(true) };
        let is_lost = |segment: &Segment| segment.object.rank == Some(Rank::Lost);
        let is_settled = |Segment { object, .. }: &Segment| {
            object.is_sealed() && !object.rank.is_some_and(Rank::is_awaited)
        };
        let segments = self.tables.segments(&inode)?;
        *lost |= segments.iter().any(is_lost);
        Ok(segments.iter().all(|segment| is_settled(segment) || is_lost(segment)))
    }

    /// Keeps those that are still to be waited for.
    fn settle_files(&mut self, files: &mut Vec<FileId>, lost: &mut bool) -> Result<(), FsError> {
        for file in std::mem::take(files) {
            files.extend((!self.settle_file(file, lost)?).then_some(file));
        }
        if files.is_empty() { Ok(()) } else { Err(FsError::Wait) }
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
    /// What an admin's path names.
    pub async fn named(&self, path: &[u8]) -> anyhow::Result<Inode> {
        let find = |core: &mut Core| {
            let path = NamespacePath::parse(path).ok_or(FsError::BadName)?;
            let file = core.tables.resolve(path.names())?.ok_or(FsError::NotFound)?;
            core.tables.inode(file)
        };
        self.durably(find).await.with_context(|| format!("{:?}", String::from_utf8_lossy(path)))
    }

    /// Has `visit` see the regular files at or below `top`, a page at a time.
    pub(super) async fn for_each_page<F: Future<Output = anyhow::Result<()>>>(
        &self,
        top: &Inode,
        mut visit: impl FnMut(Vec<FileId>) -> F,
    ) -> anyhow::Result<()> {
        if top.file().is_ok() {
            return visit(vec![top.id]).await;
        }
        let mut walk = Walk::below(top.id);
        while let Some(page) = self.in_turn(|core| walk.next_page(&mut core.tables)).await? {
            visit(page.iter().map(|(_, inode)| inode.id).collect()).await?;
        }
        Ok(())
    }

    pub(super) async fn wait(&self, path: &[u8], meter: &Meter) -> anyhow::Result<TaskReport> {
        let top = self.named(path).await?;
        self.lock().mover.wake();
        meter.set("applying policies", 0, 0);
        self.eventually(Core::await_index).await?;
        let lost;
        if top.id == ROOT {
            self.wait_for_all(meter).await?;
            lost = self.durably(|core| core.tables.backlog()).await?.lost > 0;
        } else {
            let any_lost = &AtomicBool::new(false);
            meter.set("sealing and placing files", 0, 0);
            let settle = |mut files: Vec<FileId>| async move {
                let mut lost = false;
                self.eventually(|core| core.settle_files(&mut files, &mut lost)).await?;
                any_lost.fetch_or(lost, Ordering::Relaxed);
                Ok(())
            };
            self.for_each_page(&top, settle).await?;
            lost = any_lost.load(Ordering::Relaxed);
        }
        let finding = "Some segments have no good copy within reach. `fanfs status` names their files.";
        Ok(TaskReport { succeeded: !lost, findings: Vec::from_iter(lost.then(|| finding.to_owned())) })
    }

    /// By the indexes, so that it costs nothing for the files that are settled.
    async fn wait_for_all(&self, meter: &Meter) -> Result<(), FsError> {
        let files: Vec<FileId> = self.durably(|core| core.tables.all(&Table::Unsealed.key())).await?;
        for (page, index) in files.chunks(OBJECTS_PER_TURN).zip(0..) {
            meter.set("sealing and placing files", index * OBJECTS_PER_TURN as u64, files.len() as u64);
            let mut left = page.to_vec();
            self.eventually(|core| core.settle_files(&mut left, &mut false)).await?;
        }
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
