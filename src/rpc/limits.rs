//! Every bound on what a peer can make this process hold.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::LogLimit;
use super::budget::{Account, Budget};
use super::fairness::{Client, Clients};

/// The most connections that listeners hold: enough for two thousand clients with `nconnect=16`. An idle one takes
/// about 2 KiB.
pub(super) const ACCEPTED_MAX: usize = 32 * 1024;
/// The bound for connections that no listener bounds. It is higher, so that a listener evicts before this refuses.
pub(super) const CONNECTIONS_MAX: usize = ACCEPTED_MAX + 1024;
/// The most calls in flight on one connection, in each direction.
pub(super) const CALLS_IN_FLIGHT_MAX: usize = 512;
/// The most bytes of a connection's replies that may be unsent and outside the budget. Beyond it no call starts.
pub(super) const UNRESERVED_REPLY_BYTES_MAX: usize = 256 * 1024;
/// The most fragments in a record. It lets a peer split 1 MiB into pieces of 512 bytes, and ends a stream of empty
/// ones.
pub(super) const FRAGMENTS_MAX: usize = 4096;
/// The size of a connection's read buffer. A call that is still running keeps the buffer that it was sliced from alive.
pub(super) const READ_BUFFER_BYTES: usize = 64 * 1024;
/// The longest record that stays in the read buffer. A longer one gets its own and is paid for, once this much of it
/// has really arrived.
pub(super) const SMALL_RECORD_BYTES_MAX: usize = 16 * 1024;
/// What a call costs besides its record: its future and its task.
pub(super) const CALL_OVERHEAD_BYTES: usize = 1024;
/// What each connection may hold outside each budget, so that small calls go on when others drain it.
pub(super) const ALLOWANCE_BYTES: usize = 128 * 1024;
/// The divisor that gives one connection's share of a budget.
pub(super) const SHARES_PER_BUDGET: usize = 4;
/// What one client may hold of each budget while others are busy. At a millisecond a call, it is 16 GB/s.
pub(super) const RATION_BYTES: usize = 16 << 20;
/// How many calls a client starts on a thread before it is the others' turn.
pub(super) const QUANTUM_CALLS: usize = 8;

/// How long one connection may start calls before its thread looks for other input.
pub(super) const POLL_TIME_MAX: Duration = Duration::from_millis(5);
/// The payload that counts as one more call, since moving it takes about as long as a small call.
pub(super) const BYTES_PER_CALL: usize = 16 * 1024;

pub(super) const TICK: Duration = Duration::from_secs(1);
pub(super) const STALL_TICKS_MAX: u32 = 30;
/// How long a connection may stall while it holds budget that others wait for.
pub(super) const CONTENDED_STALL_TICKS_MAX: u32 = 4;
/// The least that counts as progress, short of a record's end: a trickle must not hold a buffer for ever.
pub(super) const PROGRESS_BYTES_MIN: usize = 64 * 1024;

const _: () = assert!(2 * SMALL_RECORD_BYTES_MAX <= READ_BUFFER_BYTES);
const _: () = assert!(SMALL_RECORD_BYTES_MAX + CALL_OVERHEAD_BYTES <= ALLOWANCE_BYTES);

/// The bounds that all connections of one server share.
#[derive(Clone, Debug)]
pub struct Limits {
    pub(super) record_bytes_max: usize,
    /// The budget for calls. It is apart from `replies`, or calls that hold all of one budget would wait for it to
    /// build their replies.
    requests: Arc<Budget>,
    replies: Arc<Budget>,
    connections: Arc<Semaphore>,
    refusals: Arc<LogLimit>,
    clients: Arc<Clients>,
}

impl Limits {
    /// Makes limits in which calls and replies get `budget_bytes` each.
    pub fn new(record_bytes_max: usize, budget_bytes: usize) -> Self {
        let budget = || Arc::new(Budget::new(budget_bytes, record_bytes_max + CALL_OVERHEAD_BYTES));
        Self {
            record_bytes_max,
            requests: budget(),
            replies: budget(),
            connections: Arc::new(Semaphore::new(CONNECTIONS_MAX)),
            refusals: Arc::default(),
            clients: Arc::default(),
        }
    }

    /// Makes limits with budgets of their own, for peers that compete with those of `self` for threads and the link.
    pub fn beside(&self, budget_bytes: usize) -> Self {
        let clients = Arc::new(Clients::among(self.clients.crowd.clone()));
        Self { clients, ..Self::new(self.record_bytes_max, budget_bytes) }
    }

    pub(super) fn client(&self, address: IpAddr) -> Arc<Client> {
        self.clients.at(address)
    }

    /// Takes a permit for one more connection, if there is one.
    pub(super) fn admit(&self) -> Option<OwnedSemaphorePermit> {
        let place = self.connections.clone().try_acquire_owned().ok();
        if place.is_none() && self.refusals.allows() {
            tracing::warn!("refusing connections: {CONNECTIONS_MAX} are open");
        }
        place
    }

    pub(super) fn request_account(&self, client: &Client) -> Account {
        Account::new(self.requests.clone(), client.requests.clone())
    }

    pub(super) fn reply_account(&self, client: &Client) -> Account {
        Account::new(self.replies.clone(), client.replies.clone())
    }
}
