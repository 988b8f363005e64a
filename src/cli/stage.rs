//! `fanfs stage` and `fanfs unstage`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::ensure;
use fanfs_config::{parse_duration, parse_tier};
use fanfs_control::{STAGE_NODES_MAX, StageTarget, Task};
use fanfs_layout::Tier;

use super::cluster::Options;
use super::path::ClusterPath;
use super::tasks::perform;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy a data set to the drives that a job will read it from
    #[command(after_help = "Examples:
  fanfs stage /datasets/imagenet --to gpu --for 12h
  fanfs stage /models/llama --nodes gpu-07,gpu-08")]
    Stage {
        /// From the root of the namespace, or under a mount of it
        path: ClusterPath,
        /// Spread one cached copy over this tier
        #[arg(long, value_name = "TIER", required_unless_present = "nodes", conflicts_with = "nodes")]
        #[arg(value_parser = parse_tier)]
        to: Option<Tier>,
        /// Put a whole cached copy on each of these nodes
        #[arg(long, value_name = "NODE,...", value_delimiter = ',')]
        nodes: Vec<String>,
        /// Drop the copies after this long
        #[arg(long = "for", value_name = "DURATION", default_value = "24h", value_parser = parse_duration)]
        period: Duration,
        /// Fail after this long; the copying goes on
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        timeout: Option<Duration>,
        #[command(flatten)]
        options: Options,
    },
    /// Drop the copies that `stage` has made, before they expire
    #[command(after_help = "Examples:\n  fanfs unstage /datasets/imagenet")]
    Unstage {
        /// From the root of the namespace, or under a mount of it
        path: ClusterPath,
        #[command(flatten)]
        options: Options,
    },
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Stage { path, to, nodes, period, timeout, options } => {
            let nodes = BTreeSet::from_iter(nodes);
            ensure!(nodes.len() <= STAGE_NODES_MAX, "name at most {STAGE_NODES_MAX} nodes");
            ensure!(period.as_secs() > 0, "--for must be a second or more");
            let target =
                to.map_or_else(|| StageTarget::Nodes(nodes.into_iter().collect()), StageTarget::Tier);
            perform(
                Task::Stage { path: path.resolve(&options)?, target, seconds: period.as_secs() },
                &options,
                timeout,
            )
        }
        Command::Unstage { path, options } => {
            perform(Task::Unstage { path: path.resolve(&options)? }, &options, None)
        }
    }
}
