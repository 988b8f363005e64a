//! One run: its directory, the files that its workloads need, their measurement, and cleaning up.
//!
//! A set of files has a directory. Beside it, an empty one whose name holds their count and size says that the set
//! is complete, which spares a later run with `--keep` from making it again.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use clap::ValueEnum;
use fanfs_xdr::nfs4::FileType;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::Instant;

use super::catalogue::{FileSet, Workload};
use super::client::Stat;
use super::driver::{Driver, Limit};
use super::measure::cpu_time;
use super::pattern::Pattern;
use super::report::{self, Feeding, Measurement};
use super::target::Directory;
use super::workloads::Job;
use super::{Arguments, SETUP_DEPTH};

struct Suite<'a> {
    arguments: &'a Arguments,
    driver: Driver,
    pattern: Pattern,
    top: Directory<'a>,
}

pub async fn run(arguments: &Arguments, root: Directory<'_>) -> anyhow::Result<Vec<Measurement>> {
    let driver = Driver::new(watch_signals()?)?;
    let name =
        arguments.keep.clone().unwrap_or_else(|| format!("fanfs-bench-{:016x}", rand::random::<u64>()));
    let top =
        root.enter_or_make(&name).await.with_context(|| format!("cannot make the directory {name:?}"))?;
    let mut suite = Suite { arguments, driver, pattern: Pattern::new(&name), top };
    let results = suite.measure_all().await;
    suite.driver.interrupted = Arc::default();
    suite.driver.bar.set_message("cleaning up");
    let removed = if arguments.keep.is_some() { Ok(()) } else { suite.remove_tree(&root, &name).await };
    suite.driver.bar.finish_and_clear();
    match (results, removed) {
        (results, Ok(())) => results,
        (Ok(_), Err(error)) => Err(error.context(format!("cannot remove {name}"))),
        (Err(error), Err(_)) => Err(error.context(format!("the run failed and left {name} behind"))),
    }
}

/// Watches for signals. The first SIGINT or SIGTERM asks for a stop with cleaning; the second stops at once.
fn watch_signals() -> anyhow::Result<Arc<AtomicBool>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let interrupted = Arc::new(AtomicBool::new(false));
    let flag = interrupted.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            if flag.swap(true, Ordering::Relaxed) {
                std::process::exit(1);
            }
            eprintln!("stopping; interrupt again to leave the test files behind");
        }
    });
    Ok(interrupted)
}

impl<'a> Suite<'a> {
    fn show(&self, line: &str) -> std::io::Result<()> {
        if self.arguments.json {
            Ok(())
        } else {
            self.driver.bar.suspend(|| writeln!(std::io::stdout(), "{line}"))
        }
    }

    async fn measure_all(&self) -> anyhow::Result<Vec<Measurement>> {
        let named = &self.arguments.workloads;
        let is_chosen =
            |it: &&Workload| if named.is_empty() { it.runs_unasked() } else { named.contains(it) };
        let mut results = Vec::new();
        self.show(&report::heading())?;
        for &workload in Workload::value_variants().iter().filter(is_chosen) {
            let measured = Box::pin(self.prepare_and_measure(workload)).await;
            let measurement = measured.with_context(|| format!("the workload {} failed", workload.name()))?;
            self.show(&measurement.row())?;
            results.push(measurement);
        }
        Ok(results)
    }

    async fn prepare_and_measure(&self, workload: Workload) -> anyhow::Result<Measurement> {
        let Self { arguments, driver, pattern, top } = self;
        let files @ FileSet { name, count, file_bytes } = workload.files(arguments);
        let (name, marker) =
            (format!("{name}-{count}x{file_bytes}"), format!("{name}-{count}x{file_bytes}.complete"));
        let directory = top.enter_or_make(&name).await?;
        let job = Job { arguments, driver, pattern, directory, files, depth: SETUP_DEPTH };
        let is_complete = top.enter(&marker).await?.is_some();
        if is_complete && (workload.makes_its_files() || workload == Workload::Remove) {
            top.remove(0, &marker, FileType::Directory).await?;
        }
        if workload.makes_its_files() {
            self.empty(&job.directory).await?;
        } else if !is_complete {
            driver.bar.set_message(format!("preparing {}", workload.name()));
            job.make().await?;
            if workload != Workload::Remove {
                top.enter_or_make(&marker).await?;
            }
        }
        driver.bar.set_message(workload.name());
        let measurement = self.measure(&Job { depth: workload.depth(arguments), ..job }, workload).await?;
        if workload.makes_its_files() {
            top.enter_or_make(&marker).await?;
        }
        Ok(measurement)
    }

    async fn measure(&self, job: &Job<'_>, workload: Workload) -> anyhow::Result<Measurement> {
        let (own, servers) = ([std::process::id()], &self.arguments.server_pid);
        let (own_before, servers_before) = (cpu_time(&own)?, cpu_time(servers)?);
        let (direct_before, start) = (self.top.direct_bytes(), Instant::now());
        let tally = job.run(workload).await?;
        let seconds = start.elapsed().as_secs_f64();
        let servers_cpu = cpu_time(servers)?.saturating_sub(servers_before);
        let (unit, work_per_unit) = workload.unit(job.files);
        let units = tally.work as f64 / work_per_unit as f64;
        let [p50_seconds, p90_seconds, p99_seconds, p999_seconds] =
            [500, 900, 990, 999].map(|per_mille| tally.latencies.quantile(per_mille).as_secs_f64());
        Ok(Measurement {
            workload,
            depth: tally.depth,
            unit,
            units,
            seconds,
            units_per_second: units / seconds,
            p50_seconds,
            p90_seconds,
            p99_seconds,
            p999_seconds,
            direct_bytes: self.top.direct_bytes() - direct_before,
            client_cpu_seconds: cpu_time(&own)?.saturating_sub(own_before).as_secs_f64(),
            server_cpu_seconds: (!servers.is_empty()).then_some(servers_cpu.as_secs_f64()),
            feeds: workload.model().map(|model| Feeding {
                gpus: model.gpus_fed_by(tally.work as f64 / seconds),
                gpu: model.gpu,
                busy_share: model.busy_share,
            }),
        })
    }

    async fn remove_tree(&self, parent: &Directory<'a>, name: &str) -> anyhow::Result<()> {
        let Some(directory) = parent.enter(name).await? else { return Ok(()) };
        self.empty(&directory).await?;
        parent.remove(0, name, FileType::Directory).await
    }

    async fn empty(&self, directory: &Directory<'a>) -> anyhow::Result<()> {
        let (mut directories, mut files) = (Vec::new(), Vec::new());
        let sort = |name: &[u8], stat: Stat| {
            let names = if stat.kind == FileType::Directory { &mut directories } else { &mut files };
            names.push(String::from_utf8_lossy(name).into_owned());
        };
        directory.list(0, sort).await?;
        for name in directories {
            Box::pin(self.remove_tree(directory, &name)).await?;
        }
        let remove = async |index: u64| directory.remove(0, &files[index as usize], FileType::Regular).await;
        let limit = Limit::operations(files.len() as u64);
        self.driver
            .drive(SETUP_DEPTH, limit, async |turn| remove(turn.index).await.map(|()| 1))
            .await
            .map(drop)
    }
}
