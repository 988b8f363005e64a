//! The commands, one to a file. Results go to standard output; logs and the one error to standard error.

mod backup;
mod cluster;
mod config;
mod info;
mod mounts;
mod output;
mod path;
mod policy;
mod progress;
mod quota;
mod restore;
mod serve;
mod setup;
mod snapshot;
mod stage;
mod status;
mod tasks;
#[cfg(test)]
mod tests;
mod transfer;
mod watch;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::EnvFilter;

/// `RUST_LOG` is applied on top. The storage engine narrates its routine work at the level `info`.
const LOG_FILTER: &str = "info,fjall=warn,lsm_tree=warn,tokio_postgres=warn";

#[derive(Parser)]
#[command(name = "fanfs", version, about)]
enum Command {
    /// Run a whole cluster in a folder, or the roles that a configuration file has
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
    #[command(flatten)]
    Snapshot(snapshot::Command),
    #[command(flatten)]
    Quota(quota::Command),
    #[command(flatten)]
    Watch(watch::Command),
    #[command(flatten)]
    Setup(setup::Command),
    /// Write a consistent copy of the metadata to a file
    Backup(backup::Arguments),
    /// Load a backup into an empty metadata store
    Restore(restore::Arguments),
    /// Measure any NFSv4.1 server or mounted folder, and how many GPUs it can feed
    Bench(crate::bench::Arguments),
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let command = Command::parse();
    start_logging();
    raise_file_limit();
    let outcome = match command {
        Command::Serve(arguments) => serve::run(arguments),
        Command::Config(command) => config::run(command),
        Command::Status(arguments) => status::run(arguments),
        Command::Info(arguments) => info::run(arguments),
        Command::Task(command) => tasks::run(command),
        Command::Stage(command) => stage::run(command),
        Command::Policy(command) => policy::run(command),
        Command::Transfer(command) => transfer::run(command),
        Command::Snapshot(command) => snapshot::run(command),
        Command::Quota(command) => quota::run(command),
        Command::Watch(command) => watch::run(command),
        Command::Setup(command) => setup::run(command),
        Command::Backup(arguments) => backup::run(arguments),
        Command::Restore(arguments) => restore::run(arguments),
        Command::Bench(arguments) => crate::bench::run(arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "fanfs: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Every connection and every open object takes a descriptor, and the usual soft limit is 1,024.
fn raise_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}

fn start_logging() {
    let asked = std::env::var(EnvFilter::DEFAULT_ENV).unwrap_or_default();
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::builder().parse_lossy(format!("{LOG_FILTER},{asked}")))
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        // It would report a closed standard error on standard error, and panic.
        .log_internal_errors(false)
        .init();
}
