//! Housekeeping between commits.
//!
//! With room to spare, two workers flush and compact in the background. When space is tight the committer takes small
//! steps itself, each only if it should fit, and one that fails all the same is just put off. With no space at all only
//! the journal grows.

use std::time::{Duration, Instant};

use super::Fault;
use super::space::Usage;
use super::worker::Worker;
use super::writer::Writer;

/// The workers want room for the journal and a few compactions. The gap between the two bounds keeps the mode from
/// flapping.
const TIGHT_BELOW_BYTES: u64 = 512 << 20;
const ROOMY_ABOVE_BYTES: u64 = 768 << 20;
/// How long the workers stay away after a failure, since statvfs does not show a quota.
const TIGHT_AFTER_FAILURE: Duration = Duration::from_secs(60);
/// How often a disk with room to spare is measured. A tight one is measured after each commit.
const MEASURE_INTERVAL: Duration = Duration::from_millis(10);
const WORKER_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// The pause after a step ran out of space.
const NO_SPACE_PAUSE: Duration = Duration::from_secs(5);
/// The least pause between searches for dead rows, which may take a tenth of the time.
const RECLAIM_PAUSE: Duration = Duration::from_secs(1);
const TABLE_BYTES: u64 = 16 << 20;
/// The most runs on level 0. With that many, flushes and then commits wait for a compaction.
const LEVEL_0_RUNS_MAX: usize = 16;

/// The mode says who flushes and compacts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    /// The workers, in the background.
    Roomy,
    /// The committer, in small steps that it has the space for.
    Tight,
}

impl Mode {
    fn next(self, usage: Usage) -> Self {
        match usage.free_bytes {
            ..TIGHT_BELOW_BYTES => Self::Tight,
            ROOMY_ABOVE_BYTES.. => Self::Roomy,
            _ => self,
        }
    }
}

pub struct Upkeep {
    mode: Mode,
    memtable_bytes_max: u64,
    flusher: Worker,
    compactor: Worker,
    is_compaction_due: bool,
    measure_after: Instant,
    paused_until: Instant,
    tight_until: Instant,
    reclaim_after: Instant,
    /// The last commit and the free steps of space at the last search for dead rows.
    searched_at: Option<(u64, u64)>,
}

impl Upkeep {
    pub fn new(usage: Usage, memtable_bytes_max: u64) -> Self {
        let now = Instant::now();
        Self {
            mode: Mode::Roomy.next(usage),
            memtable_bytes_max,
            flusher: Worker::new("flusher"),
            compactor: Worker::new("compactor"),
            is_compaction_due: true,
            measure_after: now,
            paused_until: now,
            tight_until: now,
            reclaim_after: now,
            searched_at: None,
        }
    }

    pub fn is_roomy(&self) -> bool {
        self.mode == Mode::Roomy
    }

    /// Waits for both workers, whatever becomes of the first.
    fn stop_workers(&mut self) -> Result<(), Fault> {
        self.is_compaction_due = true;
        self.flusher.wait().and(self.compactor.wait()).map(drop)
    }
}

impl Writer {
    pub fn maintain(&mut self) -> Result<(), Fault> {
        self.sync_guard_if_due()?;
        let now = Instant::now();
        if !self.upkeep.is_roomy() || now >= self.upkeep.measure_after {
            self.upkeep.measure_after = now + MEASURE_INTERVAL;
            self.measure()?;
        }
        if now < self.upkeep.paused_until {
            return Ok(());
        }
        match self.take_step(now) {
            // A worker's failure may pass. If it does not, the committer meets it again in its own steps.
            Err(fault) if fault.is_no_space() || matches!(fault, Fault::Background(_)) => {
                self.back_off(fault)
            }
            outcome => outcome,
        }
    }

    fn back_off(&mut self, fault: Fault) -> Result<(), Fault> {
        tracing::warn!(%fault, self.usage.free_bytes, "the metadata store could not write its tables; it will try again");
        // The other worker has likely failed for the same reason, and its work is done again too.
        let _ = self.upkeep.stop_workers();
        self.upkeep.mode = Mode::Tight;
        self.upkeep.tight_until = Instant::now() + TIGHT_AFTER_FAILURE;
        self.with_ballast(0, |writer| writer.database.tables().reopen())?;
        self.upkeep.paused_until = Instant::now() + NO_SPACE_PAUSE;
        self.measure()
    }

    fn take_step(&mut self, now: Instant) -> Result<(), Fault> {
        let mode =
            if now < self.upkeep.tight_until { Mode::Tight } else { self.upkeep.mode.next(self.usage) };
        if mode != self.upkeep.mode {
            self.upkeep.stop_workers()?;
            self.upkeep.mode = mode;
        }
        if self.ballast.restore(self.usage)? {
            self.measure()?;
        }
        // Until its first commit, a store of an older format stays one that its own release can open.
        if self.has_older_format() {
            return Ok(());
        }
        if !self.database.has_sealed() {
            self.journal.remove_fjall_files()?;
        }
        match mode {
            Mode::Roomy => self.take_roomy_step(),
            Mode::Tight => self.take_tight_step(),
        }
    }

    fn take_roomy_step(&mut self) -> Result<(), Fault> {
        // Rows that are written again and again fill the journal and not the memtable.
        let bytes = self.database.active_size().memory_bytes().max(2 * self.journal.bytes());
        if bytes >= self.upkeep.memtable_bytes_max {
            while self.database.has_sealed() {
                self.tend_workers()?;
                self.sync_guard_if_due()?;
                std::thread::sleep(WORKER_POLL_INTERVAL);
            }
            self.seal();
        }
        self.tend_workers()?;
        Ok(self.journal.extend_ahead()?)
    }

    /// Collects the jobs that have ended, and starts those that are due.
    fn tend_workers(&mut self) -> Result<(), Fault> {
        self.upkeep.is_compaction_due |= self.upkeep.flusher.poll()?;
        self.upkeep.is_compaction_due |= self.upkeep.compactor.poll()?;
        if self.upkeep.flusher.is_idle() && self.database.has_sealed() && self.has_room_on_level_0() {
            let database = self.database.clone();
            self.upkeep.flusher.start(move || database.flush().map(|()| true))?;
        }
        if self.upkeep.compactor.is_idle() && self.upkeep.is_compaction_due {
            self.prepare_compaction()?;
            self.upkeep.is_compaction_due = false;
            let database = self.database.clone();
            self.upkeep.compactor.start(move || database.tables().compact_once(TABLE_BYTES))?;
        }
        Ok(())
    }

    fn prepare_compaction(&mut self) -> Result<(), Fault> {
        if self.database.tables().needs_partitions() {
            self.upkeep.stop_workers()?;
            self.database.tables().reopen()?;
        }
        Ok(())
    }

    fn has_room_on_level_0(&self) -> bool {
        self.database.tables().shape().level_0_run_count < LEVEL_0_RUNS_MAX
    }

    /// Begins a new memtable and the journal's other file, whose commits must all be in tables.
    pub fn seal(&mut self) {
        self.database.seal();
        self.journal.change_sides();
    }

    fn take_tight_step(&mut self) -> Result<(), Fault> {
        let step_bytes = self.usage.step_bytes();
        if self.upkeep.is_compaction_due && self.usage.free_bytes >= self.usage.working_bytes() / 2 {
            self.prepare_compaction()?;
            self.upkeep.is_compaction_due = self.database.tables().compact_once(step_bytes)?;
        } else if (self.database.has_sealed() || self.journal.bytes() >= step_bytes) && self.checkpoint()? {
            self.upkeep.is_compaction_due = true;
        } else if self.space().is_low {
            self.reclaim()?;
        }
        if !self.database.has_sealed() {
            self.journal.shorten_spare(step_bytes)?;
        }
        self.measure()
    }

    /// Moves the oldest memtable into a table, if there is room.
    fn checkpoint(&mut self) -> Result<bool, Fault> {
        let needed = self.database.next_flush_bytes() + self.usage.step_bytes();
        if self.usage.free_bytes < needed || !self.has_room_on_level_0() {
            return Ok(false);
        }
        if !self.database.has_sealed() {
            self.seal();
        }
        self.database.flush()?;
        Ok(true)
    }

    /// Rewrites the tables if a fifth of them is dead and the rest fits. Ordinary compactions are
    /// driven by growth, which has stopped, so they would leave removed rows in place.
    fn reclaim(&mut self) -> Result<(), Fault> {
        let start = Instant::now();
        let step_bytes = self.usage.step_bytes();
        let state = Some((self.header.commit, self.usage.free_bytes / step_bytes));
        if start < self.upkeep.reclaim_after || self.upkeep.searched_at == state {
            return Ok(());
        }
        let tables_bytes = self.database.tables().shape().bytes;
        let room = self.usage.free_bytes.saturating_sub(self.journal.bytes() + step_bytes);
        if tables_bytes >= step_bytes && self.database.fits_in(room.min(tables_bytes / 5 * 4))? {
            if self.journal.bytes() > 0 {
                self.checkpoint()?;
            }
            self.prepare_compaction()?;
            self.database.tables().compact_all(step_bytes)?;
        }
        self.upkeep.searched_at = state;
        self.upkeep.reclaim_after = Instant::now() + RECLAIM_PAUSE.max(start.elapsed() * 9);
        Ok(())
    }
}
