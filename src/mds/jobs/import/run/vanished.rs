//! Finding the names that a source has lost since an earlier run, and taking them away here.

use anyhow::{Context, bail};
use bytes::Bytes;
use fanfs_control::import::{Child, PAGE_ITEMS_MAX, Question, ScanReply, below};

use super::batch::CANNOT_GO_ON;
use super::{IS_UNMOUNTED, Run, Visit};
use crate::jobs::import::merge::{Merged, Place};
use crate::jobs::import::mounts::{ACCEPT_EMPTY, NO_MOUNT_POINT};
use crate::jobs::import::scanner::{Scanner, UNEXPECTED};
use crate::schema::{Ledger, NameRecord};

/// The records in a page, which one call to the data server asks about.
const RECORDS_PER_PAGE: usize = 512;
const _: () = assert!(RECORDS_PER_PAGE <= PAGE_ITEMS_MAX);

/// A directory whose names are being removed.
struct Level {
    place: Place,
    /// The directory's own record, which is removed last. The one in which the removal has begun has none.
    record: Option<NameRecord>,
    /// The directories of its present page that have yet to be emptied.
    directories: Vec<NameRecord>,
    /// The name behind which its next page begins.
    after: Option<Bytes>,
}

impl<S: Scanner> Run<'_, S> {
    /// Gives a page of a directory's records, and the name behind which the next one begins.
    async fn records(&self, place: &Place, after: &[u8]) -> anyhow::Result<(Vec<NameRecord>, Option<Bytes>)> {
        let rows = Ledger(self.job.top).records_after(place.origin, after);
        let records =
            self.transact(|merge| merge.tx.scan(&rows, RECORDS_PER_PAGE)).await.context(CANNOT_GO_ON)?;
        let next = records.get(RECORDS_PER_PAGE - 1).map(|last| last.name.clone());
        Ok((records, next))
    }

    /// Removes what a directory that has been listed has lost. If it has as many records as names that have one, that is
    /// nothing.
    pub(super) async fn find_vanished(&self, visit: &Visit) -> anyhow::Result<()> {
        if visit.place.is_new || self.count_records(&visit.place).await? == visit.recorded {
            return Ok(());
        }
        let mut after = Bytes::new();
        loop {
            let (records, next) = self.records(&visit.place, &after).await?;
            let could_ask = self.remove_lacking(visit, records).await?;
            let Some(next) = next.filter(|_| could_ask) else { return Ok(()) };
            after = next;
        }
    }

    async fn count_records(&self, place: &Place) -> anyhow::Result<u64> {
        let (mut count, mut after) = (0, Bytes::new());
        loop {
            let (records, next) = self.records(place, &after).await?;
            count += records.len() as u64;
            let Some(next) = next else { return Ok(count) };
            after = next;
        }
    }

    /// Removes the names that the source lacks, and says whether it could be asked. Each is asked for, since a listing may
    /// miss a name while its directory changes.
    pub(super) async fn remove_lacking(
        &self,
        visit: &Visit,
        records: Vec<NameRecord>,
    ) -> anyhow::Result<bool> {
        let path = &visit.place.path;
        let children = records
            .iter()
            .map(|it| Child { name: it.name.clone(), is_directory: it.is_directory() })
            .collect();
        let is_lacking = match self.ask(path, Question::Lacks { path: path.clone(), children }).await? {
            Some(ScanReply::Lacking { mount_identity, is_lacking })
                if visit.device == Some(mount_identity.device) =>
            {
                is_lacking
            }
            Some(ScanReply::Lacking { .. }) => {
                self.fail(path, IS_UNMOUNTED);
                return Ok(false);
            }
            Some(_) => bail!(UNEXPECTED),
            None => return Ok(false),
        };
        let lacking = records.into_iter().zip(is_lacking.0).filter(|&(_, is_lacking)| is_lacking);
        // An automounter takes the mount point away together with the mount.
        let (unmounted, gone): (Vec<_>, Vec<_>) = lacking.map(|(record, _)| record).partition(|record| {
            record.is_directory() && self.mounts.has_point_within(&below(path, &record.name))
        });
        for record in unmounted {
            self.fail(
                &below(path, &record.name),
                format!("{NO_MOUNT_POINT}, or has lost one; {ACCEPT_EMPTY}"),
            );
        }
        self.remove(&visit.place, gone).await.map(|()| true)
    }

    /// Removes names with all that the ledger has below them, from the bottom up.
    async fn remove(&self, top: &Place, records: Vec<NameRecord>) -> anyhow::Result<()> {
        let directories = self.remove_files(top, records).await?;
        let mut levels = vec![Level { place: top.clone(), record: None, directories, after: None }];
        while let Some(level) = levels.last_mut() {
            if let Some(record) = level.directories.pop() {
                let Some(place) = Place::of(&record, &level.place.path, false) else { continue };
                levels.push(Level {
                    place,
                    record: Some(record),
                    directories: Vec::new(),
                    after: Some(Bytes::new()),
                });
            } else if let Some(after) = level.after.take() {
                let (records, next) = self.records(&level.place, &after).await?;
                level.directories = self.remove_files(&level.place, records).await?;
                level.after = next;
            } else if let Some(Level { record: Some(emptied), .. }) = levels.pop()
                && let Some(parent) = levels.last()
            {
                self.remove_each(&parent.place, &[emptied]).await?;
            }
        }
        Ok(())
    }

    /// Removes all names but the directories, and gives those.
    async fn remove_files(&self, place: &Place, records: Vec<NameRecord>) -> anyhow::Result<Vec<NameRecord>> {
        let (directories, files): (Vec<_>, Vec<_>) = records.into_iter().partition(NameRecord::is_directory);
        self.remove_each(place, &files).await.map(|()| directories)
    }

    async fn remove_each(&self, place: &Place, mut records: &[NameRecord]) -> anyhow::Result<()> {
        while !records.is_empty() {
            for merged in self.merge_some(place, records).await? {
                if let Some(Merged { outcome, .. }) = merged {
                    self.count(outcome, (place, &records[0].name), None);
                }
                records = &records[1..];
            }
        }
        Ok(())
    }
}
