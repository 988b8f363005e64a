//! Which connections give way when a listener is full. Each loopback address is a host.

use std::net::SocketAddr;

use tokio::net::{TcpSocket, TcpStream};
use tokio::time::timeout;

use super::net::Listener;
use super::*;

const LIMIT: usize = 16;
/// All but the part that is kept for other hosts.
const HOST_LIMIT: usize = 14;
/// Only ends a hang.
const TIMEOUT: Duration = Duration::from_secs(60);

struct Port {
    address: SocketAddr,
    service: Arc<TestService>,
}

impl Port {
    async fn open() -> Self {
        let listener = Listener::bind(([127, 0, 0, 1], 0).into()).await.unwrap().with_own_limit(LIMIT);
        let (address, Server { service, limits }) = (listener.local_addr(), Server::new(64 * MIB));
        tokio::spawn(serve(listener, service.clone(), limits, CancellationToken::new()));
        Self { address, service }
    }

    async fn dial(&self, host: u8) -> TcpStream {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, host], 0).into()).unwrap();
        socket.connect(self.address).await.unwrap()
    }

    /// A new connection that has made one call.
    async fn used(&self, host: u8) -> TcpStream {
        let mut stream = self.dial(host).await;
        assert!(echoes(&mut stream).await, "host {host} is locked out");
        stream
    }

    /// A new connection with a call that runs until the gate opens.
    async fn busy(&self, host: u8) -> TcpStream {
        let (mut stream, started) = (self.dial(host).await, self.service.started());
        stream.write_all(&call_record(1, WAIT, &pattern(0, 8))).await.unwrap();
        let start = async {
            while self.service.started() == started {
                pass(0.001).await;
            }
        };
        timeout(TIMEOUT, start).await.unwrap();
        stream
    }
}

/// Whether a reply comes, and not the end of the connection.
async fn is_answered(stream: &mut TcpStream) -> bool {
    let expected = fragment(&success(1, &pattern(0, 8)), true);
    let mut reply = vec![0; expected.len()];
    timeout(TIMEOUT, stream.read_exact(&mut reply)).await.unwrap().is_ok() && reply == expected
}

async fn echoes(stream: &mut TcpStream) -> bool {
    stream.write_all(&call_record(1, ECHO, &pattern(0, 8))).await.is_ok() && is_answered(stream).await
}

async fn is_closed(stream: &mut TcpStream) -> bool {
    matches!(timeout(TIMEOUT, stream.read(&mut [0])).await, Ok(Ok(0) | Err(_)))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_kind_of_idle_connection_locks_another_host_out() {
    let (small, large) = (call_record(1, ECHO, &pattern(0, 8)), call_record(1, ECHO, &pattern(0, MIB)));
    for sent in [&[][..], &small[..2], &small[..20], &large[..20_000], &small] {
        let port = Port::open().await;
        let (mut earlier, mut held) = (port.used(2).await, Vec::new());
        for _ in 0..5 * LIMIT {
            let mut stream = port.dial(9).await;
            stream.write_all(sent).await.unwrap();
            assert!(sent != small || is_answered(&mut stream).await);
            held.push(stream);
        }
        let mut later = Vec::new();
        for host in 3..8 {
            later.push(port.used(host).await);
        }
        assert!(is_closed(&mut held[0]).await);
        for stream in later.iter_mut().chain([&mut earlier]) {
            assert!(echoes(stream).await, "after {} bytes", sent.len());
        }
    }
}

#[tokio::test]
async fn the_host_with_the_most_idle_connections_gives_up_its_longest_idle_one() {
    let port = Port::open().await;
    let mut streams = Vec::new();
    for host in [[2; 6].as_slice(), &[3; 8], &[4; 2]].concat() {
        streams.push(port.used(host).await);
    }
    // Host 3 has used its oldest connection again, so its second is the longest idle.
    assert!(echoes(&mut streams[6]).await);
    let _newcomer = port.used(5).await;
    assert!(is_closed(&mut streams.remove(7)).await);
    for stream in &mut streams {
        assert!(echoes(stream).await);
    }
}

#[tokio::test]
async fn calls_in_flight_are_never_cut_off_and_leave_room_for_other_hosts() {
    let port = Port::open().await;
    let mut busy = Vec::new();
    for _ in 0..HOST_LIMIT {
        busy.push(port.busy(9).await);
    }
    assert!(is_closed(&mut port.dial(9).await).await);

    let mut idle = port.used(2).await;
    busy.push(port.busy(3).await);
    busy.push(port.busy(4).await);
    assert!(is_closed(&mut idle).await);
    assert!(is_closed(&mut port.dial(5).await).await, "the limit holds");

    port.service.gate.cancel();
    for stream in &mut busy {
        assert!(is_answered(stream).await);
    }
    port.used(5).await;
}

#[tokio::test]
async fn a_trusted_connection_is_outside_the_limit() {
    let listener = Listener::bind(([127, 0, 0, 1], 0).into()).await.unwrap().with_own_limit(1);
    let pair = async || (TcpStream::connect(listener.local_addr()).await.unwrap(), listener.accept().await);
    let (mut near, mut trusted) = pair().await;
    trusted.trust();
    let ((_first, evicted), _second) = (pair().await, pair().await);
    assert!(evicted.peek().await.is_err());
    near.write_all(b"x").await.unwrap();
    assert_eq!(trusted.peek().await.unwrap(), Some(b'x'));
}
