//! What a start does with a directory that is taken, foreign, newer or damaged.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use super::{assert_holds, open, put};
use crate::embedded::directory::{DATABASE, GUARD};
use crate::embedded::guard::{self, Guard, Mark, SLOT_BYTES};
use crate::embedded::{Embedded, journal};
use crate::engine::Engine;
use crate::{FORMAT_VERSION, StoreError};

const ROWS: u32 = 40;

/// A stopped store with one row to a commit, and a journal without its empty tail.
async fn stopped_store() -> TempDir {
    let directory = TempDir::new().unwrap();
    let store = open(directory.path()).unwrap();
    for number in 0..ROWS {
        put(&store, number..number + 1).await;
    }
    drop(store);
    drop(open(directory.path()).unwrap());
    directory
}

fn journal_path(directory: &TempDir, id: u64) -> PathBuf {
    journal::path(&directory.path().join(DATABASE), id)
}

fn overwrite(path: &Path, offset: usize, bytes: &[u8]) {
    File::options().write(true).open(path).unwrap().write_all_at(bytes, offset as u64).unwrap();
}

/// Where each batch ends.
fn batch_ends(contents: &[u8]) -> Vec<usize> {
    let batches =
        std::iter::successors(journal::read_batch(contents), |&(_, rest)| journal::read_batch(rest));
    batches.map(|(_, rest)| contents.len() - rest.len()).collect()
}

fn fingerprints(directory: &Path) -> BTreeMap<PathBuf, blake3::Hash> {
    let mut files = BTreeMap::new();
    for path in directory.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.extend(fingerprints(&path));
        } else if !path.ends_with("ballast") {
            files.insert(path.clone(), blake3::hash(&fs::read(path).unwrap()));
        }
    }
    files
}

/// Two starts are refused with `message`, and change nothing.
fn assert_refused(directory: &Path, message: &str) {
    let before = fingerprints(directory);
    for _ in 0..2 {
        let error = open(directory).err().expect("the store opened").to_string();
        assert!(error.contains(message), "{error}");
    }
    assert_eq!(fingerprints(directory), before);
}

#[tokio::test]
async fn a_fuzzed_journal_gives_only_commits_that_it_had() {
    let contents = fs::read(journal_path(&stopped_store().await, 0)).unwrap();
    let commits = |contents: &[u8]| -> Vec<u64> {
        let batches =
            std::iter::successors(journal::read_batch(contents), |&(_, rest)| journal::read_batch(rest));
        batches.map(|(commit, _)| commit).collect()
    };
    let (whole, used) = (commits(&contents), &contents[..batch_ends(&contents).pop().unwrap()]);
    fanfs_testkit::fuzz::rounds(200, |_| {
        assert!(commits(&fanfs_testkit::fuzz::damaged(used)).iter().all(|commit| whole.contains(commit)));
    });
}

#[test]
fn a_missing_directory_is_created_private() {
    let parent = TempDir::new().unwrap();
    let directory = parent.path().join("new/store");
    open(&directory).unwrap();
    assert_eq!(directory.metadata().unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn stray_files_are_left_alone() {
    let directory = TempDir::new().unwrap();
    fs::create_dir(directory.path().join("lost+found")).unwrap();
    for stray in ["notes.txt", "guard.bak", "database/.DS_Store", "database/0.jnl.bak"] {
        fs::write(directory.path().join(stray), "mine").unwrap();
        open(directory.path()).unwrap();
        assert_eq!(fs::read(directory.path().join(stray)).unwrap(), b"mine");
    }
}

#[test]
fn a_second_server_is_refused_until_the_first_stops() {
    let directory = TempDir::new().unwrap();
    let first = open(directory.path()).unwrap();
    assert!(matches!(open(directory.path()), Err(StoreError::Locked(_))));
    drop(first);
    open(directory.path()).unwrap();
}

#[tokio::test]
async fn another_format_is_refused_by_name() {
    let directory = stopped_store().await;
    for version in [1, FORMAT_VERSION + 1] {
        overwrite(&directory.path().join(GUARD), 0, &guard::encode(version, Mark::default()));
        assert_refused(directory.path(), &format!("has format version {version}"));
    }
}

#[test]
fn the_first_commit_raises_an_older_format() {
    let directory = TempDir::new().unwrap();
    for (version, stored) in [(Some(2), 2), (None, FORMAT_VERSION), (Some(3), 3), (None, FORMAT_VERSION)] {
        let engine = Embedded::open(directory.path(), 0).unwrap();
        if let Some(version) = version {
            engine.writer.lock().header.version = version;
        }
        engine.commit(engine.take_generation().unwrap(), &[]).unwrap();
        assert_eq!(engine.database.header().unwrap().unwrap().version, stored);
    }
}

#[test]
fn a_newer_format_is_found_in_the_database_too() {
    let directory = TempDir::new().unwrap();
    let engine = Embedded::open(directory.path(), 0).unwrap();
    engine.writer.lock().header.version += 1;
    engine.commit(engine.take_generation().unwrap(), &[]).unwrap();
    drop(engine);
    assert!(matches!(open(directory.path()), Err(StoreError::OtherFormat { .. })));
}

#[tokio::test]
async fn a_zeroed_journal_block_is_refused_and_kept_as_evidence() {
    let directory = stopped_store().await;
    let path = journal_path(&directory, 0);
    let intact = fs::read(&path).unwrap();
    for offset in (0..intact.len()).step_by(4096) {
        overwrite(&path, offset, &[0; 4096]);
        assert_refused(directory.path(), "commits up to 41 were acknowledged");
        fs::write(&path, &intact).unwrap();
    }
    assert_holds(&open(directory.path()).unwrap(), 0..ROWS);
}

#[tokio::test]
async fn damage_in_a_sealed_journal_is_refused_though_the_last_commit_survives() {
    let directory = stopped_store().await;
    let intact = fs::read(journal_path(&directory, 0)).unwrap();
    let (sealed, active) = intact.split_at(batch_ends(&intact)[20]);
    fs::write(journal_path(&directory, 1), active).unwrap();
    let mark = Mark { commit: u64::from(ROWS) + 1, journal: Some(1) };
    overwrite(&directory.path().join(GUARD), 0, &guard::encode(FORMAT_VERSION, mark));
    for (offset, message) in [(0, "0.jnl breaks off at byte 0"), (8192, "skip from commit 8 to 22")] {
        fs::write(journal_path(&directory, 0), sealed).unwrap();
        overwrite(&journal_path(&directory, 0), offset, &[0; 4096]);
        assert_refused(directory.path(), message);
    }
    fs::write(journal_path(&directory, 0), sealed).unwrap();
    assert_holds(&open(directory.path()).unwrap(), 0..ROWS);
}

#[tokio::test]
async fn a_torn_commit_that_was_never_acknowledged_is_dropped() {
    let directory = stopped_store().await;
    let guard = fs::read(directory.path().join(GUARD)).unwrap();
    let end = journal_path(&directory, 0).metadata().unwrap().len() as usize;
    put(&open(directory.path()).unwrap(), ROWS..ROWS + 5).await;
    fs::write(directory.path().join(GUARD), guard).unwrap();
    // Within a value, where only the checksum shows it.
    overwrite(&journal_path(&directory, 0), end + 200, &[0; 512]);

    let store = open(directory.path()).unwrap();
    assert_holds(&store, 0..ROWS);
    put(&store, ROWS..ROWS + 1).await;
    drop(store);
    assert_holds(&open(directory.path()).unwrap(), 0..ROWS + 1);
}

#[tokio::test]
async fn the_guard_survives_the_loss_of_either_slot_but_not_both() {
    let directory = stopped_store().await;
    let path = directory.path().join(GUARD);
    let intact = fs::read(&path).unwrap();
    for slot in 0..2 {
        fs::write(&path, &intact).unwrap();
        overwrite(&path, slot * SLOT_BYTES + 14, b"torn");
        assert_holds(&open(directory.path()).unwrap(), 0..ROWS);
    }
    overwrite(&path, 14, b"torn");
    assert_refused(directory.path(), "guard file is unreadable");
}

#[tokio::test]
async fn a_missing_part_is_refused() {
    let directory = stopped_store().await;
    let elsewhere = TempDir::new().unwrap();
    let aside = elsewhere.path().join("part");
    for (part, message) in [
        (GUARD, "guard file is missing"),
        (DATABASE, "database is missing"),
        ("database/0.jnl", "journal is missing"),
    ] {
        fs::rename(directory.path().join(part), &aside).unwrap();
        assert_refused(directory.path(), message);
        fs::rename(&aside, directory.path().join(part)).unwrap();
    }
}

#[tokio::test]
async fn a_database_behind_the_guard_is_refused_whatever_its_journal() {
    let directory = stopped_store().await;
    let mark = Mark { commit: 99, journal: Some(7) };
    overwrite(&directory.path().join(GUARD), 0, &guard::encode(FORMAT_VERSION, mark));
    assert_refused(directory.path(), "its database ends at commit 41");
}

#[tokio::test]
async fn an_interrupted_creation_starts_over_but_never_erases_rows() {
    let directory = TempDir::new().unwrap();
    drop(open(directory.path()).unwrap());
    Guard::create(&directory.path().join(GUARD)).unwrap();
    put(&open(directory.path()).unwrap(), 0..1).await;

    Guard::create(&directory.path().join(GUARD)).unwrap();
    assert_refused(directory.path(), "guard file is older than its database");
}

#[tokio::test]
async fn no_mangled_batch_is_taken_for_whole() {
    let directory = stopped_store().await;
    let contents = fs::read(journal_path(&directory, 0)).unwrap();
    let ends = batch_ends(&contents);
    let batch = &contents[ends[0]..ends[1]];
    let mut random = StdRng::seed_from_u64(1);
    for index in 0..batch.len() {
        assert_eq!(journal::read_batch(&batch[..index]), None);
        let mut mangled = batch.to_vec();
        mangled[index] ^= random.random_range(1..=255);
        // fjall's own sequence number is outside its checksum.
        assert_eq!(journal::read_batch(&mangled).is_some(), (5..13).contains(&index), "byte {index}");
    }
}
