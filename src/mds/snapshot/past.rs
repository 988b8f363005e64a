//! A tree as it was at one moment, while it goes on changing.
//!
//! Before a row of the tree first changes, its value is kept in memory. Nothing of this has to outlive a crash,
//! which ends the copy that reads it. A change that is undone leaves a kept value that equals the stored one.

use std::collections::BTreeMap;
use std::ops::Bound;

use bytes::{Buf, Bytes};
use fanfs_layout::FileId;
use fanfs_rt::rng::HashSet;
use fanfs_xdr::Xdr;

use crate::error::FsError;
use crate::namespace::{Home, Inode, inode_key};
use crate::tables::{Key, Table, Tables, decode, unreadable};
use crate::volume::ROOT;

/// Enough for about a million files that change while the tree is copied.
const KEPT_BYTES_MAX: usize = 1 << 30;
const ROW_OVERHEAD_BYTES: usize = 128;
const OUTSIDE_FOLDERS_MAX: usize = 65_536;
/// A file with more names than this is taken to have one in every tree.
const LINKS_SEARCHED_MAX: usize = 64;
/// Their keys all begin with a file's id.
const TABLES: [Table; 5] = [Table::Inode, Table::Listing, Table::Link, Table::Xattr, Table::Segment];

pub struct Past {
    top: FileId,
    /// Later files were in no tree yet.
    last_file: FileId,
    /// `None` for a row that did not exist.
    kept: BTreeMap<Key, Option<Bytes>>,
    kept_bytes: usize,
    /// Some folders that were not in the tree.
    outside: HashSet<FileId>,
    /// A value could not be kept.
    pub is_spoilt: bool,
}

/// Some rows, and the key at which more may follow.
pub struct Page {
    pub rows: Vec<(Key, Bytes)>,
    pub next: Option<Key>,
}

impl Tables {
    /// This is the moment.
    pub(super) fn begin_past(&mut self, top: FileId) -> Result<(), FsError> {
        let (last_file, kept, outside) = (self.last_file_id()?, BTreeMap::new(), HashSet::default());
        self.past = Some(Past { top, last_file, kept, kept_bytes: 0, outside, is_spoilt: false });
        Ok(())
    }

    /// Before a row changes.
    pub fn keep_past(&mut self, key: &Key) {
        let outcome = self.value_to_keep(key);
        let Some(past) = &mut self.past else { return };
        if let Ok(Some(value)) = &outcome {
            past.kept_bytes += ROW_OVERHEAD_BYTES + key.len() + value.as_ref().map_or(0, Bytes::len);
            // A copy, as the value may be a slice of one of the engine's blocks.
            past.kept.insert(key.clone(), value.as_deref().map(Bytes::copy_from_slice));
        }
        past.is_spoilt |= outcome.is_err() || past.kept_bytes > KEPT_BYTES_MAX;
    }

    fn value_to_keep(&mut self, key: &Key) -> Result<Option<Option<Bytes>>, FsError> {
        let is_new = self.past.as_ref().is_some_and(|past| !past.is_spoilt && !past.kept.contains_key(key));
        if !is_new || !TABLES.iter().any(|&table| table as u8 == key[0]) {
            return Ok(None);
        }
        let mut numbers = &key[1..];
        let Some(inode) = self.member_then(FileId(numbers.get_u64()))? else { return Ok(None) };
        // Readers stop at the folder's last cookie, so new names cost nothing.
        if key[0] == Table::Listing as u8 && numbers.get_u64() > inode.folder()?.last_cookie {
            return Ok(None);
        }
        self.store().get(key).map(Some).map_err(unreadable)
    }

    /// The inode as it was, if it was in the tree. Now and then also one that has only come into it since.
    fn member_then(&mut self, file: FileId) -> Result<Option<Inode>, FsError> {
        let Some(past) = &self.past else { return Ok(None) };
        if past.is_spoilt || file > past.last_file || past.outside.contains(&file) {
            return Ok(None);
        }
        let top = past.top;
        match self.get_then::<Inode>(&inode_key(file))? {
            Some(inode) if self.lies_within(&inode, top)? => Ok(Some(inode)),
            _ => Ok(None),
        }
    }

    pub fn is_being_copied(&mut self, file: FileId) -> Result<bool, FsError> {
        Ok(self.member_then(file)?.is_some())
    }

    /// By any of its names: at the moment that is kept or, if there is none, now.
    pub fn lies_within(&mut self, inode: &Inode, top: FileId) -> Result<bool, FsError> {
        let Some(home) = &inode.home else { return Ok(inode.id == top) };
        if top == ROOT || inode.id == top || self.folder_lies_within(home.folder, top)? {
            return Ok(true);
        }
        if inode.is_directory() || inode.links == 1 {
            return Ok(false);
        }
        let links = Table::Link.key().number(inode.id.0);
        let Page { rows, next } = self.scan_then(&links, &links, LINKS_SEARCHED_MAX)?;
        for (key, value) in rows {
            if self.folder_lies_within(decode::<Home>(&key, value)?.folder, top)? {
                return Ok(true);
            }
        }
        Ok(next.is_some())
    }

    fn folder_lies_within(&mut self, folder: FileId, top: FileId) -> Result<bool, FsError> {
        let mut step = Some(folder);
        // A newer folder has no kept parent, and its present one could lead round in a circle.
        while let Some(at) = step.filter(|at| {
            self.past.as_ref().is_none_or(|past| *at <= past.last_file && !past.outside.contains(at))
        }) {
            if at == top || self.past.as_ref().is_some_and(|past| past.is_spoilt) {
                return Ok(at == top);
            }
            step = self.get_then::<Inode>(&inode_key(at))?.and_then(|inode| Some(inode.home?.folder));
        }
        if let Some(past) = self.past.as_mut().filter(|past| past.outside.len() < OUTSIDE_FOLDERS_MAX) {
            past.outside.insert(folder);
        }
        Ok(false)
    }

    pub(super) fn may_have_changed(&self, key: &Key) -> bool {
        self.past.as_ref().is_some_and(|past| past.kept.contains_key(key))
    }

    pub fn get_then<T: Xdr>(&mut self, key: &Key) -> Result<Option<T>, FsError> {
        match self.past.as_ref().and_then(|past| past.kept.get(key)) {
            Some(value) => value.clone().map(|value| decode(key, value)).transpose(),
            None => self.get(key),
        }
    }

    /// A page may have few rows or none, and yet not be the last.
    pub(super) fn scan_then(&mut self, prefix: &Key, from: &Key, limit: usize) -> Result<Page, FsError> {
        let stored = self.store().scan(prefix, from, limit).map_err(unreadable)?;
        let mut last = stored.get(limit - 1).map(|(key, _)| Key::from(&key[..]));
        let mut rows: BTreeMap<_, _> =
            stored.into_iter().map(|(key, value)| (Key::from(&key[..]), Some(value))).collect();
        if let Some(past) = &self.past {
            let range = (Bound::Included(from), last.as_ref().map_or(Bound::Unbounded, Bound::Included));
            let kept = past.kept.range::<Key, _>(range).take_while(|(key, _)| key.starts_with(prefix));
            let kept: Vec<_> = kept.take(limit).map(|(key, value)| (key.clone(), value.clone())).collect();
            last = kept.get(limit - 1).map(|(key, _)| key.clone()).or(last);
            rows.extend(kept);
        }
        let next = last.map(|last| last.bytes(&[0]));
        let rows = rows.into_iter().take_while(|(key, _)| next.as_ref().is_none_or(|next| key < next));
        Ok(Page { rows: rows.filter_map(|(key, value)| Some((key, value?))).collect(), next })
    }

    /// For what one file has only so many of.
    pub(super) fn all_then(&mut self, prefix: &Key) -> Result<Vec<(Key, Bytes)>, FsError> {
        Ok(self.scan_then(prefix, prefix, usize::MAX)?.rows)
    }
}
