//! A network in memory, for tests. With no real socket to wait for, a paused clock is exact.
//!
//! While a [`Network`] is installed on a thread, `bind` and `connect` on that thread reach only it. Its faults
//! are those that TCP lets through: while packets are dropped a connection is silent, and afterwards it goes on.

mod pipe;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use fanfs_rt::rng;
use fanfs_rt::task::Process;
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use self::pipe::Flow;
pub(super) use self::pipe::Pipe;
use super::{Ends, Listener, PRIVILEGED_PORTS, Socket, SourcePort, Stream};

const UNPRIVILEGED_PORT: u16 = 40_000;
const SYN_INTERVAL: Duration = Duration::from_secs(1);

thread_local! {
    static INSTALLED: RefCell<Option<Network>> = const { RefCell::new(None) };
}

/// The way from one host to another.
type Path = (IpAddr, IpAddr);

#[derive(Default)]
struct State {
    ports: BTreeMap<SocketAddr, UnboundedSender<Stream>>,
    flows: Vec<(Path, Weak<Mutex<Flow>>)>,
    cuts: BTreeSet<Path>,
    unplugged: BTreeSet<IpAddr>,
    delay_ms_max: u64,
    delivered_bytes: BTreeMap<Path, u64>,
}

impl State {
    fn drops(&self, (from, to): Path) -> bool {
        self.cuts.contains(&(from, to)) || self.unplugged.contains(&from) || self.unplugged.contains(&to)
    }

    fn change_flows(&self, is_hit: impl Fn(Path) -> bool, change: fn(&mut Flow)) {
        let flows = self.flows.iter().filter(|(path, _)| is_hit(*path));
        flows.filter_map(|(_, flow)| flow.upgrade()).for_each(|flow| change(&mut flow.lock()));
    }
}

#[derive(Clone, Default)]
pub struct Network(Arc<Mutex<State>>);

/// Keeps a network installed. Dropping it gives the thread its real sockets back.
pub struct Installation(());

impl Drop for Installation {
    fn drop(&mut self) {
        INSTALLED.set(None);
    }
}

impl Network {
    /// Gives this thread a network in memory, and makes it a simulation if it is none yet.
    pub fn install() -> Installation {
        if !rng::is_seeded() {
            rng::reseed(rng::random());
        }
        assert!(INSTALLED.replace(Some(Self::default())).is_none(), "this thread has a network already");
        Installation(())
    }

    pub fn current() -> Option<Self> {
        INSTALLED.with_borrow(Clone::clone)
    }

    pub(super) fn bind(&self, address: SocketAddr) -> io::Result<Listener> {
        let ports = &mut self.0.lock().ports;
        if ports.get(&address).is_some_and(|port| !port.is_closed()) {
            return Err(ErrorKind::AddrInUse.into());
        }
        let (sender, arrivals) = unbounded_channel();
        ports.insert(address, sender);
        let port = super::Port::Memory(Port(Mutex::new(arrivals)));
        Ok(Listener { port, address, failures: Default::default() })
    }

    /// Connects from the host of the current [`Process`], or else from the listener's own.
    pub(super) async fn connect(&self, address: SocketAddr, source: SourcePort) -> io::Result<Stream> {
        let port = if source == SourcePort::Privileged { PRIVILEGED_PORTS.start } else { UNPRIVILEGED_PORT };
        let host = Process::current().map_or(address.ip(), |process| process.host);
        self.dial(SocketAddr::new(host, port), address).await
    }

    /// Connects from `source`, and waits for as long as packets are dropped.
    pub async fn dial(&self, source: SocketAddr, address: SocketAddr) -> io::Result<Stream> {
        while self.0.lock().drops((source.ip(), address.ip())) {
            tokio::time::sleep(SYN_INTERVAL).await;
        }
        self.connect_from(source, address)
    }

    pub fn connect_from(&self, source: SocketAddr, address: SocketAddr) -> io::Result<Stream> {
        let end = |pipe, local, peer| Stream {
            socket: Socket::Memory(pipe),
            ends: Ends { local, peer },
            slot: None,
        };
        let port = self.0.lock().ports.get(&address).cloned().ok_or(ErrorKind::ConnectionRefused)?;
        let (near, far) = Pipe::pair(self, (source.ip(), address.ip()));
        port.send(end(far, address, source)).map_err(|_| ErrorKind::ConnectionRefused)?;
        Ok(end(near, source, address))
    }

    /// Sets whether all packets between these two hosts are dropped.
    pub fn set_cut(&self, one: IpAddr, other: IpAddr, is_cut: bool) {
        let state = &mut *self.0.lock();
        for path in [(one, other), (other, one)] {
            if is_cut {
                state.cuts.insert(path);
            } else {
                state.cuts.remove(&path);
            }
        }
        state.change_flows(|_| true, Flow::wake);
    }

    /// Sets whether all packets to and from `host` are dropped.
    pub fn set_unplugged(&self, host: IpAddr, is_unplugged: bool) {
        let state = &mut *self.0.lock();
        _ = if is_unplugged { state.unplugged.insert(host) } else { state.unplugged.remove(&host) };
        state.change_flows(|_| true, Flow::wake);
    }

    /// Breaks the connections of `host`, and loses what is on its way. A peer notices once packets get through.
    pub fn reset(&self, host: IpAddr) {
        self.0.lock().change_flows(|(from, to)| from == host || to == host, Flow::reset);
    }

    /// Has half of all deliveries take up to this long.
    pub fn set_delay_ms_max(&self, delay_ms_max: u64) {
        self.0.lock().delay_ms_max = delay_ms_max;
    }

    /// The number of bytes delivered so far on the paths, from one host to another, that are `wanted`.
    pub fn delivered_bytes(&self, wanted: impl Fn(IpAddr, IpAddr) -> bool) -> u64 {
        let state = self.0.lock();
        state
            .delivered_bytes
            .iter()
            .filter(|&(&(from, to), _)| wanted(from, to))
            .map(|(_, bytes)| bytes)
            .sum()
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
