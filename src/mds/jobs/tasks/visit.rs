//! Going through many files or objects for a command, in short transactions.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Context;
use fanfs_layout::{FileId, ObjectId, SegmentIndex};
use fanfs_store::Sequence;

use crate::error::{FsError, quoted};
use crate::fs::{FileSystem, Tx};
use crate::limits::PAGE_ROWS;
use crate::namespace::Walk;
use crate::schema::{INODES, Inode, OBJECTS, Object, SEGMENTS, UNSEALED};
use crate::txn::{Pager, Retry, Txn};

/// A pass over regular files, each of which gets transactions of its own.
pub(super) struct Visit<'a> {
    fs: &'a FileSystem,
    walk: Option<Walk>,
    ahead: VecDeque<FileId>,
    /// How many of the files ahead have had their records fetched.
    fetched: usize,
    /// The last commit on which the outcomes so far rest.
    sequence: Sequence,
}

impl<'a> Visit<'a> {
    pub fn of_files(fs: &'a FileSystem, files: Vec<FileId>) -> Self {
        Self { fs, walk: None, ahead: files.into(), fetched: 0, sequence: Sequence::default() }
    }

    /// Visits the regular files at or below `top`.
    pub fn of_tree(fs: &'a FileSystem, top: &Inode) -> Self {
        if top.is_directory() {
            Self { walk: Some(Walk::below(top.id)), ..Self::of_files(fs, Vec::new()) }
        } else {
            Self::of_files(fs, vec![top.id])
        }
    }

    pub fn with_snapshots(self) -> Self {
        Self { walk: self.walk.map(Walk::with_snapshots), ..self }
    }

    /// Gives the next file. After the last, it returns once all outcomes would survive a crash.
    pub async fn next(&mut self) -> Result<Option<FileId>, FsError> {
        while self.ahead.is_empty()
            && let Some(walk) = &mut self.walk
        {
            match self.fs.next_page(walk).await? {
                // A command must not succeed for files that it could not see.
                Some(page) if page.damaged > 0 => return Err(FsError::Io),
                Some(page) => self.ahead.extend(page.files.iter().map(|file| file.inode.id)),
                None => self.walk = None,
            }
        }
        if self.fetched == 0 {
            self.fs.db().commits().durable(self.sequence).await;
            let files = Vec::from_iter(self.ahead.iter().copied().take(PAGE_ROWS));
            self.fs.attempt(|tx| preload_files(tx, &files)).await?;
            self.fetched = files.len();
        }
        self.fetched = self.fetched.saturating_sub(1);
        Ok(self.ahead.pop_front())
    }

    /// Runs `body` on a file for as long as it has to wait. Gives `None` if the file has been deleted.
    pub async fn run<T>(
        &mut self,
        file: FileId,
        mut body: impl FnMut(&mut Tx, &Inode) -> Result<T, FsError>,
    ) -> Result<Option<T>, FsError> {
        let run =
            self.fs.run(Retry::Forever, |tx| tx.find_inode(file)?.map(|inode| body(tx, &inode)).transpose());
        let outcome = run.await.merge_into(&mut self.sequence);
        tokio::task::coop::consume_budget().await;
        outcome
    }
}

/// Fetches the records of many files together, as far as their first objects, which is all that most files have.
pub(super) fn preload_files(txn: &mut Txn, files: &[FileId]) -> Result<(), FsError> {
    let firsts = Vec::from_iter(files.iter().map(|&file| SEGMENTS.at((file, SegmentIndex::FIRST))));
    txn.preload(files.iter().map(|&file| INODES.at(file)))?;
    txn.preload(firsts.iter().cloned())?;
    // A damaged record is reported when its file's turn comes.
    let objects =
        Vec::from_iter(firsts.iter().filter_map(|row| Some(OBJECTS.at(txn.peek(row).ok()??.object))));
    txn.preload(objects)
}

/// Gives the regular file or the directory at `path`. A symbolic link must not pass for an empty tree.
pub(super) async fn tree_named(fs: &FileSystem, path: &[u8]) -> anyhow::Result<Arc<Inode>> {
    let top = fs.named(path).await?;
    if !top.is_directory() {
        top.file().with_context(|| quoted(path))?;
    }
    Ok(top)
}

/// Gives the files that have a segment which may take writes.
pub(super) async fn unsealed_files(fs: &FileSystem) -> Result<Vec<FileId>, FsError> {
    let (mut files, mut pager) = (Vec::new(), Pager::by_file(fs.db(), UNSEALED.all()));
    while let Some(page) = fs.next_records(&mut pager).await? {
        files.extend(page);
    }
    Ok(files)
}

/// Gives those of the objects that still exist.
pub(super) fn find_objects(txn: &mut Txn, ids: &[ObjectId]) -> Result<Vec<Arc<Object>>, FsError> {
    txn.preload(ids.iter().map(|&id| OBJECTS.at(id)))?;
    ids.iter().filter_map(|&id| txn.find_object(id).transpose()).collect()
}
