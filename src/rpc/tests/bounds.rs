//! One peer can neither take all the memory nor keep what it took. The clock is paused.

use futures_util::future::join_all;
use tokio::time::Instant;

use super::limits::{CALLS_IN_FLIGHT_MAX, CONNECTIONS_MAX, SMALL_RECORD_BYTES_MAX};
use super::*;

/// A budget that holds one large record or reply, and no second.
const TIGHT_BUDGET: usize = RECORD_BYTES_MAX;

async fn seconds_for<T>(work: impl Future<Output = T>) -> u64 {
    let start = Instant::now();
    tokio::time::timeout(Duration::from_secs(600), work).await.expect("it should have ended");
    start.elapsed().as_secs()
}

async fn echo_large(server: &Server) {
    assert!(ask(&server.client(), ECHO, pattern(0, MIB)).await == Ok(pattern(0, MIB)));
}

/// Writes in the background, for as long as the server reads. Returns the server's end.
fn flood(server: &Server, stream: Vec<u8>) -> Connection {
    let RawPeer { mut pipe, served } = server.raw_peer();
    let connection = served.clone();
    tokio::spawn(async move {
        let _ = pipe.write_all(&stream).await;
        connection.closed().await;
    });
    served
}

#[tokio::test(start_paused = true)]
async fn an_idle_connection_and_a_slow_call_have_no_timeout() {
    let server = Server::new(8 * MIB);
    let (mut peer, data) = (server.raw_peer(), pattern(0, MIB));
    pass(1000.0).await;
    peer.send(&call_record(1, WAIT, &data)).await;
    pass(1000.0).await;
    server.service.gate.cancel();
    assert!(peer.receive().await == Some(success(1, &data)));
}

#[tokio::test(start_paused = true)]
async fn a_stalled_record_times_out() {
    let server = Server::new(8 * MIB);
    for sent_bytes in [1, 4, 100, MIB / 2] {
        let mut peer = server.raw_peer();
        pass(100.0).await;
        peer.send(&call_record(1, ECHO, &pattern(0, MIB))[..sent_bytes]).await;
        assert!((30..=31).contains(&seconds_for(peer.served.closed()).await));
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_peer_is_served_but_a_trickle_is_a_stall() {
    let server = Server::new(8 * MIB);
    for (bytes_per_second, survives) in [(8192, true), (16, false)] {
        let mut peer = server.raw_peer();
        for part in call_record(1, ECHO, &pattern(0, MIB)).chunks(bytes_per_second).take(200) {
            let _ = peer.pipe.write_all(part).await;
            pass(1.0).await;
        }
        assert_eq!(peer.receive().await.is_some(), survives);
    }
}

#[tokio::test(start_paused = true)]
async fn a_length_alone_claims_nothing() {
    let server = Server::new(TIGHT_BUDGET);
    let start = &call_record(1, ECHO, &pattern(0, MIB))[..SMALL_RECORD_BYTES_MAX];
    for _ in 0..50 {
        _ = flood(&server, start.to_vec());
    }
    pass(0.1).await;
    assert_eq!(seconds_for(echo_large(&server)).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_stalled_record_loses_its_budget_soon_when_others_wait() {
    let server = Server::new(TIGHT_BUDGET);
    let stalled = flood(&server, call_record(1, ECHO, &pattern(0, MIB))[..MIB / 2].to_vec());
    pass(0.1).await;
    let small = async { ask(&server.client(), ECHO, pattern(0, 4096)).await.unwrap() };
    assert_eq!(seconds_for(small).await, 0);
    assert!((3..=5).contains(&seconds_for(echo_large(&server)).await));
    assert!(stalled.is_closed());
}

#[tokio::test(start_paused = true)]
async fn one_connection_gets_only_its_share_of_the_request_budget() {
    let server = Server::new(18 * MIB);
    let greedy = flood(&server, call_record(1, WAIT, &pattern(0, MIB)).repeat(20));
    pass(100.0).await;
    assert_eq!(server.service.started(), 4);
    assert!(!greedy.is_closed(), "waiting for the server is not a stall");
    assert_eq!(seconds_for(echo_large(&server)).await, 0);
}

#[tokio::test(start_paused = true)]
async fn calls_in_flight_are_limited_and_the_rest_follow() {
    let server = Server::new(64 * MIB);
    let mut peer = server.raw_peer();
    peer.send(&call_record(1, WAIT, &Bytes::new()).repeat(2 * CALLS_IN_FLIGHT_MAX)).await;
    pass(100.0).await;
    assert_eq!(server.service.started(), CALLS_IN_FLIGHT_MAX);
    server.service.gate.cancel();
    for _ in 0..2 * CALLS_IN_FLIGHT_MAX {
        assert_eq!(peer.receive().await, Some(success(1, &Bytes::new())));
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_does_not_read_gets_few_replies_built_and_times_out() {
    for (procedure, built) in [(ZEROS, 1), (RESERVED_ZEROS, 4)] {
        let server = Server::new(18 * MIB);
        let deaf = flood(&server, call_record(1, procedure, &(MIB as u32)).repeat(2000));
        pass(20.0).await;
        assert_eq!(server.service.finished(), built);
        assert!((10..=12).contains(&seconds_for(deaf.closed()).await));
    }
}

#[tokio::test(start_paused = true)]
async fn unread_replies_lose_their_budget_soon_when_others_wait() {
    let server = Server::new(TIGHT_BUDGET);
    let deaf = flood(&server, call_record(1, RESERVED_ZEROS, &(MIB as u32)));
    pass(0.1).await;
    let client = server.client();
    let read = async || client.call(&target(RESERVED_ZEROS), Encoder::of(&(MIB as u32))).await.unwrap();
    assert!((3..=5).contains(&seconds_for(read()).await));
    assert!(deaf.is_closed());
    assert_eq!(seconds_for(join_all((0..8).map(|_| read()))).await, 0, "two-step reservations deadlock");
}

#[tokio::test(start_paused = true)]
async fn a_reply_overtakes_calls_that_cannot_start() {
    let server = Server::new(64 * MIB);
    let mut peer = server.raw_peer();
    peer.send(&call_record(1, WAIT, &Bytes::new()).repeat(2 * CALLS_IN_FLIGHT_MAX)).await;
    pass(0.1).await;
    let (served, data) = (peer.served.clone(), pattern(0, MIB));
    let answer = async {
        let xid = u32::from_bytes(peer.receive().await.unwrap().into()).unwrap();
        peer.send(&fragment(&success(xid, &data), true)).await;
    };
    assert!(tokio::join!(ask(&served, ECHO, Bytes::new()), answer).0 == Ok(data));
    assert_eq!(server.service.started(), CALLS_IN_FLIGHT_MAX);
}

#[tokio::test(start_paused = true)]
async fn a_reply_needs_no_budget() {
    let client = Server::new(TIGHT_BUDGET).client();
    assert!(ask(&client, CALL_BACK, pattern(0, MIB)).await == Ok(pattern(0, MIB)));
}

#[tokio::test(start_paused = true)]
async fn a_reply_beyond_the_share_ends_the_connection_instead_of_deadlocking() {
    let server = Server::new(TIGHT_BUDGET);
    let served = flood(&server, call_record(1, CALL_BACK, &pattern(0, 30_000)).repeat(100));
    assert!((30..=32).contains(&seconds_for(served.closed()).await));
    assert_eq!(seconds_for(echo_large(&server)).await, 0);
}

#[tokio::test(start_paused = true)]
async fn connections_are_limited() {
    let server = Server::new(8 * MIB);
    let _others: Vec<_> = (1..CONNECTIONS_MAX).map(|_| server.limits.admit().unwrap()).collect();
    let last = server.raw_peer();
    assert!(!last.served.is_closed());
    assert_eq!(server.raw_peer().receive().await, None);
    drop(last);
    pass(0.1).await;
    echo_large(&server).await;
}
