//! One object's job: taking the steps that are planned for it until none is left.

use std::fmt::Debug;
use std::sync::Arc;

use fanfs_layout::{DriveId, ObjectId};
use futures_util::{FutureExt, StreamExt};

use super::Mover;
use super::archive::Upload;
use super::fill::unchanged;
use super::passes::Lane;
use super::plan::{Haste, Role, Step};
use crate::error::FsError;
use crate::fs::{Tx, restore_after};
use crate::io::Verification;
use crate::objects::serving_replicas;
use crate::schema::{Cause, Object, Phase, Priority, Replica, ReplicaState};
use crate::txn::{Lock, Mode};

/// The most steps of a job, which is more than one takes that seals, replaces four damaged copies and drops the rest.
const STEPS_MAX: usize = 32;
/// How often a job's step may have to wait. That outlasts the lease of a node that has fallen silent.
const WAITS_MAX: usize = 4;

/// How a job or a pass went, from the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Effect {
    Idle,
    Failed,
    Progress,
}

/// What is left of a step after its transaction.
enum Rest {
    Nothing,
    Fill(Arc<Object>, DriveId),
    /// A damaged copy may have bytes that its source lacks, so it goes only once that has been read whole.
    Replace {
        source: DriveId,
        damaged: DriveId,
    },
    /// The object's record is from a backup, and the bytes may have been overwritten since.
    Confirm(Arc<Object>, DriveId),
    Upload(Box<Upload>),
}

fn first_serving(tx: &Tx, object: &Object) -> Result<DriveId, FsError> {
    serving_replicas(object, &tx.cluster()).first().copied().ok_or(FsError::Wait)
}

/// Records the replica that is to be filled. Gives `None` if the drive has one that needs no filling.
fn begin_copy(tx: &mut Tx, object: &Object, drive: DriveId, role: Role) -> Result<Option<Rest>, FsError> {
    let cluster = tx.cluster();
    // Among them may be the deletion of an earlier copy on that drive.
    cluster.await_fences(tx, &object.fences)?;
    match object.replica(drive).map(|replica| replica.state) {
        None => {
            let mut replica = Replica::new(drive, ReplicaState::Arriving);
            role.give_to(&mut replica);
            tx.objects().update(object.id, |it| it.object.replicas.0.push(replica))?;
            cluster.space().promise(tx, drive, object.allocated_bytes);
        }
        Some(ReplicaState::Damaged) => {
            return Ok(Some(Rest::Replace { source: first_serving(tx, object)?, damaged: drive }));
        }
        Some(ReplicaState::Divergent) => {}
        Some(ReplicaState::Current | ReplicaState::Arriving) => return Ok(None),
    }
    Ok(Some(Rest::Fill(tx.object(object.id)?, drive)))
}

/// Gives the object a new epoch, unless it has had one already.
fn renew_epoch(tx: &mut Tx, earlier: &Object) -> Result<(), FsError> {
    if unchanged(tx, earlier).is_err() {
        return Ok(());
    }
    tx.objects().update(earlier.id, |it| it.note_changed())
}

/// Drops the replicas that are `unwanted`, which is also given the drives that serve the object.
fn drop_where(
    tx: &mut Tx,
    id: ObjectId,
    unwanted: impl Fn(&Object, &[DriveId], &Replica) -> bool,
) -> Result<(), FsError> {
    tx.lock(Lock::Object(id), Mode::Exclusive)?;
    let Some(object) = tx.find_object(id)? else { return Ok(()) };
    let serving = serving_replicas(&object, &tx.cluster());
    let drives = object.drives_where(|replica| unwanted(&object, &serving, replica));
    tx.objects().update(id, |it| it.drop_replicas(&drives))
}

impl Mover {
    /// Has an open object sealed and put where policy wants it before it takes another write, if that can be done.
    pub fn place_before_writing(&self, tx: &mut Tx, object: &Object) -> Result<(), FsError> {
        let (id, claims) = (object.id, tx.fs().objects().claims());
        if !claims.is_busy(id) && self.plan(tx, object, Haste::Thorough, None)?.is_some() {
            tx.on_commit(move || {
                if claims.claim_thoroughly(id) {
                    claims.start(id);
                }
            });
        }
        Ok(())
    }

    /// Runs the jobs that have been claimed for writers, for as long as the server runs.
    pub(super) async fn serve_writers(&self) {
        let job = |id| async move {
            self.tend_claimed(id, Lane::Drives, None).await;
        };
        self.claims().urgent().for_each_concurrent(None, job).boxed().await;
    }

    /// Runs the object's job unless one runs already. `extra` is a drive that is to get a copy although there are enough.
    pub(super) async fn tend(&self, id: ObjectId, lane: Lane, extra: Option<DriveId>) -> Effect {
        // A scan can find a new private copy before its commit has claimed it. That commit holds this lock.
        let _ = self.fs.attempt(|tx| tx.lock(Lock::Object(id), Mode::Shared)).await;
        if self.claims().claim(id) { self.tend_claimed(id, lane, extra).await } else { Effect::Idle }
    }

    async fn tend_claimed(&self, id: ObjectId, lane: Lane, extra: Option<DriveId>) -> Effect {
        let mut effect = Effect::Idle;
        let outcome = Box::pin(self.take_steps(id, lane, extra, &mut effect)).await;
        // If this fails it has logged why, and the next job tidies up.
        let _ = self.fs.attempt(|tx| self.tidy_up(tx, id)).await;
        self.release(id);
        effect.max(match outcome {
            Ok(None) => Effect::Idle,
            Ok(Some(upload)) => {
                Box::pin(self.upload(*upload)).await.map_or(Effect::Failed, |()| Effect::Progress)
            }
            Err(_) => Effect::Failed,
        })
    }

    /// Gives up a claim, and lets the writers go on that have waited for that.
    pub(super) fn release(&self, id: ObjectId) {
        self.claims().release(id);
        self.fs.db().note_progress();
    }

    /// Drops what a job has left unfinished. A divergent replica that could not be repaired must not hold up a writer
    /// who can do without it.
    fn tidy_up(&self, tx: &mut Tx, id: ObjectId) -> Result<(), FsError> {
        drop_where(tx, id, |object, serving, replica| match replica.state {
            ReplicaState::Divergent => {
                self.claims().is_urgent(id)
                    && object.is_sealed()
                    && serving.len() >= object.wanted.min_copies as usize
            }
            ReplicaState::Arriving => true,
            ReplicaState::Current | ReplicaState::Damaged => false,
        })
    }

    /// Takes the job's steps. An upload is left until the job has ended, so that no writer waits for a bucket.
    async fn take_steps(
        &self,
        id: ObjectId,
        lane: Lane,
        mut extra: Option<DriveId>,
        effect: &mut Effect,
    ) -> Result<Option<Box<Upload>>, FsError> {
        let (mut waits, first_priority) = (0, self.stored_priority(id).await?);
        for _ in 0..STEPS_MAX {
            match self.fs.commit(|tx| self.take_step(tx, id, lane, extra)).await {
                Ok(None) => break,
                Ok(Some(Rest::Nothing)) => {}
                Ok(Some(Rest::Fill(object, drive))) => {
                    self.fill(&object, drive, &object).await?;
                    *effect = Effect::Progress;
                    extra = None;
                }
                Ok(Some(Rest::Replace { source, damaged })) => {
                    self.verify(id, source, id).await?;
                    let is_replaceable = |_: &Object, serving: &[DriveId], replica: &Replica| {
                        (replica.drive, replica.state) == (damaged, ReplicaState::Damaged)
                            && serving.contains(&source)
                    };
                    self.fs.commit(|tx| drop_where(tx, id, is_replaceable)).await?;
                }
                Ok(Some(Rest::Confirm(object, source))) => {
                    if self.verify(id, source, id).await? == Verification::Good {
                        self.fs.commit(|tx| renew_epoch(tx, &object)).await?;
                    }
                }
                Ok(Some(Rest::Upload(upload))) => return Ok(Some(upload)),
                Err(FsError::Wait) if waits < WAITS_MAX => waits += 1,
                Err(error) => return Err(error),
            }
        }
        if self.stored_priority(id).await? != first_priority {
            *effect = Effect::Progress;
        }
        Ok(None)
    }

    pub(super) async fn stored_priority(&self, id: ObjectId) -> Result<Option<Priority>, FsError> {
        self.fs.attempt(|tx| Ok(tx.find_object(id)?.and_then(|object| object.priority))).await
    }

    /// Gives `None` if nothing is left to do. The object has been claimed before its lock is taken here, so a writer has
    /// either opened it by now, or will see the claim.
    fn take_step<'a>(
        &'a self,
        tx: &mut Tx<'_, 'a>,
        id: ObjectId,
        lane: Lane,
        extra: Option<DriveId>,
    ) -> Result<Option<Rest>, FsError> {
        tx.lock(Lock::Object(id), Mode::Exclusive)?;
        let Some(object) = tx.find_object(id)? else { return Ok(None) };
        let haste = Haste::of(self.claims(), id);
        let Some(step) = self.plan(tx, &object, haste, extra)? else { return Ok(None) };
        let needed = Lane::of(&object, &step, &tx.cluster());
        if needed != Lane::Drives && needed != lane {
            tx.on_commit(move || self.lanes.open(needed));
            return Ok(None);
        }
        match step {
            Step::Discard => {
                tx.objects().discard(id)?;
            }
            Step::Recover => return tx.objects().recover(id),
            _ if object.phase == Phase::Open => {
                // A writer that has not noticed the restart is not known here, and could not be redirected.
                if self.fs.state().grace().lasts() && haste != Haste::Urgent {
                    return Err(FsError::Wait);
                }
                tx.objects().seal_object(id)?;
            }
            Step::Drop(drives) => tx.objects().update(id, |it| it.drop_replicas(&drives))?,
            Step::Recast(drive, role) => tx.objects().update(id, |it| {
                if let Some(replica) = it.object.replica_mut(drive) {
                    role.give_to(replica);
                }
            })?,
            Step::Upload(_) if restore_after(tx, &object)?.is_some() => {
                let source = first_serving(tx, &object)?;
                return Ok(Some(Rest::Confirm(object, source)));
            }
            Step::Upload(bucket) => {
                return Ok(Some(Rest::Upload(self.begin_upload(tx, &object, bucket)?.into())));
            }
            Step::LeaveRemote => tx.objects().forget_remote(id)?,
            Step::ForgetRead => tx
                .objects()
                .update(id, |it| it.object.cache_requests.0.retain(|request| request.cause != Cause::Read))?,
            Step::CopyTo(drive, role) => return begin_copy(tx, &object, drive, role),
        }
        Ok(Some(Rest::Nothing))
    }
}
