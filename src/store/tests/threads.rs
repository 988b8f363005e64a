//! Several threads on one store, as the metadata server uses it: lock, attempt, unlock, fetch.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;
use prometheus::Registry;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::engines::Open;
use crate::{Caching, Change, Driver, ReadError, Row, Sequence, Store, Transaction};

const TASKS: u64 = 6;
const OPERATIONS: u64 = 500;
const GROUPS: u8 = 8;
/// All batches write their number to this row.
const COUNT_KEY: &[u8] = b"count";

struct Shared {
    store: Store,
    /// Each lock covers the keys that begin with its index, and holds their model: the value for each second byte.
    groups: [Mutex<[Option<Bytes>; 8]>; GROUPS as usize],
    batch_count: AtomicU64,
}

fn rows(group: u8, model: &[Option<Bytes>]) -> impl Iterator<Item = Row> {
    (0..).zip(model).filter_map(move |(last, value)| Some(([group, last].into(), value.clone()?)))
}

impl Shared {
    fn attempt(
        &self,
        transaction: &mut Transaction,
        key: [u8; 2],
        number: u64,
    ) -> Result<Sequence, ReadError> {
        let mut model = self.groups[usize::from(key[0])].lock();
        assert_eq!(transaction.get_among_neighbours(&key)?, model[usize::from(key[1])]);
        assert!(transaction.scan(&key[..1], b"", 4)?.into_iter().eq(rows(key[0], &*model).take(4)));
        let value = (!number.is_multiple_of(3)).then(|| Bytes::from(number.to_string()));
        let caching = if number.is_multiple_of(2) { Caching::Keep } else { Caching::Skip };
        match &value {
            Some(value) => transaction.put(&key, value.clone(), caching),
            None => transaction.delete(&key),
        }
        model[usize::from(key[1])] = value;
        let sequence = transaction.enqueue(|| {
            let count = self.batch_count.fetch_add(1, Ordering::Relaxed) + 1;
            Some(Change { key: COUNT_KEY.into(), value: Some(count.to_string().into()) })
        });
        transaction.wake_committer();
        Ok(sequence)
    }

    async fn work(self: Arc<Self>, task: u64) {
        let mut random = StdRng::seed_from_u64(task);
        for number in task * OPERATIONS..(task + 1) * OPERATIONS {
            let key = [random.random_range(0..GROUPS), random.random_range(0..8)];
            let mut transaction = self.store.begin();
            let sequence = loop {
                match self.attempt(&mut transaction, key, number) {
                    Ok(sequence) => break sequence,
                    Err(ReadError::Failed(error)) => panic!("{error}"),
                    Err(ReadError::Miss) => {
                        transaction.roll_back();
                        transaction.fetch().await;
                    }
                }
            };
            drop(transaction);
            if random.random_bool(0.1) {
                self.store.commits().durable(sequence).await;
            }
        }
    }
}

pub fn threads_read_what_others_have_committed(open: &Open) {
    let start = || Store::start(open(), 12_000, &Registry::new(), Driver::spawn).unwrap();
    let shared = Arc::new(Shared { store: start(), groups: Default::default(), batch_count: 0.into() });
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(4).build().unwrap();
    let tasks = Vec::from_iter((0..TASKS).map(|task| runtime.spawn(shared.clone().work(task))));
    for task in tasks {
        runtime.block_on(task).unwrap();
    }
    drop(runtime);

    let Shared { store, groups, .. } = Arc::into_inner(shared).unwrap();
    let mut expected = Vec::new();
    for (group, model) in (0..).zip(groups) {
        expected.extend(rows(group, &model.into_inner()));
    }
    expected.push((COUNT_KEY.into(), (TASKS * OPERATIONS).to_string().into()));
    assert_eq!(store.all_rows(), expected);
    drop(store);
    assert_eq!(start().all_rows(), expected);
}
