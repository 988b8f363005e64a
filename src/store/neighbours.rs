//! Reading ahead among keys that end in a rising id.
//!
//! Files that were made together have ids close together, and a listing or a walk meets them in that order. One scan
//! of the engine then costs a fraction of finding each, above all in a database that is a round trip away.

use bytes::Bytes;

use super::{Sequence, Store, StoreError};

/// With wider gaps, a scan would read more rows in vain than it spares searches.
const GAP_MAX: u8 = 4;
/// Misses in a row, each just after the one before, that make a run.
const RUN_MIN: u32 = 3;
const NEIGHBOURS_MAX: usize = 256;

#[derive(Default)]
pub struct Run {
    last_miss: Vec<u8>,
    length: u32,
}

impl Run {
    /// Says whether the misses now form a run. It starts afresh in each group, so one that has ended costs nothing.
    fn note_miss(&mut self, key: &[u8]) -> bool {
        let follows = match (key.split_last(), self.last_miss.split_last()) {
            (Some((end, group)), Some((last_end, last_group))) => {
                group == last_group && matches!(end.checked_sub(*last_end), Some(1..=GAP_MAX))
            }
            _ => false,
        };
        self.length = if follows { self.length + 1 } else { 1 };
        key.clone_into(&mut self.last_miss);
        self.length == RUN_MIN
    }
}

impl Store {
    /// As [`Self::get`], for a table with short values and keys of one length. Neighbours differ in the last byte.
    pub fn get_among_neighbours(&mut self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        if let Some(value) = self.get_from_memory(key, || false) {
            return Ok(value);
        }
        if self.run.note_miss(key) {
            let uncommitted = self.uncommitted.since(self.commits.last_durable());
            for (neighbour, value) in self.engine.scan(&key[..key.len() - 1], key, NEIGHBOURS_MAX)? {
                // The engine's row is out of date then.
                if !uncommitted.contains_key(&neighbour) {
                    self.cache.insert(&neighbour, Some(&value), Sequence::default());
                }
            }
        }
        self.get_from_engine(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Cache, Caching, MemoryDisk};

    fn key(id: u16) -> [u8; 2] {
        id.to_be_bytes()
    }

    /// With 600 rows, none of them cached.
    fn cold_store() -> Store {
        let mut store = MemoryDisk::default().open_manual();
        store.cache = Cache::new(1 << 20);
        (0..600).for_each(|id| store.put_as(&key(id), key(id).to_vec().into(), Caching::Skip));
        store.finish();
        store.commit_queued();
        store
    }

    #[test]
    fn only_a_walk_in_order_reads_ahead() {
        for (step, misses) in [(1, 9), (4, 9), (5, 120)] {
            let mut store = cold_store();
            for id in (0..600).step_by(step) {
                assert_eq!(store.get_among_neighbours(&key(id)).unwrap().unwrap(), key(id)[..]);
            }
            assert_eq!(store.metrics.cache_misses.get(), misses, "in steps of {step}");
        }
    }

    #[test]
    fn reading_ahead_hides_no_change_that_is_on_its_way() {
        let mut store = cold_store();
        store.put_as(&key(10), "new".into(), Caching::Skip);
        store.delete(&key(11));
        let sequence = store.finish();
        let found: Vec<_> = (0..12).map(|id| store.get_among_neighbours(&key(id)).unwrap()).collect();
        assert_eq!((&found[10..], store.abort()), (&[Some("new".into()), None][..], sequence));
    }
}
