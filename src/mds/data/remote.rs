//! An object's copy outside the drives: in a bucket, or in the source that it was imported from.
//!
//! An object that has one never changes: a write gives its segment a private copy, as for a shared object.
//! Clients read it through one drive, its window. That drive holds nothing, but keeps the fences.

use fanfs_control::{Action, Link, Original, RemoteFault};
use fanfs_layout::{DriveId, Epoch, ObjectId, Tier};
use fanfs_xdr::{xdr_struct, xdr_union};

use super::{Cause, Object};
use crate::cluster::{Reach, Zone};
use crate::core::Core;
use crate::error::FsError;

xdr_union! {
    pub enum Site {
        /// The epoch tells one upload's key from another's.
        Bucket { name: Tier, epoch: Epoch } = 0,
        Source(Original) = 1,
    }
}

xdr_struct! {
    pub struct Remote {
        pub site: Site,
        /// It was found missing or changed, and has not been found good since.
        pub is_damaged: bool,
        pub window: Option<DriveId>,
    }
}

impl Remote {
    pub fn at(site: Site) -> Self {
        Self { site, is_damaged: false, window: None }
    }

    pub fn imported(original: Original) -> Self {
        Self::at(Site::Source(original))
    }
}

impl Object {
    pub fn sound_site(&self) -> Option<&Site> {
        self.remote.as_ref().filter(|remote| !remote.is_damaged).map(|remote| &remote.site)
    }

    pub fn window(&self) -> Option<DriveId> {
        self.remote.as_ref()?.window
    }
}

impl Core {
    /// A damaged one is tried again after a while: its file or key may have been put back.
    pub fn may_read_remote(&self, object: &Object) -> bool {
        !self.mover.remotes.has_just_failed(object.id, self.now) && self.remote_copy(object).is_some()
    }

    pub(super) fn open_window(&mut self, object: &mut Object) -> Result<DriveId, FsError> {
        let site = &object.remote.as_ref().ok_or(FsError::Io)?.site;
        let zone = object.wanted.cache.as_ref().map_or(Zone::Default, Zone::of_tier);
        let with_site = || self.drive_with_site(site, zone, object.spot());
        let drive = match object.window().map(|drive| (drive, self.cluster.reach(drive, self.now))) {
            Some((window, Reach::Serving)) => match self.lacks_site(window, site).then(with_site).flatten() {
                Some(better) => better,
                None => return Ok(window),
            },
            Some((_, Reach::Unsure)) => return Err(FsError::Wait),
            // If no node has the site, readers wait at any of them.
            Some(_) | None => {
                with_site().map_or_else(|| self.cluster.any_drive(zone, object.spot(), self.now), Ok)?
            }
        };
        self.fence_window(object);
        object.remote.iter_mut().for_each(|remote| remote.window = Some(drive));
        self.put_object(object).map(|_| drive)
    }

    pub(super) fn fence_window(&mut self, object: &mut Object) {
        if let Some(window) = object.window() {
            self.fence_copy(object, window, Action::Release);
        }
    }

    /// Has a bucket's key deleted; a source is left as it is. The caller stores the object.
    pub fn forget_remote(&mut self, object: &mut Object) {
        self.fence_window(object);
        object.wishes.0.retain(|wish| wish.cause != Cause::Read);
        if let Some(Site::Bucket { name, epoch }) = object.remote.take().map(|remote| remote.site) {
            self.tables.queue_erasure(name, object.id, epoch);
        }
    }

    /// The node on `link` has failed a READ. If another may do better, a fence sends the readers to a new window there.
    pub fn note_read_failed(
        &mut self,
        id: ObjectId,
        fault: &RemoteFault,
        link: &Link,
    ) -> Result<(), FsError> {
        let RemoteFault::Away { reason } = fault else { return self.note_remote_fault(id, fault) };
        let Some(mut object) = self.tables.object(id)? else { return Ok(()) };
        let Some(remote) = &object.remote else { return Ok(()) };
        if self.note_site_away(&remote.site, link, reason) && object.window().is_some() {
            self.open_window(&mut object).map(drop).or_else(FsError::unless_wait)?;
        }
        Ok(())
    }

    pub fn note_remote_fault(&mut self, id: ObjectId, fault: &RemoteFault) -> Result<(), FsError> {
        let Some(mut object) = self.tables.object(id)? else { return Ok(()) };
        let Some(remote) = &mut object.remote else { return Ok(()) };
        match fault {
            RemoteFault::Away { reason } => self.mover.remotes.note_away(&remote.site, reason, self.now),
            RemoteFault::Refused { reason } => self.mover.remotes.note_refused(id, reason, self.now),
            RemoteFault::Bad { reason } => {
                self.mover.remotes.note_failed(id, self.now);
                if !std::mem::replace(&mut remote.is_damaged, true) {
                    let (inode, site) = (object.home.file.0, &remote.site);
                    tracing::error!(inode, object = %id, "the copy in {site} is missing or has changed: {reason:?}");
                    self.put_object(&mut object)?;
                }
            }
        }
        Ok(())
    }

    pub fn note_remote_sound(&mut self, asked: &Object) -> Result<(), FsError> {
        let Some(mut object) = self.tables.object(asked.id)?.filter(|it| it.is_unchanged_since(asked)) else {
            return Ok(());
        };
        self.mover.remotes.forget_failure(asked.id);
        let was_damaged = object.remote.as_mut().is_some_and(|it| std::mem::take(&mut it.is_damaged));
        if was_damaged { self.put_object(&mut object).map(drop) } else { Ok(()) }
    }
}
