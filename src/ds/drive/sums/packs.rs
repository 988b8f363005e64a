//! Where inline checksums are kept: neighbouring objects share a sparse file, so a small object needs no second one.
//!
//! Only a checkpoint writes here. Until then the table has an object's newest ones.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use fanfs_control::Sought;
use fanfs_layout::ObjectId;
use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use super::inline::INLINE_SUMS_BYTES_MAX;
use crate::disk::{Disk, Durability, IfMissing};
use crate::drive::error::is_unreadable;
use crate::drive::identity::pack_name;

const OBJECTS_PER_PACK: u64 = 1024;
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

pub struct Packs<D: Disk> {
    disk: D,
    /// The open packs. The least recently used comes first.
    open: Mutex<LinkedHashMap<u64, D::File>>,
    open_max: usize,
}

impl<D: Disk> Packs<D> {
    pub fn new(disk: D, open_max: usize) -> Self {
        Self { disk, open: Mutex::default(), open_max }
    }

    async fn file(&self, pack: u64, if_missing: IfMissing) -> io::Result<D::File> {
        let known = self.open.lock().to_back(&pack).cloned();
        if let Some(file) = known
            && self.disk.status(&file)?.is_linked
        {
            return Ok(file);
        }
        let file = self.disk.open(&pack_name(pack), if_missing).await?;
        let mut open = self.open.lock();
        open.insert(pack, file.clone());
        if open.len() > self.open_max {
            open.pop_front();
        }
        Ok(file)
    }

    pub async fn read(&self, object: ObjectId) -> io::Result<Bytes> {
        inline_sums_in(match self.file(pack_of(object), IfMissing::Fail).await {
            Ok(file) => self.disk.read(&file, offset_of(object), INLINE_SUMS_BYTES_MAX).await,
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
        let file = match self.file(pack, if only_removes { IfMissing::Fail } else { IfMissing::Create }).await
        {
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
