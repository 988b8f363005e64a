//! The connections between data servers over which calls are passed on.
//!
//! They go to the NFS port, and begin with the control link's handshake and a greeting. A call waits only
//! for calls with fewer drives behind them, so each such count has its own connections and buffers, and
//! two full servers cannot deadlock. A sender's new connection closes its old one, whose delayed calls
//! could otherwise land on later writes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fanfs_control::{FIRST_BYTE, LEASE, Link, Locate, NFS3_RECORD_BYTES_MAX, call_nfs3, handshake};
use fanfs_layout::{COPIES_MAX, DriveId, ObjectId, Secret};
use fanfs_rpc::net::{self, SourcePort, Stream};
use fanfs_rpc::{CloseOnDrop, Connection, Limits, NoService, Service};
use fanfs_rt::rng::HashMap;
use fanfs_xdr::Encoder;
use fanfs_xdr::nfs3::Procedure;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout};
use xxhash_rust::xxh3::xxh3_128;

use super::CHECK_INTERVAL;
use crate::pacing::Pacing;

/// The budget for clients' calls, and as much again for their replies.
const CLIENTS_BUDGET_BYTES: usize = 256 << 20;
const BUDGET_BYTES: usize = 128 << 20;
const GREETING_TIMEOUT: Duration = LEASE;
/// How long a failure to connect is remembered, so that one serves all the calls that wait for it.
const VERDICT_KEPT: Duration = Duration::from_millis(100);
const PULSE_KEPT: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Route {
    connection: Option<CloseOnDrop>,
    failed_at: Option<Instant>,
}

/// The time at which a server was last probed, and whether it answered.
type Pulse = Option<(Instant, bool)>;
type Shared<T> = Arc<tokio::sync::Mutex<T>>;

/// This node's connections to and from its neighbours in chains. Every map has at most a few entries for each node or
/// drive that was ever a neighbour in a chain.
pub struct Hops {
    secret: Secret,
    /// The id that tells this node's connections from other senders'.
    sender: u128,
    metadata: Mutex<Option<Link>>,
    addresses: Mutex<HashMap<DriveId, SocketAddr>>,
    outbound: Mutex<HashMap<(SocketAddr, usize), Shared<Route>>>,
    inbound: Mutex<HashMap<(u128, usize), Connection>>,
    pulses: Mutex<HashMap<SocketAddr, Shared<Pulse>>>,
    /// The limits for peers' calls, by the number of drives behind the receiver. For a redirected call that can be a
    /// whole chain.
    receiving: [Limits; COPIES_MAX],
    for_clients: Limits,
    sending: Limits,
    /// The objects whose chains have been reported as stalled.
    pub(super) stalls: Pacing<ObjectId>,
}

impl Hops {
    pub fn new(name: &str, secret: Secret) -> Self {
        let for_clients = Limits::new(NFS3_RECORD_BYTES_MAX, CLIENTS_BUDGET_BYTES);
        Self {
            secret,
            sender: xxh3_128(name.as_bytes()),
            metadata: Mutex::default(),
            addresses: Mutex::default(),
            outbound: Mutex::default(),
            inbound: Mutex::default(),
            pulses: Mutex::default(),
            receiving: std::array::from_fn(|_| for_clients.beside(BUDGET_BYTES)),
            for_clients,
            sending: Limits::new(NFS3_RECORD_BYTES_MAX, BUDGET_BYTES),
            stalls: Pacing::new(CHECK_INTERVAL),
        }
    }

    /// Has addresses be asked for on `link` from now on.
    pub fn note_joined(&self, link: Link) {
        *self.metadata.lock() = Some(link);
    }

    pub fn close(&self) {
        self.outbound.lock().clear();
    }

    pub(super) fn forget(&self, drive: DriveId) {
        self.addresses.lock().remove(&drive);
    }

    async fn address(&self, drive: DriveId) -> Option<SocketAddr> {
        if let Some(&known) = self.addresses.lock().get(&drive) {
            return Some(known);
        }
        let link = self.metadata.lock().clone()?;
        let address = link.call(&Locate(drive)).await.ok()??;
        self.addresses.lock().insert(drive, address);
        Some(address)
    }

    pub(super) async fn connection(&self, drive: DriveId, behind: usize) -> Option<Connection> {
        let address = self.address(drive).await?;
        let route = self.outbound.lock().entry((address, behind)).or_default().clone();
        let mut route = route.lock().await;
        let has_just_failed = route.failed_at.is_some_and(|at| at.elapsed() < VERDICT_KEPT);
        if route.connection.as_ref().is_none_or(|open| open.is_closed()) && !has_just_failed {
            route.connection = timeout(GREETING_TIMEOUT, self.dial(address, behind)).await.ok().flatten();
            route.failed_at = route.connection.is_none().then(Instant::now);
        }
        route.connection.as_deref().cloned()
    }

    async fn dial(&self, address: SocketAddr, behind: usize) -> Option<CloseOnDrop> {
        let mut stream = net::connect(address, SourcePort::Any).await.ok()?;
        handshake::as_caller(&mut stream, &self.secret).await.ok()?;
        stream.write_all(&[&self.sender.to_be_bytes()[..], &[behind as u8]].concat()).await.ok()?;
        stream.read_u8().await.ok()?;
        Some(Connection::start(stream, NoService.into(), self.sending.clone()).close_on_drop())
    }

    /// Whether the server answers on a new connection, where no back-pressure is in the way.
    pub(super) async fn is_alive(&self, address: SocketAddr) -> bool {
        let pulse = self.pulses.lock().entry(address).or_default().clone();
        let mut pulse = pulse.lock().await;
        if let Some((_, is_alive)) = pulse.filter(|(at, _)| at.elapsed() < PULSE_KEPT) {
            return is_alive;
        }
        let ping = async {
            let stream = net::connect(address, SourcePort::Any).await.ok()?;
            let connection =
                Connection::start(stream, NoService.into(), self.sending.clone()).close_on_drop();
            call_nfs3(&connection, Procedure::Null, Encoder::new()).await
        };
        let is_alive = matches!(timeout(LEASE, ping).await, Ok(Some(_)));
        *pulse = Some((Instant::now(), is_alive));
        is_alive
    }

    /// Serves a connection to the NFS port: a peer's or a client's, each under their own limits.
    pub async fn admit(&self, mut stream: Stream, service: Arc<impl Service>) -> Option<Connection> {
        // No record is so long that its mark begins with this byte.
        if !matches!(timeout(GREETING_TIMEOUT, stream.peek()).await, Ok(Ok(Some(FIRST_BYTE)))) {
            return Some(Connection::start(stream, service, self.for_clients.clone()));
        }
        let greeting = async {
            handshake::as_listener(&mut stream, &self.secret).await.ok()?;
            stream.trust();
            let (sender, behind) =
                (stream.read_u128().await.ok()?, usize::from(stream.read_u8().await.ok()?));
            let limits = self.receiving.get(behind)?.clone();
            stream.write_u8(0).await.ok().map(|()| ((sender, behind), limits))
        };
        let (key, limits) = timeout(GREETING_TIMEOUT, greeting).await.ok()??;
        // Under the lock, so that the old one is closed before the new one's first call runs.
        let mut inbound = self.inbound.lock();
        if let Some(old) = inbound.remove(&key) {
            old.close();
        }
        Some(inbound.entry(key).or_insert(Connection::start(stream, service, limits)).clone())
    }
}
