//! A client id with one session: slots, waiting out DELAY and GRACE, and the lease.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fanfs_rpc::{Credential, Service};
use fanfs_rt::Backoff;
use fanfs_xdr::nfs4::*;
use fanfs_xdr::rpc::AuthSys;
use fanfs_xdr::{List, Opaque};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::compound::{Compound, Endpoint, Error, MESSAGE_BYTES_MAX, Results};

/// The callback program: the first of the numbers that RFC 5531 leaves for transient use.
pub const CALLBACK_PROGRAM: u32 = 0x4000_0000;
const PAUSE_MIN: Duration = Duration::from_millis(1);
const PAUSE_MAX: Duration = Duration::from_secs(1);
/// The most that the pauses of one call add up to. It outlasts the usual grace period of 90 s.
const PAUSES_TOTAL_MAX: Duration = Duration::from_secs(120);

const FORE_CHANNEL: ChannelAttributes = ChannelAttributes {
    header_pad_bytes: 0,
    request_bytes_max: MESSAGE_BYTES_MAX,
    response_bytes_max: MESSAGE_BYTES_MAX,
    cached_response_bytes_max: 8192,
    operations_max: 16,
    requests_max: 64,
    rdma_ird: None,
};
const BACK_CHANNEL: ChannelAttributes = ChannelAttributes {
    request_bytes_max: 4096,
    response_bytes_max: 4096,
    cached_response_bytes_max: 0,
    operations_max: 2,
    requests_max: 16,
    ..FORE_CHANNEL
};

pub fn credential(uid: u32, gid: u32) -> Credential {
    Credential::Sys(auth_sys(uid, gid))
}

fn auth_sys(uid: u32, gid: u32) -> AuthSys {
    AuthSys { stamp: 0, machine: Opaque(Bytes::from_static(b"fanfs-bench")), uid, gid, gids: List::default() }
}

/// Paces the tries of one call, and ends them once the pauses add up to too much.
pub struct RetryBudget {
    backoff: Backoff,
    total: Duration,
}

impl Default for RetryBudget {
    fn default() -> Self {
        Self { backoff: Backoff::new(PAUSE_MIN, PAUSE_MAX), total: Duration::ZERO }
    }
}

impl RetryBudget {
    /// Pauses before the next try. Returns false, at once, when it is time to give up.
    pub async fn pause(&mut self) -> bool {
        if self.total >= PAUSES_TOTAL_MAX {
            return false;
        }
        let pause = self.backoff.next_pause();
        self.total += pause;
        Box::pin(sleep(pause)).await;
        true
    }
}

pub struct SessionOptions {
    pub server: SocketAddr,
    pub connections: usize,
    pub slots: u32,
    pub minor_version: u32,
    pub credential: Credential,
    /// What the server knows the client by.
    pub owner: String,
}

impl SessionOptions {
    /// The options of a new client that acts as this process's user.
    pub fn new(server: SocketAddr) -> Self {
        Self {
            server,
            connections: 1,
            slots: FORE_CHANNEL.requests_max,
            minor_version: 1,
            credential: credential(rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw()),
            owner: format!("fanfs bench {:016x}", rand::random::<u64>()),
        }
    }
}

struct Slot {
    index: u32,
    sequence: u32,
}

pub struct Session {
    pub client: ClientId,
    pub id: SessionId,
    pub endpoint: Endpoint,
    pub credential: Credential,
    minor_version: u32,
    roles: ExchangeIdFlags,
    slot_count: u32,
    /// A permit for each of `free_slots`. Closed once the session is lost or destroyed.
    permits: Semaphore,
    free_slots: Mutex<Vec<Slot>>,
}

impl Session {
    /// Makes a session, whose back channel `callbacks` serves.
    pub async fn connect(options: &SessionOptions, callbacks: Arc<impl Service>) -> Result<Arc<Self>, Error> {
        let endpoint = Endpoint::connect(options.server, options.connections, callbacks).await?;
        let (credential, minor_version) = (options.credential.clone(), options.minor_version);
        let exchange = ExchangeIdArgs {
            verifier: Verifier(rand::random()),
            owner: Opaque(options.owner.clone().into()),
            flags: ExchangeIdFlags::empty(),
            state_protect: StateProtectArgs::None,
            implementation: None,
        };
        let identity = call_alone(&endpoint, &credential, minor_version, exchange).await?;
        let create = CreateSessionArgs {
            client: identity.client,
            sequence: identity.sequence,
            flags: SessionFlags::CONN_BACK_CHAN,
            fore: ChannelAttributes { requests_max: options.slots, ..FORE_CHANNEL },
            back: BACK_CHANNEL,
            callback_program: CALLBACK_PROGRAM,
            callback_security: List(vec![CallbackSecurity::Sys(auth_sys(0, 0))]),
        };
        let created = call_alone(&endpoint, &credential, minor_version, create).await?;
        let slot_count = created.fore.requests_max.min(options.slots);
        if slot_count == 0 {
            return Err(Error::Protocol("the session has no slots"));
        }
        let session = Self {
            client: identity.client,
            id: created.session,
            endpoint,
            credential,
            minor_version,
            roles: identity.flags,
            slot_count,
            permits: Semaphore::new(slot_count as usize),
            free_slots: Mutex::new((0..slot_count).rev().map(|index| Slot { index, sequence: 1 }).collect()),
        };
        let complete = Compound::new().then(ReclaimCompleteArgs { one_fs: false });
        session.call(&complete).await?.take::<ReclaimCompleteArgs>()?;
        Ok(Arc::new(session))
    }

    pub fn slots(&self) -> u32 {
        self.slot_count
    }

    pub fn is_metadata_server(&self) -> bool {
        self.roles.contains(ExchangeIdFlags::USE_PNFS_MDS)
    }

    /// Renews the lease until the session ends: I/O to data servers does not.
    pub fn keep_alive(self: &Arc<Self>, lease: Duration) {
        let session = Arc::downgrade(self);
        tokio::spawn(async move {
            loop {
                sleep(lease / 3).await;
                let Some(session) = session.upgrade() else { return };
                if session.call(&Compound::new()).await.is_err() {
                    return;
                }
            }
        });
    }

    /// Sends SEQUENCE and `compound`, once. The results start after SEQUENCE's.
    ///
    /// A call that is dropped unanswered costs the session a slot.
    pub async fn call_once(&self, compound: &Compound) -> Result<Results, Error> {
        self.permits.acquire().await.map_err(|_| Error::Protocol("the session has ended"))?.forget();
        let mut slot = self.free_slots.lock().pop().expect("a slot for each permit");
        let sequence = SequenceArgs {
            session: self.id,
            sequence: slot.sequence,
            slot: slot.index,
            highest_slot: self.slot_count - 1,
            cache_this: compound.cache_this,
        };

        let sent =
            compound.send(&self.endpoint, (&self.credential, self.minor_version), Some(sequence)).await;
        // Without a reply, the slot's next sequence number is unknown.
        let mut results = sent.inspect_err(|_| self.permits.close())?;
        let accepted = results.take::<SequenceArgs>();
        if accepted.is_ok() {
            slot.sequence = slot.sequence.wrapping_add(1);
        }
        self.free_slots.lock().push(slot);
        self.permits.add_permits(1);
        accepted.map(|_| results)
    }

    /// Sends `compound` as [`Self::call_once`] does, and all of it again while the server answers DELAY or GRACE.
    pub async fn call(&self, compound: &Compound) -> Result<Results, Error> {
        let mut retries = RetryBudget::default();
        loop {
            let outcome = self.call_once(compound).await;
            let status = outcome.as_ref().map_or_else(Error::status, |results| Some(results.status));
            if !matches!(status, Some(Status::Delay | Status::Grace)) || !retries.pause().await {
                return outcome;
            }
        }
    }

    /// Sends a compound made by [`Compound::at`], as [`Self::call`] does. The results start after PUTFH's.
    pub async fn call_at(&self, compound: &Compound) -> Result<Results, Error> {
        let mut results = self.call(compound).await?;
        results.take::<PutFhArgs>()?;
        Ok(results)
    }

    /// Ends the session and the client id, which must have no state left.
    pub async fn destroy(&self) -> Result<(), Error> {
        let Self { endpoint, credential, minor_version, .. } = self;
        self.permits.close();
        call_alone(endpoint, credential, *minor_version, DestroySessionArgs(self.id)).await?;
        call_alone(endpoint, credential, *minor_version, DestroyClientIdArgs(self.client)).await
    }
}

/// Sends one of the operations that need no SEQUENCE.
async fn call_alone<O: Operation>(
    endpoint: &Endpoint,
    credential: &Credential,
    minor_version: u32,
    arguments: O,
) -> Result<O::Ok, Error> {
    let compound = Compound::new().then(arguments);
    let mut retries = RetryBudget::default();
    loop {
        let mut results = compound.send(endpoint, (credential, minor_version), None).await?;
        if !matches!(results.status, Status::Delay | Status::BackChanBusy) || !retries.pause().await {
            return results.take::<O>();
        }
    }
}
