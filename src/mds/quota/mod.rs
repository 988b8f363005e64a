//! Quotas on folders, and `fanfs du`.
//!
//! [`totals`] are kept for every folder, so a quota is no more than its [`limits`], and setting one is immediate.
//! Names are refused exactly. [`writers`] go straight to the data servers, and are held to within a bound by
//! the [`watch`]. What has a known size takes a [`pledge`] first. Hard [`links`] count wherever they are.

mod limits;
mod links;
mod pledge;
#[cfg(test)]
mod tests;
mod totals;
mod watch;
mod writers;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use fanfs_control::quota::{DirectoryReport, Limits, QuotaList, QuotaQuery};
use fanfs_layout::FileId;

pub use self::limits::{Allowance, Quotas};
use self::limits::{Quota, quota_key};
pub use self::totals::{Account, Totals, Unsettled, account_key};
pub use self::writers::Admission;
use self::writers::Writer;
use super::MetadataServer;
use super::core::Core;
use super::error::{FsError, quoted};
use super::queries::json;
use super::tables::{Table, Tables};
use super::tasks::Meter;

/// So many fit one reply.
const QUOTAS_MAX: usize = 50_000;
const QUOTAS_PER_TURN: usize = 64;
/// A command does this much of a pending pass over the hard links before it answers.
const RECHECK_TURNS_PER_COMMAND: usize = 16;
const SETTLE_INTERVAL: Duration = Duration::from_millis(250);

/// Its state in memory, as a part of the core. It has at most one entry for each file with an open segment.
#[derive(Default)]
pub struct QuotaState {
    writers: BTreeMap<FileId, Writer>,
    to_measure: BTreeSet<FileId>,
    /// By quota: what the allocations and copies that are under way may add.
    pledged: BTreeMap<FileId, u64>,
}

impl Tables {
    fn folder_report(&mut self, folder: FileId) -> Result<DirectoryReport, FsError> {
        let (path, Totals { bytes, files }) = (self.shown_path(folder)?, self.used(folder)?);
        let Limits { bytes: bytes_limit, files: files_limit } = self.limits(folder);
        Ok(DirectoryReport { path, bytes, files, bytes_limit, files_limit })
    }

    /// Says whether there was room for one more.
    fn set_quota(&mut self, folder: FileId, new: Limits) -> Result<bool, FsError> {
        if self.inode(folder)?.is_frozen {
            return Err(FsError::ReadOnly);
        } else if self.quota_count() >= QUOTAS_MAX {
            self.reread_limits()?;
        }
        let old = self.limits(folder);
        let has_room = old != Limits::default() || self.quota_count() < QUOTAS_MAX;
        if has_room {
            self.set_limits(
                folder,
                Limits { bytes: new.bytes.or(old.bytes), files: new.files.or(old.files) },
            );
        }
        Ok(has_room)
    }
}

impl MetadataServer {
    /// Runs for as long as the server does.
    pub(super) async fn keep_accounts(&self) {
        let settle = async {
            loop {
                let turn = |core: &mut Core| {
                    let has_more = core.tables.settle_some();
                    core.tables.keep();
                    // If this fails it has logged why.
                    Ok::<_, FsError>(core.tables.recheck_some_links() == Ok(true) || has_more)
                };
                while self.transact(turn).0 == Ok(true) {
                    self.commits.room().await;
                    tokio::task::yield_now().await;
                }
                tokio::time::sleep(SETTLE_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            () = settle => {}
            () = self.watch_writers() => {}
        }
    }

    async fn advance_recheck(&self) -> Result<(), FsError> {
        for _ in 0..RECHECK_TURNS_PER_COMMAND {
            if !self.in_turn(|core| core.tables.recheck_some_links()).await? {
                break;
            }
        }
        Ok(())
    }

    async fn list_quotas(&self) -> Result<QuotaList, FsError> {
        self.advance_recheck().await?;
        let (mut quotas, mut from) = (Vec::new(), Some(Table::Quota.key()));
        while let Some(first) = from {
            let page = |core: &mut Core| {
                // Otherwise each quota would cost a look at every unsettled folder.
                core.tables.settle_some();
                let rows: Vec<Quota> = core.tables.scan(&Table::Quota.key(), &first, QUOTAS_PER_TURN)?;
                for row in &rows {
                    quotas.push(core.tables.folder_report(row.folder)?);
                }
                Ok(rows.last().map(|last| quota_key(last.folder).bytes(&[0])))
            };
            from = self.in_turn(page).await?;
        }
        quotas.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(QuotaList { quotas })
    }

    pub(super) async fn answer_quota(&self, query: QuotaQuery, _: &Meter) -> anyhow::Result<Bytes> {
        let (QuotaQuery::Set { path, .. } | QuotaQuery::Remove(path) | QuotaQuery::Usage(path)) = &query
        else {
            return json(&self.list_quotas().await?);
        };
        let (folder, named) = (self.folder_at(path).await?, || quoted(path));
        match query {
            QuotaQuery::Set { limits, .. } => {
                let is_set =
                    self.durably(|core| core.tables.set_quota(folder, limits)).await.with_context(named)?;
                ensure!(is_set, "there are {QUOTAS_MAX} quotas, which is the most");
            }
            QuotaQuery::Remove(_) => {
                let remove = |core: &mut Core| {
                    let old = core.tables.limits(folder);
                    core.tables.set_limits(folder, Limits::default());
                    Ok(old != Limits::default())
                };
                ensure!(self.durably(remove).await?, "{} has no quota", named());
            }
            QuotaQuery::Usage(_) | QuotaQuery::List => {}
        }
        self.advance_recheck().await?;
        json(&self.durably(|core| core.tables.folder_report(folder)).await.with_context(named)?)
    }
}
