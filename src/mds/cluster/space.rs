//! Whether drives have room for writers.
//!
//! A data server can fail a write only with EIO, and this server with ENOSPC. So when a tier nears full, its writers
//! get no more layouts, and send their writes here.

use std::fmt::Debug;

use fanfs_layout::{DriveId, Placement};
use fanfs_rt::rng::HashSet;

use super::map::Zone;
use super::status::{DriveStatus, HEADROOM_BYTES_MIN};
use super::view::ClusterView;
use crate::txn::Txn;

/// The most of a segment that has to fit for a layout. Most files never fill theirs.
const LAYOUT_BYTES_MAX: u64 = 256 << 20;

/// The most that the mover's demand counts for, which is about what it has in flight.
const DEMAND_BYTES_MAX: u64 = 4 << 30;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

/// What is known of the drives' space. Its figures are estimates, which each heartbeat corrects.
#[derive(Clone, Copy)]
pub struct Space<'v>(pub(super) &'v ClusterView<'v>);

impl ClusterView<'_> {
    pub fn space(&self) -> Space<'_> {
        Space(self)
    }
}

impl Space<'_> {
    fn holds(self, drive: DriveId, condition: impl FnOnce(DriveStatus) -> bool) -> bool {
        self.0.status_of(drive).is_some_and(condition)
    }

    fn change(self, drive: DriveId, change: impl FnOnce(&mut DriveStatus)) {
        if let Some(drive) = self.0.map.drives.get(&drive) {
            change(&mut drive.status.lock());
        }
    }

    fn change_on_commit(
        self,
        txn: &mut Txn,
        drive: DriveId,
        change: impl FnOnce(&mut DriveStatus) + 'static,
    ) {
        if let Some(status) = self.0.map.drives.get(&drive).map(|drive| drive.status.clone()) {
            txn.on_commit(move || change(&mut status.lock()));
        }
    }

    /// Gives the space of the drives that serve, each file system counted once.
    pub fn capacity(self) -> Capacity {
        let (mut sum, mut counted) = (Capacity::default(), HashSet::default());
        for report in self.0.all_serving().filter_map(|(_, status)| status.report) {
            if counted.insert(report.filesystem) {
                sum.total_bytes = sum.total_bytes.saturating_add(report.total_bytes);
                sum.free_bytes = sum.free_bytes.saturating_add(report.free_bytes);
            }
        }
        sum
    }

    pub fn total_bytes(self, drive: DriveId) -> u64 {
        self.0.status_of(drive).and_then(|status| status.report).map_or(0, |report| report.total_bytes)
    }

    pub fn free_bytes(self, drive: DriveId) -> u64 {
        self.0.status_of(drive).map_or(0, |status| status.free_bytes())
    }

    pub fn is_full(self, drive: DriveId) -> bool {
        self.holds(drive, |status| status.is_full())
    }

    /// Says whether a replica of this size would fit.
    pub fn has_room_for(self, drive: DriveId, bytes: u64) -> bool {
        self.holds(drive, |status| status.available_bytes() > bytes)
    }

    /// Says whether the drive should give data to others, as it should once it is half into the headroom that those keep.
    pub fn is_crowded(self, drive: DriveId) -> bool {
        self.0
            .serving([drive])
            .any(|(_, status)| status.free_bytes() + status.evictable_bytes < status.headroom_bytes() / 2)
    }

    /// Gives how much the drives of `zone` can take of copies that can wait.
    pub fn room_bytes(self, zone: Zone) -> u64 {
        let table = self.0.map.table_of(zone);
        let kept = table.drives().iter().copied().filter(|&drive| self.0.keeps(drive));
        self.0.serving(kept).fold(0, |sum, (_, status)| sum.saturating_add(status.room_bytes()))
    }

    /// Says whether a segment of `bytes` could be filled along `chain`, or else on other drives that its policy allows.
    pub fn has_room_for_layout(self, chain: &[DriveId], wanted: &Placement, bytes: u64) -> bool {
        let bytes = bytes.min(LAYOUT_BYTES_MAX);
        if chain.iter().all(|&drive| self.holds(drive, |status| status.takes_layouts_for(bytes))) {
            return true;
        }
        let (zone, mut others) = (Zone::for_writing(&wanted.destination), Vec::new());
        for (drive, status) in self.0.all_serving() {
            let is_allowed = self.0.lies_in(drive, zone) || self.0.lies_in(drive, Zone::Default);
            if is_allowed && status.takes_layouts_for(bytes) && self.0.placer().fits(drive, &others) {
                others.push(drive);
            }
            if others.len() >= wanted.min_copies as usize {
                return true;
            }
        }
        false
    }

    /// Notes that a layout is about to bring this much to each drive. Linux takes layouts long before it has sent their data.
    pub fn expect(self, txn: &mut Txn, chain: &[DriveId], bytes: u64) {
        for &drive in chain {
            self.change_on_commit(txn, drive, move |it| {
                it.expected_bytes = it.expected_bytes.saturating_add(bytes.min(LAYOUT_BYTES_MAX))
            });
        }
    }

    /// Sets room aside until the drive's next report.
    pub fn promise(self, txn: &mut Txn, drive: DriveId, bytes: u64) {
        self.change_on_commit(txn, drive, move |it| {
            it.promised_bytes = it.promised_bytes.saturating_add(bytes)
        });
    }

    /// As [`Self::promise`], for a transaction that goes on to place more. If it is rolled back, the drive only seems
    /// fuller until its next report.
    pub fn promise_at_once(self, drive: DriveId, bytes: u64) {
        self.change(drive, |it| it.promised_bytes = it.promised_bytes.saturating_add(bytes));
    }

    /// Notes that the mover would put this much on the drive if there were room.
    pub fn demand(self, txn: &mut Txn, drive: DriveId, bytes: u64) {
        self.change_on_commit(txn, drive, move |it| {
            it.demand_bytes = it.demand_bytes.saturating_add(bytes).min(DEMAND_BYTES_MAX).max(bytes)
        });
    }

    pub fn forget_demands(self) {
        for drive in self.0.map.drives.values() {
            drive.status.lock().demand_bytes = 0;
        }
    }

    pub fn note_evictable(self, drive: DriveId, bytes: u64) {
        self.change(drive, |it| it.evictable_bytes = bytes);
    }

    pub fn has_evictable(self, drive: DriveId) -> bool {
        self.holds(drive, |status| status.evictable_bytes > 0)
    }

    pub fn has_any_evictable(self) -> bool {
        self.0.all_serving().any(|(_, status)| status.evictable_bytes > 0)
    }

    /// Gives how much should be evicted. A drive can also be full for want of inodes, or under a quota.
    pub fn shortfall_bytes(self, drive: DriveId) -> u64 {
        let Some(status) = self.0.status_of(drive) else { return 0 };
        let shortfall = u64::try_from(i128::from(status.demand_bytes) - status.spare_bytes()).unwrap_or(0);
        shortfall.max(if status.is_full() { HEADROOM_BYTES_MIN } else { 0 })
    }

    /// Says whether the drive is at its limit of open objects.
    pub fn is_saturated(self, drive: DriveId) -> bool {
        self.holds(drive, |status| status.report.is_some_and(|report| report.is_saturated))
    }

    pub fn has_saturated_drive(self) -> bool {
        self.0.all_serving().any(|(_, status)| status.report.is_some_and(|report| report.is_saturated))
    }
}
