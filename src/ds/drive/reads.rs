//! Reads. Every byte is checked against its checksum each time that it is read, also from the page cache.

use std::ops::Range;

use fanfs_layout::ObjectId;
use fanfs_rpc::Piped;

use super::sums::{BLOCK_BYTES, Source, Sum, blocks_of, bytes_of};
use super::{Drive, DriveError, Found, Ticket};
use crate::disk::{Disk, IfMissing};

impl<D: Disk> Drive<D> {
    /// Finds the object for a READ, as the first half of that.
    pub async fn find(&self, ticket: Ticket) -> Result<Found<D::File>, DriveError> {
        let found = self.look_up(ticket.target()).await;
        // A fence comes before the truncation that it guards, so it explains whatever was just seen.
        self.check_readable(ticket)?;
        self.note_if_damaged(ticket, &found);
        found
    }

    /// Puts all of `bytes` in a pipe, if they are cached and match their checksums. Otherwise it returns `None`, and
    /// the outcome is left to [`Self::read`].
    ///
    /// A bundled object is not piped. If it left its bundle, the hole would zero its part of a large folio in the pipe.
    pub async fn pipe(&self, ticket: Ticket, found: &Found<D::File>, bytes: Range<u64>) -> Option<Piped> {
        let (file, sums) = (found.file()?, found.sums.as_ref().filter(|it| it.length() >= bytes.end)?);
        let blocks = blocks_of(&bytes);
        let checked = bytes_of(&blocks, sums.length());
        let mut expected = sums.get(&self.disk, blocks, Source::Cache).await.ok()?.into_iter();
        // XFS makes a splice wait for a write in progress, which would hold up this thread.
        drop(self.slot(ticket.object).lock.try_lock().ok()?);
        let is_sound = |piece: &[u8]| Sum::of_each(piece).all(|sum| expected.next() == Some(sum));
        let piped = self.disk.pipe(file, bytes, checked, is_sound)?;
        self.check_readable(ticket).ok().map(|()| piped)
    }

    /// The bytes of this range that lie within the object as it was `found`.
    pub async fn read(
        &self,
        ticket: Ticket,
        found: &Found<D::File>,
        offset: u64,
        count: usize,
    ) -> Result<Vec<u8>, DriveError> {
        let bytes = offset..offset + found.length.saturating_sub(offset).min(count as u64);
        let mut data = self.read_verified(ticket.object, found, &bytes).await;
        if matches!(data, Err(DriveError::Damaged | DriveError::Lost)) {
            data = Box::pin(self.read_locked(ticket, &bytes)).await;
        }
        self.check_readable(ticket)?;
        self.note_if_damaged(ticket, &data);
        self.count_damage(data)
    }

    async fn read_locked(&self, ticket: Ticket, bytes: &Range<u64>) -> Result<Vec<u8>, DriveError> {
        let slot = self.slot(ticket.object);
        let _guard = slot.lock.lock().await;
        let found = self.examine(ticket.target(), &slot, IfMissing::Fail).await?;
        found.check(ticket.stored_length.max(bytes.end))?;
        self.read_verified(ticket.object, &found, bytes).await
    }

    async fn read_verified(
        &self,
        object: ObjectId,
        found: &Found<D::File>,
        bytes: &Range<u64>,
    ) -> Result<Vec<u8>, DriveError> {
        if bytes.is_empty() {
            return Ok(Vec::new());
        }
        let guarded =
            found.guarded(object).filter(|it| it.sums.length() >= bytes.end).ok_or(DriveError::Lost)?;
        let mut data = self.read_blocks(&guarded, blocks_of(bytes), Source::Cache).await?;
        let skipped = (bytes.start % BLOCK_BYTES) as usize;
        data.truncate(skipped + (bytes.end - bytes.start) as usize);
        data.drain(..skipped);
        Ok(data)
    }
}
