//! Making one copy: the new drive pulls the bytes, and the copy counts once its digest is found equal.

use std::sync::Arc;

use fanfs_control::{Action, RemoteTask};
use fanfs_layout::{DataHandle, DriveId, Rights};

use super::Mover;
use super::remotes::Runner;
use crate::cluster::Zone;
use crate::error::FsError;
use crate::fs::Tx;
use crate::objects::serving_replicas;
use crate::schema::{Answer, Object, ReplicaState};
use crate::txn::{Retry, Txn};

/// How often one chunk is tried. A fence that another file sets off, or a damaged source, is worth another try.
const ATTEMPTS_MAX: usize = 4;

enum Origin {
    /// The handle is marked as a server's, so that the copying does not count as a use of the file.
    Drive(DataHandle),
    Remote(Arc<Object>),
}

/// Gives the object as it is now, if a copy that began from `earlier` is still of use.
pub(super) fn unchanged(txn: &mut Txn, earlier: &Object) -> Result<Arc<Object>, FsError> {
    txn.find_object(earlier.id)?.filter(|object| object.is_unchanged_since(earlier)).ok_or(FsError::Stale)
}

fn being_filled(txn: &mut Txn, target: &Object, drive: DriveId) -> Result<Arc<Object>, FsError> {
    let object = unchanged(txn, target)?;
    match object.replica(drive).map(|replica| replica.state) {
        Some(ReplicaState::Arriving | ReplicaState::Divergent) => Ok(object),
        _ => Err(FsError::Stale),
    }
}

fn handle_to_fill(txn: &mut Txn, target: &Object, drive: DriveId) -> Result<DataHandle, FsError> {
    Ok(being_filled(txn, target, drive)?.handle(drive, txn.db().epochs().current(), Rights::WRITE))
}

/// Says whether the copy has become current. It waits until the copy has been compared.
fn has_arrived(tx: &mut Tx, target: &Object, drive: DriveId) -> Result<bool, FsError> {
    match unchanged(tx, target)?.replica(drive) {
        Some(replica) if replica.answer == Answer::Verified => Ok(replica.state == ReplicaState::Current),
        Some(_) if tx.cluster().serves(drive) => Err(FsError::Wait),
        Some(_) => Err(FsError::Stale),
        None => Ok(false),
    }
}

impl Mover {
    fn origin_for(&self, tx: &mut Tx, source: &Object, target: DriveId) -> Result<Origin, FsError> {
        let (source, cluster) = (unchanged(tx, source)?, tx.cluster());
        let (mut drives, epoch) = (serving_replicas(&source, &cluster), tx.db().epochs().current());
        drives.retain(|&drive| cluster.are_connected(drive, target));
        // A checkpoint leaves its writer's node over one link, so further copies are made from the first one outside.
        if source.is_undrained && drives.len() > 1 {
            drives.retain(|&drive| drive != source.replicas[0].drive || drive == target);
        }
        if let Some(drive) = self.least_busy(&cluster, drives, Some(target)) {
            return Ok(Origin::Drive(source.handle(drive, epoch, Rights::FORWARDED)));
        }
        if !tx.objects().may_read_remote(&source) {
            return Err(FsError::Wait);
        }
        // A node that lacks an imported directory pulls the bytes through one that has it.
        let remotes = self.remotes();
        let lacking =
            source.remote.as_ref().filter(|remote| remotes.lacks_site(&cluster, target, &remote.site));
        Ok(
            match lacking.and_then(|remote| {
                remotes.drive_with_site(&cluster, &remote.site, Zone::Default, source.spot())
            }) {
                Some(drive) => Origin::Drive(DataHandle {
                    stored_length: 0,
                    ..source.handle(drive, epoch, Rights::FORWARDED | Rights::REMOTE)
                }),
                None => Origin::Remote(source),
            },
        )
    }

    /// Gives `drive`'s copy of `target` the bytes of `source`, which is the same object or an equal one. The error is
    /// `Wait` if a change or a failure elsewhere has got in the way.
    pub(super) async fn fill(&self, target: &Object, drive: DriveId, source: &Object) -> Result<(), FsError> {
        match self.fill_and_compare(target, drive, source).await {
            Err(FsError::Stale) => Err(FsError::Wait),
            outcome => outcome,
        }
    }

    async fn fill_and_compare(
        &self,
        target: &Object,
        drive: DriveId,
        source: &Object,
    ) -> Result<(), FsError> {
        let chunk_bytes = self.pace.lock().chunk_bytes();
        for offset in (0..target.length).step_by(chunk_bytes as usize) {
            self.fill_chunk((target, drive), source, offset, chunk_bytes.min(target.length - offset)).await?;
        }
        if target.reservation() > 0 && target.replica(drive).is_some_and(|it| it.is_durable()) {
            let handle = self.fs.commit(|tx| handle_to_fill(tx, target, drive)).await?;
            self.io.set_aside(handle, handle.range().start, target.reservation()).await?;
        }
        self.fs
            .commit(|tx| {
                being_filled(tx, target, drive)?;
                tx.objects().update(target.id, |it| it.ask(drive, Action::Truncate { length: target.length }))
            })
            .await?;
        if self.fs.run(Retry::Forever, |tx| has_arrived(tx, target, drive)).await.durable().await? {
            return Ok(());
        }
        // If it is the source that has changed behind the server's back, this finds out.
        if let Origin::Drive(from) = self.fs.attempt(|tx| self.origin_for(tx, source, drive)).await? {
            self.verify(source.id, from.drive, target.id).await?;
        }
        Err(FsError::Wait)
    }

    async fn fill_chunk(
        &self,
        (target, drive): (&Object, DriveId),
        source: &Object,
        offset: u64,
        length: u64,
    ) -> Result<(), FsError> {
        for _ in 0..ATTEMPTS_MAX {
            // These wait for the commit, so that no drive holds a copy of which a crash would leave no record.
            let from = self
                .fs
                .commit(|tx| {
                    being_filled(tx, target, drive)?;
                    self.origin_for(tx, source, drive)
                })
                .await?;
            // A sparse object costs as much as it has.
            let cost =
                (u128::from(length) * u128::from(target.allocated_bytes) / u128::from(target.length)) as u64;
            let sender = if let Origin::Drive(from) = &from { from.drive } else { drive };
            self.pay(target.id, &[drive, sender], cost.min(length)).await?;
            let to = self.fs.commit(|tx| handle_to_fill(tx, target, drive)).await?;
            let at = to.range().start + offset;
            let copied = match from {
                Origin::Drive(from) => {
                    self.io.pull((to, at), (from, from.range().start + offset), length).await
                }
                Origin::Remote(source) => {
                    let fetch = |from| RemoteTask::Fetch { target: self.io.position(to, at), from, length };
                    self.consult_remote(&source, Runner::Holder(to), fetch).await
                }
            };
            match copied {
                Ok(()) => {
                    self.metrics.moved_bytes.inc_by(length);
                    return Ok(());
                }
                Err(FsError::Wait) => {}
                Err(error) => return Err(error),
            }
        }
        Err(FsError::Wait)
    }
}
