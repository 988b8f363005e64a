//! Snapshots.

use bytes::Bytes;

use super::MetadataServer;
use super::tasks::Meter;
use crate::control::snapshot::SnapshotQuery;

/// Its state in memory, as a part of the core.
#[derive(Default)]
pub struct SnapshotState;

impl MetadataServer {
    pub(super) async fn answer_snapshot(&self, _: SnapshotQuery, _: &Meter) -> anyhow::Result<Bytes> {
        anyhow::bail!("not supported")
    }
}
