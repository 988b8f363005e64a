//! SEEK, ALLOCATE, DEALLOCATE and READ_PLUS (RFC 7862 section 15).

use std::ops::Range;

use fanfs_control::Sought;
use fanfs_layout::FileId;
use fanfs_xdr::List;
use fanfs_xdr::nfs4::{ReadArgs, ReadOk, StateId, Status, *};

use super::compound::Compound;
use crate::state::Share;

impl Compound<'_> {
    pub async fn seek(&mut self, SeekArgs { stateid, offset, what }: SeekArgs) -> Result<SeekOk, Status> {
        let resolved = self.resolved()?;
        self.check_io(resolved, self.resolve(stateid)?, Share::READ).await?;
        let sought = if what == Content::Data { Sought::Data } else { Sought::Hole };
        match Box::pin(self.server.io.seek(resolved.file, offset, sought)).await? {
            (Some(offset), _) => Ok(SeekOk { eof: false, offset }),
            // Every file ends in a hole.
            (None, size) if sought == Sought::Hole && offset < size => Ok(SeekOk { eof: true, offset: size }),
            // As lseek() does, and the kernel's server.
            (None, _) => Err(Status::NxIo),
        }
    }

    /// The file, the range and whether root asks, if the caller may change it.
    async fn range_to_change(
        &mut self,
        stateid: StateId,
        offset: u64,
        length: u64,
    ) -> Result<(FileId, Range<u64>, bool), Status> {
        let resolved = self.resolved()?;
        self.check_io(resolved, self.resolve(stateid)?, Share::WRITE).await?;
        let end = offset.checked_add(length).filter(|_| length > 0).ok_or(Status::Inval)?;
        Ok((resolved.file, offset..end, self.caller(resolved).is_root()))
    }

    pub async fn allocate(
        &mut self,
        AllocateArgs { stateid, offset, length }: AllocateArgs,
    ) -> Result<(), Status> {
        let (file, range, as_root) = self.range_to_change(stateid, offset, length).await?;
        let _room = self.server.fs.reserve_allocation(file, range.clone()).await?;
        Ok(Box::pin(self.server.io.allocate(file, range, as_root)).await?)
    }

    pub async fn deallocate(
        &mut self,
        DeallocateArgs { stateid, offset, length }: DeallocateArgs,
    ) -> Result<(), Status> {
        let (file, range, as_root) = self.range_to_change(stateid, offset, length).await?;
        self.server.io.refresh(file).await?;
        Ok(Box::pin(self.server.io.deallocate(file, range, as_root)).await?)
    }

    /// Answers READ_PLUS with one extent, which is a hole if it holds nothing but zeros.
    pub async fn read_plus(
        &mut self,
        ReadPlusArgs { stateid, offset, count }: ReadPlusArgs,
    ) -> Result<ReadPlusOk, Status> {
        let ReadOk { eof, data } = self.read(ReadArgs { stateid, offset, count }).await?;
        let extents = match data.len() as u64 {
            0 => Vec::new(),
            length if data.iter().all(|&byte| byte == 0) => vec![Extent::Hole { offset, length }],
            _ => vec![Extent::Data { offset, data }],
        };
        Ok(ReadPlusOk { eof, extents: List(extents) })
    }
}
