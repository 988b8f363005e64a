use fanfs_layout::Effect::{self, Allow, Deny};
use fanfs_layout::Principal::{self, Everyone, Group, Owner, OwningGroup, User};
use fanfs_layout::{ACL_ENTRIES_MAX, AclEntry, Inheritance, Permission};
use fanfs_xdr::Xdr;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::acl::apply_mode;
use super::*;
use crate::error::FsError;
use crate::namespace::tests::{NOW, directory, file, make, user, with_mode};
use crate::schema::{Body, Inode};

const RWX: Permission = Permission::of_digit(7, true);

fn entry(effect: Effect, who: Principal, permissions: Permission, inheritance: u32) -> AclEntry {
    AclEntry { effect, who, permissions, inheritance: Inheritance::from_bits(inheritance).unwrap() }
}

fn with_acl(entries: &[AclEntry]) -> Changes {
    Changes { acl: Some(entries.to_vec()), ..Changes::default() }
}

/// Owned by user 1 and group 1.
fn holding(body: Body, entries: &[AclEntry]) -> Inode {
    make(None, body, with_acl(entries)).unwrap()
}

fn changed(inode: &Inode, uid: u32, changes: Changes) -> Result<Inode, FsError> {
    let mut inode = inode.clone();
    change_attributes(&user(uid), &mut inode, &changes, NOW).map(|()| inode)
}

/// The owner, a user whom entries name and one whom they do not, each in every mix of two groups.
fn callers() -> impl Iterator<Item = Caller> {
    let mixes = |uid| [vec![], vec![1], vec![2], vec![1, 2]].map(|groups| Caller { uid, gid: 9, groups });
    (1..=3).flat_map(mixes)
}

/// RFC 8881 section 6.2.1, one permission at a time.
fn model(entries: &[AclEntry], caller: &Caller) -> Permission {
    let is_meant = |who| match who {
        Owner => caller.uid == 1,
        OwningGroup => caller.groups.contains(&1),
        Everyone => true,
        User(uid) => caller.uid == uid,
        Group(gid) => caller.groups.contains(&gid),
    };
    let allows = |&permission: &Permission| {
        let mut own = entries.iter().filter(|entry| entry.is_effective() && is_meant(entry.who));
        own.find(|entry| entry.permissions.contains(permission)).is_some_and(|entry| entry.effect == Allow)
    };
    let anyway = if caller.uid == 1 { Permission::OWNERS } else { Permission::empty() };
    Permission::ENFORCED.iter().filter(allows).collect::<Permission>() | anyway
}

fn assert_enforces(inode: &Inode, entries: &[AclEntry]) {
    let counted = if inode.is_directory() {
        Permission::ENFORCED
    } else {
        Permission::ENFORCED - Permission::DELETE_CHILD
    };
    for caller in callers() {
        assert_eq!(
            caller.permissions(inode) & counted,
            model(entries, &caller) & counted,
            "{caller:?} {inode:#?}"
        );
    }
}

/// What is shown is what is enforced, and a copy made as `cp -p` does has the same mode and effect.
fn assert_in_step(inode: &Inode) {
    let shown = acl_entries(inode);
    assert_enforces(inode, &shown);
    let copy = changed(inode, 1, with_acl(&shown)).unwrap();
    assert_eq!(copy.mode, inode.mode);
    assert_enforces(&copy, &shown);
    assert_eq!(Inode::from_bytes(inode.to_bytes()).as_ref(), Ok(inode));
}

fn assert_within(inode: &Inode, mode: u32) {
    for caller in callers() {
        let digit = if caller.uid == 1 { mode >> 6 } else { mode >> 3 | mode };
        let held = caller.permissions(inode);
        assert_eq!(held.digit() & !digit, 0, "{caller:?} {inode:#?}");
        let alters = Permission::of_digit(2, true) | Permission::BEYOND_THE_MODE;
        assert!(caller.uid == 1 || digit & 2 != 0 || !held.intersects(alters), "{caller:?} {inode:#?}");
    }
}

fn handed_down(inode: &Inode) -> Vec<AclEntry> {
    let inheritable = acl_entries(inode).into_iter().filter(AclEntry::is_inheritable);
    inheritable
        .map(|entry| AclEntry { inheritance: entry.inheritance | Inheritance::ONLY, ..entry })
        .collect()
}

fn lists() -> impl Strategy<Value = Vec<AclEntry>> {
    let permissions = prop_oneof![
        (0..8u32).prop_map(|digit| Permission::of_digit(digit, true)),
        any::<u32>().prop_map(Permission::from_bits_truncate)
    ];
    let who = select(vec![Owner, OwningGroup, Everyone, User(1), User(2), Group(2)]);
    let parts =
        (select(vec![Allow, Allow, Deny]), who, permissions, select(vec![0, 0, 0, 1, 2, 3, 3, 5, 7, 9, 11]));
    prop::collection::vec(
        parts.prop_map(|(effect, who, permissions, flags)| entry(effect, who, permissions, flags)),
        0..8,
    )
}

fn bodies() -> impl Strategy<Value = Body> {
    select(vec![file(), directory()])
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_list_and_the_mode_stay_in_step(
        body in bodies(),
        entries in lists(),
        modes in prop::collection::vec(0..0o1000u32, 1..5),
    ) {
        let mut inode = holding(body, &entries);
        assert_enforces(&inode, &entries);
        assert_in_step(&inode);
        let inheritable = handed_down(&inode);
        for mode in modes {
            inode = changed(&inode, 1, with_mode(mode)).unwrap();
            assert_eq!(inode.mode, mode);
            assert_within(&inode, mode);
            assert_in_step(&inode);
            assert_eq!(handed_down(&inode), inheritable);
            assert_eq!(user(1).permissions(&inode).digit(), mode >> 6);
            assert_eq!(user(3).permissions(&inode).digit(), mode & 7);
            assert_enforces(&changed(&inode, 1, with_mode(mode)).unwrap(), &acl_entries(&inode));
        }
    }

    #[test]
    fn a_chmod_to_the_same_mode_gives_nobody_more(body in bodies(), entries in lists()) {
        let before = holding(body, &entries);
        let after = changed(&before, 1, with_mode(before.mode)).unwrap();
        for caller in callers().filter(|caller| caller.uid != 1) {
            assert_eq!(caller.permissions(&after).digit() & !caller.permissions(&before).digit(), 0);
        }
    }

    #[test]
    fn the_creators_mode_limits_what_is_inherited(body in bodies(), mut entries in lists(), mode in 0..0o1000u32) {
        entries.insert(0, entry(Allow, Owner, RWX, 0));
        let child = make(Some(&holding(directory(), &entries)), body, with_mode(mode)).unwrap();
        assert_eq!(child.mode & !mode, 0);
        assert_within(&child, mode);
        assert_in_step(&child);
    }
}

#[test]
fn a_chmod_gives_the_owner_its_digit_even_behind_a_denial_for_its_group() {
    let inode =
        holding(file(), &[entry(Deny, OwningGroup, Permission::EXECUTE, 0), entry(Allow, Owner, RWX, 0)]);
    assert_eq!(user(1).permissions(&inode).digit(), 6);
    assert_eq!(user(1).permissions(&changed(&inode, 1, with_mode(0o700)).unwrap()).digit(), 7);
}

#[test]
fn the_list_of_a_plain_mode_is_not_stored() {
    for body in [file(), directory()] {
        let mut inode = make(None, body, Changes::default()).unwrap();
        for mode in 0..0o1000 {
            inode.mode = 0o5000 | mode;
            assert_in_step(&inode);
            assert_eq!(changed(&inode, 1, with_acl(&acl_entries(&inode))).unwrap().acl, None);
        }
    }
}

#[test]
fn the_longest_list_stays_readable_through_chmods() {
    let pair = |uid| [entry(Allow, OwningGroup, RWX, 3), entry(Allow, User(uid), RWX, 3)];
    let mut entries: Vec<_> = (0..ACL_ENTRIES_MAX as u32 / 2).flat_map(pair).collect();
    let mut inode = holding(directory(), &entries);
    for mode in (0..2000).map(|step| step * 331 % 0o1000) {
        apply_mode(&mut inode, mode);
        assert!(inode.acl.as_ref().unwrap().entries().len() <= 2 * ACL_ENTRIES_MAX + 16);
    }
    entries.push(entries[0]);
    assert_eq!(changed(&inode, 1, with_acl(&entries)), Err(FsError::NoSpace));
}

#[test]
fn each_inheritance_flag_reaches_as_far_as_it_says() {
    // Whether user 2 may read the directory, a file and a directory in it, and the same two a level down.
    let cases = [
        (0, [1, 0, 0, 0, 0]),
        (1, [1, 1, 0, 1, 0]),
        (2, [1, 0, 1, 0, 1]),
        (3, [1, 1, 1, 1, 1]),
        (5, [1, 1, 0, 0, 0]),
        (7, [1, 1, 1, 0, 0]),
        (11, [0, 1, 1, 1, 1]),
    ];
    for (flags, expected) in cases {
        let top = holding(directory(), &[entry(Allow, Owner, RWX, 0), entry(Allow, User(2), RWX, flags)]);
        let child =
            |parent, body| make(Some(parent), body, Changes { umask: 0o077, ..with_mode(0o777) }).unwrap();
        let middle = child(&top, directory());
        let all =
            [&top, &child(&top, file()), &middle, &child(&middle, file()), &child(&middle, directory())];
        assert_eq!(
            all.map(|inode| u8::from(user(2).check(inode, Permission::READ).is_ok())),
            expected,
            "{flags}"
        );
        assert_eq!(all.map(|inode| inode.mode), expected.map(|reads| if reads == 1 { 0o770 } else { 0o700 }));
    }
}

#[test]
fn a_private_file_that_is_opened_up_gets_what_it_inherited() {
    let parent = holding(directory(), &[entry(Allow, Owner, RWX, 0), entry(Allow, User(2), RWX, 3)]);
    let private = make(Some(&parent), file(), with_mode(0o600)).unwrap();
    assert_eq!(user(2).permissions(&private).digit(), 0);
    assert_eq!(user(2).permissions(&changed(&private, 1, with_mode(0o640)).unwrap()).digit(), 4);
}

#[test]
fn either_the_directory_or_the_victim_may_allow_a_removal() {
    let (search, add) = (Permission::EXECUTE, Permission::EXECUTE | Permission::WRITE);
    let removes = |allowed, denied, victim: Option<Effect>| {
        let parent =
            holding(directory(), &[entry(Allow, User(2), allowed, 0), entry(Deny, User(2), denied, 0)]);
        let own = victim.map(|effect| entry(effect, User(2), Permission::DELETE, 0));
        user(2).check_remove_from(&parent, &holding(file(), own.as_slice())).is_ok()
    };
    let (nothing, children) = (Permission::empty(), Permission::DELETE_CHILD);
    assert!(!removes(search, nothing, None));
    assert!(removes(add, nothing, None));
    assert!(!removes(add, children, None));
    assert!(!removes(add, nothing, Some(Deny)));
    assert!(removes(search, children, Some(Allow)));
    assert!(removes(search | children, nothing, Some(Deny)));
}

#[test]
fn an_acl_hands_out_the_owners_powers_but_not_the_owners_identity() {
    let may = |permission, changes| {
        changed(&holding(file(), &[entry(Allow, User(2), permission, 0)]), 2, changes).is_ok()
    };
    let give_to = |uid| Changes { uid: Some(uid), ..Changes::default() };
    let touch = Changes { modified: Some(NewTime::At(NOW)), ..Changes::default() };
    for (permission, changes) in [
        (Permission::WRITE_ACL, with_mode(0o644)),
        (Permission::WRITE_ACL, with_acl(&[])),
        (Permission::WRITE_OWNER, give_to(2)),
        (Permission::WRITE_TIMES, touch),
    ] {
        assert!(may(permission, changes.clone()) && !may(!permission, changes));
    }
    assert!(!may(Permission::all(), with_mode(0o4777)));
    assert!(!may(Permission::all(), give_to(3)));
}

#[test]
fn an_acl_makes_no_setgid_program_of_a_foreign_group() {
    let runnable = with_acl(&[entry(Allow, Everyone, RWX, 0)]);
    let parent = Inode { gid: 5, mode: 0o2777, ..make(None, directory(), with_mode(0o777)).unwrap() };
    let dormant = make(Some(&parent), file(), with_mode(0o2600)).unwrap();
    assert_eq!((dormant.gid, dormant.mode), (5, 0o2600));
    assert_eq!(changed(&dormant, 1, runnable.clone()).unwrap().mode, 0o777);
    assert_eq!(make(Some(&parent), file(), Changes { mode: Some(0o2600), ..runnable }).unwrap().mode, 0o777);
}
