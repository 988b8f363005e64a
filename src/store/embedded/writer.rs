//! Opening the store and committing to it, on a full disk too.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::database::Database;
use super::directory::{self, BALLAST, DATABASE, Directory, GUARD};
use super::guard::Guard;
use super::journal::{self, Journal};
use super::record::Header;
use super::recovery::{self, Recovered};
use super::space::{Ballast, Measure, Usage};
use super::tables::Tables;
use super::upkeep::Upkeep;
use super::{Fault, StoreError};
use crate::FORMAT_VERSION;
use crate::engine::{Change, Space};

/// How long a commit waits for space once the ballast is gone, before the store fails.
const FULL_DISK_TIMEOUT: Duration = Duration::from_secs(10);
const FULL_DISK_RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// Each of the two memtables gets this share of the engine's memory, within the two bounds. The rest caches blocks.
const MEMTABLES_PER_BUDGET: u64 = 4;
const MEMTABLE_BYTES_MIN: u64 = 256 << 10;
const MEMTABLE_BYTES_MAX: u64 = 64 << 20;

pub struct Writer {
    pub upkeep: Upkeep,
    pub database: Arc<Database>,
    /// The header of the last commit, with the current generation.
    pub header: Header,
    pub journal: Journal,
    pub ballast: Ballast,
    /// The disk's usage, as last measured.
    pub usage: Usage,
    measure: Measure,
    guard: Guard,
    /// The directory comes last, so that the lock outlives the workers and the other files.
    pub directory: Directory,
}

impl Writer {
    pub fn open(path: &Path, memory_bytes: u64, measure: Measure) -> Result<Self, StoreError> {
        Self::open_locked(Directory::lock(path)?, memory_bytes, measure)
            .map_err(|fault| directory::explain(path, "open", fault))
    }

    fn open_locked(directory: Directory, memory_bytes: u64, measure: Measure) -> Result<Self, Fault> {
        let path = directory.path.join(DATABASE);
        let usage = measure(&directory.path)?;
        let (guard, acknowledged) = open_guard(&directory, &path)?;
        if acknowledged == 0 {
            remove_unfinished(&path)?;
        } else if !Tables::exist(&path)? {
            return Err(Fault::Damaged("its database is missing".into()));
        } else if !guard.has_older_format() && !Journal::exists(&path)? {
            return Err(Fault::Damaged("its journal is missing".into()));
        }
        let memtable_bytes =
            (memory_bytes / MEMTABLES_PER_BUDGET).clamp(MEMTABLE_BYTES_MIN, MEMTABLE_BYTES_MAX);
        let cache_bytes = memory_bytes.saturating_sub(2 * memtable_bytes);
        let Recovered { database, header, position } = recovery::recover(&path, cache_bytes, acknowledged)?;
        let mut ballast = Ballast::open(&directory.path.join(BALLAST))?;
        // A store of an older format gets two empty files here, which can take a block.
        let journal = loop {
            match Journal::open(&path, position).map_err(Fault::from) {
                Err(fault) if fault.is_no_space() && ballast.release(journal::STEP_BYTES)? => {}
                outcome => break outcome?,
            }
        };
        let mut writer = Self {
            upkeep: Upkeep::new(usage, memtable_bytes),
            database: Arc::new(database),
            header: Header { version: FORMAT_VERSION, ..header },
            journal,
            ballast,
            usage,
            measure,
            guard,
            directory,
        };
        if acknowledged == 0 {
            writer.directory.sync()?;
            writer.commit(&[])?;
            // Both slots, so that losing one can never make the store look unfinished.
            writer.sync_guard()?;
            writer.sync_guard()?;
        }
        Ok(writer)
    }

    pub fn has_older_format(&self) -> bool {
        self.guard.has_older_format()
    }

    pub fn commit(&mut self, changes: &[&Change]) -> Result<(), Fault> {
        // An older release would not look in the journal, so both slots must refuse it first.
        while self.has_older_format() {
            self.sync_guard()?;
        }
        let header = Header { commit: self.header.commit + 1, ..self.header };
        let bytes = changes.iter().map(|change| change.bytes() as u64).sum();
        self.with_ballast(bytes, |writer| Ok(writer.journal.append(header, changes)?))?;
        self.header = header;
        self.database.apply(header, changes);
        self.with_ballast(0, |writer| Ok(writer.guard.write(header.commit)?))
    }

    /// Repeats `attempt`, which needs about `bytes`, with more space until it has enough.
    pub fn with_ballast(
        &mut self,
        bytes: u64,
        mut attempt: impl FnMut(&mut Self) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let deadline = Instant::now() + FULL_DISK_TIMEOUT;
        loop {
            match attempt(self) {
                Err(fault) if fault.is_no_space() => {
                    if !self.ballast.release(bytes.max(journal::STEP_BYTES))? {
                        if Instant::now() >= deadline {
                            return Err(fault);
                        }
                        std::thread::sleep(FULL_DISK_RETRY_INTERVAL);
                    }
                }
                result => return result,
            }
        }
    }

    pub fn sync_guard_if_due(&mut self) -> Result<(), Fault> {
        if self.guard.is_sync_due() { self.sync_guard() } else { Ok(()) }
    }

    fn sync_guard(&mut self) -> Result<(), Fault> {
        // A failed sync may drop the page, so each attempt writes it again.
        self.with_ballast(0, |writer| {
            Ok(writer.guard.write(writer.header.commit).and_then(|()| writer.guard.sync())?)
        })
    }

    pub fn measure(&mut self) -> Result<(), Fault> {
        self.usage = (self.measure)(&self.directory.path)?;
        Ok(())
    }

    pub fn space(&self) -> Space {
        let (usage, tables_bytes) = (self.usage, self.database.tables().shape().bytes);
        let needed = usage.reserve_bytes(tables_bytes) + self.ballast.missing_bytes(usage);
        Space { free_bytes: usage.free_bytes, is_low: usage.free_bytes < needed }
    }
}

/// Gives the guard and the last commit that it knows. The guard is made first and says "commit 0" until the database
/// is whole. So a crash while creating the store is told apart from the loss of either.
fn open_guard(directory: &Directory, database: &Path) -> Result<(Guard, u64), Fault> {
    let path = directory.path.join(GUARD);
    if path.try_exists()? && path.metadata()?.len() > 0 {
        return Guard::open(&path);
    }
    if database.try_exists()? {
        return Err(Fault::Damaged("its guard file is missing or empty".into()));
    }
    let guard = Guard::create(&path)?;
    directory.sync()?;
    Ok((guard, 0))
}

fn remove_unfinished(database: &Path) -> Result<(), Fault> {
    if database.try_exists()? {
        // Creating a store takes one commit. More means that the guard belongs to another.
        if recovery::has_commits_after(database, 1)? {
            return Err(Fault::Damaged("its guard file is older than its database".into()));
        }
        std::fs::remove_dir_all(database)?;
    }
    Ok(())
}
