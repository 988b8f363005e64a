//! A network in memory, for tests. With no real socket to wait for, a paused clock is exact.
//!
//! While a [`Network`] is installed on a thread, `bind` and `connect` on that thread reach only it.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::io::{AsyncBufRead, BufReader, DuplexStream, duplex};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{Ends, Listener, PRIVILEGED_PORTS, Socket, SourcePort, Stream};

const WINDOW_BYTES: usize = 256 << 10;
const UNPRIVILEGED_PORT: u16 = 40_000;

thread_local! {
    static INSTALLED: RefCell<Option<Network>> = const { RefCell::new(None) };
}

#[derive(Clone, Default)]
pub struct Network(Arc<Mutex<HashMap<SocketAddr, UnboundedSender<Stream>>>>);

/// Dropping it gives the thread its real sockets back.
pub struct Installation(());

impl Drop for Installation {
    fn drop(&mut self) {
        INSTALLED.set(None);
    }
}

impl Network {
    pub fn install() -> Installation {
        assert!(INSTALLED.replace(Some(Self::default())).is_none(), "this thread has a network already");
        Installation(())
    }

    pub fn current() -> Option<Self> {
        INSTALLED.with_borrow(Clone::clone)
    }

    pub(super) fn bind(&self, address: SocketAddr) -> io::Result<Listener> {
        let mut ports = self.0.lock();
        if ports.get(&address).is_some_and(|port| !port.is_closed()) {
            return Err(ErrorKind::AddrInUse.into());
        }
        let (sender, arrivals) = unbounded_channel();
        ports.insert(address, sender);
        let port = super::Port::Memory(Port(Mutex::new(arrivals)));
        Ok(Listener { port, address, failures: Default::default() })
    }

    /// As from a process on the listener's own machine.
    pub(super) fn connect(&self, address: SocketAddr, source: SourcePort) -> io::Result<Stream> {
        let port = if source == SourcePort::Privileged { PRIVILEGED_PORTS.start } else { UNPRIVILEGED_PORT };
        self.connect_from(SocketAddr::new(address.ip(), port), address)
    }

    pub fn connect_from(&self, source: SocketAddr, address: SocketAddr) -> io::Result<Stream> {
        let end = |pipe, local, peer| Stream {
            socket: Socket::Memory(Pipe(Box::new(Mutex::new(BufReader::with_capacity(1, pipe))))),
            ends: Ends { local, peer },
        };
        let (near, far) = duplex(WINDOW_BYTES);
        let delivered =
            self.0.lock().get(&address).and_then(|port| port.send(end(far, address, source)).ok());
        delivered.map(|()| end(near, source, address)).ok_or(ErrorKind::ConnectionRefused.into())
    }
}

#[derive(Debug)]
pub(super) struct Port(Mutex<UnboundedReceiver<Stream>>);

impl Port {
    pub async fn accept(&self) -> Stream {
        match poll_fn(|context| self.0.lock().poll_recv(context)).await {
            Some(stream) => stream,
            None => std::future::pending().await,
        }
    }
}

/// The buffer holds the one byte that `peek` shows.
#[derive(Debug)]
pub(super) struct Pipe(Box<Mutex<BufReader<DuplexStream>>>);

impl Pipe {
    pub fn get_mut(&mut self) -> &mut BufReader<DuplexStream> {
        self.0.get_mut()
    }

    pub async fn peek(&self) -> io::Result<Option<u8>> {
        poll_fn(|context| {
            Pin::new(&mut *self.0.lock()).poll_fill_buf(context).map_ok(|bytes| bytes.first().copied())
        })
        .await
    }
}
