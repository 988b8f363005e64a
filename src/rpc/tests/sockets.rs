//! Real sockets on loopback.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use tokio::task::JoinSet;

use super::net::{Listener, SourcePort};
use super::*;

async fn listen(address: &str) -> Listener {
    Listener::bind(address.parse().unwrap()).await.unwrap()
}

async fn connect(address: SocketAddr) -> Connection {
    let Server { service, limits } = Server::new(64 * MIB);
    Connection::start(net::connect(address, SourcePort::Any).await.unwrap(), service, limits)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn many_calls_of_all_sizes_share_a_connection_until_the_server_stops() {
    for address in ["127.0.0.1:0", "[::1]:0"] {
        let (listener, stop) = (listen(address).await, CancellationToken::new());
        let client = connect(listener.local_addr()).await;
        let Server { service, limits } = Server::new(256 * MIB);
        let serving = tokio::spawn(serve(listener, service, limits, stop.clone()));

        let mut calls = JoinSet::new();
        for index in 0..2000 {
            let client = client.clone();
            calls.spawn(async move {
                let data = pattern(index, if index % 100 == 1 { MIB } else { index * 13 });
                let procedure = [ECHO, CALL_BACK, ECHO][index % 3];
                assert!(ask(&client, procedure, data.clone()).await == Ok(data));
            });
        }
        calls.join_all().await;

        stop.cancel();
        serving.await.unwrap();
        client.closed().await;
    }
}

#[tokio::test]
async fn an_ipv6_socket_shows_ipv4_peers_as_ipv4() {
    let listener = listen("[::ffff:127.0.0.1]:0").await;
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, listener.local_addr().port()));
    let client = connect(address).await;
    let served = Connection::start(listener.accept().await, Arc::new(NoService), Limits::new(MIB, MIB));
    assert_eq!((served.local(), served.peer()), (address, client.local()));
    assert_ne!(served.id(), client.id());
}

#[tokio::test(start_paused = true)]
async fn a_port_in_use_is_retried_and_then_reported() {
    let holder = listen("127.0.0.1:0").await;
    let address = holder.local_addr();
    let error = Listener::bind(address).await.unwrap_err().to_string();
    assert!(error.contains(&address.to_string()) && error.contains("already in use"), "{error}");

    let release = async {
        pass(1.5).await;
        drop(holder);
    };
    tokio::join!(Listener::bind(address), release).0.unwrap();
}

#[tokio::test]
async fn a_privileged_port_is_used_if_the_process_may_bind_one() {
    let may_bind = (665..1024).any(|port| std::net::TcpListener::bind((Ipv6Addr::LOCALHOST, port)).is_ok());
    let listener = listen("[::1]:0").await;
    let _client = net::connect(listener.local_addr(), SourcePort::Privileged).await.unwrap();
    assert_eq!(listener.accept().await.peer().port() < 1024, may_bind);
}

#[test]
fn a_stream_outlives_the_runtime_that_accepted_it() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (near, far) = runtime().block_on(async {
        let listener = listen("127.0.0.1:0").await;
        let near = net::connect(listener.local_addr(), SourcePort::Any).await.unwrap();
        (near.detach().unwrap(), listener.accept().await.detach().unwrap())
    });
    runtime().block_on(async {
        let Server { service, limits } = Server::new(8 * MIB);
        Connection::start(far.attach().unwrap(), service, limits.clone());
        let client = Connection::start(near.attach().unwrap(), Arc::new(NoService), limits);
        assert_eq!(ask(&client, ECHO, pattern(0, 9)).await, Ok(pattern(0, 9)));
    });
}
