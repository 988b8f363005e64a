//! Calls to clients over a session's back channel (RFC 8881 section 20).

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout};

use super::State;
use super::holdings::Serial;
use crate::mds::MetadataServer;
use crate::rpc::{Connection, Credential, Target};
use crate::xdr::nfs4::{
    CALLBACK_VERSION, CallbackSecurity, CbCompoundArgs, CbNotifyLockArgs, CbOpcode, CbSequenceArgs,
    CbSequenceOk, ChannelAttributes, ClientId, CompoundReply, Procedure, SessionId, Status,
};
use crate::xdr::{Decoder, Encoder, List, Opaque, Xdr};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE_MIN: Duration = Duration::from_millis(10);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(1);

pub enum Callback {
    /// Of a delegation or a layout. It is repeated until the client agrees or the entry is gone.
    Recall(Serial),
    /// A hint only: the client also polls.
    NotifyLock(CbNotifyLockArgs),
}

#[derive(Default)]
struct Route {
    target: Option<Target>,
    connections: Vec<Connection>,
    was_bound: bool,
}

#[derive(Default)]
struct Slot {
    last_sequence: u32,
    /// The next id has been sent, and the client has not been heard to take it.
    in_doubt: bool,
}

/// Uses one slot, so a client's callbacks go one at a time.
pub struct BackChannel {
    session: SessionId,
    minor_version: u32,
    usable: bool,
    route: Mutex<Route>,
    slot: tokio::sync::Mutex<Slot>,
}

impl BackChannel {
    pub fn new(session: SessionId, minor_version: u32, limits: &ChannelAttributes) -> Self {
        let usable = limits.requests_max > 0 && limits.operations_max >= 2;
        Self { session, minor_version, usable, route: Mutex::default(), slot: Default::default() }
    }

    pub fn redirect(&self, program: u32, choices: &[CallbackSecurity]) -> Result<(), Status> {
        let credential = choices.iter().find_map(|choice| match choice {
            CallbackSecurity::None => Some(Credential::None),
            // Through its wire form, so that it does not pin the request's buffer.
            CallbackSecurity::Sys(user) => Xdr::from_bytes(user.to_bytes()).ok().map(Credential::Sys),
            CallbackSecurity::Gss { .. } => None,
        });
        if credential.is_none() && !choices.is_empty() {
            return Err(Status::EncrAlgUnsupp);
        }
        let (version, procedure) = (CALLBACK_VERSION, Procedure::Compound as u32);
        self.route.lock().target =
            credential.map(|credential| Target { program, version, procedure, credential });
        Ok(())
    }

    pub fn bind(&self, connection: &Connection) {
        const CONNECTIONS_MAX: usize = 16;
        let route = &mut *self.route.lock();
        route.connections.retain(|bound| !bound.is_closed() && bound.id() != connection.id());
        route.connections.truncate(CONNECTIONS_MAX - 1);
        route.connections.insert(0, connection.clone());
        route.was_bound = true;
    }

    fn way(&self) -> Option<(Connection, Target)> {
        let route = self.route.lock();
        let connection = route.connections.iter().find(|bound| self.usable && !bound.is_closed())?;
        Some((connection.clone(), route.target.clone()?))
    }

    pub fn is_broken(&self) -> bool {
        let route = self.route.lock();
        route.was_bound && route.connections.iter().all(Connection::is_closed)
    }

    /// The operation's status and its results; `None` if the client did not get that far.
    async fn call(&self, opcode: CbOpcode, arguments: &Bytes) -> Option<(Status, Decoder)> {
        // Without a limit here, calls to a client that never answers would pile up.
        let mut slot = timeout(CALL_TIMEOUT, self.slot.lock()).await.ok()?;
        if slot.in_doubt {
            // The client may have seen the id, and would answer from its cache. This uses it up either way.
            self.exchange(&mut slot, None).await?;
        }
        let mut reply = self.exchange(&mut slot, Some((opcode, arguments))).await?;
        reply.get::<CbSequenceOk>().ok()?;
        Some((next_status(&mut reply)?, reply))
    }

    /// Sends CB_SEQUENCE and `operation`, and gives what follows the status of the first.
    async fn exchange(&self, slot: &mut Slot, operation: Option<(CbOpcode, &Bytes)>) -> Option<Decoder> {
        let (connection, target) = self.way()?;
        let sequence = slot.last_sequence.wrapping_add(1);
        let mut call = Encoder::of(&CbCompoundArgs {
            tag: Opaque::default(),
            minor_version: self.minor_version,
            callback_ident: 0,
            count: 1 + u32::from(operation.is_some()),
        });
        call.put(&CbOpcode::Sequence).put(&CbSequenceArgs {
            session: self.session,
            sequence,
            slot: 0,
            highest_slot: 0,
            cache_this: false,
            referring: List::default(),
        });
        if let Some((opcode, arguments)) = operation {
            call.put(&opcode).raw(arguments);
        }

        slot.in_doubt = true;
        let mut reply = timeout(CALL_TIMEOUT, connection.call(&target, call)).await.ok()?.ok()?;
        reply.get::<CompoundReply>().ok()?;
        let status = next_status(&mut reply)?;
        matches!(status, Status::Ok | Status::RetryUncachedRep | Status::SeqFalseRetry).then(|| {
            *slot = Slot { last_sequence: sequence, in_doubt: false };
            reply
        })
    }
}

fn next_status(reply: &mut Decoder) -> Option<Status> {
    reply.get::<u32>().and_then(|_opcode| reply.get()).ok()
}

impl State {
    pub(super) fn back_channel(&self, client: ClientId) -> Option<Arc<BackChannel>> {
        let sessions =
            self.clients.get(&client)?.sessions.iter().rev().filter_map(|id| self.sessions.get(id));
        sessions.map(|session| &session.back).find(|back| back.way().is_some()).cloned()
    }

    pub(super) fn queue(&self, callback: Callback) {
        // It fails only once the server has stopped.
        let _ = self.callbacks.send(callback);
    }
}

impl MetadataServer {
    pub(super) async fn call_back(
        &self,
        client: ClientId,
        opcode: CbOpcode,
        arguments: &Bytes,
    ) -> Option<(Status, Decoder)> {
        let channel = self.lock().state.back_channel(client)?;
        let answer = channel.call(opcode, arguments).await;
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
            Callback::NotifyLock(notice) => {
                drop(self.call_back(notice.owner.client, CbOpcode::NotifyLock, &notice.to_bytes()).await)
            }
            Callback::Recall(serial) => self.recall(serial).await,
        }
    }

    async fn recall(&self, serial: Serial) {
        let mut pause = RETRY_PAUSE_MIN;
        loop {
            let Some((client, opcode, arguments)) = self.lock().state.recall_call(serial) else { return };
            match self.call_back(client, opcode, &arguments).await {
                Some((Status::Ok, _)) => {
                    let mut core = self.lock();
                    core.state.note_recall_accepted(serial);
                    return core.note_progress();
                }
                Some((Status::NoMatchingLayout, _)) => {
                    let _ = self.transact(|core| core.release(serial));
                    return;
                }
                // Also BADHANDLE and BAD_STATEID: the recall may have overtaken the grant.
                _ => sleep(pause).await,
            }
            pause = RETRY_PAUSE_MAX.min(pause * 2);
        }
    }
}

impl State {
    /// `None` once there is nothing left to recall.
    fn recall_call(&self, serial: Serial) -> Option<(ClientId, CbOpcode, Bytes)> {
        use super::holdings::Holding;
        let entry = self.entries.get(&serial)?;
        match &entry.holding {
            Holding::Delegation(delegation) => Some((
                entry.client,
                CbOpcode::Recall,
                delegation.recall_arguments(self.stateid(serial)).to_bytes(),
            )),
            Holding::Layout(layout) => {
                Some((entry.client, CbOpcode::LayoutRecall, layout.recall_arguments()?.to_bytes()))
            }
            _ => None,
        }
    }
}
