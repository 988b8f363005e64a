//! The files whose writers may hold dirty pages although their `close` has succeeded.
//!
//! Linux makes a page dirty again if its WRITE fails or is cancelled, or if its COMMIT shows another verifier, and
//! `close` does not look back. It holds its CLOSE back until those pages are written, so that ends the doubt. A writer
//! that really keeps the file open sends none, and then the doubt lasts until its write-back must have run.

use std::collections::BTreeMap;
use std::time::Duration;

use fanfs_xdr::nfs4::ClientId;
use tokio::time::Instant;

use super::SharedMap;
use crate::cluster::NodeId;

/// How long a writer's write-back may take. By default Linux writes a page back once it has been dirty for 30 s, and
/// looks every 5 s. The rest is for writing.
const WRITE_BACK_TIME: Duration = Duration::from_secs(40);

/// A writer that has asked for a layout or sent a write this lately may be in the midst of its write-back.
const WRITING_TIME: Duration = Duration::from_secs(5);

/// After this long, such a writer is taken to be writing new bytes, as one that keeps the file open does.
const DOUBT_TIME_MAX: Duration = Duration::from_secs(90);

/// Longer than Linux backs off after NFS4ERR_DELAY.
const RETRY_TIME: Duration = Duration::from_secs(20);

/// Linux gives up a call to a data server after 60 s, and its first connection too.
const CALL_TIME_MAX: Duration = Duration::from_secs(65);

#[derive(Clone)]
struct Doubt {
    ends_at: Instant,
    ends_at_latest: Instant,
    /// Until when calls may be out under layouts from before this server's start.
    unknown_calls_until: Instant,
    /// The nodes on which the writer has got a layout, and where no write has arrived yet. It may be unable to reach
    /// one, and says so only when it gives up.
    awaited: BTreeMap<NodeId, Instant>,
}

impl Doubt {
    fn lasts(&self, now: Instant) -> bool {
        now < self.ends_at || self.awaited.values().any(|&until| now < until)
    }

    fn renew(&mut self, now: Instant) {
        self.ends_at = self.ends_at.max(now + WRITE_BACK_TIME);
        self.ends_at_latest = self.ends_at_latest.max(now + DOUBT_TIME_MAX);
    }
}

/// The doubts about one file's writers. There is at most one for each client.
#[derive(Clone, Default)]
pub(super) struct Doubts(SharedMap<ClientId, Doubt>);

impl Doubts {
    fn lasting(&mut self, writer: ClientId, now: Instant) -> Option<&mut Doubt> {
        self.0.get_mut(&writer).filter(|doubt| doubt.lasts(now))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Notes that the writer's pages may have been made dirty again just now.
    pub fn raise(&mut self, writer: ClientId, now: Instant) {
        let new =
            Doubt { ends_at: now, ends_at_latest: now, unknown_calls_until: now, awaited: BTreeMap::new() };
        let mut doubt = self.0.get(&writer).cloned().unwrap_or(new);
        doubt.renew(now);
        self.0.insert_mut(writer, doubt);
    }

    /// Starts the doubts anew of the writers whose calls from before a restart `may_be_stuck`, and be given up. Those
    /// that have ended are forgotten.
    pub fn review(&mut self, may_be_stuck: impl Fn(ClientId) -> bool, now: Instant) {
        for (&writer, doubt) in &self.0.clone() {
            if now < doubt.unknown_calls_until && may_be_stuck(writer) {
                self.raise(writer, now);
            } else if !doubt.lasts(now) {
                self.clear(writer);
            }
        }
    }

    pub fn note_arrival(&mut self, writer: ClientId, node: NodeId, now: Instant) {
        self.note_writing(writer, now);
        if let Some(doubt) = self.lasting(writer, now) {
            doubt.awaited.remove(&node);
        }
    }

    /// Notes that the writer has reclaimed the file after a restart. It does not cancel the calls under its old layouts.
    pub fn note_reclaimed(&mut self, writer: ClientId, now: Instant) {
        if let Some(doubt) = self.lasting(writer, now) {
            doubt.unknown_calls_until = now + CALL_TIME_MAX;
        }
    }

    /// Notes that the writer gets a layout on `node`. Says whether that node is to report its first write.
    pub fn await_arrival(&mut self, writer: ClientId, node: NodeId, now: Instant) -> bool {
        let doubt = self.lasting(writer, now).filter(|doubt| now < doubt.ends_at_latest);
        doubt.map(|doubt| doubt.awaited.insert(node, now + CALL_TIME_MAX)).is_some()
    }

    /// Notes that the writer has been allowed to write.
    pub fn note_writing(&mut self, writer: ClientId, now: Instant) {
        if let Some(doubt) = self.lasting(writer, now) {
            doubt.ends_at = doubt.ends_at.max((now + WRITING_TIME).min(doubt.ends_at_latest));
        }
    }

    /// Notes that the writer has been told to wait, so its write-back cannot have run.
    pub fn note_delayed(&mut self, writer: ClientId, now: Instant) {
        if let Some(doubt) = self.lasting(writer, now) {
            doubt.ends_at = doubt.ends_at.max(now + RETRY_TIME);
            doubt.ends_at_latest = doubt.ends_at_latest.max(doubt.ends_at + RETRY_TIME);
        }
    }

    /// Notes that the writer no longer has the file open for writing.
    pub fn clear(&mut self, writer: ClientId) {
        self.0.remove_mut(&writer);
    }

    pub fn covers(&self, writer: ClientId, now: Instant) -> bool {
        self.0.get(&writer).is_some_and(|doubt| doubt.lasts(now))
    }

    /// Gives the writers that are in doubt now.
    pub fn writers(&self, now: Instant) -> impl Iterator<Item = ClientId> {
        self.0.iter().filter(move |(_, doubt)| doubt.lasts(now)).map(|(&writer, _)| writer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubt_lasts_while_write_back_is_held_up_but_not_while_a_writer_goes_on_for_ever() {
        let (writer, start) = (ClientId(1), Instant::now());
        let lasts = |note: fn(&mut Doubts, ClientId, Instant)| {
            let mut doubts = Doubts::default();
            doubts.raise(writer, start);
            (0..300).find(|&seconds| {
                let now = start + Duration::from_secs(seconds);
                note(&mut doubts, writer, now);
                doubts.writers(now).next().is_none()
            })
        };
        assert_eq!(lasts(|_, _, _| {}), Some(40));
        assert_eq!(lasts(Doubts::note_writing), Some(90));
        assert_eq!(lasts(Doubts::note_delayed), None);
        let arriving = |doubts: &mut Doubts, writer, now| {
            doubts.await_arrival(writer, NodeId(0), now);
            doubts.note_arrival(writer, NodeId(0), now);
        };
        assert_eq!(lasts(arriving), Some(90));
        assert_eq!(lasts(|doubts, writer, now| _ = doubts.await_arrival(writer, NodeId(0), now)), Some(154));
    }
}
