//! The record of one segment, and the only ways in which it changes.

use std::ops::Range;

use tracing::error;

use crate::control::{Action, ObjectRef, ObjectState};
use crate::layout::{DriveId, Epoch, FileId, ObjectId, SegmentIndex, Timestamp};
use crate::mds::cluster::Fence;
use crate::mds::core::Core;
use crate::mds::error::FsError;
use crate::mds::namespace::{Inode, drop_privileges};
use crate::mds::tables::{Key, Table, Tables};
use crate::xdr::{xdr_enum, xdr_struct};

/// Up to this many segments, cached point reads beat a scan of the engine.
const POINT_READS_MAX: u32 = 16;
/// Beyond it a loss is still logged and still an error to the reader, but is found afresh each time.
const LOST_OBJECTS_MAX: usize = 1 << 20;

xdr_enum! {
    pub enum Phase {
        Open = 0,
        /// Its writers are being fenced.
        Sealing = 1,
        Sealed = 2,
    }
}

xdr_struct! {
    #[derive(Copy)]
    pub struct Segment {
        pub index: SegmentIndex,
        pub object: ObjectId,
        pub drive: DriveId,
        pub phase: Phase,
        /// That of its last intent.
        pub epoch: Epoch,
        /// The drive has yet to acknowledge that intent.
        pub pending: bool,
        /// The object has a count of references, and must not change.
        pub shared: bool,
        /// The object's length, as last heard.
        pub length: u64,
        /// How much of that is known to be durable: the length at the last seal.
        pub stored_length: u64,
        pub allocated_bytes: u64,
        /// Where the last range that ALLOCATE set aside ends. Never above `stored_length`.
        pub reserved_length: u64,
        /// The drive's last stamp that the file's times reflect.
        pub written_at: Timestamp,
    }
}

impl Segment {
    pub fn is_sealed(&self) -> bool {
        self.phase == Phase::Sealed
    }

    /// How much of the object's start may be written even if its drive is full.
    pub(super) fn reservation(&self) -> u64 {
        if !self.shared && self.allocated_bytes >= self.length { self.reserved_length } else { 0 }
    }

    pub fn target(&self) -> ObjectRef {
        ObjectRef { object: self.object, stored_length: self.stored_length }
    }

    pub fn pending_fence(&self) -> Option<Fence> {
        self.pending.then_some(Fence { drive: self.drive, epoch: self.epoch })
    }
}

fn segment_key(file: FileId, index: SegmentIndex) -> Key {
    Table::Segment.key().number(file.0).number(index.0)
}

impl Tables {
    pub fn segment(&mut self, inode: &Inode, index: SegmentIndex) -> Result<Option<Segment>, FsError> {
        if index.0 < inode.file()?.segment_limit { self.get(&segment_key(inode.id, index)) } else { Ok(None) }
    }

    pub fn segments(&mut self, inode: &Inode) -> Result<Vec<Segment>, FsError> {
        match inode.file()?.segment_limit {
            limit @ ..=POINT_READS_MAX => {
                (0..limit).filter_map(|index| self.segment(inode, SegmentIndex(index)).transpose()).collect()
            }
            _ => self.all(&Table::Segment.key().number(inode.id.0)),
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
        let mut segments: Vec<Segment> =
            self.scan(&Table::Segment.key().number(inode.id.0), &segment_key(inode.id, first), limit)?;
        segments.retain(|segment| segment.index <= last);
        Ok(segments)
    }

    pub fn drive_usage(&mut self, drive: DriveId) -> Result<u64, FsError> {
        Ok(self.get(&Table::DriveUsage.key().number(drive.0))?.unwrap_or(0))
    }

    pub(super) fn count_usage(&mut self, drive: DriveId, before: u64, after: u64) -> Result<(), FsError> {
        if before != after {
            let usage = self.drive_usage(drive)?.saturating_add(after).saturating_sub(before);
            self.put(&Table::DriveUsage.key().number(drive.0), &usage);
        }
        Ok(())
    }
}

impl Core {
    /// Stores, replaces or removes a segment, and keeps every total that depends on it. The caller
    /// stores the inode.
    pub(super) fn set_segment(
        &mut self,
        inode: &mut Inode,
        old: Option<&Segment>,
        new: Option<&Segment>,
    ) -> Result<(), FsError> {
        let Some(&Segment { index, drive, .. }) = new.or(old) else { return Ok(()) };
        let file = inode.id;
        let body = inode.file_mut()?;
        let allocated = |segment: Option<&Segment>| segment.map_or(0, |segment| segment.allocated_bytes);
        let unsealed =
            |segment: Option<&Segment>| u32::from(segment.is_some_and(|segment| !segment.is_sealed()));
        let own = |segment: Option<&Segment>| allocated(segment.filter(|segment| !segment.shared));
        self.tables.count_usage(drive, own(old), own(new))?;
        body.allocated_bytes =
            body.allocated_bytes.saturating_add(allocated(new)).saturating_sub(allocated(old));

        let was_unsealed = body.unsealed_segments > 0;
        body.unsealed_segments = body.unsealed_segments + unsealed(new) - unsealed(old);
        let marker = Table::Unsealed.key().number(file.0);
        match (was_unsealed, body.unsealed_segments > 0) {
            (false, true) => {
                self.tables.put(&marker, &file);
                self.activities.begin(file, self.now);
            }
            (true, false) => self.tables.delete(&marker),
            _ => {}
        }
        match new {
            Some(segment) => {
                body.segment_limit = body.segment_limit.max(index.0 + 1);
                self.tables.put(&segment_key(file, index), segment);
            }
            None => self.tables.delete(&segment_key(file, index)),
        }
        Ok(())
    }

    /// Records an intent on a segment's object. Before a cut or a punch the caller must [`Self::own`] it.
    /// The caller stores the inode.
    pub(super) fn intend(
        &mut self,
        inode: &mut Inode,
        old: &Segment,
        action: Action,
    ) -> Result<Fence, FsError> {
        let is_removed = action == Action::Delete;
        let old = &if is_removed { self.own_if_last(inode, *old)? } else { *old };
        let action = if is_removed && old.shared { Action::Release } else { action };
        let mut new = Segment { pending: true, ..*old };
        if let Action::Cut { length } = action {
            new.length = new.length.min(length);
            new.stored_length = new.stored_length.min(length);
            new.reserved_length = new.reserved_length.min(length);
        }
        if action != Action::Outgrow && old.phase == Phase::Open {
            new.phase = Phase::Sealing;
        }
        let fence =
            self.cluster.queue(&mut self.tables, old.drive, (inode.id, old.index), new.target(), action);
        new.epoch = fence.epoch;
        if action != Action::Outgrow {
            self.state.recall_write_layouts(inode.id, self.now);
        }
        if action == Action::Delete {
            self.lost.remove(&old.object);
        }
        self.set_segment(inode, Some(old), (!is_removed).then_some(&new))?;
        Ok(fence)
    }

    /// Takes what a drive said about an object into its segment and the file's attributes.
    pub(super) fn learn(
        &mut self,
        inode: &mut Inode,
        segment: &mut Segment,
        state: ObjectState,
    ) -> Result<(), FsError> {
        let start = inode.file()?.stripe.range(segment.index).start;
        if state == ObjectState::Lost {
            if self.lost.len() >= LOST_OBJECTS_MAX || self.lost.insert(segment.object) {
                let (drive, object) = (segment.drive.0, segment.object);
                error!(inode = inode.id.0, offset = start, drive, %object, "data is lost: its object is missing or damaged");
            }
            // So that it can never pass for a segment that was not written.
            segment.stored_length = segment.stored_length.max(segment.length).max(1);
            return Ok(());
        }
        self.lost.remove(&segment.object);
        let ObjectState::Present(contents) = state else { return Ok(()) };
        let body = inode.file_mut()?;
        let end = if contents.length > 0 { start.saturating_add(contents.length) } else { 0 };
        let written = contents.written_at > segment.written_at || end > body.size;
        body.size = body.size.max(end);
        segment.length = segment.length.max(contents.length);
        segment.allocated_bytes = contents.allocated_bytes;
        segment.written_at = segment.written_at.max(contents.written_at);
        if written {
            inode.note_modification(contents.written_at);
            if !self.activities.only_root_wrote(inode.id) {
                drop_privileges(inode);
            }
        }
        Ok(())
    }
}
