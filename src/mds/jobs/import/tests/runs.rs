//! How runs follow a source, and what they leave alone.

use fanfs_layout::FileId;
use fanfs_xdr::nfs4::{ShareAccess, Status};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;

#[tokio::test(start_paused = true)]
async fn a_file_keeps_its_attributes_and_each_segment_points_into_the_source() {
    let (cluster, nas) =
        (Cluster::start().await, Nas::with(&[("d/f", Some(2 * SEGMENT_BYTES + 5)), ("empty", Some(0))]));
    assert_eq!(cluster.import(&nas).await, [3, 0, 0, 0, 0]);
    let found = cluster.imported().await;
    for (inode, mode) in [(&found["d"], 0o2750), (&found["d/f"], 0o640)] {
        assert_eq!(
            (inode.uid, inode.gid, inode.mode, inode.modified, inode.accessed),
            (1000, 500, mode, THEN, THEN)
        );
    }
    let segments = cluster.imported_segments(&found["d/f"]).await;
    let parts = segments.iter().map(|segment| match &segment.object.remote.as_ref().unwrap().site {
        Site::Source(original) if original.path == "d/f" => (original.offset, segment.object.length),
        other => panic!("{other:?}"),
    });
    assert_eq!(
        Vec::from_iter(parts),
        [(0, SEGMENT_BYTES), (SEGMENT_BYTES, SEGMENT_BYTES), (2 * SEGMENT_BYTES, 5)]
    );
    assert_eq!((cluster.import(&nas).await, cluster.imported().await), ([0; 5], found));
}

#[tokio::test(start_paused = true)]
async fn what_was_changed_here_stays_and_is_a_conflict_only_if_the_source_has_changed_too() {
    let names = ["deleted", "chmod", "truncated", "renamed", "open"];
    let (cluster, client, nas) = (Cluster::start().await, Client::mount("a").await, Nas::default());
    for (name, size) in names.iter().zip(1..) {
        nas.put(name, Some(size));
    }
    cluster.import(&nas).await;
    let top = client.find("").await;
    client.delete("deleted").await;
    client.chmod(&client.find("chmod").await, 0o600).await.unwrap();
    let file = client.open(&top, opening("truncated", BOTH)).await.unwrap();
    client.truncate(&file, 0).await.and(client.close(&file).await).unwrap();
    client.rename((&top, "renamed"), (&top, "moved")).await.unwrap();
    client.open(&top, opening("open", BOTH)).await.unwrap();
    let edited = cluster.imported().await;
    assert_eq!(cluster.import(&nas).await, [0; 5]);

    for (name, size) in names.iter().zip(11..) {
        nas.put(name, Some(size));
    }
    nas.put("moved", Some(20));
    assert_eq!((cluster.import(&nas).await, cluster.imported().await), ([0, 0, 0, 0, 6], edited.clone()));
    let restored = cluster.try_import(&nas, ImportQuery { restores: true, ..query() }).await.unwrap();
    assert_eq!(
        (restored.added, cluster.tree().await["deleted"], cluster.tree().await["renamed"]),
        (2, Some(11), Some(14))
    );

    for name in names {
        nas.remove(name);
    }
    assert_eq!((cluster.import(&nas).await, cluster.imported().await), ([0, 0, 2, 0, 4], edited));
}

#[tokio::test(start_paused = true)]
async fn a_changed_file_is_a_new_one_to_clients_once_their_delegations_are_back() {
    let (cluster, client, nas) =
        (Cluster::start().await, Client::mount("a").await, Nas::with(&[("f", Some(1))]));
    cluster.import(&nas).await;
    let top = client.find("").await;
    let file =
        client.open(&top, opening("f", ShareAccess::READ | ShareAccess::WANT_READ_DELEG)).await.unwrap();
    client.close(&file).await.unwrap();
    let before = client.stat(&top).await.unwrap();
    assert!(file.delegation.is_some());

    nas.put("f", Some(2));
    assert_eq!(cluster.import(&nas).await, [0, 1, 0, 0, 0]);
    assert!(matches!(client.next_callback().await, Callback::Recall(_)));
    assert_eq!(client.stat(&file.handle).await, Err(Status::Stale));
    let after = client.stat(&top).await.unwrap();
    assert!(after.change > before.change && after.modified == before.modified);
}

#[tokio::test(start_paused = true)]
async fn a_nas_that_is_not_mounted_removes_nothing() {
    let (cluster, nas) = (Cluster::start().await, Nas::with(&[("f", Some(1)), ("inner/g", Some(2))]));
    nas.mount_points.lock().extend(["".into(), "inner".into()]);
    cluster.import(&nas).await;
    let whole = cluster.imported().await;

    nas.put("inner", None);
    nas.mount_points.lock().remove("inner");
    let report = cluster.try_import(&nas, query()).await.unwrap();
    assert!(report.failed == 1 && report.problems[0].reason.contains("mount point"), "{report:?}");
    nas.tree.lock().clear();
    assert!(cluster.try_import(&nas, query()).await.unwrap_err().contains("has become empty"));
    nas.mount_points.lock().clear();
    nas.put("stray", Some(3));
    assert!(cluster.try_import(&nas, query()).await.unwrap_err().contains("no longer a mount point"));
    assert_eq!(cluster.imported().await, whole);

    let report = cluster.try_import(&nas, ImportQuery { accepts_empty: true, ..query() }).await.unwrap();
    assert_eq!((report.removed, cluster.tree().await), (3, nas.tree.lock().clone()));
}

#[tokio::test(start_paused = true)]
async fn neither_strays_below_a_mount_point_nor_an_automounter_remove_anything() {
    let (cluster, nas) = (Cluster::start().await, Nas::with(&[("f", Some(1)), ("d/auto/g", Some(2))]));
    nas.mount_points.lock().insert("d/auto".into());
    cluster.import(&nas).await;
    let whole = cluster.imported().await;

    nas.remove("d");
    let report = cluster.try_import(&nas, query()).await.unwrap();
    assert!(report.failed == 1 && report.problems[0].reason.contains("mount point"), "{report:?}");
    let bare = Nas { top_inode: 7.into(), ..Nas::with(&[("d/stray", Some(3)), ("log", Some(4))]) };
    assert!(cluster.try_import(&bare, query()).await.unwrap_err().contains("another directory than before"));
    assert_eq!(cluster.imported().await, whole);
}

#[tokio::test(start_paused = true)]
async fn a_name_that_a_listing_misses_is_not_removed() {
    let (cluster, nas) = (Cluster::start().await, Nas::with(&[("f", Some(1)), ("g", Some(2))]));
    cluster.import(&nas).await;
    *nas.hidden.lock() = Some("g".into());
    assert_eq!((cluster.import(&nas).await, cluster.tree().await.len()), ([0; 5], 2));
}

#[tokio::test(start_paused = true)]
async fn a_listing_that_never_ends_is_given_up() {
    let files = ["a", "b", "c", "d"].map(|name| (name, Some(0)));
    let (cluster, nas) = (Cluster::start().await, Nas { lists_in_circles: true, ..Nas::with(&files) });
    let report = cluster.try_import(&nas, query()).await.unwrap();
    assert!(report.failed == 1 && report.problems[0].reason.contains("in circles"), "{report:?}");
}

#[tokio::test(start_paused = true)]
async fn hard_links_follow_a_directory_that_is_renamed_in_the_source() {
    let (cluster, nas) = (Cluster::start().await, Nas::with(&[("a/f", Some(1)), ("z/f", Some(1))]));
    cluster.import(&nas).await;
    for (old, new) in [("a", "b"), ("z", "y")] {
        nas.remove(old);
        nas.put(&format!("{new}/f"), Some(1));
        cluster.import(&nas).await;
        cluster.import(&nas).await;
        for inode in cluster.imported().await.values().filter(|inode| !inode.is_directory()) {
            let object = cluster.imported_segments(inode).await.remove(0).object;
            let Some(Site::Source(original)) = object.sound_site() else { panic!("it has left its source") };
            assert!(nas.tree.lock().contains_key(str::from_utf8(&original.path).unwrap()), "{original:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_held_is_reported_and_the_rest_is_imported() {
    let (long, deep) = ("n".repeat(256), vec!["d".repeat(255); 17].join("/"));
    let nas = Nas::with(&[(&long, Some(1)), (&deep, None), ("huge", Some(u64::MAX)), ("fine", Some(2))]);
    let cluster = Cluster::start().await;
    let report = cluster.try_import(&nas, query()).await.unwrap();
    assert_eq!((report.failed, report.added, cluster.tree().await.len()), (3, 17, 17), "{report:?}");
}

#[tokio::test(start_paused = true)]
async fn a_directory_has_one_source_and_its_ledger_goes_after_it() {
    let (cluster, client, nas) =
        (Cluster::start().await, Client::mount("a").await, Nas::with(&[("f", Some(1))]));
    cluster.import(&nas).await;
    let other = ImportQuery {
        source: Outside { location: Source::Directory("/other".into()), default_endpoint: None },
        ..query()
    };
    assert!(
        cluster.try_import(&nas, other.clone()).await.unwrap_err().contains("was imported from \"/nas\"")
    );
    let into_file = cluster.try_import(&nas, ImportQuery { path: "/old/f/g".into(), ..query() }).await;
    assert!(into_file.unwrap_err().contains(&FsError::NotDirectory.to_string()));

    client.delete("f").await;
    client.remove(&client.root().await, "old").await.unwrap();
    cluster.try_import(&nas, other).await.unwrap();
    let rows = cluster.fs().db().store().scan(b"I", b"I", usize::MAX).await.unwrap();
    assert_eq!(rows.len(), 5, "two jobs, and the rows of the second");
}

#[tokio::test(start_paused = true)]
async fn the_top_keeps_out_whom_the_sources_parent_does_or_else_each_entry_does() {
    let (cluster, client) = (Cluster::start().await, Client::mount("a").await);
    let nas = Nas { is_public: true, ..Nas::with(&[("d/f", Some(1)), ("g", Some(2))]) };
    let modes = async || {
        let found = cluster.imported().await;
        let top = cluster.fs().named(b"/old").await.unwrap();
        [&*top, &found["d"], &found["d/f"], &found["g"]].map(|inode| inode.mode & 0o777)
    };
    let parent = |mode| Some(Item { mode, ..item(&Tree::new(), None) });
    for (above, top) in [(0o700, 0o700), (0o711, 0o755), (0o710, 0o750)] {
        *nas.parent.lock() = parent(above);
        cluster.import(&nas).await;
        assert_eq!(modes().await, [top, 0o755, 0o644, 0o644]);
    }

    client.chmod(&client.find("").await, 0o775).await.unwrap();
    assert_eq!(cluster.import(&nas).await, [0; 5], "whoever opens it up here means to");
    *nas.parent.lock() = parent(0o700);
    assert_eq!(cluster.import(&nas).await, [0, 2, 0, 0, 1]);
    assert_eq!(modes().await, [0o775, 0o700, 0o644, 0o600]);
}

#[tokio::test(start_paused = true)]
async fn the_snapshots_of_a_nas_are_left_out_unless_they_are_asked_for() {
    let nas = Nas::with(&[(".zfs/f", Some(1)), ("d/.snapshot/f", Some(2)), ("e/.snapshot", Some(3))]);
    let cluster = Cluster::start().await;
    assert_eq!(cluster.try_import(&nas, query()).await.unwrap().warnings, 2);
    assert_eq!(Vec::from_iter(cluster.tree().await.into_keys()), ["d", "e", "e/.snapshot"]);
    cluster.try_import(&nas, ImportQuery { takes_snapshots: true, ..query() }).await.unwrap();
    assert_eq!((cluster.import(&nas).await, cluster.tree().await), ([0; 5], nas.tree.lock().clone()));
}

#[test]
fn runs_follow_the_source_and_spare_every_edit_whenever_they_are_interrupted() {
    for_each_seed(20, async |seed| {
        let (mut random, mut cluster) =
            (StdRng::seed_from_u64(seed), Cluster::committing(Commits::Periodic).await);
        let (client, nas) = (Client::mount("a").await, Nas::with(&[("anchor", Some(1000))]));
        // Files that were given another mode here; names that were deleted here; all that either may affect.
        let (mut edited, mut deleted, mut touched) =
            (BTreeMap::new(), BTreeSet::<String>::new(), BTreeSet::new());
        for _ in 0..12 {
            for _ in 0..random.random_range(1..6) {
                let names =
                    (0..random.random_range(1..=3)).map(|_| ["a", "b", "c", "d"][random.random_range(0..4)]);
                let path = Vec::from_iter(names).join("/");
                match random.random_range(0..6) {
                    0 => nas.remove(&path),
                    1 => nas.put(&path, None),
                    _ => nas.put(&path, Some(random.random_range(1..12))),
                }
                deleted.retain(|path| nas.tree.lock().get(path).is_some_and(Option::is_some));
            }
            if random.random_ratio(1, 3) {
                nas.calls_left.store(random.random_range(1..8), Ordering::Relaxed);
                let _ = cluster.try_import(&nas, query()).await;
                nas.calls_left.store(0, Ordering::Relaxed);
                cluster.restart().await;
                client.remount().await;
            }
            cluster.try_import(&nas, query()).await.unwrap();

            let (found, tree, source) =
                (cluster.imported().await, cluster.tree().await, nas.tree.lock().clone());
            let is_free = |path: &&String| {
                !touched.iter().any(|it: &String| is_within(it, path) || is_within(path, it))
            };
            let mut files = BTreeMap::<u64, FileId>::new();
            for path in tree.keys().chain(source.keys()).filter(is_free) {
                assert_eq!(tree.get(path), source.get(path), "{path}");
                if let Some(size) = tree[path].filter(|_| touched.is_empty()) {
                    assert_eq!(
                        *files.entry(size).or_insert(found[path].id),
                        found[path].id,
                        "the links of {path}"
                    );
                }
            }
            assert!(edited.iter().all(|(path, &file)| (found[path].id, found[path].mode) == (file, 0o600)));
            assert!(deleted.iter().all(|path| !found.contains_key(path)));
            cluster.try_import(&nas, query()).await.unwrap();
            assert_eq!(cluster.imported().await, found, "a second run");

            let files: Vec<_> =
                found.iter().filter(|(path, inode)| !inode.is_directory() && *path != "anchor").collect();
            if seed % 2 == 1 && !files.is_empty() {
                let (path, inode) = files[random.random_range(0..files.len())];
                touched.extend(
                    files.iter().filter(|(_, other)| other.id == inode.id).map(|(path, _)| (*path).clone()),
                );
                if random.random_ratio(1, 2) {
                    client.chmod(&client.find(path).await, 0o600).await.unwrap();
                    edited.insert(path.clone(), inode.id);
                } else {
                    client.delete(path).await;
                    edited.remove(path);
                    deleted.extend(source.get(path).is_some_and(Option::is_some).then(|| path.clone()));
                }
            }
        }
    });
}
