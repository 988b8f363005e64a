//! Extended attributes in Linux's `user.` namespace. Names are kept without that prefix.
//!
//! Each value is a row. One more row for each file lists its names, so that neither a listing nor a
//! check of the limits reads a value. The inode says whether there are any: other files pay nothing.

use bytes::Bytes;
use fanfs_layout::{FileId, Timestamp};
use fanfs_xdr::{List, xdr_struct};

use super::permission::STICKY;
use super::{Caller, Cookie, Inode, Permission};
use crate::error::FsError;
use crate::tables::{Key, Table, Tables};

/// Linux's `XATTR_NAME_MAX`, less the prefix.
const NAME_BYTES_MAX: usize = 255 - "user.".len();
/// Linux's `XATTR_SIZE_MAX`.
pub(super) const VALUE_BYTES_MAX: usize = 64 << 10;
/// For one file. However long the names, listxattr(2) can return them all in its 64 KiB.
pub(super) const XATTRS_MAX: usize = 255;
/// The values of one file together.
pub(super) const TOTAL_BYTES_MAX: usize = 1 << 20;

#[derive(Clone, Debug)]
pub struct XattrName(Bytes);

impl XattrName {
    pub fn new(bytes: Bytes) -> Result<Self, FsError> {
        match &bytes[..] {
            name if name.len() > NAME_BYTES_MAX => Err(FsError::NameTooLong),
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

xdr_struct! {
    pub struct XattrEntry {
        /// Rises along the list, so a listing can resume after it while other names come and go.
        pub cookie: Cookie,
        pub name: Bytes,
        value_bytes: u32,
    }
}

fn names_key(file: FileId) -> Key {
    Table::Xattr.key().number(file.0)
}

fn value_key(file: FileId, name: &[u8]) -> Key {
    names_key(file).bytes(name)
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

impl Tables {
    pub fn xattr(&mut self, caller: &Caller, inode: &Inode, name: &XattrName) -> Result<Bytes, FsError> {
        caller.check_read_xattrs(inode)?;
        let value = if inode.has_xattrs { self.get(&value_key(inode.id, &name.0))? } else { None };
        value.ok_or(FsError::NoXattr)
    }

    /// As on a local file system, the names are open to whoever can reach the file.
    pub fn xattr_names(&mut self, inode: &Inode) -> Result<Vec<XattrEntry>, FsError> {
        let names = if inode.has_xattrs { self.get(&names_key(inode.id))? } else { None };
        Ok(names.map_or(Vec::new(), |List::<_, XATTRS_MAX>(names)| names))
    }

    pub fn set_xattr(
        &mut self,
        caller: &Caller,
        inode: &mut Inode,
        (name, value): (&XattrName, &Bytes),
        expect: Expect,
        now: Timestamp,
    ) -> Result<(), FsError> {
        caller.check_write_xattrs(inode)?;
        if value.len() > VALUE_BYTES_MAX {
            return Err(FsError::XattrTooLarge);
        }
        let (mut names, value_bytes) = (self.xattr_names(inode)?, value.len() as u32);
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
        self.check_room()?;
        self.put(&value_key(inode.id, &name.0), value);
        self.put_xattr_names(inode, names, now);
        Ok(())
    }

    pub fn remove_xattr(
        &mut self,
        caller: &Caller,
        inode: &mut Inode,
        name: &XattrName,
        now: Timestamp,
    ) -> Result<(), FsError> {
        caller.check_write_xattrs(inode)?;
        let mut names = self.xattr_names(inode)?;
        names.remove(names.iter().position(|entry| entry.name == name.0).ok_or(FsError::NoXattr)?);
        self.delete(&value_key(inode.id, &name.0));
        self.put_xattr_names(inode, names, now);
        Ok(())
    }

    fn put_xattr_names(&mut self, inode: &mut Inode, names: Vec<XattrEntry>, now: Timestamp) {
        inode.has_xattrs = !names.is_empty();
        if inode.has_xattrs {
            self.put(&names_key(inode.id), &List::<_, XATTRS_MAX>(names));
        } else {
            self.delete(&names_key(inode.id));
        }
        inode.note_change(now);
        self.put_inode(inode);
    }

    pub(super) fn delete_xattrs(&mut self, inode: &Inode) -> Result<(), FsError> {
        if inode.has_xattrs {
            for entry in self.xattr_names(inode)? {
                self.delete(&value_key(inode.id, &entry.name));
            }
            self.delete(&names_key(inode.id));
        }
        Ok(())
    }
}
