//! The one place where sockets are opened.

mod admission;
#[cfg(any(test, feature = "sim"))]
pub mod memory;
pub(super) mod tuning;

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::anyhow;
use rustix::io::Errno;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::{Instant, sleep, timeout};

use self::admission::{Admission, Slot};
pub use self::admission::{Usage, descriptor_limit};
use super::LogLimit;

/// How long a port that is in use is tried again. A killed process's io_uring can hold it for a moment.
const BIND_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const BACKLOG: u32 = 4096;
/// The source ports that the Linux client uses too. Well-known services lie below them.
const PRIVILEGED_PORTS: Range<u16> = 665..1024;
/// The probes that free the connection of a peer that vanished, after about two minutes.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {0}: the port is already in use; stop its user or choose another")]
pub struct PortInUse(SocketAddr);

#[derive(Debug)]
enum Port {
    Tcp(TcpListener, Arc<Admission>),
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
    /// Listens on `address`. `[::]` takes IPv4 connections too.
    pub async fn bind(address: SocketAddr) -> anyhow::Result<Self> {
        Self::bind_patiently(address, false).await
    }

    /// Listens on an address that may come to this machine only later, once it is seen to serve.
    pub async fn bind_floating(address: SocketAddr) -> anyhow::Result<Self> {
        Self::bind_patiently(address, true).await
    }

    async fn bind_patiently(address: SocketAddr, is_floating: bool) -> anyhow::Result<Self> {
        let deadline = Instant::now() + BIND_TIMEOUT;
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
        let address = socket.local_addr()?;
        Ok(Self { address, port: Port::Tcp(socket, Admission::of_process()), failures: LogLimit::default() })
    }

    /// Takes this listener's connections out of the limit that the process's listeners share, and bounds them alone.
    pub fn with_own_limit(mut self, connections_max: usize) -> Self {
        match &mut self.port {
            Port::Tcp(_, admission) => *admission = Admission::new(connections_max),
            #[cfg(any(test, feature = "sim"))]
            Port::Memory(_) => {}
        }
        self
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Returns the next connection, for which an idle one may have to go. It is cancel-safe, and waits out failures.
    pub async fn accept(&self) -> Stream {
        match &self.port {
            Port::Tcp(socket, admission) => self.accept_on(socket, admission).await,
            #[cfg(any(test, feature = "sim"))]
            Port::Memory(port) => port.accept().await,
        }
    }

    async fn accept_on(&self, socket: &TcpListener, admission: &Arc<Admission>) -> Stream {
        loop {
            // Otherwise a burst would take descriptors faster than the evicted connections give them back.
            let _ = timeout(RETRY_PAUSE, admission.drained()).await;
            match socket.accept().await {
                Ok((socket, peer)) => match Stream::new(socket, peer) {
                    Ok(stream) => {
                        if let Some(slot) = admission.admit(stream.peer().ip()) {
                            return Stream { slot: Some(slot), ..stream };
                        }
                    }
                    Err(error) => tracing::debug!(%peer, %error, "a connection ended as it was accepted"),
                },
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) if is_out_of_descriptors(&error) && admission.free_descriptors() => {}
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

fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourcePort {
    Any,
    /// A port below 1024, as `secure` exports ask, if this process has the right and one is free. Otherwise any.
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

/// Turns `::ffff:a.b.c.d` into IPv4. A dual-stack socket shows IPv4 addresses so, and no export list would match them.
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
    /// The connection's part of its listener's limit, if it may be evicted. It is dropped after the socket, whose
    /// descriptor it stands for.
    slot: Option<Slot>,
}

impl Stream {
    fn new(socket: TcpStream, peer: SocketAddr) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
        let ends = Ends { local: canonical(socket.local_addr()?), peer: canonical(peer) };
        Ok(Self { socket: Socket::Tcp(socket), ends, slot: None })
    }

    pub fn peer(&self) -> SocketAddr {
        self.ends.peer
    }

    /// Takes a peer that has proved the cluster's secret out of its listener's limit, so that it is never evicted.
    pub fn trust(&mut self) {
        self.slot = None;
    }

    /// The means to keep this connection from being evicted during a call.
    pub fn usage(&self) -> Usage {
        self.slot.as_ref().map(Slot::usage).unwrap_or_default()
    }

    /// Keeps a read pending, but fails it if the connection is evicted meanwhile.
    fn wait_unless_evicted<T>(&self, context: &Context) -> Poll<io::Result<T>> {
        self.slot.as_ref().map_or(Poll::Pending, |slot| slot.poll_evicted(context).map(Err))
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
            Socket::Tcp(socket) => {
                let peek = poll_fn(|context| match socket.poll_peek(context, &mut ReadBuf::new(&mut byte)) {
                    Poll::Pending => self.wait_unless_evicted(context),
                    peeked => peeked,
                });
                Ok((peek.await? > 0).then_some(byte[0]))
            }
            #[cfg(any(test, feature = "sim"))]
            Socket::Memory(pipe) => pipe.peek().await,
        }
    }

    /// Takes the stream off this runtime, so that another can drive it.
    pub fn detach(self) -> io::Result<DetachedStream> {
        Ok(DetachedStream {
            socket: self.socket.convert(TcpStream::into_std)?,
            ends: self.ends,
            slot: self.slot,
        })
    }
}

#[derive(Debug)]
pub struct DetachedStream {
    socket: Socket<std::net::TcpStream>,
    ends: Ends,
    slot: Option<Slot>,
}

impl DetachedStream {
    /// Puts the stream on the current runtime.
    pub fn attach(self) -> io::Result<Stream> {
        Ok(Stream { socket: self.socket.convert(TcpStream::from_std)?, ends: self.ends, slot: self.slot })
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
    /// The TCP socket, if this is one. Only such a socket can be fed from a pipe.
    fn tcp(&self) -> Option<&TcpStream> {
        None
    }

    fn usage(&self) -> Usage {
        Usage::default()
    }

    fn round_trip(&self) -> Option<tuning::RoundTrip> {
        self.tcp().map(tuning::round_trip)
    }
}

impl Duplex for TcpStream {}

#[cfg(any(test, feature = "sim"))]
impl Duplex for memory::Pipe {}

impl Duplex for Stream {
    fn usage(&self) -> Usage {
        Self::usage(self)
    }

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
        match self.socket.pinned().poll_read(context, buffer) {
            Poll::Pending => self.wait_unless_evicted(context),
            read => read,
        }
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
