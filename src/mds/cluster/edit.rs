//! Changing the drives' records, and with them the map.

use std::sync::Arc;
use std::time::Duration;

use fanfs_layout::DriveId;
use tracing::{info, warn};

use super::Cluster;
use super::map::{ClusterMap, Zone};
use super::status::Liveness;
use super::view::ClusterView;
use crate::error::FsError;
use crate::schema::{AdminState, DRIVES, DriveRecord};
use crate::txn::Txn;

/// A copy of the map, which takes the place of the present one if its transaction commits.
pub struct MapEdit<'t, 'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) txn: &'t mut Txn<'a>,
    pub(super) map: ClusterMap,
}

impl Cluster {
    /// Changes the map, once in a transaction. That runs alone, so whatever was placed by the old map is in the
    /// store before a rescan begins.
    pub fn edit<'a, T>(
        &'a self,
        txn: &mut Txn<'a>,
        change: impl FnOnce(&mut MapEdit<'_, 'a>) -> T,
    ) -> Result<T, FsError> {
        txn.run_alone()?;
        let mut edit = MapEdit { cluster: self, txn, map: ClusterMap::clone(&self.map.load()) };
        let (had_default_tier, outcome) = (edit.map.has_default_tier(), change(&mut edit));
        edit.map.reindex();
        // That changes where data without a tier belongs.
        if edit.map.has_default_tier() != had_default_tier {
            for drive in edit.map.table_of(Zone::Anywhere).drives().to_vec() {
                if !edit.map.drives[&drive].record.tier.is_default() {
                    edit.request_rescan(drive);
                }
            }
        }
        let MapEdit { txn, map, .. } = edit;
        txn.on_commit(|| self.map.store(map.into()));
        Ok(outcome)
    }

    /// Gives up the drives that have been out of service for too long, and takes back those that serve again. Says
    /// whether there were any.
    pub fn review_drives<'a>(&'a self, txn: &mut Txn<'a>, rebuild_after: Duration) -> Result<bool, FsError> {
        let (view, mut changes) = (self.view_at(txn.now()), Vec::new());
        for id in view.drives_with(|state| state != AdminState::Removed) {
            let drive = &view.map.drives[&id];
            let is_given_up = match view.liveness(id) {
                Liveness::Serving => {
                    drive.status.lock().served_at = view.now;
                    false
                }
                Liveness::Unsure => drive.record.is_given_up,
                Liveness::Away => {
                    drive.record.is_given_up || view.now >= drive.status.lock().served_at + rebuild_after
                }
                Liveness::Failed => true,
            };
            if is_given_up != drive.record.is_given_up {
                changes.push((id, is_given_up, view.describe(id)));
            }
        }
        if changes.is_empty() {
            return Ok(false);
        }
        self.edit(txn, |edit| {
            for (id, is_given_up, name) in changes {
                if is_given_up {
                    warn!("{name} is out of service; its copies will be made anew");
                } else {
                    info!("{name} serves again");
                }
                edit.change(id, |record| {
                    record.is_given_up = is_given_up;
                    if record.admin_state == AdminState::Active {
                        record.admin_state = AdminState::Filling;
                    }
                });
                edit.request_rescan(id);
            }
            true
        })
    }
}

impl ClusterView<'_> {
    /// Says whether the next review will take a drive back.
    pub fn has_returned_drives(&self) -> bool {
        self.map.drives.iter().any(|(&id, drive)| drive.record.is_given_up && self.serves(id))
    }
}

impl MapEdit<'_, '_> {
    fn change(&mut self, id: DriveId, change: impl FnOnce(&mut DriveRecord)) {
        if let Some(drive) = self.map.drives.get_mut(&id) {
            change(&mut Arc::make_mut(drive).record);
            self.txn.put(&DRIVES.at(id), &drive.record);
        }
    }

    pub fn set_admin_state(&mut self, id: DriveId, state: AdminState) {
        let Some(node) = self.map.drives.get(&id).map(|drive| drive.node) else { return };
        self.change(id, |record| record.admin_state = state);
        if matches!(state, AdminState::Draining | AdminState::Removed) {
            self.request_rescan(id);
        }
        if state == AdminState::Removed {
            let node = self.map.node_mut(node);
            node.drives.retain(|&drive| drive != id);
            let status = node.status.clone();
            // No fence reaches the drive any more. By joining again, the node learns not to use it.
            self.txn.on_commit(move || {
                if let Some(link) = &status.lock().link {
                    link.connection().close();
                }
            });
        }
    }

    pub(super) fn request_rescan(&mut self, id: DriveId) {
        self.change(id, |record| record.needs_rescan = true);
        let cluster = self.cluster;
        self.txn.on_commit(move || {
            cluster.rescans.lock().insert(id);
        });
    }

    /// Records that a rescan has ended, unless another has been asked for since it began.
    pub fn note_rescanned(&mut self, id: DriveId) {
        let is_queued = self.cluster.rescans.lock().contains(&id);
        self.change(id, |record| record.needs_rescan = is_queued);
    }
}
