//! The directory, the journal, the guard and short space, on real files.

mod crashes;
mod damage;
mod older_format;
mod small_disk;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bytes::Bytes;
use prometheus::Registry;

use crate::{Caching, Store, StoreError};

fn open(directory: &Path) -> Result<Store, StoreError> {
    Store::open(directory, 8 << 20, &Registry::new())
}

fn key(number: u32) -> Vec<u8> {
    format!("row/{number:08}").into_bytes()
}

fn value(number: u32) -> Bytes {
    format!("{number:08}").repeat(125).into()
}

/// Commits the rows as one batch.
async fn put(store: &Store, numbers: std::ops::Range<u32>) {
    let mut transaction = store.begin();
    numbers.for_each(|number| transaction.put(&key(number), value(number), Caching::Keep));
    transaction.commit();
    store.commits().flush().await.unwrap();
}

fn assert_holds(store: &Store, numbers: impl IntoIterator<Item = u32>) {
    let expected: Vec<_> = numbers.into_iter().map(|number| (key(number).into(), value(number))).collect();
    let rows = store.all_rows();
    assert_eq!(rows.len(), expected.len());
    assert!(rows == expected);
}

async fn until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

fn overwrite(path: &Path, offset: usize, bytes: &[u8]) {
    File::options().write(true).open(path).unwrap().write_all_at(bytes, offset as u64).unwrap();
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
