//! Choosing drives: for new replicas, for a chain and for a reader.
//!
//! A choice weighs one group of a zone's drives, and turns to the next only if none there will do. So it costs the
//! same in a cluster of any size, unless it ends in a refusal.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::net::IpAddr;

use fanfs_layout::{Candidate, Draw, DriveId, FileId, Placement, SegmentIndex, place, scatter};
use smallvec::SmallVec;

use super::map::{NodeId, Zone};
use super::status::DriveStatus;
use super::view::ClusterView;
use crate::error::FsError;
use crate::schema::Object;

const HEADS_TRIED_MAX: u32 = 8;

type Candidates = SmallVec<[Candidate<NodeId>; 8]>;

/// The file and segment that decide between drives which would do equally well.
pub type Spot = (FileId, SegmentIndex);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    On(DriveId),
    /// Once cached copies have been evicted.
    Soon(DriveId),
}

#[derive(Clone, Copy)]
pub struct Placer<'v>(&'v ClusterView<'v>);

impl ClusterView<'_> {
    pub fn placer(&self) -> Placer<'_> {
        Placer(self)
    }
}

impl Placer<'_> {
    /// Gives those of `drives` that serve and to which `weigh` gives a weight, which is their free space.
    ///
    /// Slow ones are left out, if as many others have room for `bytes`. When most drives stall, the load is to blame,
    /// and the few others could not bear it.
    fn candidates(
        self,
        drives: impl IntoIterator<Item = DriveId>,
        bytes: u64,
        weigh: impl Fn(DriveId, &DriveStatus) -> Option<u64>,
    ) -> Candidates {
        let (mut candidates, mut slow, mut roomy_count) = (Candidates::new(), Vec::new(), 0);
        for (drive, status) in self.0.serving(drives) {
            let Some((node, free_bytes)) = self.0.node_of(drive).zip(weigh(drive, &status)) else { continue };
            candidates.push(Candidate { node, drive, free_bytes });
            if status.is_slow() {
                slow.push(drive);
            } else if status.room_bytes() >= bytes {
                roomy_count += 1;
            }
        }
        if slow.len() <= roomy_count {
            candidates.retain(|candidate| !slow.contains(&candidate.drive));
        }
        candidates
    }

    /// Chooses among the [`Self::candidates`] of `zone`.
    fn choose(
        self,
        zone: Zone,
        spot: Spot,
        draw: Draw,
        bytes: u64,
        weigh: impl Fn(DriveId, &DriveStatus) -> Option<u64>,
    ) -> Option<DriveId> {
        let (table, mut cramped) = (self.0.map.table_of(zone), None);
        let turn = scatter(spot.0.0 ^ scatter(draw.number())).wrapping_add(spot.1.0.into());
        for group in table.groups(turn) {
            let candidates = self.candidates(group, bytes, &weigh);
            let chosen = place(&candidates, spot, draw, bytes);
            if candidates.iter().any(|candidate| candidate.free_bytes >= bytes) {
                return chosen;
            }
            cramped = cramped.or(chosen);
        }
        cramped
    }

    /// Says whether a replica on `drive` would add to those `beside` it.
    pub fn fits(self, drive: DriveId, beside: &[DriveId]) -> bool {
        self.0.keeps(drive)
            && beside
                .iter()
                .all(|&other| !self.0.share_a_domain(drive, other) && self.0.are_connected(drive, other))
    }

    /// Gives a drive's weight for a durable replica, unless it cannot take one `beside` those.
    fn weight_beside(self, beside: &[DriveId], drive: DriveId, status: &DriveStatus) -> Option<u64> {
        (!status.is_full() && self.fits(drive, beside))
            .then(|| status.free_bytes().saturating_add(status.evictable_bytes))
    }

    /// Gives the drive whose turn it is to follow `chain`, if that goes with it. A writer waits for the node that
    /// receives most, and a choice among only the drives that fit would load them unevenly.
    fn next_in_turn(self, wanted: &Placement, chain: &[DriveId], spot: Spot, bytes: u64) -> Option<DriveId> {
        if chain.is_empty() {
            return None;
        }
        let (zone, draw) = (Zone::for_writing(&wanted.destination), Draw::Following(chain.len() as u64));
        self.choose(zone, spot, draw, bytes, |drive, status| self.weight_beside(&[], drive, status))
            .filter(|&drive| self.fits(drive, chain))
    }

    /// Chooses a drive for one more durable replica. What its own tier cannot take goes to the default one.
    pub fn place(
        self,
        wanted: &Placement,
        beside: &[DriveId],
        spot: Spot,
        bytes: u64,
    ) -> Result<DriveId, FsError> {
        let zone = Zone::for_writing(&wanted.destination);
        let within = |zone| self.place_within(zone, beside, spot, bytes);
        match within(zone) {
            Err(error) if zone != Zone::Default && !self.0.is_unsure() => {
                within(Zone::Default).map_err(|other| if self.0.has_drives_in(zone) { error } else { other })
            }
            placed => placed,
        }
    }

    fn place_within(
        self,
        zone: Zone,
        beside: &[DriveId],
        spot: Spot,
        bytes: u64,
    ) -> Result<DriveId, FsError> {
        let table = self.0.map.table_of(zone);
        let taken: BTreeSet<_> = beside
            .iter()
            .filter(|&&drive| self.0.lies_in(drive, zone) && self.0.counts(drive))
            .filter_map(|&drive| Some(&self.0.record(drive)?.failure_domain))
            .collect();
        if taken.len() >= table.failure_domains() {
            return Err(FsError::Wait);
        }
        let weigh = |drive, status: &DriveStatus| self.weight_beside(beside, drive, status);
        self.choose(zone, spot, Draw::Apart(beside.len() as u64), bytes, weigh).ok_or_else(|| {
            let fitting =
                || self.0.serving(table.drives().iter().copied().filter(|&drive| self.fits(drive, beside)));
            let may_free = self.0.is_unsure()
                || fitting().any(|(_, status)| status.evictable_bytes > 0 || !status.is_full());
            if fitting().next().is_some() && !may_free { FsError::NoSpace } else { FsError::Wait }
        })
    }

    /// Extends `chain` as far as is wanted and can be had.
    pub fn place_chain(
        self,
        chain: Vec<DriveId>,
        wanted: &Placement,
        spot: Spot,
        bytes: u64,
    ) -> Result<Vec<DriveId>, FsError> {
        // A head that cannot reach the others is passed over for that of a later segment.
        let heads = if self.0.broken_pairs().is_empty() { 0 } else { HEADS_TRIED_MAX };
        let spots = (0..heads).map(|later| (spot.0, SegmentIndex(spot.1.0 + later)));
        let mut chains = spots.filter_map(|spot| self.extend_chain(chain.clone(), wanted, spot, bytes).ok());
        match chains.find(|chain| chain.len() == wanted.copies as usize) {
            Some(whole) => Ok(whole),
            None => self.extend_chain(chain, wanted, spot, bytes),
        }
    }

    fn extend_chain(
        self,
        mut chain: Vec<DriveId>,
        wanted: &Placement,
        spot: Spot,
        bytes: u64,
    ) -> Result<Vec<DriveId>, FsError> {
        while chain.len() < wanted.copies as usize {
            let in_turn = self.next_in_turn(wanted, &chain, spot, bytes);
            match in_turn.map_or_else(|| self.place(wanted, &chain, spot, bytes), Ok) {
                Ok(drive) => chain.push(drive),
                Err(error) if chain.len() < wanted.min_copies as usize || self.0.is_unsure() => {
                    return Err(error);
                }
                Err(_) => break,
            }
        }
        Ok(chain)
    }

    /// Gives up to `copies` of `drives` that can pass writes on to each other. Those that are to stay, and that reach
    /// most others, come first.
    pub fn chain_among(self, mut drives: Vec<DriveId>, copies: u32) -> Vec<DriveId> {
        let (view, broken_pairs) = (self.0, self.0.broken_pairs());
        let breaks =
            |drive| broken_pairs.iter().filter(|pair| pair.map(Some).contains(&view.node_of(drive))).count();
        drives.sort_by_key(|&drive| (!view.keeps(drive), breaks(drive)));
        let mut chain = Vec::new();
        for drive in drives {
            // A node that passed a write on to itself would wait for its own lock on the range.
            let goes_with = |&other: &DriveId| {
                view.node_of(drive) != view.node_of(other) && view.are_connected(drive, other)
            };
            if chain.len() < copies as usize && chain.iter().all(goes_with) {
                chain.push(drive);
            }
        }
        chain
    }

    /// Chooses a drive of `zone` that serves and `will_do`, whatever its space.
    pub fn any_drive_where(
        self,
        zone: Zone,
        spot: Spot,
        will_do: impl Fn(DriveId) -> bool,
    ) -> Option<DriveId> {
        self.choose(zone, spot, Draw::HEAD, 0, |drive, _| will_do(drive).then_some(0))
    }

    /// Chooses a drive for reading what none holds: a hole, or a remote copy. It lies in `zone` if one there serves.
    pub fn any_drive(self, zone: Zone, spot: Spot) -> Result<DriveId, FsError> {
        [zone, Zone::Anywhere]
            .into_iter()
            .find_map(|zone| self.any_drive_where(zone, spot, |_| true))
            .ok_or(FsError::Wait)
    }

    /// Finds room for a copy that can wait. `favourite` is taken if it will do.
    pub fn find_room(
        self,
        zone: Zone,
        favourite: Option<DriveId>,
        will_do: impl Fn(DriveId) -> bool,
        spot: Spot,
        bytes: u64,
    ) -> Option<Room> {
        let weigh = |drive, status: &DriveStatus| {
            Some(status.room_bytes()).filter(|&room| room > bytes && self.0.keeps(drive) && will_do(drive))
        };
        let favourite = self
            .0
            .serving(favourite)
            .find(|(drive, status)| self.0.lies_in(*drive, zone) && weigh(*drive, status).is_some());
        let drive = favourite
            .map(|(drive, _)| drive)
            .or_else(|| self.choose(zone, spot, Draw::HEAD, bytes, weigh))?;
        let status = self.0.status_of(drive)?;
        Some(if status.spare_bytes() >= bytes.into() && !status.is_full() {
            Room::On(drive)
        } else {
            Room::Soon(drive)
        })
    }

    /// Chooses a drive of the writer's own node with room for a whole segment.
    pub fn place_locally(self, client: IpAddr, spot: Spot, bytes: u64) -> Option<DriveId> {
        let drives = self
            .0
            .map
            .nodes_of_client(client)
            .into_iter()
            .flat_map(|node| self.0.map.node(node).drives.iter().copied());
        let weigh = |drive, status: &DriveStatus| {
            Some(status.room_bytes()).filter(|&room| room > bytes && self.0.keeps(drive) && !status.is_full())
        };
        let candidates = self.candidates(drives, bytes, weigh);
        place(&candidates, spot, Draw::HEAD, bytes)
    }

    /// Puts a client's own node first, then cached copies, each in an order that differs between clients and objects.
    /// Slow drives come last.
    pub fn sort_for_reader(self, drives: &mut [DriveId], object: &Object, client: Option<IpAddr>) {
        let number = client.map_or(0, |client| match client {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits() as u64,
        });
        // A heartbeat can change a key in the midst of the sort.
        drives.sort_by_cached_key(|&drive| {
            let is_local = client.is_some_and(|client| self.0.is_local(drive, client));
            let is_durable = object.replica(drive).is_some_and(|replica| replica.is_durable());
            (
                self.0.is_slow(drive),
                !is_local,
                is_durable,
                scatter(object.id.0 ^ scatter(number ^ scatter(drive.0.into()))),
            )
        });
    }
}
