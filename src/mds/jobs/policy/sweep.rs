//! Reviewing everything below a directory. The queue is stored, so a restart resumes it.
//!
//! A page is read in one transaction, each of its files is reviewed in another, and a last one moves the directory's
//! bookmark on. If the directory has been queued again meanwhile, its bookmark stays at the start.

use fanfs_layout::FileId;
use fanfs_store::Sequence;

use super::PolicyJob;
use crate::error::FsError;
use crate::fs::Tx;
use crate::limits::PAGE_ROWS;
use crate::namespace::DirectoryPage;
use crate::schema::{Bookmark, Cookie, REVIEWS};
use crate::txn::{Retry, Txn};

/// The place of a bookmark whose first page has been begun. It is reserved, and so lies before every entry, but differs
/// from that of a directory which has just been queued.
const BEGUN: Cookie = Cookie(1);

fn next_queued(txn: &mut Txn, from: FileId) -> Result<Option<FileId>, FsError> {
    Ok(txn.scan_values(&REVIEWS.all().from(&REVIEWS.at(from)), 1)?.pop().map(|(row, _)| row.file()))
}

/// Gives the next page of a queued directory, and the bookmark that it has while the page is reviewed.
fn begin_page(tx: &mut Tx, directory: FileId) -> Result<(DirectoryPage, Bookmark), FsError> {
    let row = REVIEWS.at(directory);
    let mut bookmark = tx.get_for_update(&row)?.ok_or(FsError::NotFound)?;
    let page = DirectoryPage::read(tx, bookmark)?;
    if bookmark.after == Cookie::default() {
        bookmark.after = BEGUN;
        tx.put(&row, &bookmark);
    }
    if let Some(snapshots) = page.snapshots {
        tx.fs().policies().queue_sweep(tx, snapshots);
    }
    Ok((page, bookmark))
}

fn end_page(tx: &mut Tx, page: &DirectoryPage, bookmark: Bookmark) -> Result<(), FsError> {
    let row = REVIEWS.at(page.directory);
    if tx.get_for_update(&row)? == Some(bookmark) {
        tx.set(&row, page.rest.as_ref());
    }
    for &directory in &page.subdirectories {
        tx.fs().policies().queue_sweep(tx, directory);
    }
    Ok(())
}

impl PolicyJob {
    /// Reviews about a page of entries, and says whether there may be more to do. The queue is read at `from`, which is
    /// where the last turn has ended, since a scan is slow to pass deleted rows.
    pub(super) async fn sweep_some(&self, from: &mut FileId) -> Result<bool, FsError> {
        let (policies, mut sequence, mut rows) = (self.fs.policies(), Sequence::default(), 0);
        while rows < PAGE_ROWS
            && let Some(request) = policies.pending_sweep()
        {
            match self.fs.attempt(|tx| next_queued(tx, *from)).await? {
                Some(directory) => {
                    // A directory that fails stays queued, and comes up again after the others.
                    *from = FileId(directory.0 + 1);
                    rows += self.sweep_page(directory, &mut sequence).await?;
                    *from = directory;
                }
                None if *from == FileId(0) => policies.note_swept(request),
                None => *from = FileId(0),
            }
        }
        if rows > 0 {
            self.fs.db().commits().durable(sequence).await;
            self.fs.db().note_progress();
        }
        Ok(policies.pending_sweep().is_some())
    }

    /// Reviews the next page of a queued directory, and says how many rows that has dealt with.
    async fn sweep_page(&self, directory: FileId, sequence: &mut Sequence) -> Result<usize, FsError> {
        let (page, bookmark) = self.fs.attempt(|tx| begin_page(tx, directory)).await?;
        let files: Vec<_> = page.own_files().map(|file| file.inode.id).collect();
        for file in files {
            self.change_or_skip(sequence, |tx| tx.review(file, false)).await?;
        }
        self.fs.run(Retry::Never, |tx| end_page(tx, &page, bookmark)).await.merge_into(sequence)?;
        let file_rows: usize = page.files.iter().map(|file| 1 + file.inode.segment_limit()).sum();
        Ok(if page.rest.is_some() { PAGE_ROWS } else { 1 + page.subdirectories.len() + file_rows })
    }
}
