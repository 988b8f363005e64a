//! Giving an imported file its segments, whose bytes stay in the source.

use super::{Object, Phase, Remote};
use crate::control::Original;
use crate::layout::{FILE_SIZE_MAX, SegmentIndex};
use crate::mds::core::Core;
use crate::mds::error::FsError;
use crate::mds::namespace::Inode;
use crate::xdr::Xdr;

/// Each of a file's objects repeats its path, and all of them must fit one unit of the store.
const RECORDS_BYTES_MAX: usize = 2_500_000;
/// What a segment takes in the store besides that.
const SEGMENT_RECORD_BYTES: usize = 400;

impl Core {
    /// For a new, empty file, which the caller stores. `original` is where the file begins.
    pub fn adopt(&mut self, inode: &mut Inode, size: u64, original: &Original) -> Result<(), FsError> {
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
            let mut object = Object {
                phase: Phase::Sealed,
                epoch: self.cluster.epoch(),
                length,
                allocated_bytes: length,
                remote: Some(Remote::imported(Original { offset: range.start, ..original.clone() })),
                ..self.new_object(inode, index)?
            };
            self.attach(inode, index, &mut object)?;
        }
        Ok(())
    }
}
