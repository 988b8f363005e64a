//! What a handle gives, now that the exports or its file's place may have changed.

use std::net::SocketAddr;

use fanfs_config::{Export, Squash};
use fanfs_layout::FileId;

use super::{ExportId, Exports, FORMER_LISTS_MAX, Place, entry_for};
use crate::error::FsError;
use crate::namespace::{Home, Inode, PathHead};
use crate::tables::{Table, Tables};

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
    /// It has too many names, or no name, or a damaged folder above it.
    Unknown,
}

impl Exports {
    /// The export that the client would get if it looked `file` up at `path` now.
    fn looked_up(&self, peer: SocketAddr, path: &PathHead, file: FileId) -> Option<(ExportId, &Export)> {
        let place = self.place_at(peer, &path.names, file).ok()?;
        let export = place.export?;
        // An export of a snapshot's own folder has the last word.
        let is_hidden = path.live_depth.is_some_and(|depth| export.path.names().len() <= depth)
            && self.place_at(peer, &path.original(), file).map(Place::identities) != Ok(place.identities());
        (!is_hidden).then_some((place.id, export))
    }

    /// Of a file that is no folder. Among the exports that hold its names, that of the handle comes first.
    fn whereabouts(
        &self,
        tables: &mut Tables,
        peer: SocketAddr,
        (id, origin): (ExportId, Option<&Export>),
        inode: &Inode,
    ) -> Result<Whereabouts<'_>, FsError> {
        // A file that is kept only because it is open can outlast its folder.
        let folder = inode.home.as_ref().map(|home| home.folder).or(inode.last_folder);
        let Some(path) = folder.map(|folder| tables.path_head(folder, self.depth)).transpose()?.flatten()
        else {
            return Ok(Whereabouts::Unknown);
        };
        // Under a quota such a file names the quota's folder instead, which may lie above its export.
        let below = origin.and_then(|it| it.path.names().strip_prefix(&path.names[..]));
        if inode.home.is_none() && below.is_some_and(|rest| !rest.is_empty()) {
            return Ok(Whereabouts::Unknown);
        }
        let mut best = self.looked_up(peer, &path, inode.id);
        if inode.links > 1 && best.is_none_or(|best| best.0 != id) {
            let links = Table::Link.key().number(inode.id.0);
            let mut homes: Vec<Home> = tables.scan(&links, &links, NAMES_MAX)?;
            if homes.len() == NAMES_MAX {
                return Ok(Whereabouts::Unknown);
            }
            homes.dedup_by_key(|home| home.folder);
            for home in homes {
                let path = tables.path_head(home.folder, self.depth)?;
                match path.and_then(|path| self.looked_up(peer, &path, inode.id)) {
                    Some((found, export)) if found == id => return Ok(Whereabouts::In(export)),
                    other => best = best.or(other),
                }
            }
        }
        Ok(best.map_or(Whereabouts::OutOfReach, |(_, export)| Whereabouts::In(export)))
    }

    /// The place of a handle, on the terms that hold where its file is now. `uid` is that of the caller.
    ///
    /// A folder that now lies in another export, or has left its own, is stale, so the client looks it up again. A file
    /// may be open, so its handle goes on under the export that holds it, even if its own is gone. It is revoked if there
    /// is none, or if its user has become another, since an open is not checked again.
    pub fn locate<'a>(
        &'a self,
        tables: &mut Tables,
        (peer, uid): (SocketAddr, Option<u32>),
        place: Place<'a>,
        inode: &Inode,
    ) -> Result<Place<'a>, FsError> {
        let place = place.holding(inode);
        let has_only_root = self.listing(peer).all(|(_, export)| export.path.names().is_empty());
        if !place.is_revoked && (place.is_passage() || has_only_root) {
            return Ok(place);
        }
        if inode.is_directory() {
            let path = tables.path_head(inode.id, self.depth)?;
            return match path.and_then(|path| self.looked_up(peer, &path, inode.id)) {
                Some((id, _)) if id == place.id => Ok(place),
                None if place.is_revoked => Err(FsError::Denied),
                _ => Err(FsError::Stale),
            };
        }
        let origin = place.export.or_else(|| self.former.iter().find_map(|it| entry_for(it, peer, place.id)));
        let holder = match self.whereabouts(tables, peer, (place.id, origin), inode) {
            Ok(Whereabouts::In(export)) => Some(export),
            Ok(Whereabouts::OutOfReach) => None,
            // The file is taken to be at the top of its handle's export, since a refusal would cost a writer its data.
            Ok(Whereabouts::Unknown) | Err(FsError::Io) => {
                let top = origin.map(|it| it.path.names()).or(has_only_root.then_some(&[]));
                top.and_then(|top| self.place_at(peer, top, inode.id).ok()?.export)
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
            Some(export) => Place { export: Some(export), is_revoked: false, ..place },
            None => Place { is_revoked: true, ..place },
        })
    }
}
