//! `fanfs restore`.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Context;
use humantime::format_rfc3339_seconds;

use super::cluster::ConfigFile;
use super::output::{plain, print};
use crate::control::BackupPage;
use crate::mds::{OfflineStore, Restoration};
use crate::store::ArchiveReader;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  fanfs restore --check /backups/monday.fanfs\n  fanfs restore /backups/monday.fanfs"
)]
pub struct Arguments {
    /// A file that `fanfs backup` wrote
    file: PathBuf,
    /// Only check the file
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    config: ConfigFile,
}

pub fn run(Arguments { file, check, config }: Arguments) -> anyhow::Result<()> {
    // The whole file is checked before the store is touched.
    let mut next = pages(&file)?;
    while !next()?.is_last {}
    if check {
        return print(&format!("{}: ok\n", plain(&file.to_string_lossy())));
    }
    let mds =
        config.load_to_serve()?.mds.context("a restore needs the configuration of a metadata server")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let Restoration { taken_at, files, dropped_cuts } = runtime.block_on(async {
        let mut store = OfflineStore::open(&mds, "restore").await?;
        let outcome = store.restore(pages(&file)?).await;
        let closed = store.close().await;
        outcome.and_then(|restoration| closed.map(|()| restoration))
    })?;
    let mut text = format!(
        "Restored {files} files and folders as of {}. Clients must mount again.\n",
        format_rfc3339_seconds(taken_at)
    );
    if dropped_cuts > 0 {
        text += &format!(
            "warning: {dropped_cuts} truncations or punched holes were under way, and are not repeated.\n"
        );
    }
    print(&text)
}

fn pages(file: &Path) -> anyhow::Result<impl FnMut() -> anyhow::Result<BackupPage>> {
    let context = move || format!("cannot restore from {file:?}");
    let mut reader = ArchiveReader::new(File::open(file).with_context(context)?).with_context(context)?;
    Ok(move || reader.read().with_context(context))
}
