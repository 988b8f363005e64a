//! The entries of access control lists (RFC 8881 section 6.2.1).

use bytes::Bytes;
use fanfs_xdr::nfs4::{Ace, AceFlags, AceMask, AceType};
use fanfs_xdr::{Decoder, Encoder, Xdr, XdrError, xdr_enum, xdr_struct, xdr_union};

/// The most entries in a list that is set. It is read with its inode, so it has to stay short.
pub const ACL_ENTRIES_MAX: usize = 256;

bitflags::bitflags! {
    /// The permissions that an ACL entry allows or denies. The numbers are those of `acemask4`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Permission: u32 {
        const READ = 0x1;
        /// Allows writing a file, or adding anything but a directory to a directory.
        const WRITE = 0x2;
        /// Allows adding a directory to a directory. Alone it opens no file, as a layout could not be held to
        /// appending.
        const APPEND = 0x4;
        const READ_NAMED_ATTRIBUTES = 0x8;
        const WRITE_NAMED_ATTRIBUTES = 0x10;
        const EXECUTE = 0x20;
        const DELETE_CHILD = 0x40;
        const READ_ATTRIBUTES = 0x80;
        const WRITE_TIMES = 0x100;
        const WRITE_RETENTION = 0x200;
        const WRITE_RETENTION_HOLD = 0x400;
        const DELETE = 0x1_0000;
        const READ_ACL = 0x2_0000;
        const WRITE_ACL = 0x4_0000;
        const WRITE_OWNER = 0x8_0000;
        const SYNCHRONIZE = 0x10_0000;
    }
}

impl Permission {
    /// The permissions that everybody has, whatever an ACL says.
    pub const ANYONES: Self = Self::READ_ATTRIBUTES.union(Self::READ_ACL).union(Self::SYNCHRONIZE);
    /// The permissions that the owner has, whatever an ACL says.
    pub const OWNERS: Self = Self::WRITE_TIMES.union(Self::WRITE_ACL);
    pub const BEYOND_THE_MODE: Self = Self::OWNERS.union(Self::DELETE).union(Self::WRITE_OWNER);
    /// The permissions that are checked. The others are only stored.
    pub const ENFORCED: Self = Self::of_digit(7, true).union(Self::BEYOND_THE_MODE);

    /// The permissions that the lowest three bits of a mode allow.
    pub const fn of_digit(digit: u32, is_directory: bool) -> Self {
        let write = Self::WRITE.union(Self::APPEND);
        let write = if is_directory { write.union(Self::DELETE_CHILD) } else { write };
        (if digit & 4 != 0 { Self::READ } else { Self::empty() })
            .union(if digit & 2 != 0 { write } else { Self::empty() })
            .union(if digit & 1 != 0 { Self::EXECUTE } else { Self::empty() })
    }

    pub fn digit(self) -> u32 {
        let bit = |permission| u32::from(self.contains(permission));
        bit(Self::READ) << 2 | bit(Self::WRITE) << 1 | bit(Self::EXECUTE)
    }
}

bitflags::bitflags! {
    /// How an ACL entry is passed on to new files and directories. The numbers are those of `aceflag4`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Inheritance: u32 {
        const FILES = 0x1;
        const DIRECTORIES = 0x2;
        const ONE_LEVEL = 0x4;
        /// The entry has no effect on the directory that holds it.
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
        /// Any user. Unlike a mode's others, this includes the owner and the group.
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
}

impl Principal {
    pub fn is_named(self) -> bool {
        matches!(self, Self::User(_) | Self::Group(_))
    }
}

impl AclEntry {
    /// The entry with no more effect than `kept`. What it hands down stays whole, which may take two.
    pub fn narrowed(self, kept: Permission) -> impl Iterator<Item = Self> {
        let here = Self::new(self.effect, self.who, self.permissions & kept);
        let parts = if !self.is_effective() || here.permissions == self.permissions {
            [Some(self), None]
        } else {
            let below = Self { inheritance: self.inheritance | Inheritance::ONLY, ..self };
            [(!here.permissions.is_empty()).then_some(here), self.is_inheritable().then_some(below)]
        };
        parts.into_iter().flatten()
    }

    pub fn new(effect: Effect, who: Principal, permissions: Permission) -> Self {
        Self { effect, who, permissions, inheritance: Inheritance::empty() }
    }

    pub fn is_effective(&self) -> bool {
        !self.inheritance.contains(Inheritance::ONLY)
    }

    pub fn is_inheritable(&self) -> bool {
        self.inheritance.intersects(Inheritance::FILES | Inheritance::DIRECTORIES)
    }
}

impl From<AclEntry> for Ace {
    fn from(entry: AclEntry) -> Self {
        let (who, flags) = match entry.who {
            Principal::Owner => (Bytes::from("OWNER@"), AceFlags::empty()),
            Principal::OwningGroup => ("GROUP@".into(), AceFlags::empty()),
            Principal::Everyone => ("EVERYONE@".into(), AceFlags::empty()),
            Principal::User(uid) => (uid.to_string().into(), AceFlags::empty()),
            Principal::Group(gid) => (gid.to_string().into(), AceFlags::IDENTIFIER_GROUP),
        };
        Self {
            kind: if entry.effect == Effect::Allow { AceType::Allow } else { AceType::Deny },
            flags: flags | AceFlags::from_bits_retain(entry.inheritance.bits()),
            mask: AceMask::from_bits_retain(entry.permissions.bits()),
            who,
        }
    }
}
