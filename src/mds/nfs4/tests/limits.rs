//! Every table of client state has an end, says so properly, and shrinks again.

use super::*;

/// Calls `add` until it is refused: what it had added by then, and the refusal.
async fn fill<T>(add: impl AsyncFn(u64) -> Result<T, Status>) -> (Vec<T>, Status) {
    let mut added = Vec::new();
    for number in 0..1000 {
        match add(number).await {
            Ok(item) => added.push(item),
            Err(status) => return (added, status),
        }
    }
    panic!("the table has no limit");
}

#[tokio::test(start_paused = true)]
async fn one_client_cannot_take_all_opens_and_a_refused_open_creates_nothing() {
    let (mut cluster, a, b, root) = two_clients().await;
    let open = async |client: &Client, number: u64| {
        client.open(&root, OpenArgs { owner: owner(&number.to_string()), ..creating("file", READ) }).await
    };
    let (first, refusal) = fill(async |number| open(&a, number).await).await;
    assert_eq!(refusal, Status::NoSpc);
    assert_eq!(a.open(&root, creating("new", READ)).await, Err(Status::NoSpc));
    assert_eq!(a.lookup(&root, "new").await, Err(Status::NoEnt));
    let (second, refusal) = fill(async |number| open(&b, number).await).await;
    assert!(refusal == Status::NoSpc && (1..first.len()).contains(&second.len()));
    a.close(&first[0]).await.unwrap();
    open(&b, 1000).await.unwrap();

    a.remove(&root, "file").await.unwrap();
    for client in [a, b] {
        client.reboot();
        client.remount().await;
        client.fall_silent();
    }
    cluster.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn locks_are_limited_even_when_an_unlock_would_split_one() {
    let (cluster, a, _, _) = two_clients().await;
    let file = a.create("file").await;
    let (locks, refusal) = fill(async |number| {
        a.at(&file.handle, locking(&file, "locker", LockType::Write, 4 * number, 3)).await
    })
    .await;
    assert_eq!((refusal, cluster.count("locks")), (Status::Delay, locks.len()));
    let stateid = locks.last().unwrap().0;
    assert_eq!(a.at(&file.handle, unlocking(stateid, 1, 1)).await, Err(Status::LockRange));
    a.at(&file.handle, unlocking(stateid, 0, LENGTH_ALL)).await.unwrap();
    assert_eq!(cluster.count("locks"), 0);
}

#[tokio::test(start_paused = true)]
async fn lock_owners_without_locks_are_limited_and_go_with_their_open() {
    let (cluster, a, _, _) = two_clients().await;
    let file = a.create("file").await;
    let lock_and_unlock = async |number: u64| {
        let lock = a.at(&file.handle, locking(&file, &number.to_string(), LockType::Write, 0, 1)).await?;
        Ok(a.at(&file.handle, unlocking(lock.0, 0, 1)).await.unwrap().0)
    };
    let (stateids, refusal) = fill(lock_and_unlock).await;
    assert_eq!(refusal, Status::Delay);
    a.in_session(FreeStateIdArgs(stateids[0])).await.unwrap();
    lock_and_unlock(1000).await.unwrap();
    a.close(&file).await.unwrap();
    assert_eq!(cluster.count("lock_owners"), 0);
}

#[tokio::test(start_paused = true)]
async fn beyond_their_limits_delegations_are_withheld_and_layouts_unavailable() {
    let (cluster, a, _, root) = two_clients().await;
    let (files, refusal) = fill(async |number| {
        let access = ShareAccess::BOTH | ShareAccess::WANT_WRITE_DELEG;
        let file = a.open(&root, creating(&number.to_string(), access)).await.unwrap();
        a.layout(&file, 0).await?;
        a.close(&file).await
    })
    .await;
    assert_eq!(refusal, Status::LayoutUnavailable);
    assert_eq!(
        ["opens", "delegations", "layouts"].map(|table| cluster.count(table)),
        [1, files.len(), files.len()]
    );
}

#[tokio::test(start_paused = true)]
async fn a_client_has_only_so_many_sessions() {
    let (_cluster, a, _, _) = two_clients().await;
    let (sessions, refusal) =
        fill(async |number| a.alone(Client::session_request(a.id(), 2 + number as u32)).await).await;
    assert_eq!(refusal, Status::NoSpc);
    a.alone(DestroySessionArgs(sessions[0].session)).await.unwrap();
    a.alone(Client::session_request(a.id(), 2 + sessions.len() as u32)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_full_table_of_clients_makes_room_only_at_a_silent_ones_cost() {
    let (_cluster, a, b, _) = two_clients().await;
    a.create("file").await;
    let arrive = async |number: u64| Client::new(&number.to_string(), address(100, 700)).establish().await;
    assert_eq!(fill(arrive).await.1, Status::Delay);
    a.fall_silent();
    lease_runs_out().await;
    arrive(1000).await.unwrap();
    assert_eq!(a.wake().await, Err(Status::BadSession));
    b.renew().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_silent_clients_opens_do_not_keep_a_live_client_out_of_a_full_table() {
    let (_cluster, a, b, root) = two_clients().await;
    let open = async |client: &Client, number: u64| {
        client.open(&root, OpenArgs { owner: owner(&number.to_string()), ..creating("file", READ) }).await
    };
    let share = fill(async |number| open(&a, number).await).await.0.len();
    a.fall_silent();
    lease_runs_out().await;
    assert_eq!(fill(async |number| open(&b, number).await).await.0.len(), share);
}
