//! Walks over the files below a directory, a page to a transaction, while they may change.

use std::sync::Arc;

use bytes::Bytes;
use fanfs_layout::FileId;

use super::directory::listing;
use crate::error::FsError;
use crate::limits::PAGE_ROWS;
use crate::schema::{Bookmark, Cookie, INODES, Inode};
use crate::txn::Txn;

/// A page ends with the file that reaches this many segments, so that those too can be read in one transaction.
const SEGMENTS_PER_PAGE: usize = 1024;

/// A regular file, under one of its names.
pub struct WalkedFile {
    pub name: Bytes,
    pub inode: Arc<Inode>,
}

/// A part of one directory.
pub struct DirectoryPage {
    pub directory: FileId,
    pub subdirectories: Vec<FileId>,
    /// The directory's `.snapshot`, which comes with its first page.
    pub snapshots: Option<FileId>,
    pub files: Vec<WalkedFile>,
    /// How many entries have been passed over because their records are damaged or missing.
    pub damaged: usize,
    /// Where the next page of the directory begins.
    pub rest: Option<Bookmark>,
}

impl DirectoryPage {
    /// Fails only if the store has, which is worth another try.
    pub fn read(txn: &mut Txn, Bookmark { directory, after }: Bookmark) -> Result<Self, FsError> {
        let mut page = Self {
            directory,
            subdirectories: Vec::new(),
            snapshots: None,
            files: Vec::new(),
            damaged: 0,
            rest: None,
        };
        if after == Cookie::default() {
            let inode = txn.find_inode(directory);
            page.snapshots =
                page.unless_damaged(txn, inode)?.flatten().and_then(|inode| inode.snapshot_directory());
        }
        let entries = txn.scan_each(&listing(directory, after), PAGE_ROWS)?;
        txn.preload(entries.iter().filter_map(|(_, entry)| Some(INODES.at(entry.as_ref().ok()?.file))))?;
        let mut segments = 0;
        for (count, (row, entry)) in (1..).zip(entries) {
            let found =
                entry.and_then(|entry| Ok(WalkedFile { inode: txn.inode(entry.file)?, name: entry.name }));
            match page.unless_damaged(txn, found)? {
                Some(file) if file.inode.is_directory() => page.subdirectories.push(file.inode.id),
                Some(file) if file.inode.file().is_ok() => {
                    segments += file.inode.segment_limit();
                    page.files.push(file);
                }
                _ => {}
            }
            if count == PAGE_ROWS || segments >= SEGMENTS_PER_PAGE {
                page.rest = row.number(1).map(|cookie| Bookmark { directory, after: Cookie(cookie) });
                break;
            }
        }
        Ok(page)
    }

    fn unless_damaged<T>(&mut self, txn: &Txn, read: Result<T, FsError>) -> Result<Option<T>, FsError> {
        match read {
            Err(FsError::Io | FsError::Stale) if !txn.has_failed_read() => {
                self.damaged += 1;
                Ok(None)
            }
            read => read.map(Some),
        }
    }

    /// Gives the files whose newest name is on this page, so that one with hard links comes up once in a walk.
    pub fn own_files(&self) -> impl Iterator<Item = &WalkedFile> {
        self.files.iter().filter(|file| {
            file.inode
                .link
                .as_ref()
                .is_some_and(|link| link.directory == self.directory && link.name == file.name)
        })
    }
}

/// A walk finds every file that stays where it is. It keeps no paths, and at most a page of ids for each level.
pub struct Walk {
    ahead: Vec<Bookmark>,
    enters_snapshots: bool,
}

impl Walk {
    pub fn below(directory: FileId) -> Self {
        Self { ahead: vec![Bookmark::start_of(directory)], enters_snapshots: false }
    }

    pub fn with_snapshots(self) -> Self {
        Self { enters_snapshots: true, ..self }
    }

    /// Takes the place of the next page, or gives `None` at the end. [`Self::descend`] must follow.
    pub fn take_next(&mut self) -> Option<Bookmark> {
        self.ahead.pop()
    }

    /// Adds what lies behind and below a page that has been read.
    pub fn descend(&mut self, page: &DirectoryPage) {
        self.ahead.extend(page.rest);
        let below =
            page.subdirectories.iter().copied().chain(page.snapshots.filter(|_| self.enters_snapshots));
        self.ahead.extend(below.map(Bookmark::start_of));
    }
}
