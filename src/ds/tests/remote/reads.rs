use std::os::unix::ffi::OsStrExt;

use futures_util::future::join_all;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::*;

#[tokio::test(start_paused = true)]
async fn any_range_reads_as_in_a_plain_file_and_is_downloaded_once() {
    let (_network, rig, bucket) = simulated().await;
    let (length, size) = (3 * MIB + 11, 3 * MIB + 5000);
    let mut file = pattern(length).to_vec();
    let copy = rig.archive(1, &file.clone().into()).await;
    rig.write(1, 0, &"not these".into()).await;
    file.resize(size as usize, 0);
    rig.mds.script().ends = [FileEnd::Size(BASE + size); 100].into();
    bucket.set(Condition::Slow(Duration::from_millis(50)));
    let before = bucket.counts().bytes_got;

    fanfs_rt::rng::reseed(1);
    let mut ranges = vec![(0, 0), (length - 1, 1), (length - 1, 2), (length, MIB), (size + 1, 1)];
    ranges.extend((0..60).map(|_| (fanfs_rt::rng::within(0..size), fanfs_rt::rng::within(1..=MIB))));
    let reads = ranges.iter().map(|&(offset, count)| rig.read_at(at(1, Rights::REMOTE, offset), count));
    let (reads, fetched) = tokio::join!(join_all(reads), rig.fetch(2, &copy));
    let mut read_bytes = 0;
    for (read, &(offset, count)) in reads.into_iter().zip(&ranges) {
        let (read, end) = (read.unwrap(), size.min(offset + count));
        assert!(read.data == file[offset.min(end) as usize..end as usize], "{count} at {offset}");
        assert_eq!(read.eof, end == size);
        read_bytes += read.data.len();
    }
    assert_eq!(fetched, RemoteOutcome::Done);
    assert!((length..length + KIB).contains(&(bucket.counts().bytes_got - before)));
    let metrics = TextEncoder::new().encode_to_string(&rig.registry.gather()).unwrap();
    assert!(
        metrics.contains(&format!("fanfs_io_bytes_total{{op=\"read\",route=\"direct\"}} {read_bytes}\n"))
    );
    assert!(
        metrics.contains(&format!("fanfs_ds_remote_bytes_total{{kind=\"bucket\",op=\"write\"}} {length}\n"))
    );
}

#[tokio::test(start_paused = true)]
async fn a_reader_in_order_seldom_waits() {
    let (_network, rig, bucket) = simulated().await;
    rig.archive(1, &pattern(8 * MIB)).await;
    let (delay, started) = (Duration::from_millis(100), Instant::now());
    bucket.set(Condition::Slow(delay));
    assert!(rig.read_all(1, Rights::REMOTE, 8 * MIB).await == pattern(8 * MIB));
    assert!(started.elapsed() < 8 * delay, "{:?} for 32 chunks", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn bytes_that_arrive_after_a_fence_or_without_a_lease_are_not_sent() {
    let (_network, rig, bucket) = simulated().await;
    for object in [1, 2] {
        rig.archive(object, &pattern(100)).await;
    }
    bucket.set(Condition::Slow(Duration::from_secs(2)));
    let (read, ()) = tokio::join!(rig.read_through(1, 0, 10), async {
        sleep(Duration::from_secs(1)).await;
        rig.mds.apply(1, Epoch(11), Action::Release).await;
    });
    assert_eq!(read, Err(Status::Stale));

    let (read, ()) = tokio::join!(rig.read_through(2, 0, 10), async {
        sleep(Duration::from_millis(100)).await;
        rig.mds.script().withholds_lease = true;
        sleep(Duration::from_secs(10)).await;
        rig.mds.apply(2, Epoch(11), Action::Release).await;
        rig.mds.script().withholds_lease = false;
    });
    assert_eq!(read, Err(Status::Stale));
    assert_eq!(rig.read_through(3, 0, 10).await, Err(Status::Stale));
}

#[tokio::test(start_paused = true)]
async fn damage_is_reported_and_is_an_error() {
    let (_network, rig, bucket) = simulated().await;
    for object in 1..=4 {
        rig.archive(object, &pattern(MIB)).await;
    }
    bucket.edit(&key(1), |stored| stored[600 << 10] ^= 1).await;
    bucket.edit(&key(2), |stored| stored.truncate(100)).await;
    rig.erase(3).await;
    assert_eq!(rig.read_through(1, 0, 100).await.unwrap(), pattern(100));
    for object in 1..=3 {
        assert_eq!(rig.read_through(object, 599 << 10, 4096).await, Err(Status::Io));
        assert!(matches!(&rig.take_troubles()[..], [trouble] if is_bad(trouble)));
        assert!(is_bad(&rig.order(RemoteTask::Verify(rig.archived(object, MIB))).await));
        assert!(is_bad(&rig.fetch(object + 10, &rig.archived(object, MIB)).await));
    }

    assert_eq!(rig.order(RemoteTask::Verify(rig.archived(4, MIB))).await, RemoteOutcome::Done);
    rig.read_through(4, 0, 1).await.unwrap();
    rig.mds.script().remotes.clear();
    rig.erase(4).await;
    assert_eq!(rig.read_through(4, MIB - 1, 1).await, Err(Status::Stale));
    assert_eq!(rig.take_troubles(), []);
}

#[tokio::test(start_paused = true)]
async fn a_bucket_in_trouble_is_waited_for() {
    let (_network, rig, bucket) = simulated().await;
    let slow = Condition::Slow(Duration::from_secs(12));
    for (object, condition) in (1..).zip([Condition::Throttling, Condition::Absent, Condition::Hung, slow]) {
        bucket.set(Condition::Healthy);
        rig.archive(object, &pattern(100)).await;
        bucket.set(condition);
        assert_eq!(rig.read_through(object, 0, 100).await, Err(Status::Jukebox));
        sleep(Duration::from_secs(4)).await;
        assert!(matches!(&rig.take_troubles()[..], [trouble] if is_away(trouble)), "{condition:?}");
        let (read, ()) = tokio::join!(rig.read_through(object, 0, 100), async {
            sleep(Duration::from_millis(500)).await;
            bucket.set(if condition == slow { slow } else { Condition::Healthy });
        });
        assert_eq!(read.unwrap(), pattern(100));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_follows_a_bucket_to_its_new_endpoint() {
    for condition in [Condition::Absent, Condition::Hung] {
        let (_network, old, mut new) = (Network::install(), MemoryBucket::default(), MemoryBucket::default());
        new.contents = old.contents.clone();
        let stores = [old.clone(), new];
        let mut rig = Rig::start(Buckets::new(move |_, endpoint| {
            Ok(Arc::new(stores[usize::from(endpoint.is_some())].clone()))
        }))
        .await;
        rig.archive(1, &pattern(100)).await;
        old.set(condition);
        assert_eq!(rig.read_through(1, 0, 100).await, Err(Status::Jukebox));
        rig.bucket.endpoint = Some("http://127.0.0.1:1".into());
        rig.describe(1, rig.archived(1, 100));
        // As Linux retries.
        sleep(Duration::from_secs(5)).await;
        let _ = rig.read_through(1, 0, 100).await;
        assert_eq!(rig.read_through(1, 0, 100).await, Ok(pattern(100)), "{condition:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_bucket_that_hangs_delays_no_other_file_on_the_connection() {
    let (_network, hung) = (Network::install(), MemoryBucket::default());
    let stores = [MemoryBucket::default(), hung.clone()];
    let mut rig =
        Rig::start(Buckets::new(move |name, _| Ok(Arc::new(stores[usize::from(name == "cold")].clone()))))
            .await;
    rig.archive(1, &pattern(MIB)).await;
    rig.bucket.url = "s3://healthy".into();
    rig.archive(2, &pattern(MIB)).await;
    hung.set(Condition::Hung);
    let started = Instant::now();
    let (reads, ()) = tokio::join!(join_all((0..2000).map(|_| rig.read_through(1, 0, MIB))), async {
        sleep(Duration::from_secs(1)).await;
        for rights in [Rights::empty(), Rights::REMOTE] {
            assert!(rig.read_all(2, rights, MIB).await == pattern(MIB));
        }
        assert!(started.elapsed() < Duration::from_secs(2));
    });
    assert!(reads.iter().all(|read| *read == Err(Status::Jukebox)));
}

#[tokio::test(start_paused = true)]
async fn an_imported_object_is_never_mixed_with_its_successor() {
    let (_network, rig, bucket) = simulated().await;
    let (path, data) = (Path::from("fanfs/file"), pattern(2 * MIB));
    bucket.contents.put(&path, data.clone().into()).await.unwrap();
    let describe = async || {
        let stamp = fanfs_remote::stamp_of_object(&bucket.contents.head(&path).await.unwrap()).unwrap();
        rig.describe(1, imported(Source::Prefix(rig.bucket.clone()), stamp, 7, MIB))
    };
    let copy = describe().await;
    assert_eq!(rig.read_through(1, 0, 9).await.unwrap(), data[7..16]);
    assert_eq!(rig.order(RemoteTask::Check(copy.clone())).await, RemoteOutcome::Done);
    bucket.edit(&path, |_| ()).await;
    assert_eq!(rig.read_through(1, MIB - 9, 9).await, Err(Status::Io));
    assert!(is_bad(&rig.order(RemoteTask::Check(copy.clone())).await));
    assert!(is_away(&rig.order(RemoteTask::Upload { source: at(2, Rights::empty(), 0), to: copy }).await));
    rig.take_troubles();
    describe().await;
    assert_eq!(rig.read_through(1, MIB - 9, 9).await.unwrap(), data[MIB as usize - 2..][..9]);
    assert_eq!(rig.take_troubles(), []);
}

#[tokio::test]
async fn an_imported_file_is_read_until_it_changes() {
    let (rig, home) = (Rig::start(&MemoryBucket::default()).await, TempDir::new().unwrap());
    let (root, data) = (home.path().canonicalize().unwrap(), pattern(2 * MIB));
    let path = root.join("file");
    std::fs::write(&path, &data).unwrap();
    let stamp = Stamp::of_file(&statx(CWD, &path, AtFlags::empty(), StatxFlags::BASIC_STATS).unwrap());
    let source = Source::Directory(root.as_os_str().as_bytes().to_vec().into());
    let copy = rig.describe(1, imported(source, stamp, 7, MIB + 1));
    assert_eq!(rig.read_through(1, 1, 9).await.unwrap(), data[8..17]);
    assert_eq!(rig.order(RemoteTask::Check(copy.clone())).await, RemoteOutcome::Done);
    assert_eq!(rig.fetch(2, &copy).await, RemoteOutcome::Done);
    assert!(rig.read_all(2, Rights::empty(), MIB + 1).await == data[7..MIB as usize + 8]);

    std::fs::write(&path, pattern(2 * MIB + 1)).unwrap();
    assert_eq!(rig.read_through(1, 1, 9).await, Err(Status::Io));
    assert!(is_bad(&rig.fetch(3, &copy).await));
    drop(home);
    assert!(is_away(&rig.order(RemoteTask::Check(copy)).await));
}
