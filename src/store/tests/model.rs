//! The store against a list of whole states, one for each unit, with the test as the committer.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use prometheus::Registry;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::engine::{Key, Row, VALUE_BYTES_MAX};
use crate::{Driver, MemoryDisk, Sequence, Store};

type State = BTreeMap<Key, Bytes>;

/// Room for two or three small entries.
const CACHE_BYTES: u64 = 500;

#[derive(Clone, Debug)]
enum Read {
    Get(Key),
    Scan { prefix: Key, from: Key, limit: usize },
}

#[derive(Clone, Debug)]
enum Step {
    Read(Read),
    /// Large values split the queue into several groups.
    Put {
        key: Key,
        is_large: bool,
    },
    Delete(Key),
    Finish,
    Abort,
    Commit,
    Crash,
}

fn key(length_max: usize) -> impl Strategy<Value = Key> {
    vec(prop::sample::select(&[0, 1, 255][..]), 0..=length_max).prop_map(Key::from)
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        10 => key(2).prop_map(|key| Step::Read(Read::Get(key))),
        10 => (key(1), key(2), 0..6_usize).prop_map(|(prefix, from, limit)| Step::Read(Read::Scan { prefix, from, limit })),
        24 => (key(2), any::<bool>()).prop_map(|(key, is_large)| Step::Put { key, is_large }),
        12 => key(2).prop_map(Step::Delete),
        20 => Just(Step::Finish),
        8 => Just(Step::Abort),
        2 => Just(Step::Commit),
        1 => Just(Step::Crash),
    ]
}

impl Read {
    fn on_model(&self, state: &State) -> Vec<Row> {
        let rows = state.clone().into_iter();
        match self {
            Self::Get(wanted) => rows.filter(|(key, _)| key == wanted).collect(),
            Self::Scan { prefix, from, limit } => {
                rows.filter(|(key, _)| key.starts_with(prefix) && key >= from).take(*limit).collect()
            }
        }
    }

    fn on_store(&self, store: &mut Store) -> Vec<Row> {
        match self {
            Self::Get(key) => store.get(key).unwrap().map(|value| (key.clone(), value)).into_iter().collect(),
            Self::Scan { prefix, from, limit } => store.scan(prefix, from, *limit).unwrap(),
        }
    }
}

struct Run {
    disk: MemoryDisk,
    store: Store,
    /// The state at the start, and after each unit.
    history: Vec<(Sequence, State)>,
    /// The last of those, with the staged changes.
    current: State,
    is_staged: bool,
    /// Reads of this operation that came before its changes.
    reads: Vec<Read>,
}

impl Run {
    fn start(disk: MemoryDisk, state: State) -> Self {
        let manual = |committer| Ok(Driver::Manual(committer));
        let store = Store::start(Arc::new(disk.clone()), CACHE_BYTES, &Registry::new(), manual).unwrap();
        let history = vec![(Sequence::default(), state.clone())];
        Self { disk, store, history, current: state, is_staged: false, reads: Vec::new() }
    }

    fn acknowledged(&self) -> usize {
        let commits = self.store.commits();
        self.history
            .iter()
            .rposition(|(sequence, _)| commits.durable(*sequence).now_or_never().is_some())
            .unwrap()
    }

    /// Once `dependency` is durable, no crash may contradict what the operation read.
    fn end_operation(&mut self, dependency: Sequence) {
        let acknowledged = self.history[self.acknowledged()].0;
        assert!(dependency == Sequence::default() || dependency > acknowledged);
        self.current = self.history.last().unwrap().1.clone();
        for read in self.reads.drain(..) {
            for (_, state) in
                self.history.iter().filter(|(sequence, _)| *sequence >= dependency.max(acknowledged))
            {
                assert!(
                    read.on_model(state) == read.on_model(&self.current),
                    "{read:?} needs more than {dependency:?}"
                );
            }
        }
        self.is_staged = false;
    }

    fn take(&mut self, index: usize, step: Step) {
        match step {
            Step::Read(read) => {
                assert!(read.on_store(&mut self.store) == read.on_model(&self.current), "{read:?}");
                self.reads.extend((!self.is_staged).then_some(read));
            }
            Step::Put { key, is_large } => {
                let value =
                    Bytes::from(index.to_be_bytes().repeat(if is_large { VALUE_BYTES_MAX / 8 } else { 1 }));
                self.store.put(&key, value.clone());
                self.current.insert(key, value);
                self.is_staged = true;
            }
            Step::Delete(key) => {
                self.store.delete(&key);
                self.current.remove(&key);
                self.is_staged = true;
            }
            Step::Finish => {
                let sequence = self.store.finish();
                if self.is_staged {
                    assert!(sequence > self.history.last().unwrap().0);
                    self.history.push((sequence, self.current.clone()));
                }
                self.end_operation(sequence);
            }
            Step::Abort => {
                let dependency = self.store.abort();
                self.end_operation(dependency);
            }
            Step::Commit => self.store.commit_queued(),
            Step::Crash => {
                let survivor = self.history[self.acknowledged()].1.clone();
                *self = Self::start(self.disk.clone(), survivor);
                assert!(self.store.scan(b"", b"", usize::MAX).unwrap().into_iter().eq(self.current.clone()));
            }
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_store_matches_its_model(steps in vec(step(), 1..300)) {
        let mut run = Run::start(MemoryDisk::default(), State::new());
        for (index, step) in steps.into_iter().chain([Step::Commit, Step::Crash]).enumerate() {
            run.take(index, step);
        }
    }
}
