//! OPEN, share reservations and stateids.

use super::*;

fn exclusively(name: &str, verifier: u8) -> OpenArgs {
    let (verifier, attributes) = (Verifier([verifier; 8]), attribute(Attribute::Mode, 0o400u32));
    OpenArgs { create: Some(CreateHow::Exclusive41 { verifier, attributes }), ..opening(name, BOTH) }
}

#[tokio::test(start_paused = true)]
async fn an_exclusive_create_is_repeatable_only_by_its_client_with_its_verifier() {
    let (mut cluster, a, b, root) = two_clients().await;
    let user = a.as_user(1000);
    let file = user.open(&root, exclusively("lock", 1)).await.unwrap();
    assert_eq!(user.open(&root, exclusively("lock", 2)).await, Err(Status::Exist));
    assert_eq!(b.as_user(1000).open(&root, exclusively("lock", 1)).await, Err(Status::Exist));
    // No reply cache survives this, and the mode forbids the open that is asked for.
    cluster.restart().await;
    a.remount().await;
    cluster.grace_ends().await;
    assert_eq!(user.open(&root, exclusively("lock", 1)).await.unwrap().handle, file.handle);
}

#[tokio::test(start_paused = true)]
async fn an_unchecked_create_truncates_a_file_that_exists_but_keeps_its_mode() {
    let (_cluster, a, b, root) = two_clients().await;
    let file = a.create("file").await;
    a.write(&file, 0, b"data").await.unwrap();
    let with = |how| OpenArgs { create: Some(how), ..opening("file", BOTH) };
    assert_eq!(b.open(&root, with(CreateHow::Guarded(Attributes::default()))).await, Err(Status::Exist));
    b.open(&root, with(CreateHow::Unchecked(attribute(Attribute::Mode, 0u32)))).await.unwrap();
    assert_eq!(a.stat(&file.handle).await.map(|stat| (stat.size, stat.mode)), Ok((4, 0o666)));
    b.open(&root, with(CreateHow::Unchecked(attribute(Attribute::Size, 0u64)))).await.unwrap();
    assert_eq!(a.read(&file, 0, 10).await.unwrap(), b"");
}

#[tokio::test(start_paused = true)]
async fn a_reservation_stops_opens_and_anonymous_writes_until_it_is_downgraded() {
    let (_cluster, a, b, root) = two_clients().await;
    let file = a.open(&root, OpenArgs { deny: ShareDeny::WRITE, ..creating("file", BOTH) }).await.unwrap();
    let anonymous = File { stateid: StateId::ANONYMOUS, ..file.clone() };
    assert_eq!(b.open(&root, opening("file", WRITE)).await, Err(Status::ShareDenied));
    assert_eq!(b.write(&anonymous, 0, b"x").await, Err(Status::Locked));
    assert_eq!(b.truncate(&anonymous, 0).await, Err(Status::Locked));
    b.open(&root, opening("file", READ)).await.unwrap();
    let (stateid, access, deny) = (file.stateid, ShareAccess::READ, ShareDeny::empty());
    let stateid = a.at(&file.handle, OpenDowngradeArgs { stateid, seqid: 0, access, deny }).await.unwrap().0;
    b.write(&anonymous, 0, b"x").await.unwrap();
    assert_eq!(a.write(&File { stateid, ..file }, 0, b"x").await, Err(Status::OpenMode));
}

#[tokio::test(start_paused = true)]
async fn a_truncating_open_respects_a_reservation_even_if_it_only_reads() {
    let (_cluster, a, b, root) = two_clients().await;
    let file = a.open(&root, OpenArgs { deny: ShareDeny::WRITE, ..creating("file", BOTH) }).await.unwrap();
    a.write(&file, 0, b"data").await.unwrap();
    let create = Some(CreateHow::Unchecked(attribute(Attribute::Size, 0u64)));
    assert_eq!(b.open(&root, OpenArgs { create, ..opening("file", READ) }).await, Err(Status::ShareDenied));
    assert_eq!(a.read(&file, 0, 10).await.unwrap(), b"data");
}

#[tokio::test(start_paused = true)]
async fn a_stateid_is_good_only_for_its_client_its_file_and_its_time() {
    let (_cluster, a, b, _) = two_clients().await;
    let (old, other) = (a.create("file").await, a.create("other").await);
    let file = a.create("file").await;
    assert_eq!(a.write(&old, 0, b"x").await, Err(Status::OldStateId));
    assert_eq!(b.write(&file, 0, b"x").await, Err(Status::BadStateId));
    assert_eq!(a.write(&File { stateid: file.stateid, ..other }, 0, b"x").await, Err(Status::BadStateId));
    a.close(&file).await.unwrap();
    assert_eq!(a.write(&file, 0, b"x").await, Err(Status::BadStateId));
}

#[tokio::test(start_paused = true)]
async fn a_file_without_a_name_lasts_until_its_last_close() {
    let (cluster, a, b, root) = two_clients().await;
    let (first, last) = (a.create("file").await, b.create("file").await);
    a.write(&first, 0, b"data").await.unwrap();
    a.mkdir(&root, "directory").await.unwrap();
    a.remove(&root, "file").await.unwrap();
    a.close(&first).await.unwrap();
    assert_eq!(a.list(&root, listing(0, 4096)).await.unwrap().0.len(), 1);
    assert_eq!(b.read(&last, 0, 10).await.unwrap(), b"data");
    b.close(&last).await.unwrap();
    assert_eq!(b.stat(&last.handle).await, Err(Status::Stale));
    until("the space is free", || cluster.data.object_count() == 0).await;
}
