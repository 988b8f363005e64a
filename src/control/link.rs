//! An RPC connection between two holders of the cluster secret. Either end may call the other.
//!
//! Every link has a budget of its own, so neither client traffic nor another link can starve it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fanfs_layout::Secret;
use fanfs_rpc::net::{self, SourcePort, Stream};
use fanfs_rpc::{Call, CallError, Connection, Credential, Limits, RecordKeys, Rejection, Service, Target};
use fanfs_xdr::{Decoder, Encoder};
use tokio::time::timeout;

use super::{Procedure, Request, handshake};

/// The control protocol's RPC program, in the range that RFC 5531 section 8.3 leaves to local use.
const PROGRAM: u32 = 0x2fa9_f500;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const RECORD_BYTES_MAX: usize = 16 << 20;
const BUDGET_BYTES: usize = 4 * RECORD_BYTES_MAX;

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("wrong secret: secret_file must hold the same text on every node")]
    WrongSecret,
    #[error("the peer speaks control protocol version {theirs}, and this fanfs version {ours}")]
    Version { ours: u32, theirs: u32 },
    #[error("the peer does not speak fanfs's control protocol; is that an admin port?")]
    NotFanfs,
    #[error("no answer within {} s", HANDSHAKE_TIMEOUT.as_secs())]
    TimedOut,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Answers the requests that arrive on a link, under the rules of [`Service::call`].
pub trait Handler: Send + Sync + 'static {
    fn handle(
        self: Arc<Self>,
        link: Link,
        procedure: Procedure,
        arguments: Decoder,
    ) -> impl Future<Output = Result<Encoder, Rejection>> + Send + 'static;
}

/// The handler of a link that only makes calls.
pub struct NoHandler;

impl Handler for NoHandler {
    async fn handle(self: Arc<Self>, _: Link, _: Procedure, _: Decoder) -> Result<Encoder, Rejection> {
        Err(Rejection::ProcedureUnavailable)
    }
}

/// A handle to a control link. Like its connection, the link lasts until either end closes it.
#[derive(Clone, Debug)]
pub struct Link(Connection);

impl Link {
    pub async fn connect(
        address: SocketAddr,
        secret: &Secret,
        handler: Arc<impl Handler>,
    ) -> Result<Self, LinkError> {
        let attempt = async {
            let mut stream = net::connect(address, SourcePort::Any).await?;
            let keys = handshake::as_caller(&mut stream, secret).await?;
            Ok(Self::start(stream, keys, handler))
        };
        timeout(HANDSHAKE_TIMEOUT, attempt).await.map_err(|_| LinkError::TimedOut)?
    }

    pub async fn accept(
        mut stream: Stream,
        secret: &Secret,
        handler: Arc<impl Handler>,
    ) -> Result<Self, LinkError> {
        let attempt = handshake::as_listener(&mut stream, secret);
        let keys = timeout(HANDSHAKE_TIMEOUT, attempt).await.map_err(|_| LinkError::TimedOut)??;
        stream.trust();
        Ok(Self::start(stream, keys, handler))
    }

    fn start(stream: Stream, keys: RecordKeys, handler: Arc<impl Handler>) -> Self {
        let limits = Limits::new(RECORD_BYTES_MAX, BUDGET_BYTES);
        Self(Connection::start_authenticated(stream, Arc::new(Dispatcher(handler)), limits, keys))
    }

    /// Sends a request and returns its reply. It is cancel-safe, and has no timeout.
    pub async fn call<R: Request>(&self, request: &R) -> Result<R::Reply, CallError> {
        let target = Target {
            program: PROGRAM,
            version: handshake::VERSION,
            procedure: R::PROCEDURE as u32,
            credential: Credential::None,
        };
        Ok(self.0.call(&target, Encoder::of(request)).await?.get()?)
    }

    pub fn connection(&self) -> &Connection {
        &self.0
    }
}

struct Dispatcher<H>(Arc<H>);

impl<H: Handler> Service for Dispatcher<H> {
    async fn call(self: Arc<Self>, call: Call) -> Result<Encoder, Rejection> {
        if (call.program, call.version) != (PROGRAM, handshake::VERSION) {
            return Err(Rejection::ProgramUnavailable);
        }
        let procedure = Procedure::from_number(call.procedure).ok_or(Rejection::ProcedureUnavailable)?;
        self.0.clone().handle(Link(call.connection), procedure, call.arguments).await
    }
}
