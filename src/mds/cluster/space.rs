//! Whether drives have room for writers.
//!
//! A data server can fail a write only with EIO, and this server with ENOSPC. So when a tier nears full, its writers
//! get no more layouts, and send their writes here.

use fanfs_control::DriveReport;
use fanfs_layout::{DriveId, Placement};
use tokio::time::Instant;

use super::{Cluster, Drive, Reach, Zone};

/// Of a drive's headroom, this much is kept from layouts, for the writes that come before the drive next reports.
const MARGIN_BYTES_MAX: u64 = 1 << 30;
/// Of a longer segment, only this much has to fit: most files never fill theirs.
const LAYOUT_BYTES_MAX: u64 = 256 << 20;
/// With each report, one part in this many of what layouts were expected to bring is taken never to come.
const EXPECTATION_DECAY: u64 = 8;

impl Drive {
    /// What could be written there, once cached copies have been evicted.
    fn available_bytes(&self) -> u64 {
        let free_bytes = self.report.map_or(0, |report| report.free_bytes);
        free_bytes.saturating_add(self.outlook.evictable_bytes).saturating_sub(self.outlook.promised_bytes)
    }

    fn takes_layouts_for(&self, bytes: u64) -> bool {
        let margin_bytes = self.headroom_bytes().min(MARGIN_BYTES_MAX);
        self.available_bytes().saturating_sub(self.outlook.expected_bytes)
            >= bytes.saturating_add(margin_bytes)
    }

    /// Gives the report before.
    pub(super) fn note_report(&mut self, report: DriveReport) -> Option<DriveReport> {
        let arrived_bytes = self.report.map_or(0, |old| old.free_bytes.saturating_sub(report.free_bytes));
        let expected_bytes = self.outlook.expected_bytes.saturating_sub(arrived_bytes);
        self.outlook.expected_bytes = expected_bytes - expected_bytes.div_ceil(EXPECTATION_DECAY);
        self.outlook.promised_bytes = 0;
        self.report.replace(report)
    }
}

impl Cluster {
    /// Whether a copy of this size would fit.
    pub fn has_room_for(&self, drive: DriveId, bytes: u64) -> bool {
        self.drives.get(&drive).is_some_and(|drive| drive.available_bytes() > bytes)
    }

    /// Whether it should give data to others. It is once it is half into the headroom that those must keep.
    pub fn is_crowded(&self, id: DriveId, now: Instant) -> bool {
        self.reach(id, now) == Reach::Serving
            && self.drives.get(&id).is_some_and(|drive| {
                drive.report.map_or(0, |it| it.free_bytes) + drive.outlook.evictable_bytes
                    < drive.headroom_bytes() / 2
            })
    }

    /// Whether a segment of `bytes` could be filled along `chain`, or else on other drives that its policy allows.
    pub fn has_room_for_layout(
        &self,
        chain: &[DriveId],
        wanted: &Placement,
        bytes: u64,
        now: Instant,
    ) -> bool {
        let has_room = |drive: &DriveId| self.drives[drive].takes_layouts_for(bytes.min(LAYOUT_BYTES_MAX));
        if chain.iter().all(has_room) {
            return true;
        }
        let zone = Zone::for_writing(&wanted.destination);
        let mut others = Vec::new();
        self.serving_drives(now).map(|(_, report)| report.drive).any(|drive| {
            let is_allowed = self.lies_in(drive, zone) || self.lies_in(drive, Zone::Default);
            if is_allowed && has_room(&drive) && self.fits(drive, &others, now) {
                others.push(drive);
            }
            others.len() >= wanted.min_copies as usize
        })
    }

    /// A layout is about to bring this much to each drive. Linux takes layouts long before it has sent their data.
    pub fn expect(&mut self, chain: &[DriveId], bytes: u64) {
        for &drive in chain {
            self.change_outlook(drive, |it| {
                it.expected_bytes = it.expected_bytes.saturating_add(bytes.min(LAYOUT_BYTES_MAX))
            });
        }
    }

    pub fn has_any_evictable(&self, now: Instant) -> bool {
        self.serving_drives(now).any(|(_, report)| self.has_evictable(report.drive))
    }

    /// Whether it is at its limit of open objects.
    pub fn is_saturated(&self, drive: DriveId) -> bool {
        self.drives.get(&drive).and_then(|drive| drive.report).is_some_and(|report| report.is_saturated)
    }

    /// Whether any drive is at its limit of open objects.
    pub fn has_saturated_drive(&self, now: Instant) -> bool {
        self.serving_drives(now).any(|(_, report)| report.is_saturated)
    }
}
