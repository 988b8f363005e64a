//! Who may reach what, and that a file handle is no way around it.

use fanfs_config::{Access, Export, Squash};
use fanfs_xdr::Opaque;

use super::*;

const ADMIN: u8 = 100;
const GUEST: u8 = 101;

fn only_for(host: u8, export: Export) -> Export {
    Export { clients: vec![address(host, 0).ip().into()], ..export }
}

/// An admin with all of `/team/inner` and `/private`, and a guest with `exports`.
async fn with_guest(exports: Vec<Export>) -> (Cluster, Client, Client) {
    let (mut cluster, admin, _, root) = two_clients().await;
    admin.mkdir(&admin.mkdir(&root, "team").await.unwrap(), "inner").await.unwrap();
    admin.mkdir(&root, "private").await.unwrap();
    cluster.config.exports = exports.into_iter().map(|export| only_for(GUEST, export)).collect();
    cluster.config.exports.push(only_for(ADMIN, export("/")));
    cluster.restart().await;
    let guest = Client::new("guest", address(GUEST, 700));
    admin.remount().await;
    guest.remount().await;
    cluster.grace_ends().await;
    (cluster, admin, guest)
}

async fn team(client: &Client) -> FileHandle {
    client.lookup(&client.root().await, "team").await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn an_unlisted_address_or_an_unprivileged_port_gets_no_client_id() {
    let (_cluster, ..) = with_guest(vec![export("/team")]).await;
    assert_eq!(Client::new("c", address(102, 700)).establish().await, Err(Status::Access));
    assert_eq!(Client::new("c", address(GUEST, 1024)).establish().await, Err(Status::Access));
    assert_eq!(Client::new("c", address(GUEST, 1023)).establish().await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn the_log_says_why_a_mount_was_refused() {
    let (cluster, admin, guest) = with_guest(vec![export("/team")]).await;
    Client::new("c", address(102, 700)).establish().await.unwrap_err();
    Client::new("c", address(GUEST, 5000)).establish().await.unwrap_err();
    guest.lookup(&guest.root().await, "private").await.unwrap_err();
    guest.lookup(&team(&guest).await, "ty\npo").await.unwrap_err();
    guest.unmount().await.unwrap();
    // A client that goes on after such a LOOKUP was not mounting.
    admin.lookup(&admin.root().await, "absent").await.unwrap_err();
    admin.root().await;
    admin.unmount().await.unwrap();
    let logged = cluster.server().nfs4().logged_refusals().await;
    let causes = [
        "no export lists this address",
        "its source port 5000",
        "\"/private\" does not exist, or is in no export",
        "\"/team/ty\\npo\" does not exist",
    ];
    assert_eq!(logged.len(), causes.len(), "{logged:?}");
    assert!(logged.iter().zip(causes).all(|(line, cause)| line.starts_with(cause)), "{logged:?}");
}

#[tokio::test(start_paused = true)]
async fn an_insecure_export_is_no_way_into_a_secure_one() {
    let (_cluster, _, guest) =
        with_guest(vec![Export { secure: false, ..export("/team") }, export("/private")]).await;
    let private = guest.lookup(&guest.root().await, "private").await.unwrap();
    let user = Client::new("user", address(GUEST, 5000));
    user.remount().await;
    user.stat(&team(&user).await).await.unwrap();
    assert_eq!(user.lookup(&user.root().await, "private").await, Err(Status::Perm));
    assert_eq!(user.stat(&private).await, Err(Status::Perm));
}

#[tokio::test(start_paused = true)]
async fn above_an_export_only_the_way_down_shows() {
    let (_cluster, admin, guest) = with_guest(vec![export("/team")]).await;
    admin.create("file").await;
    let root = guest.follow(&team(&guest).await, LookupParentArgs).await.unwrap().1;
    let (entries, _) = guest.list(&root, listing(0, 4096)).await.unwrap();
    assert_eq!(entries.iter().map(|entry| &entry.name).collect::<Vec<_>>(), ["team"]);
    assert_eq!(guest.lookup(&root, "private").await, Err(Status::NoEnt));
    assert_eq!(guest.open(&root, opening("file", READ)).await, Err(Status::NoEnt));
    assert_eq!(guest.mkdir(&root, "new").await, Err(Status::RoFs));
}

#[tokio::test(start_paused = true)]
async fn a_handle_cannot_be_borrowed_or_altered() {
    let (_cluster, admin, guest) = with_guest(vec![export("/team")]).await;
    assert_eq!(guest.stat(&admin.root().await).await, Err(Status::Access));
    let own = team(&guest).await;
    for at in 0..own.len() {
        let mut altered = own.to_vec();
        altered[at] ^= 1;
        for wrong in [altered, own[..at].to_vec()] {
            let outcome = guest.stat(&Opaque(wrong.into())).await;
            assert!(matches!(outcome, Err(Status::Stale | Status::BadHandle)), "{outcome:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_handle_of_another_volume_is_stale() {
    let foreign = two_clients().await.3;
    let (_cluster, a, _, _) = two_clients().await;
    assert_eq!(a.stat(&foreign).await, Err(Status::Stale));
}

#[tokio::test(start_paused = true)]
async fn a_directory_moved_out_of_an_export_does_not_take_the_client_along() {
    let (_cluster, admin, guest) = with_guest(vec![export("/team")]).await;
    let inner = guest.lookup(&team(&guest).await, "inner").await.unwrap();
    let deeper = guest.mkdir(&inner, "deeper").await.unwrap();
    let private = admin.lookup(&admin.root().await, "private").await.unwrap();
    admin.rename((&team(&admin).await, "inner"), (&private, "inner")).await.unwrap();
    assert_eq!(guest.at(&inner, LookupParentArgs).await, Err(Status::Stale));
    assert_eq!(guest.mkdir(&deeper, "new").await, Err(Status::Stale));
}

#[tokio::test(start_paused = true)]
async fn a_read_only_export_refuses_every_change() {
    let read_only = Export { access: Access::ReadOnly, ..export("/team") };
    let (_cluster, admin, guest) = with_guest(vec![read_only, export("/private")]).await;
    admin.open(&team(&admin).await, creating("file", BOTH)).await.unwrap();
    let team = team(&guest).await;
    let file = guest.open(&team, opening("file", READ)).await.unwrap();
    let anonymous = File { stateid: StateId::ANONYMOUS, ..file.clone() };
    let outcomes = [
        guest.open(&team, opening("file", WRITE)).await.map(drop),
        guest.open(&team, creating("new", READ)).await.map(drop),
        guest.mkdir(&team, "new").await.map(drop),
        guest.remove(&team, "file").await,
        guest.rename((&team, "file"), (&team, "new")).await,
        guest.link(&file.handle, &team, "new").await,
        guest.chmod(&file.handle, 0).await,
        guest.write(&anonymous, 0, b"x").await,
        guest.truncate(&anonymous, 0).await,
        guest.layout(&file, 0).await.map(drop),
    ];
    assert_eq!(outcomes, [Err(Status::RoFs); 10]);
    let writable = guest.lookup(&guest.root().await, "private").await.unwrap();
    assert_eq!(guest.link(&file.handle, &writable, "new").await, Err(Status::XDev));
}

#[tokio::test(start_paused = true)]
async fn squashed_users_act_as_the_anonymous_one() {
    for (squash, owners) in [(Squash::None, [0, 1000]), (Squash::Root, [77, 1000]), (Squash::All, [77, 77])] {
        let (_cluster, _, guest) = with_guest(vec![Export { squash, anonuid: 77, ..export("/team") }]).await;
        for (uid, owner) in [0, 1000].into_iter().zip(owners) {
            let directory = guest.as_user(uid).mkdir(&team(&guest).await, &uid.to_string()).await.unwrap();
            assert_eq!(guest.stat(&directory).await.unwrap().uid, owner);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_outer_export_is_no_way_into_a_deeper_one() {
    let (mut cluster, _, guest) = with_guest(vec![export("/")]).await;
    let (root, outer_handle) = (guest.root().await, team(&guest).await);
    cluster.config.exports.push(only_for(GUEST, Export { access: Access::ReadOnly, ..export("/team") }));
    cluster.restart().await;
    guest.remount().await;
    cluster.grace_ends().await;
    assert_eq!(guest.mkdir(&outer_handle, "new").await, Err(Status::Stale));
    assert_eq!(guest.mkdir(&team(&guest).await, "new").await, Err(Status::RoFs));
    assert_eq!(guest.rename((&root, "team"), (&root, "mine")).await, Err(Status::Access));
    assert_eq!(guest.rename((&root, "private"), (&root, "team")).await, Err(Status::Access));
    assert_eq!(guest.remove(&root, "team").await, Err(Status::Access));
}

#[tokio::test(start_paused = true)]
async fn a_file_is_not_on_the_way_to_an_export() {
    let (_cluster, admin, guest) = with_guest(vec![export("/file/below")]).await;
    admin.create("file").await;
    assert_eq!(guest.lookup(&guest.root().await, "file").await, Err(Status::NoEnt));
}
