//! Clients and what they do.

use bytes::{Buf, Bytes};

use super::MetadataServer;
use super::error::FsError;
use super::queries::json;
use super::tasks::Meter;
use super::volume::ROOT;
use crate::control::activity::{ActivityQuery, PathReport};

/// Its state in memory, as a part of the core.
#[derive(Default)]
pub struct ActivityState;

impl MetadataServer {
    pub(super) async fn answer_activity(&self, query: ActivityQuery, _: &Meter) -> anyhow::Result<Bytes> {
        match query {
            ActivityQuery::Path(path) => json(&self.trace(&path).await?),
        }
    }

    fn volume_id(&self) -> String {
        let mut id = &self.volume.cluster.0[..];
        format!("{:x}:{:x}", id.get_u64(), id.get_u64())
    }

    async fn trace(&self, path: &[u8]) -> Result<PathReport, FsError> {
        let names = || path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
        let found_names = self.durably(|core| {
            let mut file = ROOT;
            for (count, name) in names().enumerate() {
                let Some(entry) = core.tables.entry(file, name)? else { return Ok(count) };
                file = entry.file;
            }
            Ok(names().count())
        });
        let found_names = found_names.await?;
        Ok(PathReport { volume: self.volume_id(), found_names, missing_names: names().count() - found_names })
    }
}
