//! Messages and reports about clients and what they do. The reports' field names are `--json` output.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;
use fanfs_xdr::{List, xdr_struct, xdr_union};
use serde::{Deserialize, Serialize};

/// An RPC program on the NFS port, from the range that RFC 5531 leaves to sites. Its one procedure gives a
/// [`Briefing`] to any process on a machine that an export names.
pub const BRIEFING_PROGRAM: u32 = 0x2fa2_f500;
pub const BRIEFING_VERSION: u32 = 1;
pub const BRIEFING_PROCEDURE: u32 = 1;
pub const BRIEFED_SERVERS_MAX: usize = 16_384;

pub const SAMPLE_SECONDS_MAX: u32 = 20;
pub const DIRECTORY_DEPTH_MAX: u32 = 8;

xdr_union! {
    /// A question about clients and their load. A client is named by its id, its address or its host name.
    pub enum ActivityQuery {
        /// How much of this path exists?
        Path(Bytes) = 0,
        Clients = 1,
        HeldBy(String) = 2,
        HoldersOf(Bytes) = 3,
        Evict(String) = 4,
        /// Watches for `seconds`, and adds files up by the first `depth` directories of their paths.
        Sample { seconds: u32, depth: u32 } = 5,
    }
}

xdr_struct! {
    /// What a client needs to check its own mount. It tells nothing of other clients or of files.
    pub struct Briefing {
        /// The file system's id, as in [`PathReport`].
        pub volume: String,
        pub in_grace: bool,
        /// File data that the caller's machine has sent through the metadata server.
        pub proxied_bytes: u64,
        pub data_servers: List<BriefedServer, BRIEFED_SERVERS_MAX>,
    }

    pub struct BriefedServer {
        pub name: String,
        /// The server's address, as in a layout. It is `None` while the server is down.
        pub address: Option<SocketAddr>,
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PathReport {
    /// The file system's id, as Linux prints that of a mount.
    pub volume: String,
    pub found_names: usize,
    pub missing_names: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ClientState {
    Active,
    /// The client's lease has run out. It keeps what it holds until another client needs that.
    Silent,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientReport {
    pub id: String,
    /// The host name that the client gave.
    pub name: String,
    pub address: IpAddr,
    pub state: ClientState,
    pub idle_seconds: u64,
    pub opens: usize,
    pub locks: usize,
    pub delegations: usize,
    pub layouts: usize,
    pub proxied_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientsReport {
    pub clients: Vec<ClientReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HoldingKind {
    Lock,
    Open,
    Delegation,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HoldingReport {
    pub kind: HoldingKind,
    pub write: bool,
    /// A lock's first and last byte.
    pub range: Option<(u64, u64)>,
    pub inode: u64,
    /// The file's path, or `None` once it has been deleted.
    pub path: Option<String>,
    pub client: String,
    pub address: IpAddr,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HoldingsReport {
    /// The locks, and then the open files and delegations.
    pub holdings: Vec<HoldingReport>,
    /// The number of further holdings that are not listed.
    pub omitted: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub read_bytes_per_second: f64,
    pub write_bytes_per_second: f64,
    pub data_calls_per_second: f64,
    pub data_latency_ms: Option<f64>,
    pub metadata_calls_per_second: f64,
    pub metadata_latency_ms: Option<f64>,
    /// How many calls the servers were working on, on average.
    pub busy: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NamedLoad {
    pub name: String,
    #[serde(flatten)]
    pub load: Load,
}

/// The load of one user on one client in one directory, each named as in the other lists.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobLoad {
    pub client: String,
    pub user: String,
    #[serde(rename = "folder")]
    pub directory: String,
    #[serde(flatten)]
    pub load: Load,
}

/// One sample of the load. Each list has the busiest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TopReport {
    pub volume: String,
    pub seconds: f64,
    pub total: Load,
    pub jobs: Vec<JobLoad>,
    /// The load of each client, named by its address.
    pub clients: Vec<NamedLoad>,
    /// The load of each user, named by uid.
    pub users: Vec<NamedLoad>,
    #[serde(rename = "folders")]
    pub directories: Vec<NamedLoad>,
    pub servers: Vec<NamedLoad>,
    /// The host names of those clients.
    pub hosts: BTreeMap<String, String>,
    /// Data servers whose figures are missing, wholly or in part.
    pub silent_servers: Vec<String>,
}
