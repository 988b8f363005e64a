//! A client's share of a runtime's threads.
//!
//! One of its connections for each thread may start calls. The one that uses up the client's quantum keeps its
//! place until the runtime has run all other tasks and looked for input. So another client's call waits for about
//! one quantum, not for all that this client has in flight.
//!
//! A connection also gives way after some time, whoever else is busy. While it runs, no thread may be looking for
//! input, so another client could not even show itself.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Context;

use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::ticket::Ticket;
use crate::limits::{BYTES_PER_CALL, POLL_TIME_MAX, QUANTUM_CALLS};

#[derive(Debug)]
pub struct RunQueue {
    permits: Arc<Semaphore>,
    quantum_calls: usize,
    spent_calls: AtomicUsize,
}

impl RunQueue {
    pub fn new(threads: usize) -> Self {
        let permits = Arc::new(Semaphore::new(threads));
        Self { permits, quantum_calls: threads * QUANTUM_CALLS, spent_calls: 0.into() }
    }

    fn is_spent(&self) -> bool {
        self.spent_calls.load(Ordering::Relaxed) >= self.quantum_calls
    }
}

/// One connection's share of its thread. Each poll of its task lies between `begin` and `end`.
pub struct Quantum {
    queue: Arc<RunQueue>,
    ticket: Ticket,
    is_contended: bool,
    was_denied: bool,
    /// When this poll has run for long enough.
    ends_at: Instant,
    is_overdue: bool,
}

impl Quantum {
    pub(super) fn new(queue: Arc<RunQueue>) -> Self {
        Self {
            queue,
            ticket: Ticket::None,
            is_contended: false,
            was_denied: false,
            ends_at: Instant::now(),
            is_overdue: false,
        }
    }

    pub fn begin(&mut self, is_contended: bool) {
        self.is_contended = is_contended;
        self.was_denied = false;
        self.ends_at = Instant::now() + POLL_TIME_MAX;
        self.is_overdue = false;
        if self.ticket.is_served() {
            self.queue.spent_calls.store(0, Ordering::Relaxed);
            self.ticket.give_up();
        }
    }

    /// Whether the connection may start a call now. If not, its task is woken when it is worth asking again.
    pub fn may_start_call(&mut self, context: &mut Context) -> bool {
        self.was_denied |= self.is_overdue;
        if self.is_contended && !self.was_denied {
            self.was_denied = !self.ticket.poll_turn(context, &self.queue.permits) || self.queue.is_spent();
        }
        !self.was_denied
    }

    pub fn was_denied(&self) -> bool {
        self.was_denied
    }

    /// Charges a call to the quantum. `bytes` are those of the call, and of its reply if that is ready.
    pub fn note_call(&mut self, bytes: usize) {
        self.is_overdue = Instant::now() > self.ends_at;
        if self.is_contended {
            self.queue.spent_calls.fetch_add(1 + bytes / BYTES_PER_CALL, Ordering::Relaxed);
        }
    }

    pub fn end(&mut self, context: &mut Context) {
        if self.is_overdue || self.ticket.is_served() && (self.was_denied || self.queue.is_spent()) {
            // Unlike a plain wake-up, this waits until the runtime has polled its sockets.
            let _ = pin!(tokio::task::yield_now()).poll(context);
        } else if !self.was_denied {
            self.ticket.give_up();
        }
    }
}
