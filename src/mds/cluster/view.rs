//! Questions about nodes and drives, answered for one moment.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use fanfs_control::{Drives, Link};
use fanfs_layout::{DriveId, Tier};
use tokio::time::Instant;
use tracing::warn;

use super::Cluster;
use super::map::{ClusterMap, NodeId, Zone};
use super::status::{Address, DriveStatus, Liveness};
use crate::error::FsError;
use crate::schema::{AdminState, DriveRecord};

/// How long two nodes that could not reach each other share no chain and no move.
const BROKEN_PAIR_KEPT: Duration = Duration::from_secs(60);

pub struct ClusterView<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) map: arc_swap::Guard<Arc<ClusterMap>>,
    pub(super) now: Instant,
}

/// A node that has a drive.
pub struct Member {
    pub name: String,
    /// The node's link and address, while it is up.
    pub up: Option<(Link, Address)>,
}

impl ClusterView<'_> {
    pub fn has_drives(&self) -> bool {
        !self.map.drives.is_empty()
    }

    pub fn record(&self, drive: DriveId) -> Option<&DriveRecord> {
        self.map.record(drive)
    }

    pub fn admin_state(&self, drive: DriveId) -> AdminState {
        self.record(drive).map_or(AdminState::Removed, |record| record.admin_state)
    }

    pub fn drives_with(&self, wanted: impl Fn(AdminState) -> bool) -> Vec<DriveId> {
        self.map
            .drives
            .values()
            .filter(|drive| wanted(drive.record.admin_state))
            .map(|drive| drive.record.id)
            .collect()
    }

    /// Gives the drives in use that an admin's command names.
    pub fn named(&self, Drives { node, path }: &Drives) -> Vec<DriveId> {
        let mut drives = self.map.table_of(Zone::Node(node)).drives().to_vec();
        drives.retain(|drive| path.as_ref().is_none_or(|path| self.map.drives[drive].record.path == *path));
        drives.sort();
        drives
    }

    /// Says whether a replica on the drive protects the data.
    pub fn counts(&self, drive: DriveId) -> bool {
        self.record(drive)
            .is_some_and(|record| !record.is_given_up && record.admin_state != AdminState::Removed)
    }

    /// Says whether a replica on the drive may stay.
    pub fn keeps(&self, drive: DriveId) -> bool {
        self.counts(drive) && self.admin_state(drive) != AdminState::Draining
    }

    pub fn describe(&self, drive: DriveId) -> String {
        match self.record(drive) {
            Some(record) => format!("drive {:?} of node {:?}", record.path, record.node),
            None => format!("the unknown drive {}", drive.0),
        }
    }

    pub fn tier_of(&self, drive: DriveId) -> Option<&Tier> {
        Some(&self.record(drive)?.tier)
    }

    pub fn node_of(&self, drive: DriveId) -> Option<NodeId> {
        Some(self.map.drives.get(&drive)?.node)
    }

    pub fn node_name(&self, node: NodeId) -> &str {
        &self.map.node(node).name
    }

    pub fn node_name_of(&self, drive: DriveId) -> Option<&str> {
        Some(&self.record(drive)?.node)
    }

    pub fn lies_in(&self, drive: DriveId, zone: Zone) -> bool {
        self.map.lies_in(drive, zone)
    }

    pub fn has_drives_in(&self, zone: Zone) -> bool {
        !self.map.table_of(zone).drives().is_empty()
    }

    pub fn share_a_domain(&self, one: DriveId, other: DriveId) -> bool {
        let domain = |drive| self.record(drive).map(|record| &record.failure_domain);
        domain(one) == domain(other)
    }

    /// Says whether `client` runs on the drive's node.
    pub fn is_local(&self, drive: DriveId, client: IpAddr) -> bool {
        self.node_of(drive).is_some_and(|node| {
            self.map.node(node).local_clients.iter().any(|network| network.contains(&client))
        })
    }

    pub(super) fn status_of(&self, drive: DriveId) -> Option<DriveStatus> {
        Some(*self.map.drives.get(&drive)?.status.lock())
    }

    fn liveness_and_status(&self, drive: DriveId) -> Option<(Liveness, DriveStatus)> {
        let drive =
            self.map.drives.get(&drive).filter(|drive| drive.record.admin_state != AdminState::Removed)?;
        let (node, status) = (self.map.node(drive.node).status.lock(), *drive.status.lock());
        Some((node.liveness(&status, self.now), status))
    }

    pub fn liveness(&self, drive: DriveId) -> Liveness {
        self.liveness_and_status(drive).map_or(Liveness::Failed, |(liveness, _)| liveness)
    }

    pub fn serves(&self, drive: DriveId) -> bool {
        self.liveness(drive) == Liveness::Serving
    }

    /// Gives those of `drives` that serve, with their figures.
    pub(super) fn serving(
        &self,
        drives: impl IntoIterator<Item = DriveId>,
    ) -> impl Iterator<Item = (DriveId, DriveStatus)> {
        drives.into_iter().filter_map(|drive| match self.liveness_and_status(drive)? {
            (Liveness::Serving, status) => Some((drive, status)),
            _ => None,
        })
    }

    pub(super) fn all_serving(&self) -> impl Iterator<Item = (DriveId, DriveStatus)> {
        self.serving(self.map.nodes.iter().flat_map(|node| node.drives.iter().copied()))
    }

    pub fn is_slow(&self, drive: DriveId) -> bool {
        self.status_of(drive).is_some_and(|status| status.is_slow())
    }

    pub fn has_serving_drive(&self) -> bool {
        self.all_serving().next().is_some()
    }

    pub fn takes_data(&self, drive: DriveId) -> bool {
        self.keeps(drive) && self.serving([drive]).any(|(_, status)| !status.is_full())
    }

    /// Says whether a silent node may be back in a moment, as all are just after a start.
    pub fn is_unsure(&self) -> bool {
        let mut statuses =
            self.map.nodes.iter().filter(|node| !node.drives.is_empty()).map(|node| node.status.lock());
        statuses.any(|status| !status.is_up(self.now) && !status.lease_has_lapsed(self.now))
    }

    /// Says whether a node that clients may still be calling does not serve. One that has been removed since counts too.
    pub fn has_absent_node(&self) -> bool {
        self.map.nodes.iter().any(|node| node.was_in_use && !node.status.lock().is_up(self.now))
    }

    /// Says whether the node has served for a while, so that a failure to reach it is not its own.
    pub fn is_steady(&self, node: NodeId) -> bool {
        self.map.nodes.get(node.0 as usize).is_some_and(|node| node.status.lock().is_steady(self.now))
    }

    pub fn address(&self, node: NodeId) -> Option<Address> {
        self.map.nodes.get(node.0 as usize)?.status.lock().address
    }

    /// Gives all of a node's addresses for a client that reached this server at `reached`. Each call begins with the
    /// next, as Linux keeps to the first that answers.
    pub fn next_addresses(&self, node: NodeId, reached: IpAddr) -> Option<(Address, Vec<SocketAddr>)> {
        let mut status = self.map.nodes.get(node.0 as usize)?.status.lock();
        let address = status.address?;
        let mut addresses = [&[address.for_client(reached)], &status.other_addresses[..]].concat();
        let first = status.address_turn % addresses.len();
        addresses.rotate_left(first);
        status.address_turn = first + 1;
        Some((address, addresses))
    }

    pub fn members(&self) -> impl Iterator<Item = Member> {
        self.map.nodes.iter().filter(|node| !node.drives.is_empty()).map(|node| {
            let status = node.status.lock();
            Member {
                name: node.name.clone(),
                up: status.link.clone().zip(status.address).filter(|_| status.is_up(self.now)),
            }
        })
    }

    /// Gives the node that serves `drive` now.
    pub fn server_of(&self, drive: DriveId) -> Result<(NodeId, Address), FsError> {
        let node = self.node_of(drive).ok_or(FsError::Io)?;
        self.address(node).filter(|_| self.serves(drive)).map(|address| (node, address)).ok_or(FsError::Wait)
    }

    pub fn link_to(&self, drive: DriveId) -> Result<Link, FsError> {
        self.map.node(self.server_of(drive)?.0).status.lock().link.clone().ok_or(FsError::Wait)
    }

    /// Gives where the node of `from` finds `to`, unless it has that drive itself.
    pub fn peer_address(&self, from: DriveId, to: DriveId) -> Result<Option<SocketAddr>, FsError> {
        let ((node, address), reached) = (self.server_of(to)?, self.link_to(from)?.connection().local());
        Ok((Some(node) != self.node_of(from)).then(|| address.for_client(reached.ip())))
    }

    fn pair(&self, one: DriveId, other: DriveId) -> Option<(NodeId, NodeId)> {
        let (one, other) = (self.node_of(one)?, self.node_of(other)?);
        Some((one.min(other), one.max(other)))
    }

    /// Notes that a call between two drives' nodes has failed, and says whether the fault is between the two. It is
    /// not if either has just been away itself.
    pub fn note_unreachable(&self, from: DriveId, to: DriveId) -> bool {
        let Some(pair) =
            self.pair(from, to).filter(|&(one, other)| self.is_steady(one) && self.is_steady(other))
        else {
            return false;
        };
        if self.are_connected(from, to) {
            warn!("{} cannot reach {}", self.describe(from), self.describe(to));
        }
        self.cluster.broken_pairs.rcu(|known| {
            let recent = known.iter().filter(|&(_, &since)| self.now < since + BROKEN_PAIR_KEPT);
            recent.map(|(&pair, &since)| (pair, since)).chain([(pair, self.now)]).collect::<BTreeMap<_, _>>()
        });
        true
    }

    /// Gives the pairs of nodes that have lately failed to reach each other.
    pub fn broken_pairs(&self) -> Vec<[NodeId; 2]> {
        let pairs = self.cluster.broken_pairs.load();
        pairs
            .iter()
            .filter(|&(_, &since)| self.now < since + BROKEN_PAIR_KEPT)
            .map(|(&pair, _)| pair.into())
            .collect()
    }

    pub fn are_connected(&self, one: DriveId, other: DriveId) -> bool {
        let pairs = self.cluster.broken_pairs.load();
        pairs.is_empty()
            || self
                .pair(one, other)
                .and_then(|pair| pairs.get(&pair))
                .is_none_or(|&since| self.now >= since + BROKEN_PAIR_KEPT)
    }
}
