//! Quotas.

use bytes::Bytes;

use super::MetadataServer;
use super::tasks::Meter;
use crate::control::quota::QuotaQuery;

/// Its state in memory, as a part of the core.
#[derive(Default)]
pub struct QuotaState;

impl MetadataServer {
    pub(super) async fn answer_quota(&self, _: QuotaQuery, _: &Meter) -> anyhow::Result<Bytes> {
        anyhow::bail!("not supported")
    }
}
