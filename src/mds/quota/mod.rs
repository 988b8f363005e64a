//! Directories' totals, and quotas on them.
//!
//! [`totals`] are kept for every directory, so a quota is no more than its [`limits`], and setting one is immediate.
//! Names are refused exactly. [`writers`] go straight to the data servers, and are held to within a bound. What has a
//! known size takes a [`reservation`] first. Hard [`links`] count wherever they are.

mod limits;
mod links;
mod reservation;
mod totals;
mod unsettled;
mod writers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fanfs_control::quota::Limits;
use fanfs_layout::FileId;
use parking_lot::{Mutex, RwLock};

pub use self::limits::{Allowance, Covering};
use self::links::Recheck;
pub use self::reservation::Reservation;
pub use self::totals::{account, counting_parent};
pub use self::unsettled::Unsettled;
pub use self::writers::{Admission, Arrivals, ROUND_INTERVAL, WatchedWriters, growth};
use crate::error::FsError;
use crate::namespace::AncestorMemo;
use crate::schema::{Inode, LINKED_FILES, QUOTAS};
use crate::txn::{Changed, Txn};

pub struct Quotas {
    /// The rows of [`QUOTAS`]. One is added or changed only by a transaction that runs alone.
    limits: RwLock<BTreeMap<FileId, Limits>>,
    /// The size of `limits`, which spares a volume without quotas that lock.
    count: AtomicUsize,
    /// The directories with a quota at or above each directory, the nearest last.
    covering: AncestorMemo<Arc<[FileId]>>,
    unsettled: Unsettled,
    recheck: Mutex<Recheck>,
    writers: WatchedWriters,
    /// What the allocations and copies that are under way may add to each quota.
    reserved: Mutex<BTreeMap<FileId, u64>>,
}

impl Quotas {
    pub fn load(txn: &mut Txn) -> Result<Self, FsError> {
        let limits: BTreeMap<_, _> =
            txn.scan_all(&QUOTAS.all())?.into_iter().map(|quota| (quota.directory, quota.limits)).collect();
        let has_link_rows = !txn.scan_values(&LINKED_FILES.all(), 1)?.is_empty();
        Ok(Self {
            count: limits.len().into(),
            covering: AncestorMemo::default(),
            unsettled: Unsettled::load(txn)?,
            recheck: Recheck { is_due: has_link_rows || !limits.is_empty(), is_running: false }.into(),
            writers: WatchedWriters::new(!limits.is_empty()),
            reserved: Mutex::default(),
            limits: limits.into(),
        })
    }

    pub fn count(&self) -> usize {
        self.count.load(Ordering::Acquire)
    }

    pub fn unsettled(&self) -> &Unsettled {
        &self.unsettled
    }

    pub fn writers(&self) -> &WatchedWriters {
        &self.writers
    }

    /// Brings totals and charges in line with the inodes and names that the transaction has changed. It is called
    /// once, before the commit. A damaged account has been logged and stops nothing, and `fsck` puts the totals right.
    pub fn account_for_changes<'a>(&'a self, txn: &mut Txn<'a>) -> Result<(), FsError> {
        let changes = txn.changed_inodes();
        if changes.is_empty() {
            return Ok(());
        }
        self.count_changed_links(txn)?;
        for (_, Changed { old, new }) in &changes {
            let (old, new) = (old.as_deref(), new.as_deref());
            if new.or(old).is_some_and(Inode::is_directory) {
                self.unsettled.count_directory(txn, old, new)?;
            } else {
                if let Some(file) = new.filter(|new| {
                    new.file().is_ok() && (new.links > 1 || old.is_some_and(|old| old.links > 1))
                }) {
                    let _ = self.recharge(txn, file);
                }
                self.unsettled.count_bytes(txn, old.and_then(Inode::charge), new.and_then(Inode::charge));
            }
        }
        for (id, Changed { old, new }) in changes {
            if let (Some(old), None) = (old, new)
                && let Ok(body) = old.directory()
            {
                if body.has_had_entries() {
                    self.unsettled.close_account(txn, id);
                }
                self.remove_quota(txn, id);
            }
        }
        Ok(())
    }
}
