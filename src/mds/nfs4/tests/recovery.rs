//! Grace and reclaims after a restart (RFC 8881 section 8.4).

use super::*;

async fn reclaim_lock(client: &Client, file: &File) -> Result<File, Status> {
    let file = client.reclaim(file).await?;
    let lock = LockArgs { reclaim: true, ..locking(&file, "locker", LockType::Write, 0, LENGTH_ALL) };
    client.at(&file.handle, lock).await.map(|_| file)
}

#[tokio::test(start_paused = true)]
async fn grace_keeps_others_out_and_ends_when_the_last_holder_has_reclaimed() {
    let (mut cluster, a, b, root) = two_clients().await;
    let old = a.create("file").await;
    a.lock(&old, LockType::Write).await.unwrap();
    sleep(10 * SECOND).await;
    cluster.restart().await;
    let began = Instant::now();
    b.establish().await.unwrap();
    assert_eq!(b.reclaim(&old).await, Err(Status::NoGrace), "it had long held nothing");
    b.complete_reclaim().await;
    assert_eq!(b.open(&root, opening("file", READ)).await, Err(Status::Grace));
    assert_eq!(b.remove(&root, "file").await, Err(Status::Grace));
    b.stat(&old.handle).await.unwrap();

    assert_eq!(a.wake().await, Err(Status::BadSession));
    a.establish().await.unwrap();
    let file = reclaim_lock(&a, &old).await.unwrap();
    assert_eq!(a.write(&old, 0, b"x").await, Err(Status::BadStateId));
    a.write(&file, 0, b"x").await.unwrap();
    a.complete_reclaim().await;
    b.create("other").await;
    assert!(began.elapsed() < LEASE / 2);
    assert_eq!(b.lock(&b.create("file").await, LockType::Read).await, Err(Status::Denied));
    assert_eq!(a.reclaim(&old).await, Err(Status::NoGrace));
}

#[tokio::test(start_paused = true)]
async fn nobody_waits_for_a_client_that_had_long_held_nothing() {
    let (mut cluster, a, _, _) = two_clients().await;
    a.close(&a.create("file").await).await.unwrap();
    sleep(10 * SECOND).await;
    cluster.restart().await;
    sleep(SECOND).await;
    assert!(!cluster.in_grace());
}

#[tokio::test(start_paused = true)]
async fn grace_waits_until_the_data_servers_refuse_old_layouts() {
    let (mut cluster, a, _, _) = two_clients().await;
    let segment = a.layout(&a.create("file").await, 0).await.unwrap();
    cluster.data.set_silent(true);
    cluster.restart().await;
    a.remount().await;
    cluster.grace_ends().await;
    assert!(!cluster.data.has_lease());
    cluster.data.set_silent(false);
    assert_eq!(segment.write(0, b"late").await, Err(nfs3::Status::Stale));
}

/// The first edge condition of section 8.4.3.
#[tokio::test(start_paused = true)]
async fn a_lock_that_passed_on_before_the_restart_cannot_be_reclaimed() {
    let (mut cluster, a, b, _) = two_clients().await;
    let (held, wanted) = (a.create("file").await, b.create("file").await);
    a.lock(&held, LockType::Write).await.unwrap();
    a.fall_silent();
    lease_runs_out().await;
    let lock = b.lock(&wanted, LockType::Write).await.unwrap();
    b.at(&wanted.handle, unlocking(lock, 0, LENGTH_ALL)).await.unwrap();
    cluster.restart().await;
    a.establish().await.unwrap();
    assert!(cluster.in_grace());
    assert_eq!(reclaim_lock(&a, &held).await, Err(Status::NoGrace));
}

/// The second edge condition, also for a client that got as far as its open.
#[tokio::test(start_paused = true)]
async fn a_client_that_missed_one_grace_period_cannot_reclaim_in_the_next() {
    for began_to_reclaim in [false, true] {
        let (mut cluster, a, b, _) = two_clients().await;
        let held = a.create("file").await;
        a.lock(&held, LockType::Write).await.unwrap();
        cluster.restart().await;
        let began = Instant::now();
        if began_to_reclaim {
            a.establish().await.unwrap();
            a.reclaim(&held).await.unwrap();
        }
        a.fall_silent();
        b.remount().await;
        cluster.grace_ends().await;
        assert!((LEASE..LEASE + SECOND).contains(&began.elapsed()));
        let wanted = b.create("file").await;
        let lock = b.lock(&wanted, LockType::Write).await.unwrap();
        b.at(&wanted.handle, unlocking(lock, 0, LENGTH_ALL)).await.unwrap();
        cluster.restart().await;
        a.establish().await.unwrap();
        assert!(cluster.in_grace());
        assert_eq!(reclaim_lock(&a, &held).await, Err(Status::NoGrace));
    }
}

#[tokio::test(start_paused = true)]
async fn a_restart_during_grace_costs_nobody_the_right_to_reclaim() {
    let (mut cluster, a, b, _) = two_clients().await;
    let (first, second) = (a.create("first").await, b.create("second").await);
    cluster.restart().await;
    a.establish().await.unwrap();
    a.reclaim(&first).await.unwrap();
    a.complete_reclaim().await;
    sleep(LEASE / 2).await;
    cluster.restart().await;
    for (client, file) in [(a, first), (b, second)] {
        client.establish().await.unwrap();
        client.reclaim(&file).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_shorter_lease_does_not_shorten_the_grace_that_was_promised() {
    let (mut cluster, a, _, _) = two_clients().await;
    let file = a.create("file").await;
    cluster.config.lease = LEASE / 3;
    cluster.restart().await;
    sleep(LEASE - SECOND).await;
    a.establish().await.unwrap();
    a.reclaim(&file).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_file_without_a_name_survives_a_restart_only_if_it_is_reclaimed() {
    let (mut cluster, a, b, root) = two_clients().await;
    let (kept, abandoned) = (a.create("kept").await, b.create("abandoned").await);
    a.write(&kept, 0, b"kept").await.unwrap();
    b.write(&abandoned, 0, b"abandoned").await.unwrap();
    a.rename((&root, "abandoned"), (&root, "kept")).await.unwrap();
    a.remove(&root, "kept").await.unwrap();
    cluster.restart().await;
    a.establish().await.unwrap();
    let kept = a.reclaim(&kept).await.unwrap();
    a.complete_reclaim().await;
    cluster.grace_ends().await;
    assert_eq!(a.stat(&abandoned.handle).await, Err(Status::Stale));
    assert_eq!(a.read(&kept, 0, 10).await.unwrap(), b"kept");
    a.close(&kept).await.unwrap();
    a.unmount().await.unwrap();
    cluster.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn writes_that_only_the_data_server_saw_count_after_a_restart() {
    let (mut cluster, a, b, _) = two_clients().await;
    let file = a.create("file").await;
    a.layout(&file, 0).await.unwrap().write(0, b"data").await.unwrap();
    cluster.restart().await;
    b.remount().await;
    assert_eq!(b.stat(&file.handle).await.unwrap().size, 4);
}
