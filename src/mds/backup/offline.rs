//! A store that is not being served, for the commands that read or fill it whole.

use std::sync::Arc;

use anyhow::{Context, bail};
use fanfs_config::{MdsConfig, StoreLocation};
use fanfs_control::{Backup, BackupPage, Progress};
use fanfs_store::{Hold, Lease, Member, Rival, SharedStore, Store, StoreError};
use prometheus::Registry;

use super::read_record;
use super::recover::{Recovery, RecoveryOptions, recover};
use super::restore::{Restoration, restore};
use super::witnesses::Witnesses;
use crate::schema::VOLUME;

/// A store that a command has to itself.
pub struct OfflineStore {
    /// The lease comes first, so that it ends any wait for the database before the store is dropped.
    lease: Option<Lease>,
    store: Arc<Store>,
}

impl OfflineStore {
    /// Makes the store if it is missing. Fails if a server is active on it.
    pub async fn open(config: &MdsConfig, command: &str) -> anyhow::Result<Self> {
        let registry = Registry::new();
        let (store, lease) = match &config.store {
            StoreLocation::Directory(directory) => {
                (Store::open(directory, config.cache_bytes, &registry)?, None)
            }
            StoreLocation::Postgres(url) => {
                let member = Member { name: format!("fanfs {command}"), ..Member::default() };
                let lease = SharedStore::new(url, member)?.campaign(Rival::Command).await?;
                (lease.opener(config.cache_bytes)(&registry)?, Some(lease))
            }
        };
        Ok(Self { store: store.into(), lease })
    }

    #[cfg(any(test, feature = "sim"))]
    pub fn of(store: Store) -> Self {
        Self { store: store.into(), lease: None }
    }

    pub async fn backup_page(&self, Backup { id, is_first }: Backup) -> anyhow::Result<BackupPage> {
        if is_first {
            if self.store.hold().await? == Some(Hold::Restoring) {
                bail!(StoreError::HalfRestored);
            }
            read_record(&self.store, VOLUME.at(())).await?.context("the store holds no volume")?;
        }
        Ok(self.store.export_page(id, is_first).await?)
    }

    /// Fills the store from a backup, whose pages `pages` gives up to the last.
    pub async fn restore(
        &self,
        pages: impl FnMut() -> anyhow::Result<BackupPage>,
    ) -> anyhow::Result<Restoration> {
        restore(&self.store, pages, fanfs_rt::clock::now()).await
    }

    /// Fills the store from its copy. `witnesses` must be answering on the admin address.
    pub async fn recover(
        &self,
        witnesses: &Witnesses,
        options: &RecoveryOptions,
        show: impl Fn(Progress),
    ) -> anyhow::Result<Recovery> {
        recover(&self.store, witnesses, options, show).await
    }

    /// Fails if a server has taken over meanwhile, since what was read may then be a mixture.
    pub async fn close(self) -> anyhow::Result<()> {
        let outcome = self.store.commits().flush().await;
        if let Some(lease) = self.lease {
            lease.release().await;
        }
        Ok(outcome?)
    }
}
