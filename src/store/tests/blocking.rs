//! Whole operations in one call, for tests that need no runtime or do not care when the engine is read.

use bytes::Bytes;

use crate::{Caching, ReadError, Row, Sequence, Store, Transaction};

impl Transaction<'_> {
    /// Repeats `read` until it misses nothing, and blocks on the engine in between.
    pub(crate) fn read_now<T>(
        &mut self,
        store: &Store,
        mut read: impl FnMut(&mut Self) -> Result<T, ReadError>,
    ) -> T {
        loop {
            match read(self) {
                Ok(found) => return found,
                Err(ReadError::Failed(error)) => panic!("{error}"),
                Err(ReadError::Miss) => {
                    let requests = self.begin_fetch();
                    self.end_fetch(store.fetcher.read(requests));
                }
            }
        }
    }
}

impl Store {
    pub(crate) fn get_now(&self, key: &[u8]) -> Option<Bytes> {
        self.begin().read_now(self, |transaction| transaction.get(key))
    }

    pub(crate) fn scan_now(&self, prefix: &[u8], from: &[u8], limit: usize) -> Vec<Row> {
        self.begin().read_now(self, |transaction| transaction.scan(prefix, from, limit))
    }

    pub(crate) fn all_rows(&self) -> Vec<Row> {
        self.scan_now(b"", b"", usize::MAX)
    }

    pub(crate) fn put_now(&self, key: &[u8], value: Bytes) -> Sequence {
        let mut transaction = self.begin();
        transaction.put(key, value, Caching::Keep);
        transaction.commit()
    }

    pub(crate) fn delete_now(&self, key: &[u8]) -> Sequence {
        let mut transaction = self.begin();
        transaction.delete(key);
        transaction.commit()
    }
}
