//! Access control lists (RFC 8881 section 6).
//!
//! An inode stores a list only if it says more than a mode can. The mode is always a summary of the
//! list: the owner's and others' bits are what those get, and the group's bits are the most that the
//! group or anyone named gets, as with POSIX ACLs. So mode 600 means private, list or no list.
//!
//! Entries for named users and groups are kept as they were set, and a *limit* masks what they allow.
//! A chmod moves the limit, so a file that is made 600 and opened up later (mkstemp, rsync) still ends
//! up with what it inherited. [`mode`] has those rules.

mod mode;

use std::fmt::Debug;

use fanfs_layout::{ACL_ENTRIES_MAX, AclEntry, Effect, Permission, Principal};
use fanfs_xdr::{List, xdr_struct};
pub use mode::as_acl;

/// A chmod may split each entry in two, and add some for the owner, the group and everyone.
const STORED_ENTRIES_MAX: usize = 4 * ACL_ENTRIES_MAX;

xdr_struct! {
    pub struct Acl {
        entries: List<AclEntry, STORED_ENTRIES_MAX>,
        /// The most that an entry for a named user or group allows.
        limit: Permission,
    }

}

/// What a list says about someone. It may be silent on a permission.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    pub allowed: Permission,
    pub denied: Permission,
}

impl Acl {
    pub fn new(entries: impl IntoIterator<Item = AclEntry>) -> Self {
        Self { entries: entries.into_iter().collect(), limit: Permission::all() }
    }

    /// The entries as they are both enforced and shown.
    pub fn limited(&self) -> impl Iterator<Item = AclEntry> {
        self.entries.iter().flat_map(|entry| {
            let is_limited = entry.effect == Effect::Allow && entry.who.is_named();
            entry.narrowed(if is_limited { self.limit } else { Permission::all() })
        })
    }

    /// Gives what the entries for which `is_meant` holds allow and deny. For each permission, the first entry that
    /// mentions it decides (RFC 8881 section 6.2.1).
    pub fn evaluate(&self, is_meant: impl Fn(Principal) -> bool) -> Verdict {
        let mut verdict = Verdict::default();
        for entry in self.limited().filter(|entry| entry.is_effective() && is_meant(entry.who)) {
            match entry.effect {
                Effect::Allow => verdict.allowed |= entry.permissions - verdict.denied,
                Effect::Deny => verdict.denied |= entry.permissions - verdict.allowed,
            }
        }
        verdict
    }

    /// Gives the entries as they were set.
    pub fn entries(&self) -> &[AclEntry] {
        &self.entries
    }
}
