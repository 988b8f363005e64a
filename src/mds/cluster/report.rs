//! The answers to `fanfs status` and `fanfs info`.

use super::{Drive, Duty, Node};
use crate::control::DriveCondition;
use crate::control::reports::{
    CopyReport, DriveState, DriveStatus, Health, InfoReport, NodeReport, NodeState, SegmentReport,
    StatusReport,
};
use crate::layout::{FileId, NamespacePath};
use crate::mds::MetadataServer;
use crate::mds::core::Core;
use crate::mds::data::Standing;
use crate::mds::error::FsError;
use crate::mds::namespace::Body;

impl MetadataServer {
    pub(in crate::mds) async fn answer_status(&self) -> Result<StatusReport, FsError> {
        self.await_lost_files().await;
        self.transact(Core::status).0
    }

    pub(in crate::mds) async fn info(&self, path: &[u8]) -> Result<InfoReport, FsError> {
        let path = NamespacePath::parse(path).ok_or(FsError::BadName)?;
        let file = self.durably(|core| core.tables.resolve(path.names())?.ok_or(FsError::NotFound)).await?;
        // An admin wants to see where a file lies most of all when a server of it is down.
        let _ = self.refresh(file).await;
        self.durably(|core| core.info(file)).await
    }
}

impl Core {
    fn drive_status(&self, drive: &Drive, node: &Node, used_bytes: u64) -> DriveStatus {
        let report = drive.report.filter(|_| node.is_up(self.now));
        DriveStatus {
            path: drive.record.path.clone(),
            state: match report.map(|report| report.condition) {
                Some(DriveCondition::Healthy) => DriveState::Up,
                Some(DriveCondition::Full) => DriveState::Full,
                Some(DriveCondition::Failed) => DriveState::Failed,
                None => DriveState::Absent,
            },
            draining: drive.record.duty == Duty::Draining,
            used_bytes,
            total_bytes: report.map_or(0, |report| report.total_bytes),
            free_bytes: report.map_or(0, |report| report.free_bytes),
        }
    }

    fn node_reports(&mut self) -> Result<Vec<NodeReport>, FsError> {
        let mut reports = Vec::new();
        for node in self.cluster.nodes.iter().filter(|node| !node.drives.is_empty()) {
            let mut drives = Vec::new();
            for &id in &node.drives {
                let used_bytes = self.tables.drive_usage(id)?.bytes;
                drives.push(self.drive_status(self.cluster.drive(id)?, node, used_bytes));
            }
            reports.push(NodeReport {
                name: node.name.clone(),
                state: match node.is_up(self.now) {
                    true if drives.iter().all(|drive| drive.draining) => NodeState::Draining,
                    true => NodeState::Up,
                    false => NodeState::Down,
                },
                failure_domain: self.cluster.drive(node.drives[0])?.record.failure_domain.clone(),
                address: node.address.map(|address| address.direct.to_string()),
                used_bytes: drives.iter().map(|drive| drive.used_bytes).sum(),
                drives,
            });
        }
        reports.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(reports)
    }

    pub(in crate::mds) fn status(&mut self) -> Result<StatusReport, FsError> {
        let nodes = self.node_reports()?;
        let (mut warnings, mut degraded) = (Vec::new(), false);
        for NodeReport { name, state, drives, .. } in &nodes {
            if *state == NodeState::Down {
                warnings.push(format!(
                    "Node {name:?} is down. Start it, or `fanfs remove` it if it is gone for good."
                ));
                degraded = true;
                continue;
            }
            for DriveStatus { path, state, used_bytes, .. } in drives {
                let trouble = match state {
                    DriveState::Full => "is full",
                    DriveState::Failed => {
                        "has failed; see that node's log, then restart the node or `fanfs remove` the drive"
                    }
                    DriveState::Absent if *used_bytes > 0 => {
                        "holds data but is not in the node's configuration"
                    }
                    DriveState::Up | DriveState::Absent => continue,
                };
                warnings.push(format!("Drive {path:?} of node {name:?} {trouble}."));
                degraded |= *state != DriveState::Full;
            }
        }
        let segments = self.tables.backlog()?;
        if segments.lost > 0 {
            warnings.push(format!("{} segments have no good copy within reach.", segments.lost));
        }
        if segments.short_of_copies > 0 {
            let count = segments.short_of_copies;
            warnings.push(format!(
                "{count} segments are short of copies. Each copy needs a failure domain with room."
            ));
        }
        degraded |= segments.lost + segments.short_of_copies > 0 || self.is_surveying();
        for (one, other) in self.cluster.broken_pairs(self.now) {
            warnings.push(format!("Nodes {one:?} and {other:?} cannot reach each other's NFS ports."));
        }
        if self.tables.restored()?.is_some_and(|restored| !restored.is_checked) {
            warnings.push("The store was restored. Older data is neither healed nor moved until `fanfs fsck` has seen every drive.".into());
        }
        if self.tables.check_room().is_err() {
            warnings.push("The metadata disk is full: nothing new can be created.".to_owned());
        }
        if nodes.is_empty() {
            warnings.push("No data server has joined yet.".to_owned());
        }
        let health = match self.cluster.serving_drives(self.now).next() {
            None => Health::Down,
            Some(_) if degraded => Health::Degraded,
            Some(_) => Health::Ok,
        };
        let capacity = self.cluster.capacity(self.now);
        Ok(StatusReport {
            health,
            warnings,
            clients: self.state.client_count() as u64,
            files: self.tables.counters()?.files,
            total_bytes: capacity.total_bytes,
            free_bytes: capacity.free_bytes,
            nodes,
            metadata_servers: Vec::new(),
            lost_files: if segments.lost > 0 { self.lost_files.names.clone() } else { Vec::new() },
            segments,
        })
    }

    fn info(&mut self, file: FileId) -> Result<InfoReport, FsError> {
        let inode = self.tables.inode(file)?;
        let kind = match inode.body {
            Body::File(_) => "file",
            Body::Folder(_) => "folder",
            Body::Symlink(_) => "symlink",
            _ => "special",
        };
        let mut report =
            InfoReport { kind: kind.to_owned(), size: inode.size(), stripe: None, segments: Vec::new() };
        let Body::File(body) = &inode.body else { return Ok(report) };
        report.stripe = Some(body.stripe.bytes());
        for segment in self.tables.segments(&inode)? {
            let range = body.stripe.range(segment.index);
            let current = segment.object.drives(Standing::Current).into_iter();
            let drives = current
                .filter(|&drive| self.cluster.counts(drive))
                .filter_map(|it| self.cluster.drives.get(&it));
            let copies = drives.map(|Drive { record, .. }| CopyReport {
                node: Some(record.node.clone()),
                tier: "default".to_owned(),
                drive: record.path.clone(),
            });
            if range.start < body.size {
                report.segments.push(SegmentReport {
                    offset: range.start,
                    length: range.end.min(body.size) - range.start,
                    sealed: segment.object.is_sealed(),
                    copies: copies.collect(),
                });
            }
        }
        Ok(report)
    }
}
