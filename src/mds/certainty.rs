//! Holding those who are about to rely on a file until no writer's `close` of it can have left pages unwritten.
//!
//! A client may learn of a data server's death before this server does. So it is not enough that the file is in no
//! doubt: the nodes that its other writers use must also have answered since the question was asked.

use std::time::Duration;

use anyhow::bail;
use fanfs_layout::FileId;
use fanfs_xdr::nfs4::ClientId;
use tokio::time::Instant;

use super::MetadataServer;
use super::cluster::RollCall;
use super::core::Core;
use super::error::FsError;
use super::mover::OBJECTS_PER_TURN;
use super::state::Use;

/// One operation's question whether files are in doubt. It lasts over all the operation's tries.
#[derive(Default)]
pub struct Inquiry {
    roll_call: Option<RollCall>,
    is_held: bool,
}

impl Inquiry {
    /// Whether a doubt has held up a try since the last call.
    pub fn take_held(&mut self) -> bool {
        std::mem::take(&mut self.is_held)
    }
}

impl Core {
    /// Waits while a writer other than `asker` may have closed the file with pages unwritten.
    pub fn check_certain(
        &mut self,
        file: FileId,
        asker: Option<ClientId>,
        inquiry: &mut Inquiry,
    ) -> Result<(), FsError> {
        if self.state.is_in_doubt(file, asker, self.now) {
            // Linux writes no page of a file while it awaits the reply to an OPEN that asks for its first layout. So
            // an asker that has pages to write again itself is sent away for a while, not held.
            inquiry.is_held = !asker.is_some_and(|client| self.state.is_doubted(client, file, self.now));
            // The holder of a write delegation sends no CLOSE.
            self.clear_delegations(asker, file, Use::Read)?;
            return Err(FsError::Wait);
        }
        let nodes = self.state.nodes_written_to(file, asker);
        if nodes.is_empty() {
            return Ok(());
        }
        let roll_call = *inquiry.roll_call.get_or_insert_with(|| self.cluster.begin_roll_call());
        if self.cluster.have_answered(nodes, roll_call, self.now) {
            return Ok(());
        }
        inquiry.is_held = true;
        Err(FsError::Wait)
    }

    /// Keeps those of `files` that lie at or below `top` and are not certain yet.
    fn keep_doubtful(
        &mut self,
        files: &mut Vec<FileId>,
        top: FileId,
        inquiry: &mut Inquiry,
    ) -> Result<(), FsError> {
        for file in std::mem::take(files) {
            let Some(inode) = self.surviving(file)? else { continue };
            if self.tables.lies_within(&inode, top)? {
                match self.check_certain(file, None, inquiry) {
                    Err(FsError::Wait) => files.push(file),
                    outcome => outcome?,
                }
            }
        }
        if files.is_empty() { Ok(()) } else { Err(FsError::Wait) }
    }
}

impl MetadataServer {
    /// Returns once all that was closed at or below `top` before the call has reached the data servers. Fails, and
    /// names a file, if that takes longer than `patience`.
    pub(super) async fn await_certainty(&self, top: FileId, patience: Duration) -> anyhow::Result<()> {
        // Only its reclaims tell which files a client was writing.
        self.eventually(|core| if core.state.in_grace() { Err(FsError::Wait) } else { Ok(()) }).await?;
        let (began, mut inquiry, files) =
            (Instant::now(), Inquiry::default(), self.lock().state.files_with_writers());
        for files in files.chunks(OBJECTS_PER_TURN) {
            let mut files = files.to_vec();
            while let Err(error) =
                self.in_turn(|core| core.keep_doubtful(&mut files, top, &mut inquiry)).await
            {
                error.unless_wait()?;
                if began.elapsed() > patience {
                    let path = self.transact(|core| core.tables.shown_path(files[0])).0?;
                    bail!("a client has yet to write {path:?} again after a fault; see `fanfs status`");
                }
            }
        }
        Ok(())
    }
}
