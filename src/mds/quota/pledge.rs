//! Setting room aside for an allocation or a copy, whose size is known before it begins.

use std::ops::Range;

use fanfs_layout::FileId;

use super::limits::Covering;
use crate::MetadataServer;
use crate::core::Core;
use crate::data::Transfer;
use crate::error::FsError;
use crate::namespace::Inode;
use crate::tables::Tables;

/// Room that is set aside until this is dropped.
pub struct Pledge<'a> {
    server: &'a MetadataServer,
    quotas: Covering,
    bytes: u64,
}

impl Drop for Pledge<'_> {
    fn drop(&mut self) {
        for quota in &self.quotas {
            let core = &mut *self.server.lock();
            let left = core.quota.pledged.remove(&quota.folder).unwrap_or(0).saturating_sub(self.bytes);
            core.quota.pledged.extend((left > 0).then_some((quota.folder, left)));
            core.note_progress();
        }
    }
}

impl Core {
    fn pledge(&mut self, inode: &Inode, bytes: u64) -> Result<Covering, FsError> {
        let quotas = self.tables.byte_quotas_over(inode)?;
        for quota in &quotas {
            let with_others =
                bytes.saturating_add(self.quota.pledged.get(&quota.folder).copied().unwrap_or(0));
            match self.tables.byte_room(&[*quota], with_others)? {
                room if room < bytes => return Err(FsError::OverQuota),
                room if room < with_others && bytes > 0 => return Err(FsError::Wait),
                _ => {}
            }
        }
        for quota in &quotas {
            let pledged = self.quota.pledged.entry(quota.folder).or_default();
            *pledged = pledged.saturating_add(bytes);
        }
        Ok(quotas)
    }
}

impl MetadataServer {
    async fn pledge(
        &self,
        file: FileId,
        growth: impl Fn(&mut Tables, &Inode) -> Result<u64, FsError>,
    ) -> Result<Pledge<'_>, FsError> {
        let pledge = |core: &mut Core| {
            let inode = core.tables.inode(file)?;
            let is_limited = !core.tables.byte_quotas_over(&inode)?.is_empty();
            let bytes = if is_limited { growth(&mut core.tables, &inode)? } else { 0 };
            Ok(Pledge { server: self, quotas: core.pledge(&inode, bytes)?, bytes })
        };
        self.persist(pledge).await.0
    }

    pub fn pledge_allocation(
        &self,
        file: FileId,
        range: Range<u64>,
    ) -> impl Future<Output = Result<Pledge<'_>, FsError>> {
        self.pledge(file, move |tables, inode| tables.growth(inode, range.clone()))
    }

    pub fn pledge_transfer(&self, transfer: Transfer) -> impl Future<Output = Result<Pledge<'_>, FsError>> {
        let Transfer { source, source_offset: from, target_offset: to, length, .. } = transfer;
        self.pledge(transfer.target, move |tables, target| {
            let source = tables.inode(source)?;
            let (_, brought) = tables.stored_within(&source, from..from + length)?;
            Ok(brought.saturating_sub(tables.stored_within(target, to..to + length)?.0))
        })
    }
}
