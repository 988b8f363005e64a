//! Deleting the keys that no object needs any more from their buckets.

use std::collections::BTreeMap;
use std::time::Duration;

use fanfs_control::{Location, RemoteTask};
use fanfs_layout::{Epoch, ObjectId};
use futures_util::stream::{self, StreamExt};
use tokio::time::{Instant, sleep};

use super::remotes::Runner;
use super::{Mover, REST_MAX, REST_PER_WORK};
use crate::error::FsError;
use crate::limits::PAGE_ROWS;
use crate::schema::{ERASURES, Erasure, Row, Site};

const ERASURE_INTERVAL: Duration = Duration::from_secs(1);
/// A PUT may land after its sender has given it up, so the key of a failed upload is erased again after this long.
const LATE_PUT: Duration = Duration::from_secs(60);
const ERASURES_AT_ONCE: usize = 16;

/// The keys of failed uploads that have been erased once, and when they will be again.
type ErasedOnce = BTreeMap<(ObjectId, Epoch), Instant>;

fn row_of(erasure: &Erasure) -> Row<Erasure> {
    ERASURES.at((erasure.object, erasure.epoch))
}

impl Mover {
    /// Runs for as long as the server does.
    pub(super) async fn erase_keys(&self) {
        let (mut rest, mut erased_once) = (ERASURE_INTERVAL, ErasedOnce::new());
        loop {
            sleep(rest).await;
            let (mut next, mut spent) = (Some(ERASURES.all()), Duration::ZERO);
            while let Some(rows) = next {
                let began = Instant::now();
                // A scan that fails has logged why.
                let mut page = self.fs.commit(|tx| tx.scan(&rows, PAGE_ROWS)).await.unwrap_or_default();
                next = page.last().map(|last| rows.after(&row_of(last)));
                page.retain(|erasure| self.is_due(erasure, &erased_once));
                if page.is_empty() {
                    spent += began.elapsed();
                }
                self.erase_page(page, &mut erased_once).await;
            }
            rest = (spent * REST_PER_WORK).clamp(ERASURE_INTERVAL, REST_MAX);
        }
    }

    fn awaits_upload(&self, erasure: &Erasure) -> bool {
        self.uploads.lock().get(&erasure.object) == Some(&erasure.epoch)
    }

    fn is_due(&self, erasure: &Erasure, erased_once: &ErasedOnce) -> bool {
        !self.awaits_upload(erasure)
            && erased_once.get(&(erasure.object, erasure.epoch)).is_none_or(|&again| self.now() >= again)
            && self.takes_uploads(&erasure.bucket)
    }

    async fn erase_page(&self, page: Vec<Erasure>, erased_once: &mut ErasedOnce) {
        let erasures = stream::iter(page).map(|candidate| self.erase(row_of(&candidate)));
        let mut outcomes = erasures.buffer_unordered(ERASURES_AT_ONCE).boxed();
        while let Some(outcome) = outcomes.next().await {
            // One that has failed is tried again in the next round.
            let Ok(Erasure { object, epoch, successor, .. }) = outcome else { continue };
            if successor.is_some() {
                erased_once.insert((object, epoch), self.now() + LATE_PUT);
            } else {
                erased_once.remove(&(object, epoch));
            }
        }
    }

    /// Deletes one key, and gives its erasure as it was.
    async fn erase(&self, row: Row<Erasure>) -> Result<Erasure, FsError> {
        // The scan may have seen the row of an upload that has succeeded since. Under the object's lock, a row without
        // an upload is one whose key nothing will adopt. And a key must not go for a deletion that a crash could undo.
        let confirm =
            self.fs.commit(|tx| tx.get(&row)?.filter(|it| !self.awaits_upload(it)).ok_or(FsError::Stale));
        let erasure = confirm.await?;
        let site = Site::Bucket { name: erasure.bucket.clone(), epoch: erasure.epoch };
        let location = self.remotes().locate(&site, erasure.object);
        let Some(Location::Archived { bucket, key }) = location else { return Err(FsError::Wait) };
        let task = RemoteTask::Erase { bucket, key };
        self.send_remote(&site, Runner::Any(erasure.object), &task).await?.map_err(|_| FsError::Wait)?;
        // The second erasure has no successor, since a restore must no longer look for this key.
        let second = erasure.successor.map(|_| Erasure { successor: None, ..erasure.clone() });
        self.fs
            .attempt(|tx| {
                tx.set(&row, second.as_ref());
                Ok(())
            })
            .await?;
        Ok(erasure)
    }
}
