//! The decoders that can be reached from outside their modules. The others' fuzz tests lie beside them.

use std::fs;

use bytes::Bytes;
use object_store::ObjectStoreExt;
use tokio::io::{AsyncWriteExt, duplex};

use super::{damaged, rounds, xdr};
use crate::chance::{pick, random, within};
use crate::config::Config;
use crate::control::activity::Briefing;
use crate::control::import::{Gate, Item, Kind};
use crate::control::{Bucket, FUZZ_TESTS, RemoteFault, Stamp, handshake};
use crate::layout::{ClusterId, DataHandle, HandleKey, Secret, Timestamp};
use crate::remote::acl::{nfs4, posix};
use crate::remote::memory::MemoryBucket;
use crate::remote::{Archive, FRAME_BYTES, Prefix};
use crate::xdr::nfs3::{CommitArgs, CommitOk, ReadArgs, ReadOk, Reply, WriteArgs, WriteOk};
use crate::xdr::rpc::{AuthSys, Credential, Envelope, ReplyHeader, Target};
use crate::xdr::{Decoder, Encoder, List, Opaque};

fn secret() -> Secret {
    Secret::from_text(&[b's'; Secret::BYTES_MIN]).unwrap()
}

#[test]
fn control_messages() {
    rounds(10, |_| {
        FUZZ_TESTS.iter().for_each(|test| test());
        xdr::<Briefing>();
    });
}

#[test]
fn nfs3_messages() {
    let calls = [xdr::<ReadArgs>, xdr::<WriteArgs>, xdr::<CommitArgs>];
    let replies = [xdr::<Reply<ReadOk>>, xdr::<Reply<WriteOk>>, xdr::<Reply<CommitOk>>];
    rounds(30, |_| calls.iter().chain(&replies).for_each(|test| test()));
}

#[test]
fn rpc_headers() {
    let user = AuthSys { stamp: 1, machine: Opaque("gpu-07".into()), uid: 2, gid: 3, gids: List(vec![4, 5]) };
    let mut call = Encoder::new();
    Target { program: 100_003, version: 4, procedure: 1, credential: Credential::Sys(user) }
        .encode(&mut call);
    let call = call.into_bytes();
    rounds(300, |_| {
        xdr::<Envelope>();
        xdr::<ReplyHeader>();
        let bytes = damaged(&call);
        if let Ok(target) = Target::decode(&mut Decoder::new(bytes.clone().into())) {
            let mut form = Encoder::new();
            target.encode(&mut form);
            assert!(form.len() <= bytes.len());
        }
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
fn data_handles() {
    let key = HandleKey::new(&secret(), ClusterId([1; 16]));
    rounds(1000, |_| {
        // Rightly signed, so that the fields behind the signature's check get their turn.
        let signed = key.sign_anything(|at| if at == 0 { 1 } else { pick(&[0, 1, 0xff, random()]) });
        if let Some(handle) = DataHandle::verify(&signed, &key) {
            assert_eq!(handle.sign(&key), signed);
        }
        let changed = damaged(&signed);
        assert!(changed == signed || DataHandle::verify(&changed, &key).is_none());
    });
}

#[test]
fn configurations() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("secret"), [b's'; Secret::BYTES_MIN]).unwrap();
    let mut files: Vec<_> = fs::read_dir("config").unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|ending| ending == "yaml"));
    files.sort();
    let without_comments = |file| {
        let text = fs::read_to_string(file).unwrap().replace("/etc/fanfs/", "");
        text.split_inclusive('\n').filter(|line| !line.trim_start().starts_with('#')).collect::<String>()
    };
    let (examples, file): (Vec<_>, _) =
        (files.iter().map(without_comments).collect(), home.path().join("file"));
    rounds(500, |_| {
        fs::write(&file, damaged(pick(&examples).as_bytes())).unwrap();
        if let Err(fault) = Config::load(&file) {
            let message = fault.to_string();
            assert_eq!(message.matches(char::is_control).collect::<String>(), "\n", "{message}");
        }
    });
}

#[test]
fn buckets_and_imported_sources() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let bucket = MemoryBucket::default();
    let prefix = bucket.buckets().open(&Bucket::at("s3://cold/top")).unwrap();
    let data: Vec<u8> = (0..3 * FRAME_BYTES).map(|at| (at % 251) as u8).collect();
    rounds(200, |_| {
        let length = pick(&[0, within(1..40), within(0..=data.len()), FRAME_BYTES as usize]);
        runtime.block_on(damaged_key(&prefix, &data[..length]));
        runtime.block_on(damaged_stamp(&prefix));
        damaged_access_lists();
    });
}

/// Each frame reads as it was written, or not at all.
async fn damaged_key(prefix: &Prefix, data: &[u8]) {
    let length = data.len() as u64;
    let archive = Archive::new(prefix.clone(), "archived", length).unwrap();
    let whole = archive.encode(0, data);
    let stored = damaged(&whole);
    let mut is_refused = false;
    prefix.store.put(&archive.key, stored.clone().into()).await.unwrap();
    for start in (0..length.max(1)).step_by(FRAME_BYTES as usize) {
        let end = length.min(start + FRAME_BYTES);
        match archive.read(start..end).await {
            Ok(read) => assert!(read == data[start as usize..end as usize]),
            Err(_) => is_refused = true,
        }
    }
    assert_eq!(is_refused, stored != whole);
}

async fn damaged_stamp(prefix: &Prefix) {
    let key = prefix.key(b"imported").unwrap();
    prefix.store.put(&key, "data".into()).await.unwrap();
    let stamp = Stamp::of_object(&prefix.store.head(&key).await.unwrap()).unwrap();
    let changed = Stamp(damaged(&stamp.0).into());
    match prefix.read(b"imported", &changed, 0..4).await {
        Ok(_) => assert_eq!(changed, stamp),
        Err(fault) => assert!(changed != stamp && matches!(fault, RemoteFault::Bad { .. })),
    }
}

/// Whatever a list says, it can be converted back, and leaving it behind only takes from the group and others.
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
        let mut item = Item { mode, ..Item::bare(Kind::Folder, Timestamp::default()) };
        let value_of = |wanted: &str| Ok((wanted == name).then(|| Bytes::from(value.clone())));
        item.read_acl(&mut nfs4::Names::default(), value_of).unwrap();
        let narrowed = item.mode_without_acl();
        assert_eq!((narrowed | mode, narrowed | 0o77), (mode, mode | 0o77));
        assert!(!posix::Lists::of(&item).access.encode().is_empty() && !nfs4::encode(&item).is_empty());
        assert!(Gate::of(&item).is_none_or(|gate| gate.is_kept_by(&item)));
    }
}
