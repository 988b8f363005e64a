//! Reading what earlier runs have stored, and deleting it once it is of no use.

use fanfs_layout::FileId;

use crate::error::FsError;
use crate::fs::FileSystem;
use crate::objects::source_usage;
use crate::schema::{IMPORTS, ImportJob, Ledger, Rows};
use crate::txn::Txn;

const ROWS_PER_TRANSACTION: usize = 1024;

/// Says whether the ledger has any name of the source's directory that has this origin.
pub fn has_records(txn: &mut Txn, ledger: Ledger, origin: FileId) -> Result<bool, FsError> {
    Ok(!txn.scan_values(&ledger.records_after(origin, b""), 1)?.is_empty())
}

/// Says whether `source retire` has succeeded for the import into this directory.
pub fn is_retired(txn: &mut Txn, top: FileId) -> Result<bool, FsError> {
    Ok(txn.get(&Ledger(top).retired())?.is_some())
}

/// Says whether the source may have names that are not here.
pub fn is_unfinished(txn: &mut Txn, top: FileId) -> Result<bool, FsError> {
    let (ledger, Some(job)) = (Ledger(top), txn.get(&IMPORTS.at(top))?) else { return Ok(false) };
    // Release 0.1 kept no mark, but counted the names only at the end of a run.
    let was_interrupted = job.names == 0 && has_records(txn, ledger, top)?;
    let is_marked = txn.get(&ledger.unfinished())?.is_some();
    Ok(txn.find_inode(top)?.is_some() && (is_marked || was_interrupted))
}

pub async fn all_jobs(fs: &FileSystem) -> Result<Vec<ImportJob>, FsError> {
    fs.commit(|tx| tx.scan_all(&IMPORTS.all())).await
}

/// Deletes the ledgers of the imports whose directories are gone, and on whose sources nothing depends.
pub async fn forget_deleted_imports(fs: &FileSystem) -> Result<(), FsError> {
    for job in all_jobs(fs).await? {
        let is_in_use = fs
            .attempt(|tx| Ok(tx.find_inode(job.top)?.is_some() || source_usage(tx, &job.source)?.is_some()));
        if is_in_use.await? {
            continue;
        }
        let mut next = Some(Ledger(job.top).rows());
        while let Some(rows) = next {
            next = fs.commit(|tx| delete_page(tx, &rows)).await?;
        }
    }
    Ok(())
}

/// Deletes the first of `rows`, and gives those that may be left.
fn delete_page(txn: &mut Txn, rows: &Rows<()>) -> Result<Option<Rows<()>>, FsError> {
    let page = txn.scan_values(rows, ROWS_PER_TRANSACTION)?;
    for (row, _) in &page {
        txn.delete(row);
    }
    Ok(page.get(ROWS_PER_TRANSACTION - 1).map(|(last, _)| rows.after(last)))
}
