//! Which nodes cannot reach an imported directory, and who reads instead.
//!
//! Each node mounts a NAS for itself, so one may lack it while the others have it.

use std::collections::BTreeMap;

use bytes::Bytes;
use fanfs_control::{Link, Original, Source};
use fanfs_layout::{DriveId, FileId, SegmentIndex};
use tokio::time::Instant;
use tracing::warn;

use super::remotes::Remotes;
use crate::cluster::{Cluster, ClusterView, NodeId, Spot, Zone};
use crate::schema::Site;

/// An imported directory's path, and a node that should have it.
pub type Mount = (Bytes, NodeId);

/// One node's failure to reach one imported directory. It lasts until a probe succeeds.
#[derive(Clone)]
pub struct Outage {
    pub link: Link,
    /// The file that could not be read, and for which the probes ask.
    pub original: Original,
    pub reason: String,
    pub met_at: Instant,
}

/// Gives the path of an imported directory, and the file in it, if that is what the site is.
pub fn imported_directory(site: &Site) -> Option<(&Bytes, &Original)> {
    match site {
        Site::Source(original @ Original { source: Source::Directory(root), .. }) => Some((root, original)),
        Site::Source(_) | Site::Bucket { .. } => None,
    }
}

impl Remotes {
    pub fn outages(&self) -> &BTreeMap<Mount, Outage> {
        &self.outages
    }

    pub fn end_outage(&mut self, mount: &Mount) -> Option<Outage> {
        self.outages.remove(mount)
    }

    /// Says whether the node of `drive` is known to lack the site.
    pub fn lacks_site(&self, cluster: &ClusterView, drive: DriveId, site: &Site) -> bool {
        imported_directory(site)
            .zip(cluster.node_of(drive))
            .is_some_and(|((root, _), node)| self.outages.contains_key(&(root.clone(), node)))
    }

    /// Gives a serving drive whose node is not known to lack the site, in `zone` if that has one.
    pub fn drive_with_site(
        &self,
        cluster: &ClusterView,
        site: &Site,
        zone: Zone,
        spot: Spot,
    ) -> Option<DriveId> {
        let has_site = |drive| !self.lacks_site(cluster, drive, site);
        let usual = cluster.placer().any_drive(zone, spot).ok()?;
        if has_site(usual) {
            return Some(usual);
        }
        [zone, Zone::Anywhere]
            .into_iter()
            .find_map(|zone| cluster.placer().any_drive_where(zone, spot, has_site))
    }

    /// Records that the node on `link` cannot reach the site, and says whether another is left to try.
    pub fn note_site_away(
        &mut self,
        cluster: &Cluster,
        site: &Site,
        link: &Link,
        reason: &str,
        now: Instant,
    ) -> bool {
        if let Some(((root, original), node)) = imported_directory(site).zip(cluster.node_on(link)) {
            let (view, outage) = (
                cluster.view_at(now),
                Outage {
                    link: link.clone(),
                    original: original.clone(),
                    reason: reason.to_owned(),
                    met_at: now,
                },
            );
            if self.outages.insert((root.clone(), node), outage).is_none() {
                warn!(node = ?view.node_name(node), "a data server cannot use {site}: {reason:?}");
            }
            if self.drive_with_site(&view, site, Zone::Anywhere, (FileId(0), SegmentIndex::FIRST)).is_some() {
                return true;
            }
        }
        self.note_away(site, reason, now);
        false
    }
}
