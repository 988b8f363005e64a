//! The latest commits of an embedded store, kept until a copy on another node has them.
//!
//! A commit enters the log before the engine gets it, so both syncs run at once. While a copy is required, the commit is
//! acknowledged only when both are done, and the next does not begin before. So after a crash the copy is at most one
//! commit ahead of the store, and it is behind only if that commit had not left this machine.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use fanfs_control::{CommitNumber, ENTRY_BYTES_MAX, EncodedChanges, LogEntry, LogPosition};
use fanfs_rt::clock;
use fanfs_xdr::Encoder;

use super::commits::{Commits, Receipt};
use super::engine::{Change, Engine};
use super::{FORMAT_VERSION, Store, StoreError, key_after};

/// A copy that falls further behind is made anew.
const KEPT_BYTES_MAX: usize = 32 << 20;
/// What a kept commit costs beside its changes.
const COMMIT_OVERHEAD_BYTES: usize = 96;
/// The commits in one entry, unless one alone is larger.
const BATCH_BYTES_MAX: usize = 4 << 20;
/// The image's rows in one entry, about.
const PAGE_BYTES: usize = 256 << 10;
const SCAN_ROWS: usize = 16;
const COMMIT_BYTES_MAX: usize = ENTRY_BYTES_MAX - PAGE_BYTES - (2 << 20);

fn encode(out: &mut Encoder, key: &[u8], value: &Option<Bytes>) {
    out.opaque(key).put(value);
}

pub(super) fn encode_all(changes: &[&Change]) -> Bytes {
    let mut out = Encoder::with_capacity(changes.iter().map(|change| change.bytes() + 20).sum());
    changes.iter().for_each(|change| encode(&mut out, &change.key, &change.value));
    out.into_bytes()
}

/// The log's state, which has no I/O. It lives under the lock of the queue of commits.
pub(super) struct Log {
    begun: CommitNumber,
    stored: CommitNumber,
    copied: CommitNumber,
    is_copy_required: bool,
    /// Stored commits that wait for the copy, oldest first.
    held: VecDeque<(CommitNumber, Receipt)>,
    is_keeping: bool,
    /// The changes of the commits up to `begun`.
    kept: VecDeque<Bytes>,
    kept_bytes: usize,
}

impl Log {
    pub(super) fn new(last: CommitNumber) -> Self {
        Self {
            begun: last,
            stored: last,
            copied: last,
            is_copy_required: false,
            held: VecDeque::new(),
            is_keeping: true,
            kept: VecDeque::new(),
            kept_bytes: 0,
        }
    }

    pub(super) fn is_keeping(&self) -> bool {
        self.is_keeping
    }

    pub(super) fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Begins the entry of a commit. A commit that is not given, or is too large for an entry, leaves a gap that only a
    /// new image bridges.
    pub(super) fn begin(&mut self, changes: Option<Bytes>) {
        self.begun.0 += 1;
        match changes.filter(|changes| changes.len() <= COMMIT_BYTES_MAX) {
            Some(changes) => {
                self.kept_bytes += changes.len() + COMMIT_OVERHEAD_BYTES;
                self.kept.push_back(changes);
                self.trim(|log| log.kept_bytes > KEPT_BYTES_MAX);
            }
            None => self.trim(|_| true),
        }
    }

    pub(super) fn note_stored(&mut self, receipt: Receipt) {
        self.stored.0 += 1;
        self.held.push_back((self.stored, receipt));
    }

    /// The oldest commit that need not be held any longer.
    pub(super) fn release(&mut self) -> Option<Receipt> {
        let is_due = |(number, _): &mut (_, _)| !self.is_copy_required || *number <= self.copied;
        self.held.pop_front_if(is_due).map(|(_, receipt)| receipt)
    }

    fn trim(&mut self, is_needless: impl Fn(&Self) -> bool) {
        while is_needless(self)
            && let Some(oldest) = self.kept.pop_front()
        {
            self.kept_bytes -= oldest.len() + COMMIT_OVERHEAD_BYTES;
        }
    }

    /// The last commit before those that are kept.
    fn base(&self) -> CommitNumber {
        CommitNumber(self.begun.0 - self.kept.len() as u64)
    }

    fn continues(&self, end: CommitNumber) -> bool {
        (self.base()..=self.begun).contains(&end)
    }

    /// The commits after `end` that fit in one entry, and whether they reach the last that has begun.
    fn commits_after(&self, end: CommitNumber) -> Option<(Vec<Bytes>, bool)> {
        if !self.continues(end) {
            return None;
        }
        let (mut commits, mut bytes) = (Vec::new(), 0);
        for changes in self.kept.range((end.0 - self.base().0) as usize..) {
            bytes += changes.len();
            if !commits.is_empty() && bytes > BATCH_BYTES_MAX {
                return Some((commits, false));
            }
            commits.push(changes.clone());
        }
        Some((commits, true))
    }
}

/// Consecutive commits, on their way to a copy.
pub struct Batch {
    pub end: CommitNumber,
    /// No later commit had begun when it was taken.
    pub is_latest: bool,
    changes: Encoder,
}

impl Batch {
    pub fn into_entry(self, end: LogPosition, is_whole: bool) -> LogEntry {
        let changes = EncodedChanges(self.changes.into_bytes());
        LogEntry { format: FORMAT_VERSION, written_at: clock::now(), end, is_whole, changes }
    }
}

/// A walk over the engine's rows, which goes on while they change. The commits that go with its pages make up for that.
pub enum Image {
    /// The walk is at this key, the first that it has not passed.
    Walking(Vec<u8>),
    /// The walk saw nothing of commits after this one.
    Walked(CommitNumber),
}

impl Image {
    pub fn is_whole_at(&self, end: CommitNumber) -> bool {
        matches!(*self, Self::Walked(last) if last <= end)
    }
}

/// The log, for whoever ships it.
#[derive(Clone)]
pub struct CommitLog {
    commits: Commits,
    engine: Arc<dyn Engine>,
}

impl Store {
    /// Begins the log, unless the engine has replicas of its own. This must come before the first change.
    pub fn begin_log(&self) -> Option<CommitLog> {
        self.commits.begin_log(Log::new(self.engine.last_commit()?));
        Some(CommitLog { commits: self.commits.clone(), engine: self.engine.clone() })
    }
}

impl CommitLog {
    /// The last commit that has begun.
    pub fn last(&self) -> CommitNumber {
        self.commits.with_log(|log| log.begun)
    }

    /// Has commits wait for [`Self::note_copied`] from now on. Gives the last one that may not have waited.
    pub fn require_copy(&self) -> CommitNumber {
        self.commits.with_log(|log| {
            log.is_copy_required = true;
            log.begun
        })
    }

    pub fn waive_copy(&self) {
        self.commits.with_log(|log| log.is_copy_required = false);
    }

    pub fn is_copy_required(&self) -> bool {
        self.commits.with_log(|log| log.is_copy_required)
    }

    pub fn note_copied(&self, end: CommitNumber) {
        self.commits.with_log(|log| log.copied = log.copied.max(end));
    }

    /// The commit that waits for the copy.
    pub fn held(&self) -> Option<CommitNumber> {
        self.commits.with_log(|log| log.held.front().map(|(number, _)| *number))
    }

    /// Whether the log has every commit after `end`.
    pub fn continues(&self, end: CommitNumber) -> bool {
        self.commits.with_log(|log| log.continues(end))
    }

    /// Drops the commits up to `end`. With `None` it drops all, and keeps no more.
    pub fn keep_after(&self, end: Option<CommitNumber>) {
        self.commits.with_log(|log| {
            log.is_keeping = end.is_some();
            log.trim(|log| end.is_none_or(|end| log.base() < end));
        });
    }

    /// Gives a new walk, and the commit after which its copy needs the log.
    pub fn begin_image(&self) -> (Image, CommitNumber) {
        self.commits.with_log(|log| {
            log.is_keeping = true;
            (Image::Walking(Vec::new()), log.begun)
        })
    }

    /// Returns once a commit after `end` has begun.
    pub async fn passes(&self, end: CommitNumber) {
        self.commits.await_log(|log| log.begun > end).await;
    }

    /// Gives what a copy that ends at `end` needs next: the commits since, if any, and the image's next page.
    pub async fn next_batch(&self, end: CommitNumber, image: &mut Image) -> Result<Batch, StoreError> {
        let (commits, is_latest) =
            self.commits.with_log(|log| log.commits_after(end)).ok_or(StoreError::CopyBehind)?;
        // They are copied outside the queue's lock, which every transaction needs for its commit.
        let mut batch =
            Batch { end: CommitNumber(end.0 + commits.len() as u64), is_latest, changes: Encoder::new() };
        for changes in commits {
            batch.changes.raw(&changes);
        }
        let Image::Walking(from) = image else { return Ok(batch) };
        // The page follows the commits in the copy, so it must not be older than they are.
        self.commits.await_log(|log| log.stored >= batch.end).await;
        let full_at = batch.changes.len() + PAGE_BYTES;
        while batch.changes.len() < full_at {
            let rows = self.engine.scan(b"", from, SCAN_ROWS)?;
            let next = rows.get(SCAN_ROWS - 1).map(|(last, _)| key_after(last));
            rows.into_iter().for_each(|(key, value)| encode(&mut batch.changes, &key, &Some(value)));
            let Some(next) = next else {
                *image = Image::Walked(self.last());
                break;
            };
            *from = next;
        }
        Ok(batch)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::MemoryDisk;

    #[test]
    fn a_required_copy_holds_the_reply_and_the_next_commit() {
        let store = MemoryDisk::default().open_manual();
        let (log, commits) = (store.begin_log().unwrap(), store.commits());
        let commit = || {
            let sequence = store.put_now(b"key", "value".into());
            store.commit_queued();
            sequence
        };
        log.require_copy();
        let first = commit();
        assert!(commits.durable(first).now_or_never().is_none());
        assert!(commits.turn().now_or_never().is_none());
        log.note_copied(log.last());
        assert!(commits.durable(first).now_or_never().and(commits.turn().now_or_never()).is_some());

        let second = commit();
        assert!(commits.durable(second).now_or_never().is_none());
        log.waive_copy();
        assert!(commits.durable(second).now_or_never().is_some());
    }

    #[tokio::test]
    async fn a_copy_equals_the_store_whenever_it_says_that_it_is_whole() {
        for seed in 0..8 {
            let (mut random, disk) = (StdRng::seed_from_u64(seed), MemoryDisk::default());
            let (store, copy) = (disk.open_manual(), Store::in_memory());
            let (log, committer) = (store.begin_log().unwrap(), store.committer());
            let mut churn = |store: &Store, count| {
                for _ in 0..count {
                    let key = (1 << 12 | random.random_range(0..1500_u16)).to_be_bytes();
                    match random.random_bool(0.7) {
                        true => store.put_now(&key, vec![random.random(); 1000].into()),
                        false => store.delete_now(&key),
                    };
                }
            };
            for _ in 0..4 {
                churn(&store, 500);
                store.commit_queued();
            }
            let ((mut image, mut end), mut whole_count) = (log.begin_image(), 0);
            for round in 0..12 {
                churn(&store, 50);
                committer.begin_group();
                // The batch is taken before the engine has its commit, and in some rounds the next comes before the page.
                let finish = async {
                    tokio::task::yield_now().await;
                    committer.finish_group();
                    if round % 3 != 2 {
                        churn(&store, 50);
                        store.commit_queued();
                    }
                };
                let (batch, ()) = tokio::join!(biased; log.next_batch(end, &mut image), finish);
                let batch = batch.unwrap();
                end = batch.end;
                copy.import(&EncodedChanges(batch.changes.into_bytes()).decode_all().unwrap()).await.unwrap();
                if image.is_whole_at(end) && end == log.last() {
                    assert!(copy.all_rows() == store.all_rows());
                    whole_count += 1;
                }
            }
            assert!(whole_count >= 2, "it was compared {whole_count} times");
        }
    }

    #[tokio::test]
    async fn a_copy_that_falls_too_far_behind_cannot_go_on() {
        let store = Store::in_memory();
        let log = store.begin_log().unwrap();
        let (mut image, start) = log.begin_image();
        for _ in 0..=KEPT_BYTES_MAX / 100_000 {
            assert!(log.continues(start));
            store.put_now(b"key", vec![0; 100_000].into());
        }
        assert!(matches!(log.next_batch(start, &mut image).await, Err(StoreError::CopyBehind)));
    }
}
