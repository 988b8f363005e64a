//! The cases of checksums that the model does not reach.

use std::fs::File;
use std::os::unix::fs::FileExt;

use fanfs_rt::rng::{pick, random, within};
use fanfs_testkit::fuzz::{damaged, rounds};
use futures_util::future::join_all;

use super::Persistence::{Stable, Unstable};
use super::*;
use crate::disk::LocalDisk;
use crate::drive::identity::{IDENTITY, pack_name, sums_name};
use crate::drive::sums::{InlineSums, Sum};

const OBJECT: ObjectId = ObjectId(1);
/// The size of an object that needs a checksum file.
const LARGE_BYTES: usize = 600_000;

fn stored(epoch: u64) -> Ticket {
    Ticket { stored_length: LARGE_BYTES as u64, ..ticket(OBJECT.0, epoch) }
}

/// A stopped drive with one large, sealed object, and its digest.
async fn sealed() -> (MemoryDisk, Digest) {
    let disk = formatted(0).await;
    let state = serve(&disk, async |drive| {
        drive.put(ticket(OBJECT.0, 1), 0, &[7; LARGE_BYTES], Unstable).await.unwrap();
        let state = drive.order(ticket(OBJECT.0, 2), Action::Seal).await;
        drive.stop().await.unwrap();
        state
    })
    .await;
    (disk, digest_in(state).unwrap())
}

#[tokio::test]
async fn every_kind_of_damage_is_found_and_can_be_repaired() {
    let (data, sums_file, pack) = (object_name(OBJECT), sums_name(OBJECT), pack_name(0));
    for (harm, action) in
        (0..9).flat_map(|harm| [(harm, Action::Delete), (harm, Action::Truncate { length: 0 })])
    {
        let (disk, digest) = sealed().await;
        match harm {
            0 => disk.rot(&data, LARGE_BYTES - 1),
            1 => disk.make_unreadable(&data, 5000),
            2 => disk.rot(&sums_file, 9),
            3 => disk.make_unreadable(&sums_file, 9),
            4 => disk.tamper(&sums_file, |bytes| bytes.truncate(8)),
            5 => disk.remove(&sums_file).await.unwrap(),
            6 => disk.rot(&pack, 538),
            7 => disk.make_unreadable(&pack, 538),
            _ => disk.remove(&pack).await.unwrap(),
        }
        disk.sync_all().await.unwrap();
        disk.cut_power();
        serve(&disk, async |drive| {
            assert!(matches!(drive.read_all(stored(2)).await, Err(DriveError::Damaged)), "{harm}");
            assert_eq!(drive.metrics().checksum_failures.get(), 1, "{harm}");
            assert_eq!(drive.scrub(stored(2)).await, ObjectState::Lost, "{harm}");
            // Sealing reads no data, but never gives a wrong digest.
            let sealed = digest_in(drive.order(stored(3), Action::Seal).await);
            assert_eq!(sealed, (harm < 2).then_some(digest), "{harm}");

            assert_ne!(drive.order(stored(4), action).await, ObjectState::Lost);
            drive.put(ticket(OBJECT.0, 4), 0, &[7; LARGE_BYTES], Unstable).await.unwrap();
            drive.commit(ticket(OBJECT.0, 4)).await.unwrap();
            assert_eq!(digest_in(drive.scrub(stored(4)).await), Some(digest), "{harm}");
        })
        .await;
    }
}

#[test]
fn fuzzed_identity_and_checksum_files_never_give_wrong_bytes() {
    /// The offset of the object's inline checksums, which are the second in their pack.
    const INLINE_SUMS_AT: usize = 512;
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let covered = INLINE_COVERED_BYTES as usize;
    let bytes: Vec<u8> = (0..covered + 16_000).map(|at| (at % 251) as u8).collect();
    let round = async |seed| {
        let (disk, data) = (formatted(seed).await, &bytes[..within(covered + 1..=bytes.len())]);
        serve(&disk, async |drive| {
            drive.put(ticket(OBJECT.0, 1), 0, data, Unstable).await.unwrap();
            drive.stop().await.unwrap();
        })
        .await;
        let is_forged = seed % 4 == 3;
        match seed % 4 {
            0 => disk.tamper(IDENTITY, |text| *text = damaged(text)),
            1 => disk.tamper(&sums_name(OBJECT), |sums| *sums = damaged(sums)),
            _ => disk.tamper(&pack_name(0), |pack| {
                let mut inline = InlineSums::decode(OBJECT, &pack.split_off(INLINE_SUMS_AT)).unwrap();
                if is_forged {
                    // Under a good check, so that the code behind the decoder meets it.
                    inline.resize(pick(&[
                        inline.length,
                        within(0..INLINE_COVERED_BYTES + 36_000),
                        random(),
                        u64::MAX,
                    ]));
                    inline.last = pick(&[inline.last, Sum::HOLE, Sum::DAMAGED]);
                    pack.extend(inline.encode(OBJECT));
                } else {
                    pack.extend(damaged(&inline.encode(OBJECT)));
                }
            }),
        }
        if Loaded::read(disk.clone()).await.is_err() {
            return assert_eq!(seed % 4, 0, "only its identity keeps a drive from starting");
        }
        serve(&disk, async |drive| {
            let stored = Ticket { stored_length: data.len() as u64, ..ticket(OBJECT.0, 2) };
            match drive.read_all(stored).await {
                Ok(read) => assert!(read == data),
                Err(error) => assert!(error.is_damage() && drive.scrub(stored).await == ObjectState::Lost),
            }
            let digest = digest_in(drive.order(stored, Action::Seal).await);
            assert!(is_forged || digest.is_none_or(|digest| digest == sums::digest_of(data)));
            assert_eq!(drive.order(ticket(OBJECT.0, 3), Action::Delete).await, ObjectState::Absent);
        })
        .await;
    };
    rounds(60, |seed| runtime.block_on(round(seed)));
}

#[tokio::test]
async fn a_scrub_sees_the_medium_and_only_its_range() {
    for (name, at) in [(object_name(OBJECT), 550_000), (sums_name(OBJECT), 56), (pack_name(0), 538)] {
        let (disk, digest) = sealed().await;
        serve(&disk, async |drive| {
            let verify = async |range| drive.verify(stored(2).target(), range).await.unwrap();
            assert_eq!(digest_in(verify(500_000..LARGE_BYTES as u64).await), Some(digest));
            disk.rot(&name, at);
            assert_eq!(drive.read_all(stored(2)).await.unwrap(), [7; LARGE_BYTES]);
            assert_eq!(verify(500_000..560_000).await, ObjectState::Lost);
            if name != pack_name(0) {
                assert!(matches!(verify(0..500_000).await, ObjectState::Present(it) if it.digest.is_none()));
            }
        })
        .await;
    }
}

#[tokio::test]
async fn no_change_makes_damage_look_sound() {
    // The damaged block has its checksum inline, and then in the checksum file.
    for base in [0, INLINE_COVERED_BYTES - 4096] {
        let (disk, _) = sealed().await;
        disk.tamper(&object_name(OBJECT), |bytes| bytes[base as usize + 5000] = 0);
        serve(&disk, async |drive| {
            let is_damaged = |outcome| matches!(outcome, Err(DriveError::Damaged));
            let read = async |epoch, at: u64| {
                drive
                    .read(ticket(1, epoch), &drive.find(ticket(1, epoch)).await?, base + at, 1)
                    .await
                    .map(drop)
            };
            assert!(is_damaged(drive.put(stored(2), base + 4100, b"x", Stable).await.map(drop)));
            assert!(is_damaged(drive.write_zeros(stored(2), base..base + 4100).await));
            assert!(is_damaged(drive.copy((ticket(2, 2), 0..9000), (drive, stored(2), base)).await));
            assert_eq!(
                drive.order(stored(3), Action::Punch { offset: base + 4000, length: 200 }).await,
                ObjectState::Lost
            );
            assert!(is_damaged(read(3, 4096).await));
            assert_eq!(
                drive.order(stored(4), Action::Truncate { length: base + 6000 }).await,
                ObjectState::Lost
            );
            assert!(is_damaged(read(4, 4096).await));

            // Its neighbours are served, and a write of the whole block heals it.
            read(4, 4095).await.unwrap();
            drive.put(ticket(1, 4), base + 4096, &[1; 4096], Stable).await.unwrap();
            assert!(digest_in(drive.scrub(ticket(1, 4)).await).is_some());
        })
        .await;
    }
}

#[tokio::test]
async fn an_append_that_a_crash_cut_short_does_not_hide_damage_before_it() {
    for length in [5000, INLINE_COVERED_BYTES as usize + 904] {
        let disk = formatted(0).await;
        serve(&disk, async |drive| {
            drive.put(ticket(1, 1), 0, &vec![1; length], Stable).await.unwrap();
            drive.put(ticket(1, 1), length as u64, b"unstable", Unstable).await.unwrap();
        })
        .await;
        disk.tamper(&object_name(OBJECT), |bytes| bytes[length - 1] = 0);
        let read = serve(&disk, async |drive| drive.read_all(ticket(1, 1)).await).await;
        assert!(matches!(read, Err(DriveError::Damaged)), "{length}");
    }
}

#[tokio::test]
async fn a_read_that_races_writes_sees_no_damage() {
    serve(&sealed().await.0, async |drive| {
        let start = LARGE_BYTES as u64 - 5000;
        let writes = async {
            for byte in 0..100 {
                drive.put(stored(2), start, &vec![byte; 5000 + usize::from(byte)], Unstable).await.unwrap();
            }
        };
        let reads = async |_| {
            for _ in 0..100 {
                let data =
                    drive.read(stored(2), &drive.find(stored(2)).await.unwrap(), start, 5000).await.unwrap();
                assert!(data.len() == 5000 && data.iter().all(|&byte| byte == data[0]));
            }
        };
        tokio::join!(writes, join_all((0..3).map(reads)));
        assert_eq!(drive.metrics().checksum_failures.get(), 0);
    })
    .await;
}

#[tokio::test]
async fn small_objects_cost_no_file_and_no_sync_of_their_own() {
    let disk = formatted(0).await;
    serve(&disk, async |drive| {
        let files = async || disk.names("sums").await.unwrap().len();
        for object in 1..=40 {
            drive.put(ticket(object, 1), 0, b"small", Stable).await.unwrap();
            drive.put(ticket(object, 1), 5, b" and appended", Stable).await.unwrap();
        }
        assert_eq!(drive.metrics().journal_syncs.get(), 80);
        for object in 1..=40 {
            assert!(digest_in(drive.order(ticket(object, 100 + object), Action::Seal).await).is_some());
        }
        drive.checkpoint().await.unwrap();
        assert_eq!((drive.metrics().object_syncs.get(), files().await), (0, 1));

        drive.put(ticket(41, 200), 0, &[1; LARGE_BYTES], Stable).await.unwrap();
        assert_eq!(files().await, 2);
        for object in 1..=41 {
            drive.order(ticket(object, 200 + object), Action::Delete).await;
        }
        drive.checkpoint().await.unwrap();
        assert_eq!(files().await, 0);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn overwrites_seldom_wait_for_the_journal_and_are_protected_again_by_themselves() {
    let (disk, _) = sealed().await;
    serve(&disk, async |drive| {
        for block in 0..128 {
            drive.put(stored(2), block * 4096, &[1; 4096], Unstable).await.unwrap();
        }
        assert_eq!(drive.metrics().journal_syncs.get(), 8);
        tokio::time::sleep(std::time::Duration::from_secs(31)).await;
    })
    .await;
    disk.rot(&object_name(OBJECT), 0);
    disk.cut_power();
    assert_eq!(serve(&disk, async |drive| drive.scrub(stored(2)).await).await, ObjectState::Lost);
}

#[tokio::test]
async fn checksums_outlast_a_disk_with_no_room_for_them() {
    let disk = formatted(0).await;
    serve(&disk, async |drive| {
        drive.put(ticket(1, 1), 0, b"kept", Stable).await.unwrap();
        disk.state().refuses_growth = true;
        drive.checkpoint().await.unwrap();
        assert!(matches!(drive.put(ticket(1, 1), 2, &[1; LARGE_BYTES], Stable).await, Err(DriveError::Full)));
        assert_eq!(drive.read_all(ticket(1, 1)).await.unwrap(), b"kept");
        drive.stop().await.unwrap();
    })
    .await;
    disk.cut_power();
    assert_eq!(serve(&disk, async |drive| drive.read_all(ticket(1, 1)).await.unwrap()).await, b"kept");
}

#[tokio::test]
async fn a_digest_depends_on_length_and_bytes_alone() {
    serve(&formatted(0).await, async |drive| {
        let mut bytes = vec![0; LARGE_BYTES];
        bytes[550_000] = 1;
        drive.put(ticket(1, 1), 0, &bytes, Unstable).await.unwrap();
        drive.put(ticket(2, 1), 550_000, &[1], Unstable).await.unwrap();
        drive.allocate(ticket(2, 1), 0..LARGE_BYTES as u64).await.unwrap();
        drive.put(ticket(3, 1), 0, &bytes[..LARGE_BYTES - 1], Unstable).await.unwrap();
        drive.put(ticket(4, 1), 4096, &bytes[..LARGE_BYTES - 4096], Unstable).await.unwrap();
        let digests =
            join_all((1..=4).map(async |object| digest_in(drive.scrub(ticket(object, 1)).await).unwrap()));
        let [written, sparse, shorter, shifted] = digests.await[..] else { unreachable!() };
        assert!(written == sparse && written != shorter && written != shifted);
    })
    .await;
}

#[tokio::test]
async fn a_sparse_object_on_a_real_disk_is_summed_after_a_kill_and_scrubbed() {
    const FAR: u64 = (64 << 30) + 5;
    let directory = tempfile::tempdir().unwrap();
    let disk = LocalDisk::new(directory.path()).unwrap();
    format(&disk, ClusterId([1; 16]), JOURNAL_BYTES).await.unwrap();
    let fill = async |drive: &Drive<LocalDisk>, object| {
        for offset in [3, 1 << 30, FAR] {
            drive.write(ticket(object, 1), offset, vec![1; 9000].into(), Unstable).await.unwrap();
        }
    };
    serve(&disk, async |drive| fill(drive, 1).await).await;
    serve(&disk, async |drive| {
        fill(drive, 2).await;
        let verify =
            async |object| drive.verify(ticket(object, 1).target(), FAR - (3 << 20)..u64::MAX).await.unwrap();
        assert_eq!(digest_in(verify(1).await).unwrap(), digest_in(verify(2).await).unwrap());
        let file = File::options().write(true).open(directory.path().join(object_name(OBJECT))).unwrap();
        file.write_all_at(&[0], FAR + 8999).unwrap();
        assert_eq!(verify(1).await, ObjectState::Lost);
    })
    .await;
}
