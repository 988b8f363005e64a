//! A run's transactions, each of which deals with a batch of one directory's names.
//!
//! An error undoes the whole batch. Its names then get a transaction each, so that one which fails or has to wait takes
//! no other with it.

use std::time::Duration;

use anyhow::Context;
use fanfs_control::import::{Scanned, below};
use fanfs_store::Sequence;
use tokio::time::sleep;

use super::Run;
use crate::error::FsError;
use crate::jobs::import::merge::{Merge, Merged, Outcome, Place};
use crate::jobs::import::scanner::Scanner;
use crate::schema::{INODES, NameRecord};
use crate::txn::Retry;

pub const CANNOT_GO_ON: &str = "cannot go on with the import";
/// The most names in one transaction. They hold their directory's lock for a millisecond or two.
const NAMES_PER_BATCH: u64 = 64;
/// A file counts as one more name for each of these in its size, since it has as many segments.
const FILE_BYTES_PER_NAME: u64 = 256 << 20;
/// A name counts as one more for each of these in its attributes, since a batch must fit one unit of the store.
const ATTRIBUTE_BYTES_PER_NAME: usize = 4096;

/// How many transactions a run may be ahead of the store's commits.
const UNCOMMITTED_MAX: usize = 32;
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// Linux's `PATH_MAX`, less the NUL: a data server opens a file by its path below the source.
const PATH_BYTES_MAX: usize = 4095;

/// A name to be merged: one that the source has listed, or the record of one that it has lost.
pub trait SourceName: Sync + Sized {
    fn name(&self) -> &[u8];

    /// Says how many plain names it counts as.
    fn weight(&self) -> u64 {
        1
    }

    fn preload(merge: &mut Merge, place: &Place, batch: &[Self]) -> Result<(), FsError>;

    /// Makes those of its changes that are kept whatever becomes of the others.
    fn prepare(&self, _: &mut Merge, _: &Place) -> Result<(), FsError> {
        Ok(())
    }

    fn merge(&self, merge: &mut Merge, place: &Place) -> Result<Merged, FsError>;
}

impl SourceName for Scanned {
    fn name(&self) -> &[u8] {
        &self.name
    }

    fn weight(&self) -> u64 {
        let item = &self.item;
        let xattr_bytes: usize = item.xattrs.iter().map(|it| it.name.len() + it.value.len()).sum();
        let acl_bytes = item.acl.as_ref().map_or(0, |entries| size_of_val(&entries[..]));
        1 + item.size() / FILE_BYTES_PER_NAME + ((xattr_bytes + acl_bytes) / ATTRIBUTE_BYTES_PER_NAME) as u64
    }

    fn preload(merge: &mut Merge, place: &Place, batch: &[Self]) -> Result<(), FsError> {
        merge.preload_listed(place, batch)
    }

    fn prepare(&self, merge: &mut Merge, place: &Place) -> Result<(), FsError> {
        check_path(place, &self.name)?;
        merge.restamp(place, self).map(drop)
    }

    fn merge(&self, merge: &mut Merge, place: &Place) -> Result<Merged, FsError> {
        check_path(place, &self.name)?;
        let has_left_objects = merge.restamp(place, self)?;
        Ok(Merged { has_left_objects, ..merge.entry(place, self)? })
    }
}

impl SourceName for NameRecord {
    fn name(&self) -> &[u8] {
        &self.name
    }

    fn preload(merge: &mut Merge, _: &Place, batch: &[Self]) -> Result<(), FsError> {
        merge.tx.preload(batch.iter().map(|record| INODES.at(record.file)))
    }

    fn merge(&self, merge: &mut Merge, place: &Place) -> Result<Merged, FsError> {
        merge.vanished(place, self).map(Merged::from)
    }
}

fn check_path(place: &Place, name: &[u8]) -> Result<(), FsError> {
    if place.path.len() + 1 + name.len() > PATH_BYTES_MAX { Err(FsError::NameTooLong) } else { Ok(()) }
}

/// Gives the first of `names` that fit one transaction, which are at least one.
fn first_batch<N: SourceName>(names: &[N]) -> &[N] {
    let mut weight = 0;
    let fitting = names.iter().take_while(|name| {
        weight += name.weight();
        weight <= NAMES_PER_BATCH
    });
    &names[..fitting.count().max(1)]
}

/// Merges names up to one that displaces another, or until the transaction is large.
fn merge_batch<N: SourceName>(
    merge: &mut Merge,
    place: &Place,
    batch: &[N],
) -> Result<Vec<Option<Merged>>, FsError> {
    N::preload(merge, place, batch)?;
    let mut outcomes = Vec::with_capacity(batch.len());
    for name in batch {
        let merged = match name.merge(merge, place) {
            // This run is void, and goes on so that what the other names miss is fetched at the same time.
            Err(FsError::Restart) => continue,
            merged => merged?,
        };
        let displaces = matches!(merged.outcome, Outcome::Displaces(_));
        outcomes.push(Some(merged));
        if displaces || merge.is_large() {
            break;
        }
    }
    Ok(outcomes)
}

impl<S: Scanner> Run<'_, S> {
    /// Runs one transaction, and lets the server's other work run after it.
    async fn attempt<T>(&self, mut body: impl FnMut(&mut Merge) -> Result<T, FsError>) -> Result<T, FsError> {
        let (fs, mut sequence) = (&self.imports.fs, Sequence::default());
        let (restores, restamping) = (self.query.restores, self.restamping);
        let run =
            fs.run(Retry::Never, |tx| body(&mut Merge { restores, restamping, ..Merge::new(tx, &self.job) }));
        let outcome = run.await.merge_into(&mut sequence);
        let mut recent = self.recent_commits.lock().await;
        recent.push_back(sequence);
        if recent.len() > UNCOMMITTED_MAX
            && let Some(oldest) = recent.pop_front()
        {
            fs.db().commits().durable(oldest).await;
        }
        self.show_progress();
        tokio::task::yield_now().await;
        outcome
    }

    /// Runs `body` until it need not wait.
    pub(super) async fn transact<T>(
        &self,
        mut body: impl FnMut(&mut Merge) -> Result<T, FsError>,
    ) -> Result<T, FsError> {
        loop {
            match self.attempt(&mut body).await {
                Err(FsError::Wait) => sleep(RETRY_INTERVAL).await,
                outcome => return outcome,
            }
        }
    }

    /// Merges the first of `names`, which must not be empty, and gives what has become of each. That is `None` for one
    /// that has failed and been reported. Only the last can displace another.
    pub(super) async fn merge_some<N: SourceName>(
        &self,
        place: &Place,
        names: &[N],
    ) -> anyhow::Result<Vec<Option<Merged>>> {
        let batch = first_batch(names);
        let together = self.attempt(|merge| {
            let outcomes = merge_batch(merge, place, batch);
            if outcomes.is_err() {
                // A wait could have committed the names before it, which would then not be counted.
                merge.tx.discard_changes();
            }
            outcomes
        });
        if let Ok(outcomes) = together.await {
            return Ok(outcomes);
        }
        let mut outcomes = Vec::with_capacity(batch.len());
        for name in batch {
            outcomes.push(self.merge_alone(place, name).await?);
            if let Some(Some(Merged { outcome: Outcome::Displaces(_), .. })) = outcomes.last() {
                break;
            }
        }
        Ok(outcomes)
    }

    /// Merges one name, or reports why it cannot be. Only what concerns all names is an error.
    async fn merge_alone(&self, place: &Place, name: &impl SourceName) -> anyhow::Result<Option<Merged>> {
        let merged = match self.transact(|merge| name.prepare(merge, place)).await {
            Ok(()) => self.transact(|merge| name.merge(merge, place)).await,
            Err(error) => Err(error),
        };
        match merged {
            Ok(merged) => Ok(Some(merged)),
            Err(error @ (FsError::Io | FsError::NoSpace)) => Err(error).context(CANNOT_GO_ON),
            Err(error) => {
                self.fail(&below(&place.path, name.name()), error);
                Ok(None)
            }
        }
    }
}
