//! Finding holes, making them and filling them in advance.

use std::ops::Range;

use fanfs_control::{DsTask, Outcome, Sought};
use fanfs_layout::{FILE_SIZE_MAX, FileId};

use super::DataPath;
use crate::error::FsError;
use crate::fs::Tx;
use crate::objects::{Access, segments_between};

fn check_allocatable(tx: &mut Tx, file: FileId, length: u64) -> Result<(), FsError> {
    let inode = tx.inode(file)?;
    let body = inode.file()?;
    let needed = length.saturating_sub(body.allocated_bytes).saturating_mul(body.placement.min_copies.into());
    match tx.cluster().space().capacity() {
        capacity if capacity.total_bytes == 0 => Err(FsError::Wait),
        capacity if needed > capacity.free_bytes => Err(FsError::NoSpace),
        _ => Ok(()),
    }
}

impl DataPath {
    /// Gives the first such offset from `offset` on, if the segment that holds `offset` has one.
    pub(super) async fn seek_in_segment(
        &self,
        file: FileId,
        offset: u64,
        sought: Sought,
    ) -> Result<Option<u64>, FsError> {
        self.insist(|| async {
            let handle = self.fs.attempt(|tx| tx.grant(file, offset, Access::READ)).await?.first().handle;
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

    /// Gives the first such offset from `offset` on and below the file's size, and that size.
    pub async fn seek(
        &self,
        file: FileId,
        mut offset: u64,
        sought: Sought,
    ) -> Result<(Option<u64>, u64), FsError> {
        self.refresh(file).await?;
        let inode = self.fs.commit(|tx| tx.inode(file)).await?;
        let (size, stripe) = (inode.size(), inode.file()?.stripe);
        while offset < size {
            if sought == Sought::Data {
                let next = self.fs.commit(|tx| segments_between(tx, &inode, offset..size, 1)).await?;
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
        self.fs.commit(|tx| check_allocatable(tx, file, range.end - range.start)).await?;
        let mut offset = range.start;
        while offset < range.end {
            let attempt = || async move {
                // By the last byte, since the first may lie in what is set aside already, even on a full drive.
                let grant = |tx: &mut Tx| {
                    let stripe = tx.inode(file)?.file()?.stripe;
                    let end = stripe.range(stripe.segment_at(offset)).end.min(range.end);
                    tx.grant(file, end - 1, Access::write(as_root))
                };
                let grant = self.fs.commit(grant).await?;
                let head = grant.first().handle;
                let length = head.range().end.min(range.end) - offset;
                self.on_every_replica(&grant, |handle| self.set_aside(handle, offset, length)).await?;
                self.fs.commit(|tx| tx.objects().note_reserved(&head, offset + length)).await.map(|()| length)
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
            let (reached, fences) = self.fs.commit(|tx| tx.punch(file, range.clone(), as_root)).await?;
            self.fs.wait_for(&fences).await;
            range.start = reached;
        }
        Ok(())
    }
}
