//! The hidden directory `.snapshot`.
//!
//! It holds its parent's snapshots, and exists while there are any. It has a row by name and none in the listing, so it
//! is found only by those who ask for it.

use bytes::Bytes;
use fanfs_layout::{FileId, Timestamp};

use super::create::new_inode;
use super::directory::resolve;
use super::permission::Caller;
use crate::error::FsError;
use crate::schema::{Body, Cookie, Entry, Inode, NAMES, ParentLink};
use crate::txn::Txn;

pub const SNAPSHOT_DIRECTORY_NAME: &[u8] = b".snapshot";

/// The new `change` attribute makes clients forget what they knew about the name.
fn set_snapshots(
    txn: &mut Txn,
    directory: FileId,
    snapshots: Option<FileId>,
    now: Timestamp,
) -> Result<(), FsError> {
    let directory = txn.inode_mut(directory)?;
    directory.directory_mut()?.snapshots = snapshots;
    directory.note_change(now);
    Ok(())
}

/// Gives `directory` a `.snapshot`. Who may enter is decided by `directory`, and by each snapshot's own top.
pub fn add_snapshot_directory(txn: &mut Txn, directory: FileId, now: Timestamp) -> Result<FileId, FsError> {
    let parent = txn.inode_for_update(directory)?;
    if txn.entry(directory, SNAPSHOT_DIRECTORY_NAME)?.is_some() {
        return Err(FsError::Exists);
    }
    let (id, name) = (txn.new_directory_id()?, Bytes::from_static(SNAPSHOT_DIRECTORY_NAME));
    txn.put_entry(directory, &Entry { cookie: Cookie::default(), file: id, name: name.clone() });
    set_snapshots(txn, directory, Some(id), now)?;
    let owner = Caller { uid: parent.uid, gid: parent.gid, groups: Vec::new() };
    let inode = new_inode(id, &owner, 0o555, Body::empty_directory(directory), now);
    txn.insert_inode(Inode { is_read_only: true, link: Some(ParentLink { directory, name }), ..inode })?;
    Ok(id)
}

/// Removes a `.snapshot` that is empty.
pub fn remove_snapshot_directory(txn: &mut Txn, id: FileId, now: Timestamp) -> Result<(), FsError> {
    let parent = txn.inode(id)?.directory()?.parent;
    txn.delete(&NAMES.at((parent, SNAPSHOT_DIRECTORY_NAME)));
    set_snapshots(txn, parent, None, now)?;
    txn.delete_inode(id)
}

/// Says whether `inode` is a `.snapshot`, which is the only read-only directory in one that is not.
pub fn is_snapshot_directory(txn: &mut Txn, inode: &Inode) -> Result<bool, FsError> {
    match &inode.link {
        Some(link) if inode.is_read_only && link.name == SNAPSHOT_DIRECTORY_NAME => {
            Ok(txn.ancestor(link.directory)?.is_some_and(|parent| !parent.is_read_only))
        }
        _ => Ok(false),
    }
}

/// Says whether `directory` is a snapshot's copy of the directory at `path`.
pub fn is_copy_of(txn: &mut Txn, directory: FileId, path: &[Bytes]) -> Result<bool, FsError> {
    let (mut inode, mut rest) = (txn.inode(directory)?, path);
    while let Some(link) = inode.link.clone().filter(|_| inode.is_read_only) {
        let parent = txn.ancestor(link.directory)?.ok_or(FsError::Stale)?;
        if is_snapshot_directory(txn, &parent)? {
            return Ok(resolve(txn, rest)? == parent.parent());
        }
        match rest.split_last() {
            Some((last, others)) if *last == link.name => {
                inode = parent;
                rest = others;
            }
            _ => break,
        }
    }
    Ok(false)
}
