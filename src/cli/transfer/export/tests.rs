//! What needs a client, or an exact order of events. `tests/program/transfer.rs` has the rest.

use std::time::Duration;

use fanfs_xdr::nfs4::Stability;
use futures_util::TryStreamExt;
use futures_util::future::try_join;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::read::PIECE_BYTES_MIN;
use super::*;
use crate::bench::client::{Client, Intent};
use crate::cli::tests::site::Site;

async fn write(client: &Client, offset: u64) {
    let file = client.open(client.root(), "file", Intent::Write).await.unwrap();
    file.write(offset, "text".into(), Stability::FileSync).await.unwrap();
    file.close().await.unwrap();
}

/// Runs `test` at the point where an export to the given directory has listed one file, with text at `offset`.
fn having_listed(offset: u64, test: impl AsyncFnOnce(&Client, Reader, Listed, &Path)) {
    let site = Site::new();
    let (mds, ds, out) = (site.metadata_server("store"), site.data_server(), site.home.path().join("out"));
    site.visit(async |client| {
        write(client, offset).await;
        let link = connect(&site.loaded_config(), Arc::new(NoHandler)).await.unwrap();
        let location = Source::Directory(Bytes::copy_from_slice(out.as_os_str().as_bytes()));
        let begin =
            Export::Begin { path: "/file".into(), target: Outside { location, default_endpoint: None } };
        let Ok(ExportReply::Begun { top, .. }) = link.call(&begin).await else { panic!("it has not begun") };
        test(client, Reader::new(link), top, &out).await;
    });
    mds.stop();
    ds.stop();
}

#[test]
fn a_file_that_is_replaced_after_it_was_listed_fails_the_export() {
    having_listed(0, async |client, reader, listed, out| {
        client.remove(client.root(), "file").await.unwrap();
        write(client, 0).await;
        let (disk, directory) = directory::Disk::open(out, false, false).unwrap();
        let report = Exporter::new(reader, disk, false).finish(listed, directory, Vec::new()).await.unwrap();
        assert_eq!((report.added, report.warnings, report.failed), (0, 0, 1), "{report:?}");
        assert!(report.problems[0].reason.contains("deleted or replaced"), "{report:?}");
        assert_eq!(out.read_dir().unwrap().count(), 0);
    });
}

#[test]
fn two_files_that_each_outgrow_the_memory_arrive_in_order() {
    having_listed(PIECE_BYTES_MIN, async |_, mut reader, listed, _| {
        reader.memory = Arc::new(Semaphore::new(PIECE_BYTES_MIN as usize));
        let found = reader.look(listed.file).await.unwrap();
        let offsets =
            || reader.pieces(listed.file, &found, false).map_ok(|piece| piece.offset).try_collect::<Vec<_>>();
        let both = timeout(Duration::from_secs(60), try_join(offsets(), offsets())).await;
        let in_order = vec![0, PIECE_BYTES_MIN];
        assert_eq!(both.expect("they hang").unwrap(), (in_order.clone(), in_order));
    });
}
