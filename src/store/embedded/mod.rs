//! The embedded engine: fjall in a directory.
//!
//! fjall alone falls short in two ways, and most of this module is about them:
//! - It takes a damaged journal block for the end of the journal, and drops every later commit
//!   without a word. [`guard`] records how far commits went, and [`journal`] checks that first.
//! - It needs hundreds of megabytes to work in, and stops for good at the first failed write.
//!   [`space`] keeps room aside, and [`upkeep`] does fjall's housekeeping when room is short.

mod database;
mod directory;
mod guard;
mod journal;
mod space;
#[cfg(test)]
mod tests;
mod upkeep;
mod writer;

use std::path::Path;

use bytes::Bytes;
use database::Database;
use fanfs_control::CommitNumber;
use parking_lot::Mutex;
use space::{Measure, Usage};
use writer::Writer;

use super::StoreError;
use super::engine::{BACKLOG_BYTES_MAX, Change, Distance, Engine, Generation, Row, Space};

pub struct Embedded {
    database: Database,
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
        self.database.scan(prefix, from, limit).map_err(|fault| StoreError::failed("read", fault))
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
        let writer = self.writer.lock();
        writer.space().map_err(|fault| writer.directory.error("measure", fault))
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
    #[error("a flush or compaction in the background failed")]
    Poisoned,
    #[error("the database is closed")]
    Closed,
    #[error("{0}")]
    Damaged(String),
    #[error("its format version is {0}")]
    OtherFormat(u32),
    #[error(transparent)]
    Fjall(fjall::Error),
}

impl Fault {
    fn is_no_space(&self) -> bool {
        use std::io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io(error) if matches!(error.kind(), StorageFull | QuotaExceeded))
    }
}

impl From<fjall::Error> for Fault {
    fn from(error: fjall::Error) -> Self {
        match error {
            fjall::Error::Io(error) | fjall::Error::Storage(fjall::LsmError::Io(error)) => Self::Io(error),
            fjall::Error::Poisoned => Self::Poisoned,
            other => Self::Fjall(other),
        }
    }
}

impl From<fjall::LsmError> for Fault {
    fn from(error: fjall::LsmError) -> Self {
        fjall::Error::from(error).into()
    }
}

impl From<rustix::io::Errno> for Fault {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}
