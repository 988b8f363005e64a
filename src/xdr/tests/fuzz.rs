//! Damaged RPC headers and NFSv3 messages.

use fanfs_testkit::fuzz::{damaged, rounds, xdr};
use fanfs_xdr::nfs3::{CommitArgs, CommitOk, ReadArgs, ReadOk, Reply, WriteArgs, WriteOk};
use fanfs_xdr::rpc::{AuthSys, Credential, Envelope, ReplyHeader, Target};
use fanfs_xdr::{Decoder, Encoder, List, Opaque};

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
