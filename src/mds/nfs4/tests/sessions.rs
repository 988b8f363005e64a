//! Client ids, exactly-once semantics, and when a reply may leave.

use std::io::{Read, Seek};
use std::sync::Arc;

use super::*;

fn mkdir_on(slot: SequenceArgs, root: &FileHandle, name: &str) -> Request {
    Request::of(slot).then_all(&Request::at(root).then(making(name, CreateType::Directory)))
}

#[tokio::test(start_paused = true)]
async fn a_retry_gets_the_first_reply_even_on_a_new_connection() {
    let (_cluster, a, b, root) = two_clients().await;
    let request = mkdir_on(SequenceArgs { cache_this: true, ..a.take_slot() }, &root, "directory");
    let first = a.transmit(&request).await.unwrap();
    assert_eq!(first.status, Status::Ok);
    b.remove(&root, "directory").await.unwrap();
    a.connect();
    assert_eq!(a.transmit(&request).await.unwrap().remainder(), first.remainder());
    assert_eq!(b.lookup(&root, "directory").await, Err(Status::NoEnt), "it must not have run again");
}

#[tokio::test(start_paused = true)]
async fn a_change_whose_reply_a_crash_has_lost_is_not_run_again() {
    let (mut cluster, a, b, root) = two_clients().await;
    let (file, at_root) = (a.create("file").await, || Request::at(&root));
    a.close(&file).await.unwrap();
    let renaming = RenameArgs { old_name: bytes("link"), new_name: bytes("moved") };
    for (change, repeat_gives) in [
        (at_root().then(making("directory", CreateType::Directory)).then(GetFhArgs), Status::Exist),
        (
            Request::at(&file.handle).then(SaveFhArgs).then_all(&at_root()).then(LinkArgs(bytes("link"))),
            Status::Exist,
        ),
        (at_root().then(SaveFhArgs).then(renaming), Status::NoEnt),
        (at_root().then(RemoveArgs(bytes("moved"))), Status::NoEnt),
    ] {
        let call = Request::of(a.take_slot()).then_all(&change);
        let mut first = a.transmit(&call).await.unwrap();
        first.take::<SequenceArgs>().unwrap();
        assert_eq!(first.status, Status::Ok);
        cluster.restart().await;
        a.connect();
        assert_eq!(a.transmit(&call).await.unwrap().status, Status::BadSession);
        a.remount().await;
        b.remount().await;
        until("grace has ended", || !cluster.server().is_in_grace()).await;
        assert_eq!(a.send(&change).await.remainder(), first.remainder());
        assert_eq!(a.send(&change).await.status, repeat_gives, "the result is owed only once");
    }
}

#[tokio::test(start_paused = true)]
async fn no_result_is_owed_to_another_call_to_another_client_or_for_long() {
    let (mut cluster, a, b, root) = two_clients().await;
    let slot = a.take_slot();
    assert_eq!(a.transmit(&mkdir_on(slot, &root, "first")).await.unwrap().status, Status::Ok);
    let mut retransmit = async |name| {
        cluster.restart().await;
        a.connect();
        assert_eq!(a.transmit(&mkdir_on(slot, &root, name)).await.unwrap().status, Status::BadSession);
        a.remount().await;
    };
    let mkdir =
        async |client: &Client, name| client.at(&root, making(name, CreateType::Directory)).await.map(drop);

    retransmit("second").await;
    assert_eq!(mkdir(&a, "first").await, Err(Status::Exist), "its reply had arrived");
    assert_eq!(mkdir(&a, "second").await, Ok(()));
    a.lookup(&root, "second").await.unwrap();

    retransmit("first").await;
    b.remount().await;
    assert_eq!(mkdir(&b, "first").await, Err(Status::Exist));
    sleep(6 * SECOND).await;
    assert_eq!(mkdir(&a, "first").await, Err(Status::Exist));

    retransmit("first").await;
    a.reboot();
    a.remount().await;
    assert_eq!(mkdir(&a, "first").await, Err(Status::Exist));
}

#[tokio::test(start_paused = true)]
async fn a_retry_while_the_first_call_runs_is_delayed_and_then_answered() {
    let cluster = Cluster::committing(Commits::Periodic).await;
    let a = Client::mount("a").await;
    let request = mkdir_on(a.take_slot(), &a.root().await, "directory");
    cluster.hold_commits(true);
    let retry = async {
        sleep(SECOND).await;
        assert_eq!(a.transmit(&request).await.unwrap().status, Status::Delay);
        cluster.hold_commits(false);
    };
    let first = tokio::join!(a.transmit(&request), retry).0.unwrap();
    assert_eq!(first.status, Status::Ok);
    assert_eq!(a.transmit(&request).await.unwrap().remainder(), first.remainder());
}

#[tokio::test(start_paused = true)]
async fn a_retry_whose_reply_was_not_kept_is_not_run_again() {
    let (_cluster, a, _, root) = two_clients().await;
    let file = a.create("file").await;
    a.write(&file, 0, &[1; 1000]).await.unwrap();
    let read = ReadArgs { stateid: file.stateid, offset: 0, count: 1000 };
    let request = mkdir_on(a.take_slot(), &root, "directory").then_all(&Request::at(&file.handle)).then(read);
    assert_eq!(a.transmit(&request).await.unwrap().status, Status::Ok);
    assert_eq!(a.transmit(&request).await.unwrap().status, Status::RetryUncachedRep);
}

#[tokio::test(start_paused = true)]
async fn a_wrong_sequence_id_or_slot_runs_nothing() {
    let (_cluster, a, _, root) = two_clients().await;
    let slot = a.take_slot();
    assert_eq!(a.transmit(&mkdir_on(slot, &root, "first")).await.unwrap().status, Status::Ok);
    for (wrong, status) in [
        (slot, Status::SeqFalseRetry),
        (SequenceArgs { sequence: slot.sequence + 2, ..slot }, Status::SeqMisordered),
        (SequenceArgs { slot: 1000, ..slot }, Status::BadSlot),
        (SequenceArgs { session: SessionId([0; 16]), ..slot }, Status::BadSession),
    ] {
        assert_eq!(a.transmit(&mkdir_on(wrong, &root, "other")).await.unwrap().status, status);
    }
    assert_eq!(a.lookup(&root, "other").await, Err(Status::NoEnt));
}

#[tokio::test(start_paused = true)]
async fn nobody_hears_of_a_change_before_its_commit() {
    let cluster = Cluster::committing(Commits::Periodic).await;
    let (a, b) = (Client::mount("a").await, Client::mount("b").await);
    let root = a.root().await;
    let (gone, quiet) = (a.mkdir(&root, "gone").await.unwrap(), a.mkdir(&root, "quiet").await.unwrap());
    cluster.hold_commits(true);
    let began = Instant::now();
    let after_commit = |was_right: bool| assert!(was_right && began.elapsed() >= 2 * SECOND);
    let later = || sleep(SECOND);
    tokio::join!(
        async { after_commit(a.mkdir(&root, "new").await.is_ok()) },
        async { after_commit(a.remove(&root, "gone").await.is_ok()) },
        async {
            later().await;
            tokio::join!(
                async { after_commit(b.lookup(&root, "new").await.is_ok()) },
                async { after_commit(b.mkdir(&root, "new").await == Err(Status::Exist)) },
                async { after_commit(b.stat(&gone).await == Err(Status::Stale)) },
            );
        },
        async {
            later().await;
            b.stat(&quiet).await.expect("what is durable is served meanwhile");
            later().await;
            cluster.hold_commits(false);
        },
    );
}

#[tokio::test(start_paused = true)]
async fn a_crash_before_the_commit_loses_the_reply_and_the_change_but_no_data() {
    let mut cluster = Cluster::committing(Commits::Periodic).await;
    let a = Client::mount("a").await;
    let (root, file) = (a.root().await, a.create("file").await);
    a.write(&file, 0, b"data").await.unwrap();
    a.close(&file).await.unwrap();
    cluster.hold_commits(true);
    let request = Request::of(a.take_slot()).then_all(&Request::at(&root)).then(RemoveArgs(bytes("file")));
    let crash = async {
        sleep(SECOND).await;
        cluster.restart().await;
    };
    assert!(tokio::join!(a.transmit(&request), crash).0.is_none());
    a.remount().await;
    let file = a.open(&root, opening("file", READ)).await.unwrap();
    assert_eq!(a.read(&file, 0, 10).await.unwrap(), b"data");
}

#[tokio::test(start_paused = true)]
async fn a_rebooted_client_loses_its_state_only_when_its_new_session_is_made() {
    let (_cluster, a, b, _) = two_clients().await;
    let (held, wanted) = (a.create("file").await, b.create("file").await);
    a.lock(&held, LockType::Write).await.unwrap();
    a.reboot();
    a.connect();
    assert_ne!(a.exchange_id().await.unwrap().client, a.id());
    assert_eq!(b.lock(&wanted, LockType::Write).await, Err(Status::Denied));
    a.remount().await;
    b.lock(&wanted, LockType::Write).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn another_user_cannot_take_a_live_client_id() {
    let (_cluster, a, _, _) = two_clients().await;
    assert_eq!(a.as_user(1000).exchange_id().await, Err(Status::ClientIdInUse));
    a.renew().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_client_with_an_open_file_cannot_be_destroyed() {
    let (_cluster, a, b, _) = two_clients().await;
    a.create("file").await;
    assert_eq!(a.unmount().await, Err(Status::ClientIdBusy));
    assert_eq!(b.unmount().await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn two_machines_with_one_name_are_warned_of() {
    let log = Arc::new(tempfile::tempfile().unwrap());
    let _logging =
        tracing::subscriber::set_default(tracing_subscriber::fmt().with_writer(log.clone()).finish());
    let warnings = || {
        let mut text = String::new();
        (&*log).rewind().and_then(|()| (&*log).read_to_string(&mut text)).unwrap();
        text.lines().filter(|line| line.contains("WARN")).map(str::to_owned).collect::<Vec<_>>()
    };
    let _cluster = Cluster::start().await;
    let first = Client::new("localhost", address(101, 700));
    first.remount().await;
    first.reboot();
    first.remount().await;
    assert_eq!(warnings(), [""; 0], "a reboot is no clash");
    Client::new("localhost", address(102, 700)).establish().await.unwrap();
    let [warning] = &warnings()[..] else { panic!("one warning, not {:?}", warnings()) };
    for part in ["127.0.0.101", "127.0.0.102", "localhost", "nfs4_unique_id"] {
        assert!(warning.contains(part), "{warning}");
    }
}
