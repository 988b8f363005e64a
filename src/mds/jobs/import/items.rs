//! From an inode's attributes to the [`Item`] that imports and exports deal in, and back.

use fanfs_control::import::{Item, Kind, Owner, Xattr};
use fanfs_layout::FileId;
use fanfs_rt::clock;
use fanfs_xdr::List;

use crate::error::FsError;
use crate::namespace::{
    Caller, Expect, XattrName, acl_entries, remove_xattr, set_acl, set_xattr, xattr, xattr_names,
};
use crate::schema::{Body, Device, Inode, XATTR_VALUES, XATTRS_MAX, XattrEntry};
use crate::txn::Txn;

/// Gives all about an inode but its extended attributes.
pub fn bare_item(inode: &Inode) -> Item {
    let kind = match &inode.body {
        Body::File(body) => Kind::File { size: body.size },
        Body::Directory(_) => Kind::Directory,
        &Body::Block(Device { major, minor }) => Kind::Block { major, minor },
        &Body::Character(Device { major, minor }) => Kind::Character { major, minor },
        Body::Symlink(target) => Kind::Symlink(target.clone()),
        Body::Socket => Kind::Socket,
        Body::Fifo => Kind::Fifo,
    };
    Item {
        mode: inode.mode,
        acl: inode.acl.is_some().then(|| List(acl_entries(inode))),
        owner: Owner { uid: inode.uid, gid: inode.gid },
        links: inode.links,
        accessed: inode.accessed,
        ..Item::bare(kind, inode.modified)
    }
}

pub fn item_of(txn: &mut Txn, inode: &Inode) -> Result<Item, FsError> {
    Ok(Item { xattrs: xattrs_of(txn, inode)?, ..bare_item(inode) })
}

pub fn xattrs_of(txn: &mut Txn, inode: &Inode) -> Result<List<Xattr, XATTRS_MAX>, FsError> {
    let names = xattr_names(txn, inode)?;
    txn.preload(names.iter().map(|entry| XATTR_VALUES.at((inode.id, &entry.name))))?;
    let with_value = |XattrEntry { name, .. }| {
        let value = xattr(txn, &Caller::default(), inode, &XattrName::new(name.clone())?)?;
        Ok(Xattr { name, value })
    };
    names.into_iter().map(with_value).collect()
}

pub fn set_xattrs(txn: &mut Txn, file: FileId, xattrs: &[Xattr]) -> Result<(), FsError> {
    for Xattr { name, value } in xattrs {
        let name = XattrName::new(name.clone())?;
        set_xattr(txn, &Caller::default(), file, &name, value, Expect::Anything, clock::now())?;
    }
    Ok(())
}

/// Gives an inode the item's owner, mode and ACL. Not even an inherited ACL stays, since it could let in someone whom
/// the source keeps out.
pub fn take_permissions(inode: &mut Inode, item: &Item) -> Result<(), FsError> {
    inode.mode = item.mode & 0o7777;
    inode.uid = item.owner.uid;
    inode.gid = item.owner.gid;
    inode.acl = None;
    item.acl.as_ref().map_or(Ok(()), |entries| set_acl(inode, entries))
}

/// Gives a file the item's permissions and extended attributes, in place of its own.
pub fn take_attributes(txn: &mut Txn, file: FileId, item: &Item) -> Result<(), FsError> {
    let (inode, now) = (txn.inode_mut(file)?, clock::now());
    take_permissions(inode, item)?;
    inode.note_change(now);
    let inode = txn.inode(file)?;
    for old in xattr_names(txn, &inode)? {
        remove_xattr(txn, &Caller::default(), file, &XattrName::new(old.name)?, now)?;
    }
    set_xattrs(txn, file, &item.xattrs)
}
