//! The journal file's shape, and the checksummed frames in it.
//!
//! The file is a ring, then two snapshot areas. A frame fills whole blocks, so that a torn write cannot
//! harm an earlier frame. It names its position in an endless log, which tells it from an earlier lap's.

use bytes::{Buf, BufMut, Bytes};
use fanfs_xdr::{Decoder, Encoder, XdrError};
use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::record::{PLAIN_RECORD_BYTES_MAX, Record};

pub const BLOCK_BYTES: u64 = 4096;
pub const HEADER_BYTES: usize = 32;
const CHECKSUM_BYTES: usize = 8;
static PADDING: [u8; BLOCK_BYTES as usize] = [0; BLOCK_BYTES as usize];

const FILE_BYTES_MIN: u64 = 16 * BLOCK_BYTES;
const FILE_BYTES_MAX: u64 = 1 << 30;

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    file_bytes: u64,
    pub framing: Framing,
}

/// Makes and checks frames. The checksums have a key that clients do not know, so that their data is never a frame.
#[derive(Clone, Copy, Debug)]
pub struct Framing {
    seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    First,
    Second,
}

impl Area {
    pub fn other(self) -> Self {
        if self == Self::First { Self::Second } else { Self::First }
    }
}

/// A place in the log. A frame has its own; a snapshot has the one from which replay goes on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    /// The position in bytes.
    pub position: u64,
    /// How many records come before.
    pub sequence: u64,
}

pub struct Header {
    checksum: u64,
    pub mark: Mark,
    body_bytes: u64,
}

impl Header {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut bytes = bytes.get(..HEADER_BYTES)?;
        let header = Self {
            checksum: bytes.get_u64(),
            mark: Mark { position: bytes.get_u64(), sequence: bytes.get_u64() },
            body_bytes: bytes.get_u64(),
        };
        (header.body_bytes <= FILE_BYTES_MAX).then_some(header)
    }

    pub fn frame_bytes(&self) -> u64 {
        frame_bytes(self.body_bytes)
    }
}

pub fn frame_bytes(body_bytes: u64) -> u64 {
    (HEADER_BYTES as u64 + body_bytes).next_multiple_of(BLOCK_BYTES)
}

impl Shape {
    pub fn new(file_bytes: u64, key: &[u8]) -> Option<Self> {
        ((FILE_BYTES_MIN..=FILE_BYTES_MAX).contains(&file_bytes)
            && file_bytes.is_multiple_of(4 * BLOCK_BYTES))
        .then(|| Self { file_bytes, framing: Framing::new(key) })
    }

    pub fn file_bytes(self) -> u64 {
        self.file_bytes
    }

    pub fn ring_bytes(self) -> u64 {
        self.file_bytes / 2
    }

    pub fn area_bytes(self) -> u64 {
        self.file_bytes / 4
    }

    pub fn area_offset(self, area: Area) -> u64 {
        self.ring_bytes() + area as u64 * self.area_bytes()
    }

    pub fn snapshot_records_max(self) -> usize {
        ((self.area_bytes() - HEADER_BYTES as u64) / PLAIN_RECORD_BYTES_MAX) as usize
    }
}

impl Framing {
    pub fn new(key: &[u8]) -> Self {
        Self { seed: xxh3_64_with_seed(key, 0) }
    }

    /// Makes a frame. Clients' data stays in the buffers that it arrived in.
    pub fn frame(self, mark: Mark, body: Encoder) -> Vec<Bytes> {
        let body_bytes = body.len();
        let mut header = vec![0; CHECKSUM_BYTES];
        header.put_u64(mark.position);
        header.put_u64(mark.sequence);
        header.put_u64(body_bytes as u64);
        let mut chunks: Vec<Bytes> = body.into_chunks().collect();
        let mut checksum = Xxh3::with_seed(self.seed);
        checksum.update(&header[CHECKSUM_BYTES..]);
        for chunk in chunks.iter() {
            checksum.update(chunk);
        }
        header[..CHECKSUM_BYTES].copy_from_slice(&checksum.digest().to_be_bytes());
        chunks.insert(0, header.into());
        let padding = frame_bytes(body_bytes as u64) as usize - HEADER_BYTES - body_bytes;
        chunks.push(Bytes::from_static(&PADDING[..padding]));
        chunks
    }

    /// The body of `frame`, or `None` unless that is whole.
    pub fn body(self, frame: &Bytes) -> Option<Bytes> {
        let header = Header::parse(frame)?;
        let end = HEADER_BYTES + header.body_bytes as usize;
        let checksum = xxh3_64_with_seed(frame.get(CHECKSUM_BYTES..end)?, self.seed);
        (checksum == header.checksum).then(|| frame.slice(HEADER_BYTES..end))
    }
}

pub fn records(body: Bytes) -> Result<Vec<Record>, XdrError> {
    let mut input = Decoder::new(body);
    std::iter::from_fn(|| (input.remaining() > 0).then(|| input.get())).collect()
}
