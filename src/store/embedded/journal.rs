//! fjall's journal files, seen from outside: checked before fjall may shorten them, and given
//! their blocks ahead of the commits.
//!
//! In fjall's format 3, `N.jnl` is a run of batches, all numbers little-endian:
//!
//! ```text
//! 1, item count u32, sequence u64
//! 2, kind u8, compression u8, keyspace u64, key length u16, length u32, stored length u32, key, value
//! ...
//! 3, XXH3 of the items u64, "FJL\x03"
//! ```

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Buf;
use rustix::fs::FallocateFlags;
use xxhash_rust::xxh3::xxh3_64;

use super::Fault;
use super::database::{HEADER_KEY, Header};
use super::guard::Mark;
use crate::engine::Change;

const START_BYTES: usize = 13;
const ITEM_HEAD_BYTES: usize = 21;
const END_BYTES: usize = 13;
/// Blocks are claimed or zeroed in steps of this size.
pub const STEP_BYTES: u64 = 256 << 10;

/// The journal that fjall is writing.
pub struct Journal {
    database: PathBuf,
    id: u64,
    file: File,
    /// Where the next batch goes, or after a rotation up to one batch further.
    end: u64,
    claimed_end: u64,
    zeroed_end: u64,
}

impl Journal {
    /// Checks that the journals hold every commit up to `mark` without a gap, and changes nothing
    /// if they do not. Then cuts off a torn batch, which fjall might refuse, and any commit after
    /// `commit_max`. fjall must be closed.
    pub fn recover(database: &Path, mark: Mark, commit_max: u64) -> Result<Self, Fault> {
        let ids = list(database)?;
        let Some(&active) = ids.last() else {
            return Err(Fault::Damaged("its journal is missing".into()));
        };
        let mut last_commit = None;
        let mut end = 0;
        for id in ids {
            let contents = std::fs::read(path(database, id))?;
            let mut rest = &contents[..];
            while let Some((commit, after)) = read_batch(rest).filter(|&(commit, _)| commit <= commit_max) {
                if let Some(last) = last_commit.filter(|&last| commit.checked_sub(1) != Some(last)) {
                    return Err(Fault::Damaged(format!("its journals skip from commit {last} to {commit}")));
                }
                (last_commit, rest) = (Some(commit), after);
            }
            end = (contents.len() - rest.len()) as u64;
            let is_short = mark.journal == Some(id) && last_commit < Some(mark.commit);
            let is_sealed_but_unreadable = id != active && end == 0 && !contents.is_empty();
            if is_short || is_sealed_but_unreadable {
                return Err(Fault::Damaged(format!(
                    "commits up to {} were acknowledged, but its journal {id}.jnl breaks off at byte {end}",
                    mark.commit
                )));
            }
        }
        let journal = Self::follow(database, active, end)?;
        journal.file.set_len(end)?;
        Ok(journal)
    }

    pub fn follow(database: &Path, id: u64, end: u64) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path(database, id))?;
        Ok(Self { database: database.into(), id, file, end, claimed_end: end, zeroed_end: end })
    }

    pub fn bytes(&self) -> u64 {
        self.end
    }

    /// Notes a committed batch. Returns its journal, unless fjall changed journals meanwhile.
    pub fn advance(&mut self, batch_bytes: u64) -> io::Result<Option<u64>> {
        let before = self.id;
        while path(&self.database, self.id + 1).try_exists()? {
            *self = Self::follow(&self.database, self.id + 1, 0)?;
        }
        self.end += batch_bytes;
        Ok((self.id == before).then_some(before))
    }

    /// Allocates room for a batch, so that a full disk shows here and does not poison fjall.
    pub fn claim(&mut self, batch_bytes: u64) -> Result<(), Fault> {
        if self.end + batch_bytes > self.claimed_end {
            let bytes = batch_bytes.max(STEP_BYTES);
            match rustix::fs::fallocate(&self.file, FallocateFlags::KEEP_SIZE, self.end, bytes) {
                Ok(()) | Err(rustix::io::Errno::OPNOTSUPP) => self.claimed_end = self.end + bytes,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// Writes zeros into the hole ahead of the commits. A sync that must allocate a block also
    /// commits the file system's journal, which doubles its cost; this pays that once a step.
    /// A journal that fjall has reopened is appended to and has no such hole.
    pub fn zero_ahead(&mut self) -> io::Result<()> {
        if self.end + STEP_BYTES / 2 <= self.zeroed_end {
            return Ok(());
        }
        let start = self.end.max(self.zeroed_end);
        self.zeroed_end = start + STEP_BYTES;
        let zeros = vec![0; STEP_BYTES as usize];
        let mut present = zeros.clone();
        // Only ever zeros over zeros, so that a miscounted `end` could not destroy a commit.
        if self.file.read_at(&mut present, start)? == zeros.len() && present == zeros {
            self.file.write_all_at(&zeros, start)?;
        }
        Ok(())
    }

    /// Replaces all journals with an empty one. fjall must be closed, with everything in tables.
    pub fn start_afresh(&mut self) -> io::Result<()> {
        let directory = File::open(&self.database)?;
        let old = list(&self.database)?;
        let id = old.last().map_or(0, |last| last + 1);
        File::create_new(path(&self.database, id))?;
        *self = Self::follow(&self.database, id, 0)?;
        // Oldest first and one at a time, so that a crash leaves no gap.
        for id in old {
            directory.sync_all()?;
            std::fs::remove_file(path(&self.database, id))?;
        }
        directory.sync_all()
    }
}

/// The length of the batch that holds `changes` and a header.
pub fn batch_bytes(changes: &[&Change]) -> u64 {
    let rows: usize = changes.iter().map(|change| ITEM_HEAD_BYTES + 1 + change.bytes()).sum();
    (START_BYTES + ITEM_HEAD_BYTES + HEADER_KEY.len() + Header::BYTES + rows + END_BYTES) as u64
}

/// Whether the first journal has gone beyond `commit`, or been followed by another.
pub fn has_commits_after(database: &Path, commit: u64) -> io::Result<bool> {
    match list(database)?[..] {
        [] => Ok(false),
        [0] => {
            let contents = std::fs::read(path(database, 0))?;
            let mut batches = std::iter::successors(read_batch(&contents), |&(_, rest)| read_batch(rest));
            Ok(batches.any(|(found, _)| found > commit))
        }
        _ => Ok(true),
    }
}

pub fn path(database: &Path, id: u64) -> PathBuf {
    database.join(format!("{id}.jnl"))
}

fn list(database: &Path) -> io::Result<Vec<u64>> {
    let mut ids = Vec::new();
    for entry in database.read_dir()? {
        let name = entry?.file_name();
        ids.extend(name.to_str().and_then(|name| name.strip_suffix(".jnl")?.parse::<u64>().ok()));
    }
    ids.sort_unstable();
    Ok(ids)
}

/// The commit number of the whole, intact batch that `bytes` starts with, and what follows it.
pub fn read_batch(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let (start, items) = bytes.split_at_checked(START_BYTES)?;
    let item_count = start.strip_prefix(&[1])?.get_u32_le();
    let mut rest = items;
    let mut commit = None;
    for _ in 0..item_count {
        let head = rest.split_off(..ITEM_HEAD_BYTES)?.strip_prefix(&[2])?;
        let mut lengths = &head[10..];
        let (key_bytes, _, value_bytes) = (lengths.get_u16_le(), lengths.get_u32_le(), lengths.get_u32_le());
        let key = rest.split_off(..usize::from(key_bytes))?;
        let value = rest.split_off(..value_bytes as usize)?;
        if key == HEADER_KEY {
            commit = Some(Header::decode(value)?.commit);
        }
    }
    let items = &items[..items.len() - rest.len()];
    let mut end = rest.split_off(..END_BYTES)?.strip_prefix(&[3])?;
    (end.get_u64_le() == xxh3_64(items) && end == b"FJL\x03").then_some((commit?, rest))
}
