//! The files whose writers may hold dirty pages although their `close` has succeeded.
//!
//! Linux makes a page dirty again if its WRITE fails or is cancelled, or if its COMMIT shows another verifier, and
//! `close` does not look back. It holds its CLOSE back until those pages are written, so that ends the doubt. A writer
//! that really keeps the file open sends none, and then the doubt lasts until its write-back must have run.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::layout::FileId;
use crate::xdr::nfs4::ClientId;

/// By default Linux writes a page back once it has been dirty for 30 s, and looks every 5 s. The rest is for writing.
const WRITE_BACK_TIME: Duration = Duration::from_secs(40);
/// A writer that has asked for a layout or sent a write this lately may be in the midst of its write-back.
const WRITING_TIME: Duration = Duration::from_secs(5);
/// After this long, such a writer is taken to be writing new bytes, as one that keeps the file open does.
const DOUBT_TIME_MAX: Duration = Duration::from_secs(90);
/// Longer than Linux backs off after NFS4ERR_DELAY.
const RETRY_TIME: Duration = Duration::from_secs(20);

struct Doubt {
    ends_at: Instant,
    ends_at_latest: Instant,
}

/// There is at most one for each open or delegation.
#[derive(Default)]
pub struct Doubts(BTreeMap<(FileId, ClientId), Doubt>);

impl Doubts {
    /// The writer's pages may have been made dirty again just now.
    pub fn raise(&mut self, file: FileId, writer: ClientId, now: Instant) {
        self.0.insert(
            (file, writer),
            Doubt { ends_at: now + WRITE_BACK_TIME, ends_at_latest: now + DOUBT_TIME_MAX },
        );
    }

    /// The writer has been allowed to write.
    pub fn note_writing(&mut self, file: FileId, writer: ClientId, now: Instant) {
        if let Some(doubt) = self.0.get_mut(&(file, writer)).filter(|doubt| now < doubt.ends_at) {
            doubt.ends_at = doubt.ends_at.max((now + WRITING_TIME).min(doubt.ends_at_latest));
        }
    }

    /// The writer has been told to wait, so its write-back cannot have run.
    pub fn note_delayed(&mut self, file: FileId, writer: ClientId, now: Instant) {
        if let Some(doubt) = self.0.get_mut(&(file, writer)).filter(|doubt| now < doubt.ends_at) {
            doubt.ends_at = doubt.ends_at.max(now + RETRY_TIME);
            doubt.ends_at_latest = doubt.ends_at_latest.max(doubt.ends_at + RETRY_TIME);
        }
    }

    /// The writer no longer has the file open for writing.
    pub fn clear(&mut self, file: FileId, writer: ClientId) {
        self.0.remove(&(file, writer));
    }

    pub fn covers(&self, file: FileId, writer: ClientId, now: Instant) -> bool {
        self.0.get(&(file, writer)).is_some_and(|doubt| now < doubt.ends_at)
    }

    pub fn writers_of(&self, file: FileId, now: Instant) -> impl Iterator<Item = ClientId> {
        let doubts = self.0.range((file, ClientId(0))..=(file, ClientId(u64::MAX)));
        doubts.filter(move |(_, doubt)| now < doubt.ends_at).map(|(&(_, writer), _)| writer)
    }

    /// A file comes once for each of its writers.
    pub fn files(&self) -> impl ExactSizeIterator<Item = FileId> {
        self.0.keys().map(|&(file, _)| file)
    }

    pub fn forget_ended(&mut self, now: Instant) {
        self.0.retain(|_, doubt| now < doubt.ends_at);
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
    }
}
