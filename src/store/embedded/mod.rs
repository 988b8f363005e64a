//! The embedded engine: a journal and a log-structured merge tree in a directory.
//!
//! A commit is one synced write to the [`journal`], and an update of the [`memtable`]. Full memtables become
//! [`tables`] in the background, so a row that every commit changes reaches those once for each. The rest of this module
//! is about two hazards:
//! - A damaged journal block looks like the end of the journal. [`guard`] records how far commits went, and
//!   [`recovery`] checks that.
//! - Flushes and compactions need room, and removals need both to make any. [`space`] keeps room aside, and [`upkeep`]
//!   works in small steps when that is short.

mod database;
mod directory;
mod fjall_journal;
mod guard;
mod journal;
mod memtable;
mod record;
mod recovery;
mod space;
mod tables;
#[cfg(test)]
mod tests;
mod upkeep;
mod worker;
mod writer;

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use database::Database;
use fanfs_control::CommitNumber;
use parking_lot::Mutex;
use space::{Measure, Usage};
use writer::Writer;

use super::StoreError;
use super::engine::{BACKLOG_BYTES_MAX, Change, Distance, Engine, Generation, Row, Space};

pub struct Embedded {
    database: Arc<Database>,
    writer: Mutex<Writer>,
}

impl Embedded {
    pub fn open(directory: &Path, memory_bytes: u64) -> Result<Self, StoreError> {
        Self::open_measured(directory, memory_bytes, Box::new(Usage::of))
    }

    fn open_measured(directory: &Path, memory_bytes: u64, measure: Measure) -> Result<Self, StoreError> {
        let writer = Writer::open(directory, memory_bytes, measure)?;
        Ok(Self { database: writer.database.clone(), writer: Mutex::new(writer) })
    }
}

impl Engine for Embedded {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.database.get(key).map_err(|fault| StoreError::failed("read", fault))
    }

    fn scan(&self, prefix: &[u8], from: &[u8], limit: usize) -> Result<Vec<Row>, StoreError> {
        let rows = self.database.walk(prefix, from).and_then(|rows| rows.take(limit).collect());
        rows.map_err(|fault| StoreError::failed("read", fault))
    }

    fn distance(&self) -> Distance {
        Distance::Local
    }

    fn take_generation(&self) -> Result<Generation, StoreError> {
        // The directory's lock keeps other processes out, so the generation can wait for the next commit
        // to be written, and a start needs no space.
        let mut writer = self.writer.lock();
        writer.header.generation.0 += 1;
        Ok(writer.header.generation)
    }

    fn commit(&self, generation: Generation, changes: &[&Change]) -> Result<(), StoreError> {
        let mut writer = self.writer.lock();
        if generation != writer.header.generation {
            return Err(StoreError::Fenced);
        }
        writer.commit(changes).map_err(|fault| writer.directory.error("commit to", fault))
    }

    fn space(&self) -> Result<Space, StoreError> {
        Ok(self.writer.lock().space())
    }

    fn maintain(&self) -> Result<(), StoreError> {
        let mut writer = self.writer.lock();
        writer.maintain().map_err(|fault| writer.directory.error("maintain", fault))
    }

    fn last_commit(&self) -> Option<CommitNumber> {
        Some(CommitNumber(self.writer.lock().header.commit))
    }

    fn backlog_bytes_max(&self) -> usize {
        BACKLOG_BYTES_MAX.min(self.writer.lock().usage.working_bytes() as usize / 8)
    }
}

/// What went wrong, before [`directory::Directory::error`] says where.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("a flush or compaction in the background failed: {0}")]
    Background(Box<Fault>),
    #[error("the database is closed")]
    Closed,
    #[error("{0}")]
    Damaged(String),
    #[error("its format version is {0}")]
    OtherFormat(u32),
    #[error(transparent)]
    Tree(lsm_tree::Error),
}

impl Fault {
    fn is_no_space(&self) -> bool {
        use std::io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io(error) if matches!(error.kind(), StorageFull | QuotaExceeded))
    }
}

impl From<lsm_tree::Error> for Fault {
    fn from(error: lsm_tree::Error) -> Self {
        match error {
            lsm_tree::Error::Io(error) => Self::Io(error),
            other => Self::Tree(other),
        }
    }
}

impl From<rustix::io::Errno> for Fault {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}
