//! The write-ahead log: two files that take turns, one for each memtable. [`super::record`] has their format.
//!
//! A sync that must allocate a block also commits the file system's journal, which doubles its cost. So a file gets its
//! blocks ahead of the commits, and keeps them from one turn to the next. Writes are of whole blocks, since a part of
//! one that has left the page cache would have to be read first.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::Advice;

use super::fjall_journal;
use super::record::{Chain, Header};
use crate::engine::{Change, GROUP_BYTES_MAX};

pub const BLOCK_BYTES: usize = 4096;
/// A file grows in steps of this size.
pub const STEP_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    A,
    B,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::A, Self::B];

    fn other(self) -> Self {
        match self {
            Self::A => Self::B,
            Self::B => Self::A,
        }
    }
}

/// Where the next commit goes.
#[derive(Clone, Copy)]
pub struct Position {
    pub side: Side,
    pub chain: Chain,
}

pub struct Journal {
    active: Segment,
    spare: Segment,
    chain: Chain,
    /// Between commits, the part of the last block that is in use.
    buffer: Vec<u8>,
    fjall_files: Vec<PathBuf>,
}

struct Segment {
    file: File,
    length: u64,
}

impl Segment {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        // Reading ahead during recovery has left huge pages in the cache, which every small write would walk.
        rustix::fs::fadvise(&file, 0, None, Advice::DontNeed)?;
        rustix::fs::fadvise(&file, 0, None, Advice::Random)?;
        Ok(Self { length: file.metadata()?.len(), file })
    }

    fn extend(&mut self) -> io::Result<()> {
        self.file.write_all_at(&vec![0; STEP_BYTES as usize], self.length)?;
        self.length += STEP_BYTES;
        Ok(())
    }
}

impl Journal {
    pub fn exists(database: &Path) -> io::Result<bool> {
        Ok(path(database, Side::A).try_exists()? && path(database, Side::B).try_exists()?)
    }

    /// Opens or creates the files. Without a position, neither may hold a commit that the tables lack.
    pub fn open(database: &Path, position: Option<Position>) -> io::Result<Self> {
        let Position { side, chain } = position.unwrap_or(Position { side: Side::A, chain: new_chain() });
        let (active, spare) =
            (Segment::open(&path(database, side))?, Segment::open(&path(database, side.other()))?);
        File::open(database)?.sync_all()?;
        let mut buffer = vec![0; chain.end as usize % BLOCK_BYTES];
        let start = chain.end - buffer.len() as u64;
        active.file.read_exact_at(&mut buffer, start)?;
        Ok(Self { active, spare, chain, buffer, fjall_files: fjall_journal::list(database)? })
    }

    /// The length of the commits in the active file.
    pub fn bytes(&self) -> u64 {
        self.chain.end
    }

    /// The length of the blocks that the active file has ready for further commits.
    pub fn room_bytes(&self) -> u64 {
        self.active.length.saturating_sub(self.chain.end)
    }

    /// Makes a commit durable. After a failure, the next call writes over what this one has left.
    pub fn append(&mut self, header: Header, changes: &[&Change]) -> io::Result<()> {
        let kept = self.buffer.len();
        let used = kept + self.chain.bytes_for(changes);
        self.buffer.resize(used.next_multiple_of(BLOCK_BYTES), 0);
        let chain = self.chain.append(header, changes, &mut self.buffer[kept..used]);
        if let Err(error) = self.write_buffer(self.chain.end - kept as u64) {
            self.buffer.truncate(kept);
            return Err(error);
        }
        self.chain = chain;
        self.buffer.truncate(used);
        self.buffer.drain(..used - used % BLOCK_BYTES);
        self.buffer.shrink_to(2 * GROUP_BYTES_MAX);
        Ok(())
    }

    fn write_buffer(&mut self, offset: u64) -> io::Result<()> {
        while self.active.length < offset + self.buffer.len() as u64 {
            self.active.extend()?;
        }
        self.active.file.write_all_at(&self.buffer, offset)?;
        self.active.file.sync_data()
    }

    /// Gives the active file more blocks if it will soon need them.
    pub fn extend_ahead(&mut self) -> io::Result<()> {
        if self.room_bytes() < STEP_BYTES / 2 {
            self.active.extend()?;
            self.active.file.sync_data()?;
        }
        Ok(())
    }

    /// Goes on at the start of the spare file, whose commits must all be in tables.
    pub fn change_sides(&mut self) {
        std::mem::swap(&mut self.active, &mut self.spare);
        self.chain = new_chain();
        self.buffer.clear();
    }

    /// Gives up the spare file's blocks beyond `bytes`. Its commits must all be in tables.
    pub fn shorten_spare(&mut self, bytes: u64) -> io::Result<()> {
        let length = bytes.next_multiple_of(STEP_BYTES);
        if self.spare.length > length {
            self.spare.file.set_len(length)?;
            self.spare.length = length;
        }
        Ok(())
    }

    /// Removes the journals of an older format, whose commits must all be in tables.
    pub fn remove_fjall_files(&mut self) -> io::Result<()> {
        self.fjall_files.drain(..).try_for_each(std::fs::remove_file)
    }
}

pub fn path(database: &Path, side: Side) -> PathBuf {
    database.join(match side {
        Side::A => "journal-a",
        Side::B => "journal-b",
    })
}

fn new_chain() -> Chain {
    Chain::begin(rand::random())
}
