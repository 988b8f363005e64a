//! Which drives can keep the copy of the metadata, and which are the better ones for it.

use fanfs_control::{DriveCondition, Link};
use fanfs_layout::DriveId;

use super::view::ClusterView;
use crate::schema::{AdminState, DriveRecord};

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

fn is_outside(record: &DriveRecord, failure_domain: &str) -> bool {
    record.admin_state != AdminState::Removed && record.failure_domain != failure_domain
}

impl ClusterView<'_> {
    pub fn has_drive_outside(&self, failure_domain: &str) -> bool {
        self.map.drives.values().any(|drive| is_outside(&drive.record, failure_domain))
    }

    /// Gives `None` if the drive cannot keep the copy now. Its node needs a link, and no lease.
    pub fn fitness_for_metadata(&self, drive: DriveId, failure_domain: &str) -> Option<Fitness> {
        let drive = self.map.drives.get(&drive).filter(|drive| is_outside(&drive.record, failure_domain))?;
        let node = self.map.node(drive.node).status.lock();
        let has_failed = drive.status.lock().condition() == Some(DriveCondition::Failed);
        let connection = node.link.as_ref().filter(|_| node.is_heard(self.now) && !has_failed)?.connection();
        Some(Fitness {
            is_staying: drive.record.admin_state != AdminState::Draining,
            is_on_another_address: connection.peer().ip() != connection.local().ip(),
            is_in_default_tier: drive.record.tier.is_default(),
        })
    }

    /// Gives each node's link, and whether an answer can be expected on it.
    pub fn links(&self) -> Vec<(Link, bool)> {
        let statuses = self.map.nodes.iter().map(|node| node.status.lock());
        statuses.filter_map(|node| Some((node.link.clone()?, node.is_heard(self.now)))).collect()
    }
}
