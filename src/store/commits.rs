//! The queue between the store and its committer, and the ways to wait on it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::{Notify, SetOnce, oneshot};

use super::engine::{Change, GROUP_BYTES_MAX, Space, Unit};
use super::log::{self, Log};
use super::{StoreError, Tenure};

/// A unit's place in the order of commits since the store was opened. The default is always durable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sequence(pub(super) u64);

/// What there is to acknowledge of a group that the engine has.
pub(super) struct Receipt {
    last: Sequence,
    bytes: usize,
}

/// The side of a store that is used outside the metadata server's lock.
#[derive(Clone)]
pub struct Commits(Arc<Shared>);

/// What the committer is to do next.
pub(super) enum Work {
    Group,
    Housekeeping,
    /// The store is closed, and nothing is queued.
    Closed,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    has_work: Condvar,
    #[cfg(any(test, feature = "sim"))]
    queued: Notify,
    log_changed: Notify,
    /// Changes only under `queue`'s lock, so that a waiter cannot miss its commit.
    durable: AtomicU64,
    backlog_bytes: AtomicUsize,
    backlog_bytes_max: usize,
    free_bytes: AtomicU64,
    is_low: AtomicBool,
    failure: SetOnce<StoreError>,
    tenure: Tenure,
}

#[derive(Default)]
struct Queue {
    units: VecDeque<Unit>,
    last: Sequence,
    waiters: Vec<(Sequence, oneshot::Sender<()>)>,
    log: Option<Log>,
    is_closed: bool,
}

impl Queue {
    /// Whether the committer may take a group. One that is closing waits for no copy.
    fn has_work(&self) -> bool {
        !self.units.is_empty() && (self.is_closed || !self.log.as_ref().is_some_and(Log::is_holding))
    }
}

impl Commits {
    /// Returns once `sequence` is durable and no other server can have changed the store since. If
    /// its commit fails this never returns, so that nothing can be acknowledged by mistake; the server
    /// stops on [`Commits::failed`].
    pub async fn durable(&self, sequence: Sequence) {
        self.committed(sequence).await;
        self.0.tenure.held().await;
    }

    async fn committed(&self, sequence: Sequence) {
        if sequence <= self.last_durable() {
            return;
        }
        let (sender, receiver) = oneshot::channel();
        {
            let mut queue = self.0.queue.lock();
            if sequence <= self.last_durable() {
                return;
            }
            queue.waiters.push((sequence, sender));
        }
        if receiver.await.is_err() {
            std::future::pending().await
        }
    }

    /// Returns once the committer is close enough behind for more work to start.
    pub async fn room(&self) {
        self.0.tenure.held().await;
        loop {
            // Read first: a backlog seen afterwards then includes the next unit.
            let Sequence(durable) = self.last_durable();
            if self.0.backlog_bytes.load(Ordering::Acquire) <= self.0.backlog_bytes_max {
                return;
            }
            self.durable(Sequence(durable + 1)).await;
        }
    }

    /// Waits for every unit finished so far.
    pub async fn flush(&self) -> Result<(), StoreError> {
        let last = self.0.queue.lock().last;
        tokio::select! {
            biased;
            () = self.durable(last) => Ok(()),
            error = self.failed() => Err(error),
        }
    }

    /// Returns once the store has stopped committing for good.
    pub async fn failed(&self) -> StoreError {
        self.0.failure.wait().await.clone()
    }

    pub fn tenure(&self) -> &Tenure {
        &self.0.tenure
    }

    /// The committer's last look at the disk. Costs no system call.
    pub fn space(&self) -> Space {
        Space {
            free_bytes: self.0.free_bytes.load(Ordering::Relaxed),
            is_low: self.0.is_low.load(Ordering::Relaxed),
        }
    }

    pub(super) fn new(backlog_bytes_max: usize, tenure: Tenure) -> Self {
        Self(Arc::new(Shared { backlog_bytes_max, tenure, ..Shared::default() }))
    }

    pub(super) fn last_durable(&self) -> Sequence {
        Sequence(self.0.durable.load(Ordering::Acquire))
    }

    pub(super) fn enqueue(&self, changes: Arc<[Change]>) -> Unit {
        let bytes = changes.iter().map(Change::bytes).sum();
        let mut queue = self.0.queue.lock();
        queue.last.0 += 1;
        let unit = Unit { sequence: queue.last, changes, bytes };
        queue.units.push_back(unit.clone());
        self.0.backlog_bytes.fetch_add(bytes, Ordering::AcqRel);
        let has_work = queue.has_work();
        drop(queue);
        if has_work {
            self.0.has_work.notify_one();
        }
        #[cfg(any(test, feature = "sim"))]
        self.0.queued.notify_one();
        unit
    }

    /// For whoever commits in place of a thread.
    #[cfg(any(test, feature = "sim"))]
    pub async fn queued(&self) {
        self.0.queued.notified().await;
    }

    /// For whoever commits in place of a thread: returns once no commit waits for its copy.
    #[cfg(any(test, feature = "sim"))]
    pub async fn turn(&self) {
        self.await_log(|log| !log.is_holding()).await;
    }

    /// Waits up to `timeout` for a group that may be committed.
    pub(super) fn wait_for_work(&self, timeout: Duration) -> Work {
        let (mut queue, deadline) = (self.0.queue.lock(), Instant::now() + timeout);
        while !queue.has_work() && !queue.is_closed {
            if self.0.has_work.wait_until(&mut queue, deadline).timed_out() {
                return Work::Housekeeping;
            }
        }
        if queue.has_work() { Work::Group } else { Work::Closed }
    }

    /// The oldest units, as many as fit in one commit. None after a failure, which left a gap.
    pub(super) fn take_group(&self) -> Vec<Unit> {
        if self.has_failed() {
            return Vec::new();
        }
        let mut queue = self.0.queue.lock();
        let mut bytes = 0;
        let fitting = queue.units.iter().take_while(|unit| {
            bytes += unit.bytes;
            bytes <= GROUP_BYTES_MAX
        });
        let count = fitting.count().max(1).min(queue.units.len());
        queue.units.drain(..count).collect()
    }

    /// Gives a commit to the log, if there is one, before the engine has it.
    pub(super) fn begin(&self, changes: &[&Change]) {
        let Some(is_keeping) = self.0.queue.lock().log.as_ref().map(Log::is_keeping) else { return };
        let encoded = is_keeping.then(|| log::encode_all(changes));
        // A copy that has begun meanwhile needs this commit after all.
        self.with_log(|log| {
            log.begin(encoded.or_else(|| log.is_keeping().then(|| log::encode_all(changes))))
        });
        self.0.log_changed.notify_waiters();
    }

    /// Acknowledges the group, at once or when its copy is stored too.
    pub(super) fn note_stored(&self, group: &[Unit]) {
        let Some(last) = group.last() else { return };
        let receipt = Receipt { last: last.sequence, bytes: group.iter().map(|unit| unit.bytes).sum() };
        let queue = self.0.queue.lock();
        if queue.log.is_none() {
            return self.acknowledge(queue, receipt);
        }
        drop(queue);
        self.with_log(|log| log.note_stored(receipt));
        self.0.log_changed.notify_waiters();
    }

    fn acknowledge(&self, mut queue: MutexGuard<'_, Queue>, Receipt { last, bytes }: Receipt) {
        self.0.backlog_bytes.fetch_sub(bytes, Ordering::AcqRel);
        self.0.durable.store(last.0, Ordering::Release);
        let served: Vec<_> = queue.waiters.extract_if(.., |(wanted, _)| *wanted <= last).collect();
        drop(queue);
        for (_, waiter) in served {
            // The waiter may have been cancelled.
            let _ = waiter.send(());
        }
    }

    pub(super) fn begin_log(&self, log: Log) {
        let mut queue = self.0.queue.lock();
        assert!(queue.last == self.last_durable(), "the log begins while no commit is under way");
        queue.log = Some(log);
    }

    /// Runs `body` on the log, and acknowledges the commits that this sets free.
    pub(super) fn with_log<T>(&self, body: impl FnOnce(&mut Log) -> T) -> T {
        let mut queue = self.0.queue.lock();
        let log = queue.log.as_mut().expect("the log has begun");
        let outcome = body(log);
        let released = std::iter::from_fn(|| log.release());
        if let Some(receipt) = released.reduce(|sum, next| Receipt { bytes: sum.bytes + next.bytes, ..next })
        {
            self.acknowledge(queue, receipt);
            self.0.has_work.notify_one();
            #[cfg(any(test, feature = "sim"))]
            self.0.log_changed.notify_waiters();
        }
        outcome
    }

    /// `condition` is looked at whenever a commit begins or is stored.
    pub(super) async fn await_log(&self, condition: impl Fn(&Log) -> bool) {
        loop {
            let changed = self.0.log_changed.notified();
            if self.with_log(|log| condition(log)) {
                return;
            }
            changed.await;
        }
    }

    pub(super) fn set_space(&self, space: Space) {
        self.0.free_bytes.store(space.free_bytes, Ordering::Relaxed);
        self.0.is_low.store(space.is_low, Ordering::Relaxed);
    }

    pub(super) fn fail(&self, error: StoreError) {
        // The first failure is the cause of any other.
        let _ = self.0.failure.set(error);
    }

    pub(super) fn has_failed(&self) -> bool {
        self.0.failure.initialized()
    }

    pub(super) fn close(&self) {
        self.0.queue.lock().is_closed = true;
        self.0.has_work.notify_one();
    }
}
