//! Telling an imported folder from the bare mount point that a NAS leaves behind, whose files would all seem gone.
//!
//! Each run notes which of the source's folders are mount points, and the inode number of its top. Later runs compare
//! with that before they change anything, and data servers before they call a file missing.

use std::collections::BTreeSet;

use bytes::{Buf, Bytes};
use fanfs_control::import::{MountIdentity, SourcePage};
use fanfs_control::{MountEvidence, Original, Source};
use fanfs_layout::FileId;

use super::ledger::{Job, Ledger, Record};
use super::merge::Place;
use crate::core::Core;
use crate::error::FsError;
use crate::tables::{Tables, unreadable};

pub const NO_MOUNT_POINT: &str = "it is no longer a mount point";
const IS_EMPTY: &str = "it has become empty, as a NAS is when not mounted";
const IS_ANOTHER: &str = "it is another folder than before, as when a NAS is not mounted";
pub const ACCEPT_EMPTY: &str = "if that is as it should be, add --accept-empty";

/// What the runs of one import have noted.
#[derive(Default)]
pub struct Mounts {
    top_inode: Option<u64>,
    /// Paths below the source. The empty one is its top.
    points: BTreeSet<Bytes>,
}

/// Whether `path` is `top` or lies below it. Every path lies below the empty one.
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

impl Tables {
    pub(super) fn mounts(&mut self, top: FileId) -> Result<Mounts, FsError> {
        let (ledger, mut points) = (Ledger(top), BTreeSet::new());
        let prefix = ledger.mounts_key();
        for (key, _) in self.store().scan(&prefix, &prefix, usize::MAX).map_err(unreadable)? {
            let origin = FileId((&key[prefix.len()..]).get_u64());
            points.extend(match self.get(&ledger.mount_path_key(origin))? {
                None => self.path_below(top, origin)?,
                path => path,
            });
        }
        Ok(Mounts { top_inode: self.get(&ledger.top_inode_key())?, points })
    }

    /// Release 0.1 noted no paths. A folder's path here is that in the source, unless it has been renamed.
    fn path_below(&mut self, top: FileId, folder: FileId) -> Result<Option<Bytes>, FsError> {
        if folder == top {
            return Ok(Some(Bytes::new()));
        }
        let Some((top, path)) = self.path_of(top)?.zip(self.path_of(folder)?) else { return Ok(None) };
        Ok(path.strip_prefix(&top[..]).and_then(|rest| rest.strip_prefix(b"/")).map(Bytes::copy_from_slice))
    }
}

impl Core {
    /// What a data server needs to tell that the file's folder is not mounted.
    pub fn mount_evidence(&mut self, original: &Original) -> Result<MountEvidence, FsError> {
        let Source::Directory(root) = &original.source else { return Ok(MountEvidence::default()) };
        if !self.import.mounts.contains_key(root) {
            let newest = self.tables.jobs()?.into_iter().rfind(|job| job.source == original.source);
            let mounts = newest.map(|job| self.tables.mounts(job.top)).transpose()?.unwrap_or_default();
            self.import.mounts.insert(root.clone(), mounts);
        }
        Ok(self.import.mounts[root].mount_evidence(&original.path))
    }

    /// Why the first page of a folder that an earlier run has seen may show a bare mount point.
    pub(super) fn doubt_mount(
        &mut self,
        job: &Job,
        (origin, page): (FileId, &SourcePage),
    ) -> Result<Option<String>, FsError> {
        let (ledger, MountIdentity { is_mount_point, inode, .. }) = (Ledger(job.top), page.mount_identity);
        let reason = if !is_mount_point && self.tables.get::<()>(&ledger.mount_key(origin))?.is_some() {
            NO_MOUNT_POINT
        } else if origin != job.top {
            return Ok(None);
        } else if page.entries.is_empty() && page.skipped.is_empty() && page.next.is_none() {
            IS_EMPTY
        } else if self.tables.get::<u64>(&ledger.top_inode_key())?.is_some_and(|known| known != inode)
            && !self.knows_a_file(job.top, page)?
        {
            IS_ANOTHER
        } else {
            return Ok(None);
        };
        Ok(Some(format!("{reason}; {ACCEPT_EMPTY}")))
    }

    /// Folders do not count, since a job that ran without the NAS may have made the same ones on its mount point.
    fn knows_a_file(&mut self, top: FileId, page: &SourcePage) -> Result<bool, FsError> {
        for entry in page.entries.iter().filter(|entry| !entry.item.is_directory()) {
            if self.tables.get::<Record>(&Ledger(top).record_key(top, &entry.name))?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn note_footing(
        &mut self,
        job: &Job,
        place: &Place,
        mount_identity: MountIdentity,
    ) -> Result<(), FsError> {
        let (ledger, Source::Directory(root)) = (Ledger(job.top), &job.source) else { return Ok(()) };
        let (key, path_key) = (ledger.mount_key(place.origin), ledger.mount_path_key(place.origin));
        if mount_identity.is_mount_point {
            self.tables.put(&key, &());
            self.tables.put(&path_key, &place.path);
        } else if self.tables.get::<()>(&key)?.is_some() {
            self.tables.delete(&key);
            self.tables.delete(&path_key);
        } else if !place.path.is_empty() {
            return Ok(());
        }
        if place.path.is_empty() {
            self.tables.put(&ledger.top_inode_key(), &mount_identity.inode);
        }
        self.import.mounts.remove(root);
        Ok(())
    }
}
