//! A file's times: which clock they follow, and what reading does to them.

use fanfs_control::policy::{Read, Reads, TimedRead};
use fanfs_layout::{DriveId, FileId, Timestamp};
use fanfs_rt::clock;
use fanfs_xdr::{List, Xdr};

use super::*;
use crate::server::at_once;

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;

fn from_now(seconds: i64) -> Timestamp {
    let now: Timestamp = clock::now();
    Timestamp { seconds: now.seconds + seconds, ..now }
}

async fn get<T: Xdr>(client: &Client, handle: &FileHandle, attribute: Attribute) -> T {
    let GetAttrOk(attributes) = client.at(handle, GetAttrArgs(Bitmap::of(&[attribute]))).await.unwrap();
    T::from_bytes(attributes.values).unwrap()
}

async fn accessed(client: &Client, handle: &FileHandle) -> Timestamp {
    get(client, handle, Attribute::TimeAccess).await
}

async fn set_accessed(client: &Client, handle: &FileHandle, Timestamp { seconds, nanoseconds }: Timestamp) {
    let attributes = attribute(Attribute::TimeAccessSet, SetTime::Client(Time { seconds, nanoseconds }));
    client.at(handle, SetAttrArgs { stateid: StateId::ANONYMOUS, attributes }).await.unwrap();
}

/// Gives the access time after a data server has reported a read at `at`.
async fn after_read(cluster: &Cluster, client: &Client, handle: &FileHandle, at: Timestamp) -> Timestamp {
    let read = Read { file: get(client, handle, Attribute::FileId).await, object: None, drive: DriveId(1) };
    cluster.server().control().jobs().policy.hear_reads(Reads(List(vec![TimedRead { read, at }]))).await;
    accessed(client, handle).await
}

/// Sets the atime, mtime and ctime, as no client can.
fn store_times(cluster: &Cluster, file: FileId, times: [i64; 3]) {
    at_once(cluster.transact(|tx| {
        let inode = tx.inode_mut(file)?;
        [inode.accessed, inode.modified, inode.changed] = times.map(from_now);
        Ok(())
    }));
}

#[tokio::test(start_paused = true)]
async fn a_read_moves_the_access_time_as_under_relatime_and_nothing_else() {
    let (cluster, client, ..) = two_clients().await;
    let handle = client.put("/f", b"data").await.unwrap();
    let file = get(&client, &handle, Attribute::FileId).await;
    for (times, moves) in [
        ([-HOUR, -2 * HOUR, -2 * HOUR], false),
        ([-2 * HOUR, -HOUR, -3 * HOUR], true),
        ([-2 * HOUR, -3 * HOUR, -HOUR], true),
        ([-DAY + HOUR, -2 * DAY, -2 * DAY], false),
        ([-DAY, -2 * DAY, -2 * DAY], true),
    ] {
        store_times(&cluster, file, times);
        let (before, stat, at) = (accessed(&client, &handle).await, client.stat(&handle).await, from_now(0));
        assert_eq!(
            after_read(&cluster, &client, &handle, at).await,
            if moves { at } else { before },
            "{times:?}"
        );
        assert_eq!(client.stat(&handle).await, stat);
    }
}

#[tokio::test(start_paused = true)]
async fn a_late_report_does_not_undo_utimes_but_outlasts_other_changes() {
    let (cluster, client, ..) = two_clients().await;
    let (handle, old, earlier) =
        (client.put("/f", b"data").await.unwrap(), from_now(-100 * DAY), from_now(0));
    set_accessed(&client, &handle, old).await;
    assert_eq!(after_read(&cluster, &client, &handle, earlier).await, old);
    let later = from_now(0);
    client.chmod(&handle, 0o600).await.unwrap();
    assert_eq!(after_read(&cluster, &client, &handle, later).await, later);
}

#[tokio::test(start_paused = true)]
async fn empty_files_and_links_count_as_used_but_nothing_in_a_snapshot() {
    let (cluster, client, _, root) = two_clients().await;
    let (directory, old) = (client.mkdir(&root, "d").await.unwrap(), from_now(-100 * DAY));
    client.put("/d/full", b"data").await.unwrap();
    client.put("/d/empty", b"").await.unwrap();
    client.at(&directory, making("link", CreateType::Symlink(bytes("full")))).await.unwrap();
    for path in ["/d/full", "/d/empty", "/d/link"] {
        set_accessed(&client, &client.handle_at(path).await.unwrap(), old).await;
    }
    cluster.snapshot(taking("/d", "s")).await.unwrap();
    for (directory, moves) in [("/d/.snapshot/s", false), ("/d", true)] {
        let at = async |name| client.handle_at(&format!("{directory}/{name}")).await.unwrap();
        let handles = [at("full").await, at("empty").await, at("link").await];
        after_read(&cluster, &client, &handles[0], from_now(0)).await;
        client.contents(&handles[1]).await.unwrap();
        client.at(&handles[2], ReadLinkArgs).await.unwrap();
        for handle in &handles {
            assert_eq!(accessed(&client, handle).await > old, moves, "{directory}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn times_that_a_wrong_clock_has_left_end_with_the_next_edit() {
    let (cluster, client, ..) = two_clients().await;
    let handle = client.put("/f", b"one").await.unwrap();
    let file = get(&client, &handle, Attribute::FileId).await;
    let edit_is_dated_now = async || {
        let (change, began) = (client.stat(&handle).await.unwrap().change, from_now(0));
        client.put("/f", b"two").await.unwrap();
        for time in [Attribute::TimeModify, Attribute::TimeMetadata] {
            let time: Timestamp = get(&client, &handle, time).await;
            assert!(began <= time && time <= from_now(0), "{time:?} is not from {began:?} to now");
        }
        let stat = client.stat(&handle).await.unwrap();
        assert!(stat.change > change);
        lease_runs_out().await;
        assert_eq!(client.stat(&handle).await, Ok(stat), "sealing changes no time");
    };
    store_times(&cluster, file, [0, 30 * DAY, 30 * DAY]);
    edit_is_dated_now().await;
    // A drive's stamps only rise from the one that it has stored, until it forgets that.
    for stamp in [from_now(30 * DAY), Timestamp::default()] {
        let open = client.create("f").await;
        client.layout(&open, 0).await.unwrap();
        cluster.data.set_stamps(stamp);
        client.close(&open).await.unwrap();
        edit_is_dated_now().await;
        edit_is_dated_now().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_ctime_from_a_wrong_clock_is_not_corrected_to_a_delegated_mtime() {
    let (cluster, client, _, root) = two_clients().await;
    let access = ShareAccess::BOTH | ShareAccess::WANT_WRITE_DELEG | ShareAccess::WANT_DELEG_TIMESTAMPS;
    let File { handle, delegation, .. } = client.open(&root, creating("f", access)).await.unwrap();
    store_times(&cluster, get(&client, &handle, Attribute::FileId).await, [0, 0, 30 * DAY]);
    let (began, long_ago) = (from_now(0), from_now(-9000 * DAY));
    let attributes = attribute(Attribute::TimeDelegModify, long_ago);
    client.at(&handle, SetAttrArgs { stateid: delegation.unwrap().stateid, attributes }).await.unwrap();
    assert_eq!(get::<Timestamp>(&client, &handle, Attribute::TimeModify).await, long_ago);
    let changed: Timestamp = get(&client, &handle, Attribute::TimeMetadata).await;
    assert!(began <= changed && changed <= from_now(0), "{changed:?}");
}

#[tokio::test(start_paused = true)]
async fn status_names_a_node_whose_clock_is_off() {
    let cluster = Cluster::start().await;
    for (seconds, way) in [(30 * DAY, Some("ahead of")), (-6, Some("behind")), (2, None)] {
        cluster.data.set_clock_offset(seconds);
        sleep(SECOND).await;
        let status = cluster.server().durable_status().await;
        let expected = way.map(|way| {
            format!("The clock of node \"node\" is over 5 s {way} the metadata server's. Run NTP on both.")
        });
        assert_eq!(
            (status.warnings, status.nodes[0].clock_offset_seconds),
            (Vec::from_iter(expected), seconds)
        );
    }
}
