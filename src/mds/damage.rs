//! The records that could not be read. Background work passes over them, so the log, `status` and `fsck` name them.

use std::collections::BTreeMap;
use std::fmt::Display;

use bytes::Buf;
use fanfs_control::reports::{Health, StatusReport};
use tracing::error;

use super::core::Core;
use super::error::FsError;
use super::tables::{Key, Table};

/// Further ones are neither listed nor logged.
const RECORDS_MAX: usize = 1000;
const NAMED_IN_WARNING_MAX: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Symptom {
    /// The store gave bytes that are not such a record.
    Garbled,
    /// The store gave an error, which may pass.
    Unreadable,
}

#[derive(Default)]
pub struct Damage(BTreeMap<Key, Symptom>);

impl Damage {
    /// Logs a record the first time that it fails.
    pub fn note(&mut self, key: &Key, symptom: Symptom, cause: impl Display) {
        if self.0.len() < RECORDS_MAX && self.0.insert(key.clone(), symptom).is_none() {
            error!("the metadata record of {} is damaged: {cause}", describe(key));
        }
    }

    /// The record has been read, replaced or deleted.
    pub fn forget(&mut self, key: &Key) {
        self.0.remove(key);
    }

    pub fn forget_unreadable(&mut self) {
        self.0.retain(|_, symptom| *symptom == Symptom::Garbled);
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.0.keys()
    }

    /// Adds its warning to `report`.
    pub fn tell(&self, mut report: StatusReport) -> StatusReport {
        if self.0.is_empty() {
            return report;
        }
        let named = Vec::from_iter(self.keys().take(NAMED_IN_WARNING_MAX).map(|key| describe(key)));
        let (count, named) = (self.0.len(), named.join(", "));
        let more = if count > NAMED_IN_WARNING_MAX { " and more" } else { "" };
        report.warnings.push(format!(
            "{count} metadata records are damaged: {named}{more}. `fanfs fsck` gives their paths."
        ));
        if report.health == Health::Ok {
            report.health = Health::Degraded;
        }
        report
    }
}

impl Core {
    /// One step of upkeep, as a unit of its own. If it meets a damaged record it is undone, and the others go on.
    pub(super) fn despite_damage(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<(), FsError>,
    ) -> Result<(), FsError> {
        self.tables.keep();
        match step(self) {
            Err(FsError::Io) => self.tables.undo(),
            outcome => outcome.map(|()| self.tables.keep())?,
        }
        Ok(())
    }
}

/// What the record at `key` is about, in words that are safe for a terminal.
pub fn describe(key: &[u8]) -> String {
    let is_in = |table: Table| key.first() == Some(&(table as u8));
    let mut rest = key.get(1..).unwrap_or_default();
    match rest.try_get_u64() {
        Ok(id) if is_in(Table::Inode) => format!("inode {id}"),
        Ok(id) if is_in(Table::Name) => format!("the name \"{}\" in folder {id}", rest.escape_ascii()),
        Ok(id) if is_in(Table::Listing) => {
            format!("entry {} of folder {id}", rest.try_get_u64().unwrap_or(0))
        }
        Ok(id) if is_in(Table::Account) => format!("the totals of folder {id}"),
        Ok(id) if is_in(Table::Segment) => format!("a segment of inode {id}"),
        _ => format!("key \"{}\"", key.escape_ascii()),
    }
}
