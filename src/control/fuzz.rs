//! Damaged messages, handshakes and access control lists.

use bytes::Bytes;
use fanfs_layout::{Secret, Timestamp};
use fanfs_rt::rng::{random, within};
use fanfs_testkit::fuzz::{damaged, rounds, xdr};
use fanfs_xdr::Encoder;
use tokio::io::{AsyncWriteExt, duplex};

use crate::acl::{nfs4, posix};
use crate::activity::Briefing;
use crate::import::{Gate, Item, Kind};
use crate::{FUZZ_TESTS, handshake};

fn secret() -> Secret {
    Secret::from_text(&[b's'; Secret::BYTES_MIN]).unwrap()
}

#[test]
fn control_messages() {
    rounds(10, |_| {
        for test in FUZZ_TESTS.iter() {
            test();
        }
        xdr::<Briefing>();
    });
}

#[test]
fn handshakes() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let words = [b"\xfafanfs\n\n", &handshake::VERSION.to_be_bytes()[..], &[7; 64]].concat();
    rounds(300, |seed| {
        runtime.block_on(async {
            let (mut near, mut far) = duplex(1024);
            far.write_all(&damaged(&words)).await.unwrap();
            far.shutdown().await.unwrap();
            let keys = match seed % 2 {
                0 => handshake::as_caller(&mut near, &secret()).await,
                _ => handshake::as_listener(&mut near, &secret()).await,
            };
            assert!(keys.is_err());
        });
    });
}

#[test]
fn access_lists() {
    rounds(200, |_| damaged_access_lists());
}

/// Reads damaged ACLs. Whatever a list says, it can be converted back, and leaving it behind only takes from the group
/// and others.
fn damaged_access_lists() {
    let access: Vec<u8> = [2, 0x6_0001, 0, 0x4_0002, 17, 0x4_0004, 0, 0x6_0010, 0, 0x4_0020, 0]
        .into_iter()
        .flat_map(u32::to_le_bytes)
        .collect();
    let mut aces = Encoder::of(&4u32);
    for who in ["OWNER@", "17", "GROUP@", "EVERYONE@"] {
        aces.put(&within(0..2u32)).put(&within(0..16u32)).put(&random::<u32>()).put(&who.to_owned());
    }
    let lists =
        [(nfs4::XATTR_NAME, damaged(&aces.into_bytes())), (posix::ACCESS_XATTR_NAME, damaged(&access))];
    for (name, value) in lists {
        let mode = within(0..=0o7777);
        let mut item = Item { mode, ..Item::bare(Kind::Directory, Timestamp::default()) };
        let value_of = |wanted: &str| Ok((wanted == name).then(|| Bytes::from(value.clone())));
        item.read_acl(&mut nfs4::Names::default(), value_of).unwrap();
        let narrowed = item.mode_without_acl();
        assert_eq!((narrowed | mode, narrowed | 0o77), (mode, mode | 0o77));
        assert!(!posix::Lists::of(&item).access.encode().is_empty() && !nfs4::encode(&item).is_empty());
        assert!(Gate::of(&item).is_none_or(|gate| gate.is_kept_by(&item)));
    }
}
