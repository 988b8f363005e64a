//! Admitting a data server, and renewing its lease.

use std::sync::Arc;

use fanfs_control::{
    DriveCondition, DriveUuid, Heartbeat, Join, JoinReply, JoiningDrive, LEASE, Lease, Link,
};
use fanfs_layout::{ClusterId, DriveId, Epoch, ObjectId};
use tokio::time::Instant;
use tracing::{info, warn};

use super::{Address, Cluster, Drive, DriveRecord, Duty, Node, NodeId};
use crate::error::FsError;
use crate::shipping::Shipping;
use crate::tables::Tables;

const DRIVES_MAX: usize = 65_536;
/// What a node is told for a drive that was removed. No handle names it.
const UNUSED: DriveId = DriveId(0);
const NODE_NAME_BYTES_MAX: usize = 255;
const DRIVE_PATH_BYTES_MAX: usize = 4096;

/// What a joining drive is checked against.
struct StoreFacts<'a> {
    cluster: ClusterId,
    last_object: ObjectId,
    is_unused: bool,
    /// `None` until a restored store has met every drive, since it is known to be behind them.
    shipping: Option<&'a Shipping>,
}

impl<'a> StoreFacts<'a> {
    fn read(
        tables: &mut Tables,
        cluster: ClusterId,
        shipping: Option<&'a Shipping>,
    ) -> Result<Self, FsError> {
        let is_settled = tables.restored()?.is_none_or(|restored| restored.is_checked);
        let (last_object, is_unused) = (tables.last_object_id()?, tables.is_unused()?);
        Ok(Self { cluster, last_object, is_unused, shipping: shipping.filter(|_| is_settled) })
    }

    fn is_behind(&self, drive: &JoiningDrive) -> bool {
        drive.newest_object > self.last_object
            || self.shipping.is_some_and(|it| it.is_behind(&drive.metadata))
    }
}

impl Cluster {
    pub fn has_drives(&self) -> bool {
        !self.drives.is_empty()
    }

    /// When this term began.
    pub fn began_at(&self) -> Instant {
        self.began_at
    }

    pub fn has_met_foreign_drives(&self) -> bool {
        self.has_met_foreign_drives
    }

    fn node_named(&self, name: &str) -> Option<NodeId> {
        self.nodes.iter().position(|node| node.name == name).map(|index| NodeId(index as u32))
    }

    pub fn node_on(&self, link: &Link) -> Option<NodeId> {
        let is_it = |node: &Node| {
            node.link.as_ref().is_some_and(|own| own.connection().id() == link.connection().id())
        };
        self.nodes.iter().position(is_it).map(|index| NodeId(index as u32))
    }

    fn drive_with(&self, uuid: DriveUuid) -> Option<&Drive> {
        self.drives.values().find(|drive| drive.record.uuid == uuid)
    }

    /// Also moves a known drive to the node that `record` names.
    pub(super) fn add_drive(&mut self, record: DriveRecord, now: Instant) {
        let id = record.id;
        let node = self.node_named(&record.node).unwrap_or_else(|| {
            let name = record.node.clone();
            self.nodes.push(Node {
                name,
                drives: Vec::new(),
                link: None,
                address: None,
                floor: Epoch::default(),
                heard_at: now,
                leased_at: now,
                serving_since: None,
                local_clients: Vec::new(),
                is_lost: false,
                was_in_use: false,
                asked: Default::default(),
                answered: Default::default(),
                clock_offset_seconds: 0,
            });
            NodeId(self.nodes.len() as u32 - 1)
        });
        self.unsurveyed.extend(record.needs_survey.then_some(id));
        let is_in_use = record.duty != Duty::Removed;
        let drive = match self.drives.remove(&id) {
            Some(old) => {
                self.node_mut(old.node).drives.retain(|&drive| drive != id);
                Drive { record, node, report: None, intents_queued: Arc::default(), ..old }
            }
            None => Drive {
                record,
                node,
                report: None,
                outlook: Default::default(),
                applied: Epoch::default(),
                // Any intent of an earlier term may have been excused.
                excused: self.term_start,
                intents_queued: Arc::default(),
                served_at: now,
            },
        };
        self.node_mut(node).was_in_use |= is_in_use;
        self.node_mut(node).drives.extend(is_in_use.then_some(id));
        self.drives.insert(id, drive);
    }

    fn check_drive(
        &self,
        store: &StoreFacts,
        join: &Join,
        drive: &JoiningDrive,
        now: Instant,
    ) -> Result<(), String> {
        let path = &drive.path;
        if path.len() > DRIVE_PATH_BYTES_MAX {
            return Err(format!("a drive's path is longer than {DRIVE_PATH_BYTES_MAX} bytes"));
        }
        let uuids = || join.drives.iter().filter_map(|drive| Some(drive.identity?.uuid));
        let Some(identity) = drive.identity else {
            let was_here = |known: &&Drive| {
                known.record.node == join.name
                    && known.record.path == *path
                    && known.record.duty != Duty::Removed
            };
            return match self
                .drives
                .values()
                .filter(was_here)
                .find(|known| uuids().all(|uuid| uuid != known.record.uuid))
            {
                Some(_) => Err(format!(
                    "the drive {path:?} was in use but has no identity file now. Is its disk mounted? \
                     If it is a replacement, `fanfs remove` the old drive first"
                )),
                None => Ok(()),
            };
        };
        if identity.cluster != store.cluster {
            let remedy = match store.is_unused {
                true => {
                    ". The store is blank: if its disk was lost, stop the metadata server and run `fanfs recover`"
                }
                false => "",
            };
            return Err(format!(
                "the drive {path:?} belongs to another cluster, or the metadata store is not its own{remedy}"
            ));
        }
        if drive.epoch > self.epoch || store.is_behind(drive) {
            return Err(format!(
                "the drive {path:?} is ahead of the metadata store, which must be an old copy; see `fanfs recover`"
            ));
        }
        if uuids().filter(|&uuid| uuid == identity.uuid).count() > 1 {
            return Err(format!("the drive {path:?} has the identity of another of this node's drives"));
        }
        match self.drive_with(identity.uuid).map(|known| self.node(known.node)) {
            Some(owner) if owner.name != join.name && owner.is_up(now) => {
                Err(format!("the drive {path:?} has the identity of one that node {:?} serves", owner.name))
            }
            _ => Ok(()),
        }
    }

    fn check(&self, store: &StoreFacts, join: &Join, now: Instant) -> Result<(), String> {
        if join.name.len().max(join.failure_domain.len()).max(join.tier.0.len()) > NODE_NAME_BYTES_MAX
            || join.drives.is_empty()
        {
            return Err(format!("a node needs a drive, and a name of at most {NODE_NAME_BYTES_MAX} bytes"));
        }
        if self.drives.len() + join.drives.len() > DRIVES_MAX {
            return Err(format!("a cluster has at most {DRIVES_MAX} drives"));
        }
        if let Some(id) = self.node_named(&join.name).filter(|&id| self.node(id).is_up(now)) {
            let mut known = join.drives.iter().filter_map(|drive| self.drive_with(drive.identity?.uuid));
            if !known.any(|drive| drive.node == id) {
                return Err(format!(
                    "another node is up under the name {:?}: give each its own `name`",
                    join.name
                ));
            }
        }
        join.drives.iter().try_for_each(|drive| self.check_drive(store, join, drive, now))
    }

    pub fn join(
        &mut self,
        tables: &mut Tables,
        (cluster, shipping): (ClusterId, Option<&Shipping>),
        join: &Join,
        link: &Link,
        now: Instant,
    ) -> JoinReply {
        let peer = link.connection().peer();
        let store = StoreFacts::read(tables, cluster, shipping).map_err(|error| error.to_string());
        if let Err(reason) = store.and_then(|store| self.check(&store, join, now)) {
            let mut identities = join.drives.iter().filter_map(|drive| drive.identity);
            self.has_met_foreign_drives |= identities.any(|identity| identity.cluster != cluster);
            if self.refusals.allows() {
                warn!(node = ?join.name, %peer, "refused a data server: {reason}");
            }
            // A refusal would end the process, and with it the server that the other nodes need and the remedy is put to.
            let has_others = self.nodes.iter().any(|node| node.name != join.name && !node.drives.is_empty());
            let has_new_drive = join.drives.iter().any(|drive| drive.identity.is_none());
            return match join.is_beside_metadata && has_others && has_new_drive {
                true => JoinReply::Standby { reason },
                false => JoinReply::Refused { reason },
            };
        }
        let Some(uuids) =
            join.drives.iter().map(|drive| Some(drive.identity?.uuid)).collect::<Option<Vec<_>>>()
        else {
            return JoinReply::Format { cluster };
        };
        let mut drives = Vec::new();
        for (drive, uuid) in join.drives.iter().zip(uuids) {
            let unused = DriveId(self.drives.keys().next_back().map_or(1, |last| last.0 + 1))
                .max(self.first_new_drive);
            let known = self.drive_with(uuid).map(|drive| &drive.record);
            let (id, duty, is_given_up) =
                known.map_or((unused, Duty::Filling, false), |it| (it.id, it.duty, it.is_given_up));
            if duty == Duty::Removed {
                warn!(node = ?join.name, drive = ?drive.path, "a removed drive is not used until its folder is emptied");
                drives.push(UNUSED);
                continue;
            }
            let (node, failure_domain, tier) =
                (join.name.clone(), join.failure_domain.clone(), join.tier.clone());
            let needs_survey = known.is_some_and(|it| {
                it.needs_survey || (&it.node, &it.failure_domain, &it.tier) != (&node, &failure_domain, &tier)
            });
            let path = drive.path.clone();
            let record =
                DriveRecord { id, uuid, node, path, failure_domain, tier, duty, is_given_up, needs_survey };
            record.store(tables);
            self.add_drive(record, now);
            drives.push(id);
        }
        if drives.iter().all(|&drive| drive == UNUSED) {
            let reason =
                "its drives were removed from the cluster. To use them again, empty their folders".into();
            return JoinReply::Refused { reason };
        }
        if self.note_tiers() {
            self.survey_other_tiers(tables);
        }
        let address = Address::new(join.address, peer.ip());
        info!(node = ?join.name, address = %address.direct, drives = drives.len(), "a data server joined");
        if let Some(id) = self.node_named(&join.name) {
            self.drives.values_mut().filter(|drive| drive.node == id).for_each(|drive| drive.report = None);
            let node = self.node_mut(id);
            let former =
                node.link.replace(link.clone()).filter(|old| old.connection().id() != link.connection().id());
            former.inspect(|former| former.connection().close());
            node.note_heard(now);
            (node.address, node.serving_since) = (Some(address), None);
            node.local_clients = match &join.local_clients[..] {
                [] => vec![address.direct.ip().into(), peer.ip().into()],
                listed => listed.to_vec(),
            };
        }
        let epoch = self.next_epoch();
        let floor = *self.floor.borrow();
        JoinReply::Accepted { cluster, floor, epoch, drives: drives.into_iter().collect() }
    }

    /// Also says whether operations that wait for a drive may now get on.
    pub fn heartbeat(&mut self, heartbeat: &Heartbeat, link: &Link, now: Instant) -> (Lease, bool) {
        let Some(id) = self.node_on(link) else {
            link.connection().close();
            return (Lease::Withheld, false);
        };
        let (mut caught_up, mut changed) = (true, false);
        for report in heartbeat.drives.iter() {
            let Some(drive) = self
                .drives
                .get_mut(&report.drive)
                .filter(|drive| drive.node == id && drive.record.duty != Duty::Removed)
            else {
                continue;
            };
            if drive.note_report(*report).map(|old| old.condition) != Some(report.condition) {
                changed = true;
                if report.condition != DriveCondition::Healthy {
                    warn!(node = ?drive.record.node, drive = ?drive.record.path, "a drive is {:?}", report.condition);
                }
            }
            caught_up &= drive.applied >= drive.excused || report.condition == DriveCondition::Failed;
        }
        let floor = *self.floor.borrow();
        let node = self.node_mut(id);
        node.note_heard(now);
        node.clock_offset_seconds = heartbeat.clock_offset_seconds;
        // One whose lease has lapsed may have been counted as fenced.
        if !caught_up || node.floor < floor && node.lease_has_lapsed(now) {
            return (Lease::Withheld, changed);
        }
        changed |= !node.is_up(now);
        node.leased_at = now;
        node.serving_since.get_or_insert(now);
        (Lease::Granted, changed)
    }

    pub(super) fn note_floor(&mut self, link: &Link, floor: Epoch) {
        if let Some(id) = self.node_on(link) {
            self.node_mut(id).floor = floor;
        }
    }

    /// Ends the node's lease early, so that clients turn to other copies without waiting for it to run out.
    pub(super) fn leave(&mut self, link: &Link, now: Instant) {
        if let Some(id) = self.node_on(link) {
            let node = self.node_mut(id);
            info!(node = ?node.name, "a data server has stopped");
            node.leased_at = now.checked_sub(2 * LEASE).unwrap_or(node.leased_at);
            (node.link, node.address, node.serving_since, node.is_lost) = (None, None, None, true);
        }
    }

    pub fn disconnect(&mut self, link: &Link) {
        if let Some(id) = self.node_on(link) {
            let node = self.node_mut(id);
            (node.link, node.serving_since) = (None, None);
        }
    }
}
