//! Refreshing a large file, at a cost that follows what has changed and not the file's size.
//!
//! Each head is asked for its changes before anything on it is probed. So a write that a probe misses is among the
//! changes after the cursor that is kept.

use std::collections::BTreeSet;
use std::sync::Arc;

use fanfs_control::{ChangeCursor, Changes, ChangesReply, LEASE, ListChanges};
use fanfs_layout::{DriveId, FileId, ObjectId};
use futures_util::future::try_join_all;

use super::probes::{Plan, plan_all, plan_for, probe};
use crate::error::FsError;
use crate::fs::{FileSystem, Tx};
use crate::io::DataPath;
use crate::objects::{Cursors, Known};
use crate::schema::{OBJECTS, Object};

async fn list_changes(
    fs: &FileSystem,
    drive: DriveId,
    file: FileId,
    since: Option<ChangeCursor>,
) -> Result<(DriveId, Changes), FsError> {
    let link = fs.cluster().view_at(fs.db().now()).link_to(drive)?;
    match tokio::time::timeout(LEASE, link.call(&ListChanges { drive, file, since })).await {
        Ok(Ok(ChangesReply::Changes(changes))) => Ok((drive, changes)),
        _ => Err(FsError::Wait),
    }
}

fn all_serve(fs: &FileSystem, cursors: &Cursors) -> bool {
    let cluster = fs.cluster().view_at(fs.db().now());
    cursors.keys().all(|&drive| cluster.serves(drive))
}

/// Gives the objects that may differ from their records and the heads' next cursors, or `None` if any object may.
async fn changed_objects(
    fs: &FileSystem,
    file: FileId,
    known: &Known,
) -> Result<Option<(BTreeSet<ObjectId>, Cursors)>, FsError> {
    // Only the records say which objects a drive that is out of reach has.
    let Some(cursors) = known.cursors.as_ref().filter(|cursors| all_serve(fs, cursors)) else {
        return Ok(None);
    };
    let calls = cursors.iter().map(|(&drive, &since)| list_changes(fs, drive, file, Some(since)));
    let (mut changed, mut cursors) = (BTreeSet::from_iter(known.unseen.iter().copied()), Cursors::new());
    for (drive, Changes { objects, next }) in try_join_all(calls).await? {
        let Some(objects) = objects else { return Ok(None) };
        changed.extend(objects.0);
        cursors.insert(drive, next);
    }
    Ok(Some((changed, cursors)))
}

fn plan_changed(tx: &mut Tx, file: FileId, changed: &BTreeSet<ObjectId>) -> Result<Plan, FsError> {
    tx.inode(file)?;
    tx.preload(changed.iter().map(|&id| OBJECTS.at(id)))?;
    let mut objects: Vec<Arc<Object>> = Vec::new();
    for &id in changed {
        objects.extend(tx.find_object(id)?.filter(|object| object.owner.file == file));
    }
    plan_for(tx, objects)
}

/// Probes the objects that may have changed since the last complete round.
pub async fn refresh_changed(io: &DataPath, file: FileId) -> Result<(), FsError> {
    let fs = &*io.fs;
    let (activities, watches) = (fs.objects().activities(), fs.objects().watches());
    let began = activities.moment(file);
    let known = watches.known(file);
    let (plan, mut cursors) = match changed_objects(fs, file, &known).await? {
        Some((changed, cursors)) => (fs.attempt(|tx| plan_changed(tx, file, &changed)).await?, cursors),
        None => (fs.attempt(|tx| plan_all(tx, file)).await?, Cursors::new()),
    };
    let new_heads: BTreeSet<DriveId> = plan.heads().filter(|head| !cursors.contains_key(head)).collect();
    let calls = new_heads.into_iter().map(|head| list_changes(fs, head, file, None));
    for (head, changes) in try_join_all(calls).await? {
        cursors.insert(head, changes.next);
    }
    probe(io, file, &plan.questions).await?;
    if plan.is_complete {
        watches.note_refreshed(file, &known, cursors);
        activities.note_asked(file, began);
    }
    Ok(())
}
