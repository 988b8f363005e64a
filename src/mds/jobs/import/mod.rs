//! Importing and exporting.
//!
//! An import is a [`run`] over a source, which a data server lists for it. [`merge`] has the rules for one name,
//! and the [`ledger`] remembers what earlier runs made of each, which tells a change in the source from a change
//! here. [`sources`] says what still depends on each source, and [`retire`] moves that in. An export is driven by
//! its command, and [`export`] answers that.

mod accounts;
mod begin;
mod export;
mod gates;
mod items;
mod job;
mod ledger;
mod merge;
mod mounts;
mod retire;
mod run;
mod scanner;
mod sources;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Weak};

use bytes::Bytes;
use fanfs_control::Meter;
use fanfs_control::import::ImportQuery;
use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;
use parking_lot::Mutex;

use self::scanner::data_servers;
pub use self::sources::source_statuses;
use crate::fs::FileSystem;
use crate::groups::Groups;
use crate::io::DataPath;
use crate::jobs::mover::Mover;
use crate::metrics::Metrics;
use crate::report::json;

pub struct Imports {
    fs: Arc<FileSystem>,
    io: Arc<DataPath>,
    mover: Arc<Mover>,
    groups: Arc<Groups>,
    metrics: Arc<Metrics>,
    /// The imports that a command holds, by their top directories. The command has the other end.
    held: Mutex<HashMap<FileId, Weak<()>>>,
}

impl Imports {
    pub fn new(
        fs: Arc<FileSystem>,
        io: Arc<DataPath>,
        mover: Arc<Mover>,
        groups: Arc<Groups>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self { fs, io, mover, groups, metrics, held: Mutex::default() }
    }

    pub async fn answer(&self, query: ImportQuery, meter: &Meter) -> anyhow::Result<Bytes> {
        let scanners = data_servers(&self.fs).await?;
        json(&self.import(query, &scanners, meter).await?)
    }

    /// Keeps other commands from the import into `top` for as long as `holder` lives. Waits while another has it.
    async fn hold(&self, top: FileId, holder: &Arc<()>) {
        let mut budget = self.fs.db().retry_budget();
        while !self.try_to_hold(top, holder) {
            budget.wait().await;
        }
    }

    fn try_to_hold(&self, top: FileId, holder: &Arc<()>) -> bool {
        let mut held = self.held.lock();
        held.retain(|_, other| other.strong_count() > 0);
        if held.contains_key(&top) {
            return false;
        }
        held.insert(top, Arc::downgrade(holder));
        true
    }
}
