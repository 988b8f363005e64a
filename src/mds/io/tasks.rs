//! Having a data server seek, allocate or copy, under the same handles and fences as a client.

use fanfs_control::{DsTask, Outcome};
use fanfs_layout::DataHandle;
use futures_util::future::join_all;
use tracing::error;

use super::DataPath;
use crate::error::FsError;
use crate::objects::Grant;

/// The most tasks at a time. It is well below the calls that a link carries, so that intents and probes always get through.
pub(super) const TASKS_MAX: usize = 128;

impl DataPath {
    /// Sends a task to the drive of the first of its `handles`. There is no timeout: a pull that was given up could land
    /// on later writes. The call ends with the link at the latest, and the node then finishes its tasks before it serves again.
    pub(super) async fn send(&self, handles: &[DataHandle], task: &DsTask) -> Result<Outcome, FsError> {
        let first = handles.first().ok_or(FsError::Io)?;
        let permit = self.task_permits.acquire().await;
        let link = self.fs.cluster().view().link_to(first.drive)?;
        let outcome = link.call(task).await.map_err(|_| FsError::Wait)?;
        drop(permit);
        self.heed(handles, outcome).await
    }

    /// Acts on what went wrong in a task.
    pub async fn heed(&self, handles: &[DataHandle], outcome: Outcome) -> Result<Outcome, FsError> {
        let ((first, last), cluster) =
            (handles.first().zip(handles.last()).ok_or(FsError::Io)?, self.fs.cluster());
        match outcome {
            Outcome::Again => {}
            Outcome::Unreachable => {
                cluster.view().note_unreachable(first.drive, last.drive);
            }
            Outcome::Damaged => {
                for handle in handles {
                    if let Some(object) = handle.object {
                        Box::pin(self.verify(object, handle.drive, None)).await?;
                    }
                }
            }
            Outcome::Full if cluster.view().space().has_evictable(first.drive) => {}
            Outcome::Full => return Err(FsError::NoSpace),
            Outcome::Failed { reason } => {
                error!(
                    "cannot seek, allocate or copy on {}: {reason:?}",
                    cluster.view().describe(first.drive)
                );
                return Err(FsError::Io);
            }
            Outcome::Found(_) | Outcome::Stored(_) => return Ok(outcome),
        }
        Err(FsError::Wait)
    }

    pub async fn set_aside(&self, handle: DataHandle, offset: u64, length: u64) -> Result<(), FsError> {
        self.send(&[handle], &DsTask::Allocate { at: self.position(handle, offset), length }).await.map(drop)
    }

    /// Has the target's node copy bytes from the source. Each of `target` and `source` has an offset in its own file.
    pub async fn pull(
        &self,
        (target, target_offset): (DataHandle, u64),
        (source, source_offset): (DataHandle, u64),
        length: u64,
    ) -> Result<(), FsError> {
        let peer = self.fs.cluster().view().peer_address(target.drive, source.drive)?;
        let (to, from) = (self.position(target, target_offset), self.position(source, source_offset));
        self.send(&[target, source], &DsTask::Pull { target: to, source: from, peer, length }).await.map(drop)
    }

    /// Tasks are not passed down the chain. Should a write race with one, sealing finds the difference.
    pub(super) async fn on_every_replica<F: Future<Output = Result<(), FsError>>>(
        &self,
        grant: &Grant,
        change: impl Fn(DataHandle) -> F,
    ) -> Result<(), FsError> {
        let changes: Vec<_> = grant.routes().iter().map(|route| change(route.handle)).collect();
        let outcomes = join_all(changes).await;
        self.fs.objects().activities().note_written(grant.first().handle.file, self.fs.db().now());
        outcomes.into_iter().collect()
    }
}
