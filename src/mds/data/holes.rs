//! Finding holes, making them and filling them in advance.

use std::ops::Range;

use super::Access;
use super::segment::Segment;
use crate::clock;
use crate::control::{Action, Errand, Outcome, Sought};
use crate::layout::{DataHandle, FILE_SIZE_MAX, FileId};
use crate::mds::MetadataServer;
use crate::mds::cluster::Fence;
use crate::mds::core::Core;
use crate::mds::error::FsError;
use crate::mds::namespace::{Inode, drop_privileges};

/// Keeps a transaction short, however many segments a range has.
pub(super) const SEGMENTS_PER_STEP: usize = 256;

pub(super) fn note_written(inode: &mut Inode, as_root: bool) {
    inode.note_modification(clock::now());
    if !as_root {
        drop_privileges(inode);
    }
}

impl Core {
    /// Punches the first segments of `range`, and says how far that reaches.
    fn punch(
        &mut self,
        file: FileId,
        range: Range<u64>,
        as_root: bool,
    ) -> Result<(u64, Vec<Fence>), FsError> {
        let mut inode = self.tables.inode(file)?;
        // Deleting a segment that reaches beyond the size could lose the size that a write has just set.
        let (stripe, end) = (inode.file()?.stripe, range.end.min(inode.size()));
        if range.start >= end {
            return Ok((range.end, Vec::new()));
        }
        let segments = self.tables.segments_between(&inode, range.start..end, SEGMENTS_PER_STEP)?;
        let reached =
            segments.get(SEGMENTS_PER_STEP - 1).map_or(range.end, |last| stripe.range(last.index).end);
        let mut plan = Vec::new();
        for segment in segments {
            let whole = stripe.range(segment.index);
            let (from, to) = (range.start.saturating_sub(whole.start), end.min(whole.end) - whole.start);
            let length_max = if segment.is_sealed() { segment.length } else { whole.end - whole.start };
            if from == 0 && to >= length_max {
                plan.push((segment, Action::Delete));
            } else if from < length_max {
                plan.push((
                    self.own(&mut inode, segment)?,
                    Action::Punch { offset: from, length: to - from },
                ));
            }
        }
        let fences = plan.iter().map(|(segment, action)| self.intend(&mut inode, segment, *action));
        let fences = fences.collect::<Result<_, _>>()?;
        note_written(&mut inode, as_root);
        self.tables.put_inode(&inode);
        Ok((reached, fences))
    }

    /// The object behind `handle` is durable and allocated up to the file offset `end`.
    fn note_reserved(&mut self, handle: &DataHandle, end: u64) -> Result<(), FsError> {
        let mut inode = self.tables.inode(handle.file)?;
        // After a later intent it may be shorter again.
        let is_unchanged = |old: &Segment| Some(old.object) == handle.object && old.epoch <= handle.epoch;
        let Some(old) = self.tables.segment(&inode, handle.segment)?.filter(is_unchanged) else {
            return Ok(());
        };
        let reserved_length = old.reserved_length.max(end - handle.range().start);
        let new = Segment { reserved_length, stored_length: old.stored_length.max(reserved_length), ..old };
        self.set_segment(&mut inode, Some(&old), Some(&new))
    }

    fn check_allocatable(&mut self, file: FileId, length: u64) -> Result<(), FsError> {
        let needed = length.saturating_sub(self.tables.inode(file)?.file()?.allocated_bytes);
        match self.cluster.capacity(self.now) {
            capacity if capacity.total_bytes == 0 => Err(FsError::Wait),
            capacity if needed > capacity.free_bytes => Err(FsError::NoSpace),
            _ => Ok(()),
        }
    }
}

impl MetadataServer {
    /// The first such offset from `offset` on, if the segment that holds `offset` has one.
    pub(super) async fn seek_in_segment(
        &self,
        file: FileId,
        offset: u64,
        sought: Sought,
    ) -> Result<Option<u64>, FsError> {
        self.insist(|| async {
            let (grant, link) = self.transact(|core| core.reach(file, offset, Access::Read)).0?;
            if grant.handle.object.is_none() {
                return Ok((sought == Sought::Hole).then_some(offset));
            }
            match self
                .send(&link, &Errand::Seek { from: self.position(grant.handle, offset), sought })
                .await?
            {
                Outcome::Found(at) => Ok(at.filter(|at| (offset..grant.handle.range().end).contains(at))),
                _ => Err(FsError::Io),
            }
        })
        .await
    }

    /// The first such offset from `offset` on and below the file's size, and that size.
    pub async fn seek(
        &self,
        file: FileId,
        mut offset: u64,
        sought: Sought,
    ) -> Result<(Option<u64>, u64), FsError> {
        self.refresh(file).await?;
        let inode = self.durably(|core| core.tables.inode(file)).await?;
        let (size, stripe) = (inode.size(), inode.file()?.stripe);
        while offset < size {
            if sought == Sought::Data {
                let next = self.durably(|core| core.tables.segments_between(&inode, offset..size, 1)).await?;
                let Some(next) = next.first() else { break };
                offset = offset.max(stripe.range(next.index).start);
            }
            match self.seek_in_segment(file, offset, sought).await? {
                Some(at) => return Ok(((at < size).then_some(at), size)),
                None => offset = stripe.range(stripe.segment_at(offset)).end,
            }
        }
        Ok((None, size))
    }

    /// The objects grow to the end of `range`, and the file's size follows as it does after a write.
    pub async fn allocate(&self, file: FileId, range: Range<u64>, as_root: bool) -> Result<(), FsError> {
        if range.end > FILE_SIZE_MAX {
            return Err(FsError::TooLarge);
        }
        self.refresh(file).await?;
        self.durably(|core| core.check_allocatable(file, range.end - range.start)).await?;
        let mut offset = range.start;
        while offset < range.end {
            let attempt = || async move {
                let (grant, link) =
                    self.durably(|core| core.reach(file, offset, Access::Write { as_root })).await?;
                let length = grant.handle.range().end.min(range.end) - offset;
                let errand = Errand::Allocate { at: self.position(grant.handle, offset), length };
                self.store_in(file, &link, &errand).await?;
                self.durably(|core| core.note_reserved(&grant.handle, offset + length)).await.map(|()| length)
            };
            offset += self.insist(attempt).await?;
        }
        self.refresh(file).await
    }

    /// Makes `range` a hole, as far as it lies within a file that was just refreshed.
    pub async fn deallocate(
        &self,
        file: FileId,
        mut range: Range<u64>,
        as_root: bool,
    ) -> Result<(), FsError> {
        while !range.is_empty() {
            let (reached, fences) = self.durably(|core| core.punch(file, range.clone(), as_root)).await?;
            self.wait_for(&fences).await;
            range.start = reached;
        }
        Ok(())
    }
}
