use fanfs_control::{CommitNumber, CurrentCopy, EncodedChanges, Lineage, LogEntry, LogPosition};
use fanfs_rt::rng::{one_in, pick, within};
use tokio::time::sleep;

use super::*;
use crate::disk::memory::MemoryDisk;

const DRIVE: DriveUuid = DriveUuid([7; 16]);

fn serial(count: u64) -> Serial {
    Serial { term: Term(1), count }
}

fn entry(commit: u64, is_whole: bool, bytes: usize) -> LogEntry {
    let end = LogPosition { term: Term(1), commit: CommitNumber(commit), lineage: Lineage(1) };
    let changes = EncodedChanges(vec![commit as u8; bytes].into());
    LogEntry { format: 2, written_at: Default::default(), end, is_whole, changes }
}

async fn open(disk: &MemoryDisk) -> MetadataDirectories<MemoryDisk> {
    MetadataDirectories(vec![MetadataDirectory::open(disk.clone(), DRIVE, "/drive").await])
}

async fn append(
    directories: &MetadataDirectories<MemoryDisk>,
    copy: u64,
    after: Option<&LogEntry>,
    entry: &LogEntry,
) -> bool {
    let (copy, after) = (serial(copy), after.map(|last| last.end));
    let order = AppendEntry { drive: DRIVE, copy, after, entry: entry.clone() };
    matches!(directories.append(order, || true).await, AppendReply::Stored { .. })
}

/// Reads a copy's entries, and says whether it could be read to its end.
async fn read_all(directories: &MetadataDirectories<MemoryDisk>, copy: u64) -> (Vec<LogEntry>, bool) {
    let (mut all, mut offset) = (Vec::new(), 0);
    while let EntriesReply::Entries { entries, next, total } =
        directories.read(ReadEntries { drive: DRIVE, copy: serial(copy), offset }).await
    {
        all.extend(entries.0);
        if next == total {
            return (all, true);
        }
        offset = next;
    }
    (all, false)
}

fn on_paused_clock(test: impl Future<Output = ()>) {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(test);
}

#[test]
fn a_power_cut_keeps_every_acknowledged_entry_and_a_last_one_can_be_replaced() {
    fanfs_testkit::fuzz::rounds(40, |seed| {
        on_paused_clock(async {
            let (disk, mut model) = (MemoryDisk::new(seed), vec![entry(0, true, 10)]);
            let mut directories = open(&disk).await;
            assert!(append(&directories, 1, None, &model[0]).await);
            for commit in 1..30 {
                let replaced = if model.len() > 1 && one_in(4) { model.pop() } else { None };
                let new = entry(commit, true, pick(&[0, 100, 5000, 70_000]));
                if disk.run_for(within(0..4), append(&directories, 1, model.last(), &new)).await == Some(true)
                {
                    model.push(new);
                    continue;
                }
                disk.cut_power();
                directories = open(&disk).await;
                let (found, is_intact) = read_all(&directories, 1).await;
                assert!(is_intact && found.starts_with(&model));
                let rest = &found[model.len()..];
                assert!(rest.is_empty() || rest == [new] || rest == replaced.as_slice());
                assert_eq!(directories.0[0].held().copies[0].end, found.last().unwrap().end);
                model = found;
            }
        });
    });
}

#[test]
fn a_damaged_copy_gives_no_wrong_entry() {
    fanfs_testkit::fuzz::rounds(100, |seed| {
        on_paused_clock(async {
            let (disk, entries) = (MemoryDisk::new(seed), [1, 2, 3].map(|commit| entry(commit, true, 3000)));
            let directories = open(&disk).await;
            for (index, entry) in entries.iter().enumerate() {
                assert!(append(&directories, 1, entries[..index].last(), entry).await);
            }
            disk.tamper(&copy_name(serial(1)), |bytes| {
                *bytes = fanfs_testkit::fuzz::damaged(&bytes[..3 * 4096])
            });
            assert!(entries.starts_with(&read_all(&open(&disk).await, 1).await.0));
        });
    });
}

#[tokio::test(start_paused = true)]
async fn only_a_notice_of_another_current_copy_removes_a_whole_one() {
    let disk = MemoryDisk::new(0);
    let (directories, whole) = (open(&disk).await, entry(1, true, 10));
    assert!(
        append(&directories, 1, None, &whole).await
            && append(&directories, 2, None, &entry(1, false, 10)).await
    );
    assert!(!append(&directories, 1, Some(&entry(9, true, 0)), &whole).await);
    assert!(append(&directories, 3, None, &whole).await && disk.contents(&copy_name(serial(2))).is_none());
    for (issued, current, left) in [(5, None, &[3, 1][..]), (4, Some(3), &[3, 1]), (6, Some(3), &[3])] {
        let current = current.map(|count| CurrentCopy { id: serial(count), node: "n".repeat(255) });
        directories.post(Some(CopyNotice { issued: serial(issued), lineage: Lineage(1), current })).await;
        sleep(NOTICE_TIMEOUT).await;
        let held = open(&disk).await.0[0].held();
        assert_eq!(Vec::from_iter(held.copies.iter().map(|copy| copy.id.count)), left);
        assert_eq!(held.notice.unwrap().issued.count, issued.max(5));
    }
    directories.post(None).await;
    sleep(NOTICE_TIMEOUT).await;
    assert_eq!(open(&disk).await.0[0].held(), HeldMetadata::default());
}

#[tokio::test(start_paused = true)]
async fn an_image_that_does_not_fit_is_removed_and_the_old_copy_goes_on() {
    let disk = MemoryDisk::new(0);
    let (directories, old, page) = (open(&disk).await, entry(1, true, 10), entry(1, false, 100_000));
    assert!(append(&directories, 1, None, &old).await && append(&directories, 2, None, &page).await);
    disk.state().available_bytes = 20 << 20;
    assert!(!append(&directories, 2, Some(&page), &page).await);
    assert_eq!(disk.names_in(DIRECTORY), [copy_name(serial(1))]);

    // Its first size outlasts a restart, so that the log is still replaced in time.
    let order =
        AppendEntry { drive: DRIVE, copy: serial(1), after: Some(old.end), entry: entry(2, true, 100_000) };
    let reply = open(&disk).await.append(order, || true).await;
    assert!(
        matches!(reply, AppendReply::Stored { bytes: 100_000.., image: Some(image) } if image.bytes == 10)
    );
}
