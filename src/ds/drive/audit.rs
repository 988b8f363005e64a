//! What scrubbing asks of a drive.

use std::ops::Range;

use fanfs_control::{ObjectRef, ObjectState};

use super::error::as_damage;
use super::integrity::Guarded;
use super::intents::state_of;
use super::resum::CHUNK_BLOCKS;
use super::sums::{InlineSums, Source, blocks_of, bytes_of};
use super::{Drive, DriveError};
use crate::disk::{Disk, IfMissing};

impl<D: Disk> Drive<D> {
    /// Reads `range` and its checksums from the medium.
    pub async fn verify(&self, target: ObjectRef, range: Range<u64>) -> Result<ObjectState, DriveError> {
        self.check_working()?;
        let state = self.verify_chunks(target, range).await;
        self.check_working()?;
        state_of(target.object, state)
    }

    /// Verifies `range`, holding the object's lock for one chunk at a time.
    async fn verify_chunks(&self, target: ObjectRef, range: Range<u64>) -> Result<ObjectState, DriveError> {
        let (slot, mut blocks) = (self.slot(target.object), blocks_of(&range));
        loop {
            let _guard = slot.lock.lock().await;
            let found = self.examine(target, &slot, IfMissing::Fail).await?;
            found.check(target.stored_length)?;
            let Some(guarded) = found.guarded(target.object) else { return Ok(found.state()) };
            let chunk = blocks.start..blocks.end.min(blocks.start + CHUNK_BLOCKS);
            if bytes_of(&chunk, found.length).is_empty() {
                self.count_damage(self.verify_inline_sums(&guarded).await)?;
                let reaches_end = range.end >= found.length;
                return if reaches_end { self.state_with_digest(&found).await } else { Ok(found.state()) };
            }
            blocks.start = chunk.end;
            self.count_damage(self.read_blocks(&guarded, chunk, Source::Medium).await)?;
        }
    }

    async fn verify_inline_sums(
        &self,
        Guarded { object, sums, .. }: &Guarded<D::File>,
    ) -> Result<(), DriveError> {
        let is_in_pack = sums.published_length() > 0 && self.table.lock().inline(*object).is_none();
        if is_in_pack {
            let inline = self.packs.read_medium(*object).await.map_err(as_damage)?;
            InlineSums::decode(*object, &inline).ok_or(DriveError::Damaged)?;
        }
        Ok(())
    }
}
