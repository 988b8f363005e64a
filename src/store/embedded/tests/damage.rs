//! What a start does with a directory that is taken, foreign, newer or damaged.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use tempfile::TempDir;

use super::{assert_holds, assert_refused, key, open, overwrite, put, value};
use crate::embedded::directory::{DATABASE, GUARD};
use crate::embedded::guard::{self, Guard, SLOT_BYTES};
use crate::embedded::journal::{self, Side};
use crate::embedded::{Embedded, record};
use crate::engine::{Change, Engine};
use crate::{FORMAT_VERSION, StoreError};

const ROWS: u32 = 40;

/// A stopped store with one row to a commit.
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

/// As [`stopped_store`], but the rows from 20 on are in the journal's second file.
fn store_with_two_journals(is_flushed: bool) -> TempDir {
    let directory = TempDir::new().unwrap();
    let engine = Embedded::open(directory.path(), 0).unwrap();
    let generation = engine.take_generation().unwrap();
    for number in 0..ROWS {
        if number == 20 {
            engine.writer.lock().seal();
        }
        engine
            .commit(generation, &[&Change { key: key(number).into(), value: Some(value(number)) }])
            .unwrap();
    }
    if is_flushed {
        engine.database.flush().unwrap();
    }
    directory
}

fn journal_path(directory: &TempDir, side: Side) -> PathBuf {
    journal::path(&directory.path().join(DATABASE), side)
}

fn commits_end(contents: &[u8]) -> usize {
    record::read_all(contents).last().unwrap().1.end as usize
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
    for stray in ["notes.txt", "guard.bak", "database/.DS_Store", "database/journal-a.bak"] {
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
        overwrite(&directory.path().join(GUARD), 0, &guard::encode(version, 0));
        assert_refused(directory.path(), &format!("has format version {version}"));
    }
}

#[test]
fn a_newer_format_is_found_in_the_journal_and_the_tables_too() {
    for is_flushed in [false, true] {
        let directory = TempDir::new().unwrap();
        let engine = Embedded::open(directory.path(), 0).unwrap();
        engine.writer.lock().header.version += 1;
        engine.commit(engine.take_generation().unwrap(), &[]).unwrap();
        if is_flushed {
            engine.writer.lock().seal();
            engine.database.flush().unwrap();
        }
        drop(engine);
        assert!(matches!(open(directory.path()), Err(StoreError::OtherFormat { .. })));
    }
}

#[tokio::test]
async fn a_zeroed_journal_block_is_refused_and_kept_as_evidence() {
    let directory = stopped_store().await;
    let path = journal_path(&directory, Side::A);
    let intact = fs::read(&path).unwrap();
    for offset in (0..commits_end(&intact)).step_by(4096) {
        overwrite(&path, offset, &[0; 4096]);
        assert_refused(directory.path(), "commits up to 41 were acknowledged");
        fs::write(&path, &intact).unwrap();
    }
    assert_holds(&open(directory.path()).unwrap(), 0..ROWS);
}

#[test]
fn damage_in_a_sealed_journal_is_refused_though_the_last_commit_survives() {
    let directory = store_with_two_journals(false);
    let path = journal_path(&directory, Side::A);
    let intact = fs::read(&path).unwrap();
    for (offset, message) in [(0, "skip from commit 0 to 22"), (8192, "skip from commit 8 to 22")] {
        overwrite(&path, offset, &[0; 4096]);
        assert_refused(directory.path(), message);
        fs::write(&path, &intact).unwrap();
    }
    assert_holds(&open(directory.path()).unwrap(), 0..ROWS);
}

#[test]
fn damage_in_a_journal_whose_commits_are_in_tables_loses_nothing() {
    let directory = store_with_two_journals(true);
    overwrite(&journal_path(&directory, Side::A), 8192, &[0; 4096]);
    assert_holds(&open(directory.path()).unwrap(), 0..ROWS);
}

#[test]
fn tables_that_have_gone_back_in_time_are_refused() {
    let directory = store_with_two_journals(true);
    let (tree, blank) = ("database/keyspaces", TempDir::new().unwrap());
    drop(open(blank.path()).unwrap());
    fs::write(journal_path(&directory, Side::A), "").unwrap();
    fs::remove_dir_all(directory.path().join(tree)).unwrap();
    fs::rename(blank.path().join(tree), directory.path().join(tree)).unwrap();
    assert_refused(directory.path(), "skip from commit 0 to 22");
}

#[tokio::test]
async fn a_torn_commit_that_was_never_acknowledged_is_dropped() {
    let directory = stopped_store().await;
    let guard = fs::read(directory.path().join(GUARD)).unwrap();
    let end = commits_end(&fs::read(journal_path(&directory, Side::A)).unwrap());
    put(&open(directory.path()).unwrap(), ROWS..ROWS + 5).await;
    fs::write(directory.path().join(GUARD), guard).unwrap();
    // Within a value, where only the checksum shows it.
    overwrite(&journal_path(&directory, Side::A), end + 200, &[0; 512]);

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
        ("database/keyspaces", "database is missing"),
        ("database/journal-a", "journal is missing"),
        ("database/journal-b", "journal is missing"),
    ] {
        fs::rename(directory.path().join(part), &aside).unwrap();
        assert_refused(directory.path(), message);
        fs::rename(&aside, directory.path().join(part)).unwrap();
    }
}

#[tokio::test]
async fn a_database_behind_the_guard_is_refused_whatever_its_journal() {
    let directory = stopped_store().await;
    overwrite(&directory.path().join(GUARD), 0, &guard::encode(FORMAT_VERSION, 99));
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
