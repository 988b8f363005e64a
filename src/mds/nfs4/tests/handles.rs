//! A handle gives what the exports give now, for where its file is now.

use fanfs_config::{Access, Export, Squash};
use fanfs_control::{Directions, Purpose};

use super::*;

async fn reload(cluster: &mut Cluster, exports: &[Export]) {
    cluster.config.exports = exports.to_vec();
    cluster.server().reconfigure(&cluster.config).await.unwrap();
}

fn read_only(path: &str) -> Export {
    Export { access: Access::ReadOnly, ..export(path) }
}

fn squashing(path: &str) -> Export {
    Export { squash: Squash::Root, ..export(path) }
}

/// The file `/team/f` is open for reading and writing.
async fn with_open_file() -> (Cluster, Client, File) {
    let (cluster, client, _, root) = two_clients().await;
    let file = client.open(&client.mkdir(&root, "team").await.unwrap(), creating("f", BOTH)).await.unwrap();
    client.write(&file, 0, b"data").await.unwrap();
    (cluster, client, file)
}

const ONE_BYTE: Purpose = Purpose::Write { offset: 0, count: 1 };

#[tokio::test(start_paused = true)]
async fn an_open_file_follows_a_deeper_export_that_is_added() {
    let (mut cluster, client, file) = with_open_file().await;
    let layout = client.layout(&file, 0).await.unwrap();
    reload(&mut cluster, &[export("/"), export("/team")]).await;
    assert!(matches!(cluster.redirect(&layout, ONE_BYTE).await, Directions::Follow(_)));
    client.write(&file, 0, b"more").await.unwrap();
    assert_eq!(client.link(&file.handle, &client.root().await, "out").await, Err(Status::XDev));

    reload(&mut cluster, &[export("/"), read_only("/team")]).await;
    assert_eq!(cluster.redirect(&layout, ONE_BYTE).await, Directions::Refused);
    assert_eq!(client.write(&file, 0, b"x").await, Err(Status::RoFs));
    assert_eq!(client.chmod(&file.handle, 0).await, Err(Status::RoFs));
    assert_eq!(patiently(async || client.read(&file, 0, 9).await).await.unwrap(), b"more");
}

#[tokio::test(start_paused = true)]
async fn a_user_whom_a_deeper_export_squashes_can_only_let_go() {
    let (mut cluster, root_user, file) = with_open_file().await;
    let lock = root_user.lock(&file, LockType::Write).await.unwrap();
    reload(&mut cluster, &[export("/"), squashing("/team")]).await;
    assert_eq!(root_user.read(&file, 0, 4).await, Err(Status::Access));
    assert_eq!(root_user.layout(&file, 0).await, Err(Status::Access));
    root_user.at(&file.handle, unlocking(lock, 0, LENGTH_ALL)).await.unwrap();
    root_user.close(&file).await.unwrap();
    assert_eq!(root_user.as_user(1000).contents(&file.handle).await.unwrap(), b"data");
}

#[tokio::test(start_paused = true)]
async fn a_snapshots_handles_end_with_a_deeper_export_on_other_terms() {
    let (mut cluster, client, file) = with_open_file().await;
    client.close(&file).await.unwrap();
    cluster.snapshot(taking("/", "s")).await.unwrap();
    let directory = client.handle_at("/.snapshot/s/team").await.unwrap();
    let file = client.lookup(&directory, "f").await.unwrap();
    reload(&mut cluster, &[export("/"), read_only("/team")]).await;
    assert_eq!(client.contents(&file).await.unwrap(), b"data");
    client.stat(&directory).await.unwrap();

    reload(&mut cluster, &[export("/"), squashing("/team")]).await;
    assert_eq!(client.contents(&file).await, Err(Status::Access));
    assert_eq!(client.lookup(&directory, "f").await, Err(Status::Stale));

    reload(&mut cluster, &[export("/"), squashing("/team"), export("/.snapshot/s/team")]).await;
    assert_eq!(client.get("/.snapshot/s/team/f").await.unwrap(), b"data");
}

#[tokio::test(start_paused = true)]
async fn a_file_is_within_reach_while_one_of_its_names_is_or_it_has_none() {
    let (mut cluster, admin, _) = with_open_file().await;
    let only = |host, export| Export { clients: vec![address(host, 0).ip().into()], ..export };
    reload(&mut cluster, &[only(100, export("/")), only(101, export("/team"))]).await;
    let guest = Client::new("guest", address(101, 700));
    guest.remount().await;
    let (root, team) = (admin.root().await, admin.handle_at("/team").await.unwrap());
    let file = guest.handle_at("/team/f").await.unwrap();
    admin.link(&admin.lookup(&team, "f").await.unwrap(), &root, "newest").await.unwrap();
    guest.stat(&file).await.unwrap();
    admin.remove(&team, "f").await.unwrap();
    assert_eq!(guest.stat(&file).await, Err(Status::Access));

    let own_team = guest.handle_at("/team").await.unwrap();
    let directory = guest.mkdir(&own_team, "d").await.unwrap();
    let open = guest.open(&directory, creating("g", BOTH)).await.unwrap();
    guest.remove(&directory, "g").await.unwrap();
    guest.remove(&own_team, "d").await.unwrap();
    guest.write(&open, 0, b"still here").await.unwrap();

    cluster.set_quota("/", Some(1 << 40), None).await;
    let open = guest.open(&own_team, creating("h", BOTH)).await.unwrap();
    guest.remove(&own_team, "h").await.unwrap();
    guest.write(&open, 0, b"counted above the export").await.unwrap();
    reload(&mut cluster, &[read_only("/"), export("/team")]).await;
    guest.write(&open, 0, b"not on the terms of the quota's directory").await.unwrap();
    reload(&mut cluster, &[export("/"), read_only("/team")]).await;
    assert_eq!(guest.write(&open, 0, b"x").await, Err(Status::RoFs));
}

/// The client writes `/team/f` with a layout, and has locked it.
async fn writing_under(exports: &[Export]) -> (Cluster, Client, File, Segment, StateId) {
    let (mut cluster, client, file) = with_open_file().await;
    client.close(&file).await.unwrap();
    reload(&mut cluster, exports).await;
    let file = client.open(&client.handle_at("/team").await.unwrap(), opening("f", BOTH)).await.unwrap();
    let (layout, lock) =
        (client.layout(&file, 0).await.unwrap(), client.lock(&file, LockType::Write).await.unwrap());
    (cluster, client, file, layout, lock)
}

async fn is_undisturbed(cluster: &Cluster, client: &Client, layout: &Segment) -> bool {
    sleep(SECOND).await;
    let is_redirected = matches!(cluster.redirect(layout, ONE_BYTE).await, Directions::Follow(_));
    is_redirected && client.memory().callbacks.is_empty()
}

#[tokio::test(start_paused = true)]
async fn a_writer_whose_export_is_gone_goes_on_under_the_one_that_holds_its_file() {
    for terms in [export, squashing] {
        for (before, after) in [(&["/", "/team"][..], "/"), (&["/"], "/team")] {
            let before: Vec<_> = before.iter().map(|path| terms(path)).collect();
            let (mut cluster, client, file, layout, _) = writing_under(&before).await;
            let directory = client.handle_at("/team").await.unwrap();
            reload(&mut cluster, &[terms(after)]).await;
            assert!(is_undisturbed(&cluster, &client, &layout).await);
            client.write(&file, 0, b"more").await.unwrap();
            assert_eq!(client.stat(&directory).await, Err(Status::Stale));

            cluster.restart().await;
            client.remount().await;
            cluster.grace_ends().await;
            assert_eq!(client.contents(&file.handle).await.unwrap(), b"more");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_writer_whose_export_is_gone_gets_no_more_than_the_others_give_and_can_let_go() {
    let elsewhere = Export { clients: vec![address(200, 0).ip().into()], ..export("/") };
    for (remaining, refusal) in [
        (read_only("/"), Status::RoFs),
        (squashing("/"), Status::Access),
        (export("/other"), Status::Access),
        (elsewhere, Status::Access),
    ] {
        let (mut cluster, client, file, layout, lock) = writing_under(&[export("/team")]).await;
        reload(&mut cluster, &[remaining]).await;
        assert_eq!(cluster.redirect(&layout, ONE_BYTE).await, Directions::Refused);
        assert_eq!(client.write(&file, 0, b"x").await, Err(refusal));
        client.at(&file.handle, unlocking(lock, 0, LENGTH_ALL)).await.unwrap();
        client.close(&file).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_squashed_user_stays_revoked_when_the_lost_export_has_been_forgotten() {
    let (mut cluster, client, file, ..) = writing_under(&[export("/team")]).await;
    for anonuid in 1..100 {
        reload(&mut cluster, &[Export { anonuid, ..squashing("/") }]).await;
    }
    assert_eq!(client.read(&file, 0, 4).await, Err(Status::Access));
    client.as_user(1000).stat(&file.handle).await.unwrap();
}

async fn read_layout(client: &Client, file: &File) -> Result<StateId, Status> {
    Ok(client.at(&file.handle, getting_layout(file.stateid, IoMode::Read, 0)).await?.stateid)
}

#[tokio::test(start_paused = true)]
async fn a_write_layout_lasts_while_a_user_who_asked_for_it_may_write() {
    for (writers, reader, lasts) in [(&[1000][..], 0, true), (&[0], 1000, false), (&[1000, 0], 0, true)] {
        let (mut cluster, client, file) = with_open_file().await;
        let mut layouts = Vec::new();
        for &uid in writers {
            layouts.push(client.as_user(uid).layout(&file, 0).await.unwrap());
        }
        read_layout(&client.as_user(reader), &file).await.unwrap();
        reload(&mut cluster, &[export("/"), squashing("/team")]).await;
        assert_eq!(is_undisturbed(&cluster, &client, &layouts[0]).await, lasts, "{writers:?}");
    }
}

/// Adds the export `/team`, and opens `/team/f` by the second handle that this gives it.
async fn open_again(cluster: &mut Cluster, client: &Client, access: ShareAccess) -> File {
    reload(cluster, &[export("/"), export("/team")]).await;
    let team = client.handle_at("/team").await.unwrap();
    patiently(async || client.open(&team, opening("f", access)).await).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_reader_with_a_second_handle_takes_nothing_from_the_writer() {
    let (mut cluster, client, writer) = with_open_file().await;
    let reader = open_again(&mut cluster, &client, ShareAccess::READ | ShareAccess::WANT_READ_DELEG).await;
    assert_ne!(reader.handle, writer.handle);
    assert_ne!(reader.stateid.other, writer.stateid.other);
    assert_eq!(reader.delegation, None);
    assert_eq!(read_layout(&client, &reader).await, Err(Status::LayoutUnavailable));
    let layout = client.layout(&writer, 0).await.unwrap();
    assert_eq!(read_layout(&client, &reader).await, Err(Status::LayoutUnavailable));
    assert_eq!(client.read(&reader, 0, 9).await.unwrap(), b"data");
    client.close(&reader).await.unwrap();
    assert!(is_undisturbed(&cluster, &client, &layout).await);

    let second = open_again(&mut cluster, &client, BOTH).await;
    assert_eq!(client.layout(&second, 0).await, Err(Status::LayoutUnavailable));
    client.write(&second, 0, b"more").await.unwrap();
    client.close(&second).await.unwrap();
    assert!(is_undisturbed(&cluster, &client, &layout).await);
}

#[tokio::test(start_paused = true)]
async fn a_writer_with_a_second_handle_has_the_first_ones_delegation_and_layout_recalled() {
    let (mut cluster, client, file) = with_open_file().await;
    client.close(&file).await.unwrap();
    let delegated = claiming(Claim::Fh, ShareAccess::READ | ShareAccess::WANT_READ_DELEG);
    let reader = client.open(&file.handle, delegated).await.unwrap();
    let stateid = read_layout(&client, &reader).await.unwrap();
    let writer = open_again(&mut cluster, &client, BOTH).await;
    assert_eq!(client.layout(&writer, 0).await, Err(Status::RecallConflict));
    sleep(SECOND).await;
    let callbacks = Vec::from(client.memory().callbacks.clone());
    assert!(matches!(callbacks[..], [Callback::Recall(_), Callback::LayoutRecall(_)]), "{callbacks:?}");
    client.at(&reader.handle, returning_layout(StateId { seqid: 0, ..stateid })).await.unwrap();
    client.layout(&writer, 0).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_file_follows_a_directory_above_it_that_is_moved() {
    let (mut cluster, admin, _) = with_open_file().await;
    let (root, team) = (admin.root().await, admin.handle_at("/team").await.unwrap());
    let mut directory = team.clone();
    for name in ["a", "b", "c", "d", "e"] {
        directory = admin.mkdir(&directory, name).await.unwrap();
    }
    admin.put("/team/a/b/c/d/e/g", b"deep").await.unwrap();
    admin.mkdir(&team, "empty").await.unwrap();
    cluster.snapshot(taking("/team/empty", "s")).await.unwrap();
    let only = |host, export| Export { clients: vec![address(host, 0).ip().into()], ..export };
    let mut exports = vec![only(100, export("/")), only(101, export("/team"))];
    reload(&mut cluster, &exports).await;
    let guest = Client::new("guest", address(101, 700));
    guest.remount().await;
    let file = guest.handle_at("/team/a/b/c/d/e/g").await.unwrap();
    let snapshot = guest.handle_at("/team/empty/.snapshot/s").await.unwrap();
    for (name, handle, refusal) in [("a", &file, Status::Access), ("empty", &snapshot, Status::Stale)] {
        guest.stat(handle).await.unwrap();
        admin.rename((&team, name), (&root, name)).await.unwrap();
        assert_eq!(guest.stat(handle).await, Err(refusal));
        admin.rename((&root, name), (&team, name)).await.unwrap();
    }
    guest.chmod(&file, 0o666).await.unwrap();
    exports.push(only(101, read_only("/team/a/b/c/d/e")));
    reload(&mut cluster, &exports).await;
    assert_eq!(guest.chmod(&file, 0o666).await, Err(Status::RoFs));
}

#[tokio::test(start_paused = true)]
async fn layouts_are_revoked_by_a_reload_or_restart_that_may_take_something_away() {
    let mut cluster = Cluster::start().await;
    let revoked_below = |cluster: &Cluster| cluster.fs().cluster().revoked_below();
    let others = Export { clients: vec!["198.51.100.0/24".parse().unwrap()], ..export("/") };
    reload(&mut cluster, &[export("/"), others.clone()]).await;
    cluster.restart().await;
    assert_eq!(revoked_below(&cluster), Default::default());

    let granted_at = cluster.fs().db().epochs().current();
    reload(&mut cluster, &[export("/")]).await;
    let first = revoked_below(&cluster);
    assert!(first > granted_at);
    cluster.restart().await;
    assert_eq!(revoked_below(&cluster), first);

    let granted_at = cluster.fs().db().epochs().current();
    cluster.config.exports = vec![others];
    cluster.restart().await;
    assert!(revoked_below(&cluster) > granted_at);
}
