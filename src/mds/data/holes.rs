//! Finding holes, making them and filling them in advance.

use std::ops::Range;

use fanfs_control::{Action, DsTask, Outcome, Sought};
use fanfs_layout::{DataHandle, FILE_SIZE_MAX, FileId};
use fanfs_rt::clock;

use super::{Access, Segment};
use crate::MetadataServer;
use crate::cluster::Fence;
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::{Inode, drop_privileges};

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
        let (mut emptied, mut punched) = (Vec::new(), Vec::new());
        for segment in segments {
            let whole = stripe.range(segment.index);
            let (from, to) = (range.start.saturating_sub(whole.start), end.min(whole.end) - whole.start);
            let length_max =
                if segment.object.is_sealed() { segment.object.length } else { whole.end - whole.start };
            if from == 0 && to >= length_max {
                emptied.push(segment);
            } else if from < length_max {
                punched.push((
                    self.own_to_alter(&inode, segment)?,
                    Action::Punch { offset: from, length: to - from },
                ));
            }
        }
        let mut fences = Vec::new();
        for segment in emptied {
            fences.extend(self.let_go(&mut inode, &segment)?);
        }
        for (object, action) in punched {
            fences.extend(self.alter(&mut inode, object, action)?);
        }
        note_written(&mut inode, as_root);
        self.tables.put_inode(&inode);
        Ok((reached, fences))
    }

    /// The object behind `handle` is durable and allocated up to the file offset `end`.
    fn note_reserved(&mut self, handle: &DataHandle, end: u64) -> Result<(), FsError> {
        let inode = self.tables.inode(handle.file)?;
        // After a later intent it may be shorter again.
        let is_unchanged =
            |old: &Segment| Some(old.object.id) == handle.object && old.object.epoch <= handle.epoch;
        let Some(Segment { mut object, .. }) =
            self.tables.segment(&inode, handle.segment)?.filter(is_unchanged)
        else {
            return Ok(());
        };
        let length = end - handle.range().start;
        object.reserved_length = object.reserved_length.max(length);
        object
            .replicas
            .0
            .iter_mut()
            .for_each(|replica| replica.stored_length = replica.stored_length.max(length));
        self.put_object(&mut object).map(drop)
    }

    fn check_allocatable(&mut self, file: FileId, length: u64) -> Result<(), FsError> {
        let inode = self.tables.inode(file)?;
        let body = inode.file()?;
        let needed =
            length.saturating_sub(body.allocated_bytes).saturating_mul(body.placement.min_copies.into());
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
            let handle = self.transact(|core| core.grant_at(file, offset, Access::READ)).0?.first().handle;
            if handle.object.is_none() {
                return Ok((sought == Sought::Hole).then_some(offset));
            }
            match self.send(&[handle], &DsTask::Seek { from: self.position(handle, offset), sought }).await? {
                Outcome::Found(at) => Ok(at.filter(|at| (offset..handle.range().end).contains(at))),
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
                // By the last byte, since the first may lie in what is set aside already, even on a full drive.
                let grant = |core: &mut Core| {
                    let stripe = core.tables.inode(file)?.file()?.stripe;
                    let end = stripe.range(stripe.segment_at(offset)).end.min(range.end);
                    core.grant_at(file, end - 1, Access::write(as_root))
                };
                let grant = self.durably(grant).await?;
                let head = grant.first().handle;
                let length = head.range().end.min(range.end) - offset;
                self.on_every_copy(&grant, |handle| self.set_aside(handle, offset, length)).await?;
                self.durably(|core| core.note_reserved(&head, offset + length)).await.map(|()| length)
            };
            offset += self.insist_on_room(attempt).await?;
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
