//! Giving out the handle to a segment, for a layout or for I/O by proxy.

use super::segment::{Phase, Segment};
use crate::control::Action;
use crate::layout::{DataHandle, Epoch, FILE_SIZE_MAX, Rights, SegmentIndex, Timestamp};
use crate::mds::cluster::{Address, NodeId};
use crate::mds::core::Core;
use crate::mds::error::FsError;
use crate::mds::namespace::Inode;

/// How many segments a sequential writer gets placed in one commit.
const SEGMENTS_AHEAD: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write { as_root: bool },
}

#[derive(Clone, Copy, Debug)]
pub struct Grant {
    pub handle: DataHandle,
    pub node: NodeId,
    pub address: Address,
}

impl Core {
    /// A handle to the segment that holds `offset`. No data server is called: its object appears
    /// with the first WRITE.
    pub fn grant(&mut self, mut inode: Inode, offset: u64, access: Access) -> Result<Grant, FsError> {
        let stripe = inode.file()?.stripe;
        let index = stripe.segment_at(offset);
        let mut segment = self.tables.segment(&inode, index)?;
        if let Some(segment) = &segment {
            self.cluster.server_of(segment.drive, self.now)?;
            if segment.pending {
                return Err(FsError::Wait);
            }
            if self.lost.contains(&segment.object) {
                return Err(FsError::Io);
            }
        }
        let mut rights = Rights::empty();
        if let Access::Write { as_root } = access {
            if offset >= FILE_SIZE_MAX {
                return Err(FsError::TooLarge);
            }
            let is_reserved =
                segment.is_some_and(|old| offset - stripe.range(index).start < old.reservation());
            segment = Some(self.open_segment(&mut inode, index, segment, is_reserved)?);
            rights.set(Rights::RESERVED, is_reserved);
            self.activities.note_writer(inode.id, as_root);
            self.activities.note_written(inode.id, self.now);
            rights |= Rights::WRITE;
        }
        let body = inode.file()?;
        let reaches_end = segment.is_some_and(|segment| segment.length >= body.size);
        rights.set(Rights::ENDS_FILE, index == SegmentIndex::FIRST && !body.outgrown && reaches_end);
        let drive = match segment {
            Some(segment) => segment.drive,
            None => self.cluster.place(inode.id, index, 0, self.now)?,
        };
        let (node, address) = self.cluster.server_of(drive, self.now)?;
        let handle = DataHandle {
            file: inode.id,
            segment: index,
            stripe,
            object: segment.map(|segment| segment.object),
            drive,
            epoch: self.cluster.epoch(),
            rights,
            stored_length: segment.map_or(0, |segment| segment.stored_length),
        };
        Ok(Grant { handle, node, address })
    }

    fn open_segment(
        &mut self,
        inode: &mut Inode,
        index: SegmentIndex,
        old: Option<Segment>,
        is_reserved: bool,
    ) -> Result<Segment, FsError> {
        if index != SegmentIndex::FIRST {
            self.outgrow(inode)?;
        }
        let opened = match old {
            // Perhaps it was only placed. If so, sealing drops it and the retry finds a drive with room.
            Some(old) if self.cluster.is_full(old.drive) && !old.is_sealed() && old.length == 0 => {
                self.intend(inode, &old, Action::Seal)?;
                self.tables.put_inode(inode);
                return Err(FsError::Wait);
            }
            // A client retries a data server's NOSPC for ever; only this ends it.
            Some(old) if self.cluster.is_full(old.drive) && !is_reserved => return Err(FsError::NoSpace),
            Some(old) if old.phase == Phase::Open => return Ok(old),
            Some(old) => {
                let old = self.own(inode, old)?;
                let opened = Segment { phase: Phase::Open, ..old };
                self.set_segment(inode, Some(&old), Some(&opened))?;
                opened
            }
            None => {
                self.tables.check_room()?;
                let placed = self.place_segment(inode, index)?;
                self.place_ahead(inode, index)?;
                placed
            }
        };
        self.tables.put_inode(inode);
        Ok(opened)
    }

    fn place_segment(&mut self, inode: &mut Inode, index: SegmentIndex) -> Result<Segment, FsError> {
        let range = inode.file()?.stripe.range(index);
        let segment = Segment {
            index,
            drive: self.cluster.place(inode.id, index, range.end - range.start, self.now)?,
            object: self.tables.new_object_id()?,
            phase: Phase::Open,
            epoch: Epoch::default(),
            pending: false,
            shared: false,
            length: 0,
            stored_length: 0,
            allocated_bytes: 0,
            reserved_length: 0,
            written_at: Timestamp::default(),
        };
        self.set_segment(inode, None, Some(&segment))?;
        Ok(segment)
    }

    /// Only at the file's end and behind a segment in use: elsewhere the writer is not sequential.
    fn place_ahead(&mut self, inode: &mut Inode, index: SegmentIndex) -> Result<(), FsError> {
        let body = inode.file()?;
        let limit = body.stripe.segment_at(FILE_SIZE_MAX).0.min(index.0 + SEGMENTS_AHEAD);
        let Some(previous) = index.0.checked_sub(1).filter(|_| body.segment_limit == index.0 + 1) else {
            return Ok(());
        };
        if self.tables.segment(inode, SegmentIndex(previous))?.is_some() {
            (index.0 + 1..limit)
                .try_for_each(|ahead| self.place_segment(inode, SegmentIndex(ahead)).map(drop))?;
        }
        Ok(())
    }
}
