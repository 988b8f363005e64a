//! The store against a list of whole states, one for each batch.
//!
//! The test is the committer. It also takes each fetch of some readers apart, so that commits, acknowledgements and
//! evictions fall between the miss, the read of the engine and the arrival of the answer.

use std::collections::BTreeMap;
use std::mem;

use bytes::Bytes;
use futures_util::FutureExt;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use crate::engine::{Key, Row, VALUE_BYTES_MAX};
use crate::fetch::{Fetched, Requests};
use crate::{Caching, CommitLog, MemoryDisk, ReadError, Sequence, Store, Transaction};

type State = BTreeMap<Key, Bytes>;

/// No cache, and one with room for a few small entries in each shard.
const CACHE_BYTES: &[u64] = &[0, 12_000];
const READERS: usize = 2;
/// These last bytes make a run of neighbours.
const RUN: [u8; 3] = [0, 1, 2];

#[derive(Clone, Debug)]
enum Read {
    Get(Key),
    /// Reads the key with each byte of [`RUN`] after it.
    Neighbours(Key),
    Scan {
        prefix: Key,
        from: Key,
        limit: usize,
    },
}

#[derive(Clone, Debug)]
enum Step {
    Read(Read),
    /// Large values split the queue into several groups.
    Put {
        key: Key,
        is_large: bool,
        is_cached: bool,
    },
    Delete(Key),
    Commit,
    RollBack,
    /// The engine gets a group, which is not acknowledged yet.
    Store,
    /// The engine gets a group, and all that it has is acknowledged.
    Acknowledge,
    /// A reader takes the next step of its fetch. If it has none, it repeats its reads and adds this one.
    Advance(usize, Read),
    /// A reader drops its transaction, even within a fetch.
    Restart(usize),
    Crash,
}

fn key(length_max: usize) -> impl Strategy<Value = Key> {
    vec(select(&[0, 1, 2, 255][..]), 0..=length_max).prop_map(Key::from)
}

fn read() -> impl Strategy<Value = Read> {
    prop_oneof![
        3 => key(2).prop_map(Read::Get),
        1 => key(1).prop_map(Read::Neighbours),
        3 => (key(1), key(2), 0..6_usize).prop_map(|(prefix, from, limit)| Read::Scan { prefix, from, limit }),
    ]
}

fn step() -> impl Strategy<Value = Step> {
    let put = |(key, is_large, is_cached)| Step::Put { key, is_large, is_cached };
    prop_oneof![
        15 => read().prop_map(Step::Read),
        24 => (key(2), any::<bool>(), any::<bool>()).prop_map(put),
        12 => key(2).prop_map(Step::Delete),
        20 => Just(Step::Commit),
        6 => Just(Step::RollBack),
        2 => Just(Step::Store),
        5 => Just(Step::Acknowledge),
        30 => (0..READERS, read()).prop_map(|(reader, read)| Step::Advance(reader, read)),
        3 => (0..READERS).prop_map(Step::Restart),
        1 => Just(Step::Crash),
    ]
}

fn neighbours(group: &[u8]) -> [Key; 3] {
    RUN.map(|last| Key::from([group, &[last]].concat()))
}

impl Read {
    fn on_model(&self, state: &State) -> Vec<Row> {
        let rows = state.clone().into_iter();
        match self {
            Self::Get(wanted) => rows.filter(|(key, _)| key == wanted).collect(),
            Self::Neighbours(group) => rows.filter(|(key, _)| neighbours(group).contains(key)).collect(),
            Self::Scan { prefix, from, limit } => {
                rows.filter(|(key, _)| key.starts_with(prefix) && key >= from).take(*limit).collect()
            }
        }
    }

    fn on_store(&self, transaction: &mut Transaction) -> Result<Vec<Row>, ReadError> {
        match self {
            Self::Get(key) => Ok(Vec::from_iter(transaction.get(key)?.map(|value| (key.clone(), value)))),
            Self::Neighbours(group) => {
                // All three are asked for before a miss counts, so that they are fetched together.
                let values = neighbours(group).map(|key| (transaction.get_among_neighbours(&key), key));
                let mut rows = Vec::new();
                for (value, key) in values {
                    rows.extend(value?.map(|value| (key, value)));
                }
                Ok(rows)
            }
            Self::Scan { prefix, from, limit } => transaction.scan(prefix, from, *limit),
        }
    }
}

#[derive(Default)]
enum Fetch {
    #[default]
    None,
    Begun(Requests),
    Answered(Fetched),
}

struct Reader<'a> {
    transaction: Transaction<'a>,
    reads: Vec<Read>,
    fetch: Fetch,
}

impl<'a> Reader<'a> {
    fn new(store: &'a Store) -> Self {
        Self { transaction: store.begin(), reads: Vec::new(), fetch: Fetch::None }
    }
}

/// A store from its start to its crash.
struct Run<'a> {
    store: &'a Store,
    log: CommitLog,
    /// The state at the start, and after each batch.
    history: Vec<(Sequence, State)>,
    writer: Transaction<'a>,
    /// The last state, with the writer's staged changes.
    current: State,
    is_staged: bool,
    /// The writer's reads that came before its changes.
    reads: Vec<Read>,
    readers: [Reader<'a>; READERS],
}

impl<'a> Run<'a> {
    fn start(store: &'a Store, state: State) -> Self {
        let log = store.begin_log().unwrap();
        log.keep_after(None);
        Self {
            store,
            log,
            history: vec![(Sequence::default(), state.clone())],
            writer: store.begin(),
            current: state,
            is_staged: false,
            reads: Vec::new(),
            readers: std::array::from_fn(|_| Reader::new(store)),
        }
    }

    fn committed(&self) -> &State {
        &self.history.last().unwrap().1
    }

    fn acknowledged(&self) -> &(Sequence, State) {
        let commits = self.store.commits();
        self.history
            .iter()
            .rfind(|(sequence, _)| commits.durable(*sequence).now_or_never().is_some())
            .unwrap()
    }

    /// Once `dependency` is durable, no crash may contradict what was read.
    fn check_dependency(&self, reads: &[Read], dependency: Sequence) {
        let acknowledged = self.acknowledged().0;
        assert!(dependency == Sequence::default() || dependency > acknowledged);
        for read in reads {
            let expected = read.on_model(self.committed());
            for (_, state) in
                self.history.iter().filter(|(sequence, _)| *sequence >= dependency.max(acknowledged))
            {
                assert!(read.on_model(state) == expected, "{read:?} needs more than {dependency:?}");
            }
        }
    }

    fn end_operation(&mut self, dependency: Sequence) {
        self.check_dependency(&self.reads, dependency);
        self.reads.clear();
        self.current = self.committed().clone();
        self.is_staged = false;
        self.writer = self.store.begin();
    }

    fn advance(&mut self, index: usize, read: Read) {
        let reader = &mut self.readers[index];
        match mem::take(&mut reader.fetch) {
            Fetch::Begun(requests) => reader.fetch = Fetch::Answered(self.store.fetcher.read(requests)),
            Fetch::Answered(fetched) => reader.transaction.end_fetch(fetched),
            Fetch::None => {
                reader.reads.push(read);
                for read in reader.reads.clone() {
                    let transaction = &mut self.readers[index].transaction;
                    let (outcome, dependency) = (read.on_store(transaction), transaction.roll_back());
                    if let Ok(rows) = outcome {
                        assert!(rows == read.on_model(self.committed()), "{read:?}");
                        self.check_dependency(&[read], dependency);
                    }
                }
                let reader = &mut self.readers[index];
                if reader.transaction.has_missed() {
                    reader.fetch = Fetch::Begun(reader.transaction.begin_fetch());
                }
            }
        }
    }

    fn take(&mut self, index: usize, step: Step) {
        match step {
            Step::Read(read) => {
                let sees_staged = !matches!(read, Read::Neighbours(_));
                let expected = read.on_model(if sees_staged { &self.current } else { self.committed() });
                assert!(
                    self.writer.read_now(self.store, |writer| read.on_store(writer)) == expected,
                    "{read:?}"
                );
                if !self.is_staged {
                    self.reads.push(read);
                }
            }
            Step::Put { key, is_large, is_cached } => {
                let value =
                    Bytes::from(index.to_be_bytes().repeat(if is_large { VALUE_BYTES_MAX / 8 } else { 1 }));
                self.writer.put(&key, value.clone(), if is_cached { Caching::Keep } else { Caching::Skip });
                self.current.insert(key, value);
                self.is_staged = true;
            }
            Step::Delete(key) => {
                self.writer.delete(&key);
                self.current.remove(&key);
                self.is_staged = true;
            }
            Step::Commit => {
                let sequence = self.writer.commit();
                if self.is_staged {
                    assert!(sequence > self.history.last().unwrap().0);
                    self.history.push((sequence, self.current.clone()));
                }
                self.end_operation(sequence);
            }
            Step::RollBack => {
                let dependency = self.writer.roll_back();
                self.end_operation(dependency);
            }
            Step::Store => {
                self.log.require_copy();
                self.store.commit_queued();
            }
            Step::Acknowledge => {
                self.log.waive_copy();
                self.store.commit_queued();
            }
            Step::Advance(reader, read) => self.advance(reader, read),
            Step::Restart(reader) => self.readers[reader] = Reader::new(self.store),
            // What the engine has survives, so from here on that is the acknowledged state.
            Step::Crash => self.log.waive_copy(),
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_store_matches_its_model(cache_bytes in select(CACHE_BYTES), mut steps in vec(step(), 1..400)) {
        let (disk, mut survivor, mut index) = (MemoryDisk::default(), State::new(), 0);
        disk.set_cache_bytes(cache_bytes);
        steps.extend([Step::Acknowledge, Step::Crash]);
        for steps in steps.split_inclusive(|step| matches!(step, Step::Crash)) {
            let store = disk.open_manual();
            let mut run = Run::start(&store, survivor);
            for step in steps {
                index += 1;
                run.take(index, step.clone());
            }
            survivor = run.acknowledged().1.clone();
            assert!(disk.open().all_rows().into_iter().eq(survivor.clone()));
        }
    }
}
