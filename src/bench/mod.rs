//! `fanfs bench`: a load generator for any NFSv4.1 server, or for a mounted directory.
//!
//! It works in a new directory, checks all that it reads, stops at the first error and removes what it
//! made. Over the wire it runs on one thread and copies no payload, because it often shares a machine
//! with the server.

mod catalogue;
pub mod client;
mod driver;
mod measure;
mod mounted;
mod pattern;
mod report;
mod suite;
mod target;
mod workloads;

use std::io::Write;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::value_parser;
use fanfs_config::MDS_PORT;
use futures_util::{StreamExt, stream};

use self::catalogue::Workload;
use self::client::{Client, Options};
use self::report::{Measurement, Report, Subject, UNOFFICIAL};
use self::target::Directory;

const LARGE_BLOCK_BYTES: u64 = 1 << 20;
/// The most operations in flight: as many slots as Linux can use.
const DEPTH_MAX: u64 = 1024;
const CLIENTS_MAX: u64 = 4096;
const RANKS_MAX: u64 = 256;
/// The operations in flight while files are made and removed outside a measurement.
const SETUP_DEPTH: u64 = 64;

#[derive(Debug, clap::Args)]
#[command(
    args_override_self = true,
    after_help = "Examples:
  fanfs bench 10.0.0.1
  fanfs bench /mnt/scratch --workloads unet3d,resnet50,checkpoint --size 64GiB --duration 30s"
)]
pub struct Arguments {
    /// The NFSv4.1 server, as HOST or HOST:PORT, or a mounted directory, as /PATH or ./PATH
    server: String,
    /// The directory on the server in which to work
    #[arg(long, default_value = "/")]
    path: String,
    /// The workloads to measure, with commas between them [default: those from write to remove]
    #[arg(long, short, value_delimiter = ',', value_name = "NAMES")]
    workloads: Vec<Workload>,
    /// How long each workload that only reads runs
    #[arg(long, default_value = "5s", value_parser = fanfs_config::parse_duration)]
    duration: Duration,
    /// Operations in flight [default: 16 for large files, 4 for list, else 64]
    #[arg(long, value_parser = value_parser!(u64).range(1..=DEPTH_MAX))]
    depth: Option<u64>,
    /// The size of the large file, of each training set and of the checkpoint
    #[arg(long, default_value = "2GiB", value_parser = parse_size)]
    size: u64,
    /// How many files of 110 KiB to write
    #[arg(long, default_value_t = 4000, value_name = "COUNT", value_parser = value_parser!(u64).range(1..=1_000_000))]
    small_files: u64,
    /// How many files to create, look up, list and remove
    #[arg(long, default_value_t = 50_000, value_name = "COUNT", value_parser = value_parser!(u64).range(1..=100_000_000))]
    files: u64,
    /// How much each of those files holds; mdtest's hard case writes 3901B
    #[arg(long, default_value = "0B", value_name = "SIZE", value_parser = fanfs_config::parse_size)]
    file_size: u64,
    /// How many ranks write the checkpoint
    #[arg(long, default_value_t = 8, value_name = "COUNT", value_parser = value_parser!(u64).range(1..=RANKS_MAX))]
    ranks: u64,
    /// End each workload that only reads after one pass's worth of operations
    #[arg(long)]
    once: bool,
    /// Check only a sample of what is read, where comparing it all would be the limit
    #[arg(long)]
    spot_check: bool,
    /// Work in the directory of this name and leave it, so that later runs can read its files
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    keep: Option<String>,
    /// How many clients to be, each with its own session. A file that is written, or read whole, uses one
    #[arg(long, default_value_t = 1, value_name = "COUNT", value_parser = value_parser!(u64).range(1..=CLIENTS_MAX))]
    clients: u64,
    /// Connections to the server and to each data server, like the mount option nconnect
    #[arg(long, default_value_t = 4, value_name = "COUNT", value_parser = value_parser!(u8).range(1..=16))]
    connections: u8,
    /// Ask for no layouts, so that all data passes through the server
    #[arg(long)]
    no_layouts: bool,
    /// Also report the CPU time of this process on this machine; may be repeated
    #[arg(long, value_name = "PID")]
    server_pid: Vec<u32>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

fn parse_size(text: &str) -> anyhow::Result<u64> {
    let bytes = fanfs_config::parse_size(text)?;
    ensure!(bytes > 0, "the file cannot be empty");
    Ok(bytes)
}

fn parse_name(text: &str) -> anyhow::Result<String> {
    ensure!(!text.contains('/') && !matches!(text, "" | "." | ".."), "give one name, not a path");
    Ok(text.to_owned())
}

fn resolve(server: &str) -> anyhow::Result<SocketAddr> {
    if let Ok(host) = server.trim_matches(['[', ']']).parse::<IpAddr>() {
        return Ok(SocketAddr::new(host, MDS_PORT));
    }
    let found =
        if server.contains(':') { server.to_socket_addrs() } else { (server, MDS_PORT).to_socket_addrs() };
    let context = || {
        format!("cannot find the server {server:?}: give HOST or HOST:PORT, and any directory with --path")
    };
    found.with_context(context)?.next().with_context(context)
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().max_blocking_threads(DEPTH_MAX as usize).build()?;
    let (subject, results) = match arguments.server.starts_with(['/', '.']) {
        true => runtime.block_on(through_mount(&arguments))?,
        false => runtime.block_on(over_the_wire(&arguments))?,
    };
    let verdicts: Vec<_> = results.iter().filter_map(Measurement::verdict).collect();
    let note = (!verdicts.is_empty()).then_some(UNOFFICIAL);
    if arguments.json {
        writeln!(std::io::stdout(), "{}", serde_json::to_string_pretty(&Report { subject, results, note })?)?;
    } else if let Some(note) = note {
        writeln!(std::io::stdout(), "\n{}\n{note}", verdicts.join("\n"))?;
    }
    Ok(())
}

async fn through_mount(arguments: &Arguments) -> anyhow::Result<(Subject, Vec<Measurement>)> {
    let mount = Path::new(&arguments.server);
    ensure!(mount.is_dir(), "{mount:?} is not a directory");
    ensure!(
        arguments.clients == 1 && !arguments.no_layouts && arguments.path == "/",
        "--clients, --no-layouts and --path need a server, not a mounted directory"
    );
    let results = suite::run(arguments, Directory::Mounted(mount.into())).await?;
    Ok((Subject::Mount { mount: mount.into() }, results))
}

async fn over_the_wire(arguments: &Arguments) -> anyhow::Result<(Subject, Vec<Measurement>)> {
    let options = Options {
        server: resolve(&arguments.server)?,
        path: arguments.path.clone(),
        connections: arguments.connections.into(),
        slots: arguments.depth.unwrap_or(0).max(SETUP_DEPTH) as u32,
        use_layouts: !arguments.no_layouts,
    };
    let mounts = stream::iter(0..arguments.clients).map(|_| Client::mount(&options));
    let (mut clients, mut failure) = (Vec::new(), None);
    for mounted in mounts.buffer_unordered(SETUP_DEPTH as usize).collect::<Vec<_>>().await {
        mounted.map_or_else(|error| failure = Some(error), |client| clients.push(client));
    }
    let slots = clients.iter().map(Client::slots).min().unwrap_or(options.slots);
    if slots < options.slots {
        eprintln!("note: the server allows only {slots} calls in flight");
    }
    let results = match failure {
        None => suite::run(arguments, Directory::Wire(&clients, clients[0].root().clone())).await,
        Some(error) => Err(error),
    };
    let subject = Subject::Server {
        server: options.server,
        clients: clients.len(),
        connections: options.connections,
        slots,
    };
    let unmounts = stream::iter(clients).map(Client::unmount).buffer_unordered(SETUP_DEPTH as usize);
    let unmounted: Result<(), _> = unmounts.collect::<Vec<_>>().await.into_iter().collect();
    let results = results?;
    unmounted.context("cannot end the session")?;
    Ok((subject, results))
}
