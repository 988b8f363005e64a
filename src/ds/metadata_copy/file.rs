//! One copy of the metadata: a file of frames, each with one entry.
//!
//! A frame is written whole and synced before the next, and names its own offset. So only the last can be torn, and a
//! search from the end of the file finds where the copy ends without reading the rest.

use std::io;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use fanfs_control::{DriveUuid, EntriesReply, HeldCopy, LogEntry, LogPosition, Serial, StoredImage};
use fanfs_xdr::{Decoder, Encoder, List, Xdr, xdr_struct};

use crate::disk::{Disk, Durability, IfMissing};
use crate::journal::{BLOCK_BYTES, Framing, HEADER_BYTES, Header, Mark};

/// The format of a frame's body, which is this number and a [`Body`].
const FORMAT: u32 = 1;
/// The least by which the file grows. Zeros are written ahead of small frames, so that their syncs need not allocate
/// blocks.
const GROWTH_BYTES_MIN: u64 = 64 << 10;
const GROWTH_BYTES_MAX: u64 = 1 << 20;
/// The space that a copy leaves free. It may use the drive's reserve, so that removals are copied when every drive is
/// full, but not all of it.
const SPARE_BYTES_MIN: u64 = 16 << 20;
/// The space that a new image leaves free. One that does not fit must not take the room of the copy that it is to
/// replace.
const IMAGE_SPARE_BYTES_MIN: u64 = 2 * SPARE_BYTES_MIN;
/// About how much one answer has, unless it is one larger frame.
const READ_BYTES: u64 = 2 << 20;

xdr_struct! {
    /// The body of a frame. The last frame's alone tells all that is to know about a copy.
    struct Body {
        previous_end: Option<LogPosition>,
        /// The copy's image, or `None` in the frames before that is complete.
        image: Option<StoredImage>,
        entry: LogEntry,
    }
}

#[derive(Clone, Copy)]
struct LastFrame {
    offset: u64,
    bytes: u64,
    end: LogPosition,
    image: Option<StoredImage>,
    previous_end: Option<LogPosition>,
}

pub struct CopyFile<D: Disk> {
    disk: D,
    file: D::File,
    id: Serial,
    framing: Framing,
    /// The length of the file, with the zeros after the last frame.
    length: u64,
    last: Option<LastFrame>,
    /// Whether a write has failed. The page cache then proves nothing about the disk, so the copy takes no more.
    is_broken: bool,
}

impl<D: Disk> CopyFile<D> {
    /// Opens a copy's file, and makes it if it is missing.
    pub async fn open(disk: &D, name: &str, drive: DriveUuid, id: Serial) -> anyhow::Result<Self> {
        let file = disk.open(name, IfMissing::Create).await?;
        // A killed server may have left its last frame in the page cache alone.
        disk.sync(&file).await?;
        let (length, framing) =
            (disk.status(&file)?.length, Framing::new(&[&drive.0[..], &id.to_bytes()].concat()));
        let mut copy = Self { disk: disk.clone(), file, id, framing, length, last: None, is_broken: false };
        for offset in (0..length.div_ceil(BLOCK_BYTES)).rev().map(|block| block * BLOCK_BYTES) {
            if let Some((body, bytes)) = copy.frame_at(offset).await? {
                let Body { previous_end, image, entry } = decode(body)?;
                copy.last = Some(LastFrame { offset, bytes, end: entry.end, image, previous_end });
                break;
            }
        }
        Ok(copy)
    }

    /// Describes the copy, or returns `None` unless it is whole.
    pub fn held(&self) -> Option<HeldCopy> {
        let LastFrame { end, previous_end, .. } = self.last.filter(|last| last.image.is_some())?;
        Some(HeldCopy { id: self.id, end, previous_end })
    }

    pub fn image(&self) -> Option<StoredImage> {
        self.last?.image
    }

    pub fn bytes(&self) -> u64 {
        self.last.map_or(0, |last| last.offset + last.bytes)
    }

    /// The body and the size of the frame that begins at `offset`, if it is intact.
    async fn frame_at(&self, offset: u64) -> io::Result<Option<(Bytes, u64)>> {
        let header = Header::parse(&self.disk.read(&self.file, offset, HEADER_BYTES).await?);
        let fits =
            |header: &Header| header.mark.position == offset && offset + header.frame_bytes() <= self.length;
        let Some(bytes) = header.filter(fits).map(|header| header.frame_bytes()) else { return Ok(None) };
        let frame = self.disk.read(&self.file, offset, bytes as usize).await?;
        Ok(self.framing.body(&frame.into()).map(|body| (body, bytes)))
    }

    /// Appends an entry, and returns once it is durable. See [`fanfs_control::AppendEntry`] for `after`.
    pub async fn append(&mut self, after: Option<LogPosition>, entry: &LogEntry) -> anyhow::Result<()> {
        ensure!(!self.is_broken, "an earlier write has failed");
        let (offset, previous_end) = match self.last {
            None if after.is_none() => (0, None),
            Some(last) if after == Some(last.end) => (self.bytes(), after.filter(|_| last.image.is_some())),
            Some(last) if after.is_some() && after == last.previous_end => (last.offset, after),
            _ => bail!("the copy does not end where the entry begins"),
        };
        let completed =
            StoredImage { bytes: offset + entry.changes.0.len() as u64, made_at: entry.written_at };
        let (image, mut body) = (self.image().or(entry.is_whole.then_some(completed)), Encoder::new());
        body.put(&FORMAT).put(&Body { previous_end, image, entry: entry.clone() });
        let mut chunks = self.framing.frame(Mark { position: offset, sequence: entry.end.commit.0 }, body);
        let bytes: u64 = chunks.iter().map(|chunk| chunk.len() as u64).sum();
        let mut length = self.length;
        if offset + bytes > length {
            let zeros = if bytes < GROWTH_BYTES_MIN {
                (offset / 4).clamp(GROWTH_BYTES_MIN, GROWTH_BYTES_MAX)
            } else {
                0
            };
            length = (offset + bytes + zeros).next_multiple_of(BLOCK_BYTES);
            let spare = if self.image().is_some() { SPARE_BYTES_MIN } else { IMAGE_SPARE_BYTES_MIN };
            ensure!(self.disk.space()?.available_bytes >= length - self.length + spare, "the drive is full");
            chunks.push(vec![0; (length - offset - bytes) as usize].into());
        }
        self.is_broken = true;
        self.disk.write(&self.file, offset, chunks, Durability::Synced).await?;
        ensure!(self.disk.status(&self.file)?.is_linked, "its file has been removed");
        let last = LastFrame { offset, bytes, end: entry.end, image, previous_end };
        self.length = length;
        self.last = Some(last);
        self.is_broken = false;
        Ok(())
    }

    pub async fn read(&self, offset: u64) -> EntriesReply {
        let (mut entries, mut next, total) = (Vec::new(), offset, self.bytes());
        while next < total {
            let read = async {
                let (body, bytes) = self.frame_at(next).await?.context("its checksum is wrong")?;
                anyhow::Ok((decode(body)?.entry, bytes))
            };
            match read.await {
                Ok((entry, bytes)) if entries.is_empty() || next + bytes - offset <= READ_BYTES => {
                    entries.push(entry);
                    next += bytes;
                }
                Err(cause) if entries.is_empty() => {
                    return EntriesReply::Damaged { reason: format!("at byte {next}, {cause:#}") };
                }
                _ => break,
            }
        }
        EntriesReply::Entries { entries: List(entries), next, total }
    }
}

fn decode(body: Bytes) -> anyhow::Result<Body> {
    let mut input = Decoder::new(body);
    let format: u32 = input.get()?;
    ensure!(
        format == FORMAT,
        "it has copy format {format}, and this fanfs reads format {FORMAT}; run a newer fanfs"
    );
    Ok(input.get()?)
}
