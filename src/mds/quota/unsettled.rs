//! The directories whose totals their parents have yet to hear, and the changes that make them so.

use std::collections::{BTreeMap, BTreeSet};

use crossbeam_utils::CachePadded;
use fanfs_layout::FileId;
use parking_lot::Mutex;

use super::totals::{account, counting_parent};
use crate::error::FsError;
use crate::schema::{ACCOUNTS, Account, Inode, Totals, UNSETTLED};
use crate::txn::{Mode, Txn};

#[derive(Default)]
struct Marks {
    /// Each marked directory, with the most that it may have to pass on.
    directories: BTreeMap<FileId, Totals>,
    /// The sums of those, for bytes and for files.
    growth_sums: [u128; 2],
}

impl Marks {
    fn add(&mut self, directory: FileId, growth: Totals) {
        let known = self.directories.entry(directory).or_default();
        let sum = known.combine(growth, u64::saturating_add);
        self.growth_sums[0] += u128::from(sum.bytes - known.bytes);
        self.growth_sums[1] += u128::from(sum.files - known.files);
        *known = sum;
    }

    fn remove(&mut self, directory: FileId) {
        let growth = self.directories.remove(&directory).unwrap_or_default();
        self.growth_sums[0] -= u128::from(growth.bytes);
        self.growth_sums[1] -= u128::from(growth.files);
    }
}

/// The rows of [`UNSETTLED`], in memory. A directory's mark changes under the lock of its account.
pub struct Unsettled(CachePadded<Mutex<Marks>>);

impl Unsettled {
    pub(super) fn load(txn: &mut Txn) -> Result<Self, FsError> {
        // The key names the directory too, so a damaged value does no harm.
        let mut marks = Marks::default();
        for (row, _) in txn.scan_values(&UNSETTLED.all(), usize::MAX)? {
            marks.add(row.file(), Totals::MAX);
        }
        Ok(Self(Mutex::new(marks).into()))
    }

    pub fn contains(&self, directory: FileId) -> bool {
        self.0.lock().directories.contains_key(&directory)
    }

    pub(super) fn all(&self) -> Vec<FileId> {
        self.0.lock().directories.keys().copied().collect()
    }

    /// Gives those with the highest ids, which are mostly the deepest.
    pub(super) fn last(&self, count: usize, except: &BTreeSet<FileId>) -> BTreeSet<FileId> {
        self.0
            .lock()
            .directories
            .keys()
            .rev()
            .filter(|id| !except.contains(id))
            .take(count)
            .copied()
            .collect()
    }

    /// Gives the most by which any directory's totals may exceed what its account knows.
    pub(super) fn growth_max(&self) -> Totals {
        let [bytes, files] = self.0.lock().growth_sums.map(|sum| u64::try_from(sum).unwrap_or(u64::MAX));
        Totals { bytes, files }
    }

    /// Marks a directory whose totals have changed, and have risen by no more than `growth`.
    fn mark<'a>(&'a self, txn: &mut Txn<'a>, directory: FileId, growth: Totals) -> Result<(), FsError> {
        txn.lock_row(&ACCOUNTS.at(directory), Mode::Shared)?;
        let row = UNSETTLED.at(directory);
        if !self.contains(directory) || txn.has_changed(&row) {
            txn.put(&row, &directory);
        } else if growth == Totals::default() {
            return Ok(());
        }
        txn.on_commit(move || self.0.lock().add(directory, growth));
        Ok(())
    }

    pub(super) fn unmark<'a>(&'a self, txn: &mut Txn<'a>, directory: FileId) {
        txn.delete(&UNSETTLED.at(directory));
        txn.on_commit(move || self.0.lock().remove(directory));
    }

    /// Adds `difference` to a directory's account.
    pub(super) fn gather<'a>(
        &'a self,
        txn: &mut Txn<'a>,
        directory: FileId,
        difference: Totals,
        growth: Totals,
    ) -> Result<(), FsError> {
        if difference != Totals::default() {
            let row = ACCOUNTS.at(directory);
            let account = txn.get_for_update(&row)?.unwrap_or_default();
            txn.put(&row, &Account { gathered: account.gathered.plus(difference), ..account });
        }
        self.mark(txn, directory, growth)
    }

    /// Counts a file whose [`Inode::charge`] was `old`, and is `new`.
    pub(super) fn count_bytes<'a>(
        &'a self,
        txn: &mut Txn<'a>,
        old: Option<(FileId, u64)>,
        new: Option<(FileId, u64)>,
    ) {
        if old == new {
            return;
        }
        let mut had = 0;
        match old {
            Some((directory, bytes)) if new.is_some_and(|(new_directory, _)| new_directory == directory) => {
                had = bytes
            }
            Some((directory, bytes)) => {
                _ = self.gather(txn, directory, Totals::of_bytes(bytes.wrapping_neg()), Totals::default())
            }
            None => {}
        }
        if let Some((directory, bytes)) = new {
            let _ = self.gather(
                txn,
                directory,
                Totals::of_bytes(bytes.wrapping_sub(had)),
                Totals::of_bytes(bytes.saturating_sub(had)),
            );
        }
    }

    /// Counts a directory whose entries have changed, or which has been moved.
    pub(super) fn count_directory<'a>(
        &'a self,
        txn: &mut Txn<'a>,
        old: Option<&Inode>,
        new: Option<&Inode>,
    ) -> Result<(), FsError> {
        let entries = |inode: Option<&Inode>| {
            inode.and_then(|inode| inode.directory().ok()).map_or(0, |body| body.entries)
        };
        if let Some(new) = new
            && entries(Some(new)) != entries(old)
        {
            self.mark(txn, new.id, Totals::of_files(entries(Some(new)).saturating_sub(entries(old))))?;
        }
        let new_parent = new.and_then(Inode::parent);
        let Some(old) = old.filter(|old| {
            old.parent() != new_parent && old.directory().is_ok_and(|body| body.has_had_entries())
        }) else {
            return Ok(());
        };
        let passed = txn.get_for_update(&ACCOUNTS.at(old.id))?.unwrap_or_default().passed;
        if let Some(parent) = counting_parent(txn, old)? {
            self.gather(txn, parent, Totals::default().minus(passed), Totals::default())?;
        }
        new_parent.map_or(Ok(()), |parent| self.gather(txn, parent, passed, passed))
    }

    pub(super) fn close_account<'a>(&'a self, txn: &mut Txn<'a>, directory: FileId) {
        txn.delete(&ACCOUNTS.at(directory));
        self.unmark(txn, directory);
    }

    /// Sets what a directory has gathered, for `fsck`.
    pub fn correct_account<'a>(
        &'a self,
        txn: &mut Txn<'a>,
        directory: FileId,
        gathered: Totals,
    ) -> Result<(), FsError> {
        let difference = gathered.minus(account(txn, directory)?.gathered);
        self.gather(txn, directory, difference, Totals::MAX)
    }

    /// Replaces a damaged account, for `fsck`, which then counts again what the directory and its parent hold.
    pub fn reset_account<'a>(&'a self, txn: &mut Txn<'a>, directory: FileId) -> Result<(), FsError> {
        txn.put(&ACCOUNTS.at(directory), &Account::default());
        self.mark(txn, directory, Totals::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bound_on_growth_falls_although_some_directory_is_always_marked() {
        let unsettled = Unsettled(CachePadded::default());
        unsettled.0.lock().add(FileId(1), Totals::MAX);
        unsettled.0.lock().add(FileId(2), Totals::of_bytes(5));
        assert_eq!(unsettled.growth_max(), Totals::MAX);
        unsettled.0.lock().remove(FileId(1));
        assert_eq!(unsettled.growth_max(), Totals::of_bytes(5));
    }
}
