//! READ, WRITE and COMMIT, for clients that have no layout.

use fanfs_layout::{Epoch, FILE_SIZE_MAX};
use fanfs_xdr::nfs4::*;

use super::compound::Compound;
use crate::IO_BYTES_MAX;
use crate::core::Core;
use crate::error::FsError;
use crate::exports::Place;
use crate::namespace::Permission;
use crate::state::Share;

/// `eof` and the data's length.
const READ_HEADER_BYTES: usize = 8;

impl Compound<'_> {
    /// Whether the caller may read or write the file at `place` with `stateid`.
    pub async fn check_io(
        &mut self,
        place: Place<'_>,
        stateid: StateId,
        wanted: Share,
    ) -> Result<(), Status> {
        let (client, caller) = (self.client()?, self.caller(place));
        if wanted.writes() {
            place.writable()?;
        }
        self.run(|core| {
            let inode = core.tables.view_inode(place.file)?;
            inode.file()?;
            let permission = match wanted.writes() {
                true => caller.check(&inode, Permission::WRITE),
                false => caller.check_read_data(&inode),
            };
            core.check_io(client, place.file, stateid, wanted, permission)
        })
        .await
    }

    /// It never has to change, as no write through this server is unstable. Some clients expect it to
    /// with a restart, though.
    pub fn write_verifier(&self) -> Verifier {
        Verifier(Epoch::first_of(self.server.volume.term).0.to_be_bytes())
    }

    pub async fn read(&mut self, ReadArgs { stateid, offset, count }: ReadArgs) -> Result<ReadOk, Status> {
        let place = self.place()?;
        self.check_io(place, self.resolve(stateid)?, Share::READ).await?;
        let count = count.min(IO_BYTES_MAX);
        self.call.reserve_reply(READ_HEADER_BYTES + count as usize).await;
        let (data, eof) = Box::pin(self.server.read(place.file, offset, count)).await?;
        self.tab.read(data.len() as u64);
        self.server.lock().state.note_proxied(self.client()?, data.len() as u64);
        Ok(ReadOk { eof, data })
    }

    pub async fn write(
        &mut self,
        WriteArgs { stateid, offset, mut data, .. }: WriteArgs,
    ) -> Result<WriteOk, Status> {
        let (place, client, stateid) = (self.place()?, self.client()?, self.resolve(stateid)?);
        self.check_io(place, stateid, Share::WRITE).await?;
        data.truncate(IO_BYTES_MAX as usize);
        let count = data.len() as u32;
        if offset.saturating_add(count.into()) > FILE_SIZE_MAX {
            return Err(Status::FBig);
        }
        self.run(|core| {
            let inode = core.tables.view_inode(place.file)?;
            Ok(core.check_write_fits(&inode, offset..offset + u64::from(count))?)
        })
        .await?;
        let is_cut_off = |core: &Core| core.state.is_cut_off(client, place.file, stateid);
        let written =
            Box::pin(self.server.write(place.file, offset, data, self.caller(place).is_root(), is_cut_off))
                .await;
        let core = &mut *self.server.lock();
        match written {
            Err(FsError::Wait) => core.state.note_delayed(client, place.file, core.now),
            _ => core.state.note_writing(client, place.file, core.now),
        }
        written?;
        self.tab.wrote(count.into());
        core.state.note_proxied(client, count.into());
        Ok(WriteOk { count, committed: Stability::FileSync, verifier: self.write_verifier() })
    }

    pub async fn commit(&mut self, CommitArgs { offset, count }: CommitArgs) -> Result<CommitOk, Status> {
        let file = self.place()?.file;
        self.run(|core| Ok(core.tables.view_inode(file)?.file().map(drop)?)).await?;
        offset.checked_add(count.into()).ok_or(Status::Inval)?;
        Ok(CommitOk(self.write_verifier()))
    }
}
