//! Giving a drive that is new or back its share of the data, from the drives that have more than theirs.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use fanfs_layout::{DriveId, ObjectId};
use futures_util::stream::{self, StreamExt};
use tokio::time::Instant;

use super::Mover;
use super::job::Effect;
use super::passes::{Lane, PASS_TIME_MAX};
use crate::error::FsError;
use crate::fs::{FileSystem, Tx};
use crate::objects::{JOBS_MAX, drive_usage, objects_on};
use crate::schema::{AdminState, DRIVE_USAGE, DriveUsage, OBJECTS, Object};
use crate::txn::Txn;

const OBJECTS_PER_DONOR: usize = 16;
/// The second search waits long enough for a file that was being written to be sealed.
const SECOND_SEARCH_AFTER: Duration = Duration::from_secs(10);

/// An object, and the drive that is to get it.
pub(super) type Move = (ObjectId, DriveId);

/// A search for objects that are as their policy asks, and yet would be better elsewhere.
pub(super) trait Balancer {
    /// Gives the next moves, of which there may be none yet, or `None` if the search is over.
    fn next_moves(
        &mut self,
        fs: &FileSystem,
    ) -> impl Future<Output = Result<Option<Vec<Move>>, FsError>> + Send;
}

/// Where the search for objects to move stands. Donors are taken in turn, so that all of them send at once.
#[derive(Default)]
pub(super) struct Search {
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

/// Gives how much each of `drives` holds.
pub(super) fn drive_usages(
    txn: &mut Txn,
    drives: Vec<DriveId>,
) -> Result<Vec<(DriveId, DriveUsage)>, FsError> {
    txn.preload(drives.iter().map(|&drive| DRIVE_USAGE.at(drive)))?;
    drives.into_iter().map(|drive| Ok((drive, drive_usage(txn, drive)?))).collect()
}

/// Gives the next objects on a drive, without their locks, and the last id if there may be more.
pub(super) fn holdings(
    txn: &mut Txn,
    drive: DriveId,
    after: ObjectId,
    limit: usize,
) -> Result<(Vec<Object>, Option<ObjectId>), FsError> {
    let ids = objects_on(txn, drive, after, limit)?;
    txn.preload(ids.iter().map(|&id| OBJECTS.at(id)))?;
    let objects = ids.iter().filter_map(|&id| txn.peek(&OBJECTS.at(id)).transpose());
    Ok((objects.collect::<Result<_, _>>()?, ids.last().copied()))
}

/// Gives by how many bytes each drive of `peer`'s tier is above its share, which is in proportion to its size.
fn excesses(tx: &mut Tx, peer: DriveId) -> Result<Vec<(DriveId, i128)>, FsError> {
    let cluster = tx.cluster();
    let mut drives = cluster.drives_with(|state| matches!(state, AdminState::Active | AdminState::Filling));
    drives.retain(|&drive| cluster.serves(drive) && cluster.tier_of(drive) == cluster.tier_of(peer));
    let usages = drive_usages(tx, drives)?;
    let size_of = |drive| cluster.space().total_bytes(drive) as f64;
    let used: f64 = usages.iter().map(|(_, usage)| usage.durable_bytes() as f64).sum();
    let total: f64 = usages.iter().map(|&(drive, _)| size_of(drive)).sum();
    let share_of = |drive| used * size_of(drive) / total.max(1.0);
    Ok(usages
        .into_iter()
        .map(|(drive, usage)| (drive, (usage.durable_bytes() as f64 - share_of(drive)) as i128))
        .collect())
}

fn note_filled(tx: &mut Tx, drive: DriveId) -> Result<(), FsError> {
    tx.run_alone()?;
    // An admin may have drained or removed the drive during the search.
    if tx.cluster().admin_state(drive) != AdminState::Filling {
        return Ok(());
    }
    tx.fs().cluster().edit(tx, |edit| edit.set_admin_state(drive, AdminState::Active))
}

impl Search {
    /// Gives the first drive that is filling and can take data now.
    fn target(&self, fs: &FileSystem) -> Option<DriveId> {
        let (cluster, now) = (fs.cluster().view(), fs.db().now());
        cluster.drives_with(|state| state == AdminState::Filling).into_iter().find(|&drive| {
            let rests = matches!(self.second_chances.get(&drive), Some(&Chance::From(at)) if now < at);
            let has_room = cluster.takes_data(drive) && !cluster.space().is_crowded(drive);
            !rests && has_room && !cluster.is_slow(drive) && !cluster.is_unsure()
        })
    }

    /// Ends a search that has seen all the objects of every donor.
    async fn conclude(&mut self, fs: &FileSystem, target: DriveId) -> Result<(), FsError> {
        self.after.retain(|&(drive, _), _| drive != target);
        if self.second_chances.remove(&target) == Some(Chance::Owed) {
            self.second_chances.insert(target, Chance::From(fs.db().now() + SECOND_SEARCH_AFTER));
            return Ok(());
        }
        fs.commit(|tx| note_filled(tx, target)).await
    }
}

impl Balancer for Search {
    async fn next_moves(&mut self, fs: &FileSystem) -> Result<Option<Vec<Move>>, FsError> {
        let Some(target) = self.target(fs) else { return Ok(None) };
        let excesses = fs.commit(|tx| excesses(tx, target)).await?;
        let mut room = excesses.iter().find(|(drive, _)| *drive == target).map_or(0, |(_, excess)| -excess);
        let mut donors: Vec<_> = excesses.into_iter().filter(|&(_, excess)| excess > 0 && room > 0).collect();
        donors.sort_by_key(|&(_, excess)| -excess);
        let (mut moves, mut has_looked) = (Vec::new(), false);
        for (donor, mut excess) in donors {
            let after = self.after.get(&(target, donor)).copied().unwrap_or_default();
            let (held, Some(last)) = fs.attempt(|tx| holdings(tx, donor, after, OBJECTS_PER_DONOR)).await?
            else {
                continue;
            };
            self.after.insert((target, donor), last);
            has_looked = true;
            for object in held {
                if object.replica(target).is_some() || !object.durable_drives().contains(&donor) {
                    continue;
                } else if !object.is_sealed() || object.priority.is_some() {
                    self.second_chances.entry(target).or_insert(Chance::Owed);
                    continue;
                }
                let others = object.drives_where(|it| it.drive != donor && it.is_durable());
                let (bytes, is_new) =
                    (i128::from(object.allocated_bytes), !moves.contains(&(object.id, target)));
                if is_new
                    && bytes <= room.min(2 * excess)
                    && fs.cluster().view().placer().fits(target, &others)
                {
                    room -= bytes;
                    excess -= bytes;
                    moves.push((object.id, target));
                }
            }
            if moves.len() >= JOBS_MAX {
                break;
            }
        }
        if !has_looked {
            self.conclude(fs, target).await?;
        }
        Ok(Some(moves))
    }
}

impl Mover {
    /// Makes one round of moves. The copy that a move makes surplus is dropped from whichever drive is fullest.
    pub(super) async fn rebalance(&self, balancer: &mut impl Balancer) -> Result<Effect, FsError> {
        let began = Instant::now();
        loop {
            // The search goes on from here once more urgent work has had its turn.
            if self.fs.cluster().has_rescans() || began.elapsed() > PASS_TIME_MAX {
                return Ok(Effect::Progress);
            }
            let Some(moves) = balancer.next_moves(&self.fs).await? else { return Ok(Effect::Idle) };
            if !moves.is_empty() {
                let jobs = stream::iter(moves).map(|(id, target)| (id, Some(target))).boxed();
                return Ok(self.tend_all(Lane::Drives, jobs, &AtomicBool::new(false)).await);
            }
        }
    }
}
