//! A disk that stops answering, and one that is merely busy.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::Persistence::{Stable, Unstable};
use super::*;
use crate::disk::memory::Stall;

const LONG: Duration = Duration::from_secs(120);

#[tokio::test(start_paused = true)]
async fn a_long_sync_is_no_hang() {
    let disk = formatted(0).await;
    serve(&disk, async |drive| {
        drive.put(ticket(1, 1), 0, b"much", Unstable).await.unwrap();
        disk.state().stall = Stall::Syncs;
        let (committed, ()) = tokio::join!(drive.commit(ticket(1, 1)), async {
            sleep(LONG).await;
            disk.state().stall = Stall::Nothing;
        });
        committed.unwrap();
        assert_eq!((drive.health().condition, drive.health().is_slow), (DriveCondition::Healthy, false));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_disk_is_slow_for_a_while_after_a_stall() {
    let disk = formatted(0).await;
    serve(&disk, async |drive| {
        for (seconds, is_slow) in [(2, false), (5, true)] {
            disk.state().stall = Stall::Everything;
            let (written, ()) = tokio::join!(drive.put(ticket(1, 1), 0, b"x", Stable), async {
                sleep(Duration::from_secs(seconds)).await;
                disk.state().stall = Stall::Nothing;
            });
            written.unwrap();
            sleep(LONG / 2).await;
            assert_eq!(
                (drive.health().condition, drive.health().is_slow),
                (DriveCondition::Healthy, is_slow)
            );
        }
        sleep(LONG).await;
        assert!(!drive.health().is_slow);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_hang_frees_every_caller_although_the_cache_answers() {
    let disk = formatted(0).await;
    serve(&disk, async |drive| {
        drive.put(ticket(1, 1), 0, b"cached", Unstable).await.unwrap();
        disk.state().stall = Stall::SyncedWrites;
        let began = Instant::now();
        let reads = async {
            while drive.read_all(ticket(1, 1)).await.is_ok() {
                sleep(Duration::from_millis(50)).await;
            }
        };
        let commits = join_all((0..3).map(|_| drive.commit(ticket(1, 1))));
        let (commits, written, ()) = tokio::join!(commits, drive.put(ticket(2, 1), 0, b"x", Stable), reads);
        assert!(commits.iter().all(|commit| matches!(commit, Err(DriveError::Failed))), "{commits:?}");
        assert!(matches!(written, Err(DriveError::Failed)));
        assert_eq!((began.elapsed().as_secs(), drive.health().condition), (8, DriveCondition::Failed));

        // A sync that fails in the end has dropped pages.
        disk.state().fails_a_sync = true;
        disk.state().stall = Stall::Nothing;
        assert!(drive.reattach().await.is_none());
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_drive_that_hung_at_any_moment_comes_back_with_all_that_it_answered() {
    for turns in 0..120 {
        let disk = formatted(turns).await;
        let check = async |drive: &TestDrive| {
            assert_eq!(drive.read_all(ticket(1, 1)).await.unwrap(), b"new and unstable");
            assert!(digest_in(drive.order(ticket(2, 2), Action::Truncate { length: 3 }).await).is_some());
            assert_eq!(drive.read_all(ticket(2, 2)).await.unwrap(), b"cut");
            assert_eq!(drive.order(ticket(3, 3), Action::Delete).await, ObjectState::Absent);
            assert_eq!(disk.contents(&object_name(ObjectId(3))), None);
            assert_ne!(drive.scrub(ticket(4, 1)).await, ObjectState::Lost);
        };
        let reattached = serve(&disk, async |drive| {
            for (object, data) in [(1, "old"), (2, "cut short"), (3, "deleted"), (4, "torn")] {
                drive.put(ticket(object, 1), 0, data.as_bytes(), Stable).await.unwrap();
            }
            drive.put(ticket(1, 1), 0, b"new and unstable", Unstable).await.unwrap();
            let intent =
                |object, action| Intent { epoch: Epoch(object), target: ticket(object, 0).target(), action };
            let intents = [intent(2, Action::Truncate { length: 3 }), intent(3, Action::Delete)];
            let hang = async {
                for _ in 0..turns {
                    tokio::task::yield_now().await;
                }
                disk.state().stall = Stall::Everything;
                drive.read_all(ticket(1, 1)).await
            };
            let (_, _, read) =
                tokio::join!(drive.apply(&intents), drive.put(ticket(4, 1), 2, &[1; 9000], Stable), hang);
            assert!(matches!(read, Err(DriveError::Failed)), "{read:?}");
            assert!(timeout(LONG, drive.reattach()).await.is_err());
            disk.state().stall = Stall::Nothing;
            drive.reattach().await.unwrap()
        })
        .await;
        run_during(&reattached, check(&reattached)).await;
        disk.cut_power();
        serve(&disk, check).await;
    }
}
