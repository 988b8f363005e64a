//! `fanfs restore`.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Context;
use fanfs_control::reports::counted;
use fanfs_control::{BackupPage, Progress};
use fanfs_mds::{OfflineStore, Restoration};
use fanfs_store::ArchiveReader;
use serde::Serialize;
use tokio::runtime::{Handle, Runtime};

use super::backup::BackupReport;
use super::backup_location::Location;
use super::cluster::Options;
use super::output::{plain, print_report};
use super::progress::Display;
use super::runtime;
use super::transfer::BucketOptions;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fanfs restore --check /backups/monday.fanfs --json
  fanfs restore s3://backups/monday.fanfs
  fanfs restore - <monday.fanfs")]
pub struct Arguments {
    /// A file or s3://BUCKET/KEY that `fanfs backup` wrote, or - for standard input
    file: PathBuf,
    /// Only check the file
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    bucket: BucketOptions,
    #[command(flatten)]
    options: Options,
}

#[derive(Serialize)]
struct RestoreReport {
    #[serde(flatten)]
    backup: BackupReport,
    files: u64,
    #[serde(rename = "dropped_cuts")]
    dropped_truncations: u64,
}

pub fn run(Arguments { file, check, bucket, options }: Arguments) -> anyhow::Result<()> {
    // A check needs no configuration.
    let location = Location::new(&file, bucket.resolve(&file, options.config.load().ok().as_ref())?)?;
    let network = Runtime::new()?;
    let open = |activity| Pages::open(&file, &location, network.handle(), activity);
    // Whatever can be read twice is checked whole before the store is touched.
    if check || !matches!(location, Location::Pipe) {
        let mut pages = open("checking the backup")?;
        while !pages.next()?.is_last {}
        if check {
            return print_report(&pages.report()?, options.json, |backup| {
                format!("{}: ok\n", plain(&backup.file))
            });
        }
    }
    let mds = options.config.load_to_serve()?.mds;
    let mds = mds.context("a restore needs the configuration of a metadata server")?;
    let mut pages = open("restoring")?;
    let Restoration { files, dropped_truncations } = runtime()?.block_on(async {
        let store = OfflineStore::open(&mds, "restore").await?;
        let outcome = store.restore(|| pages.next()).await;
        let closed = store.close().await;
        outcome.and_then(|restoration| closed.map(|()| restoration))
    })?;
    print_report(&RestoreReport { backup: pages.report()?, files, dropped_truncations }, options.json, render)
}

fn render(RestoreReport { backup, files, dropped_truncations }: &RestoreReport) -> String {
    let warning = truncations_warning(*dropped_truncations);
    let files = counted(*files, "file or directory", "files and directories");
    format!("Restored {files} as of {}. Clients must mount again.\n{warning}", backup.taken_at)
}

pub fn truncations_warning(count: u64) -> String {
    match count {
        0 => String::new(),
        1 => "warning: 1 truncation or punched hole was under way, and is not repeated.\n".to_owned(),
        _ => format!("warning: {count} truncations or punched holes were under way, and are not repeated.\n"),
    }
}

/// A reader that makes one pass over a backup's pages, and shows its progress.
struct Pages<'a> {
    file: &'a Path,
    reader: ArchiveReader<Box<dyn Read>>,
    display: Display,
    progress: Progress,
    /// The backup's report, which is set at the last page.
    report: Option<BackupReport>,
}

impl<'a> Pages<'a> {
    fn open(file: &'a Path, location: &Location, network: &Handle, activity: &str) -> anyhow::Result<Self> {
        let context = || format!("cannot restore from {file:?}");
        let (input, total) = location.open(network).with_context(context)?;
        let reader = ArchiveReader::new(input).with_context(context)?;
        let progress = Progress { activity: activity.into(), done: 0, total };
        Ok(Self { file, reader, display: Display::new()?, progress, report: None })
    }

    fn next(&mut self) -> anyhow::Result<BackupPage> {
        let page = self.reader.read().with_context(|| format!("cannot restore from {:?}", self.file))?;
        self.progress.done = self.reader.position();
        self.display.show(self.progress.clone());
        if page.is_last {
            self.display.clear();
            self.report = Some(BackupReport::new(self.file, self.progress.done, &page));
        }
        Ok(page)
    }

    fn report(self) -> anyhow::Result<BackupReport> {
        self.report.context("the backup was not read to its end")
    }
}
