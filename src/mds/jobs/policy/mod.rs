//! The reviews that no client's call brings about, and the command `fanfs policy check`.
//!
//! A [`sweep`] reviews everything below a directory, and [`idle`] the files whose time has come or which have been
//! read. [`check`] says what other rules would change.

mod check;
mod idle;
mod sweep;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fanfs_control::Meter;
use fanfs_control::policy::PolicyQuery;
use fanfs_layout::FileId;
use fanfs_store::Sequence;
use tokio::time::sleep;
use tracing::warn;

use crate::error::FsError;
use crate::fs::{FileSystem, Tx};
use crate::policy::RuleSet;
use crate::report::json;
use crate::txn::Retry;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub struct PolicyJob {
    fs: Arc<FileSystem>,
}

/// How the transaction about one file has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Done,
    /// A record is damaged, and nothing has changed.
    Skipped,
}

impl PolicyJob {
    pub fn new(fs: Arc<FileSystem>) -> Self {
        Self { fs }
    }

    /// Runs for as long as the server does. A turn that fails has logged why, and comes round again.
    pub async fn run(self: Arc<Self>) {
        let mut sweep_from = FileId(0);
        loop {
            let has_more_directories = self.sweep_some(&mut sweep_from).await == Ok(true);
            let has_more_files = self.review_due().await == Ok(true);
            if has_more_directories || has_more_files {
                tokio::task::yield_now().await;
            } else {
                sleep(CHECK_INTERVAL).await;
            }
        }
    }

    pub async fn answer(&self, query: PolicyQuery, meter: &Meter) -> anyhow::Result<Bytes> {
        let PolicyQuery::Check(rules) = query;
        json(&check::check(&self.fs, &RuleSet::new(&rules), meter).await?)
    }

    /// Runs a transaction about one file, with the reviews that it requests. One damaged record must not hold up every
    /// other file, so this fails only if the store has, and is then to be tried again.
    async fn change_or_skip<'a>(
        &'a self,
        sequence: &mut Sequence,
        mut change: impl FnMut(&mut Tx<'_, 'a>) -> Result<(), FsError>,
    ) -> Result<Outcome, FsError> {
        let run = self.fs.run(Retry::Never, |tx| {
            let changed = change(tx)
                .and_then(|()| tx.take_reviews().into_iter().try_for_each(|file| tx.review(file, false)));
            match changed {
                Ok(()) => Ok(Outcome::Done),
                Err(error) if tx.has_failed_read() => Err(error),
                Err(error) => {
                    tx.discard_changes();
                    tx.on_commit(move || {
                        warn!("cannot apply the policies to a file: {error}; run `fanfs fsck`")
                    });
                    Ok(Outcome::Skipped)
                }
            }
        });
        let outcome = run.await.merge_into(sequence);
        tokio::task::coop::consume_budget().await;
        outcome
    }
}
