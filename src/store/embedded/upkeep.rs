//! Housekeeping between commits.
//!
//! With room to spare, fjall's workers flush and compact, and its journal grows to 64 MB before
//! it is replaced. When space is tight, a worker that met a full disk would poison the database,
//! so there are none: the committer takes small steps itself, each only if it should fit, and one
//! that fails all the same is just put off. With no space at all only the journal grows.

use std::time::{Duration, Instant};

use super::Fault;
use super::database::Mode;
use super::space::Usage;
use super::writer::Writer;

/// fjall's workers want room for two journals and a few compactions. The gap between the two
/// bounds keeps the mode from flapping, since each change reopens the database.
const TIGHT_BELOW_BYTES: u64 = 512 << 20;
const ROOMY_ABOVE_BYTES: u64 = 768 << 20;
/// How long the workers stay away after a failure. statvfs does not show a quota, and fjall does
/// not say why a worker died; doing its work here brings out the real error.
const TIGHT_AFTER_FAILURE: Duration = Duration::from_secs(60);
const WORKER_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// The pause after a step ran out of space.
const NO_SPACE_PAUSE: Duration = Duration::from_secs(5);
/// The least pause between searches for dead rows, which may take a tenth of the time.
const RECLAIM_PAUSE: Duration = Duration::from_secs(1);

pub struct Upkeep {
    is_compaction_due: bool,
    paused_until: Instant,
    tight_until: Instant,
    reclaim_after: Instant,
    /// The last commit and the free steps of space at the last search for dead rows.
    searched_at: Option<(u64, u64)>,
}

impl Upkeep {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            is_compaction_due: true,
            paused_until: now,
            tight_until: now,
            reclaim_after: now,
            searched_at: None,
        }
    }
}

impl Mode {
    pub fn next(self, usage: Usage) -> Self {
        match usage.free_bytes {
            ..TIGHT_BELOW_BYTES => Self::Tight,
            ROOMY_ABOVE_BYTES.. => Self::Roomy,
            _ => self,
        }
    }
}

impl Writer {
    pub fn maintain(&mut self) -> Result<(), Fault> {
        self.sync_guard_if_due()?;
        self.measure()?;
        if Instant::now() < self.upkeep.paused_until {
            return Ok(());
        }
        match self.take_step() {
            Ok(()) => return Ok(()),
            Err(Fault::Poisoned) => {}
            Err(fault) if fault.is_no_space() => {}
            Err(fault) => return Err(fault),
        }
        // Reopening deletes what the step left half written.
        self.with_ballast(0, Self::reopen_after_failure)?;
        self.upkeep.paused_until = Instant::now() + NO_SPACE_PAUSE;
        self.measure()
    }

    pub fn reopen_after_failure(&mut self) -> Result<(), Fault> {
        tracing::warn!(
            self.usage.free_bytes,
            "a write to the metadata store failed, likely for lack of space; reopening it"
        );
        self.upkeep.tight_until = Instant::now() + TIGHT_AFTER_FAILURE;
        self.upkeep.is_compaction_due = true;
        self.reopen(Mode::Tight)
    }

    fn take_step(&mut self) -> Result<(), Fault> {
        let mode =
            if Instant::now() < self.upkeep.tight_until { Mode::Tight } else { self.mode.next(self.usage) };
        if mode != self.mode {
            self.upkeep.is_compaction_due = true;
            self.reopen(mode)?;
        }
        if self.ballast.missing_bytes(self.usage) > 0 {
            self.ballast.restore(self.usage)?;
            self.measure()?;
        }
        match mode {
            Mode::Roomy => self.take_roomy_step(),
            Mode::Tight => self.take_tight_step(),
        }
    }

    fn take_roomy_step(&mut self) -> Result<(), Fault> {
        if self.database.is_memtable_full()? {
            while !self.database.try_seal_memtable()? {
                self.sync_guard_if_due()?;
                std::thread::sleep(WORKER_POLL_INTERVAL);
            }
        }
        Ok(self.journal.zero_ahead()?)
    }

    fn take_tight_step(&mut self) -> Result<(), Fault> {
        let step_bytes = self.usage.step_bytes();
        if self.upkeep.is_compaction_due && self.usage.free_bytes >= self.usage.working_bytes() / 2 {
            self.upkeep.is_compaction_due = self.database.compact_once(step_bytes)?;
            if self.upkeep.is_compaction_due {
                self.reopen(Mode::Tight)?;
            }
        } else if self.journal.bytes() >= step_bytes && self.checkpoint()? {
            self.upkeep.is_compaction_due = true;
        } else if self.space()?.is_low {
            self.reclaim()?;
        }
        self.measure()
    }

    /// Moves the journal's contents into a table and empties it, if there is room.
    fn checkpoint(&mut self) -> Result<bool, Fault> {
        let needed = self.database.unflushed_bytes()? + self.usage.step_bytes();
        if self.usage.free_bytes < needed || !self.database.try_flush()? {
            return Ok(false);
        }
        // Readers get the database back even if the new journal cannot be made.
        self.database.reopen(Mode::Tight, || Ok(self.journal.start_afresh()))??;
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
        let tables_bytes = self.database.tables_bytes()?;
        let room = self.usage.free_bytes.saturating_sub(self.journal.bytes() + step_bytes);
        if tables_bytes >= step_bytes && self.database.fits_in(room.min(tables_bytes / 5 * 4))? {
            if self.journal.bytes() > 0 {
                self.checkpoint()?;
            }
            self.database.compact_all(step_bytes)?;
            self.reopen(Mode::Tight)?;
        }
        self.upkeep.searched_at = state;
        self.upkeep.reclaim_after = Instant::now() + RECLAIM_PAUSE.max(start.elapsed() * 9);
        Ok(())
    }
}
