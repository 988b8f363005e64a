//! Backing the metadata up, from the active server or from a store that nobody serves, and bringing it back
//! from a backup or from its copy on the drives.
//!
//! A backup is rows and knows no table. [`restore`] makes them fit to meet drives that have moved on since.

mod blank;
mod offline;
mod recover;
mod rejoin;
mod restore;
mod witnesses;

use std::time::Duration;

use anyhow::Context;
use fanfs_control::{Backup, BackupReply};
use fanfs_store::Store;
use fanfs_xdr::Xdr;
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

pub use self::blank::{hold_clients_if_blank, may_replace_a_lost_store, replaces_a_lost_store};
pub use self::offline::OfflineStore;
pub use self::recover::{Recovery, RecoveryOptions};
pub use self::rejoin::is_outrun_by;
pub use self::restore::Restoration;
pub use self::witnesses::Witnesses;
use crate::error::FsError;
use crate::fs::FileSystem;
use crate::io::DataPath;
use crate::limits::PAGE_ROWS;
use crate::schema::{Row, UNSEALED, describe_key};

const REFRESHES_AT_ONCE: usize = 64;
const REFRESH_TIME_MAX: Duration = Duration::from_secs(10);

/// Gives the next page of a backup of the store that is being served.
pub async fn backup_page(fs: &FileSystem, io: &DataPath, Backup { id, is_first }: Backup) -> BackupReply {
    if is_first {
        let _ = timeout(REFRESH_TIME_MAX, refresh_unsealed(fs, io)).await;
    }
    match fs.db().store().export_page(id, is_first).await {
        Ok(page) => BackupReply::Page(page),
        Err(cause) => BackupReply::Failed { reason: cause.to_string() },
    }
}

/// Learns what was written to open files, which only the drives know. If the backup knows too, a restore can tell that
/// it has since been deleted.
async fn refresh_unsealed(fs: &FileSystem, io: &DataPath) -> Result<(), FsError> {
    let (mut files, mut rest) = (Vec::new(), UNSEALED.all());
    while let page = fs.attempt(|tx| tx.scan(&rest, PAGE_ROWS)).await?
        && let Some(&last) = page.last()
    {
        rest = rest.after(&UNSEALED.at(last));
        files.extend(page);
    }
    let refresh = |file| async move { _ = io.refresh(file).await };
    stream::iter(files).for_each_concurrent(REFRESHES_AT_ONCE, refresh).await;
    Ok(())
}

/// Reads one record of a store that is not being served.
async fn read_record<V: Xdr>(store: &Store, row: Row<V>) -> anyhow::Result<Option<V>> {
    let record = store.get(row.key()).await?.map(|value| row.decode(value)).transpose();
    record.with_context(|| format!("the metadata record of {} is damaged", describe_key(row.key())))
}
