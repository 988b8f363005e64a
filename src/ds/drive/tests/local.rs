//! What depends on the file system. `scripts/test` runs these with `TMPDIR` on ext4 and on XFS.

use std::fs::File;
use std::os::unix::fs::FileExt;

use tempfile::TempDir;

use super::Persistence::Unstable;
use super::*;
use crate::disk::LocalDisk;

const MIB: u64 = 1 << 20;

async fn local_disk() -> (TempDir, LocalDisk) {
    let directory = TempDir::new().unwrap();
    let disk = LocalDisk::new(directory.path()).unwrap();
    format(&disk, ClusterId([1; 16]), JOURNAL_BYTES).await.unwrap();
    (directory, disk)
}

async fn write_mebibytes(drive: &Drive<LocalDisk>, ticket: Ticket, mebibytes: impl Iterator<Item = u64>) {
    for index in mebibytes {
        drive.write(ticket, index * MIB, vec![1; MIB as usize].into(), Unstable).await.unwrap();
    }
}

/// The whole mebibytes that the object takes once the intent is carried out.
async fn mebibytes_after(drive: &Drive<LocalDisk>, ticket: Ticket, action: Action) -> u64 {
    let intent = Intent { epoch: ticket.epoch.next(), target: ticket.target(), action };
    match drive.apply(&[intent]).await.unwrap()[0] {
        ObjectState::Present(contents) => contents.allocated_bytes / MIB,
        state => panic!("{state:?}"),
    }
}

#[tokio::test]
async fn a_sealed_object_takes_the_space_that_was_written_or_allocated() {
    let (_directory, disk) = local_disk().await;
    serve(&disk, async |drive| {
        let [dense, sparse, allocated, punched] = [1, 2, 3, 4].map(|object| ticket(object, 1));
        write_mebibytes(drive, dense, 0..9).await;
        assert_eq!(mebibytes_after(drive, dense, Action::Seal).await, 9);

        write_mebibytes(drive, sparse, (0..5).chain(32..37)).await;
        assert_eq!(mebibytes_after(drive, sparse, Action::Seal).await, 10);
        let ObjectState::Present(_) = drive.verify(sparse.target(), 0..u64::MAX).await.unwrap() else {
            panic!("the trim has changed bytes")
        };

        drive.allocate(allocated, 0..8 * MIB).await.unwrap();
        write_mebibytes(drive, allocated, 7..13).await;
        assert_eq!(mebibytes_after(drive, allocated, Action::Seal).await, 13);

        write_mebibytes(drive, punched, 0..9).await;
        assert_eq!(mebibytes_after(drive, punched, Action::Punch { offset: MIB, length: 2 * MIB }).await, 7);

        let untrimmed = ticket(5, 1);
        write_mebibytes(drive, untrimmed, (0..5).chain(32..37)).await;
        let states = drive.trim_all(&[untrimmed.target()]).await.unwrap();
        assert!(
            matches!(states[..], [ObjectState::Present(it)] if it.allocated_bytes / MIB == 10),
            "{states:?}"
        );
        let state = drive.verify(untrimmed.target(), 0..u64::MAX).await.unwrap();
        assert!(matches!(state, ObjectState::Present(_)), "the trim has changed unstable bytes");
    })
    .await;
}

#[tokio::test]
async fn a_stream_goes_past_the_page_cache_and_replaces_a_hole_that_is_cached() {
    let (_directory, disk) = local_disk().await;
    serve(&disk, async |drive| {
        let (ticket, buffer) = (ticket(1, 1), Bytes::from(vec![1; 2 * MIB as usize]));
        let data = buffer.slice(buffer.as_ptr().align_offset(4096)..).slice(..MIB as usize);
        write_mebibytes(drive, ticket, 0..1).await;
        assert!(disk.write_medium(&object_name(ticket.object), 0, vec![data.clone()]).await.unwrap());
        for index in [6, 5] {
            drive.write(ticket, index * MIB, data.clone(), Unstable).await.unwrap();
            let bytes = drive.read_all(ticket).await.unwrap();
            let filled = (0..7).filter(|&it| bytes[(it * MIB) as usize..].starts_with(&data));
            assert!(filled.eq([0].into_iter().chain(index..7)));
        }
    })
    .await;
}

#[tokio::test]
async fn damage_in_the_page_cache_is_never_served() {
    let (directory, disk) = local_disk().await;
    serve(&disk, async |drive| {
        let ticket = ticket(1, 1);
        write_mebibytes(drive, ticket, 0..1).await;
        // It is found first, so that no time of the file can give the damage away.
        let found = drive.find(ticket).await.unwrap();
        assert!(drive.read(ticket, &found, 0, MIB as usize).await.unwrap() == vec![1; MIB as usize]);
        let file =
            File::options().write(true).open(directory.path().join(object_name(ticket.object))).unwrap();
        file.write_all_at(b"rot", 700_000).unwrap();
        // The last two ranges end and begin within the damaged block, but beside the damage.
        for bytes in [0..MIB, 600_000..699_999, 700_003..MIB] {
            assert!(drive.pipe(ticket, &found, bytes.clone()).await.is_none());
            let read = drive.read(ticket, &found, bytes.start, (bytes.end - bytes.start) as usize).await;
            assert!(matches!(read, Err(DriveError::Damaged)));
        }
    })
    .await;
}
