//! Correcting the space that release 0.1.0 stored, which included the blocks that XFS had set aside by itself.
//!
//! It runs once for a store, in the background, and a restart resumes it.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fanfs_control::{DriveReply, Link, ObjectState, Probe, Trim};
use fanfs_layout::{DriveId, FileId, ObjectId};
use fanfs_xdr::List;
use tokio::time::{Instant, sleep, timeout};

use crate::error::FsError;
use crate::fs::{FileSystem, Tx};
use crate::limits::PAGE_ROWS;
use crate::objects::{segments, serving_replicas};
use crate::schema::{INODES, OBJECTS, Object, RECOUNT, RecountStage};
use crate::txn::{Retry, Txn};

/// XFS sets nothing aside for a smaller file.
const ASKED_BYTES_MIN: u64 = 64 << 10;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_PAUSE_MIN: Duration = Duration::from_secs(1);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(60);

pub struct Recount {
    fs: Arc<FileSystem>,
}

/// A page of objects, and for each drive what to ask it about them.
struct Page {
    objects: Vec<Object>,
    /// Where the page ends, unless it is the last.
    end: Option<ObjectId>,
    questions: BTreeMap<DriveId, (Link, Trim)>,
}

fn stored_stage(txn: &mut Txn) -> Result<RecountStage, FsError> {
    let start = RecountStage::Objects { after: ObjectId::default(), needs_files: false };
    Ok(txn.get(&RECOUNT.at(()))?.unwrap_or(start))
}

/// Says whether a file may still count more than its objects do.
pub fn is_recounting_files(txn: &mut Txn) -> Result<bool, FsError> {
    Ok(matches!(
        stored_stage(txn)?,
        RecountStage::Objects { needs_files: true, .. } | RecountStage::Files { .. }
    ))
}

/// Gives the page behind `after`. It waits for a drive that is away, until that is given up. An object that is not
/// sealed is counted when it is, and a damaged record is left to `fsck`.
fn plan(tx: &mut Tx, after: ObjectId) -> Result<Page, FsError> {
    let rows = tx.scan_each(&OBJECTS.all().after(&OBJECTS.at(after)), PAGE_ROWS)?;
    let end = rows.get(PAGE_ROWS - 1).and_then(|(row, _)| row.number(0)).map(ObjectId);
    let objects = Vec::from_iter(rows.into_iter().filter_map(|(_, object)| object.ok()));
    let (cluster, mut questions) = (tx.cluster(), BTreeMap::new());
    for object in objects.iter().filter(|it| it.is_sealed() && it.allocated_bytes > ASKED_BYTES_MIN) {
        let (durable, mut asked) = (object.durable_drives(), serving_replicas(object, &cluster));
        asked.retain(|drive| durable.contains(drive));
        if asked.is_empty() && durable.iter().any(|&drive| cluster.counts(drive)) {
            return Err(FsError::Wait);
        }
        for drive in asked {
            let question = (cluster.link_to(drive)?, Trim(Probe { drive, objects: List::default() }));
            let (_, Trim(probe)) = questions.entry(drive).or_insert(question);
            probe.objects.0.push(object.target(drive));
        }
    }
    Ok(Page { objects, end, questions })
}

/// Gives the space that the drives say each object takes.
async fn ask_drives(questions: BTreeMap<DriveId, (Link, Trim)>) -> Result<BTreeMap<ObjectId, u64>, FsError> {
    let mut found = BTreeMap::<ObjectId, u64>::new();
    for (link, trim) in questions.values() {
        let Ok(Ok(DriveReply::Objects(states))) = timeout(ANSWER_TIMEOUT, link.call(trim)).await else {
            return Err(FsError::Wait);
        };
        for (target, state) in trim.0.objects.iter().zip(states.iter()) {
            if let ObjectState::Present(contents) = state {
                // A copy that the mover has made can have holes where the original has zeros.
                let bytes = found.entry(target.object).or_default();
                *bytes = contents.allocated_bytes.max(*bytes);
            }
        }
    }
    Ok(found)
}

/// Gives what a sealed object should count for, if that is not what it does.
fn corrected_bytes(object: &Object, found_bytes: Option<u64>) -> Option<u64> {
    let bytes =
        Object::counted_bytes(object.allocated_bytes.min(found_bytes.unwrap_or(u64::MAX)), object.length);
    Some(bytes).filter(|&bytes| object.is_sealed() && bytes != object.allocated_bytes)
}

/// Corrects an object of the page behind `after`. If that leaves files which count more than their objects, the same
/// commit says so.
fn recount_object(
    tx: &mut Tx,
    asked: &Object,
    found_bytes: Option<u64>,
    after: ObjectId,
) -> Result<(), FsError> {
    let Some(object) = tx.find_object(asked.id)? else { return Ok(()) };
    let Some(bytes) = corrected_bytes(&object, found_bytes.filter(|_| object.is_unchanged_since(asked)))
    else {
        return Ok(());
    };
    tx.objects().update(object.id, |it| it.object.allocated_bytes = bytes)?;
    // The update has corrected the file of an object that has only ever had that one.
    if object.references != 1 || object.was_shared {
        tx.put(&RECOUNT.at(()), &RecountStage::Objects { after, needs_files: true });
    }
    Ok(())
}

fn recount_file(txn: &mut Txn, file: FileId) -> Result<(), FsError> {
    let Some(inode) = txn.find_inode(file)? else { return Ok(()) };
    let bytes = segments(txn, &inode)?.iter().map(|segment| segment.object.allocated_bytes).sum();
    if inode.file()?.allocated_bytes != bytes {
        txn.file_mut(file)?.allocated_bytes = bytes;
    }
    Ok(())
}

impl Recount {
    pub fn new(fs: Arc<FileSystem>) -> Self {
        Self { fs }
    }

    /// Returns when the figures are right. It rests for as long as it works, which leaves the drives to clients.
    pub async fn run(self: Arc<Self>) {
        let mut pause = RETRY_PAUSE_MIN;
        loop {
            let began = Instant::now();
            match self.step().await {
                Ok(true) => return,
                Ok(false) => {
                    pause = RETRY_PAUSE_MIN;
                    sleep(began.elapsed().min(RETRY_PAUSE_MIN)).await;
                }
                // The store has logged why, or the drive's node will.
                Err(_) => {
                    sleep(pause).await;
                    pause = RETRY_PAUSE_MAX.min(pause * 2);
                }
            }
        }
    }

    /// Makes one step, and says whether all are made.
    async fn step(&self) -> Result<bool, FsError> {
        let next = match self.fs.attempt(|tx| stored_stage(tx)).await? {
            RecountStage::Objects { after, .. } => self.recount_objects(after).await?,
            RecountStage::Files { after } => self.recount_files(after).await?,
            RecountStage::Done => return Ok(true),
        };
        let save = self.fs.commit(|tx| {
            tx.put(&RECOUNT.at(()), &next);
            Ok(false)
        });
        save.await
    }

    /// Runs one correction, and passes over it if it meets a damaged record.
    async fn correct(
        &self,
        mut correction: impl FnMut(&mut Tx) -> Result<(), FsError>,
    ) -> Result<(), FsError> {
        let attempt = self.fs.attempt(|tx| match correction(tx) {
            Err(FsError::Io | FsError::Stale) if !tx.has_failed_read() => {
                tx.discard_changes();
                Ok(())
            }
            outcome => outcome,
        });
        attempt.await
    }

    async fn recount_objects(&self, after: ObjectId) -> Result<RecountStage, FsError> {
        let Page { objects, end, questions } =
            self.fs.run(Retry::Forever, |tx| plan(tx, after)).await.durable().await?;
        let found = ask_drives(questions).await?;
        for object in &objects {
            let found_bytes = found.get(&object.id).copied();
            if corrected_bytes(object, found_bytes).is_some() {
                self.correct(|tx| recount_object(tx, object, found_bytes, after)).await?;
            }
        }
        let needs_files = self.fs.attempt(|tx| is_recounting_files(tx)).await?;
        Ok(match end {
            Some(after) => RecountStage::Objects { after, needs_files },
            None if needs_files => RecountStage::Files { after: FileId(0) },
            None => RecountStage::Done,
        })
    }

    async fn recount_files(&self, after: FileId) -> Result<RecountStage, FsError> {
        let rows =
            self.fs.attempt(|tx| tx.scan_each(&INODES.all().after(&INODES.at(after)), PAGE_ROWS)).await?;
        for (row, inode) in &rows {
            if inode.as_ref().is_ok_and(|inode| inode.file().is_ok()) {
                self.correct(|tx| recount_file(tx, row.file())).await?;
            }
        }
        Ok(rows.last().map_or(RecountStage::Done, |(row, _)| RecountStage::Files { after: row.file() }))
    }
}
