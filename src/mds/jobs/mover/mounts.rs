//! Telling an imported directory from the bare mount point that a NAS leaves behind, whose files would all seem gone.
//!
//! Each run notes which of the source's directories are mount points, and the inode number of its top. Later runs compare
//! with that before they change anything, and data servers before they call a file missing.

use std::collections::BTreeSet;

use bytes::Bytes;
use fanfs_control::{MountEvidence, Original, Source};
use fanfs_layout::FileId;

use crate::error::FsError;
use crate::namespace::path_of;
use crate::schema::{IMPORTS, Ledger};
use crate::txn::Txn;

/// What the runs of one import have noted.
#[derive(Default)]
pub struct Mounts {
    top_inode: Option<u64>,
    /// The mount points, as paths below the source. The empty one is its top.
    points: BTreeSet<Bytes>,
}

/// Says whether `path` is `top` or lies below it. Every path lies below the empty one.
pub fn is_within(path: &[u8], top: &[u8]) -> bool {
    let top = top.strip_suffix(b"/").unwrap_or(top);
    top.is_empty() || path.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest.starts_with(b"/"))
}

impl Mounts {
    pub fn is_point(&self, path: &[u8]) -> bool {
        self.points.contains(path)
    }

    pub fn has_point_within(&self, top: &[u8]) -> bool {
        self.points.iter().any(|point| is_within(point, top))
    }

    fn mount_evidence(&self, path: &[u8]) -> MountEvidence {
        // The top's inode number says more than that it is a mount point, and also holds on the NAS itself.
        let matters =
            |point: &&Bytes| !(point.is_empty() && self.top_inode.is_some()) && is_within(path, point);
        MountEvidence {
            top_inode: self.top_inode,
            mount_point: self.points.iter().rev().find(matters).cloned(),
        }
    }
}

/// Gives what has been noted for the import into the directory `top`.
pub fn mounts(txn: &mut Txn, top: FileId) -> Result<Mounts, FsError> {
    let (ledger, mut points) = (Ledger(top), BTreeSet::new());
    let rows = txn.scan_values(&ledger.mount_points(), usize::MAX)?;
    let origins: Vec<_> = rows.iter().map(|(row, _)| Ledger::origin_of(row)).collect();
    txn.preload(origins.iter().map(|&origin| ledger.mount_path(origin)))?;
    for origin in origins {
        points.extend(match txn.get(&ledger.mount_path(origin))? {
            None => path_below(txn, top, origin)?,
            path => path,
        });
    }
    Ok(Mounts { top_inode: txn.get(&ledger.top_inode())?, points })
}

/// Stands in for a path, of which release 0.1 noted none. A directory's path here is that in the source, unless it has
/// been renamed.
fn path_below(txn: &mut Txn, top: FileId, directory: FileId) -> Result<Option<Bytes>, FsError> {
    if directory == top {
        return Ok(Some(Bytes::new()));
    }
    let Some((top, path)) = path_of(txn, top)?.zip(path_of(txn, directory)?) else { return Ok(None) };
    Ok(path.strip_prefix(&top[..]).and_then(|rest| rest.strip_prefix(b"/")).map(Bytes::copy_from_slice))
}

/// Gives what a data server needs to tell that the file's directory is not mounted.
pub fn mount_evidence(txn: &mut Txn, original: &Original) -> Result<MountEvidence, FsError> {
    let Source::Directory(_) = &original.source else { return Ok(MountEvidence::default()) };
    let newest = txn.scan_all(&IMPORTS.all())?.into_iter().rfind(|job| job.source == original.source);
    let mounts = newest.map(|job| mounts(txn, job.top)).transpose()?.unwrap_or_default();
    Ok(mounts.mount_evidence(&original.path))
}
