//! READ, WRITE and COMMIT, for clients that have no layout.

use fanfs_layout::{Epoch, FILE_SIZE_MAX, Permission};
use fanfs_xdr::nfs4::{StateId, Status, Verifier, *};

use super::compound::Compound;
use crate::error::FsError;
use crate::exports::Resolved;
use crate::limits::IO_BYTES_MAX;
use crate::state::{FileState, Share};

/// `eof` and the data's length.
const READ_HEADER_BYTES: usize = 8;

impl Compound<'_> {
    /// Whether the caller may read or write the file at `place` with `stateid`.
    pub async fn check_io(
        &mut self,
        resolved: Resolved<'_>,
        stateid: StateId,
        wanted: Share,
    ) -> Result<(), Status> {
        let (client, caller) = (self.client()?, self.caller(resolved));
        if wanted.writes() {
            resolved.writable()?;
        }
        self.run(|tx| {
            let inode = tx.inode(resolved.file)?;
            inode.file()?;
            let permission = match wanted.writes() {
                true => caller.check(&inode, Permission::WRITE),
                false => caller.check_read_data(&inode),
            };
            tx.state().check_io(client, resolved.file, stateid, wanted, permission)
        })
        .await
    }

    /// Gives the write verifier. It never has to change, as no write through this server is unstable. Some clients
    /// expect it to with a restart, though.
    pub fn write_verifier(&self) -> Verifier {
        Verifier(Epoch::first_of(self.server.fs.volume().term).0.to_be_bytes())
    }

    pub async fn read(&mut self, ReadArgs { stateid, offset, count }: ReadArgs) -> Result<ReadOk, Status> {
        let resolved = self.resolved()?;
        self.check_io(resolved, self.resolve(stateid)?, Share::READ).await?;
        let count = count.min(IO_BYTES_MAX);
        self.call.reserve_reply(READ_HEADER_BYTES + count as usize).await;
        let (data, eof) = Box::pin(self.server.io.read(resolved.file, offset, count)).await?;
        self.usage_sample.read(data.len() as u64);
        self.client()?.note_proxied(data.len() as u64);
        Ok(ReadOk { eof, data })
    }

    pub async fn write(
        &mut self,
        WriteArgs { stateid, offset, mut data, .. }: WriteArgs,
    ) -> Result<WriteOk, Status> {
        let (resolved, client, stateid) = (self.resolved()?, self.client()?.clone(), self.resolve(stateid)?);
        self.check_io(resolved, stateid, Share::WRITE).await?;
        data.truncate(IO_BYTES_MAX as usize);
        let count = data.len() as u32;
        if offset.saturating_add(count.into()) > FILE_SIZE_MAX {
            return Err(Status::FBig);
        }
        self.run(|tx| {
            let inode = tx.inode(resolved.file)?;
            Ok(tx.fs().quotas().admit_write(tx, &inode, offset..offset + u64::from(count))?)
        })
        .await?;
        let is_cut_off = |state: &FileState| state.is_cut_off(&client, stateid);
        let written = Box::pin(self.server.io.write(
            resolved.file,
            offset,
            data,
            self.caller(resolved).is_root(),
            is_cut_off,
        ))
        .await;
        if self.peek_state(resolved.file).has_doubts() {
            let note =
                if written == Err(FsError::Wait) { FileState::note_delayed } else { FileState::note_writing };
            self.server.fs.change_states([resolved.file], |state, now| note(state, client.id, now)).await?;
        }
        written?;
        self.usage_sample.wrote(count.into());
        client.note_proxied(count.into());
        Ok(WriteOk { count, committed: Stability::FileSync, verifier: self.write_verifier() })
    }

    pub async fn commit(&mut self, CommitArgs { offset, count }: CommitArgs) -> Result<CommitOk, Status> {
        let file = self.resolved()?.file;
        self.run(|tx| Ok(tx.inode(file)?.file().map(drop)?)).await?;
        offset.checked_add(count.into()).ok_or(Status::Inval)?;
        Ok(CommitOk(self.write_verifier()))
    }
}
