//! Making a range of one file equal to a range of another, for CLONE and COPY alike.
//!
//! The range is taken in pieces that lie within one segment of each file. A piece that begins both
//! segments and covers both objects is shared. Any other is pulled by the target's data server, or
//! punched if it is a hole.

use std::fmt::Debug;

use fanfs_layout::{FileId, SegmentIndex};

use super::Objects;
use super::resize::{SEGMENTS_PER_STEP, note_written};
use super::segments::{Segment, segment, segments_in};
use crate::error::FsError;
use crate::schema::{Fence, Object, Phase, SEGMENTS};
use crate::txn::Txn;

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
    pub fn after(self, bytes: u64) -> Self {
        Self {
            source_offset: self.source_offset + bytes,
            target_offset: self.target_offset + bytes,
            length: self.length - bytes,
            ..self
        }
    }
}

/// The first piece of a transfer.
pub struct Piece {
    pub length: u64,
    pub source: Option<Segment>,
    /// How much of the source's object lies before the piece.
    pub skipped: u64,
    target: Option<Segment>,
    target_index: SegmentIndex,
    begins_target: bool,
    fills_target: bool,
}

impl Piece {
    /// Says whether the piece can be shared, as far as is known. The lengths of unsealed objects may yet turn out larger.
    fn lines_up(&self) -> bool {
        let covers =
            |segment: &Option<Segment>| segment.as_ref().is_none_or(|it| it.object.length <= self.length);
        self.skipped == 0 && self.begins_target && covers(&self.source) && covers(&self.target)
    }
}

impl Piece {
    pub fn first_of(txn: &mut Txn, transfer: Transfer) -> Result<Self, FsError> {
        let mut locate = |file, offset| {
            let inode = txn.inode(file)?;
            let stripe = inode.file()?.stripe;
            let index = stripe.segment_at(offset);
            Ok::<_, FsError>((index, stripe.range(index), segment(txn, &inode, index)?))
        };
        let Transfer { source_offset, target_offset, .. } = transfer;
        let (_, from, source) = locate(transfer.source, source_offset)?;
        let (target_index, to, target) = locate(transfer.target, target_offset)?;
        let length = transfer.length.min(from.end - source_offset).min(to.end - target_offset);
        Ok(Self {
            length,
            source,
            skipped: source_offset - from.start,
            target,
            target_index,
            begins_target: target_offset == to.start,
            fills_target: length == to.end - to.start,
        })
    }
}

impl Objects<'_, '_> {
    /// Says whether the segment's object is final. If not, it is on its way there.
    fn make_final(&mut self, segment: Option<Segment>) -> Result<bool, FsError> {
        let Some(Segment { object, .. }) = segment.filter(|segment| !segment.object.is_sealed()) else {
            return Ok(true);
        };
        if object.phase == Phase::Open {
            self.seal_object(object.id)?;
        } else {
            self.recover(object.id).or_else(FsError::unless_wait)?;
        }
        Ok(false)
    }

    /// Shares the first pieces as far as they line up, and says how many bytes that covers.
    pub fn share_pieces(&mut self, transfer: Transfer) -> Result<(u64, Vec<Fence>), FsError> {
        for (file, offset) in
            [(transfer.target, transfer.target_offset), (transfer.source, transfer.source_offset)]
        {
            let inode = self.txn.inode(file)?;
            let first = inode.file()?.stripe.segment_at(offset).0;
            let count = (inode.file()?.stripe.segment_at(offset + transfer.length).0 - first + 1)
                .min(SEGMENTS_PER_STEP as u32);
            self.txn.preload((first..first + count).map(|index| SEGMENTS.at((file, SegmentIndex(index)))))?;
            segments_in(self.txn, &inode, first..first + count, usize::MAX)?;
        }
        let (mut length, mut are_final, mut passes_first) = (0, true, false);
        for _ in 0..SEGMENTS_PER_STEP {
            let piece = (length < transfer.length)
                .then(|| Piece::first_of(self.txn, transfer.after(length)))
                .transpose()?;
            let Some(piece) = piece.filter(Piece::lines_up) else { break };
            are_final &= self.make_final(piece.source)?;
            // Someone may be writing beyond the piece, and those bytes must stay.
            are_final &= piece.fills_target || self.make_final(piece.target)?;
            passes_first |= piece.target_index != SegmentIndex::FIRST;
            length += piece.length;
        }
        if length == 0 {
            return Ok((0, Vec::new()));
        }
        if passes_first {
            self.mark_first_not_last(transfer.target)?;
        }
        if !are_final {
            return Err(self.txn.commit_then_retry());
        }
        self.txn.check_room()?;
        let (mut rest, mut fences) = (Transfer { length, ..transfer }, Vec::new());
        while rest.length > 0 {
            let piece = Piece::first_of(self.txn, rest)?;
            fences.extend(self.share_piece(rest, &piece)?);
            rest = rest.after(piece.length);
        }
        self.note_contents_set(transfer.target).map(|()| (length, fences))
    }

    fn share_piece(&mut self, transfer: Transfer, piece: &Piece) -> Result<Vec<Fence>, FsError> {
        let mut fences = Vec::new();
        // Even if it is the source's object, that has another reference.
        if let Some(old) = &piece.target {
            fences = self.let_go(transfer.target, old)?;
        }
        if let Some(source) = &piece.source {
            let object = Object::clone(&*self.for_update(source.object.id)?);
            self.attach(transfer.target, piece.target_index, object)?;
        }
        let inode = self.txn.inode_mut(transfer.target)?;
        inode.file_mut()?.size = inode.size().max(transfer.target_offset + piece.length);
        note_written(inode, transfer.as_root);
        Ok(fences)
    }
}
