//! What a call's handle lets it reach.

use std::sync::Arc;

use fanfs_control::usage::UsageSample;
use fanfs_layout::{DataHandle, Rights};
use fanfs_xdr::nfs3::Status;

use super::Caller;
use crate::disk::Disk;
use crate::drive::{Drive, DriveError, Ticket};
use crate::session::Session;

/// A handle with a good signature, under the present lease.
pub struct Access<D: Disk> {
    pub session: Arc<Session<D>>,
    pub handle: DataHandle,
}

impl<D: Disk> Access<D> {
    /// The handle's drive and ticket, or `None` for a hole.
    pub(super) fn object(&self) -> Result<Option<(&Drive<D>, Ticket)>, Status> {
        let (floor, epoch) = (&self.session.floor, self.handle.epoch);
        if floor.refuses(epoch) || self.is_direct() && floor.has_revoked(&self.handle, epoch) {
            return Err(Status::Stale);
        }
        let Some(ticket) = Ticket::of(&self.handle) else { return Ok(None) };
        let drive = self.session.drives.get(&self.handle.drive).ok_or(Status::Stale)?;
        Ok(Some((drive, ticket)))
    }

    /// The handle's drive and ticket, for a WRITE or COMMIT.
    pub(super) fn writable(&self) -> Result<(&Drive<D>, Ticket), Status> {
        let object =
            self.object()?.filter(|_| self.handle.rights.contains(Rights::WRITE)).ok_or(Status::Access)?;
        let is_from_before_restart =
            self.session.write_floors.get(&self.handle.drive) > Some(&self.handle.epoch);
        if is_from_before_restart { Err(Status::Stale) } else { Ok(object) }
    }

    /// The handle's ticket, unless its drive refuses that.
    pub(super) fn readable(&self) -> Result<Ticket, Status> {
        let (drive, ticket) = self.object()?.ok_or(Status::Access)?;
        match drive.check_readable(ticket) {
            Ok(()) => Ok(ticket),
            Err(DriveError::Fenced) => Err(Status::Stale),
            Err(_) => Err(Status::Io),
        }
    }

    pub(super) fn is_direct(&self) -> bool {
        !self.handle.rights.intersects(Rights::PROXY | Rights::FORWARDED)
    }

    /// Begins the usage sample of a call. Only a client's own calls are charged to it.
    pub(super) fn sample(&self, caller: &Caller) -> UsageSample {
        match self.is_direct() {
            true => self.session.recorder.open(caller.connection.peer(), Some(self.handle.file)),
            false => UsageSample::default(),
        }
    }

    /// Whether the handle can no longer write here.
    pub fn is_fenced(&self) -> bool {
        self.writable().ok().is_none_or(|(drive, ticket)| drive.refuses_writes(ticket))
    }
}
