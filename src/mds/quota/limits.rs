//! Which quotas a directory lies under, and how much room they leave.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use fanfs_control::quota::Limits;
use fanfs_layout::FileId;
use smallvec::SmallVec;

use super::Quotas;
use super::links::linked_bytes;
use crate::error::FsError;
use crate::schema::{Inode, LINKED_BYTES, QUOTAS, Quota, Totals};
use crate::txn::{Lock, Mode, Txn};

/// While a quota has room for this many more names, they are made side by side. It is more than there are threads.
const NAMES_AT_ONCE_MAX: u64 = 4096;

/// The quotas over something, the nearest first.
pub type Covering = SmallVec<[Quota; 2]>;

/// What `df` shows for a directory under a quota.
#[derive(Clone, Copy, Default)]
pub struct Allowance {
    /// The limit of the nearest quota that has one.
    pub limit: u64,
    pub unused: u64,
    /// The least that any quota leaves.
    pub available: u64,
}

impl Quotas {
    pub fn limits(&self, directory: FileId) -> Limits {
        if self.count() == 0 {
            Limits::default()
        } else {
            self.limits.read().get(&directory).copied().unwrap_or_default()
        }
    }

    fn publish(&self, directory: FileId, limits: Limits) {
        let mut known = self.limits.write();
        if limits == Limits::default() {
            known.remove(&directory);
        } else {
            known.insert(directory, limits);
        }
        self.count.store(known.len(), Ordering::Release);
    }

    /// Sets a directory's limits. The default ones remove its quota.
    pub fn set_limits<'a>(
        &'a self,
        txn: &mut Txn<'a>,
        directory: FileId,
        limits: Limits,
    ) -> Result<(), FsError> {
        txn.run_alone()?;
        txn.reshape_tree()?;
        txn.set(&QUOTAS.at(directory), (limits != Limits::default()).then_some(&Quota { directory, limits }));
        txn.on_commit(move || {
            self.publish(directory, limits);
            self.writers.note_unknown_arrivals();
            self.request_recheck();
        });
        Ok(())
    }

    pub(super) fn remove_quota<'a>(&'a self, txn: &mut Txn<'a>, directory: FileId) {
        if self.limits(directory) != Limits::default() {
            txn.delete(&QUOTAS.at(directory));
            txn.on_commit(move || self.publish(directory, Limits::default()));
        }
    }

    /// Gives the quotas at and above a directory. What lies in a snapshot has none.
    pub(super) fn quotas_over(&self, txn: &mut Txn, directory: Option<FileId>) -> Result<Covering, FsError> {
        let Some(directory) = directory.filter(|_| self.count() > 0) else { return Ok(Covering::new()) };
        txn.lock(Lock::Tree, Mode::Shared)?;
        let covering = self.covering.of(txn, directory, |above, inode| {
            if inode.is_read_only {
                Arc::default()
            } else if self.limits(inode.id) == Limits::default() {
                above
            } else {
                above.iter().copied().chain([inode.id]).collect()
            }
        })?;
        Ok(covering
            .unwrap_or_default()
            .iter()
            .rev()
            .map(|&directory| Quota { directory, limits: self.limits(directory) })
            .filter(|quota| quota.limits != Limits::default())
            .collect())
    }

    /// Gives the quotas that a file counts in. Those over its newest name come first.
    fn quotas_counting(&self, txn: &mut Txn, inode: &Inode) -> Result<Covering, FsError> {
        let mut quotas = self.quotas_over(txn, inode.counted_in())?;
        for quota in self.quotas_by_link(txn, inode)? {
            if !quotas.contains(&quota) {
                quotas.push(quota);
            }
        }
        Ok(quotas)
    }

    pub fn byte_quotas_over(&self, txn: &mut Txn, file: &Inode) -> Result<Covering, FsError> {
        let mut quotas = self.quotas_counting(txn, file)?;
        quotas.retain(|quota| quota.limits.bytes.is_some());
        Ok(quotas)
    }

    /// Gives what counts against the quota of `directory`, or its totals if it has none.
    pub fn used(&self, txn: &mut Txn, directory: FileId) -> Result<Totals, FsError> {
        let totals = self.unsettled.totals(txn, directory)?;
        let linked = if self.limits(directory).bytes.is_some() { linked_bytes(txn, directory)? } else { 0 };
        Ok(totals.plus(Totals::of_bytes(linked)))
    }

    /// Has a file that is kept only because it is open count at its quota, since its directory may be removed meanwhile.
    pub fn count_at_quota(&self, txn: &mut Txn, orphan: &Inode) -> Result<(), FsError> {
        if let Some(quota) = self.byte_quotas_over(txn, orphan)?.first() {
            txn.inode_mut(orphan.id)?.last_directory = Some(quota.directory);
        }
        Ok(())
    }

    fn room_at_least(&self, txn: &mut Txn, quota: &Quota) -> Result<Totals, FsError> {
        let at_most = self.unsettled.totals_at_most(txn, quota.directory)?;
        let linked = Totals::of_bytes(linked_bytes(txn, quota.directory)?);
        Ok(quota.limit().combine(at_most.combine(linked, u64::saturating_add), u64::saturating_sub))
    }

    /// Gives exactly what is left, or else an amount that is left and that covers `enough`.
    fn room(&self, txn: &mut Txn, quota: &Quota, enough: Totals) -> Result<Totals, FsError> {
        let at_least = self.room_at_least(txn, quota)?;
        if at_least.covers(enough) {
            return Ok(at_least);
        }
        Ok(quota.limit().combine(self.used(txn, quota.directory)?, u64::saturating_sub))
    }

    /// Gives the least that `quotas` leave: exactly, if that is below `enough`.
    pub fn byte_room(&self, txn: &mut Txn, quotas: &[Quota], enough: u64) -> Result<u64, FsError> {
        quotas.iter().try_fold(u64::MAX, |least, quota| {
            Ok(least.min(self.room(txn, quota, Totals::of_bytes(enough))?.bytes))
        })
    }

    /// Keeps others from using the quota's room until the commit. They all read the row that this locks.
    pub(super) fn lock_room(txn: &mut Txn, quota: &Quota) -> Result<(), FsError> {
        txn.lock_row(&LINKED_BYTES.at(quota.directory), Mode::Exclusive)
    }

    fn check_fits(&self, txn: &mut Txn, quota: &Quota, wanted: Totals) -> Result<(), FsError> {
        if wanted == Totals::of_files(1)
            && (quota.limits.files.is_none() || self.room_at_least(txn, quota)?.files > NAMES_AT_ONCE_MAX)
        {
            return Ok(());
        }
        Self::lock_room(txn, quota)?;
        if self.room(txn, quota, wanted)?.covers(wanted) { Ok(()) } else { Err(FsError::OverQuota) }
    }

    /// Checks that `directory` may get one more name.
    pub fn check_name_fits(&self, txn: &mut Txn, directory: FileId) -> Result<(), FsError> {
        self.check_names_fit(txn, directory, 1)
    }

    /// Checks that `directory` may get `count` more names. Those that this transaction has made must be among them.
    pub fn check_names_fit(&self, txn: &mut Txn, directory: FileId, count: u64) -> Result<(), FsError> {
        self.quotas_over(txn, Some(directory))?
            .iter()
            .try_for_each(|quota| self.check_fits(txn, quota, Totals::of_files(count)))
    }

    /// Checks that `inode` may get its newest name in the directory `to`: by a rename `from` another, or in addition.
    pub fn check_arrival<'a>(
        &'a self,
        txn: &mut Txn<'a>,
        inode: &Inode,
        from: Option<FileId>,
        to: FileId,
        replaced: Option<&Inode>,
    ) -> Result<(), FsError> {
        if from == Some(to) && inode.counted_in() == from {
            return Ok(());
        }
        let (quotas, had_name) = (self.quotas_over(txn, Some(to))?, self.quotas_over(txn, from)?);
        if inode.is_directory() && quotas != had_name {
            txn.on_commit(|| self.request_recheck());
        }
        if quotas.is_empty() {
            return Ok(());
        }
        let had_contents = self.quotas_counting(txn, inode)?;
        let freed = replaced.filter(|it| it.links == 1).and_then(Inode::charge).map_or(0, |(_, bytes)| bytes);
        for quota in quotas {
            let mut wanted = Totals::of_files((!had_name.contains(&quota) && replaced.is_none()).into());
            if !had_contents.contains(&quota) {
                self.writers.note_arrival(txn, inode);
                let brought = if inode.is_directory() {
                    self.unsettled.totals(txn, inode.id)?
                } else {
                    Totals::of_bytes(inode.charge().map_or(0, |(_, bytes)| bytes.saturating_sub(freed)))
                };
                wanted = wanted.plus(brought);
            }
            if !had_name.contains(&quota) {
                self.check_fits(txn, &quota, wanted)?;
            }
        }
        Ok(())
    }

    /// Gives what the quotas over a directory or a file allow, in bytes and in files.
    pub fn allowances(&self, txn: &mut Txn, file: FileId) -> Result<[Option<Allowance>; 2], FsError> {
        let inode = txn.inode(file)?;
        let mut allowances = [None::<Allowance>; 2];
        let quotas = if inode.is_directory() {
            self.quotas_over(txn, Some(file))
        } else {
            self.quotas_counting(txn, &inode)
        };
        for Quota { directory, limits } in quotas? {
            let used = self.used(txn, directory)?;
            for (allowance, (limit, used)) in
                allowances.iter_mut().zip([(limits.bytes, used.bytes), (limits.files, used.files)])
            {
                let Some(limit) = limit else { continue };
                let unused = limit.saturating_sub(used);
                let nearest = allowance.get_or_insert(Allowance { limit, unused, available: unused });
                nearest.available = nearest.available.min(unused);
            }
        }
        Ok(allowances)
    }
}
