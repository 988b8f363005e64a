//! Applying the rules to one file, and the events that call for it.

use bytes::Bytes;
use fanfs_layout::{FileId, Placement};

use super::Policies;
use super::lineage::{TAGS_BYTES_MAX, TAGS_NAME, tags_attribute};
use crate::error::FsError;
use crate::schema::Inode;
use crate::txn::Txn;

impl Policies {
    /// Applies the rules to a file, if that is what `id` is. Gives the placement that it is to take on, if that is new.
    /// A file that has just got its first name `is_new`, and may also get another stripe.
    pub fn review<'a>(
        &'a self,
        txn: &mut Txn<'a>,
        id: FileId,
        is_new: bool,
    ) -> Result<Option<Placement>, FsError> {
        let rules = self.in_force();
        let Some(inode) = txn
            .find_inode(id)?
            .filter(|inode| inode.file().is_ok_and(|file| !rules.leaves_alone(file, is_new)))
        else {
            return Ok(None);
        };
        let Some((ruling, used)) = rules.rule_on(txn, &inode)? else { return Ok(None) };
        let file = txn.file_mut(id)?;
        file.used = used;
        file.archived_idle_seconds = ruling.archived_idle_seconds;
        if is_new && file.segment_limit == 0 {
            file.stripe = ruling.settings.stripe;
        }
        let wanted = Some(ruling.settings.placement).filter(|wanted| *wanted != file.placement);
        if let Some(seconds) = ruling.next_idle_seconds {
            self.schedule(txn, id, seconds)?;
        }
        Ok(wanted)
    }

    /// Counts a write as a use, and says whether the file must be reviewed before it gets a segment that takes writes.
    pub fn note_writing(&self, txn: &mut Txn, id: FileId) -> Result<bool, FsError> {
        let inode = txn.inode_for_update(id)?;
        let (used, was_archived) = (self.new_use(inode.file()?), inode.file()?.archived_idle_seconds > 0);
        if used.is_none() && !was_archived {
            return Ok(false);
        }
        let file = txn.file_mut(id)?;
        file.used = used.unwrap_or(file.used);
        file.archived_idle_seconds = 0;
        Ok(true)
    }

    pub fn note_renamed<'a>(&'a self, txn: &mut Txn<'a>, inode: &Inode) {
        let rules = self.in_force();
        if !inode.is_directory() {
            txn.request_review(inode.id);
        // It may have moved from where a sweep has yet to come to where that has been.
        } else if rules.has_paths || rules.has_tags || self.pending_sweep().is_some() {
            self.queue_sweep(txn, inode.id);
        }
    }

    /// Notes that an extended attribute has been set or removed, and refuses tags that are too long.
    pub fn note_xattr_changed<'a>(
        &'a self,
        txn: &mut Txn<'a>,
        id: FileId,
        name: &Bytes,
    ) -> Result<(), FsError> {
        if name != TAGS_NAME {
            return Ok(());
        }
        let inode = txn.inode(id)?;
        if tags_attribute(txn, &inode)?.len() > TAGS_BYTES_MAX {
            return Err(FsError::XattrTooLarge);
        }
        if inode.is_directory() && self.in_force().has_tags {
            self.queue_sweep(txn, id);
        }
        txn.request_review(id);
        Ok(())
    }
}
