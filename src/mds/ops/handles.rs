//! The operations that move the current file handle, and ACCESS.

use bytes::Bytes;
use fanfs_xdr::List;
use fanfs_xdr::nfs4::*;

use super::compound::Compound;
use crate::exports::Place;
use crate::namespace::{Body, FolderBody, Inode, Name, Permission};
use crate::refusals::Refusal;
use crate::volume::ROOT;

/// For a symbolic link NFS has a status of its own, on which a client may go and read it.
pub fn searchable(inode: &Inode) -> Result<FolderBody, Status> {
    match inode.body {
        Body::Symlink(_) => Err(Status::Symlink),
        _ => Ok(inode.folder()?),
    }
}

impl<'a> Compound<'a> {
    pub async fn put_fh(&mut self, PutFhArgs(handle): PutFhArgs) -> Result<(), Status> {
        let (exports, peer) = (self.exports, self.call.connection.peer());
        let place = exports.follow(peer, &handle)?;
        // A handle was only given out once its file was durable, so success depends on no commit.
        let (found, depends_on) = self.server.transact(|core| {
            let inode = core.tables.view_inode(place.file)?;
            exports.locate(&mut core.tables, (peer, self.uid()), place, &inode)
        });
        if found.is_err() {
            Box::pin(self.server.commits.durable(depends_on)).await;
        }
        self.move_to(found?);
        Ok(())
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
        let handle = self.exports.signed(self.place()?);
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

    async fn child(&mut self, name: Bytes) -> Result<Place<'a>, Status> {
        let (place, name) = (self.place()?, Name::new(name));
        let (caller, exports, peer) = (self.caller(place), self.exports, self.call.connection.peer());
        self.run(|core| {
            let folder = core.tables.view_inode(place.file)?;
            searchable(&folder)?;
            let entry = core
                .tables
                .look_up(&caller, &folder, name.as_ref().map_err(|&error| error)?)?
                .ok_or(Status::NoEnt)?;
            let child = exports.child(&mut core.tables, peer, place, &entry.name, entry.file)?;
            Ok(child.ok_or(Status::NoEnt)?.holding(&*core.tables.view_inode(entry.file)?))
        })
        .await
    }

    async fn parent(&mut self) -> Result<Place<'a>, Status> {
        let place = self.place()?;
        let (caller, exports, peer) = (self.caller(place), self.exports, self.call.connection.peer());
        self.run(|core| {
            let folder = core.tables.view_inode(place.file)?;
            let parent = searchable(&folder)?.parent;
            caller.check(&folder, Permission::EXECUTE)?;
            if place.file == ROOT {
                Err(Status::NoEnt)
            } else {
                Ok(exports
                    .parent(&mut core.tables, peer, place, parent)?
                    .holding(&*core.tables.view_inode(parent)?))
            }
        })
        .await
    }

    pub async fn lookup(&mut self, LookupArgs(name): LookupArgs) -> Result<(), Status> {
        let (folder, child) = (self.place()?, self.child(name.clone()).await);
        match child {
            Err(Status::Perm) => self.log_refusal(Refusal::InsecurePort),
            Err(Status::NoEnt) if folder.is_passage() => {
                self.log_refusal(Refusal::NotExported(folder.file, Bytes::copy_from_slice(&name)));
            }
            Err(Status::NoEnt) => self.server.refusals.note_miss(&self.turn()?.arguments, folder.file, &name),
            _ => {}
        }
        child.map(|child| self.move_to(child))
    }

    pub async fn lookup_parent(&mut self, _: LookupParentArgs) -> Result<(), Status> {
        self.parent().await.map(|parent| self.move_to(parent))
    }

    /// It uses the current file handle up (RFC 8881 section 2.6.3.1.1.8).
    fn flavours(&mut self) -> SecInfoOk {
        self.current = None;
        SecInfoOk(List(vec![SecurityFlavor::Sys]))
    }

    pub async fn sec_info(&mut self, SecInfoArgs(name): SecInfoArgs) -> Result<SecInfoOk, Status> {
        self.child(name).await.map(|_| self.flavours())
    }

    pub async fn sec_info_no_name(
        &mut self,
        SecInfoNoNameArgs(style): SecInfoNoNameArgs,
    ) -> Result<SecInfoOk, Status> {
        match style {
            SecInfoStyle::CurrentFh => self.place(),
            SecInfoStyle::Parent => self.parent().await,
        }
        .map(|_| self.flavours())
    }

    pub async fn access(&mut self, AccessArgs(asked): AccessArgs) -> Result<AccessOk, Status> {
        let place = self.place()?;
        let inode = self.run(|core| Ok(core.tables.view_inode(place.file)?)).await?;
        let (caller, writable) = (self.caller(place), place.is_writable());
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
