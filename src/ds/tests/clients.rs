//! What NFSv3 clients see.

use fanfs_control::{Action, DriveReply, FileEnd, ObjectRef, ObjectState, Probe};
use fanfs_layout::{Epoch, Term, Timestamp, WriterId};
use fanfs_rpc::net::{SourcePort, connect};
use fanfs_rpc::{CallError, Connection, Credential, Limits, NoService, Rejection, Target};
use fanfs_xdr::{Encoder, List};
use futures_util::future::join_all;
use nfsstat3::{NFS3ERR_ACCES, NFS3ERR_BADHANDLE, NFS3ERR_INVAL, NFS3ERR_IO, NFS3ERR_STALE};
use stable_how::{FILE_SYNC, UNSTABLE};

use super::*;

const START: u64 = SEGMENT_BYTES;
const END: u64 = 2 * SEGMENT_BYTES;
const WRITE_TO_END: Rights = Rights::WRITE.union(Rights::ENDS_FILE);

fn pattern(seed: u64, bytes: u64) -> Vec<u8> {
    let mut data = vec![0; bytes as usize];
    blake3::Hasher::new().update(&seed.to_be_bytes()).finalize_xof().fill(&mut data);
    data
}

async fn setup() -> (Arc<MockMds>, TempDir, Node, Client) {
    let (mds, drive) = (MockMds::start().await, small_drive().await);
    let node = Node::ready(&mds, &[&drive], Engine::Auto).await;
    let client = node.client().await;
    (mds, drive, node, client)
}

#[tokio::test]
async fn replies_keep_their_framing_whether_or_not_they_are_piped() {
    let (_mds, _drive, node, mut client) = setup().await;
    let data = pattern(1, MIB);
    client.write(handle(1, WRITE_TO_END), START, &data, UNSTABLE).await.unwrap();
    for (offset, count) in [(3, 40_001), (0, MIB), (5, 7), (1, MIB - 1), (4096, 65_538)] {
        let (read, _) = client.read(handle(1, WRITE_TO_END), START + offset, count as u32).await.unwrap();
        assert!(read == data[offset as usize..][..count as usize], "{count} bytes at {offset}");
    }
    node.stop().await;
}

/// Writes enough small files that the journal goes round, and large ones, on two drives at once.
async fn data_survives_a_kill(engine: Engine, name: &str) {
    let (mds, drives) = (MockMds::start().await, [&small_drive().await, &small_drive().await]);
    let bytes_of = |object| if object % 8 == 0 { MIB } else { 110 << 10 };
    let handle_of =
        |object| DataHandle { drive: DriveId(object as u32 / 8 % 2), ..handle(object, WRITE_TO_END) };
    let node = Node::ready(&mds, &drives, engine).await;
    assert!(node.has_metric(&format!("fanfs_ds_engine{{engine=\"{name}\"}} 1")));
    let writer = async |first: u64| {
        let mut client = node.client().await;
        for object in first..first + 8 {
            let stable = if object % 4 == 0 { UNSTABLE } else { FILE_SYNC };
            let data = pattern(object, bytes_of(object));
            let written = client.write(handle_of(object), START, &data, stable).await.unwrap();
            assert_eq!((written.count as usize, written.committed), (data.len(), stable));
            if stable == UNSTABLE {
                assert_eq!(client.commit(handle_of(object)).await, Ok(written.verf.0));
            }
        }
    };
    join_all((1..=64).step_by(8).map(writer)).await;
    let total: u64 = (1..=64).map(bytes_of).sum();
    assert!(node.has_metric(&format!("fanfs_io_bytes_total{{op=\"write\",route=\"direct\"}} {total}")));
    let verifier = node.client().await.commit(handle_of(1)).await.unwrap();
    node.kill().await;

    let node = Node::ready(&mds, &drives, engine).await;
    let mut client = node.client().await;
    assert_ne!(client.commit(handle_of(1)).await.unwrap(), verifier);
    for object in 1..=64 {
        let read = client.read(handle_of(object), START, MIB as u32).await.unwrap();
        assert!(read == (pattern(object, bytes_of(object)), true));
    }
    client.read(handle(1, Rights::PROXY), START, 10).await.unwrap();
    assert!(node.has_metric(&format!("fanfs_io_bytes_total{{op=\"read\",route=\"direct\"}} {total}")));
    assert_eq!(mds.script().end_questions, 0);
    node.stop().await;
}

#[tokio::test]
async fn data_survives_a_kill_with_io_uring() {
    data_survives_a_kill(Engine::IoUring, "io_uring").await;
}

#[tokio::test]
async fn data_survives_a_kill_with_threads() {
    data_survives_a_kill(Engine::Threads, "threads").await;
}

#[tokio::test]
async fn a_handle_reaches_only_what_it_names() {
    let (_mds, drive, node, mut client) = setup().await;
    let good = handle(1, WRITE_TO_END);
    for (handle, offset, status) in [
        (good, START - 1, NFS3ERR_ACCES),
        (good, END - 1, NFS3ERR_ACCES),
        (good, u64::MAX, NFS3ERR_ACCES),
        (handle(1, Rights::empty()), START, NFS3ERR_ACCES),
        (DataHandle { object: None, ..good }, START, NFS3ERR_ACCES),
        (DataHandle { epoch: Epoch(FLOOR.0 - 1), ..good }, START, NFS3ERR_STALE),
        (DataHandle { drive: DriveId(7), ..good }, START, NFS3ERR_STALE),
        (DataHandle { stored_length: 1, ..good }, START, NFS3ERR_IO),
    ] {
        assert_eq!(client.write(handle, offset, b"xx", FILE_SYNC).await.err(), Some(status));
    }
    for offset in [START - 1, END, u64::MAX] {
        assert_eq!(client.read(good, offset, u32::MAX).await, Err(NFS3ERR_ACCES));
    }
    assert_eq!(client.read(DataHandle { stored_length: 1, ..good }, START, 1).await, Err(NFS3ERR_IO));

    let mut forged = signed(good).data.into_owned();
    forged[1] ^= 1;
    let read = READ3args { file: nfs_fh3 { data: Opaque::owned(forged) }, offset: START, count: 1 };
    assert_eq!(outcome(client.0.read(&read).await.unwrap()).err(), Some(NFS3ERR_BADHANDLE));
    let data = Opaque::borrowed(b"x");
    let write = WRITE3args { file: signed(good), offset: START, count: 2, stable: FILE_SYNC, data };
    assert_eq!(outcome(client.0.write(&write).await.unwrap()).err(), Some(NFS3ERR_INVAL));

    assert_eq!(std::fs::read_dir(drive.path().join("objects/00")).unwrap().count(), 0);
    assert!(node.has_metric("fanfs_ds_calls_total{procedure=\"write\",status=\"stale\"} 2"));
}

#[tokio::test]
async fn other_programs_and_procedures_are_rejected() {
    let (_mds, _drive, node, mut client) = setup().await;
    let stream = connect(node.address, SourcePort::Any).await.unwrap();
    let connection = Connection::start(stream, Arc::new(NoService), Limits::new(4096, 4096));
    for (program, version, procedure, rejection) in [
        (400_122, 1, 1, Rejection::ProgramUnavailable),
        (100_003, 4, 0, Rejection::VersionMismatch { low: 3, high: 3 }),
        (100_003, 3, 1, Rejection::ProcedureUnavailable),
        (100_003, 3, 7, Rejection::GarbageArguments),
    ] {
        let target = Target { program, version, procedure, credential: Credential::None };
        assert_eq!(
            connection.call(&target, Encoder::new()).await.err(),
            Some(CallError::Rejected(rejection))
        );
    }
    client.0.null().await.unwrap();
}

#[tokio::test]
async fn a_read_ends_where_the_file_does() {
    let (mds, _drive, _node, mut client) = setup().await;
    let (last, inner) = (handle(1, WRITE_TO_END), handle(1, Rights::empty()));
    assert_eq!(client.read(last, START, 8).await, Ok((vec![], true)));
    client.write(last, START, b"abcd", UNSTABLE).await.unwrap();
    assert_eq!(client.read(last, START, 8).await, Ok((b"abcd".to_vec(), true)));
    assert_eq!(client.read(last, START + 9, 8).await, Ok((vec![], true)));
    assert_eq!(client.read(last, START, 3).await, Ok((b"abc".to_vec(), false)));
    assert_eq!(client.read(inner, START, 4).await, Ok((b"abcd".to_vec(), false)));
    assert_eq!(mds.script().end_questions, 0);

    mds.apply(1, FLOOR.next(), Action::MarkNotLast).await;
    let hole = DataHandle { object: None, ..last };
    for (handle, offset, size, data, eof) in [
        (inner, START, START + 4, &b"abcd"[..], true),
        (inner, START, START + 6, b"abcd\0\0", true),
        (last, START, START + 8, b"abcd\0\0\0\0", true),
        (last, START, START + 9, b"abcd\0\0\0\0", false),
        (last, START + 20, START + 9, b"", true),
        (last, END - 2, END + 1, b"\0\0", false),
        (hole, START, END, &[0; 8], false),
        (hole, START, 5, b"", true),
    ] {
        mds.script().ends.push_back(FileEnd::Size(size));
        assert_eq!(client.read(handle, offset, 8).await, Ok((data.to_vec(), eof)));
    }
    mds.script().ends.extend([FileEnd::Size(END), FileEnd::Stale]);
    assert_eq!(client.read(hole, START, u32::MAX).await, Ok((vec![0; MIB as usize], false)));
    assert_eq!(client.read(hole, START, 8).await, Err(NFS3ERR_STALE));

    client.write(last, END - 2, b"yz", UNSTABLE).await.unwrap();
    assert_eq!(client.read(last, END - 2, 8).await, Ok((b"yz".to_vec(), false)));
}

#[tokio::test]
async fn a_read_that_waited_for_the_size_sees_what_happened_meanwhile() {
    let (mds, _drive, node, mut client) = setup().await;
    let (handle, mut other) = (handle(1, Rights::WRITE), node.client().await);
    let (read, ()) = tokio::join!(client.read(handle, START, 4), async {
        until(|| mds.script().end_questions > 0).await;
        other.write(handle, START, b"ab", UNSTABLE).await.unwrap();
        mds.script().ends.push_back(FileEnd::Size(END));
    });
    assert_eq!(read, Ok((b"ab\0\0".to_vec(), false)));

    mds.script().end_questions = 0;
    let (read, ()) = tokio::join!(client.read(handle, START, 4), async {
        until(|| mds.script().end_questions > 0).await;
        mds.apply(1, FLOOR.next(), Action::Delete).await;
        mds.script().ends.push_back(FileEnd::Size(END));
    });
    assert_eq!(read, Err(NFS3ERR_STALE));
}

#[tokio::test]
async fn fences_hold_across_a_restart() {
    let (mds, drive, node, mut client) = setup().await;
    let [sealed, truncated, deleted, absent] = [1, 2, 3, 4].map(|object| handle(object, WRITE_TO_END));
    for handle in [sealed, truncated, deleted] {
        client.write(handle, START, b"abcd", UNSTABLE).await.unwrap();
    }
    let actions = [Action::Seal, Action::Truncate { length: 1 }, Action::Delete, Action::Seal];
    for (object, action) in (1..).zip(actions) {
        mds.apply(object, Epoch(FLOOR.0 + object), action).await;
    }
    node.kill().await;

    let node = Node::ready(&mds, &[&drive], Engine::Auto).await;
    let mut client = node.client().await;
    assert_eq!(mds.script().joins[1].drives[0].epoch, Epoch(FLOOR.0 + 4));
    assert_eq!(client.read(sealed, START, 8).await, Ok((b"abcd".to_vec(), true)));
    for handle in [sealed, truncated, deleted, absent] {
        assert_eq!(client.commit(handle).await, Err(NFS3ERR_STALE));
        assert_eq!(client.write(handle, START, b"x", UNSTABLE).await.err(), Some(NFS3ERR_STALE));
    }
    for handle in [truncated, deleted, absent] {
        assert_eq!(client.read(handle, START, 1).await, Err(NFS3ERR_STALE));
    }

    std::fs::remove_file(drive.path().join("objects/00/0000000000000001")).unwrap();
    assert_eq!(client.read(sealed, START, 8).await, Err(NFS3ERR_IO));
    let objects = (1..=3).map(|object| ObjectRef { object: ObjectId(object), stored_length: 0 }).collect();
    let reply = mds.link().call(&Probe { drive: DriveId(0), objects }).await.unwrap();
    let DriveReply::Objects(List(states)) = reply else { panic!("{reply:?}") };
    let [ObjectState::Lost, ObjectState::Present(contents), ObjectState::Absent] = states[..] else {
        panic!("{states:?}")
    };
    assert_eq!(contents.length, 1);
    assert_eq!(std::fs::read_dir(drive.path().join("objects/00")).unwrap().count(), 1);
}

/// Returns once the data server has acted on what the script says now.
async fn heartbeats_pass(mds: &MockMds) {
    let count = mds.script().heartbeats;
    until(|| mds.script().heartbeats >= count + 2).await;
}

#[tokio::test]
async fn writes_are_stamped_by_the_metadata_servers_clock_also_when_that_steps() {
    const MONTH: i64 = 30 * 86_400;
    let (mds, _drive, node, mut client) = setup().await;
    for (object, shift) in [(1, MONTH), (2, -MONTH)] {
        mds.script().clock_shift_seconds = shift;
        heartbeats_pass(&mds).await;
        client.write(handle(object, WRITE_TO_END), START, b"edit", UNSTABLE).await.unwrap();
        let DriveReply::Objects(states) = mds.apply(object, FLOOR.next(), Action::Seal).await else {
            panic!("the seal has failed")
        };
        let ObjectState::Present(contents) = states[0] else { panic!("{states:?}") };
        let ahead = contents.written_at.seconds - fanfs_rt::clock::now::<Timestamp>().seconds;
        let is_about = |seconds: i64, expected: i64| seconds.abs_diff(expected) <= TIMEOUT.as_secs();
        assert!(is_about(ahead, shift) && is_about(mds.script().clock_offset_seconds, -shift), "{ahead} s");
    }
    node.stop().await;
}

#[tokio::test]
async fn a_revocation_ends_old_read_handles_but_not_those_of_servers() {
    let (mds, _drive, node, mut client) = setup().await;
    client.write(handle(1, WRITE_TO_END), START, b"data", UNSTABLE).await.unwrap();
    let (old, data) = (handle(1, Rights::ENDS_FILE), Ok((b"data".to_vec(), true)));
    assert_eq!(client.read(old, START, 4).await, data);
    mds.script().revoked_below = FLOOR.next();
    heartbeats_pass(&mds).await;
    assert_eq!(client.read(old, START, 4).await, Err(NFS3ERR_STALE));
    assert_eq!(client.read(DataHandle { epoch: FLOOR.next(), ..old }, START, 4).await, data);
    assert_eq!(client.read(handle(1, Rights::ENDS_FILE | Rights::PROXY), START, 4).await, data);

    // After a restart of the metadata server, nobody knows whose this is.
    mds.script().revoked_below = Epoch::first_of(Term(1));
    heartbeats_pass(&mds).await;
    let writer = DataHandle { writer: Some(WriterId(1)), ..handle(1, WRITE_TO_END) };
    assert_eq!(client.read(writer, START, 4).await, Err(nfsstat3::NFS3ERR_JUKEBOX));
    assert_eq!(client.write(writer, START, b"more", UNSTABLE).await.unwrap().count, 4);
    node.stop().await;
}
