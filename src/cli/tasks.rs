//! The commands that set the metadata server a task.

use std::time::Duration;

use anyhow::ensure;
use fanfs_config::parse_duration;
use fanfs_control::reports::TaskReport;
use fanfs_control::{Drives, Query, Task};

use super::cluster::{Options, decode};
use super::output::plain;
use super::path::ClusterPath;

#[derive(clap::Args)]
pub struct NodeArguments {
    /// As `fanfs status` names it
    node: String,
    /// Only this drive of the node
    #[arg(long, value_name = "PATH")]
    drive: Option<String>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Wait until all that has been written, in open files and snapshots too, has the copies that policy asks for
    #[command(after_help = "Examples:\n  fanfs wait /checkpoints/step-900 --timeout 10m")]
    Wait {
        /// From the root of the namespace, or under a mount of it
        #[arg(default_value = "/")]
        path: ClusterPath,
        /// Fail after this long, as in `60s`
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        timeout: Option<Duration>,
        #[command(flatten)]
        options: Options,
    },
    /// Move all data off a node, and keep it empty
    #[command(after_help = "Examples:\n  fanfs drain gpu-07\n  fanfs drain gpu-07 --drive /nvme1")]
    Drain(NodeArguments),
    /// Let a drained node take data again
    #[command(after_help = "Examples:\n  fanfs undrain gpu-07")]
    Undrain(NodeArguments),
    /// Forget a node that is gone for good, and make its copies anew
    #[command(after_help = "Examples:\n  fanfs remove gpu-07\n  fanfs remove gpu-07 --drive /nvme1")]
    Remove {
        #[command(flatten)]
        node: NodeArguments,
        /// Also if it holds the only copy of some data
        #[arg(long)]
        lose_data: bool,
    },
    /// Read every copy back from its drive, and repair the damaged ones
    #[command(after_help = "Examples:\n  fanfs scrub")]
    Scrub(Options),
    /// Check the namespace, the counts of references and the drives, and delete orphans
    #[command(after_help = "Examples:\n  fanfs fsck\n  fanfs fsck --json")]
    Fsck {
        /// After a restore, also delete the orphans, which may hold data from after the backup
        #[arg(long)]
        discard_newer: bool,
        #[command(flatten)]
        options: Options,
    },
}

impl NodeArguments {
    fn task(self, task: impl FnOnce(Drives) -> Task) -> (Task, Options) {
        (task(Drives { node: self.node, path: self.drive }), self.options)
    }
}

pub fn run(command: Command) -> anyhow::Result<()> {
    let limit = if let Command::Wait { timeout, .. } = &command { *timeout } else { None };
    let (task, options) = match command {
        Command::Wait { path, options, .. } => (Task::Wait { path: path.resolve(&options)? }, options),
        Command::Drain(node) => node.task(Task::Drain),
        Command::Undrain(node) => node.task(Task::Undrain),
        Command::Remove { node, lose_data } => node.task(|drives| Task::Remove { drives, lose_data }),
        Command::Scrub(options) => (Task::Scrub, options),
        Command::Fsck { discard_newer, options } => (Task::Check { discard_newer }, options),
    };
    perform(task, &options, limit)
}

pub fn perform(task: Task, options: &Options, limit: Option<Duration>) -> anyhow::Result<()> {
    let json = options.follow(&Query::Task(task), limit)?;
    options.show(&json, |report: &TaskReport| report.findings.iter().map(|it| plain(it) + "\n").collect())?;
    ensure!(decode::<TaskReport>(&json)?.succeeded, "data is still at risk");
    Ok(())
}
