//! The rules of quotas, one to a test. `mds::tests::directories` checks totals and names under random changes.

use fanfs_control::{Directions, Purpose};
use fanfs_xdr::nfs4::*;
use fanfs_xdr::{Decoder, Xdr};
use tokio::time::{Instant, sleep};

use super::*;
use crate::harness::*;
use crate::schema::{ACCOUNTS, INODES, LINKED_BYTES, LINKED_FILES, QUOTAS_BY_LINK, Row, UNSETTLED};

async fn start(bytes: Option<u64>, files: Option<u64>) -> (Cluster, Client, FileHandle) {
    let (cluster, client) = (Cluster::start().await, Client::mount("client").await);
    let directory = client.mkdir(&client.root().await, "q").await.unwrap();
    cluster.set_quota("/q", bytes, files).await;
    (cluster, client, directory)
}

async fn rows<V: Xdr>(cluster: &Cluster, rows: Rows<V>) -> Vec<Row<V>> {
    let found = cluster.transact(|tx| tx.scan_values(&rows, usize::MAX)).await;
    found.into_iter().map(|(row, _)| row).collect()
}

/// Counts the rows that quotas keep about hard links.
async fn link_row_count(cluster: &Cluster) -> usize {
    rows(cluster, QUOTAS_BY_LINK.all()).await.len()
        + rows(cluster, LINKED_FILES.all()).await.len()
        + rows(cluster, LINKED_BYTES.all()).await.len()
}

async fn delete_all<V: Xdr>(cluster: &Cluster, table: Rows<V>) {
    for row in rows(cluster, table).await {
        let delete = cluster.fs().commit(|tx| {
            tx.delete(&row);
            Ok(())
        });
        delete.await.unwrap();
    }
}

/// Gives the files that are available, free and there in all, and then the same of bytes.
async fn df(client: &Client, handle: &FileHandle) -> [u64; 6] {
    use Attribute::*;
    let mask = Bitmap::of(&[FilesAvail, FilesFree, FilesTotal, SpaceAvail, SpaceFree, SpaceTotal]);
    let mut values = Decoder::new(client.at(handle, GetAttrArgs(mask)).await.unwrap().0.values);
    std::array::from_fn(|_| values.get().unwrap())
}

#[tokio::test(start_paused = true)]
async fn at_the_limit_files_are_overwritten_and_removed_but_do_not_grow() {
    let (cluster, client, directory) = start(Some(10), None).await;
    client.put("/q/small", b"four").await.unwrap();
    client.put("/q/rest", b"sixsix").await.unwrap();
    assert_eq!(client.put("/q/more", b"x").await, Err(Status::DQuot));
    assert_eq!(client.put("/q/small", b"longer").await, Err(Status::DQuot));
    client.put("/q/small", b"FOUR").await.unwrap();
    let file = client.open(&directory, opening("small", BOTH)).await.unwrap();
    assert_eq!(client.layout(&file, 0).await, Err(Status::BadLayout));
    let empty = client.open(&directory, opening("more", BOTH)).await.unwrap();
    assert_eq!(client.layout(&empty, 0).await, Err(Status::DQuot));
    client.put("/elsewhere", b"x").await.unwrap();
    client.remove(&directory, "rest").await.unwrap();
    client.write(&file, 4, b"+").await.unwrap();
    assert_eq!(client.stat(&file.handle).await.unwrap().size, 5);
    assert_eq!(cluster.du("/q").await, (5, 2));
}

#[tokio::test(start_paused = true)]
async fn what_is_known_to_be_too_large_is_refused_whole() {
    let (_cluster, client, directory) = start(Some(10), None).await;
    let (root, stateid) = (client.root().await, StateId::ANONYMOUS);
    let outer = client.mkdir(&root, "outer").await.unwrap();
    let (large, target) =
        (client.put("/outer/large", &[1; 11]).await.unwrap(), client.put("/q/f", b"").await.unwrap());
    let whole = CloneArgs {
        source_stateid: stateid,
        target_stateid: stateid,
        source_offset: 0,
        target_offset: 0,
        count: 0,
    };
    let clone = Request::at(&large).then(SaveFhArgs).then(PutFhArgs(target.clone())).then(whole);
    let outcomes = [
        client.at(&target, AllocateArgs { stateid, offset: 0, length: 11 }).await.err(),
        Some(client.send(&clone).await.status),
        client.link(&large, &directory, "link").await.err(),
        client.rename((&outer, "large"), (&directory, "large")).await.err(),
        client.rename((&root, "outer"), (&directory, "outer")).await.err(),
    ];
    assert_eq!(outcomes, [Some(Status::DQuot); 5]);
    client.truncate(&File { handle: target, stateid, delegation: None }, 1 << 30).await.unwrap();
    client.truncate(&File { handle: large, stateid, delegation: None }, 10).await.unwrap();
    sleep(SECOND).await;
    client.rename((&root, "outer"), (&directory, "outer")).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_tightest_of_nested_quotas_decides_and_df_shows_the_nearest() {
    let (cluster, client, directory) = start(Some(100), Some(4)).await;
    let inner = client.mkdir(&directory, "inner").await.unwrap();
    let deep = client.mkdir(&inner, "deep").await.unwrap();
    cluster.set_quota("/q/inner", Some(1000), None).await;
    client.put("/q/f", &[1; 30]).await.unwrap();
    client.put("/q/inner/deep/f", &[1; 20]).await.unwrap();
    assert_eq!(client.mkdir(&deep, "fifth").await, Err(Status::DQuot));
    assert_eq!(df(&client, &deep).await, [0, 0, 4, 50, 980, 1000]);
    let list: QuotaList = cluster.ask_quota(QuotaQuery::List).await.unwrap();
    let listed: Vec<_> = list.quotas.iter().map(|it| (&it.path[..], it.bytes, it.files_limit)).collect();
    assert_eq!(listed, [("/q", 50, Some(4)), ("/q/inner", 20, None)]);

    client.rename((&directory, "inner"), (&client.root().await, "inner")).await.unwrap();
    client.mkdir(&deep, "fifth").await.unwrap();
    cluster.ask_quota::<DirectoryReport>(QuotaQuery::Remove(bytes("/q"))).await.unwrap();
    assert_eq!(df(&client, &directory).await[5], df(&client, &client.root().await).await[5]);
}

#[tokio::test(start_paused = true)]
async fn a_writer_gets_no_layout_that_could_take_more_than_the_room() {
    let (_cluster, client, directory) = start(Some(SEGMENT_BYTES * 3 / 2), None).await;
    let file = client.open(&directory, creating("f", BOTH)).await.unwrap();
    client.layout(&file, 0).await.unwrap();
    assert_eq!(client.layout(&file, SEGMENT_BYTES).await, Err(Status::BadLayout));
    client.write(&file, SEGMENT_BYTES, b"through the server").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn files_that_grow_unseen_are_stopped_within_a_second_and_their_writes_fail_aloud() {
    let (cluster, client, directory) = start(None, Some(100)).await;
    let mut layouts = Vec::new();
    for number in 0..20 {
        let file = client.open(&directory, creating(&number.to_string(), BOTH)).await.unwrap();
        layouts.push(client.layout(&file, 0).await.unwrap());
    }
    // All were open before there was a limit, and one has no name.
    client.remove(&directory, "0").await.unwrap();
    cluster.set_quota("/q", Some(1000), None).await;
    let (began, mut offset, mut going) = (Instant::now(), 0, layouts.clone());
    while !going.is_empty() {
        for layout in std::mem::take(&mut going) {
            going.extend(layout.write(offset, b"x").await.is_ok().then_some(layout));
        }
        offset += 1;
        sleep(SECOND / 10).await;
        assert!(began.elapsed() < 6 * SECOND);
    }
    assert!((1000..1200).contains(&cluster.du("/q").await.0));
    for layout in layouts {
        assert_eq!(cluster.redirect(&layout, Purpose::Write { offset, count: 1 }).await, Directions::Failed);
        let overwrite = cluster.redirect(&layout, Purpose::Write { offset: 0, count: 1 }).await;
        assert!(matches!(&overwrite, Directions::Follow(route) if !route.is_reusable), "{overwrite:?}");
    }
    assert_eq!(client.memory().callbacks, []);
}

#[tokio::test(start_paused = true)]
async fn a_create_writes_no_row_for_the_totals_whatever_the_depth() {
    let (cluster, client, mut directory) = start(Some(1 << 30), Some(1000)).await;
    for _ in 0..20 {
        directory = client.mkdir(&directory, "deeper").await.unwrap();
    }
    sleep(SECOND).await;
    let db = cluster.fs().db();
    db.watch_changes(true);
    for name in ["first", "second"] {
        client.open(&directory, creating(name, BOTH)).await.unwrap();
    }
    // The two files' inodes have changed, and their directory's.
    assert_eq!(rows(&cluster, INODES.all()).await.iter().filter(|row| db.has_changed(row)).count(), 3);
    assert!(!rows(&cluster, ACCOUNTS.all()).await.iter().any(|row| db.has_changed(row)));
    assert_eq!(rows(&cluster, UNSETTLED.all()).await.len(), 1);
    assert_eq!(cluster.du("/q").await, (0, 22));
}

#[tokio::test(start_paused = true)]
async fn fsck_corrects_totals() {
    let (cluster, client, directory) = start(None, Some(10)).await;
    client.mkdir(&directory, "sub").await.unwrap();
    client.put("/q/sub/f", b"data").await.unwrap();
    sleep(SECOND).await;
    let sub = cluster.fs().directory_at(b"/q/sub").await.unwrap();
    cluster
        .transact(|tx| tx.fs().quotas().unsettled().correct_account(tx, sub, Totals { bytes: 99, files: 7 }))
        .await;
    sleep(SECOND).await;
    assert_eq!(cluster.du("/").await, (99, 10));
    assert_eq!(cluster.fsck().await, ["Corrected the totals of 1 directory."]);
    assert_eq!(cluster.du("/").await, (4, 3));
}

#[tokio::test(start_paused = true)]
async fn an_open_file_still_counts_once_its_directory_is_removed() {
    let (cluster, client, top) = start(Some(10), None).await;
    let directory = client.mkdir(&top, "d").await.unwrap();
    client.put("/q/d/f", &[1; 10]).await.unwrap();
    let _open = client.open(&directory, opening("f", BOTH)).await.unwrap();
    client.remove(&directory, "f").await.unwrap();
    client.remove(&top, "d").await.unwrap();
    assert_eq!(cluster.du("/q").await, (10, 0));
    assert_eq!(client.put("/q/more", b"x").await, Err(Status::DQuot));
}

#[tokio::test(start_paused = true)]
async fn a_rename_within_a_full_quota_works_for_a_file_whose_newest_name_is_elsewhere() {
    let (_cluster, client, directory) = start(Some(10), None).await;
    let file = client.put("/q/a", &[1; 10]).await.unwrap();
    client.link(&file, &client.root().await, "elsewhere").await.unwrap();
    client.rename((&directory, "a"), (&directory, "b")).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_file_counts_in_a_quota_for_as_long_as_it_has_a_name_there() {
    let (cluster, client, directory) = start(Some(10), None).await;
    let (root, file) = (client.root().await, client.put("/q/f", &[1; 10]).await.unwrap());
    let assert_full = async || {
        assert_eq!((cluster.du("/q").await.0, cluster.du("/").await.0), (10, 10));
        assert_eq!(df(&client, &directory).await[3], 0);
        assert_eq!(client.put("/q/more", b"x").await, Err(Status::DQuot));
    };
    client.link(&file, &root, "link").await.unwrap();
    assert_full().await;
    assert_eq!(client.put("/link", &[1; 11]).await, Err(Status::DQuot));
    client.link(&file, &directory, "second").await.unwrap();
    client.rename((&root, "link"), (&root, "renamed")).await.unwrap();
    assert_full().await;
    client.remove(&directory, "f").await.unwrap();
    assert_full().await;
    client.link(&file, &directory, "newest").await.unwrap();
    client.remove(&directory, "newest").await.unwrap();
    assert_full().await;
    client.remove(&directory, "second").await.unwrap();
    assert_eq!(cluster.du("/q").await.0, 0);
    client.put("/renamed", &[1; 11]).await.unwrap();
    assert_eq!(link_row_count(&cluster).await, 0);
}

#[tokio::test(start_paused = true)]
async fn links_are_found_after_a_directory_moves_a_quota_is_set_or_an_upgrade() {
    let (mut cluster, client, directory) = start(Some(1000), None).await;
    let (root, sub) = (client.root().await, client.mkdir(&directory, "sub").await.unwrap());
    for name in (0..100).map(|number| number.to_string()) {
        let file = client.put(&format!("/q/{name}"), &[1; 10]).await.unwrap();
        client.link(&file, &sub, &name).await.unwrap();
    }
    client.rename((&directory, "sub"), (&root, "sub")).await.unwrap();
    sleep(SECOND).await;
    assert_eq!(client.put("/q/more", b"x").await, Err(Status::DQuot));

    cluster.ask_quota::<DirectoryReport>(QuotaQuery::Remove(bytes("/q"))).await.unwrap();
    assert_eq!(link_row_count(&cluster).await, 0);
    cluster.set_quota("/q", Some(1000), None).await;
    assert_eq!(cluster.du("/q").await.0, 1000);

    // Version 0.1.0 kept no such rows.
    delete_all(&cluster, QUOTAS_BY_LINK.all()).await;
    delete_all(&cluster, LINKED_FILES.all()).await;
    delete_all(&cluster, LINKED_BYTES.all()).await;
    assert_eq!(cluster.du("/q").await.0, 0);
    cluster.restart().await;
    assert_eq!((cluster.du("/q").await.0, cluster.du("/sub").await.0), (1000, 1000));
}
