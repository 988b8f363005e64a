//! A file with hard links counts in every quota that holds one of its names, as `du` would count it there.
//!
//! The [`totals`](super::totals) have its bytes once, at its home. For each other name a row lists the quotas over it,
//! and a row for the file counts those names by quota. A quota that has such a name but not the home is *charged* the
//! file's bytes, on top of its folder's totals. Links, renames and removals of a file keep all this exact. When a folder
//! moves between quotas, or a quota changes, a pass over the hard links follows in the background.

use bytes::Buf;
use fanfs_layout::FileId;
use fanfs_xdr::{List, xdr_struct};

use super::limits::{Covering, Quota};
use crate::error::FsError;
use crate::namespace::{Home, Inode, inode_key};
use crate::tables::{Key, Table, Tables};

/// A file's row with this many still fits a value of the store.
const QUOTAS_PER_FILE_MAX: usize = 4096;
const NAMES_PER_TURN: usize = 64;

type QuotaIds = List<FileId, QUOTAS_PER_FILE_MAX>;

xdr_struct! {
    #[derive(Copy)]
    struct Share {
        quota: FileId,
        /// The file's names under the quota, without its home.
        names: u32,
        is_charged: bool,
    }

    #[derive(Default)]
    struct LinkedFile {
        /// What each charged quota has of it.
        bytes: u64,
        shares: List<Share, QUOTAS_PER_FILE_MAX>,
    }
}

/// The pass over all hard links. Every start makes one, so it need not be stored.
#[derive(Default)]
pub struct Recheck {
    from: Option<Key>,
    /// Another must begin when this one ends.
    is_due: bool,
}

impl Recheck {
    pub fn request(&mut self) {
        self.is_due = true;
    }

    fn is_pending(&self) -> bool {
        self.is_due || self.from.is_some()
    }
}

fn name_key(file: FileId, name: &Home) -> Key {
    Table::LinkQuota.key().bytes(b"n").number(file.0).number(name.folder.0).bytes(&name.name)
}

fn file_key(file: FileId) -> Key {
    Table::LinkQuota.key().bytes(b"f").number(file.0)
}

fn charge_key(quota: FileId) -> Key {
    Table::LinkQuota.key().bytes(b"q").number(quota.0)
}

impl Tables {
    pub(super) fn load_links(&mut self) -> Result<(), FsError> {
        let table = Table::LinkQuota.key();
        if self.quota_count() > 0 || !self.scan_each::<()>(&table, &table, 1)?.is_empty() {
            self.quotas.recheck.request();
        }
        Ok(())
    }

    /// Otherwise there are no rows, and a hard link costs nothing here.
    fn tracks_links(&self) -> bool {
        self.quota_count() > 0 || self.quotas.recheck.is_pending()
    }

    /// The bytes that count in `quota` though their home is elsewhere.
    pub(super) fn linked_bytes(&mut self, quota: FileId) -> Result<u64, FsError> {
        Ok(self.get(&charge_key(quota))?.unwrap_or(0))
    }

    /// The quotas that `file` counts in besides those over its home.
    pub(super) fn quotas_by_link(&mut self, file: &Inode) -> Result<Covering, FsError> {
        let mut quotas = Covering::new();
        if file.links > 1 && file.file().is_ok() && self.tracks_links() {
            let linked: LinkedFile = self.get(&file_key(file.id))?.unwrap_or_default();
            for share in linked.shares.iter().filter(|share| share.is_charged) {
                // Before the next pass, its folder may have been emptied by a move and then removed.
                if self.get::<Inode>(&inode_key(share.quota))?.is_some() {
                    quotas.push(Quota { folder: share.quota, limits: self.limits(share.quota) });
                }
            }
        }
        Ok(quotas)
    }

    /// `name` is a name of `file` other than its home. Storing the inode then settles the charges.
    pub fn count_link(&mut self, file: &Inode, name: &Home) -> Result<(), FsError> {
        if file.file().is_err() || !self.tracks_links() {
            return Ok(());
        }
        let quotas = self.quotas_over(Some(name.folder))?;
        let on_bytes = quotas.iter().filter(|quota| quota.limits.bytes.is_some());
        self.set_quotas_of_name(file.id, name, on_bytes.map(|quota| quota.folder).collect())
    }

    /// `name` has been removed, or has become the home.
    pub fn uncount_link(&mut self, file: &Inode, name: &Home) -> Result<(), FsError> {
        if self.tracks_links() { self.set_quotas_of_name(file.id, name, QuotaIds::default()) } else { Ok(()) }
    }

    fn set_quotas_of_name(&mut self, file: FileId, name: &Home, new: QuotaIds) -> Result<(), FsError> {
        let key = name_key(file, name);
        let old: QuotaIds = self.get(&key)?.unwrap_or_default();
        if old == new {
            return Ok(());
        }
        let mut linked: LinkedFile = self.get(&file_key(file))?.unwrap_or_default();
        let shares = &mut linked.shares.0;
        for share in shares.iter_mut().filter(|share| old.contains(&share.quota)) {
            share.names = share.names.saturating_sub(1);
        }
        for &quota in new.iter() {
            match shares.iter_mut().find(|share| share.quota == quota) {
                Some(share) => share.names += 1,
                None => shares.push(Share { quota, names: 1, is_charged: false }),
            }
        }
        if shares.len() > QUOTAS_PER_FILE_MAX {
            return Err(FsError::TooManyLinks);
        }
        self.put(&file_key(file), &linked);
        if new.is_empty() {
            self.delete(&key);
        } else {
            self.put(&key, &new);
        }
        Ok(())
    }

    /// Brings the charges in line with the size and the names of `file`. If it fails, it has changed nothing.
    pub(super) fn recharge(&mut self, file: &Inode) -> Result<(), FsError> {
        if !self.tracks_links() {
            return Ok(());
        }
        let Some(old) = self.get::<LinkedFile>(&file_key(file.id))? else { return Ok(()) };
        let at_home = self.quotas_over(file.counted_in())?;
        let mut new = LinkedFile { bytes: file.file()?.allocated_bytes, shares: List::default() };
        let mut charges = Vec::new();
        for &share in old.shares.iter() {
            let is_charged = share.names > 0 && at_home.iter().all(|quota| quota.folder != share.quota);
            let (had, has) = (old.bytes * u64::from(share.is_charged), new.bytes * u64::from(is_charged));
            if had != has {
                charges.push((share.quota, self.linked_bytes(share.quota)?.saturating_sub(had) + has));
            }
            if is_charged && !share.is_charged {
                self.quotas.note_arrival(file);
            }
            if share.names > 0 {
                new.shares.0.push(Share { is_charged, ..share });
            }
        }
        for (quota, bytes) in charges {
            if bytes == 0 { self.delete(&charge_key(quota)) } else { self.put(&charge_key(quota), &bytes) }
        }
        if new.shares.is_empty() {
            self.delete(&file_key(file.id));
        } else if new != old {
            self.put(&file_key(file.id), &new);
        }
        Ok(())
    }

    fn recheck_link(&mut self, file: FileId, name: &Home) -> Result<(), FsError> {
        let file = self.inode(file)?;
        self.count_link(&file, name)?;
        self.recharge(&file)
    }

    /// One turn of the pass. Says whether there is more.
    pub(super) fn recheck_some_links(&mut self) -> Result<bool, FsError> {
        let Recheck { from, is_due } = &mut self.quotas.recheck;
        if from.is_none() && std::mem::take(is_due) {
            *from = Some(Table::Link.key());
        }
        let Some(from) = from.clone() else { return Ok(false) };
        let rows = self.scan_each::<Home>(&Table::Link.key(), &from, NAMES_PER_TURN)?;
        let next = rows.get(NAMES_PER_TURN - 1).map(|(key, _)| key.clone().bytes(&[0]));
        for (key, name) in rows {
            // A damaged record has been noted, and holds up no other file.
            match name.and_then(|name| self.recheck_link(FileId((&key[1..]).get_u64()), &name)) {
                Ok(()) => self.keep(),
                Err(_) => self.undo(),
            }
        }
        self.quotas.recheck.from = next;
        Ok(self.quotas.recheck.is_pending())
    }
}
