//! What each directory holds, with everything below it.
//!
//! A change touches only its own directory, whatever the depth, and marks that as *unsettled* in the same commit. A few
//! times a second the marked directories pass the difference on to their parents. Until then a reader adds it in, so
//! what it sees is always exact. Names are counted by the directory's inode, so a create writes no row for this
//! unless it is its directory's first in a while.

use std::collections::BTreeSet;

use fanfs_layout::FileId;
use fanfs_rt::rng::{HashMap, HashSet};

use super::unsettled::Unsettled;
use crate::error::FsError;
use crate::namespace::{Ancestors, is_snapshot_directory};
use crate::schema::{ACCOUNTS, Account, INODES, Inode, Totals};
use crate::txn::{Lock, Mode, Txn};

/// How many directories one transaction settles.
const DIRECTORIES_PER_STEP: usize = 64;

/// How often a reader looks for newly marked directories before it keeps all other transactions out.
const ROUNDS_MAX: usize = 8;

/// What one transaction has left unsettled.
pub struct SettleStep {
    /// The directories that a damaged record has kept from settling.
    pub stuck: Vec<FileId>,
    /// The step has reached its limit. Directories that are marked after it do not count, or busy clients would keep
    /// the settling from ever resting.
    pub has_more: bool,
}

pub fn account(txn: &mut Txn, directory: FileId) -> Result<Account, FsError> {
    Ok(txn.get(&ACCOUNTS.at(directory))?.unwrap_or_default())
}

/// Gives the directory whose totals include those of `directory`. Snapshots count in none but their `.snapshot`.
pub fn counting_parent(txn: &mut Txn, directory: &Inode) -> Result<Option<FileId>, FsError> {
    Ok(if is_snapshot_directory(txn, directory)? { None } else { directory.parent() })
}

/// Gives a directory's totals without what the unsettled ones below have yet to pass on.
fn known_totals(txn: &mut Txn, directory: FileId) -> Result<Totals, FsError> {
    let inode = txn.inode(directory)?;
    Ok(account(txn, directory)?.totals(&inode))
}

/// Gives what the directory `id` has yet to pass on, if it lies below one for which `is_below` is true.
fn owed(txn: &mut Txn, id: FileId, is_below: &mut HashMap<FileId, bool>) -> Result<Totals, FsError> {
    // If the directory has just been removed, its lock is held until its parent has been marked.
    txn.lock(Lock::File(id), Mode::Shared)?;
    let (mut chain, mut ancestors, mut counts) = (Vec::new(), Ancestors::from(Some(id)), false);
    while let Some(directory) = ancestors.next(txn)? {
        if let Some(&known) = is_below.get(&directory.id) {
            counts = known;
            break;
        }
        chain.push(directory.id);
        if counting_parent(txn, &directory)?.is_none() {
            break;
        }
    }
    is_below.extend(chain.into_iter().map(|at| (at, counts)));
    if counts { Ok(known_totals(txn, id)?.minus(account(txn, id)?.passed)) } else { Ok(Totals::default()) }
}

impl Unsettled {
    /// Gives no less than the directory's totals, at the cost of two rows.
    pub(super) fn totals_at_most(&self, txn: &mut Txn, directory: FileId) -> Result<Totals, FsError> {
        Ok(known_totals(txn, directory)?.combine(self.growth_max(), u64::saturating_add))
    }

    /// Gives a directory's totals exactly, but for what a damaged record keeps from being passed on. That costs a look
    /// at each unsettled directory.
    pub fn totals(&self, txn: &mut Txn, top: FileId) -> Result<Totals, FsError> {
        txn.lock(Lock::Tree, Mode::Shared)?;
        txn.lock(Lock::Settling, Mode::Shared)?;
        let mut totals = known_totals(txn, top)?;
        let mut is_below: HashMap<FileId, bool> = [(top, true)].into_iter().collect();
        let mut counted: HashSet<FileId> = [top].into_iter().collect();
        // Before a directory is locked, a file may move from it to one that was not marked yet.
        for round in 0.. {
            let others: Vec<_> = self.all().into_iter().filter(|&id| counted.insert(id)).collect();
            if others.is_empty() {
                break;
            }
            if round == ROUNDS_MAX {
                txn.run_alone()?;
            }
            let _ = txn.preload(others.iter().map(|&id| INODES.at(id)));
            txn.preload(others.iter().map(|&id| ACCOUNTS.at(id)))?;
            for id in others {
                match owed(txn, id, &mut is_below) {
                    Err(FsError::Io | FsError::Stale | FsError::TooDeep) => {}
                    owed => totals = totals.plus(owed?),
                }
            }
        }
        Ok(totals)
    }

    /// Settles some directories that are not `stuck`.
    pub fn settle_some<'a>(
        &'a self,
        txn: &mut Txn<'a>,
        stuck: &BTreeSet<FileId>,
    ) -> Result<SettleStep, FsError> {
        txn.lock(Lock::Settling, Mode::Exclusive)?;
        let (mut ahead, mut failed) = (self.last(DIRECTORIES_PER_STEP, stuck), Vec::new());
        let _ = txn.preload(ahead.iter().map(|&id| INODES.at(id)));
        txn.preload(ahead.iter().map(|&id| ACCOUNTS.at(id)))?;
        for _ in 0..DIRECTORIES_PER_STEP {
            let Some(id) = ahead.pop_last() else { return Ok(SettleStep { stuck: failed, has_more: false }) };
            match self.settle(txn, id) {
                Err(FsError::Io) => failed.push(id),
                parent => ahead.extend(parent?.filter(|parent| !stuck.contains(parent))),
            }
        }
        Ok(SettleStep { stuck: failed, has_more: true })
    }

    /// Gives the parent, if that has got anything. If this fails, nothing has been passed on.
    fn settle<'a>(&'a self, txn: &mut Txn<'a>, id: FileId) -> Result<Option<FileId>, FsError> {
        // A file that is open can outlive its last directory.
        let Some(directory) = txn.find_inode(id)? else {
            self.close_account(txn, id);
            return Ok(None);
        };
        let (row, mut parent) = (ACCOUNTS.at(id), None);
        let account = txn.get_for_update(&row)?.unwrap_or_default();
        let passed = account.totals(&directory);
        if passed != account.passed {
            parent = counting_parent(txn, &directory)?;
            if let Some(parent) = parent {
                let difference = passed.minus(account.passed);
                self.gather(txn, parent, difference, difference.growth())?;
            }
            txn.put(&row, &Account { passed, ..account });
        }
        self.unmark(txn, id);
        Ok(parent)
    }
}
