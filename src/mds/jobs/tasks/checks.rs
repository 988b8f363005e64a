//! What `fsck` checks of each row. A scan has only found the row, so it is read again here, under its lock.
//!
//! Whether a row has changed is asked under that lock too. Otherwise a commit could come between the question and
//! the comparison that rests on its answer.

use fanfs_control::reports::counted;
use fanfs_layout::{FileId, ObjectId};

use super::audit::{Audit, Notes};
use crate::error::{FsError, quoted};
use crate::fs::Tx;
use crate::jobs::recount::is_recounting_files;
use crate::limits::PAGE_ROWS;
use crate::namespace::{listing, path_of};
use crate::objects::segments;
use crate::quota::{account, counting_parent};
use crate::schema::{
    ACCOUNTS, Cookie, INODES, Inode, NAMES, ORPHANS, Object, REPLICAS_BY_DRIVE, ROOT, Row, SegmentRow, TRASH,
    Totals, UNSEALED,
};
use crate::txn::{Mode, Txn};

/// What one page of a directory's listing holds.
pub(super) struct ListedPage {
    pub entries: u64,
    pub subdirectories: u32,
    pub last: Option<Cookie>,
    pub notes: Notes,
}

/// Gives the path of an entry. In the trash, or below other damage, a directory has none and is shown by its number.
fn path_for_fault(txn: &mut Txn, directory: FileId, name: &[u8]) -> String {
    let above = path_of(txn, directory).ok().flatten();
    let above = above.unwrap_or_else(|| format!("(inode {})", directory.0).into_bytes());
    quoted(&[&above[..], name].join(&b'/'))
}

pub(super) fn check_entries(txn: &mut Txn, directory: FileId, after: Cookie) -> Result<ListedPage, FsError> {
    let rows = txn.scan_each(&listing(directory, after), PAGE_ROWS)?;
    let sound = || rows.iter().filter_map(|(_, entry)| entry.as_ref().ok());
    txn.preload(sound().map(|entry| INODES.at(entry.file)))?;
    txn.preload(sound().map(|entry| NAMES.at((directory, &entry.name))))?;
    let (mut notes, mut subdirectories) = (Notes::default(), 0);
    for (_, entry) in &rows {
        let Ok(entry) = entry else {
            let path = path_for_fault(txn, directory, b"");
            notes.faults.push(format!("Directory {path} has an entry whose record is damaged."));
            continue;
        };
        let place = || format!("Entry \"{}\" of directory {}", entry.name.escape_ascii(), directory.0);
        notes.names.push(entry.file);
        if txn.entry(directory, &entry.name) != Ok(Some(entry.clone())) {
            notes.faults.push(format!("{} is listed but cannot be looked up.", place()));
        }
        match txn.find_inode(entry.file) {
            Err(FsError::Io) => {
                let path = path_for_fault(txn, directory, &entry.name);
                notes
                    .faults
                    .push(format!("Entry {path} names inode {}, whose record is damaged.", entry.file.0));
            }
            inode => match inode?.map(|inode| inode.directory()) {
                None => notes.faults.push(format!("{} names the missing inode {}.", place(), entry.file.0)),
                Some(Ok(child)) if child.parent != directory => {
                    notes.faults.push(format!("{} has another parent.", place()))
                }
                Some(Ok(_)) => subdirectories += 1,
                Some(Err(_)) => {}
            },
        }
    }
    let last = rows.last().and_then(|(row, _)| row.number(1)).map(Cookie);
    Ok(ListedPage { entries: rows.len() as u64, subdirectories, last, notes })
}

/// Says whether a directory that has not changed counts other entries than its listing has.
pub(super) fn miscounts_entries(
    txn: &mut Txn,
    directory: FileId,
    entries: u64,
    subdirectories: u32,
) -> Result<bool, FsError> {
    let Some(inode) = txn.find_inode(directory)? else { return Ok(false) };
    let is_right = (inode.directory()?.entries, inode.links) == (entries, subdirectories + 2);
    Ok(!is_right && !txn.db().has_changed(&INODES.at(directory)))
}

/// Checks what an inode says of itself, and counts what it adds to others.
pub(super) fn check_inode(
    tx: &mut Tx,
    row: &Row<Inode>,
    _: &Audit,
    notes: &mut Notes,
) -> Result<(), FsError> {
    let Some(inode) = tx.find_inode(row.file())? else { return Ok(()) };
    notes.inodes += 1;
    notes.shares.extend(share_of(tx, &inode)?);
    if let Some(snapshots) = inode.snapshot_directory() {
        notes.names.push(snapshots);
        if tx.find_inode(snapshots)?.is_none() {
            notes.faults.push(format!("Directory {} lacks its snapshots.", inode.id.0));
        }
    }
    if inode.is_directory() {
        notes.directories.push(inode.id);
    }
    check_file(tx, &inode, notes)
}

/// Gives the directory that an inode counts in, and what it adds to that.
fn share_of(txn: &mut Txn, inode: &Inode) -> Result<Option<(FileId, Totals)>, FsError> {
    if !inode.is_directory() {
        return Ok(inode.charge().map(|(directory, bytes)| (directory, Totals::of_bytes(bytes))));
    }
    // A missing parent is reported with its entries.
    let parent = counting_parent(txn, inode).unwrap_or(None);
    Ok(parent.zip(Some(account(txn, inode.id)?.passed)))
}

fn check_file(txn: &mut Txn, inode: &Inode, notes: &mut Notes) -> Result<(), FsError> {
    let (file, Ok(body)) = (inode.id, inode.file()) else { return Ok(()) };
    let is_marked = txn.get(&UNSEALED.at(file))?.is_some();
    // A missing or damaged object is reported with its segment.
    let Ok(segments) = segments(txn, inode) else { return Ok(()) };
    let unsealed = segments.iter().filter(|segment| !segment.object.is_sealed()).count();
    if unsealed != body.unsealed_segments as usize || is_marked != (unsealed > 0) {
        notes.faults.push(format!("Inode {} miscounts its open segments.", file.0));
    }
    let allocated_bytes: u64 = segments.iter().map(|segment| segment.object.allocated_bytes).sum();
    if allocated_bytes != body.allocated_bytes && !is_recounting_files(txn)? {
        notes.faults.push(format!("Inode {} lacks a segment, or miscounts its space.", file.0));
    }
    Ok(())
}

/// Compares an inode with the entries that name it, and a directory's totals with what it holds.
pub(super) fn check_links(
    tx: &mut Tx,
    row: &Row<Inode>,
    audit: &Audit,
    notes: &mut Notes,
) -> Result<(), FsError> {
    let Some(inode) = tx.find_inode(row.file())? else { return Ok(()) };
    let (file, names) = (inode.id, audit.names_of(inode.id));
    let is_top = file == ROOT || inode.is_directory() && names == 0 && tx.get(&TRASH.at(file))?.is_some();
    let expected = if inode.is_directory() { u32::from(!is_top) } else { inode.links };
    let is_kept = names > 0 || is_top || tx.get(&ORPHANS.at(file))?.is_some();
    if (names != expected || !is_kept) && !tx.db().has_changed(row) {
        let names = counted(names.into(), "name", "names");
        notes.faults.push(format!("Inode {} has {names}, and a link count of {}.", file.0, inode.links));
    }
    if inode.is_directory() { check_account(tx, &inode, audit, notes) } else { Ok(()) }
}

/// Corrects a directory's totals. That reaches the directories above as any other change does.
fn check_account(tx: &mut Tx, directory: &Inode, audit: &Audit, notes: &mut Notes) -> Result<(), FsError> {
    let (account, unsettled) = (account(tx, directory.id)?, tx.fs().quotas().unsettled());
    let has_changed = tx.db().has_changed(&ACCOUNTS.at(directory.id));
    let gathered = if has_changed { account.gathered } else { audit.gathered_in(directory.id) };
    let is_passed_on = account.totals(directory) == account.passed || unsettled.contains(directory.id);
    if gathered != account.gathered || !is_passed_on {
        unsettled.correct_account(tx, directory.id, gathered)?;
        notes.corrected_directories += 1;
    }
    Ok(())
}

pub(super) fn check_segment(
    tx: &mut Tx,
    row: &Row<SegmentRow>,
    _: &Audit,
    notes: &mut Notes,
) -> Result<(), FsError> {
    let Some(SegmentRow { file, index, object }) = tx.get(row)? else { return Ok(()) };
    notes.references.push(object);
    let limit = tx.find_inode(file)?.map_or(0, |inode| inode.segment_limit());
    if index.0 as usize >= limit || tx.find_object(object)?.is_none() {
        notes.faults.push(format!("Segment {} of inode {} lacks its file or its object.", index.0, file.0));
    }
    Ok(())
}

pub(super) fn count_pin(
    tx: &mut Tx,
    row: &Row<ObjectId>,
    _: &Audit,
    notes: &mut Notes,
) -> Result<(), FsError> {
    notes.references.extend(tx.get(row)?);
    Ok(())
}

/// Checks that the drives' index has an object, and corrects its count of references and its priority.
pub(super) fn check_object(
    tx: &mut Tx,
    row: &Row<Object>,
    audit: &Audit,
    notes: &mut Notes,
) -> Result<(), FsError> {
    let id = ObjectId(row.number(0).ok_or(FsError::Io)?);
    tx.lock_row(row, Mode::Exclusive)?;
    let Some(object) = tx.find_object(id)? else { return Ok(()) };
    tx.preload(object.replicas.iter().map(|replica| REPLICAS_BY_DRIVE.at((replica.drive, id))))?;
    for replica in object.replicas.iter() {
        if tx.get(&REPLICAS_BY_DRIVE.at((replica.drive, id)))?.is_none() {
            notes.faults.push(format!("Object {id} is missing from the index of drive {}.", replica.drive.0));
        }
    }
    // In a store that is at fault, a segment's row may be what is missing. Its object must outlive that.
    let (references, is_faultless) =
        (audit.references_to(id), audit.is_faultless() && notes.faults.is_empty());
    let is_safe = references > object.references || references < object.references && is_faultless;

    let is_corrected = is_safe && !tx.db().has_changed(row);
    tx.objects().update(id, |it| {
        if is_corrected {
            it.object.references = references;
            it.object.was_shared |= references > 1;
        }
    })?;
    notes.corrected_objects += u64::from(is_corrected);
    Ok(())
}
