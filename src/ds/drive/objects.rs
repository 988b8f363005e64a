//! Clients' reads, writes and commits. Offsets count from the start of the object.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use futures_util::future::{OptionFuture, join};

use super::descriptors::{Checksums, Slot};
use super::identity::object_name;
use super::integrity::{Guarded, Summed};
use super::sums::{BLOCK_BYTES, Source, Sums, blocks_of};
use super::{Drive, DriveError};
use crate::clock;
use crate::control::{Contents, ObjectRef, ObjectState};
use crate::ds::disk::{Disk, Durability, IfMissing, Payload};
use crate::ds::journal::{Blocks, Entry, Record, Redo};
use crate::layout::{Epoch, ObjectId, Timestamp};

/// Below this, a copy costs less than the system calls that would spare it.
const PIPED_BYTES_MIN: u64 = 32 << 10;
/// While a drive is idle, the journal makes a write stable sooner than a sync of its file. Once the drive is
/// busy, writing this much twice costs more than that saves.
const BULKY_BYTES_MIN: u64 = if cfg!(test) { 2 << 10 } else { 32 << 10 };
/// A drive with so many objects that await a sync is busy.
const BUSY_OBJECTS_MIN: usize = if cfg!(test) { 2 } else { 4 };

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
    pub(super) fn target(self) -> ObjectRef {
        ObjectRef { object: self.object, stored_length: self.stored_length }
    }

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
    /// `None` also if they are damaged.
    pub(super) sums: Option<Sums<F>>,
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

    pub(super) fn state(&self) -> ObjectState {
        if self.file.is_some() { ObjectState::Present(self.contents()) } else { ObjectState::Absent }
    }

    fn is_lost(&self, stored_length: u64) -> bool {
        let summed_length = self.sums.as_ref().map_or(0, Sums::length);
        self.length < self.entry.durable_length.max(stored_length).max(summed_length)
    }

    pub(super) fn check(&self, stored_length: u64) -> Result<(), DriveError> {
        match self {
            _ if self.is_lost(stored_length) => Err(DriveError::Lost),
            Self { file: Some(_), sums: None, .. } => Err(DriveError::Damaged),
            _ => Ok(()),
        }
    }

    pub(super) fn guarded(&self, object: ObjectId) -> Option<Guarded<F>>
    where
        F: Clone,
    {
        Some(Guarded { object, file: self.file.clone()?, sums: self.sums.clone()? })
    }
}

impl<D: Disk> Drive<D> {
    pub(super) fn slot(&self, object: ObjectId) -> Arc<Slot<D::File>> {
        self.descriptors.lock().slot(object)
    }

    pub fn check_readable(&self, ticket: Ticket) -> Result<(), DriveError> {
        self.check_working()?;
        let table = self.table.lock();
        let fence = table.get(ticket.object).all_fence.max(table.floor_for(ticket.object));
        if ticket.epoch < fence { Err(DriveError::Fenced) } else { Ok(()) }
    }

    /// Whether a write with this ticket would be refused for good.
    pub fn refuses_writes(&self, ticket: Ticket) -> bool {
        let table = self.table.lock();
        self.failure().is_some()
            || ticket.epoch < table.get(ticket.object).write_fence.max(table.floor_for(ticket.object))
    }

    /// The object, if its file is open already and still has its name.
    fn peek(&self, object: ObjectId, slot: &Slot<D::File>) -> io::Result<Option<Found<D::File>>> {
        let Some(file) = slot.file.lock().clone() else { return Ok(None) };
        let sums = match slot.sums.lock().clone() {
            Checksums::Unread => return Ok(None),
            sums => sums.sound(),
        };
        let status = self.disk.status(&file)?;
        // After the length: an object that was not outgrown now did end the file then.
        let entry = self.table.lock().get(object);
        let (length, allocated_bytes) = (status.length, status.allocated_bytes);
        Ok(status.is_linked.then_some(Found { file: Some(file), sums, length, allocated_bytes, entry }))
    }

    /// The object, opened if need be. The caller has its turn.
    pub(super) async fn examine(
        &self,
        target: ObjectRef,
        slot: &Slot<D::File>,
        if_missing: IfMissing,
    ) -> Result<Found<D::File>, DriveError> {
        match self.peek(target.object, slot)? {
            Some(found) => Ok(found),
            // Boxed, so that its state does not enlarge the future of every call.
            None => Box::pin(self.open(target, slot, if_missing)).await,
        }
    }

    async fn open(
        &self,
        target: ObjectRef,
        slot: &Slot<D::File>,
        if_missing: IfMissing,
    ) -> Result<Found<D::File>, DriveError> {
        let object = target.object;
        // If the file was removed behind the server's back, this records the length that is now lost.
        let if_missing = if self.stabilise(object, slot).await? { IfMissing::Fail } else { if_missing };
        let file = match self.disk.open(&object_name(object), if_missing).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound && if_missing == IfMissing::Fail => None,
            opened => Some(opened?),
        };
        *slot.sums.lock() = Checksums::Unread;
        slot.file.lock().clone_from(&file);
        if let Some(file) = &file {
            self.load_sums(target, slot, file).await?;
        }
        Ok(self.peek(object, slot)?.unwrap_or_else(|| {
            let entry = self.table.lock().get(object);
            Found { file: None, sums: None, length: 0, allocated_bytes: 0, entry }
        }))
    }

    /// The object, unless it is lost or its checksums are. Waits for its turn only to open it, or to be sure.
    pub(super) async fn look_up(&self, target: ObjectRef) -> Result<Found<D::File>, DriveError> {
        let (slot, stored_length) = (self.slot(target.object), target.stored_length);
        if let Some(found) = self.peek(target.object, &slot)?.filter(|it| it.check(stored_length).is_ok()) {
            return Ok(found);
        }
        let _turn = slot.turn.lock().await;
        let found = self.examine(target, &slot, IfMissing::Fail).await?;
        found.check(stored_length).map(|()| found)
    }

    /// The first half of a READ.
    pub async fn find(&self, ticket: Ticket) -> Result<Found<D::File>, DriveError> {
        let found = self.look_up(ticket.target()).await;
        // A fence comes before the cut that it guards, so it explains whatever was just seen.
        self.check_readable(ticket)?;
        found
    }

    /// All of `bytes`, if they need no verifying. Otherwise [`Self::read`] has the say.
    pub fn trusted(
        &self,
        ticket: Ticket,
        found: &Found<D::File>,
        bytes: Range<u64>,
        may_pipe: bool,
    ) -> Option<Payload> {
        // XFS makes a splice wait for a write in progress, which would hold up this thread.
        let is_at_rest = || self.slot(ticket.object).turn.try_lock().is_ok();
        let may_pipe = may_pipe && bytes.end - bytes.start >= PIPED_BYTES_MIN && is_at_rest();
        let payload = self.disk.trusted(found.file.as_ref()?, bytes, may_pipe)?;
        self.check_readable(ticket).ok().map(|()| payload)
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
            data = Box::pin(self.read_in_turn(ticket, &bytes)).await;
        }
        self.check_readable(ticket)?;
        self.count_damage(data)
    }

    async fn read_in_turn(&self, ticket: Ticket, bytes: &Range<u64>) -> Result<Vec<u8>, DriveError> {
        let slot = self.slot(ticket.object);
        let _turn = slot.turn.lock().await;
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

    /// Returns how far the bytes got, which may be further than was asked.
    pub async fn write(
        &self,
        ticket: Ticket,
        offset: u64,
        data: Bytes,
        asked: Persistence,
    ) -> Result<Persistence, DriveError> {
        let slot = self.slot(ticket.object);
        // Before the turn, so that another core can sum while this object is being written.
        let data = Summed::new(offset, data);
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
        summed: Summed,
        persistence: Persistence,
    ) -> Result<bool, DriveError> {
        let (object, data) = (ticket.object, summed.data.clone());
        let bytes = data.len() as u64;
        let length_before = self.admit_write(ticket, offset, bytes)?.durable_length.max(ticket.stored_length);
        if bytes == 0 {
            return Ok(true);
        }
        let (mut guarded, _) = self.open_to_change(object, slot, length_before).await?;
        let sums = self.count_damage(self.sums_with(&guarded, offset, summed).await)?;
        self.announce(&guarded, &(offset..offset + bytes)).await?;
        // The sums first: on a full disk, bytes without room for their sums could not be read.
        let written = async {
            guarded.sums.put(&self.disk, offset / BLOCK_BYTES, &sums, offset + bytes).await?;
            Ok(self.disk.write(&guarded.file, offset, vec![data.clone()], Durability::Cached).await?)
        };
        let written = self.count_damage(written.await);
        let is_journalled = written.is_ok()
            && persistence == Persistence::Stable
            && self.journal.takes_data(bytes)
            && (bytes < BULKY_BYTES_MIN || !self.is_busy());
        if is_journalled {
            // No record needs it: recovery sums the bytes that it writes again.
            self.table.lock().set_head(object, guarded.sums.publish());
        }
        self.conclude(slot, guarded, &written);
        let now: Timestamp = clock::now();
        let stamp = |entry: &mut Entry| entry.written_at = now.but_after(entry.written_at);
        if is_journalled {
            self.record(object, Redo::Write { offset, length_before, data }, |entry| {
                stamp(entry);
                entry.durable_length = length_before.max(offset + bytes);
            });
            return Ok(true);
        }
        // A write that failed may have changed a part of the file.
        self.descriptors.lock().mark_unstable(object, slot);
        slot.fresh_bytes.fetch_add(bytes, Ordering::Relaxed);
        self.table.lock().update(object, stamp);
        written?;
        Ok(false)
    }

    fn is_busy(&self) -> bool {
        self.descriptors.lock().unstable_count() >= BUSY_OBJECTS_MIN || self.journal.has_backlog()
    }

    /// The object, which is created unless `length_before` says that it existed.
    pub(super) async fn open_to_change(
        &self,
        object: ObjectId,
        slot: &Slot<D::File>,
        length_before: u64,
    ) -> Result<(Guarded<D::File>, Found<D::File>), DriveError> {
        let if_missing = if length_before == 0 { IfMissing::Create } else { IfMissing::Fail };
        let found =
            self.examine(ObjectRef { object, stored_length: length_before }, slot, if_missing).await?;
        found.check(length_before)?;
        Ok((found.guarded(object).ok_or(DriveError::Lost)?, found))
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
        self.examine(ticket.target(), &slot, IfMissing::Fail).await?.check(ticket.stored_length)?;
        self.stabilise(ticket.object, &slot).await?;
        drop(turn);
        // Also if there was nothing to sync: the record of someone else's sync may still be queued.
        Ok(self.journal.flush().await?)
    }

    /// Syncs the object if it has unstable bytes, and says whether it had. The caller has its turn.
    pub(super) async fn stabilise(&self, object: ObjectId, slot: &Slot<D::File>) -> Result<bool, DriveError> {
        let is_unstable = self.descriptors.lock().is_unstable(object);
        let Some(file) = slot.file.lock().clone().filter(|_| is_unstable) else { return Ok(false) };
        Box::pin(self.load_sums(ObjectRef { object, stored_length: 0 }, slot, &file)).await?;
        if self.descriptors.lock().is_unstable(object) {
            self.sync(object, slot, &file).await?;
        }
        Ok(true)
    }

    /// Also publishes the object's checksums. The caller has its turn, and has loaded them.
    pub(super) async fn sync(
        &self,
        object: ObjectId,
        slot: &Slot<D::File>,
        file: &D::File,
    ) -> Result<(), DriveError> {
        self.check_working()?;
        self.setting.metrics.object_syncs.inc();
        let sums = slot.sums.lock().clone().sound();
        let rest = OptionFuture::from(sums.as_ref().and_then(Sums::rest).map(|rest| self.disk.sync(rest)));
        let (synced, rest_synced) = join(self.disk.sync(file), rest).await;
        let status = synced.and(rest_synced.unwrap_or(Ok(()))).and_then(|()| self.disk.status(file));
        let status = status.map_err(|error| self.fail(&format!("cannot sync object {object}"), error))?;
        if let Some(mut sums) = sums {
            let head = sums.publish();
            *slot.sums.lock() = Checksums::Sound(sums);
            let mut table = self.table.lock();
            table.set_head(object, head.clone());
            self.journal.append(&Record::Head { object, head });
        }
        self.table.lock().trust(object);
        self.record(object, Redo::Synced, |entry| {
            entry.durable_length = entry.durable_length.max(status.length);
            entry.unsure = Blocks::default();
        });
        self.descriptors.lock().mark_stable(object);
        Ok(())
    }
}

pub(super) fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
