//! A server that starts on a blank store, which may stand where a lost one was.
//!
//! Mounted clients would be told that all their handles are stale, and would drop their opens and locks for good. So
//! they are left waiting until it is clear that the cluster is a new one.

use std::time::Duration;

use crate::MetadataServer;
use crate::core::Core;
use crate::error::FsError;

/// The data servers of a lost store dial more often than this.
const DIAL_INTERVAL_MAX: Duration = Duration::from_secs(3);

impl Core {
    /// Whether the store has never held anything, and the only drives that have come belong to another.
    pub(crate) fn replaces_a_lost_store(&mut self) -> Result<bool, FsError> {
        Ok(self.cluster.has_met_foreign_drives() && self.is_blank()?)
    }

    /// Whether that is so, or the lost store's drives have yet to have their chance to show it.
    pub(crate) fn may_replace_a_lost_store(&mut self) -> Result<bool, FsError> {
        let is_early = self.now < self.cluster.began_at() + DIAL_INTERVAL_MAX;
        Ok((is_early || self.cluster.has_met_foreign_drives()) && self.is_blank()?)
    }

    fn is_blank(&mut self) -> Result<bool, FsError> {
        Ok(!self.cluster.has_drives() && self.tables.is_unused()?)
    }
}

impl MetadataServer {
    pub(crate) async fn hold_clients_if_blank(&self) {
        let check =
            |core: &mut Core| if core.may_replace_a_lost_store()? { Err(FsError::Wait) } else { Ok(()) };
        // A store that cannot be read is not a blank one.
        let _ = self.eventually(check).await;
    }
}
