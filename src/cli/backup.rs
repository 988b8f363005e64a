//! `fanfs backup`.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use super::cluster::{self, ConfigFile};
use super::output::{plain, print, size};
use crate::config::{Config, StoreLocation};
use crate::control::{Backup, BackupPage, BackupReply, NoHandler};
use crate::mds::OfflineStore;
use crate::store::ArchiveWriter;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  fanfs backup /backups/monday.fanfs")]
pub struct Arguments {
    /// The file to write. It must not exist
    file: PathBuf,
    /// Read the store that the configuration names, with its metadata servers stopped
    #[arg(long)]
    offline: bool,
    #[command(flatten)]
    config: ConfigFile,
}

pub fn run(Arguments { file, offline, config }: Arguments) -> anyhow::Result<()> {
    let config = config.load()?;
    ensure!(file.symlink_metadata().is_err(), "{file:?} exists; a backup replaces nothing");
    let mut partial = file.clone().into_os_string();
    partial.push(format!(".{}.partial", std::process::id()));
    let partial = Path::new(&partial);
    // It holds every name, and the key to file handles.
    let out = File::options().write(true).create_new(true).mode(0o600).open(partial);
    let out = out.with_context(|| format!("cannot create {partial:?}"))?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let copied = match offline {
        true => runtime.block_on(from_store(&config, &out)),
        false => runtime.block_on(from_server(&config, &out)),
    };
    if let Err(error) = copied.and_then(|()| publish(&out, partial, &file)) {
        let _ = fs::remove_file(partial);
        return Err(error.context("no backup was made"));
    }
    print(&format!("{}: {}\n", plain(&file.to_string_lossy()), size(out.metadata()?.len())))
}

async fn from_server(config: &Config, out: &File) -> anyhow::Result<()> {
    let link = cluster::connect(config, NoHandler.into()).await?;
    copy(out, async |request| match cluster::call(&link, &request).await? {
        BackupReply::Page(page) => Ok(page),
        BackupReply::Failed { reason } => bail!(plain(&reason)),
    })
    .await
}

async fn from_store(config: &Config, out: &File) -> anyhow::Result<()> {
    let mds = config.mds.as_ref().context("--offline needs the configuration of a metadata server")?;
    if let StoreLocation::Folder(folder) = &mds.store {
        let mut entries = folder.read_dir().with_context(|| format!("cannot read the store {folder:?}"))?;
        ensure!(entries.next().is_some(), "the store {folder:?} is empty");
    }
    let mut store = OfflineStore::open(mds, "backup").await?;
    let outcome = copy(out, async |request| store.backup_page(request)).await;
    outcome.and(store.close().await)
}

async fn copy(
    out: &File,
    mut next: impl AsyncFnMut(Backup) -> anyhow::Result<BackupPage>,
) -> anyhow::Result<()> {
    let mut writer = ArchiveWriter::new(out).context("cannot write")?;
    let mut request = Backup { id: rand::random(), is_first: true };
    loop {
        let page = next(request).await?;
        writer.write(&page).context("cannot write")?;
        if page.is_last {
            return Ok(());
        }
        request.is_first = false;
    }
}

fn publish(out: &File, partial: &Path, file: &Path) -> anyhow::Result<()> {
    // A rename would replace a file that has appeared meanwhile, and NFS has no rename that does not.
    out.sync_all().and_then(|()| fs::hard_link(partial, file)).context("cannot write")?;
    fs::remove_file(partial).context("cannot write")?;
    let folder = std::path::absolute(file)?.with_file_name("");
    File::open(folder).and_then(|folder| folder.sync_all()).context("cannot sync the folder")
}
