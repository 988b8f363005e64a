//! The record, outside the journal, of how far commits went.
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
/// A slot holds the magic, the version, the commit, a word that format 4 used, and then their checksum.
const FIELDS_BYTES: usize = 8 + 4 + 8 + 8;

pub struct Guard {
    file: File,
    slot: usize,
    /// Whether each slot is known to have the present format on the disk.
    is_current: [bool; 2],
    unsynced_since: Option<Instant>,
}

impl Guard {
    /// Gives the guard and the number of the last commit, which is 0 until the store has been created.
    pub fn open(path: &Path) -> Result<(Self, u64), Fault> {
        let file = File::options().read(true).write(true).open(path)?;
        let (mut latest, mut is_current) = (None, [false; 2]);
        for (slot, is_current) in is_current.iter_mut().enumerate() {
            let mut block = [0; SLOT_BYTES];
            file.read_at(&mut block, (slot * SLOT_BYTES) as u64)?;
            let Some((version, commit)) = decode(&block) else { continue };
            if !READABLE_VERSIONS.contains(&version) {
                return Err(Fault::OtherFormat(version));
            }
            *is_current = version == FORMAT_VERSION;
            latest = latest.max(Some((commit, slot)));
        }
        let (commit, slot) = latest.ok_or_else(|| Fault::Damaged("its guard file is unreadable".into()))?;
        // After a kill the later slot may be only in the page cache.
        file.sync_data()?;
        Ok((Self { file, slot: 1 - slot, is_current, unsynced_since: None }, commit))
    }

    /// Creates a guard that says that the store is still being created.
    pub fn create(path: &Path) -> io::Result<Self> {
        let file = File::create(path)?;
        let mut block = encode(FORMAT_VERSION, 0);
        block.resize(SLOT_BYTES, 0);
        file.write_all_at(&block.repeat(2), 0)?;
        file.sync_all()?;
        Ok(Self { file, slot: 0, is_current: [true; 2], unsynced_since: None })
    }

    /// Whether a slot is of an older format, or unreadable.
    pub fn has_older_format(&self) -> bool {
        self.is_current != [true; 2]
    }

    pub fn write(&mut self, commit: u64) -> io::Result<()> {
        self.unsynced_since.get_or_insert_with(Instant::now);
        self.file.write_all_at(&encode(FORMAT_VERSION, commit), (self.slot * SLOT_BYTES) as u64)
    }

    pub fn is_sync_due(&self) -> bool {
        self.unsynced_since.is_some_and(|since| since.elapsed() >= SYNC_INTERVAL)
    }

    pub fn sync(&mut self) -> io::Result<()> {
        if self.unsynced_since.is_some() {
            self.file.sync_data()?;
            self.unsynced_since = None;
            self.is_current[self.slot] = true;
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

/// Encodes a slot. Later versions must keep this layout, or they would be taken for damage.
pub fn encode(version: u32, commit: u64) -> Vec<u8> {
    let mut record = MAGIC.to_vec();
    record.put_u32(version);
    record.put_u64(commit);
    record.put_u64(u64::MAX);
    record.put_u64(xxh3_64(&record));
    record
}

/// Gives a slot's version and commit.
fn decode(block: &[u8; SLOT_BYTES]) -> Option<(u32, u64)> {
    let (fields, mut rest) = block.split_at(FIELDS_BYTES);
    if rest.get_u64() != xxh3_64(fields) {
        return None;
    }
    let mut fields = fields.strip_prefix(MAGIC)?;
    Some((fields.get_u32(), fields.get_u64()))
}
