//! Holding those who are about to rely on a file until no writer's `close` of it can have left pages unwritten.
//!
//! A client may learn of a data server's death before this server does. So it is not enough that the file is in no
//! doubt: the nodes that its other writers use must also have answered since the question was asked.

use std::time::Duration;

use anyhow::bail;
use fanfs_layout::FileId;
use fanfs_xdr::nfs4::ClientId;
use tokio::time::Instant;

use super::FileSystem;
use super::transaction::Tx;
use crate::cluster::RollCall;
use crate::error::FsError;
use crate::namespace::{lies_within, shown_path};
use crate::state::Use;

/// One operation's question whether files are in doubt. It lasts over all the operation's tries, and any of
/// them may begin its roll call.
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

impl Tx<'_, '_> {
    /// Waits while a writer other than `asker` may have closed the file with pages unwritten.
    pub fn check_certain(
        &mut self,
        file: FileId,
        asker: Option<ClientId>,
        inquiry: &mut Inquiry,
    ) -> Result<(), FsError> {
        let (state, now) = (self.file_state(file)?, self.now());
        if state.is_in_doubt(asker, now) {
            // Linux writes no page of a file while it awaits the reply to an OPEN that asks for its first layout. So an
            // asker that has pages to write again itself is sent away for a while, not held.
            inquiry.is_held = !asker.is_some_and(|client| state.is_doubted(client, now));
            // The holder of a write delegation sends no CLOSE.
            self.state().clear_delegations(asker, file, Use::Read)?;
            return Err(FsError::Wait);
        }
        let nodes = state.nodes_written_to(asker);
        if nodes.is_empty() {
            return Ok(());
        }
        let roll_call = *inquiry.roll_call.get_or_insert_with(|| self.fs.cluster.begin_roll_call());
        if self.cluster().have_answered(nodes, roll_call) {
            return Ok(());
        }
        inquiry.is_held = true;
        Err(FsError::Wait)
    }
}

impl FileSystem {
    /// Returns once all that was closed at or below `top` before the call has reached the data servers. Fails, and names
    /// a file, if that takes longer than `timeout`.
    pub async fn await_certainty(&self, top: FileId, timeout: Duration) -> anyhow::Result<()> {
        // Only its reclaims tell which files a client was writing.
        self.await_end_of_grace().await;
        let (began, mut inquiry, mut budget) = (Instant::now(), Inquiry::default(), self.db.retry_budget());
        let mut files = self.state.files().select(|state| state.has_write_layout() || state.has_doubts());
        loop {
            // Every file is looked at before any is waited for, so that their recalls overlap.
            for file in std::mem::take(&mut files) {
                let check = self.attempt(|tx| match tx.find_inode(file)? {
                    Some(inode) if lies_within(tx, &inode, top)? => {
                        tx.check_certain(file, None, &mut inquiry)
                    }
                    _ => Ok(()),
                });
                match check.await {
                    Err(FsError::Wait) => files.push(file),
                    outcome => outcome?,
                }
            }
            let Some(&first) = files.first() else { return Ok(()) };
            if began.elapsed() > timeout {
                let path = self.attempt(|tx| shown_path(tx, first)).await?;
                bail!("a client has yet to write {path:?} again after a fault; see `fanfs status`");
            }
            budget.wait().await;
        }
    }
}
