//! The store with its locks and counters, and the loop that runs a transaction to its end.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Context;
use arc_swap::ArcSwapOption;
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
use crate::schema::{ACCOUNTS, COUNTERS, INODES, Key, OBJECTS, Row};

pub struct Db {
    store: Arc<Store>,
    commits: Commits,
    locks: Locks,
    pub(super) ids: Ids,
    pub(super) epochs: Epochs,
    pub(super) new_names: NewNames,
    pub(super) recent_inodes: RecentInodes,
    damage: Damage,
    tree_version: AtomicU64,
    /// The inodes, objects and accounts that have changed since [`Db::watch_changes`].
    changed: ArcSwapOption<Mutex<HashSet<Key>>>,
    /// Changes whenever an operation that had to wait may be able to go on.
    progress: watch::Sender<()>,
}

/// How one run of a body has ended.
enum Run<T> {
    Ended(T, Sequence),
    Void { missed_ancestor: Option<FileId> },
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
            ids,
            epochs: Epochs::default(),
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

    /// Runs `body` as a transaction, and again after [`FsError::Wait`] for as long as `retry` says.
    pub async fn run<'a, T, E: MayWait>(
        &'a self,
        retry: Retry,
        mut body: impl FnMut(&mut Txn<'a>) -> Result<T, E>,
    ) -> Pending<'a, Result<T, E>> {
        let (mut budget, mut wanted, mut dependency) =
            (self.retry_budget(), Wanted::default(), Sequence::default());
        let mut rows = self.store.begin();
        loop {
            let run;
            (rows, run) = self.run_once(rows, &mut wanted, &mut body);
            let outcome = match run {
                Run::Ended(outcome, sequence) => {
                    dependency = dependency.max(sequence);
                    outcome
                }
                // The waits are boxed, so that they do not enlarge the future of every call.
                Run::Void { missed_ancestor } => {
                    let prepare = async {
                        fetch(&mut rows, missed_ancestor).await;
                        self.locks.queue(&mut wanted).await;
                    };
                    Box::pin(prepare).await;
                    continue;
                }
            };
            if retry == Retry::Never || !outcome.as_ref().is_err_and(MayWait::is_wait) {
                return Pending::new(outcome, dependency, &self.commits);
            }
            // What has been fetched keeps every later change in memory, so it is let go before a wait.
            rows = self.store.begin();
            if !Box::pin(budget.wait()).await && retry == Retry::Briefly {
                return Pending::new(outcome, dependency, &self.commits);
            }
        }
    }

    fn run_once<'a, T, E: MayWait>(
        &'a self,
        rows: Transaction<'a>,
        wanted: &mut Wanted,
        body: &mut impl FnMut(&mut Txn<'a>) -> Result<T, E>,
    ) -> (Transaction<'a>, Run<Result<T, E>>) {
        let mut txn = Txn::new(self, rows, self.locks.begin(wanted));
        let outcome = body(&mut txn);
        self.locks.interleave();
        let sequence = if txn.will_commit(&outcome) { txn.commit() } else { txn.rows.roll_back() };
        if let Some(first) = txn.first_epoch {
            self.epochs.close(first);
        }
        txn.held.release(wanted);
        // Under the locks, the committer's thread could take the core from their holder.
        txn.rows.wake_committer();
        let run = if txn.must_restart {
            Run::Void { missed_ancestor: txn.missed_ancestor }
        } else {
            Run::Ended(outcome, sequence)
        };
        (txn.rows, run)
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
