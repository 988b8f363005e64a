//! Finds and opens an object, and checks a ticket against its fences. Offsets count from the start of the object.

use std::io;
use std::sync::Arc;

use fanfs_control::{Contents, ObjectRef, ObjectState};
use fanfs_layout::{DataHandle, Epoch, FileId, ObjectId, Rights, Timestamp};
use tokio::sync::MutexGuard;
use tokio::time::{Instant, timeout_at};

use super::body::Body;
use super::descriptors::{Checksums, Slot};
use super::identity::object_name;
use super::integrity::Guarded;
use super::sums::Sums;
use super::{Drive, DriveError};
use crate::disk::{Disk, IfMissing};
use crate::journal::Entry;

/// The part of a verified handle that concerns the drive.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub file: FileId,
    pub object: ObjectId,
    pub epoch: Epoch,
    pub stored_length: u64,
    /// Whether the stored length has its blocks set aside.
    pub is_reserved: bool,
    /// The time after which a write or commit that has not begun is not run.
    pub deadline: Option<Instant>,
}

impl Ticket {
    /// The ticket of a handle, or `None` for a hole.
    #[inline]
    pub fn of(&DataHandle { file, object, epoch, stored_length, rights, .. }: &DataHandle) -> Option<Self> {
        let is_reserved = rights.contains(Rights::RESERVED);
        Some(Self { file, object: object?, epoch, stored_length, is_reserved, deadline: None })
    }

    pub(super) async fn lock_object<F>(self, slot: &Slot<F>) -> Result<MutexGuard<'_, ()>, DriveError> {
        match self.deadline {
            Some(deadline) => timeout_at(deadline, slot.lock.lock()).await.map_err(|_| DriveError::Late),
            None => Ok(slot.lock.lock().await),
        }
    }

    pub(super) fn target(self) -> ObjectRef {
        ObjectRef { object: self.object, stored_length: self.stored_length }
    }
}

/// An object at one moment. It has no body if it was never written.
pub struct Found<F> {
    pub(super) body: Option<Body<F>>,
    /// The object's checksums. They are `None` also if they are damaged.
    pub(super) sums: Option<Sums<F>>,
    pub length: u64,
    pub allocated_bytes: u64,
    pub(super) entry: Entry,
}

impl<F> Found<F> {
    /// The object's own file, if it has one.
    pub(super) fn file(&self) -> Option<&F> {
        self.body.as_ref()?.own()
    }

    pub(super) fn is_bundled(&self) -> bool {
        matches!(self.body, Some(Body::Bundled(..)))
    }

    pub fn is_marked_not_last(&self) -> bool {
        self.entry.marked_not_last.is_some()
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
        if self.body.is_some() { ObjectState::Present(self.contents()) } else { ObjectState::Absent }
    }

    fn is_lost(&self, stored_length: u64) -> bool {
        let summed_length = self.sums.as_ref().map_or(0, Sums::length);
        self.length < self.entry.durable_length.max(stored_length).max(summed_length)
    }

    pub(super) fn check(&self, stored_length: u64) -> Result<(), DriveError> {
        match self {
            _ if self.is_lost(stored_length) => Err(DriveError::Lost),
            Self { body: Some(_), sums: None, .. } => Err(DriveError::Damaged),
            _ => Ok(()),
        }
    }

    pub(super) fn guarded(&self, object: ObjectId) -> Option<Guarded<F>>
    where
        F: Clone,
    {
        Some(Guarded { object, body: self.body.clone()?, sums: self.sums.clone()? })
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
        let Some(body) = slot.body.lock().clone() else { return Ok(None) };
        let sums = match slot.sums.lock().clone() {
            Checksums::Unread => return Ok(None),
            sums => sums.sound(),
        };
        let status = body.status(&self.disk)?;
        // After the length: an object that was not marked_not_last now did end the file then.
        let entry = self.table.lock().get(object);
        let (length, allocated_bytes) = (status.length, status.allocated_bytes);
        Ok(status.is_linked.then_some(Found { body: Some(body), sums, length, allocated_bytes, entry }))
    }

    /// The object, opened if need be. The caller holds its lock.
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
        if let Some((extent, inline)) = self.find_bundled(object).await? {
            let body = self.bundles.body(extent).await?;
            let sums = Sums::open(&self.disk, object, inline, u64::MAX).await?;
            *slot.sums.lock() = Checksums::Sound(sums);
            *slot.body.lock() = body;
        } else {
            let file = match self.disk.open(&object_name(object), if_missing).await {
                Err(error) if error.kind() == io::ErrorKind::NotFound && if_missing == IfMissing::Fail => {
                    None
                }
                opened => Some(opened?),
            };
            *slot.sums.lock() = Checksums::Unread;
            *slot.body.lock() = file.clone().map(Body::Own);
            if let Some(file) = &file {
                self.load_sums(target, slot, file).await?;
            }
        }
        Ok(self.peek(object, slot)?.unwrap_or_else(|| {
            let entry = self.table.lock().get(object);
            Found { body: None, sums: None, length: 0, allocated_bytes: 0, entry }
        }))
    }

    /// The object, unless it is lost or its checksums are. It waits for the object's lock only to open it, or to be
    /// sure.
    pub(super) async fn look_up(&self, target: ObjectRef) -> Result<Found<D::File>, DriveError> {
        let (slot, stored_length) = (self.slot(target.object), target.stored_length);
        if let Some(found) = self.peek(target.object, &slot)?.filter(|it| it.check(stored_length).is_ok()) {
            return Ok(found);
        }
        let _guard = slot.lock.lock().await;
        let found = self.examine(target, &slot, IfMissing::Fail).await?;
        found.check(stored_length).map(|()| found)
    }
}
