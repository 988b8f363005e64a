//! READ and WRITE for clients without layouts, passed on to the data servers over NFSv3.
//!
//! Writes are always made stable. That costs these clients some speed, but no write verifier has to
//! stand for many data servers, and their COMMIT has nothing left to do.

use std::time::Duration;

use bytes::Bytes;
use fanfs_layout::FileId;
use fanfs_xdr::nfs3::{self, Procedure, ReadArgs, ReadOk, Reply, Results, Stability, WriteArgs, WriteOk};
use fanfs_xdr::{Encoder, Opaque, Xdr};

use super::DataPath;
use crate::error::FsError;
use crate::fs::Tx;
use crate::objects::{Access, Route};
use crate::state::FileState;

/// How often a call that gets no answer looks for another copy. No recall ends its wait.
const DETOUR_INTERVAL: Duration = Duration::from_millis(500);

pub(super) const PROXY_CALL_TIMEOUT: Duration = Duration::from_secs(30);

impl DataPath {
    /// Makes one call on the segment at `offset`. `arguments` gets its handle and the bytes left in it.
    async fn forward<A: Xdr, T: Results>(
        &self,
        (file, offset, access): (FileId, u64, Access),
        is_cut_off: impl Fn(&FileState) -> bool,
        procedure: Procedure,
        arguments: impl Fn(Opaque<64>, u64) -> A,
    ) -> Result<T, FsError> {
        let grant = |tx: &mut Tx| match is_cut_off(&*tx.file_state(file)?) {
            // The client's retry is told what it has lost.
            true => Err(FsError::Wait),
            false => tx.grant(file, offset, access),
        };
        let mut budget = self.fs.db().retry_budget();
        loop {
            let granted = self.fs.commit(grant).await?;
            let Route { handle, address, .. } = granted.first();
            let signed = self.position(handle, offset).handle;
            let arguments = Encoder::of(&arguments(Opaque(signed), handle.range().end - offset));
            // A new chain means that the old one is fenced, so the call that is given up cannot land later.
            let detour = async {
                while !self.fs.attempt(grant).await.is_ok_and(|now| now.drives().ne(granted.drives())) {
                    tokio::time::sleep(DETOUR_INTERVAL).await;
                }
            };
            let reply = tokio::select! {
                biased;
                reply = self.peers.call(address.direct, procedure, arguments) => reply,
                () = async { tokio::time::sleep(DETOUR_INTERVAL).await; detour.await } => continue,
            };
            if access.writes() {
                self.fs.objects().activities().note_written(file, self.fs.db().now());
            }
            match reply {
                Some(Reply(Ok(results))) => return Ok(results),
                Some(Reply(Err(nfs3::Status::Io))) => self.investigate(file, offset, 1).await,
                // The next grant knows whether there is room elsewhere.
                Some(Reply(Err(nfs3::Status::Stale | nfs3::Status::Jukebox | nfs3::Status::NoSpc)))
                | None => {}
                Some(Reply(Err(_))) => return Err(FsError::Io),
            }
            if !budget.wait().await {
                return Err(FsError::Wait);
            }
        }
    }

    /// Reads up to `count` bytes, fewer at a segment's end, and says whether the file ends there.
    pub async fn read(&self, file: FileId, offset: u64, count: u32) -> Result<(Bytes, bool), FsError> {
        let size = || self.fs.attempt(|tx| tx.inode(file).map(|inode| inode.size()));
        if offset.saturating_add(count.into()) >= size().await? {
            self.refresh(file).await?;
        }
        let size = size().await?;
        let count = u64::from(count).min(size.saturating_sub(offset));
        if count == 0 {
            return Ok((Bytes::new(), offset >= size));
        }
        let arguments = |handle, room: u64| ReadArgs { handle, offset, count: count.min(room) as u32 };
        let read: ReadOk =
            self.forward((file, offset, Access::READ), |_| false, Procedure::Read, arguments).await?;
        self.proxied_bytes.read.inc_by(read.data.len() as u64);
        let eof = read.eof || offset + read.data.len() as u64 >= size;
        Ok((read.data, eof))
    }

    /// Writes through this server. A write that meets a fence goes on with a new handle, unless the fence was meant for
    /// its client.
    pub async fn write(
        &self,
        file: FileId,
        mut offset: u64,
        mut data: Bytes,
        as_root: bool,
        is_cut_off: impl Fn(&FileState) -> bool,
    ) -> Result<(), FsError> {
        while !data.is_empty() {
            let arguments = |handle, room: u64| {
                let data = data.slice(..room.min(data.len() as u64) as usize);
                WriteArgs { handle, offset, count: data.len() as u32, stable: Stability::FileSync, data }
            };
            let written: WriteOk = self
                .forward((file, offset, Access::write(as_root)), &is_cut_off, Procedure::Write, arguments)
                .await?;
            let count = written.count as usize;
            if written.committed == Stability::Unstable || !(1..=data.len()).contains(&count) {
                return Err(FsError::Io);
            }
            self.proxied_bytes.write.inc_by(count as u64);
            (offset, data) = (offset + count as u64, data.slice(count..));
        }
        Ok(())
    }
}
