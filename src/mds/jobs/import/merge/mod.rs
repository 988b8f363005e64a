//! What becomes of one name, given the source as it is now, the ledger, and the namespace.
//!
//! A file that has changed in the source is replaced by a new inode, as `rsync` would do it. Whoever has the old one
//! open gets its bytes or an error, and no client's cache ever holds a mix of the two.
//!
//! A wait for a delegation commits what has been done so far, so each function waits before it changes anything.

mod attributes;
mod history;
mod identity;
mod inodes;
mod stamps;

use std::fmt::Debug;

use bytes::Bytes;
use fanfs_control::Source;
use fanfs_control::import::{Gate, Scanned, below};
use fanfs_layout::{FileId, Timestamp};
use fanfs_rt::clock;
use fanfs_xdr::Encoder;

pub use self::stamps::Restamping;
use super::gates::open_gate;
use super::items::take_attributes;
use super::ledger::has_records;
use crate::error::FsError;
use crate::fs::Tx;
use crate::namespace::Name;
use crate::schema::{ImportJob, Inode, Ledger, NAMES, NameRecord, Print, Shape};
use crate::txn::{Lock, Mode};

/// A transaction that has changed this many objects takes on no more. With the largest file, they fit one unit of the
/// store.
const OBJECTS_PER_TRANSACTION: usize = 128;

/// A directory of the source, and its counterpart here, which may be gone.
#[derive(Clone)]
pub struct Place {
    pub path: Bytes,
    pub origin: FileId,
    pub directory: FileId,
    /// This run has made the directory, so the ledger has nothing from before.
    pub is_new: bool,
    /// The mtime of the source's directory. While the one here has it too, the import's own changes keep it.
    pub modified: Timestamp,
}

impl Place {
    /// Gives the place of a record in the directory at `parent_path`, if it is that of a directory.
    pub fn of(record: &NameRecord, parent_path: &[u8], is_new: bool) -> Option<Self> {
        let Shape::Directory { origin, modified } = record.shape else { return None };
        Some(Self {
            path: below(parent_path, &record.name),
            origin,
            directory: record.file,
            is_new,
            modified,
        })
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
    /// The ledger has a directory where the source has none, or the reverse. That must go first.
    Displaces(NameRecord),
}

/// A directory that a run goes on in.
pub struct Subdirectory {
    pub record: NameRecord,
    pub is_new: bool,
    /// The gate of the source's directory, if the one here does not keep it.
    pub gate: Option<Gate>,
}

/// What has become of one name.
pub struct Merged {
    pub outcome: Outcome,
    pub subdirectory: Option<Subdirectory>,
    /// Some objects that were imported from the file cannot read it as it is now.
    pub has_left_objects: bool,
}

impl From<Outcome> for Merged {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, subdirectory: None, has_left_objects: false }
    }
}

/// One run of one of an import's transactions.
pub struct Merge<'m, 't, 'a> {
    pub tx: &'m mut Tx<'t, 'a>,
    pub job: &'m ImportJob,
    pub ledger: Ledger,
    pub restores: bool,
    pub restamping: Restamping,
    /// How many objects it has made, changed or deleted, at the most.
    pub changed_objects: usize,
    /// How many further names it has made, which quotas only count from its commit on.
    pub added_names: u64,
}

fn digest(parts: Encoder) -> [u8; 16] {
    xxhash_rust::xxh3::xxh3_128(&parts.into_bytes()).to_be_bytes()
}

fn short_digest(parts: Encoder) -> u64 {
    u128::from_be_bytes(digest(parts)) as u64
}

fn has_bytes(inode: &Inode) -> bool {
    inode.file().is_ok_and(|body| body.size > 0)
}

impl<'m, 't, 'a> Merge<'m, 't, 'a> {
    pub fn new(tx: &'m mut Tx<'t, 'a>, job: &'m ImportJob) -> Self {
        Self {
            tx,
            job,
            restores: false,
            restamping: Restamping::Needless,
            ledger: Ledger(job.top),
            changed_objects: 0,
            added_names: 0,
        }
    }

    pub fn is_large(&self) -> bool {
        self.changed_objects >= OBJECTS_PER_TRANSACTION
    }

    /// Gives a name's print. A directory's times and link count follow its entries, and are left out.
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

    /// Has the rows fetched that [`Self::entry`] reads for most names, before any name takes an id that a restart would
    /// waste.
    pub fn preload_listed(&mut self, place: &Place, batch: &[Scanned]) -> Result<(), FsError> {
        let ledger = self.ledger;
        self.tx.lock(Lock::File(place.directory), Mode::Exclusive)?;
        let linked = batch.iter().filter(|it| it.item.links > 1 && !it.item.is_directory());
        let twins = Vec::from_iter(linked.map(|it| ledger.twin(self.print(it))));
        // A miss does not end this early, so that one fetch brings the rows of all tables.
        let mut outcome = self.tx.find_inode(place.directory).map(drop).and(self.tx.preload(twins));
        if !place.is_new {
            let identified = Vec::from_iter(batch.iter().filter(|it| self.has_identity(it)));
            outcome = outcome
                .and(self.tx.preload(batch.iter().map(|it| NAMES.at((place.directory, &it.name)))))
                .and(self.tx.preload(batch.iter().map(|it| ledger.record(place.origin, &it.name))))
                .and(self.tx.preload(identified.iter().map(|it| ledger.identity(place.origin, &it.name))));
        }
        outcome
    }

    /// Merges a name that the source has listed.
    pub fn entry(&mut self, place: &Place, scanned: &Scanned) -> Result<Merged, FsError> {
        let (name, row) = (Name::new(scanned.name.clone())?, self.ledger.record(place.origin, &scanned.name));
        let here = self.tx.entry(place.directory, name.bytes())?.map(|entry| entry.file);
        let known = if place.is_new && here.is_none() { None } else { self.tx.get(&row)? };
        let print = self.print(scanned);
        let (outcome, record) = match known.clone() {
            None if here.is_some() => {
                return Ok(Outcome::Conflict("a name that was made here is in its way").into());
            }
            Some(record) if here == Some(record.file) && self.has_become_marker(&record, scanned)? => {
                (Outcome::Updated, self.replace((place, &record), scanned, print)?)
            }
            Some(record) if record.is_directory() != scanned.item.is_directory() => {
                return Ok(Outcome::Displaces(record).into());
            }
            Some(record) if here.is_some() || !self.restores => {
                if record.is_directory() {
                    self.update_directory(record, scanned)?
                } else {
                    self.update_file((place, record), here, scanned, print)?
                }
            }
            _ if self.tx.find_inode(place.directory)?.is_none() => {
                return Ok(Outcome::Conflict("its directory was deleted here").into());
            }
            earlier => {
                let twin = self.twin(scanned, print)?;
                self.claim_name(place)?;
                let mut record = self.add(place, scanned, print, twin, None)?;
                if let (Shape::Directory { origin, .. }, Some(Shape::Directory { origin: first, .. })) =
                    (&mut record.shape, earlier.map(|earlier| earlier.shape))
                {
                    *origin = first;
                }
                (Outcome::Added, record)
            }
        };
        if known.as_ref() != Some(&record) {
            self.tx.put(&row, &record);
        }
        if record.print == print {
            self.note_identity(place, scanned)?;
        }
        if !record.is_directory() {
            return Ok(outcome.into());
        }
        let gate = match outcome {
            Outcome::Conflict(_) => open_gate(self.tx, record.file, &scanned.item)?,
            _ => None,
        };
        Ok(Merged {
            subdirectory: Some(Subdirectory { record, is_new: known.is_none(), gate }),
            ..outcome.into()
        })
    }

    /// Merges what has a record and is no directory. `here` is the file that has its name now.
    fn update_file(
        &mut self,
        (place, record): (&Place, NameRecord),
        here: Option<FileId>,
        scanned: &Scanned,
        print: Print,
    ) -> Result<(Outcome, NameRecord), FsError> {
        let is_here = here == Some(record.file);
        Ok(if record.print == print && !(is_here && self.is_stranded(place, &record)?) {
            (Outcome::Unchanged, record)
        } else if !is_here {
            (Outcome::Conflict("it has changed in the source, and was deleted or renamed here"), record)
        } else if self.is_edited(record.file, record.baseline)? {
            (Outcome::Conflict("it has changed both in the source and here"), record)
        } else if let Some(followed) = self.follow_attributes((place, &record), scanned, print)? {
            (Outcome::Updated, followed)
        } else if let Some(outcome) = self.outlasts(place, record.file, scanned)? {
            (outcome, self.narrow(record, &scanned.item)?)
        } else {
            (Outcome::Updated, self.replace((place, &record), scanned, print)?)
        })
    }

    fn replace(
        &mut self,
        (place, old): (&Place, &NameRecord),
        scanned: &Scanned,
        print: Print,
    ) -> Result<NameRecord, FsError> {
        let twin = self.twin(scanned, print)?;
        let unlinked = self.unlink(place, old)?;
        let record = self.add(place, scanned, print, twin, Some(&unlinked))?;
        self.tx.dispose(unlinked.id)?;
        Ok(record)
    }

    /// Says whether an empty key that was imported as a file now marks a directory, which it must not keep out.
    fn has_become_marker(&mut self, record: &NameRecord, scanned: &Scanned) -> Result<bool, FsError> {
        Ok(matches!(self.job.source, Source::Prefix(_))
            && scanned.item.is_directory()
            && !record.is_directory()
            && !has_bytes(&*self.tx.inode(record.file)?)
            && !self.is_edited(record.file, record.baseline)?)
    }

    /// Merges a directory that has a record, wherever it has been moved to.
    pub fn update_directory(
        &mut self,
        mut record: NameRecord,
        scanned: &Scanned,
    ) -> Result<(Outcome, NameRecord), FsError> {
        let (item, print) = (&scanned.item, self.print(scanned));
        let Shape::Directory { modified, .. } = &mut record.shape else { return Err(FsError::NotDirectory) };
        let earlier = std::mem::replace(modified, item.modified);
        let Some(inode) = self.tx.find_inode(record.file)? else {
            let conflict = Outcome::Conflict("it has changed in the source, and was deleted here");
            return Ok((if record.print == print { Outcome::Unchanged } else { conflict }, record));
        };
        if earlier != item.modified && inode.modified == earlier {
            let inode = self.tx.inode_mut(inode.id)?;
            inode.note_change(clock::now());
            inode.modified = item.modified;
        }
        if record.print == print {
            return Ok((Outcome::Unchanged, record));
        } else if self.attributes_digest(inode.id)? != record.baseline {
            return Ok((
                Outcome::Conflict("its attributes have changed both in the source and here"),
                record,
            ));
        }
        take_attributes(self.tx, inode.id, item)?;
        record.print = print;
        record.baseline = self.attributes_digest(inode.id)?;
        // Its tags may have changed.
        self.tx.fs().policies().note_renamed(self.tx, &inode);
        Ok((Outcome::Updated, record))
    }

    /// Merges a name that is gone from the source. A directory's own entries have been dealt with.
    pub fn vanished(&mut self, place: &Place, record: &NameRecord) -> Result<Outcome, FsError> {
        let ledger = self.ledger;
        if let Shape::Directory { origin, .. } = record.shape
            && has_records(self.tx, ledger, origin)?
        {
            return Ok(Outcome::Nothing);
        }
        let is_here =
            self.tx.entry(place.directory, &record.name)?.is_some_and(|entry| entry.file == record.file);
        let outcome = match self.tx.find_inode(record.file)? {
            None => Outcome::Nothing,
            Some(inode) if inode.is_directory() && (!is_here || inode.directory()?.entries > 0) => {
                Outcome::Nothing
            }
            Some(_) if !is_here && record.shape == Shape::Linked => Outcome::Nothing,
            Some(_) if !is_here => Outcome::Conflict("it is gone from the source, and was renamed here"),
            Some(inode) => {
                let is_edited = if inode.is_directory() {
                    self.attributes_digest(inode.id)? != record.baseline
                } else {
                    self.is_edited(record.file, record.baseline)?
                };
                if is_edited {
                    return Ok(Outcome::Conflict("it is gone from the source, and has changed here"));
                } else if self.is_moved_in(place, &inode)? {
                    return Ok(Outcome::Kept("it is gone from the source, but has been moved in"));
                }
                let unlinked = self.unlink(place, record)?;
                // Its other names may be read through this one's path.
                self.forget_twin(record)?;
                self.tx.dispose(unlinked.id)?;
                Outcome::Removed
            }
        };
        self.tx.delete(&ledger.record(place.origin, &record.name));
        self.tx.delete(&ledger.identity(place.origin, &record.name));
        Ok(outcome)
    }
}
