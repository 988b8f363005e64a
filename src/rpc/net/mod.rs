//! The one place where sockets are opened.

#[cfg(any(test, feature = "sim"))]
pub mod memory;
pub(super) mod tuning;

use std::io::{self, ErrorKind, IoSlice};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::anyhow;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{Instant, sleep};

use super::LogLimit;

/// A killed process's io_uring can hold its port for a moment.
const BIND_PATIENCE: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const BACKLOG: u32 = 4096;
/// The range that the Linux client uses too; well-known services lie below it.
const PRIVILEGED_PORTS: Range<u16> = 665..1024;
/// Frees the connection of a peer that vanished, after about two minutes.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {0}: the port is already in use; stop its user or choose another")]
pub struct PortInUse(SocketAddr);

#[derive(Debug)]
enum Port {
    Tcp(TcpListener),
    #[cfg(any(test, feature = "sim"))]
    Memory(memory::Port),
}

#[derive(Debug)]
pub struct Listener {
    port: Port,
    address: SocketAddr,
    failures: LogLimit,
}

impl Listener {
    /// `[::]` takes IPv4 connections too.
    pub async fn bind(address: SocketAddr) -> anyhow::Result<Self> {
        Self::bind_patiently(address, false).await
    }

    /// For an address that may come to this machine only later, once it is seen to serve.
    pub async fn bind_floating(address: SocketAddr) -> anyhow::Result<Self> {
        Self::bind_patiently(address, true).await
    }

    async fn bind_patiently(address: SocketAddr, is_floating: bool) -> anyhow::Result<Self> {
        let deadline = Instant::now() + BIND_PATIENCE;
        loop {
            let error = match Self::try_bind(address, is_floating) {
                Ok(listener) => return Ok(listener),
                Err(error) => error,
            };
            let cause = match error.kind() {
                ErrorKind::AddrInUse if Instant::now() < deadline => {
                    sleep(RETRY_PAUSE).await;
                    continue;
                }
                ErrorKind::AddrInUse => return Err(PortInUse(address).into()),
                ErrorKind::AddrNotAvailable => "this machine does not have that address".into(),
                ErrorKind::PermissionDenied => "permission denied; ports below 1024 need root".into(),
                _ => error.to_string(),
            };
            return Err(anyhow!("cannot listen on {address}: {cause}"));
        }
    }

    fn try_bind(address: SocketAddr, is_floating: bool) -> io::Result<Self> {
        #[cfg(any(test, feature = "sim"))]
        if let Some(network) = memory::Network::current() {
            return network.bind(address);
        }
        let socket = socket_for(address)?;
        socket.set_reuseaddr(true)?;
        if address.is_ipv6() {
            SockRef::from(&socket).set_only_v6(false)?;
        }
        if is_floating {
            // Linux takes this for IPv6 sockets too.
            SockRef::from(&socket).set_freebind_v4(true)?;
        }
        socket.bind(address)?;
        let socket = socket.listen(BACKLOG)?;
        Ok(Self { address: socket.local_addr()?, port: Port::Tcp(socket), failures: LogLimit::default() })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Cancel-safe. Waits out failures, such as a lack of file descriptors.
    pub async fn accept(&self) -> Stream {
        match &self.port {
            Port::Tcp(socket) => self.accept_on(socket).await,
            #[cfg(any(test, feature = "sim"))]
            Port::Memory(port) => port.accept().await,
        }
    }

    async fn accept_on(&self, socket: &TcpListener) -> Stream {
        loop {
            match socket.accept().await {
                Ok((socket, peer)) => match Stream::new(socket, peer) {
                    Ok(stream) => return stream,
                    Err(error) => tracing::debug!(%peer, %error, "a connection ended as it was accepted"),
                },
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if self.failures.allows() {
                        tracing::warn!(address = %self.address, %error, "cannot accept connections");
                    }
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourcePort {
    Any,
    /// Below 1024, as `secure` exports ask, if this process has the right and one is free. Otherwise any.
    Privileged,
}

pub async fn connect(address: SocketAddr, source: SourcePort) -> io::Result<Stream> {
    #[cfg(any(test, feature = "sim"))]
    if let Some(network) = memory::Network::current() {
        return network.connect(address, source).await;
    }
    if source == SourcePort::Privileged {
        match connect_privileged(address).await {
            Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::AddrInUse) => {}
            result => return Stream::new(result?, address),
        }
    }
    Stream::new(TcpStream::connect(address).await?, address)
}

async fn connect_privileged(address: SocketAddr) -> io::Result<TcpStream> {
    let host = wildcard_for(address.ip());
    let first = rand::random_range(PRIVILEGED_PORTS);
    for port in (first..PRIVILEGED_PORTS.end).chain(PRIVILEGED_PORTS.start..first) {
        let socket = socket_for(address)?;
        // There are few such ports, so share them between destinations and with closed connections.
        socket.set_reuseaddr(true)?;
        let result = match socket.bind(SocketAddr::new(host, port)) {
            Ok(()) => socket.connect(address).await,
            Err(error) => Err(error),
        };
        match result {
            Err(error) if matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable) => {}
            result => return result,
        }
    }
    Err(io::Error::new(ErrorKind::AddrInUse, "every privileged source port is in use"))
}

/// The address of this machine that the routing table picks for `peer`. Nothing is sent.
pub fn local_address_towards(peer: IpAddr) -> io::Result<IpAddr> {
    const ANY_PORT: u16 = 9;
    let socket = UdpSocket::bind((wildcard_for(peer), 0))?;
    socket.connect((peer, ANY_PORT))?;
    Ok(socket.local_addr()?.ip())
}

fn wildcard_for(address: IpAddr) -> IpAddr {
    if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

fn socket_for(address: SocketAddr) -> io::Result<TcpSocket> {
    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
}

/// A dual-stack socket shows IPv4 addresses as `::ffff:a.b.c.d`, which no export list would match.
fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Ends {
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

#[derive(Debug)]
enum Socket<Tcp> {
    Tcp(Tcp),
    #[cfg(any(test, feature = "sim"))]
    Memory(memory::Pipe),
}

#[derive(Debug)]
pub struct Stream {
    socket: Socket<TcpStream>,
    pub(super) ends: Ends,
}

impl Stream {
    fn new(socket: TcpStream, peer: SocketAddr) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
        let ends = Ends { local: canonical(socket.local_addr()?), peer: canonical(peer) };
        Ok(Self { socket: Socket::Tcp(socket), ends })
    }

    pub fn peer(&self) -> SocketAddr {
        self.ends.peer
    }

    /// Has reads fail once the peer's machine has not answered for this long, whether or not anything is being sent.
    pub fn limit_silence(&mut self, silence_max: Duration) -> io::Result<()> {
        match &mut self.socket {
            Socket::Tcp(socket) => {
                let probes = TcpKeepalive::new().with_time(silence_max / 2).with_interval(silence_max / 10);
                SockRef::from(&*socket).set_tcp_keepalive(&probes)?;
                SockRef::from(&*socket).set_tcp_user_timeout(Some(silence_max))
            }
            #[cfg(any(test, feature = "sim"))]
            Socket::Memory(pipe) => {
                pipe.limit_silence(silence_max);
                Ok(())
            }
        }
    }

    /// Waits for the next byte and leaves it in the stream. `None` at the end.
    pub async fn peek(&self) -> io::Result<Option<u8>> {
        let mut byte = [0];
        match &self.socket {
            Socket::Tcp(socket) => Ok((socket.peek(&mut byte).await? > 0).then_some(byte[0])),
            #[cfg(any(test, feature = "sim"))]
            Socket::Memory(pipe) => pipe.peek().await,
        }
    }

    /// Takes the stream off this runtime, so that another can drive it.
    pub fn detach(self) -> io::Result<DetachedStream> {
        Ok(DetachedStream { socket: self.socket.convert(TcpStream::into_std)?, ends: self.ends })
    }
}

#[derive(Debug)]
pub struct DetachedStream {
    socket: Socket<std::net::TcpStream>,
    ends: Ends,
}

impl DetachedStream {
    /// Puts the stream on the current runtime.
    pub fn attach(self) -> io::Result<Stream> {
        Ok(Stream { socket: self.socket.convert(TcpStream::from_std)?, ends: self.ends })
    }
}

impl<Tcp> Socket<Tcp> {
    fn convert<Other>(self, convert: impl FnOnce(Tcp) -> io::Result<Other>) -> io::Result<Socket<Other>> {
        match self {
            Self::Tcp(socket) => convert(socket).map(Socket::Tcp),
            #[cfg(any(test, feature = "sim"))]
            Self::Memory(pipe) => Ok(Socket::Memory(pipe)),
        }
    }
}

/// What a connection runs on.
pub(super) trait Duplex: AsyncRead + AsyncWrite + Unpin {
    /// Only such a socket can be fed from a pipe.
    fn tcp(&self) -> Option<&TcpStream> {
        None
    }

    fn round_trip(&self) -> Option<Duration> {
        self.tcp().map(tuning::round_trip)
    }
}

impl Duplex for TcpStream {}

#[cfg(any(test, feature = "sim"))]
impl Duplex for memory::Pipe {}

impl Duplex for Stream {
    fn tcp(&self) -> Option<&TcpStream> {
        match &self.socket {
            Socket::Tcp(socket) => Some(socket),
            #[cfg(any(test, feature = "sim"))]
            Socket::Memory(_) => None,
        }
    }
}

impl Socket<TcpStream> {
    fn pinned(&mut self) -> Pin<&mut dyn Duplex> {
        Pin::new(match self {
            Self::Tcp(socket) => socket as &mut dyn Duplex,
            #[cfg(any(test, feature = "sim"))]
            Self::Memory(pipe) => pipe,
        })
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.socket.pinned().poll_read(context, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.socket.pinned().poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.socket.pinned().poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.socket.pinned().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.socket.pinned().poll_shutdown(context)
    }
}
