//! The last moments of a server that was asked to stop, which spare its clients what a crash would cost them.
//!
//! Sessions' replies are not stored. So a RENAME that was done but not answered would be sent again after the
//! restart, and fail. And grace would last until each idle client next renews its lease, up to a minute later.

use std::sync::atomic::Ordering;
use std::time::Duration;

use fanfs_xdr::Xdr;
use fanfs_xdr::nfs4::CbOpcode;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::MetadataServer;

/// A call that takes longer is waiting for something, and has changed nothing yet or may be repeated.
const PATIENCE: Duration = Duration::from_secs(1);
/// For calls to reach their slots, and for replies to reach the wire.
const PAUSE: Duration = Duration::from_millis(50);
/// Any number would do, since the sessions are about to end.
const TARGET_HIGHEST_SLOT: u32 = 1;

impl MetadataServer {
    /// A new call is left for the next server. NFS4ERR_DELAY in its place would make Linux rest for 15 s.
    pub(crate) async fn hold_if_closing(&self) {
        if self.is_closing.load(Ordering::Relaxed) {
            std::future::pending().await
        }
    }

    pub(crate) async fn wind_down(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
        let finish_calls = async {
            sleep(PAUSE).await;
            while self.lock().state.has_running_calls() {
                sleep(PAUSE).await;
            }
        };
        let _ = timeout(PATIENCE, async { tokio::join!(biased; finish_calls, self.rouse_clients()) }).await;
        sleep(PAUSE).await;
    }

    /// Linux answers CB_RECALL_SLOT (RFC 8881 section 20.8) with a SEQUENCE of its own. That is held, so it keeps
    /// dialling, and reclaims as soon as a server is back.
    async fn rouse_clients(&self) {
        let awaited: Vec<_> = {
            let clients = &self.lock().state.clients;
            clients.iter().filter(|(_, client)| client.recorded_at.is_some()).map(|(&id, _)| id).collect()
        };
        let arguments = TARGET_HIGHEST_SLOT.to_bytes();
        join_all(awaited.into_iter().map(|id| self.call_back(id, CbOpcode::RecallSlot, &arguments, None)))
            .await;
    }
}
