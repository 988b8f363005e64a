//! The id of an export, which every file handle carries.

use std::fmt::Debug;

use bytes::Buf;
use fanfs_layout::NamespacePath;

/// Where the id lies in a file handle: behind the format and the file's id.
const OFFSET_IN_HANDLE: usize = 9;

/// A digest of an export's path, so that handles survive any edit of the configuration that keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExportId(pub u64);

impl ExportId {
    /// The id of the pseudo file system above the exports (RFC 8881 section 7.3).
    pub const PSEUDO: Self = Self(0);

    pub fn of(path: &NamespacePath) -> Self {
        let digest = blake3::hash(&path.names().join(&b'/'));
        Self(Buf::get_u64(&mut &digest.as_bytes()[..]) | 1)
    }

    /// Gives the export that one of this server's handles names.
    pub fn in_handle(handle: &[u8]) -> Self {
        Self((&handle[OFFSET_IN_HANDLE..]).get_u64())
    }
}
