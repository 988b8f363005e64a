//! Keeps a list and a mode in step (RFC 8881 section 6.4), at chmod and at create.

use fanfs_layout::Effect::{Allow, Deny};
use fanfs_layout::Principal::{self, Everyone, Owner, OwningGroup};
use fanfs_layout::{AclEntry, Permission};

use super::{Acl, Verdict};

/// What the owner, the group and others may do.
type Classes = [Permission; 3];

fn digits(mode: u32) -> [u32; 3] {
    [mode >> 6, mode >> 3, mode].map(|digit| digit & 7)
}

/// The most that a list may give a class with this digit. Without `w` that is no way to change anything.
fn ceiling(digit: u32) -> Permission {
    let beyond_the_mode = if digit & 2 != 0 { Permission::BEYOND_THE_MODE } else { Permission::empty() };
    Permission::of_digit(digit, true) | beyond_the_mode | !Permission::ENFORCED
}

/// Gives the ACL of a mode. It has at most one entry of each effect for each class, which `ls` takes for no ACL, and
/// shows without a `+`.
pub fn as_acl(mode: u32, is_directory: bool) -> Acl {
    let classes = digits(mode).map(|digit| Permission::of_digit(digit, is_directory));
    Acl::new([]).reshaped(classes, classes[0], Permission::all())
}

impl Acl {
    /// Evaluates the ACL for someone who is in `classes` and whom no entry names.
    fn verdict_for(&self, classes: &[Principal]) -> Verdict {
        self.evaluate(|who| who == Everyone || classes.contains(&who))
    }

    fn classes(&self) -> Classes {
        [Owner, OwningGroup, Everyone].map(|class| self.verdict_for(&[class]).allowed & Permission::ENFORCED)
    }

    /// Gives every permission that entries for named users and groups may grant.
    fn given_by_name(&self) -> Permission {
        let (mut given, mut settled) = (Permission::empty(), Permission::empty());
        for entry in self.limited().filter(AclEntry::is_effective) {
            if entry.who == Everyone {
                settled |= entry.permissions;
            } else if entry.who.is_named() && entry.effect == Allow {
                given |= entry.permissions - settled;
            }
        }
        given
    }

    pub fn mode(&self) -> u32 {
        let [owner, group, others] = self.classes();
        owner.digit() << 6 | (group | self.given_by_name()).digit() << 3 | others.digit()
    }

    pub fn says_no_more_than(&self, mode: u32, is_directory: bool) -> bool {
        let is_plain = |entry: &AclEntry| {
            !entry.who.is_named()
                && !entry.is_inheritable()
                && !entry.permissions.contains(Permission::DELETE)
        };
        let ignored = if is_directory { Permission::empty() } else { Permission::DELETE_CHILD };
        let agrees = |classes: &[Principal], digit, anyway: Permission| {
            let allowed = (self.verdict_for(classes).allowed & Permission::ENFORCED) - ignored - anyway;
            allowed == Permission::of_digit(digit, is_directory)
        };
        let [owner, group, others] = digits(mode);
        self.entries.iter().all(is_plain)
            && agrees(&[Owner], owner, Permission::OWNERS)
            && agrees(&[Owner, OwningGroup], owner, Permission::OWNERS)
            && agrees(&[OwningGroup], group, Permission::empty())
            && agrees(&[], others, Permission::empty())
    }

    /// The list with exactly `classes` for those three, no more than `owner_ceiling` for the owner even
    /// by name or through a group, and no more than `limit` by name.
    ///
    /// The owner's entries move to the front and everyone's to the end. The others keep their order, so
    /// that each denial still counts.
    fn reshaped(
        &self,
        [owner, group, others]: Classes,
        owner_ceiling: Permission,
        limit: Permission,
    ) -> Self {
        let (mut middle, mut settled) = (Vec::new(), Permission::empty());
        let last_named = self.entries.iter().rposition(|entry| entry.who.is_named() && entry.is_effective());
        for (index, entry) in self.entries.iter().enumerate() {
            let kept = match (entry.who, entry.effect) {
                (Owner | Everyone, _) => Permission::empty(),
                (OwningGroup, _) if Some(index) > last_named => Permission::empty(),
                (OwningGroup, Allow) => group | !Permission::ENFORCED,
                (OwningGroup, Deny) => !group,
                _ => Permission::all(),
            };
            // Entries behind one for everyone had no say on its permissions, and must not get one now.
            middle.extend(entry.narrowed(kept - (settled & Permission::ENFORCED)));
            if entry.who == Everyone && entry.is_effective() {
                settled |= entry.permissions;
            }
        }
        let middle = Self::new(middle);
        let so_far = middle.verdict_for(&[OwningGroup]);
        let withheld = self.verdict_for(&[Owner]).denied | !owner_ceiling;
        let offered = middle.offered() | group | others;
        let owner = owner | Permission::OWNERS | (others - withheld);
        let front = [
            AclEntry::new(Allow, Owner, owner | Permission::ANYONES),
            AclEntry::new(Deny, Owner, (offered & withheld) - owner),
        ];
        let end = [
            AclEntry::new(Allow, OwningGroup, (group | Permission::ANYONES) - so_far.allowed),
            AclEntry::new(Deny, OwningGroup, others - group - so_far.denied),
            AclEntry::new(Allow, Everyone, others | Permission::ANYONES),
        ];
        let entries = front.into_iter().chain(middle.entries.0).chain(end);
        Self {
            entries: entries
                .filter(|entry| !entry.permissions.is_empty() || entry.is_inheritable())
                .collect(),
            limit,
        }
    }

    /// Gives every permission that the owner might get from entries for others, if there were no limit.
    fn offered(&self) -> Permission {
        let offers = self
            .entries
            .iter()
            .filter(|entry| entry.is_effective() && entry.effect == Allow && entry.who != Owner);
        offers.map(|entry| entry.permissions & Permission::ENFORCED).collect()
    }

    /// Gives what the owner gets even if every denial for a group or a name is meant for it.
    fn assured_to_owner(&self) -> Permission {
        let counts = |entry: &AclEntry| entry.effect == Deny || matches!(entry.who, Owner | Everyone);
        Self::new(self.entries.iter().copied().filter(counts)).evaluate(|_| true).allowed
    }

    /// Takes away all that `mode` does not allow, and adds the bits of `gained`.
    pub fn bounded_by(self, mode: u32, gained: u32, is_directory: bool) -> Self {
        let (before, ceilings, gained) = (self.classes(), digits(mode).map(ceiling), digits(gained));
        let after: Classes = std::array::from_fn(|class| {
            before[class] & ceilings[class] | Permission::of_digit(gained[class], is_directory)
        });
        let [owner_ceiling, limit, _] = ceilings;
        let is_owner_settled = (owner_ceiling | Permission::OWNERS).contains(self.offered())
            && self.assured_to_owner().contains(after[0]);
        if after == before && is_owner_settled {
            Self { limit, ..self }
        } else {
            self.reshaped(after, owner_ceiling, limit)
        }
    }
}
