//! Building a COMPOUND, sending it, and reading its results in order.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use fanfs_rpc::net::{self, SourcePort};
use fanfs_rpc::{CallError, Connection, Credential, Limits, Service, Target};
use fanfs_xdr::nfs4::*;
use fanfs_xdr::{Decoder, Encoder, Opaque, Xdr, XdrError};

/// The largest READ or WRITE, as in Linux.
pub const IO_BYTES_MAX: u32 = 1 << 20;
/// The largest call or reply: the payload and room for all around it.
pub const MESSAGE_BYTES_MAX: u32 = IO_BYTES_MAX + 4096;
/// Enough for an OPEN with a LAYOUTGET.
const USUAL_CALL_BYTES: usize = 384;
const BUFFER_BUDGET_BYTES: usize = 256 << 20;
/// How long a server may stay silent.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{opcode:?} failed with {status:?}")]
    Status { opcode: Opcode, status: Status },
    #[error("the data server {address} answered {status:?}")]
    DataServer { address: SocketAddr, status: fanfs_xdr::nfs3::Status },
    #[error("cannot connect to {0}")]
    Connect(SocketAddr, #[source] io::Error),
    #[error("a call to {0} failed")]
    Call(SocketAddr, #[source] CallError),
    #[error("{0} has not answered for {CALL_TIMEOUT:?}")]
    Timeout(SocketAddr),
    #[error("a reply is malformed")]
    Xdr(#[from] XdrError),
    #[error("{0}")]
    Protocol(&'static str),
}

impl Error {
    pub fn status(&self) -> Option<Status> {
        match self {
            Self::Status { status, .. } => Some(*status),
            _ => None,
        }
    }
}

/// Connections to one server, which take calls in turn.
pub struct Endpoint {
    pub address: SocketAddr,
    connections: Vec<Connection>,
    calls: Arc<Calls>,
}

/// The calls in flight. One watch over all costs less than a timer for each.
#[derive(Default)]
struct Calls {
    begun: AtomicUsize,
    /// Counts periods of [`CALL_TIMEOUT`].
    period: AtomicUsize,
    /// The number of calls in flight, by whether they began in an even or an odd period.
    underway: [AtomicUsize; 2],
    have_timed_out: AtomicBool,
}

/// A guard that counts the end of a call, even if the call is dropped.
struct Underway<'a>(&'a AtomicUsize);

impl Drop for Underway<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Closes the connections once a call has outlasted a whole period.
async fn watch(calls: Weak<Calls>, connections: Vec<Connection>) {
    loop {
        tokio::time::sleep(CALL_TIMEOUT).await;
        let Some(calls) = calls.upgrade() else { return };
        let next = calls.period.load(Ordering::Relaxed) + 1;
        if calls.underway[next % 2].load(Ordering::Relaxed) > 0 {
            calls.have_timed_out.store(true, Ordering::Relaxed);
            connections.iter().for_each(Connection::close);
            return;
        }
        calls.period.store(next, Ordering::Relaxed);
    }
}

impl Endpoint {
    /// Opens `count` connections, at least one. `service` answers the server's calls.
    pub async fn connect(
        address: SocketAddr,
        count: usize,
        service: Arc<impl Service>,
    ) -> Result<Self, Error> {
        let limits = Limits::new(MESSAGE_BYTES_MAX as usize, BUFFER_BUDGET_BYTES);
        let mut endpoint = Self { address, connections: Vec::new(), calls: Arc::default() };
        for _ in 0..count.max(1) {
            let stream = tokio::time::timeout(CALL_TIMEOUT, net::connect(address, SourcePort::Privileged))
                .await
                .map_err(|_| Error::Timeout(address))?
                .map_err(|error| Error::Connect(address, error))?;
            endpoint.connections.push(Connection::start(stream, service.clone(), limits.clone()));
        }
        tokio::spawn(watch(Arc::downgrade(&endpoint.calls), endpoint.connections.clone()));
        Ok(endpoint)
    }

    pub async fn call(&self, target: &Target, arguments: Encoder) -> Result<Decoder, Error> {
        let turn = self.calls.begun.fetch_add(1, Ordering::Relaxed);
        let underway = Underway(&self.calls.underway[self.calls.period.load(Ordering::Relaxed) % 2]);
        underway.0.fetch_add(1, Ordering::Relaxed);
        self.connections[turn % self.connections.len()].call(target, arguments).await.map_err(|error| {
            match self.calls.have_timed_out.load(Ordering::Relaxed) {
                true => Error::Timeout(self.address),
                false => Error::Call(self.address, error),
            }
        })
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.connections.iter().for_each(Connection::close);
    }
}

#[derive(Clone)]
pub struct Compound {
    operations: Encoder,
    count: u32,
    /// Whether a session asks the server to keep the reply.
    pub(super) cache_this: bool,
}

impl Compound {
    pub fn new() -> Self {
        Self { operations: Encoder::new(), count: 0, cache_this: false }
    }

    /// Begins a compound with PUTFH.
    pub fn at(handle: &FileHandle) -> Self {
        Self::new().then(PutFhArgs(handle.clone()))
    }

    pub fn then<O: Operation>(self, arguments: O) -> Self {
        self.then_raw(O::OPCODE as u32, &arguments)
    }

    pub fn then_raw(mut self, opcode: u32, arguments: &impl Xdr) -> Self {
        self.operations.put(&opcode).put(arguments);
        self.count += 1;
        self
    }

    pub fn cached(self) -> Self {
        Self { cache_this: true, ..self }
    }

    /// Sends `sequence`, if there is one, and exactly these operations, once.
    pub async fn send(
        &self,
        to: &Endpoint,
        (credential, minor_version): (&Credential, u32),
        sequence: Option<SequenceArgs>,
    ) -> Result<Results, Error> {
        let count = self.count + u32::from(sequence.is_some());
        let mut arguments = Encoder::with_capacity(USUAL_CALL_BYTES);
        arguments.put(&CompoundArgs { tag: Opaque::default(), minor_version, count });
        if let Some(sequence) = sequence {
            arguments.put(&Opcode::Sequence).put(&sequence);
        }
        arguments.extend(&self.operations);
        let procedure = Procedure::Compound as u32;
        let target = Target { program: PROGRAM, version: VERSION, procedure, credential: credential.clone() };
        let mut rest = to.call(&target, arguments).await?;
        let CompoundReply { status, count, .. } = rest.get()?;
        Ok(Results { status, count, rest })
    }
}

/// The results of a COMPOUND that have not been taken yet.
#[derive(Debug)]
pub struct Results {
    /// The status of the last operation that ran.
    pub status: Status,
    count: u32,
    rest: Decoder,
}

impl Results {
    /// The next result, which must be of the operation `O`.
    pub fn take<O: Operation>(&mut self) -> Result<O::Ok, Error> {
        let Some(count) = self.count.checked_sub(1) else {
            return Err(match self.status {
                Status::Ok => Error::Protocol("a reply lacks results"),
                status => Error::Status { opcode: O::OPCODE, status },
            });
        };
        self.count = count;
        match (self.get()?, self.get()?) {
            (opcode, Status::Ok) if opcode == O::OPCODE => self.get(),
            (_, Status::Ok) => Err(Error::Protocol("a result belongs to another operation")),
            (opcode, status) => Err(Error::Status { opcode, status }),
        }
    }

    /// Decodes what follows the result last taken: the body of an error, or READDIR's items.
    pub fn get<T: Xdr>(&mut self) -> Result<T, Error> {
        Ok(self.rest.get()?)
    }
}
