//! Bringing a tree to a moment at which all its data is sealed.
//!
//! First, while everybody works on, files in doubt are waited for, write delegations are recalled and closed files are
//! sealed. Then the tree is *paused*: whoever needs a write layout or a redirect there, or moves something in, waits,
//! and the remaining files are sealed. A program cannot get past a write that waits, so the tree then is what a power cut could have left.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use fanfs_control::Meter;
use fanfs_layout::FileId;
use tokio::time::Instant;

use crate::error::FsError;
use crate::fs::{FileSystem, Tx};
use crate::namespace::{lies_within, shown_path};
use crate::schema::{Inode, UNSEALED};
use crate::state::Use;
use crate::txn::Pager;
use crate::txn::{Retry, Txn};

/// How long the wait lasts while no file gets sealed. It is enough for a silent data server and a hung drive together.
const STALL_TIME_MAX: Duration = Duration::from_secs(15);
/// How long files in doubt are waited for. None stays in doubt as long, unless its writer cannot write.
const DOUBT_TIMEOUT: Duration = Duration::from_secs(180);

/// Gives the file's inode, if it lies at or below `top`.
fn member(txn: &mut Txn, file: FileId, top: FileId) -> Result<Option<Arc<Inode>>, FsError> {
    match txn.find_inode(file)? {
        Some(inode) if lies_within(txn, &inode, top)? => Ok(Some(inode)),
        _ => Ok(None),
    }
}

/// Recalls the tree's write delegations, whose holders may have data and times that nobody else knows.
async fn recall_delegations(fs: &FileSystem, top: FileId) -> Result<(), FsError> {
    let files = fs.state().files().select(|state| state.is_write_delegated());
    // All are recalled before any is waited for, so that their round trips overlap.
    for retry in [Retry::Never, Retry::Forever] {
        for &file in &files {
            let recall = fs.run(retry, |tx| match member(tx, file, top)? {
                Some(_) => tx.state().clear_delegations(None, file, Use::Read),
                None => Ok(()),
            });
            recall.await.provisional().or_else(FsError::unless_wait)?;
            tokio::task::coop::consume_budget().await;
        }
    }
    Ok(())
}

/// Sets the sealing of a file going if it is in the tree and its time has come. Says whether it is to be waited for.
fn seal_member(tx: &mut Tx, file: FileId, top: FileId) -> Result<bool, FsError> {
    let is_due = tx.fs().snapshots().is_paused() || !tx.state().may_be_written(file)?;
    if !is_due || !member(tx, file, top)?.is_some_and(|inode| inode.is_unsealed()) {
        return Ok(false);
    }
    tx.objects().seal(file)?;
    Ok(true)
}

/// Gives those of `files` that are to be waited for.
async fn seal_members(fs: &FileSystem, files: Vec<FileId>, top: FileId) -> Result<Vec<FileId>, FsError> {
    let mut unsealed = Vec::new();
    for file in files {
        match fs.attempt(|tx| seal_member(tx, file, top)).await {
            Ok(false) => {}
            Ok(true) | Err(FsError::Wait) => unsealed.push(file),
            Err(error) => return Err(error),
        }
    }
    Ok(unsealed)
}

async fn await_sealed(fs: &FileSystem, mut files: Vec<FileId>, top: FileId) -> anyhow::Result<()> {
    let (mut progress_at, mut budget) = (Instant::now(), fs.db().retry_budget());
    loop {
        let count = files.len();
        files = seal_members(fs, files, top).await?;
        let Some(&first) = files.first() else { return Ok(()) };
        if files.len() < count {
            progress_at = Instant::now();
        } else if progress_at.elapsed() >= STALL_TIME_MAX {
            let path = fs.attempt(|tx| shown_path(tx, first)).await?;
            bail!("no data server that holds the newest data of {path:?} answers; see `fanfs status`");
        }
        budget.wait().await;
    }
}

/// Seals the tree's files. All are set going before any is waited for, so that their round trips overlap.
async fn seal_tree(fs: &FileSystem, top: FileId, meter: &Meter) -> anyhow::Result<()> {
    let (mut pages, mut pager) = (Vec::new(), Pager::by_file(fs.db(), UNSEALED.all()));
    while !pager.has_ended() {
        let (files, rest) = fs.attempt(|tx| pager.scan(tx)).await?;
        let unsealed = seal_members(fs, files, top).await?;
        if !unsealed.is_empty() {
            pages.push(unsealed);
        }
        pager = rest;
        fs.db().commits().room().await;
    }
    let total = pages.len() as u64;
    for (files, done) in pages.into_iter().zip(0..) {
        meter.set("sealing files", done, total);
        await_sealed(fs, files, top).await?;
    }
    Ok(())
}

/// Pauses the tree below `top` with all its data sealed. It may be left paused also if this fails.
pub(super) async fn pause(fs: &FileSystem, top: FileId, meter: &Meter) -> anyhow::Result<()> {
    meter.set("waiting for clients to write again after a fault", 0, 0);
    fs.await_certainty(top, DOUBT_TIMEOUT).await?;
    meter.set("recalling write delegations", 0, 0);
    recall_delegations(fs, top).await?;
    seal_tree(fs, top, meter).await?;
    fs.attempt(|tx| fs.snapshots().pause(tx, top)).await?;
    seal_tree(fs, top, meter).await.context("cannot stop the writers")
}
