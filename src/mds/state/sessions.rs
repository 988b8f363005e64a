//! Sessions and their connections (RFC 8881 sections 2.10, 18.34, 18.36, 18.37 and 18.46).

use std::sync::Arc;

use bytes::Bytes;
use fanfs_rpc::Connection;
use fanfs_xdr::nfs4::{
    BackchannelCtlArgs, ChannelAttributes, ClientId, CreateSessionArgs, CreateSessionOk, SequenceArgs,
    SequenceFlags, SequenceOk, SessionFlags, SessionId, Status,
};
use tokio::time::Instant;

use super::back_channel::BackChannel;
use super::clients::{Incarnations, Principal};
use super::slots::{Arrival, Slot};
use super::{SESSIONS_PER_CLIENT_MAX, SLOTS_MAX, SLOTS_PER_SESSION_MAX, State};
use crate::RECORD_BYTES_MAX;
use crate::core::Core;

const OPERATIONS_MAX: u32 = 256;
const CACHED_REPLY_BYTES_MAX: u32 = 8192;
/// An RPC header and a lone SEQUENCE.
const REQUEST_BYTES_MIN: u32 = 88;
const REPLY_BYTES_MIN: u32 = 80;
/// Linux's `nconnect` is at most 16. Beyond this the oldest is forgotten, and binds again when used.
const CONNECTIONS_PER_SESSION_MAX: usize = 64;

pub struct Session {
    client: ClientId,
    fore: ChannelAttributes,
    slots: Vec<Slot>,
    connections: Vec<Connection>,
    pub back: Arc<BackChannel>,
}

impl Session {
    fn bind(&mut self, connection: &Connection) {
        if !self.is_bound_to(connection) {
            self.connections.retain(|bound| !bound.is_closed());
            if self.connections.len() == CONNECTIONS_PER_SESSION_MAX {
                self.connections.remove(0);
            }
            self.connections.push(connection.clone());
        }
    }

    fn is_bound_to(&self, connection: &Connection) -> bool {
        self.connections.iter().any(|bound| bound.id() == connection.id())
    }
}

/// A COMPOUND's hold on its slot.
#[derive(Clone, Copy)]
pub struct Turn {
    pub client: ClientId,
    pub arguments: SequenceArgs,
    pub limits: ChannelAttributes,
}

/// What a session has to know of a COMPOUND to admit it.
pub struct Request {
    pub bytes: usize,
    pub operations: u32,
    /// Tells a retry from another request.
    pub fingerprint: u64,
    /// The reply's length up to the end of SEQUENCE's result.
    pub reply_bytes: usize,
}

/// Names a call, for a recall of what it granted (RFC 8881 section 2.10.6.3).
#[derive(Clone, Copy)]
pub struct CallId {
    pub session: SessionId,
    pub slot: u32,
    pub sequence: u32,
}

impl Turn {
    pub fn call_id(&self) -> CallId {
        let SequenceArgs { session, slot, sequence, .. } = self.arguments;
        CallId { session, slot, sequence }
    }

    pub fn check_fits(&self, reply_bytes: usize) -> Result<(), Status> {
        if reply_bytes > self.limits.response_bytes_max as usize {
            Err(Status::RepTooBig)
        } else if self.arguments.cache_this && reply_bytes > self.limits.cached_response_bytes_max as usize {
            Err(Status::RepTooBigToCache)
        } else {
            Ok(())
        }
    }
}

pub enum Sequenced {
    New(Turn, SequenceOk),
    /// It has run before; the whole reply, if that was kept.
    Retry(SequenceOk, Option<Bytes>),
}

impl State {
    fn session(&mut self, id: SessionId) -> Result<&mut Session, Status> {
        self.sessions.get_mut(&id).ok_or(Status::BadSession)
    }

    pub(super) fn remove_session(&mut self, id: SessionId) {
        if let Some(session) = self.sessions.remove(&id) {
            self.slot_count -= session.slots.len();
            self.clients.entry(session.client).and_modify(|client| client.sessions.retain(|&own| own != id));
        }
    }

    pub fn destroy_session(&mut self, id: SessionId, connection: &Connection) -> Result<(), Status> {
        if !self.session(id)?.is_bound_to(connection) {
            return Err(Status::ConnNotBoundToSession);
        }
        self.remove_session(id);
        Ok(())
    }

    pub fn bind_connection(
        &mut self,
        id: SessionId,
        connection: &Connection,
        for_callbacks: bool,
    ) -> Result<(), Status> {
        let session = self.session(id)?;
        session.bind(connection);
        if for_callbacks {
            session.back.bind(connection);
        }
        Ok(())
    }

    pub fn redirect_callbacks(
        &mut self,
        id: SessionId,
        arguments: &BackchannelCtlArgs,
    ) -> Result<(), Status> {
        self.session(id)?.back.redirect(arguments.callback_program, &arguments.callback_security)
    }

    pub fn sequence(
        &mut self,
        arguments: SequenceArgs,
        connection: &Connection,
        request: Request,
        now: Instant,
    ) -> Result<Sequenced, Status> {
        let session = self.sessions.get_mut(&arguments.session).ok_or(Status::BadSession)?;
        if request.bytes > session.fore.request_bytes_max as usize {
            return Err(Status::ReqTooBig);
        }
        if request.operations > session.fore.operations_max {
            return Err(Status::TooManyOps);
        }
        // A SEQUENCE that fails must leave its slot as it was (RFC 8881 section 2.10.6.1.2).
        let turn = Turn { client: session.client, arguments, limits: session.fore };
        turn.check_fits(request.reply_bytes)?;
        let client = self.clients.get_mut(&session.client).ok_or(Status::BadSession)?;
        let slot = session.slots.get_mut(arguments.slot as usize).ok_or(Status::BadSlot)?;
        let arrival = slot.begin(arguments.sequence, request.fingerprint)?;
        session.bind(connection);
        client.renewed_at = now;

        let mut flags = SequenceFlags::empty();
        // Linux answers this by binding its connections again.
        flags.set(SequenceFlags::CB_PATH_DOWN_SESSION, session.back.is_broken());
        if client.revoked > 0 {
            flags.insert(SequenceFlags::RECALLABLE_STATE_REVOKED);
            client.told_of_loss_at.get_or_insert(now);
        }
        let SequenceArgs { session: id, sequence, slot, .. } = arguments;
        let highest_slot = session.fore.requests_max - 1;
        let reply = SequenceOk {
            session: id,
            sequence,
            slot,
            highest_slot,
            target_highest_slot: highest_slot,
            flags,
        };
        Ok(match arrival {
            Arrival::New => Sequenced::New(turn, reply),
            Arrival::Retry(cached) => Sequenced::Retry(reply, cached),
        })
    }

    pub(super) fn has_running_calls(&self) -> bool {
        self.sessions.values().flat_map(|session| &session.slots).any(Slot::is_running)
    }

    pub fn finish_turn(&mut self, turn: &Turn, reply: Option<Bytes>, now: Instant) {
        if let Some(session) = self.sessions.get_mut(&turn.arguments.session) {
            session.slots[turn.arguments.slot as usize].finish(reply);
            self.renew(turn.client, now);
        }
    }

    fn negotiate(&self, asked: &CreateSessionArgs) -> Result<(ChannelAttributes, ChannelAttributes), Status> {
        let too_small = |channel: &ChannelAttributes| {
            channel.request_bytes_max < REQUEST_BYTES_MIN || channel.response_bytes_max < REPLY_BYTES_MIN
        };
        if SessionFlags::from_bits(asked.flags.bits()).is_none() {
            return Err(Status::Inval);
        }
        if too_small(&asked.fore) || too_small(&asked.back) || asked.fore.requests_max == 0 {
            return Err(Status::TooSmall);
        }
        // As the table fills, sessions get fewer slots, so that the last clients still get some.
        let spare_slots = (SLOTS_MAX - self.slot_count).div_ceil(1024) as u32;
        if spare_slots == 0 {
            return Err(Status::NoSpc);
        }
        let fore = ChannelAttributes {
            header_pad_bytes: 0,
            request_bytes_max: asked.fore.request_bytes_max.min(RECORD_BYTES_MAX),
            response_bytes_max: asked.fore.response_bytes_max.min(RECORD_BYTES_MAX),
            cached_response_bytes_max: asked.fore.cached_response_bytes_max.min(CACHED_REPLY_BYTES_MAX),
            operations_max: asked.fore.operations_max.min(OPERATIONS_MAX),
            requests_max: asked.fore.requests_max.min(SLOTS_PER_SESSION_MAX).min(spare_slots),
            rdma_ird: None,
        };
        Ok((fore, ChannelAttributes { header_pad_bytes: 0, rdma_ird: None, ..asked.back }))
    }
}

impl Core {
    pub fn create_session(
        &mut self,
        asked: &CreateSessionArgs,
        principal: Principal,
        connection: &Connection,
        minor_version: u32,
    ) -> Result<CreateSessionOk, Status> {
        let client = self.state.client(asked.client)?;
        if !client.confirmed && client.principal != principal {
            return Err(Status::ClientIdInUse);
        }
        match (asked.sequence.wrapping_sub(client.create_sequence), &client.create_reply) {
            (0, Some(reply)) => return Ok(reply.clone()),
            (1, _) if client.sessions.len() < SESSIONS_PER_CLIENT_MAX => {}
            (1, _) => return Err(Status::NoSpc),
            _ => return Err(Status::SeqMisordered),
        }
        let (owner, confirmed) = (client.owner.clone(), client.confirmed);
        let (fore, back) = self.state.negotiate(asked)?;
        let id = SessionId(fanfs_rt::rng::random());
        let channel = BackChannel::new(id, minor_version, &back);
        channel.redirect(asked.callback_program, &asked.callback_security)?;
        if !confirmed {
            // It may not have rebooted but be another machine of the same name, so it is fenced like any other.
            if let Some(former) =
                self.state.owners.get(&owner).and_then(|incarnations| incarnations.confirmed)
            {
                self.expel(former)?;
            }
            self.state
                .owners
                .insert(owner, Incarnations { confirmed: Some(asked.client), unconfirmed: None });
        }

        let flags = asked.flags & SessionFlags::CONN_BACK_CHAN;
        if !flags.is_empty() {
            channel.bind(connection);
        }
        let slots = vec![Slot::default(); fore.requests_max as usize];
        self.state.slot_count += slots.len();
        let session = Session {
            client: asked.client,
            fore,
            slots,
            connections: vec![connection.clone()],
            back: Arc::new(channel),
        };
        self.state.sessions.insert(id, session);
        let reply = CreateSessionOk { session: id, sequence: asked.sequence, flags, fore, back };
        let client = self.state.client(asked.client)?;
        (client.confirmed, client.renewed_at) = (true, self.now);
        (client.create_sequence, client.create_reply) = (asked.sequence, Some(reply.clone()));
        client.sessions.push(id);
        Ok(reply)
    }
}
