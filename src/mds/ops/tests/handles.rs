//! A handle gives what the exports give now, for where its file is now.

use super::*;
use crate::config::{Access, Export, Squash};
use crate::control::{Directions, Purpose};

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
    let folder = client.handle_at("/.snapshot/s/team").await.unwrap();
    let file = client.lookup(&folder, "f").await.unwrap();
    reload(&mut cluster, &[export("/"), read_only("/team")]).await;
    assert_eq!(client.contents(&file).await.unwrap(), b"data");
    client.stat(&folder).await.unwrap();

    reload(&mut cluster, &[export("/"), squashing("/team")]).await;
    assert_eq!(client.contents(&file).await, Err(Status::Access));
    assert_eq!(client.lookup(&folder, "f").await, Err(Status::Stale));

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
    let folder = guest.mkdir(&own_team, "d").await.unwrap();
    let open = guest.open(&folder, creating("g", BOTH)).await.unwrap();
    guest.remove(&folder, "g").await.unwrap();
    guest.remove(&own_team, "d").await.unwrap();
    guest.write(&open, 0, b"still here").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn layouts_are_revoked_by_a_reload_or_restart_that_may_take_something_away() {
    let mut cluster = Cluster::start().await;
    let revoked_below = |cluster: &Cluster| cluster.server().lock().cluster.revoked_below();
    let others = Export { clients: vec!["198.51.100.0/24".parse().unwrap()], ..export("/") };
    reload(&mut cluster, &[export("/"), others.clone()]).await;
    cluster.restart().await;
    assert_eq!(revoked_below(&cluster), Default::default());

    let granted_at = cluster.server().lock().cluster.epoch();
    reload(&mut cluster, &[export("/")]).await;
    let first = revoked_below(&cluster);
    assert!(first > granted_at);
    cluster.restart().await;
    assert_eq!(revoked_below(&cluster), first);

    let granted_at = cluster.server().lock().cluster.epoch();
    cluster.config.exports = vec![others];
    cluster.restart().await;
    assert!(revoked_below(&cluster) > granted_at);
}
