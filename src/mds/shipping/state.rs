//! What is known of the copy and of the drives that could keep it.

use std::collections::BTreeMap;

use fanfs_control::reports::{MetadataCopyReport, MetadataCopyState};
use fanfs_control::{CommitNumber, CopyNotice, CurrentCopy, HeldCopy, Lineage, Link, Serial};
use fanfs_layout::DriveId;
use fanfs_store::CommitLog;

use super::Positions;
use super::stream::Target;
use crate::cluster::{ClusterView, Fitness};

/// A drive that has joined on a link.
pub(super) struct Offer {
    pub link: Link,
    /// The whole replicas that the drive had then, until one of them is taken up.
    pub copies: Vec<HeldCopy>,
}

pub(super) struct CopyState {
    lineage: Lineage,
    pub failure_domain: String,
    /// Some drive is in another failure domain.
    pub is_wanted: bool,
    pub last_serial: Serial,
    /// What nodes are told of the replica. It is `None` until the term either has one or has given up waiting, and no
    /// join is answered before.
    pub notice: Option<CopyNotice>,
    pub offers: BTreeMap<DriveId, Offer>,
    /// Commits wait for the copy on this drive.
    pub current: Option<DriveId>,
    /// A copy is being made on this drive, or is catching up.
    pub upcoming: Option<DriveId>,
}

impl CopyState {
    pub fn new(lineage: Lineage, last_serial: Serial, failure_domain: &str) -> Self {
        Self {
            lineage,
            failure_domain: failure_domain.to_owned(),
            is_wanted: false,
            last_serial,
            notice: None,
            offers: BTreeMap::new(),
            current: None,
            upcoming: None,
        }
    }

    pub fn next_serial(&mut self) -> Serial {
        self.last_serial.count += 1;
        self.last_serial
    }

    pub fn issue_notice(&mut self, current: Option<CurrentCopy>) -> CopyNotice {
        let notice = CopyNotice { issued: self.next_serial(), lineage: self.lineage, current };
        self.notice.insert(notice).clone()
    }

    /// Gives `None` if the drive cannot keep the copy now.
    pub fn fitness(&self, cluster: &ClusterView, drive: DriveId) -> Option<Fitness> {
        self.offers.get(&drive).filter(|offer| !offer.link.connection().is_closed())?;
        cluster.fitness_for_metadata(drive, &self.failure_domain)
    }

    pub fn target(&self, cluster: &ClusterView, drive: DriveId, copy: Serial) -> Option<Target> {
        Some(Target {
            copy,
            drive,
            uuid: cluster.record(drive)?.uuid,
            link: self.offers.get(&drive)?.link.clone(),
        })
    }

    /// Takes a copy that the log can bring up to date, and gives the commit after which it does.
    pub fn take_resumable(
        &mut self,
        cluster: &ClusterView,
        log: &CommitLog,
        positions: Positions,
    ) -> Option<(Target, CommitNumber)> {
        let offered =
            self.offers.iter().flat_map(|(&drive, offer)| offer.copies.iter().map(move |copy| (drive, copy)));
        let (drive, copy, end) = offered
            .filter(|&(drive, _)| self.fitness(cluster, drive).is_some())
            .find_map(|(drive, copy)| {
                let ends = [Some(copy.end), copy.previous_end].into_iter().flatten();
                let end = ends.filter_map(|end| positions.commit_at(end)).find(|&end| log.continues(end))?;
                Some((drive, copy.id, end))
            })?;
        self.offers.get_mut(&drive)?.copies.clear();
        Some((self.target(cluster, drive, copy)?, end))
    }

    pub fn report(&self, cluster: &ClusterView) -> MetadataCopyReport {
        let state = match (self.current, self.upcoming) {
            (Some(_), _) => MetadataCopyState::Current,
            (None, Some(_)) => MetadataCopyState::Copying,
            (None, None) if self.is_wanted => MetadataCopyState::Missing,
            (None, None) => MetadataCopyState::OneDomain,
        };
        let record = self.current.or(self.upcoming).and_then(|drive| cluster.record(drive));
        let (node, drive) = record.map(|record| (record.node.clone(), record.path.clone())).unzip();
        MetadataCopyReport { state, node, drive }
    }
}
