//! What the metadata server has this node do with remote copies.

use std::ops::Range;

use fanfs_control::{
    Location, Original, Outcome, PULL_BYTES_MAX, Position, RemoteCopy, RemoteFault, RemoteOutcome,
    RemoteTask, Source,
};
use fanfs_layout::Rights;
use fanfs_remote::in_time;
use object_store::ObjectStoreExt;

use super::metrics::Request;
use super::permits::Queue;
use super::{Gateway, Remote};
use crate::disk::Disk;
use crate::drive::DriveError;
use crate::session::Session;
use crate::tasks::failed;

impl From<DriveError> for RemoteOutcome {
    fn from(error: DriveError) -> Self {
        Self::Local(error.into())
    }
}

impl<D: Disk> Session<D> {
    pub async fn run_remote_task(&self, ds_task: RemoteTask) -> RemoteOutcome {
        let gateway = &self.gateway;
        let remote = gateway.open(match ds_task.clone() {
            RemoteTask::Upload { to: copy, .. }
            | RemoteTask::Fetch { from: copy, .. }
            | RemoteTask::Check(copy)
            | RemoteTask::Verify(copy) => copy,
            RemoteTask::Erase { bucket, key } => RemoteCopy::at(Location::Archived { bucket, key }, 0),
        });
        let Some(_permit) = gateway.permits.take([Queue::Tasks, Queue::TasksOf(remote.lane.source.clone())])
        else {
            return Outcome::Again.into();
        };
        let done = match ds_task {
            RemoteTask::Upload { source, .. } => self.upload(&source, &remote).await,
            RemoteTask::Fetch { target, length, .. } => self.fetch(&target, &remote, length).await,
            RemoteTask::Verify(RemoteCopy { location: Location::Archived { .. }, .. }) => {
                self.verify(&remote).await
            }
            RemoteTask::Check(copy) | RemoteTask::Verify(copy) => {
                self.while_joined(gateway.check(&copy)).await
            }
            RemoteTask::Erase { .. } => self.while_joined(gateway.erase(&remote.copy)).await,
        };
        done.err().unwrap_or(RemoteOutcome::Done)
    }

    async fn fetch(&self, target: &Position, remote: &Remote, length: u64) -> Result<(), RemoteOutcome> {
        let target = self.part(target, length, Rights::WRITE)?;
        if length > PULL_BYTES_MAX || target.range.end > remote.copy.length {
            return Err(failed("too long a fetch").into());
        }
        let read = |range: Range<u64>| async { Ok(self.gateway.read(remote, range).await?) };
        self.fill::<RemoteOutcome, _>(&target, read).await?;
        target.commit().await?;
        Ok(())
    }
}

impl Gateway {
    async fn check(&self, copy: &RemoteCopy) -> Result<(), RemoteOutcome> {
        let mount_evidence = copy.mount_evidence.clone();
        let check = async {
            match copy.location.clone() {
                Location::Archived { .. } => self.archive(copy)?.check().await,
                Location::Imported(Original { source: Source::Directory(root), path, stamp, .. }) => {
                    self.remotes
                        .directories
                        .run(&root, move |directory| {
                            directory.if_mounted(&mount_evidence, |directory| directory.check(&path, &stamp))
                        })
                        .await
                }
                // Not HEAD, whose answer cannot tell a missing key from a missing bucket.
                Location::Imported(original) => {
                    self.read_original(original, mount_evidence, 0..1).await.map(drop)
                }
            }
        };
        Ok(self.request(copy, Request::Check, check).await?)
    }

    async fn erase(&self, copy: &RemoteCopy) -> Result<(), RemoteOutcome> {
        let erase = async {
            let archive = self.archive(copy)?;
            match archive.prefix.store.delete(&archive.key).await.map_err(fanfs_remote::bucket_fault) {
                // Most servers call it a success if there is no such key, but not all.
                Err(RemoteFault::Bad { .. }) => Ok(()),
                erased => erased,
            }
        };
        Ok(self.request(copy, Request::Erase, in_time(0, erase)).await?)
    }
}
