//! What each drive is for: whether it keeps data, is to be emptied or filled, or has been given up.

use std::time::Duration;

use fanfs_control::Drives;
use fanfs_layout::DriveId;
use fanfs_xdr::xdr_enum;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{Cluster, Reach};
use crate::tables::Tables;

xdr_enum! {
    pub enum Duty {
        Active = 0,
        /// New or back, and owed its share of the data.
        Filling = 1,
        Draining = 2,
        /// The record stays, so that the drive is known if it turns up again.
        Removed = 3,
    }
}

impl Cluster {
    pub fn duty(&self, drive: DriveId) -> Duty {
        self.drives.get(&drive).map_or(Duty::Removed, |drive| drive.record.duty)
    }

    pub fn drives_with(&self, wanted: impl Fn(Duty) -> bool) -> Vec<DriveId> {
        self.drives.values().filter(|drive| wanted(drive.record.duty)).map(|drive| drive.record.id).collect()
    }

    /// Whether a copy on it protects the data.
    pub fn counts(&self, drive: DriveId) -> bool {
        self.drives
            .get(&drive)
            .is_some_and(|drive| !drive.record.is_given_up && drive.record.duty != Duty::Removed)
    }

    /// Whether a copy on it may stay.
    pub fn keeps(&self, drive: DriveId) -> bool {
        self.counts(drive) && self.duty(drive) != Duty::Draining
    }

    pub fn total_bytes(&self, drive: DriveId) -> u64 {
        self.drives.get(&drive).and_then(|drive| drive.report).map_or(0, |report| report.total_bytes)
    }

    pub fn named(&self, Drives { node, path }: &Drives) -> Vec<DriveId> {
        let records =
            self.drives.values().map(|drive| &drive.record).filter(|record| record.duty != Duty::Removed);
        let named =
            records.filter(|it| it.node == *node && path.as_ref().is_none_or(|path| it.path == *path));
        named.map(|record| record.id).collect()
    }

    pub fn set_duty(&mut self, tables: &mut Tables, id: DriveId, duty: Duty) {
        let Some(drive) = self.drives.get_mut(&id) else { return };
        drive.record.duty = duty;
        let node = drive.node;
        match duty {
            Duty::Active | Duty::Filling => drive.record.store(tables),
            Duty::Draining | Duty::Removed => self.ask_for_survey(tables, id),
        }
        if duty == Duty::Removed {
            let node = self.node_mut(node);
            node.drives.retain(|&drive| drive != id);
            // No fence reaches the drive any more. By joining again, the node learns not to use it.
            node.link.as_ref().inspect(|link| link.connection().close());
            if self.note_tiers() {
                self.survey_other_tiers(tables);
            }
        }
    }

    /// Gives up the drives that have been out of service for too long, and takes back those that serve
    /// again. Says whether there were any.
    pub fn review_drives(&mut self, tables: &mut Tables, rebuild_after: Duration, now: Instant) -> bool {
        let mut changed = false;
        for id in self.drives_with(|duty| duty != Duty::Removed) {
            let reach = self.reach(id, now);
            let Some(drive) = self.drives.get_mut(&id) else { continue };
            let is_given_up = match reach {
                Reach::Serving => {
                    drive.served_at = now;
                    false
                }
                Reach::Unsure => drive.record.is_given_up,
                Reach::Away => drive.record.is_given_up || now >= drive.served_at + rebuild_after,
                Reach::Failed => true,
            };
            if std::mem::replace(&mut drive.record.is_given_up, is_given_up) == is_given_up {
                continue;
            }
            changed = true;
            if is_given_up {
                warn!("{} is out of service; its copies will be made anew", self.describe(id));
            } else {
                info!("{} serves again", self.describe(id));
            }
            self.ask_for_survey(tables, id);
            if self.duty(id) == Duty::Active {
                self.set_duty(tables, id, Duty::Filling);
            }
        }
        changed
    }

    /// Whether the next review will take one back.
    pub fn has_returned_drives(&self, now: Instant) -> bool {
        self.drives
            .iter()
            .any(|(&id, drive)| drive.record.is_given_up && self.reach(id, now) == Reach::Serving)
    }

    /// Also stores the drive's record.
    pub(super) fn ask_for_survey(&mut self, tables: &mut Tables, id: DriveId) {
        self.unsurveyed.insert(id);
        self.store_survey(tables, id);
    }

    /// Stores whether one is queued, so that a restart forgets none.
    pub fn store_survey(&mut self, tables: &mut Tables, id: DriveId) {
        if let Some(drive) = self.drives.get_mut(&id) {
            drive.record.needs_survey = self.unsurveyed.contains(&id);
            drive.record.store(tables);
        }
    }

    pub fn next_unsurveyed(&mut self) -> Option<DriveId> {
        self.unsurveyed.pop_first()
    }

    pub fn has_unsurveyed(&self) -> bool {
        !self.unsurveyed.is_empty()
    }
}
