//! The counter of epochs.
//!
//! Transactions take epochs in one order and may commit in another, but a drive must get its intents in the order of
//! their epochs. So an epoch is *open* until the run that took it has ended, and intents are sent only up to an epoch
//! below which none is open.

use std::sync::atomic::{AtomicU64, Ordering};

use fanfs_layout::{Epoch, Term};
use parking_lot::Mutex;

#[derive(Default)]
pub struct Epochs {
    /// The last epoch that was taken. It changes only under the lock of `open`.
    last: AtomicU64,
    /// The first epoch of each run that has taken any and has not ended.
    open: Mutex<Vec<Epoch>>,
}

impl Epochs {
    /// Gives the last epoch that was taken, which new handles carry.
    pub fn current(&self) -> Epoch {
        Epoch(self.last.load(Ordering::SeqCst))
    }

    pub fn begin_term(&self, term: Term) {
        self.last.fetch_max(Epoch::first_of(term).0, Ordering::SeqCst);
    }

    pub(super) fn next(&self, is_first_of_run: bool) -> Epoch {
        let mut open = self.open.lock();
        let epoch = self.current().next();
        self.last.store(epoch.0, Ordering::SeqCst);
        if is_first_of_run {
            open.push(epoch);
        }
        epoch
    }

    pub(super) fn close(&self, first: Epoch) {
        self.open.lock().retain(|&open| open != first);
    }

    /// Gives the current epoch, once every intent up to it has been committed or rolled back. A run never waits, so
    /// that takes no time to speak of.
    pub async fn closed(&self) -> Epoch {
        let epoch = self.current();
        while self.open.lock().iter().any(|&open| open <= epoch) {
            tokio::task::yield_now().await;
        }
        epoch
    }
}
