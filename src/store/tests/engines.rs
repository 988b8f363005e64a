//! One suite for every engine.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use prometheus::Registry;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::threads::threads_read_what_others_have_committed;
use crate::embedded::Embedded;
use crate::engine::{Change, Engine, KEY_BYTES_MAX, Key, VALUE_BYTES_MAX};
use crate::{Driver, MemoryDisk, Store, StoreError};

/// Opens the same database each time.
pub type Open = dyn Fn() -> Arc<dyn Engine>;

macro_rules! on_every_engine {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use super::*;

            #[test]
            fn memory() {
                let disk = MemoryDisk::default();
                $test(&move || Arc::new(disk.clone()));
            }

            #[test]
            fn embedded() {
                let directory = tempfile::tempdir().unwrap();
                $test(&move || Arc::new(Embedded::open(directory.path(), 1 << 20).unwrap()));
            }

            #[test]
            fn postgres() {
                $test(&crate::postgres::tests::opener(fanfs_testkit::Database::new()));
            }
        }
    )*};
}

on_every_engine!(
    commits_survive_reopening,
    scans_keep_to_prefix_start_and_limit,
    an_earlier_generation_is_fenced,
    reads_are_exact_while_the_committer_runs,
    threads_read_what_others_have_committed,
);

fn put(key: &[u8], value: &[u8]) -> Change {
    Change { key: key.into(), value: Some(Bytes::copy_from_slice(value)) }
}

fn commits_survive_reopening(open: &Open) {
    let (long_key, long_value) = (vec![1; KEY_BYTES_MAX], vec![2; VALUE_BYTES_MAX]);
    let engine = open();
    let generation = engine.take_generation().unwrap();
    engine.commit(generation, &[&put(b"", b""), &put(b"gone", b"1"), &put(&long_key, &long_value)]).unwrap();
    engine.commit(generation, &[&Change { key: b"gone"[..].into(), value: None }]).unwrap();
    drop(engine);

    let engine = open();
    assert_eq!(engine.get(b"").unwrap().unwrap(), b""[..]);
    assert_eq!(engine.get(b"gone").unwrap(), None);
    assert_eq!(engine.get(&long_key).unwrap().unwrap(), long_value);
    let keys = [&long_key[..], b"gone", b"never", b""].map(Key::from);
    let values = Vec::from_iter(engine.get_many(&keys).into_iter().map(Result::unwrap));
    assert_eq!(values, [Some(long_value.into()), None, None, Some(Bytes::new())]);
    assert!(engine.take_generation().unwrap().0 > generation.0);
}

fn scans_keep_to_prefix_start_and_limit(open: &Open) {
    let keys: [&[u8]; 7] = [b"\0", b"a", b"a\0", b"a\xff", b"a\xff\xff", b"b", b"\xff\xff"];
    let engine = open();
    let changes = keys.map(|key| put(key, b"value"));
    engine.commit(engine.take_generation().unwrap(), &changes.each_ref()).unwrap();
    let scan = |prefix: &[u8], from: &[u8], limit| {
        engine.scan(prefix, from, limit).unwrap().into_iter().map(|(key, _)| key.to_vec()).collect::<Vec<_>>()
    };
    assert_eq!(scan(b"", b"", 99), keys);
    assert_eq!(scan(b"a", b"a", 99), keys[1..5]);
    assert_eq!(scan(b"a", b"a\0", 2), keys[2..4]);
    assert_eq!(scan(b"a\xff", b"a\xff", 99), keys[3..5]);
    assert_eq!(scan(b"\xff", b"\xff", 99), keys[6..]);
    assert!(scan(b"c", b"c", 99).is_empty());
}

fn an_earlier_generation_is_fenced(open: &Open) {
    let engine = open();
    let (earlier, later) = (engine.take_generation().unwrap(), engine.take_generation().unwrap());
    assert!(matches!(engine.commit(earlier, &[&put(b"k", b"stale")]), Err(StoreError::Fenced)));
    assert_eq!(engine.get(b"k").unwrap(), None);
    engine.commit(later, &[&put(b"k", b"fresh")]).unwrap();
}

/// Writes enough for flushes and compactions, and ends by dropping a store with work queued.
fn reads_are_exact_while_the_committer_runs(open: &Open) {
    let start = || Store::start(open(), 64 << 10, &Registry::new(), Driver::spawn).unwrap();
    let store = start();
    let mut model = BTreeMap::<Key, Bytes>::new();
    let mut random = StdRng::seed_from_u64(1);
    for step in 0..5000_u32 {
        let key = Key::from(vec![random.random_range(0..4), random.random_range(0..64)]);
        assert_eq!(store.get_now(&key).as_ref(), model.get(&key));
        if random.random_bool(0.6) {
            let value = Bytes::from(step.to_be_bytes().repeat(250));
            store.put_now(&key, value.clone());
            model.insert(key.clone(), value);
        } else {
            store.delete_now(&key);
            model.remove(&key);
        }
        let expected = model.range(key.clone()..).take_while(|(other, _)| other[0] == key[0]).take(5);
        let rows = store.scan_now(&key[..1], &key, 5);
        assert!(rows.iter().map(|(key, value)| (key, value)).eq(expected), "step {step}");
    }
    drop(store);
    assert!(start().all_rows().into_iter().eq(model));
}
