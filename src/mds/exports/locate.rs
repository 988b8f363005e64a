//! What a handle gives, now that the exports or its file's place may have changed.

use std::net::SocketAddr;

use bytes::Bytes;

use super::{Exports, Place};
use crate::config::Squash;
use crate::layout::FileId;
use crate::mds::error::FsError;
use crate::mds::namespace::{Home, Inode};
use crate::mds::tables::{Table, Tables};
use crate::mds::volume::ROOT;

/// Bounds the search among hard links. A file with more names than this keeps the terms of its handle.
const NAMES_MAX: usize = 256;
/// `.snapshot` and the snapshot's name.
const SNAPSHOT_NAMES: usize = 2;

/// Where a folder is.
struct Path {
    names: Vec<Bytes>,
    /// How many of them lead to a folder that is in no snapshot.
    live_depth: usize,
}

impl Path {
    /// `None` if the folder has been removed, or hangs nowhere.
    fn of(tables: &mut Tables, mut folder: FileId) -> Result<Option<Self>, FsError> {
        let (mut names, mut live_depth) = (Vec::new(), 0);
        while folder != ROOT {
            let inode = match tables.view_inode(folder) {
                Err(FsError::Stale) => return Ok(None),
                inode => inode?,
            };
            let Some(home) = &inode.home else { return Ok(None) };
            names.push(home.name.clone());
            live_depth += usize::from(!inode.is_frozen);
            folder = home.folder;
        }
        names.reverse();
        Ok(Some(Self { names, live_depth }))
    }

    /// The path of the folder that a snapshot has copied to here.
    fn original(&self) -> Vec<Bytes> {
        let (live, frozen) = self.names.split_at(self.live_depth);
        live.iter().chain(frozen.iter().skip(SNAPSHOT_NAMES)).cloned().collect()
    }
}

impl Place<'_> {
    /// The anonymous user and group, if this user acts as them.
    fn squashes(self, uid: Option<u32>) -> Option<(u32, u32)> {
        let export = self.export?;
        let is_squashed = match (export.squash, uid) {
            (Squash::All, _) | (_, None) => true,
            (squash, Some(uid)) => uid == 0 && squash == Squash::Root,
        };
        is_squashed.then_some((export.anonuid, export.anongid))
    }
}

impl Exports {
    /// What the client would get if it looked `file` up at `path` now.
    fn looked_up(&self, peer: SocketAddr, path: &Path, file: FileId) -> Option<Place<'_>> {
        let place = self.place_at(peer, &path.names, file).ok()?;
        let (export, is_in_snapshot) = (place.export?, path.live_depth < path.names.len());
        // An export of a snapshot's own folder has the last word.
        let is_hidden = is_in_snapshot
            && export.path.names().len() <= path.live_depth
            && self.place_at(peer, &path.original(), file).map(Place::identities) != Ok(place.identities());
        (!is_hidden).then_some(place)
    }

    /// The place of a handle, on the terms that hold where its file is now. `uid` is that of the caller.
    ///
    /// A folder that has left its export, or now lies in a deeper one, is stale, so the client looks it up again. A file
    /// may be open, so its handle goes on under the export that holds it. It is revoked if there is none, or if its user
    /// has become another, since an open is not checked again.
    pub fn locate<'a>(
        &'a self,
        tables: &mut Tables,
        (peer, uid): (SocketAddr, Option<u32>),
        place: Place<'a>,
        inode: &Inode,
    ) -> Result<Place<'a>, FsError> {
        let place = place.holding(inode);
        if place.is_passage() || self.listing(peer).all(|(_, export)| export.path.names().is_empty()) {
            return Ok(place);
        }
        if inode.is_folder() {
            let now = Path::of(tables, inode.id)?.and_then(|path| self.looked_up(peer, &path, inode.id));
            return if now.is_some_and(|now| now.id == place.id) { Ok(place) } else { Err(FsError::Stale) };
        }
        let folder = inode.home.as_ref().map(|home| home.folder).or(inode.last_folder);
        // A file that is kept only because it is open can outlast its folder.
        let Some(path) = folder.map(|folder| Path::of(tables, folder)).transpose()?.flatten() else {
            return Ok(place);
        };
        let mut other = match self.looked_up(peer, &path, inode.id) {
            Some(now) if now.id == place.id => return Ok(place),
            other => other,
        };
        if inode.links > 1 {
            let links = Table::Link.key().number(inode.id.0);
            let mut homes: Vec<Home> = tables.scan(&links, &links, NAMES_MAX)?;
            if homes.len() == NAMES_MAX {
                return Ok(place);
            }
            homes.dedup_by_key(|home| home.folder);
            for home in homes {
                match Path::of(tables, home.folder)?.and_then(|path| self.looked_up(peer, &path, inode.id)) {
                    Some(now) if now.id == place.id => return Ok(place),
                    now => other = other.or(now),
                }
            }
        }
        Ok(match other.filter(|other| other.squashes(uid) == place.squashes(uid)) {
            Some(Place { export, .. }) => Place { export, ..place },
            None => Place { is_revoked: true, ..place },
        })
    }
}
