//! Making a range of one file equal to a range of another, for CLONE and COPY alike.
//!
//! The range is taken in pieces that lie within one segment of each file. A piece that begins both
//! segments and covers both objects is shared. Any other is pulled by the target's data server, or
//! punched if it is a hole.

use fanfs_control::{PULL_BYTES_MAX, Sought};
use fanfs_layout::{DataHandle, FileId, SegmentIndex};

use super::holes::{SEGMENTS_PER_STEP, note_written};
use super::{Access, Phase, Segment};
use crate::MetadataServer;
use crate::cluster::Fence;
use crate::core::Core;
use crate::error::FsError;

/// The ranges lie within the source and below the largest size, and do not overlap.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub source: FileId,
    pub source_offset: u64,
    pub target: FileId,
    pub target_offset: u64,
    pub length: u64,
    pub as_root: bool,
}

impl Transfer {
    fn after(self, bytes: u64) -> Self {
        Self {
            source_offset: self.source_offset + bytes,
            target_offset: self.target_offset + bytes,
            length: self.length - bytes,
            ..self
        }
    }
}

/// The first piece of a transfer.
struct Piece {
    length: u64,
    source: Option<Segment>,
    /// How much of the source's object lies before the piece.
    skipped: u64,
    target: Option<Segment>,
    target_index: SegmentIndex,
    begins_target: bool,
    fills_target: bool,
}

impl Piece {
    /// As far as is known. The lengths of unsealed objects may yet turn out larger.
    fn lines_up(&self) -> bool {
        let covers =
            |segment: &Option<Segment>| segment.as_ref().is_none_or(|it| it.object.length <= self.length);
        self.skipped == 0 && self.begins_target && covers(&self.source) && covers(&self.target)
    }
}

impl Core {
    fn piece(&mut self, transfer: Transfer) -> Result<Piece, FsError> {
        let mut locate = |file, offset| {
            let inode = self.tables.inode(file)?;
            let stripe = inode.file()?.stripe;
            let index = stripe.segment_at(offset);
            Ok::<_, FsError>((index, stripe.range(index), self.tables.segment(&inode, index)?))
        };
        let Transfer { source_offset, target_offset, .. } = transfer;
        let (_, from, source) = locate(transfer.source, source_offset)?;
        let (target_index, to, target) = locate(transfer.target, target_offset)?;
        let length = transfer.length.min(from.end - source_offset).min(to.end - target_offset);
        Ok(Piece {
            length,
            source,
            skipped: source_offset - from.start,
            target,
            target_index,
            begins_target: target_offset == to.start,
            fills_target: length == to.end - to.start,
        })
    }

    /// Whether the segment's object is final. If not, it is on its way there.
    fn settle(&mut self, segment: Option<Segment>) -> Result<bool, FsError> {
        let Some(Segment { object, .. }) = segment.filter(|segment| !segment.object.is_sealed()) else {
            return Ok(true);
        };
        match object.phase {
            Phase::Open => drop(self.seal_object(object)?),
            Phase::Sealing | Phase::Sealed => self.recover(object).or_else(FsError::unless_wait)?,
        }
        Ok(false)
    }

    /// Shares the first pieces as far as they line up, and says how many bytes that covers.
    fn share_pieces(&mut self, transfer: Transfer) -> Result<(u64, Vec<Fence>), FsError> {
        let (mut length, mut is_settled, mut outgrows) = (0, true, false);
        for _ in 0..SEGMENTS_PER_STEP {
            let piece = (length < transfer.length).then(|| self.piece(transfer.after(length))).transpose()?;
            let Some(piece) = piece.filter(Piece::lines_up) else { break };
            is_settled &= self.settle(piece.source)?;
            // Someone may be writing beyond the piece, and those bytes must stay.
            is_settled &= piece.fills_target || self.settle(piece.target)?;
            outgrows |= piece.target_index != SegmentIndex::FIRST;
            length += piece.length;
        }
        if length == 0 {
            return Ok((0, Vec::new()));
        }
        if outgrows {
            let mut inode = self.tables.inode(transfer.target)?;
            self.outgrow(&mut inode)?;
        }
        if !is_settled {
            return Err(FsError::Wait);
        }
        self.tables.check_room()?;
        let (mut rest, mut fences) = (Transfer { length, ..transfer }, Vec::new());
        while rest.length > 0 {
            let piece = self.piece(rest)?;
            fences.extend(self.share_piece(rest, &piece)?);
            rest = rest.after(piece.length);
        }
        let mut inode = self.tables.inode(transfer.target)?;
        self.note_file_changed(&mut inode)?;
        self.tables.put_inode(&inode);
        Ok((length, fences))
    }

    fn share_piece(&mut self, transfer: Transfer, piece: &Piece) -> Result<Vec<Fence>, FsError> {
        let (mut inode, mut fences) = (self.tables.inode(transfer.target)?, Vec::new());
        // Even if it is the source's object, that has another reference.
        if let Some(old) = &piece.target {
            fences = self.let_go(&mut inode, old)?;
        }
        if let Some(source) = &piece.source {
            let mut object = self.tables.referenced_object(source.object.id)?;
            self.attach(&mut inode, piece.target_index, &mut object)?;
        }
        let body = inode.file_mut()?;
        body.size = body.size.max(transfer.target_offset + piece.length);
        note_written(&mut inode, transfer.as_root);
        self.tables.put_inode(&inode);
        Ok(fences)
    }

    /// A hole at the end of a transfer has lengthened no object.
    fn extend_to(&mut self, file: FileId, size: u64, as_root: bool) -> Result<(), FsError> {
        let mut inode = self.tables.inode(file)?;
        if size > inode.size() {
            self.resize(&mut inode, size)?;
            note_written(&mut inode, as_root);
            self.tables.put_inode(&inode);
        }
        Ok(())
    }
}

/// What one step of a transfer has done.
struct Step {
    length: u64,
    pulled_bytes: u64,
}

impl MetadataServer {
    /// Returns how many bytes are done and stable. That is all of them, unless `pulled_bytes_max` ends
    /// it early. Both files must have just been refreshed.
    pub async fn transfer(&self, transfer: Transfer, pulled_bytes_max: u64) -> Result<u64, FsError> {
        let (mut done, mut pulled_bytes) = (0, 0);
        while done < transfer.length && pulled_bytes < pulled_bytes_max {
            let step = self.insist_on_room(|| self.step(transfer.after(done))).await?;
            done += step.length;
            pulled_bytes += step.pulled_bytes;
        }
        if done > 0 {
            let Transfer { target, target_offset, as_root, .. } = transfer;
            self.refresh(target).await?;
            self.durably(|core| core.extend_to(target, target_offset + done, as_root)).await?;
        }
        Ok(done)
    }

    async fn step(&self, transfer: Transfer) -> Result<Step, FsError> {
        let Transfer { source, source_offset, target, target_offset, as_root, .. } = transfer;
        let (length, fences) = self.durably(|core| core.share_pieces(transfer)).await?;
        if length > 0 {
            self.wait_for(&fences).await;
            return Ok(Step { length, pulled_bytes: 0 });
        }
        let piece = self.transact(|core| core.piece(transfer)).0?;
        // Bytes beyond the length last heard were written after this operation began.
        let stored =
            piece.source.as_ref().map_or(0, |segment| segment.object.length.saturating_sub(piece.skipped));
        // Asked even if nothing is stored: a lost object must not pass for a hole.
        let data = match piece.source {
            Some(_) => {
                self.seek_in_segment(source, source_offset, Sought::Data).await?.filter(|_| stored > 0)
            }
            None => None,
        };
        if data != Some(source_offset) {
            let length = data.map_or(piece.length, |data| piece.length.min(data - source_offset));
            self.deallocate(target, target_offset..target_offset + length, as_root).await?;
            return Ok(Step { length, pulled_bytes: 0 });
        }
        // The target first: if the two are one segment, opening it can change its object.
        let (to, from) = self
            .durably(|core| {
                let to = core.grant_at(target, target_offset, Access::write(as_root))?;
                Ok((to, core.grant_at(source, source_offset, Access::READ)?))
            })
            .await?;
        from.first().handle.object.ok_or(FsError::Wait)?;
        let length = piece.length.min(stored).min(PULL_BYTES_MAX);
        let pull = |target: DataHandle| {
            let local = from.routes().iter().find(|route| route.handle.drive == target.drive);
            self.pull((target, target_offset), (local.unwrap_or(&from.first()).handle, source_offset), length)
        };
        // The next grant knows whether there is room elsewhere.
        self.on_every_copy(&to, pull)
            .await
            .map_err(|error| if error == FsError::NoSpace { FsError::Wait } else { error })?;
        Ok(Step { length, pulled_bytes: length })
    }
}
