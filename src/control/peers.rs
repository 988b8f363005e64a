//! NFSv3 calls from one server to a data server, on connections that carry nothing else.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use fanfs_rpc::net::{self, SourcePort};
use fanfs_rpc::{Connection, Credential, Limits, NoService, Target};
use fanfs_rt::rng::HashMap;
use fanfs_xdr::nfs3::{self, Procedure, Reply, Results};
use fanfs_xdr::{Decoder, Encoder};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout, timeout_at};

use super::LEASE;

/// The most bytes in a data server's READ or WRITE.
pub const TRANSFER_BYTES_MAX: usize = 1 << 20;
/// The largest record of a data server: a transfer with its RPC header and arguments.
pub const NFS3_RECORD_BYTES_MAX: usize = TRANSFER_BYTES_MAX + 4096;
const BUDGET_BYTES: usize = 128 << 20;

#[derive(Clone)]
struct Peer {
    connection: Connection,
    answered_at: Arc<Mutex<Instant>>,
}

pub struct Peers {
    connections: Mutex<HashMap<SocketAddr, Peer>>,
    limits: Limits,
    /// How long a peer may be silent. One that answers other calls is not: on a slow link a call can queue for much
    /// longer.
    silence_max: Duration,
}

impl Drop for Peers {
    fn drop(&mut self) {
        for peer in self.connections.get_mut().values() {
            peer.connection.close();
        }
    }
}

impl Peers {
    pub fn new(silence_max: Duration) -> Self {
        Self {
            connections: Mutex::default(),
            limits: Limits::new(NFS3_RECORD_BYTES_MAX, BUDGET_BYTES),
            silence_max,
        }
    }

    async fn peer(&self, address: SocketAddr) -> Option<Peer> {
        if let Some(open) = self.connections.lock().get(&address).filter(|open| !open.connection.is_closed())
        {
            return Some(open.clone());
        }
        let stream = timeout(LEASE, net::connect(address, SourcePort::Any)).await.ok()?.ok()?;
        let mut connections = self.connections.lock();
        connections.retain(|_, peer| !peer.connection.is_closed());
        let start = || Peer {
            connection: Connection::start(stream, NoService.into(), self.limits.clone()),
            answered_at: Arc::new(Instant::now().into()),
        };
        Some(connections.entry(address).or_insert_with(start).clone())
    }

    /// Calls a data server, and returns `None` if there was no answer.
    pub async fn call<T: Results>(
        &self,
        address: SocketAddr,
        procedure: Procedure,
        arguments: Encoder,
    ) -> Option<Reply<T>> {
        let Peer { connection, answered_at } = self.peer(address).await?;
        let (mut call, mut since) = (pin!(call_nfs3(&connection, procedure, arguments)), Instant::now());
        loop {
            if let Ok(answer) = timeout_at(since + self.silence_max, &mut call).await {
                *answered_at.lock() = Instant::now();
                return answer?.get().ok();
            }
            let latest = *answered_at.lock();
            if latest <= since {
                connection.close();
                return None;
            }
            since = latest;
        }
    }
}

/// Makes an NFSv3 call, and returns its results, or `None` if the connection closes first.
pub async fn call_nfs3(connection: &Connection, procedure: Procedure, arguments: Encoder) -> Option<Decoder> {
    let (program, version, procedure) = (nfs3::PROGRAM, nfs3::VERSION, procedure as u32);
    connection
        .call(&Target { program, version, procedure, credential: Credential::None }, arguments)
        .await
        .ok()
}

#[cfg(test)]
mod tests {
    use fanfs_rpc::net::Listener;
    use fanfs_rpc::net::memory::Network;
    use fanfs_rpc::{Call, Rejection, Service};
    use fanfs_xdr::nfs3::{ReadOk, Status};
    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::*;

    /// Answers after as many seconds as it is told.
    struct Slow;

    impl Service for Slow {
        async fn call(self: Arc<Self>, mut call: Call) -> Result<Encoder, Rejection> {
            sleep(Duration::from_secs(call.arguments.get()?)).await;
            Ok(Encoder::of(&Reply::<ReadOk>(Err(Status::Stale))))
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_call_is_given_up_only_once_its_peer_has_fallen_silent() {
        let (_network, address) = (Network::install(), "10.0.0.1:2050".parse().unwrap());
        let limits = Limits::new(NFS3_RECORD_BYTES_MAX, BUDGET_BYTES);
        tokio::spawn(fanfs_rpc::serve(
            Listener::bind(address).await.unwrap(),
            Slow.into(),
            limits,
            Default::default(),
        ));
        let peers = Peers::new(Duration::from_secs(10));
        let call = |seconds: u64| peers.call::<ReadOk>(address, Procedure::Read, Encoder::of(&seconds));
        let answers = join_all([8, 16, 24, 40].map(call)).await;
        assert_eq!(Vec::from_iter(answers.iter().map(Option::is_some)), [true, true, true, false]);
    }
}
