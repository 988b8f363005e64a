//! Applying the rules to one file, and the events that call for it.

use bytes::Bytes;
use fanfs_layout::{FileFacts, FileId, Ruling, Timestamp};
use fanfs_rt::clock;

use super::RuleSet;
use super::idle::idle_seconds;
use super::lineage::{Lineage, TAGS_BYTES_MAX, TAGS_NAME};
use crate::core::Core;
use crate::data::{Object, Segment, SegmentRow, segment_key};
use crate::error::FsError;
use crate::namespace::{Inode, Unlinked};

pub(super) fn facts(inode: &Inode, now: Timestamp) -> Result<FileFacts, FsError> {
    let file = inode.file()?;
    let idle_seconds = idle_seconds(file, now).max(file.archived_idle_seconds);
    Ok(FileFacts { size: file.size, uid: inode.uid, gid: inode.gid, idle_seconds })
}

impl Core {
    /// `None` for a file without a path, which stays as it is. It may bring the time of last use forward.
    pub(super) fn rule_on(&mut self, rules: &RuleSet, inode: &mut Inode) -> Result<Option<Ruling>, FsError> {
        if rules.is_uniform {
            return Ok(inode
                .home
                .as_ref()
                .map(|_| Ruling { settings: rules.defaults.clone(), ..Ruling::default() }));
        }
        let lineage = match rules.has_paths || rules.has_tags {
            true => self.tables.lineage(inode, rules.has_tags)?,
            false => inode.home.as_ref().map(|home| Lineage::of_name(home.name.clone())),
        };
        let Some(lineage) = lineage else { return Ok(None) };
        let now = clock::paced_now();
        let own = facts(inode, now)?;
        let ruling = Ruling::of(&rules.rules, &lineage.subject(Some(own)));
        let is_idle = rules.shortest_idle_seconds.is_some_and(|shortest| own.idle_seconds >= shortest);
        if is_idle && ruling.settings.placement != inode.file()?.placement && self.share_last_use(inode)? {
            return Ok(Some(Ruling::of(&rules.rules, &lineage.subject(Some(facts(inode, now)?)))));
        }
        Ok(Some(ruling))
    }

    /// Says whether the caller must store the inode. It may store the file's objects.
    pub(super) fn apply_rules(&mut self, inode: &mut Inode, is_new: bool) -> Result<bool, FsError> {
        if self.policy.in_force.leaves_alone(inode.file()?, is_new) {
            return Ok(false);
        }
        let before = inode.file()?.clone();
        let Some(ruling) = self.rule_on(&self.policy.in_force.clone(), inode)? else { return Ok(false) };
        let (file, wanted) = (inode.file_mut()?, ruling.settings.placement);
        file.archived_idle_seconds = ruling.archived_idle_seconds;
        if is_new && file.segment_limit == 0 {
            file.stripe = ruling.settings.stripe;
        }
        if file.placement != wanted {
            for Segment { mut object, .. } in self.tables.segments(inode)? {
                if !(inode.is_frozen && self.is_with_its_maker(&object)?) {
                    self.want(&mut object, &wanted)?;
                    self.mover.wake();
                }
            }
            inode.file_mut()?.placement = wanted;
        }
        if let Some(seconds) = ruling.next_idle_seconds {
            self.schedule(inode, seconds)?;
        }
        Ok(*inode.file()? != before)
    }

    /// Then that file decides where the object goes, and its snapshots do not.
    pub(super) fn is_with_its_maker(&mut self, object: &Object) -> Result<bool, FsError> {
        let row: Option<SegmentRow> = self.tables.get(&segment_key(object.home.file, object.home.segment))?;
        Ok(object.is_shared() && row.is_some_and(|row| row.object == object.id))
    }

    /// For a file that has just got its first name. Says whether the caller must store the inode.
    pub fn review_new_file(&mut self, inode: &mut Inode) -> Result<bool, FsError> {
        // A copy of another file's record has no row of its own yet.
        let was_due = inode.file_mut()?.due.take().is_some();
        Ok(self.apply_rules(inode, true)? || was_due)
    }

    /// Before a file gets a segment that takes writes. `inode` must hold no unsaved change, and the caller
    /// none of its objects.
    pub fn note_writing(&mut self, inode: &mut Inode) -> Result<(), FsError> {
        let was_archived = std::mem::take(&mut inode.file_mut()?.archived_idle_seconds) > 0;
        if self.touch(inode.file_mut()?) || was_archived {
            self.apply_rules(inode, false)?;
            self.tables.put_inode(inode);
        }
        Ok(())
    }

    /// The file has been sealed, or its contents set in another way. The caller must hold none of its objects,
    /// and stores the inode.
    pub fn note_file_changed(&mut self, inode: &mut Inode) -> Result<(), FsError> {
        let file = inode.file_mut()?;
        (file.used, file.archived_idle_seconds) = (clock::paced_now(), 0);
        self.apply_rules(inode, false).map(drop)
    }

    /// For a stored inode of any kind whose name or owner has changed.
    pub fn review_inode(&mut self, mut inode: Inode) -> Result<(), FsError> {
        if inode.file().is_ok() && self.apply_rules(&mut inode, false)? {
            self.tables.put_inode(&inode);
        }
        Ok(())
    }

    pub fn review(&mut self, file: FileId) -> Result<(), FsError> {
        let inode = self.tables.inode(file)?;
        self.review_inode(inode)
    }

    /// If the file has other names, one of those may decide now.
    pub fn dispose_and_review(&mut self, unlinked: Unlinked) -> Result<(), FsError> {
        let survivor = (unlinked.0.links > 0).then_some(unlinked.0.id);
        self.dispose(unlinked)?;
        survivor.map_or(Ok(()), |file| self.review(file))
    }

    pub fn review_renamed(&mut self, inode: Inode) -> Result<(), FsError> {
        let RuleSet { has_paths, has_tags, .. } = *self.policy.in_force;
        // It may have moved from where a sweep has yet to come to where that has been.
        if inode.is_directory() && (has_paths || has_tags || self.policy.sweep_from.is_some()) {
            self.queue_review(inode.id);
        }
        self.review_inode(inode)
    }

    /// An extended attribute of a stored inode has been set or removed.
    pub fn note_xattr_changed(&mut self, inode: Inode, name: &Bytes) -> Result<(), FsError> {
        if name != TAGS_NAME {
            return Ok(());
        }
        if self.tables.tags_attribute(&inode)?.len() > TAGS_BYTES_MAX {
            return Err(FsError::XattrTooLarge);
        }
        if inode.is_directory() && self.policy.in_force.has_tags {
            self.queue_review(inode.id);
        }
        self.review_inode(inode)
    }
}
