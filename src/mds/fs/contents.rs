//! Changing a file's bytes and size, with what policies and snapshots have to say to that.

use std::ops::Range;

use fanfs_control::policy::{Read, TimedRead};
use fanfs_layout::FileId;
use fanfs_rt::clock;

use super::FileSystem;
use super::transaction::Tx;
use crate::error::FsError;
use crate::objects::{Access, Grant, Transfer, note_written, stored_within};
use crate::quota::{Reservation, growth};
use crate::schema::{Fence, Inode};
use crate::txn::Retry;

impl Tx<'_, '_> {
    /// Says whether the inode's size and times include every write that a client has finished.
    pub fn is_current(&mut self, inode: &Inode) -> Result<bool, FsError> {
        Ok(!inode.is_unsealed()
            || !self.state().may_be_written(inode.id)?
                && self.fs.objects.activities().asked_since_written(inode.id))
    }

    /// Fails while the file may go on in an open segment whose drives have all failed.
    pub fn check_end_is_known(&mut self, inode: &Inode) -> Result<(), FsError> {
        if self.is_current(inode)? { Ok(()) } else { self.objects().check_end_is_known(inode) }
    }

    fn check_not_paused(&mut self, file: FileId) -> Result<(), FsError> {
        self.fs.snapshots.check_not_paused(self.txn, file)
    }

    /// Gives handles to the segment that holds `offset`.
    pub fn grant(&mut self, file: FileId, offset: u64, access: Access) -> Result<Grant, FsError> {
        if access.writes() {
            if self.fs.policies.note_writing(self.txn, file)? {
                self.review(file, false)?;
            }
            self.check_not_paused(file)?;
        }
        self.objects().grant(file, offset, access)
    }

    /// Sets the size of a file whose attributes were just refreshed, which a `size` of zero does not need. The reply
    /// must wait until the fences are in force.
    pub fn truncate(&mut self, file: FileId, size: u64, as_root: bool) -> Result<Vec<Fence>, FsError> {
        if (1..self.inode_for_update(file)?.size()).contains(&size) {
            self.check_not_paused(file)?;
        }
        let fences = self.objects().resize(file, size)?;
        note_written(self.inode_mut(file)?, as_root);
        Ok(fences)
    }

    /// Punches the first segments of `range`, and says how far that reaches.
    pub fn punch(
        &mut self,
        file: FileId,
        range: Range<u64>,
        as_root: bool,
    ) -> Result<(u64, Vec<Fence>), FsError> {
        self.check_not_paused(file)?;
        self.objects().punch(file, range, as_root)
    }

    /// Counts a read that a data server has reported.
    pub fn note_read(
        &mut self,
        TimedRead { read: Read { file, object, drive }, at }: TimedRead,
    ) -> Result<(), FsError> {
        self.fs.policies.note_read(self.txn, file, Some(at.min(clock::now())))?;
        let Some(object) = object.map(|object| self.find_object(object)).transpose()?.flatten() else {
            return Ok(());
        };
        if object.is_shared() && object.owner.file != file {
            self.fs.policies.note_read(self.txn, object.owner.file, None)?;
        }
        self.objects().note_read(object.id, drive)
    }
}

impl FileSystem {
    /// Sets room aside under the file's quotas for an allocation of `range`.
    pub async fn reserve_allocation(
        &self,
        file: FileId,
        range: Range<u64>,
    ) -> Result<Reservation<'_>, FsError> {
        let reserve = self.run(Retry::Briefly, |tx| {
            let inode = tx.inode(file)?;
            self.quotas.reserve(tx, &inode, |txn| growth(txn, &inode, range.clone()))
        });
        reserve.await.provisional()
    }

    pub async fn reserve_transfer(&self, transfer: Transfer) -> Result<Reservation<'_>, FsError> {
        let Transfer { source_offset: from, target_offset: to, length, .. } = transfer;
        let reserve = self.run(Retry::Briefly, |tx| {
            let (source, target) = (tx.inode(transfer.source)?, tx.inode(transfer.target)?);
            self.quotas.reserve(tx, &target, |txn| {
                let (_, brought) = stored_within(txn, &source, from..from + length)?;
                Ok(brought.saturating_sub(stored_within(txn, &target, to..to + length)?.0))
            })
        });
        reserve.await.provisional()
    }
}
