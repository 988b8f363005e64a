//! The handle to a connection, and the calls that this end makes on it.

use std::fmt;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use fanfs_rt::rng::HashMap;
use fanfs_rt::task;
use fanfs_xdr::rpc::{AUTH_TOO_WEAK, Acceptance, Denial, ReplyHeader};
use fanfs_xdr::{Decoder, Encoder, XdrError};
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};
use tokio_util::sync::CancellationToken;

use super::budget::Account;
use super::driver::Driver;
use super::limits::CALLS_IN_FLIGHT_MAX;
use super::net::{Duplex, Ends, Stream};
use super::writer::Message;
use super::{Limits, RecordKeys, Rejection, Service, Target};

/// Names a connection. No id is used twice in one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConnectionId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The connection has closed. The call may or may not have been carried out.
    #[error("the connection is closed")]
    Closed,
    #[error("the call was rejected: {0}")]
    Rejected(Rejection),
    #[error("the credential was refused with status {0}")]
    Auth(u32),
    #[error("the peer speaks only RPC versions {low} to {high}")]
    RpcVersion { low: u32, high: u32 },
    #[error("the reply is malformed: {0}")]
    Malformed(XdrError),
}

impl From<XdrError> for CallError {
    fn from(error: XdrError) -> Self {
        Self::Malformed(error)
    }
}

/// What other tasks and the driver pass to each other.
#[derive(Default)]
pub(super) struct Mailbox {
    pub messages: Vec<Message>,
    /// The peer's calls that run on tasks of their own.
    pub running_calls: usize,
    /// Our calls, by xid.
    pub awaited: HashMap<u32, oneshot::Sender<Decoder>>,
}

pub(super) struct Shared {
    id: ConnectionId,
    ends: Ends,
    pub replies: Account,
    /// Whether a reply may end with a [`super::Piped`] payload.
    pub takes_pipes: bool,
    pub mailbox: Mutex<Mailbox>,
    pub driver: AtomicWaker,
    call_slots: Semaphore,
    next_xid: AtomicU32,
    /// Whether the connection has closed. It is set under the mailbox's lock, so that nothing is left in that
    /// afterwards.
    is_closed: AtomicBool,
    closed: CancellationToken,
    pub has_fallen_silent: AtomicBool,
}

/// A handle to an RPC connection. Dropping it changes nothing: a connection lasts until either end closes it.
#[derive(Clone)]
pub struct Connection(pub(super) Arc<Shared>);

impl Connection {
    /// Runs the connection on the current runtime. One beyond the limit on connections is closed at once.
    pub fn start(stream: Stream, service: Arc<impl Service>, limits: Limits) -> Self {
        Self::start_on(stream.ends, stream, service, limits, None)
    }

    /// Runs the connection as [`Self::start`] does, with a tag on every record. A wrong tag closes it.
    pub fn start_authenticated(
        stream: Stream,
        service: Arc<impl Service>,
        limits: Limits,
        keys: RecordKeys,
    ) -> Self {
        Self::start_on(stream.ends, stream, service, limits, Some(keys))
    }

    pub(super) fn start_on(
        ends: Ends,
        socket: impl Duplex + Send + 'static,
        service: Arc<impl Service>,
        limits: Limits,
        keys: Option<RecordKeys>,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let client = limits.client(ends.peer.ip());
        let connection = Self(Arc::new(Shared {
            id: ConnectionId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            ends,
            replies: limits.reply_account(&client),
            takes_pipes: keys.is_none() && socket.tcp().is_some(),
            mailbox: Mutex::default(),
            driver: AtomicWaker::new(),
            call_slots: Semaphore::new(CALLS_IN_FLIGHT_MAX),
            // Servers with a duplicate request cache remember xids across connections.
            next_xid: AtomicU32::new(fanfs_rt::rng::random()),
            is_closed: AtomicBool::new(false),
            closed: CancellationToken::new(),
            has_fallen_silent: AtomicBool::new(false),
        }));
        match limits.admit() {
            Some(place) => {
                let driver = Driver::new(connection.clone(), socket, service, (&limits, client), keys);
                task::spawn(async move {
                    driver.run().await;
                    drop(place);
                });
            }
            None => connection.close(),
        }
        connection
    }

    pub fn id(&self) -> ConnectionId {
        self.0.id
    }

    pub fn peer(&self) -> SocketAddr {
        self.0.ends.peer
    }

    pub fn local(&self) -> SocketAddr {
        self.0.ends.local
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed.load(Ordering::Acquire)
    }

    /// Whether the connection has ended because nothing more was heard of the peer, which may not know that it has.
    pub fn has_fallen_silent(&self) -> bool {
        self.0.has_fallen_silent.load(Ordering::Acquire)
    }

    /// Closes the connection, fails our calls and drops the replies that are not sent yet.
    pub fn close(&self) {
        let mut mailbox = self.0.mailbox.lock();
        self.0.is_closed.store(true, Ordering::Release);
        let abandoned = (std::mem::take(&mut mailbox.messages), std::mem::take(&mut mailbox.awaited));
        drop(mailbox);
        drop(abandoned);
        self.0.closed.cancel();
        self.0.driver.wake();
    }

    pub async fn closed(&self) {
        self.0.closed.cancelled().await;
    }

    pub fn close_on_drop(self) -> CloseOnDrop {
        CloseOnDrop(self)
    }

    /// Makes a call and returns its results. It has no timeout; dropping the future forgets the call, which may still
    /// be sent.
    pub async fn call(&self, target: &Target, arguments: Encoder) -> Result<Decoder, CallError> {
        let _slot = self.0.call_slots.acquire().await.map_err(|_| CallError::Closed)?;
        let xid = self.0.next_xid.fetch_add(1, Ordering::Relaxed);
        let message = Message::call(xid, target, arguments);
        let (sender, receiver) = oneshot::channel();
        {
            let mut mailbox = self.0.mailbox.lock();
            if self.is_closed() {
                return Err(CallError::Closed);
            }
            mailbox.awaited.insert(xid, sender);
            mailbox.messages.push(message);
        }
        self.0.driver.wake();
        let _awaited = Awaited { connection: self, xid };
        results_of(receiver.await.map_err(|_| CallError::Closed)?)
    }

    /// Hands over the reply to a call that ran on its own task.
    pub(super) fn finish_call(&self, reply: Message) {
        let mut mailbox = self.0.mailbox.lock();
        mailbox.running_calls -= 1;
        if !self.is_closed() {
            mailbox.messages.push(reply);
        }
        drop(mailbox);
        self.0.driver.wake();
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "connection {} with {}", self.0.id.0, self.peer())
    }
}

/// Ties a connection's life to its owner's.
#[derive(Debug)]
pub struct CloseOnDrop(Connection);

impl Deref for CloseOnDrop {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Forgets a call whose caller has stopped waiting.
struct Awaited<'a> {
    connection: &'a Connection,
    xid: u32,
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        let was_unanswered = self.connection.0.mailbox.lock().awaited.remove(&self.xid).is_some();
        if was_unanswered {
            // The connection may have become idle.
            self.connection.0.driver.wake();
        }
    }
}

fn results_of(mut reply: Decoder) -> Result<Decoder, CallError> {
    let rejection = match reply.get()? {
        ReplyHeader::Accepted { status, .. } => match status {
            Acceptance::Success => return Ok(reply),
            Acceptance::ProgramUnavailable => Rejection::ProgramUnavailable,
            Acceptance::VersionMismatch { low, high } => Rejection::VersionMismatch { low, high },
            Acceptance::ProcedureUnavailable => Rejection::ProcedureUnavailable,
            Acceptance::GarbageArguments => Rejection::GarbageArguments,
            Acceptance::SystemError => Rejection::SystemError,
        },
        ReplyHeader::Denied(Denial::Auth(AUTH_TOO_WEAK)) => Rejection::AuthTooWeak,
        ReplyHeader::Denied(Denial::Auth(status)) => return Err(CallError::Auth(status)),
        ReplyHeader::Denied(Denial::RpcMismatch { low, high }) => {
            return Err(CallError::RpcVersion { low, high });
        }
    };
    Err(CallError::Rejected(rejection))
}
