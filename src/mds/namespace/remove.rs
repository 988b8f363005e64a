//! Taking a name away. An inode that has lost its last name is still stored, since someone may have it open.

use fanfs_layout::{FileId, Timestamp};

use super::directory::{DirectoryChange, Name, detach, look_up, note_entries_changed};
use super::permission::Caller;
use super::xattrs::delete_xattrs;
use crate::error::FsError;
use crate::schema::Entry;
use crate::txn::Txn;

pub(super) fn unlink(txn: &mut Txn, directory: FileId, entry: &Entry, now: Timestamp) -> Result<(), FsError> {
    if txn
        .inode_for_update(entry.file)?
        .directory()
        .is_ok_and(|body| body.entries > 0 || body.snapshots.is_some())
    {
        return Err(FsError::NotEmpty);
    }
    detach(txn, directory, entry)?;
    let victim = txn.inode_mut(entry.file)?;
    victim.links = if victim.is_directory() { 0 } else { victim.links - 1 };
    victim.note_change(now);
    Ok(())
}

/// Removes a name, and gives the file that has lost it.
pub fn remove(
    txn: &mut Txn,
    caller: &Caller,
    directory: FileId,
    name: &Name,
    now: Timestamp,
) -> Result<(FileId, DirectoryChange), FsError> {
    let parent = txn.inode_for_update(directory)?;
    let entry = look_up(txn, caller, &parent, name)?.ok_or(FsError::NotFound)?;
    caller.check_remove_from(&parent, &*txn.inode_for_update(entry.file)?)?;
    unlink(txn, directory, &entry, now)?;
    Ok((entry.file, note_entries_changed(txn, directory, now)?))
}

/// Deletes an inode that has neither names nor segments, with its extended attributes.
pub fn delete(txn: &mut Txn, file: FileId) -> Result<(), FsError> {
    delete_xattrs(txn, file)?;
    txn.delete_inode(file)
}
