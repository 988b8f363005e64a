//! A file with hard links counts in every quota that holds one of its names, as `du` would count it there.
//!
//! The [`totals`](super::totals) have its bytes once, at its newest name. For each other name a row lists the quotas over it,
//! and a row for the file counts those names by quota. A quota that has such a name but not the newest is *charged* the
//! file's bytes, on top of its directory's totals. Links, renames and removals of a file keep all this exact. When a directory
//! moves between quotas, or a quota changes, a pass over the hard links follows in the background.

use fanfs_layout::FileId;
use fanfs_xdr::List;

use super::Quotas;
use super::limits::Covering;
use crate::error::FsError;
use crate::schema::{
    Inode, LINKED_BYTES, LINKED_FILES, LINKS, LinkShare, LinkedFile, ParentLink, QUOTAS_BY_LINK,
    QUOTAS_PER_FILE_MAX, Quota, QuotaIds, Row,
};
use crate::txn::Txn;

/// The pass over all hard links. Every start makes one, so it need not be stored.
pub(super) struct Recheck {
    pub is_due: bool,
    pub is_running: bool,
}

/// Gives the bytes that count in `quota` though their files' newest names are elsewhere.
pub(super) fn linked_bytes(txn: &mut Txn, quota: FileId) -> Result<u64, FsError> {
    Ok(txn.get(&LINKED_BYTES.at(quota))?.unwrap_or(0))
}

impl Quotas {
    pub fn request_recheck(&self) {
        self.recheck.lock().is_due = true;
    }

    /// Ends a pass over [`LINKS`] if one has run, and says whether another is to begin.
    pub fn next_recheck(&self) -> bool {
        let mut recheck = self.recheck.lock();
        recheck.is_running = std::mem::take(&mut recheck.is_due);
        recheck.is_running
    }

    /// Says whether there may be rows about links. Otherwise a hard link costs nothing here.
    fn tracks_links(&self) -> bool {
        self.count() > 0 || {
            let recheck = self.recheck.lock();
            recheck.is_due || recheck.is_running
        }
    }

    /// Gives the quotas that `file` counts in besides those over its newest name.
    pub(super) fn quotas_by_link(&self, txn: &mut Txn, file: &Inode) -> Result<Covering, FsError> {
        if file.links <= 1 || file.file().is_err() || !self.tracks_links() {
            return Ok(Covering::new());
        }
        let linked = txn.get(&LINKED_FILES.at(file.id))?.unwrap_or_default();
        let charged = linked
            .shares
            .iter()
            .filter(|share| share.is_charged)
            .map(|share| Quota { directory: share.quota, limits: self.limits(share.quota) });
        // Before the next pass, a quota may have been removed.
        Ok(charged.filter(|quota| quota.limits != Default::default()).collect())
    }

    pub(super) fn count_changed_links(&self, txn: &mut Txn) -> Result<(), FsError> {
        for (row, _) in txn.changed_rows(&LINKS.all()) {
            match self.count_link(txn, &row) {
                // The run is void. It goes on so that the rows which the other links miss are fetched too.
                Err(FsError::Restart) => {}
                counted => counted?,
            }
        }
        Ok(())
    }

    /// Brings the rows about one name in line with where that lies, or with its absence. [`Self::recharge`] must follow.
    fn count_link(&self, txn: &mut Txn, link: &Row<ParentLink>) -> Result<(), FsError> {
        let file = link.file();
        if !self.tracks_links() {
            return Ok(());
        }
        let row = QUOTAS_BY_LINK.at((file, FileId(link.number(1).unwrap_or(0)), link.text(2)));
        match txn.find_inode(file)? {
            Some(inode) if inode.file().is_ok() => {}
            Some(_) => return Ok(()),
            // An import can remove all names of a file in one transaction. They are of one directory, so none is charged.
            None => {
                txn.delete(&row);
                txn.delete(&LINKED_FILES.at(file));
                return Ok(());
            }
        }
        let directory = txn.get(link)?.map(|link| link.directory);
        let new: QuotaIds = self
            .quotas_over(txn, directory)?
            .iter()
            .filter(|quota| quota.limits.bytes.is_some())
            .map(|quota| quota.directory)
            .collect();
        let old = txn.get(&row)?.unwrap_or_default();
        if old == new {
            return Ok(());
        }
        let mut linked = txn.get(&LINKED_FILES.at(file))?.unwrap_or_default();
        let shares = &mut linked.shares.0;
        for share in shares.iter_mut().filter(|share| old.contains(&share.quota)) {
            share.names = share.names.saturating_sub(1);
        }
        for &quota in new.iter() {
            match shares.iter_mut().find(|share| share.quota == quota) {
                Some(share) => share.names += 1,
                None => shares.push(LinkShare { quota, names: 1, is_charged: false }),
            }
        }
        if shares.len() > QUOTAS_PER_FILE_MAX {
            return Err(FsError::TooManyLinks);
        }
        txn.put(&LINKED_FILES.at(file), &linked);
        txn.set(&row, (!new.is_empty()).then_some(&new));
        Ok(())
    }

    /// Brings the charges in line with the size and the names of `file`. If this fails, it has changed nothing.
    pub(super) fn recharge<'a>(&'a self, txn: &mut Txn<'a>, file: &Inode) -> Result<(), FsError> {
        if !self.tracks_links() {
            return Ok(());
        }
        let row = LINKED_FILES.at(file.id);
        let Some(old) = txn.get(&row)? else { return Ok(()) };
        let over_newest = self.quotas_over(txn, file.counted_in())?;
        let (mut new, mut charges) =
            (LinkedFile { bytes: file.file()?.allocated_bytes, shares: List::default() }, Vec::new());
        for &share in old.shares.iter() {
            let is_charged =
                share.names > 0 && over_newest.iter().all(|quota| quota.directory != share.quota);
            let (had, has) = (old.bytes * u64::from(share.is_charged), new.bytes * u64::from(is_charged));
            if had != has {
                charges.push((share.quota, linked_bytes(txn, share.quota)?.saturating_sub(had) + has));
            }
            if is_charged && !share.is_charged {
                self.writers.note_arrival(txn, file);
            }
            if share.names > 0 {
                new.shares.0.push(LinkShare { is_charged, ..share });
            }
        }
        for (quota, bytes) in charges {
            txn.set(&LINKED_BYTES.at(quota), (bytes > 0).then_some(&bytes));
        }
        if new != old || new.shares.is_empty() {
            txn.set(&row, (!new.shares.is_empty()).then_some(&new));
        }
        Ok(())
    }

    /// Takes one row of [`LINKS`] in the pass.
    pub fn recheck_link<'a>(&'a self, txn: &mut Txn<'a>, link: &Row<ParentLink>) -> Result<(), FsError> {
        let Some(file) = txn.find_inode(link.file())?.filter(|inode| inode.file().is_ok()) else {
            return Ok(());
        };
        self.count_link(txn, link)?;
        self.recharge(txn, &file)
    }
}
