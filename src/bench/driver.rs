//! Keeps a number of operations in flight, on one thread, and times each.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::ensure;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::time::{Instant, sleep};

use super::measure::Latencies;

const BAR_STEPS: u64 = 1000;
const BAR_INTERVAL: Duration = Duration::from_millis(200);

/// A count and a deadline. No operation starts once either is reached.
#[derive(Clone, Copy)]
pub struct Limit {
    pub operations: Option<u64>,
    pub time: Option<Duration>,
}

impl Limit {
    pub fn operations(count: u64) -> Self {
        Self { operations: Some(count), time: None }
    }

    fn share_done(self, operations: u64, time: Duration) -> f64 {
        let by_count = self.operations.map_or(0.0, |limit| operations as f64 / limit as f64);
        by_count.max(self.time.map_or(0.0, |limit| time.div_duration_f64(limit)))
    }
}

#[derive(Clone, Copy)]
pub struct Turn {
    /// The operation's number among all, from 0.
    pub index: u64,
    /// A number below the depth. No two operations in flight share a lane.
    pub lane: u64,
    /// The operation's number within its lane, from 0.
    pub round: u64,
}

#[derive(Default)]
pub struct Tally {
    pub depth: u64,
    /// The sum of what the operations returned: bytes, files or entries.
    pub work: u64,
    pub latencies: Latencies,
}

pub struct Driver {
    pub interrupted: Arc<AtomicBool>,
    /// The progress bar, which is shown only on a terminal.
    pub bar: ProgressBar,
}

impl Driver {
    pub fn new(interrupted: Arc<AtomicBool>) -> anyhow::Result<Self> {
        let style = ProgressStyle::with_template("{msg:24} {wide_bar} {percent:>3}%")?;
        Ok(Self { interrupted, bar: ProgressBar::new(BAR_STEPS).with_style(style) })
    }

    /// Runs operations until the limit. After an error or an interruption, operations in flight still finish, so that
    /// files get closed.
    pub async fn drive(
        &self,
        depth: u64,
        limit: Limit,
        operation: impl AsyncFn(Turn) -> anyhow::Result<u64>,
    ) -> anyhow::Result<Tally> {
        let (start, next_index) = (Instant::now(), Cell::new(0));
        let (tally, failure) = (RefCell::new(Tally { depth, ..Tally::default() }), RefCell::new(None));
        let is_interrupted = || self.interrupted.load(Ordering::Relaxed);
        let run_lane = async |lane| {
            let mut begun = Instant::now();
            for round in 0.. {
                let index = next_index.replace(next_index.get() + 1);
                let is_done = limit.operations.is_some_and(|count| index >= count)
                    || limit.time.is_some_and(|time| index > 0 && begun - start >= time);
                if is_done || failure.borrow().is_some() || is_interrupted() {
                    return;
                }
                match operation(Turn { index, lane, round }).await {
                    Ok(work) => {
                        let (mut tally, ended) = (tally.borrow_mut(), Instant::now());
                        tally.work += work;
                        tally.latencies.record(ended - std::mem::replace(&mut begun, ended));
                    }
                    Err(error) => drop(failure.borrow_mut().get_or_insert(error)),
                }
            }
        };
        let show_progress = async {
            loop {
                self.bar.set_position(
                    (limit.share_done(next_index.get(), start.elapsed()) * BAR_STEPS as f64) as u64,
                );
                sleep(BAR_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            () = (0..depth).map(&run_lane).collect::<FuturesUnordered<_>>().collect::<()>() => {}
            () = show_progress => {}
        }
        ensure!(!is_interrupted(), "interrupted");
        failure.take().map_or_else(|| Ok(tally.take()), Err)
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    const STEP: Duration = Duration::from_millis(10);

    fn driver() -> Driver {
        Driver { interrupted: Arc::default(), bar: ProgressBar::hidden() }
    }

    #[tokio::test(start_paused = true)]
    async fn each_index_runs_once_at_the_depth_asked() {
        let (start, seen, driver) = (Instant::now(), RefCell::new(Vec::new()), driver());
        let tally = driver.drive(4, Limit::operations(10), async |turn| {
            seen.borrow_mut().push(turn.index);
            sleep(STEP).await;
            Ok(3)
        });
        assert_eq!(tally.await.unwrap().work, 30);
        assert_eq!(seen.take(), Vec::from_iter(0..10));
        assert_eq!(start.elapsed(), 3 * STEP);
    }

    #[tokio::test(start_paused = true)]
    async fn nothing_starts_after_the_time_limit() {
        let driver = driver();
        let tally = driver.drive(2, Limit { operations: None, time: Some(5 * STEP) }, async |_| {
            sleep(STEP).await;
            Ok(1)
        });
        assert_eq!(tally.await.unwrap().work, 10);
    }

    #[tokio::test(start_paused = true)]
    async fn the_first_error_ends_the_run_once_the_others_have_finished() {
        let (driver, finished) = (driver(), Cell::new(0));
        let outcome = driver.drive(3, Limit::operations(100), async |turn| {
            sleep(STEP * (turn.index as u32 + 1)).await;
            finished.set(finished.get() + 1);
            anyhow::bail!("operation {}", turn.index)
        });
        assert_eq!(outcome.await.err().unwrap().to_string(), "operation 0");
        assert_eq!(finished.get(), 3);
    }
}
