//! What depends on a source, and what becomes of files that have left it.

use fanfs_layout::{Destination, DriveId, NamespacePath, Rule, Tier};

use super::*;
use crate::schema::{DEPENDENTS, DEPENDENTS_INDEXED, Replica, ReplicaState, Rows, SOURCE_USAGE};
use crate::txn::Txn;

fn delete_all<V>(txn: &mut Txn, rows: &Rows<V>) -> Result<(), FsError> {
    for (row, _) in txn.scan_values(rows, usize::MAX)? {
        txn.delete(&row);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_store_without_the_index_of_dependents_gets_it() {
    let (mut cluster, nas) = (Cluster::start().await, Nas::default());
    for size in 1..=600 {
        nas.put(&format!("{}/{size}", size % 20), Some(size));
    }
    nas.put("large", Some(2 * SEGMENT_BYTES));
    cluster.import(&nas).await;
    let forget = cluster.fs().commit(|tx| {
        delete_all(tx, &DEPENDENTS.all())?;
        delete_all(tx, &SOURCE_USAGE.all())?;
        delete_all(tx, &DEPENDENTS_INDEXED.all())
    });
    forget.await.unwrap();
    cluster.move_in("1/1").await;
    cluster.restart().await;
    cluster.move_in("0/600").await;
    let listed = cluster.imports().list_sources(&Meter::default()).await.unwrap().remove(0);
    assert_eq!((listed.files_left, listed.bytes_left), (599, (2..600).sum::<u64>() + 2 * SEGMENT_BYTES));
}

#[tokio::test(start_paused = true)]
async fn a_source_whose_import_was_interrupted_or_failed_cannot_be_retired() {
    let (cluster, nas) = (Cluster::start().await, Nas::with(&[("a/empty", Some(0)), ("b/empty", Some(0))]));
    nas.calls_left.store(4, Ordering::Relaxed);
    assert!(cluster.try_import(&nas, query()).await.is_err());
    let retire = async || cluster.imports().retire(b"/old", false, &Meter::default()).await;
    assert!(retire().await.unwrap_err().to_string().contains("cut short"));
    cluster.import(&nas).await;
    assert!(retire().await.unwrap().succeeded);

    nas.put(&"n".repeat(256), Some(0));
    assert_eq!(cluster.try_import(&nas, query()).await.unwrap().failed, 1);
    assert!(retire().await.unwrap_err().to_string().contains("had failures"));
    assert!(cluster.imports().retire(b"/old", true, &Meter::default()).await.unwrap().succeeded);
}

#[tokio::test(start_paused = true)]
async fn what_has_been_moved_in_outlives_its_source() {
    let mut cluster = Cluster::start().await;
    let nas =
        Nas::with(&[("d/moved", Some(1)), ("d/left", Some(2)), ("e/empty", Some(0)), ("other", Some(3))]);
    cluster.import(&nas).await;
    let path = NamespacePath::parse(b"/old/e").unwrap();
    cluster.config.policies.push(Rule {
        path,
        destination: Some(Destination::Drives(Tier::default())),
        ..Rule::default()
    });
    cluster.restart().await;
    cluster.move_in("d/moved").await;

    for directory in ["d", "e"] {
        nas.remove(directory);
    }
    assert_eq!(cluster.import(&nas).await, [0, 0, 1, 2, 0]);
    assert_eq!(Vec::from_iter(cluster.tree().await.into_keys()), ["d", "d/moved", "e", "e/empty", "other"]);
}

#[tokio::test(start_paused = true)]
async fn what_has_been_moved_in_outlives_a_symbolic_link_in_its_place() {
    let (cluster, nas) = (Cluster::start().await, Nas::with(&[("moved", Some(1)), ("left", Some(2))]));
    cluster.import(&nas).await;
    cluster.move_in("moved").await;
    for name in ["moved", "left"] {
        nas.put(name, SYMLINK);
    }
    assert_eq!(cluster.import(&nas).await, [0, 1, 0, 1, 0]);
    assert_eq!(cluster.tree().await, Tree::from([("moved".into(), Some(1)), ("left".into(), None)]));
}

#[tokio::test(start_paused = true)]
async fn one_copy_on_a_drive_outlives_a_new_stamp_and_the_source() {
    let (cluster, nas) = (Cluster::start().await, Nas::with(&[("f", Some(1)), ("other", Some(2))]));
    cluster.import(&nas).await;
    let file = cluster.imported().await["f"].clone();
    let begin_move = |object: &mut Object| {
        object.replicas.0.push(Replica::new(DriveId(1), ReplicaState::Current));
        object.wanted.destination = Destination::Drives(Tier("absent".into()));
        object.wanted.copies = 4;
    };
    cluster.change_first_object("f", begin_move).await;
    nas.put("link", Some(1));
    cluster.import(&nas).await;
    nas.remove("f");
    cluster.import(&nas).await;
    assert_eq!(cluster.imported().await["f"].id, file.id);
}

#[tokio::test(start_paused = true)]
async fn what_has_been_moved_in_follows_the_sources_permissions_in_place() {
    let (cluster, files) =
        (Cluster::start().await, [("single", Some(1)), ("one", Some(2)), ("two", Some(2))]);
    cluster.import(&Nas { is_public: true, ..Nas::with(&files) }).await;
    cluster.move_in("single").await;
    cluster.move_in("one").await;
    let before = cluster.imported().await;
    for (is_public, mode) in [(false, 0o640), (true, 0o644)] {
        let nas = Nas { is_public, ..Nas::with(&files) };
        assert_eq!([cluster.import(&nas).await, cluster.import(&nas).await], [[0, 3, 0, 0, 0], [0; 5]]);
        for (path, inode) in cluster.imported().await {
            assert_eq!((inode.id, inode.mode, inode.modified), (before[&path].id, mode, THEN));
        }
    }
}

#[test]
fn what_has_been_moved_in_is_given_to_nobody_for_a_file_that_may_be_another() {
    let (first, bob) = (Version::FIRST, OWNER.uid + 1);
    let (given, on_nfs) =
        (Version { ctime: 2, uid: bob, mode: 0o606, ..first }, Version { born: None, ..first });
    let (followed, conflict) = ([0, 1, 0, 0, 0], [0, 0, 0, 0, 1]);
    let cases = [
        (first, given, followed, (bob, 0o606)),
        (first, Version { inode: 2, born: Some(2), ..given }, conflict, (OWNER.uid, 0o600)),
        (first, Version { born: Some(2), ..given }, conflict, (OWNER.uid, 0o600)),
        (on_nfs, Version { born: None, ..given }, conflict, (OWNER.uid, 0o600)),
        (on_nfs, Version { ctime: 2, mode: 0o644, ..on_nfs }, followed, (OWNER.uid, 0o644)),
        (on_nfs, Version { ctime: 2, mode: 0o644, inode: 2, ..on_nfs }, conflict, (OWNER.uid, 0o640)),
    ];
    for (before, after, counts, wanted) in cases {
        for_each_seed(1, async |_| {
            let cluster = Cluster::start().await;
            cluster.import(&before.of_file(1)).await;
            cluster.move_in("f").await;
            let id = cluster.imported().await["f"].id;
            assert_eq!(cluster.import(&after.of_file(1)).await, counts);
            let file = cluster.imported().await["f"].clone();
            assert_eq!((file.id, (file.uid, file.mode)), (id, wanted));
            assert_eq!(cluster.import(&after.of_file(1)).await, [0, 0, 0, 0, counts[4]]);
            assert_eq!(cluster.imported().await["f"], file);

            cluster.import(&Version { ctime: 3, mode: 0o600, ..after }.of_file(1)).await;
            assert_eq!(cluster.imported().await["f"].mode, 0o600, "narrowing is no edit");
        });
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_that_is_partly_moved_in_follows_only_while_it_can_read_the_rest() {
    let (cluster, size) = (Cluster::start().await, SEGMENT_BYTES + 1);
    let run =
        async |ctime, mode| cluster.import(&Version { ctime, mode, ..Version::FIRST }.of_file(size)).await;
    let rest = async || {
        let file = cluster.imported().await["f"].clone();
        let object = cluster.imported_segments(&file).await.remove(1).object;
        (*object.original().unwrap().stamp.bare().0.last().unwrap(), file.mode)
    };
    run(1, 0o640).await;
    cluster.move_in("f").await;
    assert_eq!((run(2, 0o644).await, rest().await), ([0, 1, 0, 0, 0], (2, 0o644)));
    let newcomer = Version { born: Some(2), ctime: 9, mode: 0o666, ..Version::FIRST };
    assert_eq!((cluster.import(&newcomer.of_file(size)).await, rest().await), ([0, 0, 0, 0, 1], (2, 0o644)));
    // Nothing explains the third ctime, so no later chmod vouches for the bytes.
    assert_eq!((run(3, 0o644).await, rest().await), ([0, 0, 0, 0, 1], (2, 0o644)));
    assert_eq!((run(4, 0o660).await, rest().await), ([0, 0, 0, 0, 1], (2, 0o640)));
}
