//! Who makes a server work. It is recorded only while the metadata server keeps collecting it, for `fanfs top`.
//!
//! At other times a call pays for one load of a flag.

use std::net::{IpAddr, SocketAddr};
use std::ops::AddAssign;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;
use fanfs_xdr::{List, xdr_struct};
use parking_lot::Mutex;
use tokio::time::Instant;

/// How long recording goes on after a collection.
pub const RECORDING_TIME: Duration = Duration::from_secs(5);
/// The most charges that a collection may ask for. It gets at most twice as many.
pub const CHARGES_MAX: usize = 2048;
const SHARDS: usize = 16;
/// The most charges in a shard, which take about 300 KiB. A shard that reaches it is thinned to half or less.
const CHARGES_PER_SHARD_MAX: usize = 4096;
/// The payload that a call counts for when charges are thinned.
const CALL_WEIGHT_BYTES: u64 = 64 << 10;

xdr_struct! {
    #[derive(Copy, Hash, PartialOrd, Ord)]
    pub struct Source {
        pub client: IpAddr,
        /// The caller's uid, which a data server is not told.
        pub user: Option<u32>,
        pub file: Option<FileId>,
    }

    #[derive(Copy, Default)]
    pub struct Usage {
        pub calls: u64,
        pub read_bytes: u64,
        pub write_bytes: u64,
        /// The time from each call's arrival until its reply was ready, added up.
        pub microseconds: u64,
    }

    #[derive(Copy)]
    pub struct Charge {
        pub source: Source,
        pub usage: Usage,
    }

    /// Takes what has been recorded, thinned to about this many charges, and keeps the recording going.
    pub struct CollectUsage(pub u32);
}

pub type Charges = List<Charge, { 2 * CHARGES_MAX }>;

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.read_bytes = self.read_bytes.saturating_add(other.read_bytes);
        self.write_bytes = self.write_bytes.saturating_add(other.write_bytes);
        self.microseconds = self.microseconds.saturating_add(other.microseconds);
    }
}

impl Usage {
    fn weight(&self) -> u64 {
        self.calls * CALL_WEIGHT_BYTES + self.read_bytes + self.write_bytes
    }
}

/// Thins charges to at most twice `count` with the same sum. A heavy one stays as it is. Light ones are added up in
/// runs, and a run goes to the one that completes it, which is each by its weight: so every user and directory keeps
/// about its share of a million small files. Unless clients outnumber `count`, each keeps exactly its own.
fn thin(charges: HashMap<Source, Usage>, count: usize) -> Vec<Charge> {
    let mut charges: Vec<_> = charges.into_iter().map(|(source, usage)| Charge { source, usage }).collect();
    if charges.len() <= count {
        return charges;
    }
    charges.sort_unstable_by_key(|charge| charge.source);
    let heavy = charges.iter().map(|charge| charge.usage.weight()).sum::<u64>().div_ceil(count as u64);
    let same_client = |a: &Charge, b: &Charge| a.source.client == b.source.client;
    let keeps_clients = charges.chunk_by(same_client).count() <= count;
    let mut kept = Vec::new();
    for group in charges.chunk_by(|a, b| !keeps_clients || same_client(a, b)) {
        let mut run: Option<Charge> = None;
        for mut charge in group.iter().copied() {
            if charge.usage.weight() < heavy {
                charge.usage += run.take().map(|run| run.usage).unwrap_or_default();
            }
            if charge.usage.weight() < heavy { run = Some(charge) } else { kept.push(charge) }
        }
        kept.extend(run);
    }
    kept
}

#[derive(Default)]
struct Shard {
    charges: HashMap<Source, Usage>,
    until: Option<Instant>,
}

#[derive(Default)]
pub struct Recorder {
    is_on: AtomicBool,
    /// The charges, divided by connection so that cores seldom meet.
    shards: [Mutex<Shard>; SHARDS],
}

impl Recorder {
    pub fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Relaxed)
    }

    /// Begins the sample of a call from `peer`.
    #[inline]
    pub fn open(self: &Arc<Self>, peer: SocketAddr, file: Option<FileId>) -> UsageSample {
        UsageSample(self.is_on().then(|| {
            let source = Source { client: peer.ip(), user: None, file };
            let charge = Charge { source, usage: Usage { calls: 1, ..Usage::default() } };
            Box::new(Running { recorder: self.clone(), port: peer.port(), began: Instant::now(), charge })
        }))
    }

    fn record(&self, port: u16, Charge { source, usage }: Charge, now: Instant) {
        let mut shard = self.shards[usize::from(port) % SHARDS].lock();
        if shard.until.is_none_or(|until| now > until) {
            drop(shard);
            self.is_on.store(false, Ordering::Relaxed);
            for shard in &self.shards {
                *shard.lock() = Shard::default();
            }
            return;
        }
        *shard.charges.entry(source).or_default() += usage;
        if shard.charges.len() >= CHARGES_PER_SHARD_MAX {
            let kept = thin(std::mem::take(&mut shard.charges), CHARGES_PER_SHARD_MAX / 4);
            shard.charges.extend(kept.into_iter().map(|charge| (charge.source, charge.usage)));
        }
    }

    pub fn collect(&self, CollectUsage(count): CollectUsage) -> Charges {
        let (now, mut all) = (Instant::now(), HashMap::<Source, Usage>::default());
        for shard in &self.shards {
            let fresh = Shard { until: Some(now + RECORDING_TIME), ..Shard::default() };
            let Shard { charges, until } = std::mem::replace(&mut *shard.lock(), fresh);
            if until.is_some_and(|until| now <= until) {
                for (source, usage) in charges {
                    *all.entry(source).or_default() += usage;
                }
            }
        }
        self.is_on.store(true, Ordering::Relaxed);
        List(thin(all, (count as usize).clamp(1, CHARGES_MAX)))
    }
}

struct Running {
    recorder: Arc<Recorder>,
    port: u16,
    began: Instant,
    charge: Charge,
}

/// The usage of one call, which is recorded when this is dropped. The default one records nothing.
#[derive(Default)]
pub struct UsageSample(Option<Box<Running>>);

impl UsageSample {
    #[inline]
    fn amend(&mut self, change: impl FnOnce(&mut Charge)) {
        if let Some(running) = &mut self.0 {
            change(&mut running.charge);
        }
    }

    pub fn attribute(&mut self, user: Option<u32>, file: Option<FileId>) {
        self.amend(|charge| (charge.source.user, charge.source.file) = (user, file));
    }

    pub fn read(&mut self, bytes: u64) {
        self.amend(|charge| charge.usage.read_bytes += bytes);
    }

    pub fn wrote(&mut self, bytes: u64) {
        self.amend(|charge| charge.usage.write_bytes += bytes);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let now = Instant::now();
        self.charge.usage.microseconds = (now - self.began).as_micros() as u64;
        self.recorder.record(self.port, self.charge, now);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn peer(host: u8) -> SocketAddr {
        ([10, 0, 0, host], 700).into()
    }

    fn sum<'a>(charges: impl IntoIterator<Item = &'a Charge>, chosen: impl Fn(&Source) -> bool) -> Usage {
        let mut sum = Usage::default();
        charges.into_iter().filter(|charge| chosen(&charge.source)).for_each(|charge| sum += charge.usage);
        sum
    }

    #[tokio::test(start_paused = true)]
    async fn calls_are_recorded_only_while_somebody_collects() {
        let recorder = Arc::new(Recorder::default());
        recorder.open(peer(1), None).read(7);
        assert_eq!(recorder.collect(CollectUsage(9)).0, []);

        let mut sample = recorder.open(peer(1), Some(FileId(3)));
        tokio::time::sleep(Duration::from_millis(2)).await;
        sample.wrote(5);
        drop(sample);
        let source = Source { client: peer(1).ip(), user: None, file: Some(FileId(3)) };
        let usage = Usage { calls: 1, read_bytes: 0, write_bytes: 5, microseconds: 2000 };
        assert_eq!(recorder.collect(CollectUsage(9)).0, [Charge { source, usage }]);

        recorder.open(peer(1), None).read(7);
        tokio::time::sleep(2 * RECORDING_TIME).await;
        recorder.open(peer(1), None).read(7);
        assert!(!recorder.is_on());
        assert_eq!(recorder.collect(CollectUsage(9)).0, []);
    }

    #[tokio::test(start_paused = true)]
    async fn many_small_files_keep_their_shares_in_bounded_space() {
        let recorder = Arc::new(Recorder::default());
        recorder.collect(CollectUsage(1));
        let is_rare = |file: u64| blake3::hash(&file.to_le_bytes()).as_bytes()[0] < 64;
        for file in 0..40_000 {
            recorder.open(peer(1), Some(FileId(file))).read(1000);
            assert!(recorder.shards[700 % SHARDS].lock().charges.len() < CHARGES_PER_SHARD_MAX);
        }
        let charges = recorder.collect(CollectUsage(1000));
        assert_eq!(sum(charges.iter(), |_| true).read_bytes, 40_000_000);
        let rare = sum(charges.iter(), |source| is_rare(source.file.unwrap().0)).calls;
        assert!((8000..12_000).contains(&rare), "{rare}");
    }

    proptest! {
        #[test]
        fn thinning_keeps_the_sums(
            calls in proptest::collection::vec((0..12u8, 0..50u64, 1..9u64, 0..3_000_000u64), 0..200),
            count in 1..20usize,
        ) {
            let mut table = HashMap::<Source, Usage>::default();
            for (host, file, calls, read_bytes) in calls {
                let source = Source { client: peer(host).ip(), user: None, file: Some(FileId(file)) };
                *table.entry(source).or_default() += Usage { calls, read_bytes, write_bytes: 1, microseconds: 2 };
            }
            let (all, kept) = (thin(table.clone(), usize::MAX), thin(table, count));
            prop_assert!(kept.len() <= 2 * count);
            prop_assert_eq!(sum(&kept, |_| true), sum(&all, |_| true));
            for host in (0..12).filter(|_| count >= 12) {
                let own = |source: &Source| source.client == peer(host).ip();
                prop_assert_eq!(sum(&kept, own), sum(&all, own));
            }
        }
    }
}
