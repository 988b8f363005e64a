//! Transactions: the only way to read or change the file system's rows.
//!
//! A transaction's body is plain code that never waits. It locks what it reads or writes as it goes, and keeps the
//! [`locks`] until it ends, so transactions behave as if they ran one after the other. If it needs a row that is not
//! in memory, or a lock that it cannot wait for, it is rolled back and lets go of everything. The [`Db`] then fetches
//! the row and runs the body again.
//!
//! So a body may run many times, and must change nothing but through its [`Txn`]. Inodes and objects are tracked
//! [`records`], which are written at the commit if they have changed. What is to change in memory is an *effect*,
//! which runs at the commit, under the same locks.

mod damage;
mod db;
mod epochs;
mod ids;
mod locks;
mod new_names;
mod pager;
mod recent;
mod records;
mod retry;
mod rows;
mod small_map;
#[cfg(test)]
pub mod tests;

use std::cell::OnceCell;
use std::sync::Arc;

use fanfs_layout::{Epoch, FileId, ObjectId};
use fanfs_store::{Sequence, Transaction};
use smallvec::SmallVec;
use tokio::time::Instant;

pub use self::db::Db;
use self::locks::Held;
pub use self::locks::{Lock, Mode};
pub use self::pager::Pager;
pub use self::records::Changed;
use self::records::Tracked;
pub use self::retry::{Pending, Retry};
pub use self::rows::Scanned;
pub use self::small_map::{SmallMap, SmallSet};
use crate::error::{FsError, MayWait};
use crate::schema::{Inode, Object};

type Effect<'a> = Box<dyn FnOnce(Sequence) + 'a>;

/// One run of a transaction's body.
pub struct Txn<'a> {
    db: &'a Db,
    rows: Transaction<'a>,
    held: Held<'a>,
    inodes: Tracked<FileId, Inode>,
    objects: Tracked<ObjectId, Object>,
    /// The inode that was last read under its lock.
    last_read: Option<Arc<Inode>>,
    effects: SmallVec<[Effect<'a>; 4]>,
    /// The files whose facts have changed, and to which the policies are applied before the commit.
    to_review: Vec<FileId>,
    /// The first epoch that this run has taken.
    first_epoch: Option<Epoch>,
    /// The directory at which a walk towards the root has missed.
    missed_ancestor: Option<FileId>,
    now: OnceCell<Instant>,
    /// The locks of the files and objects whose ids this run has taken.
    new_ids: SmallVec<[Lock; 2]>,
    has_taken_ids: bool,
    has_reshaped_tree: bool,
    has_failed_read: bool,
    commits_on_wait: bool,
    must_restart: bool,
}

impl<'a> Txn<'a> {
    fn new(db: &'a Db) -> Self {
        Self {
            db,
            rows: db.store().begin(),
            held: Held::new(&db.locks),
            inodes: Tracked::default(),
            objects: Tracked::default(),
            last_read: None,
            effects: SmallVec::new(),
            to_review: Vec::new(),
            first_epoch: None,
            missed_ancestor: None,
            now: OnceCell::new(),
            new_ids: SmallVec::new(),
            has_taken_ids: false,
            has_reshaped_tree: false,
            has_failed_read: false,
            commits_on_wait: false,
            must_restart: false,
        }
    }

    pub fn db(&self) -> &'a Db {
        self.db
    }

    /// Gives one time for the whole run, by [`Db::now`]. Many runs never ask.
    pub fn now(&self) -> Instant {
        *self.now.get_or_init(|| self.db.now())
    }

    /// Has the body run again. This run is void, even if the body passes over the error.
    pub fn restart(&mut self) -> FsError {
        self.must_restart = true;
        FsError::Restart
    }

    /// Takes a lock until the transaction ends. Rows and records take theirs by themselves.
    pub fn lock(&mut self, lock: Lock, mode: Mode) -> Result<(), FsError> {
        if self.held.take(lock, mode) { Ok(()) } else { Err(self.restart()) }
    }

    /// Keeps every other transaction from running. That suits an admin's rare changes to what all of them read.
    pub fn run_alone(&mut self) -> Result<(), FsError> {
        if self.held.take_all() { Ok(()) } else { Err(self.restart()) }
    }

    /// Must come before a directory that exists gets another name or parent. It voids what has been remembered
    /// about directories' ancestors.
    pub fn reshape_tree(&mut self) -> Result<(), FsError> {
        self.lock(Lock::Tree, Mode::Exclusive)?;
        self.has_reshaped_tree = true;
        Ok(())
    }

    /// Gives a number that changes with the shape of the tree, or `None` if this transaction changes that.
    pub fn tree_version(&self) -> Option<u64> {
        (!self.has_reshaped_tree).then(|| self.db.tree_version())
    }

    /// Runs `effect` if the transaction commits, while its locks are still held.
    pub fn on_commit(&mut self, effect: impl FnOnce() + 'a) {
        self.on_commit_with(|_| effect());
    }

    /// As [`Self::on_commit`], for an effect that needs to know which commit holds the transaction.
    pub fn on_commit_with(&mut self, effect: impl FnOnce(Sequence) + 'a) {
        self.effects.push(Box::new(effect));
    }

    /// Has the operations that wait try again after the commit.
    pub fn note_progress(&mut self) {
        let db = self.db;
        self.on_commit(|| db.note_progress());
    }

    /// Gives [`FsError::Wait`], and has the changes so far committed although the body returns that. They set going
    /// what is waited for. Any other wait is rolled back, as every error is.
    pub fn commit_then_retry(&mut self) -> FsError {
        self.commits_on_wait = true;
        FsError::Wait
    }

    /// Says whether a body that returns `outcome` is committed.
    pub fn will_commit<T, E: MayWait>(&self, outcome: &Result<T, E>) -> bool {
        !self.must_restart
            && outcome.as_ref().err().is_none_or(|error| error.is_wait() && self.commits_on_wait)
    }

    /// Drops the changes and effects so far, and keeps the locks. That suits a body which has made a change only to
    /// learn whether it is allowed.
    pub fn discard_changes(&mut self) {
        let dependency = self.rows.roll_back();
        self.rows.depend_on(dependency);
        self.inodes = Tracked::default();
        self.objects = Tracked::default();
        self.effects.clear();
        self.to_review.clear();
        self.has_reshaped_tree = false;
        self.commits_on_wait = false;
    }

    /// Makes the outcome wait for a commit whose rows the transaction has not read.
    pub fn depend_on(&mut self, sequence: Sequence) {
        self.rows.depend_on(sequence);
    }

    /// Guards every change that adds rows. Removals go on when the disk is low, so that `rm` works.
    pub fn check_room(&self) -> Result<(), FsError> {
        if self.db.commits().space().is_low { Err(FsError::NoSpace) } else { Ok(()) }
    }

    /// Gives the next epoch. An object's lock must be held exclusively before an epoch is taken to fence it, or a
    /// handle could be granted that is newer than the fence and yet shows the object as it was.
    pub fn next_epoch(&mut self) -> Epoch {
        let epoch = self.db.epochs.next(self.first_epoch.is_none());
        self.first_epoch.get_or_insert(epoch);
        epoch
    }

    /// Has the policies applied to `file` before the commit.
    pub fn request_review(&mut self, file: FileId) {
        if self.to_review.last() != Some(&file) {
            self.to_review.push(file);
        }
    }

    pub fn take_reviews(&mut self) -> Vec<FileId> {
        std::mem::take(&mut self.to_review)
    }

    /// Queues the changes as one batch, and runs the effects.
    fn commit(&mut self) -> Sequence {
        let (db, added_files) = (self.db, self.write_records());
        let sequence = if self.rows.has_changes() {
            db.note_changed(&self.rows, self.objects.replaced());
            let (has_counted, written) = (self.has_taken_ids || added_files != 0, self.staged_inodes());
            let sequence = self.rows.enqueue(|| has_counted.then(|| db.ids.counters_row(added_files)));
            self.note_written_inodes(&written, sequence);
            sequence
        } else {
            self.rows.roll_back()
        };
        if self.has_reshaped_tree {
            db.note_tree_reshaped();
        }
        for effect in self.effects.drain(..) {
            effect(sequence);
        }
        sequence
    }
}
