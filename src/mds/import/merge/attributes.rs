//! Giving a file that has been moved in the permissions that its source has now.
//!
//! Such a file is not replaced, since that would send it back to a source that may be about to go. But those whom the
//! source has since shut out must not go on reading it here. Nor is a file replaced whose bytes are known to be the
//! same, so that it goes on sharing them with its snapshots.

use fanfs_control::import::{Item, Kind, Scanned};
use fanfs_rt::clock;

use super::{Merge, Place, has_bytes};
use crate::error::FsError;
use crate::import::ledger::{Print, Record, Shape, Twin};
use crate::namespace::{self, Inode};

const OWNERS_BITS: u32 = 0o700;

impl Inode {
    /// No ACL stays but the source's, not even an inherited one: it could let in someone whom the source keeps out.
    pub(super) fn take_permissions(&mut self, item: &Item) -> Result<(), FsError> {
        (self.mode, self.uid, self.gid, self.acl) =
            (item.mode & 0o7777, item.owner.uid, item.owner.gid, None);
        item.acl.as_ref().map_or(Ok(()), |entries| namespace::set_acl(self, entries))
    }
}

impl Merge<'_> {
    /// For a file that is untouched here. Gives its new record, if it can stay and the source's has the same size
    /// and mtime, but other attributes.
    pub(super) fn follow_attributes(
        &mut self,
        (place, record): (&Place, &Record),
        scanned @ Scanned { item, .. }: &Scanned,
        print: Print,
    ) -> Result<Option<Record>, FsError> {
        let (mut inode, ledger) = (self.core.tables.inode(record.file)?, self.ledger());
        let is_alike = item.kind == Kind::File { size: inode.size() } && item.modified == inode.modified;
        if !is_alike || !has_bytes(&inode) {
            return Ok(None);
        }
        let can_stay = match self.is_moved_in(place, &inode)? {
            true => self.is_same_file((place, record), &inode, scanned)?,
            false => self.is_restamped(&inode, record, scanned)?,
        };
        if !can_stay {
            return Ok(None);
        }
        let mut followed = Record { print, ..record.clone() };
        let mut wanted = inode.clone();
        wanted.take_permissions(item)?;
        if wanted == inode && self.core.xattrs_of(&inode)? == item.xattrs {
            // The run may have met another of its names first.
            return Ok(self.is_twin(&followed)?.then_some(followed));
        }
        self.set_attributes(&mut inode, item)?;
        inode.modified = item.modified;
        self.core.tables.put_inode(&inode);
        if record.shape == Shape::Linked {
            self.forget_twin(record)?;
            self.core
                .tables
                .put(&ledger.twin_key(print), &Twin { file: inode.id, baseline: record.baseline });
            self.core.tables.put(&ledger.excuse_key(inode.id), &inode.version);
        } else {
            followed.baseline = inode.version;
        }
        // Its owner or its tags may have changed.
        self.core.review_inode(inode).map(|()| Some(followed))
    }

    /// For a file that stays although the source's may be another one: shuts out whom that does, and lets in nobody.
    /// Its owner stays, since the bytes may be that user's alone.
    pub(super) fn narrow(&mut self, record: Record, item: &Item) -> Result<Record, FsError> {
        let mut inode = self.core.tables.inode(record.file)?;
        let mut theirs = inode.clone();
        theirs.take_permissions(item)?;
        let mode = match (&inode.acl, &theirs.acl) {
            _ if !matches!(item.kind, Kind::File { .. }) || theirs == inode => return Ok(record),
            (None, None) if theirs.gid == inode.gid => inode.mode & (theirs.mode | OWNERS_BITS),
            _ => inode.mode & OWNERS_BITS,
        };
        if mode == inode.mode && inode.acl.is_none() {
            return Ok(record);
        }
        (inode.mode, inode.acl) = (mode, None);
        inode.note_change(clock::now());
        self.core.tables.put_inode(&inode);
        if record.shape == Shape::Linked {
            self.core.tables.put(&self.ledger().excuse_key(inode.id), &inode.version);
            return Ok(record);
        }
        Ok(Record { baseline: inode.version, ..record })
    }
}
