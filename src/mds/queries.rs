//! Answers the commands, and shows them the progress of those that take long.

use anyhow::anyhow;
use bytes::Bytes;
use fanfs_control::{Link, Query, QueryReply};
use serde::Serialize;

use super::MetadataServer;
use super::tasks::Meter;

pub fn json(report: &impl Serialize) -> anyhow::Result<Bytes> {
    Ok(serde_json::to_vec(report)?.into())
}

impl MetadataServer {
    /// The work is dropped if the command goes away.
    pub(super) async fn query(&self, query: Query, link: &Link) -> QueryReply {
        let meter = Meter::default();
        let answer = tokio::select! {
            biased;
            answer = Box::pin(self.answer(query, &meter)) => answer,
            _ = meter.show(link) => Err(anyhow!("the command has gone")),
        };
        answer.map_or_else(|cause| QueryReply::Failed { reason: format!("{cause:#}") }, QueryReply::Json)
    }

    pub(super) async fn answer(&self, query: Query, meter: &Meter) -> anyhow::Result<Bytes> {
        match query {
            Query::Status => {
                let report = self.answer_status().await?;
                json(&self.lock().tables.damage.tell(report))
            }
            Query::Info { path } => json(&self.info(&path).await?),
            Query::Task(task) => json(&self.run_task(task, meter).await?),
            Query::Policy(query) => self.answer_policy(query, meter).await,
            Query::Import(query) => self.answer_import(query, meter).await,
            Query::Sources => json(&self.list_sources(meter).await?),
            Query::Snapshot(query) => self.answer_snapshot(query, meter).await,
            Query::Quota(query) => self.answer_quota(query, meter).await,
            Query::Activity(query) => self.answer_activity(query, meter).await,
        }
    }
}
