//! Clients and what they do.

use bytes::Bytes;

use super::MetadataServer;
use super::tasks::Meter;
use crate::control::activity::ActivityQuery;

/// Its state in memory, as a part of the core.
#[derive(Default)]
pub struct ActivityState;

impl MetadataServer {
    pub(super) async fn answer_activity(&self, _: ActivityQuery, _: &Meter) -> anyhow::Result<Bytes> {
        anyhow::bail!("not supported")
    }
}
