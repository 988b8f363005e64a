//! Access control lists (RFC 8881 section 6).

use bytes::Bytes;

use crate::{List, xdr_enum, xdr_struct};

/// The most entries in an ACL: about as many as fit the 64 KiB that Linux allows.
pub const ACES_MAX: usize = 2048;

/// The value of the `acl` attribute.
pub type Acl = List<Ace, ACES_MAX>;

xdr_enum! {
    pub enum AceType {
        Allow = 0,
        Deny = 1,
        Audit = 2,
        Alarm = 3,
    }
}

xdr_flags! {
    pub struct AclSupport {
        const ALLOW = 0x1;
        const DENY = 0x2;
        const AUDIT = 0x4;
        const ALARM = 0x8;
    }

    pub struct AceFlags {
        const FILE_INHERIT = 0x1;
        const DIRECTORY_INHERIT = 0x2;
        const NO_PROPAGATE_INHERIT = 0x4;
        const INHERIT_ONLY = 0x8;
        const SUCCESSFUL_ACCESS = 0x10;
        const FAILED_ACCESS = 0x20;
        const IDENTIFIER_GROUP = 0x40;
        const INHERITED = 0x80;
    }

    /// The permissions of an ACL entry. On a directory the first three mean list, add a file and add a subdirectory.
    pub struct AceMask {
        const READ_DATA = 0x1;
        const WRITE_DATA = 0x2;
        const APPEND_DATA = 0x4;
        const READ_NAMED_ATTRS = 0x8;
        const WRITE_NAMED_ATTRS = 0x10;
        const EXECUTE = 0x20;
        const DELETE_CHILD = 0x40;
        const READ_ATTRIBUTES = 0x80;
        const WRITE_ATTRIBUTES = 0x100;
        const WRITE_RETENTION = 0x200;
        const WRITE_RETENTION_HOLD = 0x400;
        const DELETE = 0x1_0000;
        const READ_ACL = 0x2_0000;
        const WRITE_ACL = 0x4_0000;
        const WRITE_OWNER = 0x8_0000;
        const SYNCHRONIZE = 0x10_0000;
    }
}

xdr_struct! {
    pub struct Ace {
        pub kind: AceType,
        pub flags: AceFlags,
        pub mask: AceMask,
        pub who: Bytes,
    }
}
