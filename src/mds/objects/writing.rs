//! Opening a segment for writing: placing a new object, or giving a sealed one a chain again.

use std::net::IpAddr;

use fanfs_layout::{DriveId, FILE_SIZE_MAX, FileId, ObjectId, SegmentIndex};

use super::Objects;
use super::caching::renew_policy_request;
use super::replicas::serving_replicas;
use super::segments::{Segment, segment};
use crate::error::FsError;
use crate::schema::{Inode, Object, Phase, Replica, ReplicaState};

/// How many segments a sequential writer gets placed in one commit.
const SEGMENTS_AHEAD: u32 = 4;

/// The drives that a new segment would get.
pub(super) struct Chain {
    pub drives: Vec<DriveId>,
    /// The one drive is of the writer's own node.
    pub is_local: bool,
    /// The length of the segment.
    pub bytes: u64,
}

impl Objects<'_, '_> {
    /// Gives the segment's object, open and with its whole chain serving.
    pub(super) fn open_segment(
        &mut self,
        file: FileId,
        index: SegmentIndex,
        segment: Option<Segment>,
        client: Option<IpAddr>,
        is_reserved: bool,
    ) -> Result<ObjectId, FsError> {
        if index != SegmentIndex::FIRST {
            self.mark_first_not_last(file)?;
        }
        let Some(segment) = segment else {
            self.txn.check_room()?;
            let placed = self.place_segment(file, index, client)?;
            return self.place_ahead(file, index, client).map(|()| placed);
        };
        let object = self.own(file, &segment)?;
        let mut serving = serving_replicas(&object, &self.cluster);
        if serving.is_empty() || object.phase == Phase::Open && serving.len() < object.replicas.len() {
            return self.recover(object.id);
        }
        if self.ongoing.claims.hurry_if_busy(object.id) {
            return Err(FsError::Wait);
        }
        let durable = object.durable_drives();
        if serving.iter().any(|drive| durable.contains(drive)) {
            serving.retain(|drive| durable.contains(drive));
        }
        let (full, roomy): (Vec<_>, Vec<_>) =
            serving.into_iter().partition(|&drive| !is_reserved && self.cluster.space().is_full(drive));
        match object.phase {
            Phase::Open if full.is_empty() => {}
            Phase::Open if self.will_evict(&full) => return Err(FsError::Wait),
            Phase::Open => {
                // If it was only placed, sealing drops it and the retry finds drives with room.
                self.seal_object(object.id)?;
                return Err(self.txn.commit_then_retry());
            }
            Phase::Sealing | Phase::Sealed => {
                if !full.is_empty() {
                    self.make_room(&object, &full, &roomy)?;
                }
                self.reopen(&object, roomy)?;
            }
        }
        Ok(object.id)
    }

    fn will_evict(&self, drives: &[DriveId]) -> bool {
        drives.iter().all(|&drive| self.cluster.space().has_evictable(drive))
    }

    /// Succeeds if the writer of a sealed object with replicas on `full` drives is to go on with the `roomy` ones.
    fn make_room(&mut self, object: &Object, full: &[DriveId], roomy: &[DriveId]) -> Result<(), FsError> {
        let copies_wanted = if object.is_undrained { 1 } else { object.wanted.copies as usize };
        if roomy.len() >= copies_wanted {
            return Ok(());
        } else if self.will_evict(full) {
            return Err(FsError::Wait);
        }
        let bytes = object.copy_bytes_max();
        match self.cluster.placer().place(&object.wanted, roomy, object.spot(), bytes) {
            Ok(drive) if self.cluster.space().has_room_for(drive, bytes) => Err(self.hurry(object.id)),
            _ if self.cluster.is_unsure() => Err(FsError::Wait),
            _ if roomy.len() >= object.wanted.min_copies as usize => Ok(()),
            Err(FsError::Wait) if self.cluster.space().has_any_evictable() => Err(FsError::Wait),
            _ => Err(FsError::NoSpace),
        }
    }

    /// Gives a sealed object a chain of those of `serving` that can form one. The mover replaces the other replicas.
    fn reopen(&mut self, object: &Object, serving: Vec<DriveId>) -> Result<(), FsError> {
        let (id, cluster) = (object.id, &self.cluster);
        let may_yet_count = |drive: &DriveId| {
            !serving.contains(drive)
                && !cluster.liveness(*drive).is_gone()
                && !cluster.space().is_full(*drive)
        };
        if object.durable_drives().iter().any(may_yet_count) {
            return Err(FsError::Wait);
        }
        let (chain, divergent) = (
            cluster.placer().chain_among(serving, object.wanted.copies),
            object.drives(ReplicaState::Divergent),
        );
        let is_short = !object.is_undrained && chain.len() < object.wanted.min_copies as usize;
        let partner = |of: &[DriveId]| {
            cluster.placer().place(&object.wanted, of, object.spot(), object.allocated_bytes)
        };
        if is_short && let Err(error) = partner(&chain) {
            // The current replica may be on a node that reaches no other.
            let better = divergent
                .into_iter()
                .find(|&drive| chain.len() == 1 && cluster.takes_data(drive) && partner(&[drive]).is_ok())
                .ok_or(error)?;
            self.update(id, |it| it.promote(better))?;
            return Err(self.txn.commit_then_retry());
        }
        if is_short || divergent.iter().any(|&drive| cluster.serves(drive)) {
            return Err(self.hurry(id));
        }
        let is_open = self.update(id, |it| {
            renew_policy_request(it.object);
            it.reopen(&chain)
        })?;
        let (claims, now) = (&self.ongoing.claims, self.txn.now());
        self.txn.on_commit(
            move || if is_open { claims.note_writer_came(id) } else { claims.await_writer(id, now) },
        );
        if is_open { Ok(()) } else { Err(self.txn.commit_then_retry()) }
    }

    pub(super) fn choose_chain(
        &self,
        inode: &Inode,
        index: SegmentIndex,
        client: Option<IpAddr>,
    ) -> Result<Chain, FsError> {
        let (range, wanted, placer) =
            (inode.file()?.stripe.range(index), &inode.file()?.placement, self.cluster.placer());
        let (spot, bytes) = ((inode.id, index), range.end - range.start);
        let local = client
            .filter(|_| wanted.writes_locally)
            .and_then(|writer| placer.place_locally(writer, spot, bytes));
        let drives = match local {
            Some(drive) => vec![drive],
            None => placer.place_chain(Vec::new(), wanted, spot, bytes)?,
        };
        Ok(Chain { drives, is_local: local.is_some(), bytes })
    }

    fn place_segment(
        &mut self,
        file: FileId,
        index: SegmentIndex,
        client: Option<IpAddr>,
    ) -> Result<ObjectId, FsError> {
        let inode = self.txn.inode(file)?;
        let Chain { drives, is_local, bytes } = self.choose_chain(&inode, index, client)?;
        if is_local {
            self.cluster.space().promise_at_once(drives[0], bytes);
        }
        let replicas = drives.into_iter().map(|drive| Replica::new(drive, ReplicaState::Current)).collect();
        let object = Object { is_undrained: is_local, replicas, ..self.new_object(&inode, index)? };
        let id = object.id;
        self.attach(file, index, object).map(|()| id)
    }

    /// Places the next segments, at the file's end and behind a segment in use. Elsewhere the writer is not sequential.
    fn place_ahead(
        &mut self,
        file: FileId,
        index: SegmentIndex,
        client: Option<IpAddr>,
    ) -> Result<(), FsError> {
        let inode = self.txn.inode(file)?;
        let body = inode.file()?;
        let limit = body.stripe.segment_at(FILE_SIZE_MAX).0.min(index.0 + SEGMENTS_AHEAD);
        let Some(previous) = index.0.checked_sub(1).filter(|_| body.segment_limit == index.0 + 1) else {
            return Ok(());
        };
        if segment(self.txn, &inode, SegmentIndex(previous))?.is_some() {
            for ahead in index.0 + 1..limit {
                match self.place_segment(file, SegmentIndex(ahead), client) {
                    Err(FsError::Wait | FsError::NoSpace) => break,
                    placed => placed?,
                };
            }
        }
        Ok(())
    }
}
