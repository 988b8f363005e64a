//! New inodes, and new names for old ones.

use fanfs_layout::{FileId, Timestamp};
use fanfs_rt::clock;

use super::acl::{inherit, set_acl};
use super::attributes::{Changes, change_attributes};
use super::directory::{DirectoryChange, Name, attach, look_up, note_entries_changed};
use super::permission::{Caller, GROUP_EXECUTE, SET_GID, STICKY};
use crate::error::FsError;
use crate::schema::{Body, Inode, ROOT};
use crate::txn::Txn;

pub const LINKS_MAX: u32 = i32::MAX as u32;

/// Linux's `PATH_MAX`, less the NUL.
const SYMLINK_BYTES_MAX: usize = 4095;

/// The umask for a creator who names no mode.
const DEFAULT_UMASK: u32 = 0o022;

/// What a caller wants made.
pub struct NewFile<'a> {
    pub name: &'a Name,
    pub body: Body,
    pub attributes: &'a Changes,
}

pub fn new_inode(id: FileId, owner: &Caller, mode: u32, mut body: Body, now: Timestamp) -> Inode {
    if let Body::File(file) = &mut body {
        file.used = clock::paced_now();
    }
    let links = if matches!(body, Body::Directory(_)) { 2 } else { 1 };
    let (uid, gid) = (owner.uid, owner.gid);
    Inode {
        id,
        mode,
        uid,
        gid,
        links,
        accessed: now,
        modified: now,
        changed: now,
        version: 1,
        created: now,
        acl: None,
        has_xattrs: false,
        link: None,
        last_directory: None,
        is_read_only: false,
        body,
    }
}

pub fn make_root(txn: &mut Txn, now: Timestamp) -> Result<(), FsError> {
    txn.insert_inode(new_inode(ROOT, &Caller::default(), STICKY | 0o777, Body::empty_directory(ROOT), now))
}

/// Checks that `caller` may give `directory` a further name, for a directory or for anything else.
pub fn check_new_name(
    txn: &mut Txn,
    caller: &Caller,
    directory: FileId,
    name: &Name,
    is_directory: bool,
) -> Result<(), FsError> {
    let directory = txn.inode_for_update(directory)?;
    if look_up(txn, caller, &directory, name)?.is_some() {
        return Err(FsError::Exists);
    }
    caller.check_add_to(&directory, is_directory)?;
    txn.check_room()
}

/// Makes a file whose name has passed [`check_new_name`].
pub fn create(
    txn: &mut Txn,
    caller: &Caller,
    directory: FileId,
    NewFile { name, body, attributes: wanted }: NewFile,
    now: Timestamp,
) -> Result<(FileId, DirectoryChange), FsError> {
    let parent = txn.inode_for_update(directory)?;
    let (asked, umask) = match &body {
        Body::Block(_) | Body::Character(_) if !caller.is_root() => return Err(FsError::NotPermitted),
        Body::Symlink(target) if target.is_empty() => return Err(FsError::Invalid),
        Body::Symlink(target) if target.len() > SYMLINK_BYTES_MAX => return Err(FsError::NameTooLong),
        Body::Symlink(_) => (0o777, 0),
        _ if let Some(mode) = wanted.mode => (mode, wanted.umask),
        Body::Directory(_) => (0o777, DEFAULT_UMASK),
        _ => (0o666, DEFAULT_UMASK),
    };
    let id = if matches!(body, Body::Directory(_)) { txn.new_directory_id()? } else { txn.new_file_id() };
    let (mode, inherits_group) = (asked & !umask, parent.mode & SET_GID != 0);
    let mut inode = new_inode(id, caller, mode, body, now);
    if inherits_group {
        inode.gid = parent.gid;
    }
    change_attributes(caller, &mut inode, &Changes { mode: None, umask: 0, acl: None, ..*wanted }, now)?;
    inode.mode =
        if inode.is_directory() { mode & !SET_GID | if inherits_group { SET_GID } else { 0 } } else { mode };
    match &wanted.acl {
        _ if matches!(inode.body, Body::Symlink(_)) => {}
        Some(entries) => set_acl(&mut inode, entries)?,
        None => inherit(&mut inode, &parent, asked),
    }
    if !inode.is_directory()
        && (mode | inode.mode) & GROUP_EXECUTE != 0
        && !caller.is_root()
        && !caller.is_in(inode.gid)
    {
        inode.mode &= !SET_GID;
    }
    txn.insert_inode(inode)?;
    attach(txn, directory, name, id, None)?;
    Ok((id, note_entries_changed(txn, directory, now)?))
}

/// Gives a file that is no directory a further name, which has passed [`check_new_name`].
pub fn link(
    txn: &mut Txn,
    directory: FileId,
    name: &Name,
    file: FileId,
    now: Timestamp,
) -> Result<DirectoryChange, FsError> {
    let inode = txn.inode_mut(file)?;
    match inode.links {
        0 => return Err(FsError::NotFound),
        LINKS_MAX.. => return Err(FsError::TooManyLinks),
        _ => inode.links += 1,
    }
    inode.note_change(now);
    attach(txn, directory, name, file, None)?;
    note_entries_changed(txn, directory, now)
}
