//! The ACLs of what an export writes to a directory, in whichever form its file system holds them.

use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::Context;
use bytes::Bytes;
use fanfs_control::acl::nfs4;
use fanfs_control::acl::posix::{self, ACCESS_XATTR_NAME, DEFAULT_XATTR_NAME};
use fanfs_control::import::Item;
use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, fgetxattr, fremovexattr, fsetxattr, lgetxattr, lremovexattr, lsetxattr};
use rustix::io::Errno;

/// Linux's limit for the value of an extended attribute.
const VALUE_BYTES_MAX: usize = 64 << 10;

/// A file in the target.
pub enum Holder<'a> {
    Open(BorrowedFd<'a>),
    /// A file that is not opened, as a special one must not be, by a path whose last part is not followed.
    Named(Vec<u8>),
}

impl Holder<'_> {
    pub fn named(directory: BorrowedFd, name: &[u8]) -> Self {
        Self::Named([format!("/proc/self/fd/{}/", directory.as_raw_fd()).as_bytes(), name].concat())
    }

    pub fn get(&self, name: &str) -> Result<Option<Bytes>, Errno> {
        let mut value = Vec::with_capacity(VALUE_BYTES_MAX);
        let read = match self {
            Self::Open(file) => fgetxattr(file, name, spare_capacity(&mut value)),
            Self::Named(path) => lgetxattr(&path[..], name, spare_capacity(&mut value)),
        };
        match read {
            Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(None),
            read => read.map(|_| Some(value.into())),
        }
    }

    fn set(&self, name: &str, value: &[u8]) -> Result<(), Errno> {
        match self {
            Self::Open(file) => fsetxattr(file, name, value, XattrFlags::empty()),
            Self::Named(path) => lsetxattr(&path[..], name, value, XattrFlags::empty()),
        }
    }

    fn remove(&self, name: &str) -> Result<(), Errno> {
        match self {
            Self::Open(file) => fremovexattr(file, name),
            Self::Named(path) => lremovexattr(&path[..], name),
        }
    }

    /// Takes away what the file has inherited in the target, to which a chmod to `mode` would give effect.
    pub fn clear_acl(&self, item: &Item, mode: u32) -> anyhow::Result<()> {
        let clear = || {
            if self.get(nfs4::XATTR_NAME)?.is_some_and(nfs4::says_more_than_a_mode) {
                let plain = Item { mode, ..Item::bare(item.kind.clone(), item.modified) };
                self.set(nfs4::XATTR_NAME, &nfs4::encode(&plain))?;
            }
            for name in
                [ACCESS_XATTR_NAME].into_iter().chain(item.is_directory().then_some(DEFAULT_XATTR_NAME))
            {
                if self.get(name)?.is_some() {
                    self.remove(name)?;
                }
            }
            Ok::<_, Errno>(())
        };
        clear().context("cannot remove the ACL that it has from the target")
    }

    /// Sets the item's ACL, if it has one, over a mode that gives nobody more. Says what was lost of it.
    pub fn set_acl(&self, item: &Item) -> Option<String> {
        item.acl.as_ref()?;
        let set_posix = || {
            let posix::Lists { access, default, is_whole } = posix::Lists::of(item);
            self.set(ACCESS_XATTR_NAME, &access.encode())?;
            default
                .map_or(Ok(()), |default| self.set(DEFAULT_XATTR_NAME, &default.encode()))
                .map(|()| is_whole)
        };
        let is_whole = match self.set(nfs4::XATTR_NAME, &nfs4::encode(item)) {
            Err(Errno::OPNOTSUPP) => set_posix(),
            set => set.map(|()| true),
        };
        match is_whole {
            Ok(true) => None,
            Ok(false) => Some("a POSIX ACL cannot say all that its ACL does, so some get less".into()),
            Err(error) => {
                Some(format!("cannot set its ACL: {error}; its mode gives nobody more than the ACL did"))
            }
        }
    }
}
