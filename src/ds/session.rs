//! What a join grants, and the lease under which it may be used.

use std::sync::Arc;

use foldhash::HashMap;
use tokio::sync::watch;
use tokio::time::Instant;

use super::disk::LocalDisk;
use super::drive::Drive;
use crate::control::Link;
use crate::layout::{DriveId, Epoch, HandleKey};

/// Lasts as long as one link to the metadata server.
pub struct Session {
    pub link: Link,
    pub key: HandleKey,
    /// Handles below this are from an earlier term.
    pub floor: Epoch,
    pub drives: HashMap<DriveId, Arc<Drive<LocalDisk>>>,
}

struct Grant {
    session: Arc<Session>,
    until: Instant,
}

#[derive(Default)]
pub struct LeaseKeeper(watch::Sender<Option<Grant>>);

impl LeaseKeeper {
    pub fn grant(&self, session: Arc<Session>, until: Instant) {
        self.0.send_replace(Some(Grant { session, until }));
    }

    pub fn revoke(&self) {
        self.0.send_replace(None);
    }

    pub fn current(&self) -> Option<Arc<Session>> {
        self.0
            .borrow()
            .as_ref()
            .filter(|grant| Instant::now() < grant.until)
            .map(|grant| grant.session.clone())
    }

    pub async fn wait(&self) -> Arc<Session> {
        let mut grants = self.0.subscribe();
        loop {
            if let Some(session) = self.current() {
                return session;
            }
            // The sender is `self`, so this cannot fail.
            let _ = grants.changed().await;
        }
    }
}
