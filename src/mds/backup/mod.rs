//! Backing the metadata up, from the active server or from a store that nobody serves, and bringing it back
//! from a backup or from its copy on the drives.
//!
//! A backup is rows and knows no table. [`restore`] makes them fit to meet drives that have moved on since.

mod blank;
mod recover;
mod restore;
mod reunion;
mod witnesses;

use std::time::Duration;

use anyhow::{Context, bail};
use fanfs_config::{MdsConfig, StoreLocation};
use fanfs_control::{Backup, BackupPage, BackupReply, Progress};
use fanfs_store::{Hold, Lease, Member, Rival, SharedStore, Store, StoreError};
use futures_util::{StreamExt, stream};
use prometheus::Registry;

pub use self::recover::{Recovery, RecoveryOptions};
pub use self::restore::Restoration;
pub use self::witnesses::Witnesses;
use super::MetadataServer;
use super::error::FsError;
use super::tables::Tables;

const REFRESHES_AT_ONCE: usize = 64;
const REFRESH_TIME_MAX: Duration = Duration::from_secs(10);

impl Tables {
    fn backup_page(&mut self, Backup { id, is_first }: Backup) -> Result<BackupPage, StoreError> {
        if is_first {
            self.store().begin_export(id);
        }
        self.store().export_page(id)
    }
}

impl MetadataServer {
    pub async fn backup_page(&self, request: Backup) -> BackupReply {
        if request.is_first {
            let _ = tokio::time::timeout(REFRESH_TIME_MAX, self.refresh_unsealed()).await;
        }
        match self.durably(|core| Ok(core.tables.backup_page(request))).await {
            Ok(Ok(page)) => BackupReply::Page(page),
            Ok(Err(cause)) => BackupReply::Failed { reason: cause.to_string() },
            Err(cause) => BackupReply::Failed { reason: cause.to_string() },
        }
    }

    /// Only the drives know what was written to open files. If the backup knows too, a restore can tell
    /// that it has since been deleted.
    async fn refresh_unsealed(&self) -> Result<(), FsError> {
        let files = self.unsealed_files().await?;
        let refresh = |file| async move { _ = self.refresh(file).await };
        stream::iter(files).for_each_concurrent(REFRESHES_AT_ONCE, refresh).await;
        Ok(())
    }
}

/// A store that a command has to itself.
pub struct OfflineStore {
    /// First, so that it ends any wait for the database before the store is dropped.
    lease: Option<Lease>,
    tables: Tables,
}

impl OfflineStore {
    /// Makes the store if it is missing. Fails if a server is active on it.
    pub async fn open(config: &MdsConfig, command: &str) -> anyhow::Result<Self> {
        let registry = Registry::new();
        let (store, lease) = match &config.store {
            StoreLocation::Directory(folder) => (Store::open(folder, config.cache_bytes, &registry)?, None),
            StoreLocation::Postgres(url) => {
                let member = Member { name: format!("fanfs {command}"), ..Member::default() };
                let lease = SharedStore::new(url, member)?.campaign(Rival::Command).await?;
                (lease.opener(config.cache_bytes)(&registry)?, Some(lease))
            }
        };
        Ok(Self { tables: Tables::new(store), lease })
    }

    #[cfg(any(test, feature = "sim"))]
    pub fn of(store: Store) -> Self {
        Self { tables: Tables::new(store), lease: None }
    }

    pub fn backup_page(&mut self, request: Backup) -> anyhow::Result<BackupPage> {
        if request.is_first {
            if self.tables.store().hold()? == Some(Hold::Restoring) {
                bail!(StoreError::HalfRestored);
            }
            self.tables.volume()?.context("the store holds no volume")?;
        }
        Ok(self.tables.backup_page(request)?)
    }

    /// `pages` gives the backup's, up to the last.
    pub async fn restore(
        &mut self,
        pages: impl FnMut() -> anyhow::Result<BackupPage>,
    ) -> anyhow::Result<Restoration> {
        restore::restore(&mut self.tables, pages, fanfs_rt::clock::now()).await
    }

    /// `witnesses` must be answering on the admin address.
    pub async fn recover(
        &mut self,
        witnesses: &Witnesses,
        options: &RecoveryOptions,
        show: impl Fn(Progress),
    ) -> anyhow::Result<Recovery> {
        recover::recover(&mut self.tables, witnesses, options, show).await
    }

    /// Fails if a server has taken over meanwhile, since what was read may then be a mixture.
    pub async fn close(self) -> anyhow::Result<()> {
        let Self { lease, mut tables } = self;
        let outcome = tables.store().commits().flush().await;
        if let Some(lease) = lease {
            lease.release().await;
        }
        Ok(outcome?)
    }
}
