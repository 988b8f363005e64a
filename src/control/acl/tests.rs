//! Each conversion against a plain model of the other side's rules.

use fanfs_layout::Principal::{Group, User};
use fanfs_layout::Timestamp;
use fanfs_xdr::{Encoder, List};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::import::{Gate, Kind, Owner as Ids};

type Caller = (u32, Vec<u32>);

/// Users 1 to 4, each in every mix of the groups 1 to 3.
fn callers() -> impl Iterator<Item = Caller> {
    (1..=4).flat_map(|uid| {
        (0..8).map(move |mix| (uid, (1..=3).filter(|gid| mix >> (gid - 1) & 1 == 1).collect()))
    })
}

fn item(kind: Kind, mode: u32, uid: u32, gid: u32) -> Item {
    Item { mode, owner: Ids { uid, gid }, ..Item::bare(kind, Timestamp::default()) }
}

fn file(mode: u32) -> Item {
    item(Kind::File { size: 1 }, mode, 1, 1)
}

/// The digit that a caller gets by RFC 8881 section 6.2.1, or by the mode's rule.
fn digit(item: &Item, (uid, groups): &Caller) -> u32 {
    let is_meant = |who| match who {
        Owner => *uid == item.owner.uid,
        OwningGroup => groups.contains(&item.owner.gid),
        Everyone => true,
        User(id) => *uid == id,
        Group(id) => groups.contains(&id),
    };
    let Some(acl) = &item.acl else {
        return item.mode
            >> [(Owner, 6), (OwningGroup, 3), (Everyone, 0)].iter().find(|it| is_meant(it.0)).unwrap().1
            & 7;
    };
    let allows = |&wanted: &Permission| {
        let mut own = acl.iter().filter(|entry| entry.is_effective() && is_meant(entry.who));
        own.find(|entry| entry.permissions.contains(wanted)).is_some_and(|entry| entry.effect == Allow)
    };
    Permission::all().iter().filter(allows).collect::<Permission>().digit()
}

/// Linux's `acl_permission_check` for each bit, on a file of user 1 and group 1.
fn posix_digit(value: &[u8], (uid, groups): &Caller) -> u32 {
    let entry = |it: &[u8]| (it[0], u32::from(it[2]), u32::from_le_bytes(it[4..].try_into().unwrap()));
    let entries = Vec::from_iter(value[4..].chunks(8).map(entry));
    let of = |tag| entries.iter().find(|it| it.0 == tag).map(|it| it.1);
    let (mask, others) = (of(0x10).or(of(0x04)).unwrap(), of(0x20).unwrap());
    let by_name = entries.iter().find(|it| (it.0, it.2) == (0x02, *uid)).map(|it| it.1);
    let is_member =
        |it: &&(u8, u32, u32)| it.0 == 0x04 && groups.contains(&1) || it.0 == 0x08 && groups.contains(&it.2);
    let by_group = entries.iter().filter(is_member).map(|it| it.1).reduce(|all, digit| all | digit);
    match by_name.or(by_group) {
        _ if *uid == 1 => of(0x01).unwrap(),
        _ if mask == 0 && !groups.contains(&1) => others,
        Some(digit) => digit & mask,
        None => others,
    }
}

fn posix_values() -> impl Strategy<Value = Vec<u8>> {
    let named = || btree_map(1..4u32, 0..8u16, 0..3);
    ([0..8u16, 0..8, 1..8, 0..8], named(), named()).prop_map(
        |([owner, group, mask, others], users, groups)| {
            let users = users.into_iter().map(|(id, digit)| (0x02, digit, id));
            let groups = groups.into_iter().map(|(id, digit)| (0x08, digit, id));
            let entries =
                [(0x01u16, owner, !0)].into_iter().chain(users).chain([(0x04, group, !0)]).chain(groups);
            let entries = entries.chain([(0x10, mask, !0), (0x20, others, !0)]);
            let bytes = entries.map(|(tag, digit, id)| {
                [&tag.to_le_bytes()[..], &digit.to_le_bytes(), &id.to_le_bytes()].concat()
            });
            2u32.to_le_bytes().into_iter().chain(bytes.flatten()).collect()
        },
    )
}

fn with_value(mut item: Item, name: &str, value: &[u8]) -> (Item, Option<String>) {
    let value_of = |wanted: &str| Ok((wanted == name).then(|| Bytes::copy_from_slice(value)));
    let loss = item.read_acl(&mut nfs4::Names::default(), value_of).unwrap();
    (item, loss)
}

/// Directories with any mode, or with a list whose owner's digit is in their mode.
fn directories() -> impl Strategy<Value = Item> {
    let who = select(vec![Owner, OwningGroup, Everyone, User(1), User(2), User(3), Group(2), Group(3)]);
    let entry = (select(vec![Allow, Allow, Deny]), who, 0..8u32)
        .prop_map(|(effect, who, digit)| AclEntry::new(effect, who, Permission::of_digit(digit, true)));
    (0..0o1000u32, 1..3u32, 1..3u32, proptest::option::of(vec(entry, 0..7))).prop_map(
        |(mode, uid, gid, acl)| {
            let mut item = Item { acl: acl.map(List), ..item(Kind::Directory, mode, uid, gid) };
            item.mode = mode & 0o77 | digit(&item, &(uid, vec![gid])) << 6;
            item
        },
    )
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_posix_list_gives_everyone_the_same_here_and_when_it_is_written_back(value in posix_values()) {
        let (item, loss) = with_value(file(0), posix::ACCESS_XATTR_NAME, &value);
        let lists = posix::Lists::of(&item);
        assert!(loss.is_none() && lists.is_whole && lists.default.is_none());
        for caller in callers() {
            let wanted = posix_digit(&value, &caller);
            assert_eq!([digit(&item, &caller), posix_digit(&lists.access.encode(), &caller)], [wanted; 2], "{caller:?}");
        }
    }

    #[test]
    fn a_default_list_is_only_handed_down_and_is_written_back(value in posix_values()) {
        let plain = item(Kind::Directory, 0o751, 1, 1);
        let (directory, _) = with_value(plain.clone(), posix::DEFAULT_XATTR_NAME, &value);
        let lists = posix::Lists::of(&directory);
        let written = lists.default.unwrap().encode();
        for caller in callers() {
            assert_eq!(digit(&directory, &caller), digit(&plain, &caller));
            assert_eq!(posix_digit(&written, &caller), posix_digit(&value, &caller), "{caller:?}");
        }
        assert!(lists.is_whole);
    }

    #[test]
    fn neither_a_posix_list_nor_a_mode_gives_more_than_the_list_that_it_stands_for(directory in directories()) {
        let directory = Item { owner: Ids { uid: 1, gid: 1 }, ..directory };
        let value = posix::Lists::of(&directory).access.encode();
        let plain = Item { mode: directory.mode_without_acl(), acl: None, ..directory.clone() };
        for caller in callers().filter(|(uid, _)| *uid != 1) {
            assert_eq!((posix_digit(&value, &caller) | digit(&plain, &caller)) & !digit(&directory, &caller), 0, "{caller:?}");
        }
    }

    #[test]
    fn behind_gates_nobody_gets_more_than_the_whole_path_gave(above in vec(directories(), 1..3), directory in directories()) {
        let (gates, mut confined) = (Vec::from_iter(above.iter().filter_map(Gate::of)), directory.clone());
        let known = Memberships([(3, [2].into())].into());
        confined.confine(&gates, &known);
        let Ids { uid: owner, gid } = directory.owner;
        let is_as_known = |(uid, groups): &Caller| *uid != 3 || groups.contains(&2);
        for caller in callers().filter(is_as_known) {
            let passes = above.iter().all(|directory| digit(directory, &caller) & 1 == 1);
            let had = if passes { digit(&directory, &caller) } else { 0 };
            // An owner who stays one gets the mode's digit, whatever the list denies to its other groups.
            if caller.0 != confined.owner.uid || caller == (owner, vec![gid]) {
                assert_eq!(digit(&confined, &caller) & !had, 0, "{caller:?} {confined:#?}");
            }
            assert!(passes || caller.0 != confined.owner.uid, "an owner can chmod");
        }
    }
}

#[test]
fn gates_take_no_more_than_they_must() {
    let behind = |(mode, uid, gid), mut directory: Item| {
        let gates = Vec::from_iter(Gate::of(&item(Kind::Directory, mode, uid, gid)));
        directory.confine(&gates, &Memberships([(3, [2].into())].into()));
        directory
    };
    let directory = |mode, uid, gid| item(Kind::Directory, mode, uid, gid);
    assert_eq!(behind((0o711, 2, 2), directory(0o2775, 1, 1)), directory(0o2775, 1, 1));
    assert_eq!(behind((0o700, 1, 1), directory(0o2775, 1, 1)), directory(0o2700, 1, 1));
    assert_eq!(behind((0o750, 0, 2), directory(0o775, 3, 2)), directory(0o770, 3, 2));
    assert_eq!(
        behind((0o750, 0, 1), directory(0o775, 1, 1)),
        directory(0o770, 0, 1),
        "user 1 may have left group 1"
    );
    let owners = [(1, 1), (3, 1), (3, 2)]
        .map(|(uid, shut_out)| behind((0o705, 0, shut_out), directory(0o755, uid, 3)));
    assert_eq!(owners.map(|it| it.owner.uid), [0, 3, 0]);
    assert_eq!(behind((0o750, 0, 2), directory(0o700, 3, 3)), directory(0o700, 3, 3));
    assert_eq!(behind((0o700, 0, 0), file(0o4755)), Item { owner: Ids { uid: 0, gid: 1 }, ..file(0o700) });
    let shared = behind((0o750, 1, 2), directory(0o755, 1, 1));
    assert_eq!([(1, vec![]), (4, vec![2]), (4, vec![1])].map(|it| digit(&shared, &it)), [7, 5, 0]);
}

fn nfs4_value(entries: &[(u32, u32, u32, &str)]) -> Bytes {
    let mut out = Encoder::of(&(entries.len() as u32));
    for (kind, flags, mask, who) in entries {
        out.put(kind).put(flags).put(mask).put(&who.to_string());
    }
    out.into_bytes()
}

#[test]
fn an_nfs4_list_is_kept_unless_the_mode_says_it_all() {
    let plain = [(0, 0, 7, "OWNER@"), (0, 0, 7, "GROUP@"), (0, 0, 1, "EVERYONE@")];
    let with =
        |first| with_value(file(0o664), nfs4::XATTR_NAME, &nfs4_value(&[&[first], &plain[..]].concat()));
    assert_eq!(with((2, 0x10, 7, "4")), (file(0o664), None), "an audit");
    assert_eq!(with_value(file(0o664), nfs4::XATTR_NAME, &nfs4_value(&[])), (file(0o664), None));

    let digits =
        |item: &Item| [(1, vec![]), (2, vec![1]), (3, vec![2]), (4, vec![])].map(|it| digit(item, &it));
    let (named, loss) = with((0, 0x40, 7, "2"));
    assert_eq!((digits(&named), loss), ([6, 6, 6, 4], None));
    assert_eq!(with_value(file(0o664), nfs4::XATTR_NAME, &nfs4::encode(&named)).0, named);
    assert_eq!(digits(&with((1, 0, 1, "4")).0), [6, 6, 4, 0]);

    let (denied, loss) = with((1, 0, 1, "root@elsewhere.example"));
    assert_eq!(digits(&denied), [6, 2, 0, 0], "a stranger who is shut out may be anyone");
    assert!(loss.unwrap().contains("root@elsewhere.example"));
    assert_eq!(with((0, 0, 7, "root@elsewhere.example")).0, file(0o664));
    assert_eq!(with_value(file(0o664), nfs4::XATTR_NAME, b"junk").0, file(0o600));

    let (local, loss) = with((0, 0, 7, &format!("root@{}", *nfs4::DOMAIN)));
    assert_eq!((local.acl.unwrap()[0].who, loss), (User(0), None));
}

#[test]
fn a_list_that_is_too_long_is_truncated() {
    let names = Vec::from_iter((2..400).map(|uid| uid.to_string()));
    let mut entries = Vec::from_iter(names.iter().map(|name| (0, 0, 1, name.as_str())));
    entries.push((0, 0, 7, "OWNER@"));
    let (item, loss) = with_value(file(0o640), nfs4::XATTR_NAME, &nfs4_value(&entries));
    assert_eq!([1, 2, 399].map(|uid| digit(&item, &(uid, vec![]))), [6, 4, 0]);
    assert!(item.acl.unwrap().len() <= ACL_ENTRIES_MAX && loss.is_some());
}
