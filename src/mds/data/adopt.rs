//! Giving an imported file its segments, whose bytes stay in the source.

use fanfs_control::Original;
use fanfs_control::import::Hole;
use fanfs_layout::{FILE_SIZE_MAX, SegmentIndex};
use fanfs_xdr::Xdr;

use super::{Object, Phase, Remote, Site};
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::Inode;

/// Each of a file's objects repeats its path, and all of them must fit one unit of the store.
const RECORDS_BYTES_MAX: usize = 2_500_000;
/// What a segment takes in the store besides that.
const SEGMENT_RECORD_BYTES: usize = 400;

impl Core {
    /// For a new, empty file, which the caller stores. `original` is where the file begins.
    pub fn adopt(
        &mut self,
        inode: &mut Inode,
        size: u64,
        holes: &[Hole],
        original: &Original,
    ) -> Result<(), FsError> {
        let (stripe, Some(last_byte)) = (inode.file()?.stripe, size.checked_sub(1)) else { return Ok(()) };
        let count = stripe.segment_at(last_byte).0 + 1;
        let records_bytes = || count as usize * (original.to_bytes().len() + SEGMENT_RECORD_BYTES);
        if size > FILE_SIZE_MAX || count > 1 && records_bytes() > RECORDS_BYTES_MAX {
            return Err(FsError::TooLarge);
        }
        let body = inode.file_mut()?;
        // No drive has heard of the file, so none has to be told.
        (body.size, body.outgrown) = (size, count > 1);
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
            let mut object = Object {
                phase: Phase::Sealed,
                epoch: self.cluster.epoch(),
                length,
                allocated_bytes,
                remote: Some(Remote::imported(Original { offset: range.start, ..original.clone() })),
                ..self.new_object(inode, index)?
            };
            self.attach(inode, index, &mut object)?;
        }
        Ok(())
    }

    /// Stops counting the holes of an imported object that its source did not show, now that a copy takes no more than
    /// `allocated_bytes`. An object that files share stays as it is, since each of them has counted it.
    pub(super) fn discount_holes(
        &mut self,
        object: &mut Object,
        allocated_bytes: u64,
    ) -> Result<(), FsError> {
        let is_imported = matches!(object.sound_site(), Some(Site::Source(_)));
        if !is_imported || object.was_shared || allocated_bytes >= object.allocated_bytes {
            return Ok(());
        }
        let Some(mut inode) = self.surviving(object.home.file)? else { return Ok(()) };
        if self.tables.segment(&inode, object.home.segment)?.is_some_and(|it| it.object.id == object.id) {
            object.allocated_bytes = allocated_bytes;
            self.put_owned(&mut inode, object)?;
            self.tables.put_inode(&inode);
        }
        Ok(())
    }
}
