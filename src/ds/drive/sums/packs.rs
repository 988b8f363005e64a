//! Where inline checksums are kept: neighbouring objects share a sparse file, so a small object needs no second one.
//!
//! Only a checkpoint writes here. Until then the table has an object's newest ones.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use fanfs_control::Sought;
use fanfs_layout::ObjectId;

use super::inline::{INLINE_SUMS_BYTES_MAX, InlineSums};
use crate::disk::{Disk, Durability, IfMissing};
use crate::drive::error::is_unreadable;
use crate::drive::identity::pack_name;
use crate::drive::open_files::OpenFiles;

pub const OBJECTS_PER_PACK: u64 = 1024;
const PAGE_BYTES: u64 = 4096;

/// An object and its encoded inline checksums, which are empty if the object was removed.
pub type Change = (ObjectId, Bytes);

pub fn pack_of(object: ObjectId) -> u64 {
    object.0 / OBJECTS_PER_PACK
}

fn offset_of(object: ObjectId) -> u64 {
    object.0 % OBJECTS_PER_PACK * INLINE_SUMS_BYTES_MAX as u64
}

fn is_blank(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

/// The encoded inline checksums that a read gave, or no bytes if their sector is blank or their pack is missing.
fn inline_sums_in(read: io::Result<Vec<u8>>) -> io::Result<Bytes> {
    match read {
        Ok(bytes) if !is_blank(&bytes) => Ok(bytes.into()),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(Bytes::new()),
    }
}

/// The objects that have sound inline checksums in `bytes`, which are a part of a pack from the sector of `first` on.
pub fn inline_sums_in_pack(first: ObjectId, bytes: &[u8]) -> impl Iterator<Item = (ObjectId, InlineSums)> {
    let sectors = bytes.chunks(INLINE_SUMS_BYTES_MAX).zip((first.0..=u64::MAX).map(ObjectId));
    sectors.filter_map(|(sector, object)| Some((object, InlineSums::decode(object, sector)?)))
}

pub struct Packs<D: Disk> {
    disk: D,
    files: OpenFiles<D>,
}

impl<D: Disk> Packs<D> {
    pub fn new(disk: D, open_max: usize) -> Self {
        Self { files: OpenFiles::new(disk.clone(), pack_name, open_max), disk }
    }

    pub async fn read(&self, object: ObjectId, if_missing: IfMissing) -> io::Result<Bytes> {
        self.read_run(object, 1, if_missing).await
    }

    /// Reads the sectors of `count` objects of one pack.
    pub async fn read_run(&self, first: ObjectId, count: u64, if_missing: IfMissing) -> io::Result<Bytes> {
        inline_sums_in(match self.files.get(pack_of(first), if_missing).await {
            Ok((_, length)) if length <= offset_of(first) => Ok(Vec::new()),
            Ok((file, _)) => {
                self.disk.read(&file, offset_of(first), count as usize * INLINE_SUMS_BYTES_MAX).await
            }
            Err(error) => Err(error),
        })
    }

    pub async fn read_medium(&self, object: ObjectId) -> io::Result<Bytes> {
        inline_sums_in(
            self.disk
                .read_medium(&pack_name(pack_of(object)), offset_of(object), INLINE_SUMS_BYTES_MAX)
                .await,
        )
    }

    /// Writes changes durably. They all belong to `pack`.
    pub async fn write(&self, pack: u64, changes: &[Change]) -> io::Result<()> {
        let only_removes = changes.iter().all(|(_, inline)| inline.is_empty());
        let if_missing = if only_removes { IfMissing::Fail } else { IfMissing::Create };
        let (file, _) = match self.files.get(pack, if_missing).await {
            Err(error) if only_removes && error.kind() == io::ErrorKind::NotFound => return Ok(()),
            file => file?,
        };
        let mut pages = BTreeMap::<u64, Vec<&Change>>::new();
        for change in changes {
            pages.entry(offset_of(change.0) / PAGE_BYTES).or_default().push(change);
        }
        for (page, changes) in pages {
            self.write_page(&file, page * PAGE_BYTES, &changes).await?;
        }
        // Before the removal, which a power cut may undo.
        self.disk.sync(&file).await?;
        if only_removes && self.disk.seek(&file, 0, Sought::Data).await?.is_none() {
            self.disk.remove(&pack_name(pack)).await?;
        }
        Ok(())
    }

    async fn write_page(&self, file: &D::File, start: u64, changes: &[&Change]) -> io::Result<()> {
        let mut page = match self.disk.read(file, start, PAGE_BYTES as usize).await {
            // The inline checksums that were here are lost already, and a write lets the disk replace the sector.
            Err(error) if is_unreadable(&error) => Vec::new(),
            page => page?,
        };
        page.resize(PAGE_BYTES as usize, 0);
        for (object, inline) in changes {
            let sector = &mut page[(offset_of(*object) - start) as usize..][..INLINE_SUMS_BYTES_MAX];
            sector.fill(0);
            for (to, from) in sector.iter_mut().zip(inline) {
                *to = *from;
            }
        }
        if is_blank(&page) {
            self.disk.punch(file, start..start + PAGE_BYTES).await
        } else {
            self.disk.write(file, start, vec![page.into()], Durability::Cached).await
        }
    }
}
