//! A client's share of a full link.
//!
//! TCP shares a link among the connections that have bytes on their way, so what the server has handed to its
//! sockets is beyond its control. A full link shows as a queue, which lengthens round trips beyond the
//! shortest. While there is one, and two clients have long round trips, their connections are *narrowed*:
//! - To send, it waits until the client's other connections have each sent a record, and its socket takes little
//!   more than is on the wire. TCP favours some connections, so a client that has fallen behind need not wait.
//! - To receive, it offers only its part of a window that is the same for all clients. That window grows with the
//!   link's rate and length, so that one client can still fill the link.
//!
//! That leaves no link idle: once the queue is gone, nothing is narrowed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Context;
use std::time::Duration;

use super::Client;
use super::recent::Recent;
use super::ticket::Ticket;
use super::traffic::QUEUEING_TIME_MIN;
use crate::net::tuning::RoundTrip;
use crate::net::{Duplex, tuning};

/// The smallest amount that waits for its turn on the link. Less is sent at once.
const BULK_BYTES_MIN: usize = 32 << 10;
const UNSENT_BYTES_MAX: u32 = 128 << 10;
/// How much less than another a client must have been sent to count as behind.
const LAG_BYTES_MIN: u64 = 1 << 20;
/// The most that a client which was idle may make up for.
const LAG_BYTES_MAX: u64 = 2 * LAG_BYTES_MIN;
const CLIENT_WINDOW_BYTES_MIN: usize = 512 << 10;
/// The smallest receive window: three jumbo frames. With fewer, a sender waits for delayed acknowledgements.
const WINDOW_BYTES_MIN: usize = 32 << 10;

/// One connection's share of the link.
pub struct LinkShare {
    client: Arc<Client>,
    ticket: Ticket,
    is_contended: bool,
    sends_narrowly: bool,
    limits_unsent: bool,
    limits_window: bool,
    /// Whether the receive window has been narrowed since the last tick.
    was_narrowed: bool,
}

impl LinkShare {
    pub fn new(client: Arc<Client>) -> Self {
        client.connection_count.fetch_add(1, Relaxed);
        Self {
            client,
            ticket: Ticket::None,
            is_contended: false,
            sends_narrowly: false,
            limits_unsent: false,
            limits_window: false,
            was_narrowed: false,
        }
    }

    pub fn begin(&mut self, is_contended: bool) {
        self.is_contended = is_contended;
    }

    /// Gives the round trip from which the link counts as full, if this connection is to be narrowed.
    fn narrowing(&self, socket: &impl Duplex, delayed: &Recent) -> Option<Duration> {
        let RoundTrip { smoothed, shortest } = self.is_contended.then(|| socket.round_trip())??;
        let mut known = self.client.shortest_round_trip.lock();
        *known = shortest.min(*known);
        if smoothed < QUEUEING_TIME_MIN {
            return None;
        }
        let is_shared = delayed.note(self.client.tag);
        self.client
            .clients
            .crowd
            .fullness
            .note(RoundTrip { smoothed, shortest: *known })
            .filter(|_| is_shared)
    }

    /// Whether the connection may send `bytes` now. If not, its task is woken when it may.
    pub fn may_send(&mut self, context: &mut Context, socket: &impl Duplex, bytes: usize) -> bool {
        let crowd = &self.client.clients.crowd;
        self.sends_narrowly =
            bytes >= BULK_BYTES_MIN && self.narrowing(socket, &crowd.delayed_readers).is_some();
        if !self.sends_narrowly {
            self.ticket.give_up();
            return true;
        }
        self.was_narrowed = true;
        if !std::mem::replace(&mut self.limits_unsent, true)
            && let Some(socket) = socket.tcp()
        {
            tuning::limit_unsent(socket, Some(UNSENT_BYTES_MAX));
        }
        let is_behind =
            self.client.sent_bytes.load(Relaxed) + LAG_BYTES_MIN < crowd.leading_bytes.load(Relaxed);
        self.ticket.poll_turn(context, &self.client.sender) || is_behind
    }

    pub fn note_sent(&self, bytes: usize) {
        if self.sends_narrowly {
            let (own, leading) = (&self.client.sent_bytes, &self.client.clients.crowd.leading_bytes);
            own.fetch_max(leading.load(Relaxed).saturating_sub(LAG_BYTES_MAX), Relaxed);
            leading.fetch_max(own.fetch_add(bytes as u64, Relaxed) + bytes as u64, Relaxed);
        }
    }

    /// Passes the link on to the next connection. Returns whether it was this one's turn.
    pub fn pass_turn(&mut self) -> bool {
        let had_turn = self.ticket.is_served();
        if had_turn {
            self.ticket.give_up();
        }
        had_turn
    }

    pub fn awaits_turn(&self) -> bool {
        self.ticket.is_waiting()
    }

    /// Narrows the peer's window to its fair share while a large record arrives.
    pub fn pace_sender(&mut self, socket: &impl Duplex) {
        let crowd = &self.client.clients.crowd;
        let narrowing = self.narrowing(socket, &crowd.delayed_writers);
        let is_narrow = narrowing.is_some();
        // Again and again, because the kernel's own tuning overwrites it.
        if is_narrow || self.limits_window {
            let bytes = narrowing.map(|round_trip| {
                let window = crowd.intake.bytes_in(round_trip).max(CLIENT_WINDOW_BYTES_MIN);
                // A client with one connection would otherwise queue more than one with several.
                (window / self.client.connection_count().max(2)).max(WINDOW_BYTES_MIN)
            });
            if let Some(socket) = socket.tcp() {
                tuning::limit_window(socket, bytes);
            }
        }
        self.limits_window = is_narrow;
        self.was_narrowed |= is_narrow;
    }

    /// Notes that so much of a large record has arrived.
    pub fn note_received(&self, bytes: usize) {
        if self.is_contended {
            self.client.clients.crowd.intake.note(bytes);
        }
    }

    /// Lifts the socket's limits if they were not needed since the last tick. Says whether some may be left.
    pub fn tick(&mut self, socket: &impl Duplex) -> bool {
        if std::mem::take(&mut self.was_narrowed) || self.awaits_turn() {
            return true;
        }
        if std::mem::take(&mut self.limits_unsent)
            && let Some(socket) = socket.tcp()
        {
            tuning::limit_unsent(socket, None);
        }
        if std::mem::take(&mut self.limits_window)
            && let Some(socket) = socket.tcp()
        {
            tuning::limit_window(socket, None);
        }
        false
    }
}

impl Drop for LinkShare {
    fn drop(&mut self) {
        self.client.connection_count.fetch_sub(1, Relaxed);
    }
}
