//! Going through a table a page at a time, while clients add to it.
//!
//! A walk that went on until a page is empty or short could follow a busy writer for ever. Ids rise, so this one also
//! ends with the page that passes the newest id of its start. It gives every row that exists throughout.

use fanfs_layout::{DriveId, ObjectId};
use fanfs_xdr::Xdr;

use super::{Db, Scanned, Txn};
use crate::error::FsError;
use crate::limits::PAGE_ROWS;
use crate::schema::{REPLICAS_BY_DRIVE, Row, Rows};

/// What is left of a walk over rows whose keys go on with an id after their common prefix.
pub struct Pager<V> {
    rest: Option<Rows<V>>,
    newest: u64,
    page_rows: usize,
}

impl<V> Clone for Pager<V> {
    fn clone(&self) -> Self {
        Self { rest: self.rest.clone(), ..*self }
    }
}

impl Pager<ObjectId> {
    /// Goes through the objects that have a replica on `drive`.
    pub fn on_drive(db: &Db, drive: DriveId) -> Self {
        Self::by_object(db, REPLICAS_BY_DRIVE.under(drive))
    }
}

impl<V: Xdr> Pager<V> {
    pub fn by_file(db: &Db, rows: Rows<V>) -> Self {
        Self { rest: Some(rows), newest: db.ids().last_file().0, page_rows: PAGE_ROWS }
    }

    pub fn by_object(db: &Db, rows: Rows<V>) -> Self {
        Self { rest: Some(rows), newest: db.ids().last_object().0, page_rows: PAGE_ROWS }
    }

    pub fn with_page_rows(self, page_rows: usize) -> Self {
        Self { page_rows, ..self }
    }

    pub fn has_ended(&self) -> bool {
        self.rest.is_none()
    }

    /// Gives the next page, whose records may be damaged, and what is left after it.
    pub fn scan_each(&self, txn: &mut Txn) -> Result<(Vec<Scanned<V>>, Self), FsError> {
        let Some(rows) = &self.rest else { return Ok((Vec::new(), self.clone())) };
        let page = txn.scan_each(rows, self.page_rows)?;
        let is_old = |row: &&Row<V>| rows.id_in(row).is_some_and(|id| id <= self.newest);
        let last = page.get(self.page_rows - 1).map(|(row, _)| row);
        let rest = last.filter(is_old).map(|last| rows.after(last));
        Ok((page, Self { rest, ..*self }))
    }

    /// As [`Self::scan_each`], with only the records.
    pub fn scan(&self, txn: &mut Txn) -> Result<(Vec<V>, Self), FsError> {
        let (page, rest) = self.scan_each(txn)?;
        Ok((page.into_iter().map(|(_, record)| record).collect::<Result<_, _>>()?, rest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schema::ORPHANS;

    #[test]
    fn a_walk_gives_the_rows_of_its_start_and_ends_beside_a_faster_writer() {
        let db = Db::in_memory(None);
        let add = |count| {
            let files = db.run_at_once(|txn| {
                let files = Vec::from_iter((0..count).map(|_| txn.new_file_id()));
                files.iter().for_each(|&file| txn.put(&ORPHANS.at(file), &file));
                Ok(files)
            });
            files.unwrap()
        };
        let (old, mut seen) = (add(10), Vec::new());
        let mut pager = Pager::by_file(&db, ORPHANS.all()).with_page_rows(4);
        while !pager.has_ended() {
            add(8);
            let (page, rest) = db.run_at_once(|txn| pager.scan(txn)).unwrap();
            seen.extend(page);
            pager = rest;
        }
        assert_eq!((&seen[..10], seen.len()), (&old[..], 12));
    }
}
