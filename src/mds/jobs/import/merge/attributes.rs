//! Giving a file that has been moved in the permissions that its source has now.
//!
//! Such a file is not replaced, since that would send it back to a source that may be about to go. But those whom the
//! source has since shut out must not go on reading it here. Nor is a file replaced whose bytes are known to be the
//! same, so that it goes on sharing them with its snapshots.

use fanfs_control::import::{Item, Kind, Scanned};
use fanfs_rt::clock;

use super::{Merge, Place, has_bytes};
use crate::error::FsError;
use crate::jobs::import::items::{take_attributes, take_permissions, xattrs_of};
use crate::schema::{Inode, NameRecord, Print, Shape, Twin};

const OWNERS_BITS: u32 = 0o700;

impl Merge<'_, '_, '_> {
    /// Gives a file that is untouched here the source's attributes, and gives its new record. That is done if it can stay,
    /// and the source's has the same size and mtime.
    pub(super) fn follow_attributes(
        &mut self,
        (place, record): (&Place, &NameRecord),
        scanned @ Scanned { item, .. }: &Scanned,
        print: Print,
    ) -> Result<Option<NameRecord>, FsError> {
        let (file, ledger) = (record.file, self.ledger);
        let inode = self.tx.inode(file)?;
        let is_alike = item.kind == Kind::File { size: inode.size() } && item.modified == inode.modified;
        if !is_alike || !has_bytes(&inode) {
            return Ok(None);
        }
        let can_stay = if self.is_moved_in(place, &inode)? {
            self.is_same_file((place, record), &inode, scanned)?
        } else {
            self.is_restamped(&inode, record, scanned)?
        };
        if !can_stay {
            return Ok(None);
        }
        let mut followed = NameRecord { print, ..record.clone() };
        let mut wanted = Inode::clone(&inode);
        take_permissions(&mut wanted, item)?;
        if wanted == *inode && xattrs_of(self.tx, &inode)? == item.xattrs {
            // The run may have met another of its names first.
            return Ok(self.is_twin(&followed)?.then_some(followed));
        }
        take_attributes(self.tx, file, item)?;
        let version = self.tx.inode(file)?.version;
        if record.shape == Shape::Linked {
            self.forget_twin(record)?;
            self.tx.put(&ledger.twin(print), &Twin { file, baseline: record.baseline });
            self.tx.put(&ledger.excuse(file), &version);
        } else {
            followed.baseline = version;
        }
        // Its owner or its tags may have changed.
        self.review(&inode)?;
        Ok(Some(followed))
    }

    /// Shuts out of a file whom the source's does, and lets in nobody. The file stays although the source's may be another
    /// one, and so does its owner, since the bytes may be that user's alone.
    pub(super) fn narrow(&mut self, record: NameRecord, item: &Item) -> Result<NameRecord, FsError> {
        let inode = self.tx.inode(record.file)?;
        let mut theirs = Inode::clone(&inode);
        take_permissions(&mut theirs, item)?;
        let mode = match (&inode.acl, &theirs.acl) {
            _ if !matches!(item.kind, Kind::File { .. }) || theirs == *inode => return Ok(record),
            (None, None) if theirs.gid == inode.gid => inode.mode & (theirs.mode | OWNERS_BITS),
            _ => inode.mode & OWNERS_BITS,
        };
        if mode == inode.mode && inode.acl.is_none() {
            return Ok(record);
        }
        let inode = self.tx.inode_mut(record.file)?;
        inode.mode = mode;
        inode.acl = None;
        inode.note_change(clock::now());
        let version = inode.version;
        if record.shape == Shape::Linked {
            self.tx.put(&self.ledger.excuse(record.file), &version);
            return Ok(record);
        }
        Ok(NameRecord { baseline: version, ..record })
    }
}
