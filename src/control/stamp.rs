//! What tells one version of an imported file from the next.

use bytes::BufMut;
use fanfs_layout::Timestamp;
use fanfs_xdr::{Xdr, xdr_union};
use rustix::fs::Statx;

use crate::Stamp;

/// The length of the first part of a file's stamp: its size, inode number and mtime.
const IDENTITY_BYTES: usize = 28;
/// The length of a file's stamp, which ends with its ctime. A witness may follow.
const FILE_STAMP_BYTES: usize = 40;

xdr_union! {
    /// What an import notes behind a file's stamp, to judge a later change of its ctime by.
    #[derive(Copy)]
    pub enum Witness {
        /// A digest of the file's attributes, and when its inode was made.
        Attributes { digest: u64, born: Option<Timestamp> } = 0,
        /// A digest of the first later stamp that no change of those explained.
        Unexplained(u64) = 1,
    }
}

impl Stamp {
    /// The stamp of a file. A rewrite can restore the size and mtime, but not the ctime. So that counts, although a
    /// chmod or a new hard link changes it too. The device does not, as it differs between the nodes that mount a NAS.
    pub fn of_file(status: &Statx) -> Self {
        let mut stamp = Vec::with_capacity(FILE_STAMP_BYTES);
        stamp.put_u64(status.stx_size);
        stamp.put_u64(status.stx_ino);
        for time in [status.stx_mtime, status.stx_ctime] {
            stamp.put_i64(time.tv_sec);
            stamp.put_u32(time.tv_nsec);
        }
        Self(stamp.into())
    }

    /// The part of a file's stamp that a change of the ctime alone leaves as it is.
    pub fn identity(&self) -> Option<&[u8]> {
        self.0.get(..IDENTITY_BYTES)
    }

    /// This file stamp without its witness.
    pub fn bare(&self) -> Self {
        Self(self.0.slice(..self.0.len().min(FILE_STAMP_BYTES)))
    }

    pub fn witness(&self) -> Option<Witness> {
        Witness::from_bytes(self.0.slice(self.0.len().min(FILE_STAMP_BYTES)..)).ok()
    }

    /// This file stamp with `witness` in the place of any other.
    pub fn with(&self, witness: Witness) -> Self {
        Self([self.bare().0, witness.to_bytes()].concat().into())
    }

    /// An object's stamp, or `None` if its ETag is empty. Some servers leave out the quotes in listings.
    pub fn of_entity_tag(size: u64, tag: &str) -> Option<Self> {
        let tag = tag.trim_matches('"');
        (!tag.is_empty()).then(|| Self([&size.to_be_bytes(), tag.as_bytes()].concat().into()))
    }

    /// The value for `If-Match`, if this is an object's stamp.
    pub fn entity_tag(&self) -> Option<String> {
        let tag = str::from_utf8(self.0.get(size_of::<u64>()..)?).ok()?;
        tag.bytes().all(|byte| byte.is_ascii_graphic()).then(|| format!("\"{tag}\""))
    }
}
