//! Holding writers to a limit on bytes, though they write straight to the data servers.
//!
//! A layout lets its client fill a segment unseen. To set that much aside would refuse small files long before a quota
//! is full. So each file gets layouts while its own could not fill the room, and otherwise writes through this server,
//! which lets only overwrites pass at the limit. An older Linux keeps its layouts, and has those writes redirected.
//! Two rules bound what many files together can take beyond it:
//!
//! - While open segments could fill the room, a background job measures their files twice a second.
//! - At the limit, a file that still grows is sealed. Each of its writes is then redirected, and checked.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::ops::Range;
use std::time::Duration;

use fanfs_layout::{FileId, SegmentIndex};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Quotas;
use crate::error::FsError;
use crate::objects::stored_within;
use crate::schema::{FileBody, Inode, Quota};
use crate::txn::{Lock, Mode, Txn};

pub const ROUND_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    Direct,
    /// Each write has to be checked.
    ThroughServer,
}

/// How many files that have come under a quota are kept by id. Beyond that, all unsealed files are looked at.
const ARRIVALS_MAX: usize = 4096;

#[derive(Clone)]
struct WatchedFile {
    /// The segments that may be filling. They are forgotten once the file has rested for a round, as a sparse file
    /// never fills them.
    recent: BTreeSet<SegmentIndex>,
    /// When the file last got a new segment, or was seen to grow.
    active_at: Instant,
    /// What the file took at the last look.
    allocated_bytes: u64,
}

/// The files that have come under a quota, and may have been open for writing before.
#[derive(Default)]
pub struct Arrivals {
    pub files: Vec<FileId>,
    /// The set is incomplete: any file with an unsealed segment may be a writer's.
    pub may_be_any: bool,
}

#[derive(Default)]
struct Watched {
    files: BTreeMap<FileId, WatchedFile>,
    to_measure: BTreeSet<FileId>,
    arrivals: Arrivals,
}

/// The files under a quota on bytes that have an open segment.
pub struct WatchedWriters(Mutex<Watched>);

impl WatchedFile {
    fn new(file: &FileBody, now: Instant) -> Self {
        Self { recent: BTreeSet::new(), active_at: now, allocated_bytes: file.allocated_bytes }
    }
}

impl WatchedWriters {
    pub(super) fn new(may_be_any: bool) -> Self {
        Self(Watched { arrivals: Arrivals { files: Vec::new(), may_be_any }, ..Watched::default() }.into())
    }

    pub(super) fn note_unknown_arrivals(&self) {
        self.0.lock().arrivals.may_be_any = true;
    }

    pub(super) fn note_arrival<'a>(&'a self, txn: &mut Txn<'a>, inode: &Inode) {
        let (id, is_directory, is_unsealed) = (inode.id, inode.is_directory(), inode.is_unsealed());
        txn.on_commit(move || {
            let arrivals = &mut self.0.lock().arrivals;
            if is_directory || arrivals.files.len() >= ARRIVALS_MAX {
                arrivals.may_be_any = true;
            } else if is_unsealed {
                arrivals.files.push(id);
            }
        });
    }

    pub fn take_arrivals(&self) -> Arrivals {
        std::mem::take(&mut self.0.lock().arrivals)
    }

    pub fn files(&self) -> Vec<FileId> {
        self.0.lock().files.keys().copied().collect()
    }

    pub fn watch(&self, id: FileId, file: &FileBody, now: Instant) {
        self.0.lock().files.entry(id).or_insert_with(|| WatchedFile::new(file, now));
    }

    /// Stops watching a file. The caller holds its lock, so that no grant comes between its look and this.
    pub fn forget(&self, id: FileId) {
        self.0.lock().files.remove(&id);
    }

    /// Takes the size of a watched file that has just been measured, and says whether it has grown.
    pub fn note_measured(&self, id: FileId, allocated_bytes: u64, now: Instant) -> bool {
        let mut watched = self.0.lock();
        let Some(file) = watched.files.get_mut(&id) else { return false };
        let has_grown = allocated_bytes > std::mem::replace(&mut file.allocated_bytes, allocated_bytes);
        if has_grown {
            file.active_at = now;
        }
        has_grown
    }

    pub fn request_measuring(&self, files: impl IntoIterator<Item = FileId>) {
        self.0.lock().to_measure.extend(files);
    }

    pub fn take_to_measure(&self) -> BTreeSet<FileId> {
        std::mem::take(&mut self.0.lock().to_measure)
    }
}

/// Gives at most how much writing all of `range` adds.
pub fn growth(txn: &mut Txn, inode: &Inode, range: Range<u64>) -> Result<u64, FsError> {
    Ok((range.end - range.start).saturating_sub(stored_within(txn, inode, range)?.0))
}

impl Quotas {
    /// Decides how a client that asks for a write layout at `offset` is to write.
    pub fn admit_layout<'a>(
        &'a self,
        txn: &mut Txn<'a>,
        inode: &Inode,
        offset: u64,
    ) -> Result<Admission, FsError> {
        let quotas = self.byte_quotas_over(txn, inode)?;
        match self.admit(txn, &quotas, inode, offset..offset.saturating_add(1)) {
            // Linux 6.12 drops this error when it resends an O_DIRECT write after a recall, and `write` returns 0. That
            // of a WRITE does arrive.
            Err(FsError::OverQuota) if inode.file()?.allocated_bytes > 0 => Ok(Admission::ThroughServer),
            // A data server could only answer EIO at the limit, where this server answers EDQUOT.
            Ok((Admission::Direct, unfilled)) if self.byte_room(txn, &quotas, unfilled)? < unfilled => {
                Ok(Admission::ThroughServer)
            }
            outcome => outcome.map(|(admission, _)| admission),
        }
    }

    /// Checks one write, and notes that the file is being written.
    pub fn admit_write<'a>(
        &'a self,
        txn: &mut Txn<'a>,
        inode: &Inode,
        range: Range<u64>,
    ) -> Result<Admission, FsError> {
        let quotas = self.byte_quotas_over(txn, inode)?;
        self.admit(txn, &quotas, inode, range).map(|(admission, _)| admission)
    }

    /// Decides on a write layout, and gives how much the latest segments of the file could still take.
    fn admit<'a>(
        &'a self,
        txn: &mut Txn<'a>,
        quotas: &[Quota],
        inode: &Inode,
        range: Range<u64>,
    ) -> Result<(Admission, u64), FsError> {
        if quotas.is_empty() {
            return Ok((Admission::Direct, 0));
        }
        txn.lock(Lock::File(inode.id), Mode::Exclusive)?;
        let (id, body, now) = (inode.id, inode.file()?, txn.now());
        let (stripe, index) = (body.stripe, body.stripe.segment_at(range.start));
        let mut file =
            self.writers.0.lock().files.get(&id).cloned().unwrap_or_else(|| WatchedFile::new(body, now));
        let (earlier, mut unfilled) = (std::mem::take(&mut file.recent), 0);
        for other in earlier.into_iter().filter(|_| now < file.active_at + ROUND_INTERVAL) {
            let growth = growth(txn, inode, stripe.range(other))?;
            if growth > 0 {
                unfilled += growth;
                file.recent.insert(other);
            }
        }
        let room = self.byte_room(txn, quotas, unfilled + 1)?;
        let admission = if room > unfilled || room > 0 && file.recent.contains(&index) {
            if file.recent.insert(index) {
                file.active_at = now;
                unfilled += growth(txn, inode, stripe.range(index))?;
            }
            Ok(Admission::Direct)
        } else if growth(txn, inode, stripe.range(index))? == 0 && range.end <= stripe.range(index).end {
            Ok(Admission::Direct)
        } else if room > 0 {
            txn.on_commit(move || self.writers.request_measuring([id]));
            Err(txn.commit_then_retry())
        } else if growth(txn, inode, range)? == 0 {
            Ok(Admission::ThroughServer)
        } else {
            Err(FsError::OverQuota)
        };
        txn.on_commit(move || {
            let mut watched = self.writers.0.lock();
            let known = watched.files.entry(id).or_insert_with(|| file.clone());
            known.active_at = known.active_at.max(file.active_at);
            known.recent = file.recent;
        });
        admission.map(|admission| (admission, unfilled))
    }
}
