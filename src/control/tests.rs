use std::sync::Arc;

use fanfs_layout::Secret;
use fanfs_rpc::net::{self, Listener, SourcePort};
use fanfs_rpc::{CallError, Rejection};
use fanfs_xdr::{Decoder, Encoder};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use super::*;

const HELLO_BYTES: usize = 44;

fn secret(letter: u8) -> Secret {
    Secret::from_text(&[letter; Secret::BYTES_MIN]).unwrap()
}

/// Answers a query with its path.
struct Echo;

impl Handler for Echo {
    async fn handle(
        self: Arc<Self>,
        _: Link,
        procedure: Procedure,
        mut arguments: Decoder,
    ) -> Result<Encoder, Rejection> {
        match (procedure, arguments.get()?) {
            (Procedure::Query, Query::Info { path }) => Ok(Encoder::of(&QueryReply::Json(path))),
            _ => Err(Rejection::ProcedureUnavailable),
        }
    }
}

async fn listen() -> Listener {
    Listener::bind(([127, 0, 0, 1], 0).into()).await.unwrap()
}

async fn link(caller: &Secret, listener: &Secret) -> (Result<Link, LinkError>, Result<Link, LinkError>) {
    let port = listen().await;
    let accept = async { Link::accept(port.accept().await, listener, Arc::new(Echo)).await };
    tokio::join!(Link::connect(port.local_addr(), caller, Arc::new(Echo)), accept)
}

/// How a caller fares with a listener that sends `script` and hangs up.
async fn call_script(script: &[u8]) -> LinkError {
    let (mut near, mut far) = duplex(1024);
    far.write_all(script).await.unwrap();
    far.shutdown().await.unwrap();
    handshake::as_caller(&mut near, &secret(b'a')).await.err().unwrap()
}

/// What the caller and the listener send in a handshake that succeeds.
async fn transcript() -> [Vec<u8>; 2] {
    let ((mut caller, caller_tap), (mut listener, listener_tap)) = (duplex(1024), duplex(1024));
    let (mut taps, mut sent, secret) = ([caller_tap, listener_tap], [Vec::new(), Vec::new()], secret(b'a'));
    let relay = async {
        for (from, length) in [(0, HELLO_BYTES), (1, HELLO_BYTES), (0, 32), (1, 32)] {
            let mut bytes = vec![0; length];
            taps[from].read_exact(&mut bytes).await.unwrap();
            taps[1 - from].write_all(&bytes).await.unwrap();
            sent[from].extend(bytes);
        }
    };
    let (ours, theirs, ()) = tokio::join!(
        handshake::as_caller(&mut caller, &secret),
        handshake::as_listener(&mut listener, &secret),
        relay
    );
    let (ours, theirs) = (ours.unwrap(), theirs.unwrap());
    assert!(ours.send == theirs.receive && ours.receive == theirs.send && ours.send != ours.receive);
    assert!(!sent.concat().windows(32).any(|bytes| bytes == ours.send || bytes == ours.receive));
    sent
}

#[tokio::test]
async fn either_end_calls_the_other_up_to_the_record_limit() {
    let (caller, listener) = link(&secret(b'a'), &secret(b'a')).await;
    let (caller, listener) = (caller.unwrap(), listener.unwrap());
    for (link, bytes) in [(&caller, 3), (&listener, 9000), (&caller, (16 << 20) - 100)] {
        let path = bytes::Bytes::from(vec![7; bytes]);
        assert!(link.call(&Query::Info { path: path.clone() }).await == Ok(QueryReply::Json(path)));
    }
    assert_eq!(caller.call(&Query::Status).await, Err(CallError::Rejected(Rejection::ProcedureUnavailable)));
    assert_eq!(caller.call(&Query::Info { path: vec![7; 16 << 20].into() }).await, Err(CallError::Closed));
}

#[tokio::test]
async fn both_ends_name_a_wrong_secret() {
    let outcome = link(&secret(b'a'), &secret(b'b')).await;
    assert!(matches!(outcome, (Err(LinkError::WrongSecret), Err(LinkError::WrongSecret))));
}

#[tokio::test]
async fn a_recorded_handshake_convinces_neither_end_and_earns_no_proof() {
    let [from_caller, from_listener] = transcript().await;
    assert!(matches!(call_script(&from_listener).await, LinkError::WrongSecret));

    let (mut near, mut far) = duplex(1024);
    far.write_all(&from_caller).await.unwrap();
    assert!(matches!(handshake::as_listener(&mut near, &secret(b'a')).await, Err(LinkError::WrongSecret)));
    let mut answer = [1; HELLO_BYTES + 32];
    far.read_exact(&mut answer).await.unwrap();
    assert_eq!(answer[HELLO_BYTES..], [0; 32]);
}

#[tokio::test]
async fn a_caller_is_not_convinced_by_its_own_words() {
    let (mut near, far) = duplex(1024);
    tokio::spawn(async move {
        let (mut input, mut output) = tokio::io::split(far);
        tokio::io::copy(&mut input, &mut output).await
    });
    assert!(matches!(handshake::as_caller(&mut near, &secret(b'a')).await, Err(LinkError::WrongSecret)));
}

#[tokio::test]
async fn another_version_or_protocol_is_named() {
    let [mut hello, _] = transcript().await;
    hello[11] = 99;
    assert!(matches!(call_script(&hello).await, LinkError::Version { theirs: 99, .. }));
    assert!(matches!(call_script(b"HTTP/1.1 400 Bad Request\r\n").await, LinkError::NotFanfs));
    assert!(matches!(call_script(b"").await, LinkError::NotFanfs));

    let (mut near, mut far) = duplex(1024);
    far.write_all(&hello).await.unwrap();
    let outcome = handshake::as_listener(&mut near, &secret(b'a')).await;
    assert!(matches!(outcome, Err(LinkError::Version { theirs: 99, .. })));
    far.read_exact(&mut hello[..HELLO_BYTES]).await.unwrap();
    assert_eq!(hello[8..12], handshake::VERSION.to_be_bytes(), "the caller must learn our version");
}

#[tokio::test]
async fn a_silent_peer_times_out() {
    let port = listen().await;
    let _silent = net::connect(port.local_addr(), SourcePort::Any).await.unwrap();
    let stream = port.accept().await;
    tokio::time::pause();
    assert!(matches!(
        Link::accept(stream, &secret(b'a'), Arc::new(NoHandler)).await,
        Err(LinkError::TimedOut)
    ));
    let outcome = Link::connect(port.local_addr(), &secret(b'a'), Arc::new(NoHandler)).await;
    assert!(matches!(outcome, Err(LinkError::TimedOut)));
}

#[test]
fn both_roles_count_in_one_family() {
    let registry = prometheus::Registry::new();
    metrics::io_bytes(&registry, "direct").read.inc_by(5);
    metrics::io_bytes(&registry, "proxied").write.inc_by(7);
    let text = prometheus::TextEncoder::new().encode_to_string(&registry.gather()).unwrap();
    assert_eq!(
        text.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>(),
        [
            r#"fanfs_io_bytes_total{op="read",route="direct"} 5"#,
            r#"fanfs_io_bytes_total{op="read",route="proxied"} 0"#,
            r#"fanfs_io_bytes_total{op="write",route="direct"} 0"#,
            r#"fanfs_io_bytes_total{op="write",route="proxied"} 7"#,
        ]
    );
}

#[tokio::test]
async fn while_the_secret_is_changed_a_listener_takes_either() {
    let listener = secret(b'a').also_accepting(&secret(b'b'));
    for caller in [secret(b'a'), secret(b'b'), secret(b'b').also_accepting(&secret(b'a'))] {
        let (called, _accepted) = link(&caller, &listener).await;
        let reply = called.unwrap().call(&Query::Info { path: "echo".into() }).await;
        assert_eq!(reply, Ok(QueryReply::Json("echo".into())));
    }
    listener.replace(&secret(b'b'));
    assert!(matches!(link(&secret(b'a'), &listener).await.0, Err(LinkError::WrongSecret)));
}
