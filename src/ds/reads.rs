//! Tells the metadata server what clients read, which it cannot see: they cache their layouts.
//!
//! An object's first read is reported at once. Further ones count again after a pause that grows with the
//! number of objects in use, so that a large data set costs the metadata server no more than a small one.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use fanfs_control::Link;
use fanfs_control::policy::{READS_PER_REPORT_MAX, Read, Reads, TimedRead};
use fanfs_layout::{DataHandle, Rights};
use fanfs_rt::rng::HashSet;
use fanfs_xdr::List;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::clock::{ClusterClock, timestamp};

const REPORT_INTERVAL: Duration = Duration::from_millis(250);
const PAUSE_PER_OBJECT: Duration = Duration::from_millis(1);
/// The most reads that are remembered as seen. It also bounds the pause, to about a minute.
const SEEN_MAX: usize = 1 << 16;
/// The most reads that await a report, which take 8 MiB. While the metadata server is this far behind, reads go
/// uncounted.
const UNREPORTED_MAX: usize = 1 << 18;
const SLOT_BITS: u32 = 12;

pub struct ReadLog {
    clock: Arc<ClusterClock>,
    /// A cache of some of `seen`. Most READs find theirs here, and so take no lock.
    slots: Box<[Slot]>,
    lists: Mutex<Lists>,
}

#[derive(Default)]
struct Slot {
    hash: AtomicU64,
    read_at: AtomicI64,
}

#[derive(Default)]
struct Lists {
    seen: HashSet<Read>,
    unreported: Vec<Read>,
}

impl ReadLog {
    pub fn new(clock: Arc<ClusterClock>) -> Self {
        Self { clock, slots: (0..1 << SLOT_BITS).map(|_| Slot::default()).collect(), lists: Mutex::default() }
    }

    pub fn note(&self, handle: &DataHandle) {
        if !handle.rights.contains(Rights::FORWARDED) {
            self.add(Read { file: handle.file, object: handle.object, drive: handle.drive });
        }
    }

    fn slot(&self, read: Read) -> (&Slot, u64) {
        let words = [read.file.0, read.object.map_or(0, |object| object.0), read.drive.0.into()];
        let mix = |hash: u64, word: u64| (hash.rotate_left(26) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let hash = words.into_iter().fold(0, mix);
        (&self.slots[(hash >> (u64::BITS - SLOT_BITS)) as usize], hash)
    }

    fn add(&self, read: Read) {
        let (slot, hash) = self.slot(read);
        slot.read_at.store(self.clock.now_nanoseconds(), Relaxed);
        if slot.hash.load(Relaxed) == hash {
            return;
        }
        let lists = &mut *self.lists.lock();
        if lists.unreported.len() < UNREPORTED_MAX {
            if lists.seen.len() == SEEN_MAX {
                self.forget(lists);
            }
            slot.hash.store(hash, Relaxed);
            if lists.seen.insert(read) {
                lists.unreported.push(read);
            }
        }
    }

    fn forget(&self, lists: &mut Lists) {
        lists.seen.clear();
        for slot in self.slots.iter() {
            slot.hash.store(0, Relaxed);
        }
    }

    /// Takes the reads that have not been reported. The present pause began at `paused_at`.
    fn take(&self, paused_at: &mut Instant) -> Vec<TimedRead> {
        let lists = &mut *self.lists.lock();
        if paused_at.elapsed() >= PAUSE_PER_OBJECT * lists.seen.len() as u32 {
            *paused_at = Instant::now();
            if !lists.seen.is_empty() {
                self.forget(lists);
            }
        }
        // Another object in the same slot can only make the time later, and no later than now.
        let timed = |read| TimedRead { read, at: timestamp(self.slot(read).0.read_at.load(Relaxed)) };
        std::mem::take(&mut lists.unreported).into_iter().map(timed).collect()
    }

    /// Reports reads for as long as the link is in use. What is lost with it, the next READ reports again.
    pub async fn report(&self, link: &Link) -> Infallible {
        let mut paused_at = Instant::now();
        loop {
            sleep(REPORT_INTERVAL).await;
            for reads in self.take(&mut paused_at).chunks(READS_PER_REPORT_MAX) {
                let _ = link.call(&Reads(List(reads.to_vec()))).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use fanfs_layout::{DriveId, FileId, ObjectId};

    use super::*;

    fn read(number: usize) -> Read {
        Read { file: FileId(7), object: Some(ObjectId(number as u64)), drive: DriveId(1) }
    }

    #[tokio::test(start_paused = true)]
    async fn each_object_is_reported_at_once_and_a_large_set_is_repeated_slowly() {
        let (log, mut paused_at, mut counts) = (ReadLog::new(Arc::default()), Instant::now(), Vec::new());
        for _ in 0..6 {
            for number in 0..20_000 {
                log.add(read(number % 10_000));
            }
            sleep(Duration::from_secs(4)).await;
            counts.push(log.take(&mut paused_at).len());
        }
        assert_eq!(counts, [10_000, 0, 0, 10_000, 0, 0]);
    }

    #[tokio::test]
    async fn a_report_has_the_time_of_the_last_read() {
        let log = ReadLog::new(Arc::default());
        log.add(read(1));
        let before = log.clock.now();
        log.add(read(1));
        let after = log.clock.now();
        let reads = log.take(&mut Instant::now());
        assert!(reads.len() == 1 && (before..=after).contains(&reads[0].at), "{reads:?}");
    }

    #[test]
    fn the_log_is_bounded() {
        let log = ReadLog::new(Arc::default());
        for number in 0..UNREPORTED_MAX + 9 {
            log.add(read(number));
        }
        let lists = log.lists.lock();
        assert!(lists.unreported.len() == UNREPORTED_MAX && lists.seen.len() <= SEEN_MAX);
    }
}
