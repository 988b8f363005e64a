use std::fmt::Debug;

use bytes::Bytes;
use fanfs_xdr::nfs3::*;
use fanfs_xdr::{Decoder, Opaque, Xdr};
use nfs3_types::nfs3 as other;
use nfs3_types::nfs3::{Nfs3Option, Nfs3Result};
use nfs3_types::xdr_codec::{Opaque as OtherOpaque, Pack, Unpack};
use proptest::collection::vec;
use proptest::prelude::*;

fn packed(theirs: &impl Pack) -> Bytes {
    let mut bytes = Vec::new();
    theirs.pack(&mut bytes).unwrap();
    bytes.into()
}

#[track_caller]
fn assert_decodes<T: Xdr + PartialEq + Debug>(ours: T, theirs: &impl Pack) {
    let mut input = Decoder::new(packed(theirs));
    assert_eq!((input.get(), input.remaining()), (Ok(ours), 0));
}

#[track_caller]
fn assert_same<T: Xdr + PartialEq + Debug>(ours: T, theirs: impl Pack) {
    assert_eq!(ours.to_bytes(), packed(&theirs));
    assert_decodes(ours, &theirs);
}

/// The same data in both libraries' types. No two fields are equal, so that a swap shows.
fn wcc() -> (Wcc, other::wcc_data) {
    let time = |seconds| Time { seconds, nanoseconds: seconds + 1 };
    let ours = Wcc {
        before: Some(AttributesBefore { size: 20, mtime: time(21), ctime: time(23) }),
        after: Some(Attributes {
            kind: 1,
            mode: 2,
            links: 3,
            uid: 4,
            gid: 5,
            size: 6,
            used: 7,
            device_major: 8,
            device_minor: 9,
            fsid: 10,
            file_id: 11,
            atime: time(12),
            mtime: time(14),
            ctime: time(16),
        }),
    };
    let time = |seconds| other::nfstime3 { seconds, nseconds: seconds + 1 };
    let theirs = other::wcc_data {
        before: Nfs3Option::Some(other::wcc_attr { size: 20, mtime: time(21), ctime: time(23) }),
        after: Nfs3Option::Some(other::fattr3 {
            type_: other::ftype3::NF3REG,
            mode: 2,
            nlink: 3,
            uid: 4,
            gid: 5,
            size: 6,
            used: 7,
            rdev: other::specdata3 { specdata1: 8, specdata2: 9 },
            fsid: 10,
            fileid: 11,
            atime: time(12),
            mtime: time(14),
            ctime: time(16),
        }),
    };
    (ours, theirs)
}

proptest! {
    #![proptest_config(super::seeded())]

    #[test]
    fn arguments_and_results_agree_with_nfs3_types(
        handle in vec(any::<u8>(), 0..=64),
        bytes in vec(any::<u8>(), 0..20),
        (offset, count, eof, verifier) in any::<(u64, u32, bool, [u8; 8])>(),
        (stable, how) in prop::sample::select(vec![
            (Stability::Unstable, other::stable_how::UNSTABLE),
            (Stability::DataSync, other::stable_how::DATA_SYNC),
            (Stability::FileSync, other::stable_how::FILE_SYNC),
        ]),
    ) {
        let file = || other::nfs_fh3 { data: OtherOpaque::owned(handle.clone()) };
        let handle = || Opaque(handle.clone().into());
        let (data, opaque) = (|| Bytes::from(bytes.clone()), || OtherOpaque::borrowed(&bytes));
        let verf = other::writeverf3(verifier);

        assert_same(ReadArgs { handle: handle(), offset, count }, other::READ3args { file: file(), offset, count });
        assert_same(
            WriteArgs { handle: handle(), offset, count, stable, data: data() },
            other::WRITE3args { file: file(), offset, count, stable: how, data: opaque() },
        );
        assert_same(
            CommitArgs { handle: handle(), offset, count },
            other::COMMIT3args { file: file(), offset, count },
        );
        assert_same(
            Reply(Ok(ReadOk { attributes: wcc().0.after, count, eof, data: data() })),
            other::READ3res::Ok(other::READ3resok { file_attributes: wcc().1.after, count, eof, data: opaque() }),
        );
        assert_same(
            Reply(Ok(WriteOk { wcc: wcc().0, count, committed: stable, verifier })),
            other::WRITE3res::Ok(other::WRITE3resok { file_wcc: wcc().1, count, committed: how, verf }),
        );
        assert_same(
            Reply(Ok(CommitOk { wcc: wcc().0, verifier })),
            other::COMMIT3res::Ok(other::COMMIT3resok { file_wcc: wcc().1, verf }),
        );
    }
}

#[test]
fn every_status_has_the_same_number_and_name() {
    for number in (1..100u32).chain(10_000..10_020) {
        let theirs = other::nfsstat3::unpack(&mut &number.to_be_bytes()[..]).ok();
        let theirs = theirs.map(|(status, _)| format!("{status:?}").replace("NFS3ERR", "").replace('_', ""));
        let ours = Status::from_number(number).map(|status| format!("{status:?}").to_uppercase());
        assert_eq!(ours.map(|name| name.replace("ACCESS", "ACCES")), theirs);
    }
}

#[test]
fn failures_are_sent_without_attributes_and_read_with_them() {
    fn stale<Body>(body: Body) -> Nfs3Result<u32, Body> {
        Nfs3Result::Err((other::nfsstat3::NFS3ERR_STALE, body))
    }
    let nothing = || other::wcc_data { before: Nfs3Option::None, after: Nfs3Option::None };

    assert_same(
        Reply::<ReadOk>(Err(Status::Stale)),
        stale(other::READ3resfail { file_attributes: nothing().after }),
    );
    assert_same(Reply::<WriteOk>(Err(Status::Stale)), stale(other::WRITE3resfail { file_wcc: nothing() }));
    assert_same(Reply::<CommitOk>(Err(Status::Stale)), stale(other::COMMIT3resfail { file_wcc: nothing() }));
    assert_decodes(Reply::<WriteOk>(Err(Status::Stale)), &stale(other::WRITE3resfail { file_wcc: wcc().1 }));
}
