//! Answers the commands, and shows them the progress of those that take long.

use std::sync::Arc;

use anyhow::anyhow;
use bytes::Bytes;
use fanfs_control::{Link, Meter, Query, QueryReply};

use crate::activity::Activity;
use crate::jobs::import::Imports;
use crate::jobs::mover::Mover;
use crate::jobs::policy::PolicyJob;
use crate::jobs::quota::QuotaJob;
use crate::jobs::snapshot::SnapshotJob;
use crate::jobs::tasks::Tasks;
use crate::report::json;
use crate::status::Reports;

/// The jobs that commands and data servers address.
pub struct Jobs {
    pub mover: Arc<Mover>,
    pub tasks: Arc<Tasks>,
    pub policy: Arc<PolicyJob>,
    pub quota: Arc<QuotaJob>,
    pub snapshot: Arc<SnapshotJob>,
    pub imports: Arc<Imports>,
    pub activity: Arc<Activity>,
    pub reports: Arc<Reports>,
}

impl Jobs {
    /// The work is dropped if the command goes away.
    pub async fn query(&self, query: Query, link: &Link) -> QueryReply {
        let meter = Meter::default();
        let answer = tokio::select! {
            biased;
            answer = Box::pin(self.answer(query, &meter)) => answer,
            _ = meter.show(link) => Err(anyhow!("the command has gone")),
        };
        answer.map_or_else(|cause| QueryReply::Failed { reason: format!("{cause:#}") }, QueryReply::Json)
    }

    pub async fn answer(&self, query: Query, meter: &Meter) -> anyhow::Result<Bytes> {
        match query {
            Query::Status => json(&self.reports.status().await?),
            Query::Info { path } => json(&self.reports.info(&path).await?),
            Query::Task(task) => self.tasks.answer(task, meter).await,
            Query::Policy(query) => self.policy.answer(query, meter).await,
            Query::Import(query) => self.imports.answer(query, meter).await,
            Query::Sources => json(&self.imports.list_sources(meter).await?),
            Query::Snapshot(query) => self.snapshot.answer(query, meter).await,
            Query::Quota(query) => self.quota.answer(query, meter).await,
            Query::Activity(query) => self.activity.answer(query).await,
        }
    }
}
