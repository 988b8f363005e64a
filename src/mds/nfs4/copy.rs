//! CLONE and COPY (RFC 7862 sections 15.13 and 15.2), from the saved file handle to the current one.

use fanfs_layout::FILE_SIZE_MAX;
use fanfs_rt::clock;
use fanfs_xdr::nfs3::Stability;
use fanfs_xdr::nfs4::{StateId, Status, *};

use super::compound::Compound;
use crate::objects::Transfer;
use crate::state::Share;

pub const CLONE_BLOCK_BYTES: u32 = 4096;
/// Bounds the time of one COPY. A client asks again for the rest.
const COPY_BYTES_MAX: u64 = 256 << 20;

impl Compound<'_> {
    /// The part of the range that lies within the source, and the source's size.
    async fn plan_transfer(&mut self, range: &CloneArgs) -> Result<(Transfer, u64), Status> {
        let CloneArgs { source_offset, target_offset, count, .. } = *range;
        let (from, to) = (self.saved_resolved()?, self.resolved()?);
        let source_stateid = match range.source_stateid {
            StateId::CURRENT => self.saved.and_then(|cursor| cursor.stateid).ok_or(Status::BadStateId)?,
            given => given,
        };
        self.check_io(from, source_stateid, Share::READ).await?;
        self.check_io(to, self.resolve(range.target_stateid)?, Share::WRITE).await?;
        let (source, target) = (from.file, to.file);
        // The client has flushed its writes, but sent no LAYOUTCOMMIT.
        for file in [source, target] {
            self.server.io.refresh(file).await?;
        }
        let size = self
            .run(|tx| {
                let inode = tx.inode(source)?;
                tx.fs().policies().access_times().note_read(tx, &inode, clock::now())?;
                Ok(inode.size())
            })
            .await?;
        let length = size.saturating_sub(source_offset).min(if count == 0 { u64::MAX } else { count });
        if target_offset.saturating_add(length) > FILE_SIZE_MAX {
            return Err(Status::FBig);
        }
        if source == target && source_offset.abs_diff(target_offset) < length {
            return Err(Status::Inval);
        }
        let as_root = self.caller(to).is_root();
        Ok((Transfer { source, source_offset, target, target_offset, length, as_root }, size))
    }

    pub async fn clone_range(&mut self, range: CloneArgs) -> Result<(), Status> {
        let (transfer, size) = self.plan_transfer(&range).await?;
        let is_aligned = |bytes: u64| bytes.is_multiple_of(CLONE_BLOCK_BYTES.into());
        let end = range.source_offset.saturating_add(range.count);
        let ends_well = end == size || end < size && is_aligned(range.count);
        if !(ends_well && is_aligned(range.source_offset) && is_aligned(range.target_offset)) {
            return Err(Status::Inval);
        }
        let _room = self.server.fs.reserve_transfer(transfer).await?;
        Box::pin(self.server.io.transfer(transfer, u64::MAX)).await?;
        Ok(())
    }

    /// Answers COPY. A range that passes the source's end is cut short, not refused: the client's idea of the size may
    /// be old, and copy_file_range() promises a short count.
    pub async fn copy(&mut self, arguments: CopyArgs) -> Result<CopyOk, Status> {
        if !arguments.source_servers.is_empty() {
            return Err(Status::NotSupp);
        }
        let (transfer, _) = self.plan_transfer(&arguments.range).await?;
        let _room = self.server.fs.reserve_transfer(transfer).await?;
        Ok(CopyOk {
            callback: None,
            count: Box::pin(self.server.io.transfer(transfer, COPY_BYTES_MAX)).await?,
            committed: Stability::FileSync,
            verifier: self.write_verifier(),
            requirements: CopyRequirements { consecutive: true, synchronous: true },
        })
    }
}
