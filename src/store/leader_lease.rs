//! The time for which a server may act on a store that others could take over.
//!
//! Commits are fenced by the database. Answers from memory and data servers' leases are not, so they need
//! the leader lease to be held. A lapse is not the end: if nobody has taken over, a renewal resumes it.

use std::future::pending;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::StoreError;

/// How long the lease lasts, counted from when a renewal was *sent*. A successor counts from after it saw that renewal.
pub const LEASE_DURATION: Duration = Duration::from_secs(3);
pub const RENEWAL_INTERVAL: Duration = Duration::from_millis(250);
/// How far [`LeaderLease::now`] runs on without a renewal.
const COASTING_MAX: Duration = RENEWAL_INTERVAL.saturating_mul(3);

/// The default lease never lapses, as befits a store that a file lock protects.
#[derive(Clone, Default)]
pub struct LeaderLease(Option<watch::Sender<State>>);

struct State {
    until: Instant,
    /// What [`LeaderLease::now`] read at the last renewal, and when that was.
    reading: Instant,
    read_at: Instant,
    ending: Option<StoreError>,
}

impl State {
    fn is_held(&self) -> bool {
        self.ending.is_none() && Instant::now() < self.until
    }

    fn reading_at(&self, now: Instant) -> Instant {
        self.reading + (now - self.read_at).min(COASTING_MAX)
    }
}

impl LeaderLease {
    pub(super) fn begin(asked_at: Instant) -> Self {
        let now = Instant::now();
        let state = State { until: asked_at + LEASE_DURATION, reading: now, read_at: now, ending: None };
        Self(Some(watch::Sender::new(state)))
    }

    pub(super) fn renew(&self, asked_at: Instant) {
        self.change(|state| {
            let now = Instant::now();
            (state.reading, state.read_at, state.until) =
                (state.reading_at(now), now, asked_at + LEASE_DURATION);
        });
    }

    /// Ends the lease. The first cause is kept.
    pub(super) fn end(&self, cause: StoreError) {
        self.change(|state| _ = state.ending.get_or_insert(cause));
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        if let Some(state) = &self.0 {
            state.send_modify(change);
        }
    }

    /// Gives the time by a clock that stands still while the database is away. Nobody is served then, so nobody's lease
    /// or recall may run out. It is never fast, so what has expired by it has expired.
    pub fn now(&self) -> Instant {
        self.0.as_ref().map_or_else(Instant::now, |state| state.borrow().reading_at(Instant::now()))
    }

    pub fn is_held(&self) -> bool {
        self.0.as_ref().is_none_or(|state| state.borrow().is_held())
    }

    /// Returns once the lease is held, and so never after its end.
    pub async fn held(&self) {
        if !self.is_held() {
            Box::pin(self.wait_for(State::is_held)).await;
        }
    }

    pub async fn lapsed(&self) {
        let Some(state) = &self.0 else { return pending().await };
        while self.is_held() {
            let until = state.borrow().until;
            tokio::select! {
                biased;
                () = sleep_until(until) => {}
                _ = self.ended() => {}
            }
        }
    }

    pub fn ending(&self) -> Option<StoreError> {
        self.0.as_ref()?.borrow().ending.clone()
    }

    pub async fn ended(&self) -> StoreError {
        loop {
            match self.ending() {
                Some(cause) => return cause,
                None => self.wait_for(|state| state.ending.is_some()).await,
            }
        }
    }

    async fn wait_for(&self, condition: impl FnMut(&State) -> bool) {
        let Some(state) = &self.0 else { return pending().await };
        // The sender is `self`, so this cannot fail.
        let _ = state.subscribe().wait_for(condition).await;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn it_lapses_from_when_it_was_asked_for_and_resumes_until_it_has_ended() {
        let asked_at = Instant::now();
        sleep(LEASE_DURATION / 2).await;
        let leader_lease = LeaderLease::begin(asked_at);
        leader_lease.lapsed().await;
        assert_eq!(asked_at.elapsed(), LEASE_DURATION);
        leader_lease.renew(asked_at);
        assert!(leader_lease.held().now_or_never().is_none());
        leader_lease.renew(Instant::now());
        leader_lease.held().await;
        leader_lease.end(StoreError::Fenced);
        leader_lease.renew(Instant::now());
        assert!(!leader_lease.is_held() && matches!(leader_lease.ended().await, StoreError::Fenced));
    }

    #[tokio::test(start_paused = true)]
    async fn its_clock_skips_an_outage() {
        let leader_lease = LeaderLease::begin(Instant::now());
        let start = leader_lease.now();
        for pause in [RENEWAL_INTERVAL, 100 * LEASE_DURATION, RENEWAL_INTERVAL] {
            sleep(pause).await;
            leader_lease.renew(Instant::now());
        }
        assert_eq!(leader_lease.now() - start, 2 * RENEWAL_INTERVAL + COASTING_MAX);
    }
}
