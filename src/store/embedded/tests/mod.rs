//! The folder, the guard and short space, on real files.

mod damage;
mod small_disk;

use std::path::Path;

use bytes::Bytes;
use prometheus::Registry;

use crate::{Store, StoreError};

fn open(folder: &Path) -> Result<Store, StoreError> {
    Store::open(folder, 8 << 20, &Registry::new())
}

fn key(number: u32) -> Vec<u8> {
    format!("row/{number:08}").into_bytes()
}

fn value(number: u32) -> Bytes {
    format!("{number:08}").repeat(125).into()
}

/// Commits the rows as one unit.
async fn put(store: &mut Store, numbers: std::ops::Range<u32>) {
    numbers.for_each(|number| store.put(&key(number), value(number)));
    store.finish();
    store.commits().flush().await.unwrap();
}

fn assert_holds(store: &mut Store, numbers: impl IntoIterator<Item = u32>) {
    let expected: Vec<_> = numbers.into_iter().map(|number| (key(number).into(), value(number))).collect();
    let rows = store.scan(b"", b"", usize::MAX).unwrap();
    assert_eq!(rows.len(), expected.len());
    assert!(rows == expected);
}
