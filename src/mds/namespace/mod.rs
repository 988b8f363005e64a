//! POSIX's rules for names, permissions and attributes. No NFS types, no clock and no I/O beyond the transaction.

mod acl;
#[cfg(test)]
mod acl_tests;
mod ancestors;
mod attributes;
mod create;
mod directory;
mod links;
mod permission;
mod remove;
mod rename;
mod snapshot_directory;
#[cfg(test)]
mod tests;
mod walk;
mod xattrs;

pub use self::acl::{acl_entries, set_acl};
pub use self::ancestors::{
    AncestorMemo, Ancestors, Depths, LINKS_SEARCHED_MAX, descends_from, lies_within, path_of, shown_path,
};
pub use self::attributes::{Changes, NewTime, change_attributes, drop_privileges};
pub use self::create::{LINKS_MAX, NewFile, check_new_name, create, link, make_root};
pub use self::directory::{
    DirectoryChange, NAME_BYTES_MAX, Name, attach, detach, listing, look_up, note_entries_changed, resolve,
};
pub use self::permission::Caller;
pub use self::remove::{delete, remove};
pub use self::rename::{NameIn, Rename};
pub use self::snapshot_directory::{
    add_snapshot_directory, is_copy_of, is_snapshot_directory, remove_snapshot_directory,
};
pub use self::walk::{DirectoryPage, Walk, WalkedFile};
pub use self::xattrs::{Expect, XattrName, remove_xattr, set_xattr, xattr, xattr_names};
