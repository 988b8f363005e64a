//! Every request that crosses a control link, with its number and its answer.

use std::net::SocketAddr;

use fanfs_xdr::{Xdr, xdr_enum};

use super::import::{Export, ExportReply, Scan, ScanReply};
use super::policy::Reads;
use super::usage::{Charges, CollectUsage};
use super::*;

/// A request, with its procedure number and the type of its answer.
pub trait Request: Xdr {
    const PROCEDURE: Procedure;
    type Reply: Xdr;
}

macro_rules! procedures {
    ($($request:ident = $number:literal -> $reply:ty;)+) => {
        xdr_enum! { pub enum Procedure { $($request = $number),+ } }
        $(impl Request for $request {
            const PROCEDURE: Procedure = Procedure::$request;
            type Reply = $reply;
        })+
        #[cfg(test)]
        pub const FUZZ_TESTS: &[fn()] = &[$(fanfs_testkit::fuzz::xdr::<$request>, fanfs_testkit::fuzz::xdr::<$reply>),+];
    };
}

procedures! {
    // From a data server to the metadata server.
    Join = 1 -> JoinReply;
    Heartbeat = 2 -> Renewal;
    FindEnd = 3 -> FileEnd;
    Locate = 4 -> Option<SocketAddr>;
    Complaint = 5 -> ();
    Describe = 6 -> Option<RemoteCopy>;
    RemoteTrouble = 7 -> ();
    Reads = 8 -> ();
    Leave = 9 -> ();
    Redirect = 21 -> Directions;
    // From the metadata server to a data server.
    Apply = 10 -> DriveReply;
    Probe = 11 -> DriveReply;
    DsTask = 12 -> Outcome;
    RaiseFloor = 13 -> ();
    Verify = 14 -> DriveReply;
    ListObjects = 15 -> ListReply;
    RemoteTask = 16 -> RemoteOutcome;
    Scan = 17 -> ScanReply;
    Ping = 18 -> ();
    CollectUsage = 19 -> Charges;
    ListChanges = 22 -> ChangesReply;
    Trim = 29 -> DriveReply;
    AppendEntry = 50 -> AppendReply;
    PostNotice = 51 -> ();
    ReadEntries = 52 -> EntriesReply;
    // From a command to the metadata server.
    Query = 20 -> QueryReply;
    Backup = 40 -> BackupReply;
    AskRole = 41 -> Role;
    Export = 42 -> ExportReply;
    // From the metadata server to a command.
    Progress = 30 -> ();
}
