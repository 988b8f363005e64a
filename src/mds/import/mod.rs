//! Importing and exporting.

use bytes::Bytes;

use super::MetadataServer;
use super::tasks::Meter;
use crate::control::import::ImportQuery;

/// Its state in memory, as a part of the core.
#[derive(Default)]
pub struct ImportState;

impl MetadataServer {
    pub(super) async fn answer_import(&self, _: ImportQuery, _: &Meter) -> anyhow::Result<Bytes> {
        anyhow::bail!("not supported")
    }
}
