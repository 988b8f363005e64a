//! The engine against a plain map, with kills, power cuts and torn writes at any stage of its housekeeping.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use bytes::Bytes;
use fanfs_rt::rng::{one_in, random, within};
use tempfile::TempDir;

use crate::embedded::Embedded;
use crate::embedded::directory::{DATABASE, GUARD};
use crate::embedded::journal::{self, Side};
use crate::embedded::space::Usage;
use crate::engine::{Change, Engine, Generation, Key};

const STEPS: u32 = 150;
const SECTOR_BYTES: usize = 512;

type Model = BTreeMap<Key, Bytes>;

/// Dropping the engine writes no memtable out, so it leaves what a kill would.
struct Running {
    engine: Embedded,
    generation: Generation,
}

fn start(directory: &TempDir) -> Running {
    let usage = Usage { total_bytes: 1 << 28, free_bytes: if one_in(3) { 1 << 27 } else { 1 << 40 } };
    let engine = Embedded::open_measured(directory.path(), 0, Box::new(move |_| Ok(usage))).unwrap();
    Running { generation: engine.take_generation().unwrap(), engine }
}

fn any_key() -> Key {
    [within(0..3), within(0..120)].into()
}

impl Running {
    /// Commits some changes, and gives the model as it is after them.
    fn commit(&self, model: &Model) -> Model {
        let (mut model, mut changes) = (model.clone(), BTreeMap::new());
        for _ in 0..within(0..40) {
            let (key, length) = (any_key(), if one_in(10) { within(0..20_000) } else { within(0..50) });
            let value = if one_in(3) { None } else { Some(Bytes::from(vec![random(); length])) };
            match &value {
                Some(value) => model.insert(key.clone(), value.clone()),
                None => model.remove(&key),
            };
            changes.insert(key.clone(), Change { key, value });
        }
        self.engine.commit(self.generation, &Vec::from_iter(changes.values())).unwrap();
        model
    }

    fn rows(&self) -> Model {
        self.engine.scan(b"", b"", usize::MAX).unwrap().into_iter().collect()
    }

    fn check_some(&self, model: &Model) {
        let (key, limit) = (any_key(), within(1..100));
        assert_eq!(self.engine.get(&key).unwrap().as_ref(), model.get(&key));
        let expected = model.range(key.clone()..).take_while(|(other, _)| other[0] == key[0]).take(limit);
        let rows = self.engine.scan(&key[..1], &key, limit).unwrap();
        assert!(rows.iter().map(|(key, value)| (key, value)).eq(expected));
    }
}

/// Puts some of the sectors that have changed back as they were.
fn tear(path: &PathBuf, before: &[u8]) {
    let mut contents = fs::read(path).unwrap();
    let mut before = before.to_vec();
    before.resize(contents.len(), 0);
    let odds = within(1..30);
    for (sector, old) in contents.chunks_mut(SECTOR_BYTES).zip(before.chunks(SECTOR_BYTES)) {
        if sector != old && one_in(odds) {
            sector.copy_from_slice(old);
        }
    }
    fs::write(path, contents).unwrap();
}

#[test]
fn every_acknowledged_commit_survives_and_a_torn_one_is_whole_or_absent() {
    fanfs_testkit::fuzz::rounds(6, |_| {
        let directory = TempDir::new().unwrap();
        let (mut running, mut model) = (start(&directory), Model::new());
        let guard = directory.path().join(GUARD);
        let journals = Side::BOTH.map(|side| journal::path(&directory.path().join(DATABASE), side));
        let mut synced_guard = fs::read(&guard).unwrap();
        for _ in 0..STEPS {
            match within(0..20) {
                0..=10 => model = running.commit(&model),
                11..=14 => running.engine.maintain().unwrap(),
                15 | 16 if !running.engine.database.has_sealed() => running.engine.writer.lock().seal(),
                15..=17 => {
                    drop(running);
                    running = start(&directory);
                    synced_guard = fs::read(&guard).unwrap();
                    assert!(running.rows() == model);
                }
                _ => {
                    let before = journals.each_ref().map(|path| fs::read(path).unwrap());
                    let torn = running.commit(&model);
                    drop(running);
                    journals.iter().zip(&before).for_each(|(path, before)| tear(path, before));
                    fs::write(&guard, &synced_guard).unwrap();
                    running = start(&directory);
                    let rows = running.rows();
                    assert!(rows == model || rows == torn);
                    model = rows;
                }
            }
            running.check_some(&model);
        }
    });
}
