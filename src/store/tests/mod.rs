//! The store's promises, whatever the engine.

mod blocking;
mod direct_reads;
mod engines;
mod model;
mod threads;
mod transactions;

use bytes::Bytes;
use fanfs_control::RowChange;
use futures_util::FutureExt;

use super::engine::{
    BACKLOG_BYTES_MAX, GROUP_BYTES_MAX, KEY_BYTES_MAX, VALUE_BYTES_MAX, WRITE_BATCH_BYTES_MAX,
};
use super::shards::SHARDS;
use super::{Caching, MemoryDisk, Sequence, Store, StoreError};

fn put(store: &Store, key: &[u8], bytes: usize) -> Sequence {
    store.put_now(key, vec![7; bytes].into())
}

#[tokio::test]
async fn a_waiter_is_released_by_its_own_group() {
    let store = MemoryDisk::default().open_manual();
    let commits = store.commits();
    let batches_per_group = GROUP_BYTES_MAX / (VALUE_BYTES_MAX + 1);
    let sequences: Vec<_> = (0..=batches_per_group).map(|_| put(&store, b"k", VALUE_BYTES_MAX)).collect();
    let mut waiters: Vec<_> =
        sequences.iter().map(|&sequence| commits.durable(sequence).boxed().fuse()).collect();
    let mut released = || waiters.iter_mut().filter_map(|waiter| waiter.now_or_never()).count();

    assert_eq!(released(), 0);
    store.commit_queued();
    assert_eq!(released(), batches_per_group);
    store.commit_queued();
    assert_eq!(released(), 1);
    // Each group wrote the key once.
    assert_eq!(store.metrics.commits.get(), 2);
    assert_eq!(store.metrics.commit_changes.get_sample_sum(), 2.0);
}

#[tokio::test]
async fn a_backlog_holds_new_work_back() {
    let store = MemoryDisk::default().open_manual();
    let commits = store.commits();
    for _ in 0..BACKLOG_BYTES_MAX / VALUE_BYTES_MAX {
        assert!(commits.room().now_or_never().is_some());
        put(&store, b"k", VALUE_BYTES_MAX);
    }
    let mut room = commits.room().boxed();
    assert!((&mut room).now_or_never().is_none());
    store.commit_queued();
    room.await;
}

#[tokio::test]
async fn nothing_is_acknowledged_after_a_failure() {
    let disk = MemoryDisk::default();
    let store = disk.open();
    let commits = store.commits();
    let before = put(&store, b"before", 1);
    let successor = disk.open();
    let after = put(&store, b"after", 1);

    assert!(matches!(commits.failed().await, StoreError::Fenced));
    assert!(commits.flush().await.is_err());
    assert!(commits.durable(before).now_or_never().is_some());
    assert!(commits.durable(after).now_or_never().is_none());
    assert_eq!(successor.get_now(b"after"), None);
}

#[tokio::test]
async fn the_largest_batches_commit_whole_and_on_their_own() {
    let (disk, count) = (MemoryDisk::default(), 3 * WRITE_BATCH_BYTES_MAX / VALUE_BYTES_MAX);
    let store = disk.open_manual();
    let mut transaction = store.begin();
    (0..count)
        .for_each(|index| transaction.put(&[index as u8], vec![0; VALUE_BYTES_MAX].into(), Caching::Keep));
    transaction.commit();
    put(&store, b"later", 1);
    store.commit_queued();
    assert_eq!(store.metrics.commit_changes.get_sample_sum(), count as f64);
    store.commit_queued();
    store.commits().flush().await.unwrap();
    assert_eq!(disk.open().all_rows().len(), count + 1);
}

#[tokio::test]
async fn a_row_beyond_the_limits_is_never_committed_nor_anything_after_it() {
    for (key_bytes, value_bytes) in [(KEY_BYTES_MAX + 1, 1), (1, VALUE_BYTES_MAX + 1)] {
        let disk = MemoryDisk::default();
        let store = disk.open();
        put(&store, &vec![0; key_bytes], value_bytes);
        put(&store, b"later", 1);
        assert!(matches!(store.commits().failed().await, StoreError::TooLarge { .. }));
        assert_eq!(disk.open().scan_now(b"", b"", 1), []);
    }
}

#[test]
fn the_cache_keeps_recent_keys_present_or_absent_through_a_scan() {
    let disk = MemoryDisk::default();
    let writer = disk.open();
    for key in 0..100 {
        put(&writer, &[key], 100);
    }
    // The keys share a shard, which gets 1000 bytes.
    disk.set_cache_bytes(1000 * SHARDS as u64);
    let store = disk.open_manual();
    let is_hit = |store: &Store, key: u8| {
        let misses = store.metrics.cache_misses.get();
        store.get_now(&[key]);
        store.metrics.cache_misses.get() == misses
    };
    assert!(!is_hit(&store, 0) && !is_hit(&store, 200));
    assert_eq!(store.all_rows().len(), 100);
    for key in 1..10 {
        assert!(is_hit(&store, 0) && is_hit(&store, 200));
        assert!(!is_hit(&store, key));
    }
    assert!(!is_hit(&store, 1));
}

#[tokio::test]
async fn an_imported_value_does_not_keep_its_request_alive() {
    let store = Store::in_memory();
    let request = Bytes::from(vec![1; 1000]);
    store.import(&[RowChange { key: "k".into(), value: Some(request.slice(..10)) }]).await.unwrap();
    assert!(request.is_unique());
}

#[test]
fn low_space_is_reported_and_clears() {
    let disk = MemoryDisk::default();
    let store = disk.open();
    for is_low in [true, false] {
        disk.set_low(is_low);
        store.commit_queued();
        assert_eq!(store.commits().space().is_low, is_low);
    }
}
