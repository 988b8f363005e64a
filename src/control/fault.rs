//! How failures of buckets and imported directories become a [`RemoteFault`].

use std::fmt::{self, Display};
use std::io;

use rustix::io::Errno;

use crate::{Outcome, RemoteFault, RemoteOutcome};

/// The length at which a reason is truncated. Reasons quote other servers, which may say a lot.
const REASON_CHARACTERS_MAX: usize = 500;

impl RemoteFault {
    pub fn bad(reason: impl Display) -> Self {
        Self::Bad { reason: one_line(reason) }
    }

    pub fn away(reason: impl Display) -> Self {
        Self::Away { reason: one_line(reason) }
    }

    pub fn refused(reason: impl Display) -> Self {
        Self::Refused { reason: one_line(reason) }
    }

    /// The fault of an imported file that is no longer the version that was imported.
    pub fn changed() -> Self {
        Self::bad("it has changed since it was imported")
    }

    /// Says what the fault is about.
    pub fn of(self, subject: impl Display) -> Self {
        match self {
            Self::Bad { reason } => Self::bad(format!("{subject}: {reason}")),
            Self::Away { reason } => Self::away(format!("{subject}: {reason}")),
            Self::Refused { reason } => Self::refused(format!("{subject}: {reason}")),
        }
    }
}

impl Display for RemoteFault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (Self::Bad { reason } | Self::Away { reason } | Self::Refused { reason }) = self;
        out.write_str(reason)
    }
}

impl std::error::Error for RemoteFault {}

impl From<Errno> for RemoteFault {
    fn from(error: Errno) -> Self {
        match error {
            Errno::LOOP => Self::bad("its path has a symbolic link in it"),
            Errno::XDEV => Self::bad("its path leads out of the imported directory"),
            Errno::NOENT | Errno::NOTDIR | Errno::NAMETOOLONG | Errno::INVAL => Self::bad(error),
            Errno::NOSYS => Self::away("imported directories need openat2, of Linux 5.6"),
            _ => Self::away(error),
        }
    }
}

impl From<io::Error> for RemoteFault {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(error) => error.into(),
            None if error.kind() == io::ErrorKind::UnexpectedEof => Self::bad("it is shorter than it says"),
            None => Self::away(error),
        }
    }
}

impl From<RemoteFault> for RemoteOutcome {
    fn from(fault: RemoteFault) -> Self {
        Self::Remote(fault)
    }
}

impl From<Outcome> for RemoteOutcome {
    fn from(outcome: Outcome) -> Self {
        Self::Local(outcome)
    }
}

fn one_line(reason: impl Display) -> String {
    let printable = |character: char| if character.is_control() { ' ' } else { character };
    reason.to_string().chars().take(REASON_CHARACTERS_MAX).map(printable).collect()
}
