//! What the directories above a file take away from its own permissions.
//!
//! Only those who can search every directory on a path reach its end. A copy that stands elsewhere has to keep the
//! rest out by itself, so it gets what its own list and each of those directories, its *gates*, have in common. A list
//! cannot ask for two groups at once, or for a user who is also in a group. Such people keep their access only if
//! they are named and known to be members.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fanfs_layout::Effect::{Allow, Deny};
use fanfs_layout::Principal::{Everyone, Group, Owner, OwningGroup, User};
use fanfs_layout::{AclEntry, Inheritance, Permission, Principal};

use crate::import::{Gate, Item, Kind};

const ROOT: u32 = 0;
const SET_UID: u32 = 0o4000;

/// The groups of those users whom the user database knows.
#[derive(Clone, Default)]
pub struct Memberships(pub BTreeMap<u32, Arc<[u32]>>);

impl Memberships {
    /// Whether all whom `inner` stands for are sure to be among `outer`.
    fn is_among(&self, inner: Principal, outer: Principal) -> bool {
        match (inner, outer) {
            (User(uid), Group(gid)) => self.0.get(&uid).is_some_and(|groups| groups.contains(&gid)),
            _ => inner == outer || outer == Everyone,
        }
    }

    /// Whether the user could be among `outer`. One whom the database does not know could be in any group.
    fn may_be_among(&self, uid: u32, outer: Principal) -> bool {
        self.is_among(User(uid), outer) || matches!(outer, Group(_)) && !self.0.contains_key(&uid)
    }
}

fn may_overlap(one: Principal, other: Principal) -> bool {
    one == other || !matches!((one, other), (User(_), User(_)))
}

impl Gate {
    /// The gate of a directory, or `None` if everyone may search it.
    pub fn of(directory: &Item) -> Option<Self> {
        let searches = directory
            .numbered_entries()
            .into_iter()
            .filter(|it| it.permissions.contains(Permission::EXECUTE));
        let mut entries = Vec::new();
        for entry in searches.filter(|entry| entry.who != User(ROOT)) {
            entries.push(AclEntry::new(entry.effect, entry.who, Permission::EXECUTE));
            if entry.who == Everyone {
                break;
            }
        }
        while entries.pop_if(|last| last.effect == Deny).is_some() {}
        let is_open =
            entries.iter().all(|it| it.effect == Allow) && entries.iter().any(|it| it.who == Everyone);
        (!is_open).then(|| Self(entries.into_iter().collect()))
    }

    /// Whether `directory` keeps out all whom this does.
    pub fn is_kept_by(&self, directory: &Item) -> bool {
        Self::of(directory).as_ref() == Some(self) || self.holds(directory, &Memberships::default())
    }

    /// Whether `item` gives something only to those who are sure to pass.
    fn holds(&self, item: &Item, known: &Memberships) -> bool {
        let passes = |who| {
            let decides = |entry: &&AclEntry| match entry.effect {
                Allow => known.is_among(who, entry.who),
                Deny => may_overlap(who, entry.who),
            };
            who == User(ROOT) || self.0.iter().find(decides).is_some_and(|entry| entry.effect == Allow)
        };
        let gives =
            |entry: &AclEntry| entry.effect == Allow && entry.permissions.intersects(Permission::ENFORCED);
        passes(User(item.owner.uid))
            && item.numbered_entries().into_iter().filter(gives).all(|it| passes(it.who))
    }

    fn admits_owner(&self, item: &Item, known: &Memberships) -> bool {
        let decisive = self.0.iter().find(|entry| match entry.effect {
            Allow => known.is_among(User(item.owner.uid), entry.who),
            Deny => known.may_be_among(item.owner.uid, entry.who),
        });
        item.owner.uid == ROOT || decisive.is_some_and(|entry| entry.effect == Allow)
    }

    /// The entries that give those who pass what `own` is sure to, and nobody else anything.
    fn intersect(&self, own: &[AclEntry], known: &Memberships) -> Vec<AclEntry> {
        let offered =
            own.iter().filter(|it| it.effect == Allow).map(|it| it.permissions).collect::<Permission>();
        let (mut common, mut settled) = (Vec::new(), Vec::<(Principal, Permission)>::new());
        let mut add = |effect, who, permissions: Permission| {
            let earlier = settled.iter().filter(|(outer, _)| *outer == who || *outer == Everyone);
            let permissions = (permissions & Permission::ENFORCED) - earlier.map(|it| it.1).collect();
            if permissions.is_empty() {
                return;
            }
            common.push(AclEntry::new(effect, who, permissions));
            match settled.iter_mut().find(|(other, _)| *other == who) {
                Some((_, so_far)) => *so_far |= permissions,
                None => settled.push((who, permissions)),
            }
        };
        for &AclEntry { effect, who: passer, .. } in self.0.iter() {
            if effect == Deny {
                add(Deny, passer, offered);
                continue;
            }
            for entry in own {
                let is_denial = entry.effect == Deny && may_overlap(passer, entry.who);
                if known.is_among(passer, entry.who) || is_denial && matches!(passer, User(_)) {
                    add(entry.effect, passer, entry.permissions);
                } else if known.is_among(entry.who, passer) || is_denial {
                    add(entry.effect, entry.who, entry.permissions);
                }
            }
        }
        common
    }
}

impl Item {
    /// The effective entries, with the owner and the owning group by their ids.
    fn numbered_entries(&self) -> Vec<AclEntry> {
        let numbered = |entry: AclEntry| match entry.who {
            Owner => AclEntry { who: User(self.owner.uid), ..entry },
            OwningGroup => AclEntry { who: Group(self.owner.gid), ..entry },
            _ => entry,
        };
        self.effective_entries().into_iter().map(numbered).collect()
    }

    /// The users whose groups [`Self::confine`] could make use of.
    pub fn users_at(&self, gates: &[Gate]) -> BTreeSet<u32> {
        if gates.is_empty() {
            return BTreeSet::new();
        }
        let own = self.numbered_entries();
        let named = gates.iter().flat_map(|gate| gate.0.iter()).chain(&own);
        let users = named.filter_map(|entry| if let User(uid) = entry.who { Some(uid) } else { None });
        users.chain([self.owner.uid]).filter(|&uid| uid != ROOT).collect()
    }

    /// Takes away what the gates would not let anyone use, and says what that has changed.
    pub fn confine(&mut self, gates: &[Gate], known: &Memberships) -> Option<String> {
        let (owner, mut is_changed) = (self.owner.uid, false);
        for gate in gates {
            if !matches!(self.kind, Kind::Symlink(_)) && !gate.holds(self, known) {
                self.confine_to(gate, known);
                is_changed = true;
            }
        }
        let news = "a directory above the original keeps people out, so this one does";
        match is_changed {
            true if self.owner.uid != owner => {
                Some(format!("{news}, and belongs to root: user {owner} is not known to get past it"))
            }
            true => Some(news.into()),
            false => None,
        }
    }

    fn confine_to(&mut self, gate: &Gate, known: &Memberships) {
        let (own, mut entries) = (self.numbered_entries(), Vec::new());
        // An owner can give itself any permission.
        if !gate.admits_owner(self, known) {
            self.owner.uid = ROOT;
            self.mode &= !SET_UID;
        }
        let owners = Permission::of_digit(self.mode >> 6, self.is_directory());
        entries.push(AclEntry::new(Allow, Owner, owners | Permission::ANYONES));
        entries.extend(gate.intersect(&own, known).into_iter().map(|entry| match entry.who {
            User(uid) if uid == self.owner.uid => AclEntry { who: Owner, ..entry },
            Group(gid) if gid == self.owner.gid => AclEntry { who: OwningGroup, ..entry },
            _ => entry,
        }));
        let deletes = Permission::DELETE | Permission::DELETE_CHILD;
        while entries.pop_if(|last| last.effect == Deny && !last.permissions.intersects(deletes)).is_some() {}
        let handed_down = self.acl.iter().flat_map(|acl| acl.iter()).filter(|entry| entry.is_inheritable());
        entries.extend(
            handed_down.map(|it| AclEntry { inheritance: it.inheritance | Inheritance::ONLY, ..*it }),
        );
        // The news of the change covers a truncation too.
        self.set_acl(entries);
        let entries = self.effective_entries();
        let given = entries.iter().filter(|it| it.effect == Allow && it.who != Owner);
        let (group, others) = given.fold((0, 0), |(group, others), it| {
            let digit = it.permissions.digit();
            (group | digit, if it.who == Everyone { others | digit } else { others })
        });
        self.mode &= !0o77 | group << 3 | others;
        if self.acl.iter().flat_map(|acl| acl.iter()).all(|it| !it.who.is_named() && !it.is_inheritable()) {
            self.mode = self.mode_without_acl();
            self.acl = None;
        }
    }
}
