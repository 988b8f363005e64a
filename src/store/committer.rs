//! The thread that commits. It never waits for a group to fill: whatever was queued during one
//! commit forms the next, so groups grow with the load and a lone operation pays for one sync.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::commits::Work;
use super::engine::{Change, Engine, Generation, WriteBatch};
use super::metrics::Metrics;
use super::{Commits, StoreError};

/// How often an idle committer looks at the free space and lets the engine keep house.
const IDLE_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Committer {
    engine: Arc<dyn Engine>,
    generation: Generation,
    commits: Commits,
    metrics: Metrics,
    /// The group between [`Self::begin_group`] and [`Self::finish_group`].
    #[cfg(any(test, feature = "sim"))]
    begun: Arc<parking_lot::Mutex<Vec<WriteBatch>>>,
    /// The lock that keeps the groups in order where any thread may commit in place of the committer's own.
    #[cfg(any(test, feature = "sim"))]
    turn: Arc<parking_lot::Mutex<()>>,
}

impl Committer {
    pub fn new(engine: Arc<dyn Engine>, commits: Commits, metrics: Metrics) -> Result<Self, StoreError> {
        let generation = engine.take_generation()?;
        engine.maintain()?;
        commits.set_space(engine.space()?);
        Ok(Self {
            engine,
            generation,
            commits,
            metrics,
            #[cfg(any(test, feature = "sim"))]
            begun: Arc::default(),
            #[cfg(any(test, feature = "sim"))]
            turn: Arc::default(),
        })
    }

    pub fn run(self) {
        while !self.commits.has_failed() {
            match self.commits.wait_for_work(IDLE_INTERVAL) {
                Work::Group => self.commit_group(),
                Work::Housekeeping => self.maintain().unwrap_or_else(|error| self.commits.fail(error)),
                Work::Closed => return,
            }
        }
    }

    /// Commits the next group, if there is one, and keeps house.
    pub fn commit_group(&self) {
        #[cfg(any(test, feature = "sim"))]
        let _turn = self.turn.lock();
        #[cfg(any(test, feature = "sim"))]
        self.finish_group();
        if let Err(error) = self.commit(&self.commits.take_group()).and_then(|()| self.maintain()) {
            self.commits.fail(error);
        }
    }

    fn commit(&self, group: &[WriteBatch]) -> Result<(), StoreError> {
        if group.is_empty() {
            return Ok(());
        }
        group.iter().try_for_each(WriteBatch::check_limits)?;
        let changes = coalesce(group);
        self.commits.begin(&changes);
        self.store(group, &changes)
    }

    fn store(&self, group: &[WriteBatch], changes: &[&Change]) -> Result<(), StoreError> {
        let start = Instant::now();
        self.engine.commit(self.generation, changes)?;
        self.metrics.commits.inc();
        self.metrics.commit_changes.observe(changes.len() as f64);
        self.metrics.commit_seconds.observe(start.elapsed().as_secs_f64());
        self.commits.note_stored(group);
        Ok(())
    }

    fn maintain(&self) -> Result<(), StoreError> {
        self.engine.maintain()?;
        let space = self.engine.space()?;
        match (self.commits.space().is_low, space.is_low) {
            (false, true) => {
                tracing::warn!(space.free_bytes, "the metadata disk is nearly full; refusing growth")
            }
            (true, false) => tracing::info!(space.free_bytes, "the metadata disk has room again"),
            _ => {}
        }
        self.commits.set_space(space);
        Ok(())
    }
}

#[cfg(any(test, feature = "sim"))]
impl Committer {
    /// Gives the next group to the log, and not yet to the engine.
    pub fn begin_group(&self) {
        self.finish_group();
        let group = self.commits.take_group();
        if !group.is_empty() {
            group.iter().try_for_each(WriteBatch::check_limits).unwrap();
            self.commits.begin(&coalesce(&group));
        }
        *self.begun.lock() = group;
    }

    pub fn finish_group(&self) {
        let group = std::mem::take(&mut *self.begun.lock());
        if !group.is_empty() {
            self.store(&group, &coalesce(&group)).and_then(|()| self.maintain()).unwrap();
        }
    }
}

/// The last change to each key: many creates in one directory write its record once. In the order of the keys,
/// which an engine inserts faster.
fn coalesce(group: &[WriteBatch]) -> Vec<&Change> {
    let mut changes: Vec<_> = group.iter().rev().flat_map(|batch| batch.changes.iter()).collect();
    changes.sort_by_key(|change| &change.key);
    changes.dedup_by_key(|change| &change.key);
    changes
}
