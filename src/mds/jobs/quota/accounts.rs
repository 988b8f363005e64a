//! Passing directories' totals on to their parents, and finding the quotas over every hard link again.

use std::collections::BTreeSet;
use std::time::Duration;

use fanfs_layout::FileId;
use tokio::time::sleep;

use super::QuotaJob;
use crate::error::FsError;
use crate::schema::LINKS;

const SETTLE_INTERVAL: Duration = Duration::from_millis(250);
const LINKS_PER_PAGE: usize = 64;
/// A command does this much of a pending pass over the hard links before it answers.
const LINK_PAGES_PER_COMMAND: usize = 16;

impl QuotaJob {
    /// Runs for as long as the server does. A step that fails has logged why, and comes round again.
    pub(super) async fn keep_accounts(&self) {
        loop {
            let mut stuck = BTreeSet::new();
            loop {
                let has_more_totals = self.settle_some(&mut stuck).await == Ok(true);
                let has_more_links = self.recheck_some_links().await == Ok(true);
                if !has_more_totals && !has_more_links {
                    break;
                }
                self.fs.db().commits().room().await;
                tokio::task::yield_now().await;
            }
            sleep(SETTLE_INTERVAL).await;
        }
    }

    /// Settles some directories, and says whether more may be waiting. Those that cannot be settled are added to
    /// `stuck`, and then left out.
    pub(super) async fn settle_some(&self, stuck: &mut BTreeSet<FileId>) -> Result<bool, FsError> {
        let step = self.fs.attempt(|tx| self.fs.quotas().unsettled().settle_some(tx, stuck)).await?;
        stuck.extend(step.stuck);
        Ok(step.has_more)
    }

    /// Takes a page of the pass over the hard links if one is due, and says whether more is to be done.
    async fn recheck_some_links(&self) -> Result<bool, FsError> {
        let quotas = self.fs.quotas();
        let mut unchecked = self.unchecked_links.lock().await;
        if unchecked.is_none() && quotas.next_recheck() {
            *unchecked = Some(LINKS.all());
        }
        let Some(rows) = unchecked.clone() else { return Ok(false) };
        let page = self.fs.attempt(|tx| tx.scan_values(&rows, LINKS_PER_PAGE)).await?;
        for (link, _) in &page {
            // A damaged record has been noted, and holds up no other file.
            let _ = self.fs.attempt(|tx| quotas.recheck_link(tx, link)).await;
        }
        *unchecked = match page.get(LINKS_PER_PAGE - 1) {
            Some((last, _)) => Some(rows.after(last)),
            None if quotas.next_recheck() => Some(LINKS.all()),
            None => None,
        };
        Ok(unchecked.is_some())
    }

    /// Helps a pending pass over the hard links along, so that a small volume's figures are exact at once.
    pub(super) async fn advance_recheck(&self) -> Result<(), FsError> {
        for _ in 0..LINK_PAGES_PER_COMMAND {
            if !self.recheck_some_links().await? {
                break;
            }
        }
        Ok(())
    }
}
