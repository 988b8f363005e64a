//! A session's way back to its client (RFC 8881 section 2.10.3.1).

use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use fanfs_rpc::{Connection, Credential, Target};
use fanfs_xdr::nfs4::{
    CALLBACK_VERSION, CallbackSecurity, CbCompoundArgs, CbOpcode, CbSequenceArgs, CbSequenceOk,
    ChannelAttributes, CompoundReply, Procedure, ReferringCall, ReferringCalls, SessionId, Status,
};
use fanfs_xdr::{Decoder, Encoder, List, Opaque, Xdr};
use tokio::time::timeout;

use super::sessions::CallId;

const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Linux's most for `nconnect`. The newest are kept.
const CONNECTIONS_MAX: usize = 16;

#[derive(Clone, Default)]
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
    /// Every call of the session reads this.
    route: ArcSwap<Route>,
    slot: tokio::sync::Mutex<Slot>,
}

impl BackChannel {
    pub fn new(session: SessionId, minor_version: u32, limits: &ChannelAttributes) -> Self {
        let usable = limits.requests_max > 0 && limits.operations_max >= 2;
        Self { session, minor_version, usable, route: ArcSwap::default(), slot: Default::default() }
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
        let target = credential.map(|credential| Target { program, version, procedure, credential });
        self.route.rcu(|route| Route { target: target.clone(), ..Route::clone(route) });
        Ok(())
    }

    pub fn bind(&self, connection: &Connection) {
        self.route.rcu(|route| {
            let others =
                route.connections.iter().filter(|bound| !bound.is_closed() && bound.id() != connection.id());
            let connections = [connection].into_iter().chain(others).take(CONNECTIONS_MAX).cloned().collect();
            Route { target: route.target.clone(), connections, was_bound: true }
        });
    }

    fn way(&self) -> Option<(Connection, Target)> {
        let route = self.route.load();
        let connection = route.connections.iter().find(|bound| self.usable && !bound.is_closed())?;
        Some((connection.clone(), route.target.clone()?))
    }

    pub fn is_up(&self) -> bool {
        self.way().is_some()
    }

    pub fn is_broken(&self) -> bool {
        let route = self.route.load();
        route.was_bound && route.connections.iter().all(Connection::is_closed)
    }

    /// The operation's status and its results; `None` if the client did not get that far. The client first waits
    /// for its reply to the `referring` call, which this one may have overtaken.
    pub async fn call(
        &self,
        opcode: CbOpcode,
        arguments: &Bytes,
        referring: Option<CallId>,
    ) -> Option<(Status, Decoder)> {
        // Without a limit here, calls to a client that never answers would pile up.
        let mut slot = timeout(CALL_TIMEOUT, self.slot.lock()).await.ok()?;
        if slot.in_doubt {
            // The client may have seen the id, and would answer from its cache. This uses it up either way.
            self.exchange(&mut slot, None, None).await?;
        }
        let mut reply = self.exchange(&mut slot, Some((opcode, arguments)), referring).await?;
        reply.get::<CbSequenceOk>().ok()?;
        Some((next_status(&mut reply)?, reply))
    }

    /// Sends CB_SEQUENCE and `operation`, and gives what follows the status of the first.
    async fn exchange(
        &self,
        slot: &mut Slot,
        operation: Option<(CbOpcode, &Bytes)>,
        referring: Option<CallId>,
    ) -> Option<Decoder> {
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
            referring: referring.into_iter().map(referring_calls).collect(),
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

fn referring_calls(CallId { session, slot, sequence }: CallId) -> ReferringCalls {
    ReferringCalls { session, calls: List(vec![ReferringCall { sequence, slot }]) }
}

fn next_status(reply: &mut Decoder) -> Option<Status> {
    reply.get::<u32>().and_then(|_opcode| reply.get()).ok()
}
