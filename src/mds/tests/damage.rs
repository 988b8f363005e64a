//! One record of the store is damaged. What needs it fails aloud, and all else goes on.

use fanfs_control::Query;
use fanfs_control::reports::{Health, StatusReport};
use fanfs_layout::FileId;
use fanfs_xdr::Decoder;
use fanfs_xdr::nfs4::*;
use tokio::time::sleep;

use crate::harness::*;
use crate::namespace::{Cookie, inode_key, listing_key};
use crate::quota::account_key;
use crate::tables::{Key, Table};
use crate::tasks::Meter;

impl Cluster {
    async fn id_of(&self, path: &str) -> FileId {
        self.server().named(path.as_bytes()).await.unwrap().id
    }

    fn garble(&self, key: &Key) {
        let tables = &mut self.server().lock().tables;
        tables.store().put(key, bytes("?"));
        tables.keep();
    }

    async fn damage_warning(&self) -> Option<String> {
        let answer = self.server().answer(Query::Status, &Meter::default()).await.unwrap();
        let StatusReport { health, warnings, .. } = serde_json::from_slice(&answer).unwrap();
        let warning = warnings.into_iter().find(|warning| warning.contains("damaged"));
        assert_eq!(health, if warning.is_some() { Health::Degraded } else { Health::Ok });
        warning
    }

    fn row_count(&self, table: Table) -> usize {
        self.server().lock().tables.row_count(table)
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
async fn the_totals_of_other_folders_are_still_passed_on() {
    let (cluster, client, top) = start().await;
    cluster.set_quota("/top", None, Some(9)).await;
    let (folder, id) = (client.lookup(&top, "c").await.unwrap(), cluster.id_of("/top/c").await);
    client.mkdir(&folder, "unsettled").await.unwrap();
    cluster.garble(&inode_key(id));
    client.put("/top/a/g", b"more").await.unwrap();
    sleep(SECOND).await;
    assert_eq!(cluster.row_count(Table::Unsettled), 1);
    assert_eq!(cluster.du("/top").await, (16, 7));
    let warning = cluster.damage_warning().await.unwrap();
    assert!(warning.starts_with(&format!("1 metadata records are damaged: inode {}.", id.0)), "{warning}");
    let named = format!("Entry \"/top/c\" names inode {}, whose record is damaged.", id.0);
    assert!(cluster.fsck().await.contains(&named));
}

#[tokio::test(start_paused = true)]
async fn open_files_below_a_damaged_folder_are_still_written() {
    let (mut cluster, client, _) = start().await;
    let (top, mut files) = (cluster.id_of("/top").await, Vec::new());
    for folder in ["/top/a", "/top/b"] {
        let folder = client.handle_at(folder).await.unwrap();
        files.push(client.open(&folder, opening("f", BOTH)).await.unwrap());
    }
    cluster.config.exports.push(export("/elsewhere"));
    cluster.server().reconfigure(&cluster.config).await.unwrap();
    cluster.garble(&inode_key(top));
    for file in &files {
        client.write(file, 0, b"more").await.unwrap();
        client.close(file).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn fsck_makes_damaged_totals_anew() {
    let (cluster, client, _) = start().await;
    cluster.garble(&account_key(cluster.id_of("/top").await));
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
        let inodes = cluster.row_count(Table::Inode);
        for name in ["one", "two"] {
            cluster.snapshot(taking("/top", name)).await.unwrap();
        }
        cluster.garble(&match damages_inode {
            true => inode_key(cluster.id_of("/top/.snapshot/one/a").await),
            false => listing_key(cluster.id_of("/top/.snapshot/one").await, Cookie(3)),
        });
        for name in ["one", "two"] {
            cluster.snapshot(deleting("/top", name)).await.unwrap();
        }
        sleep(100 * SECOND).await;
        // What is left is the top of the first, `a`, and the file in it.
        assert_eq!((cluster.row_count(Table::Inode) - inodes, cluster.row_count(Table::Trash)), (3, 1));
        assert!(cluster.damage_warning().await.is_some());
        assert!(!cluster.server().lock().tables.is_reviewing().unwrap());
    }
}

#[tokio::test(start_paused = true)]
async fn a_listing_reports_a_damaged_entry_or_fails() {
    let (cluster, client, top) = start().await;
    let id = cluster.id_of("/top").await;
    cluster.garble(&inode_key(cluster.id_of("/top/b").await));
    assert_eq!(client.list(&top, listing(0, 4096)).await, Err(Status::Io));

    let asking = ReadDirArgs { attributes: Bitmap::of(&[Attribute::ReadDirError]), ..listing(0, 4096) };
    let (entries, _) = client.list(&top, asking.clone()).await.unwrap();
    let errors =
        entries.into_iter().map(|entry| Decoder::new(entry.attributes.values).get::<Status>().unwrap());
    assert_eq!(Vec::from_iter(errors), [Status::Ok, Status::Io, Status::Ok]);
    cluster.garble(&listing_key(id, Cookie(3)));
    assert_eq!(client.list(&top, asking).await, Err(Status::Io));
}

#[tokio::test(start_paused = true)]
async fn a_listing_does_not_omit_an_export_that_cannot_be_read() {
    let (mut cluster, client, top) = start().await;
    cluster.config.exports.push(export("/top/b"));
    cluster.restart().await;
    client.remount().await;
    cluster.grace_ends().await;
    cluster.garble(&inode_key(cluster.id_of("/top/b").await));
    assert_eq!(client.list(&top, listing(0, 4096)).await, Err(Status::Io));
}

#[tokio::test(start_paused = true)]
async fn removed_files_that_were_open_are_freed_after_a_restart_but_for_a_damaged_one() {
    let (mut cluster, client, top) = start().await;
    let damaged = cluster.id_of("/top/a/f").await;
    for name in ["a", "b", "c"] {
        let folder = client.lookup(&top, name).await.unwrap();
        client.open(&folder, opening("f", READ)).await.unwrap();
        client.remove(&folder, "f").await.unwrap();
    }
    cluster.garble(&inode_key(damaged));
    sleep(SECOND).await;
    cluster.restart().await;
    client.remount().await;
    cluster.grace_ends().await;
    assert_eq!(cluster.row_count(Table::Orphan), 1);
}
