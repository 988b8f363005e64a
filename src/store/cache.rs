//! The keys that were used lately, present or absent, within a budget of bytes.
//!
//! Keys leave in the order in which they came, but one that has been read meanwhile goes round again. A read then
//! touches no entry but its own.

use foldhash::fast::RandomState;
use hashlink::LinkedHashMap;

use super::Version;
use super::engine::Key;

/// What an entry costs beyond its key and value: list node, table slot and reference counts.
const ENTRY_OVERHEAD_BYTES: u64 = 160;
/// For one insertion, which must not walk a cache in which everything has been read.
const REPRIEVES_MAX: usize = 16;

struct Entry {
    version: Version,
    was_read: bool,
}

pub struct Cache {
    /// The next to leave comes first.
    entries: LinkedHashMap<Key, Entry, RandomState>,
    bytes: u64,
    bytes_max: u64,
}

impl Cache {
    pub fn new(bytes_max: u64) -> Self {
        Self { entries: LinkedHashMap::default(), bytes: 0, bytes_max }
    }

    pub fn get(&mut self, key: &[u8]) -> Option<&Version> {
        let entry = self.entries.get_mut(key)?;
        entry.was_read = true;
        Some(&entry.version)
    }

    pub fn remove(&mut self, key: &[u8]) {
        if let Some(removed) = self.entries.remove(key) {
            self.bytes -= cost(key.len(), &removed.version);
        }
    }

    pub fn insert(&mut self, key: Key, version: Version) {
        let (key_bytes, mut reprieves) = (key.len(), 0);
        self.bytes += cost(key_bytes, &version);
        if let Some(replaced) = self.entries.insert(key, Entry { version, was_read: false }) {
            self.bytes -= cost(key_bytes, &replaced.version);
        }
        while self.bytes > self.bytes_max
            && let Some((key, Entry { version, was_read })) = self.entries.pop_front()
        {
            if was_read && reprieves < REPRIEVES_MAX {
                reprieves += 1;
                self.entries.insert(key, Entry { version, was_read: false });
            } else {
                self.bytes -= cost(key.len(), &version);
            }
        }
    }
}

fn cost(key_bytes: usize, version: &Version) -> u64 {
    ENTRY_OVERHEAD_BYTES + (key_bytes + version.value.as_ref().map_or(0, |value| value.len())) as u64
}
