//! What snapshots need of objects: further references to them.
//!
//! While a tree is being copied, a file there may be about to change or drop an object that the copy has yet to
//! reach. A *pin* is a reference that keeps the object as it is until the copy is complete.

use fanfs_layout::ObjectId;

use super::{Object, Segment, SegmentRow, Standing, segment_key};
use crate::cluster::Reach;
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::Inode;
use crate::tables::{Key, Table};

fn pin_key(object: ObjectId) -> Key {
    Table::Pin.key().number(object.0)
}

impl Core {
    /// Gives a new file a segment that another has or had. The caller stores the inode.
    pub fn duplicate_segment(&mut self, inode: &mut Inode, row: &SegmentRow) -> Result<Object, FsError> {
        let mut object = self.tables.referenced_object(row.object)?;
        if !object.is_sealed() {
            tracing::error!(inode = row.file.0, object = %object.id, "cannot share an object that is not sealed");
            return Err(FsError::Io);
        }
        self.attach(inode, row.index, &mut object).map(|()| object)
    }

    /// Whether a copy within reach differs from the others, and would change the object if it had to stand in.
    pub fn has_serving_spare(&mut self, id: ObjectId) -> Result<bool, FsError> {
        let spares = self.tables.object(id)?.map(|object| object.drives(Standing::Spare)).unwrap_or_default();
        Ok(spares.into_iter().any(|drive| self.cluster.reach(drive, self.now) == Reach::Serving))
    }

    /// Before a segment changes its object or lets go of it. Gives the segment as it is then.
    pub(super) fn keep_for_snapshot(&mut self, inode: &Inode, segment: Segment) -> Result<Segment, FsError> {
        let (id, index) = (segment.object.id, segment.index);
        if !self.tables.is_being_copied(inode.id)?
            || self
                .tables
                .get_then::<SegmentRow>(&segment_key(inode.id, index))?
                .is_none_or(|it| it.object != id)
        {
            return Ok(segment);
        }
        let mut object = self.tables.referenced_object(id)?;
        // One that is not sealed belongs to a file that has come into the tree since.
        if object.is_sealed() && self.tables.get::<ObjectId>(&pin_key(id))?.is_none() {
            self.tables.put(&pin_key(id), &id);
            (object.references, object.was_shared) = (object.references + 1, true);
            self.put_object(&mut object)?;
        }
        Ok(Segment { index, object })
    }

    /// No handle stems from a pin, so there is none to fence.
    pub fn unpin(&mut self, id: ObjectId) -> Result<(), FsError> {
        self.tables.delete(&pin_key(id));
        match self.tables.object(id)? {
            Some(mut object) if object.is_shared() => {
                object.references -= 1;
                self.put_object(&mut object).map(drop)
            }
            Some(object) => self.discard(object).map(drop),
            None => Ok(()),
        }
    }
}
