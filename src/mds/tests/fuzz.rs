//! Damaged COMPOUNDs get an answer, and leave nothing behind.
//!
//! Each begins as a request that would work, so that the damage reaches the code behind the decoder. A
//! handler that panics sends no reply, which fails the test.

use fanfs_xdr::List;
use fanfs_xdr::nfs4::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::harness::*;

const SEEDS: u64 = 4;
const ROUNDS: usize = 20;
const REQUESTS_PER_ROUND: usize = 100;
const EXTREMES: [u64; 9] =
    [0, 1, 1 << 31, u32::MAX as u64, (1 << 50) - 1, 1 << 50, 1 << 63, u64::MAX - 1, u64::MAX];

/// Where each request starts, and its operations from there.
async fn originals(client: &Client) -> Vec<(FileHandle, Request)> {
    let root = client.root().await;
    let file = client.create("file").await;
    let (layout, lock) =
        (client.layout(&file, 0).await.unwrap().stateid, client.lock(&file, LockType::Read).await.unwrap());
    let [open, layout, lock] = [file.stateid, layout, lock].map(|stateid| StateId { seqid: 0, ..stateid });
    let (file, current) = (File { stateid: open, ..file }, StateId::CURRENT);
    let set = |attributes| Request::of(SetAttrArgs { stateid: open, attributes });
    let time = SetTime::Client(Time { seconds: 1, nanoseconds: 1 });
    let errors = List(vec![DeviceError { device: DeviceId([0; 16]), status: 5, opcode: 38 }]);
    let range = CloneArgs {
        source_stateid: open,
        target_stateid: open,
        source_offset: 0,
        target_offset: SEGMENT_BYTES,
        count: 0,
    };
    let requirements = CopyRequirements { consecutive: true, synchronous: true };
    let on_the_file = [
        Request::of(writing(open, SEGMENT_BYTES - 2, b"data")).then(CommitArgs { offset: 0, count: 4 }),
        Request::of(ReadArgs { stateid: open, offset: 1, count: 8 }),
        set(attribute(Attribute::Size, 3u64)),
        set(attribute(Attribute::TimeModifySet, time)),
        set(attribute(Attribute::Owner, bytes("1000"))),
        Request::of(GetAttrArgs(Bitmap::from_bits((1 << 48) - 1))).then(AccessArgs(AccessFlags::all())),
        Request::of(VerifyArgs(attribute(Attribute::Size, 3u64))),
        Request::of(locking(&file, "other", LockType::ReadWait, 4, 4)).then(unlocking(current, 5, 1)),
        Request::of(LockTestArgs { kind: LockType::Write, offset: 1, length: 2, owner: owner("other") }),
        Request::of(unlocking(lock, 2, 2)).then(FreeStateIdArgs(lock)),
        Request::of(TestStateIdArgs(List(vec![open, lock]))),
        Request::of(getting_layout(open, IoMode::ReadWrite, SEGMENT_BYTES))
            .then(committing_layout(current, 9)),
        Request::of(getting_layout(open, IoMode::Read, 0)).then(returning_layout(current)),
        Request::of(LayoutErrorArgs { offset: 0, length: 9, stateid: layout, errors }),
        Request::of(SetXattrArgs { mode: SetXattrMode::Either, name: bytes("name"), value: bytes("value") })
            .then(ListXattrsArgs { cookie: 0, reply_bytes_max: 100 }),
        Request::of(GetXattrArgs(bytes("name"))).then(RemoveXattrArgs(bytes("name"))),
        Request::of(DeallocateArgs { stateid: open, offset: 1, length: 2 }).then(AllocateArgs {
            stateid: open,
            offset: 1,
            length: 2,
        }),
        Request::of(SeekArgs { stateid: open, offset: 1, what: Content::Hole }),
        Request::of(ReadPlusArgs { stateid: open, offset: 1, count: 8 }),
        Request::of(SaveFhArgs).then(range.clone()),
        Request::of(SaveFhArgs).then(CopyArgs { range, requirements, source_servers: List::default() }),
    ];
    let delegated = ShareAccess::BOTH | ShareAccess::WANT_WRITE_DELEG | ShareAccess::WANT_OPEN_XOR_DELEGATION;
    let downgrade =
        OpenDowngradeArgs { stateid: current, seqid: 0, access: ShareAccess::READ, deny: ShareDeny::empty() };
    let sized = Some(CreateHow::Guarded(attribute(Attribute::Size, 9u64)));
    let in_the_root = [
        Request::of(creating("new", BOTH)).then(downgrade).then(CloseArgs { seqid: 0, stateid: current }),
        Request::of(OpenArgs { create: sized, ..opening("new", delegated) }).then(DelegReturnArgs(current)),
        Request::of(making("dir", CreateType::Directory)).then(LookupParentArgs).then(listing(0, 300)),
        Request::of(making("link", CreateType::Symlink(bytes("target")))).then(ReadLinkArgs),
        Request::of(LookupArgs(bytes("file")))
            .then(SaveFhArgs)
            .then(PutRootFhArgs)
            .then(LinkArgs(bytes("new"))),
        Request::of(SaveFhArgs).then(RenameArgs { old_name: bytes("new"), new_name: bytes("link") }),
        Request::of(RemoveArgs(bytes("new"))).then(RemoveArgs(bytes("dir"))).then(SecInfoArgs(bytes("file"))),
        Request::of(listing(3, 300)),
        Request::of(Client::session_request(client.id(), 2)),
    ];
    let on_the_file = on_the_file.map(|request| (file.handle.clone(), request));
    on_the_file.into_iter().chain(in_the_root.map(|request| (root.clone(), request))).collect()
}

fn damage(random: &mut StdRng, request: &mut Request) {
    let bytes = &mut request.operations;
    let at = 4 * random.random_range(0..bytes.len() / 4);
    let mut put = |value: &[u8]| bytes[at..].iter_mut().zip(value).for_each(|(byte, new)| *byte = *new);
    let extreme = EXTREMES[random.random_range(0..EXTREMES.len())];
    match random.random_range(0..12) {
        0..4 => put(&extreme.to_be_bytes()),
        4..6 => put(&(extreme as u32).to_be_bytes()),
        // Opcodes, and the arms of unions.
        6 => put(&random.random_range(0..80u32).to_be_bytes()),
        7 => put(&random.random_range(0..8u32).to_be_bytes()),
        8 | 9 => bytes[at + random.random_range(0..4)] ^= 1 << random.random_range(0..8),
        10 => bytes.truncate(at + 4),
        _ => request.count += 1,
    }
}

/// Whatever the requests have made, under whatever names.
async fn remove_all(client: &Client, directory: &FileHandle) {
    loop {
        let (entries, ended) = client.list(directory, listing(0, 4096)).await.unwrap();
        for DirectoryEntry { name, .. } in entries {
            let handle = client.follow(directory, LookupArgs(name.clone())).await.unwrap().1;
            if client.stat(&handle).await.unwrap().kind == FileType::Directory {
                Box::pin(remove_all(client, &handle)).await;
            }
            client.at(directory, RemoveArgs(name)).await.unwrap();
        }
        if ended {
            return;
        }
    }
}

/// The records that are left out are plain structs of the parts of these.
#[test]
fn stored_records_are_refused_or_read_exactly() {
    use crate::schema;
    macro_rules! each {
        ($($type:ty),+) => { $(fanfs_testkit::fuzz::xdr::<$type>();)+ };
    }
    fanfs_testkit::fuzz::rounds(20, |_| {
        each!(schema::Volume, schema::Counters, schema::Restored, schema::AdminState, schema::Totals);
        each!(schema::Inode, schema::FileBody, fanfs_layout::AclEntry, schema::Entry, schema::XattrEntry);
        each!(
            schema::Object,
            schema::Replica,
            schema::Remote,
            schema::CacheRequest,
            schema::SegmentRow,
            schema::Cached,
            schema::Expiry
        );
        each!(schema::WorkItem, fanfs_control::Intent, fanfs_layout::Rule);
    });
}

#[test]
fn damaged_file_handles_lead_nowhere() {
    for_each_seed(1, async |_| {
        let (_cluster, client) = (Cluster::start().await, Client::mount("client").await);
        let handle = client.create("file").await.handle;
        for bytes in
            (0..200).map(|_| fanfs_testkit::fuzz::damaged(&handle.0)).filter(|bytes| *bytes != handle.0)
        {
            let outcome = client.stat(&fanfs_xdr::Opaque(bytes.into())).await;
            assert!(matches!(outcome, Err(Status::BadHandle | Status::Stale)));
        }
    });
}

#[test]
fn damaged_requests_are_answered_and_leave_nothing_behind() {
    for_each_seed(SEEDS, async |seed| {
        let (mut cluster, mut random) = (Cluster::start().await, StdRng::seed_from_u64(seed));
        let (client, mut accepted) = (Client::mount("client").await, 0);
        for _ in 0..ROUNDS {
            let originals = originals(&client).await;
            for _ in 0..REQUESTS_PER_ROUND {
                let (handle, mut request) = originals[random.random_range(0..originals.len())].clone();
                (0..random.random_range(1..=2)).for_each(|_| damage(&mut random, &mut request));
                let user = client.as_user(if random.random_ratio(1, 4) { 1000 } else { 0 });
                accepted += usize::from(
                    user.send(&Request::at(&handle).then_all(&request)).await.status == Status::Ok,
                );
            }
            client.reboot();
            client.remount().await;
            remove_all(&client, &client.root().await).await;
        }
        assert!(accepted > ROUNDS * REQUESTS_PER_ROUND / 20, "only {accepted} requests got past every check");
        // A damaged opcode can have given the root extended attributes.
        let root = client.root().await;
        let listed = client.at(&root, ListXattrsArgs { cookie: 0, reply_bytes_max: 1 << 16 }).await.unwrap();
        for name in listed.names.0 {
            client.at(&root, RemoveXattrArgs(name)).await.unwrap();
        }
        client.unmount().await.unwrap();
        cluster.assert_empty().await;
    });
}
