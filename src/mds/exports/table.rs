//! The exports in force, and the end of the layouts that new ones no longer allow.
//!
//! A data server checks a layout's handle alone, and a client may keep one that it has returned. So when the exports take
//! something away, every handle that clients hold is put out of date. Readers ask for new layouts, and writers are
//! redirected, so only those who have lost their right notice.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use fanfs_config::Export;
use fanfs_layout::{Epoch, FileId};
use tokio::time::{sleep, timeout};

use super::{Exports, Resolved};
use crate::error::FsError;
use crate::fs::{FileSystem, Tx};
use crate::schema::{EXPORTS, ExportsInForce, Inode};
use crate::state::{FileState, LayoutTerms};

const OLD_CALLS_TIMEOUT: Duration = Duration::from_secs(5);

const OLD_CALLS_PAUSE: Duration = Duration::from_millis(10);

/// A call keeps the exports that it began with.
pub struct ExportTable {
    fs: Arc<FileSystem>,
    current: ArcSwap<Exports>,
}

impl Exports {
    fn digest(&self) -> [u8; 32] {
        *blake3::hash(format!("{:?}", self.exports).as_bytes()).as_bytes()
    }

    /// Says whether these exports would grant a write layout to one of the users who asked for it.
    fn allow(&self, tx: &mut Tx, inode: &Inode, terms: &LayoutTerms) -> Result<bool, FsError> {
        let peer = SocketAddr::new(terms.address, 0);
        let Ok(resolved) = self.follow(peer, &terms.handle.0) else { return Ok(false) };
        for &uid in &terms.users {
            if self.locate(tx, (peer, uid), resolved, inode)?.usable().is_ok_and(Resolved::is_writable) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Ends the write layouts of a file that these exports do not allow.
    fn review_writers(&self, tx: &mut Tx, file: FileId) -> Result<(), FsError> {
        let (Some(inode), now) = (tx.find_inode(file)?, tx.now()) else { return Ok(()) };
        for terms in tx.file_state(file)?.write_layout_terms() {
            if !self.allow(tx, &inode, &terms)? {
                tx.file_state_mut(file)?.revoke_layout_of(terms.client, now);
            }
        }
        Ok(())
    }

    /// Records that these exports are in force. The writers that they do not allow must have been revoked, or a redirect
    /// would give back what this takes.
    fn record(&self, tx: &mut Tx, mut revoked_below: Epoch, may_take_away: bool) {
        if may_take_away {
            revoked_below = tx.next_epoch();
        }
        tx.put(&EXPORTS.at(()), &ExportsInForce { digest: self.digest(), revoked_below });
        let cluster = tx.fs().cluster();
        tx.on_commit(move || cluster.revoke_handles_below(revoked_below));
    }
}

impl ExportTable {
    /// Takes up the exports that this server starts with. If the record of the last ones is damaged, they may differ.
    pub async fn begin(fs: Arc<FileSystem>, exports: &[Export]) -> Result<Self, FsError> {
        let exports = Exports::new(exports, fs.volume().handle_key);
        let begin = fs.attempt(|tx| {
            tx.keep_path_heads_to(exports.depth)?;
            match tx.get(&EXPORTS.at(())) {
                Ok(Some(known)) => exports.record(tx, known.revoked_below, known.digest != exports.digest()),
                known => exports.record(tx, Epoch::default(), known.is_err()),
            }
            Ok(())
        });
        begin.await?;
        Ok(Self { fs, current: ArcSwap::from_pointee(exports) })
    }

    pub fn current(&self) -> Arc<Exports> {
        self.current.load_full()
    }

    /// Takes new exports. The handle of a file stays good for as long as an export holds the file for its client. Data
    /// servers know no exports, so the layouts that the new ones would not grant are revoked.
    pub async fn replace(&self, exports: &[Export]) -> Result<(), FsError> {
        let (Some(new), fs) = (self.current().replaced_by(exports).map(Arc::new), &self.fs) else {
            return Ok(());
        };
        fs.attempt(|tx| tx.keep_path_heads_to(new.depth)).await?;
        let old = self.current.swap(new.clone());
        // A call that began under the old ones may still be granted a layout.
        let _ = timeout(OLD_CALLS_TIMEOUT, async {
            while Arc::strong_count(&old) > 1 {
                sleep(OLD_CALLS_PAUSE).await;
            }
        })
        .await;
        let may_take_away = !new.only_add_clients_to(&old);
        let written = if may_take_away {
            fs.state().files().select(|state| !state.layout_holders(true).is_empty())
        } else {
            Vec::new()
        };
        let mut outcome = Ok(());
        for file in written {
            // One file's damaged record must leave neither its own layouts nor the others' in force.
            if let Err(error) = fs.attempt(|tx| new.review_writers(tx, file)).await {
                let revoke = |state: &mut FileState, now| {
                    for client in state.layout_holders(true) {
                        state.revoke_layout_of(client, now);
                    }
                };
                outcome = fs.change_states([file], revoke).await.and(Err(error));
            }
        }
        fs.commit(|tx| {
            new.record(tx, fs.cluster().revoked_below(), may_take_away);
            Ok(())
        })
        .await
        .and(outcome)
    }
}
