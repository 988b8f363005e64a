//! Memory for messages, as a fixed number of bytes that connections draw on.
//!
//! A message is paid for whole, never in parts, so two half-paid ones cannot wait for each other. It is
//! charged to its connection's small private allowance if it fits, and otherwise to both the connection's
//! share and the server's budget, and to its client's ration while that is enforced. Waiters are served in order.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::limits::{ALLOWANCE_BYTES, SHARES_PER_BUDGET};

#[derive(Debug)]
pub struct Budget {
    bytes: Arc<Semaphore>,
    share_bytes: usize,
    waiters: AtomicUsize,
}

impl Budget {
    /// Makes a budget. It and each share are raised to hold one message of `message_bytes_max`.
    pub fn new(bytes: usize, message_bytes_max: usize) -> Self {
        let share_bytes = (bytes / SHARES_PER_BUDGET).max(message_bytes_max).min(u32::MAX as usize);
        Self { bytes: Arc::new(Semaphore::new(bytes.max(share_bytes))), share_bytes, waiters: 0.into() }
    }
}

/// What the connections of one client may hold together.
#[derive(Debug)]
pub struct Ration {
    bytes: Arc<Semaphore>,
    bytes_max: usize,
    is_enforced: AtomicBool,
    waiters: AtomicUsize,
}

impl Ration {
    pub fn new(bytes_max: usize) -> Self {
        let bytes = Arc::new(Semaphore::new(bytes_max));
        Self { bytes, bytes_max, is_enforced: false.into(), waiters: 0.into() }
    }

    pub fn enforce(&self, is_enforced: bool) {
        // A store would take the cache line from the client's other threads.
        if self.is_enforced() != is_enforced {
            self.is_enforced.store(is_enforced, Ordering::Relaxed);
        }
    }

    fn is_enforced(&self) -> bool {
        self.is_enforced.load(Ordering::Relaxed)
    }

    /// The permits that a charge of `permits` takes from the ration, or `None` while that is not enforced.
    fn permits(&self, permits: u32) -> Option<u32> {
        self.is_enforced().then(|| permits.min(self.bytes_max as u32))
    }
}

/// Bytes that go back when this is dropped.
#[derive(Debug)]
pub struct Charge {
    own: OwnedSemaphorePermit,
    _rationed: Option<OwnedSemaphorePermit>,
    _common: Option<OwnedSemaphorePermit>,
}

impl Charge {
    fn allowed(own: OwnedSemaphorePermit) -> Self {
        Self { own, _rationed: None, _common: None }
    }

    pub fn bytes(&self) -> usize {
        self.own.num_permits()
    }
}

/// One connection's use of a [`Budget`].
#[derive(Clone, Debug)]
pub struct Account {
    allowance: Arc<Semaphore>,
    share: Arc<Semaphore>,
    ration: Arc<Ration>,
    budget: Arc<Budget>,
}

impl Account {
    pub fn new(budget: Arc<Budget>, ration: Arc<Ration>) -> Self {
        let share = Arc::new(Semaphore::new(budget.share_bytes));
        Self { allowance: Arc::new(Semaphore::new(ALLOWANCE_BYTES)), share, ration, budget }
    }

    /// The permits that `bytes` cost. More than a share could never be granted, so that takes the whole share instead.
    fn permits(&self, bytes: usize) -> u32 {
        bytes.min(self.budget.share_bytes) as u32
    }

    pub fn try_charge(&self, bytes: usize) -> Option<Charge> {
        let permits = self.permits(bytes);
        let take = |from: &Arc<Semaphore>, permits| from.clone().try_acquire_many_owned(permits).ok();
        if let Some(own) = take(&self.allowance, permits) {
            return Some(Charge::allowed(own));
        }
        let own = take(&self.share, permits)?;
        let rationed = match self.ration.permits(permits) {
            Some(permits) => Some(take(&self.ration.bytes, permits)?),
            None => None,
        };
        Some(Charge { own, _rationed: rationed, _common: Some(take(&self.budget.bytes, permits)?) })
    }

    pub async fn charge(&self, bytes: usize) -> Charge {
        if let Some(charge) = self.try_charge(bytes) {
            return charge;
        }
        // Boxed, or the state of this rare wait would enlarge the future of every call.
        Box::pin(self.wait_for(self.permits(bytes))).await
    }

    async fn wait_for(&self, permits: u32) -> Charge {
        let take = async |from: &Arc<Semaphore>, permits| {
            from.clone().acquire_many_owned(permits).await.expect("budgets are never closed")
        };
        let from_budget = async {
            let own = take(&self.share, permits).await;
            let mut rationed = None;
            if let Some(permits) = self.ration.permits(permits) {
                let _waiter = Waiter::new(&self.ration.waiters);
                rationed = Some(take(&self.ration.bytes, permits).await);
            }
            let _waiter = Waiter::new(&self.budget.waiters);
            Charge { own, _rationed: rationed, _common: Some(take(&self.budget.bytes, permits).await) }
        };
        tokio::select! {
            biased;
            own = take(&self.allowance, permits), if permits as usize <= ALLOWANCE_BYTES => Charge::allowed(own),
            charge = from_budget => charge,
        }
    }

    /// Whether other clients are busy.
    pub fn is_rationed(&self) -> bool {
        self.ration.is_enforced()
    }

    /// Whether this connection draws on a budget or ration that somebody waits for.
    pub fn is_contended(&self) -> bool {
        [&self.budget.waiters, &self.ration.waiters].iter().any(|count| count.load(Ordering::Relaxed) > 0)
            && self.share.available_permits() < self.budget.share_bytes
    }
}

struct Waiter<'a>(&'a AtomicUsize);

impl<'a> Waiter<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}
