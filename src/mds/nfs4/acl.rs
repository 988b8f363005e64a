//! The wire form of the `acl` attribute (RFC 8881 section 6.2.1).

use fanfs_layout::{AclEntry, Effect, Inheritance, Permission, Principal};
use fanfs_xdr::nfs4::{Ace, AceFlags, AceType, Acl, Status};

use super::set_attributes::id;
use crate::namespace::acl_entries;
use crate::schema::Inode;

pub fn encode(inode: &Inode) -> Acl {
    acl_entries(inode).into_iter().map(Ace::from).collect()
}

fn decode_entry(ace: &Ace) -> Result<AclEntry, Status> {
    // The mark of an inherited entry belongs to the `dacl` attribute (section 6.4.3.2).
    let flags = ace.flags - AceFlags::IDENTIFIER_GROUP - AceFlags::INHERITED;
    let entry = AclEntry {
        effect: match ace.kind {
            AceType::Allow => Effect::Allow,
            AceType::Deny => Effect::Deny,
            AceType::Audit | AceType::Alarm => return Err(Status::AttrNotSupp),
        },
        who: match &ace.who[..] {
            b"OWNER@" => Principal::Owner,
            b"GROUP@" => Principal::OwningGroup,
            b"EVERYONE@" => Principal::Everyone,
            _ if ace.flags.contains(AceFlags::IDENTIFIER_GROUP) => Principal::Group(id(ace.who.clone())?),
            _ => Principal::User(id(ace.who.clone())?),
        },
        permissions: Permission::from_bits(ace.mask.bits()).ok_or(Status::Inval)?,
        inheritance: Inheritance::from_bits(flags.bits()).ok_or(Status::Inval)?,
    };
    // Section 6.2.1.4.1: it would apply to nothing.
    let is_void = entry.inheritance.contains(Inheritance::ONLY) && !entry.is_inheritable();
    if is_void { Err(Status::AttrNotSupp) } else { Ok(entry) }
}

pub fn decode(acl: &Acl) -> Result<Vec<AclEntry>, Status> {
    acl.iter().map(decode_entry).collect()
}
