//! Writes, and the ways in which they become stable: in a bundle, through the journal, or by a sync of the object.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use fanfs_control::ObjectRef;
use fanfs_layout::ObjectId;
use futures_util::future::{OptionFuture, join};

use super::bundles::IfUnreadable;
use super::descriptors::{Checksums, Slot};
use super::error::is_out_of_space;
use super::identity::object_name;
use super::integrity::{Guarded, Summed};
use super::streams::{Follower, is_streamed};
use super::sums::{BLOCK_BYTES, Sums};
use super::{Drive, DriveError, Found, Ticket};
use crate::disk::{Disk, Durability, IfMissing};
use crate::journal::{Blocks, Entry, Record, Redo};

/// Which stable writes go through the journal. While a drive is idle, the journal makes a write stable sooner than a
/// sync of its file.
#[derive(Clone, Copy, Debug)]
pub struct Journalling {
    /// The size from which a write bypasses the journal on a busy drive, as writing it twice costs more than that
    /// saves.
    pub bulky_bytes_min: u64,
    /// The number of objects awaiting a sync from which a drive is busy.
    pub busy_objects_min: usize,
}

impl Default for Journalling {
    fn default() -> Self {
        Self { bulky_bytes_min: 32 << 10, busy_objects_min: 4 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Persistence {
    Unstable,
    Stable,
}

/// How far a write has got when it lets go of its object's lock.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stored {
    Cached,
    /// The journal's queue has all that the write needs to be stable.
    Journalled,
    Durable,
}

impl Ticket {
    /// Whether a write at `offset` is allowed on a full drive. A client asks for a layout at the start of a page. If it
    /// got one there and were then refused, it would ask for ever, so the rest of the largest page counts too.
    fn has_room_at(self, offset: u64) -> bool {
        const PAGE_BYTES_MAX: u64 = 64 << 10;
        self.is_reserved && offset < self.stored_length.next_multiple_of(PAGE_BYTES_MAX)
    }
}

impl<D: Disk> Drive<D> {
    /// Writes to an object. Returns how far the bytes got, which may be further than was asked.
    pub async fn write(
        &self,
        ticket: Ticket,
        offset: u64,
        data: Bytes,
        asked: Persistence,
    ) -> Result<Persistence, DriveError> {
        let slot = self.slot(ticket.object);
        // Before the lock, so that another core can sum while this object is being written.
        let data = Summed::new(offset, data);
        let guard = if asked == Persistence::Unstable && is_streamed(offset, data.data.len() as u64) {
            let Some(guard) = ticket.lock_or_follow(&slot, offset, &data).await? else { return Ok(asked) };
            guard
        } else {
            ticket.lock_object(&slot).await?
        };
        let may_stay_unstable = self.descriptors.lock().has_room_for_unstable(ticket.object);
        let persistence = if may_stay_unstable { asked } else { Persistence::Stable };
        let (bytes, mut followers) = (data.data.len() as u64, Vec::new());
        // On a full drive, each write has to show that it has room.
        if is_streamed(offset, bytes) && !self.space.lock().is_full() {
            followers = slot.followers.take(ticket.epoch, offset + bytes);
        }
        let written = self.write_locked(ticket, &slot, offset, (data, &followers), persistence).await;
        // Also after a failure, which may have changed a part of the file or found it lost.
        self.note_change(ticket);
        let stored = match written {
            Err(DriveError::Io(error)) if is_out_of_space(&error) => {
                self.change_space(|space| space.was_refused = true);
                return Err(DriveError::Full);
            }
            result => result?,
        };
        followers.into_iter().for_each(Follower::release);
        drop(guard);
        if persistence == Persistence::Stable && stored != Stored::Durable {
            if stored == Stored::Cached {
                // Queueing again lets the writes that were waiting go first and share one sync.
                let _guard = slot.lock.lock().await;
                self.stabilise(ticket.object, &slot).await?;
            }
            self.journal.flush().await?;
        }
        Ok(persistence)
    }

    /// Writes the bytes, and after them those of the followers, with the object's lock held.
    async fn write_locked(
        &self,
        ticket: Ticket,
        slot: &Arc<Slot<D::File>>,
        offset: u64,
        (summed, followers): (Summed, &[Follower]),
        persistence: Persistence,
    ) -> Result<Stored, DriveError> {
        let (object, data) = (ticket.object, summed.data.clone());
        let later = followers.iter().map(|follower| &follower.summed);
        let chunks =
            Vec::from_iter([data.clone()].into_iter().chain(later.clone().map(|it| it.data.clone())));
        let bytes = chunks.iter().map(|chunk| chunk.len() as u64).sum();
        let length_before = self.admit_write(ticket, offset, bytes)?.durable_length.max(ticket.stored_length);
        if bytes == 0 {
            return Ok(Stored::Journalled);
        }
        let may_be_whole = persistence == Persistence::Stable && offset == 0 && length_before == 0;
        if may_be_whole && Box::pin(self.bundle(object, slot, &summed)).await? {
            return Ok(Stored::Durable);
        }
        let (mut guarded, _) = self.open_to_change(object, slot, length_before).await?;
        let mut sums = self.count_damage(self.sums_with(&guarded, offset, summed).await)?;
        sums.extend(later.flat_map(Summed::sums_alone));
        self.announce(&guarded, &(offset..offset + bytes)).await?;
        // The sums first: on a full disk, bytes without room for their sums could not be read.
        let written = async {
            guarded.sums.put(&self.disk, offset / BLOCK_BYTES, &sums, offset + bytes).await?;
            self.store(&guarded, slot, offset..offset + bytes, chunks).await
        };
        let written = self.count_damage(written.await);
        let is_journalled = written.is_ok()
            && persistence == Persistence::Stable
            && self.journal.takes_data(bytes)
            && (bytes < self.setting.journalling.bulky_bytes_min || !self.is_busy());
        if is_journalled {
            // No record needs it: recovery sums the bytes that it writes again.
            self.table.lock().set_inline_sums(object, guarded.sums.publish());
        }
        self.finish_change(slot, guarded, &written);
        let now = self.setting.clock.now();
        let stamp = |entry: &mut Entry| entry.written_at = now.but_after(entry.written_at);
        if is_journalled {
            self.record(object, Redo::Write { offset, length_before, data }, |entry| {
                stamp(entry);
                entry.durable_length = length_before.max(offset + bytes);
            });
            return Ok(Stored::Journalled);
        }
        // A write that failed may have changed a part of the file.
        self.descriptors.lock().mark_unstable(object, slot);
        self.table.lock().update(object, stamp);
        written?;
        Ok(Stored::Cached)
    }

    /// Writes to the object's file. Stable bytes that are overwritten are likely to be in use, so they are cached.
    async fn store(
        &self,
        Guarded { object, body, sums }: &Guarded<D::File>,
        slot: &Slot<D::File>,
        Range { start, end }: Range<u64>,
        chunks: Vec<Bytes>,
    ) -> Result<(), DriveError> {
        let file = body.to_change()?;
        let is_direct = is_streamed(start, end - start) && start >= sums.published_length();
        if !is_direct || !self.disk.write_medium(&object_name(*object), start, chunks.clone()).await? {
            slot.fresh_bytes.fetch_add(end - start, Ordering::Relaxed);
            self.disk.write(file, start, chunks, Durability::Cached).await?;
        }
        Ok(())
    }

    fn is_busy(&self) -> bool {
        self.descriptors.lock().unstable_count() >= self.setting.journalling.busy_objects_min
            || self.journal.has_backlog()
    }

    /// Opens the object's own file, which is created unless `length_before` says that it existed.
    pub(super) async fn open_to_change(
        &self,
        object: ObjectId,
        slot: &Slot<D::File>,
        length_before: u64,
    ) -> Result<(Guarded<D::File>, Found<D::File>), DriveError> {
        let if_missing = if length_before == 0 { IfMissing::Create } else { IfMissing::Fail };
        let target = ObjectRef { object, stored_length: length_before };
        let mut found = self.examine(target, slot, if_missing).await?;
        found.check(length_before)?;
        if found.is_bundled() {
            Box::pin(self.unbundle(object, slot, IfUnreadable::Stay)).await?;
            found = self.examine(target, slot, IfMissing::Fail).await?;
            found.check(length_before)?;
        }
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
            return Err(DriveError::Saturated);
        }
        if is_full && !ticket.has_room_at(offset) {
            return Err(DriveError::Full);
        }
        Ok(table.update(ticket.object, |entry| entry.writer = entry.writer.max(Some(ticket.epoch))))
    }

    /// Makes every write to the object that has been answered stable.
    pub async fn commit(&self, ticket: Ticket) -> Result<(), DriveError> {
        let slot = self.slot(ticket.object);
        let guard = ticket.lock_object(&slot).await?;
        self.check_readable(ticket)?;
        let stabilised = async {
            self.examine(ticket.target(), &slot, IfMissing::Fail).await?.check(ticket.stored_length)?;
            self.stabilise(ticket.object, &slot).await
        };
        let stabilised = stabilised.await;
        // Some file systems count an object's blocks only once it is synced.
        self.note_change(ticket);
        stabilised?;
        drop(guard);
        // Also if there was nothing to sync: the record of someone else's sync may still be queued.
        Ok(self.journal.flush().await?)
    }

    /// Syncs the object if it has unstable bytes, and says whether it had. The caller holds its lock.
    pub(super) async fn stabilise(&self, object: ObjectId, slot: &Slot<D::File>) -> Result<bool, DriveError> {
        let is_unstable = self.descriptors.lock().is_unstable(object);
        let Some(file) = slot.file().filter(|_| is_unstable) else { return Ok(false) };
        Box::pin(self.load_sums(ObjectRef { object, stored_length: 0 }, slot, &file)).await?;
        if self.descriptors.lock().is_unstable(object) {
            self.sync(object, slot, &file).await?;
        }
        Ok(true)
    }

    /// Syncs the object and publishes its checksums. The caller holds its lock, and has loaded them.
    pub(super) async fn sync(
        &self,
        object: ObjectId,
        slot: &Slot<D::File>,
        file: &D::File,
    ) -> Result<(), DriveError> {
        self.check_working()?;
        self.setting.metrics.object_syncs.inc();
        let sums = slot.sums.lock().clone().sound();
        let sums_file =
            OptionFuture::from(sums.as_ref().and_then(Sums::file).map(|sums_file| self.disk.sync(sums_file)));
        let (synced, sums_synced) = join(self.disk.sync(file), sums_file).await;
        let status = synced.and(sums_synced.unwrap_or(Ok(()))).and_then(|()| self.disk.status(file));
        let status = status.map_err(|error| self.fail(&format!("cannot sync object {object}"), error))?;
        if let Some(mut sums) = sums {
            let inline = sums.publish();
            *slot.sums.lock() = Checksums::Sound(sums);
            let mut table = self.table.lock();
            table.set_inline_sums(object, inline.clone());
            self.journal.append(&Record::InlineSums { object, inline });
        }
        self.table.lock().trust(object);
        self.record(object, Redo::Synced, |entry| {
            entry.durable_length = entry.durable_length.max(status.length);
            entry.dirty = Blocks::default();
        });
        self.descriptors.lock().mark_stable(object);
        Ok(())
    }
}
