//! Setting room aside for an allocation or a copy, whose size is known before it begins.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Quotas;
use super::limits::Covering;
use crate::error::FsError;
use crate::schema::Inode;
use crate::txn::{Db, Txn};

/// Room that is set aside from the commit of the transaction that has made this, until it is dropped.
pub struct Reservation<'a> {
    quotas: &'a Quotas,
    db: &'a Db,
    covering: Covering,
    bytes: u64,
    is_made: Arc<AtomicBool>,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        if self.covering.is_empty() || !self.is_made.load(Ordering::Acquire) {
            return;
        }
        let mut reserved = self.quotas.reserved.lock();
        for quota in &self.covering {
            let left = reserved.remove(&quota.directory).unwrap_or(0).saturating_sub(self.bytes);
            if left > 0 {
                reserved.insert(quota.directory, left);
            }
        }
        self.db.note_progress();
    }
}

impl Quotas {
    /// Reserves what `growth` says that `file` may grow by. That is called only if a quota limits the file's bytes.
    pub fn reserve<'a>(
        &'a self,
        txn: &mut Txn<'a>,
        file: &Inode,
        growth: impl FnOnce(&mut Txn) -> Result<u64, FsError>,
    ) -> Result<Reservation<'a>, FsError> {
        let covering = self.byte_quotas_over(txn, file)?;
        let (bytes, is_made) =
            (if covering.is_empty() { 0 } else { growth(txn)? }, Arc::new(AtomicBool::new(false)));
        for quota in &covering {
            Self::lock_room(txn, quota)?;
            let with_others =
                bytes.saturating_add(self.reserved.lock().get(&quota.directory).copied().unwrap_or(0));
            match self.byte_room(txn, &[*quota], with_others)? {
                room if room < bytes => return Err(FsError::OverQuota),
                room if room < with_others && bytes > 0 => return Err(FsError::Wait),
                _ => {}
            }
            let (directory, is_made) = (quota.directory, is_made.clone());
            txn.on_commit(move || {
                let mut reserved = self.reserved.lock();
                let sum = reserved.entry(directory).or_default();
                *sum = sum.saturating_add(bytes);
                is_made.store(true, Ordering::Release);
            });
        }
        Ok(Reservation { quotas: self, db: txn.db(), covering, bytes, is_made })
    }
}
