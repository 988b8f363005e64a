//! Deciding one object's next step. Durable copies come first, and nothing is dropped before its successor is good.

use std::fmt::Debug;

use fanfs_layout::{DriveId, ObjectId, Tier};
use fanfs_rt::clock;

use super::Mover;
use crate::cluster::{ClusterView, Room, Zone};
use crate::error::FsError;
use crate::fs::{Tx, restore_after};
use crate::objects::{
    Claims, Goal, drive_usage, meets_request, one_per_domain, serving_replicas, unmet_requests,
    unrequested_copies, zone_of,
};
use crate::schema::{AdminState, CacheRequest, Cause, Object, Phase, Replica, ReplicaState};
use crate::txn::Txn;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Durable,
    Cached,
}

impl Role {
    pub(super) fn give_to(self, replica: &mut Replica) {
        replica.cached = (self == Self::Cached).then(clock::paced_now);
    }
}

/// How much of what an object needs its job does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Haste {
    Paced,
    /// The job does only what a writer needs to go on.
    Urgent,
    /// The job takes every step, although a writer may wait.
    Thorough,
}

impl Haste {
    pub(super) fn of(claims: &Claims, object: ObjectId) -> Self {
        if claims.is_thorough(object) {
            Self::Thorough
        } else if claims.holds_up_writer(object) {
            Self::Urgent
        } else {
            Self::Paced
        }
    }
}

#[derive(Debug)]
pub(super) enum Step {
    /// Nothing refers to it: a crash has interrupted a private copy.
    Discard,
    Drop(Vec<DriveId>),
    /// Recovers an object whose sealing is stuck, or of which only a divergent replica is within reach.
    Recover,
    /// Makes a replica on the drive. That also repairs a divergent replica there, or replaces a damaged one.
    CopyTo(DriveId, Role),
    /// Gives the drive's replica another role.
    Recast(DriveId, Role),
    Upload(Tier),
    LeaveRemote,
    /// A read is not worth more than the room that there is.
    ForgetRead,
}

impl Step {
    /// Gives the step that puts a copy on `drive`. A cached copy that is there already only has to change its role.
    fn copy_to(object: &Object, drive: DriveId, role: Role) -> Self {
        match object.replica(drive) {
            Some(it) if it.state == ReplicaState::Current && !it.is_durable() => Self::Recast(drive, role),
            _ => Self::CopyTo(drive, role),
        }
    }
}

/// Says whether the object's record is from a restored backup, which `fsck` has yet to compare with what is stored.
pub(super) fn is_unchecked(txn: &mut Txn, object: &Object) -> Result<bool, FsError> {
    Ok(restore_after(txn, object)?.is_some_and(|restored| !restored.is_checked))
}

/// Says whether the data is within reach without its cached copies.
pub(super) fn needs_no_cache(object: &Object, cluster: &ClusterView) -> bool {
    let serving = serving_replicas(object, cluster);
    object.sound_site().is_some() || object.durable_drives().iter().any(|drive| serving.contains(drive))
}

pub(super) fn room_for_durable(
    cluster: &ClusterView,
    object: &Object,
    zone: Zone,
    beside: &[DriveId],
) -> Option<Room> {
    let fits = |drive| cluster.placer().fits(drive, beside);
    cluster.placer().find_room(zone, None, fits, object.spot(), object.allocated_bytes)
}

/// Finds room for a cached copy. The proxy drive comes first, since its node may have the bytes in memory.
pub(super) fn room_for_cached(
    cluster: &ClusterView,
    object: &Object,
    request: &CacheRequest,
) -> Option<Room> {
    let is_new = |drive| object.replica(drive).is_none();
    let favourite = object.proxy_drive().filter(|_| request.expiry().is_none());
    cluster.placer().find_room(
        zone_of(&request.target),
        favourite,
        is_new,
        object.spot(),
        object.allocated_bytes,
    )
}

impl Mover {
    /// Gives the object's next step. `extra` is a drive that is to get a copy although there are enough.
    pub(super) fn plan(
        &self,
        tx: &mut Tx,
        object: &Object,
        haste: Haste,
        extra: Option<DriveId>,
    ) -> Result<Option<Step>, FsError> {
        let cluster = tx.cluster();
        let serving = serving_replicas(object, &cluster);
        Planner { mover: self, tx, cluster, object, goal: Goal::of(object), serving, haste }.next_step(extra)
    }
}

/// The planning of one step.
struct Planner<'p, 't, 'a> {
    mover: &'p Mover,
    tx: &'p mut Tx<'t, 'a>,
    cluster: ClusterView<'a>,
    object: &'p Object,
    goal: Goal<'p>,
    /// The drives that the object can be read from.
    serving: Vec<DriveId>,
    haste: Haste,
}

impl Planner<'_, '_, '_> {
    fn is_urgent(&self) -> bool {
        self.haste == Haste::Urgent
    }

    fn next_step(&mut self, extra: Option<DriveId>) -> Result<Option<Step>, FsError> {
        let (object, is_urgent, now) = (self.object, self.is_urgent(), self.tx.now());
        if is_unchecked(self.tx, object)? && !is_urgent {
            return Ok(self.useless_copies().map(Step::Drop));
        }
        let is_served =
            object.replicas.iter().any(|it| it.has_acknowledged_bytes() && self.cluster.serves(it.drive));
        let is_remote = object.sound_site().is_some();
        let stays_local = object.is_undrained
            && self.haste == Haste::Paced
            && object.replicas.iter().all(|it| self.cluster.keeps(it.drive));
        if object.references == 0 {
            return Ok(Some(Step::Discard));
        } else if let Some(useless) = self.useless_copies() {
            return Ok(Some(Step::Drop(useless)));
        } else if !is_served && !is_remote || object.phase == Phase::Open && stays_local {
            return Ok(None);
        } else if self.serving.is_empty() && !is_remote && object.phase != Phase::Open {
            return Ok(Some(Step::Recover));
        }
        let step = match self.plan_durable(extra)? {
            None if !is_urgent && !self.mover.claims().awaits_writer(object.id, now) => self.plan_cached(),
            step => step,
        };
        let is_withheld = |site| {
            let remotes = self.mover.remotes();
            remotes.is_resting(site, now) || remotes.was_just_refused(object.id, now)
        };
        let lacks_source = self.serving.is_empty() && object.sound_site().is_some_and(is_withheld);
        Ok(step.filter(|step| !(lacks_source && matches!(step, Step::CopyTo(..)))))
    }

    fn useless_copies(&self) -> Option<Vec<DriveId>> {
        let is_useless = |it: &Replica| {
            it.state == ReplicaState::Arriving
                || it.state != ReplicaState::Current && self.object.sound_site().is_some()
                || self.cluster.admin_state(it.drive) == AdminState::Removed
        };
        Some(self.object.drives_where(is_useless)).filter(|drives| !drives.is_empty())
    }

    /// Gives the durable copies to keep: those in their tier first, then those that serve, then those on the emptiest
    /// drives.
    fn keepers(&mut self) -> Result<Vec<DriveId>, FsError> {
        let (cluster, is_urgent, mut ordered) = (&self.cluster, self.is_urgent(), Vec::new());
        for drive in self.object.durable_drives() {
            let is_away = cluster.liveness(drive).is_gone();
            let stops_writer = is_away || cluster.space().is_full(drive);
            if cluster.keeps(drive) && !(is_urgent && stops_writer) {
                let used = u128::from(drive_usage(self.tx, drive)?.durable_bytes());
                let fullness = (used << 64) / u128::from(cluster.space().total_bytes(drive).max(1));
                ordered.push((
                    !cluster.lies_in(drive, self.goal.zone),
                    is_away,
                    cluster.space().is_crowded(drive),
                    fullness,
                    drive,
                ));
            }
        }
        ordered.sort();
        let mut keepers = one_per_domain(cluster, ordered.into_iter().map(|(.., drive)| drive));
        if is_urgent {
            keepers = cluster.placer().chain_among(keepers, self.object.wanted.copies);
        }
        keepers.truncate(self.goal.copies);
        Ok(keepers)
    }

    /// Gives the bucket that the object has yet to reach, if that answers and nobody may be writing.
    fn bucket_to_reach(&mut self) -> Result<Option<Tier>, FsError> {
        let Some(bucket) =
            self.goal.upload.filter(|&name| !self.is_urgent() && self.mover.takes_uploads(name))
        else {
            return Ok(None);
        };
        let is_idle = self.object.was_shared || !self.tx.state().may_be_written(self.object.owner.file)?;
        Ok(is_idle.then(|| bucket.clone()))
    }

    fn plan_durable(&mut self, extra: Option<DriveId>) -> Result<Option<Step>, FsError> {
        let (object, is_urgent) = (self.object, self.is_urgent());
        let (keepers, bucket) = (self.keepers()?, self.bucket_to_reach()?);
        let is_short = keepers.len() < self.goal.copies;
        // A checkpoint goes from its writer's node straight to a bucket that answers.
        let skips_drives = object.is_undrained && bucket.is_some() && !keepers.is_empty();
        if is_short
            && !skips_drives
            && let Some(step) = self.another_copy(&keepers)
        {
            return Ok(Some(step));
        }
        let upload = bucket
            .filter(|_| !self.serving.is_empty() && !self.mover.is_uploading(object.id))
            .map(Step::Upload);
        // For a writer whose own drive is full, one copy elsewhere is as good as that one.
        if is_short && !(is_urgent && object.is_undrained && !keepers.is_empty()) {
            return Ok(upload);
        }
        let mut settled = keepers.clone();
        settled.retain(|&drive| self.cluster.lies_in(drive, self.goal.zone));
        if settled.len() < keepers.len()
            && !is_urgent
            && let Some(step) = self.move_into(self.goal.zone, &settled)
        {
            return Ok(Some(step));
        }
        if let Some(extra) = extra.filter(|&drive| object.is_sealed() && object.replica(drive).is_none()) {
            return Ok(Some(Step::CopyTo(extra, Role::Durable)));
        }
        let are_known_good = keepers.iter().all(|drive| match object.phase {
            Phase::Open => self.cluster.serves(*drive),
            Phase::Sealing | Phase::Sealed => self.serving.contains(drive),
        });
        let leave = self.goal.leaves_remote.then_some(Step::LeaveRemote);
        Ok(self.shed_surplus(&keepers).or(leave).filter(|_| are_known_good).or(upload))
    }

    fn shed_surplus(&self, keepers: &[DriveId]) -> Option<Step> {
        let object = self.object;
        let is_surplus = |it: &Replica| it.is_durable() && !keepers.contains(&it.drive);
        let needs = |request: &CacheRequest, surplus: &Replica| {
            let mut meeting = object.replicas.iter().filter(|it| meets_request(it, request, &self.cluster));
            meets_request(surplus, request, &self.cluster) && meeting.all(is_surplus)
        };
        let surplus = object.drives_where(is_surplus);
        match object
            .replicas
            .iter()
            .find(|it| is_surplus(it) && object.cache_requests.iter().any(|request| needs(request, it)))
        {
            Some(requested) => Some(Step::Recast(requested.drive, Role::Cached)),
            None => (!surplus.is_empty()).then_some(Step::Drop(surplus)),
        }
    }

    fn another_copy(&mut self, keepers: &[DriveId]) -> Option<Step> {
        let (object, zone) = (self.object, Zone::for_writing(&self.object.wanted.destination));
        if object.sound_site().is_some() {
            return self.recast_cached(self.goal.zone, keepers).or_else(|| self.move_into(zone, keepers));
        }
        let placer = self.cluster.placer();
        let divergent = object
            .drives(ReplicaState::Divergent)
            .into_iter()
            .find(|&drive| self.cluster.takes_data(drive) && placer.fits(drive, keepers));
        let placed = || placer.place(&object.wanted, keepers, object.spot(), object.copy_bytes_max()).ok();
        let copy = || divergent.or_else(placed).map(|drive| Step::copy_to(object, drive, Role::Durable));
        // A copy in another tier is better than none.
        self.recast_cached(zone, keepers)
            .or_else(copy)
            .or_else(|| self.recast_cached(Zone::Anywhere, keepers))
    }

    fn recast_cached(&self, zone: Zone, beside: &[DriveId]) -> Option<Step> {
        let will_do = |&drive: &DriveId| {
            self.object.replica(drive).is_some_and(|it| !it.is_durable())
                && self.cluster.lies_in(drive, zone)
                && self.cluster.placer().fits(drive, beside)
        };
        self.serving.iter().copied().find(will_do).map(|drive| Step::Recast(drive, Role::Durable))
    }

    /// Plans one more durable copy of an object that is safe meanwhile.
    fn move_into(&mut self, zone: Zone, beside: &[DriveId]) -> Option<Step> {
        if let Some(step) = self.recast_cached(zone, beside) {
            return Some(step);
        }
        let room = room_for_durable(&self.cluster, self.object, zone, beside)?;
        self.take(room, Role::Durable)
    }

    /// Plans a copy into `room`, or asks for the evictions that make it.
    fn take(&mut self, room: Room, role: Role) -> Option<Step> {
        match room {
            Room::On(drive) => Some(Step::copy_to(self.object, drive, role)),
            Room::Soon(drive) => {
                self.cluster.space().demand(self.tx, drive, self.object.allocated_bytes);
                None
            }
        }
    }

    fn plan_cached(&mut self) -> Option<Step> {
        let object = self.object;
        let unrequested = unrequested_copies(object, &self.cluster);
        if !unrequested.is_empty() && object.is_sealed() && needs_no_cache(object, &self.cluster) {
            return Some(Step::Drop(unrequested));
        }
        let mut unmet = unmet_requests(object, &self.cluster);
        // The segments of a file that is staged on many nodes must not all go to the same one first.
        let first = object.id.0 as usize % unmet.len().max(1);
        unmet.rotate_left(first);
        unmet.into_iter().find_map(|request| match room_for_cached(&self.cluster, object, request) {
            Some(room) => self.take(room, Role::Cached),
            None => (request.cause == Cause::Read).then_some(Step::ForgetRead),
        })
    }
}
