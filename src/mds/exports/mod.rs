//! Which clients may reach which subtrees, and the file handles that carry that.
//!
//! A handle names a file and the export through which it was reached, and is signed, so a client can
//! only hold handles that it was led to. Whether the export still admits the client, and still holds the file, is
//! checked on every use. Directories above a client's exports are a *pseudo file system* (RFC 8881 section 7.3): read-only, and showing only the way down.

mod locate;
mod signer;
mod table;

use std::fmt::Debug;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use fanfs_config::{Access, Export, Squash};
use fanfs_layout::FileId;
use fanfs_rpc::Credential;
use fanfs_xdr::Opaque;
use fanfs_xdr::nfs4::{FileHandle, Status};
use ipnet::IpNet;

use self::signer::Signer;
pub use self::table::ExportTable;
use crate::error::FsError;
use crate::export_id::ExportId;
use crate::fs::Tx;
use crate::namespace::{Caller, is_copy_of, resolve};
use crate::schema::{Inode, ROOT};

const HANDLE_FORMAT: u8 = 1;
const BODY_BYTES: usize = 17;
const SIGNATURE_BYTES: usize = 8;
/// How many earlier lists of exports are remembered.
const FORMER_LISTS_MAX: usize = 64;

/// A file as one client sees it.
#[derive(Clone, Copy, Debug)]
pub struct Resolved<'a> {
    pub file: FileId,
    /// The export that its handle names.
    id: ExportId,
    /// The export whose terms hold, which is `None` in a pseudo directory.
    export: Option<&'a Export>,
    is_read_only: bool,
    /// The client has lost the export, so the handle serves only to give back what it holds.
    is_revoked: bool,
}

impl<'a> Resolved<'a> {
    pub fn with(self, file: FileId) -> Self {
        Self { file, ..self }
    }

    pub fn export_id(self) -> ExportId {
        self.id
    }

    /// Notes whether `inode` is in a snapshot. It must follow any step that may have led into one or out of one.
    pub fn holding(self, inode: &Inode) -> Self {
        Self { is_read_only: inode.is_read_only, ..self }
    }

    /// The status is not STALE, because after ACCESS Linux sends CLOSE and DELEGRETURN again without their GETATTR.
    pub fn usable(self) -> Result<Self, Status> {
        if self.is_revoked { Err(Status::Access) } else { Ok(self) }
    }

    /// The settings that decide who a caller is.
    fn identities(self) -> Option<(Squash, u32, u32, bool)> {
        self.export.map(|it| (it.squash, it.anonuid, it.anongid, it.manage_gids))
    }

    pub fn is_pseudo(self) -> bool {
        self.export.is_none()
    }

    pub fn is_writable(self) -> bool {
        !self.is_read_only && self.export.is_some_and(|export| export.access == Access::ReadWrite)
    }

    pub fn writable(self) -> Result<Self, Status> {
        if self.is_writable() { Ok(self) } else { Err(Status::RoFs) }
    }

    pub fn shares_export_with(self, other: Self) -> bool {
        self.export.map(|export| &export.path) == other.export.map(|export| &export.path)
    }

    pub fn manages_groups(self) -> bool {
        self.export.is_some_and(|export| export.manage_gids && export.squash != Squash::All)
    }

    /// Gives the caller that the export's terms make of a credential. `looked_up` is what this machine knows of the
    /// user's groups.
    pub fn caller(self, credential: &Credential, looked_up: Option<&[u32]>) -> Caller {
        // A pseudo directory leads to an export whatever the modes of its directories.
        let Some(export) = self.export else { return Caller::default() };
        let user = match credential {
            Credential::Sys(user) if export.squash != Squash::All => user,
            _ => return Caller { uid: export.anonuid, gid: export.anongid, groups: Vec::new() },
        };
        let squash = |id, anonymous| if id == 0 && export.squash == Squash::Root { anonymous } else { id };
        let groups = looked_up.filter(|_| export.manage_gids).unwrap_or(&user.gids);
        Caller {
            uid: squash(user.uid, export.anonuid),
            gid: squash(user.gid, export.anongid),
            groups: groups.iter().map(|&gid| squash(gid, export.anongid)).collect(),
        }
    }
}

type ExportList = Arc<[(ExportId, Export)]>;

/// Its alignment keeps the count of its references, which every call changes, out of the cache lines of its fields.
#[repr(align(128))]
pub struct Exports {
    exports: ExportList,
    /// The lists that were in force before, newest first. They say as whom the files of a lost export were opened.
    former: Vec<ExportList>,
    /// How many names the longest path has.
    depth: usize,
    signer: Signer,
}

/// How closely an export's client list names `peer`.
fn closeness(export: &Export, peer: SocketAddr) -> Option<u8> {
    export
        .clients
        .iter()
        .filter(|network| network.contains(&peer.ip()))
        .map(|network| network.prefix_len())
        .max()
}

/// Finds the export's entry for a client: the one that names the client most closely, then the first.
fn entry_for(list: &ExportList, peer: SocketAddr, id: ExportId) -> Option<&Export> {
    let entries = list.iter().rev().filter(|entry| entry.0 == id).map(|(_, export)| export);
    entries.filter(|it| closeness(it, peer).is_some()).max_by_key(|it| closeness(it, peer))
}

fn check_port(export: &Export, peer: SocketAddr) -> Result<(), Status> {
    if export.secure && peer.port() >= 1024 { Err(Status::Perm) } else { Ok(()) }
}

impl Exports {
    pub fn new(exports: &[Export], key: [u8; 32]) -> Self {
        Self {
            exports: exports.iter().map(|export| (ExportId::of(&export.path), export.clone())).collect(),
            former: Vec::new(),
            depth: exports.iter().map(|export| export.path.names().len()).max().unwrap_or(0),
            signer: Signer::new(key),
        }
    }

    /// Gives the exports after a reload, or `None` if that changes nothing.
    pub fn replaced_by(&self, exports: &[Export]) -> Option<Self> {
        let mut new = Self::new(exports, self.signer.key());
        if !new.only_add_clients_to(self) {
            new.former.push(self.exports.clone());
        }
        new.former.extend_from_slice(&self.former);
        new.former.truncate(FORMER_LISTS_MAX);
        (new.exports != self.exports).then_some(new)
    }

    /// Whether these give every client of `old` what that did, because they differ only in other clients.
    pub fn only_add_clients_to(&self, old: &Self) -> bool {
        let known = IpNet::aggregate(&old.exports.iter().flat_map(|(_, it)| it.clients.clone()).collect());
        let is_known = |network: &IpNet| known.iter().any(|it| it.contains(network) || network.contains(it));
        let terms = |exports: &Self| -> Vec<_> {
            let entries = exports.exports.iter().map(|(_, export)| {
                let clients = export.clients.iter().copied().filter(is_known).collect();
                Export { clients, ..export.clone() }
            });
            entries.filter(|export| !export.clients.is_empty()).collect()
        };
        terms(self) == terms(old)
    }

    fn listing(&self, peer: SocketAddr) -> impl Iterator<Item = &(ExportId, Export)> {
        self.exports.iter().filter(move |(_, export)| closeness(export, peer).is_some())
    }

    /// Whether `peer` may use any export at all.
    pub fn admit(&self, peer: SocketAddr) -> Result<(), Status> {
        let checks = self.listing(peer).map(|(_, export)| check_port(export, peer));
        checks.reduce(Result::or).unwrap_or(Err(Status::Access))
    }

    fn resolved(&self, peer: SocketAddr, id: ExportId, file: FileId) -> Result<Resolved<'_>, Status> {
        if id == ExportId::PSEUDO {
            return self.admit(peer).map(|()| Resolved {
                file,
                id,
                export: None,
                is_read_only: false,
                is_revoked: false,
            });
        }
        let export = entry_for(&self.exports, peer, id).ok_or(Status::Access)?;
        check_port(export, peer).map(|()| Resolved {
            file,
            id,
            export: Some(export),
            is_read_only: false,
            is_revoked: false,
        })
    }

    /// The file at `path`, through the deepest of the client's exports that holds it.
    fn resolve_path(&self, peer: SocketAddr, path: &[Bytes], file: FileId) -> Result<Resolved<'_>, Status> {
        let holding = self.listing(peer).filter(|(_, export)| path.starts_with(export.path.names()));
        let deepest = holding.max_by_key(|(_, export)| export.path.names().len());
        self.resolved(peer, deepest.map_or(ExportId::PSEUDO, |entry| entry.0), file)
    }

    pub fn root(&self, peer: SocketAddr) -> Result<Resolved<'_>, Status> {
        self.resolve_path(peer, &[], ROOT)
    }

    /// The path of `file`, if it is a directory that is one of the client's exports or on the way to one.
    fn junction(
        &self,
        tx: &mut Tx,
        peer: SocketAddr,
        file: FileId,
        name: Option<&Bytes>,
    ) -> Result<Option<&[Bytes]>, FsError> {
        let deep = self.exports.iter().filter(|(_, export)| !export.path.names().is_empty());
        for (_, export) in deep.filter(|(_, export)| closeness(export, peer).is_some()) {
            let names = export.path.names();
            for depth in (1..=names.len()).filter(|&depth| name.is_none_or(|name| names[depth - 1] == name)) {
                if resolve(tx, &names[..depth])? == Some(file) && tx.inode(file)?.is_directory() {
                    return Ok(Some(&names[..depth]));
                }
            }
        }
        Ok(None)
    }

    /// Says whether a directory in a snapshot is the copy of another export. A snapshot must not show that on the terms
    /// of the one around it.
    fn copies_other_export(
        &self,
        tx: &mut Tx,
        peer: SocketAddr,
        directory: Resolved,
        name: &Bytes,
        file: FileId,
    ) -> Result<bool, FsError> {
        for (id, export) in self.listing(peer).filter(|(_, export)| export.path.names().last() == Some(name))
        {
            let differs =
                self.resolved(peer, *id, file).map(Resolved::identities) != Ok(directory.identities());
            if differs && is_copy_of(tx, file, export.path.names())? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Steps from `directory` to its entry `name`. `None` if a pseudo directory hides that.
    pub fn child<'a>(
        &'a self,
        tx: &mut Tx,
        peer: SocketAddr,
        directory: Resolved<'a>,
        name: &Bytes,
        file: FileId,
    ) -> Result<Option<Resolved<'a>>, Status> {
        match self.junction(tx, peer, file, Some(name))? {
            Some(path) => self.resolve_path(peer, path, file).map(Some),
            None if directory.is_read_only
                && self.copies_other_export(tx, peer, directory, name, file)? =>
            {
                Ok(None)
            }
            None => Ok((!directory.is_pseudo()).then(|| directory.with(file))),
        }
    }

    pub fn parent<'a>(
        &'a self,
        tx: &mut Tx,
        peer: SocketAddr,
        directory: Resolved<'a>,
        parent: FileId,
    ) -> Result<Resolved<'a>, Status> {
        match self.junction(tx, peer, directory.file, None)? {
            Some(path) => self.resolve_path(peer, &path[..path.len() - 1], parent),
            None if directory.is_pseudo() => Err(Status::Stale),
            None => Ok(directory.with(parent)),
        }
    }

    /// Refuses to let a client move one of its own exports, which it could then change on the terms of the one around
    /// it.
    pub fn check_movable(
        &self,
        tx: &mut Tx,
        peer: SocketAddr,
        directory: FileId,
        name: &Bytes,
    ) -> Result<(), FsError> {
        let is_named = |(_, export): &(_, Export)| export.path.names().contains(name);
        if !self.exports.iter().any(is_named) {
            return Ok(());
        }
        match tx.entry(directory, name)? {
            Some(entry) if self.junction(tx, peer, entry.file, Some(name))?.is_some() => Err(FsError::Denied),
            _ => Ok(()),
        }
    }

    pub fn signed(&self, resolved: Resolved) -> [u8; BODY_BYTES + SIGNATURE_BYTES] {
        let (mut body, mut handle) = ([HANDLE_FORMAT; BODY_BYTES], [0; _]);
        body[1..9].copy_from_slice(&resolved.file.0.to_be_bytes());
        body[9..].copy_from_slice(&resolved.id.0.to_be_bytes());
        handle[..BODY_BYTES].copy_from_slice(&body);
        handle[BODY_BYTES..].copy_from_slice(&self.signer.signature(resolved.file, &body).to_be_bytes());
        handle
    }

    pub fn handle(&self, resolved: Resolved) -> FileHandle {
        Opaque(Bytes::copy_from_slice(&self.signed(resolved)))
    }

    /// Resolves a file handle. If the client has lost its export, the result is revoked unless [`Self::locate`] finds
    /// another.
    pub fn follow(&self, peer: SocketAddr, handle: &[u8]) -> Result<Resolved<'_>, Status> {
        let (body, mut signature) = handle.split_first_chunk::<BODY_BYTES>().ok_or(Status::BadHandle)?;
        if signature.len() != SIGNATURE_BYTES || body[0] != HANDLE_FORMAT {
            return Err(Status::BadHandle);
        }
        let (file, id) = (FileId((&handle[1..]).get_u64()), ExportId::in_handle(handle));
        // Stale, not bad: the likely cause is a mount that has outlived its volume.
        if signature.get_u64() != self.signer.signature(file, body) {
            return Err(Status::Stale);
        }
        match self.resolved(peer, id, file) {
            Err(Status::Access) if id != ExportId::PSEUDO => {
                Ok(Resolved { file, id, export: None, is_read_only: false, is_revoked: true })
            }
            resolved => resolved,
        }
    }
}
