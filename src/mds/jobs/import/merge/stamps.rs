//! Keeping snapshots, clones and edited files readable when only the ctime of their source's file has changed.
//!
//! A `chmod` changes the ctime alone, and so does a rewrite after which the mtime is put back. Nothing but the bytes
//! tells them apart, and those were never read. So a new ctime is accepted only if something that can be seen
//! explains it: other attributes, another count of links, or another name. Once a change has gone unexplained, no
//! later one makes up for it.

use fanfs_control::import::{Item, Kind, Scanned, below};
use fanfs_control::{Original, Source, Stamp, Witness};
use fanfs_layout::{ObjectId, Timestamp};
use fanfs_xdr::Encoder;

use super::{Merge, Place, short_digest};
use crate::error::FsError;
use crate::objects::{dependents_of_file, segments};
use crate::schema::{Inode, NameRecord, OBJECTS, Object, Shape, Site, SourceFile};

/// What a run does about the objects that are read from a file with a new ctime.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Restamping {
    /// Nothing depended on the source when the run began.
    Needless,
    IfExplained,
    /// The admin vouches for every file whose size, inode number and mtime are as before.
    Always,
}

/// Gives a digest of the attributes that can explain a new ctime. Reading a file changes its atime and not its ctime.
fn attributes(item: &Item) -> u64 {
    short_digest(Encoder::of(&Item { accessed: Timestamp::default(), ..item.clone() }))
}

/// Says whether a new file has got the inode number of the one that `old` was taken from.
fn is_reborn(old: &Stamp, scanned: &Scanned) -> bool {
    matches!((old.witness(), scanned.born), (Some(Witness::Attributes { born: Some(then), .. }), Some(now)) if then != now)
}

fn unexplained(stamp: &Stamp) -> Witness {
    Witness::Unexplained(short_digest(Encoder::of(stamp)))
}

impl Merge<'_, '_, '_> {
    /// Gives the stamp that a new file's objects get.
    pub(super) fn stamp_to_keep(&self, Scanned { item, stamp, born, .. }: &Scanned) -> Stamp {
        match self.job.source {
            Source::Directory(_) => stamp.with(Witness::Attributes { digest: attributes(item), born: *born }),
            Source::Prefix(_) => stamp.clone(),
        }
    }

    /// Points all objects that were imported from this file at it as it is now, and says whether some were left
    /// behind. It comes before the merge of the name, and what it does is kept whatever becomes of that.
    pub fn restamp(&mut self, place: &Place, scanned: &Scanned) -> Result<bool, FsError> {
        let (source, stamp) = (&self.job.source, &scanned.stamp);
        let has_bytes = matches!(scanned.item.kind, Kind::File { size: 1.. });
        if self.restamping == Restamping::Needless || !has_bytes || !matches!(source, Source::Directory(_)) {
            return Ok(false);
        }
        let known = self.tx.get(&self.ledger.record(place.origin, &scanned.name))?;
        let (known, is_vouched_for) = (known.as_ref(), self.restamping == Restamping::Always);
        if !is_vouched_for && known.is_some_and(|record| record.print == self.print(scanned)) {
            return Ok(false);
        }
        let (path, mut has_left_any) = (below(&place.path, &scanned.name), false);
        let dependents = dependents_of_file(self.tx, source, SourceFile::of(source, &path, stamp))?;
        self.tx.preload(dependents.iter().map(|dependent| OBJECTS.at(dependent.object)))?;
        for dependent in dependents {
            let Some(object) = self.tx.find_object(dependent.object)? else { continue };
            let is_this_file = |it: &&Original| {
                stamp.identity().is_some()
                    && it.stamp.identity() == stamp.identity()
                    && (is_vouched_for || !is_reborn(&it.stamp, scanned))
            };
            let Some(old) = object.original().filter(is_this_file).cloned() else { continue };
            // Any of a file's several names will do, but a new one may have taken the place of the old.
            let is_renamed = old.path != path && (known.is_none() || scanned.item.links == 1);
            let is_current = old.stamp.bare() == *stamp;
            if is_current && !is_renamed {
                continue;
            }
            let is_same = is_current
                || is_vouched_for
                || self.is_explained((&object, &old), (place, scanned), known, is_renamed);
            let new = match old.stamp.witness() {
                _ if is_same => Original { path: path.clone(), stamp: self.stamp_to_keep(scanned), ..old },
                Some(Witness::Unexplained(_)) => old,
                _ => Original { stamp: old.stamp.with(unexplained(stamp)), ..old },
            };
            if object.original() != Some(&new) {
                self.set_original(object.id, new, is_same)?;
            }
            // The file that the run is about to replace does not count.
            has_left_any |=
                !is_same && (object.was_shared || known.is_none_or(|it| it.file != object.owner.file));
        }
        Ok(has_left_any)
    }

    /// Changes where an object is read from. If that `is_readable`, its failures so far are forgotten.
    fn set_original(
        &mut self,
        object: ObjectId,
        original: Original,
        is_readable: bool,
    ) -> Result<(), FsError> {
        if self.is_large() {
            // The next try goes on with the objects that are left.
            return Err(self.tx.commit_then_retry());
        }
        self.changed_objects += 1;
        self.tx.objects().update(object, |it| {
            if let Some(remote) = &mut it.object.remote {
                remote.site = Site::Source(original);
                remote.is_damaged &= !is_readable;
            }
        })?;
        if is_readable {
            let ongoing = self.tx.fs().objects();
            self.tx.on_commit(move || {
                ongoing.remotes().forget_failure(object);
                ongoing.claims().wake_mover();
            });
        }
        Ok(())
    }

    /// Says whether the file is read from the source's as that is now, and needs no other names for it.
    pub(super) fn is_restamped(
        &mut self,
        inode: &Inode,
        record: &NameRecord,
        scanned: &Scanned,
    ) -> Result<bool, FsError> {
        let is_current = |original: &Original| original.stamp.bare() == scanned.stamp;
        let segments = segments(self.tx, inode)?;
        Ok(matches!(self.job.source, Source::Directory(_))
            && (record.shape == Shape::Linked) == (scanned.item.links > 1)
            && segments.iter().all(|segment| segment.object.original().is_some_and(is_current)))
    }

    fn is_explained(
        &self,
        (object, old): (&Object, &Original),
        (place, scanned): (&Place, &Scanned),
        known: Option<&NameRecord>,
        is_renamed: bool,
    ) -> bool {
        let item = &scanned.item;
        match old.stamp.witness() {
            // The run may have met another name of the file before the one that was changed.
            Some(witness @ Witness::Unexplained(_)) => {
                is_renamed && item.links > 1 && !place.is_new && witness == unexplained(&scanned.stamp)
            }
            _ if is_renamed => true,
            Some(Witness::Attributes { digest, .. }) => digest != attributes(item),
            // Release 0.1 kept no witness, but its record tells whether more than the stamp differs. Its prints have
            // no ACL, so with one they differ whatever has happened.
            None => known.filter(|record| record.file == object.owner.file).is_some_and(|record| {
                item.acl.is_none()
                    && record.print != self.print(&Scanned { stamp: old.stamp.clone(), ..scanned.clone() })
                    || (record.shape == Shape::Linked) != (item.links > 1)
            }),
        }
    }
}
