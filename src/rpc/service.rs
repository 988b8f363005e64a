//! What a server implements, and what it is handed.

use std::sync::Arc;

use fanfs_xdr::rpc::{AUTH_TOO_WEAK, Acceptance, Denial, ReplyHeader};
use fanfs_xdr::{Decoder, Encoder, XdrError};
use parking_lot::Mutex;

use super::budget::Charge;
use super::{Connection, Credential, Piped};

pub trait Service: Send + Sync + 'static {
    /// Runs a call and returns its results, without an RPC header.
    ///
    /// The future is first polled on the connection's own task, so it must not block. It is never cancelled, even if
    /// the connection closes.
    fn call(self: Arc<Self>, call: Call)
    -> impl Future<Output = Result<Encoder, Rejection>> + Send + 'static;

    /// Tells the service of a call that never reaches it, because of its credential or verifier.
    fn note_bad_credential(&self, _: &Connection) {}
}

/// The service of a connection that only makes calls.
pub struct NoService;

impl Service for NoService {
    async fn call(self: Arc<Self>, _: Call) -> Result<Encoder, Rejection> {
        Err(Rejection::ProgramUnavailable)
    }
}

/// What a call leaves for its reply to take along.
#[derive(Debug, Default)]
pub(super) struct Enclosures {
    pub charge: Option<Charge>,
    pub piped: Option<Piped>,
}

pub(super) type SharedEnclosures = Arc<Mutex<Enclosures>>;

pub struct Call {
    pub connection: Connection,
    pub program: u32,
    pub version: u32,
    pub procedure: u32,
    pub credential: Credential,
    pub arguments: Decoder,
    /// The size of the whole message with its RPC header, as session limits count it.
    pub record_bytes: usize,
    pub(super) enclosures: SharedEnclosures,
}

impl Call {
    /// Waits for room to build a large reply, and keeps it until the reply has been sent.
    ///
    /// Ask once if possible. Asking again gives the first amount back and waits for the sum, because calls
    /// that each held a part and waited for more would deadlock.
    pub async fn reserve_reply(&self, bytes: usize) {
        let held_bytes = self.enclosures.lock().charge.take().map_or(0, |charge| charge.bytes());
        let charge = self.connection.0.replies.charge(held_bytes.saturating_add(bytes)).await;
        self.enclosures.lock().charge = Some(charge);
    }

    /// Lets other clients' calls run, if there are any. Long work calls it between its parts.
    pub async fn give_way(&self) {
        if self.connection.0.replies.is_rationed() {
            tokio::task::yield_now().await;
        }
    }

    pub fn takes_pipes(&self) -> bool {
        self.connection.0.takes_pipes
    }

    /// Supplies the bytes of the opaque whose length ends the results. Only if [`Self::takes_pipes`].
    pub fn end_reply_with(&self, piped: Piped) {
        self.enclosures.lock().piped = Some(piped);
    }
}

/// An answer at the level of RPC, in place of results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error("the program is not served there")]
    ProgramUnavailable,
    #[error("only versions {low} to {high} of the program are served there")]
    VersionMismatch { low: u32, high: u32 },
    #[error("the procedure is not served there")]
    ProcedureUnavailable,
    #[error("the arguments could not be decoded")]
    GarbageArguments,
    #[error("the credential is too weak")]
    AuthTooWeak,
    #[error("the server failed")]
    SystemError,
}

impl From<XdrError> for Rejection {
    fn from(_: XdrError) -> Self {
        Self::GarbageArguments
    }
}

impl From<Rejection> for ReplyHeader {
    fn from(rejection: Rejection) -> Self {
        Self::accepted(match rejection {
            Rejection::ProgramUnavailable => Acceptance::ProgramUnavailable,
            Rejection::VersionMismatch { low, high } => Acceptance::VersionMismatch { low, high },
            Rejection::ProcedureUnavailable => Acceptance::ProcedureUnavailable,
            Rejection::GarbageArguments => Acceptance::GarbageArguments,
            Rejection::SystemError => Acceptance::SystemError,
            Rejection::AuthTooWeak => return Self::Denied(Denial::Auth(AUTH_TOO_WEAK)),
        })
    }
}
