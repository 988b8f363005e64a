//! Objects that several segments refer to.
//!
//! A shared object is sealed and never changes. A segment that lets go of it fences all its handles
//! with an intent, and the reference is dropped only once the drive has acknowledged that. So when one
//! reference is left, no other file can read the object any more, and its last user may have it back.
//!
//! Fences and `outgrown` are the object's, not a file's. What one user sets off makes the clients of the
//! others fetch a new layout, or ask where their file ends, and both are always safe.

use super::segment::Segment;
use crate::control::{Action, ObjectRef};
use crate::layout::{DriveId, ObjectId};
use crate::mds::cluster::PendingIntent;
use crate::mds::core::Core;
use crate::mds::error::FsError;
use crate::mds::namespace::Inode;
use crate::mds::tables::{Key, Table};
use crate::xdr::xdr_struct;

xdr_struct! {
    /// Exists while the object's segments are marked as shared.
    struct Share {
        drive: DriveId,
        /// Segments, and releases that are yet to be acknowledged.
        references: u64,
        /// What the object adds to its drive's usage, in place of its segments.
        allocated_bytes: u64,
    }
}

fn share_key(object: ObjectId) -> Key {
    Table::Share.key().number(object.0)
}

impl Core {
    fn share(&mut self, object: ObjectId) -> Result<Share, FsError> {
        self.tables.get(&share_key(object))?.ok_or_else(|| {
            tracing::error!("the metadata store has no count of references to the shared object {object}");
            FsError::Io
        })
    }

    fn forget_share(&mut self, object: ObjectId, share: &Share) -> Result<(), FsError> {
        self.tables.delete(&share_key(object));
        self.tables.count_usage(share.drive, share.allocated_bytes, 0)
    }

    /// Counts one more reference to a sealed segment's object. No total of the inode changes.
    pub(super) fn add_reference(&mut self, inode: &mut Inode, segment: &Segment) -> Result<(), FsError> {
        let Segment { object, drive, allocated_bytes, .. } = *segment;
        let mut share = if segment.shared {
            self.share(object)?
        } else {
            self.set_segment(inode, Some(segment), Some(&Segment { shared: true, ..*segment }))?;
            self.tables.count_usage(drive, 0, allocated_bytes)?;
            Share { drive, references: 1, allocated_bytes }
        };
        share.references += 1;
        self.tables.put(&share_key(object), &share);
        Ok(())
    }

    /// The segment, no longer shared if it is its object's last user. No total of the inode changes.
    pub(super) fn own_if_last(&mut self, inode: &mut Inode, segment: Segment) -> Result<Segment, FsError> {
        let share = segment.shared.then(|| self.share(segment.object)).transpose()?;
        let Some(share) = share.filter(|share| share.references == 1) else { return Ok(segment) };
        let own = Segment { shared: false, ..segment };
        self.forget_share(segment.object, &share)?;
        self.set_segment(inode, Some(&segment), Some(&own))?;
        Ok(own)
    }

    /// The segment with an object that it may change, which can take a copy and so a wait.
    pub(super) fn own(&mut self, inode: &mut Inode, segment: Segment) -> Result<Segment, FsError> {
        match self.own_if_last(inode, segment)? {
            own if !own.shared => Ok(own),
            shared => self.begin_private_copy(inode, shared).and(Err(FsError::Wait)),
        }
    }

    /// A drive has acknowledged a release.
    pub(super) fn note_released(&mut self, pending: &PendingIntent) -> Result<(), FsError> {
        let object = pending.intent.target.object;
        let mut share = self.share(object)?;
        share.references = share.references.saturating_sub(1);
        if share.references > 0 {
            self.tables.put(&share_key(object), &share);
        } else {
            self.forget_share(object, &share)?;
            self.lost.remove(&object);
            let (place, target) = ((pending.file, pending.segment), ObjectRef { object, stored_length: 0 });
            self.cluster.queue(&mut self.tables, share.drive, place, target, Action::Delete);
        }
        // A private copy may be handed out from now on.
        let Some(mut inode) = self.surviving(pending.file)? else { return Ok(()) };
        match self.tables.segment(&inode, pending.segment)? {
            Some(old) if old.epoch == pending.intent.epoch => {
                self.set_segment(&mut inode, Some(&old), Some(&Segment { pending: false, ..old }))
            }
            _ => Ok(()),
        }
    }
}
