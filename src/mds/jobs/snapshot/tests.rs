//! The rules of snapshots, one to a test. `mds::tests::directories` takes them under random changes.

use fanfs_config::{Export, Squash};
use fanfs_control::{Directions, Purpose};
use fanfs_layout::Rule;
use fanfs_store::Sequence;
use fanfs_xdr::List;
use fanfs_xdr::nfs4::*;
use tokio::time::{Instant, sleep, timeout};

use super::copier::Copier;
use super::*;
use crate::harness::*;
use crate::objects::segments;

/// Starts a cluster in which `/set` holds the file `f` and the directory `sub`, and has the snapshot `v1`.
async fn start() -> (Cluster, Client) {
    let (cluster, client) = (Cluster::start().await, Client::mount("client").await);
    let set = client.mkdir(&client.root().await, "set").await.unwrap();
    client.mkdir(&set, "sub").await.unwrap();
    client.put("/set/f", b"old").await.unwrap();
    cluster.snapshot(taking("/set", "v1")).await.unwrap();
    (cluster, client)
}

async fn refusal(cluster: &Cluster, query: SnapshotQuery) -> String {
    cluster.snapshot(query).await.unwrap_err()
}

#[tokio::test(start_paused = true)]
async fn the_snapshot_directory_is_found_by_name_alone_and_leads_back_out() {
    let (mut cluster, client) = start().await;
    let (set, snapshots) =
        (client.handle_at("/set").await.unwrap(), client.handle_at("/set/.snapshot").await.unwrap());
    assert_eq!(
        (client.names(&set).await, client.names(&snapshots).await),
        (vec!["sub".into(), "f".into()], vec!["v1".into()])
    );
    let (live, kept) =
        (client.handle_at("/set/f").await.unwrap(), client.handle_at("/set/.snapshot/v1/f").await.unwrap());
    assert_ne!(live, kept);
    assert_eq!(client.stat(&live).await, client.stat(&kept).await);

    let up_and_make =
        Request::at(&client.handle_at("/set/.snapshot/v1").await.unwrap()).then(LookupParentArgs);
    let make = || making("new", CreateType::Directory);
    assert_eq!(client.send(&up_and_make.clone().then(make())).await.status, Status::RoFs);
    assert_eq!(client.send(&up_and_make.then(LookupParentArgs).then(make())).await.status, Status::Ok);
    client.handle_at("/set/new").await.unwrap();

    client.put("/set/f", b"new").await.unwrap();
    cluster.restart().await;
    client.remount().await;
    cluster.grace_ends().await;
    assert_eq!(client.contents(&kept).await.unwrap(), b"old");
}

#[tokio::test(start_paused = true)]
async fn nothing_in_a_snapshot_can_be_changed() {
    let (_cluster, client) = start().await;
    let (set, snapshots) =
        (client.handle_at("/set").await.unwrap(), client.handle_at("/set/.snapshot").await.unwrap());
    let (top, live) =
        (client.handle_at("/set/.snapshot/v1").await.unwrap(), client.handle_at("/set/f").await.unwrap());
    let file = client.open(&top, opening("f", READ)).await.unwrap();
    let (stateid, offset, length) = (StateId::ANONYMOUS, 0, 1);
    let whole = CloneArgs {
        source_stateid: stateid,
        target_stateid: stateid,
        source_offset: 0,
        target_offset: 0,
        count: 0,
    };
    let clone = |from, to: &FileHandle| {
        Request::at(from).then(SaveFhArgs).then(PutFhArgs(to.clone())).then(whole.clone())
    };
    let xattr = SetXattrArgs { mode: SetXattrMode::Either, name: bytes("x"), value: bytes("y") };
    let outcomes = [
        client.open(&top, opening("f", WRITE)).await.err(),
        client.open(&top, creating("g", READ)).await.err(),
        client.layout(&file, 0).await.err(),
        client.write(&File { stateid, ..file.clone() }, 0, b"x").await.err(),
        client.truncate(&file, 0).await.err(),
        client.chmod(&top, 0).await.err(),
        client.at(&file.handle, xattr).await.err(),
        client.at(&file.handle, AllocateArgs { stateid, offset, length }).await.err(),
        client.at(&file.handle, DeallocateArgs { stateid, offset, length }).await.err(),
        Some(client.send(&clone(&live, &file.handle)).await.status),
        client.link(&file.handle, &set, "link").await.err(),
        client.link(&live, &top, "link").await.err(),
        client.rename((&top, "f"), (&set, "g")).await.err(),
        client.rename((&set, "f"), (&top, "g")).await.err(),
        client.rename((&set, ".snapshot"), (&set, "g")).await.err(),
        client.rename((&set, "sub"), (&set, ".snapshot")).await.err(),
        client.remove(&top, "f").await.err(),
        client.remove(&snapshots, "v1").await.err(),
        client.remove(&set, ".snapshot").await.err(),
        client.mkdir(&snapshots, "v2").await.err(),
    ];
    assert_eq!(outcomes, [Some(Status::RoFs); 20]);
    let copy = client.put("/copy", b"").await.unwrap();
    assert_eq!(client.send(&clone(&file.handle, &copy)).await.status, Status::Ok);
    assert_eq!(client.get("/copy").await.unwrap(), b"old");
}

#[tokio::test(start_paused = true)]
async fn snapshots_move_with_their_directory_and_keep_it_from_being_removed() {
    let (mut cluster, client) = start().await;
    let (root, set) = (client.root().await, client.handle_at("/set").await.unwrap());
    client.rename((&root, "set"), (&root, "moved")).await.unwrap();
    let list: SnapshotList = cluster.ask_snapshot(SnapshotQuery::List(None)).await.unwrap();
    let listed: Vec<_> =
        list.snapshots.iter().map(|it| (&it.path[..], &it.name[..], it.bytes, it.files)).collect();
    assert_eq!(listed, [("/moved", "v1", 3, 2)]);
    client.remove(&set, "f").await.unwrap();
    client.remove(&set, "sub").await.unwrap();
    assert_eq!(client.remove(&root, "moved").await, Err(Status::NotEmpty));
    assert_eq!((cluster.du("/moved").await, cluster.du("/moved/.snapshot").await), ((0, 0), (3, 3)));

    let before = client.stat(&set).await.unwrap();
    cluster.snapshot(deleting("/moved", "v1")).await.unwrap();
    let after = client.stat(&set).await.unwrap();
    assert!(after.change > before.change && after.modified == before.modified);
    client.remove(&root, "moved").await.unwrap();
    client.unmount().await.unwrap();
    cluster.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_leaves_out_the_snapshots_of_subdirectories_but_no_real_entry() {
    let (cluster, client) = start().await;
    client.put("/set/sub/.snapshot", b"mine").await.unwrap();
    cluster.snapshot(taking("/", "all")).await.unwrap();
    assert_eq!(client.handle_at("/.snapshot/all/set/.snapshot").await, Err(Status::NoEnt));
    assert_eq!(client.get("/.snapshot/all/set/sub/.snapshot").await.unwrap(), b"mine");
    for (query, reason) in [
        (taking("/set/sub", "v1"), "it has an entry named .snapshot"),
        (taking("/set", "v1"), "it has a snapshot named \"v1\""),
        (taking("/set/.snapshot/v1", "v2"), "it is part of a snapshot"),
        (taking("/set/f", "v2"), "not a directory"),
        (taking("/set", "a/b"), "cannot name a snapshot"),
        (deleting("/set", "v2"), "it has no snapshot named \"v2\""),
        (cloning("/set", "v1", "/set/f"), "the name exists"),
        (cloning("/set", "v1", "/set/.snapshot/v2"), "read-only"),
        (cloning("/set", "v1", "/absent/new"), "no such file"),
    ] {
        let refusal = refusal(&cluster, query).await;
        assert!(refusal.contains(reason), "{refusal}");
    }
    assert_eq!(cluster.fsck().await, Vec::<String>::new());
}

#[tokio::test(start_paused = true)]
async fn a_clone_is_written_without_touching_its_snapshot_and_must_fit_its_quota() {
    let (cluster, client) = start().await;
    cluster.set_quota("/set/sub", None, Some(2)).await;
    assert!(refusal(&cluster, cloning("/set", "v1", "/set/sub/clone")).await.contains("quota"));
    cluster.snapshot(cloning("/set", "v1", "/clone")).await.unwrap();
    client.put("/clone/f", b"newer").await.unwrap();
    assert_eq!(client.get("/set/.snapshot/v1/f").await.unwrap(), b"old");
    assert_eq!(cluster.du("/clone").await, (5, 2));
}

#[tokio::test(start_paused = true)]
async fn writers_inside_are_redirected_and_others_notice_nothing() {
    let (cluster, inside) = start().await;
    let (outside, set) = (Client::mount("outside").await, inside.handle_at("/set").await.unwrap());
    let (file, other) =
        (inside.open(&set, creating("open", BOTH)).await.unwrap(), outside.create("other").await);
    let (layout, other_layout) =
        (inside.layout(&file, 0).await.unwrap(), outside.layout(&other, 0).await.unwrap());
    layout.write(0, b"synced").await.unwrap();
    let delegated =
        inside.open(&set, opening("f", ShareAccess::BOTH | ShareAccess::WANT_WRITE_DELEG)).await.unwrap();
    assert!(delegated.delegation.is_some_and(|it| it.write));

    cluster.snapshot(taking("/set", "v2")).await.unwrap();
    assert_eq!(inside.get("/set/.snapshot/v2/open").await.unwrap(), b"synced");
    assert_eq!((inside.memory().callbacks.len(), cluster.count("delegations")), (1, 0));
    assert!(layout.write(0, b"fenced").await.is_err());
    let directions = cluster.redirect(&layout, Purpose::Write { offset: 0, count: 6 }).await;
    assert!(matches!(directions, Directions::Follow(_)), "{directions:?}");
    other_layout.write(0, b"on").await.unwrap();
    assert!(outside.memory().callbacks.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_tree_that_cannot_be_sealed_gets_no_snapshot_and_goes_on() {
    let (cluster, client) = start().await;
    let file = client.open(&client.handle_at("/set").await.unwrap(), creating("open", BOTH)).await.unwrap();
    client.write(&file, 0, b"data").await.unwrap();
    cluster.data.hold_intents(true);
    let began = Instant::now();
    assert!(refusal(&cluster, taking("/set", "v2")).await.contains("\"/set/open\""));
    assert!(began.elapsed() < 20 * SECOND);
    cluster.data.hold_intents(false);
    sleep(2 * SECOND).await;
    client.write(&file, 0, b"more").await.unwrap();
    assert_eq!(client.handle_at("/set/.snapshot/v2").await, Err(Status::NoEnt));
}

#[tokio::test(start_paused = true)]
async fn a_command_that_goes_away_at_any_point_leaves_nothing() {
    let (mut cluster, client) = (Cluster::committing(Commits::Periodic).await, Client::mount("client").await);
    let root = client.root().await;
    let set = client.mkdir(&root, "set").await.unwrap();
    for number in 0..40 {
        client.put(&format!("/set/{number}"), b"data").await.unwrap();
    }
    for tries in 1.. {
        let _ = timeout(tries * SECOND / 25, cluster.snapshot(taking("/set", "v1"))).await;
        assert_eq!(cluster.fsck().await, Vec::<String>::new());
        if let Ok(top) = client.handle_at("/set/.snapshot/v1").await {
            assert_eq!(client.names(&top).await.len(), 40);
            assert!(tries > 2, "try {tries} has finished");
            break;
        }
    }
    cluster.snapshot(deleting("/set", "v1")).await.unwrap();
    for name in client.names(&set).await {
        client.remove(&set, &name).await.unwrap();
    }
    client.remove(&root, "set").await.unwrap();
    client.unmount().await.unwrap();
    cluster.assert_empty().await;
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_hides_a_deeper_export_that_has_other_terms() {
    let (mut cluster, client) = start().await;
    for (squash, wanted) in [(Squash::None, Ok(())), (Squash::All, Err(Status::NoEnt))] {
        cluster.config.exports = vec![export("/"), Export { squash, ..export("/set/sub") }];
        cluster.restart().await;
        client.remount().await;
        assert_eq!(client.handle_at("/set/.snapshot/v1/sub").await.map(drop), wanted);
        client.handle_at("/set/.snapshot/v1/f").await.unwrap();
    }
}

/// Makes the snapshot `v2` of `/set`, which has no open file. `change` runs between its moment and its copy.
async fn snapshot_around(cluster: &Cluster, change: impl Future<Output = ()>) {
    // The server must have finished with its trash, in which this copy lies.
    sleep(SECOND).await;
    let fs = cluster.fs();
    let (directory, name) = (fs.directory_at(b"/set").await.unwrap(), Name::new(bytes("v2")).unwrap());
    let (mut copier, top) = Copier::begin(fs, directory, true).await.unwrap();
    change.await;
    while !copier.is_done() {
        copier.step(&mut Sequence::default()).await.unwrap();
    }
    let snapshot = Snapshot { top, taken_at: clock::now() };
    cluster.transact(|tx| add_snapshot(tx, directory, &name, snapshot)).await.unwrap();
    fs.snapshots().end(fs.db());
}

async fn move_path(client: &Client, old: &str, new: &str) {
    let ((from, old), (to, new)) = (old.rsplit_once('/').unwrap(), new.rsplit_once('/').unwrap());
    let (from, to) = (client.handle_at(from).await.unwrap(), client.handle_at(to).await.unwrap());
    client.rename((&from, old), (&to, new)).await.unwrap();
}

async fn make_path(client: &Client, path: &str) -> FileHandle {
    let (directory, name) = path.rsplit_once('/').unwrap();
    client.mkdir(&client.handle_at(directory).await.unwrap(), name).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn directories_that_change_places_with_their_children_are_copied_as_they_were() {
    let (cluster, client) = start().await;
    make_path(&client, "/set/sub/child").await;
    let outer = make_path(&client, "/outer").await;
    client.put("/set/sub/child/g", b"old").await.unwrap();
    cluster.snapshot(taking("/set", "sealed")).await.unwrap();
    let change = async {
        move_path(&client, "/set/sub/child", "/set/child").await;
        move_path(&client, "/set/sub", "/set/child/sub").await;
        client.put("/set/child/g", b"new").await.unwrap();
        // If `outer` were kept as lying in `new`, each would end up as the other's parent.
        make_path(&client, "/set/new").await;
        move_path(&client, "/outer", "/set/new/outer").await;
        client.chmod(&outer, 0o755).await.unwrap();
        move_path(&client, "/set/new/outer", "/outer").await;
        move_path(&client, "/set/new", "/outer/new").await;
        make_path(&client, "/outer/last").await;
    };
    snapshot_around(&cluster, change).await;
    for (directory, names) in [("", &["sub", "f"][..]), ("/sub", &["child"]), ("/sub/child", &["g"])] {
        let directory = client.handle_at(&format!("/set/.snapshot/v2{directory}")).await.unwrap();
        assert_eq!(client.names(&directory).await, names);
    }
    assert_eq!(client.get("/set/.snapshot/v2/sub/child/g").await.unwrap(), b"old");
    assert_eq!(cluster.fsck().await, Vec::<String>::new());
}

#[tokio::test(start_paused = true)]
async fn acls_and_extended_attributes_are_those_of_the_moment_and_hold_in_a_clone() {
    let (cluster, client) = start().await;
    let (friend, stranger) = (client.as_user(1000), client.as_user(2000));
    let dress = async |path: &str, user: &str, value: &str| {
        let handle = client.handle_at(path).await.unwrap();
        let (mask, flags) = (AceMask::READ_DATA | AceMask::EXECUTE, AceFlags::empty());
        let acl: Acl = List(vec![Ace { kind: AceType::Allow, flags, mask, who: bytes(user) }]);
        let attributes = attribute(Attribute::Acl, acl);
        client.at(&handle, SetAttrArgs { stateid: StateId::ANONYMOUS, attributes }).await.unwrap();
        for name in ["x", value] {
            let xattr = SetXattrArgs { mode: SetXattrMode::Either, name: bytes(name), value: bytes(value) };
            client.at(&handle, xattr).await.unwrap();
        }
    };
    for path in ["/set", "/set/f"] {
        dress(path, "1000", "old").await;
    }
    let change = async {
        for path in ["/set", "/set/f"] {
            dress(path, "2000", "new").await;
            client.at(&client.handle_at(path).await.unwrap(), RemoveXattrArgs(bytes("old"))).await.unwrap();
        }
    };
    snapshot_around(&cluster, change).await;
    cluster.snapshot(cloning("/set", "v2", "/clone")).await.unwrap();
    for top in ["/set/.snapshot/v2", "/clone"] {
        let directory = client.handle_at(top).await.unwrap();
        let file = friend.lookup(&directory, "f").await.unwrap();
        assert_eq!(friend.contents(&file).await.unwrap(), b"old");
        assert_eq!(stranger.lookup(&directory, "f").await, Err(Status::Access));
        assert_eq!(stranger.contents(&file).await, Err(Status::Access));
        for (name, wanted) in [("x", Ok("old")), ("old", Ok("old")), ("new", Err(Status::NoXattr))] {
            for handle in [&directory, &file] {
                let value = friend.at(handle, GetXattrArgs(bytes(name))).await;
                assert_eq!(value.map(|it| it.0), wanted.map(bytes), "{name} in {top}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_copy_does_not_undo_a_rule_that_has_come_since_its_moment() {
    let (cluster, _client) = start().await;
    let rules = [Rule { copies: Some(1), writes_locally: Some(true), ..Rule::default() }];
    let change = async {
        cluster.transact(|tx| tx.fs().policies().set_rules(tx, &rules)).await;
        sleep(SECOND).await;
    };
    snapshot_around(&cluster, change).await;
    let live = cluster.fs().named(b"/set/f").await.unwrap();
    assert!(cluster.transact(|tx| segments(tx, &live)).await[0].object.wanted.writes_locally);
}

#[tokio::test(start_paused = true)]
async fn hard_links_are_copied_as_links_on_a_volume_with_quotas() {
    let (cluster, client) = start().await;
    cluster.set_quota("/set", Some(1000), None).await;
    let (sub, file) =
        (client.handle_at("/set/sub").await.unwrap(), client.put("/set/sub/a", b"").await.unwrap());
    client.link(&file, &sub, "b").await.unwrap();
    cluster.snapshot(taking("/set", "v2")).await.unwrap();
    let first = client.handle_at("/set/.snapshot/v2/sub/a").await.unwrap();
    assert_eq!(client.handle_at("/set/.snapshot/v2/sub/b").await, Ok(first));
    assert_eq!(cluster.fsck().await, Vec::<String>::new());
}
