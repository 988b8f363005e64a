//! Making a file longer or shorter without writing, and deleting it.

use fanfs_control::Action;
use fanfs_layout::{FILE_SIZE_MAX, FileId, SegmentIndex};

use super::Standing;
use crate::cluster::Fence;
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::{Body, Inode, Unlinked};
use crate::tables::Table;

impl Core {
    /// Waits until the first segment's drives know that the file may end beyond its object. Otherwise
    /// it would end an O_DIRECT read there. `inode` must hold no unsaved change.
    pub(super) fn outgrow(&mut self, inode: &mut Inode) -> Result<(), FsError> {
        let mut first = self.tables.segment(inode, SegmentIndex::FIRST)?.map(|first| first.object);
        if !inode.file()?.outgrown {
            inode.file_mut()?.outgrown = true;
            self.tables.put_inode(inode);
            if let Some(first) = &mut first {
                for drive in first.drives(Standing::Current) {
                    self.fence_copy(first, drive, Action::MarkNotLast);
                }
                self.put_object(first)?;
            }
        }
        first.map_or(Ok(()), |first| self.await_fences(&first.fences))
    }

    /// Sets the size of a file whose attributes were just refreshed, which a `size` of zero does not
    /// need. The caller stores the inode, and replies once the fences are in force.
    pub fn resize(&mut self, inode: &mut Inode, size: u64) -> Result<Vec<Fence>, FsError> {
        let fences = self.set_size(inode, size)?;
        self.note_file_changed(inode).map(|()| fences)
    }

    fn set_size(&mut self, inode: &mut Inode, size: u64) -> Result<Vec<Fence>, FsError> {
        let (old_size, stripe) = (inode.file()?.size, inode.file()?.stripe);
        let mut fences = Vec::new();
        if size > FILE_SIZE_MAX {
            return Err(FsError::TooLarge);
        } else if size > old_size {
            self.outgrow(inode)?;
        } else if size < old_size || size == 0 {
            // The one that is cut comes first, so nothing has changed yet if it has to wait for a copy.
            for segment in self.tables.segments(inode)? {
                let range = stripe.range(segment.index);
                let length = size.saturating_sub(range.start);
                if length == 0 {
                    fences.extend(self.let_go(inode, &segment)?);
                } else if range.end > size && !(segment.object.is_sealed() && segment.object.length <= length)
                {
                    let object = self.own_to_alter(inode, segment)?;
                    fences.extend(self.alter(inode, object, Action::Truncate { length })?);
                }
            }
            let body = inode.file_mut()?;
            body.segment_limit =
                body.segment_limit.min(size.checked_sub(1).map_or(0, |last| stripe.segment_at(last).0 + 1));
            body.outgrown &= size > 0;
        }
        inode.file_mut()?.size = size;
        Ok(fences)
    }

    /// Deletes an inode that has lost its last name, or keeps it as an orphan while it may be open.
    pub fn dispose(&mut self, Unlinked(inode): Unlinked) -> Result<(), FsError> {
        match inode.links {
            0 if inode.file().is_ok() && self.state.may_be_open(inode.id) => {
                self.tables.put(&Table::Orphan.key().number(inode.id.0), &inode.id);
                self.tables.count_at_quota(inode)
            }
            0 => self.destroy(inode),
            _ => Ok(()),
        }
    }

    /// Deletes `file` if it is an orphan that nobody has open any more.
    pub fn reap(&mut self, file: FileId) -> Result<(), FsError> {
        if self.state.may_be_open(file) {
            return Ok(());
        }
        match self.tables.inode(file) {
            Ok(inode) if inode.links == 0 => {
                self.tables.delete(&Table::Orphan.key().number(file.0));
                self.destroy(inode)
            }
            Ok(_) | Err(FsError::Stale) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn destroy(&mut self, mut inode: Inode) -> Result<(), FsError> {
        if let Body::File(_) = inode.body {
            self.set_size(&mut inode, 0)?;
        }
        self.tables.delete_inode(&inode)
    }
}
