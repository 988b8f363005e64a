//! Bringing a tree to a moment at which all its data is sealed.
//!
//! First, while everybody works on, files in doubt are waited for, write delegations are recalled and closed files are
//! sealed. Then the tree is *paused*: whoever needs a write layout or a redirect there, or moves something in, waits,
//! and the remaining files are sealed. A program cannot get past a write that waits, so the tree then is what a power cut could have left.

use std::time::Duration;

use anyhow::{Context, bail};
use fanfs_layout::FileId;
use tokio::time::Instant;

use crate::MetadataServer;
use crate::core::Core;
use crate::error::FsError;
use crate::mover::OBJECTS_PER_TURN;
use crate::namespace::Inode;
use crate::state::Use;
use crate::tables::Tables;
use crate::tasks::Meter;

/// Without a file getting sealed. It is enough for a silent data server and a hung drive together.
const STALL_TIME_MAX: Duration = Duration::from_secs(15);
/// Longer than a file stays in doubt, unless its writer cannot write.
const DOUBT_PATIENCE: Duration = Duration::from_secs(180);

impl Tables {
    /// For a file that is about to be written, or a folder that is about to get an existing file.
    pub fn check_not_paused(&mut self, inode: &Inode) -> Result<(), FsError> {
        let Some(top) = self.paused else { return Ok(()) };
        if self.lies_within(inode, top)? { Err(FsError::Wait) } else { Ok(()) }
    }
}

impl Core {
    fn member(&mut self, file: FileId, top: FileId) -> Result<Option<Inode>, FsError> {
        match self.surviving(file)? {
            Some(inode) if self.tables.lies_within(&inode, top)? => Ok(Some(inode)),
            _ => Ok(None),
        }
    }

    /// Their holders may have data and times that nobody else knows.
    fn recall_delegations(&mut self, files: &[FileId], top: FileId) -> Result<(), FsError> {
        let mut outcome = Ok(());
        for &file in files {
            if self.member(file, top)?.is_some() {
                outcome = outcome.and(self.clear_delegations(None, file, Use::Read));
            }
        }
        outcome
    }

    /// Sets the sealing of `files` going, and keeps those that are to be waited for.
    fn seal_members(&mut self, files: &mut Vec<FileId>, top: FileId) -> Result<(), FsError> {
        for file in std::mem::take(files) {
            let is_due = self.tables.paused.is_some() || !self.state.may_be_written(file);
            let is_unsealed = |inode: Inode| inode.file().is_ok_and(|body| body.unsealed_segments > 0);
            if is_due && self.member(file, top)?.is_some_and(is_unsealed) {
                self.seal(file)?;
                self.tables.keep();
                files.push(file);
            }
        }
        if files.is_empty() { Ok(()) } else { Err(FsError::Wait) }
    }
}

impl MetadataServer {
    async fn await_sealed(&self, mut files: Vec<FileId>, top: FileId) -> anyhow::Result<()> {
        let (mut count, mut progress_at) = (files.len(), Instant::now());
        loop {
            match self.in_turn(|core| core.seal_members(&mut files, top)).await {
                Err(FsError::Wait) if files.len() < count => {
                    (count, progress_at) = (files.len(), Instant::now())
                }
                Err(FsError::Wait) if progress_at.elapsed() < STALL_TIME_MAX => {}
                Err(FsError::Wait) => {
                    let path = self.transact(|core| core.tables.shown_path(files[0])).0?;
                    bail!(
                        "no data server that holds the newest data of {path:?} answers; see `fanfs status`"
                    );
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    /// All are set going before any is waited for, so that their round trips overlap.
    async fn seal_tree(&self, top: FileId, meter: &Meter) -> anyhow::Result<()> {
        let (mut pages, mut after) = (Vec::new(), Some(FileId(0)));
        while let Some(last) = after {
            let page = |core: &mut Core| {
                let mut files;
                (files, after) = core.tables.unsealed_after(last)?;
                core.seal_members(&mut files, top).or_else(FsError::unless_wait).map(|()| files)
            };
            pages.extend(Some(self.transact(page).0?).filter(|files| !files.is_empty()));
            self.commits.room().await;
            tokio::task::yield_now().await;
        }
        let total = pages.len() as u64;
        for (files, done) in pages.into_iter().zip(0..) {
            meter.set("sealing files", done, total);
            self.await_sealed(files, top).await?;
        }
        Ok(())
    }

    /// Leaves the tree paused, also if it fails.
    pub(super) async fn pause(&self, top: FileId, meter: &Meter) -> anyhow::Result<()> {
        meter.set("waiting for clients to write again after a fault", 0, 0);
        self.await_certainty(top, DOUBT_PATIENCE).await?;
        meter.set("recalling write delegations", 0, 0);
        let delegated = self.lock().state.write_delegated_files();
        for files in delegated.chunks(OBJECTS_PER_TURN) {
            self.eventually(|core| core.recall_delegations(files, top)).await?;
        }
        self.seal_tree(top, meter).await?;
        self.lock().tables.paused = Some(top);
        self.seal_tree(top, meter).await.context("cannot stop the writers")
    }
}
