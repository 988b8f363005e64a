//! A consistent copy of a store that is in use, on any engine and without a snapshot.
//!
//! An export walks the keys in order, a page at a time, and repeats whatever changes behind its position.
//! Applied in order, its pages give the store as it was at the last one.

use std::collections::BTreeMap;

use bytes::Bytes;
use fanfs_control::{BackupPage, RowChange};
use fanfs_rt::clock;
use fanfs_xdr::List;

use super::engine::{Change, Key};
use super::hold::HOLD_KEY;
use super::{FORMAT_VERSION, Store, StoreError, key_after};

/// New rows in one page, about. They are read under the metadata server's lock.
const PAGE_ROWS_BYTES: usize = 256 << 10;
const SCAN_ROWS: usize = 100;
/// Repeated rows in one page, about.
const PAGE_REPEATS_BYTES: usize = 4 << 20;
/// An export that falls this far behind the changes, or is abandoned, is dropped.
const BACKLOG_BYTES_MAX: usize = 64 << 20;
const ROW_OVERHEAD_BYTES: usize = 64;

pub(super) struct Export {
    id: u64,
    /// The first key that the walk has not passed; `None` at its end.
    position: Option<Vec<u8>>,
    backlog: BTreeMap<Key, Option<Bytes>>,
    backlog_bytes: usize,
}

fn cost(key: &[u8], value: Option<&Bytes>) -> usize {
    ROW_OVERHEAD_BYTES + key.len() + value.map_or(0, Bytes::len)
}

impl Export {
    /// `None` if it has fallen too far behind.
    pub(super) fn note(mut self, changes: &[Change]) -> Option<Self> {
        for Change { key, value } in changes {
            if self.position.as_ref().is_none_or(|position| key[..] < position[..]) {
                self.backlog_bytes += cost(key, value.as_ref());
                if let Some(replaced) = self.backlog.insert(key.clone(), value.clone()) {
                    self.backlog_bytes -= cost(key, replaced.as_ref());
                }
            }
        }
        (self.backlog_bytes <= BACKLOG_BYTES_MAX).then_some(self)
    }
}

impl Store {
    /// Ends any earlier export.
    pub fn begin_export(&mut self, id: u64) {
        self.export =
            Some(Export { id, position: Some(Vec::new()), backlog: BTreeMap::new(), backlog_bytes: 0 });
    }

    /// A read like any other: the page counts once what it depends on is durable.
    pub fn export_page(&mut self, id: u64) -> Result<BackupPage, StoreError> {
        let mut export = self.export.take_if(|export| export.id == id).ok_or(StoreError::ExportDropped)?;
        let (mut changes, mut bytes) = (Vec::new(), 0);
        while bytes < PAGE_REPEATS_BYTES
            && let Some((key, value)) = export.backlog.pop_first()
        {
            bytes += cost(&key, value.as_ref());
            changes.push(RowChange { key: Bytes::copy_from_slice(&key), value });
        }
        export.backlog_bytes -= bytes;
        bytes = 0;
        while bytes < PAGE_ROWS_BYTES
            && let Some(from) = export.position.take()
        {
            let rows = self.scan(b"", &from, SCAN_ROWS)?;
            export.position = rows.get(SCAN_ROWS - 1).map(|(last, _)| key_after(last));
            for (key, value) in rows.into_iter().filter(|(key, _)| **key != *HOLD_KEY) {
                bytes += cost(&key, Some(&value));
                changes.push(RowChange { key: Bytes::copy_from_slice(&key), value: Some(value) });
            }
        }
        if let Some(newest) = self.uncommitted.newest() {
            self.dependency = newest;
        }
        let is_last = export.position.is_none() && export.backlog.is_empty();
        self.export = (!is_last).then_some(export);
        Ok(BackupPage { format: FORMAT_VERSION, taken_at: clock::now(), changes: List(changes), is_last })
    }

    /// Commits a page of an export, or the entries of a copy.
    pub async fn import(&mut self, changes: &[RowChange]) -> Result<(), StoreError> {
        for RowChange { key, value } in changes.iter().filter(|change| change.key != HOLD_KEY) {
            match value {
                Some(value) => self.put(key, value.clone()),
                None => self.delete(key),
            }
            self.finish();
        }
        self.commits.flush().await
    }

    /// Deletes every row but the hold.
    pub async fn clear(&mut self) -> Result<(), StoreError> {
        let mut from = Vec::new();
        loop {
            let rows = self.scan(b"", &from, 10 * SCAN_ROWS)?;
            let Some((last, _)) = rows.last() else { return Ok(()) };
            from = key_after(last);
            rows.iter().filter(|(key, _)| **key != *HOLD_KEY).for_each(|(key, _)| self.delete(key));
            self.finish();
            self.commits.flush().await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::{MemoryDisk, Sequence};

    #[tokio::test]
    async fn the_pages_add_up_to_the_store_at_the_last_one() {
        for seed in 0..8 {
            let mut random = StdRng::seed_from_u64(seed);
            let (mut store, mut copy) = (MemoryDisk::default().open_manual(), Store::in_memory());
            let mut churn = |store: &mut Store, count| {
                for _ in 0..count {
                    let key = random.random_range(0..1500_u16).to_be_bytes();
                    match random.random_bool(0.7) {
                        true => {
                            store.put(&key, vec![random.random(); 1000 + 9000 * (seed as usize % 2)].into())
                        }
                        false => store.delete(&key),
                    }
                    store.finish();
                }
            };
            churn(&mut store, 2000);
            store.begin_export(seed);
            for pages in 1.. {
                churn(&mut store, if pages == 9 { 2000 } else { 100 });
                let page = store.export_page(seed).unwrap();
                assert_ne!(store.abort(), Sequence::default(), "the page waits for its commit");
                store.commit_queued();
                copy.import(&page.changes).await.unwrap();
                if page.is_last {
                    assert!(pages > 2);
                    break;
                }
            }
            assert!(copy.scan(b"", b"", usize::MAX).unwrap() == store.scan(b"", b"", usize::MAX).unwrap());
            copy.clear().await.unwrap();
            assert_eq!(copy.scan(b"", b"", 1).unwrap(), []);
        }
    }

    #[test]
    fn an_export_that_is_replaced_or_left_behind_fails() {
        let mut store = Store::in_memory();
        let fill = |store: &mut Store, first: u8| {
            for index in 0..700_u16 {
                store.put(&[&[first][..], &index.to_be_bytes()].concat(), vec![0; 100_000].into());
                store.finish();
            }
        };
        fill(&mut store, 2);
        store.begin_export(1);
        store.begin_export(2);
        assert!(matches!(store.export_page(1), Err(StoreError::ExportDropped)));
        assert!(!store.export_page(2).unwrap().is_last);
        fill(&mut store, 1);
        assert!(matches!(store.export_page(2), Err(StoreError::ExportDropped)));
    }
}
