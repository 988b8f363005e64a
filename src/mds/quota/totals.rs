//! What each folder holds, with everything below it.
//!
//! A change touches only its own folder, whatever the depth, and marks that as *unsettled* in the same commit. A few
//! times a second the marked folders pass the difference on to their parents. Until then a reader adds it in, so
//! what it sees is always exact. Names are counted by the folder's inode, so a create writes no row for this
//! unless it is its folder's first in a while.

use std::collections::BTreeSet;

use bytes::Buf;
use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;
use fanfs_xdr::xdr_struct;

use crate::error::FsError;
use crate::namespace::{Body, Inode, inode_key};
use crate::tables::{Key, Table, Tables};

const FOLDERS_PER_TURN: usize = 256;

xdr_struct! {
    /// Sums wrap, so that this can be a difference too.
    #[derive(Copy, Default)]
    pub struct Totals {
        pub bytes: u64,
        pub files: u64,
    }

    #[derive(Copy, Default)]
    pub struct Account {
        /// The bytes of the folder's own files, and what its subfolders have passed on.
        pub gathered: Totals,
        /// What its parent has of it.
        pub passed: Totals,
    }
}

impl Totals {
    pub const MAX: Self = Self { bytes: u64::MAX, files: u64::MAX };

    pub fn of_bytes(bytes: u64) -> Self {
        Self { bytes, files: 0 }
    }

    pub fn of_files(files: u64) -> Self {
        Self { bytes: 0, files }
    }

    pub(super) fn combine(self, other: Self, how: fn(u64, u64) -> u64) -> Self {
        Self { bytes: how(self.bytes, other.bytes), files: how(self.files, other.files) }
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::wrapping_add)
    }

    pub fn minus(self, other: Self) -> Self {
        self.combine(other, u64::wrapping_sub)
    }

    pub(super) fn covers(self, other: Self) -> bool {
        self.bytes >= other.bytes && self.files >= other.files
    }
}

impl Account {
    /// Without what unsettled folders below have yet to pass on.
    pub fn totals(&self, folder: &Inode) -> Totals {
        self.gathered.plus(Totals::of_files(folder.folder().map_or(0, |body| body.entries)))
    }
}

/// The rows of [`Table::Unsettled`], in memory.
#[derive(Default)]
pub struct Unsettled {
    folders: BTreeSet<FileId>,
    /// The marks that this transaction has set or cleared, in case it is undone.
    flipped: Vec<FileId>,
    /// Those that a damaged record has kept from settling in this round.
    stuck: BTreeSet<FileId>,
    /// No folder is further than this from its totals.
    growth_max: Totals,
}

impl Unsettled {
    fn flip(&mut self, folder: FileId) {
        if !self.folders.remove(&folder) {
            self.folders.insert(folder);
        }
    }

    pub fn keep(&mut self) {
        self.flipped.clear();
        if self.folders.is_empty() {
            self.growth_max = Totals::default();
        }
    }

    pub fn undo(&mut self) {
        while let Some(folder) = self.flipped.pop() {
            self.flip(folder);
        }
    }
}

pub fn account_key(folder: FileId) -> Key {
    Table::Account.key().number(folder.0)
}

impl Inode {
    /// The folder that a file's bytes count in.
    pub fn counted_in(&self) -> Option<FileId> {
        self.home.as_ref().map(|home| home.folder).or(self.last_folder)
    }

    /// Where its bytes count, and how many they are.
    pub fn charge(&self) -> Option<(FileId, u64)> {
        Some((self.counted_in()?, self.file().ok()?.allocated_bytes)).filter(|&(_, bytes)| bytes > 0)
    }
}

impl Tables {
    pub(super) fn load_unsettled(&mut self) -> Result<(), FsError> {
        // The key names the folder too, so a damaged value does no harm.
        let rows = self.scan_each::<FileId>(&Table::Unsettled.key(), &Table::Unsettled.key(), usize::MAX)?;
        let folders = rows.iter().map(|(key, _)| FileId((&key[1..]).get_u64())).collect();
        self.unsettled = Unsettled { folders, growth_max: Totals::MAX, ..Unsettled::default() };
        Ok(())
    }

    pub fn account(&mut self, folder: FileId) -> Result<Account, FsError> {
        Ok(self.get(&account_key(folder))?.unwrap_or_default())
    }

    pub fn is_unsettled(&self, folder: FileId) -> bool {
        self.unsettled.folders.contains(&folder)
    }

    fn set_unsettled(&mut self, folder: FileId, is_unsettled: bool) {
        if self.is_unsettled(folder) != is_unsettled {
            self.unsettled.flip(folder);
            self.unsettled.flipped.push(folder);
            let key = Table::Unsettled.key().number(folder.0);
            if is_unsettled { self.put(&key, &folder) } else { self.delete(&key) }
        }
    }

    fn note_growth(&mut self, growth: Totals) {
        self.unsettled.growth_max = self.unsettled.growth_max.combine(growth, u64::saturating_add);
    }

    fn gather(&mut self, folder: FileId, difference: Totals) -> Result<(), FsError> {
        if difference != Totals::default() {
            let account = self.account(folder)?;
            self.put(
                &account_key(folder),
                &Account { gathered: account.gathered.plus(difference), ..account },
            );
        }
        self.set_unsettled(folder, true);
        Ok(())
    }

    /// For `fsck`.
    pub fn correct_account(&mut self, folder: FileId, gathered: Totals) -> Result<(), FsError> {
        let difference = gathered.minus(self.account(folder)?.gathered);
        self.note_growth(Totals::MAX);
        self.gather(folder, difference)
    }

    /// For `fsck`, which then counts again what the folder and its parent hold.
    pub fn reset_account(&mut self, folder: FileId) {
        self.put(&account_key(folder), &Account::default());
        self.set_unsettled(folder, true);
        self.note_growth(Totals::MAX);
        self.unsettled.stuck.clear();
        self.settle_some();
    }

    /// Before an inode is stored. What fails here has been logged, and `fsck` puts the totals right.
    pub fn recount(&mut self, old: Option<&Inode>, new: Option<&Inode>) {
        if let Some(file) = new.filter(|new| new.links > 1 || old.is_some_and(|old| old.links > 1)) {
            let _ = self.recharge(file);
        }
        let (old, new) = (old.and_then(Inode::charge), new.and_then(Inode::charge));
        if old == new {
            return;
        }
        let mut had = 0;
        match old {
            Some((folder, bytes)) if new.is_some_and(|(new_folder, _)| new_folder == folder) => had = bytes,
            Some((folder, bytes)) => _ = self.gather(folder, Totals::of_bytes(bytes.wrapping_neg())),
            None => {}
        }
        if let Some((folder, bytes)) = new {
            self.note_growth(Totals::of_bytes(bytes.saturating_sub(had)));
            let _ = self.gather(folder, Totals::of_bytes(bytes.wrapping_sub(had)));
        }
    }

    fn passed_by(&mut self, child: &Inode) -> Result<Totals, FsError> {
        match &child.body {
            Body::Folder(body) if body.has_had_entries() => Ok(self.account(child.id)?.passed),
            _ => Ok(Totals::default()),
        }
    }

    pub fn count_attached(&mut self, folder: FileId, child: &Inode) -> Result<(), FsError> {
        self.quotas.note_moved(child);
        let passed = self.passed_by(child)?;
        self.note_growth(passed.plus(Totals::of_files(1)));
        self.gather(folder, passed)
    }

    pub fn count_detached(&mut self, folder: FileId, child: &Inode) -> Result<(), FsError> {
        self.quotas.note_moved(child);
        let passed = self.passed_by(child)?;
        self.gather(folder, Totals::default().minus(passed))
    }

    /// For an inode that is being deleted.
    pub fn close_account(&mut self, inode: &Inode) {
        if inode.folder().is_ok_and(|body| body.has_had_entries()) {
            self.delete(&account_key(inode.id));
            self.set_unsettled(inode.id, false);
        }
        self.remove_quota(inode.id);
    }

    /// The folder whose totals include those of `folder`. Snapshots count in none but their shelf.
    pub fn counting_parent(&mut self, folder: &Inode) -> Result<Option<FileId>, FsError> {
        let Some(home) = &folder.home else { return Ok(None) };
        let is_shelf = folder.is_frozen && self.inode(home.folder)?.shelf() == Some(folder.id);
        Ok((!is_shelf).then_some(home.folder))
    }

    /// Says whether there is more. Folders mostly have higher ids than their parents, and so come first.
    pub(super) fn settle_some(&mut self) -> bool {
        for _ in 0..FOLDERS_PER_TURN {
            let Unsettled { folders, stuck, .. } = &mut self.unsettled;
            let Some(&id) = folders.iter().rfind(|id| !stuck.contains(id)) else {
                stuck.clear();
                return false;
            };
            if self.settle(id).is_err() {
                self.unsettled.stuck.insert(id);
            }
        }
        true
    }

    /// If it fails, nothing has been passed on, and the folder is still marked.
    fn settle(&mut self, id: FileId) -> Result<(), FsError> {
        match self.get::<Inode>(&inode_key(id))? {
            // A file that is open can outlive its last folder.
            None => self.delete(&account_key(id)),
            Some(folder) => {
                let account = self.account(id)?;
                let passed = account.totals(&folder);
                if passed != account.passed {
                    if let Some(parent) = self.counting_parent(&folder)? {
                        self.gather(parent, passed.minus(account.passed))?;
                    }
                    self.put(&account_key(id), &Account { passed, ..account });
                }
            }
        }
        self.set_unsettled(id, false);
        Ok(())
    }

    /// Costs no more than two rows.
    pub(super) fn totals_at_most(&mut self, folder: FileId) -> Result<Totals, FsError> {
        let known = self.account(folder)?.totals(&self.inode(folder)?);
        Ok(known.combine(self.unsettled.growth_max, u64::saturating_add))
    }

    /// Exactly, but for what a damaged record keeps from being passed on. It costs a look at each unsettled folder.
    pub fn totals(&mut self, top: FileId) -> Result<Totals, FsError> {
        let mut totals = self.account(top)?.totals(&self.inode(top)?);
        let mut is_below: HashMap<FileId, bool> = [(top, true)].into_iter().collect();
        let others: Vec<_> = self.unsettled.folders.iter().copied().filter(|&id| id != top).collect();
        for id in others {
            match self.owed(id, &mut is_below) {
                Err(FsError::Io) => {}
                owed => totals = totals.plus(owed?),
            }
        }
        Ok(totals)
    }

    /// What the folder `id` has yet to pass on, if it lies below a folder for which `is_below` is true.
    fn owed(&mut self, id: FileId, is_below: &mut HashMap<FileId, bool>) -> Result<Totals, FsError> {
        let Some(folder) = self.get::<Inode>(&inode_key(id))? else { return Ok(Totals::default()) };
        let (mut chain, mut step) = (vec![id], self.counting_parent(&folder)?);
        while let Some(at) = step.filter(|at| !is_below.contains_key(at)) {
            let ancestor = self.inode(at)?;
            step = self.counting_parent(&ancestor)?;
            chain.push(at);
        }
        let counts = step.is_some_and(|at| is_below[&at]);
        is_below.extend(chain.into_iter().map(|at| (at, counts)));
        if !counts {
            return Ok(Totals::default());
        }
        let account = self.account(id)?;
        Ok(account.totals(&folder).minus(account.passed))
    }
}
