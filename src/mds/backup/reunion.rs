//! A drive's first join after a restore.
//!
//! The restore chose its term by the clock. Another restore a moment earlier may have chosen the same, and only
//! the drives can tell.

use fanfs_control::Join;
use fanfs_layout::Timestamp;
use tracing::info;

use crate::MetadataServer;
use crate::error::FsError;
use crate::tables::{Table, Tables};
use crate::volume::Volume;

impl MetadataServer {
    /// Whether this term must end before the node may join. The next one then passes its drives' epochs.
    pub(crate) async fn is_outrun_by(&self, join: &Join) -> Result<bool, FsError> {
        self.durably(|core| meet(&mut core.tables, &self.volume, join)).await
    }
}

fn meet(tables: &mut Tables, running: &Volume, join: &Join) -> Result<bool, FsError> {
    let Some(restored) = tables.restored()? else { return Ok(false) };
    let mut is_outrun = false;
    for drive in join.drives.iter() {
        let Some(identity) = drive.identity.filter(|identity| identity.cluster == running.cluster) else {
            continue;
        };
        let key = Table::Restored.key().bytes(&identity.uuid.0);
        if tables.get::<Timestamp>(&key)? == Some(restored.restored_at) {
            continue;
        }
        tables.put(&key, &restored.restored_at);
        if drive.epoch.term() >= running.term {
            info!(node = ?join.name, drive = ?drive.path, "another restored store has used this term; beginning a later one");
            let stored = tables.volume()?.ok_or(FsError::Io)?;
            tables.put(&Table::Volume.key(), &Volume { term: stored.term.max(drive.epoch.term()), ..stored });
            is_outrun = true;
        }
    }
    Ok(is_outrun)
}
