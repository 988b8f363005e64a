//! The changes that the engine may not have yet, or that a read of the engine which is under way may have missed.
//!
//! Only a scan or a miss in the cache has to search them. So they are sorted into an index when one comes, and a
//! stream of creates in a new directory never pays for that.

use std::collections::{BTreeMap, VecDeque};

use crate::engine::Key;
use crate::{Sequence, Version};

#[derive(Default)]
pub struct Uncommitted {
    /// The changes, in the order of their batches.
    changes: VecDeque<(Key, Version)>,
    /// The latest version of each key in the first `indexed_count` changes.
    index: BTreeMap<Key, Version>,
    indexed_count: usize,
    /// The furthest horizon so far. No change up to it is kept.
    horizon: Sequence,
}

impl Uncommitted {
    /// Adds a change. Threads bring theirs in any order, even for one key if all batches write that.
    pub fn push(&mut self, key: Key, version: Version) {
        // A later change to the key may have been retired already.
        if version.sequence <= self.horizon {
            return;
        }
        let later_count =
            self.changes.iter().rev().take_while(|(_, other)| other.sequence > version.sequence).count();
        let position = self.changes.len() - later_count;
        if position < self.indexed_count {
            self.indexed_count += 1;
            if self.index.get(&key).is_none_or(|latest| latest.sequence <= version.sequence) {
                self.index.insert(key.clone(), version.clone());
            }
        }
        self.changes.insert(position, (key, version));
    }

    /// Forgets the oldest changes, as far as `horizon` covers them.
    pub fn retire(&mut self, horizon: Sequence) {
        self.horizon = self.horizon.max(horizon);
        while let Some((key, version)) = self.changes.pop_front_if(|(_, version)| version.sequence <= horizon)
        {
            if self.indexed_count > 0 {
                self.indexed_count -= 1;
                if self.index.get(&key).is_some_and(|latest| latest.sequence == version.sequence) {
                    self.index.remove(&key);
                }
            }
        }
    }

    /// The latest version of each key that has changed since the furthest horizon.
    pub fn since(&mut self, horizon: Sequence) -> &BTreeMap<Key, Version> {
        self.retire(horizon);
        self.index.extend(self.changes.range(self.indexed_count..).cloned());
        self.indexed_count = self.changes.len();
        &self.index
    }
}
