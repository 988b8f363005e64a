//! chmod, chown, utimes and the setting of an ACL.

use std::fmt::Debug;

use fanfs_layout::{AclEntry, Permission, Timestamp};

use super::acl::{apply_mode, set_acl};
use super::permission::{Caller, GROUP_EXECUTE, SET_GID, SET_UID};
use crate::error::FsError;
use crate::schema::{Body, Inode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NewTime {
    Now,
    At(Timestamp),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    pub mode: Option<u32>,
    /// Bits to take from `mode`, unless a new inode inherits an ACL.
    pub umask: u32,
    /// Applied after the mode (RFC 8881 section 6.4.1.3).
    pub acl: Option<Vec<AclEntry>>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub accessed: Option<NewTime>,
    pub modified: Option<NewTime>,
}

/// Clears the set-id bits, as a change of owner or contents must.
pub fn drop_privileges(inode: &mut Inode) {
    inode.mode &= !(SET_UID | if inode.mode & GROUP_EXECUTE != 0 { SET_GID } else { 0 });
}

fn check(caller: &Caller, inode: &Inode, changes: &Changes) -> Result<(), FsError> {
    let times = [changes.accessed, changes.modified];
    let (held, is_owner) = (caller.permissions(inode), caller.controls(inode));
    let mut needed = Permission::empty();
    needed.set(Permission::WRITE_ACL, changes.mode.is_some() || changes.acl.is_some());
    needed.set(Permission::WRITE_OWNER, !is_owner && changes.uid.or(changes.gid).is_some());
    needed.set(Permission::WRITE_TIMES, times.iter().any(|time| matches!(time, Some(NewTime::At(_)))));
    // An ACL must not let anyone make a program that runs with another's rights, or give a file away.
    let needs_owner = changes.mode.is_some_and(|mode| mode & !inode.mode & (SET_UID | SET_GID) != 0);
    let needs_root = changes.uid.is_some_and(|uid| uid != inode.uid && uid != caller.uid)
        || changes.gid.is_some_and(|gid| gid != inode.gid && !caller.is_in(gid));
    if !held.contains(needed) || needs_owner && !is_owner || needs_root && !caller.is_root() {
        return Err(FsError::NotPermitted);
    }
    if times.contains(&Some(NewTime::Now)) && !held.contains(Permission::WRITE_TIMES) {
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
    if (changes.uid.is_some() || changes.gid.is_some()) && !inode.is_directory() {
        drop_privileges(inode);
    }
    inode.uid = changes.uid.unwrap_or(inode.uid);
    inode.gid = changes.gid.unwrap_or(inode.gid);
    if !matches!(inode.body, Body::Symlink(_)) {
        if let Some(mode) = changes.mode {
            apply_mode(inode, mode & !changes.umask);
        }
        if let Some(entries) = &changes.acl {
            set_acl(inode, entries)?;
        }
        if (changes.mode.is_some() || changes.acl.is_some()) && !caller.is_root() && !caller.is_in(inode.gid)
        {
            inode.mode &= !SET_GID;
        }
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
