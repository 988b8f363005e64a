//! An object's copy outside the drives: in a bucket, or in the source that it was imported from.
//!
//! An object that has one never changes: a write gives its segment a private copy, as for a shared object. Clients read
//! it through one drive, its proxy drive, which holds nothing but keeps the fences.

use fanfs_control::RemoteFault;
use fanfs_layout::{DriveId, ObjectId};
use tracing::error;

use super::Objects;
use crate::cluster::{Liveness, Zone};
use crate::error::FsError;
use crate::schema::{Cause, ERASURES, Erasure, Object, Remote, Site};

impl Objects<'_, '_> {
    /// Says whether the remote copy is worth a try. A damaged one is after a while: its file or key may have been put back.
    pub fn may_read_remote(&self, object: &Object) -> bool {
        let remotes = self.ongoing.remotes();
        !remotes.has_just_failed(object.id, self.txn.now()) && remotes.copy_of(object).is_some()
    }

    /// Gives the drive through which the remote copy is read, and chooses another if that will not do.
    pub fn open_proxy_drive(&mut self, object: &Object) -> Result<DriveId, FsError> {
        let site = &object.remote.as_ref().ok_or(FsError::Io)?.site;
        let (zone, cluster, remotes) = (
            object.wanted.cache.as_ref().map_or(Zone::Default, Zone::of_tier),
            &self.cluster,
            self.ongoing.remotes(),
        );
        let with_site = || remotes.drive_with_site(cluster, site, zone, object.spot());
        let drive = match object.proxy_drive().map(|drive| (drive, cluster.liveness(drive))) {
            Some((present, Liveness::Serving)) => {
                match remotes.lacks_site(cluster, present, site).then(with_site).flatten() {
                    Some(better) => better,
                    None => return Ok(present),
                }
            }
            Some((_, Liveness::Unsure)) => return Err(FsError::Wait),
            // If no node has the site, readers wait at any of them.
            Some(_) | None => {
                with_site().map_or_else(|| cluster.placer().any_drive(zone, object.spot()), Ok)?
            }
        };
        drop(remotes);
        self.update(object.id, |it| {
            it.fence_proxy_drive();
            if let Some(remote) = &mut it.object.remote {
                remote.proxy_drive = Some(drive);
            }
            drive
        })
    }

    /// Lets go of the object's remote copy.
    pub fn forget_remote(&mut self, id: ObjectId) -> Result<(), FsError> {
        let remote = self.update(id, |it| {
            it.fence_proxy_drive();
            it.object.cache_requests.0.retain(|request| request.cause != Cause::Read);
            it.object.remote.take()
        })?;
        self.erase_remote(id, remote);
        Ok(())
    }

    /// Has a bucket's key deleted. A source is left as it is.
    pub(super) fn erase_remote(&mut self, object: ObjectId, remote: Option<Remote>) {
        if let Some(Site::Bucket { name, epoch }) = remote.map(|remote| remote.site) {
            self.txn.put(
                &ERASURES.at((object, epoch)),
                &Erasure { bucket: name, object, epoch, successor: None },
            );
        }
    }

    pub fn note_remote_fault(&mut self, id: ObjectId, fault: &RemoteFault) -> Result<(), FsError> {
        let Some(object) = self.txn.find_object(id)? else { return Ok(()) };
        let Some(Remote { site, is_damaged, .. }) = object.remote.clone() else { return Ok(()) };
        if matches!(fault, RemoteFault::Bad { .. }) && !is_damaged {
            self.set_remote_damaged(id, true)?;
        }
        let (ongoing, fault, now) = (self.ongoing, fault.clone(), self.txn.now());
        self.txn.on_commit(move || match fault {
            RemoteFault::Away { reason } => ongoing.remotes().note_away(&site, &reason, now),
            RemoteFault::Refused { reason } => ongoing.remotes().note_refused(id, &reason, now),
            RemoteFault::Bad { reason } => {
                ongoing.remotes().note_failed(id, now);
                if !is_damaged { error!(inode = object.owner.file.0, object = %id, "the copy in {site} is missing or has changed: {reason:?}"); }
            }
        });
        Ok(())
    }

    pub fn note_remote_sound(&mut self, asked: &Object) -> Result<(), FsError> {
        let (id, ongoing) = (asked.id, self.ongoing);
        if !self.txn.find_object(id)?.is_some_and(|it| it.is_unchanged_since(asked)) {
            return Ok(());
        }
        self.txn.on_commit(move || ongoing.remotes().forget_failure(id));
        self.set_remote_damaged(id, false)
    }

    fn set_remote_damaged(&mut self, id: ObjectId, is_damaged: bool) -> Result<(), FsError> {
        self.update(id, |it| {
            if let Some(remote) = &mut it.object.remote {
                remote.is_damaged = is_damaged;
            }
        })
    }
}
