//! The cases of bundles that the model does not reach.

use std::time::Duration;

use futures_util::future::join_all;

use super::Persistence::{Stable, Unstable};
use super::*;
use crate::disk::memory::Stall;
use crate::drive::identity::{IDENTITY, SPARE, bundle_name, pack_name};

const BYTES: usize = 5000;

fn bytes_of(object: u64) -> Vec<u8> {
    vec![object as u8 | 1; BYTES]
}

fn stored(object: u64, epoch: u64) -> Ticket {
    Ticket { stored_length: BYTES as u64, ..ticket(object, epoch) }
}

async fn put_all(drive: &TestDrive, objects: impl Iterator<Item = u64>) {
    let put = async |object| drive.put(ticket(object, 1), 0, &bytes_of(object), Stable).await.unwrap();
    join_all(objects.map(put)).await;
}

/// A stopped drive with objects 1 to 3 in its first bundle.
async fn three_objects() -> MemoryDisk {
    let disk = formatted(0).await;
    serve_bundling(&disk, async |drive| {
        for object in 1..=3 {
            put_all(drive, object..=object).await;
        }
        drive.stop().await.unwrap();
    })
    .await;
    disk
}

#[tokio::test]
async fn whole_small_objects_share_files_and_syncs_and_give_their_space_back() {
    let disk = MemoryDisk::new(0);
    format(&disk, ClusterId([1; 16]), 64 * JOURNAL_BYTES).await.unwrap();
    serve_bundling(&disk, async |drive| {
        put_all(drive, 1..=200).await;
        assert!(disk.objects().is_empty() && drive.metrics().object_syncs.get() < 20);
    })
    .await;
    disk.cut_power();
    serve_bundling(&disk, async |drive| {
        for object in 1..=200 {
            assert_eq!(drive.read_all(stored(object, 500)).await.unwrap(), bytes_of(object));
            assert_eq!(
                digest_in(drive.scrub(stored(object, 500)).await),
                Some(sums::digest_of(&bytes_of(object)))
            );
            drive.order(stored(object, 1 + object), Action::Delete).await;
        }
    })
    .await;
    assert_eq!(disk.names_in("bundles/").len(), 1, "only the one that is being filled stays");
    assert!(disk.are_bundles_empty());
}

#[tokio::test]
async fn zeros_unstable_bytes_and_later_bytes_get_a_file() {
    let disk = formatted(0).await;
    serve_bundling(&disk, async |drive| {
        drive.put(ticket(1, 1), 0, &[0; BYTES], Stable).await.unwrap();
        drive.put(ticket(2, 1), 0, b"unstable", Unstable).await.unwrap();
        drive.put(ticket(2, 1), 0, b"st", Stable).await.unwrap();
        drive.put(ticket(3, 1), 1, b"later", Stable).await.unwrap();
        assert_eq!(drive.read_all(ticket(2, 1)).await.unwrap(), b"ststable");
    })
    .await;
    assert!(disk.objects().len() == 3 && disk.are_bundles_empty());
}

#[tokio::test]
async fn a_handle_that_knows_of_no_bytes_does_not_replace_an_object_that_the_table_has_dropped() {
    let disk = three_objects().await;
    serve_bundling(&disk, async |drive| {
        for (object, epoch) in [1].into_iter().chain(100..120).zip(2..) {
            drive.order(ticket(object, epoch), Action::Seal).await;
        }
        drive.put(ticket(1, 50), 0, b"new", Stable).await.unwrap();
        assert_eq!(drive.read_all(ticket(1, 50)).await.unwrap(), [b"new", &bytes_of(1)[3..]].concat());
    })
    .await;
}

#[tokio::test]
async fn damage_to_a_bundle_is_found_outlasts_a_move_and_can_be_repaired() {
    let (bundle, at) = (bundle_name(1), 2 * 8192 + 100);
    for (harm, is_truncated) in (0..5).flat_map(|harm| [(harm, false), (harm, true)]) {
        let disk = three_objects().await;
        match harm {
            0 => disk.tamper(&bundle, |bytes| bytes[at] ^= 1),
            1 => disk.make_unreadable(&bundle, at),
            2 => disk.tamper(&bundle, |bytes| bytes.truncate(at)),
            3 => disk.unlink(&bundle),
            _ => disk.tamper(&pack_name(0), |bytes| bytes[3 * 512 + 37] ^= 1),
        }
        serve_bundling(&disk, async |drive| {
            if is_truncated {
                drive.order(stored(3, 2), Action::Truncate { length: 4500 }).await;
            }
            let damaged = Ticket { stored_length: 4500, ..ticket(3, 2) };
            assert!(drive.read_all(damaged).await.unwrap_err().is_damage(), "{harm}");
            assert_eq!(drive.scrub(damaged).await, ObjectState::Lost, "{harm}");
            assert_eq!(drive.read_all(stored(2, 2)).await.ok(), (harm != 3).then(|| bytes_of(2)));

            drive.order(stored(3, 3), Action::Truncate { length: 0 }).await;
            drive.put(ticket(3, 3), 0, b"repaired", Stable).await.unwrap();
            assert_eq!(drive.read_all(ticket(3, 3)).await.unwrap(), b"repaired");
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn unstable_bytes_from_before_a_hang_are_not_hidden_by_a_small_stable_write() {
    let disk = formatted(0).await;
    serve_bundling(&disk, async |drive| {
        drive.put(ticket(1, 1), 0, b"unstable", Unstable).await.unwrap();
        disk.state().stall = Stall::Everything;
        assert!(matches!(drive.put(ticket(2, 1), 0, b"hangs", Stable).await, Err(DriveError::Failed)));
        disk.state().stall = Stall::Nothing;
        let successor = drive.reattach().await.unwrap();
        run_during(&successor, async {
            successor.put(ticket(1, 1), 0, b"st", Stable).await.unwrap();
            assert_eq!(successor.read_all(ticket(1, 1)).await.unwrap(), b"ststable");
        })
        .await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_disk_without_a_free_block_deletes_and_loses_nothing() {
    let disk = three_objects().await;
    serve_bundling(&disk, async |drive| {
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(disk.length(SPARE).is_some());
        disk.state().refuses_growth = true;
        assert!(matches!(drive.put(ticket(4, 1), 0, b"new", Stable).await, Err(DriveError::Full)));
        let truncate =
            Intent { epoch: Epoch(2), target: stored(1, 1).target(), action: Action::Truncate { length: 1 } };
        let delete = Intent { epoch: Epoch(3), target: stored(2, 1).target(), action: Action::Delete };
        let intents = [truncate, delete];
        assert!(drive.apply(&intents).await.is_err() && drive.failure().is_none());
        assert_eq!(drive.state(ticket(2, 3)).await, ObjectState::Absent);
        assert_eq!(drive.read_all(stored(1, 1)).await.unwrap(), bytes_of(1));

        assert!(disk.length(SPARE).is_none(), "the next try has room");
        disk.state().refuses_growth = false;
        drive.apply(&intents).await.unwrap();
        assert_eq!(drive.read_all(ticket(1, 2)).await.unwrap(), [1]);
    })
    .await;
}

#[tokio::test]
async fn a_listing_has_each_object_once_wherever_it_lies() {
    let disk = formatted(0).await;
    serve_bundling(&disk, async |drive| {
        let [early, late] = [[1, 70, 1030, 17_000, 300_000], [2, 71, 16_385, 1 << 40, 1 << 50]];
        put_all(drive, early.into_iter().chain([5, 6])).await;
        drive.checkpoint().await.unwrap();
        put_all(drive, late.into_iter()).await;
        drive.put(stored(5, 1), 1, b"moves it out", Stable).await.unwrap();
        drive.order(stored(6, 2), Action::Delete).await;

        let listed = async |cursor| {
            Vec::from_iter(drive.list(cursor).await.unwrap().objects.0.iter().map(|it| it.object.0))
        };
        let all = [1, 2, 5, 16_385, 1 << 40, 1 << 50, 70, 71, 17_000, 1030, 300_000];
        assert_eq!(listed(None).await, all);
        assert_eq!(listed(Some(ObjectId(70))).await, all[7..]);
    })
    .await;
}

#[tokio::test]
async fn a_drive_of_the_first_format_is_marked_before_it_gets_a_bundle() {
    let disk = formatted(0).await;
    let present = String::from_utf8(disk.contents(IDENTITY).unwrap()).unwrap();
    disk.tamper(IDENTITY, |text| *text = present.replace(r#""format": 2"#, r#""format": 1"#).into());
    assert_ne!(disk.contents(IDENTITY).unwrap(), present.as_bytes());
    serve_bundling(&disk, async |_| ()).await;
    disk.cut_power();
    assert_eq!(disk.contents(IDENTITY).unwrap(), present.as_bytes());
}
