//! The report for `status`.

use std::collections::BTreeSet;

use fanfs_control::DriveCondition;
use fanfs_control::reports::{
    BucketReport, DriveState, DriveStatus, Health, MetadataCopyReport, MetadataCopyState, NodeReport,
    NodeState, StatusReport,
};
use fanfs_layout::ObjectId;

use super::{Drive, Duty, Node};
use crate::MetadataServer;
use crate::core::Core;
use crate::error::{FsError, quoted};
use crate::mover::{Chore, OBJECTS_PER_TURN, Rank};

const UNDRAINED_FILES_MAX: usize = 100;
/// A slow heartbeat can put the figure out by a lease at most. `FanfsClockOff` has the same limit.
const CLOCK_OFFSET_SECONDS_MAX: u64 = 5;

impl MetadataServer {
    pub(crate) async fn answer_status(&self) -> Result<StatusReport, FsError> {
        self.await_lost_files().await;
        let report =
            |core: &mut Core| Ok(StatusReport { undrained_files: core.undrained_files()?, ..core.status()? });
        self.transact(report).0
    }
}

fn metadata_warning(MetadataCopyReport { state, node, .. }: &MetadataCopyReport) -> Option<String> {
    match (state, node) {
        (MetadataCopyState::Copying, Some(node)) => {
            Some(format!("The metadata has one copy, until node {node:?} has caught up with it."))
        }
        (MetadataCopyState::Missing, _) => Some(
            "The metadata has one copy. Start a data server in another failure domain, or free space on one."
                .into(),
        ),
        _ => None,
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
            let (mut drives, mut cached_bytes) = (Vec::new(), 0);
            for &id in &node.drives {
                let usage = self.tables.drive_usage(id)?;
                cached_bytes += usage.cached_bytes;
                drives.push(self.drive_status(self.cluster.drive(id)?, node, usage.bytes));
            }
            reports.push(NodeReport {
                name: node.name.clone(),
                state: match node.is_up(self.now) {
                    true if drives.iter().all(|drive| drive.draining) => NodeState::Draining,
                    true => NodeState::Up,
                    false => NodeState::Down,
                },
                failure_domain: self.cluster.drive(node.drives[0])?.record.failure_domain.clone(),
                tier: self.cluster.drive(node.drives[0])?.record.tier.0.clone(),
                cached_bytes,
                clock_offset_seconds: if node.is_up(self.now) { node.clock_offset_seconds } else { 0 },
                address: node.address.map(|address| address.direct.to_string()),
                used_bytes: drives.iter().map(|drive| drive.used_bytes).sum(),
                drives,
            });
        }
        reports.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(reports)
    }

    pub(crate) fn status(&mut self) -> Result<StatusReport, FsError> {
        let nodes = self.node_reports()?;
        let (mut warnings, mut degraded) = (Vec::new(), false);
        for NodeReport { name, state, drives, clock_offset_seconds, .. } in &nodes {
            if *state == NodeState::Down {
                warnings.push(format!(
                    "Node {name:?} is down. Start it, or `fanfs remove` it if it is gone for good."
                ));
                degraded = true;
                continue;
            }
            if clock_offset_seconds.unsigned_abs() > CLOCK_OFFSET_SECONDS_MAX {
                let way = if *clock_offset_seconds > 0 { "ahead of" } else { "behind" };
                warnings.push(format!(
                    "The clock of node {name:?} is over {CLOCK_OFFSET_SECONDS_MAX} s {way} the metadata server's. Run NTP on both."
                ));
            }
            for DriveStatus { path, state, used_bytes, .. } in drives {
                let trouble = match state {
                    DriveState::Full => "is full. Free space or add a drive",
                    DriveState::Failed => {
                        "has failed; see that node's log, then restart the node or `fanfs remove` the drive"
                    }
                    DriveState::Absent if *used_bytes > 0 => {
                        "holds data but is not in the node's configuration. Put it back in `drives`, or `fanfs remove` it"
                    }
                    DriveState::Up | DriveState::Absent => continue,
                };
                warnings.push(format!("Drive {path:?} of node {name:?} {trouble}."));
                degraded |= *state != DriveState::Full;
            }
        }
        let segments = self.tables.backlog()?;
        if segments.lost > 0 {
            warnings.push(format!(
                "{} segments have no good copy within reach. Bring their drives back, or restore the files.",
                segments.lost
            ));
        }
        if segments.short_of_copies > 0 {
            let count = segments.short_of_copies;
            warnings.push(format!(
                "{count} segments are short of copies. Each copy needs a failure domain with room."
            ));
        }
        degraded |= segments.lost + segments.short_of_copies > 0 || self.is_surveying();
        for pair in self.cluster.broken_pairs(self.now) {
            let [one, other] = pair.map(|node| &self.cluster.node(node).name);
            warnings.push(format!(
                "Nodes {one:?} and {other:?} cannot reach each other's NFS ports. Open those between them."
            ));
        }
        let buckets = self.bucket_reports()?;
        warnings.extend(self.tier_warnings(&buckets));
        warnings.extend(self.tables.missing_paths(self.policy.rules()));
        if self.tables.restored()?.is_some_and(|restored| !restored.is_checked) {
            warnings.push("The store was restored. Older data is neither healed nor moved until `fanfs fsck` has seen every drive.".into());
        }
        if let count @ 1.. = self.state.doubt_count() {
            warnings.push(format!(
                "{count} files are in doubt after a fault. Other clients' opens wait until their writers have written them."
            ));
        }
        let metadata_copy = self.shipping.as_ref().map(|shipping| shipping.report(&self.cluster));
        if let Some(warning) = metadata_copy.as_ref().and_then(metadata_warning) {
            warnings.push(warning);
            degraded = true;
        }
        if self.tables.check_room().is_err() {
            warnings
                .push("The metadata disk is full: nothing new can be created. Free space on it.".to_owned());
        }
        if self.replaces_a_lost_store()? {
            warnings.push(
                "The store is blank, and the drives that ask to join have data. If the metadata disk was lost, stop \
                 this server and run `fanfs recover`. Clients wait meanwhile."
                    .to_owned(),
            );
        } else if nodes.is_empty() {
            warnings
                .push("No data server has joined yet. Start one whose `join` names this server.".to_owned());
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
            metadata_copy,
            lost_files: if segments.lost > 0 { self.lost_files.names.clone() } else { Vec::new() },
            segments,
            undrained_bytes: self.tables.tally(Rank::Undrained)?.bytes,
            undrained_files: Vec::new(),
            buckets,
            sources: self.source_statuses()?,
        })
    }

    fn bucket_reports(&mut self) -> Result<Vec<BucketReport>, FsError> {
        let used = self.tables.bucket_usages()?;
        let empty = self.mover.remotes.buckets.keys().filter(|&name| used.iter().all(|it| it.name != *name));
        let empty = empty.map(|name| BucketReport { name: name.0.clone(), ..BucketReport::default() });
        let used = used.iter().map(|it| BucketReport {
            name: it.name.0.clone(),
            used_bytes: it.bytes,
            segments: it.objects,
        });
        Ok(used.chain(empty).collect())
    }

    /// The rules that cannot be met, and why.
    fn tier_warnings(&self, buckets: &[BucketReport]) -> Vec<String> {
        let mut warnings = self.missing_tiers(self.policy.rules());
        let remotes = &self.mover.remotes;
        for BucketReport { name, .. } in
            buckets.iter().filter(|it| remotes.buckets.keys().all(|name| name.0 != it.name))
        {
            warnings
                .push(format!("Bucket {name:?} holds data but is not in the configuration. Put it back."));
        }
        for (site, reason) in remotes.troubles(self.now) {
            warnings.push(format!(
                "The data servers cannot use {site}: {reason:?}. Its files wait until they can."
            ));
        }
        if let Some(latest) = remotes.refusals(self.now).next() {
            let count = remotes.refusals(self.now).count();
            warnings.push(format!(
                "Buckets have lately refused {count} segments, whose reads fail. The latest: {latest}."
            ));
        }
        for (root, node, reason) in remotes.outages.iter() {
            let (node, root) = (self.cluster.node_name(node), quoted(root));
            warnings
                .push(format!("Node {node:?} cannot read the source {root}: {reason:?}. Mount it there."));
        }
        for (obstacle, count) in &self.mover.obstacles {
            warnings.push(format!(
                "{count} segments cannot be placed as policy asks: {obstacle}. `fanfs info` shows a file's."
            ));
        }
        warnings
    }

    fn undrained_files(&mut self) -> Result<Vec<String>, FsError> {
        let first = Chore { rank: Rank::Undrained, object: ObjectId::default() };
        let mut files = BTreeSet::new();
        for chore in self.tables.chores(Some(first), 4 * OBJECTS_PER_TURN)? {
            let object =
                if chore.rank == Rank::Undrained { self.tables.object(chore.object)? } else { break };
            files.extend(object.map(|object| object.home.file));
        }
        let mut paths = Vec::new();
        for file in files.into_iter().take(UNDRAINED_FILES_MAX) {
            // A damaged folder above it has a warning of its own.
            paths.extend(
                self.tables
                    .path_of(file)
                    .unwrap_or_default()
                    .map(|path| String::from_utf8_lossy(&path).into_owned()),
            );
        }
        Ok(paths)
    }
}
