//! Finding or making an import's top directory and its job.

use bytes::Bytes;
use fanfs_control::Source;
use fanfs_control::import::{Gate, Item, ProblemKind, Scanned};
use fanfs_layout::{FileId, NamespacePath};

use super::gates::open_gate;
use super::items::{set_xattrs, xattrs_of};
use super::ledger::has_records;
use super::merge::{Merge, Outcome, Place};
use crate::error::FsError;
use crate::fs::{FileSystem, Tx};
use crate::jobs::mover::has_imports;
use crate::namespace::{Caller, Changes, Name, NewFile, look_up, path_of};
use crate::schema::{
    Body, DEPENDENTS_INDEXED, IMPORTS, ImportJob, IndexedDependents, Ledger, NameRecord, ROOT,
};
use crate::txn::Retry;

/// What a run starts from.
pub struct Start {
    pub job: ImportJob,
    pub place: Place,
    /// The gate that the top directory leaves open.
    pub gate: Option<Gate>,
    /// What is to be reported about the top directory.
    pub problems: Vec<(ProblemKind, String)>,
}

/// Gives the directory at `path`, and makes what is missing of that, with a transaction for each name.
pub async fn make_directories(fs: &FileSystem, path: &NamespacePath) -> Result<FileId, FsError> {
    let (mut directory, root) = (ROOT, Caller::default());
    let names: Vec<_> = path.names().iter().cloned().map(Name::new).collect::<Result<_, _>>()?;
    for name in &names {
        let find_or_make = fs.run(Retry::Briefly, |tx| {
            let parent = tx.inode(directory)?;
            if let Some(entry) = look_up(tx, &root, &parent, name)? {
                return Ok::<_, FsError>(entry.file);
            }
            let new =
                NewFile { name, body: Body::empty_directory(directory), attributes: &Changes::default() };
            Ok(tx.create(&root, directory, new)?.0)
        });
        directory = find_or_make.await.provisional()?;
    }
    let inode = fs.commit(|tx| tx.inode(directory)).await?;
    if inode.is_read_only { Err(FsError::ReadOnly) } else { inode.directory().map(|_| directory) }
}

/// Stores the job, and merges the source's top. Gives the source of an earlier import instead, if that is another one.
pub fn begin_job(tx: &mut Tx, mut job: ImportJob, top: &Scanned) -> Result<Result<Start, Source>, FsError> {
    let ledger = Ledger(job.top);
    tx.inode_for_update(job.top)?;
    let is_first = !has_records(tx, ledger, job.top)?;
    match tx.get_for_update(&IMPORTS.at(job.top))? {
        Some(known) if known.source.address() == job.source.address() => {
            job.record = known.record;
            job.names = known.names;
        }
        Some(known) if !is_first => return Ok(Err(known.source)),
        _ => {
            tx.delete(&ledger.mount_point(job.top));
            tx.delete(&ledger.retired());
        }
    }
    tx.put(&ledger.unfinished(), &());
    if !has_imports(tx)? {
        tx.put(&DEPENDENTS_INDEXED.at(()), &IndexedDependents::Whole);
    }
    if let Some(path) = path_of(tx, job.top)? {
        tx.put(&ledger.path(), &Bytes::from(path));
    }

    let mut problems = Vec::new();
    let (outcome, record) = merge_top(&mut Merge::new(tx, &job), top, &mut problems)?;
    job.record = record;
    tx.put(&IMPORTS.at(job.top), &job);
    if let (Outcome::Added | Outcome::Updated, Some(warning)) = (&outcome, &top.warning) {
        problems.push((ProblemKind::Warning, warning.clone()));
    }
    let gate = match outcome {
        Outcome::Conflict(_) | Outcome::Nothing => open_gate(tx, job.top, &top.item)?,
        _ => None,
    };
    let (path, modified) = (Bytes::new(), top.item.modified);
    let place = Place { path, origin: job.top, directory: job.top, is_new: is_first, modified };
    Ok(Ok(Start { job, place, gate, problems }))
}

/// Gives the top directory the attributes of the source's, unless it was in use before the first run.
fn merge_top(
    merge: &mut Merge,
    top: &Scanned,
    problems: &mut Vec<(ProblemKind, String)>,
) -> Result<(Outcome, Option<NameRecord>), FsError> {
    if let Some(record) = merge.job.record.clone() {
        let (outcome, record) = merge.update_directory(record, top)?;
        if let Outcome::Conflict(reason) = outcome {
            problems.push((ProblemKind::Conflict, reason.to_owned()));
        }
        return Ok((outcome, Some(record)));
    }
    let inode = merge.tx.inode(merge.job.top)?;
    if inode.id != ROOT && inode.directory()?.entries == 0 {
        // What it was given beforehand, such as tags, stays.
        let own = xattrs_of(merge.tx, &inode)?;
        let record = merge.take_over_directory(inode.id, top)?;
        set_xattrs(merge.tx, inode.id, &own)?;
        return Ok((Outcome::Added, Some(record)));
    }
    let Item { mode, owner, .. } = top.item;
    if (inode.mode, inode.uid, inode.gid) != (mode, owner.uid, owner.gid) {
        let theirs = format!("the source's are {}:{} and {mode:o}", owner.uid, owner.gid);
        let reason = format!("it was in use, and keeps its own owner and mode; {theirs}");
        problems.push((ProblemKind::Warning, reason));
    }
    Ok((Outcome::Nothing, None))
}
