//! The record, outside fjall, of how far commits went.
//!
//! It is written after a commit is durable and before it is acknowledged, so it is never ahead,
//! and synced only now and then, so a commit costs one sync. Of its two slots, writes go to one
//! until that is synced and then to the other: a power cut can tear only one.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut};
use xxhash_rust::xxh3::xxh3_64;

use super::Fault;
use crate::{FORMAT_VERSION, READABLE_VERSIONS};

/// A power cut can leave the guard behind by the commits of this long.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);
/// A block each, so that writing one slot cannot harm the other.
pub const SLOT_BYTES: usize = 4096;
const MAGIC: &[u8; 8] = b"fanfs-md";
const NO_JOURNAL: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    /// The number of the last commit; 0 until the store has been created.
    pub commit: u64,
    /// The journal that the commit went to, if that is certain.
    pub journal: Option<u64>,
}

pub struct Guard {
    file: File,
    slot: usize,
    unsynced_since: Option<Instant>,
}

impl Guard {
    /// The later of the two slots, and its index.
    fn read(file: &File) -> Result<(Mark, usize), Fault> {
        let mut latest = None;
        for slot in 0..2 {
            let mut block = [0; SLOT_BYTES];
            file.read_at(&mut block, (slot * SLOT_BYTES) as u64)?;
            match decode(&block) {
                Some((version, _)) if !READABLE_VERSIONS.contains(&version) => {
                    return Err(Fault::OtherFormat(version));
                }
                decoded => latest = latest.max(decoded.map(|(_, mark)| (mark, slot))),
            }
        }
        latest.ok_or_else(|| Fault::Damaged("its guard file is unreadable".into()))
    }

    pub fn open(path: &Path) -> Result<(Self, Mark), Fault> {
        let file = File::options().read(true).write(true).open(path)?;
        let (mark, slot) = Self::read(&file)?;
        // After a kill the later slot may be only in the page cache.
        file.sync_data()?;
        Ok((Self { file, slot: 1 - slot, unsynced_since: None }, mark))
    }

    /// Creates a guard that says that the store is still being created.
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = File::create(path)?;
        let mut block = encode(FORMAT_VERSION, Mark::default());
        block.resize(SLOT_BYTES, 0);
        file.write_all_at(&block.repeat(2), 0)?;
        file.sync_all()?;
        Ok(Self { file, slot: 0, unsynced_since: None })
    }

    pub fn write(&mut self, mark: Mark) -> io::Result<()> {
        self.unsynced_since.get_or_insert_with(Instant::now);
        self.file.write_all_at(&encode(FORMAT_VERSION, mark), (self.slot * SLOT_BYTES) as u64)
    }

    pub fn is_sync_due(&self) -> bool {
        self.unsynced_since.is_some_and(|since| since.elapsed() >= SYNC_INTERVAL)
    }

    pub fn sync(&mut self) -> io::Result<()> {
        if self.unsynced_since.is_some() {
            self.file.sync_data()?;
            self.unsynced_since = None;
            self.slot = 1 - self.slot;
        }
        Ok(())
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Err(error) = self.sync() {
            tracing::warn!(%error, "could not sync the metadata store's guard");
        }
    }
}

/// Encodes a mark. Later versions must keep this layout, or they would be taken for damage.
pub fn encode(version: u32, mark: Mark) -> Vec<u8> {
    let mut record = MAGIC.to_vec();
    record.put_u32(version);
    record.put_u64(mark.commit);
    record.put_u64(mark.journal.unwrap_or(NO_JOURNAL));
    record.put_u64(xxh3_64(&record));
    record
}

fn decode(block: &[u8; SLOT_BYTES]) -> Option<(u32, Mark)> {
    let mut fields = &block[MAGIC.len()..];
    let (version, commit, journal) = (fields.get_u32(), fields.get_u64(), fields.get_u64());
    let mark = Mark { commit, journal: (journal != NO_JOURNAL).then_some(journal) };
    block.starts_with(&encode(version, mark)).then_some((version, mark))
}
