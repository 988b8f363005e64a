//! Shares a server among its clients, which are told apart by address, however many connections each has.
//!
//! A client that has the server to itself is not held back in any way. Beside others:
//! - its connections take turns to start a few calls, and then the thread looks for other input (`quantum`);
//! - its large calls and replies are rationed, so that it cannot fill the drives' queues (`budget`);
//! - if the link is full, it gets about as much of it as each of the others (`link`).

mod link;
mod quantum;
mod recent;
mod ticket;
mod traffic;

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::runtime;
use tokio::sync::Semaphore;

pub use self::link::LinkShare;
pub use self::quantum::Quantum;
use self::quantum::RunQueue;
use self::recent::{Recent, Tag};
use self::traffic::{Fullness, Intake};
use super::budget::Ration;
use super::limits::RATION_BYTES;

/// How long a client counts as busy after a call: longer than one that keeps a call in flight is silent.
const BUSY_FOR: Duration = Duration::from_millis(100);
/// How long a client counts as delayed: longer than a full link keeps a connection waiting.
const DELAYED_FOR: Duration = Duration::from_secs(1);

/// The clients that compete for one server's threads and link.
#[derive(Debug)]
pub struct Crowd {
    busy: Recent,
    delayed_readers: Recent,
    delayed_writers: Recent,
    /// The highest of the clients' `sent_bytes`.
    leading_bytes: AtomicU64,
    intake: Intake,
    fullness: Fullness,
}

impl Default for Crowd {
    fn default() -> Self {
        Self {
            busy: Recent::new(BUSY_FOR),
            delayed_readers: Recent::new(DELAYED_FOR),
            delayed_writers: Recent::new(DELAYED_FOR),
            leading_bytes: AtomicU64::new(0),
            intake: Intake::default(),
            fullness: Fullness::default(),
        }
    }
}

/// The clients that have a connection.
#[derive(Debug, Default)]
pub struct Clients {
    pub crowd: Arc<Crowd>,
    by_address: Mutex<HashMap<IpAddr, Weak<Client>>>,
}

impl Clients {
    pub fn among(crowd: Arc<Crowd>) -> Self {
        Self { crowd, by_address: Mutex::default() }
    }

    pub fn at(self: &Arc<Self>, address: IpAddr) -> Arc<Client> {
        let mut by_address = self.by_address.lock();
        let known = by_address.entry(address).or_default();
        known.upgrade().unwrap_or_else(|| {
            let client = Arc::new(Client {
                address,
                tag: Tag::of(address),
                clients: self.clone(),
                requests: Arc::new(Ration::new(RATION_BYTES)),
                replies: Arc::new(Ration::new(RATION_BYTES)),
                run_queues: Mutex::default(),
                sender: Arc::new(Semaphore::new(1)),
                sent_bytes: AtomicU64::new(0),
                shortest_round_trip: Mutex::new(Duration::MAX),
                connection_count: AtomicUsize::new(0),
            });
            *known = Arc::downgrade(&client);
            client
        })
    }
}

/// What the connections from one address have in common.
#[derive(Debug)]
pub struct Client {
    address: IpAddr,
    tag: Tag,
    clients: Arc<Clients>,
    pub requests: Arc<Ration>,
    pub replies: Arc<Ration>,
    /// The client's queue on each runtime. A data server has a runtime for each core, and those do not compete.
    run_queues: Mutex<HashMap<runtime::Id, Arc<RunQueue>>>,
    /// The right to use a full link.
    sender: Arc<Semaphore>,
    /// The bytes sent to the client over a full link. The count means something only beside other clients'.
    sent_bytes: AtomicU64,
    /// TCP forgets its own figure after five minutes, for all of which the link may have been full.
    shortest_round_trip: Mutex<Duration>,
    connection_count: AtomicUsize,
}

impl Client {
    /// Notes that this client is busy. Returns whether another is too.
    pub fn note_busy(&self) -> bool {
        let is_contended = self.clients.crowd.busy.note(self.tag);
        self.requests.enforce(is_contended);
        self.replies.enforce(is_contended);
        is_contended
    }

    /// Makes the quantum of a new connection on the current runtime.
    pub fn quantum(&self) -> Quantum {
        let runtime = runtime::Handle::current();
        let new = || Arc::new(RunQueue::new(runtime.metrics().num_workers()));
        Quantum::new(self.run_queues.lock().entry(runtime.id()).or_insert_with(new).clone())
    }

    fn connection_count(&self) -> usize {
        self.connection_count.load(Ordering::Relaxed)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let mut by_address = self.clients.by_address.lock();
        // It may have connected again just now.
        if by_address.get(&self.address).is_some_and(|known| known.strong_count() == 0) {
            by_address.remove(&self.address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_known_for_as_long_as_it_has_a_connection() {
        let clients = Arc::new(Clients::default());
        let [first, second, other] = [1, 1, 2].map(|host| clients.at([10, 0, 0, host].into()));
        assert!(Arc::ptr_eq(&first, &second) && !Arc::ptr_eq(&first, &other));
        drop((first, other));
        assert_eq!(clients.by_address.lock().len(), 1);
        drop(second);
        assert!(clients.by_address.lock().is_empty());
    }
}
