//! POSIX's rules for names, permissions and attributes. No NFS types, no clock and no I/O beyond the tables.

mod acl;
mod attributes;
mod create;
mod folder;
mod home;
mod inode;
mod new_names;
mod path_heads;
mod permission;
mod recent;
mod remove;
mod rename;
mod shelf;
#[cfg(test)]
mod tests;
mod walk;
mod xattrs;

pub use acl::set_acl;
pub use attributes::{Changes, NewTime, change_attributes, drop_privileges};
pub use create::{LINKS_MAX, create, link, make_root};
pub use fanfs_layout::{AclEntry, Effect, Inheritance, Permission, Principal};
pub use folder::{Cookie, Entry, FolderChange, NAME_BYTES_MAX, Name, listing_key};
pub use home::Home;
pub use inode::{Body, Device, FileBody, FolderBody, Inode, inode_key};
pub use new_names::NewNames;
pub use path_heads::{PathHead, PathHeads};
pub use permission::Caller;
pub use recent::RecentInodes;
pub use remove::{Unlinked, remove};
pub use rename::rename;
pub use shelf::NOWHERE;
pub use walk::Walk;
pub use xattrs::{Expect, XattrEntry, XattrName};
