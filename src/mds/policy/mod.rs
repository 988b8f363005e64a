//! Policies.

use bytes::Bytes;

use super::MetadataServer;
use super::tasks::Meter;
use crate::control::policy::PolicyQuery;

/// Its state in memory, as a part of the core.
#[derive(Default)]
pub struct PolicyState;

impl MetadataServer {
    pub(super) async fn answer_policy(&self, _: PolicyQuery, _: &Meter) -> anyhow::Result<Bytes> {
        anyhow::bail!("not supported")
    }
}
