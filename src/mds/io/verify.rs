//! Reading one replica back from its drive, and acting on what that shows.

use std::fmt::Debug;
use std::time::Duration;

use fanfs_control::{Contents, DriveReply, ObjectState, Verify};
use fanfs_layout::{DriveId, ObjectId};
use futures_util::future::BoxFuture;
use tokio::time::sleep;

use super::DataPath;
use crate::error::FsError;
use crate::fs::{Tx, restore_after};
use crate::schema::{Answer, Object, ReplicaState};

const ATTEMPTS_MAX: usize = 50;

const ATTEMPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verification {
    Good,
    Bad,
    /// The replica has changed or gone meanwhile.
    Moot,
}

/// How much one call reads if nothing sets a pace.
const CHUNK_BYTES: u64 = 16 << 20;

/// What holds a verification to a rate.
pub trait Pacer: Sync {
    fn chunk_bytes(&self) -> u64;

    /// Waits until `bytes` may be read on `drive`.
    fn pay(&self, drive: DriveId, bytes: u64) -> BoxFuture<'_, Result<(), FsError>>;
}

fn note_verified(
    tx: &mut Tx,
    asked: &Object,
    drive: DriveId,
    found: Option<Contents>,
) -> Result<Verification, FsError> {
    let Some(mut object) = tx.find_object(asked.id)?.filter(|it| it.is_unchanged_since(asked)) else {
        return Ok(Verification::Moot);
    };
    let Some(replica) = object.replica(drive).filter(|&now| Some(now) == asked.replica(drive)) else {
        return Ok(Verification::Moot);
    };
    // It may have been written after the backup from which the store was restored.
    if let Some(contents) = found
        && object.is_sealed()
        && restore_after(tx, &object)?.is_some()
        && contents.length >= object.length
        && !object.equals(&contents)
    {
        tx.objects().update(object.id, |it| {
            it.object.length = contents.length;
            it.object.digest = contents.digest;
            it.note_changed();
        })?;
        object = tx.object(object.id)?;
    }
    if !found.is_some_and(|contents| !object.is_sealed() || object.equals(&contents)) {
        return tx.objects().mark_corrupt(object.id, drive).map(|()| Verification::Bad);
    }
    // The fault has passed, or an admin has put the file back.
    if replica.state == ReplicaState::Damaged {
        let state = if object.is_sealed() { ReplicaState::Current } else { ReplicaState::Divergent };
        tx.objects().update(object.id, |it| {
            if let Some(replica) = it.object.replica_mut(drive) {
                replica.state = state;
            }
        })?;
    }
    Ok(Verification::Good)
}

impl DataPath {
    /// Reads one copy whole, and acts on what it finds.
    pub async fn verify(
        &self,
        id: ObjectId,
        drive: DriveId,
        pacer: Option<&dyn Pacer>,
    ) -> Result<Verification, FsError> {
        for _ in 0..ATTEMPTS_MAX {
            match self.verify_once(id, drive, pacer).await? {
                Some(verdict) => return Ok(verdict),
                None => sleep(ATTEMPT_PAUSE).await,
            }
        }
        Err(FsError::Wait)
    }

    /// Gives `None` if the object was changing, so that damage may have gone unseen or unrecorded.
    async fn verify_once(
        &self,
        id: ObjectId,
        drive: DriveId,
        pacer: Option<&dyn Pacer>,
    ) -> Result<Option<Verification>, FsError> {
        let object = self.fs.attempt(|tx| tx.find_object(id)).await?;
        let Some((replica, object)) = object.and_then(|object| Some((object.replica(drive)?, object))) else {
            return Ok(Some(Verification::Moot));
        };
        if replica.answer != Answer::Verified {
            return self.fs.cluster().view().link_to(drive).map(|_| None);
        }
        let (chunk_bytes, mut offset) = (pacer.map_or(CHUNK_BYTES, Pacer::chunk_bytes), 0);
        let found = loop {
            if let Some(pacer) = pacer {
                pacer.pay(drive, chunk_bytes.min(object.allocated_bytes)).await?;
            }
            let link = self.fs.cluster().view().link_to(drive)?;
            let verify = Verify { drive, target: object.target(drive), offset, length: chunk_bytes };
            let Ok(DriveReply::Objects(states)) = link.call(&verify).await else { return Err(FsError::Wait) };
            let contents = match states.first().ok_or(FsError::Io)? {
                ObjectState::Present(contents) => *contents,
                ObjectState::Absent if replica.state != ReplicaState::Damaged => Contents::default(),
                ObjectState::Absent | ObjectState::Lost => break None,
            };
            self.metrics.scrubbed_bytes.inc_by(chunk_bytes.min(contents.length.saturating_sub(offset)));
            offset += chunk_bytes;
            if offset >= contents.length {
                break Some(contents);
            }
        };
        // What is not current is not expected to equal the object.
        if found.is_some() && matches!(replica.state, ReplicaState::Divergent | ReplicaState::Arriving) {
            return Ok(Some(Verification::Moot));
        }
        let verdict = self.fs.commit(|tx| note_verified(tx, &object, drive, found)).await?;
        Ok(Some(verdict).filter(|&verdict| verdict != Verification::Moot || found.is_some()))
    }
}
