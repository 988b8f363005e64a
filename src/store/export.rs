//! A consistent copy of a store that is in use, on any engine and without a snapshot.
//!
//! An export walks the keys in order, a page at a time, and repeats whatever changes behind its position.
//! Applied in order, its pages give the store as it was at the last one.
//!
//! The walk reads the engine alone, and a [`Tap`] on the queue of commits supplies the changes. A change ahead of the
//! position is ignored, which is right because the walk goes on only once that change is in the engine.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use fanfs_control::{BackupPage, RowChange};
use fanfs_rt::clock;
use fanfs_xdr::List;

use super::engine::{Change, Key};
use super::fetch::Fetcher;
use super::hold::HOLD_KEY;
use super::tap::{EXPORT_BACKLOG_BYTES_MAX, ROW_OVERHEAD_BYTES, Tap};
use super::{Caching, FORMAT_VERSION, Sequence, Store, StoreError, key_after};

/// The size of the new rows in one page, about.
const PAGE_ROWS_BYTES: usize = 256 << 10;
const SCAN_ROWS: usize = 100;
/// The size of the repeated rows in one page, about.
const PAGE_REPEATS_BYTES: usize = 4 << 20;

pub(super) struct Export {
    id: u64,
    tap: Arc<Tap>,
    /// The last batch before those that are in the tap.
    last_seen: Sequence,
    /// The first key that the walk has not passed; `None` at its end.
    position: Option<Vec<u8>>,
    /// The changes behind the position that no page has repeated yet.
    backlog: BTreeMap<Key, Option<Bytes>>,
    backlog_bytes: usize,
}

fn cost(key: &[u8], value: Option<&Bytes>) -> usize {
    ROW_OVERHEAD_BYTES + key.len() + value.map_or(0, Bytes::len)
}

impl Export {
    /// Reads the next rows from the engine, which must have every batch up to `last_seen`.
    async fn walk(&mut self, fetcher: &Arc<Fetcher>) -> Result<Vec<RowChange>, StoreError> {
        let (mut changes, mut bytes) = (Vec::new(), 0);
        while bytes < PAGE_ROWS_BYTES
            && let Some(from) = self.position.take()
        {
            let rows = fetcher.fetch_rows(from, SCAN_ROWS).await?;
            self.position = rows.get(SCAN_ROWS - 1).map(|(last, _)| key_after(last));
            for (key, value) in rows.into_iter().filter(|(key, _)| **key != *HOLD_KEY) {
                bytes += cost(&key, Some(&value));
                changes.push(RowChange { key: Bytes::copy_from_slice(&key), value: Some(value) });
            }
        }
        Ok(changes)
    }

    /// Moves the changes behind the position from the tap to the backlog.
    fn drain_tap(&mut self) -> Result<(), StoreError> {
        for batch in self.tap.drain().ok_or(StoreError::ExportDropped)? {
            self.last_seen = batch.sequence;
            for Change { key, value } in batch.changes.iter() {
                if self.position.as_ref().is_none_or(|position| key[..] < position[..]) {
                    self.backlog_bytes += cost(key, value.as_ref());
                    if let Some(replaced) = self.backlog.insert(key.clone(), value.clone()) {
                        self.backlog_bytes -= cost(key, replaced.as_ref());
                    }
                }
            }
        }
        if self.backlog_bytes > EXPORT_BACKLOG_BYTES_MAX { Err(StoreError::ExportDropped) } else { Ok(()) }
    }

    /// Moves one page's share of the backlog to `changes`.
    fn repeat(&mut self, changes: &mut Vec<RowChange>) {
        let mut bytes = 0;
        while bytes < PAGE_REPEATS_BYTES
            && let Some((key, value)) = self.backlog.pop_first()
        {
            bytes += cost(&key, value.as_ref());
            changes.push(RowChange { key: Bytes::copy_from_slice(&key), value });
        }
        self.backlog_bytes -= bytes;
    }
}

impl Store {
    /// Gives the next page of the export `id`, once all that it holds is durable. A first page ends any earlier
    /// export, and an export also ends if one of its pages fails or is cancelled.
    pub async fn export_page(&self, id: u64, is_first: bool) -> Result<BackupPage, StoreError> {
        let mut export = if is_first {
            self.begin_export(id).await?
        } else {
            self.export.lock().take_if(|export| export.id == id).ok_or(StoreError::ExportDropped)?
        };
        let mut changes = export.walk(&self.fetcher).await?;
        // The tap is drained after the walk, so it has every batch that the walk saw. Its changes follow the rows.
        export.drain_tap()?;
        export.repeat(&mut changes);
        let taken_at = clock::now();
        self.commits.durable_or_failed(export.last_seen).await?;

        let is_last = export.position.is_none() && export.backlog.is_empty();
        let mut current = self.export.lock();
        // An export that has been replaced meanwhile must not take its successor's place.
        if !is_last && export.tap.is_open() {
            *current = Some(export);
        }
        Ok(BackupPage { format: FORMAT_VERSION, taken_at, changes: List(changes), is_last })
    }

    async fn begin_export(&self, id: u64) -> Result<Export, StoreError> {
        let (tap, last_seen) = self.commits.begin_tap();
        self.export.lock().take_if(|earlier| !earlier.tap.is_open());
        self.commits.durable_or_failed(last_seen).await?;
        Ok(Export {
            id,
            tap,
            last_seen,
            position: Some(Vec::new()),
            backlog: BTreeMap::new(),
            backlog_bytes: 0,
        })
    }

    /// Commits a page of an export, or the entries of a copy.
    pub async fn import(&self, changes: &[RowChange]) -> Result<(), StoreError> {
        for RowChange { key, value } in changes.iter().filter(|change| change.key != HOLD_KEY) {
            let mut transaction = self.begin();
            match value {
                // The value may be a slice of a whole page, which must not be kept alive.
                Some(value) => transaction.put(key, Bytes::copy_from_slice(value), Caching::Keep),
                None => transaction.delete(key),
            }
            transaction.commit();
        }
        self.commits.flush().await
    }

    /// Deletes every row but the hold.
    pub async fn clear(&self) -> Result<(), StoreError> {
        let mut from = Vec::new();
        loop {
            let rows = self.scan(b"", &from, 10 * SCAN_ROWS).await?;
            let Some((last, _)) = rows.last() else { return Ok(()) };
            from = key_after(last);
            let mut transaction = self.begin();
            for (key, _) in rows.iter().filter(|(key, _)| **key != *HOLD_KEY) {
                transaction.delete(key);
            }
            transaction.commit();
            self.commits.flush().await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::time::Duration;

    use futures_util::FutureExt;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};
    use tokio::time::sleep;

    use super::*;
    use crate::MemoryDisk;

    const DELAY: Duration = Duration::from_millis(10);

    #[tokio::test(start_paused = true)]
    async fn the_pages_add_up_to_the_store_at_the_last_one() {
        for seed in 0..8 {
            let (mut random, disk) = (StdRng::seed_from_u64(seed), MemoryDisk::default());
            disk.set_read_delay(DELAY);
            let (store, copy) = (disk.open_manual(), Store::in_memory());
            let mut churn = |count| {
                for _ in 0..count {
                    let key = random.random_range(0..1500_u16).to_be_bytes();
                    match random.random_bool(0.7) {
                        true => store
                            .put_now(&key, vec![random.random(); 1000 + 9000 * (seed as usize % 2)].into()),
                        false => store.delete_now(&key),
                    };
                }
            };
            churn(2000);
            for pages in 1.. {
                churn(if pages == 9 { 2000 } else { 100 });
                let is_walking = store.export.lock().as_ref().is_none_or(|export| export.position.is_some());
                let mut page = pin!(store.export_page(seed, pages == 1));
                assert!((&mut page).now_or_never().is_none());
                if is_walking {
                    // These changes come while the engine is being read.
                    churn(20);
                }
                let page = loop {
                    tokio::select! {
                        biased;
                        page = &mut page => break page.unwrap(),
                        () = sleep(DELAY * 3 / 2) => store.commit_queued(),
                    }
                };
                assert!(store.commits().flush().now_or_never().is_some(), "the page waits for its commit");
                copy.import(&page.changes).await.unwrap();
                if page.is_last {
                    assert!(pages > 2);
                    break;
                }
            }
            assert!(copy.all_rows() == store.all_rows());
            copy.clear().await.unwrap();
            assert_eq!(copy.scan_now(b"", b"", 1), []);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_export_that_is_replaced_within_a_page_leaves_its_successor_alone() {
        let disk = MemoryDisk::default();
        let store = disk.open();
        for key in 0..=u8::MAX {
            store.put_now(&[key], vec![0; 10_000].into());
        }
        disk.set_read_delay(DELAY);
        let mut replaced = pin!(store.export_page(1, true));
        assert!((&mut replaced).now_or_never().is_none());
        assert!(!store.export_page(2, true).await.unwrap().is_last);
        assert!(matches!(replaced.await, Err(StoreError::ExportDropped)));
        store.export_page(2, false).await.unwrap();
    }

    #[tokio::test]
    async fn an_export_that_is_replaced_or_left_behind_fails() {
        let store = Store::in_memory();
        let fill = |store: &Store, first: u8| {
            for index in 0..700_u16 {
                store.put_now(&[&[first][..], &index.to_be_bytes()].concat(), vec![0; 100_000].into());
            }
        };
        fill(&store, 2);
        store.export_page(1, true).await.unwrap();
        store.export_page(2, true).await.unwrap();
        assert!(matches!(store.export_page(1, false).await, Err(StoreError::ExportDropped)));
        assert!(!store.export_page(2, false).await.unwrap().is_last);
        fill(&store, 1);
        assert!(matches!(store.export_page(2, false).await, Err(StoreError::ExportDropped)));
    }
}
