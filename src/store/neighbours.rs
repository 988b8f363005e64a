//! Reading ahead among keys that end in a rising id.
//!
//! Files that were made together have ids close together, and a listing or a walk meets them in that order. One scan
//! of the engine then costs a fraction of finding each, above all in a database that is a round trip away.

/// The widest gap in a run. With wider ones, a scan would read more rows in vain than it spares searches.
const GAP_MAX: u8 = 4;
/// A run is this many misses in a row, each just after the one before.
const RUN_MIN: u32 = 3;
/// Neighbours differ only in their last byte.
pub const NEIGHBOURS_MAX: usize = 256;

/// The latest misses, as far as each followed the one before.
#[derive(Default)]
pub struct Run {
    last_miss: Vec<u8>,
    length: u32,
}

impl Run {
    /// The run's length after a miss of `key`. It starts afresh in each group, so one that has ended costs nothing.
    fn length_with(&self, key: &[u8]) -> u32 {
        let follows = match (key.split_last(), self.last_miss.split_last()) {
            (Some((end, group)), Some((last_end, last_group))) => {
                group == last_group && matches!(end.checked_sub(*last_end), Some(1..=GAP_MAX))
            }
            _ => false,
        };
        if follows { self.length + 1 } else { 1 }
    }

    pub fn would_complete(&self, key: &[u8]) -> bool {
        self.length_with(key) == RUN_MIN
    }

    /// Says whether the misses now form a run.
    pub fn note_miss(&mut self, key: &[u8]) -> bool {
        self.length = self.length_with(key);
        key.clone_into(&mut self.last_miss);
        self.length == RUN_MIN
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use crate::{Caching, MemoryDisk, Store, Transaction};

    fn key(id: u16) -> [u8; 2] {
        id.to_be_bytes()
    }

    /// Gives a store with 600 rows, none of them cached.
    fn cold_store() -> Store {
        let store = MemoryDisk::default().open_manual();
        let mut transaction = store.begin();
        (0..600).for_each(|id| transaction.put(&key(id), key(id).to_vec().into(), Caching::Skip));
        transaction.commit();
        drop(transaction);
        store.commit_queued();
        store
    }

    fn get(store: &Store, transaction: &mut Transaction, id: u16) -> Option<Bytes> {
        transaction.read_now(store, |transaction| transaction.get_among_neighbours(&key(id)))
    }

    #[test]
    fn only_a_walk_in_order_reads_ahead() {
        for (step, misses) in [(1, 9), (4, 9), (5, 120)] {
            let store = cold_store();
            for id in (0..600).step_by(step) {
                assert_eq!(get(&store, &mut store.begin(), id).unwrap(), key(id)[..]);
            }
            assert_eq!(store.metrics.cache_misses.get(), misses, "in steps of {step}");
        }
    }

    #[tokio::test]
    async fn a_page_of_neighbours_takes_one_scan_for_each_group() {
        let store = cold_store();
        let mut transaction = store.begin();
        assert!((200..328).all(|id| transaction.get_among_neighbours(&key(id)).is_err()));
        transaction.fetch().await;
        assert!(
            (200..328).all(|id| transaction.get_among_neighbours(&key(id)).unwrap().unwrap() == key(id)[..])
        );
        assert_eq!(store.metrics.cache_misses.get(), 6);
    }

    #[test]
    fn reading_ahead_hides_no_change_that_is_on_its_way() {
        let store = cold_store();
        let mut transaction = store.begin();
        transaction.put(&key(10), "new".into(), Caching::Skip);
        transaction.delete(&key(11));
        let sequence = transaction.commit();
        let found: Vec<_> = (0..12).map(|id| get(&store, &mut transaction, id)).collect();
        assert_eq!((&found[10..], transaction.roll_back()), (&[Some("new".into()), None][..], sequence));
    }
}
