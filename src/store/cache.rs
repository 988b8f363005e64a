//! The most recently used keys, present or absent, within a budget of bytes.

use foldhash::fast::RandomState;
use hashlink::LinkedHashMap;

use super::Version;
use super::engine::Key;

/// What an entry costs beyond its key and value: list node, table slot and reference counts.
const ENTRY_OVERHEAD_BYTES: u64 = 160;

pub struct Cache {
    /// Least recently used first.
    entries: LinkedHashMap<Key, Version, RandomState>,
    bytes: u64,
    bytes_max: u64,
}

impl Cache {
    pub fn new(bytes_max: u64) -> Self {
        Self { entries: LinkedHashMap::default(), bytes: 0, bytes_max }
    }

    pub fn get(&mut self, key: &[u8]) -> Option<&Version> {
        self.entries.to_back(key).map(|version| &*version)
    }

    pub fn insert(&mut self, key: Key, version: Version) {
        let key_bytes = key.len();
        self.bytes += cost(key_bytes, &version);
        if let Some(replaced) = self.entries.insert(key, version) {
            self.bytes -= cost(key_bytes, &replaced);
        }
        while self.bytes > self.bytes_max
            && let Some((key, evicted)) = self.entries.pop_front()
        {
            self.bytes -= cost(key.len(), &evicted);
        }
    }
}

fn cost(key_bytes: usize, version: &Version) -> u64 {
    ENTRY_OVERHEAD_BYTES + (key_bytes + version.value.as_ref().map_or(0, |value| value.len())) as u64
}
