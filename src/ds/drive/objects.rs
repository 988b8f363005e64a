//! Clients' reads, writes and commits. Offsets count from the start of the object.

use std::io;
use std::sync::Arc;

use bytes::Bytes;

use super::descriptors::Slot;
use super::identity::object_name;
use super::{Drive, DriveError};
use crate::clock;
use crate::control::Contents;
use crate::ds::disk::{Disk, Durability, IfMissing};
use crate::ds::journal::{Entry, Redo};
use crate::layout::{Epoch, ObjectId, Timestamp};

/// The part of a verified handle that concerns the drive.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub object: ObjectId,
    pub epoch: Epoch,
    pub stored_length: u64,
    /// The stored length has its blocks set aside.
    pub is_reserved: bool,
}

impl Ticket {
    /// A client asks for a layout at the start of a page. If it got one there and were then refused, it
    /// would ask for ever, so the rest of the largest page counts too.
    fn has_room_at(self, offset: u64) -> bool {
        const PAGE_BYTES_MAX: u64 = 64 << 10;
        self.is_reserved && offset < self.stored_length.next_multiple_of(PAGE_BYTES_MAX)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Persistence {
    Unstable,
    Stable,
}

/// An object at one moment. It has no file if it was never written.
pub struct Found<F> {
    pub(super) file: Option<F>,
    pub length: u64,
    pub allocated_bytes: u64,
    pub(super) entry: Entry,
}

impl<F> Found<F> {
    pub fn is_outgrown(&self) -> bool {
        self.entry.outgrown.is_some()
    }

    pub fn written_at(&self) -> Timestamp {
        self.entry.written_at
    }

    pub fn contents(&self) -> Contents {
        Contents {
            length: self.length,
            allocated_bytes: self.allocated_bytes,
            written_at: self.written_at(),
            digest: None,
        }
    }

    pub(super) fn is_lost(&self, stored_length: u64) -> bool {
        self.length < self.entry.durable_length.max(stored_length)
    }
}

impl<D: Disk> Drive<D> {
    pub(super) fn slot(&self, object: ObjectId) -> Arc<Slot<D::File>> {
        self.descriptors.lock().slot(object)
    }

    pub(super) fn check_readable(&self, ticket: Ticket) -> Result<(), DriveError> {
        self.check_working()?;
        let table = self.table.lock();
        let fence = table.get(ticket.object).all_fence.max(table.floor_for(ticket.object));
        if ticket.epoch < fence { Err(DriveError::Fenced) } else { Ok(()) }
    }

    /// The object, if its file is open already and still has its name.
    fn peek(&self, object: ObjectId, slot: &Slot<D::File>) -> io::Result<Option<Found<D::File>>> {
        let Some(file) = slot.file.lock().clone() else { return Ok(None) };
        let status = self.disk.status(&file)?;
        // After the length: an object that was not outgrown now did end the file then.
        let entry = self.table.lock().get(object);
        let (length, allocated_bytes) = (status.length, status.allocated_bytes);
        Ok(status.is_linked.then_some(Found { file: Some(file), length, allocated_bytes, entry }))
    }

    /// The object, opened if need be. The caller has its turn.
    pub(super) async fn examine(
        &self,
        object: ObjectId,
        slot: &Slot<D::File>,
        if_missing: IfMissing,
    ) -> Result<Found<D::File>, DriveError> {
        if let Some(found) = self.peek(object, slot)? {
            return Ok(found);
        }
        // If the file was removed behind the server's back, this records the length that is now lost.
        let if_missing = if self.stabilise(object, slot).await? { IfMissing::Fail } else { if_missing };
        let file = match self.disk.open(&object_name(object), if_missing).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound && if_missing == IfMissing::Fail => None,
            opened => Some(opened?),
        };
        *slot.file.lock() = file;
        let absent =
            || Found { file: None, length: 0, allocated_bytes: 0, entry: self.table.lock().get(object) };
        Ok(self.peek(object, slot)?.unwrap_or_else(absent))
    }

    /// The object, or [`DriveError::Lost`]. Waits for its turn only to open it or to be sure of a loss.
    pub(super) async fn look_up(
        &self,
        object: ObjectId,
        stored_length: u64,
    ) -> Result<Found<D::File>, DriveError> {
        let slot = self.slot(object);
        if let Some(found) = self.peek(object, &slot)?.filter(|found| !found.is_lost(stored_length)) {
            return Ok(found);
        }
        let _turn = slot.turn.lock().await;
        let found = self.examine(object, &slot, IfMissing::Fail).await?;
        if found.is_lost(stored_length) { Err(DriveError::Lost) } else { Ok(found) }
    }

    /// The first half of a READ.
    pub async fn find(&self, ticket: Ticket) -> Result<Found<D::File>, DriveError> {
        let found = self.look_up(ticket.object, ticket.stored_length).await;
        // A fence comes before the cut that it guards, so it explains whatever was just seen.
        self.check_readable(ticket)?;
        found
    }

    /// The bytes of this range that lie within the object as it was `found`.
    pub async fn read(
        &self,
        ticket: Ticket,
        found: &Found<D::File>,
        offset: u64,
        count: usize,
    ) -> Result<Vec<u8>, DriveError> {
        let count = found.length.saturating_sub(offset).min(count as u64) as usize;
        let data = match &found.file {
            Some(file) => self.disk.read(file, offset, count).await,
            None => Ok(Vec::new()),
        };
        self.check_readable(ticket)?;
        Some(data?).filter(|data| data.len() == count).ok_or(DriveError::Lost)
    }

    /// Returns how far the bytes got, which may be further than was asked.
    pub async fn write(
        &self,
        ticket: Ticket,
        offset: u64,
        data: Bytes,
        asked: Persistence,
    ) -> Result<Persistence, DriveError> {
        let slot = self.slot(ticket.object);
        let turn = slot.turn.lock().await;
        let may_stay_unstable = self.descriptors.lock().has_room_for_unstable(ticket.object);
        let persistence = if may_stay_unstable { asked } else { Persistence::Stable };
        let is_journalled = match self.write_in_turn(ticket, &slot, offset, data, persistence).await {
            Err(DriveError::Io(error)) if is_out_of_space(&error) => {
                self.change_space(|space| space.was_refused = true);
                return Err(DriveError::Full);
            }
            result => result?,
        };
        drop(turn);
        if persistence == Persistence::Stable {
            if !is_journalled {
                // Queueing again lets the writes that were waiting go first and share one sync.
                let _turn = slot.turn.lock().await;
                self.stabilise(ticket.object, &slot).await?;
            }
            self.journal.flush().await?;
        }
        Ok(persistence)
    }

    /// Returns whether the journal has all that the write needs to be stable.
    async fn write_in_turn(
        &self,
        ticket: Ticket,
        slot: &Arc<Slot<D::File>>,
        offset: u64,
        data: Bytes,
        persistence: Persistence,
    ) -> Result<bool, DriveError> {
        let (object, bytes) = (ticket.object, data.len() as u64);
        let length_before = self.admit_write(ticket, offset, bytes)?.durable_length.max(ticket.stored_length);
        if bytes == 0 {
            return Ok(true);
        }
        let if_missing = if length_before == 0 { IfMissing::Create } else { IfMissing::Fail };
        let found = self.examine(object, slot, if_missing).await?;
        let file = found.file.as_ref().filter(|_| !found.is_lost(length_before)).ok_or(DriveError::Lost)?;

        let written = self.disk.write(file, offset, vec![data.clone()], Durability::Cached).await;
        let now: Timestamp = clock::now();
        let stamp = |entry: &mut Entry| entry.written_at = now.but_after(entry.written_at);
        if written.is_ok() && persistence == Persistence::Stable && self.journal.takes_data(bytes) {
            self.record(object, Redo::Write { offset, length_before, data }, |entry| {
                stamp(entry);
                entry.durable_length = length_before.max(offset + bytes);
            });
            return Ok(true);
        }
        // A write that failed may have changed a part of the file.
        self.descriptors.lock().mark_unstable(object, slot);
        self.table.lock().update(object, stamp);
        written?;
        Ok(false)
    }

    /// Checks fences and room, and opens the object's entry so that it cannot be dropped.
    pub(super) fn admit_write(&self, ticket: Ticket, offset: u64, bytes: u64) -> Result<Entry, DriveError> {
        self.check_working()?;
        if !self.space.lock().spend(bytes) {
            self.look_at_space()?;
        }
        let is_full = self.space.lock().is_full();
        let mut table = self.table.lock();
        let entry = table.get(ticket.object);
        if ticket.epoch < entry.write_fence.max(table.floor_for(ticket.object)) {
            return Err(DriveError::Fenced);
        }
        if entry.writer.is_none() && table.open_count() >= self.limits.open_max {
            self.setting.changed.notify_one();
            return Err(DriveError::Full);
        }
        if is_full && !ticket.has_room_at(offset) {
            return Err(DriveError::Full);
        }
        Ok(table.update(ticket.object, |entry| entry.writer = entry.writer.max(Some(ticket.epoch))))
    }

    /// Makes every write to the object that has been answered stable.
    pub async fn commit(&self, ticket: Ticket) -> Result<(), DriveError> {
        let slot = self.slot(ticket.object);
        let turn = slot.turn.lock().await;
        self.check_readable(ticket)?;
        if self.examine(ticket.object, &slot, IfMissing::Fail).await?.is_lost(ticket.stored_length) {
            return Err(DriveError::Lost);
        }
        self.stabilise(ticket.object, &slot).await?;
        drop(turn);
        // Also if there was nothing to sync: the record of someone else's sync may still be queued.
        Ok(self.journal.flush().await?)
    }

    /// Syncs the object if it has unstable bytes, and says whether it had. The caller has its turn.
    pub(super) async fn stabilise(&self, object: ObjectId, slot: &Slot<D::File>) -> Result<bool, DriveError> {
        let is_unstable = self.descriptors.lock().is_unstable(object);
        let Some(file) = slot.file.lock().clone().filter(|_| is_unstable) else { return Ok(false) };
        self.sync(object, &file).await.map(|()| true)
    }

    /// The caller has the object's turn.
    pub(super) async fn sync(&self, object: ObjectId, file: &D::File) -> Result<(), DriveError> {
        self.check_working()?;
        self.setting.metrics.object_syncs.inc();
        let status = self.disk.sync(file).await.and_then(|()| self.disk.status(file));
        let status = status.map_err(|error| self.fail(&format!("cannot sync object {object}"), error))?;
        self.record(object, Redo::Synced, |entry| {
            entry.durable_length = entry.durable_length.max(status.length)
        });
        self.descriptors.lock().mark_stable(object);
        Ok(())
    }
}

pub(super) fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
