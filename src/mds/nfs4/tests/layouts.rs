//! Layouts, and what the metadata server learns from data servers and owes them.

use super::*;

/// Well beyond the idle time after which a closed file is sealed.
async fn sealing() {
    sleep(10 * SECOND).await;
}

#[tokio::test(start_paused = true)]
async fn a_layout_covers_one_segment_and_its_writes_show_without_layoutcommit() {
    let (cluster, a, b, _) = two_clients().await;
    let file = a.create("file").await;
    let segment = a.layout(&file, SEGMENT_BYTES + 5).await.unwrap();
    assert_eq!((segment.range.clone(), cluster.data.object_count()), (SEGMENT_BYTES..2 * SEGMENT_BYTES, 0));
    let before = b.stat(&file.handle).await.unwrap();
    segment.write(SEGMENT_BYTES, b"data").await.unwrap();
    let after = b.stat(&file.handle).await.unwrap();
    assert!(
        after.size == SEGMENT_BYTES + 4 && after.change > before.change && after.modified > before.modified
    );
    assert_eq!(a.read(&file, SEGMENT_BYTES - 2, 10).await.unwrap(), b"\0\0data");
}

#[tokio::test(start_paused = true)]
async fn only_an_open_for_writing_gets_a_layout_for_writing() {
    let (_cluster, a, _, root) = two_clients().await;
    let file = a.open(&root, creating("file", READ)).await.unwrap();
    assert_eq!(a.layout(&file, 0).await, Err(Status::BadIoMode));
    assert_eq!(a.layout(&File { stateid: StateId::ANONYMOUS, ..file }, 0).await, Err(Status::BadStateId));
}

#[tokio::test(start_paused = true)]
async fn a_late_layoutcommit_does_not_undo_a_truncate() {
    let (_cluster, a, b, _) = two_clients().await;
    let file = a.create("file").await;
    let segment = a.layout(&file, 0).await.unwrap();
    segment.write(0, b"0123456789").await.unwrap();
    b.truncate(&b.create("file").await, 3).await.unwrap();
    let truncated = b.stat(&file.handle).await.unwrap();
    assert_eq!(a.at(&file.handle, committing_layout(segment.stateid, 10)).await.unwrap().new_size, None);
    assert_eq!(segment.write(5, b"late").await, Err(nfs3::Status::Stale));
    assert_eq!(b.stat(&file.handle).await.unwrap(), truncated);
    assert_eq!(a.read(&file, 0, 10).await.unwrap(), b"012");
}

#[tokio::test(start_paused = true)]
async fn the_probe_between_the_return_of_a_layout_and_a_close_is_the_last() {
    let (cluster, a, b, _) = two_clients().await;
    for (name, returns_layout, probes) in [("returned", true, 1), ("kept", false, 2)] {
        let (file, before) = (a.create(name).await, cluster.data.probe_count());
        let segment = a.layout(&file, 0).await.unwrap();
        segment.write(0, b"data").await.unwrap();
        if returns_layout {
            segment.write(4, b"!").await.unwrap();
            a.at(&file.handle, returning_layout(segment.stateid)).await.unwrap();
        }
        a.stat(&file.handle).await.unwrap();
        if !returns_layout {
            segment.write(4, b"!").await.unwrap();
        }
        a.close(&file).await.unwrap();
        assert_eq!(b.stat(&file.handle).await.unwrap().size, 5);
        assert_eq!(cluster.data.probe_count() - before, probes, "for the layout that was {name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_probe_before_the_return_of_a_layout_is_not_the_last() {
    let (_cluster, a, b, _) = two_clients().await;
    let file = a.create("file").await;
    let segment = a.layout(&file, 0).await.unwrap();
    assert_eq!(b.stat(&file.handle).await.unwrap().size, 0);
    segment.write(0, b"data").await.unwrap();
    a.at(&file.handle, returning_layout(segment.stateid)).await.unwrap();
    a.close(&file).await.unwrap();
    assert_eq!(b.stat(&file.handle).await.unwrap().size, 4);
}

#[tokio::test(start_paused = true)]
async fn sealing_fences_writers_and_changes_no_attribute() {
    let (mut cluster, a, _, _) = two_clients().await;
    let file = a.create("file").await;
    let segment = a.layout(&file, 0).await.unwrap();
    segment.write(0, b"data").await.unwrap();
    a.close(&file).await.unwrap();
    let (reported, probes) = (a.stat(&file.handle).await.unwrap(), cluster.data.probe_count());
    sealing().await;
    assert_eq!(segment.write(0, b"late").await, Err(nfs3::Status::Stale));
    assert_eq!(a.stat(&file.handle).await.unwrap(), reported);
    cluster.restart().await;
    a.remount().await;
    assert_eq!(a.stat(&file.handle).await.unwrap(), reported);
    assert_eq!(cluster.data.probe_count(), probes, "a sealed file costs no call to a data server");
}

#[tokio::test(start_paused = true)]
async fn a_time_set_after_the_last_write_outlasts_sealing() {
    let (_cluster, a, _, _) = two_clients().await;
    let file = a.create("file").await;
    a.layout(&file, 0).await.unwrap().write(0, b"data").await.unwrap();
    let long_ago = Time { seconds: 1000, nanoseconds: 1 };
    let attributes = attribute(Attribute::TimeModifySet, SetTime::Client(long_ago));
    a.at(&file.handle, SetAttrArgs { stateid: file.stateid, attributes }).await.unwrap();
    a.close(&file).await.unwrap();
    sealing().await;
    assert_eq!(a.stat(&file.handle).await.map(|stat| (stat.size, stat.modified)), Ok((4, long_ago)));
}

#[tokio::test(start_paused = true)]
async fn layouts_are_recalled_when_their_data_server_falls_silent() {
    let (cluster, a, _, _) = two_clients().await;
    let file = a.create("file").await;
    let (segment, began) = (a.layout(&file, 0).await.unwrap(), Instant::now());
    cluster.data.set_silent(true);
    let Callback::LayoutRecall(CbLayoutRecallArgs {
        what: LayoutRecall::File { handle, stateid, .. }, ..
    }) = a.next_callback().await
    else {
        panic!("a recall of one file's layout");
    };
    assert!(began.elapsed() < 4 * SECOND);
    assert_eq!((&handle, stateid.other), (&file.handle, segment.stateid.other));
    assert_eq!(a.layout(&file, 0).await, Err(Status::RecallConflict));
    assert_eq!(a.at(&file.handle, returning_layout(stateid)).await, Ok(LayoutReturnOk(None)));
    assert_eq!(a.layout(&file, 0).await, Err(Status::Delay));
    cluster.data.set_silent(false);
    a.layout(&file, 0).await.unwrap().write(0, b"data").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_returning_data_server_gets_no_lease_before_it_has_applied_its_intents() {
    for restart in [false, true] {
        let (mut cluster, a, _, _) = two_clients().await;
        let file = a.create("file").await;
        let segment = a.layout(&file, 0).await.unwrap();
        segment.write(0, b"data").await.unwrap();
        cluster.data.set_silent(true);
        a.truncate(&file, 0).await.unwrap();
        assert!(!cluster.data.has_lease(), "the truncate waited until the old bytes could not be read");
        if restart {
            cluster.restart().await;
        }
        cluster.data.hold_intents(true);
        cluster.data.set_silent(false);
        sleep(5 * SECOND).await;
        assert!(!cluster.data.has_lease());
        cluster.data.hold_intents(false);
        assert_eq!(segment.write(0, b"late").await, Err(nfs3::Status::Stale));
        assert_eq!(cluster.data.object_count(), 0);
        a.fall_silent();
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_object_is_an_error_and_never_a_hole() {
    let (cluster, a, _, root) = two_clients().await;
    let file = a.create("file").await;
    a.write(&file, 0, b"data").await.unwrap();
    a.close(&file).await.unwrap();
    sealing().await;
    cluster.data.lose_objects();
    let file = a.create("file").await;
    assert_eq!(a.read(&file, 0, 4).await, Err(Status::Io));
    assert_eq!(a.layout(&file, 0).await, Err(Status::Io));
    let for_reading = getting_layout(file.stateid, IoMode::Read, 0);
    assert_eq!(a.at(&file.handle, for_reading).await, Err(Status::BadLayout), "the reader asks this server");
    a.remove(&root, "file").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_layout_that_its_client_has_dropped_is_forgotten() {
    let (cluster, a, _, _) = two_clients().await;
    let (open, closed) = (a.create("open").await, a.create("closed").await);
    a.layout(&open, 0).await.unwrap();
    a.layout(&closed, 0).await.unwrap();
    a.close(&closed).await.unwrap();
    sleep(2 * LEASE).await;
    assert_eq!(cluster.count("layouts"), 1);
}

#[tokio::test(start_paused = true)]
async fn only_a_sparse_writer_gets_more_layouts_than_an_empty_drive_could_fill() {
    for (bytes, is_sparse) in [(1, true), (128 << 10, false)] {
        let (cluster, client) = (Cluster::start().await, Client::mount("client").await);
        cluster.data.report_size((16 << 20) + 4 * SEGMENT_BYTES);
        sleep(2 * SECOND).await;
        let (file, mut granted) = (client.create("file").await, 0);
        while granted < 20
            && let Ok(layout) = client.layout(&file, granted * SEGMENT_BYTES).await
        {
            layout.write(layout.range.start, &vec![1; bytes]).await.unwrap();
            granted += 1;
        }
        assert_eq!(granted, if is_sparse { 20 } else { 5 });
    }
}
