//! Reads a journal back, and tells a torn tail from damage.
//!
//! A frame is written only when the one before it is durable. So a bad frame with a good one anywhere
//! after it was once whole, and what it acknowledged is gone: the journal is refused, never shortened.

use std::io;

use bytes::Bytes;
use fanfs_xdr::XdrError;

use super::frame::{Area, BLOCK_BYTES, HEADER_BYTES, Header, Mark, Shape, records};
use super::record::Record;
use crate::disk::Disk;

/// The highest valid mark. No drive gets this far, and counting on from it cannot overflow.
const MARK_MAX: u64 = 1 << 62;

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error("it is {found} bytes long instead of {expected}")]
    WrongLength { found: u64, expected: u64 },
    #[error("neither of its snapshots is whole")]
    NoSnapshot,
    #[error("the frame at byte {offset} is damaged, and later ones show that it was once whole")]
    Damaged { offset: u64 },
    #[error("it has a record that cannot be understood: {0}")]
    BadRecord(#[from] XdrError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Where a journal goes on.
pub struct End {
    pub(super) snapshot: (Mark, Area),
    pub(super) next: Mark,
}

/// Reads every record that counts, in order, and changes nothing.
pub async fn load<D: Disk>(disk: &D, file: &D::File, shape: Shape) -> Result<(Vec<Record>, End), LoadError> {
    let (found, expected) = (disk.status(file)?.length, shape.file_bytes());
    if found != expected {
        return Err(LoadError::WrongLength { found, expected });
    }
    // A torn snapshot leaves the older one, and the ring still holds everything since that.
    let snapshots =
        [snapshot(disk, file, shape, Area::First).await?, snapshot(disk, file, shape, Area::Second).await?];
    let (start, area, body) =
        snapshots.into_iter().flatten().max_by_key(|(mark, ..)| *mark).ok_or(LoadError::NoSnapshot)?;
    let ring = Ring { shape, bytes: disk.read(file, 0, shape.ring_bytes() as usize).await?.into() };
    let damaged = |position| LoadError::Damaged { offset: position % shape.ring_bytes() };

    let mut all = records(body)?;
    let mut next = start;
    while let Some((header, body)) = ring.frame(next.position, |position| position == next.position) {
        // The snapshot covers records that were still waiting for their frame when it was taken.
        let known = next.sequence.checked_sub(header.mark.sequence).ok_or(damaged(next.position))?;
        let before = all.len();
        all.extend(records(body)?.into_iter().skip(known as usize));
        next.sequence += (all.len() - before) as u64;
        next.position += header.frame_bytes();
    }
    let mut blocks = (0..shape.ring_bytes()).step_by(BLOCK_BYTES as usize);
    if blocks.any(|offset| ring.frame(offset, |position| position > next.position).is_some()) {
        return Err(damaged(next.position));
    }
    Ok((all, End { snapshot: (start, area), next }))
}

async fn snapshot<D: Disk>(
    disk: &D,
    file: &D::File,
    shape: Shape,
    area: Area,
) -> io::Result<Option<(Mark, Area, Bytes)>> {
    let offset = shape.area_offset(area);
    let header = Header::parse(&disk.read(file, offset, HEADER_BYTES).await?).filter(|header| {
        header.frame_bytes() <= shape.area_bytes()
            && header.mark.position.is_multiple_of(BLOCK_BYTES)
            && header.mark.position.max(header.mark.sequence) < MARK_MAX
    });
    let Some(header) = header else { return Ok(None) };
    let frame = disk.read(file, offset, header.frame_bytes() as usize).await?;
    Ok(shape.framing.body(&frame.into()).map(|body| (header.mark, area, body)))
}

struct Ring {
    shape: Shape,
    bytes: Bytes,
}

impl Ring {
    /// The whole frame at `at`, if the position that it names is `wanted`.
    fn frame(&self, at: u64, wanted: impl Fn(u64) -> bool) -> Option<(Header, Bytes)> {
        let offset = (at % self.shape.ring_bytes()) as usize;
        let rest = self.bytes.get(offset..)?;
        let header = Header::parse(rest).filter(|header| {
            wanted(header.mark.position) && header.mark.position % self.shape.ring_bytes() == offset as u64
        })?;
        let frame = match (header.frame_bytes() as usize).checked_sub(rest.len()) {
            Some(wrapped @ 1..) => [rest, self.bytes.get(..wrapped)?].concat().into(),
            _ => self.bytes.slice(offset..),
        };
        Some((header, self.shape.framing.body(&frame)?))
    }
}
