//! The directory, the guard and short space, on real files.

mod damage;
mod small_disk;

use std::path::Path;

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
