//! Which drives a tier has, and whether they have room for copies that can wait.
//!
//! Cached copies and moves between tiers leave each drive some headroom, so that they never cause a writer's ENOSPC.

use std::fmt;
use std::net::IpAddr;

use fanfs_layout::{Candidate, Destination, DriveId, Tier, place};
use tokio::time::Instant;

use super::placing::Spot;
use super::{Cluster, Drive, Duty};
use crate::tables::Tables;

const HEADROOM_SHARE: u64 = 50;
const HEADROOM_BYTES_MIN: u64 = 16 << 20;
/// About what the mover has in flight.
const DEMAND_BYTES_MAX: u64 = 4 << 30;

/// Some of the drives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone<'a> {
    /// Every drive, if no node has that tier.
    Default,
    Tier(&'a Tier),
    Node(&'a str),
    Anywhere,
}

impl<'a> Zone<'a> {
    pub fn of_tier(tier: &'a Tier) -> Self {
        if tier.is_default() { Self::Default } else { Self::Tier(tier) }
    }

    /// Data for a bucket is written to the default tier first.
    pub fn for_writing(destination: &'a Destination) -> Self {
        match destination {
            Destination::Drives(tier) => Self::of_tier(tier),
            Destination::Unset | Destination::Bucket(_) => Self::Default,
        }
    }
}

impl fmt::Display for Zone<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default | Self::Anywhere => write!(out, "tier {}", Tier::default()),
            Self::Tier(tier) => write!(out, "tier {tier}"),
            Self::Node(node) => write!(out, "node {node:?}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    On(DriveId),
    /// Once cached copies have been evicted.
    Soon(DriveId),
}

/// What is known about a drive's space beyond its last report.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Outlook {
    /// Given out since that report.
    pub promised_bytes: u64,
    /// What the write layouts of the last seconds have yet to bring.
    pub expected_bytes: u64,
    /// What the mover's present pass would put there.
    demand_bytes: u64,
    pub evictable_bytes: u64,
}

impl Drive {
    pub(super) fn headroom_bytes(&self) -> u64 {
        self.report.map_or(0, |report| report.total_bytes / HEADROOM_SHARE).max(HEADROOM_BYTES_MIN)
    }

    /// Beyond its headroom, or short of it.
    fn spare_bytes(&self) -> i128 {
        i128::from(self.report.map_or(0, |report| report.free_bytes))
            - i128::from(self.outlook.promised_bytes)
            - i128::from(self.headroom_bytes())
    }

    /// The same, if all that can be were evicted.
    fn room_bytes(&self) -> u64 {
        u64::try_from(self.spare_bytes() + i128::from(self.outlook.evictable_bytes)).unwrap_or(0)
    }
}

impl Cluster {
    pub fn tier_of(&self, drive: DriveId) -> Option<&Tier> {
        self.drives.get(&drive).map(|drive| &drive.record.tier)
    }

    pub fn node_name(&self, node: super::NodeId) -> &str {
        &self.node(node).name
    }

    pub fn node_name_of(&self, drive: DriveId) -> Option<&str> {
        self.drives.get(&drive).map(|drive| &drive.record.node[..])
    }

    pub fn lies_in(&self, drive: DriveId, zone: Zone) -> bool {
        self.drives.get(&drive).is_some_and(|Drive { record, .. }| match zone {
            Zone::Default => !self.has_default_tier || record.tier.is_default(),
            Zone::Tier(tier) => record.tier == *tier,
            Zone::Node(name) => record.node == name,
            Zone::Anywhere => true,
        })
    }

    pub fn has_drives_in(&self, zone: Zone) -> bool {
        self.drives.iter().any(|(&id, drive)| drive.record.duty != Duty::Removed && self.lies_in(id, zone))
    }

    /// Says whether that has changed where data without a tier belongs.
    pub(super) fn note_tiers(&mut self) -> bool {
        let has_default_tier = self.has_drives_in(Zone::Tier(&Tier::default()));
        std::mem::replace(&mut self.has_default_tier, has_default_tier) != has_default_tier
    }

    pub(super) fn survey_other_tiers(&mut self, tables: &mut Tables) {
        for drive in self.drives_with(|duty| duty != Duty::Removed) {
            if self.tier_of(drive).is_some_and(|tier| !tier.is_default()) {
                self.ask_for_survey(tables, drive);
            }
        }
    }

    /// The drives of `zone` that take data, with their room.
    fn roomy_drives(&self, zone: Zone, now: Instant) -> impl Iterator<Item = Candidate<super::NodeId>> {
        let drives = self.serving_drives(now).map(|(node, report)| (node, report.drive));
        drives
            .filter(move |&(_, drive)| self.keeps(drive) && self.lies_in(drive, zone))
            .map(|(node, drive)| Candidate { node, drive, free_bytes: self.drives[&drive].room_bytes() })
    }

    pub fn room_bytes(&self, zone: Zone, now: Instant) -> u64 {
        self.roomy_drives(zone, now).fold(0, |sum, drive| sum.saturating_add(drive.free_bytes))
    }

    /// For a copy that can wait. `favourite` is taken if it will do.
    pub fn find_room(
        &self,
        (zone, favourite): (Zone, Option<DriveId>),
        will_do: impl Fn(DriveId) -> bool,
        (spot, bytes): (Spot, u64),
        now: Instant,
    ) -> Option<Room> {
        let fitting: Vec<_> =
            self.roomy_drives(zone, now).filter(|it| it.free_bytes > bytes && will_do(it.drive)).collect();
        let favourite = favourite.filter(|&favourite| fitting.iter().any(|it| it.drive == favourite));
        let drive = favourite.or_else(|| place(&fitting, spot, 0, bytes))?;
        let is_free = self.drives[&drive].spare_bytes() >= bytes.into() && !self.is_full(drive);
        Some(if is_free { Room::On(drive) } else { Room::Soon(drive) })
    }

    /// A drive of the writer's own node with room for a whole segment, which is then spoken for.
    pub fn place_locally(&mut self, client: IpAddr, spot: Spot, bytes: u64, now: Instant) -> Option<DriveId> {
        let will_do = |drive| self.is_local(drive, client) && !self.is_full(drive);
        let (Room::On(drive) | Room::Soon(drive)) =
            self.find_room((Zone::Anywhere, None), will_do, (spot, bytes), now)?;
        self.promise(drive, bytes);
        Some(drive)
    }

    pub(super) fn change_outlook(&mut self, drive: DriveId, change: impl FnOnce(&mut Outlook)) {
        self.drives.get_mut(&drive).map(|drive| &mut drive.outlook).map(change);
    }

    pub fn promise(&mut self, drive: DriveId, bytes: u64) {
        self.change_outlook(drive, |it| it.promised_bytes = it.promised_bytes.saturating_add(bytes));
    }

    pub fn demand(&mut self, drive: DriveId, bytes: u64) {
        self.change_outlook(drive, |it| {
            it.demand_bytes = it.demand_bytes.saturating_add(bytes).min(DEMAND_BYTES_MAX).max(bytes);
        });
    }

    pub fn forget_demands(&mut self) {
        self.drives.values_mut().for_each(|drive| drive.outlook.demand_bytes = 0);
    }

    pub fn note_evictable(&mut self, drive: DriveId, bytes: u64) {
        self.change_outlook(drive, |it| it.evictable_bytes = bytes);
    }

    pub fn has_evictable(&self, drive: DriveId) -> bool {
        self.drives.get(&drive).is_some_and(|drive| drive.outlook.evictable_bytes > 0)
    }

    /// How much should be evicted. A drive can also be full for want of inodes, or under a quota.
    pub fn shortfall_bytes(&self, id: DriveId) -> u64 {
        let Some(drive) = self.drives.get(&id) else { return 0 };
        let shortfall =
            u64::try_from(i128::from(drive.outlook.demand_bytes) - drive.spare_bytes()).unwrap_or(0);
        shortfall.max(if self.is_full(id) { HEADROOM_BYTES_MIN } else { 0 })
    }
}
