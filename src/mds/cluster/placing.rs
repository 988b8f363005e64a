//! Choosing drives: for new copies, for a chain and for a reader.

use std::net::IpAddr;
use std::time::Duration;

use fanfs_control::{DriveCondition, DriveReport};
use fanfs_layout::{Candidate, DriveId, FileId, Placement, SegmentIndex, place, scatter};
use tokio::time::Instant;
use tracing::warn;

use super::{Cluster, NodeId, Reach, Zone};
use crate::data::Object;
use crate::error::FsError;

/// How long two nodes that could not reach each other share no chain and no move.
const BROKEN_PAIR_KEPT: Duration = Duration::from_secs(60);

const HEADS_TRIED_MAX: u32 = 8;

pub type Spot = (FileId, SegmentIndex);

impl Cluster {
    fn pair(&self, one: DriveId, other: DriveId) -> Option<(NodeId, NodeId)> {
        let (one, other) = (self.drives.get(&one)?.node, self.drives.get(&other)?.node);
        Some((one.min(other), one.max(other)))
    }

    /// Says whether the fault is between the two. It is not if either has just been away itself.
    pub fn note_unreachable(&mut self, from: DriveId, to: DriveId, now: Instant) -> bool {
        let is_steady = |node| self.is_steady(node, now);
        let Some(pair) = self.pair(from, to).filter(|&(one, other)| is_steady(one) && is_steady(other))
        else {
            return false;
        };
        self.broken_pairs.retain(|_, &mut since| now < since + BROKEN_PAIR_KEPT);
        if self.broken_pairs.insert(pair, now).is_none() {
            warn!("{} cannot reach {}", self.describe(from), self.describe(to));
        }
        true
    }

    pub(super) fn broken_pairs(&self, now: Instant) -> impl Iterator<Item = [NodeId; 2]> {
        let pairs = self.broken_pairs.iter().filter(move |&(_, &since)| now < since + BROKEN_PAIR_KEPT);
        pairs.map(|(&pair, _)| pair.into())
    }

    pub fn are_connected(&self, one: DriveId, other: DriveId, now: Instant) -> bool {
        let since = || self.pair(one, other).and_then(|pair| self.broken_pairs.get(&pair));
        self.broken_pairs.is_empty() || since().is_none_or(|&since| now >= since + BROKEN_PAIR_KEPT)
    }

    pub fn share_a_domain(&self, one: DriveId, other: DriveId) -> bool {
        let domain = |drive| self.drives.get(&drive).map(|drive| &drive.record.failure_domain);
        domain(one) == domain(other)
    }

    /// Whether a copy on `drive` would add to those `beside` it.
    pub fn fits(&self, drive: DriveId, beside: &[DriveId], now: Instant) -> bool {
        let goes_with = |&other| !self.share_a_domain(drive, other) && self.are_connected(drive, other, now);
        self.keeps(drive) && beside.iter().all(goes_with)
    }

    pub fn takes_data(&self, drive: DriveId, now: Instant) -> bool {
        self.reach(drive, now) == Reach::Serving && self.keeps(drive) && !self.is_full(drive)
    }

    /// A drive for one more durable copy. What its own tier cannot take goes to the default one.
    pub fn place(
        &self,
        (wanted, beside): (&Placement, &[DriveId]),
        spot: Spot,
        wanted_bytes: u64,
        now: Instant,
    ) -> Result<DriveId, FsError> {
        let zone = Zone::for_writing(&wanted.destination);
        let within = |zone| self.place_within(zone, beside, spot, wanted_bytes, now);
        match within(zone) {
            Err(error) if zone != Zone::Default && !self.is_unsure(now) => {
                within(Zone::Default).map_err(|other| if self.has_drives_in(zone) { error } else { other })
            }
            placed => placed,
        }
    }

    fn place_within(
        &self,
        zone: Zone,
        beside: &[DriveId],
        spot: Spot,
        wanted_bytes: u64,
        now: Instant,
    ) -> Result<DriveId, FsError> {
        let fits = |drive| self.lies_in(drive, zone) && self.fits(drive, beside, now);
        let fitting = || self.serving_drives(now).filter(|(_, report)| fits(report.drive));
        let candidate = |(node, DriveReport { drive, free_bytes, .. })| Candidate {
            node,
            drive,
            free_bytes: free_bytes.saturating_add(self.drives[&drive].outlook.evictable_bytes),
        };
        let candidates: Vec<_> = fitting()
            .filter(|(_, report)| report.condition == DriveCondition::Healthy)
            .map(candidate)
            .collect();
        place(&candidates, spot, beside.len() as u64, wanted_bytes).ok_or_else(|| {
            let may_free =
                self.is_unsure(now) || fitting().any(|(_, report)| self.has_evictable(report.drive));
            if fitting().next().is_some() && !may_free { FsError::NoSpace } else { FsError::Wait }
        })
    }

    /// Whether a silent node may be back in a moment, as all are just after a start.
    pub fn is_unsure(&self, now: Instant) -> bool {
        self.nodes
            .iter()
            .any(|node| !node.drives.is_empty() && !node.is_up(now) && !node.lease_has_lapsed(now))
    }

    /// Extends `chain` as far as is wanted and can be had.
    pub fn place_chain(
        &self,
        chain: Vec<DriveId>,
        wanted: &Placement,
        spot: Spot,
        wanted_bytes: u64,
        now: Instant,
    ) -> Result<Vec<DriveId>, FsError> {
        // A head that cannot reach the others is passed over for that of a later segment.
        let heads = if self.broken_pairs(now).next().is_some() { HEADS_TRIED_MAX } else { 0 };
        let spots = (0..heads).map(|later| (spot.0, SegmentIndex(spot.1.0 + later)));
        let mut chains =
            spots.filter_map(|spot| self.extend_chain(chain.clone(), wanted, spot, wanted_bytes, now).ok());
        match chains.find(|chain| chain.len() == wanted.copies as usize) {
            Some(whole) => Ok(whole),
            None => self.extend_chain(chain, wanted, spot, wanted_bytes, now),
        }
    }

    fn extend_chain(
        &self,
        mut chain: Vec<DriveId>,
        wanted: &Placement,
        spot: Spot,
        wanted_bytes: u64,
        now: Instant,
    ) -> Result<Vec<DriveId>, FsError> {
        while chain.len() < wanted.copies as usize {
            match self.place((wanted, &chain), spot, wanted_bytes, now) {
                Ok(drive) => chain.push(drive),
                Err(error) if chain.len() < wanted.min_copies as usize || self.is_unsure(now) => {
                    return Err(error);
                }
                Err(_) => break,
            }
        }
        Ok(chain)
    }

    /// Up to `copies` of these that can pass writes on to each other. Those that are to stay, and that reach most others, come first.
    pub fn chain_among(&self, mut drives: Vec<DriveId>, copies: u32, now: Instant) -> Vec<DriveId> {
        let node_of = |drive| self.drives.get(&drive).map(|drive| drive.node);
        let breaks =
            |drive| self.broken_pairs(now).filter(|pair| pair.map(Some).contains(&node_of(drive))).count();
        drives.sort_by_key(|&drive| (!self.keeps(drive), breaks(drive)));
        let mut chain = Vec::new();
        for drive in drives {
            // A node that passed a write on to itself would wait for its own lock on the range.
            let goes_with =
                |&other: &DriveId| node_of(drive) != node_of(other) && self.are_connected(drive, other, now);
            if chain.len() < copies as usize && chain.iter().all(goes_with) {
                chain.push(drive);
            }
        }
        chain
    }

    /// For reading what no drive holds: a hole, or a remote copy. It lies in `zone` if one there serves.
    pub fn any_drive(&self, zone: Zone, spot: Spot, now: Instant) -> Result<DriveId, FsError> {
        let candidate =
            |(node, report): (_, DriveReport)| Candidate { node, drive: report.drive, free_bytes: 0 };
        let within = |zone| {
            let drives = self.serving_drives(now).filter(|(_, report)| self.lies_in(report.drive, zone));
            place(&drives.map(candidate).collect::<Vec<_>>(), spot, 0, 0)
        };
        within(zone).or_else(|| within(Zone::Anywhere)).ok_or(FsError::Wait)
    }

    pub fn is_local(&self, drive: DriveId, client: IpAddr) -> bool {
        let networks = self.drives.get(&drive).map_or(&[][..], |drive| &self.node(drive.node).local_clients);
        networks.iter().any(|network| network.contains(&client))
    }

    /// A client's own node first, then cached copies, each in an order that differs between clients and objects.
    pub fn sort_for_reader(&self, drives: &mut [DriveId], object: &Object, client: Option<IpAddr>) {
        let number = client.map_or(0, |client| match client {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits() as u64,
        });
        drives.sort_by_key(|&drive| {
            let is_local = client.is_some_and(|client| self.is_local(drive, client));
            let is_durable = object.replica(drive).is_some_and(|replica| replica.is_durable());
            (!is_local, is_durable, scatter(object.id.0 ^ scatter(number ^ scatter(drive.0.into()))))
        });
    }
}
