//! The background work of quotas, and the commands `fanfs quota` and `fanfs du`.
//!
//! One loop settles directories' totals and makes the passes over the hard links: see [`accounts`]. Another is the
//! [`watch`] on the files that are being written under a quota.

mod accounts;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::Bytes;
use fanfs_control::Meter;
use fanfs_control::quota::{DirectoryReport, Limits, QuotaList, QuotaQuery};
use fanfs_layout::FileId;
use fanfs_store::Sequence;

use crate::error::{FsError, quoted};
use crate::fs::{FileSystem, Tx};
use crate::io::DataPath;
use crate::namespace::shown_path;
use crate::report::json;
use crate::schema::{ParentLink, QUOTAS, Quota, Rows, Totals};
use crate::txn::Retry;

/// The most quotas that a volume has. So many fit one reply.
const QUOTAS_MAX: usize = 50_000;
const QUOTAS_PER_PAGE: usize = 64;

pub struct QuotaJob {
    fs: Arc<FileSystem>,
    io: Arc<DataPath>,
    /// The rows that the pass over the hard links has yet to take, if one is under way. Commands help with the pass,
    /// and whoever takes a page holds this meanwhile.
    unchecked_links: tokio::sync::Mutex<Option<Rows<ParentLink>>>,
}

fn directory_report(tx: &mut Tx, directory: FileId) -> Result<DirectoryReport, FsError> {
    let quotas = tx.fs().quotas();
    let (path, Totals { bytes, files }) = (shown_path(tx, directory)?, quotas.used(tx, directory)?);
    let Limits { bytes: bytes_limit, files: files_limit } = quotas.limits(directory);
    Ok(DirectoryReport { path, bytes, files, bytes_limit, files_limit })
}

/// Sets the limits that `new` has, and says whether there was room for the quota.
fn set_quota(tx: &mut Tx, directory: FileId, new: Limits) -> Result<bool, FsError> {
    tx.run_alone()?;
    if tx.inode(directory)?.is_read_only {
        return Err(FsError::ReadOnly);
    }
    let quotas = tx.fs().quotas();
    let old = quotas.limits(directory);
    let has_room = old != Limits::default() || quotas.count() < QUOTAS_MAX;
    if has_room {
        let limits = Limits { bytes: new.bytes.or(old.bytes), files: new.files.or(old.files) };
        quotas.set_limits(tx, directory, limits)?;
    }
    Ok(has_room)
}

/// Removes a directory's quota, and says whether it had one.
fn remove_quota(tx: &mut Tx, directory: FileId) -> Result<bool, FsError> {
    let had_quota = tx.get_for_update(&QUOTAS.at(directory))?.is_some();
    if had_quota {
        tx.fs().quotas().set_limits(tx, directory, Limits::default())?;
    }
    Ok(had_quota)
}

impl QuotaJob {
    pub fn new(fs: Arc<FileSystem>, io: Arc<DataPath>) -> Self {
        Self { fs, io, unchecked_links: Default::default() }
    }

    /// Runs for as long as the server does.
    pub async fn run(self: Arc<Self>) {
        tokio::select! {
            biased;
            () = self.keep_accounts() => {}
            () = self.watch_writers() => {}
        }
    }

    pub async fn answer(&self, query: QuotaQuery, _: &Meter) -> anyhow::Result<Bytes> {
        let (QuotaQuery::Set { path, .. } | QuotaQuery::Remove(path) | QuotaQuery::Usage(path)) = &query
        else {
            return json(&self.list().await?);
        };
        let (directory, named) = (self.fs.directory_at(path).await?, || quoted(path));
        match query {
            QuotaQuery::Set { limits, .. } => {
                let is_set =
                    self.fs.commit(|tx| set_quota(tx, directory, limits)).await.with_context(named)?;
                ensure!(is_set, "there are {QUOTAS_MAX} quotas, which is the most");
            }
            QuotaQuery::Remove(_) => {
                ensure!(self.fs.commit(|tx| remove_quota(tx, directory)).await?, "{} has no quota", named());
            }
            QuotaQuery::Usage(_) | QuotaQuery::List => {}
        }
        self.advance_recheck().await?;
        json(&self.fs.commit(|tx| directory_report(tx, directory)).await.with_context(named)?)
    }

    async fn list(&self) -> Result<QuotaList, FsError> {
        self.advance_recheck().await?;
        let (mut quotas, mut sequence, mut rest) = (Vec::new(), Sequence::default(), Some(QUOTAS.all()));
        while let Some(rows) = rest {
            // Otherwise each quota would cost a look at every unsettled directory.
            self.settle_some(&mut BTreeSet::new()).await?;
            let scan = self.fs.run(Retry::Never, |tx| tx.scan(&rows, QUOTAS_PER_PAGE));
            let page = scan.await.merge_into(&mut sequence)?;
            for &Quota { directory, .. } in &page {
                let report = self.fs.run(Retry::Never, |tx| {
                    tx.get(&QUOTAS.at(directory))?.map(|_| directory_report(tx, directory)).transpose()
                });
                quotas.extend(report.await.merge_into(&mut sequence)?);
            }
            rest = page.last().map(|last| rows.after(&QUOTAS.at(last.directory)));
            tokio::task::yield_now().await;
        }
        self.fs.db().commits().durable(sequence).await;
        quotas.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(QuotaList { quotas })
    }
}
