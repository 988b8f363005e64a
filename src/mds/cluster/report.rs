//! The nodes and drives as `fanfs status` shows them.

use fanfs_control::DriveCondition;
use fanfs_control::reports::{DriveState, DriveStatus, NodeReport, NodeState};

use super::map::Drive;
use super::view::ClusterView;
use crate::error::FsError;
use crate::schema::{AdminState, DRIVE_USAGE};
use crate::txn::Txn;

impl ClusterView<'_> {
    fn drive_report(&self, drive: &Drive, is_up: bool, used_bytes: u64) -> DriveStatus {
        let report = drive.status.lock().report.filter(|_| is_up);
        DriveStatus {
            path: drive.record.path.clone(),
            state: match report.map(|report| report.condition) {
                Some(DriveCondition::Healthy) => DriveState::Up,
                Some(DriveCondition::Full) => DriveState::Full,
                Some(DriveCondition::Failed) => DriveState::Failed,
                None => DriveState::Absent,
            },
            draining: drive.record.admin_state == AdminState::Draining,
            slow: report.is_some_and(|report| report.is_slow),
            used_bytes,
            total_bytes: report.map_or(0, |report| report.total_bytes),
            free_bytes: report.map_or(0, |report| report.free_bytes),
        }
    }

    /// Gives the nodes that have a drive, by name.
    pub fn node_reports(&self, txn: &mut Txn) -> Result<Vec<NodeReport>, FsError> {
        txn.preload(self.map.drives.keys().map(|&drive| DRIVE_USAGE.at(drive)))?;
        let mut reports = Vec::new();
        for node in self.map.nodes.iter().filter(|node| !node.drives.is_empty()) {
            let (is_up, clock_offset_seconds, address) = {
                let status = node.status.lock();
                (status.is_up(self.now), status.clock_offset_seconds, status.address)
            };
            let (mut drives, mut cached_bytes) = (Vec::new(), 0);
            for id in &node.drives {
                let usage = txn.peek(&DRIVE_USAGE.at(*id))?.unwrap_or_default();
                cached_bytes += usage.cached_bytes;
                drives.push(self.drive_report(&self.map.drives[id], is_up, usage.bytes));
            }
            let first = &self.map.drives[&node.drives[0]].record;
            reports.push(NodeReport {
                name: node.name.clone(),
                state: match is_up {
                    true if drives.iter().all(|drive| drive.draining) => NodeState::Draining,
                    true => NodeState::Up,
                    false => NodeState::Down,
                },
                failure_domain: first.failure_domain.clone(),
                tier: first.tier.0.clone(),
                cached_bytes,
                clock_offset_seconds: if is_up { clock_offset_seconds } else { 0 },
                address: address.map(|address| address.direct.to_string()),
                used_bytes: drives.iter().map(|drive| drive.used_bytes).sum(),
                drives,
            });
        }
        reports.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(reports)
    }
}
