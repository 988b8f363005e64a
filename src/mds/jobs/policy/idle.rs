//! Counting the reads that data servers report, and reviewing the files that may have been idle for long enough.

use fanfs_control::policy::Reads;
use fanfs_layout::{FileId, Timestamp};
use fanfs_rt::clock;
use fanfs_store::Sequence;

use super::{Outcome, PolicyJob};
use crate::error::FsError;
use crate::limits::PAGE_ROWS;
use crate::schema::DUE;
use crate::txn::{Lock, Mode};

impl PolicyJob {
    /// Counts reads. Nobody waits for these commits, so a crash may forget the last ones.
    pub async fn hear_reads(&self, Reads(reads): Reads) {
        for index in 0..reads.len() {
            let _ = self.change_or_skip(&mut Sequence::default(), |tx| tx.note_read(reads[index])).await;
        }
    }

    /// Reviews a page of the files that are due, and says whether more are.
    pub(super) async fn review_due(&self) -> Result<bool, FsError> {
        let (policies, now) = (self.fs.policies(), clock::paced_now());
        let Some(from) = policies.take_due(now) else { return Ok(false) };
        match self.review_due_between(from, now).await {
            Ok(None) => Ok(false),
            Ok(Some(next)) => {
                policies.note_due(next);
                Ok(next <= now)
            }
            Err(error) => {
                policies.note_due(from);
                Err(error)
            }
        }
    }

    /// Reviews a page of the files that are due at these times, and gives the time of the first that it has left.
    async fn review_due_between(
        &self,
        from: Timestamp,
        now: Timestamp,
    ) -> Result<Option<Timestamp>, FsError> {
        let rows = DUE.all().from(&DUE.at((from, FileId(0))));
        let page = self.fs.attempt(|tx| tx.scan(&rows, PAGE_ROWS + 1)).await?;
        let (count, commits) =
            (page.partition_point(|due| due.at <= now).min(PAGE_ROWS), self.fs.db().commits());
        let mut sequence = Sequence::default();
        for &due in &page[..count] {
            let review = self.change_or_skip(&mut sequence, |tx| self.fs.policies().review_due(tx, due));
            if review.await? == Outcome::Skipped {
                let unschedule = self.fs.attempt(|tx| {
                    tx.lock(Lock::File(due.file), Mode::Exclusive)?;
                    tx.delete(&DUE.at((due.at, due.file)));
                    Ok(())
                });
                unschedule.await?;
            }
            commits.room().await;
        }
        commits.durable(sequence).await;
        Ok(page.get(count).map(|due| due.at))
    }
}
