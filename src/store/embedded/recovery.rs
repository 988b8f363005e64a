//! A start: the commits that the tables lack are read from the journals, and checked against the guard.
//!
//! A journal ends at its first record that is not intact, which may be a torn write or damage. It is damage if a later
//! commit is found, or if the guard says that one was acknowledged. Then no journal is changed.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::database::{Database, Memtables};
use super::journal::{self, Position, Side};
use super::memtable::Memtable;
use super::record::{self, Commit, Header};
use super::tables::Tables;
use super::{Fault, fjall_journal};
use crate::READABLE_VERSIONS;

pub struct Recovered {
    pub database: Database,
    /// The header of the last commit.
    pub header: Header,
    /// Where the last commit ends, unless it is in the tables or in one of fjall's journals.
    pub position: Option<Position>,
}

/// The commits so far.
struct Replay {
    header: Header,
    /// The file that the last one was read from, and where in it that ends.
    last_place: Option<(PathBuf, u64)>,
}

impl Replay {
    /// Applies the commit unless it is an earlier one, and says whether it has.
    fn take(&mut self, commit: &Commit, (path, end): (&Path, u64), to: &Memtable) -> Result<bool, Fault> {
        let (last, number) = (self.header.commit, commit.header.commit);
        if number <= last {
            return Ok(false);
        }
        check_version(commit.header)?;
        if number != last + 1 {
            return Err(Fault::Damaged(format!("its journals skip from commit {last} to {number}")));
        }
        to.apply(commit.header, commit.changes());
        *self = Self { header: commit.header, last_place: Some((path.into(), end)) };
        Ok(true)
    }

    fn check_reaches(&self, acknowledged: u64) -> Result<(), Fault> {
        if self.header.commit >= acknowledged {
            return Ok(());
        }
        let mut fault = format!(
            "commits up to {acknowledged} were acknowledged, but its database ends at commit {}",
            self.header.commit
        );
        if let Some((path, end)) = &self.last_place {
            fault += &format!(", at byte {end} of {}", path.file_name().unwrap_or_default().display());
        }
        Err(Fault::Damaged(fault))
    }
}

pub fn recover(path: &Path, cache_bytes: u64, acknowledged: u64) -> Result<Recovered, Fault> {
    let tables = Tables::open(path, cache_bytes)?;
    let flushed = tables.header()?;
    flushed.map(check_version).transpose()?;
    let mut replay = Replay { header: flushed.unwrap_or_default(), last_place: None };
    let (sealed, active) = (Memtable::default(), Memtable::default());

    for path in fjall_journal::list(path)? {
        for (commit, end) in fjall_journal::read_all(&read(&path)?) {
            replay.take(&commit, (&path, end), &sealed)?;
        }
    }
    let mut files = Vec::new();
    for side in Side::BOTH {
        let contents = read(&journal::path(path, side))?;
        let first = record::read_all(&contents).next().map(|(first, _)| first.header.commit);
        files.push((first, side, contents));
    }
    files.sort_by_key(|&(first, ..)| first);
    let (mut position, mut has_sealed) = (None, replay.last_place.is_some());
    for (index, (_, side, contents)) in files.iter().enumerate() {
        let (path, is_older) = (journal::path(path, *side), index == 0);
        for (commit, chain) in record::read_all(contents) {
            if replay.take(&commit, (&path, chain.end), if is_older { &sealed } else { &active })? {
                has_sealed |= is_older;
                position = Some(Position { side: *side, chain });
            }
        }
    }
    replay.check_reaches(acknowledged)?;
    active.apply(replay.header, std::iter::empty());
    let memtables = Memtables { active: Arc::new(active), sealed: has_sealed.then(|| Arc::new(sealed)) };
    Ok(Recovered { database: Database::new(memtables, tables), header: replay.header, position })
}

/// Whether the database shows any sign of a commit after `number`. It may be half made.
pub fn has_commits_after(database: &Path, number: u64) -> Result<bool, Fault> {
    let is_later = |commit: &Commit| commit.header.commit > number;
    for path in fjall_journal::list(database)? {
        if fjall_journal::read_all(&read(&path)?).any(|(commit, _)| is_later(&commit)) {
            return Ok(true);
        }
    }
    for side in Side::BOTH {
        if record::read_all(&read(&journal::path(database, side))?).any(|(commit, _)| is_later(&commit)) {
            return Ok(true);
        }
    }
    Tables::have_rows(database)
}

fn check_version(header: Header) -> Result<(), Fault> {
    if READABLE_VERSIONS.contains(&header.version) { Ok(()) } else { Err(Fault::OtherFormat(header.version)) }
}

/// Reads a journal, which is empty if it is missing. It is synced first: a killed server may have left a commit in the
/// page cache, and later ones will rest on that.
fn read(path: &Path) -> Result<Vec<u8>, Fault> {
    let mut contents = Vec::new();
    if path.try_exists()? {
        let mut file = File::open(path)?;
        file.sync_data()?;
        file.read_to_end(&mut contents)?;
    }
    Ok(contents)
}
