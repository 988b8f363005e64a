//! Moving a name, perhaps over another, in one step.

use std::sync::Arc;

use fanfs_layout::{FileId, Permission, Timestamp};

use super::ancestors::{Depths, descends_from};
use super::directory::{DirectoryChange, Name, attach, detach, look_up, note_entries_changed};
use super::permission::Caller;
use super::remove::unlink;
use crate::error::FsError;
use crate::schema::{Body, Entry, Inode};
use crate::txn::{Lock, Mode, Txn};

/// A name in a directory.
#[derive(Clone, Copy)]
pub struct NameIn<'a> {
    pub directory: FileId,
    pub name: &'a Name,
}

/// A rename that POSIX's permissions allow, and that has not been made yet.
pub struct Rename<'a> {
    from: NameIn<'a>,
    to: NameIn<'a>,
    entry: Entry,
    existing: Option<Entry>,
    pub moved: Arc<Inode>,
    pub replaced: Option<Arc<Inode>>,
}

impl<'a> Rename<'a> {
    /// Gives `None` if both names are of one file, and so nothing is to be done.
    pub fn check(
        txn: &mut Txn,
        depths: &Depths,
        caller: &Caller,
        from: NameIn<'a>,
        to: NameIn<'a>,
    ) -> Result<Option<Self>, FsError> {
        let (source, target) = (txn.inode_for_update(from.directory)?, txn.inode_for_update(to.directory)?);
        target.directory()?;
        let entry = look_up(txn, caller, &source, from.name)?.ok_or(FsError::NotFound)?;
        let existing = look_up(txn, caller, &target, to.name)?;
        if existing.as_ref().is_some_and(|existing| existing.file == entry.file) {
            return Ok(None);
        }
        let moved = txn.inode_for_update(entry.file)?;
        caller.check_remove_from(&source, &moved)?;
        caller.check_add_to(&target, moved.is_directory())?;
        if let Body::Directory(body) = moved.body {
            txn.lock(Lock::Tree, Mode::Exclusive)?;
            if source.id != target.id {
                // This comes first, since it bounds the walk that follows.
                depths.check_room_below(txn, target.id)?;
                if target.id == moved.id || body.entries > 0 && descends_from(txn, target.id, moved.id)? {
                    return Err(FsError::Invalid);
                }
                // Its `..` changes.
                caller.check(&moved, Permission::WRITE)?;
            }
        }
        let replaced = existing.as_ref().map(|existing| txn.inode_for_update(existing.file)).transpose()?;
        if let Some(victim) = &replaced {
            caller.check_remove_from(&target, victim)?;
        }
        Ok(Some(Self { from, to, entry, existing, moved, replaced }))
    }

    /// Makes the rename, and gives the changes of the source and of the target.
    pub fn apply(&self, txn: &mut Txn, now: Timestamp) -> Result<[DirectoryChange; 2], FsError> {
        let (source, target) = (self.from.directory, self.to.directory);
        if let Some((existing, victim)) = self.existing.as_ref().zip(self.replaced.as_ref()) {
            match (self.moved.is_directory(), victim.is_directory()) {
                (true, false) => return Err(FsError::NotDirectory),
                (false, true) => return Err(FsError::IsDirectory),
                _ => unlink(txn, target, existing, now)?,
            }
        }
        if self.moved.is_directory() {
            txn.reshape_tree()?;
        }
        detach(txn, source, &self.entry)?;
        // With a fresh cookie, a program that renames each entry as it lists them would never finish.
        let cookie = self
            .existing
            .as_ref()
            .map(|existing| existing.cookie)
            .or((source == target).then_some(self.entry.cookie));
        attach(txn, target, self.to.name, self.moved.id, cookie)?;
        txn.inode_mut(self.moved.id)?.note_change(now);
        let of_target = note_entries_changed(txn, target, now)?;
        Ok([if source == target { of_target } else { note_entries_changed(txn, source, now)? }, of_target])
    }
}
