//! An inode's access control list, and how setting it, chmod and create keep it in step with the mode.

use fanfs_layout::{ACL_ENTRIES_MAX, AclEntry, Inheritance, Principal};

use super::permission::Caller;
use crate::acl::{Acl, Verdict, as_acl};
use crate::error::FsError;
use crate::schema::Inode;

const NINE_BITS: u32 = 0o777;

/// Gives the inode's list. Without one of its own, that is one which says what the mode does.
pub fn acl_entries(inode: &Inode) -> Vec<AclEntry> {
    match &inode.acl {
        Some(acl) => acl.limited().collect(),
        None => as_acl(inode.mode, inode.is_directory()).entries().to_vec(),
    }
}

/// Gives what `acl`, which is that of `inode`, says about `caller`.
pub fn verdict_of(acl: &Acl, caller: &Caller, inode: &Inode) -> Verdict {
    acl.evaluate(|who| match who {
        Principal::Owner => caller.uid == inode.uid,
        Principal::OwningGroup => caller.is_in(inode.gid),
        Principal::Everyone => true,
        Principal::User(uid) => caller.uid == uid,
        Principal::Group(gid) => caller.is_in(gid),
    })
}

/// Replaces the list, and with it the nine permission bits of the mode.
pub fn set_acl(inode: &mut Inode, entries: &[AclEntry]) -> Result<(), FsError> {
    if entries.len() > ACL_ENTRIES_MAX {
        return Err(FsError::NoSpace);
    }
    let acl = if inode.is_directory() {
        Acl::new(entries.iter().copied())
    } else {
        let effective = entries.iter().filter(|entry| entry.is_effective());
        Acl::new(effective.map(|entry| AclEntry::new(entry.effect, entry.who, entry.permissions)))
    };
    install(inode, acl);
    Ok(())
}

fn install(inode: &mut Inode, acl: Acl) {
    inode.mode = inode.mode & !NINE_BITS | acl.mode();
    inode.acl = (!acl.says_no_more_than(inode.mode, inode.is_directory())).then_some(acl);
}

/// Applies a `chmod`. A group bit that stays set gives the group nothing that only a named user had.
pub fn apply_mode(inode: &mut Inode, mode: u32) {
    let gained = mode & !inode.mode;
    inode.mode = mode;
    if let Some(acl) = inode.acl.take() {
        install(inode, acl.bounded_by(mode, gained, inode.is_directory()));
    }
}

/// Gives what a new file or directory inherits of one of its parent's entries (RFC 8881 section 6.4.3).
fn handed_down(entry: &AclEntry, to_directory: bool) -> Option<AclEntry> {
    let flags = entry.inheritance;
    let applies = flags.contains(if to_directory { Inheritance::DIRECTORIES } else { Inheritance::FILES });
    let goes_on = to_directory && entry.is_inheritable() && !flags.contains(Inheritance::ONE_LEVEL);
    let inheritance = match (applies, goes_on) {
        (true, true) => flags - Inheritance::ONLY,
        (false, true) => flags | Inheritance::ONLY,
        (true, false) => Inheritance::empty(),
        (false, false) => return None,
    };
    Some(AclEntry { inheritance, ..*entry })
}

/// Gives a new inode what `directory` hands down. `asked` is its creator's mode before the umask, which
/// is ignored if an inherited entry applies (RFC 8275 section 5).
pub fn inherit(inode: &mut Inode, directory: &Inode, asked: u32) {
    let (Some(parent), is_directory) = (&directory.acl, inode.is_directory()) else { return };
    let acl = Acl::new(parent.entries().iter().filter_map(|entry| handed_down(entry, is_directory)));
    let mut effective = acl.entries().iter().filter(|entry| entry.is_effective()).peekable();
    let (mode, gained) = if effective.peek().is_none() {
        (inode.mode, inode.mode)
    } else if effective.any(|entry| entry.who == Principal::Owner) {
        (asked, 0)
    } else {
        // Sharing a directory with one colleague must not lock its owner out of new files.
        (asked, asked & 0o700)
    };
    if !acl.entries().is_empty() {
        install(inode, acl.bounded_by(mode, gained, is_directory));
    }
}
