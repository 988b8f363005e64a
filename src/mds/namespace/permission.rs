//! Who may do what to an inode.

use super::Inode;
use crate::mds::error::FsError;

pub const SET_UID: u32 = 0o4000;
pub const SET_GID: u32 = 0o2000;
pub const STICKY: u32 = 0o1000;
pub const GROUP_EXECUTE: u32 = 0o010;
const ANY_EXECUTE: u32 = 0o111;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Permission: u32 {
        const READ = 4;
        const WRITE = 2;
        const EXECUTE = 1;
    }
}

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

    pub fn permissions(&self, inode: &Inode) -> Permission {
        if self.is_root() {
            let runs = inode.is_folder() || inode.mode & ANY_EXECUTE != 0;
            return if runs { Permission::all() } else { Permission::READ | Permission::WRITE };
        }
        let shift = match () {
            () if self.uid == inode.uid => 6,
            () if self.is_in(inode.gid) => 3,
            () => 0,
        };
        Permission::from_bits_truncate(inode.mode >> shift)
    }

    pub fn check(&self, inode: &Inode, wanted: Permission) -> Result<(), FsError> {
        if self.permissions(inode).contains(wanted) { Ok(()) } else { Err(FsError::Denied) }
    }

    /// The client has to read a program to run it, so either permission will do.
    pub fn check_read_data(&self, inode: &Inode) -> Result<(), FsError> {
        self.check(inode, Permission::READ).or_else(|_| self.check(inode, Permission::EXECUTE))
    }

    pub fn check_add_to(&self, folder: &Inode) -> Result<(), FsError> {
        self.check(folder, Permission::WRITE | Permission::EXECUTE)
    }

    pub fn check_remove_from(&self, folder: &Inode, victim: &Inode) -> Result<(), FsError> {
        self.check(folder, Permission::WRITE | Permission::EXECUTE)?;
        let protected = folder.mode & STICKY != 0 && !self.controls(folder) && !self.controls(victim);
        if protected { Err(FsError::NotPermitted) } else { Ok(()) }
    }
}
