//! `fanfs backup`.

use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, bail, ensure};
use fanfs_config::{Config, StoreLocation};
use fanfs_control::{Backup, BackupPage, BackupReply, NoHandler, Progress};
use fanfs_layout::Timestamp;
use fanfs_mds::OfflineStore;
use fanfs_store::ArchiveWriter;
use humantime::format_rfc3339_seconds;
use serde::Serialize;

use super::backup_location::{Location, Sink};
use super::cluster::{self, Options};
use super::output::{plain, print_report, size};
use super::progress::Display;
use super::runtime;
use super::transfer::BucketOptions;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fanfs backup /backups/monday.fanfs
  fanfs backup s3://backups/monday.fanfs
  fanfs backup - | zstd >monday.fanfs.zst
  fanfs backup --offline /backups/move.fanfs --json")]
pub struct Arguments {
    /// A file or s3://BUCKET/KEY, which must not exist, or - for standard output
    file: PathBuf,
    /// Read the store that the configuration names, with its metadata servers stopped
    #[arg(long)]
    offline: bool,
    #[command(flatten)]
    bucket: BucketOptions,
    #[command(flatten)]
    options: Options,
}

/// What `backup` has written, or `restore --check` has read.
#[derive(Serialize)]
pub struct BackupReport {
    pub file: String,
    pub bytes: u64,
    pub taken_at: String,
}

/// The last time that RFC 3339 can express.
const END_OF_9999: i64 = 253_402_300_799;

pub fn rfc3339(time: Timestamp) -> String {
    let time = UNIX_EPOCH + Duration::from_secs(time.seconds.clamp(0, END_OF_9999) as u64);
    format_rfc3339_seconds(time).to_string()
}

impl BackupReport {
    pub fn new(file: &Path, bytes: u64, last: &BackupPage) -> Self {
        Self { file: file.to_string_lossy().into(), bytes, taken_at: rfc3339(last.taken_at) }
    }
}

pub fn run(Arguments { file, offline, bucket, options }: Arguments) -> anyhow::Result<()> {
    let config = options.config.load()?;
    let location = Location::new(&file, bucket.resolve(&file, Some(&config))?)?;
    let is_piped = matches!(location, Location::Pipe);
    ensure!(!(is_piped && options.json), "with -, standard output has the backup and no room for --json");
    let (bytes, last) = runtime()?.block_on(async {
        let mut sink = location.create().await?;
        let copied = match offline {
            true => from_store(&config, &mut sink).await,
            false => from_server(&config, &mut sink).await,
        };
        let finished = match copied {
            Ok(copied) => sink.finish().await.context("cannot write").map(|()| copied),
            failed => failed,
        };
        if finished.is_err() {
            sink.abandon().await;
        }
        finished.context("no backup was made")
    })?;
    if is_piped {
        return Ok(());
    }
    let report = BackupReport::new(&file, bytes, &last);
    print_report(&report, options.json, |it| format!("{}: {}\n", plain(&it.file), size(it.bytes)))
}

async fn from_server(config: &Config, sink: &mut Sink<'_>) -> anyhow::Result<(u64, BackupPage)> {
    let link = cluster::connect(config, NoHandler.into()).await?;
    copy(sink, async |request| match cluster::call(&link, &request).await? {
        BackupReply::Page(page) => Ok(page),
        BackupReply::Failed { reason } => bail!(plain(&reason)),
    })
    .await
}

async fn from_store(config: &Config, sink: &mut Sink<'_>) -> anyhow::Result<(u64, BackupPage)> {
    let mds = config.mds.as_ref().context("--offline needs the configuration of a metadata server")?;
    if let StoreLocation::Directory(directory) = &mds.store {
        let mut entries =
            directory.read_dir().with_context(|| format!("cannot read the store {directory:?}"))?;
        ensure!(entries.next().is_some(), "the store {directory:?} is empty");
    }
    let store = OfflineStore::open(mds, "backup").await?;
    let outcome = copy(sink, async |request| store.backup_page(request).await).await;
    let closed = store.close().await;
    outcome.and_then(|copied| closed.map(|()| copied))
}

/// Copies a backup's pages, and returns its size and its last page.
async fn copy(
    sink: &mut Sink<'_>,
    mut next: impl AsyncFnMut(Backup) -> anyhow::Result<BackupPage>,
) -> anyhow::Result<(u64, BackupPage)> {
    let (mut writer, display) = (ArchiveWriter::new(Vec::new())?, Display::new()?);
    let (mut request, mut total) = (Backup { id: rand::random(), is_first: true }, 0);
    loop {
        let page = next(request).await?;
        writer.write(&page)?;
        let bytes = std::mem::take(writer.get_mut());
        sink.write(&bytes).await.context("cannot write")?;
        total += bytes.len() as u64;
        if page.is_last {
            display.clear();
            return Ok((total, page));
        }
        // The store does not know how many rows it has, so there is no total.
        display.show(Progress {
            activity: format!("backing up, {} so far", size(total)),
            ..Progress::default()
        });
        request.is_first = false;
    }
}
