//! Disks that are small or full.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use prometheus::Registry;
use tempfile::TempDir;

use super::{assert_holds, key, open, put, until};
use crate::embedded::Embedded;
use crate::embedded::directory::{BALLAST, DATABASE};
use crate::embedded::space::Usage;
use crate::{Driver, Store};

const MIB: u64 = 1 << 20;

/// Files may come and go meanwhile.
fn used_bytes(path: &Path) -> u64 {
    let inside = path.read_dir().into_iter().flatten().flatten().map(|entry| used_bytes(&entry.path()));
    inside.sum::<u64>() + path.metadata().map_or(0, |metadata| metadata.blocks() * 512)
}

fn open_measured(directory: &Path, measure: impl Fn(&Path) -> Usage + Send + 'static) -> Store {
    let engine = Embedded::open_measured(directory, MIB, Box::new(move |path| Ok(measure(path)))).unwrap();
    Store::start(Arc::new(engine), MIB, &Registry::new(), Driver::spawn).unwrap()
}

async fn delete(store: &Store, numbers: impl IntoIterator<Item = u32>) {
    let mut transaction = store.begin();
    numbers.into_iter().for_each(|number| transaction.delete(&key(number)));
    transaction.commit();
    store.commits().flush().await.unwrap();
}

/// Adds rows until space is low, removes three in four, and waits for room. Returns the rest.
async fn fill_and_thin_out(store: &Store) -> Vec<u32> {
    let mut count = 0;
    while !store.commits().space().is_low {
        put(store, count..count + 100).await;
        count += 100;
    }
    for start in (0..count).step_by(100) {
        delete(store, (start..start + 100).filter(|number| number % 4 != 0)).await;
    }
    until(|| !store.commits().space().is_low).await;
    (0..count).step_by(4).collect()
}

#[test]
fn the_reserve_fits_small_disks_and_stays_under_the_data_servers() {
    for total_bytes in (26..50).map(|shift| 1 << shift) {
        let usage = Usage { total_bytes, free_bytes: 0 };
        assert!(usage.reserve_bytes(0) + usage.ballast_bytes() <= total_bytes / 5);
        assert!(usage.reserve_bytes(0) >= 8 * usage.step_bytes());
        if total_bytes > 512 * MIB {
            assert!(usage.reserve_bytes(total_bytes) < (total_bytes / 100).clamp(48 * MIB, 4096 * MIB));
        }
    }
}

#[tokio::test]
async fn removals_make_room_on_a_disk_that_the_store_has_filled() {
    const TOTAL_BYTES: u64 = 16 * MIB;
    let directory = TempDir::new().unwrap();
    let store = open_measured(directory.path(), |path| Usage {
        total_bytes: TOTAL_BYTES,
        free_bytes: TOTAL_BYTES.checked_sub(used_bytes(path)).expect("the store outgrew its disk"),
    });
    let kept = fill_and_thin_out(&store).await;
    assert!(kept.len() * 4 > 6_000, "only {} rows of 1 kB fitted", kept.len() * 4);
    until(|| used_bytes(&directory.path().join(DATABASE)) < 6 * MIB).await;
    drop(store);
    assert_holds(&open(directory.path()).unwrap(), kept);
}

#[tokio::test]
async fn an_idle_store_follows_the_free_space_and_loses_nothing_on_the_way() {
    let directory = TempDir::new().unwrap();
    let free = Arc::new(AtomicU64::new(4096 * MIB));
    let measured = free.clone();
    let store = open_measured(directory.path(), move |_| Usage {
        total_bytes: 8192 * MIB,
        free_bytes: measured.load(Ordering::Relaxed),
    });
    let mut count = 0;
    for (free_bytes, is_low) in [(4096 * MIB, false), (0, true), (100 * MIB, false), (2048 * MIB, false)] {
        free.store(free_bytes, Ordering::Relaxed);
        until(|| store.commits().space().free_bytes == free_bytes).await;
        until(|| store.commits().space().is_low == is_low).await;
        for _ in 0..20 {
            put(&store, count..count + 100).await;
            count += 100;
        }
        assert_holds(&store, 0..count);
    }
    drop(store);
    assert_holds(&open(directory.path()).unwrap(), 0..count);
}

/// Appends to `path` until not one more byte fits.
fn fill_disk(path: &Path) {
    let mut file = File::options().append(true).create(true).open(path).unwrap();
    for bytes in [1 << 20, 4096, 1] {
        let chunk = vec![1; bytes];
        while file.write_all(&chunk).is_ok() {}
    }
}

#[tokio::test]
#[ignore = "fills the file system at FANFS_SMALL_DISK; see docs/internals/store.md"]
async fn a_real_disk_fills_up_and_recovers() {
    let disk = PathBuf::from(std::env::var_os("FANFS_SMALL_DISK").expect("FANFS_SMALL_DISK is not set"));
    let scratch = TempDir::new_in(&disk).unwrap();
    let (directory, filler) = (scratch.path().join("store"), scratch.path().join("filler"));
    let usage = Usage::of(&disk).unwrap();
    assert!(usage.total_bytes <= 1024 * MIB, "{disk:?} is not a small file system");
    let ballast_bytes = || directory.join(BALLAST).metadata().unwrap().len();

    // statvfs hides the full disk, as it does a quota, so that the workers run into it.
    let open_blind = || open_measured(&directory, move |_| Usage { free_bytes: 4096 * MIB, ..usage });
    let store = open_blind();
    put(&store, 0..200).await;
    fill_disk(&filler);
    put(&store, 200..600).await;
    drop(store);

    // Now there is room for a commit, but not for its flush.
    fs::remove_file(&filler).unwrap();
    let store = open_blind();
    until(|| ballast_bytes() == usage.ballast_bytes()).await;
    fill_disk(&filler);
    let filler_file = File::options().write(true).open(&filler).unwrap();
    filler_file.set_len(filler_file.metadata().unwrap().len() - 400_000).unwrap();
    filler_file.sync_all().unwrap();
    drop(filler_file);
    put(&store, 600..900).await;
    for number in 900..1000 {
        put(&store, number..number + 1).await;
    }
    drop(store);

    // Someone takes every free byte, again and again, and the server restarts meanwhile.
    for start in (0..1000).step_by(100) {
        fill_disk(&filler);
        let store = open(&directory).unwrap();
        assert!(store.commits().space().is_low);
        assert_holds(&store, start..1000);
        for number in start..start + 100 {
            fill_disk(&filler);
            delete(&store, [number]).await;
        }
    }

    let store = open(&directory).unwrap();
    fs::remove_file(&filler).unwrap();
    until(|| !store.commits().space().is_low && ballast_bytes() == usage.ballast_bytes()).await;

    let kept = fill_and_thin_out(&store).await;
    assert!(kept.len() as u64 * 4 * 1000 > usage.total_bytes / 3);
    drop(store);
    assert_holds(&open(&directory).unwrap(), kept);
}
