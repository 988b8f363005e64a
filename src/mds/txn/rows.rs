//! Reading and writing rows, each under the lock that its table names.

use bytes::Bytes;
use fanfs_layout::FileId;
use fanfs_store::{ReadError, StoreError};
use fanfs_xdr::Xdr;
use tracing::error;

use super::Txn;
use super::damage::Symptom;
use super::locks::{Lock, Mode};
use crate::error::FsError;
use crate::schema::{Entry, Guard, INODES, NAMES, Row, Rows};

/// A row that a scan has found, whose record may be damaged.
pub type Scanned<V> = (Row<V>, Result<V, FsError>);

impl Txn<'_> {
    /// Takes the lock that guards `row`. An exclusive one before a read spares the write its upgrade.
    pub fn lock_row<V>(&mut self, row: &Row<V>, mode: Mode) -> Result<(), FsError> {
        Lock::of(row).map_or(Ok(()), |lock| self.lock(lock, mode))
    }

    /// Says whether the store has failed to give a row. Unlike a damaged record, that may be read at the next try.
    pub fn has_failed_read(&self) -> bool {
        self.has_failed_read
    }

    /// Says whether a read has failed because this server no longer leads. That is logged once, as the term ends.
    fn is_term_over(&self, cause: &StoreError) -> bool {
        matches!(cause, StoreError::Fenced) || self.db.commits().leader_lease().ending().is_some()
    }

    fn value<V>(
        &mut self,
        row: &Row<V>,
        read: Result<Option<Bytes>, ReadError>,
    ) -> Result<Option<Bytes>, FsError> {
        read.map_err(|error| match error {
            ReadError::Miss => self.restart(),
            ReadError::Failed(cause) => {
                self.has_failed_read = true;
                if !self.is_term_over(&cause) {
                    self.db.damage().note(row.key(), Symptom::Unreadable, cause);
                }
                FsError::Io
            }
        })
    }

    /// Decodes the value of `row`, and notes it if that is damaged.
    pub fn decode<V: Xdr>(&self, row: &Row<V>, value: Bytes) -> Result<V, FsError> {
        row.decode(value).map_err(|cause| {
            self.db.damage().note(row.key(), Symptom::Garbled, cause);
            FsError::Io
        })
    }

    pub(super) fn record<V: Xdr>(
        &mut self,
        row: &Row<V>,
        read: Result<Option<Bytes>, ReadError>,
    ) -> Result<Option<V>, FsError> {
        let record = self.value(row, read)?.map(|value| self.decode(row, value)).transpose()?;
        self.db.damage().forget(row.key());
        Ok(record)
    }

    pub fn get<V: Xdr>(&mut self, row: &Row<V>) -> Result<Option<V>, FsError> {
        self.lock_row(row, Mode::Shared)?;
        self.peek(row)
    }

    /// Reads a row that is about to be written.
    pub fn get_for_update<V: Xdr>(&mut self, row: &Row<V>) -> Result<Option<V>, FsError> {
        self.lock_row(row, Mode::Exclusive)?;
        self.peek(row)
    }

    /// Reads a row without its lock, for a figure that may be out of date by the commit.
    pub fn peek<V: Xdr>(&mut self, row: &Row<V>) -> Result<Option<V>, FsError> {
        let is_new = self.is_under_new_id(row);
        let read = self.rows.get_unless(row.key(), || is_new);
        self.record(row, read)
    }

    /// Reads a row's value without its lock, and without this transaction's changes.
    pub fn stored_value<V>(&mut self, row: &Row<V>) -> Result<Option<Bytes>, FsError> {
        if self.is_under_new_id(row) {
            return Ok(None);
        }
        let read = self.rows.get_stored(row.key());
        self.value(row, read)
    }

    /// Has all of `rows` fetched together, where reading them one by one would start the transaction again for each.
    pub fn preload<V>(&mut self, rows: impl IntoIterator<Item = Row<V>>) -> Result<(), FsError> {
        for row in rows {
            if self.is_under_new_id(&row) {
                continue;
            }
            // A read that has failed is reported when the row is used.
            let _ = if INODES.row_of(row.key()).is_some() {
                self.rows.get_among_neighbours(row.key())
            } else {
                self.rows.get(row.key())
            };
        }
        if self.rows.has_missed() { Err(self.restart()) } else { Ok(()) }
    }

    /// Looks a name up in a directory, without a search of the store if the directory is known never to have had it.
    pub fn entry(&mut self, directory: FileId, name: &[u8]) -> Result<Option<Entry>, FsError> {
        self.lock(Lock::File(directory), Mode::Shared)?;
        let row = NAMES.at((directory, name));
        let is_new = self.is_under_new_id(&row);
        let read = self.rows.get_unless(row.key(), || is_new || self.db.new_names.lacks(directory, name));
        self.record(&row, read)
    }

    /// Gives an entry its row by name.
    pub fn put_entry(&mut self, directory: FileId, entry: &Entry) {
        self.db.new_names.note(directory, &entry.name);
        self.put(&NAMES.at((directory, &entry.name)), entry);
    }

    /// Writes a row. If its lock cannot be had, the transaction starts again after its body.
    pub fn put<V: Xdr>(&mut self, row: &Row<V>, record: &V) {
        if self.lock_row(row, Mode::Exclusive).is_ok() {
            self.rows.put(row.key(), row.encode(record), row.spec().caching);
        }
    }

    pub fn delete<V>(&mut self, row: &Row<V>) {
        if self.lock_row(row, Mode::Exclusive).is_ok() {
            self.rows.delete(row.key());
        }
    }

    /// Writes a row, or deletes it if there is no record.
    pub fn set<V: Xdr>(&mut self, row: &Row<V>, record: Option<&V>) {
        match record {
            Some(record) => self.put(row, record),
            None => self.delete(row),
        }
    }

    pub fn has_changed<V>(&self, row: &Row<V>) -> bool {
        self.rows.staged(row.key()).next().is_some()
    }

    /// Gives the rows among `rows` that this transaction has changed, each with whether it exists now.
    pub fn changed_rows<V>(&self, rows: &Rows<V>) -> Vec<(Row<V>, bool)> {
        self.rows.staged(rows.prefix()).map(|(key, exists)| (rows.first().sibling(key), exists)).collect()
    }

    /// Gives up to `limit` rows with their values. The rows of one file or object are read under its lock. Any other
    /// scan takes none: it finds candidates, each of which must be read again before anything rests on it. A scan
    /// of inodes or objects does not show this transaction's changes.
    pub fn scan_values<V>(&mut self, rows: &Rows<V>, limit: usize) -> Result<Vec<(Row<V>, Bytes)>, FsError> {
        if rows.first().spec().guard != Guard::Row {
            self.lock_row(&rows.head(), Mode::Shared)?;
        }
        let found = if self.is_under_new_id(&rows.head()) {
            Ok(self.rows.scan_staged(rows.prefix(), rows.first().key(), limit))
        } else {
            self.rows.scan(rows.prefix(), rows.first().key(), limit)
        };
        match found {
            Ok(found) => {
                Ok(found.into_iter().map(|(key, value)| (rows.first().sibling(&key), value)).collect())
            }
            Err(ReadError::Miss) => Err(self.restart()),
            Err(ReadError::Failed(cause)) => {
                self.has_failed_read = true;
                if !self.is_term_over(&cause) {
                    error!("cannot read the metadata store: {cause}");
                }
                Err(FsError::Io)
            }
        }
    }

    /// As [`Self::scan_values`], with records, for work that goes on past a damaged one.
    pub fn scan_each<V: Xdr>(&mut self, rows: &Rows<V>, limit: usize) -> Result<Vec<Scanned<V>>, FsError> {
        let found = self.scan_values(rows, limit)?.into_iter();
        Ok(found
            .map(|(row, value)| {
                let record = self.decode(&row, value);
                (row, record)
            })
            .collect())
    }

    /// As [`Self::scan_values`], with only the records.
    pub fn scan<V: Xdr>(&mut self, rows: &Rows<V>, limit: usize) -> Result<Vec<V>, FsError> {
        self.scan_values(rows, limit)?.into_iter().map(|(row, value)| self.decode(&row, value)).collect()
    }

    /// Gives every record of a run that has a limit of its own.
    pub fn scan_all<V: Xdr>(&mut self, rows: &Rows<V>) -> Result<Vec<V>, FsError> {
        self.scan(rows, usize::MAX)
    }
}
