//! The files whose writers may hold dirty pages although their `close` has succeeded.
//!
//! Linux makes a page dirty again if its WRITE fails or is cancelled, or if its COMMIT shows another verifier, and
//! `close` does not look back. It holds its CLOSE back until those pages are written, so that ends the doubt. A writer
//! that really keeps the file open sends none, and then the doubt lasts until its write-back must have run.

use std::collections::BTreeMap;
use std::time::Duration;

use fanfs_layout::FileId;
use fanfs_xdr::nfs4::ClientId;
use tokio::time::Instant;

use crate::cluster::NodeId;

/// By default Linux writes a page back once it has been dirty for 30 s, and looks every 5 s. The rest is for writing.
const WRITE_BACK_TIME: Duration = Duration::from_secs(40);
/// A writer that has asked for a layout or sent a write this lately may be in the midst of its write-back.
const WRITING_TIME: Duration = Duration::from_secs(5);
/// After this long, such a writer is taken to be writing new bytes, as one that keeps the file open does.
const DOUBT_TIME_MAX: Duration = Duration::from_secs(90);
/// Longer than Linux backs off after NFS4ERR_DELAY.
const RETRY_TIME: Duration = Duration::from_secs(20);
/// Linux gives up a call to a data server after 60 s, and its first connection too.
const CALL_TIME_MAX: Duration = Duration::from_secs(65);

struct Doubt {
    ends_at: Instant,
    ends_at_latest: Instant,
    /// Until then, calls may be out under layouts from before this server's start.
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

/// There is at most one for each open or delegation.
#[derive(Default)]
pub struct Doubts(BTreeMap<(FileId, ClientId), Doubt>);

impl Doubts {
    fn lasting(&mut self, file: FileId, writer: ClientId, now: Instant) -> Option<&mut Doubt> {
        self.0.get_mut(&(file, writer)).filter(|doubt| doubt.lasts(now))
    }

    /// The writer's pages may have been made dirty again just now.
    pub fn raise(&mut self, file: FileId, writer: ClientId, now: Instant) {
        let new =
            Doubt { ends_at: now, ends_at_latest: now, unknown_calls_until: now, awaited: BTreeMap::new() };
        self.0.entry((file, writer)).or_insert(new).renew(now);
    }

    /// The writer has reclaimed the file after a restart. It does not cancel the calls under its old layouts.
    pub fn note_reclaimed(&mut self, file: FileId, writer: ClientId, now: Instant) {
        if let Some(doubt) = self.lasting(file, writer, now) {
            doubt.unknown_calls_until = now + CALL_TIME_MAX;
        }
    }

    /// Starts the doubts anew of the writers whose calls from before a restart `may_be_stuck`, and be given up.
    pub fn renew_for_unknown_calls(&mut self, may_be_stuck: impl Fn(ClientId) -> bool, now: Instant) {
        for (&(_, writer), doubt) in &mut self.0 {
            if now < doubt.unknown_calls_until && may_be_stuck(writer) {
                doubt.renew(now);
            }
        }
    }

    /// The writer gets a layout on `node`. Says whether that node is to report its first write.
    pub fn await_arrival(&mut self, file: FileId, writer: ClientId, node: NodeId, now: Instant) -> bool {
        let doubt = self.lasting(file, writer, now).filter(|doubt| now < doubt.ends_at_latest);
        doubt.map(|doubt| doubt.awaited.insert(node, now + CALL_TIME_MAX)).is_some()
    }

    pub fn note_arrival(&mut self, file: FileId, writer: ClientId, node: NodeId, now: Instant) {
        self.note_writing(file, writer, now);
        self.lasting(file, writer, now).map(|doubt| doubt.awaited.remove(&node));
    }

    /// The writer has been allowed to write.
    pub fn note_writing(&mut self, file: FileId, writer: ClientId, now: Instant) {
        if let Some(doubt) = self.lasting(file, writer, now) {
            doubt.ends_at = doubt.ends_at.max((now + WRITING_TIME).min(doubt.ends_at_latest));
        }
    }

    /// The writer has been told to wait, so its write-back cannot have run.
    pub fn note_delayed(&mut self, file: FileId, writer: ClientId, now: Instant) {
        if let Some(doubt) = self.lasting(file, writer, now) {
            doubt.ends_at = doubt.ends_at.max(now + RETRY_TIME);
            doubt.ends_at_latest = doubt.ends_at_latest.max(doubt.ends_at + RETRY_TIME);
        }
    }

    /// The writer no longer has the file open for writing.
    pub fn clear(&mut self, file: FileId, writer: ClientId) {
        self.0.remove(&(file, writer));
    }

    pub fn covers(&self, file: FileId, writer: ClientId, now: Instant) -> bool {
        self.0.get(&(file, writer)).is_some_and(|doubt| doubt.lasts(now))
    }

    pub fn writers_of(&self, file: FileId, now: Instant) -> impl Iterator<Item = ClientId> {
        let doubts = self.0.range((file, ClientId(0))..=(file, ClientId(u64::MAX)));
        doubts.filter(move |(_, doubt)| doubt.lasts(now)).map(|(&(_, writer), _)| writer)
    }

    /// A file comes once for each of its writers.
    pub fn files(&self) -> impl Iterator<Item = FileId> {
        self.0.keys().map(|&(file, _)| file)
    }

    pub fn forget_ended(&mut self, now: Instant) {
        self.0.retain(|_, doubt| doubt.lasts(now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubt_lasts_while_write_back_is_held_up_but_not_while_a_writer_goes_on_for_ever() {
        let (file, writer, start) = (FileId(7), ClientId(1), Instant::now());
        let lasts = |note: fn(&mut Doubts, FileId, ClientId, Instant)| {
            let mut doubts = Doubts::default();
            doubts.raise(file, writer, start);
            (0..300).find(|&seconds| {
                let now = start + Duration::from_secs(seconds);
                note(&mut doubts, file, writer, now);
                doubts.writers_of(file, now).next().is_none()
            })
        };
        assert_eq!(lasts(|_, _, _, _| {}), Some(40));
        assert_eq!(lasts(Doubts::note_writing), Some(90));
        assert_eq!(lasts(Doubts::note_delayed), None);
        let arriving = |doubts: &mut Doubts, file, writer, now| {
            doubts.await_arrival(file, writer, NodeId(0), now);
            doubts.note_arrival(file, writer, NodeId(0), now);
        };
        assert_eq!(lasts(arriving), Some(90));
        assert_eq!(
            lasts(|doubts, file, writer, now| _ = doubts.await_arrival(file, writer, NodeId(0), now)),
            Some(154)
        );
    }
}
