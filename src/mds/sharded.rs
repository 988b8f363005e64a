//! A table in memory that is split by key or by thread, so that threads seldom meet.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicUsize, Ordering};

use crossbeam_utils::CachePadded;
use foldhash::fast::FixedState;
use parking_lot::{Mutex, MutexGuard};

pub const SHARDS: usize = 64;

/// Each shard has a lock of its own, which is held for a few look-ups and under which no other lock is taken.
pub struct Sharded<T>(Box<[CachePadded<Mutex<T>>]>);

impl<T: Default> Default for Sharded<T> {
    fn default() -> Self {
        Self::new(T::default)
    }
}

/// Gives a number below [`SHARDS`], which each of the first so many threads has to itself.
pub fn shard_of_this_thread() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static SHARD: usize = THREADS.fetch_add(1, Ordering::Relaxed) % SHARDS);
    SHARD.with(|shard| *shard)
}

impl<T> Sharded<T> {
    pub fn new(mut shard: impl FnMut() -> T) -> Self {
        Self((0..SHARDS).map(|_| Mutex::new(shard()).into()).collect())
    }

    pub fn of_this_thread(&self) -> MutexGuard<'_, T> {
        self.0[shard_of_this_thread()].lock()
    }

    /// Locks the shard that holds `key`.
    pub fn of(&self, key: &impl Hash) -> MutexGuard<'_, T> {
        self.0[FixedState::default().hash_one(key) as usize % SHARDS].lock()
    }

    /// Locks each shard in turn.
    pub fn each(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.0.iter().map(|shard| shard.lock())
    }
}
