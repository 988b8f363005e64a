//! `wait`: until all that was written below a path has the copies that policy asks for, on nodes that are alive.
//!
//! Files that nobody writes are sealed and placed. A file that is being written cannot be expected to come to rest, so
//! only the objects that it has when its turn comes are waited for, and each only until it has its durable copies.
//!
//! The mover goes on counting a copy for `rebuild_after` once its node is away. This does not, since the node may
//! never come back.

use std::collections::BTreeSet;
use std::time::Duration;

use fanfs_control::reports::TaskReport;
use fanfs_layout::{DriveId, FileId, ObjectId};
use indicatif::HumanBytes;
use tokio::time::{Instant, sleep};

use super::{Meter, POLL_INTERVAL};
use crate::MetadataServer;
use crate::cluster::{Duty, Reach};
use crate::core::Core;
use crate::data::{Object, Phase, Segment};
use crate::error::{FsError, quoted};
use crate::mover::{Chore, OBJECTS_PER_TURN, Rank};
use crate::namespace::{Inode, Walk};
use crate::state::Use;
use crate::volume::ROOT;

/// A writer is left alone for this long between two moves that hold it up.
const WRITERS_TURN: Duration = Duration::from_millis(500);

/// What one pass over the files has found.
#[derive(Default)]
struct Pass {
    /// The drives whose copies it has counted.
    drives: BTreeSet<DriveId>,
    has_lost: bool,
    /// The imported sources that hold data of the files, by their addresses.
    sources: BTreeSet<Vec<u8>>,
    /// The file whose turn it is, and the newest object of the volume when that came.
    turn: Option<(FileId, ObjectId)>,
    /// When an object that it waits for was last seen being moved.
    moved_at: Option<Instant>,
}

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

    /// Sets going what the file needs, so that the round trips and moves of many files overlap.
    fn begin_settling(&mut self, inode: &Inode) -> Result<(), FsError> {
        if self.seal_unless_written(inode.id)? {
            return Ok(());
        }
        // The mover leaves these alone while they are open. Their writers are redirected.
        for Segment { object, .. } in self.tables.segments(inode)? {
            if object.phase == Phase::Open && object.is_undrained {
                self.seal_object(object)?;
            }
        }
        Ok(())
    }

    /// Whether one of its durable copies cannot be read now.
    fn lacks_a_copy(&self, object: &Object) -> bool {
        let serving = self.serving_copies(object);
        object.durable_drives().iter().any(|drive| !serving.contains(drive))
    }

    /// Whether the mover owes the object nothing that is waited for. Those after `newest` came during the wait.
    fn is_placed(&self, object: &Object, newest: ObjectId) -> bool {
        let is_written =
            object.phase == Phase::Open || !object.was_shared && self.state.may_be_written(object.home.file);
        match object.rank {
            // It may be the private copy of an older one, and then holds older bytes.
            rank if object.id > newest => !rank.is_some_and(Rank::is_short),
            _ if is_written => Rank::has_durable_copies(object, &self.cluster),
            rank => !rank.is_some_and(Rank::is_awaited),
        }
    }

    /// For objects that are waited for. A writer that has opened one again would keep it from the mover for ever.
    fn overtake_writers(&mut self, objects: &[Object], pass: &mut Pass) -> Result<(), FsError> {
        if objects.iter().any(|object| self.mover.is_busy(object.id)) {
            pass.moved_at = Some(self.now);
        } else if pass.moved_at.is_none_or(|at| self.now >= at + WRITERS_TURN) {
            for object in objects.iter().filter(|object| object.phase == Phase::Open) {
                self.place_before_writing(object)?;
                pass.moved_at = Some(self.now);
            }
        }
        Ok(())
    }

    /// The file's objects that have yet to be waited for. The others are counted in `pass`.
    fn unsettled(
        &mut self,
        inode: &Inode,
        newest: ObjectId,
        pass: &mut Pass,
    ) -> Result<Vec<Object>, FsError> {
        let mut unsettled = Vec::new();
        for Segment { object, .. } in self.tables.segments(inode)? {
            if object.id > newest && object.is_undrained {
                continue;
            } else if object.rank == Some(Rank::Lost) {
                pass.has_lost = true;
            } else if self.is_placed(&object, newest)
                && object.phase != Phase::Sealing
                && !self.lacks_a_copy(&object)
            {
                pass.drives.extend(object.durable_drives());
                pass.sources.extend(object.original().map(|original| original.source.address().to_vec()));
            } else {
                unsettled.push(object);
            }
        }
        Ok(unsettled)
    }

    /// Says whether the file needs no more than this first look.
    fn glance(&mut self, inode: &Inode, pass: &mut Pass) -> Result<bool, FsError> {
        match self.begin_settling(inode) {
            Err(FsError::Wait) => return Ok(false),
            outcome => outcome?,
        }
        let (inode, newest) = (self.tables.inode(inode.id)?, self.tables.last_object_id()?);
        Ok(self.unsettled(&inode, newest, pass)?.is_empty())
    }

    /// Waits until nothing more is to be done for the file.
    fn settle_file(&mut self, inode: &Inode, pass: &mut Pass) -> Result<(), FsError> {
        let newest = match pass.turn {
            Some((file, newest)) if file == inode.id => newest,
            _ => {
                self.seal_unless_written(inode.id)?;
                pass.turn.insert((inode.id, self.tables.last_object_id()?)).1
            }
        };
        let unsettled = self.unsettled(inode, newest, pass)?;
        if unsettled.is_empty() {
            return Ok(());
        }
        self.overtake_writers(&unsettled, pass)?;
        // A seal that has lost one of its nodes ends only when it is looked at again.
        for object in unsettled.into_iter().filter(|object| object.phase == Phase::Sealing) {
            self.conclude(object)?;
        }
        Err(FsError::Wait)
    }

    fn await_index(&mut self) -> Result<(), FsError> {
        if self.is_surveying() || self.tables.is_reviewing()? { Err(FsError::Wait) } else { Ok(()) }
    }

    /// Waits for the chores of one page. Gives the last, if there may be more to wait for.
    fn await_chores(
        &mut self,
        after: Option<Chore>,
        newest: ObjectId,
        pass: &mut Pass,
    ) -> Result<Option<Chore>, FsError> {
        let (chores, mut unsettled) = (self.tables.chores(after, OBJECTS_PER_TURN)?, Vec::new());
        for chore in chores.iter().filter(|chore| chore.rank.is_awaited()) {
            unsettled.extend(self.tables.object(chore.object)?.filter(|it| !self.is_placed(it, newest)));
        }
        if !unsettled.is_empty() {
            return self.overtake_writers(&unsettled, pass).and(Err(FsError::Wait));
        }
        Ok(chores.last().copied().filter(|last| last.rank.is_awaited()))
    }

    /// Waits until the drive serves, or the durable copies of one page are replaced or lost. Gives the last.
    fn await_copies_on(&mut self, drive: DriveId, after: ObjectId) -> Result<Option<ObjectId>, FsError> {
        if self.cluster.reach(drive, self.now) == Reach::Serving {
            return Ok(None);
        }
        let (held, last) = self.tables.holdings(drive, after, OBJECTS_PER_TURN)?;
        let is_missed = |it: &Object| it.rank != Some(Rank::Lost) && it.durable_drives().contains(&drive);
        if held.iter().any(is_missed) { Err(FsError::Wait) } else { Ok(last) }
    }

    /// Says that the files rely on these sources, which no rule has them leave.
    fn source_findings(&mut self, is_used: impl Fn(&[u8]) -> bool) -> Result<Vec<String>, FsError> {
        let usages = self.tables.source_usages()?.into_iter().filter(|usage| is_used(usage.source.address()));
        let findings = usages.map(|usage| {
            format!(
                "The source {} still holds {} of imported data. It can go only after `fanfs source retire`.",
                quoted(usage.source.address()),
                HumanBytes(usage.bytes)
            )
        });
        Ok(findings.collect())
    }
}

impl MetadataServer {
    pub(super) async fn wait(&self, path: &[u8], meter: &Meter) -> anyhow::Result<TaskReport> {
        let top = self.tree_named(path).await?;
        meter.set("waiting for clients to write again after a fault", 0, 0);
        self.await_certainty(top.id, Duration::MAX).await?;
        self.lock().mover.wake();
        let (has_lost, mut findings) = if top.id == ROOT {
            self.wait_for_all(meter).await?;
            self.durably(|core| Ok((core.tables.backlog()?.lost > 0, core.source_findings(|_| true)?)))
                .await?
        } else {
            let Pass { has_lost, sources, .. } = self.wait_for_tree(&top, meter).await?;
            (has_lost, self.durably(|core| core.source_findings(|source| sources.contains(source))).await?)
        };
        if has_lost {
            findings.push(
                "Some segments have no good copy within reach. `fanfs status` names their files.".into(),
            );
        }
        Ok(TaskReport { succeeded: !has_lost, findings })
    }

    async fn await_policies(&self, meter: &Meter) -> Result<(), FsError> {
        meter.set("applying policies", 0, 0);
        self.eventually(Core::await_index).await
    }

    async fn settle_files(&self, files: &[FileId], pass: &mut Pass, meter: &Meter) -> Result<(), FsError> {
        let mut done = 0;
        let mut settle = |core: &mut Core, inode: &Inode| {
            meter.set("sealing and placing files", done, files.len() as u64);
            core.settle_file(inode, pass).map(|()| done += 1)
        };
        self.visit_files(files, &mut settle).await
    }

    /// The walk itself waits for nothing, so that files which are renamed later are not missed.
    async fn wait_for_tree(&self, top: &Inode, meter: &Meter) -> Result<Pass, FsError> {
        loop {
            self.await_policies(meter).await?;
            meter.set("sealing files", 0, 0);
            let (mut pass, mut files) = (Pass::default(), Vec::new());
            let glance = |core: &mut Core, inode: &Inode| {
                if !core.glance(inode, &mut pass)? {
                    files.push(inode.id);
                }
                Ok(())
            };
            self.visit_walk(top, Walk::below(top.id).with_snapshots(), glance).await?;
            self.settle_files(&files, &mut pass, meter).await?;
            meter.set("checking that the nodes are alive", 0, 0);
            if self.living_among(&pass.drives).await? == pass.drives {
                return Ok(pass);
            }
        }
    }

    /// By the indexes, so that it costs nothing for the files that are settled.
    async fn wait_for_all(&self, meter: &Meter) -> Result<(), FsError> {
        self.await_policies(meter).await?;
        let (mut pass, mut files) = (Pass::default(), self.unsealed_files().await?);
        files.extend(self.lock().state.write_delegated_files());
        let mut begin =
            |core: &mut Core, inode: &Inode| core.begin_settling(inode).or_else(FsError::unless_wait);
        self.visit_files(&files, &mut begin).await?;
        self.settle_files(&files, &mut pass, meter).await?;
        let newest = self.transact(|core| core.tables.last_object_id()).0?;
        // A node that returns with other bytes, or is removed, leaves new chores.
        loop {
            self.wait_for_chores(newest, &mut pass, meter).await?;
            meter.set("checking that the nodes are alive", 0, 0);
            self.living_drives().await?;
            let has_waited = self.wait_for_absent_copies(meter).await?;
            if !has_waited && !self.lock().is_surveying() {
                return Ok(());
            }
            self.await_policies(meter).await?;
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

    async fn wait_for_chores(&self, newest: ObjectId, pass: &mut Pass, meter: &Meter) -> Result<(), FsError> {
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
            after = match self.in_turn(|core| core.await_chores(after, newest, pass)).await {
                Ok(None) => return Ok(()),
                Ok(next) => next,
                // A chore can move to an earlier rank meanwhile.
                Err(FsError::Wait) => None,
                Err(error) => return Err(error),
            };
        }
    }
}
