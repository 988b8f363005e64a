//! Sessions and their connections (RFC 8881 sections 2.10, 18.34, 18.36, 18.37 and 18.46).

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arc_swap::ArcSwap;
use bytes::Bytes;
use fanfs_rpc::Connection;
use fanfs_xdr::nfs4::{
    BackchannelCtlArgs, ChannelAttributes, CreateSessionArgs, CreateSessionOk, SequenceArgs, SequenceFlags,
    SequenceOk, SessionFlags, SessionId, Status,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::back_channel::BackChannel;
use super::client::{Client, Principal};
use super::clients::{Clients, Incarnations};
use super::slots::{Arrival, Slot};
use crate::limits::RECORD_BYTES_MAX;

const OPERATIONS_MAX: u32 = 256;

const CACHED_REPLY_BYTES_MAX: u32 = 8192;

/// An RPC header and a lone SEQUENCE.
const REQUEST_BYTES_MIN: u32 = 88;

const REPLY_BYTES_MIN: u32 = 80;

/// Linux's `nconnect` is at most 16. Beyond this the oldest is forgotten, and binds again when used.
const CONNECTIONS_PER_SESSION_MAX: usize = 64;

const SESSIONS_PER_CLIENT_MAX: usize = 16;
const SLOTS_PER_SESSION_MAX: u32 = 256;
/// The most slots of all sessions. A slot holds its last reply, which is typically 300 bytes.
pub(super) const SLOTS_MAX: usize = 1 << 20;

/// Its alignment keeps the count of its references, which every call changes, out of the cache lines of its fields.
#[repr(align(128))]
pub struct Session {
    client: Arc<Client>,
    fore: ChannelAttributes,
    back: Arc<BackChannel>,
    slots: Box<[Mutex<Slot>]>,
    connections: ArcSwap<Vec<Connection>>,
}

/// A COMPOUND's hold on its slot.
#[derive(Clone)]
pub struct SlotUse {
    session: Arc<Session>,
    pub arguments: SequenceArgs,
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

pub enum Sequenced {
    New(SlotUse, SequenceOk),
    /// The call has run before. This has its whole reply, if that was kept.
    Retry(SequenceOk, Option<Bytes>),
}

impl Session {
    fn is_bound_to(&self, connection: &Connection) -> bool {
        self.connections.load().iter().any(|bound| bound.id() == connection.id())
    }

    fn bind(&self, connection: &Connection) {
        if self.is_bound_to(connection) {
            return;
        }
        self.connections.rcu(|bound| {
            let others = bound.iter().filter(|bound| !bound.is_closed() && bound.id() != connection.id());
            Vec::from_iter([connection].into_iter().chain(others).take(CONNECTIONS_PER_SESSION_MAX).cloned())
        });
    }
}

impl SlotUse {
    pub fn client(&self) -> &Arc<Client> {
        &self.session.client
    }

    pub fn limits(&self) -> &ChannelAttributes {
        &self.session.fore
    }

    pub fn call_id(&self) -> CallId {
        let SequenceArgs { session, slot, sequence, .. } = self.arguments;
        CallId { session, slot, sequence }
    }

    pub fn check_fits(&self, reply_bytes: usize) -> Result<(), Status> {
        if reply_bytes > self.limits().response_bytes_max as usize {
            Err(Status::RepTooBig)
        } else if self.arguments.cache_this && reply_bytes > self.limits().cached_response_bytes_max as usize
        {
            Err(Status::RepTooBigToCache)
        } else {
            Ok(())
        }
    }

    pub fn redirect_callbacks(&self, arguments: &BackchannelCtlArgs) -> Result<(), Status> {
        self.session.back.redirect(arguments.callback_program, &arguments.callback_security)
    }

    /// Frees the slot, which keeps `reply` for a retry.
    pub fn finish(&self, reply: Option<Bytes>, now: Instant) {
        self.session.slots[self.arguments.slot as usize].lock().finish(reply);
        self.session.client.renew(now);
    }
}

impl Clients {
    fn session(&self, id: SessionId) -> Result<Arc<Session>, Status> {
        self.sessions.of(&id).get(&id).cloned().ok_or(Status::BadSession)
    }

    pub(super) fn remove_session(&self, id: SessionId) {
        let Some(session) = self.sessions.of(&id).remove(&id) else { return };
        self.slot_count.fetch_sub(session.slots.len(), Ordering::Relaxed);
        session.client.status().sessions.retain(|(own, _)| *own != id);
    }

    pub fn destroy_session(&self, id: SessionId, connection: &Connection) -> Result<(), Status> {
        if !self.session(id)?.is_bound_to(connection) {
            return Err(Status::ConnNotBoundToSession);
        }
        self.remove_session(id);
        Ok(())
    }

    pub fn bind_connection(
        &self,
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

    pub fn sequence(
        &self,
        arguments: SequenceArgs,
        connection: &Connection,
        request: Request,
        now: Instant,
    ) -> Result<Sequenced, Status> {
        let slot_use = SlotUse { session: self.session(arguments.session)?, arguments };
        let session = &slot_use.session;
        if request.bytes > session.fore.request_bytes_max as usize {
            return Err(Status::ReqTooBig);
        }
        if request.operations > session.fore.operations_max {
            return Err(Status::TooManyOps);
        }
        // A SEQUENCE that fails must leave its slot as it was (RFC 8881 section 2.10.6.1.2).
        slot_use.check_fits(request.reply_bytes)?;
        let arrival = session
            .slots
            .get(arguments.slot as usize)
            .ok_or(Status::BadSlot)?
            .lock()
            .begin(arguments.sequence, request.fingerprint)?;
        session.bind(connection);
        let mut flags = SequenceFlags::empty();
        // Linux answers this by binding its connections again.
        flags.set(SequenceFlags::CB_PATH_DOWN_SESSION, session.back.is_broken());
        let mut client = session.client.status();
        if session.client.is_expelled() {
            return Err(Status::BadSession);
        }
        client.renewed_at = now;
        if client.revoked > 0 {
            flags.insert(SequenceFlags::RECALLABLE_STATE_REVOKED);
            client.told_of_loss_at.get_or_insert(now);
        }
        drop(client);
        let (SequenceArgs { session: id, sequence, slot, .. }, highest_slot) =
            (arguments, session.fore.requests_max - 1);
        let reply = SequenceOk {
            session: id,
            sequence,
            slot,
            highest_slot,
            target_highest_slot: highest_slot,
            flags,
        };
        Ok(match arrival {
            Arrival::New => Sequenced::New(slot_use, reply),
            Arrival::Retry(cached) => Sequenced::Retry(reply, cached),
        })
    }

    pub fn has_running_calls(&self) -> bool {
        let sessions: Vec<_> =
            self.sessions.each().flat_map(|shard| Vec::from_iter(shard.values().cloned())).collect();
        sessions.iter().flat_map(|session| &session.slots).any(|slot| slot.lock().is_running())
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
        let spare_slots = (SLOTS_MAX - self.slot_count.load(Ordering::Relaxed)).div_ceil(1024) as u32;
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

    /// Answers CREATE_SESSION. NFS4ERR_DELAY lasts until the client's former incarnation has gone.
    pub fn create_session(
        &self,
        asked: &CreateSessionArgs,
        principal: Principal,
        connection: &Connection,
        minor_version: u32,
        now: Instant,
    ) -> Result<CreateSessionOk, Status> {
        let mut registry = self.registry.lock();
        let client = registry.by_id.get(&asked.client).cloned().ok_or(Status::StaleClientId)?;
        let mut status = client.status();
        if client.is_expelled() {
            return Err(Status::StaleClientId);
        }
        if !status.is_confirmed && client.principal != principal {
            return Err(Status::ClientIdInUse);
        }
        match (asked.sequence.wrapping_sub(status.create_sequence), &status.create_reply) {
            (0, Some(reply)) => return Ok(reply.clone()),
            (1, _) if status.sessions.len() < SESSIONS_PER_CLIENT_MAX => {}
            (1, _) => return Err(Status::NoSpc),
            _ => return Err(Status::SeqMisordered),
        }
        let ((fore, back), id) = (self.negotiate(asked)?, SessionId(fanfs_rt::rng::random()));
        let channel = Arc::new(BackChannel::new(id, minor_version, &back));
        channel.redirect(asked.callback_program, &asked.callback_security)?;
        if !status.is_confirmed {
            // It may not have rebooted but be another machine of the same name, so it is fenced like any other.
            if let Some(former) =
                registry.by_owner.get(&client.owner).and_then(|incarnations| incarnations.confirmed.as_ref())
            {
                self.expel(former);
                return Err(Status::Delay);
            }
            registry.by_owner.insert(
                client.owner.clone(),
                Incarnations { confirmed: Some(client.clone()), unconfirmed: None },
            );
        }
        let flags = asked.flags & SessionFlags::CONN_BACK_CHAN;
        if !flags.is_empty() {
            channel.bind(connection);
        }
        let slots: Box<[_]> = (0..fore.requests_max).map(|_| Mutex::default()).collect();
        self.slot_count.fetch_add(slots.len(), Ordering::Relaxed);
        let session = Session {
            client: client.clone(),
            fore,
            back: channel.clone(),
            slots,
            connections: ArcSwap::from_pointee(vec![connection.clone()]),
        };
        self.sessions.of(&id).insert(id, session.into());
        let reply = CreateSessionOk { session: id, sequence: asked.sequence, flags, fore, back };
        status.is_confirmed = true;
        status.renewed_at = now;
        status.create_sequence = asked.sequence;
        status.create_reply = Some(reply.clone());
        status.sessions.push((id, channel));
        Ok(reply)
    }
}
