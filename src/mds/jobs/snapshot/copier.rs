//! Copying the metadata of a tree, as its pre-images show it, a few files to a transaction.
//!
//! The copy hangs nowhere and is listed as trash until it is complete. After every transaction it is a sound tree.
//! What the pre-images show never changes, so one transaction reads a page of a directory and others copy it.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use anyhow::ensure;
use bytes::Bytes;
use fanfs_layout::{FileId, ObjectId, SegmentIndex};
use fanfs_rt::rng::HashMap;
use fanfs_store::Sequence;
use fanfs_xdr::{List, Xdr};

use super::trash::put_in_trash;
use crate::error::FsError;
use crate::fs::{FileSystem, Tx};
use crate::namespace::{Name, attach, listing};
use crate::schema::{
    Body, Cookie, INODES, Inode, NOWHERE, OBJECTS, Object, ReplicaState, SEGMENTS, SegmentRow, XATTR_NAMES,
    XATTR_VALUES, XattrEntry,
};
use crate::snapshot::{PastPage, PreImages};
use crate::txn::{Lock, Mode, Retry, Txn};

/// A file, a segment and this many bytes of attributes each count as one row.
const BYTES_PER_ROW: usize = 1024;

type Entries = Vec<(Name, Original)>;

/// A directory whose entries have yet to be copied.
#[derive(Clone, Copy)]
struct Unfinished {
    original: FileId,
    copy: FileId,
    after: Cookie,
    last: Cookie,
}

/// A file as it was at the moment of the copy.
struct Original {
    inode: Inode,
    xattrs: Vec<XattrEntry>,
}

/// The rows of an [`Original`] that are too large to be kept for a whole page.
#[derive(Default)]
struct Contents {
    segments: Vec<SegmentRow>,
    xattr_values: Vec<Bytes>,
}

/// What the copy has to know of the data that it shares.
#[derive(Default)]
pub(super) struct SharedData {
    /// The objects whose replicas differ, because a write was under way when they were sealed.
    pub divergent: Vec<ObjectId>,
    /// The imported sources that hold some of the data.
    pub sources: BTreeSet<String>,
}

/// What one transaction has found, which counts once it has committed.
#[derive(Default)]
struct Progress {
    unfinished: Vec<Unfinished>,
    /// The copies of files with several names.
    linked: HashMap<FileId, FileId>,
    data: SharedData,
}

pub(super) struct Copier<'a> {
    fs: &'a FileSystem,
    pre_images: Arc<PreImages>,
    is_read_only: bool,
    /// The entries that have been read and not yet copied, all of which go to the directory `target`.
    page: VecDeque<(Name, Original)>,
    target: FileId,
    committed: Progress,
    entries_done: u64,
}

/// Gives the records, or the first error. All are read before any error counts, so that the rows which they miss are
/// fetched together.
fn read_all<T>(reads: impl Iterator<Item = Result<T, FsError>>) -> Result<Vec<T>, FsError> {
    Vec::from_iter(reads).into_iter().collect()
}

impl Original {
    fn read(txn: &mut Txn, pre_images: &PreImages, file: FileId) -> Result<Self, FsError> {
        let inode = pre_images.get(txn, &INODES.at(file))?.ok_or(FsError::Stale)?;
        let xattrs = if inode.has_xattrs { pre_images.get(txn, &XATTR_NAMES.at(file))? } else { None };
        Ok(Self { inode, xattrs: xattrs.unwrap_or_default().0 })
    }

    /// Gives at most how many rows a copy takes.
    fn rows(&self) -> usize {
        let acl_rows = self.inode.acl.as_ref().map_or(0, |acl| acl.to_bytes().len() / BYTES_PER_ROW);
        let xattr_rows: usize =
            self.xattrs.iter().map(|it| 1 + it.value_bytes as usize / BYTES_PER_ROW).sum();
        1 + acl_rows + xattr_rows + self.inode.segment_limit()
    }

    fn contents(&self, txn: &mut Txn, pre_images: &PreImages) -> Result<Contents, FsError> {
        let file = self.inode.id;
        let segments = match self.inode.segment_limit() {
            0 => Vec::new(),
            1 => Vec::from_iter(pre_images.get(txn, &SEGMENTS.at((file, SegmentIndex::FIRST)))?),
            _ => pre_images.scan(txn, &SEGMENTS.under(file), usize::MAX)?.records,
        };
        let values = self
            .xattrs
            .iter()
            .map(|entry| pre_images.get(txn, &XATTR_VALUES.at((file, &entry.name)))?.ok_or(FsError::Stale));
        Ok(Contents { segments, xattr_values: read_all(values)? })
    }

    /// Makes a copy, with its segments and extended attributes, that has no name yet.
    fn copy(
        &self,
        tx: &mut Tx,
        pre_images: &PreImages,
        contents: &Contents,
        is_read_only: bool,
        progress: &mut Progress,
    ) -> Result<FileId, FsError> {
        let original = self.inode.id;
        let id = if self.inode.is_directory() { tx.new_directory_id()? } else { tx.new_file_id() };
        let mut copy = Inode { id, links: 1, link: None, is_read_only, ..self.inode.clone() };
        match &mut copy.body {
            Body::Directory(body) => {
                if body.entries > 0 {
                    let last = Cookie(body.last_cookie);
                    progress.unfinished.push(Unfinished {
                        original,
                        copy: id,
                        after: Cookie::default(),
                        last,
                    });
                }
                copy.body = Body::empty_directory(NOWHERE);
                copy.links = 2;
            }
            Body::File(body) => {
                body.allocated_bytes = 0;
                body.due = None;
                body.create_verifier = None;
                // The objects take on the copy's placement, so the old one would undo a review that has come since.
                tx.lock(Lock::File(original), Mode::Shared)?;
                if pre_images.has_changed(&INODES.at(original))
                    && let Some(present) = tx.find_inode(original)?
                {
                    body.placement = present.file()?.placement.clone();
                }
            }
            _ => {}
        }
        tx.insert_inode(copy)?;
        for row in &contents.segments {
            let object = tx.objects().duplicate_segment(id, row)?;
            progress.data.add(&object);
        }
        if self.inode.has_xattrs {
            tx.put(&XATTR_NAMES.at(id), &List(self.xattrs.clone()));
        }
        for (entry, value) in self.xattrs.iter().zip(&contents.xattr_values) {
            tx.put(&XATTR_VALUES.at((id, &entry.name)), value);
        }
        if self.inode.links > 1 && !self.inode.is_directory() {
            progress.linked.insert(original, id);
        }
        Ok(id)
    }
}

impl SharedData {
    fn add(&mut self, object: &Object) {
        if !object.drives(ReplicaState::Divergent).is_empty() {
            self.divergent.push(object.id);
        }
        if let Some(original) = object.original() {
            self.sources.insert(String::from_utf8_lossy(original.source.address()).into_owned());
        }
    }
}

impl<'a> Copier<'a> {
    /// Ends any pause, and begins to copy the tree as it is now. Also gives the top of the copy.
    pub async fn begin(
        fs: &'a FileSystem,
        top: FileId,
        is_read_only: bool,
    ) -> Result<(Self, FileId), FsError> {
        let begin = fs.attempt(|tx| {
            let pre_images = fs.snapshots().begin_copy(tx, top)?;
            // It may have been removed, or put in the trash, since it was looked up.
            if tx.inode(top)?.directory()?.parent == NOWHERE {
                return Err(FsError::Stale);
            }
            let (original, mut progress) = (Original::read(tx, &pre_images, top)?, Progress::default());
            let contents = original.contents(tx, &pre_images)?;
            let copy = original.copy(tx, &pre_images, &contents, is_read_only, &mut progress)?;
            put_in_trash(tx, copy);
            Ok((pre_images, progress, copy))
        });
        let (pre_images, committed, copy) = begin.await?;
        let page = VecDeque::new();
        Ok((Self { fs, pre_images, is_read_only, page, target: copy, committed, entries_done: 0 }, copy))
    }

    pub fn is_done(&self) -> bool {
        self.page.is_empty() && self.committed.unfinished.is_empty()
    }

    pub fn entries_done(&self) -> u64 {
        self.entries_done
    }

    pub fn into_shared_data(self) -> SharedData {
        self.committed.data
    }

    /// Copies a few entries, and says how many rows that has taken. After an error the copier is of no use.
    pub async fn step(&mut self, sequence: &mut Sequence) -> anyhow::Result<usize> {
        let outcome = self.try_step(sequence).await;
        // Whatever was read may be wrong then, and may be the cause of an error.
        ensure!(
            !self.pre_images.is_spoilt(),
            "too much in the directory has changed while it was copied; try again"
        );
        Ok(outcome?)
    }

    async fn try_step(&mut self, sequence: &mut Sequence) -> Result<usize, FsError> {
        if self.page.is_empty()
            && let Some(directory) = self.committed.unfinished.pop()
        {
            let (page, rest) = self.fs.attempt(|tx| self.read_page(tx, directory)).await?;
            self.page = page.into();
            self.target = directory.copy;
            // The rest lies below the page's subdirectories, so that the stack holds at most a page for each level.
            self.committed.unfinished.extend(rest);
        }
        let (count, rows) = self.next_batch();
        let copy = self.fs.run(Retry::Never, |tx| self.copy_entries(tx, count));
        let Progress { unfinished, linked, data } = copy.await.merge_into(sequence)?;
        self.page.drain(..count);
        self.entries_done += count as u64;
        self.committed.unfinished.extend(unfinished);
        self.committed.linked.extend(linked);
        self.committed.data.divergent.extend(data.divergent);
        self.committed.data.sources.extend(data.sources);
        Ok(rows.max(1))
    }

    /// Gives the next entries of a directory, and what is left of it.
    fn read_page(
        &self,
        txn: &mut Txn,
        directory: Unfinished,
    ) -> Result<(Entries, Option<Unfinished>), FsError> {
        let rows = listing(directory.original, directory.after);
        let PastPage { mut records, rest } =
            self.pre_images.scan(txn, &rows, self.fs.limits().copied_rows)?;
        records.retain(|entry| entry.cookie.0 <= directory.last.0);
        txn.preload(records.iter().map(|entry| INODES.at(entry.file)))?;
        // A name is copied, as it may be a slice of one of the engine's blocks.
        let page = read_all(records.iter().map(|entry| {
            Ok((
                Name::new(Bytes::copy_from_slice(&entry.name))?,
                Original::read(txn, &self.pre_images, entry.file)?,
            ))
        }))?;
        let reached =
            rest.and_then(|rest| rest.first().number(1)).filter(|&cookie| cookie < directory.last.0);
        Ok((page, reached.map(|cookie| Unfinished { after: Cookie(cookie), ..directory })))
    }

    /// Gives how many of the page's entries the next transaction copies, and their rows. A file that is beyond the
    /// limit has a transaction to itself, which even the largest fits.
    fn next_batch(&self) -> (usize, usize) {
        let (mut count, mut rows, mut first_names) = (0, 0, Vec::new());
        for (_, original) in &self.page {
            let with_it = rows + original.rows();
            if count > 0 && with_it > self.fs.limits().copied_rows {
                break;
            }
            // A further name must wait until its file's id is committed. Quotas read rows by that id, and each run after a miss
            // would take another id and miss again.
            let file = original.inode.id;
            if first_names.contains(&file) {
                break;
            }
            if original.inode.links > 1 && !self.committed.linked.contains_key(&file) {
                first_names.push(file);
            }
            count += 1;
            rows = with_it;
        }
        (count, rows)
    }

    fn copy_entries(&self, tx: &mut Tx, count: usize) -> Result<Progress, FsError> {
        tx.check_room()?;
        let (batch, linked) = (self.page.range(..count), &self.committed.linked);
        let contents = read_all(batch.clone().map(|(_, original)| {
            if linked.contains_key(&original.inode.id) {
                Ok(Contents::default())
            } else {
                original.contents(tx, &self.pre_images)
            }
        }))?;
        tx.preload(contents.iter().flat_map(|it| &it.segments).map(|row| OBJECTS.at(row.object)))?;
        // Without its pin an object may be gone, which must not be taken for damage.
        if self.pre_images.is_spoilt() {
            return Err(FsError::Stale);
        }
        let mut progress = Progress::default();
        for ((name, original), contents) in batch.zip(&contents) {
            let copy = match linked.get(&original.inode.id) {
                Some(&known) => {
                    tx.inode_mut(known)?.links += 1;
                    known
                }
                None => original.copy(tx, &self.pre_images, contents, self.is_read_only, &mut progress)?,
            };
            attach(tx, self.target, name, copy, None)?;
        }
        Ok(progress)
    }
}
