use std::fmt::Debug;
use std::net::SocketAddr;

use bytes::Bytes;
use fanfs_testkit::fuzz::{rounds, xdr};
use fanfs_xdr::nfs4::*;
use fanfs_xdr::{List, Xdr, XdrError};

const ROUNDS: u64 = 20;

fn words(words: &[u32]) -> Bytes {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn assert_form<T: Xdr + Debug + PartialEq>(value: T, form: &[u32]) {
    assert_eq!(value.to_bytes(), words(form));
    assert_eq!(T::from_bytes(words(form)), Ok(value));
}

#[test]
fn fuzzed_arguments_and_results_are_refused_or_read_exactly() {
    macro_rules! each {
        ($($arguments:ty),+) => { rounds(ROUNDS, |_| { $(xdr::<$arguments>(); xdr::<<$arguments as Operation>::Ok>();)+ }) };
    }
    each!(
        AccessArgs,
        AllocateArgs,
        BackchannelCtlArgs,
        BindConnToSessionArgs,
        CloneArgs,
        CloseArgs,
        CommitArgs,
        CopyArgs,
        CreateArgs,
        CreateSessionArgs,
        DeallocateArgs,
        DelegReturnArgs,
        DestroyClientIdArgs,
        DestroySessionArgs,
        ExchangeIdArgs,
        FreeStateIdArgs,
        GetAttrArgs,
        GetDeviceInfoArgs,
        GetFhArgs,
        GetXattrArgs,
        LayoutCommitArgs,
        LayoutErrorArgs,
        LayoutGetArgs,
        LayoutReturnArgs,
        LayoutStatsArgs,
        LinkArgs,
        ListXattrsArgs,
        LockArgs,
        LockTestArgs,
        LookupArgs,
        LookupParentArgs,
        NVerifyArgs,
        OpenArgs,
        OpenDowngradeArgs,
        PutFhArgs,
        PutPubFhArgs,
        PutRootFhArgs,
        ReadArgs,
        ReadDirArgs,
        ReadLinkArgs,
        ReadPlusArgs,
        ReclaimCompleteArgs,
        RemoveArgs,
        RemoveXattrArgs,
        RenameArgs,
        RestoreFhArgs,
        SaveFhArgs,
        SecInfoArgs,
        SecInfoNoNameArgs,
        SeekArgs,
        SequenceArgs,
        SetAttrArgs,
        SetXattrArgs,
        TestStateIdArgs,
        UnlockArgs,
        VerifyArgs,
        WriteArgs
    );
}

#[test]
fn other_fuzzed_types_are_refused_or_read_exactly() {
    macro_rules! each {
        ($($type:ty),+) => { $(xdr::<$type>();)+ };
    }
    rounds(ROUNDS, |_| {
        each!(CompoundArgs, CompoundReply, Opcode, DirectoryItem);
        each!(LockDenied, GetDeviceInfoTooSmall);
        each!(FileType, ChangeAttrType, SetTime, Fsid, ModeUmask, OpenArguments, Acl, AclSupport);
        each!(FlexLayout, FlexDevice, FlexReturn);
        each!(CbCompoundArgs, CbOpcode, CbSequenceArgs, CbSequenceOk, CbLayoutRecallArgs, CbRecallArgs);
        each!(CbGetAttrArgs, CbGetAttrOk, CbNotifyLockArgs);
    });
}

#[test]
fn a_bitmap_sends_its_low_word_first_and_no_empty_tail() {
    assert_form(Bitmap::EMPTY, &[0]);
    assert_form(Bitmap::of(&[Attribute::Type, Attribute::Size]), &[1, 0x12]);
    assert_form(Bitmap::of(&[Attribute::Mode, Attribute::OpenArguments]), &[3, 0, 1 << 1, 1 << 22]);
    assert_eq!(Bitmap::from_bits(1 << 127 | 1 << 33 | 1).numbers().collect::<Vec<_>>(), [0, 33, 127]);
}

#[test]
fn a_bitmap_remembers_numbers_that_it_cannot_hold() {
    let size = Bitmap::of(&[Attribute::Size]);
    assert_eq!(Bitmap::from_bytes(words(&[8, 0x10, 0, 0, 0, 0, 0, 0, 0])), Ok(size));
    let beyond = Bitmap::from_bytes(words(&[5, 0x10, 0, 0, 0, 1])).unwrap();
    assert!(!beyond.is_subset(Bitmap::from_bits(u128::MAX)));
    assert_eq!(beyond.intersection(size), size);
    assert_eq!(Bitmap::from_bytes(words(&[9; 10])), Err(XdrError::TooLong { length: 9, limit: 8 }));
}

#[test]
fn unknown_flags_are_kept() {
    assert_form(SessionFlags::PERSIST | SessionFlags::from_bits_retain(0x100), &[0x101]);
}

#[test]
fn directory_items_form_a_linked_list() {
    let entry = DirectoryEntry { cookie: 3, name: "a".into(), attributes: Attributes::default() };
    assert_form(DirectoryItem::Entry(entry), &[1, 0, 3, 1, 0x6100_0000, 0, 0]);
    assert_form(DirectoryItem::End { eof: true }, &[0, 1]);
}

#[test]
fn a_flexible_layout_has_the_form_of_rfc_8435() {
    let server = FlexDataServer {
        device: DeviceId([0xdd; 16]),
        efficiency: 7,
        stateid: StateId::CURRENT,
        handles: List(vec![fanfs_xdr::Opaque("hhhh".into())]),
        user: "1".into(),
        group: "2".into(),
    };
    let layout = FlexLayout {
        stripe_unit: 5,
        mirrors: List(vec![FlexMirror(List(vec![server]))]),
        flags: FlexFlags::NO_IO_THRU_MDS,
        stats_interval_seconds: 60,
    };
    let device = [0xdddd_dddd; 4];
    let handles_and_owners = [1, 4, 0x6868_6868, 1, 0x3100_0000, 1, 0x3200_0000];
    assert_form(
        layout,
        &[&[0, 5, 1, 1][..], &device, &[7, 1, 0, 0, 0], &handles_and_owners, &[2, 60]].concat(),
    );
}

#[test]
fn universal_addresses_end_in_the_two_bytes_of_the_port() {
    let universal = |netid: &str, address: &str| NetAddress { netid: netid.into(), address: address.into() };
    for (socket, universal) in [
        ("192.0.2.1:2050", universal("tcp", "192.0.2.1.8.2")),
        ("[2001:db8::1]:65535", universal("tcp6", "2001:db8::1.255.255")),
    ] {
        let socket: SocketAddr = socket.parse().unwrap();
        assert_eq!(NetAddress::from(socket), universal);
        assert_eq!(universal.to_socket_address(), Some(socket));
    }
    for (netid, address) in [
        ("udp", "192.0.2.1.8.2"),
        ("tcp", "192.0.2.1"),
        ("tcp", "192.0.2.1.256.0"),
        ("tcp6", "192.0.2.1.8.2"),
    ] {
        assert_eq!(universal(netid, address).to_socket_address(), None);
    }
}
