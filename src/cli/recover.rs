//! `fanfs recover`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use fanfs_config::{Config, MdsConfig, StoreLocation};
use fanfs_control::reports::counted;
use fanfs_ds::DataServer;
use fanfs_mds::{OfflineStore, Recovery, RecoveryOptions, Witnesses};
use fanfs_rpc::net::Listener;
use fanfs_rt::clock;
use futures_util::future::OptionFuture;
use prometheus::Registry;
use rustix::process::{Gid, Uid, geteuid};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::backup::rfc3339;
use super::cluster::Options;
use super::output::{plain, print_report};
use super::progress::Display;
use super::restore::truncations_warning;
use super::runtime;
use crate::admin::{self, Node};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  fanfs recover\n  fanfs recover --timeout 5m --json")]
pub struct Arguments {
    /// How long to wait for data servers that have not answered
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// Go on from an older copy if the node with the newest does not answer
    #[arg(long)]
    lose_data: bool,
    #[command(flatten)]
    options: Options,
}

#[derive(Serialize)]
struct RecoverReport {
    /// Whether the store has all that was acknowledged, so that clients carry on.
    complete: bool,
    shortfall: Option<String>,
    node: String,
    last_commit_at: String,
    files: u64,
    #[serde(rename = "dropped_cuts")]
    dropped_truncations: u64,
    absent_nodes: Vec<String>,
}

pub fn run(Arguments { timeout, lose_data, options }: Arguments) -> anyhow::Result<()> {
    let config = options.config.load_to_serve()?;
    let mds = config.mds.as_ref().context("`recover` needs the configuration of the metadata server")?;
    let StoreLocation::Directory(store) = &mds.store else {
        bail!("a store in PostgreSQL has no copy on the drives; promote a replica, or restore a backup");
    };
    become_owner(&config, store)?;
    // A longer time would overflow the clock.
    let recovery = RecoveryOptions {
        timeout: timeout.min(Duration::from_hours(365 * 24)),
        lose_data,
        now: clock::now(),
    };
    let Recovery { node, last_commit_at, absent_nodes, shortfall, restoration } =
        runtime()?.block_on(recover(&config, mds, &recovery))?;
    let report = RecoverReport {
        complete: shortfall.is_none(),
        shortfall,
        node,
        last_commit_at: rfc3339(last_commit_at),
        files: restoration.files,
        dropped_truncations: restoration.dropped_truncations,
        absent_nodes,
    };
    print_report(&report, options.json, render)
}

/// Becomes the user who owns the store. Files that root made in the store or on a drive would be closed to the server.
/// Threads that start later inherit the user, so this comes before any.
fn become_owner(config: &Config, store: &Path) -> anyhow::Result<()> {
    let identities = config.ds.iter().flat_map(|ds| &ds.drives).map(|drive| drive.join("identity"));
    let mut models = identities.chain(store.ancestors().map(Path::to_owned));
    let owner = models.find_map(|path| path.metadata().ok()).filter(|owner| owner.uid() != 0);
    let Some(owner) = owner.filter(|_| geteuid().is_root()) else { return Ok(()) };
    set_thread_groups(&[])
        .and_then(|()| set_thread_gid(Gid::from_raw(owner.gid())))
        .and_then(|()| set_thread_uid(Uid::from_raw(owner.uid())))
        .with_context(|| format!("cannot become user {}, who owns the server's files", owner.uid()))
}

async fn recover(config: &Config, mds: &MdsConfig, options: &RecoveryOptions) -> anyhow::Result<Recovery> {
    let listener = Listener::bind(config.admin).await;
    let listener =
        listener.context("`recover` waits on the admin address, so stop the metadata server first")?;
    let (registry, stop) = (Registry::new(), CancellationToken::new());
    // This machine's own drives may have the copy, or be the only ones to know that it is out of date.
    let mut own_drives = None;
    if let Some(ds) = &config.ds {
        let server = DataServer::open(config, ds, Listener::bind(ds.listen).await?, &registry).await?;
        own_drives = Some(tokio::spawn(server.run(stop.clone())));
    }
    let store = OfflineStore::open(mds, "recover").await?;
    let (witnesses, display) = (Arc::new(Witnesses::default()), Display::new()?);
    let node = Node { secret: config.secret.clone(), registry, is_ready: Box::new(|| false) };
    tokio::spawn(admin::serve(listener, node, witnesses.clone(), stop.clone()));

    let outcome = store.recover(&witnesses, options, |news| display.show(news)).await;
    display.clear();
    stop.cancel();
    if let Some(Ok(Err(error))) = OptionFuture::from(own_drives).await {
        tracing::warn!("this machine's data server: {error:#}");
    }
    let closed = store.close().await;
    outcome.and_then(|recovery| closed.map(|()| recovery))
}

fn render(report: &RecoverReport) -> String {
    let RecoverReport { node, last_commit_at, files, .. } = report;
    let files = counted(*files, "file or directory", "files and directories");
    let mut text = format!("Recovered {files} from the copy on node {node:?}, as of {last_commit_at}.\n");
    text += &match &report.shortfall {
        None => "Start the metadata server. Mounted clients carry on.\n".to_owned(),
        Some(cause) => format!(
            "warning: The drives have seen more than the copy holds: {}. Later changes are lost, as after a restore.\n\
             Start the metadata server and run `fanfs fsck`. Clients must mount again.\n",
            plain(cause)
        ),
    };
    text += &truncations_warning(report.dropped_truncations);
    if let [first, others @ ..] = &report.absent_nodes[..] {
        let others = match others.len() as u64 {
            0 => String::new(),
            count => format!(" and {}", counted(count, "other", "others")),
        };
        text += &format!(
            "warning: Node {first:?}{others} showed no drives. A node that knows of later changes is refused when it joins.\n"
        );
    }
    text
}
