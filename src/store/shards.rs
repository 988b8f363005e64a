//! The rows that are in memory: the cache and the uncommitted changes, in shards with a short lock each.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Bound;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;
use foldhash::fast::FixedState;
use parking_lot::{Mutex, MutexGuard};

use crate::cache::Cache;
use crate::engine::{Change, Key};
use crate::uncommitted::Uncommitted;
use crate::{Caching, Commits, Sequence, Version};

pub const SHARDS: usize = 32;

struct Shard {
    cache: Cache,
    uncommitted: Uncommitted,
}

pub struct Shards {
    shards: Box<[CachePadded<Mutex<Shard>>]>,
    commits: Commits,
    /// How many [`Pin`]s there are at each sequence.
    pins: Mutex<BTreeMap<Sequence, usize>>,
    /// The first sequence in `pins`, or the highest number if there is none.
    oldest_pin: AtomicU64,
}

/// A pin keeps every later change in memory, so that what has been read from the engine can be brought up to date.
pub struct Pin<'a> {
    shards: &'a Shards,
    sequence: Sequence,
}

impl Drop for Pin<'_> {
    fn drop(&mut self) {
        let mut pins = self.shards.pins.lock();
        match pins.get_mut(&self.sequence) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = pins.remove(&self.sequence),
        }
        self.shards.publish_oldest_pin(&pins);
    }
}

impl Shards {
    pub fn new(cache_bytes: u64, commits: Commits) -> Self {
        let shard = |_| {
            Mutex::new(Shard {
                cache: Cache::new(cache_bytes / SHARDS as u64),
                uncommitted: Uncommitted::default(),
            })
            .into()
        };
        Self {
            shards: (0..SHARDS).map(shard).collect(),
            commits,
            pins: Mutex::default(),
            oldest_pin: u64::MAX.into(),
        }
    }

    /// Locks the key's shard. Keys that differ only in their last byte share a shard, since they are often read one
    /// after the other.
    fn lock(&self, key: &[u8]) -> MutexGuard<'_, Shard> {
        let group = key.split_last().map_or(key, |(_, group)| group);
        self.shards[FixedState::default().hash_one(group) as usize % SHARDS].lock()
    }

    fn publish_oldest_pin(&self, pins: &BTreeMap<Sequence, usize>) {
        self.oldest_pin.store(pins.keys().next().map_or(u64::MAX, |oldest| oldest.0), Ordering::SeqCst);
    }

    /// Takes a pin, which must come before the engine is read.
    pub fn pin(&self) -> Pin<'_> {
        let mut pins = self.pins.lock();
        let sequence = self.commits.last_durable();
        *pins.entry(sequence).or_default() += 1;
        self.publish_oldest_pin(&pins);
        Pin { shards: self, sequence }
    }

    /// The sequence up to which every read of the engine shows the changes. A pin that this overlooks was published
    /// after `durable` was read, so its reads of the engine come later still.
    fn horizon(&self) -> Sequence {
        let durable = self.commits.last_durable();
        durable.min(Sequence(self.oldest_pin.load(Ordering::SeqCst)))
    }

    /// The key's latest version, or `None` if only the engine knows. `was_never_stored` may spare a search of that.
    pub fn get(&self, key: &[u8], was_never_stored: impl FnOnce() -> bool) -> Option<Version> {
        if let Some(cached) = self.lock(key).cache.get(key) {
            return Some(cached);
        }
        if was_never_stored() {
            return Some(Version { value: None, sequence: Sequence::default() });
        }
        self.lock(key).uncommitted.since(self.horizon()).get(key).cloned()
    }

    /// The uncommitted changes under `prefix` from the key `from` to before `end`: enough of them to hold the first
    /// `limit` rows.
    pub fn changes(
        &self,
        prefix: &[u8],
        from: &[u8],
        end: Option<&[u8]>,
        limit: usize,
    ) -> BTreeMap<Key, Version> {
        let (mut changes, horizon) = (BTreeMap::new(), self.horizon());
        for shard in &self.shards {
            let (mut shard, mut row_count) = (shard.lock(), 0);
            for (key, version) in
                shard.uncommitted.since(horizon).range::<[u8], _>((Bound::Included(from), Bound::Unbounded))
            {
                if row_count == limit || !key.starts_with(prefix) || end.is_some_and(|end| key[..] >= *end) {
                    break;
                }
                row_count += usize::from(version.value.is_some());
                changes.insert(key.clone(), version.clone());
            }
        }
        changes
    }

    /// Shows a change to readers.
    pub fn publish(&self, Change { key, value }: &Change, sequence: Sequence, caching: Caching) {
        let (horizon, shard) = (self.horizon(), &mut *self.lock(key));
        shard.uncommitted.retire(horizon);
        shard.uncommitted.push(key.clone(), Version { value: value.clone(), sequence });
        match caching {
            Caching::Keep => shard.cache.insert(key, value.as_deref(), sequence),
            Caching::Skip => shard.cache.remove(key),
        }
    }

    /// Caches what the engine gave after the pin was taken. If the key has changed since, gives that change instead.
    pub fn fill(&self, _: &Pin, key: &[u8], value: Option<&[u8]>) -> Option<Version> {
        let shard = &mut *self.lock(key);
        let change = shard.uncommitted.since(self.horizon()).get(key).cloned();
        if change.is_none() {
            shard.cache.insert(key, value, Sequence::default());
        }
        change
    }

    /// Caches the absence of a key that nobody else can know yet.
    pub fn note_unused(&self, key: &[u8]) {
        self.lock(key).cache.insert(key, None, Sequence::default());
    }
}
