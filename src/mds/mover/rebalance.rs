//! Giving a drive that is new or back its share of the data, from the drives that have more than theirs.

use std::collections::BTreeMap;
use std::time::Duration;

use fanfs_layout::{DriveId, ObjectId};
use futures_util::{StreamExt, stream};
use tokio::time::Instant;

use super::{Effect, JOBS_MAX, Lane, PASS_TIME_MAX};
use crate::MetadataServer;
use crate::cluster::{Duty, Reach};
use crate::core::Core;
use crate::error::FsError;

const OBJECTS_PER_DONOR: usize = 16;
/// Long enough for a file that was being written to be sealed.
const SECOND_SEARCH_AFTER: Duration = Duration::from_secs(10);

/// An object, and the drive that is to get it.
pub(super) type Move = (ObjectId, DriveId);
/// Some moves, and whether the search goes on.
pub(super) type Moves = (Vec<Move>, bool);

/// Where the search for objects to move stands. Donors are taken in turn, so that all of them send at once.
#[derive(Default)]
pub struct Search {
    /// For each drive that is filling and each donor, the last object looked at.
    after: BTreeMap<(DriveId, DriveId), ObjectId>,
    /// The drives for which objects in use were passed over, and when they get their second search.
    second_chances: BTreeMap<DriveId, Chance>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Chance {
    Owed,
    From(Instant),
}

impl Core {
    /// As a fraction of 2⁶⁴.
    pub(super) fn fullness(&mut self, drive: DriveId) -> Result<u128, FsError> {
        let used = u128::from(self.tables.drive_usage(drive)?.durable_bytes());
        Ok((used << 64) / u128::from(self.cluster.total_bytes(drive).max(1)))
    }

    /// By how many bytes each drive of `peer`'s tier is above its share, which is in proportion to its size.
    fn excesses(&mut self, peer: DriveId) -> Result<Vec<(DriveId, i128)>, FsError> {
        let mut drives = Vec::new();
        for drive in self.cluster.drives_with(|duty| matches!(duty, Duty::Active | Duty::Filling)) {
            if self.cluster.reach(drive, self.now) == Reach::Serving
                && self.cluster.tier_of(drive) == self.cluster.tier_of(peer)
            {
                let sizes =
                    [self.tables.drive_usage(drive)?.durable_bytes(), self.cluster.total_bytes(drive)];
                drives.push((drive, sizes.map(|bytes| bytes as f64)));
            }
        }
        let [used, total] = [0, 1].map(|which| drives.iter().map(|(_, sizes)| sizes[which]).sum::<f64>());
        let excess =
            |(drive, [own, size]): (_, [f64; 2])| (drive, (own - used * size / total.max(1.0)) as i128);
        Ok(drives.into_iter().map(excess).collect())
    }

    /// Some objects to move to a drive that is filling, and whether any were looked at.
    pub(super) fn next_moves(&mut self) -> Result<Moves, FsError> {
        let is_due = |&drive: &DriveId| {
            let rests = matches!(self.mover.search.second_chances.get(&drive), Some(&Chance::From(at)) if self.now < at);
            let has_room =
                self.cluster.takes_data(drive, self.now) && !self.cluster.is_crowded(drive, self.now);
            !rests && has_room && !self.cluster.is_unsure(self.now)
        };
        let Some(target) = self.cluster.drives_with(|duty| duty == Duty::Filling).into_iter().find(is_due)
        else {
            return Ok((Vec::new(), false));
        };
        let excesses = self.excesses(target)?;
        let mut room = excesses.iter().find(|(drive, _)| *drive == target).map_or(0, |(_, excess)| -excess);
        let mut donors: Vec<_> = excesses.into_iter().filter(|&(_, excess)| excess > 0 && room > 0).collect();
        donors.sort_by_key(|&(_, excess)| -excess);
        let (mut moves, mut has_looked) = (Vec::new(), false);
        for (donor, mut excess) in donors {
            let after = self.mover.search.after.get(&(target, donor)).copied().unwrap_or_default();
            let (held, Some(last)) = self.tables.holdings(donor, after, OBJECTS_PER_DONOR)? else { continue };
            self.mover.search.after.insert((target, donor), last);
            has_looked = true;
            for object in held {
                let id = object.id;
                if object.replica(target).is_some() || !object.durable_drives().contains(&donor) {
                    continue;
                } else if !object.is_sealed() || object.rank.is_some() {
                    self.mover.search.second_chances.entry(target).or_insert(Chance::Owed);
                    continue;
                }
                let (others, bytes) = (
                    object.drives_where(|it| it.drive != donor && it.is_durable()),
                    i128::from(object.allocated_bytes),
                );
                let is_new = !moves.contains(&(id, target));
                if is_new && bytes <= room.min(2 * excess) && self.cluster.fits(target, &others, self.now) {
                    (room, excess) = (room - bytes, excess - bytes);
                    moves.push((id, target));
                }
            }
            if moves.len() >= JOBS_MAX {
                break;
            }
        }
        if !has_looked {
            self.mover.search.after.retain(|&(drive, _), _| drive != target);
            let chances = &mut self.mover.search.second_chances;
            if chances.remove(&target) == Some(Chance::Owed) {
                chances.insert(target, Chance::From(self.now + SECOND_SEARCH_AFTER));
            } else {
                self.cluster.set_duty(&mut self.tables, target, Duty::Active);
            }
        }
        Ok((moves, true))
    }
}

impl MetadataServer {
    /// One round. The copy that a move makes surplus is dropped from whichever drive is fullest.
    pub(super) async fn rebalance(
        &self,
        next_moves: fn(&mut Core) -> Result<Moves, FsError>,
    ) -> Result<Effect, FsError> {
        let began = Instant::now();
        loop {
            // The search goes on from here once more urgent work has had its turn.
            if self.lock().cluster.has_unsurveyed() || began.elapsed() > PASS_TIME_MAX {
                return Ok(Effect::Progress);
            }
            let (moves, may_be_more) = self.in_turn(next_moves).await?;
            if !moves.is_empty() || !may_be_more {
                let jobs = stream::iter(moves).map(|(id, target)| (id, Some(target))).boxed();
                return Ok(self.tend_all(Lane::Drives, jobs, &Default::default()).await);
            }
        }
    }
}
