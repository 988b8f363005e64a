//! Work on ranges of an object for which no client sends bytes: seeking, allocating and copying.
//!
//! Each change is an unstable write as far as fences and crashes go, and [`Drive::commit`] makes it
//! stable. A copy takes the object's lock for one chunk at a time, so no intent waits long for it.

use std::io;
use std::ops::Range;

use fanfs_control::Sought;

use super::error::is_out_of_space;
use super::{Drive, DriveError, Found, Persistence, Ticket};
use crate::disk::{Disk, zero_data};

const CHUNK_BYTES: u64 = 1 << 20;

enum Change {
    Allocate,
    Zero,
}

impl<D: Disk> Drive<D> {
    /// The first offset of data or of a hole from `offset` on. Beyond its end, an object is one hole.
    pub async fn seek(&self, ticket: Ticket, offset: u64, sought: Sought) -> Result<Option<u64>, DriveError> {
        let at = match &self.find(ticket).await?.body {
            Some(body) => body.seek(&self.disk, offset, sought).await?,
            None => None,
        };
        self.check_readable(ticket)?;
        Ok(at.or((sought == Sought::Hole).then_some(offset)))
    }

    /// Sets blocks aside for `range`, and lengthens the object to its end.
    pub async fn allocate(&self, ticket: Ticket, range: Range<u64>) -> Result<(), DriveError> {
        self.change(ticket, range, Change::Allocate).await?;
        self.look_at_space()
    }

    /// Makes `range` read as zeros, as a write would, but leaves holes as they are.
    pub async fn write_zeros(&self, ticket: Ticket, range: Range<u64>) -> Result<(), DriveError> {
        self.change(ticket, range, Change::Zero).await
    }

    /// Fills `range` from an object on this drive or another of this node. The two must not overlap.
    pub async fn copy(
        &self,
        (ticket, range): (Ticket, Range<u64>),
        (drive, source, source_start): (&Self, Ticket, u64),
    ) -> Result<(), DriveError> {
        let found = drive.find(source).await?;
        let mut at = range.start;
        while at < range.end {
            let offset = source_start + (at - range.start);
            let distance = async |sought| match &found.body {
                Some(body) => {
                    io::Result::Ok(body.seek(&drive.disk, offset, sought).await?.map(|at| at - offset))
                }
                None => Ok(None),
            };
            let (length, is_data) = match distance(Sought::Data).await? {
                Some(0) => (distance(Sought::Hole).await?.unwrap_or(0), true),
                hole => (hole.unwrap_or(u64::MAX), false),
            };
            let end = at + length.min(range.end - at).min(CHUNK_BYTES);
            // Holes too are verified, so that damage in the source is never given a new checksum.
            let mut data = drive.read(source, &found, offset, (end - at) as usize).await?;
            let changed = if is_data {
                data.resize((end - at) as usize, 0);
                self.write(ticket, at, data.into(), Persistence::Unstable).await.map(drop)
            } else {
                self.write_zeros(ticket, at..end).await
            };
            // A fence comes before the truncation that it guards, so it explains a source that ended early.
            drive.check_readable(source)?;
            changed?;
            at = end;
        }
        Ok(())
    }

    async fn change(&self, ticket: Ticket, range: Range<u64>, change: Change) -> Result<(), DriveError> {
        let changed = self.change_object(ticket, range, change).await;
        self.note_change(ticket);
        match changed {
            Err(DriveError::Io(error)) if is_out_of_space(&error) => Err(DriveError::Full),
            changed => changed,
        }
    }

    async fn change_object(
        &self,
        ticket: Ticket,
        range: Range<u64>,
        change: Change,
    ) -> Result<(), DriveError> {
        let (object, length) = (ticket.object, range.end - range.start);
        let slot = self.slot(object);
        let _guard = slot.lock.lock().await;
        let length_before =
            self.admit_write(ticket, range.start, length)?.durable_length.max(ticket.stored_length);
        let (mut guarded, found) = self.open_to_change(object, &slot, length_before).await?;
        let file = guarded.body.to_change()?;
        let changed = match change {
            Change::Allocate => {
                self.look_at_space()?;
                if unallocated_bytes_max(&found, &range) > self.space.lock().free_bytes {
                    return Err(DriveError::Full);
                }
                let allocated = async {
                    guarded.sums.grow(&self.disk, range.end).await?;
                    Ok(self.disk.allocate(file, range).await?)
                };
                allocated.await
            }
            Change::Zero => {
                let zeroing = self.plan_zeroing(&guarded, range.clone()).await?;
                if zeroing.meets_damage() {
                    return Err(DriveError::Damaged);
                }
                self.announce(&guarded, &range).await?;
                let zeroed = async {
                    zeroing.apply(&self.disk, &mut guarded.sums).await?;
                    guarded.sums.grow(&self.disk, range.end).await?;
                    zero_data(&self.disk, file, range.clone()).await?;
                    if range.end > found.length {
                        self.disk.truncate(file, range.end).await?;
                    }
                    Ok(())
                };
                zeroed.await
            }
        };
        self.finish_change(&slot, guarded, &changed);
        let now = self.setting.clock.now();
        // Also after a failure, which may have changed a part of the file.
        self.descriptors.lock().mark_unstable(object, &slot);
        self.table.lock().update(object, |entry| entry.written_at = now.but_after(entry.written_at));
        self.count_damage(changed)
    }
}

/// The most bytes of `range` that have no blocks: as if all of the object's holes lay in it.
fn unallocated_bytes_max<F>(found: &Found<F>, range: &Range<u64>) -> u64 {
    let inside = found.length.clamp(range.start, range.end) - range.start;
    let beyond = range.end - range.start - inside;
    beyond + inside.min(found.length.saturating_sub(found.allocated_bytes))
}
