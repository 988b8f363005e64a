//! One object's job: taking the steps that are planned for it until none is left.

use fanfs_layout::{DriveId, ObjectId};
use fanfs_rt::clock;
use xxhash_rust::xxh3::xxh3_64;

use super::archive::Upload;
use super::plan::{Role, Step};
use super::{Effect, Lane, Verdict};
use crate::MetadataServer;
use crate::core::Core;
use crate::data::{Cause, Object, Phase, Replica, Standing};
use crate::error::FsError;

/// More than a job takes that seals, replaces four damaged copies and drops the rest.
const STEPS_MAX: usize = 32;

/// What is left of a step after its transaction.
enum Rest {
    Nothing,
    Fill(Box<Object>, DriveId),
    /// A damaged copy may have bytes that its source lacks, so it goes only once that has been read whole.
    Replace {
        source: DriveId,
        damaged: DriveId,
    },
    /// Its record is from a backup, and the bytes may have been overwritten since.
    Confirm(Box<Object>, DriveId),
    Upload(Box<Upload>),
}

impl Role {
    fn give_to(self, replica: &mut Replica) {
        replica.cached = (self == Self::Cached).then(clock::paced_now);
    }
}

impl Core {
    pub(super) fn lane_of(&self, object: &Object, step: &Step) -> Lane {
        let lane = |name: String| Lane::Remote(xxh3_64(name.as_bytes()));
        match (step, &object.remote) {
            (Step::Upload(bucket), _) => lane(bucket.to_string()),
            (Step::CopyTo(..), Some(remote)) if self.serving_copies(object).is_empty() => {
                lane(remote.site.to_string())
            }
            _ => Lane::Drives,
        }
    }

    /// `None` if nothing is left to do.
    fn take_step(
        &mut self,
        id: ObjectId,
        lane: Lane,
        extra: Option<DriveId>,
    ) -> Result<Option<Rest>, FsError> {
        let Some(mut object) = self.tables.object(id)? else { return Ok(None) };
        let Some(step) = self.plan(&object, extra)? else { return Ok(None) };
        let needed = self.lane_of(&object, &step);
        if needed != Lane::Drives && needed != lane {
            self.mover.open_lane(needed);
            return Ok(None);
        }
        let mut rest = Rest::Nothing;
        match step {
            Step::Discard => return self.discard(object).map(|_| Some(rest)),
            Step::Recover => return self.recover(object),
            _ if object.phase == Phase::Open => {
                // A writer that has not noticed the restart is not known here, and could not be redirected.
                if self.state.in_grace() && !self.mover.is_urgent(id) {
                    return Err(FsError::Wait);
                }
                return self.seal_object(object).map(|_| Some(rest));
            }
            Step::Drop(drives) => self.drop_copies(&mut object, &drives),
            Step::Recast(drive, role) => {
                object.replica_mut(drive).into_iter().for_each(|it| role.give_to(it))
            }
            Step::Upload(_) if self.restore_after(&object)?.is_some() => {
                let source = *self.serving_copies(&object).first().ok_or(FsError::Wait)?;
                return Ok(Some(Rest::Confirm(object.into(), source)));
            }
            Step::Upload(bucket) => {
                return self.begin_upload(object, bucket).map(|upload| Some(Rest::Upload(upload.into())));
            }
            Step::LeaveRemote => self.forget_remote(&mut object),
            Step::ForgetRead => object.wishes.0.retain(|wish| wish.cause != Cause::Read),
            Step::CopyTo(drive, role) => {
                // Among them may be the deletion of an earlier copy on that drive.
                self.await_fences(&object.fences)?;
                match object.replica(drive).map(|replica| replica.standing) {
                    None => {
                        let mut replica = Replica::new(drive, Standing::Arriving);
                        role.give_to(&mut replica);
                        object.replicas.0.push(replica);
                        self.cluster.promise(drive, object.allocated_bytes);
                    }
                    Some(Standing::Damaged) => {
                        let source = *self.serving_copies(&object).first().ok_or(FsError::Wait)?;
                        return Ok(Some(Rest::Replace { source, damaged: drive }));
                    }
                    Some(Standing::Spare) => {}
                    Some(Standing::Current | Standing::Arriving) => return Ok(None),
                }
                rest = Rest::Fill(object.clone().into(), drive);
            }
        }
        self.put_object(&mut object).map(|_| Some(rest))
    }

    /// Unless it has had a new one already.
    fn renew_epoch(&mut self, earlier: &Object) -> Result<(), FsError> {
        let Ok(object) = self.unchanged(earlier) else { return Ok(()) };
        let epoch = self.cluster.next_epoch();
        self.put_object(&mut Object { epoch, ..object }).map(drop)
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
    pub(super) async fn tend(&self, id: ObjectId, lane: Lane, extra: Option<DriveId>) -> Effect {
        let is_claimed = self.lock().mover.claim(id);
        if is_claimed { self.tend_claimed(id, lane, extra).await } else { Effect::Idle }
    }

    pub(super) async fn tend_claimed(&self, id: ObjectId, lane: Lane, extra: Option<DriveId>) -> Effect {
        let mut effect = Effect::Idle;
        let outcome = Box::pin(self.take_steps(id, lane, extra, &mut effect)).await;
        // If this fails it has logged why, and the next job tidies up.
        let _ = self.transact(|core| core.end_job(id));
        effect.max(match outcome {
            Ok(None) => Effect::Idle,
            Ok(Some(upload)) => {
                Box::pin(self.upload(*upload)).await.map_or(Effect::Failed, |()| Effect::Progress)
            }
            Err(_) => Effect::Failed,
        })
    }

    /// An upload is left until the job has ended, so that no writer waits for a bucket.
    async fn take_steps(
        &self,
        id: ObjectId,
        lane: Lane,
        mut extra: Option<DriveId>,
        effect: &mut Effect,
    ) -> Result<Option<Box<Upload>>, FsError> {
        /// Outlasts the lease of a node that has fallen silent.
        const WAITS_MAX: usize = 4;
        let rank = |core: &mut Core| Ok::<_, FsError>(core.tables.object(id)?.and_then(|it| it.rank));
        let (mut waits, first_rank) = (0, self.transact(rank).0?);
        for _ in 0..STEPS_MAX {
            match self.durably(|core| core.take_step(id, lane, extra)).await {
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
                Ok(Some(Rest::Confirm(object, source))) => {
                    if self.verify(id, source, Some(id)).await? == Verdict::Good {
                        self.durably(|core| core.renew_epoch(&object)).await?;
                    }
                }
                Ok(Some(Rest::Upload(upload))) => return Ok(Some(upload)),
                Err(FsError::Wait) if waits < WAITS_MAX => waits += 1,
                Err(error) => return Err(error),
            }
        }
        if self.transact(rank).0? != first_rank {
            *effect = Effect::Progress;
        }
        Ok(None)
    }
}
