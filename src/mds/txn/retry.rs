//! Waiting: for another try of a transaction, and for its commit.

use std::fmt::Debug;
use std::time::Duration;

use fanfs_rt::watch;
use fanfs_store::{Commits, Sequence};
use tokio::time::{Instant, timeout};

/// How long an operation is held before its client is told to try again. Most waits are one round trip, and holding
/// the call spares the client its back-off of 0.1 to 15 s.
const BRIEF_TIME: Duration = Duration::from_secs(2);
/// How often a waiter looks by itself. Some waits end by the passing of time alone, which nobody announces.
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);

/// For how long a transaction that has to wait is tried again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    Never,
    Briefly,
    Forever,
}

/// The time that one operation may spend on waiting for others.
pub struct RetryBudget<'a> {
    progress: &'a watch::Sender<()>,
    waiting: Option<(watch::Receiver<()>, Instant)>,
}

impl<'a> RetryBudget<'a> {
    pub(super) fn new(progress: &'a watch::Sender<()>) -> Self {
        Self { progress, waiting: None }
    }

    /// Returns when another try is worth making, and says whether any time is left.
    pub async fn wait(&mut self) -> bool {
        let Some((progress, deadline)) = &mut self.waiting else {
            // Subscribing only now keeps it off the fast path; the try that follows at once closes the gap.
            self.waiting = Some((self.progress.subscribe(), Instant::now() + BRIEF_TIME));
            return true;
        };
        let _ = timeout(RECHECK_INTERVAL, progress.changed()).await;
        Instant::now() < *deadline
    }
}

/// The outcome of a transaction, which a crash could still undo.
#[must_use]
pub struct Pending<'a, T> {
    outcome: T,
    sequence: Sequence,
    commits: &'a Commits,
}

impl<'a, T> Pending<'a, T> {
    pub(super) fn new(outcome: T, sequence: Sequence, commits: &'a Commits) -> Self {
        Self { outcome, sequence, commits }
    }

    /// Gives the outcome once all that the transaction has read or written would survive a crash.
    pub async fn durable(self) -> T {
        self.commits.durable(self.sequence).await;
        self.outcome
    }

    /// Gives the outcome to a caller that waits for `dependency` before it tells anyone.
    pub fn merge_into(self, dependency: &mut Sequence) -> T {
        *dependency = self.sequence.max(*dependency);
        self.outcome
    }

    /// Gives the outcome to a caller that promises nobody anything by it.
    pub fn provisional(self) -> T {
        self.outcome
    }
}
