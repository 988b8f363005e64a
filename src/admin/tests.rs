use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use fanfs_control::{NoHandler, Query};
use fanfs_rpc::net::{self, SourcePort};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

fn secret(letter: u8) -> Secret {
    Secret::from_text(&[letter; Secret::BYTES_MIN]).unwrap()
}

struct TestPort {
    address: SocketAddr,
    is_ready: Arc<AtomicBool>,
    stop: CancellationToken,
}

impl TestPort {
    async fn start() -> Self {
        let listener = Listener::bind(([127, 0, 0, 1], 0).into()).await.unwrap();
        let port =
            Self { address: listener.local_addr(), is_ready: Arc::default(), stop: CancellationToken::new() };
        let (registry, flag) = (Registry::new(), port.is_ready.clone());
        fanfs_control::metrics::io_bytes(&registry, "direct").read.inc_by(5);
        let node =
            Node { secret: secret(b'a'), registry, is_ready: Box::new(move || flag.load(Ordering::Relaxed)) };
        tokio::spawn(serve(
            listener,
            node,
            Arc::new(NotMetadataServer { name: "gpu-07".into() }),
            port.stop.clone(),
        ));
        port
    }

    async fn send(&self, text: &str) -> Stream {
        let mut stream = net::connect(self.address, SourcePort::Any).await.unwrap();
        stream.write_all(text.as_bytes()).await.unwrap();
        stream
    }

    async fn request(&self, line: &str) -> String {
        answer(self.send(&format!("{line} HTTP/1.1\r\nHost: node\r\n\r\n")).await).await
    }

    async fn link(&self, letter: u8) -> Result<Link, LinkError> {
        Link::connect(self.address, &secret(letter), Arc::new(NoHandler)).await
    }
}

/// All that arrives until the server closes or resets the connection.
async fn answer(mut stream: Stream) -> String {
    let mut bytes = Vec::new();
    let _ = stream.read_to_end(&mut bytes).await;
    String::from_utf8(bytes).unwrap()
}

#[tokio::test]
async fn http_answers() {
    let port = TestPort::start().await;
    assert!(port.request("GET /ready").await.starts_with("HTTP/1.1 503"));
    port.is_ready.store(true, Ordering::Relaxed);
    for (line, status, ending) in [
        ("GET /ready?probe=1", 200, "\r\n\r\nready\n"),
        ("HEAD /ready", 200, "\r\n\r\n"),
        (
            "GET /metrics",
            200,
            "read\",route=\"direct\"} 5\nfanfs_io_bytes_total{op=\"write\",route=\"direct\"} 0\n",
        ),
        ("POST /metrics", 405, "use GET\n"),
        ("GET /", 404, "try /metrics or /ready\n"),
        ("\0\0\0", 400, "\r\n\r\n"),
    ] {
        let answer = port.request(line).await;
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")) && answer.ends_with(ending), "{answer}");
    }
    assert!(!port.request(&format!("GET /ready?{}", "x".repeat(40_000))).await.contains("200 OK"));
}

#[tokio::test]
async fn links_share_the_port_and_end_with_it() {
    let port = TestPort::start().await;
    assert!(matches!(port.link(b'b').await, Err(LinkError::WrongSecret)));
    let link = port.link(b'a').await.unwrap();
    let reply = link.call(&Query::Status).await.unwrap();
    assert!(
        matches!(reply, QueryReply::Failed { reason } if reason.contains("\"gpu-07\" is not a metadata server"))
    );
    port.stop.cancel();
    link.connection().closed().await;
}

#[tokio::test]
async fn idle_strangers_give_way_and_do_not_displace_links() {
    let port = TestPort::start().await;
    let link = port.link(b'a').await.unwrap();
    let oldest = port.send("").await;
    let mut others = Vec::new();
    for _ in 0..STRANGERS_MAX {
        others.push(port.send("").await);
    }
    assert!(port.request("GET /metrics").await.starts_with("HTTP/1.1 200"));
    assert!(oldest.peek().await.unwrap().is_none());
    let mut newest = others.pop().unwrap();
    newest.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").await.unwrap();
    assert!(answer(newest).await.starts_with("HTTP/1.1 200"));
    link.call(&Query::Status).await.unwrap();
}

#[tokio::test]
async fn idle_strangers_of_one_host_do_not_displace_those_of_another() {
    let port = TestPort::start().await;
    let mut slow = port.send("GET /metrics HTT").await;
    let mut held = Vec::new();
    for _ in 0..STRANGERS_MAX + 50 {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 9], 0).into()).unwrap();
        held.push(socket.connect(port.address).await.unwrap());
    }
    port.link(b'a').await.unwrap();
    slow.write_all(b"P/1.1\r\n\r\n").await.unwrap();
    assert!(answer(slow).await.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn silence_and_an_unfinished_header_time_out() {
    let port = TestPort::start().await;
    let (silent, unfinished) = (port.send("").await, port.send("GET /ready HTTP/1.1\r\nHo").await);
    tokio::time::pause();
    assert_eq!(answer(silent).await, "");
    assert_eq!(answer(unfinished).await, "");
}
