//! New inodes, and new names for old ones.

use fanfs_layout::{FileId, Timestamp};
use fanfs_rt::clock;

use super::acl::{inherit, set_acl};
use super::permission::{GROUP_EXECUTE, SET_GID, STICKY};
use super::{Body, Caller, Changes, FolderChange, Inode, Name, change_attributes};
use crate::error::FsError;
use crate::quota::account_key;
use crate::tables::Tables;
use crate::volume::ROOT;

pub const LINKS_MAX: u32 = i32::MAX as u32;
/// Linux's `PATH_MAX`, less the NUL.
const SYMLINK_BYTES_MAX: usize = 4095;
/// For a creator who names no mode.
const DEFAULT_UMASK: u32 = 0o022;

pub(super) fn new_inode(id: FileId, owner: &Caller, mode: u32, mut body: Body, now: Timestamp) -> Inode {
    if let Body::File(file) = &mut body {
        file.used = clock::paced_now();
    }
    let links = if matches!(body, Body::Folder(_)) { 2 } else { 1 };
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
        home: None,
        last_folder: None,
        is_frozen: false,
        body,
    }
}

pub fn make_root(tables: &mut Tables, now: Timestamp) -> Result<(), FsError> {
    let id = tables.new_file_id()?;
    assert_eq!(id, ROOT, "the root is a volume's first file");
    tables.put_inode(&new_inode(id, &Caller::default(), STICKY | 0o777, Body::empty_folder(ROOT), now));
    Ok(())
}

fn check_new_name(
    tables: &mut Tables,
    caller: &Caller,
    folder: &Inode,
    name: &Name,
    body: &Body,
) -> Result<(), FsError> {
    if tables.look_up(caller, folder, name)?.is_some() {
        return Err(FsError::Exists);
    }
    caller.check_add_to(folder, matches!(body, Body::Folder(_)))?;
    tables.check_room()
}

pub fn create(
    tables: &mut Tables,
    caller: &Caller,
    mut folder: Inode,
    name: &Name,
    body: Body,
    wanted: &Changes,
    now: Timestamp,
) -> Result<(Inode, FolderChange), FsError> {
    check_new_name(tables, caller, &folder, name, &body)?;
    tables.check_name_fits(folder.id)?;
    let (asked, umask) = match &body {
        Body::Block(_) | Body::Character(_) if !caller.is_root() => return Err(FsError::NotPermitted),
        Body::Symlink(target) if target.is_empty() => return Err(FsError::Invalid),
        Body::Symlink(target) if target.len() > SYMLINK_BYTES_MAX => return Err(FsError::NameTooLong),
        Body::Symlink(_) => (0o777, 0),
        _ if let Some(mode) = wanted.mode => (mode, wanted.umask),
        Body::Folder(_) => (0o777, DEFAULT_UMASK),
        _ => (0o666, DEFAULT_UMASK),
    };
    let mode = asked & !umask;
    let mut inode = new_inode(tables.new_file_id()?, caller, mode, body, now);
    let inherits_group = folder.mode & SET_GID != 0;
    if inherits_group {
        inode.gid = folder.gid;
    }
    change_attributes(caller, &mut inode, &Changes { mode: None, umask: 0, acl: None, ..*wanted }, now)?;
    inode.mode = mode;
    if inode.is_directory() {
        tables.new_names.note_folder(inode.id);
        tables.note_unused(&account_key(inode.id));
        inode.mode = mode & !SET_GID | if inherits_group { SET_GID } else { 0 };
    }
    match &wanted.acl {
        _ if matches!(inode.body, Body::Symlink(_)) => {}
        Some(entries) => set_acl(&mut inode, entries)?,
        None => inherit(&mut inode, &folder, asked),
    }
    if !inode.is_directory()
        && (mode | inode.mode) & GROUP_EXECUTE != 0
        && !caller.is_root()
        && !caller.is_in(inode.gid)
    {
        inode.mode &= !SET_GID;
    }
    tables.attach(&mut folder, name, &mut inode, None)?;
    tables.put_new_inode(&inode);
    Ok((inode, tables.put_folder(&mut folder, now)))
}

pub fn link(
    tables: &mut Tables,
    caller: &Caller,
    mut folder: Inode,
    name: &Name,
    mut inode: Inode,
    now: Timestamp,
) -> Result<FolderChange, FsError> {
    if inode.is_directory() {
        return Err(FsError::IsFolder);
    }
    check_new_name(tables, caller, &folder, name, &inode.body)?;
    tables.check_not_paused(&folder)?;
    tables.check_arrival(&inode, None, folder.id, None)?;
    match inode.links {
        0 => return Err(FsError::NotFound),
        LINKS_MAX.. => return Err(FsError::TooManyLinks),
        _ => inode.links += 1,
    }
    inode.note_change(now);
    tables.attach(&mut folder, name, &mut inode, None)?;
    tables.put_inode(&inode);
    Ok(tables.put_folder(&mut folder, now))
}
