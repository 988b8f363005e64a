//! Memory for messages, as a fixed number of bytes that connections draw on.
//!
//! A message is paid for whole, never in parts, so two half-paid ones cannot wait for each other. It is
//! charged to its connection's small private allowance if it fits, and otherwise to both the connection's
//! share and the server's budget. Waiters are served in order.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::limits::{ALLOWANCE_BYTES, SHARES_PER_BUDGET};

#[derive(Debug)]
pub struct Budget {
    bytes: Arc<Semaphore>,
    share_bytes: usize,
    waiters: AtomicUsize,
}

impl Budget {
    /// The budget and each share are raised to hold one message of `message_bytes_max`.
    pub fn new(bytes: usize, message_bytes_max: usize) -> Self {
        let share_bytes = (bytes / SHARES_PER_BUDGET).max(message_bytes_max).min(u32::MAX as usize);
        Self { bytes: Arc::new(Semaphore::new(bytes.max(share_bytes))), share_bytes, waiters: 0.into() }
    }
}

/// Bytes that go back when this is dropped.
#[derive(Debug)]
pub struct Charge {
    own: OwnedSemaphorePermit,
    _common: Option<OwnedSemaphorePermit>,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.own.num_permits()
    }
}

/// One connection's use of a [`Budget`].
#[derive(Clone, Debug)]
pub struct Account {
    allowance: Arc<Semaphore>,
    share: Arc<Semaphore>,
    budget: Arc<Budget>,
}

impl Account {
    pub fn new(budget: Arc<Budget>) -> Self {
        let share = Arc::new(Semaphore::new(budget.share_bytes));
        Self { allowance: Arc::new(Semaphore::new(ALLOWANCE_BYTES)), share, budget }
    }

    /// More than a share could never be granted, so it takes the whole share instead.
    fn permits(&self, bytes: usize) -> u32 {
        bytes.min(self.budget.share_bytes) as u32
    }

    pub fn try_charge(&self, bytes: usize) -> Option<Charge> {
        let permits = self.permits(bytes);
        let take = |from: &Arc<Semaphore>| from.clone().try_acquire_many_owned(permits).ok();
        match take(&self.allowance) {
            Some(own) => Some(Charge { own, _common: None }),
            None => Some(Charge { own: take(&self.share)?, _common: Some(take(&self.budget.bytes)?) }),
        }
    }

    pub async fn charge(&self, bytes: usize) -> Charge {
        if let Some(charge) = self.try_charge(bytes) {
            return charge;
        }
        // Boxed, or the state of this rare wait would enlarge the future of every call.
        Box::pin(self.wait_for(self.permits(bytes))).await
    }

    async fn wait_for(&self, permits: u32) -> Charge {
        let take = async |from: &Arc<Semaphore>| {
            from.clone().acquire_many_owned(permits).await.expect("budgets are never closed")
        };
        let from_budget = async {
            let own = take(&self.share).await;
            let _waiter = Waiter::new(&self.budget.waiters);
            Charge { own, _common: Some(take(&self.budget.bytes).await) }
        };
        tokio::select! {
            biased;
            own = take(&self.allowance), if permits as usize <= ALLOWANCE_BYTES => Charge { own, _common: None },
            charge = from_budget => charge,
        }
    }

    /// Whether this connection draws on a budget that somebody waits for.
    pub fn is_contended(&self) -> bool {
        self.budget.waiters.load(Ordering::Relaxed) > 0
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
