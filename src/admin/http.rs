//! `/metrics` and `/ready`, which need no secret. One request to a connection.

use std::future::ready;
use std::time::Duration;

use fanfs_rpc::net::Stream;
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus::TextEncoder;
use tokio::time::timeout;

use super::Node;

const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(30);
const HEADER_BYTES_MAX: usize = 16 * 1024;
const PLAIN_TEXT: &str = "text/plain; charset=utf-8";

pub async fn serve(stream: Stream, node: &Node) {
    let (peer, usage) = (stream.peer(), stream.usage());
    let service = service_fn(|request| {
        ready(usage.mark_busy().map(|()| respond(node, request.method(), request.uri().path())))
    });
    let exchange = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(HEADER_BYTES_MAX)
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service);
    if let Ok(Err(error)) = timeout(EXCHANGE_TIMEOUT, exchange).await {
        tracing::debug!(%peer, %error, "an HTTP request failed");
    }
}

fn respond(node: &Node, method: &Method, path: &str) -> Response<Full<Bytes>> {
    match path {
        "/ready" | "/metrics" if !matches!(*method, Method::GET | Method::HEAD) => {
            let mut response = response(StatusCode::METHOD_NOT_ALLOWED, PLAIN_TEXT, "use GET\n");
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            response
        }
        "/ready" if (node.is_ready)() => response(StatusCode::OK, PLAIN_TEXT, "ready\n"),
        "/ready" => response(StatusCode::SERVICE_UNAVAILABLE, PLAIN_TEXT, "not ready\n"),
        "/metrics" => match TextEncoder::new().encode_to_string(&node.registry.gather()) {
            Ok(text) => response(StatusCode::OK, prometheus::TEXT_FORMAT, text),
            Err(error) => response(StatusCode::INTERNAL_SERVER_ERROR, PLAIN_TEXT, format!("{error}\n")),
        },
        _ => response(StatusCode::NOT_FOUND, PLAIN_TEXT, "not found; try /metrics or /ready\n"),
    }
}

fn response(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
