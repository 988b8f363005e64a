//! CREATE, LINK, REMOVE, RENAME and READLINK.

use fanfs_layout::FileId;
use fanfs_xdr::nfs4::{Attribute, Bitmap, CreateType, ReadLinkArgs, Status, *};
use fanfs_xdr::xdr_struct;

use super::compound::Compound;
use super::set_attributes::Wanted;
use crate::namespace::{DirectoryChange, Name, NameIn, NewFile};
use crate::policy::note_used_without_data;
use crate::schema::{Body, Device};

xdr_struct! {
    struct Created {
        pub file: FileId,
        pub change: ChangeInfo,
    }
}

impl From<DirectoryChange> for ChangeInfo {
    fn from(DirectoryChange { before, after }: DirectoryChange) -> Self {
        Self { atomic: true, before, after }
    }
}

impl Compound<'_> {
    pub async fn create(&mut self, arguments: CreateArgs) -> Result<CreateOk, Status> {
        let resolved = self.resolved()?.writable()?;
        let device = |DeviceNumbers { major, minor }| Device { major, minor };
        let body = match arguments.kind {
            CreateType::Directory => Body::empty_directory(resolved.file),
            CreateType::Symlink(target) => Body::Symlink(target),
            CreateType::Block(numbers) => Body::Block(device(numbers)),
            CreateType::Character(numbers) => Body::Character(device(numbers)),
            CreateType::Socket => Body::Socket,
            CreateType::Fifo => Body::Fifo,
            CreateType::Regular | CreateType::AttributeDirectory | CreateType::NamedAttribute => {
                return Err(Status::BadType);
            }
        };
        let (caller, name) = (self.caller(resolved), Name::new(arguments.name)?);
        let wanted = Wanted::at_creation(&arguments.attributes, self.header.minor_version)?;
        let new = || NewFile { name: &name, body: body.clone(), attributes: &wanted.changes };
        let create = self.run_once(|tx| {
            let (file, change) = tx.create(&caller, resolved.file, new())?;
            Ok(Created { file, change: change.into() })
        });
        let Created { file, change } = create.await?;
        self.move_to(resolved.with(file));
        Ok(CreateOk {
            change,
            attributes_set: arguments.attributes.mask.difference(Bitmap::of(&[Attribute::Size])),
        })
    }

    pub async fn link(&mut self, LinkArgs(name): LinkArgs) -> Result<LinkOk, Status> {
        let (source, resolved, client) =
            (self.saved_resolved()?, self.resolved()?.writable()?, self.client()?);
        if !source.shares_export_with(resolved) {
            return Err(Status::XDev);
        }
        let (caller, name) = (self.caller(source.writable()?), Name::new(name)?);
        self.run_once(|tx| Ok(LinkOk(tx.link(&caller, client.id, resolved.file, &name, source.file)?.into())))
            .await
    }

    pub async fn remove(&mut self, RemoveArgs(name): RemoveArgs) -> Result<RemoveOk, Status> {
        let (resolved, client) = (self.resolved()?.writable()?, self.client()?);
        let (caller, name) = (self.caller(resolved), Name::new(name)?);
        let (exports, peer) = (self.exports, self.call.connection.peer());
        self.run_once(|tx| {
            exports.check_movable(tx, peer, resolved.file, name.bytes())?;
            Ok(RemoveOk(tx.remove(&caller, client.id, resolved.file, &name)?.into()))
        })
        .await
    }

    pub async fn rename(&mut self, arguments: RenameArgs) -> Result<RenameOk, Status> {
        let (from, to, client) =
            (self.saved_resolved()?.writable()?, self.resolved()?.writable()?, self.client()?);
        if !from.shares_export_with(to) {
            return Err(Status::XDev);
        }
        let (caller, old_name, new_name) =
            (self.caller(to), Name::new(arguments.old_name)?, Name::new(arguments.new_name)?);
        let (exports, peer) = (self.exports, self.call.connection.peer());
        self.run_once(|tx| {
            exports.check_movable(tx, peer, from.file, old_name.bytes())?;
            exports.check_movable(tx, peer, to.file, new_name.bytes())?;
            let (old, new) = (
                NameIn { directory: from.file, name: &old_name },
                NameIn { directory: to.file, name: &new_name },
            );
            let [source, target] = tx.rename(&caller, client.id, old, new)?;
            Ok(RenameOk { source: source.into(), target: target.into() })
        })
        .await
    }

    pub async fn read_link(&mut self, _: ReadLinkArgs) -> Result<ReadLinkOk, Status> {
        let file = self.resolved()?.file;
        self.run(|tx| {
            let inode = tx.inode(file)?;
            let Body::Symlink(target) = &inode.body else { return Err(Status::WrongType) };
            note_used_without_data(tx, &inode)?;
            Ok(ReadLinkOk(target.clone()))
        })
        .await
    }
}
