//! `fanfs doctor`: gathers the facts about a mount, from the kernel's [`counters`] and from [`probes`].

mod counters;
mod diagnosis;
mod probes;
mod readahead;
mod report;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fanfs_config::MDS_PORT;
use fanfs_control::Query;
use fanfs_control::activity::{ActivityQuery, TopReport};
use indicatif::ProgressBar;

use self::counters::{MountCounters, TcpCounters};
use self::report::{Facts, Operation, Reach, Report, Traffic, Verdict};
use super::top::{parse_seconds, text::describe_job};
use crate::cli::cluster::Options;
use crate::cli::mounts::{Mount, Mounts};
use crate::cli::output::print_report;
use crate::cli::runtime;

const BUSIEST_SHOWN: usize = 3;
const SPINNER_INTERVAL: Duration = Duration::from_millis(100);
const AFTER_HELP: &str =
    "It needs no secret. With a node's configuration it also names who loads the servers.
It fails if it finds a fault.

Examples:
  fanfs doctor /mnt/fanfs               while the slow job runs
  fanfs doctor /mnt/fanfs --for 20s     over several steps of training
  sudo fanfs doctor /mnt/fanfs --fix";

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Arguments {
    /// The mount point, or a directory under it
    mount: PathBuf,
    /// How long to watch the mount, from 1s to 20s
    #[arg(long = "for", value_name = "DURATION", default_value = "3s", value_parser = parse_seconds)]
    seconds: u32,
    /// Raise the readahead, and install a udev rule that does so at every mount of this volume
    #[arg(long)]
    fix: bool,
    /// Do not write and read a temporary file of 1 MiB in the directory
    #[arg(long)]
    no_write: bool,
    #[command(flatten)]
    options: Options,
}

pub fn run(Arguments { mount: path, seconds, fix, no_write, options }: Arguments) -> anyhow::Result<()> {
    let directory = probes::real_path(&path).with_context(|| format!("{path:?}"))?;
    let mounts = Mounts::read()?;
    let mount = mounts.holding(&directory).filter(|mount| mount.is_nfs());
    let mount =
        mount.with_context(|| format!("{path:?} is not on an NFS mount; `findmnt -t nfs4` lists those"))?;
    let installed = fix.then(|| readahead::fix(mount)).transpose()?;

    let (is_json, spinner) = (options.json, ProgressBar::new_spinner().with_message("examining the mount"));
    spinner.enable_steady_tick(SPINNER_INTERVAL);
    let facts = runtime()?
        .block_on(Patient { mounts: &mounts, mount }.examine(&directory, seconds, !no_write, options));
    spinner.finish_and_clear();

    let report = diagnosis::diagnose(Facts { installed, ..facts? });
    print_report(&report, is_json, Report::render)?;
    ensure!(report.verdict != Verdict::Faulty, "the mount has a fault");
    Ok(())
}

struct Patient<'a> {
    mounts: &'a Mounts,
    mount: &'a Mount,
}

/// Every counter at one moment.
#[derive(Default)]
struct Reading {
    own: MountCounters,
    /// The bytes of all mounts of the server, which counts proxied bytes by machine.
    machine_bytes: u64,
    proxied_bytes: Option<u64>,
    tcp: TcpCounters,
}

impl Reading {
    fn since(&self, earlier: &Self) -> Traffic {
        let counters = self.own.since(&earlier.own);
        let bytes = self.machine_bytes.saturating_sub(earlier.machine_bytes);
        let proxied = self.proxied_bytes.zip(earlier.proxied_bytes).filter(|_| bytes > 0);
        // An idle client renews its lease with SEQUENCE.
        let made = counters.operations.iter().filter(|(name, made)| made.calls > 0 && *name != "SEQUENCE");
        let operations = made.map(|(name, made)| Operation {
            name: name.clone(),
            calls: made.calls,
            latency_ms: made.total_ms as f64 / made.calls as f64,
            round_trip_ms: made.round_trip_ms as f64 / made.calls as f64,
        });
        let mut operations: Vec<_> = operations.collect();
        operations.sort_by(|a, b| b.total_ms().total_cmp(&a.total_ms()));
        Traffic {
            read_bytes: counters.read_bytes,
            write_bytes: counters.write_bytes,
            proxied_share: proxied
                .map(|(now, then)| (now.saturating_sub(then) as f64 / bytes as f64).min(1.0)),
            retransmissions: counters.operations.values().map(|made| made.retransmissions).sum(),
            timeouts: counters.operations.values().map(|made| made.timeouts).sum(),
            operations,
        }
    }
}

fn server_of(mount: &Mount) -> Option<SocketAddr> {
    let port = mount.option("port").and_then(|port| port.parse().ok()).filter(|&port| port != 0);
    Some(SocketAddr::new(mount.option("addr")?.parse().ok()?, port.unwrap_or(MDS_PORT)))
}

impl Patient<'_> {
    /// Reads every counter. `server` is asked for its count, if given.
    async fn read(&self, server: Option<SocketAddr>) -> anyhow::Result<Reading> {
        let mut proxied_bytes = None;
        if let Some(server) = server {
            proxied_bytes = probes::briefing(server).await.ok().map(|briefing| briefing.proxied_bytes);
        }
        let all = counters::of_mounts()?;
        let siblings =
            self.mounts.0.iter().filter(|other| other.is_nfs() && server_of(other) == server_of(self.mount));
        let bytes: HashMap<_, _> =
            siblings.filter_map(|other| Some((&other.device, all.get(&other.point)?.bytes()))).collect();
        let own = all.get(&self.mount.point).context("the mount has gone")?.clone();
        Ok(Reading { own, machine_bytes: bytes.values().sum(), proxied_bytes, tcp: TcpCounters::read() })
    }

    /// Gathers the facts. The probes come before and after the watch, so that their calls are not taken for a job's.
    async fn examine(
        &self,
        directory: &Path,
        seconds: u32,
        may_write: bool,
        options: Options,
    ) -> anyhow::Result<Facts> {
        let server = server_of(self.mount).context("the mount's options do not give the server's address")?;
        let (metadata, briefing) = (probes::metadata(directory), probes::briefing(server).await);
        let mut facts = Facts {
            mount: self.mount.point.to_string_lossy().into_owned(),
            source: self.mount.source.to_string_lossy().into_owned(),
            version: self.mount.option("vers").unwrap_or_default().to_owned(),
            options: self.mount.options.split(',').map(str::to_owned).collect(),
            nconnect: self.mount.option("nconnect").and_then(|count| count.parse().ok()).unwrap_or(1),
            readahead_kib: readahead::current_kib(self.mount),
            metadata_latency_ms: metadata.clone().ok(),
            metadata_error: metadata.err(),
            briefing_error: briefing.as_ref().err().map(|error| format!("{error:#}")),
            ..Facts::default()
        };
        let (mut sampling, server) = (None, briefing.is_ok().then_some(server));
        if let Ok(briefing) = briefing {
            facts.in_grace = briefing.in_grace;
            facts.data_servers = probes::data_servers(briefing.data_servers.0).await;
            sampling = Some(probes::begin(move || busiest(&options, seconds, &briefing.volume)));
        }

        let (before, began) = (self.read(server).await?, Instant::now());
        tokio::time::sleep(Duration::from_secs(seconds.into())).await;
        let after = self.read(server).await?;
        facts.seconds = began.elapsed().as_secs_f64();
        facts.now = after.since(&before);
        facts.tcp_segments_sent = after.tcp.sent.saturating_sub(before.tcp.sent);
        facts.tcp_segments_resent = after.tcp.resent.saturating_sub(before.tcp.resent);
        facts.busiest = sampling.and_then(|sampling| sampling.recv_timeout(probes::TIMEOUT).ok()?);

        let would_hang =
            facts.in_grace || facts.metadata_error.is_some() || facts.servers(Reach::Unreachable).count() > 0;
        if may_write && !would_hang && facts.servers(Reach::Reachable).count() > 0 {
            facts.data_probe = probes::data(directory);
        }
        let last = self.read(server).await?;
        facts.since_mount = last.since(&Reading { proxied_bytes: Some(0), ..Reading::default() });
        facts.layout_driver = last.own.layout_driver;
        facts.layouts_used = last.own.pnfs_calls > 0;
        Ok(facts)
    }
}

/// The busiest jobs, or `None` unless this user has the configuration and the secret of the cluster that is mounted.
fn busiest(options: &Options, seconds: u32, volume: &str) -> Option<Vec<String>> {
    let report: TopReport =
        options.fetch(&Query::Activity(ActivityQuery::Sample { seconds, depth: 1 })).ok()?;
    let jobs = report.jobs.iter().take(BUSIEST_SHOWN).map(|job| describe_job(&report, job));
    (report.volume == volume).then(|| jobs.collect())
}
