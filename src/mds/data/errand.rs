//! Having a data server seek, allocate or copy, under the same handles and fences as a client.

use tracing::error;

use super::{Access, Grant};
use crate::control::{Contents, Errand, Link, Outcome, Position};
use crate::layout::{DataHandle, FileId, Rights};
use crate::mds::MetadataServer;
use crate::mds::core::{Core, Patience};
use crate::mds::error::FsError;

/// Well below the calls that a link carries at a time, so that intents and probes always get through.
pub(super) const ERRANDS_MAX: usize = 128;

impl Core {
    /// A handle, and the link to its drive.
    pub(super) fn reach(
        &mut self,
        file: FileId,
        offset: u64,
        access: Access,
    ) -> Result<(Grant, Link), FsError> {
        let inode = self.tables.inode(file)?;
        let grant = self.grant(inode, offset, access)?;
        Ok((grant, self.cluster.link_to(grant.handle.drive, self.now)?))
    }
}

impl MetadataServer {
    pub(super) fn position(&self, handle: DataHandle, offset: u64) -> Position {
        let handle = DataHandle { rights: handle.rights | Rights::PROXY, ..handle };
        Position { handle: handle.sign(&self.data_key), offset }
    }

    /// There is no timeout: a pull that was given up could land on later writes. The call ends with the
    /// link at the latest, and the node then finishes its errands before it serves again.
    pub(super) async fn send(&self, link: &Link, errand: &Errand) -> Result<Outcome, FsError> {
        let _permit = self.proxy.errands.acquire().await;
        match link.call(errand).await {
            Ok(Outcome::Again) | Err(_) => Err(FsError::Wait),
            Ok(Outcome::Full) => Err(FsError::NoSpace),
            Ok(Outcome::Failed { reason }) => {
                error!(peer = %link.connection().peer(), "cannot seek, allocate or copy: {reason:?}");
                Err(FsError::Io)
            }
            Ok(outcome) => Ok(outcome),
        }
    }

    /// Sends an errand that changes an object.
    pub(super) async fn store(&self, link: &Link, errand: &Errand) -> Result<Contents, FsError> {
        match self.send(link, errand).await? {
            Outcome::Stored(contents) => Ok(contents),
            _ => Err(FsError::Io),
        }
    }

    /// As `store`, for an object of `file`.
    pub(super) async fn store_in(&self, file: FileId, link: &Link, errand: &Errand) -> Result<(), FsError> {
        let stored = self.store(link, errand).await;
        let core = &mut *self.lock();
        core.activities.note_written(file, core.now);
        stored.map(drop)
    }

    /// Tries again, with new handles, while a fence or an absent server is in the way.
    pub(super) async fn insist<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T, FsError>
    where
        F: Future<Output = Result<T, FsError>>,
    {
        let mut patience = Patience::new(self);
        loop {
            match attempt().await {
                Err(FsError::Wait) if patience.wait().await => {}
                outcome => return outcome,
            }
        }
    }
}
