//! A tree as it was at one moment, while it goes on changing.
//!
//! Before a row of the tree first changes, its value is kept in memory. Nothing of this has to outlive a crash,
//! which ends the copy that reads it. A change that is undone leaves a kept value that equals the stored one.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use fanfs_layout::FileId;
use fanfs_rt::rng::HashSet;
use fanfs_xdr::Xdr;
use parking_lot::Mutex;

use crate::error::FsError;
use crate::limits::ANCESTORS_MAX;
use crate::namespace::LINKS_SEARCHED_MAX;
use crate::schema::{INODES, Inode, Key, LINKS, LISTINGS, ROOT, Row, Rows, SEGMENTS, XATTR_VALUES};
use crate::txn::{Mode, Txn};

/// The most that is kept, which is enough for about a million files that change while the tree is copied.
const KEPT_BYTES_MAX: usize = 1 << 30;

const ROW_OVERHEAD_BYTES: usize = 128;

const OUTSIDE_DIRECTORIES_MAX: usize = 65_536;

#[derive(Default)]
struct Kept {
    /// The value is `None` for a row that did not exist.
    values: BTreeMap<Key, Option<Bytes>>,
    bytes: usize,
    /// Some directories that were not in the tree.
    outside: HashSet<FileId>,
}

pub struct PreImages {
    top: FileId,
    /// Later files were in no tree yet.
    last_file: FileId,
    kept: Mutex<Kept>,
    is_spoilt: AtomicBool,
}

/// Some rows as they were, and where more may follow.
pub struct PastPage<V> {
    pub records: Vec<V>,
    pub rest: Option<Rows<V>>,
}

impl PreImages {
    pub(super) fn new(top: FileId, last_file: FileId) -> Self {
        Self { top, last_file, kept: Mutex::default(), is_spoilt: false.into() }
    }

    /// Says whether a value could not be kept, so that what is read here may be wrong. The answer holds for all that
    /// the transaction has read before.
    pub fn is_spoilt(&self) -> bool {
        self.is_spoilt.load(Ordering::Acquire)
    }

    pub(super) fn keep_changed(&self, txn: &mut Txn) {
        let inodes = txn.changed_inodes().into_iter().map(|(id, _)| (INODES.at(id), true)).collect();
        let (listings, links) = (txn.changed_rows(&LISTINGS.all()), txn.changed_rows(&LINKS.all()));
        let (xattrs, segments) = (txn.changed_rows(&XATTR_VALUES.all()), txn.changed_rows(&SEGMENTS.all()));
        self.keep_all(txn, inodes);
        self.keep_all(txn, listings);
        self.keep_all(txn, links);
        self.keep_all(txn, xattrs);
        self.keep_all(txn, segments);
    }

    /// Keeps the pre-images of `rows`. It goes on after a miss, so that all the rows are fetched together.
    fn keep_all<V>(&self, txn: &mut Txn, rows: Vec<(Row<V>, bool)>) {
        for (row, _) in rows {
            if self.keep(txn, &row).is_err_and(|error| error != FsError::Restart) {
                self.is_spoilt.store(true, Ordering::Release);
            }
        }
    }

    fn keep<V>(&self, txn: &mut Txn, row: &Row<V>) -> Result<(), FsError> {
        txn.lock_row(row, Mode::Exclusive)?;
        if self.has_changed(row) {
            return Ok(());
        }
        let Some(inode) = self.member(txn, row.file())? else { return Ok(()) };
        // Readers stop at the directory's last cookie, so new names cost nothing.
        if LISTINGS.row_of(row.key()).is_some() && row.number(1) > Some(inode.directory()?.last_cookie) {
            return Ok(());
        }
        // The value is copied, as it may be a slice of one of the engine's blocks.
        let value = txn.stored_value(row)?.as_deref().map(Bytes::copy_from_slice);
        let mut kept = self.kept.lock();
        kept.bytes += ROW_OVERHEAD_BYTES + row.key().len() + value.as_ref().map_or(0, Bytes::len);
        kept.values.insert(row.key().clone(), value);
        if kept.bytes > KEPT_BYTES_MAX { Err(FsError::NoSpace) } else { Ok(()) }
    }

    pub fn has_changed<V>(&self, row: &Row<V>) -> bool {
        self.kept.lock().values.contains_key(row.key())
    }

    /// Gives the inode as it was, if it was in the tree. Now and then it gives one that was not.
    pub(super) fn member(&self, txn: &mut Txn, file: FileId) -> Result<Option<Inode>, FsError> {
        if self.is_spoilt() || file > self.last_file || self.kept.lock().outside.contains(&file) {
            return Ok(None);
        }
        let Some(inode) = self.get(txn, &INODES.at(file))? else { return Ok(None) };
        let Some(parent) = inode.parent().filter(|_| file != self.top) else {
            return Ok((file == self.top).then_some(inode));
        };
        if self.held_directory(txn, parent)? {
            return Ok(Some(inode));
        }
        if inode.is_directory() || inode.links == 1 {
            return Ok(None);
        }
        let links = self.scan(txn, &LINKS.under(file), LINKS_SEARCHED_MAX)?;
        for link in links.records {
            if self.held_directory(txn, link.directory)? {
                return Ok(Some(inode));
            }
        }
        Ok(links.rest.map(|_| inode))
    }

    /// Says whether the tree held the directory. One that lies too deep to tell is taken to have been in it.
    fn held_directory(&self, txn: &mut Txn, directory: FileId) -> Result<bool, FsError> {
        let mut next = Some(directory);
        for _ in 0..ANCESTORS_MAX {
            // A newer directory has no kept parent, and its present one could lead round in a circle.
            let Some(at) = next.filter(|at| *at <= self.last_file && !self.kept.lock().outside.contains(at))
            else {
                let outside = &mut self.kept.lock().outside;
                if outside.len() < OUTSIDE_DIRECTORIES_MAX {
                    outside.insert(directory);
                }
                return Ok(false);
            };
            if at == self.top || self.top == ROOT {
                return Ok(true);
            }
            // A value is kept before its change shows, so the store is read first and no lock is needed.
            let stored = txn.stored_ancestor(at)?;
            next = self.kept_record(txn, &INODES.at(at))?.unwrap_or(stored).and_then(|inode| inode.parent());
        }
        Ok(true)
    }

    fn kept_record<V: Xdr>(&self, txn: &Txn, row: &Row<V>) -> Result<Option<Option<V>>, FsError> {
        let kept = self.kept.lock().values.get(row.key()).cloned();
        kept.map(|value| value.map(|value| txn.decode(row, value)).transpose()).transpose()
    }

    /// Gives a record of one of the tree's files as it was.
    pub fn get<V: Xdr>(&self, txn: &mut Txn, row: &Row<V>) -> Result<Option<V>, FsError> {
        txn.lock_row(row, Mode::Shared)?;
        match self.kept_record(txn, row)? {
            Some(kept) => Ok(kept),
            None => txn.stored_value(row)?.map(|value| txn.decode(row, value)).transpose(),
        }
    }

    /// Gives some rows of one file as they were. A page may have few records or none, and yet not be the last.
    pub fn scan<V: Xdr>(&self, txn: &mut Txn, rows: &Rows<V>, limit: usize) -> Result<PastPage<V>, FsError> {
        let stored = txn.scan_values(rows, limit)?;
        let mut last = stored.get(limit - 1).map(|(row, _)| row.key().clone());
        let mut values: BTreeMap<_, _> =
            stored.into_iter().map(|(row, value)| (row.key().clone(), Some(value))).collect();
        // The scan shows this transaction's own changes, whose old values have not been kept yet.
        for (row, _) in txn.changed_rows(rows).into_iter().filter(|(row, _)| row.key() >= rows.first().key())
        {
            values.insert(row.key().clone(), txn.stored_value(&row)?);
        }
        let kept = self.kept.lock();
        let range =
            (Bound::Included(rows.first().key()), last.as_ref().map_or(Bound::Unbounded, Bound::Included));
        let in_range =
            kept.values.range::<Key, _>(range).take_while(|(key, _)| key.starts_with(rows.prefix()));
        let in_range: Vec<_> =
            in_range.take(limit).map(|(key, value)| (key.clone(), value.clone())).collect();
        drop(kept);
        last = in_range.get(limit - 1).map(|(key, _)| key.clone()).or(last);
        values.extend(in_range);
        let page = values.into_iter().take_while(|(key, _)| last.as_ref().is_none_or(|last| key <= last));
        let records = page
            .filter_map(|(key, value)| Some(txn.decode(&rows.first().sibling(&key), value?)))
            .collect::<Result<_, _>>()?;
        Ok(PastPage { records, rest: last.map(|last| rows.after(&rows.first().sibling(&last))) })
    }
}
