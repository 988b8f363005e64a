//! The store with its locks and counters, and the loop that runs a transaction to its end.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Context;
use arc_swap::ArcSwapOption;
use crossbeam_utils::CachePadded;
use fanfs_layout::{FileId, ObjectId};
use fanfs_rt::rng::HashSet;
use fanfs_rt::watch;
use fanfs_store::{Commits, ReadError, Sequence, Store, Transaction};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Txn;
use super::damage::Damage;
use super::epochs::Epochs;
use super::ids::Ids;
use super::locks::{Locks, Wanted};
use super::new_names::NewNames;
use super::recent::RecentInodes;
use super::retry::{Pending, Retry, RetryBudget};
use crate::error::MayWait;
use crate::limits::{ANCESTORS_MAX, ServerLimits};
use crate::schema::{ACCOUNTS, COUNTERS, INODES, Inode, Key, OBJECTS, Row};

pub struct Db {
    store: Arc<Store>,
    commits: Commits,
    pub(super) locks: Locks,
    /// The counters are kept apart from the other fields, which every transaction reads.
    pub(super) ids: CachePadded<Ids>,
    pub(super) epochs: CachePadded<Epochs>,
    pub(super) new_names: NewNames,
    pub(super) recent_inodes: RecentInodes,
    damage: Damage,
    tree_version: AtomicU64,
    /// The inodes, objects and accounts that have changed since [`Db::watch_changes`].
    changed: ArcSwapOption<Mutex<HashSet<Key>>>,
    /// Changes whenever an operation that had to wait may be able to go on.
    progress: watch::Sender<()>,
}

/// What a transaction keeps between its runs. Most run once, and so it is boxed and made only when it is needed.
struct Reruns<'a> {
    /// The rows that void runs have missed or fetched.
    rows: Transaction<'a>,
    wanted: Wanted,
    missed_ancestor: Option<FileId>,
    budget: RetryBudget<'a>,
}

impl Db {
    pub async fn open(store: impl Into<Arc<Store>>, limits: &ServerLimits) -> anyhow::Result<Self> {
        Self::with_locks(store, limits, Locks::new(None)).await
    }

    pub(super) async fn with_locks(
        store: impl Into<Arc<Store>>,
        limits: &ServerLimits,
        locks: Locks,
    ) -> anyhow::Result<Self> {
        let store = store.into();
        let row = COUNTERS.at(());
        let counters = store
            .get(row.key())
            .await?
            .map(|value| row.decode(value))
            .transpose()
            .context("the volume's counters are damaged")?;
        let ids = Ids::new(counters.unwrap_or_default());
        Ok(Self {
            commits: store.commits(),
            store,
            locks,
            new_names: NewNames::new(limits.name_filter_words, ids.last_file()),
            ids: ids.into(),
            epochs: CachePadded::default(),
            recent_inodes: RecentInodes::new(limits.recent_inodes),
            damage: Damage::default(),
            tree_version: AtomicU64::new(0),
            changed: ArcSwapOption::empty(),
            progress: watch::Sender::new(()),
        })
    }

    /// Gives the store itself, for backups and its copy, which deal in rows of any table.
    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn commits(&self) -> &Commits {
        &self.commits
    }

    pub fn ids(&self) -> &Ids {
        &self.ids
    }

    pub fn epochs(&self) -> &Epochs {
        &self.epochs
    }

    pub fn damage(&self) -> &Damage {
        &self.damage
    }

    /// Gives the time by a clock that skips outages of the database. Compare it only with itself.
    pub fn now(&self) -> Instant {
        self.commits.leader_lease().now()
    }

    pub fn note_progress(&self) {
        if self.progress.receiver_count() > 0 {
            self.progress.send_replace(());
        }
    }

    pub fn retry_budget(&self) -> RetryBudget<'_> {
        RetryBudget::new(&self.progress)
    }

    pub(super) fn tree_version(&self) -> u64 {
        self.tree_version.load(Ordering::Acquire)
    }

    pub(super) fn note_tree_reshaped(&self) {
        self.tree_version.fetch_add(1, Ordering::AcqRel);
    }

    /// Begins or ends noting which inodes, objects and accounts change, for a check that counts them over many
    /// transactions. A transaction that is under way may be missed, unless the caller runs alone.
    pub fn watch_changes(&self, is_on: bool) {
        self.changed.store(is_on.then(Arc::default));
    }

    pub fn has_changed<V>(&self, row: &Row<V>) -> bool {
        self.changed.load().as_ref().is_some_and(|changed| changed.lock().contains(row.key()))
    }

    /// Notes what a commit changes. `objects` includes those whose references have only moved, and so look the same.
    pub(super) fn note_changed(&self, rows: &Transaction, objects: impl Iterator<Item = ObjectId>) {
        if let Some(changed) = &*self.changed.load() {
            let (inodes, accounts) = (INODES.all(), ACCOUNTS.all());
            let staged = rows.staged(inodes.prefix()).chain(rows.staged(accounts.prefix()));
            let mut changed = changed.lock();
            changed.extend(staged.map(|(key, _)| Key::from(key)));
            changed.extend(objects.map(|id| OBJECTS.at(id).key().clone()));
        }
        if !self.damage.is_empty() {
            for (key, _) in rows.staged(&[]) {
                self.damage.forget(key);
            }
        }
    }

    /// Gives the inode as [`Txn::peek_inode`] would, if this thread has it decoded. That needs no transaction.
    pub fn peek_recent_inode(&self, id: FileId) -> Option<Arc<Inode>> {
        self.recent_inodes.get(id, self.recent_inodes.change_count(id)).map(|(inode, _)| inode)
    }

    /// Runs `body` as a transaction, and again after [`FsError::Wait`] for as long as `retry` says.
    pub async fn run<'a, T, E: MayWait>(
        &'a self,
        retry: Retry,
        mut body: impl FnMut(&mut Txn<'a>) -> Result<T, E>,
    ) -> Pending<'a, Result<T, E>> {
        let (mut reruns, mut dependency) = (None, Sequence::default());
        loop {
            // The waits are boxed, so that they do not enlarge the future of every call.
            let Some(outcome) = self.run_once(&mut reruns, &mut dependency, &mut body) else {
                Box::pin(self.prepare_rerun(self.reruns(&mut reruns))).await;
                continue;
            };
            if retry == Retry::Never
                || !outcome.as_ref().is_err_and(MayWait::is_wait)
                || !Box::pin(self.reruns(&mut reruns).budget.wait()).await && retry == Retry::Briefly
            {
                return Pending::new(outcome, dependency, &self.commits);
            }
        }
    }

    fn reruns<'a, 'r>(&'a self, reruns: &'r mut Option<Box<Reruns<'a>>>) -> &'r mut Reruns<'a> {
        reruns.get_or_insert_with(|| {
            let (rows, budget) = (self.store.begin(), self.retry_budget());
            Box::new(Reruns { rows, wanted: Wanted::default(), missed_ancestor: None, budget })
        })
    }

    async fn prepare_rerun(&self, reruns: &mut Reruns<'_>) {
        fetch(&mut reruns.rows, reruns.missed_ancestor).await;
        self.locks.queue(&mut reruns.wanted).await;
    }

    /// Gives the body's outcome, unless the run is void.
    fn run_once<'a, T, E: MayWait>(
        &'a self,
        reruns: &mut Option<Box<Reruns<'a>>>,
        dependency: &mut Sequence,
        body: &mut impl FnMut(&mut Txn<'a>) -> Result<T, E>,
    ) -> Option<Result<T, E>> {
        let mut txn = Txn::new(self);
        match reruns {
            None => txn.held.begin(&Wanted::default()),
            Some(reruns) => {
                // What has been fetched keeps every later change in memory. So it goes with a run that is not void,
                // and outlasts no wait.
                std::mem::swap(&mut txn.rows, &mut reruns.rows);
                txn.held.begin(&reruns.wanted);
            }
        }
        let outcome = body(&mut txn);
        let will_commit = txn.will_commit(&outcome);
        let sequence = self.end_run(&mut txn, will_commit, reruns)?;
        *dependency = sequence.max(*dependency);
        Some(outcome)
    }

    /// Gives the commit on which the run's outcome rests, unless the run is void.
    fn end_run<'a>(
        &'a self,
        txn: &mut Txn<'a>,
        will_commit: bool,
        reruns: &mut Option<Box<Reruns<'a>>>,
    ) -> Option<Sequence> {
        self.locks.interleave();
        let sequence = if will_commit { txn.commit() } else { txn.rows.roll_back() };
        if let Some(first) = txn.first_epoch {
            self.epochs.close(first);
        }
        if txn.must_restart {
            let reruns = self.reruns(reruns);
            txn.held.note_refusals(&mut reruns.wanted);
            reruns.missed_ancestor = txn.missed_ancestor;
            std::mem::swap(&mut txn.rows, &mut reruns.rows);
        }
        txn.held.release();
        // Under the locks, the committer's thread could take the core from their holder.
        txn.rows.wake_committer();
        (!txn.must_restart).then_some(sequence)
    }
}

/// Fetches what a run has missed. If that was an ancestor, all above it are fetched too, since a run for each would
/// take time by the square of the depth.
async fn fetch(rows: &mut Transaction<'_>, mut ancestor: Option<FileId>) {
    if rows.has_missed() {
        rows.fetch().await;
    }
    for _ in 0..ANCESTORS_MAX {
        let Some(row) = ancestor.map(|id| INODES.at(id)) else { break };
        let mut value = rows.get_among_neighbours(row.key());
        if matches!(value, Err(ReadError::Miss)) {
            rows.fetch().await;
            value = rows.get_among_neighbours(row.key());
        }
        ancestor = value.ok().flatten().and_then(|value| row.decode(value).ok()?.parent());
    }
}
