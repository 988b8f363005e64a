//! Recalls and notices (RFC 8881 section 20): queued under the core's lock, and sent outside it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fanfs_xdr::nfs4::{CbNotifyLockArgs, CbOpcode, ClientId, Status};
use fanfs_xdr::{Decoder, Xdr};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::sleep;

use super::back_channel::BackChannel;
use super::holdings::{Holding, Serial};
use super::{CallId, State};
use crate::MetadataServer;

const RETRY_PAUSE_MIN: Duration = Duration::from_millis(10);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(1);

pub enum Callback {
    /// Of a delegation or a layout. It is repeated until the client agrees or the entry is gone.
    Recall(Serial),
    /// A hint only: the client also polls.
    NotifyLock(CbNotifyLockArgs),
}

impl State {
    pub(super) fn back_channel(&self, client: ClientId) -> Option<Arc<BackChannel>> {
        let sessions =
            self.clients.get(&client)?.sessions.iter().rev().filter_map(|id| self.sessions.get(id));
        sessions.map(|session| &session.back).find(|back| back.is_up()).cloned()
    }

    pub(super) fn queue(&self, callback: Callback) {
        // It fails only once the server has stopped.
        let _ = self.callbacks.send(callback);
    }

    /// `None` once there is nothing left to recall.
    fn recall_call(&self, serial: Serial) -> Option<(ClientId, CbOpcode, Bytes, CallId)> {
        let entry = self.entries.get(&serial)?;
        match &entry.holding {
            Holding::Delegation(delegation) => Some((
                entry.client,
                CbOpcode::Recall,
                delegation.recall_arguments(self.stateid(serial)).to_bytes(),
                delegation.granted_by,
            )),
            Holding::Layout(layout) => Some((
                entry.client,
                CbOpcode::LayoutRecall,
                layout.recall_arguments()?.to_bytes(),
                layout.granted_by,
            )),
            _ => None,
        }
    }
}

impl MetadataServer {
    pub(super) async fn call_back(
        &self,
        client: ClientId,
        opcode: CbOpcode,
        arguments: &Bytes,
        referring: Option<CallId>,
    ) -> Option<(Status, Decoder)> {
        let channel = self.lock().state.back_channel(client)?;
        let answer = channel.call(opcode, arguments, referring).await;
        self.metrics.count_callback(opcode, answer.as_ref().map(|(status, _)| *status));
        answer
    }

    pub async fn send_callbacks(self: &Arc<Self>, mut queue: UnboundedReceiver<Callback>) {
        let mut running = tokio::task::JoinSet::new();
        loop {
            tokio::select! {
                biased;
                Some(_) = running.join_next() => {}
                Some(callback) = queue.recv() => drop(running.spawn(self.clone().deliver(callback))),
                else => return,
            }
        }
    }

    async fn deliver(self: Arc<Self>, callback: Callback) {
        match callback {
            Callback::NotifyLock(notice) => drop(
                self.call_back(notice.owner.client, CbOpcode::NotifyLock, &notice.to_bytes(), None).await,
            ),
            Callback::Recall(serial) => self.recall(serial).await,
        }
    }

    async fn recall(&self, serial: Serial) {
        let mut pause = RETRY_PAUSE_MIN;
        loop {
            let Some((client, opcode, arguments, granted_by)) = self.lock().state.recall_call(serial) else {
                return;
            };
            match self.call_back(client, opcode, &arguments, Some(granted_by)).await {
                Some((Status::Ok, _)) => return,
                Some((Status::NoMatchingLayout, _)) => {
                    let _ = self.transact(|core| core.release(serial));
                    return;
                }
                // Also BADHANDLE and BAD_STATEID: a client need not wait for the referring call.
                _ => sleep(pause).await,
            }
            pause = RETRY_PAUSE_MAX.min(pause * 2);
        }
    }
}
