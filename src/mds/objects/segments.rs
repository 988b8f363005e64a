//! Reading which object each segment of a file has.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use fanfs_layout::SegmentIndex;

use crate::error::FsError;
use crate::schema::{Inode, OBJECTS, Object, SEGMENTS};
use crate::txn::Txn;

/// Up to this many segments, cached point reads beat a scan of the engine.
const POINT_READS_MAX: u32 = 16;

/// A segment, with its object as it was when it was read.
#[derive(Clone, Debug)]
pub struct Segment {
    pub index: SegmentIndex,
    pub object: Arc<Object>,
}

/// Gives the first `limit` of the segments whose index lies in `indexes`.
pub fn segments_in(
    txn: &mut Txn,
    inode: &Inode,
    indexes: Range<u32>,
    limit: usize,
) -> Result<Vec<Segment>, FsError> {
    let indexes = indexes.start..indexes.end.min(inode.file()?.segment_limit);
    let row = |index| SEGMENTS.at((inode.id, SegmentIndex(index)));
    let mut rows = Vec::new();
    if indexes.len() <= POINT_READS_MAX as usize {
        if indexes.len() > 1 {
            txn.preload(indexes.clone().map(row))?;
        }
        for index in indexes {
            rows.extend(txn.get(&row(index))?);
        }
        rows.truncate(limit);
    } else {
        rows = txn.scan(&SEGMENTS.under(inode.id).from(&row(indexes.start)), limit.min(indexes.len()))?;
        rows.retain(|row| row.index.0 < indexes.end);
    }
    if rows.len() > 1 {
        txn.preload(rows.iter().map(|row| OBJECTS.at(row.object)))?;
    }
    rows.into_iter().map(|row| Ok(Segment { index: row.index, object: txn.object(row.object)? })).collect()
}

pub fn segments(txn: &mut Txn, inode: &Inode) -> Result<Vec<Segment>, FsError> {
    segments_in(txn, inode, 0..u32::MAX, usize::MAX)
}

/// Gives the first `limit` segments that touch a range of the file, which is not empty.
pub fn segments_between(
    txn: &mut Txn,
    inode: &Inode,
    range: Range<u64>,
    limit: usize,
) -> Result<Vec<Segment>, FsError> {
    let stripe = inode.file()?.stripe;
    segments_in(
        txn,
        inode,
        stripe.segment_at(range.start).0..stripe.segment_at(range.end - 1).0.saturating_add(1),
        limit,
    )
}

pub fn segment(txn: &mut Txn, inode: &Inode, index: SegmentIndex) -> Result<Option<Segment>, FsError> {
    if index.0 >= inode.file()?.segment_limit {
        return Ok(None);
    }
    txn.get(&SEGMENTS.at((inode.id, index)))?
        .map(|row| Ok(Segment { index, object: txn.object(row.object)? }))
        .transpose()
}

/// Says whether a shared object is still part of the file that it was made for. Then that file decides where it goes,
/// and its snapshots do not.
pub fn is_with_its_maker(txn: &mut Txn, object: &Object) -> Result<bool, FsError> {
    Ok(object.is_shared()
        && txn
            .get(&SEGMENTS.at((object.owner.file, object.owner.segment)))?
            .is_some_and(|row| row.object == object.id))
}

/// Gives at least and at most how many bytes of `range` take space. Where an object's holes lie is not known here.
pub fn stored_within(txn: &mut Txn, inode: &Inode, range: Range<u64>) -> Result<(u64, u64), FsError> {
    let (stripe, mut least, mut most) = (inode.file()?.stripe, 0, 0);
    if range.is_empty() {
        return Ok((0, 0));
    }
    for Segment { index, object } in segments_between(txn, inode, range.clone(), usize::MAX)? {
        let start = stripe.range(index).start;
        let overlap = range.end.min(start + object.length).saturating_sub(range.start.max(start));
        least += overlap.saturating_sub(object.length.saturating_sub(object.allocated_bytes));
        most += overlap.min(object.allocated_bytes);
    }
    Ok((least, most))
}
