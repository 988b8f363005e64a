//! `fanfs bench`: a load generator for any NFSv4.1 server.
//!
//! It works in a new folder, checks all that it reads, stops at the first error and removes what it
//! made. It runs on one thread and copies no payload, because it often shares a machine with the server.

pub mod client;
mod driver;
mod measure;
mod pattern;
mod report;
mod workloads;

use std::io::Write;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::Context;
use clap::{ValueEnum, value_parser};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::client::{Client, Options};
use self::driver::{Limit, drive};
use self::measure::cpu_time;
use self::report::{Measurement, Report};
use self::workloads::{Bench, Workload};
use crate::xdr::nfs4::{FileHandle, FileType};

const LARGE_BLOCK_BYTES: u64 = 1 << 20;
const NFS_PORT: u16 = 2049;
/// As many slots as Linux can use.
const DEPTH_MAX: u64 = 1024;
const CLEANING_DEPTH: u64 = 64;

#[derive(Debug, clap::Args)]
pub struct Arguments {
    /// The NFSv4.1 server, as HOST or HOST:PORT
    server: String,
    /// The folder on the server in which to work
    #[arg(long, default_value = "/")]
    path: String,
    /// The workloads to measure, with commas between them [default: all]
    #[arg(long, short, value_delimiter = ',', value_name = "NAMES")]
    workloads: Vec<Workload>,
    /// How long each workload that only reads runs
    #[arg(long, default_value = "5s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Operations in flight [default: 16 for write and read, 4 for list, else 64]
    #[arg(long, value_parser = value_parser!(u64).range(1..=DEPTH_MAX))]
    depth: Option<u64>,
    /// The size of the large file
    #[arg(long, default_value = "2GiB", value_parser = parse_size)]
    size: u64,
    /// How many files of 110 KiB to write
    #[arg(long, default_value_t = 4000, value_name = "COUNT", value_parser = value_parser!(u64).range(1..=1_000_000))]
    small_files: u64,
    /// How many empty files to create
    #[arg(long, default_value_t = 50_000, value_name = "COUNT", value_parser = value_parser!(u64).range(1..=100_000_000))]
    files: u64,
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
    let bytes = crate::config::parse_size(text)?;
    anyhow::ensure!(bytes > 0, "the file cannot be empty");
    Ok(bytes)
}

fn resolve(server: &str) -> anyhow::Result<SocketAddr> {
    if let Ok(host) = server.trim_matches(['[', ']']).parse::<IpAddr>() {
        return Ok(SocketAddr::new(host, NFS_PORT));
    }
    let found =
        if server.contains(':') { server.to_socket_addrs() } else { (server, NFS_PORT).to_socket_addrs() };
    let context =
        || format!("cannot find the server {server:?}: give HOST or HOST:PORT, and any folder with --path");
    found.with_context(context)?.next().with_context(context)
}

pub fn run(arguments: Arguments) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let options = Options {
            server: resolve(&arguments.server)?,
            path: arguments.path.clone(),
            connections: arguments.connections.into(),
            slots: arguments.depth.unwrap_or(0).max(CLEANING_DEPTH) as u32,
            use_layouts: !arguments.no_layouts,
        };
        let client = Client::mount(&options).await?;
        let slots = client.slots();
        if slots < options.slots {
            eprintln!("note: the server allows only {slots} calls in flight");
        }
        let results = work_in_new_folder(&client, &arguments).await;
        let unmounted = client.unmount().await.context("cannot end the session");
        let report =
            Report { server: options.server, connections: options.connections, slots, results: results? };
        unmounted?;
        if arguments.json {
            writeln!(std::io::stdout(), "{}", serde_json::to_string_pretty(&report)?)?;
        }
        Ok(())
    })
}

/// The first SIGINT or SIGTERM asks for a stop with cleaning; the second stops at once.
fn watch_signals() -> anyhow::Result<CancellationToken> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let interrupted = CancellationToken::new();
    let token = interrupted.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            if token.is_cancelled() {
                std::process::exit(1);
            }
            eprintln!("removing the test files; interrupt again to leave them");
            token.cancel();
        }
    });
    Ok(interrupted)
}

async fn work_in_new_folder(client: &Client, arguments: &Arguments) -> anyhow::Result<Vec<Measurement>> {
    let interrupted = watch_signals()?;
    let name = format!("fanfs-bench-{:08x}", rand::random::<u32>());
    let top = client.make_folder(client.root(), &name).await;
    let top = top.with_context(|| format!("cannot make a folder in {:?}", arguments.path))?;
    let results = measure_all(client, arguments, &interrupted, top).await;
    match (results, remove_tree(client, client.root(), &name).await) {
        (results, Ok(())) => results,
        (Ok(_), Err(error)) => Err(error.context(format!("cannot remove {name}"))),
        (Err(error), Err(_)) => Err(error.context(format!("the run failed and left {name} behind"))),
    }
}

async fn measure_all(
    client: &Client,
    arguments: &Arguments,
    interrupted: &CancellationToken,
    top: FileHandle,
) -> anyhow::Result<Vec<Measurement>> {
    let bench = Bench::new(client, arguments, interrupted, top).await?;
    let all = Workload::value_variants();
    let chosen = if arguments.workloads.is_empty() { all } else { &arguments.workloads };
    let show = |line: String| if arguments.json { Ok(()) } else { writeln!(std::io::stdout(), "{line}") };
    let mut results = Vec::new();
    show(report::heading())?;
    for &workload in all {
        let context = || format!("the workload {} failed", workload.name());
        if chosen.contains(&workload) {
            let measurement = measure(client, arguments, &bench, workload).await.with_context(context)?;
            show(measurement.row())?;
            results.push(measurement);
        } else if chosen.iter().any(|chosen| chosen.needs() == Some(workload)) {
            bench.run(workload).await.with_context(context)?;
        }
    }
    Ok(results)
}

async fn measure(
    client: &Client,
    arguments: &Arguments,
    bench: &Bench<'_>,
    workload: Workload,
) -> anyhow::Result<Measurement> {
    let (own, servers) = ([std::process::id()], &arguments.server_pid);
    let (own_before, servers_before) = (cpu_time(&own)?, cpu_time(servers)?);
    let (direct_before, start) = (client.direct_bytes(), Instant::now());
    let tally = bench.run(workload).await?;
    let seconds = start.elapsed().as_secs_f64();
    let servers_cpu = cpu_time(servers)?.saturating_sub(servers_before);
    let (unit, work_per_unit) = workload.unit();
    let units = tally.work as f64 / work_per_unit as f64;
    Ok(Measurement {
        workload,
        depth: bench.depth(workload),
        unit,
        units,
        seconds,
        units_per_second: units / seconds,
        p50_seconds: tally.latencies.percentile(50).as_secs_f64(),
        p99_seconds: tally.latencies.percentile(99).as_secs_f64(),
        direct_bytes: client.direct_bytes() - direct_before,
        client_cpu_seconds: cpu_time(&own)?.saturating_sub(own_before).as_secs_f64(),
        server_cpu_seconds: (!servers.is_empty()).then_some(servers_cpu.as_secs_f64()),
    })
}

async fn remove_tree(client: &Client, parent: &FileHandle, name: &str) -> anyhow::Result<()> {
    let (folder, _) = client.lookup(parent, name).await?;
    let (mut folders, mut files) = (Vec::new(), Vec::new());
    let sort = |name: &[u8], stat: client::Stat| {
        let names = if stat.kind == FileType::Directory { &mut folders } else { &mut files };
        names.push(String::from_utf8_lossy(name).into_owned());
    };
    client.list(&folder, sort).await?;
    for name in folders {
        Box::pin(remove_tree(client, &folder, &name)).await?;
    }
    drive(CLEANING_DEPTH, Limit::Operations(files.len() as u64), &CancellationToken::new(), async |turn| {
        client.remove(&folder, &files[turn.index as usize]).await?;
        Ok(1)
    })
    .await?;
    Ok(client.remove(parent, name).await?)
}
