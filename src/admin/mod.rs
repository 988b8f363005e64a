//! The admin port: control links, and HTTP for `/metrics` and `/ready`. The first byte tells them apart.
//!
//! Anyone may connect, so a connection that has not proved the secret gets a few seconds, and counts against a
//! limit of the port's own. At that limit the listener evicts idle ones, or they could keep data servers from joining.

mod http;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use fanfs_control::{BackupReply, Handler, JoinReply, Link, LinkError, Procedure, QueryReply};
use fanfs_layout::Secret;
use fanfs_rpc::net::{Listener, Stream, descriptor_limit};
use fanfs_rpc::{CloseOnDrop, LogLimit, Rejection};
use fanfs_xdr::{Decoder, Encoder};
use prometheus::Registry;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

const STRANGERS_MAX: usize = 256;
/// The most control links. Each data server and each running command has one.
const LINKS_MAX: usize = 16 * 1024;
const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(5);

/// What the admin port knows of its node.
pub struct Node {
    pub secret: Secret,
    pub registry: Registry,
    /// Whether every role serves.
    pub is_ready: Box<dyn Fn() -> bool + Send + Sync>,
}

/// Serves until `stop`, then closes the port and every link.
pub async fn serve(listener: Listener, node: Node, handler: Arc<impl Handler>, stop: CancellationToken) {
    let port = Arc::new(Port { node, handler, refusals: LogLimit::default() });
    let (mut strangers, mut links) = (JoinSet::<Option<CloseOnDrop>>::new(), JoinSet::new());
    let listener = listener.with_own_limit((descriptor_limit() / 16).clamp(1, STRANGERS_MAX));
    loop {
        tokio::select! {
            biased;
            () = stop.cancelled() => break,
            Some(_) = links.join_next() => {}
            Some(outcome) = strangers.join_next() => match outcome {
                Ok(Some(link)) if links.len() < LINKS_MAX => _ = links.spawn(async move { link.closed().await }),
                Ok(Some(_)) if port.refusals.allows() => tracing::warn!("refusing links: {LINKS_MAX} are open"),
                _ => {}
            },
            stream = listener.accept() => {
                strangers.spawn(port.clone().greet(stream));
            }
        }
    }
    strangers.shutdown().await;
    links.shutdown().await;
}

struct Port<H> {
    node: Node,
    handler: Arc<H>,
    refusals: LogLimit,
}

impl<H: Handler> Port<H> {
    /// Serves a new connection, and returns it if it became a link.
    async fn greet(self: Arc<Self>, stream: Stream) -> Option<CloseOnDrop> {
        let Ok(Ok(Some(first_byte))) = timeout(FIRST_BYTE_TIMEOUT, stream.peek()).await else { return None };
        if first_byte != fanfs_control::FIRST_BYTE {
            http::serve(stream, &self.node).await;
            return None;
        }
        let peer = stream.peer();
        match Link::accept(stream, &self.node.secret, self.handler.clone()).await {
            Ok(link) => return Some(link.connection().clone().close_on_drop()),
            Err(error @ (LinkError::WrongSecret | LinkError::Version { .. })) if self.refusals.allows() => {
                tracing::warn!(%peer, "refused a control link: {error}");
            }
            Err(error) => tracing::debug!(%peer, "refused a control link: {error}"),
        }
        None
    }
}

/// The handler of a node that has no metadata server: it tells callers that they have the wrong address.
pub struct NotMetadataServer {
    pub name: String,
}

impl Handler for NotMetadataServer {
    async fn handle(
        self: Arc<Self>,
        _: Link,
        procedure: Procedure,
        _: Decoder,
    ) -> Result<Encoder, Rejection> {
        let reason = format!(
            "node {:?} is not a metadata server; `join` must name the admin address of one",
            self.name
        );
        match procedure {
            Procedure::Join => Ok(Encoder::of(&JoinReply::Refused { reason })),
            Procedure::Query => Ok(Encoder::of(&QueryReply::Failed { reason })),
            Procedure::Backup => Ok(Encoder::of(&BackupReply::Failed { reason })),
            _ => Err(Rejection::ProcedureUnavailable),
        }
    }
}
