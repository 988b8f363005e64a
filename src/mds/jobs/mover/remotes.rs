//! Calling on buckets and imported sources, through data servers.

use std::sync::Arc;

use fanfs_control::{Link, RemoteCopy, RemoteFault, RemoteOutcome, RemoteTask};
use fanfs_layout::{DataHandle, FileId, ObjectId, SegmentIndex, Tier};
use tokio::sync::Semaphore;

use super::Mover;
use super::reach::reachable_copy;
use crate::cluster::Zone;
use crate::error::FsError;
use crate::schema::{Object, Remote, Site};

/// The most DS tasks at a time for each bucket or source, so that one that hangs leaves the others their turn.
const TASKS_PER_SITE: usize = 32;
/// A DS task that any node can run is tried on this many that lack its source.
const NODES_TRIED_MAX: usize = 16;

/// Who runs a DS task.
#[derive(Clone, Copy)]
pub(super) enum Runner {
    Holder(DataHandle),
    /// Any node will do. The id spreads the tasks over them.
    Any(ObjectId),
}

impl Mover {
    pub(super) fn takes_uploads(&self, bucket: &Tier) -> bool {
        !self.remotes().is_resting(&Site::bucket(bucket), self.now())
    }

    fn link_for(&self, site: &Site, runner: Runner) -> Result<Link, FsError> {
        let (cluster, remotes) = (self.fs.cluster().view(), self.remotes());
        let drive = match runner {
            _ if remotes.is_resting(site, self.now()) => return Err(FsError::Wait),
            Runner::Holder(handle) => handle.drive,
            Runner::Any(object) => {
                let spot = (FileId(object.0), SegmentIndex::FIRST);
                let any = || cluster.placer().any_drive(Zone::Default, spot);
                remotes.drive_with_site(&cluster, site, Zone::Default, spot).map_or_else(any, Ok)?
            }
        };
        cluster.link_to(drive)
    }

    /// Records that the node on `link` cannot reach the site, and says whether another is left to try.
    fn note_site_away(&self, site: &Site, link: &Link, reason: &str) -> bool {
        self.remotes().note_site_away(self.fs.cluster(), site, link, reason, self.now())
    }

    /// Has a DS task run. The inner error is that the site's copy is bad or refused. If the site is away, the outer one
    /// is `Wait`.
    pub(super) async fn send_remote(
        &self,
        site: &Site,
        runner: Runner,
        task: &RemoteTask,
    ) -> Result<Result<(), RemoteFault>, FsError> {
        let new_permits = || Arc::new(Semaphore::new(TASKS_PER_SITE));
        let permits = self.site_permits.lock().entry(site.to_string()).or_insert_with(new_permits).clone();
        let _permit = permits.acquire().await;
        let mut nodes_tried = 0;
        let outcome = loop {
            let link = self.link_for(site, runner)?;
            let outcome = link.call(task).await.map_err(|_| FsError::Wait)?;
            let RemoteOutcome::Remote(RemoteFault::Away { reason }) = &outcome else { break outcome };
            let has_other_node = self.note_site_away(site, &link, reason);
            nodes_tried += 1;
            if !has_other_node || matches!(runner, Runner::Holder(_)) || nodes_tried == NODES_TRIED_MAX {
                break outcome;
            }
        };
        match (outcome, runner) {
            (RemoteOutcome::Done, _) => {
                self.remotes().note_answered(site);
                Ok(Ok(()))
            }
            (RemoteOutcome::Remote(RemoteFault::Away { .. }), _) => Err(FsError::Wait),
            (RemoteOutcome::Remote(fault), _) => Ok(Err(fault)),
            (RemoteOutcome::Local(outcome), Runner::Holder(handle)) => {
                self.io.heed(&[handle], outcome).await?;
                Err(FsError::Wait)
            }
            (RemoteOutcome::Local(_), Runner::Any(_)) => Err(FsError::Wait),
        }
    }

    /// Has an object's remote copy read or checked, and records what that shows. The error is `Io` if it is bad or
    /// refused.
    pub(super) async fn consult_remote(
        &self,
        object: &Object,
        runner: Runner,
        task: impl FnOnce(RemoteCopy) -> RemoteTask,
    ) -> Result<(), FsError> {
        let remote = object.remote.as_ref().ok_or(FsError::Io)?;
        // Nothing can be learnt about a bucket that is not in the configuration.
        let task = task(self.fs.attempt(|tx| reachable_copy(tx, object)).await?.ok_or(FsError::Wait)?);
        let Err(fault) = self.send_remote(&remote.site, runner, &task).await? else {
            self.remotes().forget_refusal(object.id);
            return Ok(());
        };
        self.fs
            .commit(|tx| match tx.find_object(object.id)?.and_then(|it| it.remote.clone()) {
                Some(now) if now.site == remote.site => tx.objects().note_remote_fault(object.id, &fault),
                _ => Err(FsError::Stale),
            })
            .await?;
        Err(FsError::Io)
    }

    /// Takes the news that the node on `link` has failed a READ of a remote copy. If another may do better, a fence
    /// sends the readers to a new proxy drive there.
    pub async fn note_read_failed(
        &self,
        id: ObjectId,
        fault: &RemoteFault,
        link: &Link,
    ) -> Result<(), FsError> {
        let RemoteFault::Away { reason } = fault else {
            return self.fs.commit(|tx| tx.objects().note_remote_fault(id, fault)).await;
        };
        let remote = self.fs.attempt(|tx| Ok(tx.find_object(id)?.and_then(|it| it.remote.clone()))).await?;
        let Some(Remote { site, .. }) = remote else { return Ok(()) };
        if !self.note_site_away(&site, link, reason) {
            return Ok(());
        }
        self.fs
            .commit(|tx| match tx.find_object(id)?.filter(|it| it.proxy_drive().is_some()) {
                Some(object) => {
                    tx.objects().open_proxy_drive(&object).map(drop).or_else(FsError::unless_wait)
                }
                None => Ok(()),
            })
            .await
    }
}
