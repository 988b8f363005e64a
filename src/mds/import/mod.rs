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
mod ledger;
mod merge;
mod mounts;
mod retire;
mod run;
mod sources;
#[cfg(test)]
mod tests;

use std::sync::Weak;

use bytes::Bytes;
use fanfs_control::import::ImportQuery;
use fanfs_layout::FileId;
use fanfs_rt::rng::HashMap;

use super::MetadataServer;
use super::error::quoted;
use super::queries::json;
use super::tasks::Meter;

/// Its state in memory, as a part of the core.
#[derive(Default)]
pub struct ImportState {
    /// By their top folders. A run holds the other end.
    running: HashMap<FileId, Weak<()>>,
    /// What the ledgers say about the imported folders that have been read from, by their paths.
    mounts: HashMap<Bytes, mounts::Mounts>,
}

impl MetadataServer {
    pub(super) async fn answer_import(&self, query: ImportQuery, meter: &Meter) -> anyhow::Result<Bytes> {
        let scanners = self.scanners().await?;
        json(&self.import(query, &scanners, meter).await?)
    }
}
