//! Opening a segment for writing: placing a new object, or giving a sealed one a chain again.

use std::net::IpAddr;

use fanfs_layout::{DriveId, Epoch, FILE_SIZE_MAX, SegmentIndex};
use fanfs_xdr::List;

use super::{Object, Phase, Replica, Segment, Standing};
use crate::cluster::Reach;
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::Inode;

/// How many segments a sequential writer gets placed in one commit.
const SEGMENTS_AHEAD: u32 = 4;

impl Core {
    /// The segment's object, open and with its whole chain serving.
    pub(super) fn open_segment(
        &mut self,
        inode: &mut Inode,
        index: SegmentIndex,
        segment: Option<Segment>,
        client: Option<IpAddr>,
        is_reserved: bool,
    ) -> Result<Object, FsError> {
        self.tables.check_not_paused(inode)?;
        if index != SegmentIndex::FIRST {
            self.outgrow(inode)?;
        }
        let Some(Segment { object, .. }) = segment else {
            self.tables.check_room()?;
            let placed = self.place_segment(inode, index, client)?;
            self.place_ahead(inode, index, client)?;
            self.tables.put_inode(inode);
            return Ok(placed);
        };
        let object = self.own(inode, Segment { index, object })?;
        let mut serving = self.serving_copies(&object);
        if serving.is_empty() || object.phase == Phase::Open && serving.len() < object.replicas.len() {
            return self.recover(object);
        }
        if self.mover.hurry_if_busy(object.id) {
            return Err(FsError::Wait);
        }
        let durable = object.durable_drives();
        if serving.iter().any(|drive| durable.contains(drive)) {
            serving.retain(|drive| durable.contains(drive));
        }
        let is_full = |drive: &DriveId| !is_reserved && self.cluster.is_full(*drive);
        let (full, roomy): (Vec<_>, Vec<_>) = serving.into_iter().partition(is_full);
        match object.phase {
            Phase::Open if full.is_empty() => Ok(object),
            Phase::Open if self.will_evict(&full) => Err(FsError::Wait),
            // If it was only placed, sealing drops it and the retry finds drives with room.
            Phase::Open => self.seal_object(object).and(Err(FsError::Wait)),
            Phase::Sealing | Phase::Sealed => {
                if !full.is_empty() {
                    self.make_room(&object, &full, &roomy)?;
                }
                self.reopen(inode, object, roomy)
            }
        }
    }

    fn will_evict(&self, drives: &[DriveId]) -> bool {
        drives.iter().all(|&drive| self.cluster.has_evictable(drive))
    }

    /// For a sealed object with copies on `full` drives. It succeeds if the writer is to go on with the `roomy` ones.
    fn make_room(&mut self, object: &Object, full: &[DriveId], roomy: &[DriveId]) -> Result<(), FsError> {
        let copies_wanted = if object.is_undrained { 1 } else { object.wanted.copies as usize };
        if roomy.len() >= copies_wanted {
            return Ok(());
        } else if self.will_evict(full) {
            return Err(FsError::Wait);
        }
        let bytes = object.copy_bytes_max();
        match self.cluster.place((&object.wanted, roomy), object.spot(), bytes, self.now) {
            Ok(drive) if self.cluster.has_room_for(drive, bytes) => {
                self.mover.hurry(object.id);
                Err(FsError::Wait)
            }
            _ if self.cluster.is_unsure(self.now) => Err(FsError::Wait),
            _ if roomy.len() >= object.wanted.min_copies as usize => Ok(()),
            Err(FsError::Wait) if self.cluster.has_any_evictable(self.now) => Err(FsError::Wait),
            _ => Err(FsError::NoSpace),
        }
    }

    /// Copies that cannot take part would go stale, so they are dropped, and the mover makes new ones.
    fn reopen(
        &mut self,
        inode: &mut Inode,
        mut object: Object,
        serving: Vec<DriveId>,
    ) -> Result<Object, FsError> {
        let reach = |replica: &Replica| self.cluster.reach(replica.drive, self.now);
        let may_yet_count = |replica: &Replica| {
            replica.standing == Standing::Current
                && replica.is_durable()
                && !serving.contains(&replica.drive)
                && !reach(replica).is_gone()
                && !self.cluster.is_full(replica.drive)
        };
        if object.replicas.iter().any(may_yet_count) {
            return Err(FsError::Wait);
        }
        let chain = self.cluster.chain_among(serving, object.wanted.copies, self.now);
        let is_short = !object.is_undrained && chain.len() < object.wanted.min_copies as usize;
        let partner = |of: &[DriveId]| {
            self.cluster.place((&object.wanted, of), object.spot(), object.allocated_bytes, self.now)
        };
        if is_short && let Err(error) = partner(&chain) {
            // The current copy may be on a node that reaches no other.
            let is_better =
                |&spare: &DriveId| self.cluster.takes_data(spare, self.now) && partner(&[spare]).is_ok();
            let spare =
                object.drives(Standing::Spare).into_iter().find(is_better).filter(|_| chain.len() == 1);
            return spare.map_or(Err(error), |spare| self.promote(object, spare).and(Err(FsError::Wait)));
        }
        if is_short
            || object.replicas.iter().any(|it| it.standing == Standing::Spare && reach(it) == Reach::Serving)
        {
            self.mover.hurry(object.id);
            return Err(FsError::Wait);
        }
        let others = object.drives_where(|replica| !chain.contains(&replica.drive));
        self.drop_copies(&mut object, &others);
        object.replicas.0.iter_mut().for_each(|replica| replica.cached = None);
        object.renew_policy_wish();
        if let Err(wait) = self.await_fences(&object.fences) {
            self.mover.await_writer(object.id, self.now);
            return self.put_object(&mut object).and(Err(wait));
        }
        self.mover.note_writer_came(object.id);
        (object.phase, object.fences) = (Phase::Open, List::default());
        self.put_owned(inode, &mut object)?;
        self.tables.put_inode(inode);
        Ok(object)
    }

    /// Without copies or references yet.
    pub(super) fn new_object(&mut self, inode: &Inode, index: SegmentIndex) -> Result<Object, FsError> {
        let mut object = Object {
            id: self.tables.new_object_id()?,
            home: inode.home(index)?,
            references: 0,
            was_shared: false,
            phase: Phase::Open,
            epoch: Epoch::default(),
            length: 0,
            allocated_bytes: 0,
            reserved_length: 0,
            digest: None,
            wanted: inode.file()?.placement.clone(),
            remote: None,
            wishes: List::default(),
            is_undrained: false,
            replicas: List::default(),
            fences: List::default(),
            rank: None,
        };
        object.renew_policy_wish();
        Ok(object)
    }

    fn place_segment(
        &mut self,
        inode: &mut Inode,
        index: SegmentIndex,
        client: Option<IpAddr>,
    ) -> Result<Object, FsError> {
        let (range, wanted) = (inode.file()?.stripe.range(index), &inode.file()?.placement);
        let (spot, bytes) = ((inode.id, index), range.end - range.start);
        let writer = client.filter(|_| wanted.writes_locally);
        let local = writer.and_then(|writer| self.cluster.place_locally(writer, spot, bytes, self.now));
        let chain = match local {
            Some(drive) => vec![drive],
            None => self.cluster.place_chain(Vec::new(), wanted, spot, bytes, self.now)?,
        };
        let mut object = Object { is_undrained: local.is_some(), ..self.new_object(inode, index)? };
        object.replicas = chain.into_iter().map(|drive| Replica::new(drive, Standing::Current)).collect();
        self.attach(inode, index, &mut object).map(|()| object)
    }

    /// Only at the file's end and behind a segment in use: elsewhere the writer is not sequential.
    fn place_ahead(
        &mut self,
        inode: &mut Inode,
        index: SegmentIndex,
        client: Option<IpAddr>,
    ) -> Result<(), FsError> {
        let body = inode.file()?;
        let limit = body.stripe.segment_at(FILE_SIZE_MAX).0.min(index.0 + SEGMENTS_AHEAD);
        let Some(previous) = index.0.checked_sub(1).filter(|_| body.segment_limit == index.0 + 1) else {
            return Ok(());
        };
        if self.tables.segment(inode, SegmentIndex(previous))?.is_some() {
            for ahead in index.0 + 1..limit {
                match self.place_segment(inode, SegmentIndex(ahead), client) {
                    // A wait would keep the segments so far without their inode.
                    Err(FsError::Wait | FsError::NoSpace) => break,
                    placed => placed.map(drop)?,
                }
            }
        }
        Ok(())
    }
}
