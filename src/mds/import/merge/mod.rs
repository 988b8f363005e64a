//! What becomes of one name, given the source as it is now, the ledger, and the namespace.
//!
//! A file that has changed in the source is replaced by a new inode, as `rsync` would do it. Whoever has the old
//! one open gets its bytes or an error, and no client's cache ever holds a mix of the two.
//!
//! Each function waits, if it must, before it changes anything.

mod attributes;
mod identity;
mod inodes;
mod stamps;

use bytes::Bytes;
use fanfs_control::Source;
use fanfs_control::import::{Kind, Scanned, below};
use fanfs_layout::{FileId, Rule, Timestamp};
use fanfs_rt::clock;
use fanfs_xdr::Encoder;

pub use self::stamps::Restamping;
use super::ledger::{Job, Ledger, Print, Record, Shape, Twin};
use crate::core::Core;
use crate::data::{Segment, Site};
use crate::error::FsError;
use crate::namespace::{Inode, Name};
use crate::state::Use;

/// A folder of the source, and its counterpart here, which may be gone.
#[derive(Clone)]
pub struct Place {
    pub path: Bytes,
    pub origin: FileId,
    pub folder: FileId,
    /// This run has made it, so the ledger has nothing from before.
    pub is_new: bool,
    /// The source's. While the folder has this mtime, the import's own changes keep it.
    pub modified: Timestamp,
}

impl Place {
    pub fn of(record: &Record, path: Bytes, is_new: bool) -> Option<Self> {
        let Shape::Folder { origin, modified } = record.shape else { return None };
        Some(Self { path, origin, folder: record.file, is_new, modified })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Added,
    Updated,
    Unchanged,
    Removed,
    /// The ledger alone has changed, if anything.
    Nothing,
    Conflict(&'static str),
    Kept(&'static str),
    /// The ledger has a folder where the source has none, or the reverse. That must go first.
    Displaces(Record),
}

pub struct Merge<'a> {
    pub core: &'a mut Core,
    pub job: &'a Job,
    pub restores: bool,
}

fn digest(parts: Encoder) -> [u8; 16] {
    xxhash_rust::xxh3::xxh3_128(&parts.into_bytes()).to_be_bytes()
}

fn has_bytes(inode: &Inode) -> bool {
    inode.file().is_ok_and(|body| body.size > 0)
}

impl Merge<'_> {
    fn ledger(&self) -> Ledger {
        Ledger(self.job.top)
    }

    /// A folder's times and link count follow its entries, and are left out.
    pub fn print(&self, Scanned { item, stamp, .. }: &Scanned) -> Print {
        let mut parts = Encoder::new();
        parts.put(&item.kind).put(&item.mode).put(&item.owner).put(&item.xattrs);
        if !item.is_directory() {
            parts.put(&item.modified).put(stamp).put(&self.job.source);
        }
        // Without an ACL, a file has the print that it had before ACLs were imported.
        if let Some(acl) = &item.acl {
            parts.put(acl);
        }
        Print(digest(parts))
    }

    /// Also gives the place to go on in, for a folder.
    pub fn entry(&mut self, place: &Place, scanned: &Scanned) -> Result<(Outcome, Option<Place>), FsError> {
        let (name, key) =
            (Name::new(scanned.name.clone())?, self.ledger().record_key(place.origin, &scanned.name));
        let here = self.core.tables.entry(place.folder, name.bytes())?.map(|entry| entry.file);
        let known: Option<Record> =
            if place.is_new && here.is_none() { None } else { self.core.tables.get(&key)? };
        let print = self.print(scanned);
        let (outcome, record) = match known.clone() {
            None if here.is_some() => {
                return Ok((Outcome::Conflict("a name that was made here is in its way"), None));
            }
            Some(record) if here == Some(record.file) && self.has_become_marker(&record, scanned)? => {
                (Outcome::Updated, self.replace((place, &record), scanned, print)?)
            }
            Some(record) if record.is_directory() != scanned.item.is_directory() => {
                return Ok((Outcome::Displaces(record), None));
            }
            Some(record) if here.is_some() || !self.restores => match record.shape {
                Shape::Folder { .. } => self.update_folder(record, scanned)?,
                _ if record.print == print
                    && !(here == Some(record.file) && self.is_stranded(place, &record)?) =>
                {
                    (Outcome::Unchanged, record)
                }
                _ if here != Some(record.file) => (
                    Outcome::Conflict("it has changed in the source, and was deleted or renamed here"),
                    record,
                ),
                _ if self.is_edited(record.file, record.baseline)? => {
                    (Outcome::Conflict("it has changed both in the source and here"), record)
                }
                _ if let Some(followed) = self.follow_attributes((place, &record), scanned, print)? => {
                    (Outcome::Updated, followed)
                }
                _ if let Some(outcome) = self.outlasts(place, record.file, scanned)? => {
                    (outcome, self.narrow(record, &scanned.item)?)
                }
                _ => (Outcome::Updated, self.replace((place, &record), scanned, print)?),
            },
            _ if self.core.surviving(place.folder)?.is_none() => {
                return Ok((Outcome::Conflict("its folder was deleted here"), None));
            }
            earlier => {
                let twin = self.twin(scanned, print)?;
                let mut record = self.add(place, scanned, print, twin)?;
                if let (Shape::Folder { origin, .. }, Some(Shape::Folder { origin: first, .. })) =
                    (&mut record.shape, earlier.map(|earlier| earlier.shape))
                {
                    *origin = first;
                }
                (Outcome::Added, record)
            }
        };
        if known.as_ref() != Some(&record) {
            self.core.tables.put(&key, &record);
        }
        if record.print == print {
            self.note_identity(place, scanned)?;
        }
        let inner = record.is_directory().then(|| below(&place.path, &record.name));
        Ok((outcome, inner.and_then(|path| Place::of(&record, path, known.is_none()))))
    }

    fn replace(
        &mut self,
        (place, old): (&Place, &Record),
        scanned: &Scanned,
        print: Print,
    ) -> Result<Record, FsError> {
        let twin = self.twin(scanned, print)?;
        let unlinked = self.unlink(place, old)?;
        // A wait would keep the removal alone.
        let record = self.add(place, scanned, print, twin).inspect_err(|_| self.core.tables.undo())?;
        // Last, since it is more than rows, and could not be undone.
        self.core.dispose_and_review(unlinked)?;
        Ok(record)
    }

    /// Whether an empty key that was imported as a file now marks a folder, which it must not keep out.
    fn has_become_marker(&mut self, record: &Record, scanned: &Scanned) -> Result<bool, FsError> {
        Ok(matches!(self.job.source, Source::Prefix(_))
            && scanned.item.is_directory()
            && !record.is_directory()
            && !has_bytes(&self.core.tables.inode(record.file)?)
            && !self.is_edited(record.file, record.baseline)?)
    }

    /// It is found wherever it has been moved to.
    pub fn update_folder(
        &mut self,
        mut record: Record,
        scanned: &Scanned,
    ) -> Result<(Outcome, Record), FsError> {
        let (item, print) = (&scanned.item, self.print(scanned));
        let Shape::Folder { modified, .. } = &mut record.shape else { return Err(FsError::NotFolder) };
        let earlier = std::mem::replace(modified, item.modified);
        let Some(mut inode) = self.core.surviving(record.file)? else {
            let conflict = Outcome::Conflict("it has changed in the source, and was deleted here");
            return Ok((if record.print == print { Outcome::Unchanged } else { conflict }, record));
        };
        if earlier != item.modified && inode.modified == earlier {
            inode.note_change(clock::now());
            inode.modified = item.modified;
            self.core.tables.put_inode(&inode);
        }
        if record.print == print {
            return Ok((Outcome::Unchanged, record));
        } else if self.attributes_digest(&inode)? != record.baseline {
            return Ok((
                Outcome::Conflict("its attributes have changed both in the source and here"),
                record,
            ));
        }
        self.set_attributes(&mut inode, item)?;
        self.core.tables.put_inode(&inode);
        (record.print, record.baseline) = (print, self.attributes_digest(&inode)?);
        // Its tags may have changed.
        self.core.review_renamed(inode)?;
        Ok((Outcome::Updated, record))
    }

    /// For a name that is gone from the source. A folder's own entries have been dealt with.
    pub fn vanished(&mut self, place: &Place, record: &Record) -> Result<Outcome, FsError> {
        let (ledger, tables) = (self.ledger(), &mut self.core.tables);
        if let Shape::Folder { origin, .. } = record.shape
            && !ledger.records(tables, (origin, b""), 1)?.is_empty()
        {
            return Ok(Outcome::Nothing);
        }
        let is_here =
            tables.entry(place.folder, &record.name)?.is_some_and(|entry| entry.file == record.file);
        let outcome = match self.core.surviving(record.file)? {
            None => Outcome::Nothing,
            Some(inode) if inode.is_directory() && (!is_here || inode.folder()?.entries > 0) => {
                Outcome::Nothing
            }
            Some(_) if !is_here && record.shape == Shape::Linked => Outcome::Nothing,
            Some(_) if !is_here => Outcome::Conflict("it is gone from the source, and was renamed here"),
            Some(inode) => {
                let is_edited = match inode.is_directory() {
                    true => self.attributes_digest(&inode)? != record.baseline,
                    false => self.is_edited(record.file, record.baseline)?,
                };
                if is_edited {
                    return Ok(Outcome::Conflict("it is gone from the source, and has changed here"));
                } else if self.is_moved_in(place, &inode)? {
                    return Ok(Outcome::Kept("it is gone from the source, but has been moved in"));
                }
                let unlinked = self.unlink(place, record)?;
                // Its other names may be read through this one's path.
                self.forget_twin(record)?;
                self.core.dispose_and_review(unlinked)?;
                Outcome::Removed
            }
        };
        self.core.tables.delete(&ledger.record_key(place.origin, &record.name));
        self.core.tables.delete(&ledger.identity_key(place.origin, &record.name));
        Ok(outcome)
    }

    /// Whether any of it lives here by now. What has no bytes does if the source was retired, or a rule gives the
    /// files around it a tier: such a tree must not lose its links and empty files when the source is cleared.
    fn is_moved_in(&mut self, place: &Place, inode: &Inode) -> Result<bool, FsError> {
        let Core { tables, policy, .. } = &mut *self.core;
        if has_bytes(inode) {
            let is_in_source = |Segment { object, .. }: &Segment| {
                object.replicas.is_empty()
                    && object.remote.as_ref().is_some_and(|remote| matches!(remote.site, Site::Source(_)))
            };
            return Ok(!tables.segments(inode)?.iter().all(is_in_source));
        }
        if tables.is_retired(self.job.top)? {
            return Ok(true);
        }
        for Rule { path, .. } in policy.rules().iter().filter(|rule| rule.destination.is_some()) {
            if let Some(top) = tables.resolve(path.names())?
                && tables.descends_from(place.folder, top)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Why a file whose bytes live here stays, although its name in the source shows a change.
    fn outlasts(
        &mut self,
        place: &Place,
        file: FileId,
        scanned: &Scanned,
    ) -> Result<Option<Outcome>, FsError> {
        let (inode, item) = (self.core.tables.inode(file)?, &scanned.item);
        let outcome = match item.kind {
            // A new hard link on the NAS must not send what is safe here back to a source that may be about to go.
            Kind::File { size } if (size, item.modified) == (inode.size(), inode.modified) => {
                Outcome::Conflict(
                    "it was moved in, and the source's has its size and mtime, but may be another file",
                )
            }
            Kind::File { .. } => return Ok(None),
            // Such as a link to its new home, which must not take the place of the only copy.
            _ => Outcome::Kept("it is no longer a file in the source, but has been moved in"),
        };
        Ok((has_bytes(&inode) && self.is_moved_in(place, &inode)?).then_some(outcome))
    }

    fn is_twin(&mut self, record: &Record) -> Result<bool, FsError> {
        let twin: Option<Twin> = self.core.tables.get(&self.ledger().twin_key(record.print))?;
        Ok(twin.is_some_and(|twin| twin.file == record.file))
    }

    fn forget_twin(&mut self, record: &Record) -> Result<(), FsError> {
        if record.shape == Shape::Linked && self.is_twin(record)? {
            self.core.tables.delete(&self.ledger().twin_key(record.print));
        }
        Ok(())
    }

    /// Whether it has lost a hard link to a rename of a folder in the source, which changes no stamp.
    fn is_stranded(&mut self, place: &Place, record: &Record) -> Result<bool, FsError> {
        if record.shape != Shape::Linked || self.is_twin(record)? {
            return Ok(false);
        }
        let inode = self.core.tables.inode(record.file)?;
        let reads_source = has_bytes(&inode) && !self.is_moved_in(place, &inode)?;
        Ok(reads_source && !self.is_edited(record.file, record.baseline)?)
    }

    /// Not for folders. If not, no client holds a delegation of it either.
    fn is_edited(&mut self, file: FileId, baseline: u64) -> Result<bool, FsError> {
        let (inode, ledger) = (self.core.tables.inode(file)?, self.ledger());
        if !ledger.is_untouched(&mut self.core.tables, &inode, baseline)? {
            return Ok(true);
        }
        let Ok(body) = inode.file() else { return Ok(false) };
        if self.core.state.in_grace() {
            return Err(FsError::Wait);
        }
        self.core.clear_delegations(None, file, Use::Change)?;
        // The data servers may know of writes that the version does not show yet.
        Ok(body.unsealed_segments > 0 || self.core.state.may_be_written(file))
    }

    /// The file that another of its names has been imported as, if that is still the same.
    fn twin(&mut self, scanned: &Scanned, print: Print) -> Result<Option<Twin>, FsError> {
        if scanned.item.links < 2 || scanned.item.is_directory() {
            return Ok(None);
        }
        let Some(twin) = self.core.tables.get::<Twin>(&self.ledger().twin_key(print))? else {
            return Ok(None);
        };
        let has_name = self.core.surviving(twin.file)?.is_some_and(|inode| inode.links > 0);
        Ok((has_name && !self.is_edited(twin.file, twin.baseline)?).then_some(twin))
    }
}
