//! Which quotas a folder lies under, and how much room they leave.

use std::collections::BTreeMap;

use fanfs_control::quota::Limits;
use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;
use fanfs_xdr::xdr_struct;
use smallvec::SmallVec;

use super::Totals;
use super::links::Recheck;
use crate::error::FsError;
use crate::namespace::{Inode, inode_key};
use crate::tables::{Key, Table, Tables};

const REMEMBERED_FOLDERS_MAX: usize = 1 << 18;
const ARRIVALS_MAX: usize = 4096;

xdr_struct! {
    #[derive(Copy)]
    pub struct Quota {
        pub folder: FileId,
        pub limits: Limits,
    }
}

/// The nearest comes first.
pub type Covering = SmallVec<[Quota; 2]>;

impl Quota {
    fn limit(&self) -> Totals {
        Totals { bytes: self.limits.bytes.unwrap_or(u64::MAX), files: self.limits.files.unwrap_or(u64::MAX) }
    }
}

#[derive(Default)]
pub struct Quotas {
    /// The rows of [`Table::Quota`]. A folder that has been removed may linger, as its removal may be undone.
    limits: BTreeMap<FileId, Limits>,
    /// For some folders, the nearest at or above them that has a quota. So depth costs a create nothing.
    nearest: HashMap<FileId, Option<FileId>>,
    /// Files that have come under a quota, and may have been open for writing before.
    pub(super) arrivals: Vec<FileId>,
    /// Any file may have.
    pub(super) has_unknown_arrivals: bool,
    pub(crate) recheck: Recheck,
}

impl Quotas {
    /// `child` has got a name, or lost one.
    pub(super) fn note_moved(&mut self, child: &Inode) {
        match child.folder() {
            Ok(body) if body.entries > 0 => self.nearest.clear(),
            Ok(_) => _ = self.nearest.remove(&child.id),
            Err(_) => {}
        }
    }

    pub(super) fn note_arrival(&mut self, inode: &Inode) {
        if inode.is_directory() || self.arrivals.len() >= ARRIVALS_MAX {
            self.has_unknown_arrivals = true;
        } else if inode.file().is_ok_and(|body| body.unsealed_segments > 0) {
            self.arrivals.push(inode.id);
        }
    }
}

pub(super) fn quota_key(folder: FileId) -> Key {
    Table::Quota.key().number(folder.0)
}

/// What `df` shows for a folder under a quota.
#[derive(Clone, Copy, Default)]
pub struct Allowance {
    /// Of the nearest quota that limits it.
    pub limit: u64,
    pub unused: u64,
    /// The least that any quota leaves.
    pub available: u64,
}

impl Tables {
    /// At a start.
    pub fn load_quotas(&mut self) -> Result<(), FsError> {
        self.reread_limits()?;
        self.quotas.has_unknown_arrivals = !self.quotas.limits.is_empty();
        self.load_links()?;
        self.load_unsettled()
    }

    pub(super) fn quota_count(&self) -> usize {
        self.quotas.limits.len()
    }

    pub(super) fn limits(&self, folder: FileId) -> Limits {
        self.quotas.limits.get(&folder).copied().unwrap_or_default()
    }

    /// It cannot be undone.
    pub(super) fn set_limits(&mut self, folder: FileId, limits: Limits) {
        if limits == Limits::default() {
            self.delete(&quota_key(folder));
            self.quotas.limits.remove(&folder);
        } else {
            self.put(&quota_key(folder), &Quota { folder, limits });
            self.quotas.limits.insert(folder, limits);
            self.quotas.has_unknown_arrivals = true;
        }
        self.quotas.nearest.clear();
        self.quotas.recheck.request();
        self.keep();
    }

    pub(super) fn remove_quota(&mut self, folder: FileId) {
        if self.quotas.limits.contains_key(&folder) {
            self.delete(&quota_key(folder));
        }
    }

    /// That forgets the quotas of folders that have been removed.
    pub(super) fn reread_limits(&mut self) -> Result<(), FsError> {
        let stored = self.all::<Quota>(&Table::Quota.key())?;
        self.quotas.limits = stored.into_iter().map(|quota| (quota.folder, quota.limits)).collect();
        self.quotas.nearest.clear();
        Ok(())
    }

    fn parent_of(&mut self, folder: FileId) -> Result<Option<FileId>, FsError> {
        let Some(folder) = self.get::<Inode>(&inode_key(folder))? else { return Ok(None) };
        self.counting_parent(&folder)
    }

    fn nearest_quota(&mut self, folder: FileId) -> Result<Option<FileId>, FsError> {
        let (mut chain, mut step) = (Vec::new(), Some(folder));
        while let Some(at) = step.filter(|at| !self.quotas.limits.contains_key(at)) {
            if let Some(&known) = self.quotas.nearest.get(&at) {
                step = known;
                break;
            }
            chain.push(at);
            step = self.parent_of(at)?;
        }
        if self.quotas.nearest.len() > REMEMBERED_FOLDERS_MAX {
            self.quotas.nearest.clear();
        }
        self.quotas.nearest.extend(chain.into_iter().map(|at| (at, step)));
        Ok(step)
    }

    pub(super) fn quotas_over(&mut self, folder: Option<FileId>) -> Result<Covering, FsError> {
        let (mut quotas, mut step) = (Covering::new(), folder.filter(|_| !self.quotas.limits.is_empty()));
        while let Some(folder) = step.map(|at| self.nearest_quota(at)).transpose()?.flatten() {
            let Some(inode) = self.get::<Inode>(&inode_key(folder))? else { break };
            quotas.push(Quota { folder, limits: self.limits(folder) });
            step = self.counting_parent(&inode)?;
        }
        Ok(quotas)
    }

    /// Those over its home come first.
    fn quotas_counting(&mut self, inode: &Inode) -> Result<Covering, FsError> {
        let mut quotas = self.quotas_over(inode.counted_in())?;
        for quota in self.quotas_by_link(inode)? {
            if !quotas.contains(&quota) {
                quotas.push(quota);
            }
        }
        Ok(quotas)
    }

    /// What counts against the quota of `folder`, or its totals if it has none.
    pub(super) fn used(&mut self, folder: FileId) -> Result<Totals, FsError> {
        let linked = if self.limits(folder).bytes.is_some() { self.linked_bytes(folder)? } else { 0 };
        Ok(self.totals(folder)?.plus(Totals::of_bytes(linked)))
    }

    pub(super) fn byte_quotas_over(&mut self, file: &Inode) -> Result<Covering, FsError> {
        let mut quotas = self.quotas_counting(file)?;
        quotas.retain(|quota| quota.limits.bytes.is_some());
        Ok(quotas)
    }

    /// For a file that is kept only because it is open, and whose folder may be removed meanwhile.
    pub fn count_at_quota(&mut self, orphan: Inode) -> Result<(), FsError> {
        if let Some(quota) = self.byte_quotas_over(&orphan)?.first() {
            self.put_inode(&Inode { last_folder: Some(quota.folder), ..orphan });
        }
        Ok(())
    }

    /// Exactly what is left, or else an amount that is left and that covers `enough`.
    pub(super) fn room(&mut self, quota: &Quota, enough: Totals) -> Result<Totals, FsError> {
        let linked = Totals::of_bytes(self.linked_bytes(quota.folder)?);
        let at_most = self.totals_at_most(quota.folder)?.combine(linked, u64::saturating_add);
        let at_least = quota.limit().combine(at_most, u64::saturating_sub);
        if at_least.covers(enough) {
            return Ok(at_least);
        }
        Ok(quota.limit().combine(self.used(quota.folder)?, u64::saturating_sub))
    }

    /// The least that `quotas` leave: exactly, if it is below `enough`.
    pub(super) fn byte_room(&mut self, quotas: &[Quota], enough: u64) -> Result<u64, FsError> {
        let mut rooms = quotas.iter().map(|quota| self.room(quota, Totals::of_bytes(enough)));
        rooms.try_fold(u64::MAX, |least, room| Ok(least.min(room?.bytes)))
    }

    fn check_fits(&mut self, quotas: &[Quota], wanted: Totals) -> Result<(), FsError> {
        for quota in quotas {
            if !self.room(quota, wanted)?.covers(wanted) {
                return Err(FsError::OverQuota);
            }
        }
        Ok(())
    }

    /// Before `folder` gets one more name.
    pub fn check_name_fits(&mut self, folder: FileId) -> Result<(), FsError> {
        let quotas = self.quotas_over(Some(folder))?;
        self.check_fits(&quotas, Totals::of_files(1))
    }

    /// Before `inode` gets its newest name in the folder `to`: by a rename `from` another, or in addition.
    pub fn check_arrival(
        &mut self,
        inode: &Inode,
        from: Option<FileId>,
        to: FileId,
        replaced: Option<&Inode>,
    ) -> Result<(), FsError> {
        if from == Some(to) && inode.counted_in() == from {
            return Ok(());
        }
        let (quotas, had_name) = (self.quotas_over(Some(to))?, self.quotas_over(from)?);
        if inode.is_directory() && quotas != had_name {
            self.quotas.recheck.request();
        }
        if quotas.is_empty() {
            return Ok(());
        }
        let had_contents = self.quotas_counting(inode)?;
        let freed = replaced.filter(|it| it.links == 1).and_then(Inode::charge).map_or(0, |(_, bytes)| bytes);
        for quota in quotas {
            let mut wanted = Totals::of_files((!had_name.contains(&quota) && replaced.is_none()).into());
            if !had_contents.contains(&quota) {
                self.quotas.note_arrival(inode);
                wanted = wanted.plus(match inode.is_directory() {
                    true => self.totals(inode.id)?,
                    false => {
                        Totals::of_bytes(inode.charge().map_or(0, |(_, bytes)| bytes.saturating_sub(freed)))
                    }
                });
            }
            if !had_name.contains(&quota) {
                self.check_fits(&[quota], wanted)?;
            }
        }
        Ok(())
    }

    /// In bytes and in files, for a folder or a file.
    pub fn allowances(&mut self, file: FileId) -> Result<[Option<Allowance>; 2], FsError> {
        let inode = self.inode(file)?;
        let mut allowances = [None::<Allowance>; 2];
        let quotas =
            if inode.is_directory() { self.quotas_over(Some(file)) } else { self.quotas_counting(&inode) };
        for Quota { folder, limits } in quotas? {
            let used = self.used(folder)?;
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
