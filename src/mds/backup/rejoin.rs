//! A drive's first join after a restore.
//!
//! The restore chose its term by the clock. Another restore a moment earlier may have chosen the same, and only
//! the drives can tell.

use fanfs_control::Join;
use tracing::info;

use crate::error::FsError;
use crate::fs::FileSystem;
use crate::schema::{REJOINED, RESTORED, VOLUME, Volume};
use crate::txn::Txn;

/// Says whether this term must end before the node may join. The next one then passes its drives' epochs.
pub async fn is_outrun_by(fs: &FileSystem, join: &Join) -> Result<bool, FsError> {
    fs.commit(|tx| note_rejoin(tx, fs.volume(), join)).await
}

fn note_rejoin<'a>(txn: &mut Txn<'a>, running: &Volume, join: &'a Join) -> Result<bool, FsError> {
    let Some(restored) = txn.get(&RESTORED.at(()))? else { return Ok(false) };
    let mut is_outrun = false;
    for drive in join.drives.iter() {
        let Some(identity) = drive.identity.filter(|identity| identity.cluster == running.cluster) else {
            continue;
        };
        let row = REJOINED.at(&identity.uuid.0);
        if txn.get_for_update(&row)? == Some(restored.restored_at) {
            continue;
        }
        txn.put(&row, &restored.restored_at);
        if drive.epoch.term() >= running.term {
            txn.on_commit(move || {
                info!(node = ?join.name, drive = ?drive.path, "another restored store has used this term; beginning a later one");
            });
            let stored = txn.get_for_update(&VOLUME.at(()))?.ok_or(FsError::Io)?;
            txn.put(&VOLUME.at(()), &Volume { term: stored.term.max(drive.epoch.term()), ..stored });
            is_outrun = true;
        }
    }
    Ok(is_outrun)
}
