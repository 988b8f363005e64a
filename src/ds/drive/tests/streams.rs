//! Large writes that wait for each other.

use futures_util::future::{join, join_all};

use super::Persistence::Unstable;
use super::*;

const START: usize = 4 << 20;
const WRITE_BYTES: usize = 256 << 10;

/// Writes the pieces with these numbers and epochs at once. Each is filled with its number plus one.
async fn stream(drive: &TestDrive, pieces: &[(u8, u64)]) -> Vec<Result<Persistence, DriveError>> {
    let write = |&(number, epoch): &(u8, u64)| {
        let offset = START + usize::from(number) * WRITE_BYTES;
        drive.write(ticket(1, epoch), offset as u64, vec![number + 1; WRITE_BYTES].into(), Unstable)
    };
    join_all(pieces.iter().map(write)).await
}

async fn assert_pieces(drive: &TestDrive, expected: &[u8]) {
    let found = drive.find(ticket(1, 9)).await.unwrap();
    let bytes = drive.read(ticket(1, 9), &found, START as u64, usize::MAX).await.unwrap();
    assert!(bytes == expected.iter().map(|&byte| vec![byte; WRITE_BYTES]).collect::<Vec<_>>().concat());
}

#[tokio::test]
async fn neighbours_are_written_together_in_whatever_order_they_came() {
    let disk = formatted(0).await;
    serve(&disk, async |drive| {
        let written = stream(drive, &[0, 1, 3, 2, 6, 7, 5, 2].map(|number| (number, 1))).await;
        assert!(written.iter().all(Result::is_ok) && disk.state().medium_writes <= 5);
        drive.commit(ticket(1, 1)).await.unwrap();
    })
    .await;
    disk.cut_power();
    serve(&disk, async |drive| assert_pieces(drive, &[1, 2, 3, 4, 0, 6, 7, 8]).await).await;
}

#[tokio::test]
async fn a_write_is_not_taken_past_its_fence_nor_acknowledged_when_its_leader_fails() {
    let disk = formatted(0).await;
    serve(&disk, async |drive| {
        drive.put(ticket(1, 1), 0, b"first", Unstable).await.unwrap();
        let sealed = drive.order(ticket(1, 2), Action::Seal);
        let (_, written) = join(sealed, stream(drive, &[(0, 2), (1, 2), (2, 1)])).await;
        assert!(matches!(written[..], [Ok(_), Ok(_), Err(DriveError::Fenced)]), "{written:?}");

        disk.state().refuses_growth = true;
        let written = stream(drive, &[2, 3, 4].map(|number| (number, 2))).await;
        assert!(written.iter().all(|it| matches!(it, Err(DriveError::Full))), "{written:?}");
        disk.state().refuses_growth = false;
        assert_pieces(drive, &[1, 2]).await;
    })
    .await;
}
