//! Objects that several segments refer to.
//!
//! A shared object is sealed and never changes, not even for its last user: a reply to another file's reader may
//! still be on its way, straight from the object's pages. A segment that lets go of it fences all its handles.
//!
//! Fences and `outgrown` are the object's, not a file's. What one user sets off makes the clients of the
//! others get a new handle, or ask where their file ends, and both are always safe.

use fanfs_control::Action;

use super::{Object, Segment, Standing};
use crate::cluster::Fence;
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::Inode;

impl Core {
    /// The segment's object, if it may be changed. That can take a copy, and so a wait.
    pub(super) fn own(&mut self, inode: &Inode, segment: Segment) -> Result<Object, FsError> {
        self.tables.check_not_paused(inode)?;
        let segment = self.keep_for_snapshot(inode, segment)?;
        if segment.object.is_frozen() {
            return self.begin_private_copy(inode, segment).and(Err(FsError::Wait));
        }
        Ok(segment.object)
    }

    /// As `own`, for a cut or a punch, which need no copy within reach.
    pub(super) fn own_to_alter(&mut self, inode: &Inode, segment: Segment) -> Result<Object, FsError> {
        let object = self.own(inode, segment)?;
        if object.drives(Standing::Current).is_empty() { self.recover(object) } else { Ok(object) }
    }

    /// Cuts or punches. The caller stores the inode.
    pub(super) fn alter(
        &mut self,
        inode: &mut Inode,
        mut object: Object,
        action: Action,
    ) -> Result<Vec<Fence>, FsError> {
        let fences = self.begin_seal(&mut object, action);
        self.put_owned(inode, &mut object).map(|()| fences)
    }

    /// Makes a segment a hole. The caller stores the inode.
    pub(super) fn let_go(&mut self, inode: &mut Inode, segment: &Segment) -> Result<Vec<Fence>, FsError> {
        self.keep_for_snapshot(inode, segment.clone())?;
        // Afresh, since another segment of this file may just have let go of it.
        let mut object = self.tables.referenced_object(segment.object.id)?;
        self.detach(inode, segment)?;
        if !object.is_shared() {
            return self.discard(object);
        }
        object.references -= 1;
        for drive in object.drives(Standing::Current) {
            self.fence_copy(&mut object, drive, Action::Release);
        }
        self.fence_window(&mut object);
        self.put_object(&mut object).map(|_| object.fences.0)
    }
}
