//! A client machine: its connection, its session and its back channel.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use fanfs_rpc::net::memory::Network;
use fanfs_rpc::{Call, Connection, Credential, Limits, Rejection, Service, Target};
use fanfs_rt::rng::HashMap;
use fanfs_xdr::nfs4::*;
use fanfs_xdr::rpc::AuthSys;
use fanfs_xdr::{Encoder, List, Opaque};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{LEASE, NFS_ADDRESS, Request, Results, address, until};
use crate::limits::RECORD_BYTES_MAX;
use crate::server::BUFFER_BUDGET_BYTES;

pub const SLOTS: u32 = 8;
const CALLBACK_PROGRAM: u32 = 0x4000_0000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Callback {
    Recall(CbRecallArgs),
    LayoutRecall(CbLayoutRecallArgs),
    GetAttr(CbGetAttrArgs),
    NotifyLock(CbNotifyLockArgs),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delegated {
    pub stateid: StateId,
    pub write: bool,
}

#[derive(Default)]
pub struct Memory {
    connection: Option<Connection>,
    id: Option<ClientId>,
    /// The next SEQUENCE of each idle slot. The lowest is taken first, as by Linux.
    slots: Vec<SequenceArgs>,
    boots: u8,
    /// Those that the test has not taken yet.
    pub callbacks: VecDeque<Callback>,
    /// The session, slot and sequence id of each call that a callback has named.
    pub referring: Vec<(SessionId, u32, u32)>,
    pub delegations: HashMap<FileHandle, Delegated>,
    /// It agrees to a recall, but does not act on it.
    pub keeps_delegations: bool,
    /// Its answer to CB_GETATTR. Without one it refuses.
    pub cached_attributes: Option<Attributes>,
}

pub struct Machine {
    name: Bytes,
    source: SocketAddr,
    memory: Mutex<Memory>,
}

/// A user on a machine. Its group has the number of its uid's half, so users share groups in pairs.
#[derive(Clone)]
pub struct Client {
    machine: Arc<Machine>,
    uid: u32,
}

pub fn limits() -> Limits {
    Limits::new(RECORD_BYTES_MAX as usize, BUFFER_BUDGET_BYTES)
}

impl Client {
    /// Root on a machine that has not connected yet.
    pub fn new(name: &str, source: SocketAddr) -> Self {
        let name = Bytes::copy_from_slice(name.as_bytes());
        let client = Self { machine: Arc::new(Machine { name, source, memory: Mutex::default() }), uid: 0 };
        let renewer = client.clone();
        tokio::spawn(async move {
            loop {
                sleep(LEASE / 3).await;
                renewer.try_send(&Request::default()).await;
            }
        });
        client
    }

    /// Ready to open files.
    pub async fn mount(name: &str) -> Self {
        let client = Self::new(name, address(100, 700));
        client.remount().await;
        client
    }

    pub async fn remount(&self) {
        self.establish().await.unwrap();
        self.complete_reclaim().await;
    }

    pub fn as_user(&self, uid: u32) -> Self {
        Self { uid, ..self.clone() }
    }

    pub fn memory(&self) -> parking_lot::MutexGuard<'_, Memory> {
        self.machine.memory.lock()
    }

    pub fn id(&self) -> ClientId {
        self.memory().id.unwrap()
    }

    pub fn connect(&self) {
        self.fall_silent();
        let stream = Network::current().unwrap().connect_from(self.machine.source, NFS_ADDRESS).unwrap();
        self.memory().connection = Some(Connection::start(stream, self.machine.clone(), limits()));
    }

    /// It neither renews its lease nor answers until it connects again.
    pub fn fall_silent(&self) {
        if let Some(connection) = self.memory().connection.take() {
            connection.close();
        }
    }

    /// Takes up its old session on a new connection.
    pub async fn wake(&self) -> Result<(), Status> {
        self.connect();
        let session = self.memory().slots[0].session;
        self.alone(BindConnToSessionArgs { session, channels: ChannelsAsked::ForeOrBoth, rdma: false })
            .await?;
        self.renew().await.map(drop)
    }

    pub fn reboot(&self) {
        self.fall_silent();
        self.memory().boots += 1;
    }

    pub async fn exchange_id(&self) -> Result<ExchangeIdOk, Status> {
        let verifier = Verifier([self.memory().boots; 8]);
        let (owner, flags) = (Opaque(self.machine.name.clone()), ExchangeIdFlags::USE_PNFS_MDS);
        let state_protect = StateProtectArgs::None;
        self.alone(ExchangeIdArgs { verifier, owner, flags, state_protect, implementation: None }).await
    }

    pub fn session_request(client: ClientId, sequence: u32) -> CreateSessionArgs {
        let channel = ChannelAttributes {
            header_pad_bytes: 0,
            request_bytes_max: RECORD_BYTES_MAX,
            response_bytes_max: RECORD_BYTES_MAX,
            cached_response_bytes_max: 4096,
            operations_max: 16,
            requests_max: SLOTS,
            rdma_ird: None,
        };
        CreateSessionArgs {
            client,
            sequence,
            flags: SessionFlags::CONN_BACK_CHAN,
            fore: channel,
            back: channel,
            callback_program: CALLBACK_PROGRAM,
            callback_security: List(vec![CallbackSecurity::None]),
        }
    }

    /// Connects and makes a session, in which it may reclaim.
    pub async fn establish(&self) -> Result<(), Status> {
        self.connect();
        self.memory().slots.clear();
        self.memory().delegations.clear();
        let ExchangeIdOk { client, sequence, .. } = self.exchange_id().await?;
        let session = self.alone(Self::session_request(client, sequence)).await?.session;
        let first =
            |slot| SequenceArgs { session, sequence: 1, slot, highest_slot: SLOTS - 1, cache_this: false };
        let memory = &mut *self.memory();
        (memory.id, memory.slots) = (Some(client), (0..SLOTS).rev().map(first).collect());
        Ok(())
    }

    pub async fn complete_reclaim(&self) {
        self.in_session(ReclaimCompleteArgs { one_fs: false }).await.unwrap();
    }

    /// Returns its delegations and ends its session and its client id.
    pub async fn unmount(&self) -> Result<(), Status> {
        let delegations = std::mem::take(&mut self.memory().delegations);
        for (handle, held) in delegations {
            self.at(&handle, DelegReturnArgs(held.stateid)).await?;
        }
        let session = std::mem::take(&mut self.memory().slots)[0].session;
        self.alone(DestroySessionArgs(session)).await?;
        self.alone(DestroyClientIdArgs(self.id())).await
    }

    /// Sends exactly these operations. `None` if there is no connection, or it is lost.
    pub async fn transmit(&self, request: &Request) -> Option<Results> {
        let (uid, gid, machine) = (self.uid, self.uid / 2, Opaque(self.machine.name.clone()));
        let credential = Credential::Sys(AuthSys { stamp: 0, machine, uid, gid, gids: List::default() });
        let target =
            Target { program: PROGRAM, version: VERSION, procedure: Procedure::Compound as u32, credential };
        let connection = self.memory().connection.clone()?;
        let reply = timeout(10 * LEASE, connection.call(&target, request.encode())).await;
        reply.expect("the server answers every call").ok().map(Results::new)
    }

    /// One operation, outside any session.
    pub async fn alone<O: Operation>(&self, arguments: O) -> Result<O::Ok, Status> {
        self.transmit(&Request::of(arguments)).await.expect("a reply").take::<O>()
    }

    pub fn address(&self) -> SocketAddr {
        self.machine.source
    }

    /// The SEQUENCE of its next call.
    pub fn next_slot(&self) -> SequenceArgs {
        *self.memory().slots.last().unwrap()
    }

    /// A slot for a test that sends its own SEQUENCE.
    pub fn take_slot(&self) -> SequenceArgs {
        self.memory().slots.pop().unwrap()
    }

    async fn try_send(&self, request: &Request) -> Option<(Result<SequenceOk, Status>, Results)> {
        let slot = {
            let memory = &mut *self.memory();
            memory.connection.as_ref()?;
            memory.slots.pop()?
        };
        let mut results = self.transmit(&Request::of(slot).then_all(request)).await;
        let sequenced = results.as_mut().map(Results::take::<SequenceArgs>);
        let memory = &mut *self.memory();
        // After a lost reply the slot's sequence id is unknown, so it is given up.
        if let Some(sequenced) = &sequenced
            && memory.slots.first().is_some_and(|other| other.session == slot.session)
        {
            memory
                .slots
                .push(SequenceArgs { sequence: slot.sequence + u32::from(sequenced.is_ok()), ..slot });
        }
        sequenced.zip(results)
    }

    /// The results that follow SEQUENCE's.
    pub async fn send(&self, request: &Request) -> Results {
        self.try_send(request).await.expect("a reply").1
    }

    pub async fn renew(&self) -> Result<SequenceFlags, Status> {
        Ok(self.try_send(&Request::default()).await.expect("a reply").0?.flags)
    }

    pub async fn in_session<O: Operation>(&self, arguments: O) -> Result<O::Ok, Status> {
        self.send(&Request::of(arguments)).await.take::<O>()
    }

    pub async fn at<O: Operation>(&self, handle: &FileHandle, arguments: O) -> Result<O::Ok, Status> {
        self.send(&Request::at(handle).then(arguments)).await.after_handle()?.take::<O>()
    }

    pub async fn next_callback(&self) -> Callback {
        until("a callback came", || !self.memory().callbacks.is_empty()).await;
        self.memory().callbacks.pop_front().unwrap()
    }
}

impl Machine {
    fn answer(self: &Arc<Self>, callback: &Callback, body: &mut Encoder) -> Status {
        let memory = &mut *self.memory.lock();
        match callback {
            Callback::Recall(CbRecallArgs { handle, stateid, .. }) if !memory.keeps_delegations => {
                if memory.delegations.remove(handle).is_none() {
                    return Status::BadHandle;
                }
                let client = Client { machine: self.clone(), uid: 0 };
                let request = Request::at(handle).then(DelegReturnArgs(*stateid));
                tokio::spawn(async move { client.try_send(&request).await.is_some() });
            }
            Callback::GetAttr(_) => match &memory.cached_attributes {
                Some(attributes) => _ = body.put(attributes),
                None => return Status::BadHandle,
            },
            _ => {}
        }
        Status::Ok
    }
}

impl Service for Machine {
    async fn call(self: Arc<Self>, call: Call) -> Result<Encoder, Rejection> {
        // A damaged CREATE_SESSION can have named another.
        if call.program != CALLBACK_PROGRAM {
            return Err(Rejection::ProgramUnavailable);
        }
        assert_eq!(call.version, CALLBACK_VERSION);
        let mut input = call.arguments;
        let CbCompoundArgs { tag, count, .. } = input.get()?;
        assert_eq!(input.get::<CbOpcode>()?, CbOpcode::Sequence);
        let CbSequenceArgs { session, sequence, slot, highest_slot, referring, .. } = input.get()?;
        for ReferringCalls { session, calls } in referring.iter() {
            self.memory
                .lock()
                .referring
                .extend(calls.iter().map(|call| (*session, call.slot, call.sequence)));
        }
        let sequenced = CbSequenceOk { session, sequence, slot, highest_slot, target_highest_slot: 0 };
        let reply = |status| {
            let mut reply = Encoder::of(&CompoundReply { status, tag, count });
            reply.put(&CbOpcode::Sequence).put(&Status::Ok).put(&sequenced);
            reply
        };
        if count == 1 {
            return Ok(reply(Status::Ok));
        }
        let opcode = input.get()?;
        let callback = match opcode {
            CbOpcode::Recall => Callback::Recall(input.get()?),
            CbOpcode::LayoutRecall => Callback::LayoutRecall(input.get()?),
            CbOpcode::GetAttr => Callback::GetAttr(input.get()?),
            CbOpcode::NotifyLock => Callback::NotifyLock(input.get()?),
            other => panic!("unexpected callback {other:?}"),
        };
        let mut body = Encoder::new();
        let status = self.answer(&callback, &mut body);
        self.memory.lock().callbacks.push_back(callback);
        let mut reply = reply(status);
        reply.put(&opcode).put(&status).append(body);
        Ok(reply)
    }
}
