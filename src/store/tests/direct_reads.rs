//! Rows that a transaction reads from a local engine without a fetch.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use prometheus::Registry;

use crate::engine::{Change, Distance, Engine, Generation, Row, Space};
use crate::{Caching, Driver, MemoryDisk, ReadError, Store, StoreError};

type Hook = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct LocalDisk {
    disk: MemoryDisk,
    /// Runs once, when a row has been read and is not yet returned.
    after_read: Mutex<Option<Hook>>,
}

impl Engine for LocalDisk {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        let (value, hook) = (self.disk.get(key), self.after_read.lock().take());
        hook.into_iter().for_each(|hook| hook());
        value
    }

    fn scan(&self, prefix: &[u8], from: &[u8], limit: usize) -> Result<Vec<Row>, StoreError> {
        self.disk.scan(prefix, from, limit)
    }

    fn distance(&self) -> Distance {
        Distance::Local
    }

    fn take_generation(&self) -> Result<Generation, StoreError> {
        self.disk.take_generation()
    }

    fn commit(&self, generation: Generation, changes: &[&Change]) -> Result<(), StoreError> {
        self.disk.commit(generation, changes)
    }

    fn space(&self) -> Result<Space, StoreError> {
        self.disk.space()
    }
}

/// Gives a store that commits only when told, with the rows 0 to 99, none of them cached.
fn cold_store() -> (Arc<LocalDisk>, Arc<Store>) {
    let engine = Arc::new(LocalDisk::default());
    let writer = engine.disk.open();
    for key in 0..100 {
        writer.put_now(&[key], "old".into());
    }
    let store = Store::start(engine.clone(), 1 << 20, &Registry::new(), |it| Ok(Driver::Manual(it))).unwrap();
    (engine, Arc::new(store))
}

#[test]
fn the_first_cold_rows_are_read_at_once_and_the_rest_are_fetched() {
    let (_, store) = cold_store();
    let mut transaction = store.begin();
    assert_eq!(transaction.get(&[0]).unwrap().unwrap(), "old");
    let misses = (1..100).filter(|&key| matches!(transaction.get(&[key]), Err(ReadError::Miss))).count();
    assert!(misses >= 96);
}

#[test]
fn a_change_during_a_direct_read_prevails_and_leaves_no_stale_row_in_the_cache() {
    for is_committed in [false, true] {
        let (engine, store) = cold_store();
        let writer = store.clone();
        *engine.after_read.lock() = Some(Box::new(move || {
            let mut transaction = writer.begin();
            transaction.put(&[0], "new".into(), Caching::Skip);
            transaction.commit();
            if is_committed {
                writer.commit_queued();
            }
        }));
        let mut transaction = store.begin();
        assert_eq!(transaction.get(&[0]).unwrap().unwrap(), "new");
        assert_eq!(transaction.roll_back() > store.commits().last_durable(), !is_committed);
        store.commit_queued();
        assert_eq!(store.get_now(&[0]).unwrap(), "new");
    }
}

#[test]
fn a_failed_direct_read_is_reported() {
    let (engine, store) = cold_store();
    engine.disk.set_unreadable(Some(0));
    assert!(matches!(store.begin().get(&[0]), Err(ReadError::Failed(_))));
}
