//! Damaged archives and stamps.

use fanfs_control::{Bucket, RemoteFault, Stamp};
use fanfs_rt::rng::{pick, within};
use fanfs_testkit::fuzz::{damaged, rounds};
use object_store::ObjectStoreExt;

use crate::memory::MemoryBucket;
use crate::{Archive, FRAME_BYTES, Prefix};

#[test]
fn buckets_and_imported_sources() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let bucket = MemoryBucket::default();
    let prefix = bucket.buckets().open(&Bucket::at("s3://cold/top")).unwrap();
    let data: Vec<u8> = (0..3 * FRAME_BYTES).map(|at| (at % 251) as u8).collect();
    rounds(200, |_| {
        let length = pick(&[0, within(1..40), within(0..=data.len()), FRAME_BYTES as usize]);
        runtime.block_on(damaged_key(&prefix, &data[..length]));
        runtime.block_on(damaged_stamp(&prefix));
    });
}

/// Checks that each frame of a damaged key reads as it was written, or not at all.
async fn damaged_key(prefix: &Prefix, data: &[u8]) {
    let length = data.len() as u64;
    let archive = Archive::new(prefix.clone(), "archived", length).unwrap();
    let whole = archive.encode(0, data);
    let stored = damaged(&whole);
    let mut is_refused = false;
    prefix.store.put(&archive.key, stored.clone().into()).await.unwrap();
    for start in (0..length.max(1)).step_by(FRAME_BYTES as usize) {
        let end = length.min(start + FRAME_BYTES);
        match archive.read(start..end).await {
            Ok(read) => assert!(read == data[start as usize..end as usize]),
            Err(_) => is_refused = true,
        }
    }
    assert_eq!(is_refused, stored != whole);
}

async fn damaged_stamp(prefix: &Prefix) {
    let key = prefix.key(b"imported").unwrap();
    prefix.store.put(&key, "data".into()).await.unwrap();
    let stamp = crate::stamp_of_object(&prefix.store.head(&key).await.unwrap()).unwrap();
    let changed = Stamp(damaged(&stamp.0).into());
    match prefix.read(b"imported", &changed, 0..4).await {
        Ok(_) => assert_eq!(changed, stamp),
        Err(fault) => assert!(changed != stamp && matches!(fault, RemoteFault::Bad { .. })),
    }
}
