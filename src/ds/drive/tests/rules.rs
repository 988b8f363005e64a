//! The cases that the model does not reach: loss, failure, lack of room and bad directories.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::Persistence::{Stable, Unstable};
use super::*;
use crate::disk::IfMissing;

impl TestDrive {
    async fn assert_lost(&self, ticket: Ticket) {
        assert!(matches!(self.read_all(ticket).await, Err(DriveError::Lost)));
        assert!(matches!(self.put(ticket, 100, b"x", Stable).await, Err(DriveError::Lost)));
        assert!(matches!(self.commit(ticket).await, Err(DriveError::Lost)));
        assert_eq!(self.state(ticket).await, ObjectState::Lost);
    }
}

#[tokio::test]
async fn small_stable_writes_share_the_journal_and_large_ones_share_a_sync() {
    serve(&formatted(0).await, async |drive| {
        let metrics = &drive.setting.metrics;
        let writes = (1..=40).map(|object| drive.put(ticket(object, 1), 0, b"small", Stable));
        assert!(join_all(writes).await.iter().all(Result::is_ok));
        assert_eq!(metrics.object_syncs.get(), 0);
        assert!(metrics.journal_syncs.get() <= 10);

        let large = [1; 2 * JOURNALLED_BYTES_MAX];
        assert!(
            join_all((0..8).map(|_| drive.put(ticket(50, 1), 0, &large, Stable)))
                .await
                .iter()
                .all(Result::is_ok)
        );
        assert!((1..=2).contains(&metrics.object_syncs.get()));
    })
    .await;
}

#[tokio::test]
async fn a_missing_or_short_object_is_lost_until_it_is_truncated_or_deleted() {
    let disk = formatted(0).await;
    serve(&disk, async |drive| {
        drive.put(ticket(1, 1), 0, b"removed", Stable).await.unwrap();
        drive.put(ticket(2, 1), 0, &[1; 5000], Stable).await.unwrap();
        drive.put(ticket(3, 1), 0, b"unstable", Unstable).await.unwrap();
        disk.remove(&object_name(ObjectId(1))).await.unwrap();
        disk.tamper(&object_name(ObjectId(2)), |bytes| bytes.truncate(4100));
        disk.remove(&object_name(ObjectId(3))).await.unwrap();
        drive.assert_lost(ticket(3, 1)).await;
        drive.assert_lost(ticket(1, 1)).await;
        drive.stop().await.unwrap();
    })
    .await;
    serve(&disk, async |drive| {
        for lost in [ticket(1, 1), ticket(2, 1), ticket(3, 1), Ticket { stored_length: 1, ..ticket(4, 1) }] {
            drive.assert_lost(lost).await;
        }
        assert_eq!(drive.order(ticket(2, 2), Action::Seal).await, ObjectState::Lost);
        assert_eq!(drive.order(ticket(2, 3), Action::Truncate { length: 4101 }).await, ObjectState::Lost);
        drive.order(Ticket { stored_length: 5000, ..ticket(2, 4) }, Action::Truncate { length: 4096 }).await;
        assert_eq!(drive.read_all(ticket(2, 4)).await.unwrap(), [1; 4096]);
        assert_eq!(drive.order(ticket(1, 5), Action::Truncate { length: 0 }).await, ObjectState::Absent);
        assert_eq!(drive.order(ticket(3, 6), Action::Delete).await, ObjectState::Absent);
    })
    .await;
}

#[tokio::test]
async fn recovery_does_not_rebuild_a_lost_object_around_a_hole() {
    let disk = formatted(0).await;
    serve(&disk, async |drive| {
        drive.put(ticket(1, 1), 0, &[1; 2 * JOURNALLED_BYTES_MAX], Stable).await.unwrap();
        drive.put(ticket(1, 1), 2 * JOURNALLED_BYTES_MAX as u64, b"journalled", Stable).await.unwrap();
    })
    .await;
    disk.tamper(&object_name(ObjectId(1)), |bytes| bytes.truncate(1));
    serve(&disk, async |drive| drive.assert_lost(ticket(1, 1)).await).await;
}

#[tokio::test]
async fn written_at_rises_with_writes_only() {
    let disk = formatted(0).await;
    let written_at = |state| match state {
        ObjectState::Present(contents) => contents.written_at,
        state => panic!("{state:?}"),
    };
    let last = serve(&disk, async |drive| {
        drive.put(ticket(1, 1), 0, b"first", Unstable).await.unwrap();
        let first = written_at(drive.state(ticket(1, 1)).await);
        drive.put(ticket(1, 1), 0, b"second", Stable).await.unwrap();
        let second = written_at(drive.state(ticket(1, 1)).await);
        assert!(second > first && first.seconds > 0);
        second
    })
    .await;
    disk.cut_power();
    serve(&disk, async |drive| {
        assert_eq!(written_at(drive.order(ticket(1, 2), Action::Seal).await), last);
        assert_eq!(written_at(drive.order(ticket(1, 3), Action::Truncate { length: 1 }).await), last);
        assert_eq!(drive.newest_epoch(), Epoch(3));
    })
    .await;
}

#[tokio::test]
async fn a_failed_sync_is_never_followed_by_a_success() {
    let disk = formatted(0).await;
    serve(&disk, async |drive| {
        drive.put(ticket(1, 1), 0, b"acknowledged", Stable).await.unwrap();
        drive.put(ticket(1, 1), 20, b"dropped", Unstable).await.unwrap();
        disk.state().fails_a_sync = true;
        for commit in join_all((0..3).map(|_| drive.commit(ticket(1, 1)))).await {
            assert!(matches!(commit, Err(DriveError::Failed)));
        }
        assert_eq!(drive.health().condition, DriveCondition::Failed);
    })
    .await;
    disk.cut_power();
    assert_eq!(
        serve(&disk, async |drive| drive.read_all(ticket(1, 1)).await.unwrap()).await,
        b"acknowledged"
    );
}

#[tokio::test(start_paused = true)]
async fn a_full_drive_refuses_writes_and_still_frees_space() {
    let disk = formatted(0).await;
    serve(&disk, async |drive| {
        drive.put(ticket(1, 1), 0, b"cut", Stable).await.unwrap();
        drive.put(ticket(2, 1), 0, b"deleted", Stable).await.unwrap();

        // The file system reports room and refuses all the same.
        disk.state().refuses_growth = true;
        assert!(matches!(drive.put(ticket(3, 1), 0, b"x", Unstable).await, Err(DriveError::Full)));
        sleep(Duration::from_secs(5)).await;
        assert_eq!(drive.health().condition, DriveCondition::Full);

        disk.state().available_bytes = 0;
        for epoch in 2..40 {
            drive.order(ticket(1, epoch), Action::Truncate { length: 1 }).await;
        }
        drive.order(ticket(2, 40), Action::Delete).await;
        assert_eq!(disk.contents(&object_name(ObjectId(1))).unwrap(), b"c");
        assert_eq!(disk.contents(&object_name(ObjectId(2))), None);

        // Only the reserve is left.
        disk.state().refuses_growth = false;
        disk.state().available_bytes = 48 << 20;
        sleep(Duration::from_secs(1)).await;
        assert!(matches!(drive.put(ticket(3, 40), 0, b"x", Unstable).await, Err(DriveError::Full)));

        disk.state().available_bytes = 64 << 20;
        sleep(Duration::from_secs(1)).await;
        assert_eq!(
            (drive.health().condition, drive.health().free_bytes),
            (DriveCondition::Healthy, 16 << 20)
        );
        drive.put(ticket(3, 40), 0, b"x", Unstable).await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn the_table_forgets_closed_objects_and_never_open_ones() {
    let disk = formatted(0).await;
    let open_max = serve(&disk, async |drive| {
        let open_max = drive.limits.open_max as u64;
        for object in 1..=open_max {
            drive.put(ticket(object, 1), 0, b"x", Stable).await.unwrap();
        }
        assert!(matches!(drive.put(ticket(1000, 1), 0, b"x", Stable).await, Err(DriveError::Saturated)));
        let health = drive.health();
        assert!(health.is_saturated && health.condition == DriveCondition::Healthy && health.free_bytes > 0);
        for absent in 1000..2000 {
            drive.order(ticket(absent, absent), Action::Delete).await;
            assert!(drive.table.lock().closed_count() <= CLOSED_ENTRIES_MAX);
        }
        open_max
    })
    .await;
    disk.cut_power();
    serve(&disk, async |drive| {
        assert_eq!(drive.table.lock().open_count() as u64, open_max);
        assert!(matches!(drive.put(ticket(1000, 999), 0, b"x", Stable).await, Err(DriveError::Fenced)));
        drive.order(ticket(1, 2000), Action::Seal).await;
        assert!(!drive.health().is_saturated);
    })
    .await;
}

#[tokio::test]
async fn writes_become_stable_when_too_many_objects_are_not() {
    serve(&formatted(0).await, async |drive| {
        for (object, expected) in [(1, Unstable), (2, Unstable), (3, Stable), (1, Unstable)] {
            assert_eq!(drive.put(ticket(object, 1), 0, b"x", Unstable).await.unwrap(), expected);
        }
    })
    .await;
}

#[tokio::test]
async fn an_interrupted_format_leaves_a_blank_directory_or_a_whole_drive() {
    for steps in 0..60 {
        let disk = MemoryDisk::new(steps);
        disk.run_for(steps, format(&disk, ClusterId([1; 16]), JOURNAL_BYTES)).await;
        disk.cut_power();
        if Loaded::read(disk.clone()).await.unwrap().is_none() {
            format(&disk, ClusterId([1; 16]), JOURNAL_BYTES).await.unwrap();
        }
        serve(&disk, async |drive| drive.put(ticket(1, 1), 0, b"x", Stable).await.unwrap()).await;
    }
}

#[tokio::test]
async fn a_directory_that_is_not_blank_or_whole_is_refused() {
    let refusal = async |disk: &MemoryDisk| format!("{:#}", Loaded::read(disk.clone()).await.err().unwrap());
    let disk = formatted(0).await;
    serve(&disk, async |_| ()).await;
    let identity = disk.contents("identity").unwrap();

    disk.tamper("identity", |text| *text = br#"{"format": 3}"#.to_vec());
    assert!(refusal(&disk).await.contains("drive format 3"));
    disk.tamper("identity", |text| *text = identity[..20].to_vec());
    assert!(refusal(&disk).await.contains("identity file is damaged"));
    disk.tamper("identity", |text| *text = identity);
    disk.tamper("journal", |bytes| bytes.fill(0));
    assert!(refusal(&disk).await.contains("journal cannot be trusted"));
    disk.remove("journal").await.unwrap();
    assert!(refusal(&disk).await.contains("cannot open its journal"));
    disk.remove("identity").await.unwrap();
    disk.open("objects", IfMissing::Create).await.unwrap();
    assert!(refusal(&disk).await.contains("no identity file"));
    assert!(format(&disk, ClusterId([1; 16]), JOURNAL_BYTES).await.is_err());
}

#[tokio::test]
async fn a_truncation_survives_a_kill_and_then_a_power_cut_at_any_steps() {
    for (first, second, seed) in (0..2000).map(|case| (case % 10, case / 10 % 40, case)) {
        let disk = formatted(seed).await;
        let truncate =
            async |drive: &TestDrive| drive.order(ticket(1, 2), Action::Truncate { length: 3 }).await;
        serve(&disk, async |drive| {
            drive.put(ticket(1, 1), 0, b"oldest", Stable).await.unwrap();
            drive.checkpoint().await.unwrap();
            drive.put(ticket(1, 1), 0, b"new", Stable).await.unwrap();
            disk.run_for(first, truncate(drive)).await;
        })
        .await;
        disk.run_for(second, serve(&disk, async |_| ())).await;
        disk.cut_power();
        serve(&disk, async |drive| {
            assert_ne!(drive.state(ticket(1, 1)).await, ObjectState::Lost);
            truncate(drive).await;
            assert_eq!(drive.read_all(ticket(1, 2)).await.unwrap(), b"new");
        })
        .await;
    }
}
