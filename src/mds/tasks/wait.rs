//! `wait`: until the files below a path are sealed and placed as policy asks.

use anyhow::Context;

use super::Meter;
use crate::control::reports::TaskReport;
use crate::layout::{FileId, NamespacePath, ObjectId};
use crate::mds::MetadataServer;
use crate::mds::core::Core;
use crate::mds::data::Segment;
use crate::mds::error::FsError;
use crate::mds::mover::{Chore, OBJECTS_PER_TURN, Rank};
use crate::mds::namespace::Walk;
use crate::mds::state::Use;
use crate::mds::tables::Table;
use crate::mds::volume::ROOT;

impl Core {
    /// Whether there is nothing more to wait for. If there is, it has been set going.
    fn settle_file(&mut self, file: FileId, lost: &mut bool) -> Result<bool, FsError> {
        if let Err(error) = self.clear_delegations(None, file, Use::Read) {
            return error.unless_wait().map(|()| false);
        }
        if self.state.in_grace() || self.state.may_be_written(file) {
            return Ok(!self.state.in_grace());
        }
        self.seal(file)?;
        self.tables.keep();
        let Some(inode) = self.surviving(file)? else { return Ok(true) };
        let is_lost = |segment: &Segment| segment.object.rank == Some(Rank::Lost);
        let is_settled = |Segment { object, .. }: &Segment| object.is_sealed() && object.rank.is_none();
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

    /// For objects that count as lost, whose drives may just have come back. Gives the last of one page.
    fn rank_afresh(&mut self, after: Option<Chore>) -> Result<Option<Chore>, FsError> {
        let chores = self.tables.chores(after, OBJECTS_PER_TURN)?;
        for chore in &chores {
            self.tables.object(chore.object)?.map(|mut object| self.put_object(&mut object)).transpose()?;
        }
        Ok(chores.last().copied())
    }

    /// Waits for the chores of one page, but for those of files that are being written. Gives the last.
    fn await_chores(&mut self, after: Option<Chore>) -> Result<Option<Chore>, FsError> {
        let chores = self.tables.chores(after, OBJECTS_PER_TURN)?;
        for chore in chores.iter().filter(|chore| chore.rank != Rank::Lost) {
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
        let named = || format!("{:?}", String::from_utf8_lossy(path));
        let parsed = NamespacePath::parse(path).ok_or(FsError::BadName).with_context(named)?;
        let top = self.durably(|core| {
            core.mover.wake();
            let file = core.tables.resolve(parsed.names())?.ok_or(FsError::NotFound)?;
            core.tables.inode(file)
        });
        let top = top.await.with_context(named)?;
        meter.set("applying policies", 0, 0);
        self.eventually(Core::await_index).await?;
        let mut after = Some(Chore { rank: Rank::Lost, object: ObjectId::default() });
        while after.is_some() {
            after = self.in_turn(|core| core.rank_afresh(after)).await?;
        }
        let mut lost = false;
        if top.id == ROOT {
            self.wait_for_all(meter).await?;
            lost = self.durably(|core| core.tables.backlog()).await?.lost > 0;
        } else if top.is_folder() {
            let (mut walk, mut done) = (Walk::below(top.id), 0);
            while let Some(page) = self.in_turn(|core| walk.next_page(&mut core.tables)).await? {
                let mut files: Vec<_> = page.iter().map(|(_, inode)| inode.id).collect();
                meter.set("sealing and placing files", done, 0);
                self.eventually(|core| core.settle_files(&mut files, &mut lost)).await?;
                done += page.len() as u64;
            }
        } else if top.file().is_ok() {
            meter.set("sealing and placing the file", 0, 1);
            self.eventually(|core| core.settle_files(&mut vec![top.id], &mut lost)).await?;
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
            let left = backlog.lost + backlog.short_of_copies + backlog.misplaced;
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
