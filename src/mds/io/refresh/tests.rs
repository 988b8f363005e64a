//! What a `stat` of an open file sees, and what it costs.

use fanfs_rt::rng::within;
use fanfs_xdr::nfs3;
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::harness::{Client, Cluster, File, SECOND, SEGMENT_BYTES, Segment, for_each_seed};

const SEGMENTS: u64 = 40;

/// A file with a byte at the start of each segment, and the layouts under which those were written.
struct LargeFile {
    cluster: Cluster,
    writer: Client,
    observer: Client,
    file: File,
    layouts: Vec<Segment>,
}

impl LargeFile {
    async fn create() -> Self {
        let cluster = Cluster::start().await;
        let (writer, observer) = (Client::mount("writer").await, Client::mount("observer").await);
        let (file, mut layouts) = (writer.create("file").await, Vec::new());
        for offset in (0..SEGMENTS).map(|index| index * SEGMENT_BYTES) {
            let layout = writer.layout(&file, offset).await.unwrap();
            layout.write(offset, b"x").await.unwrap();
            layouts.push(layout);
        }
        Self { cluster, writer, observer, file, layouts }
    }

    /// Writes a byte straight to the data server. The metadata server hears of it only if the layout is fenced.
    async fn write(&mut self, offset: u64) {
        let layout = &mut self.layouts[(offset / SEGMENT_BYTES) as usize];
        if layout.write(offset, b"y").await == Err(nfs3::Status::Stale) {
            *layout = self.writer.layout(&self.file, offset).await.unwrap();
            layout.write(offset, b"y").await.unwrap();
        }
    }

    /// Gives the file's size and change attribute, and how many objects were probed for them.
    async fn stat(&self) -> (u64, u64, usize) {
        let before = self.cluster.data.probed_object_count();
        let stat = self.observer.stat(&self.file.handle).await.unwrap();
        (stat.size, stat.change, self.cluster.data.probed_object_count() - before)
    }
}

#[tokio::test(start_paused = true)]
async fn a_stat_probes_only_what_has_changed() {
    let (mut large, last) = (LargeFile::create().await, (SEGMENTS - 1) * SEGMENT_BYTES);
    let (size, change, _) = large.stat().await;
    assert_eq!(size, last + 1);
    assert_eq!(large.stat().await, (size, change, 0));

    large.write(5 * SEGMENT_BYTES).await;
    let (_, overwritten, probed) = large.stat().await;
    assert_eq!((overwritten > change, probed), (true, 1));

    large.write(last + 9).await;
    let (size, _, probed) = large.stat().await;
    assert_eq!((size, probed), (last + 10, 1));

    // A writer that goes on pays for its new segments alone.
    let beyond = (SEGMENTS + 4) * SEGMENT_BYTES;
    large.writer.layout(&large.file, beyond).await.unwrap().write(beyond, b"z").await.unwrap();
    let (size, _, probed) = large.stat().await;
    assert_eq!(size, beyond + 1);
    assert!(probed <= 4, "{probed} objects were probed");
}

#[tokio::test(start_paused = true)]
async fn a_write_shows_although_either_server_has_forgotten_it() {
    let (mut large, last) = (LargeFile::create().await, (SEGMENTS - 1) * SEGMENT_BYTES);
    large.stat().await;
    large.write(last + 1).await;
    large.cluster.data.forget_changes();
    assert_eq!(large.stat().await.0, last + 2);
    assert_eq!(large.stat().await.2, 0);

    large.write(last + 2).await;
    large.cluster.restart().await;
    large.writer.remount().await;
    large.observer.remount().await;
    assert_eq!(large.stat().await.0, last + 3);
}

#[tokio::test(start_paused = true)]
async fn a_write_to_a_large_sealed_file_costs_one_probe() {
    let mut large = LargeFile::create().await;
    large.writer.close(&large.file).await.unwrap();
    sleep(10 * SECOND).await;
    let (size, change, _) = large.stat().await;
    large.file = large.writer.create("file").await;
    large.write(size).await;
    let (grown, written, probed) = large.stat().await;
    assert_eq!((grown, written > change, probed), (size + 1, true, 1));
}

#[test]
fn a_stat_follows_any_mix_of_writes_truncates_and_seals() {
    for_each_seed(8, async |_| {
        let mut large = LargeFile::create().await;
        let (mut size, mut change, _) = large.stat().await;
        for _ in 0..40 {
            let mut is_changed = false;
            for _ in 0..within(1..4) {
                let offset = within(0..SEGMENTS * SEGMENT_BYTES);
                match within(0..10) {
                    0 => large.cluster.data.forget_changes(),
                    1 => sleep(within(1..40) * SECOND).await,
                    2 => {
                        large.writer.truncate(&large.file, offset).await.unwrap();
                        size = offset;
                        is_changed = true;
                    }
                    _ => {
                        large.write(offset).await;
                        size = size.max(offset + 1);
                        is_changed = true;
                    }
                }
            }
            let (seen_size, seen_change, _) = large.stat().await;
            assert_eq!((seen_size, seen_change > change), (size, is_changed));
            change = seen_change;
        }
    });
}

#[tokio::test(start_paused = true)]
async fn stats_of_several_files_share_a_probe_and_each_gets_its_own_size() {
    let (cluster, writer, mut files) = (Cluster::start().await, Client::mount("writer").await, Vec::new());
    for size in 1..=4 {
        let file = writer.create(&size.to_string()).await;
        writer.layout(&file, 0).await.unwrap().write(size - 1, b"x").await.unwrap();
        files.push((Client::mount(&format!("observer {size}")).await, file));
    }
    let before = cluster.data.probe_count();
    let stats = join_all(files.iter().map(|(observer, file)| observer.stat(&file.handle))).await;
    assert_eq!(Vec::from_iter(stats.into_iter().map(|stat| stat.unwrap().size)), [1, 2, 3, 4]);
    assert!(cluster.data.probe_count() - before < 4);
}
