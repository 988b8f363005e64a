//! Which snapshots there are, and where a finished copy may get a name.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::anyhow;
use fanfs_control::snapshot::SnapshotReport;
use fanfs_layout::FileId;
use fanfs_rt::clock;

use super::trash::discard_directory;
use crate::error::{FsError, quoted};
use crate::fs::Tx;
use crate::namespace::{
    Name, add_snapshot_directory, attach, detach, listing, note_entries_changed, remove_snapshot_directory,
    shown_path,
};
use crate::schema::{Cookie, Entry, SNAPSHOTS, Snapshot, TRASH};
use crate::txn::Txn;

const SNAPSHOTS_PER_DIRECTORY_MAX: u64 = 10_000;
/// How many snapshots one transaction lists. The report on each can cost a look at every unsettled directory.
const SNAPSHOTS_PER_PAGE: usize = 64;

/// Gives the `.snapshot` of `directory`, and the entry there that has this name.
pub(super) fn find_snapshot(
    txn: &mut Txn,
    directory: FileId,
    name: &Name,
) -> Result<Option<(FileId, Entry)>, FsError> {
    let Some(snapshots) = txn.inode(directory)?.snapshot_directory() else { return Ok(None) };
    Ok(txn.entry(snapshots, name.bytes())?.map(|entry| (snapshots, entry)))
}

/// Gives `None` if the snapshot has been deleted.
pub(super) fn snapshot_report(tx: &mut Tx, top: FileId) -> Result<Option<SnapshotReport>, FsError> {
    let Some(Snapshot { taken_at, .. }) = tx.get(&SNAPSHOTS.at(top))? else { return Ok(None) };
    let link = tx.inode(top)?.link.clone().ok_or(FsError::Io)?;
    let directory = tx.inode(link.directory)?.directory()?.parent;
    let (path, totals) = (shown_path(tx, directory)?, tx.fs().quotas().unsettled().totals(tx, top)?);
    let taken_at = UNIX_EPOCH + Duration::from_secs(taken_at.seconds.max(0) as u64);
    Ok(Some(SnapshotReport {
        path,
        name: String::from_utf8_lossy(&link.name).into_owned(),
        taken_at: humantime::format_rfc3339_seconds(taken_at).to_string(),
        bytes: totals.bytes,
        files: totals.files,
        sources: Vec::new(),
    }))
}

/// Takes a finished copy out of the trash, gives it a name, and has the policies applied to it.
fn publish(tx: &mut Tx, directory: FileId, name: &Name, top: FileId) -> Result<(), FsError> {
    tx.reshape_tree()?;
    tx.delete(&TRASH.at(top));
    attach(tx, directory, name, top, None)?;
    note_entries_changed(tx, directory, clock::now())?;
    tx.fs().policies().queue_sweep(tx, top);
    Ok(())
}

/// Gives the `.snapshot` in which a snapshot can go under `name`, and makes that if need be. The inner error is a
/// refusal, with which nothing has changed.
pub(super) fn prepare_snapshot(
    txn: &mut Txn,
    directory: FileId,
    name: &Name,
) -> Result<anyhow::Result<FileId>, FsError> {
    let inode = txn.inode_for_update(directory)?;
    if inode.is_read_only {
        return Ok(Err(anyhow!("it is part of a snapshot")));
    }
    let Some(snapshots) = inode.snapshot_directory() else {
        return match add_snapshot_directory(txn, directory, clock::now()) {
            Err(FsError::Exists) => Ok(Err(anyhow!("it has an entry named .snapshot; rename that"))),
            added => added.map(Ok),
        };
    };
    Ok(if txn.entry(snapshots, name.bytes())?.is_some() {
        Err(anyhow!("it has a snapshot named {}", quoted(name.bytes())))
    } else if txn.inode(snapshots)?.directory()?.entries >= SNAPSHOTS_PER_DIRECTORY_MAX {
        Err(anyhow!("it has {SNAPSHOTS_PER_DIRECTORY_MAX} snapshots, which is the most"))
    } else {
        Ok(snapshots)
    })
}

pub(super) fn add_snapshot(
    tx: &mut Tx,
    directory: FileId,
    name: &Name,
    snapshot: Snapshot,
) -> Result<anyhow::Result<()>, FsError> {
    let snapshots = match prepare_snapshot(tx, directory, name)? {
        Ok(snapshots) => snapshots,
        Err(refusal) => return Ok(Err(refusal)),
    };
    tx.put(&SNAPSHOTS.at(snapshot.top), &snapshot);
    publish(tx, snapshots, name, snapshot.top).map(Ok)
}

/// Checks that a tree like the one below `top` can go in `directory` under `name`.
pub(super) fn check_clone(tx: &mut Tx, directory: FileId, name: &Name, top: FileId) -> Result<(), FsError> {
    if tx.inode_for_update(directory)?.is_read_only {
        return Err(FsError::ReadOnly);
    }
    if tx.entry(directory, name.bytes())?.is_some() {
        return Err(FsError::Exists);
    }
    tx.check_depth(directory)?;
    let top = tx.inode(top)?;
    tx.fs().quotas().check_arrival(tx, &top, None, directory, None)
}

pub(super) fn add_clone(tx: &mut Tx, directory: FileId, name: &Name, top: FileId) -> Result<(), FsError> {
    check_clone(tx, directory, name, top)?;
    publish(tx, directory, name, top)
}

/// Puts a snapshot in the trash. The last one takes its `.snapshot` with it.
pub(super) fn remove_snapshot(txn: &mut Txn, directory: FileId, name: &Name) -> Result<(), FsError> {
    txn.reshape_tree()?;
    let (snapshots, entry) = find_snapshot(txn, directory, name)?.ok_or(FsError::NotFound)?;
    let now = clock::now();
    detach(txn, snapshots, &entry)?;
    txn.delete(&SNAPSHOTS.at(entry.file));
    discard_directory(txn, entry.file)?;
    note_entries_changed(txn, snapshots, now)?;
    if txn.inode(snapshots)?.directory()?.entries == 0 {
        remove_snapshot_directory(txn, snapshots, now)?;
    }
    Ok(())
}

/// Gives the tops of some snapshots, of one directory or of all, each with its position in that list.
pub(super) fn snapshots_after(
    txn: &mut Txn,
    directory: Option<FileId>,
    position: u64,
) -> Result<Vec<(u64, FileId)>, FsError> {
    let Some(directory) = directory else {
        let rows = txn.scan(&SNAPSHOTS.all().after(&SNAPSHOTS.at(FileId(position))), SNAPSHOTS_PER_PAGE)?;
        return Ok(rows.iter().map(|row| (row.top.0, row.top)).collect());
    };
    let Some(snapshots) = txn.inode(directory)?.snapshot_directory() else { return Ok(Vec::new()) };
    let entries = txn.scan(&listing(snapshots, Cookie(position)), SNAPSHOTS_PER_PAGE)?;
    Ok(entries.iter().map(|entry| (entry.cookie.0, entry.file)).collect())
}
