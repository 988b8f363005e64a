//! Imported folders that are away: which nodes cannot reach them, who reads instead, and finding them back.
//!
//! Each node mounts a NAS for itself, so one may lack it while the others have it.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use fanfs_control::{Link, Location, Original, RemoteCopy, RemoteFault, RemoteOutcome, RemoteTask, Source};
use fanfs_layout::{DriveId, FileId, ObjectId, SegmentIndex};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::{Chore, OBJECTS_PER_TURN, REST_PER_WORK, Rank, Verdict};
use crate::MetadataServer;
use crate::cluster::{Duty, NodeId, Reach, Zone};
use crate::core::Core;
use crate::data::{Object, Site};
use crate::error::{FsError, quoted};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// A mount that hangs must not hold up the probes of others for long.
const PROBE_PATIENCE: Duration = Duration::from_secs(5);
/// An outage is forgotten once nothing has needed the source there for this long.
const OUTAGE_KEPT: Duration = Duration::from_mins(10);
const RECHECK_REST_MIN: Duration = Duration::from_secs(5);
const RECHECK_REST_MAX: Duration = Duration::from_mins(5);

/// An imported folder's path, and a node that should have it.
type Mount = (Bytes, NodeId);

/// One node's failure to reach one imported folder. It lasts until a probe succeeds.
#[derive(Clone)]
struct Outage {
    link: Link,
    /// The file that could not be read, and for which the probes ask.
    original: Original,
    reason: String,
    met_at: Instant,
}

/// The outages that last.
#[derive(Default)]
pub struct Outages(BTreeMap<Mount, Outage>);

impl Outages {
    pub fn iter(&self) -> impl Iterator<Item = (&Bytes, NodeId, &str)> {
        self.0.iter().map(|((root, node), outage)| (root, *node, &outage.reason[..]))
    }
}

impl Site {
    fn folder(&self) -> Option<(&Bytes, &Original)> {
        match self {
            Self::Source(original @ Original { source: Source::Directory(root), .. }) => {
                Some((root, original))
            }
            Self::Source(_) | Self::Bucket { .. } => None,
        }
    }
}

impl Core {
    /// Whether the node that serves `drive` is known to lack the site.
    pub fn lacks_site(&self, drive: DriveId, site: &Site) -> bool {
        let (Some((root, _)), Ok((node, _))) = (site.folder(), self.cluster.server_of(drive, self.now))
        else {
            return false;
        };
        self.mover.remotes.outages.0.contains_key(&(root.clone(), node))
    }

    /// A serving drive whose node is not known to lack the site, in `zone` if that has one.
    pub fn drive_with_site(&self, site: &Site, zone: Zone, spot: (FileId, SegmentIndex)) -> Option<DriveId> {
        let usual = self.cluster.any_drive(zone, spot, self.now).ok()?;
        if !self.lacks_site(usual, site) {
            return Some(usual);
        }
        let mut drives = self.cluster.drives_with(|duty| duty != Duty::Removed);
        drives.retain(|&it| self.cluster.reach(it, self.now) == Reach::Serving && !self.lacks_site(it, site));
        if drives.iter().any(|&drive| self.cluster.lies_in(drive, zone)) {
            drives.retain(|&drive| self.cluster.lies_in(drive, zone));
        }
        let turn = spot.0.0.wrapping_add(spot.1.0.into()).checked_rem(drives.len() as u64)?;
        Some(drives[turn as usize])
    }

    /// Records that the node on `link` cannot reach the site, and says whether another is left to try.
    pub fn note_site_away(&mut self, site: &Site, link: &Link, reason: &str) -> bool {
        if let Some(((root, original), node)) = site.folder().zip(self.cluster.node_on(link)) {
            let (link, original, reason) = (link.clone(), original.clone(), reason.to_owned());
            let outage = Outage { link, original, reason: reason.clone(), met_at: self.now };
            if self.mover.remotes.outages.0.insert((root.clone(), node), outage).is_none() {
                warn!(node = ?self.cluster.node_name(node), "a data server cannot use {site}: {reason:?}");
            }
            if self.drive_with_site(site, Zone::Anywhere, (FileId(0), SegmentIndex::FIRST)).is_some() {
                return true;
            }
        }
        self.mover.remotes.note_away(site, reason, self.now);
        false
    }

    /// Forgets the outages that no longer matter, and gives a probe for each of the others.
    fn probes(&mut self) -> Result<Vec<(Mount, Link, RemoteCopy)>, FsError> {
        let mut probes = Vec::new();
        for (key, Outage { link, original, met_at, .. }) in self.mover.remotes.outages.0.clone() {
            let is_needed = self.tables.source_usage(&original.source)?.is_some();
            if is_needed && !link.connection().is_closed() && self.now < met_at + OUTAGE_KEPT {
                let mount_evidence = self.mount_evidence(&original)?;
                probes.push((
                    key,
                    link,
                    RemoteCopy { location: Location::Imported(original), length: 0, mount_evidence },
                ));
            } else {
                self.mover.remotes.outages.0.remove(&key);
                if !is_needed {
                    self.mover.remotes.note_answered(&Site::Source(original));
                    self.mover.wake();
                }
            }
        }
        Ok(probes)
    }

    fn end_outage(&mut self, key: &Mount) {
        if let Some(outage) = self.mover.remotes.outages.0.remove(key) {
            info!(node = ?self.cluster.node_name(key.1), "a data server has the source {} again", quoted(&key.0));
            self.mover.remotes.note_answered(&Site::Source(outage.original));
            self.mover.wake();
        }
    }

    /// One page of the lost objects: those that an imported folder has held, and where the page ends.
    fn lost_in_folders(&mut self, after: Chore) -> Result<(Vec<Object>, Option<Chore>), FsError> {
        let (chores, mut objects) = (self.tables.chores(Some(after), OBJECTS_PER_TURN)?, Vec::new());
        for chore in &chores {
            let is_of_folder = |it: &Object| it.remote.as_ref().is_some_and(|it| it.site.folder().is_some());
            objects.extend(self.tables.object(chore.object)?.filter(is_of_folder));
        }
        Ok((objects, chores.last().copied()))
    }
}

impl MetadataServer {
    /// Runs for as long as the server does. A step that fails has logged why, and is tried again.
    pub(super) async fn watch_sources(&self) {
        while self.index_dependents().await.is_err() {
            sleep(RECHECK_REST_MIN).await;
        }
        tokio::join!(biased; self.probe_outages(), self.recheck_lost_originals());
    }

    /// Returns once the index of dependents is complete.
    pub(crate) async fn index_dependents(&self) -> Result<(), FsError> {
        while self.in_turn(|core| core.tables.index_older_dependents()).await? {}
        Ok(())
    }

    async fn probe_outages(&self) {
        loop {
            sleep(PROBE_INTERVAL).await;
            let probes = self.transact(Core::probes).0.unwrap_or_default();
            let probes = probes.into_iter().map(|(key, link, copy)| async move {
                // A file that is found missing shows just as well that its folder is there.
                if let Ok(Ok(RemoteOutcome::Done | RemoteOutcome::Remote(RemoteFault::Bad { .. }))) =
                    timeout(PROBE_PATIENCE, link.call(&RemoteTask::Check(copy))).await
                {
                    self.lock().end_outage(&key);
                }
            });
            join_all(probes).await;
        }
    }

    /// A file may be put back, and release 0.1 took the files of a NAS that was not mounted for lost.
    async fn recheck_lost_originals(&self) {
        let mut rest = RECHECK_REST_MIN;
        loop {
            sleep(rest).await;
            let began = Instant::now();
            rest = match self.recheck_once().await {
                Ok(true) => (rest * 2).max(began.elapsed() * REST_PER_WORK).min(RECHECK_REST_MAX),
                Ok(false) | Err(_) => RECHECK_REST_MIN,
            };
        }
    }

    /// Says whether there are lost originals, and all of them were found bad again.
    async fn recheck_once(&self) -> Result<bool, FsError> {
        let mut after = Some(Chore { rank: Rank::Lost, object: ObjectId::default() });
        let (mut has_any, mut are_bad) = (false, true);
        while let Some(last) = after {
            let objects;
            (objects, after) = self.in_turn(|core| core.lost_in_folders(last)).await?;
            let verdicts = join_all(objects.iter().map(|object| self.check_remote(object))).await;
            has_any |= !verdicts.is_empty();
            are_bad &= verdicts.iter().all(|verdict| *verdict == Ok(Verdict::Bad));
            // Their source is away, and there is no use in asking for each of its files in quick succession.
            if verdicts.contains(&Err(FsError::Wait)) {
                sleep(PROBE_INTERVAL).await;
            }
        }
        Ok(has_any && are_bad)
    }
}
