//! The commands, one to a file. Results go to standard output; logs and the one error to standard error.

mod backup;
mod backup_location;
mod cluster;
mod config;
mod info;
mod logging;
mod mounts;
mod output;
mod path;
mod policy;
mod progress;
mod quota;
mod recover;
mod restore;
mod serve;
mod setup;
mod snapshot;
mod source;
mod stage;
mod status;
mod tasks;
#[cfg(test)]
mod tests;
mod transfer;
mod watch;

use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::logging::LogFormat;

#[derive(Parser)]
#[command(name = "fanfs", version, about)]
enum Command {
    /// Run a whole cluster in a directory, or the roles that a configuration file has
    Serve(serve::Arguments),
    /// Work with configuration files
    #[command(subcommand)]
    Config(config::Command),
    /// Show the cluster's health, nodes and drives
    Status(status::Arguments),
    /// Show where a file's data is
    Info(info::Arguments),
    #[command(flatten)]
    Task(tasks::Command),
    #[command(flatten)]
    Stage(stage::Command),
    #[command(flatten)]
    Policy(policy::Command),
    #[command(flatten)]
    Transfer(transfer::Command),
    /// See what still depends on imported directories and buckets, and leave them for good
    #[command(subcommand)]
    Source(source::Command),
    #[command(flatten)]
    Snapshot(snapshot::Command),
    #[command(flatten)]
    Quota(quota::Command),
    #[command(flatten)]
    Watch(watch::Command),
    #[command(flatten)]
    Setup(setup::Command),
    /// Write a consistent copy of the metadata to a file, a bucket or a pipe
    Backup(backup::Arguments),
    /// Load a backup into an empty metadata store
    Restore(restore::Arguments),
    /// Rebuild a lost metadata store from its copy on the data servers
    Recover(recover::Arguments),
    /// Measure any NFSv4.1 server or mounted directory, and how many GPUs it can feed
    Bench(crate::bench::Arguments),
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Serve(arguments) => serve::run(arguments),
            Self::Config(command) => config::run(command),
            Self::Status(arguments) => status::run(arguments),
            Self::Info(arguments) => info::run(arguments),
            Self::Task(command) => tasks::run(command),
            Self::Stage(command) => stage::run(command),
            Self::Policy(command) => policy::run(command),
            Self::Transfer(command) => transfer::run(command),
            Self::Source(command) => source::run(command),
            Self::Snapshot(command) => snapshot::run(command),
            Self::Quota(command) => quota::run(command),
            Self::Watch(command) => watch::run(command),
            Self::Setup(command) => setup::run(command),
            Self::Backup(arguments) => backup::run(arguments),
            Self::Restore(arguments) => restore::run(arguments),
            Self::Recover(arguments) => recover::run(arguments),
            Self::Bench(arguments) => crate::bench::run(arguments),
        }
    }
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let command = Command::parse();
    let log = if let Command::Serve(arguments) = &command { arguments.log_format } else { LogFormat::Text };
    log.start();
    raise_file_limit();
    match command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log.report(&error);
            ExitCode::FAILURE
        }
    }
}

/// Builds a single-threaded runtime, which is enough for a command that only sends requests.
fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

/// Raises the limit on open files. Every connection and every open object takes a descriptor, and the usual soft limit
/// is 1,024.
fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}
