//! chmod, chown and utimes.

use super::permission::{GROUP_EXECUTE, SET_GID, SET_UID};
use super::{Body, Caller, Inode, Permission};
use crate::layout::Timestamp;
use crate::mds::error::FsError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NewTime {
    Now,
    At(Timestamp),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub accessed: Option<NewTime>,
    pub modified: Option<NewTime>,
}

/// What a change of owner or contents does to a program that runs with another's rights.
pub fn drop_privileges(inode: &mut Inode) {
    inode.mode &= !(SET_UID | if inode.mode & GROUP_EXECUTE != 0 { SET_GID } else { 0 });
}

fn check(caller: &Caller, inode: &Inode, changes: &Changes) -> Result<(), FsError> {
    let times = [changes.accessed, changes.modified];
    let needs_owner = changes.mode.is_some()
        || changes.uid.is_some()
        || changes.gid.is_some()
        || times.iter().any(|time| matches!(time, Some(NewTime::At(_))));
    let needs_root = changes.uid.is_some_and(|uid| uid != inode.uid)
        || changes.gid.is_some_and(|gid| gid != inode.gid && !caller.is_in(gid));
    if needs_owner && !caller.controls(inode) || needs_root && !caller.is_root() {
        return Err(FsError::NotPermitted);
    }
    if times.contains(&Some(NewTime::Now)) && !caller.controls(inode) {
        caller.check(inode, Permission::WRITE)?;
    }
    Ok(())
}

pub fn change_attributes(
    caller: &Caller,
    inode: &mut Inode,
    changes: &Changes,
    now: Timestamp,
) -> Result<(), FsError> {
    if *changes == Changes::default() {
        return Ok(());
    }
    check(caller, inode, changes)?;
    inode.note_change(now);
    if (changes.uid.is_some() || changes.gid.is_some()) && !inode.is_folder() {
        drop_privileges(inode);
    }
    inode.uid = changes.uid.unwrap_or(inode.uid);
    inode.gid = changes.gid.unwrap_or(inode.gid);
    if let Some(mode) = changes.mode
        && !matches!(inode.body, Body::Symlink(_))
    {
        inode.mode = if caller.is_root() || caller.is_in(inode.gid) { mode } else { mode & !SET_GID };
    }
    let now = inode.changed;
    for (time, new) in [(&mut inode.accessed, changes.accessed), (&mut inode.modified, changes.modified)] {
        match new {
            Some(NewTime::Now) => *time = now,
            Some(NewTime::At(given)) => *time = given,
            None => {}
        }
    }
    Ok(())
}
