//! The commands, one to a file. Results go to standard output; logs and the one error to standard error.

mod backup;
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

use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::logging::LogFormat;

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
    let log = if let Command::Serve(arguments) = &command { arguments.log_format } else { LogFormat::Text };
    log.start();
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
            log.report(&error);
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

#[test]
fn every_command_has_an_example() {
    let mut commands = vec![<Command as clap::CommandFactory>::command()];
    while let Some(mut command) = commands.pop() {
        let has_example = command.render_long_help().to_string().contains("Example");
        let inner: Vec<_> =
            command.get_subcommands().filter(|inner| inner.get_name() != "help").cloned().collect();
        assert!(has_example || !inner.is_empty(), "{}", command.get_name());
        commands.extend(inner);
    }
}
