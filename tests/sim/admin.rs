//! What an admin asks the cluster, over the control link as the commands do, and the checks of its health.

use std::sync::Arc;

use fanfs_control::reports::{Backlog, CopyReport, Health, InfoReport, NodeState, StatusReport, TaskReport};
use fanfs_control::{Drives, Handler, Link, Procedure, Query, QueryReply, StageTarget, Task};
use fanfs_mds::harness::{CONTROL_ADDRESS, bytes, secret};
use fanfs_rpc::Rejection;
use fanfs_xdr::{Decoder, Encoder};
use serde::de::DeserializeOwned;
use tracing::info;

use super::cluster::{Cluster, Host};
use super::until;

pub const FSCK: Task = Task::Check { discard_newer: false };

struct IgnoreProgress;

impl Handler for IgnoreProgress {
    async fn handle(self: Arc<Self>, _: Link, _: Procedure, _: Decoder) -> Result<Encoder, Rejection> {
        Ok(Encoder::default())
    }
}

pub async fn ask<T: DeserializeOwned>(query: Query) -> Result<T, String> {
    let link = Link::connect(CONTROL_ADDRESS, &secret(), Arc::new(IgnoreProgress)).await;
    let link = link.map_err(|error| error.to_string())?;
    let _close = link.connection().clone().close_on_drop();
    match link.call(&query).await.map_err(|error| error.to_string())? {
        QueryReply::Json(json) => Ok(serde_json::from_slice(&json).unwrap()),
        QueryReply::Failed { reason } => Err(reason),
    }
}

pub async fn attempt(task: Task) -> Result<TaskReport, String> {
    info!("the admin asks for {task:?}");
    ask(Query::Task(task)).await
}

/// Runs a task, which must succeed, and gives its findings.
pub async fn run(task: Task) -> String {
    let report = attempt(task.clone()).await;
    assert!(report.as_ref().is_ok_and(|report| report.succeeded), "{task:?} gave {report:?}");
    report.unwrap().findings.join(" ")
}

pub fn wait(path: &str) -> Task {
    Task::Wait { path: bytes(path) }
}

pub fn drives_of(node: Host) -> Drives {
    Drives { node: node.name(), path: None }
}

pub fn stage(path: &str, target: StageTarget, seconds: u64) -> Task {
    Task::Stage { path: bytes(path), target, seconds }
}

pub async fn status() -> StatusReport {
    ask(Query::Status).await.unwrap()
}

pub async fn info(path: &str) -> InfoReport {
    ask(Query::Info { path: bytes(path) }).await.unwrap()
}

/// For each segment, the nodes of its current copies.
pub async fn placement(path: &str) -> Vec<Vec<Host>> {
    let hosts = |copies: Vec<CopyReport>| {
        copies.into_iter().filter_map(|copy| Some(Host(copy.node?.parse().unwrap())))
    };
    info(path).await.segments.into_iter().map(|segment| hosts(segment.copies).collect()).collect()
}

impl Cluster {
    pub fn status(&self) -> StatusReport {
        self.at_once(self.metadata().durable_status())
    }

    /// Returns at a moment when every node serves and every segment is as its policy asks.
    pub async fn until_healthy(&self) {
        self.until_serving_with(|backlog| *backlog == Backlog::default()).await;
    }

    /// Returns once every node serves. Files that are open may still be waiting to go to their tier.
    pub async fn until_serving(&self) {
        self.until_serving_with(|_| true).await;
    }

    async fn until_serving_with(&self, is_settled: impl Fn(&Backlog) -> bool) {
        until(|| {
            let status = self.status();
            let serving = status.nodes.iter().filter(|node| node.state != NodeState::Down).count();
            let is_whole = serving == self.nodes().len() && is_settled(&status.segments);
            let is_healthy = is_whole && status.health == Health::Ok && !self.metadata().is_in_grace();
            if is_healthy { Ok(()) } else { Err((status.health, status.segments, status.warnings)) }
        })
        .await;
    }

    /// Asserts that the drives of a cluster that nobody uses hold `copies` equal replicas of each object, and nothing
    /// else.
    pub async fn assert_sound(&self, copies: usize) {
        run(wait("/")).await;
        self.until_healthy().await;
        let findings = run(FSCK).await;
        assert!(findings.ends_with("found 0 faults."), "{findings}");
        until(|| {
            self.objects().into_iter().try_for_each(|(object, holders)| {
                let mut hosts: Vec<_> = holders.iter().map(|(host, _)| *host).collect();
                hosts.dedup();
                let are_equal = holders.iter().all(|(_, replica)| replica.bytes() == holders[0].1.bytes());
                let is_sound = are_equal && hosts.len() == copies && holders.len() == copies;
                if is_sound { Ok(()) } else { Err(format!("{object} is on {hosts:?}; equal: {are_equal}")) }
            })
        })
        .await;
    }

    /// Asserts that nothing is left, once every file has been removed.
    pub async fn assert_empty(&self) {
        until(|| {
            let (rows, objects) =
                (self.at_once(self.metadata().leftovers()), self.objects().into_keys().collect::<Vec<_>>());
            let mut disks = self.nodes().into_iter().flat_map(|node| self.disks(node));
            let is_empty = rows.is_empty() && objects.is_empty() && disks.all(|it| it.are_bundles_empty());
            if is_empty { Ok(()) } else { Err((rows, objects)) }
        })
        .await;
        assert_eq!(self.bucket.keys().await, []);
    }
}
