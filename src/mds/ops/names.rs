//! CREATE, LINK, REMOVE, RENAME and READLINK.

use fanfs_layout::FileId;
use fanfs_rt::clock;
use fanfs_xdr::nfs4::*;

use super::compound::Compound;
use super::set_attributes::Wanted;
use crate::core::Core;
use crate::error::FsError;
use crate::namespace::{self, Body, Device, FolderChange, Name};
use crate::state::Use;

impl From<FolderChange> for ChangeInfo {
    fn from(FolderChange { before, after }: FolderChange) -> Self {
        Self { atomic: true, before, after }
    }
}

impl Core {
    /// A delegation also promises that the file keeps its names (RFC 8881 section 10.4.4). The change has
    /// been made by now, which shows that the caller may make it; it is undone if it has to wait.
    fn keep_promises(
        &mut self,
        client: ClientId,
        files: impl IntoIterator<Item = FileId>,
    ) -> Result<(), Status> {
        let delegated: Vec<_> =
            files.into_iter().filter(|&file| self.state.may_be_delegated_to_another(client, file)).collect();
        if delegated.is_empty() {
            return Ok(());
        }
        self.tables.undo();
        self.state.check_not_in_grace()?;
        for file in delegated {
            self.clear_delegations(Some(client), file, Use::Change)?;
        }
        Err(FsError::Wait.into())
    }
}

impl Compound<'_> {
    pub async fn create(&mut self, arguments: CreateArgs) -> Result<CreateOk, Status> {
        let place = self.place()?.writable()?;
        let device = |DeviceNumbers { major, minor }| Device { major, minor };
        let body = match arguments.kind {
            CreateType::Directory => Body::empty_folder(place.file),
            CreateType::Symlink(target) => Body::Symlink(target),
            CreateType::Block(numbers) => Body::Block(device(numbers)),
            CreateType::Character(numbers) => Body::Character(device(numbers)),
            CreateType::Socket => Body::Socket,
            CreateType::Fifo => Body::Fifo,
            CreateType::Regular | CreateType::AttributeDirectory | CreateType::NamedAttribute => {
                return Err(Status::BadType);
            }
        };
        let (caller, name) = (self.caller(place), Name::new(arguments.name)?);
        let wanted = Wanted::at_creation(&arguments.attributes, self.header.minor_version)?;
        let (inode, change) = self
            .run(|core| {
                let folder = core.tables.inode(place.file)?;
                Ok(namespace::create(
                    &mut core.tables,
                    &caller,
                    folder,
                    &name,
                    body.clone(),
                    &wanted.changes,
                    clock::now(),
                )?)
            })
            .await?;
        self.move_to(place.with(inode.id));
        Ok(CreateOk {
            change: change.into(),
            attributes_set: arguments.attributes.mask.difference(Bitmap::of(&[Attribute::Size])),
        })
    }

    pub async fn link(&mut self, LinkArgs(name): LinkArgs) -> Result<LinkOk, Status> {
        let (source, place, client) = (self.saved_place()?, self.place()?.writable()?, self.client()?);
        if !source.shares_export_with(place) {
            return Err(Status::XDev);
        }
        let (caller, name) = (self.caller(source.writable()?), Name::new(name)?);
        self.run(|core| {
            let (folder, inode) = (core.tables.inode(place.file)?, core.tables.inode(source.file)?);
            let change = namespace::link(&mut core.tables, &caller, folder, &name, inode, clock::now())?;
            core.keep_promises(client, [source.file])?;
            core.review(source.file)?;
            Ok(LinkOk(change.into()))
        })
        .await
    }

    pub async fn remove(&mut self, RemoveArgs(name): RemoveArgs) -> Result<RemoveOk, Status> {
        let (place, client) = (self.place()?.writable()?, self.client()?);
        let (caller, name) = (self.caller(place), Name::new(name)?);
        let (exports, peer) = (self.exports, self.call.connection.peer());
        self.run(|core| {
            exports.check_movable(&mut core.tables, peer, place.file, name.bytes())?;
            let folder = core.tables.inode(place.file)?;
            let (unlinked, change) =
                namespace::remove(&mut core.tables, &caller, folder, &name, clock::now())?;
            core.keep_promises(client, unlinked.0.file().is_ok().then_some(unlinked.0.id))?;
            core.dispose_and_review(unlinked)?;
            Ok(RemoveOk(change.into()))
        })
        .await
    }

    pub async fn rename(&mut self, arguments: RenameArgs) -> Result<RenameOk, Status> {
        let (from, to, client) = (self.saved_place()?.writable()?, self.place()?.writable()?, self.client()?);
        if !from.shares_export_with(to) {
            return Err(Status::XDev);
        }
        let (caller, old_name, new_name) =
            (self.caller(to), Name::new(arguments.old_name)?, Name::new(arguments.new_name)?);
        let (exports, peer) = (self.exports, self.call.connection.peer());
        self.run(|core| {
            exports.check_movable(&mut core.tables, peer, from.file, old_name.bytes())?;
            exports.check_movable(&mut core.tables, peer, to.file, new_name.bytes())?;
            let (source, target) = (core.tables.inode(from.file)?, core.tables.inode(to.file)?);
            let renamed = namespace::rename(
                &mut core.tables,
                &caller,
                (source, &old_name),
                (target, &new_name),
                clock::now(),
            )?;
            let touched = renamed.moved.iter().chain(renamed.replaced.as_ref().map(|replaced| &replaced.0));
            core.keep_promises(client, touched.filter(|inode| inode.file().is_ok()).map(|inode| inode.id))?;
            renamed.replaced.map(|replaced| core.dispose_and_review(replaced)).transpose()?;
            if let Some(moved) = renamed.moved {
                core.review_renamed(moved)?;
            }
            Ok(RenameOk { source: renamed.source.into(), target: renamed.target.into() })
        })
        .await
    }

    pub async fn read_link(&mut self, _: ReadLinkArgs) -> Result<ReadLinkOk, Status> {
        let file = self.place()?.file;
        self.run(|core| {
            let inode = core.tables.inode(file)?;
            let Body::Symlink(target) = &inode.body else { return Err(Status::WrongType) };
            core.note_used_without_data(&inode);
            Ok(ReadLinkOk(target.clone()))
        })
        .await
    }
}
