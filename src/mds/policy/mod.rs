//! Decides where each file's data should be, and keeps that true. The mover then makes it so.
//!
//! [`lineage`] finds the path and tags that [`rules`] look at. A [`review`] applies the rules to a file whenever one of
//! its facts changes, and a directory can be queued for a sweep of all below it. [`idle`] counts reads, and schedules
//! the files whose time will come. [`atime`] shows reads to users, and [`explain`] the rules to admins.

mod atime;
mod explain;
mod idle;
mod lineage;
mod review;
mod rules;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arc_swap::ArcSwap;
use fanfs_layout::{FileId, Rule, Timestamp};
use parking_lot::Mutex;

pub use self::atime::{AccessTimes, note_used_without_data};
pub use self::rules::RuleSet;
use crate::error::FsError;
use crate::schema::{Bookmark, POLICIES, REVIEWS, ROOT};
use crate::txn::Txn;

pub struct Policies {
    /// The rules change only in a transaction that runs alone.
    in_force: ArcSwap<RuleSet>,
    /// How often a directory has been queued for a sweep, and how many of those are known to be done.
    sweeps_requested: AtomicU64,
    sweeps_done: AtomicU64,
    /// No file is due before this time, or ever if there is none.
    due_from: Mutex<Option<Timestamp>>,
    access_times: AccessTimes,
}

/// The requests for sweeps up to some moment.
#[derive(Clone, Copy)]
pub struct SweepRequest(u64);

impl Default for Policies {
    fn default() -> Self {
        Self {
            in_force: ArcSwap::default(),
            sweeps_requested: 1.into(),
            sweeps_done: 0.into(),
            due_from: Some(Timestamp::default()).into(),
            access_times: AccessTimes::default(),
        }
    }
}

impl Policies {
    pub fn in_force(&self) -> arc_swap::Guard<Arc<RuleSet>> {
        self.in_force.load()
    }

    pub fn access_times(&self) -> &AccessTimes {
        &self.access_times
    }

    /// Takes new rules, at a start or while serving. If they differ from those in force, every file is reviewed.
    pub fn set_rules<'a>(&'a self, txn: &mut Txn<'a>, rules: &[Rule]) -> Result<(), FsError> {
        txn.run_alone()?;
        let rules = RuleSet::new(rules);
        if txn.get(&POLICIES.at(()))?.is_some_and(|known| known != rules.digest()) {
            self.queue_sweep(txn, ROOT);
        }
        txn.put(&POLICIES.at(()), &rules.digest());
        txn.on_commit(|| self.in_force.store(rules.into()));
        Ok(())
    }

    /// Has everything below `directory` reviewed in the background. The queue is [`REVIEWS`], so a restart resumes it.
    pub fn queue_sweep<'a>(&'a self, txn: &mut Txn<'a>, directory: FileId) {
        txn.put(&REVIEWS.at(directory), &Bookmark::start_of(directory));
        txn.on_commit(|| {
            self.sweeps_requested.fetch_add(1, Ordering::AcqRel);
        });
    }

    /// Gives `None` if no directory is queued.
    pub fn pending_sweep(&self) -> Option<SweepRequest> {
        let requested = self.sweeps_requested.load(Ordering::Acquire);
        (requested > self.sweeps_done.load(Ordering::Acquire)).then_some(SweepRequest(requested))
    }

    /// Notes that a scan which began after `request` has found the whole queue empty.
    pub fn note_swept(&self, request: SweepRequest) {
        self.sweeps_done.fetch_max(request.0, Ordering::AcqRel);
    }
}
