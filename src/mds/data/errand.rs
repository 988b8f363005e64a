//! Having a data server seek, allocate or copy, under the same handles and fences as a client.

use fanfs_control::{DsTask, HEARTBEAT_INTERVAL, Outcome, Position};
use fanfs_layout::{DataHandle, FileId, Rights};
use futures_util::future::join_all;
use tokio::time::sleep;
use tracing::error;

use super::{Access, Grant};
use crate::MetadataServer;
use crate::core::{Core, Patience};
use crate::error::FsError;

/// Well below the calls that a link carries at a time, so that intents and probes always get through.
pub(super) const ERRANDS_MAX: usize = 128;

impl Core {
    pub(super) fn grant_at(&mut self, file: FileId, offset: u64, access: Access) -> Result<Grant, FsError> {
        let inode = self.tables.inode(file)?;
        self.grant(inode, offset, access)
    }
}

impl MetadataServer {
    pub(crate) fn position(&self, handle: DataHandle, offset: u64) -> Position {
        let handle = DataHandle { rights: handle.rights | Rights::PROXY, ..handle };
        Position { handle: handle.sign(&self.data_key), offset }
    }

    /// Sends an errand to the drive of the first of its `handles`.
    ///
    /// There is no timeout: a pull that was given up could land on later writes. The call ends with the
    /// link at the latest, and the node then finishes its errands before it serves again.
    pub(super) async fn send(&self, handles: &[DataHandle], errand: &DsTask) -> Result<Outcome, FsError> {
        let first = handles.first().ok_or(FsError::Io)?;
        let permit = self.proxy.errands.acquire().await;
        let link = self.transact(|core| core.cluster.link_to(first.drive, core.now)).0?;
        let outcome = link.call(errand).await.map_err(|_| FsError::Wait)?;
        drop(permit);
        self.heed(handles, outcome).await
    }

    /// Acts on what went wrong in an errand.
    pub(crate) async fn heed(&self, handles: &[DataHandle], outcome: Outcome) -> Result<Outcome, FsError> {
        let (first, last) = handles.first().zip(handles.last()).ok_or(FsError::Io)?;
        match outcome {
            Outcome::Again => {}
            Outcome::Unreachable => {
                let core = &mut *self.lock();
                core.cluster.note_unreachable(first.drive, last.drive, core.now);
            }
            Outcome::Damaged => {
                for (object, drive) in
                    handles.iter().filter_map(|handle| Some((handle.object?, handle.drive)))
                {
                    Box::pin(self.verify(object, drive, None)).await?;
                }
            }
            Outcome::Full if self.lock().cluster.has_evictable(first.drive) => {}
            Outcome::Full => return Err(FsError::NoSpace),
            Outcome::Failed { reason } => {
                error!(
                    "cannot seek, allocate or copy on {}: {reason:?}",
                    self.lock().cluster.describe(first.drive)
                );
                return Err(FsError::Io);
            }
            Outcome::Found(_) | Outcome::Stored(_) => return Ok(outcome),
        }
        Err(FsError::Wait)
    }

    pub(crate) async fn set_aside(
        &self,
        handle: DataHandle,
        offset: u64,
        length: u64,
    ) -> Result<(), FsError> {
        self.send(&[handle], &DsTask::Allocate { at: self.position(handle, offset), length }).await.map(drop)
    }

    /// Each of `target` and `source` has an offset in its own file.
    pub(crate) async fn pull(
        &self,
        (target, target_offset): (DataHandle, u64),
        (source, source_offset): (DataHandle, u64),
        length: u64,
    ) -> Result<(), FsError> {
        let peer = self.transact(|core| core.cluster.peer_address(target.drive, source.drive, core.now)).0?;
        let (to, from) = (self.position(target, target_offset), self.position(source, source_offset));
        self.send(&[target, source], &DsTask::Pull { target: to, source: from, peer, length }).await.map(drop)
    }

    /// Errands are not passed down the chain. Should a write race with one, sealing finds the difference.
    pub(super) async fn on_every_copy<F>(
        &self,
        grant: &Grant,
        change: impl Fn(DataHandle) -> F,
    ) -> Result<(), FsError>
    where
        F: Future<Output = Result<(), FsError>>,
    {
        let changes: Vec<_> = grant.routes().iter().map(|route| change(route.handle)).collect();
        let outcomes = join_all(changes).await;
        let core = &mut *self.lock();
        core.activities.note_written(grant.first().handle.file, core.now);
        outcomes.into_iter().collect()
    }

    /// As [`Self::insist`], for errands that take space. A drive can be full before its report has come, and after that
    /// its segments move.
    pub(super) async fn insist_on_room<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T, FsError>
    where
        F: Future<Output = Result<T, FsError>>,
    {
        match self.insist(&mut attempt).await {
            Err(FsError::NoSpace) => sleep(HEARTBEAT_INTERVAL).await,
            outcome => return outcome,
        }
        self.insist(attempt).await
    }

    /// Tries again, with new handles, while a fence or an absent server is in the way.
    pub(crate) async fn insist<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T, FsError>
    where
        F: Future<Output = Result<T, FsError>>,
    {
        let mut patience = Patience::new(self);
        loop {
            match attempt().await {
                Err(FsError::Wait) if patience.wait().await => {}
                outcome => return outcome,
            }
        }
    }
}
