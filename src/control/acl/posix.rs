//! POSIX ACLs, as Linux has them in extended attributes: a version, then a tag, permissions and an id for each entry.
//!
//! Under such a list one class decides: the owner, a named user, all groups that match, or the others. In NFSv4's
//! form, denials keep a class from falling through to those behind it.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut};
use fanfs_layout::Effect::{Allow, Deny};
use fanfs_layout::Principal::{Everyone, Group, Owner, OwningGroup, User};
use fanfs_layout::{AclEntry, Inheritance, Permission, Principal};

use super::{HANDED_DOWN, assured_digit};
use crate::import::Item;

pub const ACCESS_XATTR_NAME: &str = "system.posix_acl_access";
pub const DEFAULT_XATTR_NAME: &str = "system.posix_acl_default";

const VERSION: u32 = 2;
const ENTRY_BYTES: usize = 8;
const NO_ID: u32 = u32::MAX;

const USER_OBJ: u16 = 0x01;
const USER: u16 = 0x02;
const GROUP_OBJ: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHER: u16 = 0x20;

/// A list whose mask has been applied. Each permission is a mode digit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Acl {
    owner: u32,
    users: BTreeMap<u32, u32>,
    group: u32,
    groups: BTreeMap<u32, u32>,
    others: u32,
}

/// What POSIX ACLs can say of a file's list.
pub struct Lists {
    pub access: Acl,
    pub default: Option<Acl>,
    /// Whether nobody loses a permission.
    pub is_whole: bool,
}

fn is_group(who: Principal) -> bool {
    matches!(who, OwningGroup | Group(_))
}

impl Acl {
    pub(super) fn of_mode(mode: u32) -> Self {
        Self { owner: mode >> 6 & 7, group: mode >> 3 & 7, others: mode & 7, ..Self::default() }
    }

    fn decode(value: &[u8]) -> Option<Self> {
        let entries = value.strip_prefix(&VERSION.to_le_bytes()).filter(|it| it.len() % ENTRY_BYTES == 0)?;
        let entries = entries
            .chunks_exact(ENTRY_BYTES)
            .map(|mut entry| (entry.get_u16_le(), u32::from(entry.get_u16_le()) & 7, entry.get_u32_le()));
        let mask = entries.clone().find(|&(tag, ..)| tag == MASK).map_or(7, |(_, digit, _)| digit);
        let mut acl = Self::default();
        for (tag, digit, id) in entries {
            match tag {
                USER_OBJ => acl.owner = digit,
                USER => _ = acl.users.entry(id).or_insert(digit & mask),
                GROUP_OBJ => acl.group = digit & mask,
                GROUP => _ = acl.groups.entry(id).or_insert(digit & mask),
                MASK => {}
                OTHER => acl.others = digit,
                _ => return None,
            }
        }
        // A user namespace shows an id that it does not map as this one, and so hides who is shut out.
        let is_known = !acl.users.contains_key(&NO_ID) && !acl.groups.contains_key(&NO_ID);
        is_known.then_some(acl)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut value = VERSION.to_le_bytes().to_vec();
        let mut put = |tag, digit: u32, id| {
            value.put_u16_le(tag);
            value.put_u16_le(digit as u16);
            value.put_u32_le(id);
        };
        put(USER_OBJ, self.owner, NO_ID);
        for (&uid, &digit) in self.users.iter() {
            put(USER, digit, uid);
        }
        put(GROUP_OBJ, self.group, NO_ID);
        for (&gid, &digit) in self.groups.iter() {
            put(GROUP, digit, gid);
        }
        if !self.users.is_empty() || !self.groups.is_empty() {
            let mask = self.users.values().chain(self.groups.values()).fold(self.group, |all, it| all | it);
            // Linux does not look at a list whose mask is empty, and would count everyone named among the others.
            put(MASK, if mask == 0 { self.others } else { mask }, NO_ID);
        }
        put(OTHER, self.others, NO_ID);
        value
    }

    pub(super) fn entries(&self, is_directory: bool) -> Vec<AclEntry> {
        let users = self.users.iter().map(|(&uid, &digit)| (User(uid), digit));
        let groups = self.groups.iter().map(|(&gid, &digit)| (Group(gid), digit));
        let groups = Vec::from_iter([(OwningGroup, self.group)].into_iter().chain(groups));
        let offered = groups.iter().fold(self.others, |all, (_, digit)| all | digit);
        let offered_to_owner = self.users.values().fold(offered, |all, digit| all | digit);

        let permissions = |digit| Permission::of_digit(digit, is_directory);
        let allow = |(who, digit): (Principal, u32)| match who.is_named() {
            true => AclEntry::new(Allow, who, permissions(digit)),
            false => AclEntry::new(Allow, who, permissions(digit) | Permission::ANYONES),
        };
        let deny = |(who, digit): (Principal, u32), offered: u32| {
            // A user who is named only to be shut out stays so when a chmod lets the others in.
            let offered = if digit == 0 && matches!(who, User(_)) { 7 } else { offered };
            AclEntry::new(Deny, who, permissions(offered & !digit))
        };
        let mut entries = vec![allow((Owner, self.owner)), deny((Owner, self.owner), offered_to_owner)];
        entries.extend(users.flat_map(|user| [allow(user), deny(user, offered)]));
        entries.extend(groups.iter().map(|&group| allow(group)));
        entries.extend(groups.iter().map(|&group| deny(group, self.others)));
        entries.push(allow((Everyone, self.others)));
        entries.retain(|entry| !entry.permissions.is_empty());
        entries
    }

    /// Drops each `w` that lacks its `x`. A change to a directory needs `w` and `x` in one entry, where NFSv4 would add
    /// up those of two groups.
    fn without_idle_writes(mut self) -> Self {
        if self.groups.values().chain([&self.group]).any(|digit| digit & 1 != 0) {
            let digits = self.groups.values_mut().chain([&mut self.group]);
            for digit in digits {
                if *digit & 1 == 0 {
                    *digit &= !2;
                }
            }
        }
        self
    }

    /// The list that names everyone whom `entries` name, with what `digit` gives each class.
    fn naming(entries: &[AclEntry], mut digit: impl FnMut(Principal) -> u32) -> Self {
        let mut acl = Self {
            owner: digit(Owner),
            group: digit(OwningGroup),
            others: digit(Everyone),
            ..Self::default()
        };
        for entry in entries {
            match entry.who {
                User(uid) => _ = acl.users.entry(uid).or_insert_with(|| digit(entry.who)),
                Group(gid) => _ = acl.groups.entry(gid).or_insert_with(|| digit(entry.who)),
                Owner | OwningGroup | Everyone => {}
            }
        }
        acl
    }
}

/// Decodes a file's entries from its access and default ACL attributes. Returns `None` if one is malformed.
pub(super) fn decode(access: Option<&[u8]>, default: Option<&[u8]>, item: &Item) -> Option<Vec<AclEntry>> {
    let access = match access {
        Some(value) if item.is_directory() => Acl::decode(value)?.without_idle_writes(),
        Some(value) => Acl::decode(value)?,
        None => Acl::of_mode(item.mode),
    };
    let mut entries = access.entries(item.is_directory());
    if let Some(value) = default.filter(|_| item.is_directory()) {
        let handed_down = Acl::decode(value)?.entries(true).into_iter();
        entries.extend(handed_down.map(|entry| AclEntry { inheritance: HANDED_DOWN, ..entry }));
    }
    Some(entries)
}

/// Two mode digits for `class`: what it is sure to get, and what it gets if no other entry matches. A user or a member
/// of a group may be in any further group. The others are in none, since all that are named have entries of their own.
fn digits(entries: &[AclEntry], is_directory: bool, class: Principal) -> [u32; 2] {
    [!matches!(class, Owner | Everyone), false].map(|may_have_groups| {
        assured_digit(entries, is_directory, |who| who == class, |who| may_have_groups && is_group(who))
    })
}

/// The digit for a default ACL, which is one for both kinds.
fn common_digit(for_files: u32, for_directories: u32) -> u32 {
    // Whoever may read a program can run a copy of it.
    for_directories & (for_files | for_files >> 2)
}

impl Lists {
    pub fn of(item: &Item) -> Self {
        let all = item.acl.as_deref().unwrap_or(&[]);
        let is_beyond = |entry: &AclEntry| {
            let is_shared = entry.who != Owner && entry.permissions.intersects(Permission::BEYOND_THE_MODE);
            entry.effect == Allow && (is_shared || entry.inheritance.contains(Inheritance::ONE_LEVEL))
        };
        let (entries, mut is_whole) = (item.effective_entries(), !all.iter().any(is_beyond));
        let access = Acl::naming(&entries, |class| {
            let [assured, alone] = digits(&entries, item.is_directory(), class);
            is_whole &= assured == alone;
            assured
        });

        let inheritable = Vec::from_iter(all.iter().copied().filter(AclEntry::is_inheritable));
        let goes_on =
            |entry: &AclEntry| entry.effect == Deny || !entry.inheritance.contains(Inheritance::ONE_LEVEL);
        let [for_files, for_directories] = [Inheritance::FILES, Inheritance::DIRECTORIES].map(|kind| {
            Vec::from_iter(
                inheritable.iter().copied().filter(|it| it.inheritance.contains(kind) && goes_on(it)),
            )
        });
        let default = (!inheritable.is_empty()).then(|| {
            Acl::naming(&inheritable, |class| {
                // Unless an entry says otherwise, the maker of a file has what it asks for.
                let digits = |entries: &[AclEntry], is_directory| match class {
                    Owner if entries.iter().all(|entry| entry.who != Owner) => [7, 7],
                    _ => digits(entries, is_directory, class),
                };
                let ([file, file_alone], [directory, directory_alone]) =
                    (digits(&for_files, false), digits(&for_directories, true));
                is_whole &= common_digit(file, directory) == file_alone | directory_alone;
                common_digit(file, directory)
            })
        });
        Self { access, default, is_whole }
    }
}
