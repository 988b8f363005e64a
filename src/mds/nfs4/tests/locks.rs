//! Byte-range locks, their waiters, and holders that fall silent.

use super::*;

async fn locked_by_the_first() -> (Cluster, (Client, File, StateId), (Client, File)) {
    let (cluster, a, b, _) = two_clients().await;
    let (held, wanted) = (a.create("file").await, b.create("file").await);
    let lock = a.lock(&held, LockType::Write).await.unwrap();
    (cluster, (a, held, lock), (b, wanted))
}

fn notice(client: &Client, file: &File) -> Callback {
    let owner = StateOwner { client: client.id(), ..owner("locker") };
    Callback::NotifyLock(CbNotifyLockArgs { handle: file.handle.clone(), owner })
}

#[tokio::test(start_paused = true)]
async fn a_denial_names_the_lock_that_is_in_the_way() {
    let (_cluster, (a, held, lock), (b, wanted)) = locked_by_the_first().await;
    a.at(&held.handle, unlocking(lock, 10, 10)).await.unwrap();
    b.at(&wanted.handle, locking(&wanted, "b", LockType::Write, 10, 10)).await.unwrap();
    let request = Request::at(&wanted.handle).then(locking(&wanted, "b", LockType::Read, 15, 10));
    let mut results = b.send(&request).await.after_handle().unwrap();
    assert_eq!(results.take::<LockArgs>(), Err(Status::Denied));
    let owner = StateOwner { client: a.id(), ..owner("locker") };
    let expected = LockDenied { offset: 20, length: LENGTH_ALL, kind: LockType::Write, owner };
    assert_eq!(results.rest.get::<LockDenied>().unwrap(), expected);
}

#[tokio::test(start_paused = true)]
async fn waiters_are_told_in_turn_as_soon_as_the_lock_is_free() {
    let (_cluster, (a, held, lock), (b, wanted)) = locked_by_the_first().await;
    let c = Client::mount("c").await;
    let last = c.create("file").await;
    assert_eq!(b.lock(&wanted, LockType::WriteWait).await, Err(Status::Denied));
    assert_eq!(c.lock(&last, LockType::WriteWait).await, Err(Status::Denied));
    sleep(3 * SECOND).await;
    assert_eq!(b.memory().callbacks, []);

    let freed = Instant::now();
    a.at(&held.handle, unlocking(lock, 0, LENGTH_ALL)).await.unwrap();
    assert_eq!(b.next_callback().await, notice(&b, &wanted));
    b.lock(&wanted, LockType::WriteWait).await.unwrap();
    assert_eq!(c.memory().callbacks, []);
    b.close(&wanted).await.unwrap();
    assert_eq!(c.next_callback().await, notice(&c, &last));
    assert!(freed.elapsed() < SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_is_told_when_the_holders_lease_runs_out() {
    let (_cluster, (a, ..), (b, wanted)) = locked_by_the_first().await;
    a.fall_silent();
    let began = Instant::now();
    assert_eq!(b.lock(&wanted, LockType::WriteWait).await, Err(Status::Denied));
    assert_eq!(b.next_callback().await, notice(&b, &wanted));
    assert!((LEASE..LEASE + 2 * SECOND).contains(&began.elapsed()));
    b.lock(&wanted, LockType::WriteWait).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_silent_client_keeps_a_lock_that_nobody_needs() {
    let (_cluster, (a, held, _), (b, wanted)) = locked_by_the_first().await;
    a.fall_silent();
    sleep(5 * LEASE).await;
    a.wake().await.unwrap();
    a.write(&held, 0, b"x").await.unwrap();
    assert_eq!(b.lock(&wanted, LockType::Read).await, Err(Status::Denied));
}

#[tokio::test(start_paused = true)]
async fn a_silent_client_is_fenced_before_its_lock_passes_on() {
    let (cluster, (a, held, _), (b, wanted)) = locked_by_the_first().await;
    let segment = a.layout(&held, 0).await.unwrap();
    a.fall_silent();
    lease_runs_out().await;
    cluster.data.hold_intents(true);
    assert_eq!(b.lock(&wanted, LockType::Write).await, Err(Status::Delay));
    segment.write(0, b"early").await.unwrap();
    cluster.data.hold_intents(false);
    b.lock(&wanted, LockType::Write).await.unwrap();
    assert_eq!(segment.write(0, b"late!").await, Err(nfs3::Status::Stale));
    assert_eq!(b.read(&wanted, 0, 10).await.unwrap(), b"early");
    assert_eq!(a.wake().await, Err(Status::BadSession));
}

#[tokio::test(start_paused = true)]
async fn a_dead_data_server_holds_a_lock_back_only_until_its_lease_has_run_out() {
    let (cluster, (a, held, _), (b, wanted)) = locked_by_the_first().await;
    a.layout(&held, 0).await.unwrap();
    a.fall_silent();
    lease_runs_out().await;
    cluster.data.set_silent(true);
    let began = Instant::now();
    patiently(async || b.lock(&wanted, LockType::Write).await).await.unwrap();
    assert!(!cluster.data.has_lease() && began.elapsed() < 4 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_write_through_the_server_does_not_land_after_its_clients_lock_has_passed_on() {
    let (cluster, (a, held, _), (b, wanted)) = locked_by_the_first().await;
    a.layout(&held, 0).await.unwrap();
    // The write waits for the data server, and meanwhile its machine comes back from a reboot.
    cluster.data.set_silent(true);
    sleep(4 * SECOND).await;
    let late = Request::of(a.take_slot()).then_all(&Request::at(&held.handle)).then(writing(
        held.stateid,
        0,
        b"late",
    ));
    let reboot = async {
        sleep(SECOND / 10).await;
        a.reboot();
        a.remount().await;
        b.lock(&wanted, LockType::Write).await.unwrap();
        cluster.data.set_silent(false);
    };
    tokio::join!(a.transmit(&late), reboot);
    sleep(5 * SECOND).await;
    assert_eq!(b.read(&wanted, 0, 10).await.unwrap(), b"");
}
