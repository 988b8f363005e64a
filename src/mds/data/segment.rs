//! Which object each segment of a file has, and the file's totals that follow from them.

use std::ops::Range;

use fanfs_control::Contents;
use fanfs_layout::{DriveId, FileId, ObjectId, SegmentIndex};
use fanfs_rt::clock;
use fanfs_xdr::xdr_struct;

use super::{Home, Object};
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::{Inode, drop_privileges};
use crate::tables::{Key, Table, Tables};

/// Up to this many segments, cached point reads beat a scan of the engine.
const POINT_READS_MAX: u32 = 16;

xdr_struct! {
    pub struct SegmentRow {
        pub file: FileId,
        pub index: SegmentIndex,
        pub object: ObjectId,
    }
}

#[derive(Clone, Debug)]
pub struct Segment {
    pub index: SegmentIndex,
    pub object: Object,
}

pub fn segment_key(file: FileId, index: SegmentIndex) -> Key {
    Table::Segment.key().number(file.0).number(index.0)
}

impl Inode {
    pub(super) fn home(&self, segment: SegmentIndex) -> Result<Home, FsError> {
        Ok(Home { file: self.id, segment, stripe: self.file()?.stripe })
    }
}

impl Tables {
    fn with_object(&mut self, row: SegmentRow) -> Result<Segment, FsError> {
        Ok(Segment { index: row.index, object: self.referenced_object(row.object)? })
    }

    pub fn segment(&mut self, inode: &Inode, index: SegmentIndex) -> Result<Option<Segment>, FsError> {
        if index.0 >= inode.file()?.segment_limit {
            return Ok(None);
        }
        self.get(&segment_key(inode.id, index))?.map(|row| self.with_object(row)).transpose()
    }

    pub fn segments(&mut self, inode: &Inode) -> Result<Vec<Segment>, FsError> {
        match inode.file()?.segment_limit {
            limit @ ..=POINT_READS_MAX => {
                (0..limit).filter_map(|index| self.segment(inode, SegmentIndex(index)).transpose()).collect()
            }
            _ => {
                let rows = self.all(&Table::Segment.key().number(inode.id.0))?;
                rows.into_iter().map(|row| self.with_object(row)).collect()
            }
        }
    }

    /// The first `limit` segments that touch a range of the file, which is not empty.
    pub(super) fn segments_between(
        &mut self,
        inode: &Inode,
        range: Range<u64>,
        limit: usize,
    ) -> Result<Vec<Segment>, FsError> {
        let stripe = inode.file()?.stripe;
        let (first, last) = (stripe.segment_at(range.start), stripe.segment_at(range.end - 1));
        let limit = limit.min((last.0 - first.0) as usize + 1);
        let rows: Vec<SegmentRow> =
            self.scan(&Table::Segment.key().number(inode.id.0), &segment_key(inode.id, first), limit)?;
        rows.into_iter().filter(|row| row.index <= last).map(|row| self.with_object(row)).collect()
    }
}

/// The callers of all these store the inode.
impl Core {
    fn retotal(
        &mut self,
        inode: &mut Inode,
        old: Option<&Object>,
        new: Option<&Object>,
    ) -> Result<(), FsError> {
        let (file, body) = (inode.id, inode.file_mut()?);
        let allocated = |object: Option<&Object>| object.map_or(0, |object| object.allocated_bytes);
        let unsealed = |object: Option<&Object>| u32::from(object.is_some_and(|object| !object.is_sealed()));
        body.allocated_bytes =
            body.allocated_bytes.saturating_add(allocated(new)).saturating_sub(allocated(old));
        let was_unsealed = body.unsealed_segments > 0;
        body.unsealed_segments = (body.unsealed_segments + unsealed(new)).saturating_sub(unsealed(old));
        let marker = Table::Unsealed.key().number(file.0);
        match (was_unsealed, body.unsealed_segments > 0) {
            (false, true) => {
                self.tables.put(&marker, &file);
                self.activities.begin(file, self.now);
            }
            (true, false) => self.tables.delete(&marker),
            _ => {}
        }
        Ok(())
    }

    /// Gives a segment that is a hole an object, and counts the reference.
    pub(super) fn attach(
        &mut self,
        inode: &mut Inode,
        index: SegmentIndex,
        object: &mut Object,
    ) -> Result<(), FsError> {
        let body = inode.file_mut()?;
        body.segment_limit = body.segment_limit.max(index.0 + 1);
        object.references += 1;
        object.was_shared |= object.is_shared();
        object.want(&body.placement);
        self.tables
            .put(&segment_key(inode.id, index), &SegmentRow { file: inode.id, index, object: object.id });
        self.put_object(object)?;
        self.retotal(inode, None, Some(object))
    }

    /// Makes a segment a hole. The caller sees to its object.
    pub(super) fn detach(&mut self, inode: &mut Inode, segment: &Segment) -> Result<(), FsError> {
        self.tables.delete(&segment_key(inode.id, segment.index));
        self.retotal(inode, Some(&segment.object), None)
    }

    /// Stores an object that only `inode` refers to.
    pub fn put_owned(&mut self, inode: &mut Inode, object: &mut Object) -> Result<(), FsError> {
        let old = self.put_object(object)?;
        self.retotal(inode, old.as_ref(), Some(object))
    }

    /// Takes what a drive said about an unsealed object into its record and its file's attributes.
    pub(super) fn learn(
        &mut self,
        inode: &mut Inode,
        object: &mut Object,
        drive: DriveId,
        contents: &Contents,
    ) -> Result<(), FsError> {
        let body = inode.file_mut()?;
        let start = object.start();
        let end = if contents.length > 0 { start.saturating_add(contents.length) } else { 0 };
        let (is_head, has_grown) =
            (object.replicas.first().is_some_and(|head| head.drive == drive), end > body.size);
        let replica = object.replica_mut(drive).ok_or(FsError::Io)?;
        let now = clock::now();
        let written = replica.note_stamp(contents.written_at, now) || has_grown;
        body.size = body.size.max(end);
        object.length = object.length.max(contents.length);
        object.allocated_bytes = Object::counted_bytes(contents.allocated_bytes, contents.length);
        if written {
            // A drive's stamps stay ahead once a wrong clock has put them there.
            let written_at = contents.written_at.min(now);
            // Another copy's stamp is news even for writes that are known, and must not undo a later utimes.
            if is_head || has_grown || contents.written_at > inode.changed {
                inode.note_modification(written_at);
            } else {
                inode.note_change(written_at);
            }
            if !self.activities.only_root_wrote(inode.id) {
                drop_privileges(inode);
            }
        }
        Ok(())
    }
}
