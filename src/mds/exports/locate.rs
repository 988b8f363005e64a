//! What a handle gives, now that the exports or its file's place may have changed.

use std::net::SocketAddr;

use fanfs_config::{Export, Squash};
use fanfs_layout::FileId;

use super::{Exports, FORMER_LISTS_MAX, Resolved, entry_for};
use crate::error::FsError;
use crate::export_id::ExportId;
use crate::fs::{PathHead, Tx};
use crate::schema::{Inode, LINKS};

/// Bounds the search among hard links.
const NAMES_MAX: usize = 256;

/// The anonymous user and group, if this user acts as them.
fn squashes(export: &Export, uid: Option<u32>) -> Option<(u32, u32)> {
    let is_squashed = match (export.squash, uid) {
        (Squash::All, _) | (_, None) => true,
        (squash, Some(uid)) => uid == 0 && squash == Squash::Root,
    };
    is_squashed.then_some((export.anonuid, export.anongid))
}

/// Where a file is, for one client.
enum Whereabouts<'a> {
    In(&'a Export),
    OutOfReach,
    /// The file has too many names, or no name, or a damaged directory above it.
    Unknown,
}

impl Exports {
    /// The export that the client would get if it looked `file` up at `path` now.
    fn looked_up(&self, peer: SocketAddr, path: &PathHead, file: FileId) -> Option<(ExportId, &Export)> {
        let resolved = self.resolve_path(peer, &path.names, file).ok()?;
        let export = resolved.export?;
        // An export of a snapshot's own directory has the last word.
        let is_hidden = path.live_depth.is_some_and(|depth| export.path.names().len() <= depth)
            && self.resolve_path(peer, &path.original(), file).map(Resolved::identities)
                != Ok(resolved.identities());
        (!is_hidden).then_some((resolved.id, export))
    }

    /// Finds the export of a file that is no directory. Among those that hold its names, the handle's comes first.
    fn whereabouts(
        &self,
        tx: &mut Tx,
        peer: SocketAddr,
        (id, origin): (ExportId, Option<&Export>),
        inode: &Inode,
    ) -> Result<Whereabouts<'_>, FsError> {
        // A file that is kept only because it is open can outlast its directory.
        let directory = inode.counted_in();
        let Some(path) = directory.map(|directory| tx.path_head(directory)).transpose()?.flatten() else {
            return Ok(Whereabouts::Unknown);
        };
        // Under a quota such a file names the quota's directory instead, which may lie above its export.
        let below = origin.and_then(|it| it.path.names().strip_prefix(&path.names[..]));
        if inode.link.is_none() && below.is_some_and(|rest| !rest.is_empty()) {
            return Ok(Whereabouts::Unknown);
        }
        let mut best = self.looked_up(peer, &path, inode.id);
        if inode.links > 1 && best.is_none_or(|best| best.0 != id) {
            let mut links = tx.scan(&LINKS.under(inode.id), NAMES_MAX)?;
            if links.len() == NAMES_MAX {
                return Ok(Whereabouts::Unknown);
            }
            links.dedup_by_key(|link| link.directory);
            for link in links {
                let path = tx.path_head(link.directory)?;
                match path.and_then(|path| self.looked_up(peer, &path, inode.id)) {
                    Some((found, export)) if found == id => return Ok(Whereabouts::In(export)),
                    other => best = best.or(other),
                }
            }
        }
        Ok(best.map_or(Whereabouts::OutOfReach, |(_, export)| Whereabouts::In(export)))
    }

    fn has_only_root(&self, peer: SocketAddr) -> bool {
        self.listing(peer).all(|(_, export)| export.path.names().is_empty())
    }

    /// Says whether a handle's terms hold wherever its file is, so that [`Self::locate`] would change nothing.
    pub fn holds_anywhere(&self, peer: SocketAddr, resolved: Resolved) -> bool {
        !resolved.is_revoked && (resolved.is_pseudo() || self.has_only_root(peer))
    }

    /// The place of a handle, on the terms that hold where its file is now. `uid` is that of the caller.
    ///
    /// A directory that now lies in another export, or has left its own, is stale, so the client looks it up again. A file
    /// may be open, so its handle goes on under the export that holds it, even if its own is gone. It is revoked if there
    /// is none, or if its user has become another, since an open is not checked again.
    pub fn locate<'a>(
        &'a self,
        tx: &mut Tx,
        (peer, uid): (SocketAddr, Option<u32>),
        resolved: Resolved<'a>,
        inode: &Inode,
    ) -> Result<Resolved<'a>, FsError> {
        let resolved = resolved.holding(inode);
        if self.holds_anywhere(peer, resolved) {
            return Ok(resolved);
        }
        // The caller may have read the inode without its lock.
        let inode = &*tx.inode(inode.id)?;
        if inode.is_directory() {
            let path = tx.path_head(inode.id)?;
            return match path.and_then(|path| self.looked_up(peer, &path, inode.id)) {
                Some((id, _)) if id == resolved.id => Ok(resolved),
                None if resolved.is_revoked => Err(FsError::Denied),
                _ => Err(FsError::Stale),
            };
        }
        let origin =
            resolved.export.or_else(|| self.former.iter().find_map(|it| entry_for(it, peer, resolved.id)));
        let holder = match self.whereabouts(tx, peer, (resolved.id, origin), inode) {
            Ok(Whereabouts::In(export)) => Some(export),
            Ok(Whereabouts::OutOfReach) => None,
            // The file is taken to be at the top of its handle's export, since a refusal would cost a writer its data.
            Ok(Whereabouts::Unknown) | Err(FsError::Io | FsError::TooDeep) => {
                let top = origin.map(|it| it.path.names()).or(self.has_only_root(peer).then_some(&[]));
                top.and_then(|top| self.resolve_path(peer, top, inode.id).ok()?.export)
            }
            Err(error) => return Err(error),
        };
        let is_same_user = |holder: &&Export| match origin {
            Some(origin) => squashes(origin, uid) == squashes(holder, uid),
            None if self.former.len() == FORMER_LISTS_MAX => squashes(holder, uid).is_none(),
            // The export ended before this server began, so every open has been checked since, when it was reclaimed.
            None => true,
        };
        Ok(match holder.filter(is_same_user) {
            Some(export) => Resolved { export: Some(export), is_revoked: false, ..resolved },
            None => Resolved { is_revoked: true, ..resolved },
        })
    }
}
