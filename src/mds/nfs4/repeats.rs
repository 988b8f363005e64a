//! Runs a change of names once, although the session ends before its reply has arrived.
//!
//! Sessions do not outlive the server, and a RENAME that ran again would fail. So the result of each such change is
//! stored with it. A client that has had no reply sends the very same call again, and gets NFS4ERR_BADSESSION. That
//! shows which result is owed, and it is given when the call comes once more in a new session.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::{Buf, Bytes};
use fanfs_rt::rng::HashMap;
use fanfs_xdr::Xdr;
use fanfs_xdr::nfs4::{CompoundArgs, Opcode, SequenceArgs, Status};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::compound::Compound;
use crate::fs::Tx;
use crate::schema::{RESULTS, Row, StoredResult};

/// How many rows the slots of all sessions share in one term. A result is lost only if another slot with its row
/// makes a change before the same crash.
const ROWS_PER_TERM: u64 = 1 << 16;
/// For how many leases a result is owed, which is enough to reclaim any state.
const LEASES_OWED: u32 = 2;
/// Linux repeats the call as soon as it has reclaimed its state. A later one is new, and its caller was killed.
const REPEAT_TIME_MAX: Duration = Duration::from_secs(5);

/// A client's incarnation, the digest of its call, and the position of the operation in that.
type Repeat = ([u8; 16], [u8; 32], u32);

/// The results that are owed, each with the time until which it is. Each comes from a row, which bounds them.
#[derive(Default)]
pub struct OwedResults {
    results: Mutex<HashMap<Repeat, (Bytes, Instant)>>,
    has_any: AtomicBool,
}

impl OwedResults {
    fn add(&self, stored: StoredResult, until: Instant) {
        let mut results = self.results.lock();
        results.insert((stored.incarnation, stored.digest, stored.position), (stored.result, until));
        self.has_any.store(true, Ordering::Release);
    }

    fn take(&self, repeat: &Repeat, now: Instant) -> Option<Bytes> {
        let mut results = self.has_any.load(Ordering::Acquire).then(|| self.results.lock())?;
        results.retain(|_, &mut (_, until)| now < until);
        self.has_any.store(!results.is_empty(), Ordering::Release);
        results.remove(repeat).map(|(result, _)| result)
    }
}

/// Gives a slot's row. Terms take turns with two sets of rows, so that new changes leave the last term's alone.
fn row_of(slot: &SequenceArgs, term: u32) -> Row<StoredResult> {
    let place = (&slot.session.0[..]).get_u64().wrapping_add(slot.slot.into()) % ROWS_PER_TERM;
    RESULTS.at(u64::from(term % 2) * ROWS_PER_TERM + place)
}

impl<'a> Compound<'a> {
    /// Gives a digest of the caller and of all that follows SEQUENCE, which a new session does not change.
    fn digest(&self) -> Result<[u8; 32], Status> {
        let mut input = self.call.arguments.clone();
        input.get::<CompoundArgs>()?;
        input.get::<Opcode>()?;
        input.get::<SequenceArgs>()?;
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.uid().map_or(u64::MAX, u64::from).to_be_bytes()).update(input.peek(usize::MAX));
        Ok(hasher.finalize().into())
    }

    /// As [`Self::run`], for a change that would fail or do harm if it ran twice.
    pub async fn run_once<T: Xdr>(
        &self,
        mut body: impl FnMut(&mut Tx<'_, 'a>) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let (fs, slot) = (&self.server.fs, self.slot()?);
        let repeat = (slot.client().incarnation, self.digest()?, self.position);
        let (now, is_first) = (fs.db().now(), !self.has_run_once.swap(true, Ordering::Relaxed));
        let is_prompt = |_: &Bytes| slot.client().reclaimed_at().is_none_or(|at| now < at + REPEAT_TIME_MAX);
        let owed = self.server.owed_results.take(&repeat, now).filter(is_prompt);
        let ((incarnation, digest, position), row) = (repeat, row_of(&slot.arguments, fs.volume().term.0));
        let SequenceArgs { session, slot, sequence, .. } = slot.arguments;
        self.run(|tx| {
            let outcome = match &owed {
                Some(result) => T::from_bytes(result.clone()).map_err(|_| Status::Io)?,
                None => body(tx)?,
            };
            let (session, result) = (session.0, outcome.to_bytes());
            let stored = StoredResult { session, slot, sequence, incarnation, digest, position, result };
            // One result would not do for a call with several changes, which Linux never sends.
            tx.set(&row, is_first.then_some(&stored));
            Ok(outcome)
        })
        .await
    }

    /// Looks whether this call, whose session is gone, has been run before.
    pub async fn note_lost_session(&self, slot: &SequenceArgs) -> Result<(), Status> {
        if self.exports.admit(self.call.connection.peer()).is_err() {
            return Ok(());
        }
        let (fs, call) = (&self.server.fs, (slot.session.0, slot.slot, slot.sequence, self.digest()?));
        for term in 0..2 {
            // A row that cannot be read must not keep the client from a new session.
            let stored = self.run(|tx| Ok(tx.peek(&row_of(slot, term))?)).await.unwrap_or_default();
            if let Some(stored) = stored.filter(|it| (it.session, it.slot, it.sequence, it.digest) == call) {
                self.server
                    .owed_results
                    .add(stored, fs.db().now() + LEASES_OWED * fs.state().clients().lease());
            }
        }
        Ok(())
    }
}
