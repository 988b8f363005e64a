//! Admitting a data server.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use fanfs_control::{DriveUuid, HeldMetadata, Join, JoinReply, JoiningDrive, Link};
use fanfs_layout::{ClusterId, DriveId};
use parking_lot::Mutex;
use tracing::{info, warn};

use super::edit::MapEdit;
use super::map::{NodeId, Zone};
use super::status::{Address, DriveStatus};
use crate::schema::{AdminState, DRIVES, DriveRecord};

const DRIVES_MAX: usize = 65_536;

/// What a node is told for a drive that was removed. No handle names it.
const UNUSED: DriveId = DriveId(0);

const NODE_NAME_BYTES_MAX: usize = 255;

const DRIVE_PATH_BYTES_MAX: usize = 4096;

/// What a joining drive is checked against.
pub struct StoreFacts<'a> {
    pub cluster: ClusterId,
    /// Says whether what a drive holds of the metadata shows commits that this store lacks.
    pub lacks_commits: &'a dyn Fn(&HeldMetadata) -> bool,
}

impl MapEdit<'_, '_> {
    fn is_up(&self, node: NodeId) -> bool {
        self.map.node(node).status.lock().is_up(self.txn.now())
    }

    fn check_drive(&self, store: &StoreFacts, join: &Join, drive: &JoiningDrive) -> Result<(), String> {
        let (path, db) = (&drive.path, self.txn.db());
        if path.len() > DRIVE_PATH_BYTES_MAX {
            return Err(format!("a drive's path is longer than {DRIVE_PATH_BYTES_MAX} bytes"));
        }
        let uuids = || join.drives.iter().filter_map(|drive| Some(drive.identity?.uuid));
        let Some(identity) = drive.identity else {
            let known = self.map.table_of(Zone::Node(&join.name));
            let mut known = known.drives().iter().map(|drive| &self.map.drives[drive].record);
            if known.any(|known| known.path == *path && uuids().all(|uuid| uuid != known.uuid)) {
                return Err(format!(
                    "the drive {path:?} was in use but has no identity file now. Is its disk mounted? \
                     If it is a replacement, `fanfs remove` the old drive first"
                ));
            }
            return Ok(());
        };
        if identity.cluster != store.cluster {
            let remedy = if db.ids().is_unused() {
                ". The store is blank: if its disk was lost, stop the metadata server and run `fanfs recover`"
            } else {
                ""
            };
            return Err(format!(
                "the drive {path:?} belongs to another cluster, or the metadata store is not its own{remedy}"
            ));
        }
        if drive.epoch > db.epochs().current()
            || drive.newest_object > db.ids().last_object()
            || (store.lacks_commits)(&drive.metadata)
        {
            return Err(format!(
                "the drive {path:?} is ahead of the metadata store, which must be an old copy; see `fanfs recover`"
            ));
        }
        if uuids().filter(|&uuid| uuid == identity.uuid).count() > 1 {
            return Err(format!("the drive {path:?} has the identity of another of this node's drives"));
        }
        match self.map.drive_with(identity.uuid) {
            Some(known) if known.record.node != join.name && self.is_up(known.node) => Err(format!(
                "the drive {path:?} has the identity of one that node {:?} serves",
                known.record.node
            )),
            _ => Ok(()),
        }
    }

    fn check(&self, store: &StoreFacts, join: &Join) -> Result<(), String> {
        if join.name.len().max(join.failure_domain.len()).max(join.tier.0.len()) > NODE_NAME_BYTES_MAX
            || join.drives.is_empty()
        {
            return Err(format!("a node needs a drive, and a name of at most {NODE_NAME_BYTES_MAX} bytes"));
        }
        if self.map.drives.len() + join.drives.len() > DRIVES_MAX {
            return Err(format!("a cluster has at most {DRIVES_MAX} drives"));
        }
        if let Some(id) = self.map.node_named(&join.name).filter(|&id| self.is_up(id)) {
            let mut known = join.drives.iter().filter_map(|drive| self.map.drive_with(drive.identity?.uuid));
            if !known.any(|drive| drive.node == id) {
                return Err(format!(
                    "another node is up under the name {:?}: give each its own `name`",
                    join.name
                ));
            }
        }
        join.drives.iter().try_for_each(|drive| self.check_drive(store, join, drive))
    }

    fn refuse(&self, store: &StoreFacts, join: &Join, link: &Link, reason: String) -> JoinReply {
        if join
            .drives
            .iter()
            .filter_map(|drive| drive.identity)
            .any(|identity| identity.cluster != store.cluster)
        {
            self.cluster.has_met_foreign_drives.store(true, Ordering::Relaxed);
        }
        if self.cluster.refusals.allows() {
            warn!(node = ?join.name, peer = %link.connection().peer(), "refused a data server: {reason}");
        }
        // A refusal would end the process, and with it the server that the other nodes need and the remedy is put to.
        let has_others = self.map.nodes.iter().any(|node| node.name != join.name && !node.drives.is_empty());
        let has_new_drive = join.drives.iter().any(|drive| drive.identity.is_none());
        if join.is_beside_metadata && has_others && has_new_drive {
            JoinReply::Standby { reason }
        } else {
            JoinReply::Refused { reason }
        }
    }

    /// Stores the record of a joining drive, and gives its id.
    fn admit_drive(&mut self, join: &Join, drive: &JoiningDrive, uuid: DriveUuid) -> DriveId {
        let unused = DriveId(self.map.drives.keys().next_back().map_or(1, |last| last.0 + 1))
            .max(self.cluster.first_new_drive);
        let known = self.map.drive_with(uuid).map(|drive| &drive.record);
        let (id, admin_state, is_given_up) =
            known.map_or((unused, AdminState::Filling, false), |it| (it.id, it.admin_state, it.is_given_up));
        if admin_state == AdminState::Removed {
            warn!(node = ?join.name, drive = ?drive.path, "a removed drive is not used until its directory is emptied");
            return UNUSED;
        }
        let (node, failure_domain, tier) =
            (join.name.clone(), join.failure_domain.clone(), join.tier.clone());
        let needs_rescan = known.is_some_and(|it| {
            it.needs_rescan || (&it.node, &it.failure_domain, &it.tier) != (&node, &failure_domain, &tier)
        });
        let record = DriveRecord {
            id,
            uuid,
            node,
            path: drive.path.clone(),
            failure_domain,
            tier,
            admin_state,
            is_given_up,
            needs_rescan,
        };
        self.txn.put(&DRIVES.at(id), &record);
        self.map.add_drive(record, self.cluster.term_start, self.txn.now());
        if needs_rescan {
            self.request_rescan(id);
        }
        id
    }

    /// Makes `link` the node's. The node serves once a heartbeat on it has been granted a lease.
    fn connect(&mut self, id: NodeId, join: &Join, link: &Link) {
        let (cluster, now, link, peer) =
            (self.cluster, self.txn.now(), link.clone(), link.connection().peer().ip());
        let (address, other_addresses) = (Address::new(join, peer), join.other_addresses.to_vec());
        info!(node = ?join.name, address = %address.direct, drives = join.drives.len(), "a data server joined");
        self.map.node_mut(id).local_clients = match &join.local_clients[..] {
            [] => other_addresses
                .iter()
                .map(SocketAddr::ip)
                .chain([address.direct.ip(), peer])
                .map(Into::into)
                .collect(),
            listed => listed.to_vec(),
        };
        let node = self.map.nodes[id.0 as usize].clone();
        let drives: Vec<Arc<Mutex<DriveStatus>>> =
            node.drives.iter().map(|drive| self.map.drives[drive].status.clone()).collect();
        self.txn.on_commit(move || {
            let connection = link.connection().id();
            cluster.nodes_by_connection.of(&connection).insert(connection, id);
            let mut status = node.status.lock();
            for drive in drives {
                drive.lock().report = None;
            }
            if let Some(former) = status.link.replace(link)
                && former.connection().id() != connection
            {
                former.connection().close();
            }
            status.note_heard(now);
            status.address = Some(address);
            status.other_addresses = other_addresses;
            status.serving_since = None;
        });
    }

    pub fn join(&mut self, store: &StoreFacts, join: &Join, link: &Link) -> JoinReply {
        if let Err(reason) = self.check(store, join) {
            return self.refuse(store, join, link, reason);
        }
        let Some(uuids) =
            join.drives.iter().map(|drive| Some(drive.identity?.uuid)).collect::<Option<Vec<_>>>()
        else {
            return JoinReply::Format { cluster: store.cluster };
        };
        let drives: Vec<_> =
            join.drives.iter().zip(uuids).map(|(drive, uuid)| self.admit_drive(join, drive, uuid)).collect();
        let Some(node) =
            self.map.node_named(&join.name).filter(|_| drives.iter().any(|&drive| drive != UNUSED))
        else {
            return JoinReply::Refused {
                reason:
                    "its drives were removed from the cluster. To use them again, empty their directories"
                        .into(),
            };
        };
        self.connect(node, join, link);
        let (floor, epoch) = (*self.cluster.floor.borrow(), self.txn.next_epoch());
        JoinReply::Accepted { cluster: store.cluster, floor, epoch, drives: drives.into_iter().collect() }
    }
}
