//! Making one copy: the new drive pulls the bytes, and the copy counts once its digest is found equal.

use fanfs_control::{Action, RemoteTask};
use fanfs_layout::{DataHandle, DriveId, Rights};

use super::remotes::Runner;
use crate::MetadataServer;
use crate::cluster::{Reach, Zone};
use crate::core::Core;
use crate::data::{Answer, Object, Standing};
use crate::error::FsError;

/// For one chunk. A fence that another file sets off, or a damaged source, is worth another try.
const ATTEMPTS_MAX: usize = 4;

enum Origin {
    /// Marked as a server's, so that the copying does not count as a use of the file.
    Drive(DataHandle),
    Remote(Box<Object>),
}

impl Core {
    /// The object as it is now, if a copy that began from `earlier` is still of use.
    pub(super) fn unchanged(&mut self, earlier: &Object) -> Result<Object, FsError> {
        self.tables
            .object(earlier.id)?
            .filter(|object| object.is_unchanged_since(earlier))
            .ok_or(FsError::Stale)
    }

    fn being_filled(&mut self, target: &Object, drive: DriveId) -> Result<Object, FsError> {
        let object = self.unchanged(target)?;
        match object.replica(drive).map(|replica| replica.standing) {
            Some(Standing::Arriving | Standing::Spare) => Ok(object),
            _ => Err(FsError::Stale),
        }
    }

    fn handle_to_fill(&mut self, target: &Object, drive: DriveId) -> Result<DataHandle, FsError> {
        Ok(self.being_filled(target, drive)?.handle(drive, self.cluster.epoch(), Rights::WRITE))
    }

    /// `favourite` if it is among them, or else the one whose node has least to do.
    pub(super) fn least_busy(&self, drives: Vec<DriveId>, favourite: Option<DriveId>) -> Option<DriveId> {
        let (cluster, now) = (&self.cluster, self.now);
        let delay =
            |drive| cluster.server_of(drive, now).map(|(node, _)| self.mover.pace.delay(node, now)).ok();
        drives.into_iter().min_by_key(|&drive| (Some(drive) != favourite, delay(drive)))
    }

    fn origin_for(&mut self, source: &Object, target: DriveId) -> Result<Origin, FsError> {
        let source = self.unchanged(source)?;
        let mut drives = self.serving_copies(&source);
        drives.retain(|&drive| self.cluster.are_connected(drive, target, self.now));
        // A checkpoint leaves its writer's node over one link, so further copies are made from the first one outside.
        if source.is_undrained && drives.len() > 1 {
            drives.retain(|&drive| drive != source.replicas[0].drive || drive == target);
        }
        match self.least_busy(drives, Some(target)) {
            Some(drive) => Ok(Origin::Drive(source.handle(drive, self.cluster.epoch(), Rights::FORWARDED))),
            None if self.may_read_remote(&source) => Ok(self.remote_origin(source, target)),
            None => Err(FsError::Wait),
        }
    }

    /// A node that lacks an imported folder pulls the bytes through one that has it.
    fn remote_origin(&self, source: Object, target: DriveId) -> Origin {
        let lacking = source.remote.as_ref().filter(|remote| self.lacks_site(target, &remote.site));
        match lacking.and_then(|remote| self.drive_with_site(&remote.site, Zone::Default, source.spot())) {
            Some(drive) => Origin::Drive(DataHandle {
                stored_length: 0,
                ..source.handle(drive, self.cluster.epoch(), Rights::FORWARDED | Rights::REMOTE)
            }),
            None => Origin::Remote(source.into()),
        }
    }

    /// Whether the copy has become current. Waits until it has been judged.
    fn has_arrived(&mut self, target: &Object, drive: DriveId) -> Result<bool, FsError> {
        match self.unchanged(target)?.replica(drive) {
            Some(replica) if replica.answer == Answer::Judged => Ok(replica.standing == Standing::Current),
            Some(_) if self.cluster.reach(drive, self.now) == Reach::Serving => Err(FsError::Wait),
            Some(_) => Err(FsError::Stale),
            None => Ok(false),
        }
    }
}

impl MetadataServer {
    /// Gives `drive`'s copy of `target` the bytes of `source`, which is the same object or an equal one.
    /// The error is `Wait` if a change or a failure elsewhere has got in the way.
    pub(crate) async fn fill(&self, target: &Object, drive: DriveId, source: &Object) -> Result<(), FsError> {
        let filled = async {
            let chunk_bytes = self.lock().mover.pace.chunk_bytes();
            for offset in (0..target.length).step_by(chunk_bytes as usize) {
                self.fill_chunk((target, drive), source, offset, chunk_bytes.min(target.length - offset))
                    .await?;
            }
            if target.reservation() > 0 && target.replica(drive).is_some_and(|it| it.is_durable()) {
                let handle = self.durably(|core| core.handle_to_fill(target, drive)).await?;
                self.set_aside(handle, handle.range().start, target.reservation()).await?;
            }
            self.durably(|core| {
                let mut object = core.being_filled(target, drive)?;
                core.ask_copy(&mut object, drive, Action::Truncate { length: target.length });
                core.put_object(&mut object)
            })
            .await?;
            if self.eventually(|core| core.has_arrived(target, drive)).await? {
                return Ok(());
            }
            // If it is the source that has changed behind the server's back, this finds out.
            if let Origin::Drive(from) = self.transact(|core| core.origin_for(source, drive)).0? {
                self.verify(source.id, from.drive, Some(target.id)).await?;
            }
            Err(FsError::Wait)
        };
        filled.await.map_err(|error| if error == FsError::Stale { FsError::Wait } else { error })
    }

    async fn fill_chunk(
        &self,
        (target, drive): (&Object, DriveId),
        source: &Object,
        offset: u64,
        length: u64,
    ) -> Result<(), FsError> {
        for _ in 0..ATTEMPTS_MAX {
            // Durably, so that no drive holds a copy of which a crash would leave no record.
            let handles =
                |core: &mut Core| Ok((core.handle_to_fill(target, drive)?, core.origin_for(source, drive)?));
            let (_, from) = self.durably(handles).await?;
            // A sparse object costs as much as it has.
            let cost =
                (u128::from(length) * u128::from(target.allocated_bytes) / u128::from(target.length)) as u64;
            let sender = if let Origin::Drive(from) = &from { from.drive } else { drive };
            self.pay(target.id, &[drive, sender], cost.min(length)).await?;
            let to = self.durably(|core| core.handle_to_fill(target, drive)).await?;
            let at = to.range().start + offset;
            let copied = match from {
                Origin::Drive(from) => self.pull((to, at), (from, from.range().start + offset), length).await,
                Origin::Remote(source) => {
                    let fetch = |from| RemoteTask::Fetch { target: self.position(to, at), from, length };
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
