//! One record of the store is damaged. What needs it fails aloud, and all else goes on.

use fanfs_control::reports::{Health, StatusReport};
use fanfs_control::{Meter, Query};
use fanfs_layout::FileId;
use fanfs_xdr::Decoder;
use fanfs_xdr::nfs4::*;
use tokio::time::sleep;

use crate::harness::*;
use crate::schema::{
    ACCOUNTS, Cookie, Guard, INODES, Key, LISTINGS, ORPHANS, REVIEWS, TRASH, Table, Text, UNSETTLED,
};

/// Every row of the store, with a record that is too short to be one of any table that is damaged here.
static GARBLED: Table<Text, u32> = Table::new(b"", Guard::Derived);

impl Cluster {
    async fn id_of(&self, path: &str) -> FileId {
        self.fs().named(path.as_bytes()).await.unwrap().id
    }

    async fn garble(&self, key: &Key) {
        let row = GARBLED.row_of(key).unwrap();
        self.transact(|tx| {
            tx.put(&row, &0);
            Ok(())
        })
        .await;
    }

    async fn damage_warning(&self) -> Option<String> {
        let answer = self.server().answer(Query::Status, &Meter::default()).await.unwrap();
        let StatusReport { health, warnings, .. } = serde_json::from_slice(&answer).unwrap();
        let warning = warnings.into_iter().find(|warning| warning.contains("damaged"));
        assert_eq!(health, if warning.is_some() { Health::Degraded } else { Health::Ok });
        warning
    }
}

/// Has the file `f` of four bytes in each of `/top/a`, `/top/b` and `/top/c`.
async fn start() -> (Cluster, Client, FileHandle) {
    let (cluster, client) = (Cluster::start().await, Client::mount("client").await);
    let top = client.mkdir(&client.root().await, "top").await.unwrap();
    for name in ["a", "b", "c"] {
        client.mkdir(&top, name).await.unwrap();
        client.put(&format!("/top/{name}/f"), b"data").await.unwrap();
    }
    sleep(10 * SECOND).await;
    (cluster, client, top)
}

#[tokio::test(start_paused = true)]
async fn the_totals_of_other_directories_are_still_passed_on() {
    let (cluster, client, top) = start().await;
    cluster.set_quota("/top", None, Some(9)).await;
    let (directory, id) = (client.lookup(&top, "c").await.unwrap(), cluster.id_of("/top/c").await);
    client.mkdir(&directory, "unsettled").await.unwrap();
    cluster.garble(INODES.at(id).key()).await;
    client.put("/top/a/g", b"more").await.unwrap();
    sleep(SECOND).await;
    assert_eq!(cluster.server().row_count(UNSETTLED.all()).await, 1);
    assert_eq!(cluster.du("/top").await, (16, 7));
    let warning = cluster.damage_warning().await.unwrap();
    assert!(warning.starts_with(&format!("1 metadata record is damaged: inode {}.", id.0)), "{warning}");
    let named = format!("Entry \"/top/c\" names inode {}, whose record is damaged.", id.0);
    assert!(cluster.fsck().await.contains(&named));
}

#[tokio::test(start_paused = true)]
async fn open_files_below_a_damaged_directory_are_still_written() {
    let (mut cluster, client, _) = start().await;
    let (top, mut files) = (cluster.id_of("/top").await, Vec::new());
    for directory in ["/top/a", "/top/b"] {
        let directory = client.handle_at(directory).await.unwrap();
        files.push(client.open(&directory, opening("f", BOTH)).await.unwrap());
    }
    cluster.config.exports.push(export("/elsewhere"));
    cluster.server().reconfigure(&cluster.config).await.unwrap();
    cluster.garble(INODES.at(top).key()).await;
    for file in &files {
        client.write(file, 0, b"more").await.unwrap();
        client.close(file).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn fsck_makes_damaged_totals_anew() {
    let (cluster, client, _) = start().await;
    cluster.garble(ACCOUNTS.at(cluster.id_of("/top").await).key()).await;
    client.put("/top/a/g", b"more").await.unwrap();
    sleep(10 * SECOND).await;
    cluster.fsck().await;
    assert_eq!((cluster.du("/").await, cluster.du("/top").await), ((16, 8), (16, 7)));
    assert_eq!(cluster.damage_warning().await, None);
}

#[tokio::test(start_paused = true)]
async fn the_trash_is_emptied_of_all_but_what_is_damaged() {
    for damages_inode in [true, false] {
        let (cluster, ..) = start().await;
        let inodes = cluster.server().row_count(INODES.all()).await;
        for name in ["one", "two"] {
            cluster.snapshot(taking("/top", name)).await.unwrap();
        }
        let key = match damages_inode {
            true => INODES.at(cluster.id_of("/top/.snapshot/one/a").await).key().clone(),
            false => LISTINGS.at((cluster.id_of("/top/.snapshot/one").await, Cookie(3))).key().clone(),
        };
        cluster.garble(&key).await;
        for name in ["one", "two"] {
            cluster.snapshot(deleting("/top", name)).await.unwrap();
        }
        sleep(100 * SECOND).await;
        // What is left is the top of the first, `a`, and the file in it.
        assert_eq!(
            (
                cluster.server().row_count(INODES.all()).await - inodes,
                cluster.server().row_count(TRASH.all()).await
            ),
            (3, 1)
        );
        assert!(cluster.damage_warning().await.is_some());
        assert_eq!(cluster.server().row_count(REVIEWS.all()).await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_listing_reports_a_damaged_entry_or_fails() {
    let (cluster, client, top) = start().await;
    let id = cluster.id_of("/top").await;
    cluster.garble(INODES.at(cluster.id_of("/top/b").await).key()).await;
    assert_eq!(client.list(&top, listing(0, 4096)).await, Err(Status::Io));

    let asking = ReadDirArgs { attributes: Bitmap::of(&[Attribute::ReadDirError]), ..listing(0, 4096) };
    let (entries, _) = client.list(&top, asking.clone()).await.unwrap();
    let errors =
        entries.into_iter().map(|entry| Decoder::new(entry.attributes.values).get::<Status>().unwrap());
    assert_eq!(Vec::from_iter(errors), [Status::Ok, Status::Io, Status::Ok]);
    cluster.garble(LISTINGS.at((id, Cookie(3))).key()).await;
    assert_eq!(client.list(&top, asking).await, Err(Status::Io));
}

#[tokio::test(start_paused = true)]
async fn a_listing_does_not_omit_an_export_that_cannot_be_read() {
    let (mut cluster, client, top) = start().await;
    cluster.config.exports.push(export("/top/b"));
    cluster.restart().await;
    client.remount().await;
    cluster.grace_ends().await;
    cluster.garble(INODES.at(cluster.id_of("/top/b").await).key()).await;
    assert_eq!(client.list(&top, listing(0, 4096)).await, Err(Status::Io));
}

#[tokio::test(start_paused = true)]
async fn removed_files_that_were_open_are_freed_after_a_restart_but_for_a_damaged_one() {
    let (mut cluster, client, top) = start().await;
    let damaged = cluster.id_of("/top/a/f").await;
    for name in ["a", "b", "c"] {
        let directory = client.lookup(&top, name).await.unwrap();
        client.open(&directory, opening("f", READ)).await.unwrap();
        client.remove(&directory, "f").await.unwrap();
    }
    cluster.garble(INODES.at(damaged).key()).await;
    sleep(SECOND).await;
    cluster.restart().await;
    client.remount().await;
    cluster.grace_ends().await;
    assert_eq!(cluster.server().row_count(ORPHANS.all()).await, 1);
}
