//! Names that share a transaction, and the limits that each of them must keep.

use fanfs_control::quota::Limits;

use super::*;
use crate::limits::DEPTH_MAX;

/// Gives a source that lists `count` files on one page.
fn flat(count: u64, first_size: u64) -> Nas {
    let nas = Nas { names_per_page: Some(1000), ..Nas::default() };
    for index in 0..count {
        nas.put(&format!("f{index:03}"), Some(first_size + index));
    }
    nas
}

#[tokio::test(start_paused = true)]
async fn a_name_that_fails_takes_no_other_of_its_batch_with_it() {
    let (cluster, nas) = (Cluster::start().await, flat(150, 1));
    nas.put("f070", Some(u64::MAX));
    let report = cluster.try_import(&nas, query()).await.unwrap();
    assert_eq!((report.added, report.failed, cluster.tree().await.len()), (149, 1, 149));
    assert_eq!(cluster.import(&flat(1, 1)).await, [0, 0, 148, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_quota_on_files_is_kept_exactly_and_lets_files_be_replaced() {
    let cluster = Cluster::start().await;
    cluster.import(&flat(1, 1)).await;
    let top = cluster.fs().directory_at(b"/old").await.unwrap();
    let limits = Limits { files: Some(10), ..Limits::default() };
    cluster.transact(|tx| tx.fs().quotas().set_limits(tx, top, limits)).await;
    let report = cluster.try_import(&flat(30, 1), query()).await.unwrap();
    assert_eq!((report.added, report.failed), (9, 20));
    assert_eq!(cluster.import(&flat(10, 100)).await, [0, 10, 0, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_directory_that_would_lie_too_deep_is_reported_and_the_rest_is_imported() {
    let (cluster, nas) = (Cluster::start().await, Nas::with(&[("a/b/c", None), ("a/f", Some(1))]));
    let path = "/d".repeat(DEPTH_MAX - 1).into();
    let report = cluster.try_import(&nas, ImportQuery { path, ..query() }).await.unwrap();
    assert_eq!((report.added, report.failed), (2, 1), "{report:?}");
    assert_eq!(report.problems[0].reason, FsError::TooDeep.to_string());
}

#[tokio::test(start_paused = true)]
async fn a_file_with_more_objects_than_one_transaction_takes_follows_a_new_ctime() {
    let (cluster, size) = (Cluster::start().await, 300 * SEGMENT_BYTES);
    cluster.import(&Version::FIRST.of_file(size)).await;
    let id = cluster.imported().await["f"].id;
    let changed = Version { ctime: 2, mode: 0o600, ..Version::FIRST };
    assert_eq!(cluster.import(&changed.of_file(size)).await, [0, 1, 0, 0, 0]);
    let file = cluster.imported().await["f"].clone();
    assert_eq!((file.id, file.mode), (id, 0o600));
    for Segment { object, .. } in cluster.imported_segments(&file).await {
        assert_eq!(object.original().unwrap().stamp.bare().0.last(), Some(&2));
    }
}
