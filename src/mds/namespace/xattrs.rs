//! Extended attributes in Linux's `user.` namespace. Names are kept without that prefix.
//!
//! Each value is a row. One more row for each file lists its names, so that neither a listing nor a
//! check of the limits reads a value. The inode says whether there are any: other files pay nothing.

use std::fmt::Debug;

use bytes::Bytes;
use fanfs_layout::{FileId, Permission, Timestamp};
use fanfs_xdr::List;

use super::permission::{Caller, STICKY};
use crate::error::FsError;
use crate::schema::{Cookie, Inode, XATTR_NAMES, XATTR_VALUES, XATTRS_MAX, XattrEntry};
use crate::txn::Txn;

/// Linux's `XATTR_NAME_MAX`, less the prefix.
const XATTR_NAME_BYTES_MAX: usize = 255 - "user.".len();

/// Linux's `XATTR_SIZE_MAX`.
pub(super) const VALUE_BYTES_MAX: usize = 64 << 10;

/// The values of one file together.
pub(super) const TOTAL_BYTES_MAX: usize = 1 << 20;

#[derive(Clone, Debug)]
pub struct XattrName(Bytes);

impl XattrName {
    pub fn new(bytes: Bytes) -> Result<Self, FsError> {
        match &bytes[..] {
            name if name.len() > XATTR_NAME_BYTES_MAX => Err(FsError::NameTooLong),
            name if name.is_empty() || name.contains(&0) => Err(FsError::Invalid),
            _ => Ok(Self(bytes)),
        }
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }
}

/// What a write expects to find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expect {
    Anything,
    Absent,
    Present,
}

/// The rules of xattr(7): on other kinds of file the mode is about something else than their contents.
impl Caller {
    pub fn check_read_xattrs(&self, inode: &Inode) -> Result<(), FsError> {
        if !inode.is_directory() && inode.file().is_err() {
            return Err(FsError::NoXattr);
        }
        self.check(inode, Permission::READ)
    }

    pub fn check_write_xattrs(&self, inode: &Inode) -> Result<(), FsError> {
        let open_to_it = match inode.is_directory() {
            true => inode.mode & STICKY == 0 || self.controls(inode),
            false => inode.file().is_ok(),
        };
        if open_to_it { self.check(inode, Permission::WRITE) } else { Err(FsError::NotPermitted) }
    }
}

pub fn xattr(txn: &mut Txn, caller: &Caller, inode: &Inode, name: &XattrName) -> Result<Bytes, FsError> {
    caller.check_read_xattrs(inode)?;
    let value = if inode.has_xattrs { txn.get(&XATTR_VALUES.at((inode.id, &name.0)))? } else { None };
    value.ok_or(FsError::NoXattr)
}

/// Gives the names, which as on a local file system are open to whoever can reach the file.
pub fn xattr_names(txn: &mut Txn, inode: &Inode) -> Result<Vec<XattrEntry>, FsError> {
    let names = if inode.has_xattrs { txn.get(&XATTR_NAMES.at(inode.id))? } else { None };
    Ok(names.unwrap_or_default().0)
}

pub fn set_xattr(
    txn: &mut Txn,
    caller: &Caller,
    file: FileId,
    name: &XattrName,
    value: &Bytes,
    expect: Expect,
    now: Timestamp,
) -> Result<(), FsError> {
    let inode = txn.inode_for_update(file)?;
    caller.check_write_xattrs(&inode)?;
    if value.len() > VALUE_BYTES_MAX {
        return Err(FsError::XattrTooLarge);
    }
    let (mut names, value_bytes) = (xattr_names(txn, &inode)?, value.len() as u32);
    match (names.iter_mut().find(|entry| entry.name == name.0), expect) {
        (Some(_), Expect::Absent) => return Err(FsError::Exists),
        (None, Expect::Present) => return Err(FsError::NoXattr),
        (Some(entry), _) => entry.value_bytes = value_bytes,
        // The version is never 0, which starts a listing, and has risen by the next write.
        (None, _) => {
            names.push(XattrEntry { cookie: Cookie(inode.version), name: name.0.clone(), value_bytes })
        }
    }
    let total_bytes: usize = names.iter().map(|entry| entry.value_bytes as usize).sum();
    if names.len() > XATTRS_MAX || total_bytes > TOTAL_BYTES_MAX {
        return Err(FsError::NoSpace);
    }
    txn.check_room()?;
    txn.put(&XATTR_VALUES.at((file, &name.0)), value);
    set_names(txn, file, names, now)
}

pub fn remove_xattr(
    txn: &mut Txn,
    caller: &Caller,
    file: FileId,
    name: &XattrName,
    now: Timestamp,
) -> Result<(), FsError> {
    let inode = txn.inode_for_update(file)?;
    caller.check_write_xattrs(&inode)?;
    let mut names = xattr_names(txn, &inode)?;
    names.remove(names.iter().position(|entry| entry.name == name.0).ok_or(FsError::NoXattr)?);
    txn.delete(&XATTR_VALUES.at((file, &name.0)));
    set_names(txn, file, names, now)
}

fn set_names(txn: &mut Txn, file: FileId, names: Vec<XattrEntry>, now: Timestamp) -> Result<(), FsError> {
    let inode = txn.inode_mut(file)?;
    inode.has_xattrs = !names.is_empty();
    inode.note_change(now);
    txn.set(&XATTR_NAMES.at(file), Some(&List(names)).filter(|names| !names.is_empty()));
    Ok(())
}

/// Deletes the rows of a file's attributes, without a change of its inode.
pub fn delete_xattrs(txn: &mut Txn, file: FileId) -> Result<(), FsError> {
    let inode = txn.inode_for_update(file)?;
    if inode.has_xattrs {
        for entry in xattr_names(txn, &inode)? {
            txn.delete(&XATTR_VALUES.at((file, &entry.name)));
        }
        txn.delete(&XATTR_NAMES.at(file));
    }
    Ok(())
}
