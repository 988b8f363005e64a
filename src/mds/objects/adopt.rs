//! Giving an imported file its segments, whose bytes stay in the source.

use fanfs_control::Original;
use fanfs_control::import::Hole;
use fanfs_layout::{FILE_SIZE_MAX, FileId, ObjectId, SegmentIndex};
use fanfs_xdr::Xdr;

use super::Objects;
use crate::error::FsError;
use crate::schema::{Object, Phase, Remote, Site};

/// Each of a file's objects repeats its path, and all of them must fit one unit of the store.
const RECORDS_BYTES_MAX: usize = 2_500_000;

/// What a segment takes in the store besides that.
const SEGMENT_RECORD_BYTES: usize = 400;

impl Objects<'_, '_> {
    /// Gives a new, empty file its size and segments. `original` is where the file begins.
    pub fn adopt(
        &mut self,
        file: FileId,
        size: u64,
        holes: &[Hole],
        original: &Original,
    ) -> Result<(), FsError> {
        let inode = self.txn.inode_for_update(file)?;
        let (stripe, Some(last_byte)) = (inode.file()?.stripe, size.checked_sub(1)) else { return Ok(()) };
        let count = stripe.segment_at(last_byte).0 + 1;
        let records_bytes = || count as usize * (original.to_bytes().len() + SEGMENT_RECORD_BYTES);
        if size > FILE_SIZE_MAX || count > 1 && records_bytes() > RECORDS_BYTES_MAX {
            return Err(FsError::TooLarge);
        }
        let body = self.txn.file_mut(file)?;
        // No drive has heard of the file, so none has to be told.
        body.size = size;
        body.first_is_not_last = count > 1;
        for index in (0..count).map(SegmentIndex) {
            let range = stripe.range(index);
            let length = range.end.min(size) - range.start;
            let from_here = &holes[holes.partition_point(|hole| hole.end <= range.start)..];
            let within = from_here.iter().take_while(|hole| hole.start < range.end);
            let hole_bytes =
                within.map(|hole| hole.end.min(range.end).saturating_sub(hole.start.max(range.start)));
            let allocated_bytes = hole_bytes.fold(length, u64::saturating_sub);
            // The first segment always has an object, by which the file is known to depend on its source.
            if allocated_bytes == 0 && index != SegmentIndex::FIRST {
                continue;
            }
            let object = Object {
                phase: Phase::Sealed,
                epoch: self.txn.db().epochs().current(),
                length,
                allocated_bytes,
                remote: Some(Remote::imported(Original { offset: range.start, ..original.clone() })),
                ..self.new_object(&inode, index)?
            };
            self.attach(file, index, object)?;
        }
        Ok(())
    }

    /// Stops counting the holes of an imported object that its source did not show, now that a replica takes no more
    /// than `allocated_bytes`. An object that files share stays as it is, since each of them has counted it.
    pub(super) fn discount_holes(&mut self, id: ObjectId, allocated_bytes: u64) -> Result<(), FsError> {
        let object = self.txn.object(id)?;
        if matches!(object.sound_site(), Some(Site::Source(_)))
            && object.references == 1
            && !object.was_shared
            && allocated_bytes < object.allocated_bytes
        {
            self.update(id, |it| it.object.allocated_bytes = allocated_bytes)?;
        }
        Ok(())
    }
}
