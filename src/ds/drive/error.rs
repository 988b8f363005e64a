//! What can go wrong on a drive, and which errors of the kernel are the object's fault.

use std::io;

use rustix::io::Errno;

use crate::disk::GivenUp;
use crate::journal::Closed;

#[derive(Debug, thiserror::Error)]
pub enum DriveError {
    #[error("the handle is fenced")]
    Fenced,
    #[error("the object is missing or too short")]
    Lost,
    #[error("the object's bytes do not match their checksums")]
    Damaged,
    #[error("the drive is full")]
    Full,
    #[error("the drive is at its limit of open objects")]
    Saturated,
    #[error("the call has waited for too long")]
    Late,
    #[error("the drive has failed")]
    Failed,
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for DriveError {
    fn from(error: io::Error) -> Self {
        let is_given_up = error.get_ref().is_some_and(|cause| cause.is::<GivenUp>());
        if is_given_up { Self::Failed } else { Self::Io(error) }
    }
}

impl DriveError {
    /// Whether the fault lies with this copy of the object.
    pub fn is_damage(&self) -> bool {
        match self {
            Self::Lost | Self::Damaged => true,
            Self::Io(error) => !is_shortage(error),
            Self::Fenced | Self::Full | Self::Saturated | Self::Late | Self::Failed => false,
        }
    }
}

impl From<Closed> for DriveError {
    fn from(_: Closed) -> Self {
        Self::Failed
    }
}

pub fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// Whether the process or the disk has run short of something. Such an error says nothing about the object.
pub fn is_shortage(error: &io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    is_out_of_space(error) || matches!(errno, Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::AGAIN))
}

/// Whether this is what Linux reports for a bad sector, or for a failed check in the device or the file system.
pub fn is_unreadable(error: &io::Error) -> bool {
    let errno = Errno::from_io_error(error);
    matches!(errno, Some(Errno::IO | Errno::NODATA | Errno::ILSEQ | Errno::BADMSG | Errno::UCLEAN))
}

/// Classifies an error in reading what must be there.
pub fn as_damage(error: io::Error) -> DriveError {
    let is_damage = is_unreadable(&error) || error.kind() == io::ErrorKind::NotFound;
    if is_damage { DriveError::Damaged } else { error.into() }
}
