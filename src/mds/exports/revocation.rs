//! Ending the layouts that the exports no longer allow.
//!
//! A data server checks a layout's handle alone, and a client may keep one that it has returned. So when the exports
//! take something away, every handle that clients hold is put out of date. Readers ask for new layouts, and writers are
//! redirected, so only those who have lost their right notice.

use std::net::SocketAddr;

use fanfs_layout::{Epoch, FileId};
use fanfs_xdr::nfs4::ClientId;
use fanfs_xdr::xdr_struct;

use super::{Exports, Place};
use crate::core::Core;
use crate::error::FsError;
use crate::tables::Table;

xdr_struct! {
    /// The exports that layouts were last granted under. Those outlive a restart, by its grace period.
    struct InForce {
        digest: [u8; 32],
        revoked_below: Epoch,
    }
}

impl Exports {
    fn digest(&self) -> [u8; 32] {
        *blake3::hash(format!("{:?}", self.exports).as_bytes()).as_bytes()
    }
}

impl Core {
    /// Takes up the exports that this server starts with. If the record of the last ones is damaged, they may differ.
    pub fn begin_exports(&mut self, exports: &Exports) {
        let may_differ = match self.tables.get::<InForce>(&Table::Exports.key()) {
            Ok(Some(known)) => {
                self.cluster.revoke_handles_below(known.revoked_below);
                known.digest != exports.digest()
            }
            Ok(None) => false,
            Err(_) => true,
        };
        self.note_exports(exports, may_differ);
    }

    /// The writers that `exports` do not allow must have been revoked, or a redirect would give back what this takes.
    pub fn note_exports(&mut self, exports: &Exports, may_take_away: bool) {
        if may_take_away {
            let epoch = self.cluster.next_epoch();
            self.cluster.revoke_handles_below(epoch);
        }
        let in_force = InForce { digest: exports.digest(), revoked_below: self.cluster.revoked_below() };
        self.tables.put(&Table::Exports.key(), &in_force);
    }

    /// Ends this client's write layout, unless `exports` would grant it to one of the users who asked for it.
    pub fn review_writer(
        &mut self,
        exports: &Exports,
        (client, file): (ClientId, FileId),
    ) -> Result<(), FsError> {
        let Some((address, users, handle)) = self.state.layout_terms(client, file) else { return Ok(()) };
        let Some(inode) = self.surviving(file)? else { return Ok(()) };
        let peer = SocketAddr::new(address, 0);
        if let Ok(place) = exports.follow(peer, &handle.0) {
            for uid in users {
                let place = exports.locate(&mut self.tables, (peer, uid), place, &inode)?;
                if place.usable().is_ok_and(Place::is_writable) {
                    return Ok(());
                }
            }
        }
        self.state.revoke_layout_of(client, file, self.now);
        self.seal(file)?;
        Ok(())
    }
}
