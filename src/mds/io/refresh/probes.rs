//! Probing a file's objects, and taking the answers into their records.

use std::collections::BTreeMap;
use std::sync::Arc;

use fanfs_control::{BATCH_MAX, Link, ObjectState};
use fanfs_layout::{DriveId, FileId};
use futures_util::future::try_join_all;

use super::batches::Batches;
use crate::cluster::ClusterView;
use crate::error::FsError;
use crate::fs::Tx;
use crate::io::DataPath;
use crate::objects::{is_lost, segments, serving_replicas};
use crate::schema::{OBJECTS, Object};

/// Some of a file's objects, as one drive has them.
pub struct Question {
    link: Link,
    drive: DriveId,
    objects: Vec<Arc<Object>>,
}

impl Question {
    async fn ask(&self, batches: &Batches) -> Result<Vec<(DriveId, &Object, ObjectState)>, FsError> {
        let targets = self.objects.iter().map(|object| object.target(self.drive)).collect();
        let states = batches.probe(&self.link, self.drive, targets).await?;
        Ok(self.objects.iter().zip(states).map(|(object, state)| (self.drive, &**object, state)).collect())
    }
}

pub fn questions(
    cluster: &ClusterView,
    replicas: Vec<(DriveId, Arc<Object>)>,
) -> Result<Vec<Question>, FsError> {
    let (mut by_drive, mut questions) = (BTreeMap::<DriveId, Vec<_>>::new(), Vec::new());
    for (drive, object) in replicas {
        by_drive.entry(drive).or_default().push(object);
    }
    for (drive, objects) in by_drive {
        let link = cluster.link_to(drive)?;
        questions.extend(objects.chunks(BATCH_MAX).map(|batch| Question {
            link: link.clone(),
            drive,
            objects: batch.to_vec(),
        }));
    }
    Ok(questions)
}

/// The questions for the heads of some unsealed objects.
pub struct Plan {
    pub questions: Vec<Question>,
    /// Whether every object is asked about, which a lost one is not.
    pub is_complete: bool,
}

impl Plan {
    pub fn heads(&self) -> impl Iterator<Item = DriveId> {
        self.questions.iter().map(|question| question.drive)
    }
}

/// Plans a probe of those of `objects` that are not sealed.
pub fn plan_for(tx: &mut Tx, objects: Vec<Arc<Object>>) -> Result<Plan, FsError> {
    let (cluster, mut is_complete) = (tx.cluster(), true);
    let (mut heads, mut unusable) = (Vec::new(), Vec::new());
    for object in objects.into_iter().filter(|object| !object.is_sealed()) {
        match serving_replicas(&object, &cluster).first() {
            Some(&head) => heads.push((head, object)),
            // If nobody will ever know more, the file must still be listed and removed. Reading it fails.
            None if is_lost(&object, &cluster) => is_complete = false,
            None => unusable.push(object.id),
        }
    }
    if unusable.is_empty() {
        return Ok(Plan { questions: questions(&cluster, heads)?, is_complete });
    }
    // All are set going at once, so that their round trips overlap.
    for object in unusable {
        tx.objects().recover(object).or_else(FsError::unless_wait)?;
    }
    Err(tx.commit_then_retry())
}

/// Plans a probe of every unsealed object of the file.
pub fn plan_all(tx: &mut Tx, file: FileId) -> Result<Plan, FsError> {
    let inode = tx.inode(file)?;
    let objects = segments(tx, &inode)?.into_iter().map(|segment| segment.object).collect();
    plan_for(tx, objects)
}

fn take_answers(
    tx: &mut Tx,
    file: FileId,
    answers: &[(DriveId, &Object, ObjectState)],
) -> Result<(), FsError> {
    tx.inode_for_update(file)?;
    tx.preload(answers.iter().map(|(_, asked, _)| OBJECTS.at(asked.id)))?;
    let (mut is_outdated, mut lost) = (false, Vec::new());
    for &(drive, asked, state) in answers {
        let Some(object) = tx.find_object(asked.id)? else { continue };
        match state {
            // An answer from before a truncate would bring the old length back.
            _ if !object.is_unchanged_since(asked) => is_outdated |= !object.is_sealed(),
            ObjectState::Lost => lost.push((object.id, drive)),
            // Only the head's stamps count, or one write would change the file's times twice.
            ObjectState::Present(contents) if !object.is_sealed() && object.replicas[0].drive == drive => {
                tx.objects().apply_drive_attributes(object.id, drive, &contents)?
            }
            ObjectState::Present(_) | ObjectState::Absent => {}
        }
    }
    for &(object, drive) in &lost {
        tx.objects().mark_corrupt(object, drive)?;
    }
    if is_outdated || !lost.is_empty() { Err(tx.commit_then_retry()) } else { Ok(()) }
}

pub async fn probe(io: &DataPath, file: FileId, questions: &[Question]) -> Result<(), FsError> {
    if questions.is_empty() {
        return Ok(());
    }
    let answers = try_join_all(questions.iter().map(|question| question.ask(&io.probes))).await?.concat();
    // Whoever reads the inode next waits for this commit.
    io.fs.attempt(|tx| take_answers(tx, file, &answers)).await
}
