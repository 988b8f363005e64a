//! Deleting, in the background, the trees that hang nowhere: deleted snapshots, and copies that were never finished.
//! The pins that a copy has left go the same way.

use std::sync::Arc;
use std::time::Duration;

use fanfs_layout::{FileId, ObjectId};
use fanfs_store::Sequence;
use tokio::sync::{Mutex, MutexGuard, Notify};
use tokio::time::{sleep, timeout};
use tracing::error;

use crate::error::FsError;
use crate::fs::{FileSystem, Tx};
use crate::limits::PAGE_ROWS;
use crate::namespace;
use crate::namespace::{detach, listing};
use crate::schema::{Bookmark, Cookie, Entry, INODES, NOWHERE, PINS, Rows, TRASH};
use crate::state::Use;
use crate::txn::{Retry, Txn};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// What was passed over is tried again this often, since a store's error may pass.
const DAMAGE_RETRY_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Trash {
    fs: Arc<FileSystem>,
    /// The lock that is held while a tree is copied, and for each step of emptying the trash.
    in_use: Mutex<()>,
    has_work: Notify,
}

/// The entries of a directory that one transaction drops.
struct Batch {
    /// The entries whose records can be read.
    entries: Vec<Entry>,
    /// Where the directory goes on behind them.
    rest: Bookmark,
    is_last: bool,
    /// How many entries and segments they are.
    rows: usize,
}

pub(super) fn put_in_trash(txn: &mut Txn, directory: FileId) {
    txn.put(&TRASH.at(directory), &Bookmark::start_of(directory));
}

/// Puts a directory that has just lost its name in the trash, with all below it.
pub(super) fn discard_directory(txn: &mut Txn, directory: FileId) -> Result<(), FsError> {
    txn.inode_mut(directory)?.directory_mut()?.parent = NOWHERE;
    put_in_trash(txn, directory);
    Ok(())
}

impl Batch {
    /// Reads the next entries of the first directory in the trash whose id is at least `from`.
    fn read(txn: &mut Txn, from: FileId) -> Result<Option<Self>, FsError> {
        let Some((row, bookmark)) = txn.scan_each(&TRASH.all().from(&TRASH.at(from)), 1)?.pop() else {
            return Ok(None);
        };
        let rest = bookmark.unwrap_or(Bookmark::start_of(row.file()));
        let page = txn.scan_each(&listing(rest.directory, rest.after), PAGE_ROWS)?;
        txn.preload(page.iter().filter_map(|(_, entry)| Some(INODES.at(entry.as_ref().ok()?.file))))?;
        let mut batch = Self { entries: Vec::new(), rest, is_last: page.len() < PAGE_ROWS, rows: 0 };
        for (row, entry) in page {
            let inode = entry.as_ref().ok().and_then(|entry| txn.inode(entry.file).ok());
            let rows = 1 + inode.map_or(0, |inode| inode.segment_limit());
            // A large file has a transaction to itself.
            if batch.rows > 0 && batch.rows + rows > PAGE_ROWS {
                batch.is_last = false;
                break;
            }
            batch.rows += rows;
            batch.rest.after = Cookie(row.number(1).ok_or(FsError::Io)?);
            batch.entries.extend(entry);
        }
        Ok(Some(batch))
    }
}

/// Drops an entry of a directory in the trash. No walk from there reaches the root before or after, so the tree keeps
/// its shape although a subdirectory loses its parent.
fn drop_entry(tx: &mut Tx, directory: FileId, entry: &Entry) -> Result<(), FsError> {
    detach(tx, directory, entry)?;
    let inode = tx.inode_mut(entry.file)?;
    if inode.is_directory() {
        return discard_directory(tx, entry.file);
    }
    inode.links -= 1;
    tx.dispose(entry.file)?;
    // A delegation would keep the file for as long as its client likes.
    tx.state().clear_delegations(None, entry.file, Use::Change).or_else(FsError::unless_wait)
}

fn drop_entries(tx: &mut Tx, directory: FileId, entries: &[Entry]) -> Result<(), FsError> {
    for entry in entries {
        match drop_entry(tx, directory, entry) {
            // The run is void. It goes on so that the rows which the other entries miss are fetched too.
            Err(FsError::Restart) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

/// Moves a directory's bookmark behind a batch, or deletes the directory after its last. One with a damaged entry stays
/// in the trash with only that.
fn finish_batch(txn: &mut Txn, batch: &Batch) -> Result<(), FsError> {
    let directory = batch.rest.directory;
    if !batch.is_last {
        txn.put(&TRASH.at(directory), &batch.rest);
    } else if txn
        .inode_for_update(directory)
        .and_then(|inode| inode.directory())
        .is_ok_and(|body| body.entries == 0)
    {
        txn.delete(&TRASH.at(directory));
        namespace::delete(txn, directory)?;
    } else {
        put_in_trash(txn, directory);
    }
    Ok(())
}

/// Takes a damaged or missing record for success, so that it holds up nothing else.
fn despite_damage(outcome: Result<(), FsError>) -> Result<(), FsError> {
    match outcome {
        Err(FsError::Io | FsError::Stale) => Ok(()),
        outcome => outcome,
    }
}

impl Trash {
    pub fn new(fs: Arc<FileSystem>) -> Self {
        Self { fs, in_use: Mutex::default(), has_work: Notify::new() }
    }

    /// Keeps all that is in the trash, and every pin, until the guard is dropped.
    pub async fn hold(&self) -> MutexGuard<'_, ()> {
        self.in_use.lock().await
    }

    /// Has the trash looked at again.
    pub fn wake(&self) {
        self.has_work.notify_one();
    }

    /// Runs for as long as the server does.
    pub async fn keep_empty(&self) {
        // In grace every file may be open, and would be kept as an orphan.
        self.fs.await_end_of_grace().await;
        loop {
            match self.empty().await {
                Ok(()) if self.fs.db().damage().is_empty() => self.has_work.notified().await,
                Ok(()) => _ = timeout(DAMAGE_RETRY_INTERVAL, self.has_work.notified()).await,
                // It has logged why.
                Err(_) => sleep(RETRY_INTERVAL).await,
            }
        }
    }

    async fn empty(&self) -> Result<(), FsError> {
        // A transaction that has begun before the end of a copy may be about to make a pin.
        self.fs.attempt(|tx| tx.run_alone()).await?;
        let mut pins = Some(PINS.all());
        while let Some(rows) = pins {
            pins = self.drop_pins(rows).await?;
        }
        // A copy's directories have higher ids than their parents, so one pass over the table finds them all.
        let mut next = Some(FileId(0));
        while let Some(from) = next {
            next = self.drop_trees(from).await?;
        }
        Ok(())
    }

    async fn end_turn(&self, sequence: Sequence) {
        self.fs.db().commits().durable(sequence).await;
        tokio::task::yield_now().await;
    }

    /// Drops a page of pins, and gives the rows that may follow.
    async fn drop_pins(&self, rows: Rows<ObjectId>) -> Result<Option<Rows<ObjectId>>, FsError> {
        let (_held, mut sequence) = (self.hold().await, Sequence::default());
        let pins = self.fs.attempt(|tx| tx.scan_each(&rows, PAGE_ROWS)).await?;
        for (_, pin) in &pins {
            let unpin = self.fs.run(Retry::Never, |tx| tx.objects().unpin((*pin)?));
            despite_damage(unpin.await.merge_into(&mut sequence))?;
        }
        self.end_turn(sequence).await;
        Ok(pins.last().map(|(last, _)| rows.after(last)))
    }

    /// Drops about a page of rows from the directories at and after `from`, and gives the one at which to go on.
    async fn drop_trees(&self, from: FileId) -> Result<Option<FileId>, FsError> {
        let (_held, mut sequence) = (self.hold().await, Sequence::default());
        let (mut next, mut rows) = (Some(from), 0);
        while let Some(from) = next.filter(|_| rows < PAGE_ROWS) {
            next = match self.fs.attempt(|tx| Batch::read(tx, from)).await? {
                Some(batch) => {
                    self.drop_batch(&batch, &mut sequence).await?;
                    rows += 1 + batch.rows;
                    Some(FileId(batch.rest.directory.0 + u64::from(batch.is_last)))
                }
                None => None,
            };
        }
        self.end_turn(sequence).await;
        Ok(next)
    }

    /// Drops a batch in one transaction, or each entry in its own if a record is damaged.
    async fn drop_batch(&self, batch: &Batch, sequence: &mut Sequence) -> Result<(), FsError> {
        let directory = batch.rest.directory;
        let whole = self.fs.run(Retry::Never, |tx| {
            drop_entries(tx, directory, &batch.entries)?;
            finish_batch(tx, batch)
        });
        match whole.await.merge_into(sequence) {
            Err(FsError::Io | FsError::Stale) => {}
            outcome => return outcome,
        }
        for entry in &batch.entries {
            let outcome = self.fs.attempt(|tx| drop_entry(tx, directory, entry)).await;
            // A record that is there but damaged has been logged.
            if outcome == Err(FsError::Stale) {
                error!("directory {} in the trash refers to a missing record; run `fanfs fsck`", directory.0);
            }
            despite_damage(outcome)?;
        }
        despite_damage(self.fs.run(Retry::Never, |tx| finish_batch(tx, batch)).await.merge_into(sequence))
    }
}
