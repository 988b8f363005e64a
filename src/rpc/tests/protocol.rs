//! What RFC 5531 asks of both ends, with the expected bytes written out.

use fanfs_xdr::rpc::AuthSys;
use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

#[tokio::test(start_paused = true)]
async fn each_fault_of_a_header_has_its_reply_and_the_connection_goes_on() {
    let many_groups = [&[2, PROGRAM, 1, UID, 1, 88, 0, 0, 5, 5, 17][..], &[0; 19]].concat();
    let cases: [(&str, &[u32], &[u32]); 12] = [
        ("RPC version", &[3, PROGRAM, 1, ECHO, 0, 0, 0, 0], &[1, 0, 2, 2]),
        ("RPCSEC_GSS", &[2, PROGRAM, 1, ECHO, 6, 0, 0, 0], &[1, 1, 1]),
        ("short AUTH_SYS", &[2, PROGRAM, 1, ECHO, 1, 4, 0, 0, 0], &[1, 1, 1]),
        ("17 groups", &many_groups, &[1, 1, 1]),
        ("huge credential", &[2, PROGRAM, 1, ECHO, 1, u32::MAX, 0, 0], &[1, 1, 1]),
        ("verifier", &[2, PROGRAM, 1, ECHO, 0, 0, 6, 0], &[1, 1, 3]),
        ("too weak", &[2, PROGRAM, 1, UID, 0, 0, 0, 0], &[1, 1, 5]),
        ("program", &[2, 400_122, 1, 0, 0, 0, 0, 0], &[0, 0, 0, 1]),
        ("version", &[2, PROGRAM, 9, 0, 0, 0, 0, 0], &[0, 0, 0, 2, 1, 1]),
        ("procedure", &[2, PROGRAM, 1, 99, 0, 0, 0, 0], &[0, 0, 0, 3]),
        ("arguments", &[2, PROGRAM, 1, ECHO, 0, 0, 0, 0, 8], &[0, 0, 0, 4]),
        ("no fault", &[2, PROGRAM, 1, UID, 1, 24, 9, 0, 1000, 5, 1, 6, 0, 0], &[0, 0, 0, 0, 4, 1000]),
    ];
    let mut peer = Server::new(8 * MIB).raw_peer();
    for (name, call, reply) in cases {
        peer.send(&fragment(&words(&[&[42, 0], call].concat()), true)).await;
        assert_eq!(peer.receive().await, Some(words(&[&[42, 1], reply].concat())), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn what_is_not_rpc_closes_the_connection_at_once() {
    let server = Server::new(8 * MIB);
    for garbage in [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        fragment(&[], true),
        fragment(&words(&[1, 2, 2]), true),
        fragment(&words(&[1, 0, 2, PROGRAM]), true),
        words(&[LAST_FRAGMENT | (RECORD_BYTES_MAX as u32 + 1)]),
        [fragment(&[0; 8], false), words(&[RECORD_BYTES_MAX as u32 - 7])].concat(),
        vec![0; 4 * (limits::FRAGMENTS_MAX + 1)],
    ] {
        let mut peer = server.raw_peer();
        peer.send(&[call_record(1, ECHO, &Bytes::new()), garbage].concat()).await;
        pass(0.1).await;
        assert!(peer.served.is_closed());
        assert_eq!(peer.receive().await, Some(success(1, &Bytes::new())));
        assert_eq!(peer.receive().await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn fragments_are_joined() {
    let mut peer = Server::new(8 * MIB).raw_peer();
    for (bytes, fragment_bytes) in [(100, 1), (20_000, 7), (MIB, 512), (MIB, 300_000)] {
        let data = pattern(bytes, bytes);
        for part in call_message(1, ECHO, &data).chunks(fragment_bytes) {
            peer.send(&fragment(part, false)).await;
        }
        peer.send(&fragment(&[], true)).await;
        assert!(peer.receive().await == Some(success(1, &data)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_does_not_hold_up_later_ones() {
    let server = Server::new(8 * MIB);
    let (mut peer, data) = (server.raw_peer(), pattern(0, 5));
    peer.send(&[call_record(1, WAIT, &data), call_record(2, ECHO, &data)].concat()).await;
    assert_eq!(peer.receive().await, Some(success(2, &data)));
    server.service.gate.cancel();
    assert_eq!(peer.receive().await, Some(success(1, &data)));
}

#[tokio::test(start_paused = true)]
async fn a_caller_sees_credentials_arrive_and_rejections_return() {
    let client = Server::new(8 * MIB).client();
    let credential = Credential::Sys(AuthSys { uid: 7, gids: (0..16).collect(), ..AuthSys::default() });
    let mut results = client.call(&Target { credential, ..target(UID) }, Encoder::new()).await.unwrap();
    assert_eq!(results.get::<Bytes>(), Ok(7u32.to_bytes()));
    for (target, rejection) in [
        (target(UID), Rejection::AuthTooWeak),
        (target(ECHO), Rejection::GarbageArguments),
        (target(99), Rejection::ProcedureUnavailable),
        (Target { version: 2, ..target(0) }, Rejection::VersionMismatch { low: 1, high: 1 }),
        (Target { program: 2, ..target(0) }, Rejection::ProgramUnavailable),
    ] {
        assert_eq!(client.call(&target, Encoder::new()).await.unwrap_err(), CallError::Rejected(rejection));
    }
}

#[tokio::test(start_paused = true)]
async fn calls_cross_in_both_directions() {
    let client = Server::new(256 * MIB).client();
    let calls = (0..300).map(async |index| {
        let data = pattern(index, [3, 5000, 100_000][index % 3]);
        assert!(ask(&client, CALL_BACK, data.clone()).await == Ok(data));
    });
    join_all(calls).await;
}

#[tokio::test(start_paused = true)]
async fn the_reply_to_a_cancelled_call_is_dropped() {
    let server = Server::new(8 * MIB);
    let client = server.client();
    tokio::time::timeout(Duration::from_secs(1), ask(&client, WAIT, pattern(1, MIB))).await.unwrap_err();
    assert!(client.0.mailbox.lock().awaited.is_empty());
    server.service.gate.cancel();
    pass(0.1).await;
    assert_eq!(ask(&client, ECHO, pattern(2, 9)).await, Ok(pattern(2, 9)));
}

#[tokio::test(start_paused = true)]
async fn closing_fails_the_caller_but_lets_the_service_finish() {
    let server = Server::new(8 * MIB);
    let client = server.client();
    let close = async {
        pass(0.1).await;
        client.close();
    };
    assert_eq!(tokio::join!(ask(&client, WAIT, Bytes::new()), close).0, Err(CallError::Closed));
    assert_eq!(ask(&client, ECHO, Bytes::new()).await, Err(CallError::Closed));
    pass(0.1).await;
    server.service.gate.cancel();
    pass(0.1).await;
    assert_eq!(server.service.finished(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_authenticated_record_cannot_be_altered_repeated_skipped_or_reflected() {
    let server = Server::new(8 * MIB);
    let start = |send, receive| {
        let (pipe, far) = duplex(PIPE_BYTES);
        RawPeer { pipe, served: server.start(far, Some(RecordKeys { send, receive })) }
    };
    let (ours, theirs) = ([1; 32], [2; 32]);
    let mut tap = start(ours, theirs);
    let mut records = Vec::new();
    for seed in 0..2 {
        let caller = tap.served.clone();
        tokio::spawn(async move { ask(&caller, ECHO, pattern(seed, 9000)).await });
        records.push(fragment(&tap.receive().await.unwrap(), true));
    }
    let (first, second) = (&records[0][..], &records[1][..]);
    let mut altered = first.to_vec();
    altered[100] ^= 1;
    let untagged = fragment(&[0; 8], true);

    for (mut peer, stream, accepted) in [
        (start(theirs, ours), &[first, second][..], 2),
        (start(theirs, ours), &[first, first], 1),
        (start(theirs, ours), &[second], 0),
        (start(theirs, ours), &[&altered], 0),
        (start(theirs, ours), &[&untagged], 0),
        (start(ours, theirs), &[first], 0),
    ] {
        let before = server.service.started();
        peer.send(&stream.concat()).await;
        pass(0.1).await;
        assert_eq!(server.service.started() - before, accepted);
        assert_eq!(peer.served.is_closed(), accepted < stream.len());
    }
}

#[tokio::test(start_paused = true)]
async fn every_damaged_call_is_answered_or_ends_its_connection() {
    let server = Server::new(8 * MIB);
    let mut random = StdRng::seed_from_u64(5531);
    let (mut answered, mut closed) = (0, 0);
    for _ in 0..3000 {
        let mut call = [9, 0, 2, PROGRAM, 1, ECHO, 1, 28, 0, 2, 0, 5, 5, 1, 6, 0, 0, 3, 0];
        for _ in 0..random.random_range(1..4) {
            let values = [0, 1, 2, 17, 400, 1 << 31, u32::MAX, random.random()];
            call[random.random_range(1..call.len())] = values[random.random_range(0..values.len())];
        }
        if call[1] == 1 || [WAIT, CALL_BACK].contains(&call[5]) {
            continue;
        }
        let mut message = words(&call);
        message.truncate(random.random_range(0..3 * message.len()));
        let mut peer = server.raw_peer();
        let sent_at = tokio::time::Instant::now();
        peer.send(&fragment(&message, true)).await;
        match peer.receive().await {
            Some(reply) => {
                assert_eq!(reply[..8], words(&[9, 1]));
                fanfs_xdr::rpc::ReplyHeader::from_bytes(Bytes::from(reply).slice(8..)).unwrap();
                answered += 1;
            }
            None => closed += 1,
        }
        assert_eq!(sent_at.elapsed(), Duration::ZERO);
    }
    assert!(answered > 1000 && closed > 100, "{answered} answered, {closed} closed");
}
