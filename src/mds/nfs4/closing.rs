//! The last moments of a server that was asked to stop, which spare its clients what a crash would cost them.
//!
//! Calls that are under way get their replies. And grace would otherwise last until each idle client next
//! renews its lease, up to a minute later.

use std::sync::atomic::Ordering;
use std::time::Duration;

use fanfs_xdr::Xdr;
use fanfs_xdr::nfs4::CbOpcode;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::Nfs4Server;
use crate::state::CallbackCall;

/// A call that takes longer is waiting for something, and has changed nothing yet or may be repeated.
const TIMEOUT: Duration = Duration::from_secs(1);

/// The time for calls to reach their slots, and for replies to reach the wire.
const PAUSE: Duration = Duration::from_millis(50);

/// The slot that CB_RECALL_SLOT names. Any would do, since the sessions are about to end.
const TARGET_HIGHEST_SLOT: u32 = 1;

impl Nfs4Server {
    /// Holds a new call while the server closes, for the next server. NFS4ERR_DELAY would make Linux rest for 15 s.
    pub async fn hold_if_closing(&self) {
        if self.is_closing.load(Ordering::Relaxed) {
            std::future::pending().await
        }
    }

    pub async fn wind_down(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
        let finish_calls = async {
            sleep(PAUSE).await;
            while self.fs.state().clients().has_running_calls() {
                sleep(PAUSE).await;
            }
        };
        let _ = timeout(TIMEOUT, async { tokio::join!(biased; finish_calls, self.rouse_clients()) }).await;
        sleep(PAUSE).await;
    }

    /// Has every client send a call. Linux answers CB_RECALL_SLOT (RFC 8881 section 20.8) with a SEQUENCE of its own.
    /// That is held, so it keeps dialling, and reclaims as soon as a server is back.
    async fn rouse_clients(&self) {
        let call = |client| {
            self.call_back(CallbackCall {
                client,
                opcode: CbOpcode::RecallSlot,
                arguments: TARGET_HIGHEST_SLOT.to_bytes(),
                referring: None,
            })
        };
        join_all(self.fs.state().clients().recorded().into_iter().map(call)).await;
    }
}
