use fanfs_layout::{Epoch, ObjectId};
use fanfs_testkit::fuzz::{cases, rounds};
use proptest::prelude::*;

use super::load::LoadError;
use super::record::PLAIN_RECORD_BYTES_MAX;
use super::*;
use crate::disk::IfMissing;
use crate::disk::memory::MemoryDisk;

const NAME: &str = "journal";
const BLOCK: usize = BLOCK_BYTES as usize;

fn shape() -> Shape {
    Shape::new(16 * BLOCK_BYTES, b"key").unwrap()
}

fn floors(epochs: impl IntoIterator<Item = u64>) -> Vec<Record> {
    epochs.into_iter().map(|epoch| Record::Floor(Epoch(epoch))).collect()
}

fn data(bytes: usize) -> Record {
    let redo = Redo::Write { offset: 0, length_before: 0, data: vec![7; bytes].into() };
    Record::Object { object: ObjectId(1), entry: Entry::default(), redo }
}

async fn new_journal() -> Journal<MemoryDisk> {
    let disk = MemoryDisk::new(0);
    let file = disk.open(NAME, IfMissing::Create).await.unwrap();
    format(&disk, &file, shape()).await.unwrap();
    let (_, end) = load(&disk, &file, shape()).await.unwrap();
    Journal::resume(disk, file, shape(), end, IntCounter::new("syncs", "Syncs.").unwrap())
}

impl Journal<MemoryDisk> {
    async fn while_writing(&self, work: impl Future) {
        tokio::select! {
            error = self.write_frames() => panic!("{error}"),
            _ = work => {}
        }
    }

    /// Writes one frame for each record.
    async fn commit(&self, records: &[Record]) {
        for record in records {
            self.append(record);
            self.while_writing(self.flush()).await;
        }
    }

    async fn reload(&self) -> Result<Vec<Record>, LoadError> {
        load(&self.disk, &self.file, self.shape).await.map(|(records, _)| records)
    }

    fn flip(&self, at: usize) {
        self.disk.tamper(NAME, |bytes| bytes[at] ^= 1);
    }
}

#[tokio::test]
async fn queued_records_share_one_sync() {
    let journal = new_journal().await;
    for record in floors(0..100).iter() {
        journal.append(record);
    }
    journal.while_writing(journal.flush()).await;
    assert_eq!(journal.syncs.get(), 1);
    assert_eq!(journal.reload().await.unwrap(), floors(0..100));
}

#[tokio::test]
async fn a_torn_tail_is_dropped_and_damage_before_it_is_refused() {
    let journal = new_journal().await;
    journal.commit(&floors(0..3)).await;
    for at in 0..frame::HEADER_BYTES + 12 {
        journal.flip(2 * BLOCK + at);
        assert_eq!(journal.reload().await.unwrap(), floors(0..2));
        journal.flip(2 * BLOCK + at);
        journal.flip(BLOCK + at);
        assert!(matches!(journal.reload().await, Err(LoadError::Damaged { offset: BLOCK_BYTES })));
        journal.flip(BLOCK + at);
    }
}

#[tokio::test(start_paused = true)]
async fn damage_to_the_last_records_of_an_idle_journal_is_refused() {
    let journal = new_journal().await;
    journal.append(&Record::Floor(Epoch(1)));
    journal.while_writing(tokio::time::sleep(10 * CONFIRM_AFTER)).await;
    assert_eq!(journal.syncs.get(), 2);
    journal.flip(0);
    assert!(matches!(journal.reload().await, Err(LoadError::Damaged { offset: 0 })));
}

#[tokio::test]
async fn frames_wrap_around_the_ring_and_earlier_laps_are_ignored() {
    let journal = new_journal().await;
    for lap in 0..8 {
        journal.write_snapshot(journal.mark(), floors([lap])).await.unwrap();
        let record = data(2 * BLOCK + lap as usize);
        journal.commit(std::slice::from_ref(&record)).await;
        assert_eq!(journal.reload().await.unwrap(), [Record::Floor(Epoch(lap)), record]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_ring_waits_for_a_snapshot_which_covers_the_queued_records() {
    let journal = new_journal().await;
    journal.commit(&floors(0..8)).await;
    assert!(!journal.takes_data(1));
    journal.append(&Record::Floor(Epoch(8)));
    journal.while_writing(tokio::time::sleep(10 * CONFIRM_AFTER)).await;
    assert_eq!(journal.reload().await.unwrap(), floors(0..8));
    journal.write_snapshot(journal.mark(), floors([100])).await.unwrap();
    journal.commit(&floors([9])).await;
    assert_eq!(journal.reload().await.unwrap(), floors([100, 9]));
}

#[tokio::test]
async fn the_older_snapshot_stands_in_only_while_the_ring_reaches_back_to_it() {
    let journal = new_journal().await;
    journal.commit(&floors(0..4)).await;
    journal.write_snapshot(journal.mark(), floors([100])).await.unwrap();
    journal.flip(shape().area_offset(Area::Second) as usize);
    assert_eq!(journal.reload().await.unwrap(), floors(0..4));
    journal.commit(&floors(4..10)).await;
    assert!(matches!(journal.reload().await, Err(LoadError::Damaged { .. })));
    journal.flip(shape().area_offset(Area::First) as usize);
    assert!(matches!(journal.reload().await, Err(LoadError::NoSnapshot)));
    journal.disk.tamper(NAME, |bytes| bytes.truncate(BLOCK));
    assert!(matches!(journal.reload().await, Err(LoadError::WrongLength { .. })));
}

#[test]
fn the_largest_plain_record_has_the_stated_size() {
    let entry = Entry { marked_not_last: Some(Epoch(1)), writer: Some(Epoch(1)), ..Entry::default() };
    let record = Record::Object { object: ObjectId(1), entry, redo: Redo::Truncate { length: 1 } };
    assert_eq!(Encoder::of(&record).len() as u64, PLAIN_RECORD_BYTES_MAX);
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(work)
}

#[test]
fn a_fuzzed_journal_is_refused_or_gives_a_prefix() {
    rounds(1, |seed| {
        proptest!(cases(seed), |(
            scribbles in prop::collection::vec((0..16usize, 0..64usize, any::<u8>()), 1..8)
        )| {
            let records = [Record::Floor(Epoch(1)), data(BLOCK), Record::Floor(Epoch(2)), data(9)];
            let loaded = block_on(async {
                let journal = new_journal().await;
                journal.commit(&records).await;
                for (block, at, value) in scribbles {
                    journal.disk.tamper(NAME, |bytes| bytes[block * BLOCK + at] = value);
                }
                journal.reload().await
            });
            prop_assert!(loaded.is_err() || records.starts_with(&loaded.unwrap()));
        });
    });
}

#[test]
fn a_fuzzed_body_under_a_good_checksum_is_refused_or_read_exactly() {
    rounds(1, |seed| {
        proptest!(cases(seed), |(
            words in prop::collection::vec(prop_oneof![9 => 0..2u32, 2 => 0..6u32, 1 => any::<u32>()], 0..40),
            sequence in prop_oneof![Just(0), any::<u64>()]
        )| {
            let mut body = Encoder::new();
            for word in &words {
                body.put(word);
            }
            let loaded = block_on(async {
                let journal = new_journal().await;
                journal.write_frame(Mark { position: 0, sequence }, body.clone()).await.unwrap();
                journal.reload().await
            });
            if let Ok(records) = loaded {
                let bytes: usize = records.iter().map(|record| Encoder::of(record).len()).sum();
                prop_assert_eq!((sequence, bytes), (0, body.len()));
            }
        });
    });
}
