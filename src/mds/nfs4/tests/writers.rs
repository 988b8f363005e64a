//! What a writer's handle is good for once its segment has changed, and when its file is in doubt.

use fanfs_control::{Complaint, Directions, Purpose};

use super::*;

const ONE_BYTE: Purpose = Purpose::Write { offset: 0, count: 1 };

async fn may_write(cluster: &Cluster, layout: &Segment) -> bool {
    match cluster.redirect(layout, ONE_BYTE).await {
        Directions::Follow(_) => true,
        Directions::Refused => false,
        other => panic!("{other:?}"),
    }
}

#[tokio::test(start_paused = true)]
async fn a_writer_is_redirected_past_a_truncate_and_not_recalled() {
    let (cluster, a, b, _) = two_clients().await;
    let layout = a.layout(&a.create("file").await, 0).await.unwrap();
    layout.write(0, b"data").await.unwrap();
    b.truncate(&b.create("file").await, 0).await.unwrap();
    assert_eq!(layout.write(0, b"x").await, Err(nfs3::Status::Stale), "the old handle is fenced");
    assert!(may_write(&cluster, &layout).await);
    assert_eq!(a.memory().callbacks, []);
}

#[tokio::test(start_paused = true)]
async fn a_call_under_a_returned_layout_is_refused_even_after_the_next_is_granted() {
    let (cluster, a, _, _) = two_clients().await;
    let file = a.create("file").await;
    let returned = a.layout(&file, 0).await.unwrap();
    a.at(&file.handle, returning_layout(returned.stateid)).await.unwrap();
    let next = a.layout(&file, 0).await.unwrap();
    assert_eq!((may_write(&cluster, &returned).await, may_write(&cluster, &next).await), (false, true));
}

#[tokio::test(start_paused = true)]
async fn a_silent_writer_is_refused_only_once_its_lock_has_passed_on() {
    let (cluster, a, b, _) = two_clients().await;
    let (held, wanted) = (a.create("file").await, b.create("file").await);
    a.lock(&held, LockType::Write).await.unwrap();
    let layout = a.layout(&held, 0).await.unwrap();
    a.fall_silent();
    assert!(may_write(&cluster, &layout).await);
    lease_runs_out().await;
    patiently(async || b.lock(&wanted, LockType::Write).await).await.unwrap();
    assert!(!may_write(&cluster, &layout).await);
    assert_eq!(layout.write(0, b"late").await, Err(nfs3::Status::Stale));
}

#[tokio::test(start_paused = true)]
async fn a_recall_names_the_call_that_granted_the_layout() {
    let (cluster, a, _, _) = two_clients().await;
    let file = a.create("file").await;
    let SequenceArgs { session, slot, sequence, .. } = a.next_slot();
    a.at(&file.handle, getting_layout(file.stateid, IoMode::ReadWrite, 0)).await.unwrap();
    cluster.data.complain(Complaint::ClientLost(a.address())).await;
    assert!(matches!(a.next_callback().await, Callback::LayoutRecall(_)));
    assert_eq!(a.memory().referring, [(session, slot, sequence)]);
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_an_open_waits_for_a_writers_close_or_else_its_write_back() {
    for (closes_after, expected) in [(7, 7..9), (100, 39..42)] {
        let (mut cluster, a, b, root) = two_clients().await;
        let file = a.create("file").await;
        a.layout(&file, 0).await.unwrap();
        cluster.restart().await;
        a.establish().await.unwrap();
        let file = a.reclaim(&file).await.unwrap();
        a.complete_reclaim().await;
        b.remount().await;
        let began = Instant::now();
        cluster.grace_ends().await;
        let close = async {
            tokio::time::sleep_until(began + closes_after * SECOND).await;
            a.close(&file).await.unwrap();
        };
        let open = async {
            b.open(&root, opening("file", READ)).await.unwrap();
            began.elapsed().as_secs()
        };
        let ((), waited) = tokio::join!(close, open);
        assert!(expected.contains(&waited), "{waited} s");
    }
}

/// Has `client` write "file" and lose touch with the data server, which it calls from another address.
async fn cut_off_while_writing(cluster: &Cluster, client: &Client, from: u8) -> File {
    let file = client.create("file").await;
    let layout = client.layout(&file, 0).await.unwrap();
    cluster.data.introduce(&layout, address(from, 700)).await;
    cluster.data.complain(Complaint::ClientLost(address(from, 700))).await;
    file
}

#[tokio::test(start_paused = true)]
async fn a_client_that_is_cut_off_at_another_address_is_recalled_and_writes_through_the_server() {
    let (cluster, a) = (Cluster::start().await, Client::mount("a").await);
    let b = Client::new("b", address(101, 700));
    b.remount().await;
    let bystander = b.create("other").await;
    b.layout(&bystander, 0).await.unwrap();
    cut_off_while_writing(&cluster, &a, 200).await;
    assert!(matches!(a.next_callback().await, Callback::LayoutRecall(_)));
    assert_eq!(a.layout(&a.create("next").await, 0).await, Err(Status::BadLayout));
    assert_eq!(cluster.count("doubts"), 1);
    assert_eq!(b.memory().callbacks, []);
}

#[tokio::test(start_paused = true)]
async fn an_open_that_is_held_keeps_its_clients_lease() {
    let (cluster, a, b, root) = two_clients().await;
    let file = cut_off_while_writing(&cluster, &a, 200).await;
    // With no slot left, it sends no renewal.
    let slots = Vec::from_iter((0..SLOTS).map(|_| b.take_slot()));
    let open = Request::of(slots[0]).then_all(&Request::at(&root).then(opening("file", READ)));
    let close = async {
        sleep(2 * LEASE).await;
        a.close(&file).await.unwrap();
    };
    let began = Instant::now();
    let ((), opened) = tokio::join!(close, b.transmit(&open));
    assert_eq!(opened.unwrap().status, Status::Ok);
    assert!(began.elapsed() >= 2 * LEASE);
}

#[tokio::test(start_paused = true)]
async fn a_writer_in_doubt_is_not_held_at_its_own_open_which_would_stop_its_write_back() {
    let (cluster, a, b, root) = two_clients().await;
    let other = b.create("file").await;
    cluster.data.introduce(&b.layout(&other, 0).await.unwrap(), address(200, 700)).await;
    cut_off_while_writing(&cluster, &a, 200).await;
    let began = Instant::now();
    assert_eq!(a.open(&root, opening("file", BOTH)).await, Err(Status::Delay));
    assert!(began.elapsed() < 3 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_doubt_outlasts_a_layout_that_its_writer_has_to_wait_for() {
    let (cluster, a, _, _) = two_clients().await;
    let file = a.create("file").await;
    let fs = cluster.fs();
    let id = fs.attempt(|tx| tx.entry(crate::schema::ROOT, b"file")).await.unwrap().unwrap().file;
    a.layout(&file, 0).await.unwrap();
    // It has less time left than a LAYOUTGET is held.
    fs.change_states([id], |state, now| state.doubt_every_writer(now - 39 * SECOND)).await.unwrap();
    fs.attempt(|tx| fs.snapshots().pause(tx, id)).await.unwrap();
    assert_eq!(a.layout(&file, 0).await, Err(Status::Delay));
    assert!(fs.state().files().peek(id).is_in_doubt(None, fs.db().now()));
}
