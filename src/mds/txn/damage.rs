//! The records that could not be read. Background work passes over them, so the log, `status` and `fsck` name them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tracing::error;

use crate::schema::{Key, describe_key};

/// How many damaged records are kept. Further ones are neither listed nor logged.
const RECORDS_MAX: usize = 1000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Symptom {
    /// The store gave bytes that are not such a record.
    Garbled,
    /// The store gave an error, which may pass.
    Unreadable,
}

#[derive(Default)]
pub struct Damage {
    records: Mutex<BTreeMap<Key, Symptom>>,
    /// Whether any row is damaged. It spares every sound read the lock.
    has_any: AtomicBool,
}

impl Damage {
    fn change<T>(&self, change: impl FnOnce(&mut BTreeMap<Key, Symptom>) -> T) -> T {
        let mut records = self.records.lock();
        let outcome = change(&mut records);
        self.has_any.store(!records.is_empty(), Ordering::Release);
        outcome
    }

    pub fn is_empty(&self) -> bool {
        !self.has_any.load(Ordering::Acquire)
    }

    /// Logs a record the first time that it fails.
    pub(super) fn note(&self, key: &Key, symptom: Symptom, cause: impl Display) {
        if self
            .change(|records| records.len() < RECORDS_MAX && records.insert(key.clone(), symptom).is_none())
        {
            error!("the metadata record of {} is damaged: {cause}", describe_key(key));
        }
    }

    /// Forgets a record that has been read, replaced or deleted.
    pub(super) fn forget(&self, key: &[u8]) {
        if !self.is_empty() {
            self.change(|records| records.remove(&Key::from(key)));
        }
    }

    pub fn forget_unreadable(&self) {
        self.change(|records| records.retain(|_, symptom| *symptom == Symptom::Garbled));
    }

    pub fn keys(&self) -> Vec<Key> {
        self.records.lock().keys().cloned().collect()
    }
}
