//! Making a file longer or shorter without writing, and making holes in it.

use std::ops::Range;

use fanfs_control::Action;
use fanfs_layout::{DataHandle, FILE_SIZE_MAX, FileId, SegmentIndex};
use fanfs_rt::clock;

use super::Objects;
use super::segments::{Segment, segment, segments_between, segments_in};
use crate::error::FsError;
use crate::namespace::drop_privileges;
use crate::schema::{Fence, Inode, ReplicaState};

/// How many segments one transaction punches or shares, however many a range has.
pub(super) const SEGMENTS_PER_STEP: usize = 256;

/// Sets the times of a file whose contents this server has changed.
pub fn note_written(inode: &mut Inode, as_root: bool) {
    inode.note_modification(clock::now());
    if !as_root {
        drop_privileges(inode);
    }
}

impl Objects<'_, '_> {
    /// Waits until the first segment's drives know that the file may end beyond its object. Otherwise they would end
    /// an O_DIRECT read there.
    pub(super) fn mark_first_not_last(&mut self, file: FileId) -> Result<(), FsError> {
        let inode = self.txn.inode(file)?;
        let first = segment(self.txn, &inode, SegmentIndex::FIRST)?.map(|first| first.object.id);
        if !inode.file()?.first_is_not_last {
            self.txn.file_mut(file)?.first_is_not_last = true;
            if let Some(first) = first {
                self.update(first, |it| {
                    for drive in it.object.drives(ReplicaState::Current) {
                        it.fence(drive, Action::MarkNotLast);
                    }
                })?;
            }
        }
        let Some(first) = first else { return Ok(()) };
        let first = self.txn.object(first)?;
        self.await_fences(&first.fences)
    }

    /// Sets the size of a file whose attributes were just refreshed, which a `size` of zero does not need. The reply
    /// must wait until the fences are in force.
    pub fn resize(&mut self, file: FileId, size: u64) -> Result<Vec<Fence>, FsError> {
        let inode = self.txn.inode_for_update(file)?;
        let (old_size, mut fences) = (inode.file()?.size, Vec::new());
        if size > FILE_SIZE_MAX {
            return Err(FsError::TooLarge);
        } else if size > old_size {
            self.mark_first_not_last(file)?;
        } else if size < old_size || size == 0 {
            fences = self.truncate(&inode, size)?;
        }
        self.txn.file_mut(file)?.size = size;
        self.note_contents_set(file).map(|()| fences)
    }

    /// Drops what lies beyond `size`.
    pub fn truncate(&mut self, inode: &Inode, size: u64) -> Result<Vec<Fence>, FsError> {
        let (file, stripe, mut fences) = (inode.id, inode.file()?.stripe, Vec::new());
        // The segment that keeps a part comes first, so nothing has changed yet if it has to wait for a private copy.
        for segment in segments_in(self.txn, inode, stripe.segment_at(size).0..u32::MAX, usize::MAX)? {
            let length = size.saturating_sub(stripe.range(segment.index).start);
            if length == 0 {
                fences.extend(self.let_go(file, &segment)?);
            } else if !(segment.object.is_sealed() && segment.object.length <= length) {
                let object = self.own_to_alter(file, &segment)?;
                fences.extend(self.update(object, |it| it.begin_seal(Action::Truncate { length }))?);
            }
        }
        let body = self.txn.file_mut(file)?;
        body.segment_limit =
            body.segment_limit.min(size.checked_sub(1).map_or(0, |last| stripe.segment_at(last).0 + 1));
        body.first_is_not_last &= size > 0;
        Ok(fences)
    }

    /// Punches the first segments of `range`, and says how far that reaches.
    pub fn punch(
        &mut self,
        file: FileId,
        range: Range<u64>,
        as_root: bool,
    ) -> Result<(u64, Vec<Fence>), FsError> {
        let inode = self.txn.inode_for_update(file)?;
        // Deleting a segment that reaches beyond the size could lose the size that a write has just set.
        let (stripe, end) = (inode.file()?.stripe, range.end.min(inode.size()));
        if range.start >= end {
            return Ok((range.end, Vec::new()));
        }
        let segments = segments_between(self.txn, &inode, range.start..end, SEGMENTS_PER_STEP)?;
        let reached =
            segments.get(SEGMENTS_PER_STEP - 1).map_or(range.end, |last| stripe.range(last.index).end);
        let (mut emptied, mut punched, mut fences) = (Vec::new(), Vec::new(), Vec::new());
        for segment in segments {
            let whole = stripe.range(segment.index);
            let (from, to) = (range.start.saturating_sub(whole.start), end.min(whole.end) - whole.start);
            let length_max =
                if segment.object.is_sealed() { segment.object.length } else { whole.end - whole.start };
            if from == 0 && to >= length_max {
                emptied.push(segment);
            } else if from < length_max {
                punched.push((
                    self.own_to_alter(file, &segment)?,
                    Action::Punch { offset: from, length: to - from },
                ));
            }
        }
        for segment in emptied {
            fences.extend(self.let_go(file, &segment)?);
        }
        for (object, action) in punched {
            fences.extend(self.update(object, |it| it.begin_seal(action))?);
        }
        note_written(self.txn.inode_mut(file)?, as_root);
        Ok((reached, fences))
    }

    /// Notes that the object behind `handle` is durable and allocated up to the file offset `end`.
    pub fn note_reserved(&mut self, handle: &DataHandle, end: u64) -> Result<(), FsError> {
        let (inode, length) = (self.txn.inode(handle.file)?, end - handle.range().start);
        // After a later intent it may be shorter again.
        let is_unchanged =
            |old: &Segment| Some(old.object.id) == handle.object && old.object.epoch <= handle.epoch;
        let Some(Segment { object, .. }) = segment(self.txn, &inode, handle.segment)?.filter(is_unchanged)
        else {
            return Ok(());
        };
        self.update(object.id, |it| {
            it.object.reserved_length = it.object.reserved_length.max(length);
            for replica in &mut it.object.replicas.0 {
                replica.stored_length = replica.stored_length.max(length);
            }
        })
    }
}
