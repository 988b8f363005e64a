//! The attributes that Linux asks for, and the few of them that this client reads.

use std::time::Duration;

use fanfs_xdr::nfs4::Attribute::*;
use fanfs_xdr::nfs4::{self, Attributes, Bitmap, FileType, LayoutType, ShareAccess};
use fanfs_xdr::{Decoder, Xdr};

use super::Error;
use super::compound::IO_BYTES_MAX;

const LAYOUT_TYPES_MAX: usize = 16;

/// The attributes that are asked for after a write or a close.
pub const CONSISTENCY: Bitmap = Bitmap::of(&[Change, Size, SpaceUsed, TimeMetadata, TimeModify]);
/// The attributes that stat(2) shows.
pub const STAT: Bitmap = CONSISTENCY.union(Bitmap::of(&[
    Type,
    Fsid,
    FileId,
    Mode,
    NumLinks,
    Owner,
    OwnerGroup,
    RawDev,
    TimeAccess,
    MountedOnFileId,
]));
pub const ENTRY: Bitmap = STAT.union(Bitmap::of(&[ReadDirError, FileHandle]));
pub const VOLUME: Bitmap = Bitmap::of(&[LeaseTime, MaxRead, MaxWrite, FsLayoutTypes]);
/// The bit of `open_arguments` by which a server offers a delegation in place of an open (RFC 9754 section 3.1).
const XOR_DELEGATION: Bitmap = Bitmap::from_bits(1 << 21);

pub fn mode(mode: u32) -> Attributes {
    Attributes { mask: Bitmap::of(&[Mode]), values: mode.to_bytes() }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    pub kind: FileType,
    pub size: u64,
}

impl Stat {
    /// Decodes an answer to [`STAT`] or [`ENTRY`].
    pub(super) fn decode(attributes: Attributes) -> Result<Self, Error> {
        if !attributes.mask.attributes().take(3).eq([Type, Change, Size]) {
            return Err(Error::Protocol("a file's attributes lack its type, change or size"));
        }
        let mut values = Decoder::new(attributes.values);
        let (kind, _change, size) = (values.get()?, values.get::<u64>()?, values.get()?);
        Ok(Self { kind, size })
    }
}

/// Gives the flags that Linux 6.12 adds to an OPEN, from an answer to a GETATTR of `open_arguments`.
pub fn open_wants(Attributes { mask, values }: Attributes) -> Result<ShareAccess, Error> {
    let is_offered = mask.contains(OpenArguments)
        && XOR_DELEGATION.is_subset(nfs4::OpenArguments::from_bytes(values)?.share_access_want);
    Ok(if is_offered { ShareAccess::WANT_OPEN_XOR_DELEGATION } else { ShareAccess::empty() })
}

pub struct Volume {
    pub lease: Duration,
    pub read_bytes_max: u32,
    pub write_bytes_max: u32,
    pub has_flexible_files: bool,
}

impl Volume {
    /// Decodes an answer to [`VOLUME`].
    pub fn decode(Attributes { mask, values }: Attributes) -> Result<Self, Error> {
        if !mask.contains(LeaseTime) || !mask.is_subset(VOLUME) {
            return Err(Error::Protocol("the file system's attributes are not those asked for"));
        }
        let mut values = Decoder::new(values);
        let lease = Duration::from_secs(values.get::<u32>()?.max(1).into());
        let mut limit = |attribute| {
            let limit = if mask.contains(attribute) { values.get()? } else { u64::MAX };
            Ok::<_, Error>(limit.clamp(1, IO_BYTES_MAX.into()) as u32)
        };
        let (read_bytes_max, write_bytes_max) = (limit(MaxRead)?, limit(MaxWrite)?);
        let has_flexible_files =
            mask.contains(FsLayoutTypes) && values.list(LAYOUT_TYPES_MAX)?.contains(&LayoutType::FLEX_FILES);
        Ok(Self { lease, read_bytes_max, write_bytes_max, has_flexible_files })
    }
}
