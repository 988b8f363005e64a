//! One object's job: deciding its next step, and taking steps until none is left.

use super::rank::one_per_domain;
use super::{Effect, Rank};
use crate::layout::{DriveId, ObjectId};
use crate::mds::MetadataServer;
use crate::mds::cluster::{Duty, Reach};
use crate::mds::core::Core;
use crate::mds::data::{Object, Phase, Replica, Standing};
use crate::mds::error::FsError;

/// More than a job takes that seals, replaces four damaged copies and drops the rest.
const STEPS_MAX: usize = 32;

pub(super) enum Step {
    /// Nothing refers to it: a crash has interrupted a private copy.
    Discard,
    Drop(Vec<DriveId>),
    /// Its sealing is stuck, or only a spare is within reach.
    Recover,
    /// Also repairs a spare, or replaces a damaged copy, on that drive.
    CopyTo(DriveId),
}

/// What is left of a step after its transaction.
enum Rest {
    Nothing,
    Fill(Object, DriveId),
    /// A damaged copy may have bytes that its source lacks, so it goes only once that has been read whole.
    Replace {
        source: DriveId,
        damaged: DriveId,
    },
}

impl Core {
    /// The copies to keep: those that serve first, then those on the emptiest drives.
    fn keepers(&mut self, object: &Object) -> Result<Vec<DriveId>, FsError> {
        let (is_urgent, mut ordered) = (self.mover.is_urgent(object.id), Vec::new());
        for drive in object.drives(Standing::Current) {
            let is_away = self.cluster.reach(drive, self.now).is_gone();
            if self.cluster.keeps(drive) && !(is_urgent && is_away) {
                ordered.push((is_away, self.fullness(drive)?, drive));
            }
        }
        ordered.sort();
        let mut keepers = one_per_domain(&self.cluster, ordered.into_iter().map(|(.., drive)| drive));
        if is_urgent {
            keepers = self.cluster.chain_among(keepers, object.wanted.copies, self.now);
        }
        keepers.truncate(object.wanted.copies as usize);
        Ok(keepers)
    }

    fn useless_copies(&self, object: &Object) -> Option<Vec<DriveId>> {
        let is_useless =
            |it: &Replica| it.standing == Standing::Arriving || self.cluster.duty(it.drive) == Duty::Removed;
        Some(object.drives_where(is_useless)).filter(|drives| !drives.is_empty())
    }

    /// `extra` is a drive that is to get a copy although there are enough.
    pub(super) fn plan(&mut self, object: &Object, extra: Option<DriveId>) -> Result<Option<Step>, FsError> {
        let unchecked = self.tables.restored()?.filter(|restored| !restored.is_checked);
        if unchecked.is_some_and(|restored| object.epoch.term() < restored.term)
            && !self.mover.is_urgent(object.id)
        {
            return Ok(self.useless_copies(object).map(Step::Drop));
        }
        let (cluster, now, serving) = (&self.cluster, self.now, self.serving_copies(object));
        let serves = |drive| cluster.reach(drive, now) == Reach::Serving;
        let is_served = object.replicas.iter().any(|it| it.has_acknowledged_bytes() && serves(it.drive));
        if object.references == 0 {
            return Ok(Some(Step::Discard));
        } else if let Some(useless) = self.useless_copies(object) {
            return Ok(Some(Step::Drop(useless)));
        } else if !is_served {
            return Ok(None);
        } else if serving.is_empty() && object.phase != Phase::Open {
            return Ok(Some(Step::Recover));
        }
        let keepers = self.keepers(object)?;
        let cluster = &self.cluster;
        if keepers.len() < object.wanted.copies as usize {
            let mut spares = object.drives(Standing::Spare).into_iter();
            let spare =
                spares.find(|&drive| cluster.takes_data(drive, now) && cluster.fits(drive, &keepers, now));
            let spot = (object.home.file, object.home.segment);
            let target = spare.or_else(|| cluster.place(&keepers, spot, object.allocated_bytes, now).ok());
            return Ok(target.map(Step::CopyTo));
        }
        if let Some(extra) = extra.filter(|&drive| object.is_sealed() && object.replica(drive).is_none()) {
            return Ok(Some(Step::CopyTo(extra)));
        }
        let surplus = object.drives_where(|replica| !keepers.contains(&replica.drive));
        let are_known_good = keepers.iter().all(|drive| match object.phase {
            Phase::Open => cluster.reach(*drive, now) == Reach::Serving,
            Phase::Sealing | Phase::Sealed => serving.contains(drive),
        });
        Ok((are_known_good && !surplus.is_empty()).then_some(Step::Drop(surplus)))
    }

    /// `None` if nothing is left to do.
    fn take_step(&mut self, id: ObjectId, extra: Option<DriveId>) -> Result<Option<Rest>, FsError> {
        let Some(mut object) = self.tables.object(id)? else { return Ok(None) };
        let Some(step) = self.plan(&object, extra)? else { return Ok(None) };
        let mut rest = Rest::Nothing;
        match step {
            Step::Discard => return self.discard(object).map(|_| Some(rest)),
            Step::Recover => return self.recover(object),
            _ if object.phase == Phase::Open => {
                // In grace, clients may hold layouts that nobody can recall. They must not run into a fence.
                self.state.recall_write_layouts(object.home.file, self.now);
                if self.state.in_grace() || self.state.has_unanswered_recall(object.home.file, self.now) {
                    return Err(FsError::Wait);
                }
                return self.seal_object(object).map(|_| Some(rest));
            }
            Step::Drop(drives) => self.drop_copies(&mut object, &drives),
            Step::CopyTo(drive) => {
                // Among them may be the deletion of an earlier copy on that drive.
                self.await_fences(&object.fences)?;
                match object.replica(drive).map(|replica| replica.standing) {
                    None => object.replicas.0.push(Replica::new(drive, Standing::Arriving)),
                    Some(Standing::Damaged) => {
                        let source = *self.serving_copies(&object).first().ok_or(FsError::Wait)?;
                        return Ok(Some(Rest::Replace { source, damaged: drive }));
                    }
                    Some(Standing::Spare) => {}
                    Some(Standing::Current | Standing::Arriving) => return Ok(None),
                }
                rest = Rest::Fill(object.clone(), drive);
            }
        }
        self.put_object(&mut object).map(|_| Some(rest))
    }

    fn drop_where(
        &mut self,
        id: ObjectId,
        unwanted: impl Fn(&Self, &Object, &Replica) -> bool,
    ) -> Result<(), FsError> {
        let Some(mut object) = self.tables.object(id)? else { return Ok(()) };
        let drives = object.drives_where(|replica| unwanted(self, &object, replica));
        self.drop_copies(&mut object, &drives);
        self.put_object(&mut object).map(drop)
    }

    /// A spare that could not be repaired must not hold up a writer who can do without it.
    fn end_job(&mut self, id: ObjectId) -> Result<(), FsError> {
        let is_urgent = self.mover.is_urgent(id);
        self.mover.release(id);
        self.note_progress();
        self.drop_where(id, |core, object, replica| match replica.standing {
            Standing::Spare => {
                is_urgent
                    && object.is_sealed()
                    && core.serving_copies(object).len() >= object.wanted.min_copies as usize
            }
            Standing::Arriving => true,
            Standing::Current | Standing::Damaged => false,
        })
    }
}

impl MetadataServer {
    pub(super) async fn tend(&self, id: ObjectId, extra: Option<DriveId>) -> Effect {
        let is_claimed = self.lock().mover.claim(id);
        if is_claimed { self.tend_claimed(id, extra).await } else { Effect::Idle }
    }

    pub(super) async fn tend_claimed(&self, id: ObjectId, extra: Option<DriveId>) -> Effect {
        let mut effect = Effect::Idle;
        if Box::pin(self.take_steps(id, extra, &mut effect)).await.is_err() {
            effect = effect.max(Effect::Failed);
        }
        // If this fails it has logged why, and the next job tidies up.
        let _ = self.transact(|core| core.end_job(id));
        effect
    }

    async fn take_steps(
        &self,
        id: ObjectId,
        mut extra: Option<DriveId>,
        effect: &mut Effect,
    ) -> Result<(), FsError> {
        /// Outlasts a client that does not answer its recall.
        const WAITS_MAX: usize = 4;
        let rank =
            |core: &mut Core| Ok::<Option<Rank>, FsError>(core.tables.object(id)?.and_then(|it| it.rank));
        let (mut waits, first_rank) = (0, self.transact(rank).0?);
        for _ in 0..STEPS_MAX {
            match self.durably(|core| core.take_step(id, extra)).await {
                Ok(None) => break,
                Ok(Some(Rest::Nothing)) => {}
                Ok(Some(Rest::Fill(object, drive))) => {
                    self.fill(&object, drive, &object).await?;
                    (*effect, extra) = (Effect::Progress, None);
                }
                Ok(Some(Rest::Replace { source, damaged })) => {
                    self.verify(id, source, Some(id)).await?;
                    let is_replaceable = |core: &Core, object: &Object, replica: &Replica| {
                        (replica.drive, replica.standing) == (damaged, Standing::Damaged)
                            && core.serving_copies(object).contains(&source)
                    };
                    self.durably(|core| core.drop_where(id, is_replaceable)).await?;
                }
                Err(FsError::Wait) if waits < WAITS_MAX => waits += 1,
                Err(error) => return Err(error),
            }
        }
        if self.transact(rank).0? != first_rank {
            *effect = Effect::Progress;
        }
        Ok(())
    }
}
