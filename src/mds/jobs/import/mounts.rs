//! What a run notes of its source's [`crate::jobs::mover::Mounts`], and how it compares with that before it changes anything.

use anyhow::bail;
use bytes::Bytes;
use fanfs_control::Source;
use fanfs_control::import::{Cursor, MountIdentity, Question, ScanReply, SourcePage};
use fanfs_layout::FileId;

use super::ledger::has_records;
use super::merge::Place;
use super::scanner::{Scanner, UNEXPECTED, ask};
use crate::error::{FsError, quoted};
use crate::fs::FileSystem;
use crate::schema::{ImportJob, Ledger};
use crate::txn::Txn;

pub const NO_MOUNT_POINT: &str = "it is no longer a mount point";
const IS_EMPTY: &str = "it has become empty, as a NAS is when not mounted";
const IS_ANOTHER: &str = "it is another directory than before, as when a NAS is not mounted";
pub const ACCEPT_EMPTY: &str = "if that is as it should be, add --accept-empty";

/// Says why the first page of a directory that an earlier run has seen may show a bare mount point.
pub fn doubt_mount(
    txn: &mut Txn,
    top: FileId,
    origin: FileId,
    page: &SourcePage,
) -> Result<Option<String>, FsError> {
    let (ledger, MountIdentity { is_mount_point, inode, .. }) = (Ledger(top), page.mount_identity);
    let reason = if !is_mount_point && txn.get(&ledger.mount_point(origin))?.is_some() {
        NO_MOUNT_POINT
    } else if origin != top {
        return Ok(None);
    } else if page.entries.is_empty() && page.skipped.is_empty() && page.next.is_none() {
        IS_EMPTY
    } else if txn.get(&ledger.top_inode())?.is_some_and(|known| known != inode)
        && !knows_a_file(txn, top, page)?
    {
        IS_ANOTHER
    } else {
        return Ok(None);
    };
    Ok(Some(format!("{reason}; {ACCEPT_EMPTY}")))
}

/// Says whether the ledger has any file on a page of the source's top. Directories do not count, since a job that ran
/// without the NAS may have made the same ones on its mount point.
fn knows_a_file(txn: &mut Txn, top: FileId, page: &SourcePage) -> Result<bool, FsError> {
    let files = page.entries.iter().filter(|entry| !entry.item.is_directory());
    let rows = files.map(|entry| Ledger(top).record(top, &entry.name));
    txn.preload(rows.clone())?;
    for row in rows {
        if txn.get(&row)?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Notes what the source's directory lies on.
pub fn note_mount(
    txn: &mut Txn,
    job: &ImportJob,
    place: &Place,
    identity: MountIdentity,
) -> Result<(), FsError> {
    let (ledger, Source::Directory(_)) = (Ledger(job.top), &job.source) else { return Ok(()) };
    let (point, path) = (ledger.mount_point(place.origin), ledger.mount_path(place.origin));
    if identity.is_mount_point {
        txn.put(&point, &());
        txn.put(&path, &place.path);
    } else if txn.get(&point)?.is_some() {
        txn.delete(&point);
        txn.delete(&path);
    }
    if place.path.is_empty() {
        txn.put(&ledger.top_inode(), &identity.inode);
    }
    Ok(())
}

/// Fails if the source's top looks like a bare mount point. A run looks for itself too, but by then the top directory
/// would have the attributes of that.
pub async fn check_still_mounted(
    fs: &FileSystem,
    job: &ImportJob,
    scanner: &impl Scanner,
) -> anyhow::Result<()> {
    let list = Question::List { path: Bytes::new(), cursor: Cursor::Start };
    let ScanReply::Page(page) = ask(scanner, &job.source, list).await? else { bail!(UNEXPECTED) };
    let doubt = fs.commit(|tx| {
        if has_records(tx, Ledger(job.top), job.top)? {
            doubt_mount(tx, job.top, job.top, &page)
        } else {
            Ok(None)
        }
    });
    if let Some(reason) = doubt.await? {
        bail!("nothing was changed, because of {}: {reason}", quoted(job.source.address()));
    }
    Ok(())
}
