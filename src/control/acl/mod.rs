//! The access control lists of other file systems, for imports and exports.
//!
//! Lists travel in fanfs's own form, which is NFSv4's. [`posix`] and [`nfs4`] convert from and to the extended
//! attributes in which Linux shows them, and [`gate`] takes the directories above a file into account. Where one form
//! cannot say what another does, someone loses access, and nobody gains any.

mod gate;
pub mod nfs4;
pub mod posix;
#[cfg(test)]
mod tests;

use bytes::Bytes;
use fanfs_layout::Effect::{Allow, Deny};
use fanfs_layout::Principal::{Everyone, Owner, OwningGroup};
use fanfs_layout::{ACL_ENTRIES_MAX, AclEntry, Inheritance, Permission, Principal};
use rustix::io::Errno;

pub use self::gate::Memberships;
use crate::import::Item;

/// The extended attributes that hold lists.
const XATTR_NAMES: [&str; 3] = [nfs4::XATTR_NAME, posix::ACCESS_XATTR_NAME, posix::DEFAULT_XATTR_NAME];
/// The flags of an entry that is for all that is made below a directory, and not for the directory itself.
const HANDED_DOWN: Inheritance = Inheritance::FILES.union(Inheritance::DIRECTORIES).union(Inheritance::ONLY);

/// The mode digit that someone is sure to have, if the entries for `is_meant` apply to them and those for
/// `may_be_meant` might.
fn assured_digit<'a>(
    entries: impl IntoIterator<Item = &'a AclEntry>,
    is_directory: bool,
    is_meant: impl Fn(Principal) -> bool,
    may_be_meant: impl Fn(Principal) -> bool,
) -> u32 {
    let (mut allowed, mut denied) = (Permission::empty(), Permission::empty());
    for entry in entries {
        let is_sure = entry.who == Everyone || is_meant(entry.who);
        match entry.effect {
            Allow if is_sure => allowed |= entry.permissions - denied,
            Deny if is_sure || may_be_meant(entry.who) => denied |= entry.permissions - allowed,
            Allow | Deny => {}
        }
    }
    // A directory's `w` also lets one add directories, and remove entries.
    if is_directory && (!allowed.contains(Permission::APPEND) || denied.contains(Permission::DELETE_CHILD)) {
        allowed -= Permission::WRITE;
    }
    allowed.digit()
}

impl Item {
    /// The entries that apply to the file itself. Without a list they say what its mode does.
    fn effective_entries(&self) -> Vec<AclEntry> {
        match &self.acl {
            Some(acl) => acl.iter().copied().filter(AclEntry::is_effective).collect(),
            None => posix::Acl::of_mode(self.mode).entries(self.is_directory()),
        }
    }

    /// The mode for a copy that cannot have the list.
    ///
    /// The mode that a file shows will not do: its group bits are the most that anyone named gets, and someone whom
    /// the list shuts out would count among the others.
    pub fn mode_without_acl(&self) -> u32 {
        let entries = self.effective_entries();
        let digit =
            |class| assured_digit(&entries, self.is_directory(), |who| who == class, Principal::is_named);
        self.mode & (!0o77 | digit(OwningGroup) << 3 | digit(Everyone))
    }

    /// Takes the file's list from the extended attributes that `value_of` gives, and says what was lost of it.
    pub fn read_acl(
        &mut self,
        names: &mut nfs4::Names,
        mut value_of: impl FnMut(&str) -> Result<Option<Bytes>, Errno>,
    ) -> Result<Option<String>, Errno> {
        let [nfs4, access, default] = XATTR_NAMES.map(&mut value_of);
        let converted = match (nfs4?, access?, default?) {
            (None, None, None) => return Ok(None),
            (Some(value), ..) => nfs4::decode(value, self, names),
            (None, access, default) => posix::decode(access.as_deref(), default.as_deref(), self)
                .map(|entries| (Some(entries), None)),
        };
        let (entries, loss) = converted.unwrap_or_else(|| {
            self.mode &= !0o77;
            (None, Some("its ACL cannot be understood, so only its owner has access".into()))
        });
        Ok(entries.and_then(|entries| self.set_acl(entries)).or(loss))
    }

    /// Sets the list, and says so if it has to be truncated. Since the first entry that matches decides, that gives
    /// nobody more, unless it takes a denial of deleting, or all that new files would inherit in place of the umask.
    fn set_acl(&mut self, mut entries: Vec<AclEntry>) -> Option<String> {
        let is_too_long = entries.len() > ACL_ENTRIES_MAX;
        if is_too_long {
            let rest = entries.split_off(ACL_ENTRIES_MAX - 3);
            let owners = Permission::of_digit(self.mode >> 6, self.is_directory());
            let denial = AclEntry::new(Deny, Everyone, Permission::of_digit(7, true) | Permission::DELETE);
            entries.extend([AclEntry::new(Allow, Owner, owners), denial]);
            if rest.iter().any(AclEntry::is_inheritable) {
                entries.push(AclEntry { inheritance: HANDED_DOWN, ..denial });
            }
        }
        self.acl = Some(entries.into_iter().collect());
        is_too_long.then(|| {
            format!("its ACL takes over {ACL_ENTRIES_MAX} entries, so the last ones lose their access")
        })
    }
}
