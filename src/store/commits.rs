//! The queue between the store and its committer, and the ways to wait on it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::{Notify, SetOnce, oneshot};

use super::engine::{Change, GROUP_BYTES_MAX, Space, WriteBatch};
use super::log::{self, Log};
use super::tap::Tap;
use super::{LeaderLease, StoreError};

/// A batch's place in the order of commits since the store was opened. The default is always durable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sequence(pub(super) u64);

/// A sequence that threads share, and that only rises.
#[derive(Debug, Default)]
pub struct SequenceCell(AtomicU64);

impl SequenceCell {
    pub fn get(&self) -> Sequence {
        Sequence(self.0.load(Ordering::Acquire))
    }

    /// Sets the cell to `sequence`, unless it holds a later one.
    pub fn raise(&self, sequence: Sequence) {
        self.0.fetch_max(sequence.0, Ordering::AcqRel);
    }
}

/// What there is to acknowledge of a group that the engine has.
pub(super) struct Receipt {
    last: Sequence,
    bytes: usize,
}

/// A store's queue of commits, for those who wait on it. It may outlive the store.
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
    /// A batch has been queued that the committer may take, and nobody has woken it for that yet.
    is_wake_due: AtomicBool,
    #[cfg(any(test, feature = "sim"))]
    queued: Notify,
    log_changed: Notify,
    /// The last durable sequence. It changes only under `queue`'s lock, so that a waiter cannot miss its commit. Its
    /// accesses are `SeqCst`, since the shards reason about their order against those of the oldest pin.
    durable: CachePadded<AtomicU64>,
    backlog_bytes: AtomicUsize,
    backlog_bytes_max: usize,
    free_bytes: AtomicU64,
    is_low: AtomicBool,
    failure: SetOnce<StoreError>,
    leader_lease: LeaderLease,
}

#[derive(Default)]
struct Queue {
    batches: VecDeque<WriteBatch>,
    last: Sequence,
    waiters: Vec<(Sequence, oneshot::Sender<()>)>,
    log: Option<Log>,
    /// The tap of the export that is under way.
    tap: Weak<Tap>,
    is_closed: bool,
}

impl Queue {
    /// Whether the committer may take a group. One that is closing waits for no copy.
    fn has_work(&self) -> bool {
        !self.batches.is_empty() && (self.is_closed || !self.log.as_ref().is_some_and(Log::is_holding))
    }
}

impl Commits {
    /// Returns once `sequence` is durable and no other server can have changed the store since. If
    /// its commit fails this never returns, so that nothing can be acknowledged by mistake; the server
    /// stops on [`Commits::failed`].
    pub async fn durable(&self, sequence: Sequence) {
        self.committed(sequence).await;
        self.0.leader_lease.held().await;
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
        self.0.leader_lease.held().await;
        loop {
            // Read first: a backlog seen afterwards then includes the next batch.
            let Sequence(durable) = self.last_durable();
            if self.0.backlog_bytes.load(Ordering::Acquire) <= self.0.backlog_bytes_max {
                return;
            }
            self.durable(Sequence(durable + 1)).await;
        }
    }

    /// Waits for every batch queued so far.
    pub async fn flush(&self) -> Result<(), StoreError> {
        let last = self.0.queue.lock().last;
        self.durable_or_failed(last).await
    }

    pub(super) async fn durable_or_failed(&self, sequence: Sequence) -> Result<(), StoreError> {
        tokio::select! {
            biased;
            () = self.durable(sequence) => Ok(()),
            error = self.failed() => Err(error),
        }
    }

    /// Returns once the store has stopped committing for good.
    pub async fn failed(&self) -> StoreError {
        self.0.failure.wait().await.clone()
    }

    pub fn leader_lease(&self) -> &LeaderLease {
        &self.0.leader_lease
    }

    /// The committer's last look at the disk. Costs no system call.
    pub fn space(&self) -> Space {
        Space {
            free_bytes: self.0.free_bytes.load(Ordering::Relaxed),
            is_low: self.0.is_low.load(Ordering::Relaxed),
        }
    }

    pub(super) fn new(backlog_bytes_max: usize, leader_lease: LeaderLease) -> Self {
        Self(Arc::new(Shared { backlog_bytes_max, leader_lease, ..Shared::default() }))
    }

    pub(super) fn last_durable(&self) -> Sequence {
        Sequence(self.0.durable.load(Ordering::SeqCst))
    }

    /// Gives the changes their place in the order of commits. `last_change` runs under the queue's lock, and
    /// `changes` should have room for what it adds. [`Self::wake_committer`] must follow.
    pub(super) fn enqueue(
        &self,
        changes: Vec<Change>,
        last_change: impl FnOnce() -> Option<Change>,
    ) -> WriteBatch {
        let mut bytes = changes.iter().map(Change::bytes).sum();
        let mut changes = Arc::new(changes);
        let unshared = Arc::get_mut(&mut changes).expect("it has not been cloned");

        let mut queue = self.0.queue.lock();
        if let Some(change) = last_change() {
            bytes += change.bytes();
            unshared.push(change);
        }
        queue.last.0 += 1;
        let batch = WriteBatch { sequence: queue.last, changes, bytes };
        queue.batches.push_back(batch.clone());
        self.0.backlog_bytes.fetch_add(bytes, Ordering::AcqRel);
        if queue.has_work() {
            self.0.is_wake_due.store(true, Ordering::Release);
        }
        let tap = queue.tap.upgrade();
        let overflow = match &tap {
            Some(tap) => tap.push(&batch),
            None => Vec::new(),
        };
        // What a tap has held is freed outside the lock.
        drop(queue);
        drop((tap, overflow));
        batch
    }

    pub(super) fn wake_committer(&self) {
        if self.0.is_wake_due.swap(false, Ordering::AcqRel) {
            self.0.has_work.notify_one();
        }
        #[cfg(any(test, feature = "sim"))]
        self.0.queued.notify_one();
    }

    /// Gives a tap that gets every batch after the given sequence, and closes the earlier tap.
    pub(super) fn begin_tap(&self) -> (Arc<Tap>, Sequence) {
        let tap = Arc::new(Tap::new());
        let mut queue = self.0.queue.lock();
        let (earlier, last) = (std::mem::replace(&mut queue.tap, Arc::downgrade(&tap)), queue.last);
        drop(queue);
        if let Some(earlier) = earlier.upgrade() {
            earlier.close();
        }
        (tap, last)
    }

    /// Returns once a batch has been queued, for whoever commits in place of a thread.
    #[cfg(any(test, feature = "sim"))]
    pub async fn queued(&self) {
        self.0.queued.notified().await;
    }

    /// Returns once no commit waits for its copy, for whoever commits in place of a thread.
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

    /// The oldest batches, as many as fit in one commit. None after a failure, which left a gap.
    pub(super) fn take_group(&self) -> Vec<WriteBatch> {
        if self.has_failed() {
            return Vec::new();
        }
        let mut queue = self.0.queue.lock();
        let mut bytes = 0;
        let fitting = queue.batches.iter().take_while(|batch| {
            bytes += batch.bytes;
            bytes <= GROUP_BYTES_MAX
        });
        let count = fitting.count().max(1).min(queue.batches.len());
        queue.batches.drain(..count).collect()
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
    pub(super) fn note_stored(&self, group: &[WriteBatch]) {
        let Some(last) = group.last() else { return };
        let receipt = Receipt { last: last.sequence, bytes: group.iter().map(|batch| batch.bytes).sum() };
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
        self.0.durable.store(last.0, Ordering::SeqCst);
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

    /// Waits for `condition`, which is looked at whenever a commit begins or is stored.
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
