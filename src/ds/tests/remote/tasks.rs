use fanfs_control::Sought;
use futures_util::future::join_all;

use super::*;

/// The length of an object with more parts than are sent at once.
const LONG: u64 = 33 * MIB + 5;

#[tokio::test(start_paused = true)]
async fn objects_come_back_as_they_went_with_their_holes() {
    let (_network, rig, bucket) = simulated().await;
    for (object, length) in [(1, 0), (2, 1), (3, 64 * KIB), (4, MIB + 7)] {
        let data = pattern(length);
        let copy = rig.archive(object, &data).await;
        assert_eq!(rig.order(RemoteTask::Check(copy.clone())).await, RemoteOutcome::Done);
        assert_eq!(rig.fetch(object + 10, &copy).await, RemoteOutcome::Done);
        assert_eq!(rig.read_all(object + 10, Rights::empty(), length).await, data);
    }

    rig.write(5, 0, &pattern(MIB)).await;
    rig.write(5, LONG - MIB, &pattern(MIB)).await;
    assert_eq!(rig.upload(5, LONG).await, RemoteOutcome::Done);
    assert_eq!(rig.fetch(15, &rig.archived(5, LONG)).await, RemoteOutcome::Done);
    assert!(rig.read_all(15, Rights::empty(), LONG).await == rig.read_all(5, Rights::empty(), LONG).await);
    let seek = DsTask::Seek { from: at(15, Rights::empty(), 0), sought: Sought::Hole };
    assert_eq!(rig.mds.link().call(&seek).await.unwrap(), Outcome::Found(Some(BASE + MIB)));

    for object in [1, 2, 3, 4, 5, 5] {
        assert_eq!(rig.erase(object).await, RemoteOutcome::Done);
    }
    assert_eq!((bucket.keys().await, bucket.counts().open_uploads), (vec![], 0));
    assert!(is_bad(&rig.order(RemoteTask::Check(rig.archived(4, MIB + 7))).await));
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_is_not_verified_fails_and_leaves_no_parts() {
    let (_network, rig, bucket) = simulated().await;
    rig.write(1, 0, &pattern(100)).await;
    rig.write(2, 8 * MIB, &pattern(1)).await;
    for (object, length) in [(1, 100), (2, 8 * MIB + 1)] {
        bucket.set(Condition::Corrupting);
        assert!(is_bad(&rig.upload(object, length).await));
        for condition in [Condition::LosingReplies, Condition::Throttling, Condition::Absent, Condition::Hung]
        {
            bucket.set(condition);
            assert!(is_away(&rig.upload(object, length).await), "{condition:?}");
        }
    }

    bucket.set(Condition::Slow(Duration::from_secs(1)));
    let (outcome, ()) = tokio::join!(rig.upload(2, 8 * MIB + 1), async {
        sleep(Duration::from_millis(500)).await;
        bucket.set(Condition::Throttling);
    });
    assert!(is_away(&outcome));
    sleep(Duration::from_secs(100)).await;
    assert_eq!(bucket.counts().open_uploads, 1);
    bucket.set(Condition::Healthy);
    until(|| bucket.counts().open_uploads == 0).await;
}

#[tokio::test(start_paused = true)]
async fn a_fenced_damaged_or_different_object_is_not_uploaded() {
    let (_network, rig, bucket) = simulated().await;
    for object in [1, 2] {
        rig.write(object, 0, &pattern(MIB)).await;
    }
    for length in [MIB - 1, MIB + 1] {
        assert!(matches!(rig.upload(1, length).await, RemoteOutcome::Local(Outcome::Failed { .. })));
    }
    rig.mds.apply(1, Epoch(11), Action::Release).await;
    assert_eq!(rig.upload(1, MIB).await, RemoteOutcome::Local(Outcome::Again));
    for name in rig.disk.objects().iter() {
        rig.disk.tamper(name, |bytes| bytes[70_000] ^= 1);
    }
    assert_eq!(rig.upload(2, MIB).await, RemoteOutcome::Local(Outcome::Damaged));
    assert_eq!(bucket.keys().await, []);
}

#[tokio::test(start_paused = true)]
async fn a_bucket_that_hangs_holds_up_neither_intents_nor_a_rejoin() {
    let (_network, rig, bucket) = simulated().await;
    let copy = rig.archive(1, &pattern(100)).await;
    bucket.set(Condition::Hung);
    let upload = RemoteTask::Upload { source: at(1, Rights::empty(), 0), to: copy.clone() };
    let fetch = RemoteTask::Fetch { target: at(2, Rights::WRITE, 0), from: copy.clone(), length: 100 };
    let erase = RemoteTask::Erase { bucket: rig.bucket.clone(), key: "9".into() };
    let tasks = [upload, fetch, erase, RemoteTask::Check(copy)];
    let (link, started) = (rig.mds.link(), Instant::now());
    let (outcomes, ()) =
        tokio::join!(join_all(tasks.iter().cycle().take(1000).map(|it| link.call(it))), async {
            sleep(Duration::from_secs(1)).await;
            assert!(matches!(rig.mds.apply(3, Epoch(11), Action::Delete).await, DriveReply::Objects(_)));
            let joins = rig.mds.script().joins.len();
            link.connection().close();
            until(|| rig.mds.script().joins.len() > joins && rig.server.is_ready()).await;
        });
    assert!(started.elapsed() < Duration::from_secs(2));
    assert_eq!(outcomes.iter().filter(|it| **it != Ok(RemoteOutcome::Local(Outcome::Again))).count(), 64);
}

#[tokio::test(start_paused = true)]
async fn pulls_and_seeks_take_remote_handles() {
    let (_network, rig, bucket) = simulated().await;
    let (data, link) = (pattern(2 * MIB), rig.mds.link());
    rig.archive(1, &data).await;
    rig.write(1, 0, &"not these".into()).await;
    let pull = |object, peer| DsTask::Pull {
        target: at(object, Rights::WRITE, 0),
        source: at(1, Rights::REMOTE, 3),
        peer,
        length: MIB + 1,
    };
    for condition in [Condition::Hung, Condition::Healthy] {
        bucket.set(condition);
        for (object, peer) in [(2, None), (3, Some(rig.address))] {
            let outcome = link.call(&pull(object, peer)).await.unwrap();
            if condition == Condition::Hung {
                assert_eq!(outcome, Outcome::Again);
            } else {
                assert!(rig.read_all(object, Rights::empty(), MIB + 1).await == data[3..MIB as usize + 4]);
            }
        }
    }
    for (offset, sought, found) in
        [(5, Sought::Data, Some(5)), (5, Sought::Hole, Some(2 * MIB)), (2 * MIB, Sought::Data, None)]
    {
        let seek = DsTask::Seek { from: at(1, Rights::REMOTE, offset), sought };
        assert_eq!(link.call(&seek).await.unwrap(), Outcome::Found(found.map(|at| BASE + at)));
    }
    rig.mds.apply(1, Epoch(11), Action::Release).await;
    assert_eq!(link.call(&pull(4, None)).await.unwrap(), Outcome::Again);
}
