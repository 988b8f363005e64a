//! Tells the metadata server which of a file's objects are worth a probe.

use fanfs_control::{ChangeCursor, Changes};
use fanfs_layout::FileId;

use super::{Drive, DriveError, Ticket};
use crate::disk::Disk;

impl<D: Disk> Drive<D> {
    /// Gives the file's objects that have changed, and watches the file from now on.
    pub fn list_changes(&self, file: FileId, since: Option<ChangeCursor>) -> Result<Changes, DriveError> {
        self.check_working()?;
        Ok(self.changes.lock().list(file, since))
    }

    /// Notes a change, which a probe must already be able to see, and which must not have been acknowledged yet.
    pub(super) fn note_change(&self, ticket: Ticket) {
        self.changes.lock().note(ticket.file, ticket.object);
    }

    /// Notes a change if `outcome` shows that the object is lost or damaged.
    pub(super) fn note_if_damaged<T>(&self, ticket: Ticket, outcome: &Result<T, DriveError>) {
        if outcome.as_ref().is_err_and(DriveError::is_damage) {
            self.note_change(ticket);
        }
    }
}
