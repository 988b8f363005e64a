//! The way from an inode to its names.
//!
//! The inode holds its newest name. Only a file with hard links has rows for the others.

use fanfs_layout::FileId;

use crate::error::FsError;
use crate::schema::{Body, LINKS, ParentLink, Row};
use crate::txn::Txn;

pub fn link_row(file: FileId, link: &ParentLink) -> Row<ParentLink> {
    LINKS.at((file, link.directory, &link.name))
}

pub(super) fn add_link(txn: &mut Txn, file: FileId, link: ParentLink) -> Result<(), FsError> {
    let inode = txn.inode_mut(file)?;
    inode.last_directory = None;
    if let Body::Directory(body) = &mut inode.body {
        body.parent = link.directory;
    }
    if let Some(earlier) = inode.link.replace(link) {
        txn.put(&link_row(file, &earlier), &earlier);
    }
    Ok(())
}

pub(super) fn remove_link(txn: &mut Txn, file: FileId, link: &ParentLink) -> Result<(), FsError> {
    let inode = txn.inode_for_update(file)?;
    if inode.link.as_ref() != Some(link) {
        txn.delete(&link_row(file, link));
        return Ok(());
    }
    let other =
        if inode.links > 1 && !inode.is_directory() { txn.scan(&LINKS.under(file), 1)?.pop() } else { None };
    if let Some(other) = &other {
        txn.delete(&link_row(file, other));
    }
    let inode = txn.inode_mut(file)?;
    inode.link = other;
    inode.last_directory = inode.file().is_ok().then_some(link.directory);
    Ok(())
}
