//! NFSv4 ACLs, as Linux's client shows them: the `acl` attribute as the server sent it (RFC 8881 section 6.2.1).

use std::sync::LazyLock;

use bytes::Bytes;
use fanfs_layout::Effect::{Allow, Deny};
use fanfs_layout::Principal::{Everyone, Group, Owner, OwningGroup, User};
use fanfs_layout::{AclEntry, Inheritance, Permission, Principal};
use fanfs_rt::nss;
use fanfs_rt::rng::HashMap;
use fanfs_xdr::Xdr;
use fanfs_xdr::nfs4::{Ace, AceFlags, AceType, Acl};

use super::assured_digit;
use crate::import::Item;

pub const XATTR_NAME: &str = "system.nfs4_acl";

/// This machine's NFSv4 domain, as idmapd.conf(5) has it.
pub(super) static DOMAIN: LazyLock<String> = LazyLock::new(|| {
    let settings = std::fs::read_to_string("/etc/idmapd.conf").unwrap_or_default();
    let mut settings = settings.lines().filter_map(|line| line.split_once('='));
    let configured = settings.find(|(key, _)| key.trim().eq_ignore_ascii_case("domain"));
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    configured.or(host.split_once('.')).map_or("localdomain", |(_, domain)| domain.trim()).to_owned()
});

/// The users and groups that lists have named so far. A lookup blocks.
#[derive(Default)]
pub struct Names(HashMap<(Bytes, bool), Option<u32>>);

impl Names {
    fn principal(&mut self, ace: &Ace) -> Option<Principal> {
        let is_group = ace.flags.contains(AceFlags::IDENTIFIER_GROUP);
        let id = match &ace.who[..] {
            b"OWNER@" => return Some(Owner),
            b"GROUP@" => return Some(OwningGroup),
            b"EVERYONE@" => return Some(Everyone),
            who => (*self.0.entry((ace.who.clone(), is_group)).or_insert_with(|| id_of(who, is_group)))?,
        };
        Some(if is_group { Group(id) } else { User(id) })
    }
}

/// The id for a number, or for a `name@domain`. A namesake from another domain is someone else.
fn id_of(who: &[u8], is_group: bool) -> Option<u32> {
    let (who, look_up) = (str::from_utf8(who).ok()?, if is_group { nss::group_id } else { nss::user_id });
    match who.rsplit_once('@') {
        None => who.parse().ok().filter(|&id| id != u32::MAX),
        // A server gives this name to whomever it does not know itself.
        Some(("nobody" | "nogroup" | "nfsnobody", _)) => None,
        Some((name, domain)) if domain.eq_ignore_ascii_case(&DOMAIN) => {
            look_up(name).or_else(|| look_up(who))
        }
        Some(_) => look_up(who),
    }
}

/// Whether the mode gives each class no more than the entries do, and they name nobody and hand nothing down.
fn mode_will_do(entries: &[AclEntry], item: &Item) -> bool {
    let gives = |class, shift: u32| {
        item.mode >> shift & 7 == assured_digit(entries, item.is_directory(), |who| who == class, |_| false)
    };
    let is_plain = |entry: &AclEntry| {
        let protects = entry.effect == Deny && entry.permissions.contains(Permission::DELETE);
        !entry.who.is_named() && !entry.is_inheritable() && !protects
    };
    entries.iter().all(is_plain) && gives(Owner, 6) && gives(OwningGroup, 3) && gives(Everyone, 0)
}

/// Decodes an NFSv4 ACL into a file's entries, unless its mode suffices, and a note on what was lost. Returns `None` if
/// the value is malformed.
pub(super) fn decode(
    value: Bytes,
    item: &Item,
    names: &mut Names,
) -> Option<(Option<Vec<AclEntry>>, Option<String>)> {
    let (aces, mut entries, mut stranger) = (Acl::from_bytes(value).ok()?, Vec::new(), None);
    for ace in aces.iter() {
        let effect = match ace.kind {
            AceType::Allow => Allow,
            AceType::Deny => Deny,
            AceType::Audit | AceType::Alarm => continue,
        };
        let entry = AclEntry {
            inheritance: Inheritance::from_bits_truncate(ace.flags.bits()),
            ..AclEntry::new(effect, Everyone, Permission::from_bits_truncate(ace.mask.bits()))
        };
        if !entry.is_effective() && !entry.is_inheritable() {
            continue;
        }
        if let Some(who) = names.principal(ace) {
            entries.push(AclEntry { who, ..entry });
            continue;
        }
        stranger.get_or_insert(&ace.who);
        match effect {
            // What new files inherit takes the place of the umask, even if it gives nothing.
            Allow if entry.is_inheritable() => {
                entries.push(AclEntry { permissions: Permission::ANYONES, ..entry })
            }
            Allow => {}
            // It may be meant for anyone. The owner could lift it.
            Deny => {
                let permissions =
                    entry.permissions & Permission::of_digit(item.mode >> 6, item.is_directory());
                entries.extend([AclEntry { effect: Allow, who: Owner, permissions, ..entry }, entry]);
            }
        }
    }
    let loss = stranger.map(|who| {
        let who = String::from_utf8_lossy(&who[..who.len().min(255)]);
        format!("its ACL names {who:?}, whom the data server does not know, so some lose their access")
    });
    // Servers show a list for every file, or an empty one if they keep none.
    let says_more = !aces.is_empty() && !mode_will_do(&entries, item);
    Some((says_more.then_some(entries), loss))
}

/// The value for a file's list, or for one that says what its mode does.
pub fn encode(item: &Item) -> Bytes {
    let entries = item.acl.as_ref().map_or_else(|| item.effective_entries(), |acl| acl.0.clone());
    entries.into_iter().map(Ace::from).collect::<Acl>().to_bytes()
}

/// Whether a new file has inherited entries that a chmod might leave in force.
pub fn says_more_than_a_mode(value: Bytes) -> bool {
    let is_plain = |ace: &Ace| {
        matches!(&ace.who[..], b"OWNER@" | b"GROUP@" | b"EVERYONE@")
            && !ace.flags.intersects(AceFlags::FILE_INHERIT | AceFlags::DIRECTORY_INHERIT)
    };
    !Acl::from_bytes(value).is_ok_and(|aces| aces.iter().all(is_plain))
}
