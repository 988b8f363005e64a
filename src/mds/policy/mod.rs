//! Policies.

mod review;

use bytes::Bytes;

use super::MetadataServer;
use super::tasks::Meter;
use crate::control::policy::PolicyQuery;
use crate::layout::{Rule, Settings};

/// Its state in memory, as a part of the core.
#[derive(Default)]
pub struct PolicyState {
    rules: Vec<Rule>,
}

impl PolicyState {
    pub fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// What a new file starts with, until [`Core::review_new_file`](super::core::Core::review_new_file).
    pub fn defaults(&self) -> Settings {
        Settings::default()
    }
}

impl MetadataServer {
    pub(super) async fn answer_policy(&self, _: PolicyQuery, _: &Meter) -> anyhow::Result<Bytes> {
        anyhow::bail!("not supported")
    }
}
