//! Stores that fjall wrote, as releases up to format 4 used it.

use std::fs;
use std::path::{Path, PathBuf};

use fjall::{CompressionType, KeyspaceCreateOptions, PersistMode};
use tempfile::TempDir;

use super::{assert_holds, assert_refused, fingerprints, key, open, overwrite, put, until, value};
use crate::FORMAT_VERSION;
use crate::embedded::directory::{DATABASE, GUARD};
use crate::embedded::guard::{self, SLOT_BYTES};
use crate::embedded::record::Header;
use crate::embedded::tables::{HEADER_KEY, ROW_TAG};
use crate::embedded::{Embedded, fjall_journal};
use crate::engine::{Engine, Generation};

const COMMITS: u32 = 40;

fn write_guard(directory: &Path, commit: u32) {
    let mut slot = guard::encode(4, commit.into());
    slot.resize(SLOT_BYTES, 0);
    fs::write(directory.join(GUARD), slot.repeat(2)).unwrap();
}

/// Gives a store whose commit `n` has put row `n`, and if `n` is even deleted row `n / 2`. The commits up to `flushed`
/// are in a table, and all are in the journal.
fn older_store(flushed: u32) -> TempDir {
    let directory = TempDir::new().unwrap();
    let builder = fjall::Database::builder(directory.path().join(DATABASE));
    let database = builder.journal_compression(CompressionType::None).open().unwrap();
    let rows = database.keyspace("rows", KeyspaceCreateOptions::default).unwrap();
    for number in 1..=COMMITS {
        let (mut batch, mut header) = (database.batch(), Vec::new());
        Header { version: 4, generation: Generation(7), commit: number.into() }.encode(&mut header);
        batch.insert(&rows, HEADER_KEY, header);
        batch.insert(&rows, [ROW_TAG, &key(number)].concat(), &value(number)[..]);
        if number % 2 == 0 {
            batch.remove(&rows, [ROW_TAG, &key(number / 2)].concat());
        }
        batch.durability(Some(PersistMode::Buffer)).commit().unwrap();
        if number == flushed {
            rows.rotate_memtable_and_wait().unwrap();
        }
    }
    drop((rows, database));
    // The empty tail would only slow the tests down.
    let journal = fs::File::options().write(true).open(journal_path(&directory, 0)).unwrap();
    journal.set_len(1 << 16).unwrap();
    write_guard(directory.path(), COMMITS);
    directory
}

fn journal_path(directory: &TempDir, id: u64) -> PathBuf {
    directory.path().join(DATABASE).join(format!("{id}.jnl"))
}

fn batch_ends(contents: &[u8]) -> Vec<usize> {
    fjall_journal::read_all(contents).map(|(_, end)| end as usize).collect()
}

#[tokio::test]
async fn it_opens_whole_and_its_journal_goes_once_that_is_in_tables() {
    for flushed in [0, 25, COMMITS] {
        let directory = older_store(flushed);
        let store = open(directory.path()).unwrap();
        assert_holds(&store, 21..=COMMITS);
        put(&store, 41..42).await;
        until(|| !journal_path(&directory, 0).exists()).await;
        assert_holds(&store, 21..42);
        drop(store);
        assert_holds(&open(directory.path()).unwrap(), 21..42);
    }
}

#[test]
fn only_a_commit_raises_the_format_and_then_in_both_slots() {
    let directory = older_store(25);
    let before = fingerprints(directory.path());
    let engine = Embedded::open(directory.path(), 0).unwrap();
    assert_eq!(engine.take_generation().unwrap(), Generation(8));
    engine.maintain().unwrap();
    drop(engine);
    let after = fingerprints(directory.path());
    assert!(
        [directory.path().join(GUARD), journal_path(&directory, 0)]
            .iter()
            .all(|path| before[path] == after[path])
    );

    let engine = Embedded::open(directory.path(), 0).unwrap();
    engine.commit(engine.take_generation().unwrap(), &[]).unwrap();
    for slot in fs::read(directory.path().join(GUARD)).unwrap().chunks(SLOT_BYTES) {
        assert_eq!(slot[8..12], FORMAT_VERSION.to_be_bytes());
    }
    // Both kinds of journal now hold commits that the tables lack.
    drop(engine);
    assert_holds(&open(directory.path()).unwrap(), 21..=COMMITS);
}

#[test]
fn a_zeroed_journal_block_is_refused_and_kept_as_evidence() {
    let directory = older_store(0);
    let path = journal_path(&directory, 0);
    let intact = fs::read(&path).unwrap();
    for offset in (0..batch_ends(&intact).pop().unwrap()).step_by(4096) {
        overwrite(&path, offset, &[0; 4096]);
        assert_refused(directory.path(), "commits up to 40 were acknowledged");
        fs::write(&path, &intact).unwrap();
    }
}

#[test]
fn damage_in_a_sealed_journal_is_refused_though_the_last_commit_survives() {
    let directory = older_store(0);
    let intact = fs::read(journal_path(&directory, 0)).unwrap();
    let ends = batch_ends(&intact);
    let (sealed, active) = intact.split_at(ends[19]);
    fs::write(journal_path(&directory, 1), active).unwrap();
    for (offset, message) in [(0, "skip from commit 0 to 21"), (ends[6], "skip from commit 7 to 21")] {
        fs::write(journal_path(&directory, 0), sealed).unwrap();
        overwrite(&journal_path(&directory, 0), offset, &[0; 4096]);
        assert_refused(directory.path(), message);
    }
    fs::write(journal_path(&directory, 0), sealed).unwrap();
    assert_holds(&open(directory.path()).unwrap(), 21..=COMMITS);
}

#[tokio::test]
async fn a_torn_commit_that_was_never_acknowledged_is_dropped() {
    let directory = older_store(25);
    let path = journal_path(&directory, 0);
    overwrite(&path, batch_ends(&fs::read(&path).unwrap())[38] + 200, &[0; 512]);
    write_guard(directory.path(), COMMITS - 1);
    let store = open(directory.path()).unwrap();
    put(&store, 50..51).await;
    drop(store);
    assert_holds(&open(directory.path()).unwrap(), (20..COMMITS).chain([50]));
}

#[test]
fn a_guard_of_an_unfinished_store_never_erases_rows() {
    let directory = older_store(0);
    write_guard(directory.path(), 0);
    assert_refused(directory.path(), "guard file is older than its database");
}

#[test]
fn a_fuzzed_journal_gives_only_commits_that_it_had() {
    let contents = fs::read(journal_path(&older_store(0), 0)).unwrap();
    let whole = Vec::from_iter(fjall_journal::read_all(&contents).map(|(commit, _)| commit));
    let used = &contents[..batch_ends(&contents).pop().unwrap()];
    fanfs_testkit::fuzz::rounds(200, |_| {
        let damaged = fanfs_testkit::fuzz::damaged(used);
        assert!(fjall_journal::read_all(&damaged).all(|(commit, _)| whole.contains(&commit)));
    });
}

#[test]
fn no_mangled_batch_is_taken_for_whole() {
    let contents = fs::read(journal_path(&older_store(0), 0)).unwrap();
    let ends = batch_ends(&contents);
    let batch = &contents[ends[0]..ends[1]];
    for index in 0..batch.len() {
        assert!(batch_ends(&batch[..index]).is_empty());
        let mut mangled = batch.to_vec();
        mangled[index] ^= 1 << (index % 8);
        // fjall's own sequence number is outside its checksum.
        assert_eq!(batch_ends(&mangled).len() == 1, (5..13).contains(&index), "byte {index}");
    }
}
