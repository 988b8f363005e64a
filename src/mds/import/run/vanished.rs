//! Finding the names that a source has lost since an earlier run, and taking them away here.

use anyhow::bail;
use bytes::Bytes;
use fanfs_control::import::{Child, PAGE_ITEMS_MAX, Question, ScanReply, below};

use super::scanner::{Scanner, UNEXPECTED};
use super::{IS_UNMOUNTED, NAMES_PER_TURN, Run, Visit};
use crate::import::ledger::{Ledger, Record};
use crate::import::merge::Place;
use crate::import::mounts::{ACCEPT_EMPTY, NO_MOUNT_POINT};

/// One question to the data server has them all.
const RECORDS_PER_TURN: usize = 512;
const _: () = assert!(RECORDS_PER_TURN <= PAGE_ITEMS_MAX);

impl<S: Scanner> Run<'_, S> {
    async fn records(&self, place: &Place, after: &[u8]) -> anyhow::Result<Vec<Record>> {
        let ledger = Ledger(self.job.top);
        self.turn(|merge| ledger.records(&mut merge.core.tables, (place.origin, after), RECORDS_PER_TURN))
            .await
    }

    /// Once a folder has been listed. If it has as many records as names that have one, none has gone.
    pub(super) async fn find_vanished(&self, visit: &Visit) -> anyhow::Result<()> {
        if visit.place.is_new {
            return Ok(());
        }
        for is_counting in [true, false] {
            let (mut count, mut next) = (0, Some(Bytes::new()));
            while let Some(after) = next {
                let records = self.records(&visit.place, &after).await?;
                next = records.get(RECORDS_PER_TURN - 1).map(|last| last.name.clone());
                count += records.len() as u64;
                if !is_counting && !self.remove_lacking(visit, records).await? {
                    return Ok(());
                }
            }
            if count == visit.recorded {
                break;
            }
        }
        Ok(())
    }

    /// A listing may miss a name while its folder changes, so each is asked for. Says whether that could be done.
    pub(super) async fn remove_lacking(&self, visit: &Visit, records: Vec<Record>) -> anyhow::Result<bool> {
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

    /// With all that the ledger has below them, from the bottom up.
    async fn remove(&self, top: &Place, mut records: Vec<Record>) -> anyhow::Result<()> {
        // The folders being emptied, each with the last of its names that has been dealt with.
        let (mut open, ledger) = (Vec::<(Record, Place, Bytes)>::new(), Ledger(self.job.top));
        while !records.is_empty() {
            self.turn(|merge| {
                for _ in 0..NAMES_PER_TURN {
                    let next = match open.last() {
                        Some((_, place, after)) => {
                            ledger.records(&mut merge.core.tables, (place.origin, after), 1)?.pop()
                        }
                        None if records.is_empty() => break,
                        None => records.last().cloned(),
                    };
                    let (record, depth) = match (next, open.last()) {
                        (Some(record), parent) => {
                            let path = below(&parent.map_or(top, |(_, place, _)| place).path, &record.name);
                            if let Some(place) = Place::of(&record, path, false) {
                                open.push((record, place, Bytes::new()));
                                continue;
                            }
                            (record, open.len())
                        }
                        (None, Some((emptied, ..))) => (emptied.clone(), open.len() - 1),
                        (None, None) => break,
                    };
                    let place = open[..depth].last().map_or(top, |(_, place, _)| place);
                    let outcome = merge.vanished(place, &record);
                    if let Some(outcome) = self.settle(merge, (place, &record.name), outcome)? {
                        self.count(outcome, (place, &record.name), None);
                    }
                    open.truncate(depth);
                    match open.last_mut() {
                        Some((.., after)) => *after = record.name,
                        None => records.truncate(records.len() - 1),
                    }
                }
                Ok(())
            })
            .await?;
        }
        Ok(())
    }
}
