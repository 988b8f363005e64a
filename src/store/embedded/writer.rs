//! Opening the store and committing to it, on a full disk too.

use std::path::Path;
use std::time::{Duration, Instant};

use super::database::{Database, Header, Mode};
use super::directory::{self, BALLAST, DATABASE, Directory, GUARD};
use super::guard::{Guard, Mark};
use super::journal::{self, Journal};
use super::space::{Ballast, Measure, Usage};
use super::upkeep::Upkeep;
use super::{Fault, StoreError};
use crate::engine::{Change, Generation, Space};
use crate::{FORMAT_VERSION, READABLE_VERSIONS};

/// How long a commit waits for space once the ballast is gone, before the store fails.
const FULL_DISK_TIMEOUT: Duration = Duration::from_secs(10);
const FULL_DISK_RETRY_INTERVAL: Duration = Duration::from_millis(200);

pub struct Writer {
    pub database: Database,
    pub mode: Mode,
    /// The header of the last commit, with the current generation.
    pub header: Header,
    pub journal: Journal,
    pub ballast: Ballast,
    pub upkeep: Upkeep,
    /// The disk's usage, as last measured.
    pub usage: Usage,
    measure: Measure,
    guard: Guard,
    mark: Mark,
    /// The directory comes last, so that the lock outlives the other files.
    pub directory: Directory,
}

impl Writer {
    pub fn open(path: &Path, memory_bytes: u64, measure: Measure) -> Result<Self, StoreError> {
        Self::open_locked(Directory::lock(path)?, memory_bytes, measure)
            .map_err(|fault| directory::explain(path, "open", fault))
    }

    fn open_locked(directory: Directory, memory_bytes: u64, measure: Measure) -> Result<Self, Fault> {
        let database = Database::closed(&directory.path.join(DATABASE), memory_bytes);
        let usage = measure(&directory.path)?;
        let mode = Mode::Roomy.next(usage);
        let (guard, mark) = open_guard(&directory, &database)?;
        let (journal, header) = if mark.commit == 0 {
            create(&database, mode)?
        } else {
            recover(&database, mode, mark, u64::MAX)?
        };
        let mut writer = Self {
            ballast: Ballast::open(&directory.path.join(BALLAST))?,
            upkeep: Upkeep::new(),
            database,
            mode,
            header,
            journal,
            usage,
            measure,
            guard,
            mark,
            directory,
        };
        if mark.commit == 0 {
            writer.commit(&[])?;
            writer.directory.sync()?;
            // Both slots, so that losing one can never make the store look unfinished.
            writer.sync_guard()?;
            writer.sync_guard()?;
        }
        Ok(writer)
    }

    pub fn commit(&mut self, changes: &[&Change]) -> Result<(), Fault> {
        let header = Header { commit: self.header.commit + 1, ..self.header };
        let bytes = journal::batch_bytes(changes);
        let mut is_poisoned = false;
        self.with_ballast(bytes, |writer| {
            loop {
                if is_poisoned {
                    writer.reopen_after_failure()?;
                    is_poisoned = false;
                }
                if writer.mode == Mode::Tight {
                    writer.journal.claim(bytes)?;
                }
                is_poisoned = true;
                match writer.database.commit(header, changes) {
                    Err(Fault::Poisoned) => continue,
                    result => return result,
                }
            }
        })?;
        self.header = header;
        self.mark = Mark { commit: header.commit, journal: self.journal.advance(bytes)? };
        self.with_ballast(0, |writer| Ok(writer.guard.write(writer.mark)?))
    }

    /// Closes and opens fjall. A batch whose commit failed is cut from the journal even if it
    /// looks whole, since after a failed sync the page cache proves nothing about the disk.
    pub fn reopen(&mut self, mode: Mode) -> Result<(), Fault> {
        (self.journal, _) = recover(&self.database, mode, self.mark, self.header.commit)?;
        self.mode = mode;
        Ok(())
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
            Ok(writer.guard.write(writer.mark).and_then(|()| writer.guard.sync())?)
        })
    }

    pub fn measure(&mut self) -> Result<(), Fault> {
        self.usage = (self.measure)(&self.directory.path)?;
        Ok(())
    }

    pub fn space(&self) -> Result<Space, Fault> {
        let usage = self.usage;
        let needed = usage.reserve_bytes(self.database.tables_bytes()?) + self.ballast.missing_bytes(usage);
        Ok(Space { free_bytes: usage.free_bytes, is_low: usage.free_bytes < needed })
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.database.close();
    }
}

/// The guard is made first and says "commit 0" until the database is whole. So a crash while
/// creating the store is told apart from the loss of either.
fn open_guard(directory: &Directory, database: &Database) -> Result<(Guard, Mark), Fault> {
    let path = directory.path.join(GUARD);
    let has_database = database.path.try_exists()?;
    let has_guard = path.try_exists()? && path.metadata()?.len() > 0;
    if !has_guard {
        if has_database {
            return Err(Fault::Damaged("its guard file is missing or empty".into()));
        }
        let guard = Guard::create(&path)?;
        directory.sync()?;
        return Ok((guard, Mark::default()));
    }
    let (guard, mark) = Guard::open(&path)?;
    if mark.commit > 0 && !database.path.join("version").try_exists()? {
        return Err(Fault::Damaged("its database is missing".into()));
    }
    Ok((guard, mark))
}

fn create(database: &Database, mode: Mode) -> Result<(Journal, Header), Fault> {
    if database.path.try_exists()? {
        // Creating a store takes one commit. More means that the guard belongs to another.
        if journal::has_commits_after(&database.path, 1)? {
            return Err(Fault::Damaged("its guard file is older than its database".into()));
        }
        std::fs::remove_dir_all(&database.path)?;
    }
    database.reopen(mode, || Ok(()))?;
    let header = Header { version: FORMAT_VERSION, generation: Generation::default(), commit: 0 };
    Ok((Journal::follow(&database.path, 0, 0)?, header))
}

fn recover(database: &Database, mode: Mode, mark: Mark, commit_max: u64) -> Result<(Journal, Header), Fault> {
    let journal = database.reopen(mode, || Journal::recover(&database.path, mark, commit_max))?;
    match database.header()? {
        Some(header) if !READABLE_VERSIONS.contains(&header.version) => {
            Err(Fault::OtherFormat(header.version))
        }
        Some(header) if header.commit >= mark.commit => {
            Ok((journal, Header { version: FORMAT_VERSION, ..header }))
        }
        header => Err(Fault::Damaged(format!(
            "commits up to {} were acknowledged, but its database ends at commit {}",
            mark.commit,
            header.map_or(0, |header| header.commit)
        ))),
    }
}
