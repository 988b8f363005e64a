//! Who may do what to an inode.

use std::fmt::Debug;

use fanfs_layout::Permission;

use super::acl::verdict_of;
use crate::acl::Verdict;
use crate::error::FsError;
use crate::schema::Inode;

pub const SET_UID: u32 = 0o4000;
pub const SET_GID: u32 = 0o2000;
pub const STICKY: u32 = 0o1000;
pub const GROUP_EXECUTE: u32 = 0o010;
const ANY_EXECUTE: u32 = 0o111;

/// A user, after the export's squashing.
#[derive(Clone, Debug, Default)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl Caller {
    pub fn is_root(&self) -> bool {
        self.uid == 0
    }

    pub fn is_in(&self, gid: u32) -> bool {
        self.gid == gid || self.groups.contains(&gid)
    }

    pub fn controls(&self, inode: &Inode) -> bool {
        self.is_root() || self.uid == inode.uid
    }

    fn verdict(&self, inode: &Inode) -> Verdict {
        let mut verdict = Verdict::default();
        if self.is_root() {
            verdict.allowed = Permission::all();
            verdict.allowed.set(Permission::EXECUTE, inode.is_directory() || inode.mode & ANY_EXECUTE != 0);
        } else if let Some(acl) = &inode.acl {
            verdict = verdict_of(acl, self, inode);
        } else {
            let shift = match () {
                () if self.uid == inode.uid => 6,
                () if self.is_in(inode.gid) => 3,
                () => 0,
            };
            verdict.allowed = Permission::of_digit(inode.mode >> shift, inode.is_directory());
        }
        verdict
    }

    pub fn permissions(&self, inode: &Inode) -> Permission {
        self.verdict(inode).allowed
            | if self.controls(inode) { Permission::OWNERS } else { Permission::empty() }
    }

    pub fn check(&self, inode: &Inode, wanted: Permission) -> Result<(), FsError> {
        if self.permissions(inode).contains(wanted) { Ok(()) } else { Err(FsError::Denied) }
    }

    /// The client has to read a program to run it, so either permission will do.
    pub fn check_read_data(&self, inode: &Inode) -> Result<(), FsError> {
        self.check(inode, Permission::READ).or_else(|_| self.check(inode, Permission::EXECUTE))
    }

    pub fn check_add_to(&self, directory: &Inode, adds_directory: bool) -> Result<(), FsError> {
        if directory.is_read_only {
            return Err(FsError::ReadOnly);
        }
        self.check(
            directory,
            Permission::EXECUTE | if adds_directory { Permission::APPEND } else { Permission::WRITE },
        )
    }

    /// Whether the directory lets its entries go: if nothing is said about that, to those who may add files.
    pub fn may_delete_children(&self, directory: &Inode) -> bool {
        let Verdict { allowed, denied } = self.verdict(directory);
        allowed.contains(Permission::DELETE_CHILD)
            || allowed.contains(Permission::WRITE) && !denied.contains(Permission::DELETE_CHILD)
    }

    /// Checks that the caller may remove a name. The permission of either the directory or the file is enough (RFC 8881
    /// section 6.2.1.3.2).
    pub fn check_remove_from(&self, directory: &Inode, victim: &Inode) -> Result<(), FsError> {
        self.check(directory, Permission::EXECUTE)?;
        if victim.is_read_only {
            return Err(FsError::ReadOnly);
        }
        let Verdict { allowed, denied } = self.verdict(victim);
        if allowed.contains(Permission::DELETE) {
            return Ok(());
        }
        if denied.contains(Permission::DELETE) {
            self.check(directory, Permission::DELETE_CHILD)?;
        } else if !self.may_delete_children(directory) {
            return Err(FsError::Denied);
        }
        let protected = directory.mode & STICKY != 0 && !self.controls(directory) && !self.controls(victim);
        if protected { Err(FsError::NotPermitted) } else { Ok(()) }
    }
}
