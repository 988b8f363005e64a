//! The store's key space, and typed access to it.
//!
//! A key is a table's letter followed by big-endian ids, so that related rows sort together.
//! A value is the XDR form of its record.

use std::mem;
use std::ops::Deref;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use fanfs_layout::FileId;
use fanfs_rt::rng::HashSet;
use fanfs_store::{Caching, Commits, Sequence, Store, StoreError};
use fanfs_xdr::{Encoder, Xdr};
use smallvec::SmallVec;
use tracing::error;

use super::damage::{Damage, Symptom, describe};
use super::error::FsError;
use super::namespace::{Inode, NewNames, PathHeads, RecentInodes};
use super::quota::{Quotas, Unsettled};
use super::snapshot::Past;

#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Table {
    /// The volume's identity and term.
    Volume = b'V',
    Counters = b'C',
    /// There once the volume has been restored from a backup. By drive: the last restore since which it has joined.
    Restored = b'R',
    /// Which store this is, as its copy and the drives' notices name it.
    Origin = b'L',
    /// By file.
    Inode = b'i',
    /// By folder and name.
    Name = b'n',
    /// By folder and cookie: the order of a listing.
    Listing = b'l',
    /// By file, folder and name: the names of a file with hard links, but for the one in its inode.
    Link = b'k',
    /// By file: the names of its extended attributes. By file and name: a value.
    Xattr = b'x',
    /// By file and segment index.
    Segment = b's',
    Object = b'O',
    /// By drive and object: the copies on each drive.
    Holding = b'h',
    /// By rank and object: the mover's work, most urgent first.
    Chore = b'm',
    /// By rank: how many chores have it.
    Backlog = b'M',
    /// By drive, time and object: cached copies, from the least recently read.
    Cached = b'a',
    /// By time and object: when staging ends.
    Expiry = b'e',
    /// By object and epoch: keys to delete from buckets.
    Erasure = b'E',
    /// By bucket: how much it holds.
    BucketUsage = b'B',
    /// The policies that files were last reviewed under.
    Policies = b'P',
    /// By folder: those whose entries have yet to be reviewed.
    Review = b'p',
    /// By time and file: when a rule on idle time may begin to apply.
    Due = b'd',
    /// The exports that layouts were last granted under.
    Exports = b'X',
    /// How far the correction of stored space has come.
    Recount = b'N',
    /// How far the background scrub has come.
    Scrub = b'S',
    /// By file: those with a segment that may take writes.
    Unsealed = b'u',
    /// By file: those without a name, kept while they are open.
    Orphan = b'o',
    /// By drive.
    Drive = b'D',
    /// By drive: how much it holds.
    DriveUsage = b'U',
    /// By drive and epoch: changes that the drive has yet to acknowledge.
    Intent = b't',
    /// By top folder: each import, and what it has made of the names in its source.
    Import = b'I',
    /// By source, source file and object: the objects that are still read from an imported source.
    Dependent = b'r',
    /// By source: how much depends on it.
    Source = b'W',
    /// By client owner: who may reclaim state after a restart.
    Client = b'c',
    /// By folder: how much lies below it.
    Account = b'q',
    /// By folder: those whose totals their parent has yet to hear.
    Unsettled = b'T',
    /// By folder.
    Quota = b'Q',
    /// By name, by file and by quota: where files count because of their hard links.
    LinkQuota = b'K',
    /// By its top folder.
    Snapshot = b'F',
    /// By folder: trees that hang nowhere, and are being built or deleted.
    Trash = b'f',
    /// By object: those kept for a snapshot that is being made.
    Pin = b'g',
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(SmallVec<[u8; 64]>);

impl Deref for Key {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl From<&[u8]> for Key {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }
}

impl Table {
    #[inline]
    pub fn key(self) -> Key {
        Key(SmallVec::new()).bytes(&[self as u8])
    }
}

impl Key {
    #[inline]
    pub fn number(self, number: impl Into<u64>) -> Self {
        self.bytes(&number.into().to_be_bytes())
    }

    /// Rows that are read by scans, or long after they are written, would only push others out of the cache.
    fn caching(&self) -> Caching {
        use Table::{
            Cached, Chore, Dependent, Due, Erasure, Expiry, Holding, Import, Intent, Link, Listing, Unsealed,
        };
        const SCANNED: [Table; 12] = [
            Listing, Link, Due, Holding, Cached, Expiry, Erasure, Chore, Unsealed, Intent, Import, Dependent,
        ];
        let letter = self.0[0];
        if SCANNED.into_iter().any(|table| table as u8 == letter) { Caching::Skip } else { Caching::Keep }
    }

    #[inline]
    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }
}

/// A row that a scan found, which may be damaged.
pub type Scanned<T> = (Key, Result<T, FsError>);

pub struct Tables {
    store: Store,
    commits: Commits,
    depends_on: Sequence,
    scratch: Encoder,
    failed_reads: u64,
    pub(super) new_names: NewNames,
    pub(super) recent: RecentInodes,
    pub(super) path_heads: PathHeads,
    pub(super) unsettled: Unsettled,
    pub(super) quotas: Quotas,
    pub(super) damage: Damage,
    /// The top of the tree whose writers wait for a snapshot.
    pub(super) paused: Option<FileId>,
    pub(super) past: Option<Past>,
    /// While `fsck` runs: the inodes, objects and accounts that have changed, and of which its counts say nothing.
    pub changed: Option<HashSet<Key>>,
}

impl Tables {
    pub fn new(store: Store) -> Self {
        Self {
            commits: store.commits(),
            store,
            depends_on: Sequence::default(),
            scratch: Encoder::new(),
            failed_reads: 0,
            new_names: NewNames::default(),
            recent: RecentInodes::default(),
            path_heads: PathHeads::default(),
            unsettled: Unsettled::default(),
            quotas: Quotas::default(),
            damage: Damage::default(),
            paused: None,
            past: None,
            changed: None,
        }
    }

    /// For work on rows of any table.
    pub fn store(&mut self) -> &mut Store {
        self.recent.clear();
        &mut self.store
    }

    pub fn commits(&self) -> &Commits {
        &self.commits
    }

    pub(super) fn recent_inode(&mut self, id: FileId) -> Option<&Arc<Inode>> {
        let (inode, sequence) = self.recent.get(id)?;
        self.store.depend_on(*sequence);
        Some(inode)
    }

    /// How often the store has failed to give a record. Unlike a damaged one, that may be read at the next try.
    pub fn failed_reads(&self) -> u64 {
        self.failed_reads
    }

    fn count_failure(&mut self, cause: StoreError) -> FsError {
        self.failed_reads += 1;
        unreadable(cause)
    }

    /// See [`Store::note_unused`].
    pub fn note_unused(&mut self, key: &Key) {
        self.store.note_unused(key);
    }

    pub fn get<T: Xdr>(&mut self, key: &Key) -> Result<Option<T>, FsError> {
        let is_inode = key.0[0] == Table::Inode as u8;
        let value = if is_inode { self.store.get_among_neighbours(&key.0) } else { self.store.get(&key.0) };
        self.record(key, value)
    }

    /// As `get`, for the row of `name` in `folder`.
    pub fn get_name<T: Xdr>(&mut self, key: &Key, folder: FileId, name: &[u8]) -> Result<Option<T>, FsError> {
        let value = self.store.get_unless(&key.0, || self.new_names.lacks(folder, name));
        self.record(key, value)
    }

    fn record<T: Xdr>(
        &mut self,
        key: &Key,
        value: Result<Option<Bytes>, StoreError>,
    ) -> Result<Option<T>, FsError> {
        match value.map(|value| value.map(T::from_bytes).transpose()) {
            Ok(Ok(record)) => {
                self.damage.forget(key);
                return Ok(record);
            }
            Ok(Err(cause)) => self.damage.note(key, Symptom::Garbled, cause),
            Err(cause) => {
                self.failed_reads += 1;
                self.damage.note(key, Symptom::Unreadable, cause);
            }
        }
        Err(FsError::Io)
    }

    fn scanned<T: Xdr>(&mut self, key: &[u8], value: Bytes) -> Result<T, FsError> {
        T::from_bytes(value).map_err(|cause| {
            self.damage.note(&key.into(), Symptom::Garbled, cause);
            FsError::Io
        })
    }

    /// Up to `limit` records under `prefix`, beginning at the key `from`.
    pub fn scan<T: Xdr>(&mut self, prefix: &Key, from: &Key, limit: usize) -> Result<Vec<T>, FsError> {
        let rows = self.store.scan(&prefix.0, &from.0, limit).map_err(|cause| self.count_failure(cause))?;
        rows.into_iter().map(|(key, value)| self.scanned(&key, value)).collect()
    }

    /// As `scan`, for work that goes on past a damaged record.
    pub fn scan_each<T: Xdr>(
        &mut self,
        prefix: &Key,
        from: &Key,
        limit: usize,
    ) -> Result<Vec<Scanned<T>>, FsError> {
        let rows = self.store.scan(&prefix.0, &from.0, limit).map_err(|cause| self.count_failure(cause))?;
        Ok(rows.into_iter().map(|(key, value)| (Key::from(&key[..]), self.scanned(&key, value))).collect())
    }

    pub fn all<T: Xdr>(&mut self, prefix: &Key) -> Result<Vec<T>, FsError> {
        self.scan(prefix, prefix, usize::MAX)
    }

    fn note_changed(&mut self, key: &Key) {
        self.damage.forget(key);
        if self.past.is_some() {
            self.keep_past(key);
        }
        if key.0[0] == Table::Inode as u8 {
            self.recent.forget(FileId((&key[1..]).get_u64()));
        }
        if let Some(changed) = &mut self.changed
            && [Table::Inode as u8, Table::Object as u8, Table::Account as u8].contains(&key.0[0])
        {
            changed.insert(key.clone());
        }
    }

    pub fn put<T: Xdr>(&mut self, key: &Key, record: &T) {
        self.note_changed(key);
        self.scratch.clear();
        self.store.put_as(&key.0, self.scratch.put(record).copy_to_bytes(), key.caching());
    }

    pub fn delete(&mut self, key: &Key) {
        self.note_changed(key);
        self.store.delete(&key.0);
    }

    /// Deletes up to `limit` rows under `prefix`, beginning at the key `from`. Gives where to go on, if it deleted any.
    pub fn delete_page(&mut self, prefix: &Key, from: &Key, limit: usize) -> Result<Option<Key>, FsError> {
        let rows = self.store.scan(&prefix.0, &from.0, limit).map_err(unreadable)?;
        let keys: Vec<_> = rows.iter().map(|(key, _)| Key(SmallVec::from_slice(key))).collect();
        keys.iter().for_each(|key| self.delete(key));
        Ok(keys.last().cloned())
    }

    /// Guards every change that adds rows. Removals go on when the disk is low, so that `rm` works.
    pub fn check_room(&self) -> Result<(), FsError> {
        if self.commits.space().is_low { Err(FsError::NoSpace) } else { Ok(()) }
    }

    /// Queues the changes so far as one atomic unit, whatever becomes of the rest of the operation.
    pub fn keep(&mut self) {
        self.unsettled.keep();
        let sequence = self.store.finish();
        self.recent.keep(sequence);
        self.depend_on(sequence);
    }

    /// The commit that holds everything read or kept so far.
    pub fn dependency(&self) -> Sequence {
        self.depends_on
    }

    /// Makes the reply wait for a commit whose rows it has not read.
    pub fn depend_on(&mut self, sequence: Sequence) {
        self.depends_on = self.depends_on.max(sequence);
    }

    /// Drops the changes since the last `keep`.
    pub fn undo(&mut self) {
        self.unsettled.undo();
        self.recent.undo();
        self.depends_on = self.depends_on.max(self.store.abort());
    }

    /// Undoes what was not kept, and gives the commit that a reply must wait for.
    pub fn end(&mut self) -> Sequence {
        self.undo();
        mem::take(&mut self.depends_on)
    }
}

#[cfg(any(test, feature = "sim"))]
impl Tables {
    pub fn commit_queued(&self) {
        self.store.commit_queued();
    }

    pub fn row_count(&mut self, table: Table) -> usize {
        let prefix = table.key().0;
        self.store.scan(&prefix, &prefix, usize::MAX).unwrap().len()
    }
}

pub fn unreadable(cause: StoreError) -> FsError {
    error!("cannot read the metadata store: {cause}");
    FsError::Io
}

pub fn decode<T: Xdr>(key: &[u8], value: Bytes) -> Result<T, FsError> {
    T::from_bytes(value).map_err(|cause| {
        error!("the metadata record of {} is damaged: {cause}", describe(key));
        FsError::Io
    })
}
