//! Importing and exporting.
//!
//! An import is a [`run`] over a source, which a data server lists for it. [`merge`] has the rules for one name,
//! and the [`ledger`] remembers what earlier runs made of each, which tells a change in the source from a change
//! here. An export is driven by its command, and [`export`] answers that.

mod accounts;
mod begin;
mod export;
mod gates;
mod ledger;
mod merge;
mod run;
#[cfg(test)]
mod tests;

use std::sync::Weak;

use bytes::Bytes;

use super::MetadataServer;
use super::error::quoted;
use super::queries::json;
use super::tasks::Meter;
use crate::chance::HashMap;
use crate::control::Source;
use crate::control::import::ImportQuery;
use crate::layout::FileId;

/// Its state in memory, as a part of the core.
#[derive(Default)]
pub struct ImportState {
    /// By their top folders. A run holds the other end.
    running: HashMap<FileId, Weak<()>>,
}

impl Source {
    fn quoted(&self) -> String {
        quoted(self.address())
    }
}

impl MetadataServer {
    pub(super) async fn answer_import(&self, query: ImportQuery, meter: &Meter) -> anyhow::Result<Bytes> {
        let scanners = self.scanners().await?;
        json(&self.import(query, &scanners, meter).await?)
    }
}
