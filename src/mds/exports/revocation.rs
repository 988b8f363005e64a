//! Ending the layouts that the exports no longer allow.
//!
//! A data server checks a layout's handle alone, and a client may keep one that it has returned. So when the exports
//! take something away, every handle that clients hold is put out of date. Readers ask for new layouts, and writers are
//! redirected, so only those who have lost their right notice.

use std::net::SocketAddr;

use super::Exports;
use crate::layout::FileId;
use crate::mds::core::Core;
use crate::mds::error::FsError;
use crate::xdr::nfs4::ClientId;

impl Core {
    /// The writers that the exports do not allow must have been revoked, or a redirect would give back what this takes.
    pub fn revoke_handles(&mut self) {
        let epoch = self.cluster.next_epoch();
        self.cluster.revoke_handles_below(epoch);
    }

    /// Ends this client's write layout, unless `exports` would grant it.
    pub fn review_writer(
        &mut self,
        exports: &Exports,
        (client, file): (ClientId, FileId),
    ) -> Result<(), FsError> {
        let Some((address, uid, handle)) = self.state.layout_terms(client, file) else { return Ok(()) };
        let Some(inode) = self.surviving(file)? else { return Ok(()) };
        let peer = SocketAddr::new(address, 0);
        let place = exports.follow(peer, &handle.0).ok();
        let place =
            place.map(|place| exports.locate(&mut self.tables, (peer, uid), place, &inode)).transpose()?;
        if !place.is_some_and(|place| place.usable().is_ok() && place.is_writable()) {
            self.state.revoke_layout_of(client, file, self.now);
            self.seal(file)?;
        }
        Ok(())
    }
}
