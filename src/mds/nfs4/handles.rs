//! The operations that move the current file handle, and ACCESS.

use bytes::Bytes;
use fanfs_layout::Permission;
use fanfs_store::Sequence;
use fanfs_xdr::List;
use fanfs_xdr::nfs4::{PutFhArgs, Status, *};

use super::compound::Compound;
use super::refusals::Refusal;
use super::sighting::Sighting;
use crate::error::FsError;
use crate::exports::Resolved;
use crate::namespace::{Name, look_up};
use crate::schema::{Body, DirectoryBody, Inode, ROOT};
use crate::txn::Retry;

/// Gives the directory that `inode` must be. For a symbolic link NFS has a status of its own, on which a client may go
/// and read it.
pub fn searchable(inode: &Inode) -> Result<DirectoryBody, Status> {
    match inode.body {
        Body::Symlink(_) => Err(Status::Symlink),
        _ => Ok(inode.directory()?),
    }
}

impl<'a> Compound<'a> {
    pub async fn put_fh(&mut self, PutFhArgs(handle): PutFhArgs) -> Result<(), Status> {
        let (exports, peer) = (self.exports, self.call.connection.peer());
        let resolved = exports.follow(peer, &handle)?;
        // A handle was only given out once its file was durable, so success depends on no commit.
        let found = match self.server.fs.db().peek_recent_inode(resolved.file) {
            Some(inode) if exports.holds_anywhere(peer, resolved) => resolved.holding(&inode),
            _ => self.locate(resolved).await?,
        };
        self.move_to(found);
        Ok(())
    }

    async fn locate(&self, resolved: Resolved<'a>) -> Result<Resolved<'a>, FsError> {
        let (fs, asker) = (&self.server.fs, (self.call.connection.peer(), self.uid()));
        let found = fs.run(Retry::Never, |tx| {
            // Without the lock, a call does not queue twice for a busy directory.
            let inode = tx.peek_inode(resolved.file)?.ok_or(FsError::Stale)?;
            self.exports.locate(tx, asker, resolved, &inode)
        });
        let mut dependency = Sequence::default();
        let found = found.await.merge_into(&mut dependency);
        if found.is_err() {
            Box::pin(fs.db().commits().durable(dependency)).await;
        }
        found
    }

    pub async fn put_root_fh(&mut self, _: PutRootFhArgs) -> Result<(), Status> {
        let root = self.exports.root(self.call.connection.peer());
        self.move_to(root.inspect_err(|&status| self.log_refusal(Refusal::of_export(status)))?);
        Ok(())
    }

    pub async fn put_pub_fh(&mut self, _: PutPubFhArgs) -> Result<(), Status> {
        self.put_root_fh(PutRootFhArgs).await
    }

    pub fn get_fh(&mut self) -> Result<(), Status> {
        let handle = self.exports.signed(self.resolved()?);
        self.reply.opaque(&handle);
        Ok(())
    }

    pub async fn save_fh(&mut self, _: SaveFhArgs) -> Result<(), Status> {
        self.saved = Some(self.current.ok_or(Status::NoFileHandle)?);
        Ok(())
    }

    pub async fn restore_fh(&mut self, _: RestoreFhArgs) -> Result<(), Status> {
        self.current = Some(self.saved.ok_or(Status::NoFileHandle)?);
        Ok(())
    }

    async fn child(&self, name: &Result<Name, FsError>) -> Result<(Resolved<'a>, Sighting), Status> {
        let (resolved, client) = (self.resolved()?, self.client()?.id);
        let (caller, exports, peer) = (self.caller(resolved), self.exports, self.call.connection.peer());
        self.run(|tx| {
            let directory = tx.inode(resolved.file)?;
            searchable(&directory)?;
            let name = name.as_ref().map_err(|&error| error)?;
            let entry = look_up(tx, &caller, &directory, name)?.ok_or(Status::NoEnt)?;
            let child = exports.child(tx, peer, resolved, &entry.name, entry.file)?.ok_or(Status::NoEnt)?;
            let sighting = Sighting::of(tx, entry.file, client)?;
            Ok((child.holding(&sighting.inode), sighting))
        })
        .await
    }

    async fn parent(&mut self) -> Result<Resolved<'a>, Status> {
        let resolved = self.resolved()?;
        let (caller, exports, peer) = (self.caller(resolved), self.exports, self.call.connection.peer());
        self.run(|tx| {
            let directory = tx.inode(resolved.file)?;
            let parent = searchable(&directory)?.parent;
            caller.check(&directory, Permission::EXECUTE)?;
            if resolved.file == ROOT {
                Err(Status::NoEnt)
            } else {
                Ok(exports.parent(tx, peer, resolved, parent)?.holding(&*tx.inode(parent)?))
            }
        })
        .await
    }

    pub async fn lookup(&mut self, LookupArgs(name): LookupArgs) -> Result<(), Status> {
        let (directory, name) = (self.resolved()?, Name::new(name));
        let child = self.child(&name).await;
        match (&child, &name) {
            (Err(Status::Perm), _) => self.log_refusal(Refusal::InsecurePort),
            (Err(Status::NoEnt), Ok(name)) if directory.is_pseudo() => {
                self.log_refusal(Refusal::NotExported(directory.file, Bytes::copy_from_slice(name.bytes())));
            }
            (Err(Status::NoEnt), Ok(name)) => {
                self.server.refusals.note_miss(&self.slot()?.arguments, directory.file, name.bytes())
            }
            _ => {}
        }
        let (child, sighting) = child?;
        self.move_to(child);
        self.sighting = Some(sighting);
        Ok(())
    }

    pub async fn lookup_parent(&mut self, _: LookupParentArgs) -> Result<(), Status> {
        self.parent().await.map(|parent| self.move_to(parent))
    }

    /// Gives the security flavours. That uses the current file handle up (RFC 8881 section 2.6.3.1.1.8).
    fn flavours(&mut self) -> SecInfoOk {
        self.current = None;
        SecInfoOk(List(vec![SecurityFlavor::Sys]))
    }

    pub async fn sec_info(&mut self, SecInfoArgs(name): SecInfoArgs) -> Result<SecInfoOk, Status> {
        self.child(&Name::new(name)).await.map(|_| self.flavours())
    }

    pub async fn sec_info_no_name(
        &mut self,
        SecInfoNoNameArgs(style): SecInfoNoNameArgs,
    ) -> Result<SecInfoOk, Status> {
        match style {
            SecInfoStyle::CurrentFh => self.resolved(),
            SecInfoStyle::Parent => self.parent().await,
        }
        .map(|_| self.flavours())
    }

    pub async fn access(&mut self, AccessArgs(asked): AccessArgs) -> Result<AccessOk, Status> {
        let resolved = self.resolved()?;
        let inode = match &self.sighting {
            Some(sighting) => sighting.inode.clone(),
            None => self.run(|tx| Ok(tx.inode(resolved.file)?)).await?,
        };
        let (caller, writable) = (self.caller(resolved), resolved.is_writable());
        let held = caller.permissions(&inode);
        let mut result = AccessOk { supported: AccessFlags::empty(), access: AccessFlags::empty() };
        let mut answer = |flags: AccessFlags, allowed: bool| {
            result.supported |= flags & asked;
            result.access.set(flags & asked, allowed);
        };
        let changes = AccessFlags::MODIFY | AccessFlags::EXTEND;
        answer(AccessFlags::READ, held.contains(Permission::READ));
        if inode.is_directory() {
            let searches = held.contains(Permission::EXECUTE);
            answer(AccessFlags::LOOKUP, searches);
            answer(changes, writable && searches && held.intersects(Permission::WRITE | Permission::APPEND));
            answer(AccessFlags::DELETE, writable && searches && caller.may_delete_children(&inode));
        } else {
            answer(AccessFlags::EXECUTE, held.contains(Permission::EXECUTE));
            answer(changes, writable && held.contains(Permission::WRITE));
        }
        if self.header.minor_version > 1 {
            answer(AccessFlags::XATTR_LIST, true);
            answer(AccessFlags::XATTR_READ, caller.check_read_xattrs(&inode).is_ok());
            answer(AccessFlags::XATTR_WRITE, writable && caller.check_write_xattrs(&inode).is_ok());
        }
        Ok(result)
    }
}
