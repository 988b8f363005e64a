//! The decoders that can be reached from outside their modules. The others' fuzz tests lie beside them.

use std::fs;

use tokio::io::{AsyncWriteExt, duplex};

use super::{damaged, rounds, xdr};
use crate::chance::{pick, random};
use crate::config::Config;
use crate::control::{FUZZ_TESTS, handshake};
use crate::layout::{ClusterId, DataHandle, HandleKey, Secret};
use crate::xdr::nfs3::{CommitArgs, CommitOk, ReadArgs, ReadOk, Reply, WriteArgs, WriteOk};
use crate::xdr::rpc::{AuthSys, Credential, Envelope, ReplyHeader, Target};
use crate::xdr::{Decoder, Encoder, List, Opaque};

fn secret() -> Secret {
    Secret::from_text(&[b's'; Secret::BYTES_MIN]).unwrap()
}

#[test]
fn control_messages() {
    rounds(10, |_| FUZZ_TESTS.iter().for_each(|test| test()));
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
