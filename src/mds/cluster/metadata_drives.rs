//! Which drives can keep the copy of the metadata, and which are the better ones for it.

use fanfs_control::{DriveCondition, DriveUuid, Link};
use fanfs_layout::DriveId;
use tokio::time::Instant;

use super::{Cluster, Drive, Duty, Node, SILENCE_MAX};

/// How well a drive suits the copy. The fields are in the order of their weight.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fitness {
    is_staying: bool,
    /// A data server with a name of its own may yet run on the metadata server's machine.
    is_on_another_address: bool,
    /// Other tiers are often the drives of GPU nodes, which come and go.
    is_in_default_tier: bool,
}

impl Fitness {
    pub const BEST: Self = Self { is_staying: true, is_on_another_address: true, is_in_default_tier: true };
}

impl Node {
    /// One that waits for the answer to its join sends no heartbeats.
    fn is_heard(&self, now: Instant) -> bool {
        self.serving_since.is_none() || now < self.heard_at + SILENCE_MAX
    }
}

impl Drive {
    fn is_outside(&self, failure_domain: &str) -> bool {
        self.record.duty != Duty::Removed && self.record.failure_domain != failure_domain
    }
}

impl Cluster {
    pub fn has_drive_outside(&self, failure_domain: &str) -> bool {
        self.drives.values().any(|drive| drive.is_outside(failure_domain))
    }

    /// `None` if the drive cannot keep the copy now. Its node needs a link, and no lease.
    pub fn fitness_for_metadata(
        &self,
        drive: DriveId,
        failure_domain: &str,
        now: Instant,
    ) -> Option<Fitness> {
        let drive = self.drives.get(&drive).filter(|drive| drive.is_outside(failure_domain))?;
        let node = self.node(drive.node);
        let has_failed = drive.report.is_some_and(|report| report.condition == DriveCondition::Failed);
        let connection = node.link.as_ref().filter(|_| node.is_heard(now) && !has_failed)?.connection();
        Some(Fitness {
            is_staying: drive.record.duty != Duty::Draining,
            is_on_another_address: connection.peer().ip() != connection.local().ip(),
            is_in_default_tier: drive.record.tier.is_default(),
        })
    }

    pub fn free_bytes(&self, drive: DriveId) -> u64 {
        self.drives.get(&drive).and_then(|drive| drive.report).map_or(0, |report| report.free_bytes)
    }

    pub fn share_a_node(&self, one: DriveId, other: DriveId) -> bool {
        let node = |drive| self.drives.get(&drive).map(|drive| drive.node);
        node(one) == node(other)
    }

    pub fn uuid_of(&self, drive: DriveId) -> Option<DriveUuid> {
        Some(self.drives.get(&drive)?.record.uuid)
    }

    /// The drive's node and path.
    pub fn place_of(&self, drive: DriveId) -> Option<(String, String)> {
        let record = &self.drives.get(&drive)?.record;
        Some((record.node.clone(), record.path.clone()))
    }

    /// Each node's link, and whether an answer can be expected on it.
    pub fn links(&self, now: Instant) -> impl Iterator<Item = (Link, bool)> {
        self.nodes.iter().filter_map(move |node| Some((node.link.clone()?, node.is_heard(now))))
    }
}
