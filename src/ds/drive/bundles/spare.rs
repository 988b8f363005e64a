//! Room for one object to leave its bundle, on a disk whose reserve another program has used up.
//!
//! An intent cannot be refused, and all later ones of its drive wait for it. An object that has left frees as much as
//! it took, so room for one is enough.

use std::io;
use std::sync::atomic::Ordering;

use super::Bundles;
use crate::disk::{Disk, IfMissing};
use crate::drive::Drive;
use crate::drive::identity::SPARE;
use crate::drive::sums::INLINE_COVERED_BYTES;
use crate::journal::Place;

/// The rest is for the file system's own needs.
const SPARE_BYTES: u64 = 2 * INLINE_COVERED_BYTES;

impl<D: Disk> Bundles<D> {
    pub(super) async fn release_spare(&self) -> io::Result<()> {
        self.has_spare.store(false, Ordering::Relaxed);
        self.disk.remove(SPARE).await
    }
}

impl<D: Disk> Drive<D> {
    /// Sets the room aside, if the drive has bundles and can afford it. A failure is left to the next call.
    pub(in crate::drive) async fn keep_spare(&self) {
        let is_due = !self.bundles.has_spare.load(Ordering::Relaxed)
            && self.table.lock().bundles_end() != Place::default()
            && !self.space.lock().is_full();
        if is_due && let Ok(file) = self.disk.open(SPARE, IfMissing::Create).await {
            let allocated = self.disk.allocate(&file, 0..SPARE_BYTES).await;
            self.bundles.has_spare.store(allocated.is_ok(), Ordering::Relaxed);
        }
    }
}
