//! What `status` warns of, and which of that makes the cluster degraded.

use fanfs_control::reports::{
    Backlog, BucketReport, DriveState, DriveStatus, MetadataCopyReport, MetadataCopyState, NodeReport,
    NodeState, counted,
};
use tokio::time::Instant;

use crate::cluster::ClusterView;
use crate::error::quoted;
use crate::objects::{Outage, Remotes};
use crate::schema::{Key, Restored, describe_key};

/// A slow heartbeat can put the figure out by a lease at most. `FanfsClockOff` has the same limit.
const CLOCK_OFFSET_SECONDS_MAX: u64 = 5;

const NAMED_RECORDS_MAX: usize = 5;

#[derive(Default)]
pub(super) struct Warnings {
    lines: Vec<String>,
    is_degraded: bool,
}

impl Warnings {
    pub fn is_degraded(&self) -> bool {
        self.is_degraded
    }

    pub fn into_lines(self) -> Vec<String> {
        self.lines
    }

    pub fn extend(&mut self, lines: Vec<String>) {
        self.lines.extend(lines);
    }

    fn warn(&mut self, line: impl Into<String>) {
        self.lines.push(line.into());
    }

    fn degrade(&mut self, line: impl Into<String>) {
        self.warn(line);
        self.is_degraded = true;
    }

    pub fn about_nodes(&mut self, nodes: &[NodeReport]) {
        for NodeReport { name, state, drives, clock_offset_seconds, .. } in nodes {
            if *state == NodeState::Down {
                self.degrade(format!(
                    "Node {name:?} is down. Start it, or `fanfs remove` it if it is gone for good."
                ));
                continue;
            }
            if clock_offset_seconds.unsigned_abs() > CLOCK_OFFSET_SECONDS_MAX {
                let way = if *clock_offset_seconds > 0 { "ahead of" } else { "behind" };
                self.warn(format!("The clock of node {name:?} is over {CLOCK_OFFSET_SECONDS_MAX} s {way} the metadata server's. Run NTP on both."));
            }
            for drive in drives {
                self.about_drive(name, drive);
            }
        }
    }

    fn about_drive(&mut self, node: &str, DriveStatus { path, state, used_bytes, slow, .. }: &DriveStatus) {
        let trouble = match state {
            DriveState::Full => "is full. Free space or add a drive",
            DriveState::Failed => {
                "has failed; see that node's log, then restart the node or `fanfs remove` the drive"
            }
            DriveState::Absent if *used_bytes > 0 => {
                "holds data but is not in the node's configuration. Put it back in `drives`, or `fanfs remove` it"
            }
            DriveState::Up if *slow => "has lately stalled for seconds. Check its disk, or `fanfs drain` it",
            DriveState::Up | DriveState::Absent => return,
        };
        self.warn(format!("Drive {path:?} of node {node:?} {trouble}."));
        self.is_degraded |= matches!(state, DriveState::Failed | DriveState::Absent);
    }

    pub fn about_segments(&mut self, segments: &Backlog) {
        if segments.lost > 0 {
            let lost = counted(segments.lost, "segment has", "segments have");
            self.degrade(format!(
                "{lost} no good copy within reach. Bring their drives back, or restore the files."
            ));
        }
        if segments.short_of_copies > 0 {
            let short = counted(segments.short_of_copies, "segment is", "segments are");
            self.degrade(format!("{short} short of copies. Each copy needs a failure domain with room."));
        }
    }

    pub fn about_broken_pairs(&mut self, cluster: &ClusterView) {
        for pair in cluster.broken_pairs() {
            let [one, other] = pair.map(|node| cluster.node_name(node));
            self.warn(format!(
                "Nodes {one:?} and {other:?} cannot reach each other's NFS ports. Open those between them."
            ));
        }
    }

    pub fn about_remotes(
        &mut self,
        remotes: &Remotes,
        buckets: &[BucketReport],
        cluster: &ClusterView,
        now: Instant,
    ) {
        for BucketReport { name, .. } in buckets {
            if remotes.buckets().keys().all(|configured| configured.0 != *name) {
                self.warn(format!(
                    "Bucket {name:?} holds data but is not in the configuration. Put it back."
                ));
            }
        }
        for (site, reason) in remotes.troubles(now) {
            self.warn(format!(
                "The data servers cannot use {site}: {reason:?}. Its files wait until they can."
            ));
        }
        if let Some(latest) = remotes.refusals(now).next() {
            let refused = counted(remotes.refusals(now).count() as u64, "segment", "segments");
            self.warn(format!(
                "Buckets have lately refused {refused}, whose reads fail. The latest: {latest}."
            ));
        }
        for ((root, node), Outage { reason, .. }) in remotes.outages() {
            let (node, root) = (cluster.node_name(*node), quoted(root));
            self.warn(format!("Node {node:?} cannot read the source {root}: {reason:?}. Mount it there."));
        }
    }

    /// Takes each of the mover's obstacles with the number of segments that it holds up.
    pub fn about_obstacles(&mut self, obstacles: impl IntoIterator<Item = (String, u64)>) {
        for (obstacle, count) in obstacles {
            let segments = counted(count, "segment", "segments");
            self.warn(format!(
                "{segments} cannot be placed as policy asks: {obstacle}. `fanfs info` shows a file's."
            ));
        }
    }

    pub fn about_restore(&mut self, restored: Option<Restored>) {
        if restored.is_some_and(|restored| !restored.is_checked) {
            self.warn("The store was restored. Older data is neither healed nor moved until `fanfs fsck` has seen every drive.");
        }
    }

    pub fn about_doubts(&mut self, count: usize) {
        if count > 0 {
            let files = counted(count as u64, "file is", "files are");
            let until =
                if count == 1 { "its writers have written it" } else { "their writers have written them" };
            self.warn(format!("{files} in doubt after a fault. Other clients' opens wait until {until}."));
        }
    }

    pub fn about_metadata(&mut self, copy: Option<&MetadataCopyReport>, has_room: bool) {
        match copy.map(|copy| (&copy.state, &copy.node)) {
            Some((MetadataCopyState::Copying, Some(node))) => self.degrade(format!("The metadata has one copy, until node {node:?} has caught up with it.")),
            Some((MetadataCopyState::Missing, _)) => self.degrade("The metadata has one copy. Start a data server in another failure domain, or free space on one."),
            _ => {}
        }
        if !has_room {
            self.warn("The metadata disk is full: nothing new can be created. Free space on it.");
        }
    }

    pub fn about_joining(&mut self, replaces_a_lost_store: bool, nodes: &[NodeReport]) {
        if replaces_a_lost_store {
            self.warn("The store is blank, and the drives that ask to join have data. If the metadata disk was lost, stop \
                 this server and run `fanfs recover`. Clients wait meanwhile.");
        } else if nodes.is_empty() {
            self.warn("No data server has joined yet. Start one whose `join` names this server.");
        }
    }
}

/// Names the first of the damaged records, if there are any.
pub(super) fn damage_warning(keys: &[Key]) -> Option<String> {
    if keys.is_empty() {
        return None;
    }
    let named = Vec::from_iter(keys.iter().take(NAMED_RECORDS_MAX).map(|key| describe_key(key))).join(", ");
    let records = counted(keys.len() as u64, "metadata record is", "metadata records are");
    let more = if keys.len() > NAMED_RECORDS_MAX { " and more" } else { "" };
    Some(format!("{records} damaged: {named}{more}. `fanfs fsck` gives their paths."))
}
