//! Keeps a number of operations in flight, on one thread, and times each.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::ensure;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::measure::Latencies;

#[derive(Clone, Copy)]
pub enum Limit {
    Operations(u64),
    /// No operation starts after this long.
    Time(Duration),
}

#[derive(Clone, Copy)]
pub struct Turn {
    /// Counts all operations, from 0.
    pub index: u64,
    /// Below the depth. No two operations in flight share a lane.
    pub lane: u64,
    /// Counts the lane's operations, from 0.
    pub round: u64,
}

#[derive(Default)]
pub struct Tally {
    /// The sum of what the operations returned: bytes, files or entries.
    pub work: u64,
    pub latencies: Latencies,
}

/// After an error or an interruption, operations in flight still finish, so that files get closed.
pub async fn drive(
    depth: u64,
    limit: Limit,
    interrupted: &CancellationToken,
    operation: impl AsyncFn(Turn) -> anyhow::Result<u64>,
) -> anyhow::Result<Tally> {
    let (start, next_index) = (Instant::now(), Cell::new(0));
    let (tally, failure) = (RefCell::new(Tally::default()), RefCell::new(None));
    let run_lane = async |lane| {
        for round in 0.. {
            let (index, begun) = (next_index.replace(next_index.get() + 1), Instant::now());
            let done = match limit {
                Limit::Operations(count) => index >= count,
                Limit::Time(duration) => index > 0 && begun - start >= duration,
            };
            if done || failure.borrow().is_some() || interrupted.is_cancelled() {
                return;
            }
            match operation(Turn { index, lane, round }).await {
                Ok(work) => {
                    let mut tally = tally.borrow_mut();
                    tally.work += work;
                    tally.latencies.record(begun.elapsed());
                }
                Err(error) => drop(failure.borrow_mut().get_or_insert(error)),
            }
        }
    };
    (0..depth).map(&run_lane).collect::<FuturesUnordered<_>>().collect::<()>().await;
    ensure!(!interrupted.is_cancelled(), "interrupted");
    failure.take().map_or_else(|| Ok(tally.take()), Err)
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    const STEP: Duration = Duration::from_millis(10);

    #[tokio::test(start_paused = true)]
    async fn each_index_runs_once_at_the_depth_asked() {
        let (start, seen, interrupted) = (Instant::now(), RefCell::new(Vec::new()), CancellationToken::new());
        let tally = drive(4, Limit::Operations(10), &interrupted, async |turn| {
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
        let interrupted = CancellationToken::new();
        let tally = drive(2, Limit::Time(5 * STEP), &interrupted, async |_| {
            sleep(STEP).await;
            Ok(1)
        });
        assert_eq!(tally.await.unwrap().work, 10);
    }

    #[tokio::test(start_paused = true)]
    async fn the_first_error_ends_the_run_once_the_others_have_finished() {
        let (interrupted, finished) = (CancellationToken::new(), Cell::new(0));
        let outcome = drive(3, Limit::Operations(100), &interrupted, async |turn| {
            sleep(STEP * (turn.index as u32 + 1)).await;
            finished.set(finished.get() + 1);
            anyhow::bail!("operation {}", turn.index)
        });
        assert_eq!(outcome.await.err().unwrap().to_string(), "operation 0");
        assert_eq!(finished.get(), 3);
    }
}
