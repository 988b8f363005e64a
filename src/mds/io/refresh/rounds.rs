//! Lets the callers that wait for the same file share one round of questions.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;
use tokio::sync::Mutex;

use crate::error::FsError;
use crate::sharded::Sharded;

#[derive(Clone, Copy)]
struct Ended {
    number: u64,
    outcome: Result<(), FsError>,
}

#[derive(Default)]
struct Progress {
    /// The number of the latest round that has begun.
    begun: AtomicU64,
    /// The latest round that has ended. Whoever runs a round holds this lock.
    ended: Mutex<Option<Ended>>,
}

#[derive(Default)]
struct Queue {
    callers: usize,
    progress: Arc<Progress>,
}

/// The files for which somebody waits.
#[derive(Default)]
pub struct Rounds(Sharded<HashMap<FileId, Queue>>);

/// One caller's place in a file's queue, which goes with its last caller.
struct Ticket<'a> {
    rounds: &'a Rounds,
    file: FileId,
    progress: Arc<Progress>,
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut queues = self.rounds.0.of(&self.file);
        let Some(queue) = queues.get_mut(&self.file) else { return };
        queue.callers -= 1;
        if queue.callers == 0 {
            queues.remove(&self.file);
        }
    }
}

impl Rounds {
    fn join(&self, file: FileId) -> Ticket<'_> {
        let mut queues = self.0.of(&file);
        let queue = queues.entry(file).or_default();
        queue.callers += 1;
        Ticket { rounds: self, file, progress: queue.progress.clone() }
    }

    /// Gives the outcome of a round that began after this call: another caller's, or else `round`. If a caller is
    /// dropped in the middle of its round, the next one runs its own.
    pub async fn share(
        &self,
        file: FileId,
        round: impl Future<Output = Result<(), FsError>>,
    ) -> Result<(), FsError> {
        let ticket = self.join(file);
        let begun_before = ticket.progress.begun.load(Ordering::SeqCst);
        let mut ended = ticket.progress.ended.lock().await;
        if let Some(shared) = ended.filter(|ended| ended.number > begun_before) {
            return shared.outcome;
        }
        let number = ticket.progress.begun.fetch_add(1, Ordering::SeqCst) + 1;
        let outcome = round.await;
        *ended = Some(Ended { number, outcome });
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::time::Duration;

    use futures_util::future::{join, join_all};
    use tokio::time::{sleep, timeout};

    use super::*;

    const FILE: FileId = FileId(1);
    const ROUND_TIME: Duration = Duration::from_secs(1);

    async fn counted_round(count: &Cell<u32>) -> Result<(), FsError> {
        count.set(count.get() + 1);
        sleep(ROUND_TIME).await;
        Ok(())
    }

    #[tokio::test(start_paused = true)]
    async fn those_who_come_during_a_round_share_the_next() {
        let (rounds, count) = (Rounds::default(), Cell::new(0));
        join_all((0..20).map(|_| rounds.share(FILE, counted_round(&count)))).await;
        assert_eq!(count.get(), 2);
        assert!(rounds.0.of(&FILE).is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_dropped_caller_strands_nobody() {
        let (rounds, count) = (Rounds::default(), Cell::new(0));
        let impatient = timeout(ROUND_TIME / 2, rounds.share(FILE, counted_round(&count)));
        let (dropped, outcome) = join(impatient, rounds.share(FILE, counted_round(&count))).await;
        assert!(dropped.is_err());
        assert_eq!((outcome, count.get()), (Ok(()), 2));
        assert!(rounds.0.of(&FILE).is_empty());
    }
}
