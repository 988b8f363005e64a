//! A client gains nothing from further connections, and loses nothing while it is alone. The clock is paused.

use futures_util::FutureExt;
use parking_lot::Mutex;

use super::limits::{POLL_TIME_MAX, QUANTUM_CALLS, RATION_BYTES};
use super::net::Duplex;
use super::net::tuning::RoundTrip;
use super::*;

const GREEDY: u8 = 1;
const MODEST: u8 = 2;
/// The host whose connections get a third of what TCP gives others.
const LATE: u8 = 3;
const CONNECTIONS: usize = 16;

/// The far end of a link with a long queue.
impl Duplex for Box<DuplexStream> {
    fn round_trip(&self) -> Option<RoundTrip> {
        Some(RoundTrip { smoothed: Duration::from_millis(20), shortest: Duration::from_millis(1) })
    }
}

/// The far end of a link that is long, and has room.
impl Duplex for Box<Box<DuplexStream>> {
    fn round_trip(&self) -> Option<RoundTrip> {
        Some(RoundTrip { smoothed: Duration::from_millis(22), shortest: Duration::from_millis(20) })
    }
}

fn connect<Socket: Duplex + Send + 'static>(
    (service, limits): (&Arc<impl Service>, &Limits),
    host: u8,
    socket: fn(DuplexStream) -> Socket,
) -> RawPeer {
    let (pipe, far) = duplex(PIPE_BYTES);
    let ends = Ends { local: ([10, 0, 0, 0], 1).into(), peer: ([10, 0, 0, host], 2).into() };
    RawPeer { pipe, served: Connection::start_on(ends, socket(far), service.clone(), limits.clone(), None) }
}

/// Notes whose calls it has run.
#[derive(Default)]
struct Ledger(Mutex<Vec<Connection>>);

impl Service for Ledger {
    async fn call(self: Arc<Self>, call: Call) -> Result<Encoder, Rejection> {
        self.0.lock().push(call.connection);
        Ok(Encoder::new())
    }
}

/// The connections whose calls ran, in order, if each of these hosts' sends 100 at once.
async fn order_of_calls(hosts: &[u8]) -> Vec<Connection> {
    let (ledger, limits) = (Arc::new(Ledger::default()), Limits::new(MIB, MIB));
    let mut peers = Vec::from_iter(hosts.iter().map(|&host| connect((&ledger, &limits), host, |it| it)));
    pass(0.01).await;
    for peer in &mut peers {
        peer.send(&call_record(1, ECHO, &0u32).repeat(100)).await;
    }
    pass(0.01).await;
    for peer in &mut peers {
        for _ in 0..100 {
            peer.receive().await.unwrap();
        }
    }
    std::mem::take(&mut ledger.0.lock())
}

#[tokio::test(start_paused = true)]
async fn clients_take_turns_and_so_do_the_connections_of_each() {
    let order = order_of_calls(&[[GREEDY; CONNECTIONS].as_slice(), &[MODEST]].concat()).await;
    let is_modest = |call: &Connection| call.peer().ip() == std::net::IpAddr::from([10, 0, 0, MODEST]);
    let end = order.iter().rposition(is_modest).unwrap();
    assert!(end <= 200 + 2 * QUANTUM_CALLS, "the modest client's 100 calls ended after {end} in all");
    assert!(order[..end].split(is_modest).all(|run| run.len() <= 2 * QUANTUM_CALLS));
    let early = &order[..(2 * CONNECTIONS + 2) * QUANTUM_CALLS];
    assert!(order.iter().all(|call| early.iter().any(|other| other.id() == call.id())));
}

#[tokio::test(start_paused = true)]
async fn a_client_that_is_alone_is_never_interrupted() {
    let order = order_of_calls(&[GREEDY; CONNECTIONS]).await;
    assert_eq!(order.chunk_by(|one, next| one.id() == next.id()).count(), CONNECTIONS);
}

#[tokio::test(start_paused = true)]
async fn large_replies_are_rationed_only_beside_another_client() {
    for (host, built) in [(GREEDY, 4 * CONNECTIONS), (MODEST, RATION_BYTES / MIB)] {
        let Server { service, limits } = Server::new(256 * MIB);
        let mut other = connect((&service, &limits), host, |it| it);
        let mut peers = [GREEDY; CONNECTIONS].map(|host| connect((&service, &limits), host, |it| it));
        pass(0.01).await;
        for peer in &mut peers {
            peer.send(&call_record(1, RESERVED_ZEROS, &(MIB as u32)).repeat(4)).await;
        }
        pass(0.01).await;
        // Halves are reserved first, and a half that was granted may be left waiting for the whole.
        assert!((built - 1..=built).contains(&service.finished()), "{} of {built}", service.finished());
        other.send(&call_record(1, RESERVED_ZEROS, &(MIB as u32))).await;
        assert!(other.receive().await.is_some());
    }
}

/// Carries a packet for each connection that has something to send in turn, as TCP does.
/// Returns the bytes that each got in `seconds`. The first `deaf_count` take none.
async fn read_over_a_full_link<Socket: Duplex + Send + 'static>(
    hosts: &[u8],
    socket: fn(DuplexStream) -> Socket,
    deaf_count: usize,
    seconds: u64,
) -> Vec<usize> {
    let Server { service, limits } = Server::new(1024 * MIB);
    let mut peers = Vec::from_iter(hosts.iter().map(|&host| connect((&service, &limits), host, socket)));
    pass(0.01).await;
    for peer in &mut peers {
        peer.send(&call_record(1, ZEROS, &(MIB as u32 / 4)).repeat(1000)).await;
    }
    let (mut received, mut packet) = (vec![0; peers.len()], vec![0; 16 << 10]);
    let link = async {
        loop {
            pass(0.001).await;
            for ((peer, received), &host) in peers.iter_mut().zip(&mut received).zip(hosts).skip(deaf_count) {
                let length = if host == LATE { packet.len() / 3 } else { packet.len() };
                if let Some(bytes) = peer.pipe.read(&mut packet[..length]).now_or_never() {
                    *received += bytes.unwrap();
                    pass(0.001).await;
                }
            }
        }
    };
    let _: Result<(), _> = tokio::time::timeout(Duration::from_secs(seconds), link).await;
    assert!(peers.iter().all(|peer| !peer.served.is_closed()));
    received
}

#[tokio::test(start_paused = true)]
async fn a_full_link_is_shared_by_client_and_any_other_is_left_to_tcp() {
    let hosts = [&[MODEST], [GREEDY; CONNECTIONS].as_slice()].concat();
    let percent = |received: &[usize]| 100 * received[0] / received.iter().sum::<usize>();
    let received = read_over_a_full_link(&hosts, Box::new, 0, 5).await;
    assert!((40..=55).contains(&percent(&received)), "{received:?}");
    assert!(received.iter().all(|&bytes| bytes > MIB), "{received:?}");
    assert_eq!(percent(&read_over_a_full_link(&hosts, |it| it, 0, 1).await), 100 / hosts.len());
    let distant = |pipe| Box::new(Box::new(pipe));
    assert_eq!(percent(&read_over_a_full_link(&hosts, distant, 0, 1).await), 100 / hosts.len());
}

#[tokio::test(start_paused = true)]
async fn a_client_with_slow_connections_may_use_more_of_them() {
    let received = read_over_a_full_link(&[[LATE; 4], [GREEDY; 4]].concat(), Box::new, 0, 10).await;
    let percent = 100 * received[..4].iter().sum::<usize>() / received.iter().sum::<usize>();
    assert!((42..=55).contains(&percent), "{received:?}");
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_is_not_read_does_not_keep_the_link_from_its_siblings() {
    let received = read_over_a_full_link(&[GREEDY, GREEDY, MODEST], Box::new, 1, 10).await;
    assert!(received[1] > received[2] / 2, "{received:?}");
}

/// A [`Ledger`] whose calls keep their thread for longer than a connection may.
struct SlowLedger(Arc<Ledger>);

impl Service for SlowLedger {
    async fn call(self: Arc<Self>, call: Call) -> Result<Encoder, Rejection> {
        // The clock moves at the first poll.
        let _ = tokio::time::advance(2 * POLL_TIME_MAX).now_or_never();
        self.0.clone().call(call).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_with_slow_calls_gives_way_although_its_client_is_alone() {
    let (ledger, limits) = (Arc::new(Ledger::default()), Limits::new(MIB, MIB));
    let service = Arc::new(SlowLedger(ledger.clone()));
    let mut peers = [GREEDY; 2].map(|host| connect((&service, &limits), host, |it| it));
    pass(0.01).await;
    for peer in &mut peers {
        peer.send(&call_record(1, ECHO, &0u32).repeat(20)).await;
    }
    for peer in &mut peers {
        for _ in 0..20 {
            peer.receive().await.unwrap();
        }
    }
    assert!(ledger.0.lock().chunk_by(|one, next| one.id() == next.id()).all(|run| run.len() <= 2));
}
