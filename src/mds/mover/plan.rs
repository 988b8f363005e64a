//! Deciding one object's next step. Durable copies come first, and nothing is dropped before its successor is good.

use fanfs_layout::{DriveId, Tier};

use super::goal::Goal;
use super::rank::one_per_domain;
use crate::cluster::{Duty, Reach, Room, Zone};
use crate::core::Core;
use crate::data::{Cause, Object, Phase, Replica, Standing, Wish};
use crate::error::FsError;
use crate::volume::Restored;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Durable,
    Cached,
}

#[derive(Debug)]
pub(super) enum Step {
    /// Nothing refers to it: a crash has interrupted a private copy.
    Discard,
    Drop(Vec<DriveId>),
    /// Its sealing is stuck, or only a spare is within reach.
    Recover,
    /// Also repairs a spare, or replaces a damaged copy, on that drive.
    CopyTo(DriveId, Role),
    /// That drive's copy stays, in another role.
    Recast(DriveId, Role),
    Upload(Tier),
    LeaveRemote,
    /// A read is not worth more than the room that there is.
    ForgetRead,
}

impl Step {
    /// A cached copy that is there already only has to change its role.
    fn copy_to(object: &Object, drive: DriveId, role: Role) -> Self {
        match object.replica(drive) {
            Some(it) if it.standing == Standing::Current && !it.is_durable() => Self::Recast(drive, role),
            _ => Self::CopyTo(drive, role),
        }
    }
}

impl Core {
    /// The durable copies to keep: those in their tier first, then those that serve, then those on the emptiest drives.
    fn keepers(&mut self, object: &Object, goal: &Goal) -> Result<Vec<DriveId>, FsError> {
        let (is_urgent, mut ordered) = (self.mover.is_urgent(object.id), Vec::new());
        for drive in object.durable_drives() {
            let is_away = self.cluster.reach(drive, self.now).is_gone();
            let stops_writer = is_away || self.cluster.is_full(drive);
            if self.cluster.keeps(drive) && !(is_urgent && stops_writer) {
                ordered.push((
                    !self.cluster.lies_in(drive, goal.zone),
                    is_away,
                    self.cluster.is_crowded(drive, self.now),
                    self.fullness(drive)?,
                    drive,
                ));
            }
        }
        ordered.sort();
        let mut keepers = one_per_domain(&self.cluster, ordered.into_iter().map(|(.., drive)| drive));
        if is_urgent {
            keepers = self.cluster.chain_among(keepers, object.wanted.copies, self.now);
        }
        keepers.truncate(goal.copies);
        Ok(keepers)
    }

    fn useless_copies(&self, object: &Object) -> Option<Vec<DriveId>> {
        let is_useless = |it: &Replica| {
            it.standing == Standing::Arriving
                || it.standing != Standing::Current && object.sound_site().is_some()
                || self.cluster.duty(it.drive) == Duty::Removed
        };
        Some(object.drives_where(is_useless)).filter(|drives| !drives.is_empty())
    }

    /// The restore that brought its record back, if it has not changed since. Its bytes may then be newer.
    pub(super) fn restore_after(&mut self, object: &Object) -> Result<Option<Restored>, FsError> {
        Ok(self.tables.restored()?.filter(|restored| object.epoch.term() < restored.term))
    }

    /// Whether its record is from a restored backup, which `fsck` has yet to compare with what is stored.
    pub(super) fn is_unchecked(&mut self, object: &Object) -> Result<bool, FsError> {
        Ok(self.restore_after(object)?.is_some_and(|restored| !restored.is_checked))
    }

    /// `extra` is a drive that is to get a copy although there are enough.
    pub(super) fn plan(&mut self, object: &Object, extra: Option<DriveId>) -> Result<Option<Step>, FsError> {
        let is_urgent = self.mover.is_urgent(object.id);
        if self.is_unchecked(object)? && !is_urgent {
            return Ok(self.useless_copies(object).map(Step::Drop));
        }
        let (cluster, now, serving) = (&self.cluster, self.now, self.serving_copies(object));
        let serves = |drive| cluster.reach(drive, now) == Reach::Serving;
        let is_served = object.replicas.iter().any(|it| it.has_acknowledged_bytes() && serves(it.drive));
        let is_remote = object.sound_site().is_some();
        let stays_local = object.is_undrained
            && !self.mover.thorough.contains(&object.id)
            && object.replicas.iter().all(|it| cluster.keeps(it.drive));
        if object.references == 0 {
            return Ok(Some(Step::Discard));
        } else if let Some(useless) = self.useless_copies(object) {
            return Ok(Some(Step::Drop(useless)));
        } else if !is_served && !is_remote || object.phase == Phase::Open && stays_local && !is_urgent {
            return Ok(None);
        } else if serving.is_empty() && !is_remote && object.phase != Phase::Open {
            return Ok(Some(Step::Recover));
        }
        let step = match self.plan_durable(object, &serving, extra)? {
            None if !is_urgent && !self.mover.awaits_writer(object.id, self.now) => self.plan_cached(object),
            step => step,
        };
        let is_withheld =
            |site| self.is_resting(site) || self.mover.remotes.was_just_refused(object.id, self.now);
        let lacks_source = serving.is_empty() && object.sound_site().is_some_and(is_withheld);
        Ok(step.filter(|step| !(lacks_source && matches!(step, Step::CopyTo(..)))))
    }

    fn plan_durable(
        &mut self,
        object: &Object,
        serving: &[DriveId],
        extra: Option<DriveId>,
    ) -> Result<Option<Step>, FsError> {
        let (goal, is_urgent) = (Goal::of(object), self.mover.is_urgent(object.id));
        let keepers = self.keepers(object, &goal)?;
        let bucket = goal.upload.filter(|&name| !is_urgent && self.takes_uploads(name));
        let is_short = keepers.len() < goal.copies;
        let is_idle = object.was_shared || !self.state.may_be_written(object.home.file);
        // A checkpoint goes from its writer's node straight to a bucket that answers.
        let skips_drives = object.is_undrained && bucket.is_some() && is_idle && !keepers.is_empty();
        if is_short
            && !skips_drives
            && let Some(step) = self.another_copy(object, &goal, &keepers)
        {
            return Ok(Some(step));
        }
        let can_upload = is_idle && !serving.is_empty() && !self.mover.remotes.is_uploading(object.id);
        let upload = bucket.filter(|_| can_upload).map(|name| Step::Upload(name.clone()));
        // For a writer whose own drive is full, one copy elsewhere is as good as that one.
        if is_short && !(is_urgent && object.is_undrained && !keepers.is_empty()) {
            return Ok(upload);
        }
        let mut settled = keepers.clone();
        settled.retain(|&drive| self.cluster.lies_in(drive, goal.zone));
        if settled.len() < keepers.len()
            && !is_urgent
            && let Some(step) = self.move_into(object, goal.zone, &settled)
        {
            return Ok(Some(step));
        }
        if let Some(extra) = extra.filter(|&drive| object.is_sealed() && object.replica(drive).is_none()) {
            return Ok(Some(Step::CopyTo(extra, Role::Durable)));
        }
        let are_known_good = keepers.iter().all(|drive| match object.phase {
            Phase::Open => self.cluster.reach(*drive, self.now) == Reach::Serving,
            Phase::Sealing | Phase::Sealed => serving.contains(drive),
        });
        let leave = goal.leaves_remote.then_some(Step::LeaveRemote);
        Ok(self.shed_surplus(object, &keepers).or(leave).filter(|_| are_known_good).or(upload))
    }

    fn shed_surplus(&self, object: &Object, keepers: &[DriveId]) -> Option<Step> {
        let is_surplus = |it: &Replica| it.is_durable() && !keepers.contains(&it.drive);
        let needs = |wish: &Wish, surplus: &Replica| {
            let mut meeting = object.replicas.iter().filter(|it| wish.is_met_by(it, &self.cluster));
            wish.is_met_by(surplus, &self.cluster) && meeting.all(is_surplus)
        };
        let surplus = object.drives_where(is_surplus);
        match object
            .replicas
            .iter()
            .find(|it| is_surplus(it) && object.wishes.iter().any(|wish| needs(wish, it)))
        {
            Some(wished) => Some(Step::Recast(wished.drive, Role::Cached)),
            None => (!surplus.is_empty()).then_some(Step::Drop(surplus)),
        }
    }

    fn another_copy(&mut self, object: &Object, goal: &Goal, keepers: &[DriveId]) -> Option<Step> {
        let (cluster, now, zone) = (&self.cluster, self.now, Zone::for_writing(&object.wanted.destination));
        if object.sound_site().is_some() {
            return self
                .recast_cached(object, goal.zone, keepers)
                .or_else(|| self.move_into(object, zone, keepers));
        }
        let mut spares = object.drives(Standing::Spare).into_iter();
        let spare = spares.find(|&drive| cluster.takes_data(drive, now) && cluster.fits(drive, keepers, now));
        let placed =
            || cluster.place((&object.wanted, keepers), object.spot(), object.copy_bytes_max(), now).ok();
        let copy = || spare.or_else(placed).map(|drive| Step::copy_to(object, drive, Role::Durable));
        let recast = |zone| self.recast_cached(object, zone, keepers);
        // A copy in another tier is better than none.
        recast(zone).or_else(copy).or_else(|| recast(Zone::Anywhere))
    }

    fn recast_cached(&self, object: &Object, zone: Zone, beside: &[DriveId]) -> Option<Step> {
        let will_do = |&drive: &DriveId| {
            object.replica(drive).is_some_and(|it| !it.is_durable())
                && self.cluster.lies_in(drive, zone)
                && self.cluster.fits(drive, beside, self.now)
        };
        self.serving_copies(object).into_iter().find(will_do).map(|drive| Step::Recast(drive, Role::Durable))
    }

    /// One more durable copy, of an object that is safe meanwhile.
    fn move_into(&mut self, object: &Object, zone: Zone, beside: &[DriveId]) -> Option<Step> {
        if let Some(step) = self.recast_cached(object, zone, beside) {
            return Some(step);
        }
        let room = self.room_for_durable(object, zone, beside)?;
        self.take(room, object, Role::Durable)
    }

    pub(super) fn room_for_durable(&self, object: &Object, zone: Zone, beside: &[DriveId]) -> Option<Room> {
        let fits = |drive| self.cluster.fits(drive, beside, self.now);
        self.cluster.find_room((zone, None), fits, (object.spot(), object.allocated_bytes), self.now)
    }

    /// The window comes first, since its node may have the bytes in memory.
    pub(super) fn room_for_cached(&self, object: &Object, wish: &Wish) -> Option<Room> {
        let (zone, is_new) = (wish.place.zone(), |drive| object.replica(drive).is_none());
        let favourite = object.window().filter(|_| wish.expiry().is_none());
        self.cluster.find_room((zone, favourite), is_new, (object.spot(), object.allocated_bytes), self.now)
    }

    fn take(&mut self, room: Room, object: &Object, role: Role) -> Option<Step> {
        match room {
            Room::On(drive) => return Some(Step::copy_to(object, drive, role)),
            Room::Soon(drive) => self.cluster.demand(drive, object.allocated_bytes),
        }
        None
    }

    /// Whether the data is within reach without its cached copies.
    pub(super) fn needs_no_cache(&self, object: &Object) -> bool {
        let serving = self.serving_copies(object);
        object.sound_site().is_some() || object.durable_drives().iter().any(|drive| serving.contains(drive))
    }

    fn plan_cached(&mut self, object: &Object) -> Option<Step> {
        let unwished = object.unwished_copies(&self.cluster);
        if !unwished.is_empty() && object.is_sealed() && self.needs_no_cache(object) {
            return Some(Step::Drop(unwished));
        }
        let mut unmet = object.unmet_wishes(&self.cluster);
        // So that the segments of a file that is staged on many nodes do not all go to the same one first.
        let first = object.id.0 as usize % unmet.len().max(1);
        unmet.rotate_left(first);
        unmet.into_iter().find_map(|wish| match self.room_for_cached(object, wish) {
            Some(room) => self.take(room, object, Role::Cached),
            None => (wish.cause == Cause::Read).then_some(Step::ForgetRead),
        })
    }
}
