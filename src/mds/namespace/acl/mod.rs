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
#[cfg(test)]
mod tests;

use super::{Caller, Inode, Permission};
use crate::mds::error::FsError;
use crate::xdr::{Decoder, Encoder, List, Xdr, XdrError, xdr_enum, xdr_struct, xdr_union};

pub(super) use mode::{apply_mode, inherit};

/// For a list that a client sets. It is read with its inode, so it has to stay short.
const ACL_ENTRIES_MAX: usize = 256;
/// A chmod may split each entry in two, and add some for the owner, the group and everyone.
const STORED_ENTRIES_MAX: usize = 4 * ACL_ENTRIES_MAX;

bitflags::bitflags! {
    /// The numbers are those of `aceflag4`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Inheritance: u32 {
        const FILES = 0x1;
        const FOLDERS = 0x2;
        const ONE_LEVEL = 0x4;
        /// The entry has no effect on the folder that holds it.
        const ONLY = 0x8;
    }
}

macro_rules! stored_as_bits {
    ($($name:ident),+) => {$(
        impl Xdr for $name {
            fn encode(&self, out: &mut Encoder) {
                out.put(&self.bits());
            }

            fn decode(input: &mut Decoder) -> Result<Self, XdrError> {
                input.get().map(Self::from_bits_truncate)
            }
        }
    )+};
}
stored_as_bits!(Inheritance, Permission);

xdr_enum! {
    pub enum Effect {
        Allow = 0,
        Deny = 1,
    }
}

xdr_union! {
    #[derive(Copy)]
    pub enum Principal {
        Owner = 0,
        OwningGroup = 1,
        /// Unlike a mode's others, it includes the owner and the group.
        Everyone = 2,
        User(u32) = 3,
        Group(u32) = 4,
    }
}

xdr_struct! {
    #[derive(Copy)]
    pub struct AclEntry {
        pub effect: Effect,
        pub who: Principal,
        pub permissions: Permission,
        pub inheritance: Inheritance,
    }

    pub struct Acl {
        entries: List<AclEntry, STORED_ENTRIES_MAX>,
        /// The most that an entry for a named user or group allows.
        limit: Permission,
    }
}

impl Principal {
    fn is_named(self) -> bool {
        matches!(self, Self::User(_) | Self::Group(_))
    }
}

impl AclEntry {
    fn new(effect: Effect, who: Principal, permissions: Permission) -> Self {
        Self { effect, who, permissions, inheritance: Inheritance::empty() }
    }

    fn is_effective(&self) -> bool {
        !self.inheritance.contains(Inheritance::ONLY)
    }

    pub fn is_inheritable(&self) -> bool {
        self.inheritance.intersects(Inheritance::FILES | Inheritance::FOLDERS)
    }

    /// The entry with no more effect than `kept`. What it hands down stays whole, which may take two.
    fn narrowed(self, kept: Permission) -> impl Iterator<Item = Self> {
        let here = Self::new(self.effect, self.who, self.permissions & kept);
        let parts = if !self.is_effective() || here.permissions == self.permissions {
            [Some(self), None]
        } else {
            let below = Self { inheritance: self.inheritance | Inheritance::ONLY, ..self };
            [(!here.permissions.is_empty()).then_some(here), self.is_inheritable().then_some(below)]
        };
        parts.into_iter().flatten()
    }
}

/// What a list says about someone. It may be silent on a permission.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Verdict {
    pub allowed: Permission,
    pub denied: Permission,
}

impl Acl {
    fn new(entries: impl IntoIterator<Item = AclEntry>) -> Self {
        Self { entries: entries.into_iter().collect(), limit: Permission::all() }
    }

    /// The entries as they are both enforced and shown.
    fn limited(&self) -> impl Iterator<Item = AclEntry> {
        self.entries.iter().flat_map(|entry| {
            let is_limited = entry.effect == Effect::Allow && entry.who.is_named();
            entry.narrowed(if is_limited { self.limit } else { Permission::all() })
        })
    }

    /// For each permission, the first entry that mentions it decides (RFC 8881 section 6.2.1).
    fn evaluate(&self, is_meant: impl Fn(Principal) -> bool) -> Verdict {
        let mut verdict = Verdict::default();
        for entry in self.limited().filter(|entry| entry.is_effective() && is_meant(entry.who)) {
            match entry.effect {
                Effect::Allow => verdict.allowed |= entry.permissions - verdict.denied,
                Effect::Deny => verdict.denied |= entry.permissions - verdict.allowed,
            }
        }
        verdict
    }

    pub(super) fn verdict(&self, caller: &Caller, inode: &Inode) -> Verdict {
        self.evaluate(|who| match who {
            Principal::Owner => caller.uid == inode.uid,
            Principal::OwningGroup => caller.is_in(inode.gid),
            Principal::Everyone => true,
            Principal::User(uid) => caller.uid == uid,
            Principal::Group(gid) => caller.is_in(gid),
        })
    }
}

impl Inode {
    /// Without a list of its own, one that says what the mode does.
    pub fn acl_entries(&self) -> Vec<AclEntry> {
        match &self.acl {
            Some(acl) => acl.limited().collect(),
            None => mode::as_acl(self.mode, self.is_folder()).entries.0,
        }
    }
}

/// Replaces the list, and with it the nine permission bits of the mode.
pub(super) fn set_acl(inode: &mut Inode, entries: &[AclEntry]) -> Result<(), FsError> {
    if entries.len() > ACL_ENTRIES_MAX {
        return Err(FsError::NoSpace);
    }
    let acl = if inode.is_folder() {
        Acl::new(entries.iter().copied())
    } else {
        let effective = entries.iter().filter(|entry| entry.is_effective());
        Acl::new(effective.map(|entry| AclEntry::new(entry.effect, entry.who, entry.permissions)))
    };
    mode::install(inode, acl);
    Ok(())
}
