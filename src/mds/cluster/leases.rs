//! Renewing and ending the nodes' leases. Nothing here takes a lock of a transaction, or reads the store.

use std::sync::atomic::Ordering;

use fanfs_control::{DriveCondition, Heartbeat, LEASE, Lease, Link};
use fanfs_layout::Epoch;
use fanfs_rt::watch;
use tracing::{info, warn};

use super::Cluster;
use super::map::{ClusterMap, NodeId};
use super::status::NodeStatus;
use crate::schema::AdminState;

/// A node that has been out of service, and whose layouts are to be recalled.
#[derive(Clone, Copy)]
pub struct LostNode {
    pub node: NodeId,
    losses: u32,
}

impl Cluster {
    /// Runs `body` on the node whose link this is.
    fn with_node_on<T>(
        &self,
        link: &Link,
        body: impl FnOnce(&ClusterMap, NodeId, &mut NodeStatus) -> T,
    ) -> Option<T> {
        let connection = link.connection().id();
        let id = *self.nodes_by_connection.of(&connection).get(&connection)?;
        let map = self.map.load();
        let mut status = map.nodes.get(id.0 as usize)?.status.lock();
        status.is_on(link).then(|| body(&map, id, &mut status))
    }

    pub fn node_on(&self, link: &Link) -> Option<NodeId> {
        self.with_node_on(link, |_, node, _| node)
    }

    /// Gives a number that changes when a heartbeat changes a drive's liveness. Heartbeats take no lock of a
    /// transaction, so a run during which this has changed may have seen a drive both gone and serving.
    pub fn liveness_version(&self) -> u64 {
        self.liveness_changes.load(Ordering::Acquire)
    }

    /// Answers a heartbeat, and says whether operations that wait for a drive may now get on.
    pub fn heartbeat(&self, heartbeat: &Heartbeat, link: &Link) -> (Lease, bool) {
        let renewal = self.with_node_on(link, |map, id, node| {
            let (now, mut has_caught_up, mut has_changed) = (self.leader_lease.now(), true, false);
            for report in heartbeat.drives.iter() {
                let Some(drive) = map
                    .drives
                    .get(&report.drive)
                    .filter(|drive| drive.node == id && drive.record.admin_state != AdminState::Removed)
                else {
                    continue;
                };
                let mut status = drive.status.lock();
                if report.is_slow && !status.is_slow() {
                    warn!(node = ?drive.record.node, drive = ?drive.record.path, "a drive has stalled, and counts as slow");
                }
                if status.note_report(*report).map(|old| old.condition) != Some(report.condition) {
                    has_changed = true;
                    let (node, drive) = (&drive.record.node, &drive.record.path);
                    match report.condition {
                        DriveCondition::Healthy => {}
                        DriveCondition::Full => warn!(?node, ?drive, "a drive is full"),
                        DriveCondition::Failed => warn!(?node, ?drive, "a drive has failed"),
                    }
                }
                has_caught_up &=
                    status.applied >= status.excused || report.condition == DriveCondition::Failed;
            }
            node.note_heard(now);
            node.clock_offset_seconds = heartbeat.clock_offset_seconds;
            let mut lease = Lease::Granted;
            // A node whose lease has lapsed may have been counted as fenced.
            if !has_caught_up || node.floor < *self.floor.borrow() && node.lease_has_lapsed(now) {
                lease = Lease::Withheld;
            } else {
                has_changed |= !node.is_up(now);
                node.leased_at = now;
                node.serving_since.get_or_insert(now);
            }
            if has_changed {
                self.liveness_changes.fetch_add(1, Ordering::AcqRel);
            }
            (lease, has_changed)
        });
        renewal.unwrap_or_else(|| {
            link.connection().close();
            (Lease::Withheld, false)
        })
    }

    /// Ends the node's lease early, so that clients turn to other replicas without waiting for it to run out.
    pub fn leave(&self, link: &Link) {
        self.with_node_on(link, |map, id, node| {
            info!(node = ?map.node(id).name, "a data server has stopped");
            node.leased_at = self.leader_lease.now().checked_sub(2 * LEASE).unwrap_or(node.leased_at);
            node.link = None;
            node.address = None;
            node.serving_since = None;
            node.losses += 1;
        });
    }

    pub fn disconnect(&self, link: &Link) {
        self.with_node_on(link, |_, _, node| {
            node.link = None;
            node.serving_since = None;
        });
        let connection = link.connection().id();
        self.nodes_by_connection.of(&connection).remove(&connection);
    }

    pub fn watch_floor(&self) -> watch::Receiver<Epoch> {
        self.floor.subscribe()
    }

    pub fn note_floor(&self, link: &Link, floor: Epoch) {
        self.with_node_on(link, |_, _, node| node.floor = floor);
    }

    /// Has the nodes refuse the handles of earlier terms, and says whether all do by now.
    pub fn fence_earlier_terms(&self) -> bool {
        self.floor.send_if_modified(|floor| std::mem::replace(floor, self.term_start) != self.term_start);
        let view = self.view();
        let mut statuses = view.map.nodes.iter().map(|node| node.status.lock());
        statuses.all(|node| node.floor == self.term_start || node.lease_has_lapsed(view.now))
    }

    /// Gives the nodes that have stopped or been silent for a whole lease, until [`Self::note_recalled`].
    pub fn lost_nodes(&self) -> Vec<LostNode> {
        let (view, mut lost) = (self.view(), Vec::new());
        for (id, node) in (0..).zip(&view.map.nodes) {
            let mut status = node.status.lock();
            if view.now > status.heard_at + LEASE && status.address.take().is_some() {
                warn!(node = ?node.name, "a data server is down: its lease ran out");
                status.serving_since = None;
                status.losses += 1;
                if let Some(link) = status.link.take() {
                    link.connection().close();
                }
            }
            if status.losses != status.losses_handled {
                lost.push(LostNode { node: NodeId(id), losses: status.losses });
            }
        }
        lost
    }

    /// Notes that the layouts which name a lost node have been recalled.
    pub fn note_recalled(&self, lost: LostNode) {
        self.map.load().node(lost.node).status.lock().losses_handled = lost.losses;
    }
}
