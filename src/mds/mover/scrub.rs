//! Reading copies back from their drives, to find damage before a reader or a rebuild does.

use std::time::Duration;

use fanfs_control::{Contents, DriveReply, ObjectState, RemoteTask, Verify};
use fanfs_layout::{DriveId, ObjectId};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use super::remotes::Runner;
use super::{OBJECTS_PER_TURN, Rank};
use crate::MetadataServer;
use crate::cluster::Duty;
use crate::core::Core;
use crate::data::{Answer, Object, Site, Standing};
use crate::error::FsError;
use crate::tables::Table;

const OBJECTS_AT_ONCE: usize = 16;
/// What opening an object or checking a key costs, for the pace.
const OVERHEAD_BYTES: u64 = 64 << 10;
const ATTEMPTS_MAX: usize = 50;
const ATTEMPT_PAUSE: Duration = Duration::from_millis(100);
const CREDIT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Good,
    Bad,
    /// It has changed or gone meanwhile.
    Moot,
}

impl Core {
    fn note_verified(
        &mut self,
        asked: &Object,
        drive: DriveId,
        found: Option<Contents>,
    ) -> Result<Verdict, FsError> {
        let Some(mut object) = self.tables.object(asked.id)?.filter(|it| it.is_unchanged_since(asked)) else {
            return Ok(Verdict::Moot);
        };
        let Some(replica) = object.replica(drive).filter(|&now| Some(now) == asked.replica(drive)) else {
            return Ok(Verdict::Moot);
        };
        // It may have been written after the backup from which the store was restored.
        if let Some(contents) = found
            && object.is_sealed()
            && self.restore_after(&object)?.is_some()
            && contents.length >= object.length
            && !object.equals(&contents)
        {
            (object.length, object.digest, object.epoch) =
                (contents.length, contents.digest, self.cluster.next_epoch());
            self.put_object(&mut object)?;
        }
        let is_good = found.is_some_and(|contents| !object.is_sealed() || object.equals(&contents));
        if !is_good {
            return self.condemn(object.id, drive).map(|()| Verdict::Bad);
        }
        // The fault has passed, or an admin has put the file back.
        if replica.standing == Standing::Damaged {
            let standing = if object.is_sealed() { Standing::Current } else { Standing::Spare };
            object.replica_mut(drive).into_iter().for_each(|replica| replica.standing = standing);
            self.put_object(&mut object)?;
        }
        Ok(Verdict::Good)
    }

    /// What one pass over everything costs.
    pub fn scrub_bytes(&mut self) -> Result<u64, FsError> {
        let mut total: u64 =
            self.tables.bucket_usages()?.iter().map(|usage| usage.objects * OVERHEAD_BYTES).sum();
        for drive in self.cluster.drives_with(|duty| duty != Duty::Removed) {
            let usage = self.tables.drive_usage(drive)?;
            total += usage.bytes + usage.objects * OVERHEAD_BYTES;
        }
        Ok(total)
    }
}

/// One page of a scrub.
pub struct Scrubbed {
    pub last: ObjectId,
    pub bytes: u64,
    pub verdicts: Vec<Result<Verdict, FsError>>,
}

impl MetadataServer {
    /// Reads one copy whole, and acts on what it finds. With a `job`, that is paced as the job is.
    pub(crate) async fn verify(
        &self,
        id: ObjectId,
        drive: DriveId,
        job: Option<ObjectId>,
    ) -> Result<Verdict, FsError> {
        for _ in 0..ATTEMPTS_MAX {
            match self.verify_once(id, drive, job).await? {
                Some(verdict) => return Ok(verdict),
                None => sleep(ATTEMPT_PAUSE).await,
            }
        }
        Err(FsError::Wait)
    }

    /// `None` if the object was changing, so that damage may have gone unseen or unrecorded.
    async fn verify_once(
        &self,
        id: ObjectId,
        drive: DriveId,
        job: Option<ObjectId>,
    ) -> Result<Option<Verdict>, FsError> {
        let object = self.transact(|core| core.tables.object(id)).0?;
        let Some((replica, object)) = object.and_then(|object| Some((object.replica(drive)?, object))) else {
            return Ok(Some(Verdict::Moot));
        };
        if replica.answer != Answer::Judged {
            return self.transact(|core| core.cluster.link_to(drive, core.now)).0.map(|_| None);
        }
        let (chunk_bytes, mut offset) = (self.lock().mover.pace.chunk_bytes(), 0);
        let found = loop {
            if let Some(job) = job {
                self.pay(job, &[drive], chunk_bytes.min(object.allocated_bytes).max(OVERHEAD_BYTES)).await?;
            }
            let link = self.transact(|core| core.cluster.link_to(drive, core.now)).0?;
            let verify = Verify { drive, target: object.target(drive), offset, length: chunk_bytes };
            let Ok(DriveReply::Objects(states)) = link.call(&verify).await else { return Err(FsError::Wait) };
            let contents = match states.first().ok_or(FsError::Io)? {
                ObjectState::Present(contents) => *contents,
                ObjectState::Absent if replica.standing != Standing::Damaged => Contents::default(),
                ObjectState::Absent | ObjectState::Lost => break None,
            };
            self.metrics.scrubbed_bytes.inc_by(chunk_bytes.min(contents.length.saturating_sub(offset)));
            offset += chunk_bytes;
            if offset >= contents.length {
                break Some(contents);
            }
        };
        // What is not current is not expected to equal the object.
        if found.is_some() && matches!(replica.standing, Standing::Spare | Standing::Arriving) {
            return Ok(Some(Verdict::Moot));
        }
        let verdict = self.durably(|core| core.note_verified(&object, drive, found)).await?;
        Ok(Some(verdict).filter(|&verdict| verdict != Verdict::Moot || found.is_some()))
    }

    /// `None` after the last object.
    pub(crate) async fn scrub_page(&self, after: ObjectId) -> Result<Option<Scrubbed>, FsError> {
        let objects = self.in_turn(|core| core.tables.objects_after(after, OBJECTS_AT_ONCE)).await?;
        let Some(last) = objects.last().map(|object| object.id) else { return Ok(None) };
        let (mut copies, mut bytes) = (Vec::new(), 0);
        for object in &objects {
            bytes += cost(object);
            let is_lost = object.rank == Some(Rank::Lost);
            let due = object.drives_where(|it| {
                it.standing == Standing::Current || is_lost && it.standing == Standing::Damaged
            });
            copies.extend(due.into_iter().map(|drive| (object.id, drive)));
        }
        let checks = stream::iter(copies).map(|(id, drive)| self.verify(id, drive, Some(id)));
        let mut verdicts: Vec<_> = checks.buffer_unordered(OBJECTS_AT_ONCE).collect().await;
        let remote = objects.iter().filter(|object| object.remote.is_some());
        verdicts.extend(join_all(remote.map(|object| self.check_remote(object))).await);
        Ok(Some(Scrubbed { last, bytes, verdicts }))
    }

    /// A restored store does not know which remote copies have gone since its backup.
    pub(crate) async fn check_remotes(&self) -> Result<(), FsError> {
        let mut after = ObjectId::default();
        while let objects = self.in_turn(|core| core.tables.objects_after(after, OBJECTS_PER_TURN)).await?
            && let Some(last) = objects.last()
        {
            let remote = objects.iter().filter(|object| object.sound_site().is_some());
            join_all(remote.map(|object| self.check_remote(object)))
                .await
                .into_iter()
                .try_for_each(|it| it.map(drop))?;
            after = last.id;
        }
        Ok(())
    }

    /// A bucket charges for reading and keeps checksums of its own, so only a copy that was found bad is read.
    pub(crate) async fn check_remote(&self, object: &Object) -> Result<Verdict, FsError> {
        let errand = if object.sound_site().is_some() { RemoteTask::Check } else { RemoteTask::Verify };
        match self.consult_remote(object, Runner::Any(object.id), errand).await {
            Ok(()) if object.sound_site().is_some() => Ok(Verdict::Good),
            Ok(()) => self.durably(|core| core.note_remote_sound(object)).await.map(|()| Verdict::Good),
            Err(FsError::Io) => Ok(Verdict::Bad),
            Err(FsError::Stale) => Ok(Verdict::Moot),
            Err(error) => Err(error),
        }
    }

    /// Spreads each pass evenly over `scrub_every`. Runs for as long as the server does.
    pub(super) async fn scrub_in_background(&self) {
        let Some(period) = self.healing.scrub_every else { return std::future::pending().await };
        let mut credit_bytes = 0.0;
        loop {
            sleep(CREDIT_INTERVAL).await;
            let total = self.transact(Core::scrub_bytes).0.unwrap_or(0) as f64;
            credit_bytes = (credit_bytes + total * CREDIT_INTERVAL.div_duration_f64(period)).min(total);
            // Paying afterwards would scrub a page at every start.
            while total > 0.0 && credit_bytes >= self.next_page_bytes().unwrap_or(u64::MAX) as f64 {
                let Ok(bytes) = self.scrub_on().await else { break };
                credit_bytes -= bytes.max(OVERHEAD_BYTES) as f64;
            }
        }
    }

    fn next_page_bytes(&self) -> Result<u64, FsError> {
        let bytes = |core: &mut Core| {
            let after = core.tables.get(&Table::Scrub.key())?.unwrap_or_default();
            Ok(core.tables.objects_after(after, OBJECTS_AT_ONCE)?.iter().map(cost).sum())
        };
        self.transact(bytes).0
    }

    /// One page from where the last ended. Gives its cost.
    async fn scrub_on(&self) -> Result<u64, FsError> {
        let after = self.transact(|core| core.tables.get(&Table::Scrub.key())).0?;
        let page = self.scrub_page(after.unwrap_or_default()).await?;
        let (last, bytes) = page.map_or((ObjectId::default(), 0), |page| (page.last, page.bytes));
        self.durably(|core| {
            core.tables.put(&Table::Scrub.key(), &last);
            Ok(bytes)
        })
        .await
    }
}

fn cost(object: &Object) -> u64 {
    let has_key = object.remote.as_ref().is_some_and(|remote| matches!(remote.site, Site::Bucket { .. }));
    (object.allocated_bytes + OVERHEAD_BYTES) * object.replicas.len() as u64
        + OVERHEAD_BYTES * u64::from(has_key)
}
