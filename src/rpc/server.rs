//! The accept loop.

use std::sync::Arc;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::net::Listener;
use super::{Connection, Limits, Service};

/// Serves until `stop`, then closes the port and the connections. Calls that have begun run on.
pub async fn serve(listener: Listener, service: Arc<impl Service>, limits: Limits, stop: CancellationToken) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            biased;
            () = stop.cancelled() => break,
            Some(_) = connections.join_next() => {}
            stream = listener.accept() => {
                let guard = Connection::start(stream, service.clone(), limits.clone()).close_on_drop();
                connections.spawn(async move { guard.closed().await });
            }
        }
    }
    connections.shutdown().await;
}
